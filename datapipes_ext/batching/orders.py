"""Random orders that stay the same from one release to the next."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..containers.dtypes import Array
from ..kernels import permuting


class Shuffler:
    """Random orders from a tuple of seeds.

    It draws raw bits only, the one stream that NumPy keeps the same across its releases, so that
    a saved position means the same rows after an upgrade.
    """

    def __init__(self, *seeds: int) -> None:
        words = np.array([len(seeds), *(seed % 2**64 for seed in seeds)], np.uint64)
        self._bits = np.random.PCG64(np.random.SeedSequence(words.view(np.uint32)))

    def words(self, count: int) -> Array:
        return self._bits.random_raw(count)

    @property
    def state(self) -> Any:
        """How far it has come, in plain values."""
        return self._bits.state

    @state.setter
    def state(self, state: Any) -> None:
        self._bits.state = state

    def uniform(self, count: int) -> Array:
        halves = self.words((count + 1) // 2).view(np.uint32)[:count]
        return halves.astype(np.float32) * np.float32(2.0**-32)

    def permutation(self, count: int) -> Array:
        return order_by(self.words(count))


class Permutation:
    """A random order of `size` numbers, of which any one can be found without the others."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._keys = size, Shuffler(seed).words(permuting.ROUNDS // 2).view(np.uint32)

    def take(self, positions: Sequence[int] | Array) -> Array:
        if type(positions) is range:
            numbers = np.arange(positions.start, positions.stop, positions.step)
        else:
            numbers = np.array(positions, np.int64)
        if not permuting.permute(numbers, self._size, self._keys):
            raise IndexError(f"A position is out of range for {self._size} items.")
        return numbers


def compact(numbers: Array) -> Array:
    """Numbers of rows, in half the memory if they fit."""
    return numbers.astype(np.int32) if numbers.max(initial=0) < 2**31 else numbers


def in_like_steps(costs: Array, ranks: int, shuffler: Shuffler) -> Array:
    """A random order of batches in which each `ranks` of them, which make a step, cost alike."""
    by_cost = np.argsort(costs, kind="stable")
    # The last step may be short, and its batches are neighbours from anywhere.
    spare = len(costs) % ranks
    at = int(shuffler.words(1)[0]) % (len(costs) // ranks + 1) * ranks
    steps = np.delete(by_cost, slice(at, at + spare)).reshape(-1, ranks)
    return np.append(steps[shuffler.permutation(len(steps))], by_cost[at : at + spare])


def order_by(keys: Array) -> Array:
    """An argsort by the high bits of uint64 `keys`, which it overwrites.

    Sorting keys that carry their own index is several times faster than `argsort`, and stable.
    """
    low_bits = np.uint64((1 << len(keys).bit_length()) - 1)
    keys &= ~low_bits
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys.sort()
    keys &= low_bits
    return keys.view(np.int64)

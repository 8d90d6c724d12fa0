"""Planning how several sources take turns, from their sizes and weights alone."""

import itertools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from ..containers.dtypes import Array
from ..errors import describe, listed, quote
from .orders import Shuffler

Stop: TypeAlias = Literal["all", "first", "never"]

MAX_ITEMS = 2**31
_BLOCK = 1024
_TURNS_AT_ONCE = 4096


def check_stop(stop: Any) -> None:
    if stop not in get_args(Stop):
        raise ValueError(f"stop must be one of {listed(get_args(Stop))}, got {describe(stop)}.")


def check_weights(weights: Any, names: Sequence[Any], *, named: bool) -> list[float]:
    """A weight for each source, from a list for a list of sources, or a dict for named ones."""
    given = weights.tolist() if hasattr(weights, "tolist") else weights
    if named and isinstance(given, Mapping) and given.keys() == set(names):
        given = [given[name] for name in names]
    elif named:
        raise ValueError(
            f"weights must be a dict with a number for each of {listed(names)}, got "
            f"{describe(weights)}."
        )
    if not isinstance(given, list | tuple) or len(given) != len(names):
        raise ValueError(
            f"weights must be a list with a number for each of the {len(names)} sources, got "
            f"{describe(weights)}."
        )
    for name, weight in zip(names, given, strict=True):
        is_number = isinstance(weight, numbers.Real) and not isinstance(weight, bool)
        if not (is_number and 0 <= float(weight) < math.inf):
            raise ValueError(
                f"weights[{quote(name)}] must be a finite number, 0 or more; got "
                f"{describe(weight)}."
            )
    if not any(given):
        raise ValueError("All weights are 0. Give at least one source a weight above 0.")
    return [float(weight) for weight in given]


def refuse_empty(name: Any, where: str = "") -> ValueError:
    return ValueError(
        f"Source {quote(name)} of the mix is empty{where}, so it cannot supply its share. Leave it "
        "out, or give it the weight 0."
    )


def quotas(
    sizes: Sequence[int | None], weights: Sequence[float], stop: Stop, most: int = MAX_ITEMS
) -> list[int]:
    """How many items each source gives in an epoch. A size of None has no end."""
    # Fractions, so that rounding never costs the source that sets the pace its last item.
    pairs = zip(sizes, weights, strict=True)
    ends = [size / Fraction(weight) for size, weight in pairs if weight and size is not None]
    end = min(ends) if stop == "first" else max(ends)
    counts = [round(end * Fraction(weight)) for weight in weights]
    if sum(counts) > most:
        raise ValueError(
            f"With these weights, an epoch of the mix would have {sum(counts):,} items, and the "
            f'limit is {most:,}. Raise the smallest weights, or pass stop="first".'
        )
    return counts


class Turns:
    """Whose turn it is at any point of a mix, and how many turns each source has had by then.

    Arithmetic gives each source its share of each block of turns, and chance orders the block. If
    the weights are counts, each source has had just so many turns at `size`, their sum.
    """

    def __init__(self, weights: Sequence[float], size: int, seed: int) -> None:
        shares = [*map(Fraction, weights)]
        scale = math.lcm(*(share.denominator for share in shares))
        self._weights, self._size, self._seed = [int(s * scale) for s in shares], size, seed
        self._latest: tuple[int, list[tuple[int, int]]] = -1, []

    def at(self, turn: int) -> tuple[int, int]:
        """The source of a turn, and how many turns that source has had before it."""
        block, within = divmod(turn, _BLOCK)
        if self._latest[0] != block:
            self._latest = block, self._block(block)
        return self._latest[1][within]

    def before(self, turn: int) -> list[int]:
        """How many of the turns before this one each source has had."""
        if turn >= self._size:
            return self._shares_of(self._size)
        start = turn - turn % _BLOCK
        counts = self._shares_of(start)
        self.at(turn)
        for source, _ in self._latest[1][: turn - start]:
            counts[source] += 1
        return counts

    def _shares_of(self, turns: int) -> list[int]:
        counts, rest = [], sum(self._weights)
        for weight in self._weights:
            counts.append(turns * weight // rest if weight else 0)
            turns, rest = turns - counts[-1], rest - weight
        return counts

    def _block(self, block: int) -> list[tuple[int, int]]:
        starts, stops = (self._shares_of(min(at * _BLOCK, self._size)) for at in (block, block + 1))
        turns = [
            (source, number)
            for source, bounds in enumerate(zip(starts, stops, strict=True))
            for number in range(*bounds)
        ]
        counts = [stop - start for start, stop in zip(starts, stops, strict=True)]
        return [turns[at] for at in interleave(counts, Shuffler(self._seed, block)).tolist()]


def interleave(counts: Sequence[int], shuffler: Shuffler) -> Array:
    """An order for the items of all sources, which are numbered source after source.

    Each source's items stay in order. Item j of n falls at a random point of the j-th n-th of
    the epoch, so every stretch has the right shares, yet no pattern lines up with the ranks.
    """
    keys = shuffler.words(sum(counts))
    for part, count in zip(np.split(keys, np.cumsum(counts)[:-1]), counts, strict=True):
        width = np.uint64((2**64 - 1) // max(count, 1))
        part %= width
        part += np.arange(count, dtype=np.uint64) * width
    return np.argsort(keys, kind="stable")  # which merges runs that are in order already


def mixed_rows(sizes: Sequence[int], counts: Sequence[int], shuffler: Shuffler) -> Array:
    """The rows of a mix, as indices into its sources laid end to end.

    A pass over a source that is not completed takes a random sample, so that a sorted source is
    not represented by its start alone.
    """
    parts, first = [np.empty(0, np.int64)], 0
    for size, count in zip(sizes, counts, strict=True):
        passes, rest = divmod(count, max(size, 1))
        parts.append(np.tile(np.arange(first, first + size), passes))
        if rest:
            parts.append(np.sort(shuffler.permutation(size)[:rest]) + first)
        first += size
    return np.concatenate(parts).take(interleave(counts, shuffler))


def take_turns(weights: Sequence[float], seeds: tuple[int, ...], done: int = 0) -> Iterator[int]:
    """Whose turn it is after `done` turns, without end, for sources of unknown size."""
    shares = np.cumsum([0, *weights]) / np.cumsum(weights)[-1]
    first, skip = divmod(done, _TURNS_AT_ONCE)
    for number in itertools.count(first):
        shuffler = Shuffler(*seeds, number)
        # Rounding at a random point gives even the smallest weight its share in the long run.
        point = (shuffler.words(1) >> np.uint64(32)) / 2**32
        bounds = (shares * _TURNS_AT_ONCE + point).astype(np.int64)
        order = interleave(np.diff(bounds).tolist(), shuffler)
        yield from (bounds.searchsorted(order[skip:], "right") - 1).tolist()
        skip = 0

"""Seeding the global generators of Python, NumPy and torch while user code runs."""

import hashlib
import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")
_numpy: Any = np.random  # its stubs leave out some of what we call
_spare_bits: list[np.random.MT19937] = []  # a new one takes longer than a small batch


def seed_from(*parts: Any) -> int:
    """A seed of 63 bits from ints, text and tuples of those."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seeded(seed: int, function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` with the global generators seeded, and then put them back."""
    generator = torch.default_generator
    users_bits, own_bits = _numpy.get_bit_generator(), _take_spare_bits()
    saved = random.getstate(), users_bits, _numpy.get_state(legacy=False), generator.get_state()
    try:
        random.seed(seed)
        _numpy.set_bit_generator(own_bits)
        _numpy.seed(random.getrandbits(32))
        generator.manual_seed(random.getrandbits(63))
        return function(*arguments)
    finally:
        try:
            _restore(*saved)
        except KeyboardInterrupt:
            _restore(*saved)
            raise
        _spare_bits.append(own_bits)


def _take_spare_bits() -> np.random.MT19937:
    try:
        return _spare_bits.pop()
    except IndexError:
        return np.random.MT19937(0)


def _restore(of_python: Any, bits: Any, of_numpy: dict[str, Any], of_torch: torch.Tensor) -> None:
    random.setstate(of_python)
    _numpy.set_bit_generator(bits)
    if of_numpy["has_gauss"]:  # normal numbers come in pairs, and the swap drops one that waits
        _numpy.set_state(of_numpy)
    torch.default_generator.set_state(of_torch)


def draw_seed() -> int:
    """A seed from torch's global generator, as its own shuffles take one."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())

# cython: language_level=3, annotation_typing=False, boundscheck=False, wraparound=False
"""A keyed permutation, which needs no table. Its C types are in ``permuting.pxd``."""

from typing import Any

from numpy.typing import NDArray

ROUNDS = 8


def permute(numbers: NDArray[Any], size: int, keys: NDArray[Any]) -> bool:
    """Replace each number below `size` by another, no two by the same; false if one is not below.

    A Feistel network permutes all numbers of so many bits. A result that is too large goes through
    it again, and comes back below `size` since it lies on one cycle with the first number.
    Saved states rely on these results, so they must not change.
    """
    bits = 8  # fewer would mix poorly
    while bits < 62 and (size - 1) >> bits > 0:
        bits += 1
    low_bits = bits // 2
    low_mask = high_mask = 1
    low_mask, high_mask = (low_mask << low_bits) - 1, (high_mask << (bits - low_bits)) - 1
    for at in range(len(numbers)):
        number = numbers[at]
        if not 0 <= number < size:
            return False
        while True:
            high, low = number >> low_bits, number & low_mask
            for pair in range(len(keys) // 2):
                high ^= _scramble(low, keys[2 * pair]) & high_mask
                low ^= _scramble(high, keys[2 * pair + 1]) & low_mask
            number = (high << low_bits) | low
            if number < size:
                break
        numbers[at] = number
    return True


def _scramble(half: int, key: int) -> int:
    """31 bits that depend on all bits of `half`. No product needs more than 63 bits."""
    mixed = (((half ^ key) * 0x2C1B3C6D) >> 8) & 0x7FFFFFFF
    return (((mixed ^ (mixed >> 15)) * 0x297A2D39) >> 24) & 0x7FFFFFFF

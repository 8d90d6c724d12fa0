# cython: language_level=3, annotation_typing=False, boundscheck=False, wraparound=False
"""Loops over offsets that lie in mapped files. Their C types are in ``file_offsets.pxd``.

Nothing has checked these offsets, since that would mean reading them all. Each loop returns -1,
or else the number of the index in which it found a fault.
"""

from typing import Any

from numpy.typing import NDArray

_GUESSES = 8


class Index:
    """Where each of `rows` lists begins among `size` items. It reads little-endian bytes.

    Args:
        offsets: a number of `width` bytes for each list, which is `origin` plus `unit` for each
            item before it. Without them, all the lists are equally long.
        documents: as in Megatron's index, the int64 number of each row's first list.
        lengths: with `documents`, the int32 length of each list.
    """

    def __init__(
        self,
        rows: int,
        size: int,
        offsets: Any = b"",
        width: int = 8,
        origin: int = 0,
        unit: int = 1,
        documents: Any = b"",
        lengths: Any = b"",
    ) -> None:
        self.rows, self.size, self.width, self.origin, self.unit = rows, size, width, origin, unit
        self.offsets, self.documents, self.lengths = offsets, documents, lengths


def _read(data: Any, number: int, width: int) -> int:
    if not 0 <= number < len(data) // width:
        return -1
    value = 0
    for byte in range(width):
        value = 256 * value + data[(number + 1) * width - 1 - byte]
    return value


def _start(index: Index, row: int, checks_length: bool) -> int:
    """The first item of a row, or a negative number at a fault."""
    if row == index.rows:
        return index.size
    if not len(index.offsets):
        return row * (index.size // index.rows)
    if not len(index.documents):
        start = _read(index.offsets, row, index.width) - index.origin
        return start if start <= index.size else -1
    number, count, end = _read(index.documents, row, 8), len(index.lengths) // 4, index.size
    if number == count:
        return end
    start = _read(index.offsets, number, 8)
    if checks_length:
        stop = end * index.unit if number == count - 1 else _read(index.offsets, number + 1, 8)
        if start % index.unit or stop - start != _read(index.lengths, number, 4) * index.unit:
            return -1
    return start // index.unit if start <= end * index.unit else -1


def _owner(bounds: NDArray[Any], value: int) -> int:
    """The last index that begins at `value` or before."""
    which, span = 0, len(bounds) - 1
    while span > 1:
        half = span // 2
        which += half if bounds[which + half] <= value else 0
        span -= half
    return which


def locate_rows(
    indexes: list[Index],
    first_rows: NDArray[Any],
    first_items: NDArray[Any],
    rows: NDArray[Any],
    out: NDArray[Any],
) -> int:
    """Write the first item of each row, and the one after its last, side by side in `out`."""
    if not (2 <= len(indexes) + 1 == len(first_rows) == len(first_items)):
        return 0
    for at in range(min(len(rows), len(out) // 2)):
        which = _owner(first_rows, rows[at])
        index, row = indexes[which], rows[at] - first_rows[which]
        if not 0 <= row < index.rows:
            return which
        start, stop = _start(index, row, True), _start(index, row + 1, False)
        if not 0 <= start <= stop:
            return which
        out[2 * at], out[2 * at + 1] = first_items[which] + start, first_items[which] + stop
    return -1


def find_rows(
    indexes: list[Index],
    first_rows: NDArray[Any],
    first_items: NDArray[Any],
    items: NDArray[Any],
    out: NDArray[Any],
) -> int:
    """Write the row that holds each item."""
    if not (2 <= len(indexes) + 1 == len(first_rows) == len(first_items)):
        return 0
    for at in range(min(len(items), len(out))):
        which = _owner(first_items, items[at])
        index, item = indexes[which], items[at] - first_items[which]
        low, high, begin, end, steps = 0, index.rows, 0, index.size, 0
        if not (0 <= item < end and high > 0):
            return which
        while high - low > 1:
            # Guessing from the mean length touches far fewer pages than halving does.
            share = (item - begin) / (end - begin) if steps < _GUESSES else 0.5
            ahead = int(share * (high - low))
            row = min(max(low + ahead, low + 1), high - 1)
            start = _start(index, row, False)
            if not begin <= start <= end:
                return which
            if start <= item:
                low, begin = row, start
            else:
                high, end = row, start
            steps += 1
        out[at] = first_rows[which] + low
    return -1

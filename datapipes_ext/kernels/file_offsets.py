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
        data: an offset of `width` bytes for each list, which is `origin` plus `unit` for each item
            before it. Without any, all the lists are equally long.
        sequences: their number, if `data` is the body of Megatron's index: the int32 length of
            each sequence, its int64 offset, and the int64 number of each row's first sequence.
    """

    def __init__(
        self,
        rows: int,
        size: int,
        data: Any = b"",
        width: int = 8,
        origin: int = 0,
        unit: int = 1,
        sequences: int = -1,
    ) -> None:
        self.rows, self.size, self.data, self.width = rows, size, memoryview(data), width
        self.origin, self.unit, self.sequences = origin, unit, sequences


def _read(index: Index, at: int, width: int) -> int:
    if not 0 <= at <= len(index.data) - width:
        return -1
    low, high = _word(index, at), _word(index, at + 4) if width == 8 else 0
    return low | high << 32


def _word(index: Index, at: int) -> int:
    first, second = index.data[at], index.data[at + 1]
    third, fourth = index.data[at + 2], index.data[at + 3]
    return first | second << 8 | third << 16 | fourth << 24


def _start(index: Index, row: int, checks_length: bool) -> int:
    """The first item of a row, or a negative number at a fault."""
    count, end = index.sequences, index.size * index.unit
    if row == index.rows:
        return index.size
    if not len(index.data):
        return row * (index.size // index.rows)
    if count < 0:
        start = _read(index, row * index.width, index.width) - index.origin
        return start if start <= end else -1
    number = _read(index, 12 * count + 8 * row, 8)
    if not 0 <= number < count:
        return index.size if number == count else -1
    start = _read(index, 4 * count + 8 * number, 8)
    if checks_length:
        stop = end if number == count - 1 else _read(index, 4 * count + 8 * number + 8, 8)
        if start % index.unit or stop - start != _read(index, 4 * number, 4) * index.unit:
            return -1
    return start // index.unit if 0 <= start <= end else -1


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

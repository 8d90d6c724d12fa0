# cython: language_level=3, annotation_typing=False, boundscheck=False, wraparound=False
"""Loops that plan and gather batches of rows. Their C types are in ``batching.pxd``."""

from typing import Any

from numpy.typing import NDArray


def split_by_cells(
    extents: NDArray[Any],
    ends_field: NDArray[Any],
    max_cells: float,
    max_rows: int,
    longest: NDArray[Any],
    offsets: NDArray[Any],
) -> int:
    """Write the offsets of greedy batches, and return how many there are, or -1 at bad shapes.

    `extents` is ``[rows, axes]``. A batch costs its rows times the sum, over fields, of the
    product of the longest extents on the field's axes. `longest` ends as those of the last batch.
    """
    rows, axes = extents.shape[0], extents.shape[1]
    if len(ends_field) != axes or len(longest) != axes or len(offsets) <= rows:
        return -1
    count = size = 0
    for row in range(rows):
        cells, product = 0.0, 1.0
        for axis in range(axes):
            longest[axis] = max(longest[axis], extents[row, axis])
            product *= longest[axis]
            if ends_field[axis]:
                cells += product
                product = 1.0
        size += 1
        if row == 0 or size > max_rows or size * max(cells, 1.0) > max_cells:
            offsets[count] = row
            count += 1
            size = 1
            for axis in range(axes):
                longest[axis] = extents[row, axis]
    offsets[count] = rows
    return count


class Chunk:
    """Bytes that a loop can reach without acquiring their buffer for every row."""

    def __init__(self, data: NDArray[Any]) -> None:
        self.data = data


def copy_from_chunks(
    chunks: list[Chunk],
    which: NDArray[Any],
    starts: NDArray[Any],
    offsets: NDArray[Any],
    width: int,
    out: NDArray[Any],
) -> bool:
    """Join runs of `width`-byte items, run i being in chunk ``which[i]``; false at a bad run."""
    if len(which) != len(starts) or len(offsets) != len(starts) + 1 or width < 1:
        return False
    target = 0
    for index in range(len(starts)):
        if not 0 <= which[index] < len(chunks):
            return False
        chunk = chunks[which[index]]
        start, length = starts[index], offsets[index + 1] - offsets[index]
        if not (0 <= start <= len(chunk.data) and 0 <= length <= len(chunk.data)):
            return False
        start, length = start * width, length * width
        if length > min(len(chunk.data) - start, len(out) - target):
            return False
        _copy(chunk.data, start, out, target, length)
        target += length
    return target == len(out)


def _copy(source: NDArray[Any], start: int, out: NDArray[Any], target: int, length: int) -> None:
    for at in range(length):
        out[target + at] = source[start + at]

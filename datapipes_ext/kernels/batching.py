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
    bounds: NDArray[Any],
    starts: NDArray[Any],
    offsets: NDArray[Any],
    out: NDArray[Any],
    targets: NDArray[Any],
    width: int,
) -> bool:
    """Copy run i from item ``starts[i]`` to item ``targets[i]``; false at a bad run.

    An item is `width` bytes. Chunk c has the items from ``bounds[c]`` on, and no run spans two.
    """
    count = len(starts)
    if len(offsets) != count + 1 or len(targets) < count or width < 1:
        return False
    if not 0 < len(chunks) <= len(bounds):
        return False
    room = len(out) // width
    for index in range(count):
        which, span = 0, len(chunks)
        while span > 1:
            half = span // 2
            which += half if bounds[which + half] <= starts[index] else 0
            span -= half
        chunk = chunks[which]
        start, target = starts[index] - bounds[which], targets[index]
        length = offsets[index + 1] - offsets[index]
        if not (0 <= length <= room and 0 <= target <= room - length):
            return False
        if not 0 <= start <= len(chunk.data) or (start + length) * width > len(chunk.data):
            return False
        _copy(chunk.data, start * width, out, target * width, length * width)
    return True


def _copy(source: NDArray[Any], start: int, out: NDArray[Any], target: int, length: int) -> None:
    for at in range(length):
        out[target + at] = source[start + at]

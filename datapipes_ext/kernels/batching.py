# cython: language_level=3, annotation_typing=False, boundscheck=False, wraparound=False
"""Loops that plan batches of rows. Their C types are in ``batching.pxd``."""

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

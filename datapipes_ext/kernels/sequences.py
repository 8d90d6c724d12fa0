# cython: language_level=3, annotation_typing=False, boundscheck=False, wraparound=False
"""Loops that pack documents into rows. Their C types are in ``sequences.pxd``.

They do not check bounds. Their callers make each buffer to size, from offsets that are checked.
"""

from typing import Any

from numpy.typing import NDArray

_PAIRS_TRIED = 64


def fill_rows(
    counts: NDArray[Any],
    below: NDArray[Any],
    length: int,
    wishes: NDArray[Any],
    slots: NDArray[Any],
    offsets: NDArray[Any],
) -> int:
    """Write the sizes that share each row into `slots`, and return how many rows there are.

    ``counts[size]`` documents have each size, and ``below[size]`` is `size` if there are any, or
    else ``size - 1``. Both are used up. A row starts with the longest document left. Row i then
    takes one of about ``wishes[i]``, if there is such a wish and ample room for it.
    """
    rows = used = 0
    offsets[0] = 0
    size = _longest(below, length)
    while size:
        room = length
        while size:
            slots[used] = size
            used += 1
            room -= size
            _take(counts, below, size)
            size = 0
            if used == offsets[rows] + 1 and rows < len(wishes) and 2 * wishes[rows] <= room:
                size = _longest(below, wishes[rows])
            size = size or _best_next(counts, below, room)
        rows += 1
        offsets[rows] = used
        while rows >= len(wishes) and _repeat(counts, below, slots, offsets[rows - 1], used):
            used += used - offsets[rows - 1]
            rows += 1
            offsets[rows] = used
        size = _longest(below, length)
    return rows


def _longest(below: NDArray[Any], limit: int) -> int:
    """The largest size left that is at most `limit`, or 0. It shortens the links on its way."""
    size = min(limit, len(below) - 1)
    while below[size] != size:
        below[size] = below[below[size]]
        size = below[size]
    return size


def _take(counts: NDArray[Any], below: NDArray[Any], size: int) -> None:
    counts[size] -= 1
    if not counts[size]:
        below[size] = size - 1


def _best_next(counts: NDArray[Any], below: NDArray[Any], room: int) -> int:
    """The larger of two sizes that fill `room` exactly, or else the largest that fits."""
    size = longest = _longest(below, room)
    for _ in range(_PAIRS_TRIED):
        if size == room or 2 * size < room:
            break
        if counts[room - size] > (2 * size == room):
            return size
        size = _longest(below, size - 1)
    return longest


def _repeat(
    counts: NDArray[Any], below: NDArray[Any], slots: NDArray[Any], start: int, stop: int
) -> bool:
    """Make another row like ``slots[start:stop]``, if enough documents are left."""
    enough = True
    for slot in range(start, stop):
        counts[slots[slot]] -= 1
        enough = enough and counts[slots[slot]] >= 0
    for slot in range(start, stop):
        counts[slots[slot]] += 1
    if enough:
        for slot in range(start, stop):
            slots[slot + stop - start] = slots[slot]
            _take(counts, below, slots[slot])
    return enough


def deal(
    sizes: NDArray[Any],
    ends: NDArray[Any],
    cursors: NDArray[Any],
    draws: NDArray[Any],
    piles: NDArray[Any],
    slots: NDArray[Any],
) -> None:
    """Replace each size in `slots` with the index of a document of that size.

    `piles` is room to sort the documents by size. The pile of a size ends at ``ends[size]``, and
    `cursors` is a copy of `ends`. Documents are dealt in order, or by 32-bit random `draws`.
    """
    for document in range(len(sizes) - 1, -1, -1):
        size = sizes[document]
        cursors[size] -= 1
        piles[cursors[size]] = document
    for slot in range(len(slots)):
        size = slots[slot]
        chosen = top = cursors[size]
        if len(draws):
            chosen += (ends[size] - top) * draws[slot] >> 32
        slots[slot] = piles[chosen]
        piles[chosen] = piles[top]
        cursors[size] = top + 1


def chain_offsets(offsets: NDArray[Any], sizes: NDArray[Any]) -> int:
    """Make one list of offsets, in place, of several that each start at 0. Return its size."""
    read, count = 0, 1
    for part in range(len(sizes)):
        shift = offsets[count - 1]
        for at in range(read + 1, read + sizes[part]):
            offsets[count] = offsets[at] + shift
            count += 1
        read += sizes[part]
    return count


def mark_segments(
    rows: NDArray[Any],
    documents: NDArray[Any],
    length: int,
    longest: int,
    bounds: NDArray[Any],
    starts: NDArray[Any],
) -> int:
    """Write the cell at which each segment starts, and return their number.

    A segment is a document that has tokens, or at most `longest` cells of filler. `rows` holds
    offsets into the offsets `documents`, and `starts` gets each row's first token. The result is
    ``-1 - row`` at a row with bad offsets, or with more than `length` tokens.
    """
    count = 0
    for row in range(len(rows) - 1):
        if not 0 <= rows[row] <= rows[row + 1] < len(documents):
            return -1 - row
        starts[row] = documents[rows[row]]
        cell, end = row * length, (row + 1) * length
        for document in range(rows[row], rows[row + 1]):
            if documents[document + 1] > documents[document]:
                bounds[count] = cell
                count += 1
                cell += documents[document + 1] - documents[document]
        if cell > end:
            return -1 - row
        while cell < end:
            bounds[count] = cell
            count += 1
            cell += longest
    starts[len(rows) - 1] = documents[rows[len(rows) - 1]]
    bounds[count] = (len(rows) - 1) * length
    return count


def number_cells(
    bounds: NDArray[Any], first: int, positions: NDArray[Any], segments: NDArray[Any]
) -> None:
    """Write each cell's position in its segment, counted from `first`, and its segment."""
    for segment in range(len(bounds) - 1):
        row = bounds[segment] // positions.shape[1]
        start = bounds[segment] - row * positions.shape[1]
        size = bounds[segment + 1] - bounds[segment]
        for cell in range(size):
            positions[row, start + cell] = first + cell
        for cell in range(size):
            segments[row, start + cell] = segment


def widen_rows(
    tokens: NDArray[Any], starts: NDArray[Any], fill: int, filled: NDArray[Any], out: NDArray[Any]
) -> None:
    """Copy ``tokens[starts[i]:starts[i + 1]]`` to row i of `out`, and fill the rest of the row.

    The cells in `filled`, but for the last, get `fill` too.
    """
    length = out.shape[1]
    for row in range(len(out)):
        start, size = starts[row], starts[row + 1] - starts[row]
        for cell in range(size):
            out[row, cell] = tokens[start + cell]
        for cell in range(size, length):
            out[row, cell] = fill
    for cell in range(len(filled) - 1):
        out[filled[cell] // length, filled[cell] % length] = fill

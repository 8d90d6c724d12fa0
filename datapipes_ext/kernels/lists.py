# cython: language_level=3, annotation_typing=False, wraparound=False
"""Loops over Python lists. Their C types are in ``lists.pxd``.

They act on exact built-in types only, so no user code runs while they do, and bounds checks
stay on. Whatever else they meet, they report to the caller.
"""

from typing import Any

from numpy.typing import NDArray


def measure(nodes: list[Any], offsets: NDArray[Any]) -> int:
    """Write the offsets of `nodes` and return the longest length, or -1 at a non-list.

    Tuples and None are replaced by lists in `nodes`, which the caller must own.
    """
    total = longest = 0
    offsets[0] = 0
    for index in range(len(nodes)):
        node = nodes[index]
        if type(node) is list:
            row = node
        elif type(node) is tuple:
            row = nodes[index] = list(node)
        elif node is None:
            row = nodes[index] = []
        else:
            return -1
        length = len(row)
        total += length
        longest = max(longest, length)
        offsets[index + 1] = total
    return longest


def flatten(rows: list[list[Any]]) -> list[Any]:
    """Join rows into one list."""
    items = []
    for row in rows:
        for item in row:
            items.append(item)  # noqa: PERF402 (compiled, this beats extend on short rows)
    return items


def read_shapes(arrays: list[Any], shapes: NDArray[Any]) -> bool:
    """Write one shape to each row of `shapes`; false at None or an array of another rank."""
    rank = shapes.shape[1]
    for index in range(len(arrays)):
        array = arrays[index]
        if array is None:
            return False
        shape = array.shape
        if len(shape) != rank:
            return False
        for axis in range(rank):
            shapes[index, axis] = shape[axis]
    return True


def write_numbers(
    rows: list[Any],
    offsets: NDArray[Any],
    targets: NDArray[Any],
    out: NDArray[Any],
    padding: Any,
    null: Any,
    lowest: int,
    highest: int,
    largest: float,
) -> type | None:
    """Write row i from ``out[targets[i]]`` on, and `padding` in all other cells.

    Takes bools, ints from `lowest` to `highest`, None as `null` and, if `largest` is positive,
    floats up to that size. Returns None once all of `out` is written, or else the type of the
    first thing that it cannot take.
    """
    fill = padding
    size = len(out)
    filled = 0
    for index in range(len(rows)):
        node = rows[index]
        if type(node) is not list:
            return type(node)
        row = node
        if len(row) != offsets[index + 1] - offsets[index]:
            return list
        cell = targets[index]
        if cell > filled:
            # Filling ahead spares short rows a loop each.
            ahead = min(cell + 64, size)
            for gap in range(filled, ahead):
                out[gap] = fill
            filled = ahead
        for item in row:
            if item is None:
                item = null
            if type(item) is int:
                integer = item
                if integer < lowest or integer > highest:
                    return int
                out[cell] = integer
            elif type(item) is float:
                real: float = item
                real = abs(real)
                # Infinities and NaN fit every float type; only a finite number times 0 is 0.
                if largest == 0 or (real > largest and real * 0 == 0):
                    return float
                out[cell] = item
            elif item is True:
                out[cell] = 1
            elif item is False:
                out[cell] = 0
            else:
                return type(item)
            cell += 1
        filled = max(filled, cell)
    for gap in range(filled, size):
        out[gap] = fill
    return None

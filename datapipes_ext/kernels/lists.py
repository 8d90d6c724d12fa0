# cython: language_level=3, annotation_typing=False, boundscheck=False, wraparound=False
"""Loops over Python lists. Their C types are in ``lists.pxd``.

They index only lists that the caller owns, and users' lists while holding the GIL and running
none of their code: they act on exact built-in types alone, and report anything else. No list can
change under them, so one bounds check for each row is enough.
"""

from typing import Any

from numpy.typing import NDArray


def measure(nodes: list[Any], offsets: NDArray[Any]) -> int:
    """Write the offsets of `nodes` and return the longest length, or -1 at a non-list.

    A tuple counts as a list. None is replaced by an empty one in `nodes`, which the caller owns.
    """
    if len(offsets) <= len(nodes):
        return -1
    total = longest = 0
    offsets[0] = 0
    for index in range(len(nodes)):
        node = nodes[index]
        if type(node) is list:
            row = node
            length = len(row)
        elif type(node) is tuple:
            length = len(node)
        elif node is None:
            nodes[index], length = [], 0
        else:
            return -1
        total += length
        longest = max(longest, length)
        offsets[index + 1] = total
    return longest


def flatten(rows: list[Any]) -> list[Any]:
    """Join lists and tuples into one list."""
    items = []
    for node in rows:
        row = node if type(node) is list else list(node)
        for item in row:
            items.append(item)  # noqa: PERF402 (compiled, this beats extend on short rows)
    return items


def read_fields(rows: list[Any], cls: Any, keys: list[Any]) -> list[list[Any]] | None:
    """A list for each key, or None unless each row is exactly a `cls` with just these keys."""
    columns: list[list[Any]] = [[] for _ in keys]
    for row in rows:
        if type(row) is not cls or len(row) != len(keys):
            return None
        for index in range(len(keys)):
            column = columns[index]
            try:
                column.append(row[keys[index]])
            except KeyError:
                return None
    return columns


def split_numbers(values: NDArray[Any], offsets: NDArray[Any]) -> list[list[Any]] | None:
    """A list of Python numbers for each run of `values`, or None at a bad run."""
    rows = []
    for index in range(len(offsets) - 1):
        start = offsets[index]
        length = offsets[index + 1] - start
        if start < 0 or not 0 <= length <= len(values) - start:
            return None
        row: list[Any] = [None] * length
        for at in range(length):
            row[at] = values[start + at]
        rows.append(row)
    return rows


def read_shapes(arrays: list[Any], shapes: NDArray[Any]) -> bool:
    """Write one shape to each row of `shapes`; false at None or an array of another rank."""
    rank = shapes.shape[1]
    if shapes.shape[0] < len(arrays):
        return False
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
    limit: int,
    tail: bool,
    targets: NDArray[Any],
    out: NDArray[Any],
    padding: Any,
    null: Any,
    lowest: int,
    highest: int,
    largest: float,
) -> type | None:
    """Write row i, cut to `limit`, from ``out[targets[i]]`` on, and any `padding` elsewhere.

    Takes bools, ints from `lowest` to `highest`, None as `null` and, if `largest` is positive,
    floats up to that size. Returns None once all of `out` is written, or else the type of the
    first thing that it cannot take.
    """
    size = len(out)
    fill = 0 if padding is None else padding
    filled = size if padding is None else 0
    if len(offsets) <= len(rows) or len(targets) < len(rows):
        return list
    for index in range(len(rows)):
        node = rows[index]
        if type(node) is list:
            row = node
        elif type(node) is tuple:
            row = list(node[-limit:] if tail else node[:limit])
        else:
            return type(node)
        length = min(len(row), limit)
        cell = targets[index]
        if length != offsets[index + 1] - offsets[index] or not 0 <= cell <= size - length:
            return list
        if cell > filled:
            # Filling ahead spares short rows a loop each.
            ahead = min(cell + 64, size)
            for gap in range(filled, ahead):
                out[gap] = fill
            filled = ahead
        filled = max(filled, cell + length)
        at = len(row) - length if tail else 0
        stop = at + length
        cell -= at
        while at < stop:
            start = at
            if type(row[at]) is int:
                at = _write_ints(row, at, stop, out, cell, lowest, highest)
            elif type(row[at]) is float:
                at = _write_floats(row, at, stop, out, cell, largest)
            elif type(row[at]) is bool:
                out[cell + at] = 1 if row[at] is True else 0
                at += 1
            elif row[at] is None and null is not None:
                out[cell + at] = null
                at += 1
            if at == start:
                return type(row[at])
    for gap in range(filled, size):
        out[gap] = fill
    return None


# These two index each time, rather than name the item, so that the compiler drops its refcounts.


def _write_ints(
    row: list[Any], start: int, stop: int, out: NDArray[Any], shift: int, lowest: int, highest: int
) -> int:
    """Write ints until another item comes, and return its index."""
    for at in range(start, stop):
        if type(row[at]) is not int:
            return at
        integer = row[at]
        if integer < lowest or integer > highest:
            return at
        out[shift + at] = integer
    return stop


def _write_floats(
    row: list[Any], start: int, stop: int, out: NDArray[Any], shift: int, largest: float
) -> int:
    """Write floats until another item comes, and return its index."""
    for at in range(start, stop):
        if type(row[at]) is not float:
            return at
        real = row[at]
        # Infinities and NaN fit every float type; only a finite number times 0 is 0.
        if not abs(real) < largest and (largest == 0 or real * 0 == 0):
            return at
        out[shift + at] = row[at]
    return stop

# cython: language_level=3, annotation_typing=False, boundscheck=False, wraparound=False
"""Loops over nested Python lists of numbers. Their C types are in ``nested.pxd``.

They index users' lists while they hold the GIL and run none of the users' code: they act on exact
built-in types and NumPy's scalars alone, and report anything else. No list can change under
them, so one bounds check for each row is enough.

A row is a list, a tuple, a range or None, which is empty.
"""

from typing import Any

from numpy import empty, floating, zeros
from numpy.typing import NDArray


class Level:
    """One level of the lists: how its rows are cut and placed, and what has been found of them."""

    def __init__(self, limit: int, tail: bool, left: bool, inner: "Level | None") -> None:
        self.limit, self.tail, self.left, self.inner = limit, tail, left, inner
        self.longest = self.count = self.size = 0

    def fresh(self) -> "Level":
        """A copy of this axis and those within it, of which nothing has been found."""
        axis = Level.__new__(Level)  # compiled, this is several times quicker than a call
        axis.limit, axis.tail, axis.left = self.limit, self.tail, self.left
        axis.inner = None if self.inner is None else self.inner.fresh()
        axis.longest = axis.count = axis.size = 0
        return axis


class Walk:
    """The lists of one column, measured.

    `shape` is the longest length on each axis, the batch axis first. `complete` is false if
    measuring stopped early: at something that is not a row, or else because `too_large`.
    """

    def __init__(self) -> None:
        self.complete = self.too_large = self.padded = self.found_kind = False
        self.cursor = self.filled = self.objects = 0
        self.rows: list[Any]  # a list around the column, which is the one row of `root`
        self.root: Level
        self.ruler: Ruler
        self.shape: tuple[int, ...]
        self.count: int  # of the items on the last axis
        self.cells: float  # in the result, padded or not

    def items(self, depth: int) -> list[Any]:
        """The items that are kept, `depth` axes below the batch axis."""
        items: list[Any] = []
        _collect(self.root, self.rows, 0, 1, depth, items)
        return items

    def write_offsets(self, depth: int, offsets: NDArray[Any]) -> bool:
        """Write the offsets of the rows at `depth`; false if they no longer are as measured."""
        rows = self.items(depth) if depth else self.rows[0]
        axis: Any = self.root.inner
        for _ in range(depth):
            axis = axis.inner
        if axis is None or len(offsets) != len(rows) + 1:
            return False
        offsets[0] = total = 0
        for index in range(len(rows)):
            is_list = type(rows[index]) is list
            length = _list_length(rows[index]) if is_list else _length(rows[index])
            if length < 0:
                return False
            total += min(length, axis.limit)
            offsets[index + 1] = total
        return bool(total == axis.count)


class Ruler:
    """Measures lists that have an axis for each rule of the form ``(limit, tail, left, ...)``.

    Lists that share their rows can stand for far more than they occupy, so it stops once the
    result passes `budget` cells, or reading it would take more than `most_objects` objects.
    """

    def __init__(self, rules: Any, padded: bool, budget: float, most_objects: float) -> None:
        self.padded, self.budget, self.most_objects = padded, budget, most_objects
        inner = None
        for rule in reversed(rules):
            inner = Level(rule[0], rule[1], rule[2], inner)
        self.root = Level(2**63 - 1, False, False, inner)

    def measure(self, rows: list[Any]) -> Walk:
        walk = Walk.__new__(Walk)
        walk.ruler, walk.root, walk.rows = self, self.root.fresh(), [rows]
        walk.padded, walk.too_large, walk.objects = self.padded, False, 0
        walk.complete = _measure(walk, walk.root, walk.rows, 0, 1)
        shape = []
        cells = 1.0
        axis: Any = walk.root
        while axis is not None:
            shape.append(axis.longest)
            cells *= axis.longest
            walk.count = axis.count
            axis = axis.inner
        walk.shape, walk.cells = tuple(shape), cells if self.padded else walk.count
        return walk


def _measure(walk: Walk, axis: Level, rows: list[Any], start: int, stop: int) -> bool:
    for index in range(start, stop):
        if index >= len(rows):
            return False
        length = _list_length(rows[index]) if type(rows[index]) is list else -1
        if axis.inner is None and 0 <= length <= axis.longest:  # nearly every innermost row
            axis.count += length
            continue
        node = rows[index]
        length = min(_length(node), axis.limit)
        if length <= 0:
            if length < 0:
                return False
            continue
        axis.count += length
        if axis.inner is not None or type(node) is range:
            walk.objects += length
        if length > axis.longest:
            axis.longest = length
            walk.too_large = walk.padded and _padded_cells(walk.root) > walk.ruler.budget
        if (
            walk.too_large
            or axis.count > walk.ruler.budget
            or walk.objects > walk.ruler.most_objects
        ):
            walk.too_large = True
            return False
        if axis.inner is not None:
            if type(node) is range:
                return False
            row = _as_list(node, axis)
            first = len(row) - length if axis.tail else 0
            if length > len(row) or not _measure(walk, axis.inner, row, first, first + length):
                return False
    walk.too_large = axis.count > walk.ruler.budget
    return not walk.too_large


def _padded_cells(axis: Any) -> float:
    cells = 1.0
    while axis is not None:
        cells *= max(axis.longest, 1)
        axis = axis.inner
    return cells


def _list_length(row: list[Any]) -> int:
    return len(row)


def _length(node: Any) -> int:
    """The length of a row, or -1 for anything else."""
    if type(node) is list:
        return _list_length(node)
    if type(node) is tuple or type(node) is range:
        return len(node)
    return 0 if node is None else -1


def _as_list(node: Any, axis: Level) -> list[Any]:
    if type(node) is list:
        return node
    if node is None:
        return []
    return list(node[-axis.limit :] if axis.tail else node[: axis.limit])


def _collect(
    axis: Any, rows: list[Any], start: int, stop: int, depth: int, items: list[Any]
) -> None:
    for index in range(start, stop):
        if axis is None or index >= len(rows) or _length(rows[index]) <= 0:
            continue
        row = _as_list(rows[index], axis)
        length = min(len(row), axis.limit)
        first = len(row) - length if axis.tail else 0
        if depth:
            _collect(axis.inner, row, first, first + length, depth - 1, items)
        else:
            for at in range(first, first + length):
                items.append(row[at])  # noqa: PERF401 (compiled, this beats extend on short rows)


class Writer:
    """Writes the leaves of lists to a new array of this dtype, with `fill` in any gaps.

    It takes bools, ints from `lowest` to `highest`, floats below `largest` in size, None as `null`
    and, if `kind` is one of NumPy's scalar types, those. At least one leaf must be of the type
    `kind`. With no `kind`, every leaf is written as 1, which makes a mask.
    """

    def __init__(
        self, dtype: Any, fill: Any, kind: Any, lowest: int, highest: int, largest: float, null: Any
    ) -> None:
        self.dtype, self.fill, self.kind, self.null = dtype, fill, kind, null
        self.lowest, self.highest, self.largest = lowest, highest, largest
        self.code = ord(dtype.kind) * 16 + dtype.itemsize
        self.whole = not issubclass(kind or int, floating)
        self.fills_zeros = type(fill) is int and not fill

    def write(self, walk: Walk, shape: tuple[int, ...] | None) -> Any:
        """The leaves padded to `shape` or, without one, back to back.

        Failing that, it returns the type of the first thing that it cannot take. That is `list`
        if the lists have changed since they were measured, or have no leaf of the kind.
        """
        size = walk.count if shape is None else _set_sizes(walk.root, shape)
        if size < 0:
            return list
        # Zeroed memory comes from the fastest fill there is, or free with fresh pages.
        is_zeroed = self.fills_zeros and 2 * walk.count < size
        out = (zeros if is_zeroed else empty)(size if shape is None else shape, self.dtype)
        walk.padded, walk.found_kind, walk.cursor = shape is not None, self.kind is None, 0
        walk.filled = size if is_zeroed or shape is None else 0
        try:
            refused = self._write_flat(
                walk, out if shape is None or len(shape) == 1 else out.ravel()
            )
        except OverflowError:
            return int
        is_whole = walk.found_kind and (walk.padded or walk.cursor == size)
        return refused or (out if is_whole else list)

    def _write_flat(self, walk: Walk, out: NDArray[Any]) -> Any:
        # Each name has its own C type. Cython's own dispatch takes longer than a small batch does.
        if self.code == ord("i") * 16 + 8:
            int64s = out
            return _write_all(self, walk, int64s)
        if self.code == ord("f") * 16 + 4:
            float32s = out
            return _write_all(self, walk, float32s)
        if self.code == ord("f") * 16 + 8:
            float64s = out
            return _write_all(self, walk, float64s)
        if self.code == ord("i") * 16 + 4:
            int32s = out
            return _write_all(self, walk, int32s)
        if self.code == ord("i") * 16 + 2:
            int16s = out
            return _write_all(self, walk, int16s)
        if self.code == ord("i") * 16 + 1:
            int8s = out
            return _write_all(self, walk, int8s)
        uint8s = out.view("u1") if self.code == ord("b") * 16 + 1 else out
        return _write_all(self, walk, uint8s)


def _set_sizes(axis: Any, shape: tuple[int, ...]) -> int:
    """Give each axis its size, and return the number of cells, or -1 if `shape` does not fit."""
    size = 1
    for index in range(len(shape)):
        if axis is None:
            return -1
        axis.size = shape[index]
        size *= axis.size
        axis = axis.inner
    return size if axis is None else -1


def _write_all(writer: Writer, walk: Walk, out: NDArray[Any]) -> Any:
    fill = writer.fill
    refused = _write(writer, walk, walk.root, walk.rows, 0, 1, out, 0, fill)
    for gap in range(walk.filled, len(out)):
        out[gap] = fill
    return refused


def _write(
    writer: Writer,
    walk: Walk,
    axis: Level,
    rows: list[Any],
    start: int,
    stop: int,
    out: NDArray[Any],
    origin: int,
    fill: Any,
) -> Any:
    """Write the rows from `start` to `stop`, the first of which is row `origin` of its axis."""
    for index in range(start, stop):
        if index < len(rows) and type(rows[index]) is list:
            row = rows[index]
        elif index < len(rows) and _length(rows[index]) >= 0:
            row = _as_list(rows[index], axis)
        else:
            return list
        length = min(len(row), axis.limit)
        at = len(row) - length if axis.tail else 0
        cell = walk.cursor
        if walk.padded:
            if length > axis.size:
                return list
            cell = (origin + index - start) * axis.size + (axis.size - length if axis.left else 0)
        if axis.inner is not None:
            refused = _write(writer, walk, axis.inner, row, at, at + length, out, cell, fill)
            if refused is not None:
                return refused
            continue
        if not 0 <= cell <= len(out) - length:
            return list
        if cell > walk.filled:
            # Filling ahead spares short rows a loop each.
            ahead = min(cell + 64, len(out))
            for gap in range(walk.filled, ahead):
                out[gap] = fill
            walk.filled = ahead
        walk.cursor = cell + length
        walk.filled = max(walk.filled, walk.cursor)
        end = at + length
        cell -= at
        while at < end:
            first = at
            if type(row[at]) is writer.kind:
                walk.found_kind = True
            if writer.kind is None:
                for gap in range(cell + at, cell + end):
                    out[gap] = 1
                at = end
            elif type(row[at]) is int:
                at = _write_ints(row, at, end, out, cell, writer.lowest, writer.highest)
            elif type(row[at]) is float:
                at = _write_floats(row, at, end, out, cell, writer.largest)
            elif type(row[at]) is bool:
                out[cell + at] = 1 if row[at] is True else 0
                at += 1
            elif type(row[at]) is writer.kind:
                out[cell + at] = int(row[at]) if writer.whole else row[at]
                at += 1
            elif row[at] is None and writer.null is not None:
                out[cell + at] = writer.null
                at += 1
            if at == first:
                return type(row[at])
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

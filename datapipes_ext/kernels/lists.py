# cython: language_level=3, annotation_typing=False, boundscheck=False, wraparound=False
"""Loops over the samples and columns of a batch. Their C types are in ``lists.pxd``.

They iterate over users' lists, and index only their own, so a list that changes does no harm.
"""

from typing import Any

from numpy.typing import NDArray


def glance(rows: Any, plain: dict[Any, Any], tuples_are_rows: bool) -> tuple[Any, ...] | None:
    """The type and depth of the first leaf and, if it is an array, its rank and dtype.

    `plain` maps each type and dtype that is known to whether it belongs to an array. The result
    is None if anything else comes first, or if no leaf comes soon.
    """
    if type(rows) is not list:
        return None
    samples = rows
    search = Search.__new__(Search)
    search.plain, search.patience = plain, 1 << 20
    found = search.first_leaf(samples, 0, tuples_are_rows)
    if found is not None and found[0] is int and found[1] == 0:
        for item in samples:  # so that a column such as [1, 1.5] needs no second attempt
            if type(item) is float:
                return float, 0, 0, None
    return found


class Search:
    """A search for the first leaf, which gives up after `patience` nodes."""

    def __init__(self) -> None:
        self.plain: dict[Any, Any]
        self.patience: int

    def first_leaf(self, rows: Any, depth: int, tuples_are_rows: bool) -> tuple[Any, ...] | None:
        for node in rows:
            self.patience -= 1
            if self.patience < 0 or depth >= 32:
                break
            cls = type(node)
            if cls is list or cls is range or (cls is tuple and tuples_are_rows):
                found = self.first_leaf(node, depth + 1, True)
                if found is not None:
                    return found
            elif node is not None:
                is_array = self.plain.get(cls)
                if is_array is False:
                    return cls, depth, 0, None
                if is_array is None or getattr(node, "is_nested", False):
                    break
                shape, dtype = node.shape, node.dtype
                if dtype not in self.plain:
                    break
                if 0 not in shape:
                    return cls, depth, len(shape), dtype
        else:
            return None
        self.patience = -1
        return None


def depth_of_objects(rows: Any, types: frozenset[type]) -> int:
    """The depth of the first leaf, if every row is empty or starts with one of `types`; else -1."""
    found = -1
    for node in rows if type(rows) is list else ():
        depth = 0
        while type(node) is list and node and depth < 32:
            node, depth = next(iter(node)), depth + 1
        if type(node) in types:
            found = depth if found < 0 else found
        elif depth or not (node is None or type(node) is list):
            return -1
    return found


def read_fields(rows: list[Any], cls: Any, keys: tuple[Any, ...]) -> list[list[Any]] | None:
    """A list for each key, or None unless each row is exactly a `cls` with just these keys."""
    count = len(rows)
    columns: list[list[Any]] = [[None] * count for _ in keys]
    row_number = 0
    for row in rows:
        if type(row) is not cls or len(row) != len(keys) or row_number == count:
            return None
        for index in range(len(keys)):
            column = columns[index]
            try:
                if cls is dict:
                    record = row  # with a C type, for a quicker lookup
                    column[row_number] = record[keys[index]]
                else:
                    column[row_number] = row[keys[index]]
            except KeyError:
                return None
        row_number += 1
    return columns if row_number == count else None


def freeze(value: Any, tensor: type, atoms: frozenset[type]) -> tuple[Any, ...] | None:
    """A key that only equal values of equal types share, or None if `value` can have none.

    It may be made of dicts, lists, tuples, floats and the `atoms`. Of a `tensor` with one or more
    axes, it tells all but the numbers.
    """
    key: list[Any] = []
    pending = [value]
    while pending and len(key) < 1 << 14:
        value = pending.pop()
        cls = type(value)
        if cls is dict:
            for name in value:
                pending.append(name)
                pending.append(value[name])
            value = len(value)
        elif cls is list or cls is tuple:
            pending.extend(value)
            value = len(value)
        elif cls is float:
            value = value.hex()  # which tells the zeros apart, and makes NaN equal to itself
        elif cls is tensor and not value.is_nested and value.ndim:
            value = value.dtype, value.device, value.shape
        elif cls not in atoms:
            return None
        key.append(cls)
        key.append(value)
    return None if pending else tuple(key)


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


def measure_blocks(
    blocks: list[Any], offsets: NDArray[Any], cls: Any, dtype: Any, rank: int, length_of: Any
) -> tuple[list[Any], list[int], int] | None:
    """Write the offsets of the first axis of `blocks`, which are arrays, None or empty rows.

    Returns the arrays that have a length, the longest size on each axis (-1 if none shows it), and
    how many axes come before those on which all agree. It returns None at an array of another
    rank or, unless `cls` is None, of another type or `dtype`. `length_of` may give the lengths of
    1-D arrays more quickly than their shapes do, and then the caller has to check their rank.
    """
    filled = []
    longest = [-1] * rank
    index = total = most = 0
    ragged = 1
    if len(offsets) != len(blocks) + 1:
        return None
    offsets[0] = 0
    for block in blocks:
        length = 0
        if block is not None and (type(block) not in (list, tuple, range) or block):
            if cls is not None and (type(block) is not cls or not _has_dtype(block, dtype)):
                return None
            if length_of is not None:
                length = length_of(block)
            else:
                shape = getattr(block, "shape", None)
                if not shape or (len(shape) != rank and shape[0]):
                    return None
                length = shape[0]
                for axis in range(1, rank):
                    if not shape[axis - 1]:  # what is empty has no say on the axes within it
                        break
                    if shape[axis] != longest[axis]:
                        ragged = max(ragged, axis + 1) if longest[axis] >= 0 else ragged
                        longest[axis] = max(longest[axis], shape[axis])
        if length:
            filled.append(block)
        total += length
        most = max(most, length)
        index += 1
        if index == len(offsets):
            return None
        offsets[index] = total
    longest[0] = most
    return (filled, longest, ragged) if index + 1 == len(offsets) else None


def with_gaps(blocks: list[Any], offsets: NDArray[Any], size: int, gaps: list[Any]) -> list[Any]:
    """The blocks that have a length, each followed by the one of `gaps` that makes up `size`."""
    parts = []
    index = 0
    for block in blocks:
        if index + 1 >= len(offsets):
            break
        length = offsets[index + 1] - offsets[index]
        if length:
            parts.append(block)
        if 0 < size - length < len(gaps):
            parts.append(gaps[size - length])
        index += 1  # noqa: SIM113 (compiled, enumerate would box it)
    return parts


def _has_dtype(block: Any, dtype: Any) -> bool:
    return dtype is None or (found := block.dtype) is dtype or bool(found == dtype)

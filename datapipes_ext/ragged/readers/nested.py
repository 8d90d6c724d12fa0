"""Reading nested lists, one level at a time."""

from typing import Any

import numpy as np
from torch import Tensor

from ...kernels import lists
from ..columns import Column
from ..dtypes import Array, is_numeric
from ..nesting import Nesting
from ..options import MAX_AXES
from ..runs import lengths_of, offsets_of
from .arrays import wrong_rank
from .blocks import Blocks
from .nodes import AXES, PYTHON_NUMBERS, Nodes, is_array, is_number, not_a_number
from .numbers import Numbers, cut_rows

_MANY_ROWS = 1 << 20


def read_lists(samples: list[Any], nesting: Nesting, nodes: Nodes) -> Column:
    leaf: Any = samples
    rank = -1
    while type(leaf) is list and leaf and rank < MAX_AXES - 1:
        leaf, rank = leaf[0], rank + 1
    if type(leaf) is Tensor and not leaf.is_nested and leaf.numel():
        rank += leaf.ndim
    elif type(leaf) not in PYTHON_NUMBERS:
        leaf, rank = nodes.first_leaf(samples, nesting)
    options = nesting.options
    if leaf is None:
        rank = max(rank, options.required_axes, (options.ndim or 1) - 1)
    level = samples.copy()
    levels: list[tuple[list[Any], Array]] = []
    for axis in range(rank):
        if axis:
            _check_before_descending(level, rank - axis, nesting)
            level = lists.flatten(level)
        offsets = np.empty(len(level) + 1, np.int64)
        longest = lists.measure(level, offsets)
        if longest >= 0:
            starts = nesting.add(offsets, longest)
        else:
            blocks = _as_blocks(level, nodes)
            if blocks is not None:
                try:
                    return Blocks(nesting, blocks, rank - axis)
                except RuntimeError:
                    # A strided nested tensor has the type of any other, but no shape.
                    if not any(getattr(block, "is_nested", False) for block in blocks):
                        raise
            level = _as_rows(level, rank - axis, nesting, nodes)
            offsets = offsets_of(np.fromiter(map(len, level), np.int64, len(level)))
            starts = nesting.add(offsets)
        levels.append((level, offsets))
        # The compiled loop cuts the innermost lists as it reads them.
        if starts is not None and (longest < 0 or axis < rank - 1):
            level = cut_rows(level, nesting)
        if longest < 0:
            nesting.check_size(_least_itemsize(nesting))
            # In the last axis arrays stay whole, and are joined with the numbers later.
            whole = (list, Tensor, np.ndarray) if axis == rank - 1 else list
            level = [row if isinstance(row, whole) else list(row) for row in level]
    if not rank:
        levels, level = [([samples], np.array([0, len(level)]))], [level]
    return Numbers(nesting, level, type(leaf), nodes, levels)


def _least_itemsize(nesting: Nesting) -> int:
    options = nesting.options
    return options.dtype.itemsize if options.dtype and "dtype" not in options.shared else 1


def _check_before_descending(rows: list[Any], axes_left: int, nesting: Nesting) -> None:
    """Refuse early: lists that share their rows can stand for far more than they occupy."""
    if nesting.count < _MANY_ROWS:
        return
    nesting.check_rows(nesting.count)
    row = rows[lengths_of(nesting.offsets[-1]).argmax()]
    deeper: list[int] = []
    while nesting.options.pads and len(deeper) < axes_left:
        row = max((child for child in row if type(child) in AXES), key=len, default=())
        limit, tail = nesting.options.cut(len(nesting.offsets) + len(deeper))
        row = row[-limit:] if tail else row[:limit]
        deeper.append(len(row))
    nesting.check_size(_least_itemsize(nesting), deeper)


def _as_blocks(level: list[Any], nodes: Nodes) -> list[Any] | None:
    """The level as arrays and None, unless it has lists with items, or numbers."""
    types = set(map(type, level))
    if types == {Tensor}:
        return level
    if types == {np.ndarray} and all(map(is_numeric, {node.dtype for node in level})):
        return level
    blocks = [nodes.plain(node) for node in level]
    blocks = [None if type(node) in AXES and not node else node for node in blocks]
    arrays = [is_array(node) for node in blocks if node is not None]
    return blocks if arrays and all(arrays) else None


def _as_rows(level: list[Any], rank: int, nesting: Nesting, nodes: Nodes) -> list[Any]:
    rows = [nodes.plain(node) for node in level]
    for index, row in enumerate(rows):
        if row is None:
            rows[index] = []
        elif is_number(row) or (is_array(row) and row.ndim > rank):
            raise wrong_rank(nesting.path(index), row, rank)
        elif type(row) not in AXES and not is_array(row):
            raise not_a_number(nesting.path(index), row)
    return rows

"""Finding where in a column a fault lies. This runs only after one, so good batches never pay."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...containers.deferred import Selection
from ...containers.dtypes import Array
from ...containers.ragged import Ragged
from ...containers.runs import choose_rows, indices_of, lengths_of
from ...errors import describe
from ..inputs.fields import sparse_error
from ..inputs.nodes import ROWS, is_array, is_number, not_a_number, plain
from .packed import cut_axes
from .plan import Axis, ColumnPlan, TooLong
from .values import BadItem

_NESTING = "All numbers must be nested equally deep."


def explain(fault: TooLong | BadItem, data: Any, plan: ColumnPlan) -> ValueError:
    if type(data) is Selection:  # its values, which may be far too many, are not needed
        starts, axes = choose_rows(data.source.axes, data.rows)
        count = axes[-1].item(-1) if axes else len(starts)
        data = Ragged._from_arrays(
            torch.empty(count, *data.source.values.dense, device="meta"), axes
        )
    if isinstance(fault, BadItem):
        path = plan.place.at(*_before_cuts(fault.indices, data, plan.axes))
        return ValueError(path + fault.message)
    indices = _row_of_length(data, plan, fault.axis, fault.length)
    return ValueError(fault.message.replace("{row}", plan.place.at(*indices)))


def _before_cuts(indices: Sequence[int], data: Any, axes: Sequence[Axis]) -> list[int]:
    """Where an item is in the user's data, given where it is once tails are kept."""
    found = list(indices)
    for depth, axis in enumerate(axes[: len(found) - 1], 1):
        if any(deeper.tail for deeper in axes[depth - 1 :]):
            data = data[found[depth - 1]]
            found[depth] += max(len(data) - axis.limit, 0) if axis.tail else 0
    return found


def _row_of_length(data: Any, plan: ColumnPlan, axis: int, length: int) -> Sequence[int]:
    if isinstance(data, Tensor):
        return [0]
    if isinstance(data, Ragged):
        offsets: list[Array] = cut_axes(data._unfold(axis + 1)._offsets.arrays(), plan.axes)[0]
        row = int(np.argmax(lengths_of(offsets[axis]) >= length))
        return _before_cuts(indices_of(row, offsets[:axis]), data, plan.axes)

    def is_that_long(node: Any, depth: int) -> bool:
        shape = node.shape if is_array(node) else [len(node)] if type(node) in ROWS else []
        return 0 <= axis - depth < len(shape) and shape[axis - depth] >= length

    return _search(data, plan.axes[:axis], is_that_long)[0] or [0]


def _search(
    rows: Any, axes: Sequence[Axis], matches: Callable[[Any, int], bool]
) -> tuple[tuple[int, ...], Any]:
    """The path to the first kept node that `matches` with its depth, and that node."""
    visited = set()

    def search(row: Any, path: tuple[int, ...], kept: slice) -> Any:
        depth = len(path)
        for index in range(len(row))[kept][: 1 if type(row) is range else None]:
            node = plain(row[index])
            if matches(node, depth):
                return (*path, index), node
            if type(node) in ROWS and depth < len(axes) and (id(node), depth) not in visited:
                visited.add((id(node), depth))
                if found := search(node, (*path, index), axes[depth].kept):
                    return found
        return None

    return search(rows, (), slice(None)) or ((), None)


def wrong_node(rows: list[Any], plan: ColumnPlan) -> Exception:
    """The error for lists that, though their nodes are plain, are not as their first leaf is."""
    field = plan.field

    def is_wrong(node: Any, depth: int) -> bool:
        axes = field.axes - depth
        if type(node) in ROWS:
            return not axes or (depth >= field.depth and bool(node))
        if isinstance(node, Tensor) and node.layout is not torch.strided:
            return True
        if is_array(node):
            return bool(node.ndim != axes and (node.shape[0] or not axes))
        return node is not None and bool(axes)

    path, node = _search(rows, plan.axes, is_wrong)
    if not path:
        return changed_error(plan)
    place, axes = plan.place.at(*path), field.axes + 1 - len(path)
    if isinstance(node, Tensor) and node.layout is not torch.strided:
        return sparse_error(place)
    expected = f"a list or array of rank {axes}" if axes else "a number"
    hint = (
        " If this is one sample, batch it first." if len(path) == 1 and not plan.place.keys else ""
    )
    return ValueError(
        f"{place}: expected {expected}, as elsewhere at this depth, got {describe(node)}. "
        f"{_NESTING}{hint}"
    )


def changed_error(plan: ColumnPlan) -> RuntimeError:
    return RuntimeError(f"A list in {plan.place} changed while it was being read.")


def first_object(rows: list[Any], plan: ColumnPlan) -> TypeError | None:
    """The error for objects where numbers are needed, unless the rows show none."""

    def is_object(node: Any, depth: int) -> bool:
        return not (node is None or type(node) in ROWS or is_array(node) or is_number(node))

    path, node = _search(rows, [Axis()] * plan.field.depth, is_object)
    return not_a_number(plan.place.at(*path), node) if path else None

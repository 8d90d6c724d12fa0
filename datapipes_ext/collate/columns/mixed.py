"""Nested lists of single numbers of any types, which are sorted by type and converted in bulk."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...containers import dtypes
from ...containers.dtypes import Array
from ...containers.placement import move
from ...containers.runs import indices_of
from ..inputs.fields import Kind, Misfit, leaf_type
from ..inputs.nodes import is_number
from . import levels
from .pad import Written, pad_packed
from .plan import ColumnPlan
from .values import BadItem, Group, Packed, settle

_WIDEST: dict[type, Any] = {bool: np.bool_, float: np.float64, complex: np.complex128}


def pad(rows: list[Any], plan: ColumnPlan) -> Written:
    return pad_packed(pack(rows, plan), plan)


def pack(rows: list[Any], plan: ColumnPlan) -> Packed:
    walk = levels.measure(rows, plan)
    plan.check_size(walk.shape, [walk.count])
    items, offsets = levels.items_of(walk, plan)
    by_type = _by_type(items)
    missing = by_type.pop(type(None), None)
    if not all(is_number(items[positions[0]]) for positions in by_type.values()):
        raise Misfit
    fill = plan.options.fill_null
    if by_type or missing is None or fill is None:
        check_leaf_types({leaf_type(items[positions[0]]) for positions in by_type.values()}, plan)
    elif not plan.field.leaf_types:
        # The fills are its only numbers, so its dtype must hold both.
        pads_floats = plan.pads and plan.axes and type(plan.options.padding) is float
        raise Misfit(plan.field._replace(dtype=frozenset({float if pads_floats else type(fill)})))
    groups = []
    for positions in by_type.values():
        chosen = items if len(positions) == len(items) else [items[i] for i in positions.tolist()]
        groups += _convert(chosen, positions, plan, offsets)
    if not all(map(np.array_equal, offsets, levels.axes_of(walk))):
        raise Misfit  # converting has run the user's code, such as __index__
    nulls = None
    if missing is not None:
        nulls = torch.zeros(len(items), dtype=torch.bool, device="cpu")
        nulls.numpy()[missing] = True
    elif len(groups) == 1:
        groups[0].positions = None
    return settle(plan, groups, offsets, nulls)


def check_leaf_types(found: set[Any], plan: ColumnPlan) -> None:
    """Only the leaves that are kept have a say in the dtype."""
    if plan.field.kind is not Kind.EMPTY and found != plan.field.leaf_types:
        raise Misfit(plan.field._replace(kind=Kind.MIXED, dtype=frozenset(found)))


def _by_type(items: list[Any]) -> dict[Any, Array]:
    """The positions of the items of each type and, among arrays, of each dtype and layout."""
    keys: list[Any] = list(map(type, items))
    if any(issubclass(cls, Tensor | np.ndarray) for cls in set(keys)):
        keys = list(map(_array_key, items))
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    if len(numbers) == 1:
        return {keys[0]: np.arange(len(keys))}
    numbered = np.fromiter(map(numbers.__getitem__, keys), np.int32, len(keys))
    return {key: np.flatnonzero(numbered == number) for key, number in numbers.items()}


def _array_key(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.dtype, item.ndim, item.layout
    if item is np.ma.masked:
        return type(None)
    return (item.dtype, item.ndim) if isinstance(item, np.ndarray) else type(item)


def _convert(
    items: list[Any], positions: Array, plan: ColumnPlan, offsets: list[Array]
) -> list[Group]:
    """Convert items that have one type and dtype."""
    first, kind = items[0], leaf_type(items[0])
    if isinstance(first, Tensor):
        if first.layout is not torch.strided:
            raise Misfit
        return [Group(torch.stack(on_one_device(items, positions, plan, offsets)), positions)]
    if not isinstance(kind, type):
        return [Group(dtypes.from_numpy(np.fromiter(items, first.dtype, len(items))), positions)]
    if kind is not int:
        values = torch.from_numpy(np.fromiter(items, _WIDEST[kind], len(items)))
        return [Group(values, positions, kind is float)]
    items = items if type(first) is int else [*map(operator.index, items)]
    try:
        return [Group(torch.from_numpy(np.fromiter(items, np.int64, len(items))), positions)]
    except OverflowError:
        return _huge_integers(items, positions, plan, offsets)


def _huge_integers(
    items: list[int], positions: Array, plan: ColumnPlan, offsets: list[Array]
) -> list[Group]:
    rounds = plan.rounds and plan.dtype.is_floating_point
    by_width: dict[type, list[int]] = {}
    for index, item in enumerate(items):
        if -(2**63) <= item < 2**64:
            by_width.setdefault(np.int64 if item < 2**63 else np.uint64, []).append(index)
        elif rounds and abs(item) < 2**1023:
            by_width.setdefault(np.float64, []).append(index)
        else:
            raise BadItem(
                indices_of(int(positions[index]), offsets),
                f": an int of {item.bit_length()} bits fits no integer dtype. Pass a float dtype "
                "to allow rounding.",
            )
    return [
        Group(torch.from_numpy(np.array([items[i] for i in chosen], width)), positions[chosen])
        for width, chosen in by_width.items()
    ]


def on_one_device(
    tensors: list[Tensor], positions: Sequence[int] | Array, plan: ColumnPlan, offsets: list[Array]
) -> list[Tensor]:
    """`tensors`, moved to the device that the options give if they are on several."""
    devices = [tensor.device for tensor in tensors]
    if len(set(devices)) <= 1:
        return tensors
    if plan.options.device is not None:
        return [move(tensor, plan.options.device) for tensor in tensors]
    index = next(index for index, device in enumerate(devices) if device != devices[0])
    raise BadItem(
        indices_of(int(positions[index]), offsets),
        f" is on {devices[index]}, but the first is on {devices[0]}. Pass device= to "
        "say where the batch belongs.",
    )

"""Giving the leaves of a column their planned dtype, without changing any of them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...containers import dtypes
from ...containers.dtypes import Array
from ...containers.placement import move
from ...containers.runs import filled, indices_of, take
from .plan import ColumnPlan


@dataclasses.dataclass(slots=True)
class Packed:
    """A column that has been read."""

    values: Tensor
    offsets: list[Array]  # of each ragged axis, after any cut
    nulls: Tensor | None = None  # only in a column that keeps them


@dataclasses.dataclass(slots=True)
class Group:
    """The leaves of a column that have one type."""

    values: Tensor
    positions: Array | range | None = None  # in the column; None if the group is all of it
    are_python_floats: bool = False


class BadItem(Exception):
    """The item at these indices, which count what is kept of each row, cannot be taken.

    The message goes on from the path of the item.
    """

    def __init__(self, indices: Sequence[int], message: str) -> None:
        self.indices, self.message = indices, message


def settle(
    plan: ColumnPlan, groups: Sequence[Group], offsets: list[Array], nulls: Tensor | None = None
) -> Packed:
    """Join groups into the values of a column, with `fill_null` wherever `nulls` is true."""
    options, kept_nulls = plan.options, None
    if nulls is not None and options.fill_null is None and options.keeps_nulls:
        kept_nulls, nulls = nulls, None
    if nulls is not None and nulls.is_cpu and not np.count_nonzero(nulls.numpy()):
        nulls = None
    if nulls is not None and options.fill_null is None:
        for position in nulls.reshape(-1).nonzero()[:1]:
            message = (
                ": expected a number, got a null. Pass fill_null to give missing numbers a value."
            )
            raise BadItem(_indices(Group(nulls), int(position), offsets), message)
        nulls = None
    dtype = plan.dtype
    if len(groups) == 1 and groups[0].positions is None:
        values = _cast(groups[0], dtype, plan, offsets)
    else:
        parts = [_cast(group, dtype, plan, offsets) for group in groups]
        values = _interleave(parts, groups, nulls if kept_nulls is None else kept_nulls, dtype)
    if nulls is not None:
        values = filled(values, nulls, plan.fill("fill_null"))
    return Packed(values, offsets, kept_nulls)


def _cast(group: Group, dtype: torch.dtype, plan: ColumnPlan, offsets: list[Array]) -> Tensor:
    values = group.values
    if values.dtype is dtype:
        return values
    # Reading values on an accelerator stalls it, so there a cast that was asked for is trusted.
    if values.is_cpu or not (plan.rounds or values.is_meta):
        index = dtypes.first_change(values, dtype, rounding=plan.rounds)
        if index is None and group.are_python_floats and not plan.rounds:
            index = dtypes.first_moved_by_one(values, dtype)
        if index is not None:
            fix = "Choose a dtype that holds it"
            if not plan.rounds:
                fix = "Pass a dtype that holds it, or a float dtype to allow rounding"
            value = values.reshape(-1)[index].item()
            if group.are_python_floats and abs(value) <= 2**53 and value % 1 == 0:
                value = int(value)  # as it may have been, before it joined the floats
            raise BadItem(
                _indices(group, index, offsets),
                f": {value!r} would change in {dtype}, the dtype of {plan.place}. {fix}.",
            )
    return dtypes.cast(values, dtype)


def _indices(group: Group, flat_index: int, offsets: list[Array]) -> list[int]:
    item, *inner = map(int, np.unravel_index(flat_index, tuple(group.values.shape)))
    item = item if group.positions is None else int(group.positions[item])
    return [*indices_of(item, offsets), *inner]


def _interleave(
    parts: list[Tensor], groups: Sequence[Group], nulls: Tensor | None, dtype: torch.dtype
) -> Tensor:
    count = sum(map(len, parts)) if nulls is None else len(nulls)
    if not parts:
        return torch.zeros(count, dtype=dtype, device="cpu")
    device = next((part.device for part in parts if not part.is_cpu), None)
    joined = torch.cat([move(part, device) for part in parts])
    if type(groups[0].positions) is range:  # arrays, which follow one another
        return joined
    # Cells that no group covers are null, and may take any value until they are filled.
    sources = np.zeros(count, np.int64)
    sources[np.concatenate([group.positions for group in groups])] = np.arange(len(joined))
    return take(joined, sources)

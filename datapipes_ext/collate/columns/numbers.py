"""Nested lists of Python's numbers, or of one type of NumPy's, which the compiled loop writes."""

import dataclasses
from typing import Any

import torch
from numpy import ndarray
from torch import from_numpy

from ...containers import dtypes
from ...containers.dtypes import TO_NUMPY
from ...kernels import nested
from ..inputs.fields import PYTHON_NUMBERS, Misfit
from . import levels
from .pad import Written, pad_packed
from .plan import ColumnPlan
from .values import Group, Packed, settle

_WRITTEN = dtypes.COMPILED_DTYPES | {torch.bool}
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclasses.dataclass(slots=True)
class _Writers:
    direct: nested.Writer | None  # of the planned dtype, if no check but the loop's is needed
    wide: nested.Writer  # of a dtype that holds the leaves as they are
    mask: nested.Writer | None


def can_read(plan: ColumnPlan) -> bool:
    (leaf,) = plan.field.leaf_types
    return leaf in _WIDEST or leaf in _WRITTEN


def prepare(plan: ColumnPlan) -> _Writers:
    (leaf,) = plan.field.leaf_types
    wide = _WIDEST.get(leaf, leaf)
    is_direct = plan.dtype in _WRITTEN and (leaf in _WIDEST or plan.dtype is leaf)
    is_padded = plan.pads and bool(plan.axes)
    if is_padded and plan.fill_problem("padding"):
        is_direct = False  # a later leaf may still widen the dtype, so it is too soon to raise
    mask = None
    if plan.masks:
        mask = nested.Writer(TO_NUMPY[plan.options.mask_dtype], 0, None, 0, 0, 0.0, None)
    fill = plan.options.padding if is_padded else 0
    direct = _writer(plan, plan.dtype, fill, plan.rounds) if is_direct else None
    return _Writers(direct, _writer(plan, wide, 0, False), mask)


def _writer(
    plan: ColumnPlan, dtype: torch.dtype, fill: dtypes.Number, rounds: bool
) -> nested.Writer:
    kind, null = plan.field.kind, plan.options.fill_null
    lowest, highest, largest = 1, 0, 0.0
    if kind in (int, float):
        lowest, highest = dtypes.exact_integers(
            torch.int64 if rounds and dtype.is_floating_point else dtype
        )
    if kind is float and dtype.is_floating_point:
        # Beyond the exact integers, a float may move by 1 or more, which needs a closer look.
        exact = rounds or dtype is torch.float64
        largest = torch.finfo(dtype).max if exact else float(highest)
    if null is not None:
        fits = not plan.fill_problem("fill_null")
        null = _as_written(null, dtype) if fits and dtypes.holds(dtype, null) else None
    fill = _as_written(fill, dtype)
    return nested.Writer(TO_NUMPY[dtype], fill, kind, lowest, highest, largest, null)


def _as_written(value: dtypes.Number, dtype: torch.dtype) -> dtypes.Number:
    if type(value) is int and not value:
        return 0
    return float(value.real) if dtype.is_floating_point else int(value.real)


def pad(rows: list[Any], plan: ColumnPlan) -> Written:
    direct = plan.prepared.direct
    if direct is None or plan.joins:
        return pad_packed(pack(rows, plan), plan)
    walk = plan.ruler.measure(rows)
    if not walk.complete:
        raise levels.refusal(walk, plan)
    shape = walk.shape
    if plan.resizes or walk.cells > plan.max_cells:
        shape = plan.fit(shape)
    out = direct.write(walk, shape)
    if type(out) is not ndarray:
        _check_kind(out, plan)
        return pad_packed(pack(rows, plan), plan)
    if not (plan.masks or plan.needs_offsets):
        return from_numpy(out), None, None
    mask = plan.prepared.mask and plan.prepared.mask.write(walk, shape)
    if mask is list:
        raise Misfit
    offsets = levels.axes_of(walk) if plan.needs_offsets else None
    return from_numpy(out), offsets, None if mask is None else from_numpy(mask)


def pack(rows: list[Any], plan: ColumnPlan) -> Packed:
    direct, wide = plan.prepared.direct, plan.prepared.wide
    walk = levels.measure(rows, plan)
    if walk.count > plan.max_cells:
        plan.check_size(walk.shape, [walk.count])
    for writer in (direct, wide) if direct else (wide,):
        out = writer.write(walk, None)
        if type(out) is ndarray:
            values, offsets = from_numpy(out), levels.axes_of(walk)
            if writer is direct:
                return Packed(values, offsets)
            return settle(plan, [Group(values, None, plan.field.kind is float)], offsets)
        _check_kind(out, plan)
    raise Misfit


def _check_kind(refused: type, plan: ColumnPlan) -> None:
    """Raise unless the leaf that the loop refused is of the planned kind, and only too large."""
    kind = plan.field.kind
    if kind not in PYTHON_NUMBERS or refused not in PYTHON_NUMBERS:
        raise Misfit
    if PYTHON_NUMBERS.index(refused) > PYTHON_NUMBERS.index(kind):
        raise Misfit(plan.field._replace(kind=refused))

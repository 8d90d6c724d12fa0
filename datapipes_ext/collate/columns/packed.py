"""Columns whose values lie in one buffer already: a `Selection`, a `Ragged` or a tensor.

Chosen rows are gathered and padded in one pass, which never touches what is cut. Most are done by
one compiled call for the whole batch, and come here as the tuple that it gives, if at all.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...containers import dtypes, runs
from ...containers.deferred import Selection, as_column
from ...containers.dtypes import TO_NUMPY, Array
from ...containers.offsets import NO_AXES
from ...containers.ragged import Ragged
from ...kernels.gather import Chunks, Rule
from ..inputs.fields import Kind, sparse_error
from .pad import Written, pad_packed, place, targets_of
from .plan import Axis, ColumnPlan
from .values import Group, Packed, settle

_BORROWED = Kind.BORROWED


def prepare(plan: ColumnPlan) -> bool:
    """Whether the values can go straight to their places, whatever their dtype and nulls."""
    return plan.ragged <= plan.field.depth and not plan.joins


def compiled_rule(plan: ColumnPlan, index: int, *, is_plain: bool) -> Rule | None:
    """How the one compiled call is to gather the column at `index`, if it can."""
    field, options, own = plan.field, plan.options, plan.field.dtype
    if field.kind is not Kind.SELECTED or field.depth > 1 or not plan.prepared:
        return None
    # NumPy and torch round float64 to float16 in different ways.
    if not {own, plan.dtype} <= TO_NUMPY.keys() or (plan.dtype is torch.half and own.itemsize == 8):
        return None
    bounds = None
    if not dtypes.always_holds(plan.dtype, own, plan.rounds):
        if dtypes.category(own) > min(dtypes.category(plan.dtype), dtypes.FLOAT):
            return None
        bounds = dtypes.safe_range(plan.dtype, plan.rounds or own.is_floating_point)
    pads = plan.pads and field.depth > 0
    padding = _scalar(plan, "padding") if pads else None
    if pads and padding is None:
        return None
    return Rule(
        index,
        plan.axes[0] if field.depth else Axis(),
        padding,
        _scalar(plan, "fill_null"),
        None if own is plan.dtype else TO_NUMPY[plan.dtype],
        bounds,
        plan.max_cells,
        keeps_nulls=options.keeps_nulls and options.fill_null is None and not plan.pads,
        masks=pads and plan.masks,
        is_plain=is_plain,
    )


def _scalar(plan: ColumnPlan, option: str) -> Any:
    """A fill in the stored dtype, unless casting that would give another value than the plan's."""
    value, own = getattr(plan.options, option), plan.field.dtype
    if value is None or plan.fill_problem(option) or not dtypes.holds(own, value):
        return None
    if own is not plan.dtype and not (isinstance(value, int) or value in (0, -1) or value != value):
        return None
    return np.array(runs.word_of(value, own), runs.word_type(own.itemsize)).view(TO_NUMPY[own])[()]


def pack(data: Any, plan: ColumnPlan) -> Packed:
    if type(data) is tuple:
        return Packed(*_as_tensors(*data))
    return _packed(_as_ragged(data, plan)[0], data, plan)


def pad(data: Any, plan: ColumnPlan) -> Written:
    if type(data) is tuple:
        return _as_tensors(*data)
    if type(data) is Selection and plan.prepared and data.depth and data.dtype is plan.dtype:
        source = data.source
        if source.nulls is None and isinstance(source.values, Chunks):
            starts, offsets = runs.choose_rows(source.axes, data.rows, plan.axes)
            shape = plan.fit(runs.padded_shape(offsets), source.values.dense)
            fill = runs.word_of(plan.fill("padding"), plan.dtype)
            targets = targets_of(offsets, shape, plan.axes)
            array = runs.place_chunks(source.values, starts, offsets[-1], targets, shape, fill)
            return runs.from_words(array, plan.dtype), offsets, None
    ragged, width = _as_ragged(data, plan)
    values = ragged._values
    if ragged.offsets and ragged.nulls is None and values.dtype is plan.dtype and not plan.joins:
        offsets, cut, longest = cut_axes(_checked_axes(ragged), plan.axes)
        shape = plan.fit(longest, values.shape[1:])
        return place(Packed(values, offsets), plan, plan.axes, shape, cut, ragged.offsets)
    return pad_packed(_packed(ragged, data, plan), plan, width)


def _as_tensors(values: Array, offsets: list[Array], flags: Array | None) -> Written:
    return torch.from_numpy(values), offsets, None if flags is None else torch.from_numpy(flags)


def cut_axes(
    axes: Sequence[Array], rules: Sequence[Axis]
) -> tuple[list[Array], Array | None, tuple[int, ...]]:
    """The new offsets, where each innermost row starts unless none is cut, and the padded shape."""
    shape = runs.padded_shape(axes)
    if all(size <= rule.limit for size, rule in zip(shape[1:], rules, strict=False)):
        return list(axes), None, shape
    starts, kept = runs.choose_rows(axes, np.arange(shape[0], dtype=np.int64), rules)
    return kept, starts, runs.padded_shape(kept)


def _as_ragged(data: Any, plan: ColumnPlan) -> tuple[Ragged, int]:
    """The column with the ragged axes of the plan, and the width of any vectors that it lacks."""
    if type(data) is Selection:
        source = data.source
        starts, offsets = runs.choose_rows(source.axes, data.rows, plan.axes)
        count = offsets[-1].item(-1) if offsets else len(starts)
        longest = runs.padded_shape(offsets) if offsets else ()
        plan.check_size(longest, (count, *source.values.dense))
        data = as_column(source.read(starts, offsets), source.dtype)
    if isinstance(data, Tensor):
        if data.layout is not torch.strided:
            raise sparse_error(str(plan.place))
        data = Ragged._of(data, NO_AXES)
    if plan.ragged:
        data = data._unfold(plan.ragged)
    if data.nulls is not None and plan.options.fill_null is None and not plan.options.keeps_nulls:
        return _without_missing_vectors(data, plan)
    return data, 0


def _checked_axes(ragged: Ragged) -> list[Array]:
    axes = ragged._offsets.arrays()
    for offsets, items in zip(
        axes, [*(len(a) - 1 for a in axes[1:]), len(ragged._values)], strict=True
    ):
        if not len(offsets) or offsets.item(-1) != items:
            raise runs.corrupt_offsets()
    return axes


def _packed(ragged: Ragged, given: Any, plan: ColumnPlan) -> Packed:
    """The values that are kept, in their planned dtype. Checks must not see what was cut."""
    values, nulls = ragged._values, ragged.nulls
    offsets: list[Array] = []
    starts: Array | None = None
    longest: tuple[int, ...] = ()
    if ragged.offsets:
        offsets, starts, longest = cut_axes(_checked_axes(ragged), plan.axes)
    plan.check_size(longest, (offsets[-1].item(-1), *values.shape[1:]) if offsets else values.shape)
    if starts is not None:
        values = runs.gather_runs(values, starts, offsets[-1])
        nulls = None if nulls is None else runs.gather_runs(nulls, starts, offsets[-1])
    packed = settle(plan, [Group(values)], offsets, nulls)
    # No result may lie in NumPy's memory, which may be read-only.
    if plan.field.kind is _BORROWED and packed.values.data_ptr() == given._values.data_ptr():
        packed.values = packed.values.clone()
    return packed


def _without_missing_vectors(data: Ragged, plan: ColumnPlan) -> tuple[Ragged, int]:
    """Make an empty row, as a null list is, of each vector of a fixed width that is all null."""
    depth = plan.field.depth
    if not plan.field.rank or data.nulls is None or not data.nulls.numel():
        return data, 0
    axes = data._offsets.arrays()
    count = axes[depth - 1].item(-1) if depth else len(data)
    present = ~data.nulls.reshape(count, -1).all(1).numpy(force=True)
    if present.all():
        return data, 0
    vectors = Ragged._from_arrays(data._values, axes[depth:], data.nulls)._unfold(1)
    width, kept = len(vectors[0]), vectors[present]
    offsets = [*axes[:depth], runs.offsets_of(present * width), *kept._offsets.arrays()[1:]]
    return Ragged._from_arrays(kept._values, offsets, kept.nulls), width

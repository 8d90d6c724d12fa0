"""Columns that are packed already: a `Ragged`, or rows that are chosen from a table's column.

Chosen rows are gathered and padded in one pass, which never touches what is cut.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...containers import runs
from ...containers.dtypes import Array
from ...containers.ragged import Ragged
from ...containers.selection import Selection
from ..inputs.fields import Kind
from ..schema import as_ragged
from .pad import Written, compact, pad_packed, place, targets_of
from .plan import Axis, ColumnPlan
from .values import Group, Packed, settle

_BORROWED = Kind.BORROWED


def cut_axes(
    axes: Sequence[Array], rules: Sequence[Axis], rows: Array | None = None
) -> tuple[list[Array], Any, tuple[int, ...]]:
    """Cut the chosen `rows`, or all.

    Returns the new offsets, where each innermost row starts unless all values are kept, and the
    number of rows followed by the longest length on each axis.
    """
    kept: list[Array] = []
    starts = None
    longest = [len(axes[0]) - 1 if rows is None else len(rows)]
    for offsets, rule in zip(axes, rules, strict=False):
        if starts is not None:
            rows = runs.expand(starts, kept[-1])
        if rows is None:
            length = runs.longest_length(offsets)
            if kept and len(offsets) != kept[-1].item(-1) + 1:
                raise runs.corrupt_offsets()
            if length > rule.limit:
                rows = np.arange(len(offsets) - 1, dtype=np.int64)
        if rows is not None:
            starts, offsets, length = runs.choose_runs(offsets, rows, rule.limit, rule.tail)
        kept.append(offsets)
        longest.append(length)
    return kept, starts, tuple(longest)


def pack(data: Any, plan: ColumnPlan) -> Packed:
    packed = compact(_read(data, plan)[0])
    packed.values = _owned(packed.values, data, plan)
    return packed


def pad(data: Any, plan: ColumnPlan) -> Written:
    if type(data) is Selection and plan.prepared:
        if data.nulls is not None:
            words, nulls = data.words.gather(data.rows, None), data.nulls.gather(data.rows, None)
            return _filled(words, nulls, plan), [], None
        offsets, starts, longest = cut_axes(data.axes, plan.axes, data.rows)
        shape = plan.fit(longest, data.words.dense)
        fill = runs.word_of(plan.fill("padding", data.dtype), data.dtype)
        targets = targets_of(offsets, shape, plan.axes)
        words = data.words.place(starts, offsets[-1], targets, shape, fill)
        return runs.from_words(words, data.dtype), offsets, None
    packed, longest = _read(data, plan)
    if not packed.offsets:
        return _owned(packed.values, data, plan), [], None
    if plan.joins:
        values, offsets, mask = pad_packed(packed, plan)
        return _owned(values, data, plan), offsets, mask
    return place(packed, plan, plan.axes, plan.fit(longest, packed.values.shape[1:]))


def prepare(plan: ColumnPlan) -> bool:
    """Whether chosen rows can go straight to their padded places."""
    field = plan.field
    fills = plan.options.fill_null is not None and plan.null_dtype is plan.dtype
    fits = field.dtype is plan.dtype and plan.ragged <= field.depth and not plan.joins
    return fits and (field.depth > 0 or fills)


def _filled(words: Array, nulls: Array, plan: ColumnPlan) -> torch.Tensor:
    """Single numbers that have just been gathered, with `fill_null` in place of their nulls."""
    if len(words) > plan.max_cells:
        plan.check_size([], words.shape)
    if np.count_nonzero(nulls):
        fill = runs.word_of(plan.fill("fill_null", plan.dtype), plan.dtype)
        np.putmask(words, nulls.view(np.bool_), fill)
    return runs.from_words(words, plan.dtype)


def _owned(values: torch.Tensor, data: Any, plan: ColumnPlan) -> torch.Tensor:
    """Copy values that still lie in NumPy's or Arrow's memory, which may be read-only."""
    is_borrowed = plan.field.kind is _BORROWED and values.data_ptr() == data.values.data_ptr()
    return values.clone() if is_borrowed else values


def _read(data: Any, plan: ColumnPlan) -> tuple[Packed, tuple[int, ...]]:
    if type(data) is Selection and data.nulls is not None:
        data = data.gather()
    elif type(data) is Selection:
        offsets, starts, longest = cut_axes(data.axes, plan.axes, data.rows)
        plan.check_size(longest, (offsets[-1].item(-1), *data.words.dense))
        values = runs.from_words(data.words.gather(starts, offsets[-1]), data.dtype)
        data = Ragged._from_arrays(values, offsets)
    elif not isinstance(data, Ragged):
        data = as_ragged(data, plan.place)
    if plan.ragged:
        data = data._unfold(plan.ragged)
    values, nulls, width = data.values, data.nulls, None
    if nulls is not None and plan.options.fill_null is None and not plan.options.keeps_nulls:
        data, width = _without_missing_vectors(data, plan)
        values, nulls = data.values, data.nulls
    axes = data._offsets.arrays()
    if not axes:
        if values.numel() > plan.max_cells:
            plan.check_size([], values.shape)
        return settle(plan, [Group(values)], [], nulls), ()
    if not len(axes[0]) or not len(axes[-1]) or axes[-1].item(-1) != values.shape[0]:
        raise runs.corrupt_offsets()
    offsets, starts, longest = cut_axes(axes, plan.axes)
    if width is not None:
        axis = plan.field.depth + 1
        longest = (*longest[:axis], min(width, plan.axes[axis - 1].limit), *longest[axis + 1 :])
    packed = Packed(values, offsets, starts, nulls, data.offsets)
    if values.dtype is plan.dtype and nulls is None and plan.pads:
        return packed, longest
    plan.check_size(longest, (offsets[-1].item(-1), *values.shape[1:]))
    # Checks must not see what was cut; on an accelerator only nulls are checked.
    if values.is_cpu or nulls is not None:
        packed = compact(packed)
    settled = settle(plan, [Group(packed.values)], offsets, packed.nulls)
    packed.values, packed.nulls = settled.values, settled.nulls
    return packed, longest


def _without_missing_vectors(data: Ragged, plan: ColumnPlan) -> tuple[Ragged, int | None]:
    """Make an empty row, as a null list is, of each vector of a fixed width that is all null."""
    depth = plan.field.depth
    if not plan.field.rank or data.nulls is None or not data.nulls.numel():
        return data, None
    axes = data._offsets.arrays()
    count = axes[depth - 1].item(-1) if depth else len(data)
    present = ~data.nulls.reshape(count, -1).all(1).numpy(force=True)
    if present.all():
        return data, None
    vectors = Ragged._from_arrays(data.values, axes[depth:], data.nulls)._unfold(1)
    width, kept = len(vectors[0]), vectors[present]
    offsets = [*axes[:depth], runs.offsets_of(present * width), *kept._offsets.arrays()[1:]]
    return Ragged._from_arrays(kept.values, offsets, kept.nulls), width

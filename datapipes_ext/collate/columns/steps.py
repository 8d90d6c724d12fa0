"""Choosing how each column is read, and turning what is read into what the user gets."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...containers import runs
from ...containers.container import Container
from ...containers.deferred import Selection
from ...containers.dtypes import Array
from ...containers.objects import Objects
from ...containers.offsets import Offsets
from ...containers.padded import Padded, masked_offsets
from ...containers.placement import move
from ...containers.ragged import Ragged
from ...errors import Place, describe
from ..inputs.fields import Field, Kind, Misfit
from ..inputs.forms import as_rows
from ..options import Options
from . import arrays, faults, mixed, numbers, packed
from .pad import mask_of, sides_of
from .plan import Axis, ColumnPlan, axes_wanted, declared_axes, plan_column

# The options that can name a column of objects. Any other says that it should hold numbers.
_FOR_OBJECTS = frozenset({"max_length", "keep", "counts"})


class ColumnStep(NamedTuple):
    """What is done with one column: ``run(data, plan)``.

    That gives the result or, if `gives_tuple`, a tuple of the result, its mask and its counts.
    """

    run: Callable[[Any, Any], Any] | None  # None if the column passes through as it is
    plan: Any
    gives_tuple: bool = False
    is_plain: bool = False  # whether the result is just the tensor that is read


def plan_step(field: Field, options: Options, place: Place) -> ColumnStep:
    if options.how == "drop":
        return ColumnStep(None, None)
    if options.how == "list":
        return ColumnStep(_list, options)
    if not field.holds_numbers:
        return _plan_objects(field, options, place)
    if field.is_packed and options.how == "pack":
        options = options._replace(keeps_nulls=True)
    declared = declared_axes(options, field.axes)
    joins_inner_axis = options.how == "concat" and declared and len(declared) == 1 and declared[0]
    plan = plan_column(field, options._replace(how="pack") if joins_inner_axis else options, place)
    if _wrong_rank(plan):
        return ColumnStep(_deepen, plan)
    _choose_reader(plan)
    has_extras = bool(options.counts and field.axes) or (plan.masks and options.mask is not True)
    is_unchanged = plan.dtype is field.dtype and not (plan.ragged or plan.masks or has_extras)
    if field.kind is Kind.FINISHED and is_unchanged:
        return ColumnStep(None if options.device is None else _move, options)
    if not plan.pads:
        return ColumnStep(_join_inner_axis if joins_inner_axis else _pack, plan, has_extras)
    is_plain = not (has_extras or plan.masks or plan.declared or options.device)
    if is_plain and field.kind is not Kind.SELECTED:
        return ColumnStep(plan.reader.pad, plan, True)  # which spares a call
    return ColumnStep(_pad, plan, has_extras, is_plain)


def _choose_reader(plan: ColumnPlan) -> None:
    field = plan.field
    reader: Any = mixed
    if field.is_packed:
        reader = packed
    elif field.rank:
        reader = arrays
    elif field.dtype is None and numbers.can_read(plan):
        reader = numbers
    plan.reader, plan.prepared = reader, None if reader is mixed else reader.prepare(plan)


def _wrong_rank(plan: ColumnPlan) -> str | None:
    options, axes = plan.options, plan.field.axes
    rank = axes + 1 - plan.joins
    if options.ndim not in (None, rank) and (axes or "ndim" in options.named):
        return f"ndim={options.ndim}, but {plan.place} has {rank} axes."
    # A single value is harmless on single numbers, which are never padded.
    if (wanted := axes_wanted(options, bool(axes))) > max(axes, 1):
        return (
            f"An option has entries for {wanted} axes, but {plan.place} has {axes} after the "
            "batch axis."
        )
    return None


def _deepen(data: Any, plan: ColumnPlan) -> None:
    """Add the axes that the options call for, if the rows are too empty to show them."""
    field = plan.field
    data = data.gather() if type(data) is Selection else data
    missing = axes_wanted(plan.options, True) - field.axes
    if not isinstance(data, Ragged) or len(data._values) or missing <= 0 or field.rank:
        raise ValueError(_wrong_rank(plan))
    axes = [*data._offsets.arrays(), *[np.zeros(1, np.int64)] * missing]
    deeper = field._replace(kind=Kind.PACKED, depth=len(axes))
    raise Misfit(deeper, Ragged._from_arrays(data._values.clone(), axes))


def _pad(data: Any, plan: ColumnPlan) -> Any:
    options = plan.options
    padded, offsets, mask = plan.reader.pad(data, plan)
    padded = move(padded, options.device)
    result: Any = padded
    declared = _declared_axes(offsets, plan)
    counts = _counts(offsets, declared, padded, plan)
    axes = plan.axes[plan.joins :]
    if plan.joins and offsets:
        offsets = offsets[1:]
        declared = declared and tuple(axis - 1 for axis in declared if axis)
    if plan.masks:
        if mask is None:
            mask = mask_of(offsets, tuple(padded.shape[: len(offsets) + 1]), axes)
        if declared:
            mask, offsets = _narrow_mask(mask, declared, plan), offsets[: declared[-1] + 1]
        mask = move(mask, padded.device)
        if options.mask is True:
            known = _offsets_on(padded, offsets, data)
            result = Padded(padded, mask, known, sides_of(axes), options.padding, declared)
        elif mask.dtype is not options.mask_dtype:
            mask = mask.to(options.mask_dtype)
    has_extras = counts is not None or (plan.masks and options.mask is not True)
    return (result, mask, counts) if has_extras else result


def _pack(data: Any, plan: ColumnPlan) -> Any:
    column = plan.reader.pack(data, plan)
    values, offsets, nulls = move(column.values, plan.options.device), column.offsets, column.nulls
    declared = _declared_axes(offsets, plan)
    while declared and len(offsets) > declared[-1] + 1:
        shape = len(offsets[-1]) - 1, runs.longest_length(offsets[-1]), *values.shape[1:]
        values, nulls = values.reshape(shape), None if nulls is None else nulls.reshape(shape)
        offsets = offsets[:-1]
    result: Any = values
    if offsets or nulls is not None:
        nulls = None if nulls is None else move(nulls, values.device)
        result = Ragged._of(values, _offsets_on(values, offsets, data), nulls)
    counts = _counts(offsets, declared, values, plan)
    return result if counts is None else (result, None, counts)


def _join_inner_axis(data: Any, plan: ColumnPlan) -> Any:
    """Join rows along their one ragged axis, as for the ``[2, edges]`` of graphs."""
    packed = _pack(data, plan)
    ragged = packed[0] if type(packed) is tuple else packed
    *outer, last = ragged._offsets.arrays()
    sizes = [runs.longest_length(offsets) for offsets in outer]
    count, lengths = max(math.prod(sizes), 1), runs.lengths_of(last)
    filled = np.count_nonzero(runs.lengths_of(outer[0])) if len(lengths) else 0
    if len(lengths) != filled * count or np.ptp(lengths.reshape(-1, count), axis=1).any():
        raise ValueError(
            f'how="concat" joins the rows of {plan.place} along their one ragged axis, but the '
            "lists within one row differ in length. To pad that axis, name the first one too."
        )
    # The innermost runs of all rows, in the order of their places within a row.
    order = np.arange(len(lengths), dtype=np.int64).reshape(-1, count).T.ravel()
    starts, offsets, _ = runs.choose_runs(last, order)
    values = runs.gather_runs(ragged.values, starts, offsets)
    joined = values.view(*sizes, len(values) // count, *values.shape[1:])
    return (joined, *packed[1:]) if type(packed) is tuple else joined


def _declared_axes(offsets: list[Array], plan: ColumnPlan) -> tuple[int, ...] | None:
    """The axes that `ragged_axes` names, having checked that rows agree on all the others."""
    declared = plan.declared
    for axis in range(plan.joins, len(offsets)) if declared else ():
        lengths = runs.lengths_of(offsets[axis])
        if declared and axis < declared[-1]:
            lengths = lengths[lengths > 0]  # an empty row has no say
        if declared and axis not in declared and len(lengths) and np.ptp(lengths):
            raise ValueError(
                f"ragged_axes={plan.options.ragged_axes} says that the rows of {plan.place} agree "
                f"on axis {axis}, but its size is from {lengths.min()} to {lengths.max()}. "
                "Name that axis too."
            )
    return declared


def _narrow_mask(mask: Tensor, declared: tuple[int, ...], plan: ColumnPlan) -> Tensor:
    """The mask without the axes that are not declared ragged."""
    others = tuple(axis + 1 for axis in range(mask.ndim - 1) if axis not in declared)
    narrow = mask.any(others) if others else mask
    # Within an array, rows have one length by nature; only lists can differ.
    may_differ = plan.field.depth > 1 and any(axis <= declared[-1] for axis in others)
    if may_differ and mask.is_cpu and not torch.equal(mask.all(others), narrow):
        raise ValueError(
            f"No mask over just ragged_axes={plan.options.ragged_axes} fits {plan.place}, since "
            "the lists within one row differ in length. Name the outer axis too."
        )
    return narrow


def _counts(offsets: Any, declared: Any, beside: Tensor, plan: ColumnPlan) -> Tensor | None:
    if not (plan.options.counts and plan.axes):
        return None
    if declared and not plan.joins:
        offsets = masked_offsets(offsets, declared[:1])
    if not offsets:  # vectors of one width
        return beside.new_full(beside.shape[:1], beside.shape[1], dtype=torch.int64)
    return move(torch.from_numpy(runs.lengths_of(offsets[0])), beside.device)


def _offsets_on(values: Tensor, offsets: list[Array], data: Any) -> Offsets:
    """`offsets` beside `values`. Those of a `Ragged` that was not cut need no second upload."""
    if not values.is_cpu and isinstance(data, Ragged) and data.device == values.device:
        own = data._offsets.arrays()
        if len(own) == len(offsets) and all(map(np.array_equal, own, offsets)):
            return data._offsets
    return Offsets.from_arrays(offsets, values.device)


def _plan_objects(field: Field, options: Options, place: Place) -> ColumnStep:
    allowed = _FOR_OBJECTS if field.kind is Kind.OBJECTS else frozenset()
    named = {name for name in options.named - allowed if getattr(options, name, None) is not None}
    plan = plan_column(field._replace(dtype=frozenset()), options._replace(how="pack"), place)
    if named - {"device"} or not place.keys:
        return ColumnStep(_refuse, plan)
    if field.kind is Kind.OTHER:
        return ColumnStep(None if options.device is None else _move, options)
    has_counts = bool(options.counts and field.depth)
    return ColumnStep(_objects, plan, has_counts)


def _refuse(data: Any, plan: ColumnPlan) -> None:
    if type(data) is list and (error := faults.first_object(data, plan)):
        raise error
    if plan.place.keys:
        raise TypeError(f"An option names {plan.place}, which holds no numbers: {describe(data)}.")
    raise TypeError(
        f"Expected a batch of numbers, as rows or as columns; got {describe(data)}. "
        "If this is one sample, batch it first."
    )


def _objects(data: list[Any], plan: ColumnPlan) -> Any:
    if plan.cuts:
        data = _cut_objects(data, plan.axes)
    result = data if plan.options.keeps_lists and type(data) is Objects else list(data)
    if not (plan.options.counts and plan.axes):
        return result
    counts = torch.tensor([0 if row is None else len(row) for row in data], dtype=torch.int64)
    return result, None, move(counts, plan.options.device)


def _cut_objects(rows: list[Any], axes: Sequence[Axis]) -> list[Any]:
    def cut(node: Any, depth: int) -> Any:
        if not isinstance(node, list | tuple | np.ndarray):
            return node
        kept = node[axes[depth].kept]
        return kept if depth + 1 == len(axes) else [cut(child, depth + 1) for child in kept]

    return (Objects if type(rows) is Objects else list)(cut(row, 0) for row in rows)


def _list(data: Any, options: Options) -> list[Any]:
    # The mark keeps a later stage from padding the rows after all.
    return (Objects if options.keeps_lists else list)(as_rows(data))


def _move(data: Any, options: Options) -> Any:
    return data.to(options.device) if isinstance(data, Tensor | Container) else data

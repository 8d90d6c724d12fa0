"""How large each row is: its extent on each axis of each ragged field."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from ..containers.dtypes import Array, to_numpy
from ..containers.runs import lengths_of
from ..errors import Place, describe, listed, quote
from ..kernels import lists
from .columns import arrays, levels
from .columns.faults import wrong_node
from .columns.plan import plan_column
from .inputs.fields import PLAIN, Field, Kind, Misfit
from .inputs.forms import split_record
from .inputs.nodes import survey
from .options import AS_IT_IS

By: TypeAlias = str | int | Callable[[Any], Any] | Sequence[Any] | Array | Tensor | None
# A [rows, axes] array for each field. A row fills the product of its extents, once padded.
Extents: TypeAlias = dict[Any, Array]
_ROWS_AT_ONCE = 256
_AS_THEY_ARE = AS_IT_IS.for_column()


def extents_of(axes: Sequence[Array], dense: Sequence[int]) -> Array:
    """The longest length within each row, for each axis of a packed column."""
    bounds = axes[0]
    extents = np.zeros((len(bounds) - 1, len(axes) + len(dense)))
    extents[:, 0] = lengths_of(bounds)
    for axis, offsets in enumerate(axes[1:], 1):
        filled = np.flatnonzero(lengths_of(bounds))
        extents[filled, axis] = np.maximum.reduceat(lengths_of(offsets), bounds[filled])
        bounds = offsets[bounds]
    extents[:, len(axes) :] = dense
    return extents


def names_in(by: By) -> list[Any] | None:
    """The columns that `by` names, if it names any."""
    if isinstance(by, str | int):
        return [by]
    return list(by) if isinstance(by, list | tuple) and by and isinstance(by[0], str) else None


def check_names(names: Iterable[Any], columns: Mapping[Any, Any]) -> None:
    for name in names:
        if name not in columns:
            raise ValueError(f"by names {quote(name)}, but the columns are {listed(columns)}.")


def as_extents(sizes: Any, rows: int) -> Array:
    """Check sizes from the user: a number, or a shape, for each row."""
    try:
        array = np.asarray(to_numpy(sizes) if isinstance(sizes, Tensor) else sizes, np.float64)
    except (TypeError, ValueError):
        array = np.zeros(())
    if array.ndim not in (1, 2) or len(array) != rows:
        raise ValueError(f"by must give a size for each of {rows} rows, got {describe(sizes)}.")
    array = array[:, None] if array.ndim == 1 else array
    if array.size and not 0 <= array.min() <= array.max() < np.inf:
        row = (~(np.isfinite(array) & (array >= 0))).any(axis=1).argmax()
        raise ValueError(
            f"by gives row {row} the size {array[row].tolist()}; it must be 0 or more."
        )
    return array


def sizes_of_values(values: list[Any]) -> Array:
    """Sizes from a column that is not ragged numbers: each number itself, or each length."""
    sizes = [0 if v is None else len(v) if isinstance(v, Sequence) else v for v in values]
    return as_extents(sizes, len(values))


def measure_rows(rows: Iterable[Any], by: By) -> Extents:
    """Measure Python rows, a few at a time, by a function, named columns or all ragged fields."""
    if callable(by):
        sizes = [by(row) for row in rows]
        return {(): as_extents(sizes, len(sizes))}
    parts: list[Extents] = []
    remaining, counts = iter(rows), []
    while chunk := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        place = Place(first_row=len(parts) * _ROWS_AT_ONCE)
        parts.append(_measure_columns(chunk, names_in(by), place))
        counts.append(len(chunk))
    return _stack(parts, counts)


def _measure_columns(rows: list[Any], names: list[Any] | None, place: Place) -> dict[Any, Any]:
    # Whether a row may lack a field is for the stage that pads it to say.
    keys = dict.fromkeys(key for row in rows if isinstance(row, Mapping) for key in row)
    split = split_record(rows, place, optional=keys)
    if split is None:
        if names is not None:
            raise TypeError(f"by names a column, but a row is {describe(rows[0])}. Try by=len.")
        return _measure_column(rows, place, named=not place.keys)
    columns = split.columns
    extents: Extents = {}
    check_names(names or (), columns)
    for name in names or columns:
        inner = place.field(name, 1)
        if names and not split_record(columns[name], inner):
            extents |= _measure_column(columns[name], inner, named=True)
        else:
            extents |= _measure_columns(columns[name], None, inner)
    return extents


def _measure_column(values: list[Any], place: Place, *, named: bool) -> Extents:
    glanced = lists.glance(values, PLAIN, True)
    try:
        extents = _extents_in(values, Field(*glanced or (Kind.OTHER,)), place)
    except Misfit:
        glanced = None
    if glanced is None:
        tidy, field = survey(values, place, reads_iterators=False)
        try:
            extents = _extents_in(tidy, field, place)
        except Misfit:
            raise wrong_node(tidy, plan_column(field, _AS_THEY_ARE, place)) from None
    if extents is None:
        return {place.keys: sizes_of_values(values)} if named else {}
    return {place.keys: extents}


def _extents_in(rows: list[Any], field: Field, place: Place) -> Array | None:
    """The extents of a column of sequences, for which no value is read."""
    if not (field.holds_numbers and field.axes):
        return None
    plan = plan_column(field, _AS_THEY_ARE, place)
    if not field.rank:
        return extents_of(levels.axes_of(levels.measure(rows, plan)), ())
    plan.prepared = None, None, field.rank, None
    _, _, offsets, _, dense = arrays.measure(rows, plan)
    return extents_of(offsets, dense)


def _stack(parts: list[Extents], counts: list[int]) -> Extents:
    """Join chunks. One whose rows are all empty may lack a field, or its deeper axes."""
    stacked = {}
    for key in dict.fromkeys(key for part in parts for key in part):
        axes = max(part[key].shape[1] for part in parts if key in part)
        stacked[key] = extents = np.zeros((sum(counts), axes))
        for part, start in zip(parts, itertools.accumulate(counts, initial=0), strict=False):
            if key in part:
                extents[start : start + len(part[key]), : part[key].shape[1]] = part[key]
    return stacked

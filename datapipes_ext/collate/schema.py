"""Finding the schema of a batch: what each of its columns is, whatever form it came in."""

import datetime
import decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..containers import dtypes
from ..containers.deferred import DeferredBatch, Selection
from ..containers.objects import Objects, of_objects
from ..containers.offsets import NO_AXES
from ..containers.ragged import Ragged
from ..errors import Place
from ..kernels.lists import depth_of_objects, glance, read_fields
from .inputs.fields import MAX_AXES, PLAIN, Field, Kind, sparse_error
from .inputs.forms import Split, as_batch, is_column, split_record
from .inputs.nodes import survey
from .inputs.struct_lists import as_records
from .options import Settings

_USUAL_OBJECTS = frozenset({str, bytes, datetime.datetime, datetime.date, decimal.Decimal})
# Looking a member up in an Enum is slow.
_RECORD, _PACKED, _FINISHED, _OBJECTS = Kind.RECORD, Kind.PACKED, Kind.FINISHED, Kind.OBJECTS
_SELECTED = (Kind.SELECTED,)


def add_entries(
    given: Any,
    settings: Settings,
    place: Place,
    schema: list[Any],
    parts: list[Any],
    splits_lists: bool = False,
) -> None:
    """Add an entry to `schema` for each column of `given`, and for each record after its fields.

    For each entry, `parts` gets the column's data, or a record of the type to build. Of lists of
    plain numbers, only the first leaf is looked at: the readers check the rest as they go.
    """
    like = given[0] if type(given) is list and given else None
    columns: Any = None
    indices = 1
    if type(like) is dict or (type(like) is tuple and not place.steps):
        keys = tuple(like) if type(like) is dict else tuple(range(len(like)))
        columns = None if settings.optional else read_fields(given, type(like), keys)
    elif like is None:
        if isinstance(given, DeferredBatch):
            given = given.columns() if given.packing else given.selections()
        if type(given) is dict and not settings.optional:
            like, keys, columns, indices = given, tuple(given), given.values(), 0
    if columns is None:
        split = _split(given, settings, place, splits_lists)
        if type(split) is not Split:
            parts.append(split[0])
            schema.append(split[1])
            return
        like, by_key, indices = split
        keys, columns = tuple(by_key), by_key.values()
    position = 0
    for column in columns:
        if type(column) is Selection:
            field: Any = _SELECTED + column.source.form
        else:
            field = glance(column, PLAIN, not indices) or _as_it_stands(column)
        if field is not None:
            parts.append(column)
            schema.append(field)
        else:
            _add_field(column, keys[position], indices, settings, place, schema, parts)
        position += 1  # noqa: SIM113 (it is quicker than enumerate or zip)
    parts.append(like)
    schema.append((_RECORD, type(like), keys, indices))


def _add_field(
    column: Any,
    key: Any,
    indices: int,
    settings: Settings,
    place: Place,
    schema: list[Any],
    parts: list[Any],
) -> None:
    if len(place.keys) >= MAX_AXES:
        raise ValueError(f"Records nest more than {MAX_AXES} deep. Does one contain itself?")
    own = settings.for_field(key)
    if not own.is_read:
        parts.append(column)
        schema.append(Field(Kind.OTHER))
        return
    has_example = own.example is not None and own.example.fields is not None
    is_named = bool(own.named) or own.fixed["is_optional"] or has_example
    add_entries(column, own, place.field(key, indices), schema, parts, is_named or indices > 1)


def _as_it_stands(column: Any) -> tuple[Any, ...] | None:
    """The `Field` of a column that needs no conversion."""
    cls = type(column)
    if cls is Tensor:
        if not column.is_nested and (rank := column.ndim):
            return _FINISHED, 0, rank - 1, column.dtype
    elif cls is Ragged:
        return _PACKED, len(column._offsets.tensors), column._values.ndim - 1, column._values.dtype
    elif (depth := depth_of_objects(column, _USUAL_OBJECTS)) >= 0:
        return _OBJECTS, depth, 0, None
    return None


def _split(given: Any, settings: Settings, place: Place, splits_lists: bool) -> Any:
    """The `Split` of a batch of records, or else the data and the `Field` of a column."""
    is_for_later = "keeps_lists" in settings.fixed and place.keys and not splits_lists
    if is_for_later and (records := as_records(given)) is not None:
        # Python's numbers would not tell a later stage their dtypes.
        if settings.given.keys().isdisjoint(("max_length", "counts")):
            return records, Field(Kind.OTHER)
        given = of_objects(list(records))
    nan_is_null = settings.given.get("fill_null") is not None
    data = as_batch(given, splits_lists=splits_lists, nan_is_null=nan_is_null, defers=True)
    split = split_record(data, place, optional=settings.optional, splits_lists=splits_lists)
    if split is not None:
        return _with_optional_fields(split, settings)
    data, field = _find_field(given, data, place)
    if type(data) is Objects and "counts" in settings.named and all(row is None for row in data):
        return data, Field(Kind.OBJECTS, 1)  # these can only be lists that are missing
    if field[0] is not Kind.EMPTY:
        return data, field
    # Rows with nothing in them do not show that they are records, but the options may.
    example, depth = settings.example, field[1]
    if example and example.fields is not None:
        like, indices = example.like, max(depth, example.depth) + 1
        return Split(like, dict.fromkeys(example.fields, data), indices)
    keys = [key for by_key in settings.by_field.values() for key in by_key]
    if keys and depth and place.keys:
        return Split({}, dict.fromkeys(keys, data), depth + 1)
    return data, field


def _with_optional_fields(split: Split, settings: Settings) -> Split:
    """Add the optional fields that no row has, and `example` describes."""
    examples = (settings.example and settings.example.fields) or {}
    absent = [key for key in settings.optional if key in examples and key not in split.columns]
    if not absent or not split.columns or split.indices > 1:
        return split
    rows = len(next(iter(split.columns.values())))
    return split._replace(columns={**split.columns, **dict.fromkeys(absent, [None] * rows)})


def _find_field(given: Any, data: Any, place: Place) -> tuple[Any, tuple[Any, ...]]:
    """The data of a column in a form that a reader takes, and what it is.

    `data` is what `as_batch` has made of `given`.
    """
    if type(data) is Objects:
        return data, Field(Kind.OBJECTS, int(any(type(row) is list for row in data)))
    if type(data) is list:
        field = glance(data, PLAIN, True) or _as_it_stands(data)
        if field is None and (depth := depth_of_objects(data, frozenset({dict}))) >= 0:
            field = Field(Kind.OBJECTS, depth)
        return survey(data, place) if field is None else (data, field)
    if type(data) is Selection:
        return data, _SELECTED + data.source.form
    if not is_column(data):
        return given, Field(Kind.OTHER)
    if isinstance(data, Tensor) and data is given and place.keys:
        return data, Field(Kind.FINISHED, 0, data.ndim - 1, data.dtype)
    ragged = data if isinstance(data, Ragged) else as_ragged(data, place)
    kind = Kind.PACKED if isinstance(given, Tensor | Ragged) else Kind.BORROWED
    return ragged, Field(kind, len(ragged.offsets), ragged._values.ndim - 1, ragged.dtype)


def as_ragged(array: Any, place: Place) -> Ragged:
    """A dense tensor or NumPy array as rows, whose first axis counts as ragged."""
    nulls = None
    if isinstance(array, np.ma.MaskedArray):
        nulls, array = torch.from_numpy(np.ma.getmaskarray(array).copy()), array.filled(0)
    if not isinstance(array, Tensor):
        array = dtypes.from_numpy(np.asarray(array))
    if array.layout is not torch.strided:
        raise sparse_error(str(place))
    return Ragged._of(array, NO_AXES, nulls)._unfold(1)

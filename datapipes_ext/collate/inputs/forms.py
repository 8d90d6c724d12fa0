"""The forms that a batch takes: rows or columns, bare or in records."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...containers.container import Container
from ...containers.deferred import DeferredBatch, Selection
from ...containers.dtypes import is_numeric
from ...containers.objects import Objects
from ...containers.ragged import Ragged
from ...errors import Place, describe
from ...tree import records
from ...tree.saving import allow_saving, restore
from .fields import MAX_AXES, Lists
from .foreign import native
from .nodes import TEXT, is_iterator, read_iterator


class Samples(list[Any]):
    """A list that is known to hold rows, as our batching pipes make."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("Samples", list(self))


allow_saving(Samples, "datapipes_ext.ragged.forms")


class Split(NamedTuple):
    """A batch of records, as a column for each field."""

    like: Any  # a record of the type that the result is to have
    columns: Mapping[Any, Any]
    indices: int  # that come before a key: 0 in columns, 1 in rows, and more in lists of records


def as_batch(
    data: Any, *, splits_lists: bool = False, nan_is_null: bool = False, defers: bool = False
) -> Any:
    """`data` as a record of columns, a list or one of the columns that `is_column` accepts.

    The options are those of `native`. A `Selection` is gathered, unless `defers` is set.
    """
    if type(data) is Selection:
        return data if defers else data.gather()
    if type(data) in (list, Objects) or isinstance(data, Container):
        return data
    if isinstance(data, list):
        return list.copy(data)  # DataChunk iterates through a generator
    if isinstance(data, DeferredBatch):
        return data.columns()
    if records.holds_columns(data):
        return data
    data = native(data, splits_lists=splits_lists, nan_is_null=nan_is_null, defers=defers)
    if type(data) in (Selection, Ragged, Tensor, dict, Lists, Objects):
        return data
    if isinstance(data, np.ndarray) and data.ndim and not is_numeric(data.dtype):
        return {name: data[name] for name in data.dtype.names} if data.dtype.names else list(data)
    if isinstance(data, Sequence) and not isinstance(data, TEXT):
        return list(data)
    return read_iterator(data) if is_iterator(data) else data


def is_column(data: Any) -> bool:
    if isinstance(data, list | Ragged):
        return True
    return isinstance(data, Tensor | np.ndarray) and data.ndim > 0


def as_rows(column: Any) -> list[Any]:
    """The rows of a column, or of a record of columns, as Python objects where they can be."""
    data = as_batch(column)
    if type(data) is not Objects and records.holds_columns(data):
        columns = {key: as_rows(part) for key, part in records.fields(data).items()}
        rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        return [records.with_fields(data, row) for row in rows]
    if not is_column(data):
        raise TypeError(f'how="list" needs a column with rows, got {describe(column)}.')
    if isinstance(data, list):
        return list(data)
    rank = data.ndim - len(data.offsets) if isinstance(data, Ragged) else data.ndim
    if rank > 1 and isinstance(data, Ragged) and data is not column:
        data = data.clone()  # its rows would lie in another library's memory
    return data.tolist() if rank == 1 else list(data)


def split_record(
    data: Any, place: Place, *, optional: Collection[Any] = (), splits_lists: bool = False
) -> Split | None:
    """Split a batch of records or, with `splits_lists`, of lists of them. None for a column."""
    if type(data) is not list:
        if type(data) is Lists:
            return Split({}, data, data.depth + 1)
        return Split(data, records.fields(data), 0) if records.holds_columns(data) else None
    like, depth = _first_record(data, MAX_AXES if splits_lists else 0)
    if like is None:
        return None
    if type(like) is tuple:
        # A tuple is a record only where samples are; in a column or a list it is one more axis.
        are_samples = not depth and (place.indices or not place.steps)
        if not are_samples or not all(row is None or records.is_record(row) for row in data):
            return None
    return Split(like, _transpose(data, like, depth, place, (), optional), depth + 1)


def _first_record(rows: Any, levels: int) -> tuple[Any, int]:
    """The first leaf and its depth, if it is a record. The depth is -1 if there is no leaf."""
    for row in rows:
        if _is_list(row):
            found = _first_record(row, levels - 1) if levels else (None, 0)
            if found[1] >= 0:
                return found[0], found[1] + 1
        elif row is not None:
            return row if records.is_record(row) else None, 0
    return None, -1


def _is_list(node: Any) -> bool:
    return isinstance(node, list) or (type(node) is np.ndarray and node.dtype == object)


def _transpose(
    rows: Any, like: Any, depth: int, place: Place, within: tuple[int, ...], optional: Any
) -> dict[Any, list[Any]]:
    if not depth:
        return records.transpose(rows, like, place, within, optional)
    parts = []
    for index, row in enumerate(rows):
        if not (row is None or _is_list(row) or type(row) is tuple):
            path = place.at(*within, index)
            raise TypeError(f"{path}: expected a list of records, got {describe(row)}.")
        row = [] if row is None else list(row)
        parts.append((row, _transpose(row, like, depth - 1, place, (*within, index), optional)))
    keys = dict.fromkeys(key for _, part in parts for key in part)
    return {
        key: [part[key] if key in part else _blank(row, depth) for row, part in parts]
        for key in keys or records.fields(like)
    }


def _blank(row: Any, depth: int) -> Any:
    """Lists of the shape of `row`, with None for each record."""
    return [_blank(item, depth - 1) for item in row] if depth and row is not None else None

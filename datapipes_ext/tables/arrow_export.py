"""Arrow data from the columns of a table, and from columns and batches as users have them."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from ..collate.inputs.struct_lists import Records
from ..containers.dtypes import Array
from ..containers.ragged import Ragged
from ..errors import describe
from ..tree import records
from .columns.numbers import NumberColumn
from .columns.objects import ObjectColumn, map_type
from .columns.stored import Path
from .columns.storing import store_given


def frame_as_arrow(data: Any) -> pa.Table | None:
    """`data` as an Arrow table, if it is a frame of pandas or anything that exports one."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        return pa.Table.from_pandas(data, preserve_index=any(data.index.names))
    if isinstance(data, pa.Table):
        return data
    speaks_arrow = hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")
    return pa.table(data) if speaks_arrow else None


def read_by_arrow(values: Any) -> pa.ChunkedArray | None:
    """A column as pyarrow reads it, or None if it is not one that pyarrow knows."""
    if isinstance(values, Ragged | Tensor | Records | Mapping | str | bytes):
        return None
    try:
        column = pa.table({"": values}).column(0)
    except (pa.ArrowException, TypeError, OverflowError):
        return None
    return _with_nanoseconds(column, values)


def _with_nanoseconds(column: pa.ChunkedArray, values: Any) -> pa.ChunkedArray:
    """pyarrow reads pandas' times as it does Python's, to the microsecond, unless given a type."""
    if "[us" not in str(column.type) or not _has_nanoseconds(values):
        return column

    def finer(kind: Any) -> pa.DataType:
        if isinstance(kind, pa.TimestampType):
            return pa.timestamp("ns", kind.tz)
        return pa.duration("ns") if isinstance(kind, pa.DurationType) else kind

    return pa.chunked_array([pa.array(values, map_type(finer, column.type))])


def _has_nanoseconds(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_nanoseconds, value.values() if isinstance(value, dict) else value))
    return getattr(value, "unit", None) == "ns"


def batch_as_arrow(batch: Any) -> pa.Table:
    """A frame, a record of columns or a list of records."""
    if (table := frame_as_arrow(batch)) is not None:
        return table
    if records.is_record(batch):
        columns = records.fields(batch)
    elif isinstance(batch, Sequence) and all(map(records.is_record, batch)):
        rows = [*map(records.fields, batch)]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
    else:
        raise TypeError(f"Expected a dict of columns or a list of rows, got {describe(batch)}.")
    return pa.table({name: _given_as_arrow(values, (name,)) for name, values in columns.items()})


def _given_as_arrow(values: Any, path: Path) -> pa.Array:
    if isinstance(values, Mapping):
        fields = [_given_as_arrow(field, (*path, name)) for name, field in values.items()]
        return pa.StructArray.from_arrays(fields, list(values))
    if (column := read_by_arrow(values)) is not None:
        return column.combine_chunks()
    if type(values) is list and all(isinstance(value, Mapping) for value in values):
        return batch_as_arrow(values).to_struct_array().combine_chunks()  # which hold tensors
    return stored_as_arrow(store_given(values, path), np.arange(len(values)))


def stored_as_arrow(column: Any, rows: Array) -> pa.Array:
    """A copy of these rows of a stored column, or of a dict of them."""
    if type(column) is dict:
        fields = [stored_as_arrow(field, rows) for field in column.values()]
        return pa.StructArray.from_arrays(fields, list(column))
    entries = column.locate(rows)
    if isinstance(column, NumberColumn):
        numbers = column.take(entries)
        return (numbers if isinstance(numbers, Ragged) else Ragged(numbers, ())).to_arrow()
    if isinstance(column, ObjectColumn) and len(column.kinds) == 1 and column.kinds[0] is not None:
        return column.to_arrow(entries)
    values = column.take(entries)
    return _with_nanoseconds(pa.chunked_array([pa.array(values)]), values).combine_chunks()

"""Making stored columns from Arrow data, and from what `pack_nested` gives."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from ...collate.batches import collate
from ...collate.inputs import arrow
from ...collate.inputs.struct_lists import Records
from ...collate.options import AS_IT_IS
from ...containers.dtypes import FROM_NUMPY, Array, from_numpy, is_numeric
from ...containers.objects import Objects
from ...containers.offsets import NO_AXES
from ...containers.ragged import Ragged
from ...containers.runs import host_array
from ...errors import describe
from ...tree import records
from .numbers import NumberColumn
from .objects import ObjectColumn
from .stored import Columns, Path, StoredColumn, map_leaves, offset_type, spell_path
from .times import TimeUnit, count_arrow_times, count_python_times, holds_times

_LARGE_CHUNK_BYTES = 128 << 10


def store_table(
    table: pa.Table,
    nullable: Collection[Path] = (),
    *,
    join: bool = False,
    time_unit: TimeUnit | None = None,
) -> Columns:
    """Store the columns of `table`.

    Args:
        nullable: the paths of columns to give a mask of nulls, even if these rows have none.
        join: copy the columns into fewer buffers, which are quicker to gather from.
    """
    columns = records.by_name(table.schema.names, table.columns)
    return {
        name: store_arrow(
            column, (name,), nullable, join=join and _is_worth_joining(column), time_unit=time_unit
        )
        for name, column in columns.items()
    }


def reordered(columns: Columns, order: Array) -> Columns:
    """The rows of `order`, for reading in that order.

    Single numbers are copied now, a column at a time. Gathering scattered rows for each batch
    would miss the processor's cache at every number.
    """

    def reorder(_: Path, column: StoredColumn) -> StoredColumn:
        if type(column) is not NumberColumn or column.axes or column.values.dense:
            return column.with_index(order)
        return NumberColumn.of_arrays([column.select(order).arrays()], column.dtype)

    return map_leaves(reorder, columns)


def _is_worth_joining(column: pa.ChunkedArray) -> bool:
    """Lists are gathered from large chunks as quickly as from one, and a copy costs memory."""
    if column.num_chunks < 2:
        return False
    has_large_chunks = column.nbytes >= _LARGE_CHUNK_BYTES * column.num_chunks
    return not (has_large_chunks and column.type.num_fields and arrow.holds_numbers(column.type))


def store_arrow(
    column: pa.ChunkedArray,
    path: Path,
    nullable: Collection[Path] = (),
    *,
    join: bool = False,
    time_unit: TimeUnit | None = None,
    in_map: bool = False,
) -> Any:
    if arrow.is_record(column.type) or (in_map and arrow.ends_in_structs(column.type)):
        in_map = in_map or not arrow.ends_in_structs(column.type)
        return {
            name: store_arrow(
                part, (*path, name), nullable, join=join, time_unit=time_unit, in_map=in_map
            )
            for name, part in arrow.fields_of(column).items()
        }
    with _blamed(path):
        if time_unit and holds_times(column.type):
            chunks = column.chunks or [column.combine_chunks()]
            column = pa.chunked_array([count_arrow_times(chunk, time_unit) for chunk in chunks])
        if join and column.num_chunks > 1:
            # Arrow refuses if the offsets or dictionary indices of one chunk would overflow.
            with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                column = pa.chunked_array([pa.concat_arrays(column.chunks)])
        if not arrow.holds_numbers(column.type):
            return ObjectColumn.of_arrow(column)
        parts = arrow.chunks_as_arrays(column)
    values, axes, nulls = parts[0]
    if path in nullable and not axes and nulls is None:
        parts[0] = values, axes, np.zeros(values.shape, np.bool_)
    return NumberColumn.of_arrays(parts, FROM_NUMPY[values.dtype])


@contextlib.contextmanager
def _blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Column {spell_path(path)}: {error}") from error


def store_packed(packed: Any, path: Path = (), time_unit: TimeUnit | None = None) -> Any:
    """Store a packed column, or a record of them."""
    if isinstance(packed, list):
        if time_unit:
            with _blamed(path):
                counted = count_python_times(rows := list(packed), time_unit)
            if type(packed) is Objects:
                packed = Objects(counted)
            elif counted is not rows:
                return store_packed(_pack_column(counted, path), path)
        return ObjectColumn.of_list(packed)
    if isinstance(packed, Tensor):
        packed = Ragged._of(packed, NO_AXES)
    if isinstance(packed, Ragged):
        packed = packed.cpu()
        axes = [axis.astype(offset_type(axis.item(-1))) for axis in packed._offsets.arrays()]
        nulls = None if packed.nulls is None else packed.nulls.numpy()
        return NumberColumn.of_arrays([(host_array(packed._values), axes, nulls)], packed.dtype)
    return {
        str(key) if isinstance(key, str) else key: store_packed(field, (*path, key), time_unit)
        for key, field in records.fields(packed).items()
    }


def _pack_column(values: Any, path: Path) -> Any:
    return collate({path[-1]: values}, AS_IT_IS)[path[-1]]


def store_given(values: Any, path: Path) -> Any:
    """Store a column in any form that a user has it in."""
    if isinstance(values, Mapping):
        return {key: store_given(field, (*path, key)) for key, field in values.items()}
    if type(values) is Records:
        values = values._contents()
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "mMU":
        values = pa.array(values)
    if type(values) is np.ndarray and values.ndim and is_numeric(values.dtype):
        values = from_numpy(values)  # so that further axes stay dense, as a tensor's do
    if hasattr(values, "__arrow_c_stream__"):
        return store_arrow(pa.chunked_array(values), path)
    if hasattr(values, "__arrow_c_array__"):
        return store_arrow(pa.chunked_array([pa.array(values)]), path)
    if isinstance(values, str | bytes) or not (
        getattr(values, "ndim", 1) and hasattr(values, "__len__")
    ):
        raise TypeError(
            f"Column {spell_path(path)} needs a value for each row, such as a Ragged, a tensor, "
            f"an array or a list; got {describe(values)}."
        )
    if not isinstance(values, Ragged | Tensor) or getattr(values, "is_nested", False):
        values = _pack_column(list(values) if isinstance(values, tuple) else values, path)
    return store_packed(values, path)

"""Reading Arrow data straight from its buffers. This is imported when such data first arrives."""

import functools
import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ...containers import dtypes
from ...containers.deferred import Arrays, Numbers, Selection
from ...containers.dtypes import Array
from ...containers.objects import of_objects
from ...containers.ragged import Ragged
from ...containers.runs import even_offsets, offsets_of
from ...kernels import buffers
from ...tree.records import by_name
from .fields import Lists

_NUMBERS = {
    pa.from_numpy_dtype(dtype).id: dtype for dtype in dtypes.FROM_NUMPY if dtype.kind != "c"
}
_NULL = pa.null().id
_OFFSET_TYPES: dict[type, np.dtype[Any]] = {
    pa.ListArray: np.dtype(np.int32),
    pa.LargeListArray: np.dtype(np.int64),
}
LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)
_AS_IN_PYTHON = (pa.int64().id, pa.bool_().id)
_SAME_THROUGH_NUMPY = (pa.string(), pa.large_string(), *map(pa.timestamp, ("s", "ms", "us")))


def from_arrow(data: Any, splits_lists: bool = False, defers: bool = False) -> Any:
    """A dict of columns for a table, struct or map, a `Ragged` for numbers, and else a list.

    The `Ragged` may be a view. With `defers`, a `Selection` of all rows takes its place.
    """
    if isinstance(data, (pa.Table, pa.RecordBatch)):
        columns = data.columns
        if defers:  # which spares each column of a wide table the search for its form
            columns = [_all_rows(c) if innermost(c.type)[1].id in _NUMBERS else c for c in columns]
        return by_name(data.schema.names, columns)
    if not isinstance(data, (pa.Array, pa.ChunkedArray)):
        data = pa.chunked_array(data) if hasattr(data, "__arrow_c_stream__") else pa.array(data)
    depth, leaf = innermost(data.type)
    if leaf.id == _NULL:  # as little is known about it as about Python's empties
        return data.to_pylist()
    if leaf.id in _NUMBERS or holds_numbers(leaf):
        return _all_rows(data) if defers else to_ragged(data)
    if is_record(data.type) or (splits_lists and isinstance(leaf, pa.StructType)):
        depth += isinstance(leaf, pa.MapType)
        return Lists(fields_of(data), depth) if depth else fields_of(data)
    rows = to_list(data)
    if isinstance(leaf, pa.StructType) and "map<" in str(leaf):
        rows = as_in_batches(rows, data.type, keeps_dtypes=False)
    return of_objects(rows)


def _all_rows(data: pa.Array | pa.ChunkedArray) -> Selection:
    parts = chunks_as_arrays(data)
    source = Numbers.of_arrays(parts, dtypes.FROM_NUMPY[parts[0][0].dtype])
    # Columns that have the same array of rows are gathered together, which small ones gain from.
    count_up = _count_up if len(data) <= 1 << 16 else _count_up.__wrapped__
    return Selection(source, count_up(len(data)))


@functools.lru_cache(maxsize=1)
def _count_up(count: int) -> Array:
    return np.arange(count, dtype=np.int64)


def _stored_type(kind: pa.DataType) -> pa.DataType:
    """An extension type is read from its storage, but for pandas' periods and intervals."""
    if isinstance(kind, pa.BaseExtensionType) and not kind.extension_name.startswith("pandas."):
        return _stored_type(kind.storage_type)
    return kind


def innermost(kind: pa.DataType) -> tuple[int, pa.DataType]:
    """How many lists a type has, and what is in them."""
    depth = 0
    while type(kind := _stored_type(kind)) in LIST_TYPES:
        depth, kind = depth + 1, kind.value_type
    return depth, kind


def is_record(kind: pa.DataType) -> bool:
    """Whether a column of this type always splits into fields: a struct, or maps at any depth."""
    depth, leaf = innermost(kind)
    return isinstance(leaf, pa.MapType) or (isinstance(leaf, pa.StructType) and not depth)


def ends_in_structs(kind: pa.DataType | None) -> bool:
    return isinstance(innermost(kind)[1], pa.StructType)


def fields_of(array: pa.Array | pa.ChunkedArray) -> dict[str, Any]:
    """A column for each field of structs or maps, within the same lists. No value is copied."""
    if isinstance(array, pa.ChunkedArray):
        chunks = [*map(fields_of, array.chunks or [pa.nulls(0, array.type)])]
        return {name: pa.chunked_array([chunk[name] for chunk in chunks]) for name in chunks[0]}
    if isinstance(array, pa.ExtensionArray):
        return fields_of(array.storage)
    if isinstance(array, pa.StructArray):
        return by_name([field.name for field in array.type], array.flatten())
    if isinstance(array, pa.MapArray):
        entries = pa.list_(pa.struct([array.type.key_field, array.type.item_field]))
        own = array.buffers()[:2]
        array = pa.Array.from_buffers(entries, len(array), own, -1, array.offset, [array.values])
        return dict(zip(("keys", "values"), fields_of(array).values(), strict=True))
    offsets, items = list_parts(array)
    fields = fields_of(items).items()
    return {name: pa.LargeListArray.from_arrays(offsets, field) for name, field in fields}


def to_list(array: pa.Array | pa.ChunkedArray) -> list[Any]:
    """`to_pylist`, but through NumPy where that gives the same objects several times sooner."""
    if isinstance(array, pa.ChunkedArray):
        return [item for chunk in array.chunks for item in to_list(chunk)]
    if isinstance(array, pa.DictionaryArray) and array.type.value_type in _SAME_THROUGH_NUMPY:
        array = array.dictionary_decode()
    if array.type in _SAME_THROUGH_NUMPY:
        return array.to_numpy(zero_copy_only=False).tolist()  # type: ignore[no-any-return]
    return array.to_pylist()  # type: ignore[no-any-return]


def as_in_batches(rows: list[Any], kind: pa.DataType, keeps_dtypes: bool = True) -> list[Any]:
    """`rows` from `to_list`, changed so that collating them gives what collating their array does.

    A map becomes its keys and values. With `keeps_dtypes`, NumPy's scalars stand where Python's
    would lose their dtype.
    """
    kind = _stored_type(kind)
    if isinstance(kind, pa.DictionaryType):
        return as_in_batches(rows, kind.value_type, keeps_dtypes)
    if keeps_dtypes and kind.id in _NUMBERS and kind.id not in _AS_IN_PYTHON:
        dtype = _NUMBERS[kind.id]
        if None in rows:
            return [row if row is None else dtype.type(row) for row in rows]
        return list(np.fromiter(rows, dtype, len(rows)))
    if isinstance(kind, pa.MapType):
        rows = [
            {"keys": [k for k, _ in row or ()], "values": [v for _, v in row or ()]} for row in rows
        ]
        kind = pa.struct({"keys": pa.list_(kind.key_type), "values": pa.list_(kind.item_type)})
    if isinstance(kind, pa.StructType):
        records = list(filter(None, rows))
        for field in filter(lambda field: _may_change(field.type), kind):
            name = field.name
            values = as_in_batches([record[name] for record in records], field.type, keeps_dtypes)
            for record, value in zip(records, values, strict=True):
                record[name] = value
    elif type(kind) in LIST_TYPES and _may_change(kind):
        lists = list(filter(None, rows))
        items = [item for row in lists for item in row]
        remaining = iter(as_in_batches(items, kind.value_type, keeps_dtypes))
        for row in lists:
            row[:] = itertools.islice(remaining, len(row))
    return rows


def _may_change(kind: pa.DataType) -> bool:
    has_fields = isinstance(innermost(kind)[1], pa.StructType | pa.MapType)
    return has_fields or (holds_numbers(kind) and kind.id not in _AS_IN_PYTHON)


def to_bytes(array: pa.Array) -> bytes:
    """`array` in Arrow's stream format, which every later release of pyarrow reads."""
    batch, sink = pa.record_batch({"rows": array}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()  # type: ignore[no-any-return]


def from_bytes(stream: bytes) -> pa.Array:
    return pa.ipc.open_stream(stream).read_next_batch().column(0)


def holds_numbers(kind: pa.DataType) -> bool:
    """Whether this is a type of numbers, or of lists that end in numbers."""
    depth, leaf = innermost(kind)
    if isinstance(leaf, pa.DictionaryType | pa.RunEndEncodedType):
        return holds_numbers(leaf.value_type)
    # Arrow infers a list of nulls from empty lists.
    return leaf.id in _NUMBERS or (leaf.id == _NULL and depth > 0)


def to_ragged(array: pa.Array | pa.ChunkedArray) -> Ragged:
    """Read an array that `holds_numbers`, as a view if it can."""
    parts = [
        Ragged._from_arrays(
            dtypes.from_numpy(values),
            [*map(_from_zero, axes)],
            None if nulls is None else torch.from_numpy(nulls),
        )
        for values, axes, nulls in chunks_as_arrays(array)
    ]
    return parts[0] if len(parts) == 1 else Ragged.cat(parts)


def chunks_as_arrays(array: pa.Array | pa.ChunkedArray) -> list[Arrays]:
    """One or more parts, as `Numbers.of_arrays` takes them. Fixed-size lists stay dense.

    Plain numbers and lists with no nulls stay where they lie, and are not read.
    """
    if isinstance(array, pa.ChunkedArray):
        return [*map(_to_arrays, array.chunks or [pa.array([], array.type)])]
    return [_to_arrays(array)]


def _to_arrays(array: pa.Array) -> Arrays:
    axes: list[Array] = []
    dense: list[tuple[int, int]] = []
    missing = None
    while (kind := array.type).id not in _NUMBERS:
        if type(kind) not in LIST_TYPES:
            array = decoded(array)
        elif type(kind) is pa.FixedSizeListType and (not array.null_count or _is_dense(kind)):
            size = kind.list_size
            dense.append((len(array), size))
            if array.null_count or missing is not None:  # a null vector is so many null numbers
                missing = _null_mask(array, missing).repeat(size)
            array = _span(array.values, array.offset * size, len(array) * size)
        else:
            axes += [even_offsets(*axis) for axis in dense]
            dense = []
            offsets, array = stored_parts(array)
            axes.append(offsets)
    shape = (dense[0][0], *[size for _, size in dense]) if dense else (len(array),)
    values, nulls = _numbers(array, _NUMBERS[kind.id]), None
    if array.null_count or missing is not None:
        missing = _null_mask(array, missing)
        # What lies under a null is arbitrary, and must not fail the check of a cast.
        if np.logical_and(values, missing).any():
            values = np.where(missing, values.dtype.type(0), values)
        nulls = missing.reshape(shape)
    return values.reshape(shape), axes, nulls


def _is_dense(kind: pa.DataType) -> bool:
    while type(kind := _stored_type(kind)) is pa.FixedSizeListType:
        kind = kind.value_type
    return type(kind) not in LIST_TYPES


def _null_mask(array: pa.Array, known: Array | None) -> Array:
    missing: Array = array.is_null().to_numpy(zero_copy_only=False)
    return missing if known is None else missing | known


def _span(array: pa.Array, start: int, length: int) -> pa.Array:
    return array if length == len(array) else array.slice(start, length)


def _numbers(array: pa.Array, dtype: np.dtype[Any]) -> Array:
    if not len(array):
        return np.zeros(0, dtype)
    if dtype.kind == "b":  # stored as bits
        return array.fill_null(False).to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def list_parts(array: pa.Array) -> tuple[Array, pa.Array]:
    """The offsets, as int64 from 0 and with null lists empty, and the items that they divide."""
    offsets, items = stored_parts(array)
    return _from_zero(offsets), items


def _from_zero(stored: Array) -> Array:
    offsets: Array = np.subtract(stored, stored.item(0), dtype=np.int64)
    if buffers.longest_run(offsets, offsets.item(-1)) < 0:
        raise _bad_offsets()
    return offsets


def _bad_offsets() -> ValueError:
    return ValueError("An Arrow list array has offsets that decrease or pass its values.")


def stored_parts(array: pa.Array) -> tuple[Array, pa.Array]:
    """As `list_parts`, but the offsets may be int32, may start anywhere and are not checked."""
    if not len(array):
        return np.zeros(1, np.int64), array.values.slice(0, 0)
    if type(array) in _OFFSET_TYPES:
        dtype, items = _OFFSET_TYPES[type(array)], array.values
        offsets = np.frombuffer(
            array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize
        )
        start, stop = offsets.item(0), offsets.item(-1)
        if not 0 <= start <= stop <= len(items):
            raise _bad_offsets()
        if not array.null_count or not _null_lists_have_items(array, offsets):
            return offsets, _span(items, start, stop - start)
    array.validate(full=True)  # flatten trusts the offsets
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    return offsets_of(lengths.astype(np.int64)), array.flatten()


def _null_lists_have_items(array: pa.Array, offsets: Array) -> bool:
    missing = np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False))
    return bool((offsets[missing] != offsets[missing + 1]).any())


def decoded(array: pa.Array) -> pa.Array:
    if isinstance(array, pa.DictionaryArray):
        return array.dictionary_decode()
    if isinstance(array, pa.RunEndEncodedArray):
        return pc.run_end_decode(array)
    if isinstance(array, pa.NullArray):
        return array.cast(pa.int64())
    if isinstance(array.type, pa.FixedShapeTensorType):
        return _in_logical_shape(array)
    if isinstance(array.type, pa.Bool8Type):
        return array.storage.cast(pa.bool_())
    return array.storage


def _in_logical_shape(array: pa.FixedShapeTensorArray) -> pa.Array:
    """Nested fixed-size lists in the shape of the tensors, which the flat storage does not show."""
    shape, storage = array.type.shape, array.storage
    order = list(array.type.permutation or range(len(shape)))
    count = storage.type.list_size
    nested = storage.values.slice(storage.offset * count, len(array) * count)
    if order != sorted(order):
        cells = np.arange(len(nested)).reshape(len(array), *shape)
        nested = nested.take(cells.transpose(0, *(axis + 1 for axis in order)).ravel())
    for axis in reversed(order):
        mask = array.is_null() if axis == order[0] else None
        nested = pa.FixedSizeListArray.from_arrays(nested, shape[axis], mask=mask)
    return nested

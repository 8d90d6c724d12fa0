"""Columns from Arrow, pandas and torch's nested tensors, in this package's own terms.

Nothing here imports pyarrow or pandas unless the data comes from them.
"""

import sys
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .. import dtypes
from ..ragged import Ragged
from ..runs import even_offsets, gather_runs, offsets_of

if TYPE_CHECKING:
    import pyarrow as pa


def native(data: Any) -> Any:
    """`data` as a `Ragged`, an array, a list or a dict of columns; else `data` itself.

    The result may share memory with `data`.
    """
    if isinstance(data, Tensor):
        return _from_nested(data) if data.is_nested else data
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(data, pandas.DataFrame):
        return _unique_columns(list(data.columns), [column for _, column in data.items()])
    if pandas and isinstance(data, pandas.Series | pandas.Index):
        return _from_pandas(data)
    cls = type(data)
    if hasattr(cls, "__arrow_c_stream__") or hasattr(cls, "__arrow_c_array__"):
        return _from_arrow(data)
    return data


def _unique_columns(names: list[Any], columns: list[Any]) -> dict[Any, Any]:
    if len(set(names)) != len(names):
        raise ValueError(f"Column names must be unique, got {names}.")
    return dict(zip(names, columns, strict=True))


def _from_nested(nested: Any) -> Any:
    if nested.layout != torch.jagged or not isinstance(nested.shape[1], torch.SymInt):
        return list(nested.unbind())
    offsets = nested.offsets().cpu().numpy().astype(np.int64)
    if nested.lengths() is None:
        values = nested.values()[offsets[0] : offsets[-1]]
        return Ragged(values, (torch.from_numpy(offsets - offsets[0]),))
    kept = offsets_of(nested.lengths().cpu().numpy().astype(np.int64))
    return Ragged._from_arrays(gather_runs(nested.values(), offsets[:-1], kept), [kept])


def _from_pandas(series: Any) -> Any:
    if isinstance(series.dtype, np.dtype) and dtypes.is_numeric(series.dtype):
        return series.to_numpy()
    if isinstance(series.dtype, np.dtype):
        missing = np.asarray(series.isna())
        return [None if gap else item for item, gap in zip(series, missing, strict=True)]
    import pyarrow as pa

    return _from_arrow(pa.array(series))


def _from_arrow(data: Any) -> Any:
    import pyarrow as pa

    if isinstance(data, pa.Table | pa.RecordBatch):
        return _unique_columns(data.schema.names, data.columns)
    if not isinstance(data, pa.Array | pa.ChunkedArray):
        streams = hasattr(data, "__arrow_c_stream__")
        data = pa.chunked_array(data) if streams else pa.array(data)
    if pa.types.is_struct(data.type):
        return _unique_columns([field.name for field in data.type], data.flatten())
    if not holds_numbers(data.type):
        return data.to_pylist()
    if isinstance(data, pa.Array):
        return arrow_to_ragged(data)
    parts = [arrow_to_ragged(chunk) for chunk in data.chunks or [pa.array([], data.type)]]
    return parts[0] if len(parts) == 1 else Ragged.cat(parts)


def _is_list(kind: "pa.DataType") -> bool:
    import pyarrow as pa

    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    views = pa.ListViewType | pa.LargeListViewType
    return isinstance(kind, lists | views) and not pa.types.is_map(kind)


def holds_numbers(kind: "pa.DataType") -> bool:
    """Whether this is a type of numbers, or of lists that end in numbers."""
    import pyarrow as pa

    if isinstance(kind, pa.BaseExtensionType):
        return holds_numbers(kind.storage_type)
    if _is_list(kind):
        # Arrow infers a list of nulls from empty lists.
        return pa.types.is_null(kind.value_type) or holds_numbers(kind.value_type)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return holds_numbers(kind.value_type)
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    )


def _decoded(array: "pa.Array") -> "pa.Array":
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.DictionaryArray):
        return _decoded(array.dictionary_decode())
    if isinstance(array, pa.RunEndEncodedArray):
        return _decoded(pc.run_end_decode(array))
    if isinstance(array, pa.ExtensionArray):
        storage = array.storage
        if isinstance(array.type, pa.FixedShapeTensorType) and not storage.null_count:
            return _tensor_storage(array)
        return _decoded(storage)
    return array.cast(pa.int64()) if isinstance(array, pa.NullArray) else array


def _tensor_storage(array: "pa.FixedShapeTensorArray") -> "pa.Array":
    """Nested fixed-size lists in the logical shape, which the flat storage does not show."""
    import pyarrow as pa

    shape, order = array.type.shape, array.type.permutation or range(len(array.type.shape))
    cells = np.arange(len(array) * np.prod(shape, dtype=int)).reshape(len(array), *shape)
    cells = cells.transpose(0, *(axis + 1 for axis in order))
    nested = array.storage.flatten()
    if list(order) != sorted(order):
        nested = nested.take(cells.ravel())
    for size in reversed(cells.shape[1:]):
        nested = pa.FixedSizeListArray.from_arrays(nested, size)
    return nested


def arrow_to_ragged(array: "pa.Array") -> Ragged:
    """Read an array that `holds_numbers` from its buffers. Fixed-size lists give dense axes."""
    import pyarrow as pa

    axes: list[dtypes.Array] = []
    dense: list[tuple[int, int]] = []
    while _is_list((array := _decoded(array)).type):
        if isinstance(array, pa.FixedSizeListArray) and not array.null_count:
            size = array.type.list_size
            dense.append((len(array), size))
            array = array.values.slice(array.offset * size, len(array) * size)
        else:
            axes += [even_offsets(*axis) for axis in dense]
            dense = []
            offsets, array = _list_parts(array)
            axes.append(offsets)
    shape = (dense[0][0] if dense else len(array), *(size for _, size in dense))
    nulls = None
    if array.null_count:
        nulls = torch.from_numpy(array.is_null().to_numpy(zero_copy_only=False).reshape(shape))
        # What lies under a null is arbitrary, and must not fail the check of a cast.
        array = array.fill_null(pa.scalar(np.zeros((), array.type.to_pandas_dtype())[()]))
    values = dtypes.from_numpy(array.to_numpy(zero_copy_only=False).reshape(shape))
    return Ragged._from_arrays(values, axes, nulls)


def _list_parts(array: "pa.Array") -> tuple[dtypes.Array, "pa.Array"]:
    import pyarrow as pa
    import pyarrow.compute as pc

    if not len(array):
        return np.zeros(1, np.int64), array.values.slice(0, 0)
    if array.null_count or not isinstance(array, pa.ListArray | pa.LargeListArray):
        array.validate(full=True)  # flatten trusts the offsets
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        return offsets_of(lengths.astype(np.int64)), array.flatten()
    offsets = array.offsets.to_numpy().astype(np.int64)
    start, stop = int(offsets[0]), int(offsets[-1])
    if not 0 <= start <= stop <= len(array.values) or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("An Arrow list array has offsets that decrease or run past its values.")
    offsets -= start
    return offsets, array.values.slice(start, stop - start)

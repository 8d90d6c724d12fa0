"""Columns from Arrow, pandas, Awkward and torch's nested tensors, in this package's own terms.

Nothing here imports pyarrow or pandas unless the data comes from them.
"""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...containers import dtypes
from ...containers.objects import of_objects
from ...containers.ragged import Ragged
from ...containers.runs import gather_runs, offsets_of
from ...tree.records import by_name
from .struct_lists import Records, arrow_reader


def native(
    data: Any, *, splits_lists: bool = False, nan_is_null: bool = False, defers: bool = False
) -> Any:
    """`data` as a `Ragged`, an array, a list or a dict of columns; else `data` itself.

    The result may share memory with `data`. `splits_lists` makes `Lists` of lists of structs.
    `nan_is_null` is for pandas, which cannot tell the two apart. `defers` makes a `Selection` of
    Arrow's numbers.
    """
    if isinstance(data, Tensor):
        return _from_nested(data) if data.is_nested else data
    if isinstance(data, np.ndarray):
        return data
    if type(data) is Records:
        contents = data._contents()
        return data._fields if splits_lists and type(contents) is not list else native(contents)
    pyarrow = sys.modules.get("pyarrow")
    if pyarrow and isinstance(data, (pyarrow.Array, pyarrow.ChunkedArray)):
        return arrow_reader().from_arrow(data, splits_lists, defers)
    pandas, awkward = sys.modules.get("pandas"), sys.modules.get("awkward")
    if pandas and isinstance(data, pandas.DataFrame):
        return _columns_of(data)
    if pandas and isinstance(
        data, (pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray)
    ):
        return _from_pandas(data, splits_lists, nan_is_null)
    if pandas and data is pandas.NA:
        return None
    if pyarrow and isinstance(data, pyarrow.Scalar):
        return native(data.values) if isinstance(data, pyarrow.ListScalar) else data.as_py()
    if awkward and isinstance(data, awkward.Array):
        data = awkward.to_arrow(data, extensionarray=False)
    return arrow_reader().from_arrow(data, splits_lists, defers) if is_arrow(data) else data


def is_arrow(data: Any) -> bool:
    # An image exports its pixels as an Arrow array, but has no length, for it has no rows.
    cls = type(data)
    is_array = hasattr(cls, "__arrow_c_array__") and hasattr(cls, "__len__")
    return is_array or hasattr(cls, "__arrow_c_stream__")


def _columns_of(frame: Any) -> dict[Any, Any]:
    """The columns of a pandas frame, and then the levels of its index that have names."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns = [column for _, column in frame.items()]
    return by_name(
        [*frame.columns, *levels], [*columns, *map(frame.index.get_level_values, levels)]
    )


def _from_nested(nested: Any) -> Any:
    if nested.layout != torch.jagged or not isinstance(nested.shape[1], torch.SymInt):
        return list(nested.unbind())
    offsets = nested.offsets().cpu().numpy().astype(np.int64)
    if nested.lengths() is None:
        values = nested.values()[offsets[0] : offsets[-1]]
        return Ragged(values, (torch.from_numpy(offsets - offsets[0]),))
    kept = offsets_of(nested.lengths().cpu().numpy().astype(np.int64))
    return Ragged._from_arrays(gather_runs(nested.values(), offsets[:-1], kept), [kept])


def _from_pandas(series: Any, splits_lists: bool, nan_is_null: bool) -> Any:
    pandas, dtype = sys.modules["pandas"], series.dtype
    if isinstance(dtype, np.dtype) and dtypes.is_numeric(dtype):
        array = series.to_numpy()
        return np.ma.masked_array(array, np.isnan(array)) if nan_is_null else array
    if isinstance(dtype, pandas.SparseDtype):
        return np.asarray(series)
    if dtype.kind in "iufb" or isinstance(dtype, pandas.ArrowDtype | pandas.CategoricalDtype):
        return arrow_reader().from_arrow(arrow_reader().pa.array(series), splits_lists)
    items = series.tolist()
    for index in np.flatnonzero(series.isna()):
        items[index] = None
    if dtype != np.dtype(object):
        return of_objects(items)
    return [*map(_with_nulls, items)] if nan_is_null else items


def _with_nulls(item: Any) -> Any:
    """An item of a pandas column, with its NaNs masked. Parquet's nulls arrive there as NaN."""
    if type(item) is dict:
        return {key: _with_nulls(value) for key, value in item.items()}
    if type(item) is not np.ndarray or not item.ndim:
        return item
    if item.dtype == object:
        return np.fromiter(map(_with_nulls, item.flat), object, item.size).reshape(item.shape)
    is_null = np.isnan(item) if item.dtype.kind == "f" else np.False_
    return np.ma.masked_array(item, is_null) if is_null.any() else item

"""Cheap digests of data, by which a loader sees that rows have changed though their count has not.

They look at a few rows and run no user code. They leave out what differs between machines that
hold the same data: the folders in paths, and the last digits of floats.
"""

import dataclasses
import itertools
import operator
import sys
import zlib
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor, strided
from torch.utils.data import ConcatDataset, DataLoader, Dataset, StackDataset, Subset, TensorDataset

from ..tables.base import StoredDataset

_ROWS = 16
_FIELDS = 16
_ENDS = 4  # how many values to take from each end of a row's sequence
_DEPTH = 4
_FIRST_ROWS = 16  # of a stream, which cannot be sampled
_DIGITS = 8


def of_data(data: Any) -> str:
    sample = _sample(data, _DEPTH)
    return _digest(sample) if sample else ""


def noting_first(rows: Iterator[Any], notes: list[list[str]]) -> Iterator[Any]:
    """The first few `rows`. An entry of `notes` gets, for each field, the digests of all so far."""
    entry = None
    for row in itertools.islice(rows, _FIRST_ROWS):
        outline = _outline(row, _DEPTH)
        digests = [*map(_digest, outline if isinstance(row, dict | tuple) else [outline])]
        if entry is None:
            entry = len(notes)
            notes.append(digests)
        else:
            notes[entry] = [*map(operator.add, notes[entry], digests)]
        yield row


def begin_alike(saved: list[str], now: list[str]) -> bool:
    """Whether two entries of `noting_first` are of rows in one order.

    A random transform may change some fields, so one that agrees is enough. But a field that is
    the same in every row, such as a source's name, would agree in any order.
    """
    pairs = list(zip(saved, now, strict=False))
    telling = [(old, new) for old, new in pairs if old.replace(old[:_DIGITS], "")] or pairs
    return not pairs or any(old.startswith(new) or new.startswith(old) for old, new in telling)


def _digest(outline: Any) -> str:
    return f"{zlib.crc32(ascii(outline).encode()):0{_DIGITS}x}"


def _spread(count: int) -> list[int]:
    return sorted({step * (count - 1) // (_ROWS - 1) for step in range(_ROWS)}) if count else []


def _sample(data: Any, depth: int) -> Any:
    datasets = sys.modules.get("datasets")
    if not depth:
        return None
    if isinstance(data, StoredDataset):
        return data._store.fingerprint()
    if datasets and isinstance(data, datasets.Dataset):
        data = data.with_format("arrow")[_spread(len(data))[::3]].to_pylist() if len(data) else []
    if _is_frame(data):
        data = (
            data.iloc[_spread(len(data))]
            .reset_index(allow_duplicates=True)
            .to_numpy(object)
            .tolist()
        )
    elif _is_column(data):
        values = (data[row] for row in _spread(len(data)))
        data = [value.as_py() if hasattr(value, "as_py") else value for value in values]
    if _is_sequence(data):
        return [_outline(data[row], _DEPTH) for row in _spread(len(data))]
    if isinstance(data, Subset):
        return [_sample(data.indices, depth), _sample(data.dataset, depth - 1)]
    if isinstance(data, ConcatDataset | StackDataset | TensorDataset):
        parts: Any = data.tensors if isinstance(data, TensorDataset) else data.datasets
        parts = list(parts.values()) if isinstance(parts, dict) else parts
        return [_sample(parts[part], depth - 1) for part in _spread(len(parts))]
    if isinstance(data, DataLoader):
        return _sample(data.dataset, depth)
    return _sample_attributes(data, depth)


def _sample_attributes(data: Any, depth: int) -> Any:
    """In a dataset of the user's: the datasets that it wraps, and its lists of rows."""
    if not hasattr(data, "__getitem__") or hasattr(data, "set_epoch"):  # which may reorder them
        return None
    try:
        count, attributes = len(data), vars(data).items()
    except (TypeError, NotImplementedError):
        return None
    # A cache fills as rows are read, and must not count.
    values = (value for name, value in attributes if "cache" not in name)
    return [
        _sample(value, depth - 1)
        for value in values
        if isinstance(value, Dataset)
        or ((_is_sequence(value) or _is_frame(value) or _is_column(value)) and len(value) == count)
    ]


def _is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _is_column(value: Any) -> bool:
    pandas, arrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")
    if pandas is not None and isinstance(value, pandas.api.extensions.ExtensionArray):
        return True
    return arrow is not None and isinstance(value, arrow.Array | arrow.ChunkedArray)


def _is_sequence(value: Any) -> bool:
    if type(value) is Tensor:
        return value.is_cpu and value.layout is strided and not value.is_nested and value.ndim > 0
    return type(value) in (list, tuple, range) or (type(value) is np.ndarray and value.ndim > 0)


def _outline(value: Any, depth: int) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if dataclasses.is_dataclass(type(value)):
        value = [
            getattr(value, field.name, None) for field in dataclasses.fields(value) if field.init
        ]
    if isinstance(value, str | PurePath):
        return str(value).rpartition("/")[2].rpartition("\\")[2][:64]
    if isinstance(value, float):
        return f"{value:.1e}"
    if isinstance(value, int | bytes):
        return value[:64] if isinstance(value, bytes) else value
    if type(value) in (Tensor, np.ndarray) and _is_sequence(flat := _flat(value)):
        return _outline([*flat[:_ENDS].tolist(), *flat[-_ENDS:].tolist()], depth)
    if depth and isinstance(value, dict):
        keys = sorted(value, key=str)[:_FIELDS]
        return [_outline(value[key], depth - 1) for key in keys]
    if depth and isinstance(value, list | tuple):
        ends = value if len(value) <= 2 * _ENDS else [*value[:_ENDS], len(value), *value[-_ENDS:]]
        return [_outline(item, depth - 1) for item in ends]
    return None


def _flat(array: Any) -> Any:
    return array.reshape(-1) if not array.ndim or _is_sequence(array) else None

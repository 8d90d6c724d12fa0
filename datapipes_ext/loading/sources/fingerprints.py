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
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, Subset, TensorDataset
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

from ...compat import is_hugging_face
from ...tables.base import store_of

_ROWS = 16
_FIELDS = 16
_ENDS = 4  # how many values to take from each end of a row's sequence
_DEPTH = 4
_FIRST_ROWS = 16  # of a stream, which cannot be sampled
_DIGITS = 8


def of_data(data: Any) -> str:
    return digest(_sample(data))


def digest(value: Any) -> str:
    return f"{zlib.crc32(ascii(value).encode()):0{_DIGITS}x}"


def noting_first(
    rows: Iterator[Any], notes: dict[Any, Any], key: Any, number: int
) -> Iterator[Any]:
    """The first few `rows` of a pass. Its entry gets, for each field, the digests of all so far."""
    known: list[str] = []
    for row in itertools.islice(rows, _FIRST_ROWS):
        fields = outline(row)
        digests = [*map(digest, fields if isinstance(row, dict | tuple) else [fields])]
        known = [*map(operator.add, known, digests)] if known else digests
        notes[key] = [number, *known]
        yield row


def begin_alike(saved: list[Any], now: list[Any]) -> bool:
    """Whether two entries of `noting_first` are of rows in one order, or of other passes.

    A random transform may change some fields, so one that agrees is enough. But a field that is
    the same in every row, such as a source's name, would agree in any order.
    """
    pairs = list(zip(saved[1:], now[1:], strict=False)) if saved[0] == now[0] else []
    telling = [(old, new) for old, new in pairs if old.replace(old[:_DIGITS], "")] or pairs
    return not pairs or any(old.startswith(new) or new.startswith(old) for old, new in telling)


def spread(count: int) -> list[int]:
    return sorted({step * (count - 1) // (_ROWS - 1) for step in range(_ROWS)}) if count else []


def _sample(data: Any) -> Any:
    """A few rows of a container that we know, and otherwise the name of its type."""
    if isinstance(data, Subset):
        return [_sample(data.indices), _sample(data.dataset)]
    if (store := store_of(data)) is not None:
        return store.fingerprint()
    if isinstance(data, ConcatDataset | StackDataset | TensorDataset):
        parts: Any = data.tensors if isinstance(data, TensorDataset) else data.datasets
        parts = list(parts.values()) if isinstance(parts, dict) else parts
        return [_sample(parts[part]) for part in spread(len(parts))]
    if isinstance(data, DataLoader):
        return _sample(data.dataset)
    if isinstance(data, IterableWrapper | SequenceWrapper):
        return _sample(data.iterable if isinstance(data, IterableWrapper) else data.sequence)
    if is_hugging_face(data, "Dataset"):
        data = data.with_format("arrow")[spread(len(data))[::3]].to_pylist() if len(data) else []
    elif is_column(data):
        values = (data[row] for row in spread(len(data)))
        data = [value.as_py() if hasattr(value, "as_py") else value for value in values]
    if is_sequence(data):
        return [outline(data[row]) for row in spread(len(data))]
    return type(data).__name__


def is_column(value: Any) -> bool:
    pandas, arrow = sys.modules.get("pandas"), sys.modules.get("pyarrow")
    if pandas is not None and isinstance(value, pandas.api.extensions.ExtensionArray):
        return True
    return arrow is not None and isinstance(value, arrow.Array | arrow.ChunkedArray)


def is_sequence(value: Any) -> bool:
    if type(value) is Tensor:
        return value.is_cpu and value.layout is strided and not value.is_nested and value.ndim > 0
    return type(value) in (list, tuple, range) or (type(value) is np.ndarray and value.ndim > 0)


def outline(value: Any, depth: int = _DEPTH) -> Any:
    """A little of a row, in plain values."""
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
    if type(value) in (Tensor, np.ndarray) and is_sequence(flat := _flat(value)):
        return outline([*flat[:_ENDS].tolist(), *flat[-_ENDS:].tolist()], depth)
    if depth and isinstance(value, dict):
        keys = sorted(value, key=str)[:_FIELDS]
        return [outline(value[key], depth - 1) for key in keys]
    if depth and isinstance(value, list | tuple):
        ends = value if len(value) <= 2 * _ENDS else [*value[:_ENDS], len(value), *value[-_ENDS:]]
        return [outline(item, depth - 1) for item in ends]
    return None


def _flat(array: Any) -> Any:
    return array.reshape(-1) if not array.ndim or is_sequence(array) else None

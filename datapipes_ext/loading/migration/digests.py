"""The digest of a source's data that states of format 2 hold."""

import sys
from typing import Any

from torch.utils.data import ConcatDataset, DataLoader, Dataset, StackDataset, Subset, TensorDataset

from ...checks import known_length
from ...compat import is_hugging_face
from ...tables.base import StoredDataset
from ..sources.fingerprints import digest, is_column, is_sequence, outline, spread

_DEPTH = 4


def of_data(data: Any) -> str:
    sample = _sample(data, _DEPTH)
    return digest(sample) if sample else ""


def _sample(data: Any, depth: int) -> Any:
    if not depth:
        return None
    if isinstance(data, StoredDataset):
        return data._store.fingerprint()
    if isinstance(data, Subset):
        return [_sample(data.indices, depth), _sample(data.dataset, depth - 1)]
    if isinstance(data, ConcatDataset | StackDataset | TensorDataset):
        parts: Any = data.tensors if isinstance(data, TensorDataset) else data.datasets
        parts = list(parts.values()) if isinstance(parts, dict) else parts
        return [_sample(parts[part], depth - 1) for part in spread(len(parts))]
    if isinstance(data, DataLoader):
        return _sample(data.dataset, depth)
    if is_sequence(rows := _some_rows(data)):
        return [outline(rows[row]) for row in spread(len(rows))]
    return _sample_attributes(data, depth)


def _some_rows(data: Any) -> Any:
    if is_hugging_face(data, "Dataset"):
        return data.with_format("arrow")[spread(len(data))[::3]].to_pylist() if len(data) else []
    if _is_frame(data):
        frame = data.iloc[spread(len(data))].reset_index(allow_duplicates=True)
        return frame.to_numpy(object).tolist()
    if is_column(data):
        values = (data[row] for row in spread(len(data)))
        return [value.as_py() if hasattr(value, "as_py") else value for value in values]
    return data


def _sample_attributes(data: Any, depth: int) -> Any:
    """In a dataset of the user's: the datasets that it wraps, and its lists of rows."""
    if not hasattr(data, "__getitem__") or hasattr(data, "set_epoch"):
        return None
    if (count := known_length(data)) is None or not hasattr(data, "__dict__"):
        return None
    return [
        _sample(value, depth - 1)
        for name, value in vars(data).items()
        if "cache" not in name and (isinstance(value, Dataset) or _has_rows(value, count))
    ]


def _has_rows(value: Any, count: int) -> bool:
    return (is_sequence(value) or _is_frame(value) or is_column(value)) and len(value) == count


def _is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)

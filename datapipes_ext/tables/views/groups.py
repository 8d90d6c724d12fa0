"""Which rows of a table agree in some columns."""

from typing import Any

import numpy as np
import pyarrow as pa

from ...containers.dtypes import Array, to_numpy
from ...containers.ragged import Ragged
from ..columns.stored import Columns, Path, leaves, spell_path


def group_numbers(columns: Columns, rows: Array) -> Array:
    """A number for each row's group. Groups count up from 0 in the order of their first rows."""
    groups = np.zeros(len(rows), np.int64)
    for path, column in leaves(columns):
        own = _numbered(column.take(column.locate(rows)), path)
        groups = _by_first_sight(groups * len(rows) + own) if groups.any() else own
    return groups


def _numbered(keys: Any, path: Path) -> Array:
    if isinstance(keys, list):
        seen: dict[Any, int] = {}
        try:
            return np.array([seen.setdefault(key, len(seen)) for key in keys], np.int64)
        except TypeError:
            raise _not_keys(path) from None
    if keys.ndim > 1:
        raise _not_keys(path)
    values, nulls = (keys._values, keys.nulls) if isinstance(keys, Ragged) else (keys, None)
    if values.is_floating_point():
        values = values.double() + 0.0  # which makes -0.0 the same key as 0.0
    return _by_first_sight(to_numpy(values), None if nulls is None else nulls.numpy())


def _by_first_sight(keys: Array, nulls: Array | None = None) -> Array:
    encoded = pa.array(keys, mask=nulls).dictionary_encode(null_encoding="encode")
    return encoded.indices.to_numpy().astype(np.int64)  # type: ignore[no-any-return]


def _not_keys(path: Path) -> TypeError:
    return TypeError(
        f"by needs a single value for each row, such as a number or text, but {spell_path(path)} "
        "holds lists or records."
    )

"""The columns of several tables, one after the other, with no value copied."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ...containers.deferred import CastChunks
from ...containers.dtypes import INTEGER, Array, category, exact_integers, promote
from ...containers.offsets import join_offsets
from ...kernels.gather import Chunks, Runs
from ..columns.numbers import NumberColumn
from ..columns.objects import ObjectColumn, ObjectLists, distinct, map_type
from ..columns.stored import Columns, Path, StoredColumn, leaves, map_leaves, spell_path


def join_columns(tables: Sequence[Columns], rows: Sequence[Array]) -> Columns:
    """Columns with the given rows of each table. Errors call the tables sources."""
    found = [dict(leaves(columns)) for columns in tables]
    for number, own in enumerate(found):
        for path in found[0] | own:
            if path not in own or path not in found[0]:
                has, lacks = (number, 0) if path in own else (0, number)
                raise ValueError(
                    f"Source {has} has the column {spell_path(path)}, and source {lacks} does "
                    "not. Give them the same columns, with select or with_columns."
                )
    indices: dict[Any, Array | None] = {}

    def join(path: Path, _: StoredColumn) -> StoredColumn:
        parts = [own[path] for own in found]
        key = tuple((id(part.index), len(part)) for part in parts)
        if key not in indices:
            indices[key] = _joined_index(parts, rows)
        return _join(path, parts).with_index(indices[key])

    return map_leaves(join, tables[0])


def _joined_index(parts: Sequence[StoredColumn], rows: Sequence[Array]) -> Array | None:
    firsts = np.cumsum([0, *map(len, parts)])
    located = zip(parts, rows, firsts, strict=False)
    index = np.concatenate([part.locate(own) + first for part, own, first in located])
    return None if np.array_equal(index, np.arange(firsts[-1])) else index


def _join(path: Path, parts: Sequence[Any]) -> StoredColumn:
    for number, part in enumerate(parts):
        if not _can_join(parts[0], part):
            raise ValueError(
                f"Column {spell_path(path)} is {part.kind} in source {number}, but "
                f"{parts[0].kind} in source 0. Replace one with with_columns, or leave the "
                "column out with select."
            )
    if isinstance(parts[0], NumberColumn):
        return _join_numbers(path, parts)
    if all(isinstance(part, ObjectColumn) for part in parts):
        return _join_objects(parts)
    lists = [*map(_as_lists, parts)]
    offsets = join_offsets([part.offsets for part in lists])
    return ObjectLists(_join_objects([part.items for part in lists]), offsets)


def _can_join(first: Any, other: Any) -> bool:
    if isinstance(first, NumberColumn) and isinstance(other, NumberColumn):
        depth = max(len(first.axes), len(other.axes))
        forms = {
            (len(part.axes), part.values.dense, max(category(part.dtype), INTEGER))
            for part in (first.unfolded(depth), other.unfolded(depth))
        }
        return len(forms) == 1
    if isinstance(first, NumberColumn) or isinstance(other, NumberColumn):
        return False
    if isinstance(first, ObjectLists) or isinstance(other, ObjectLists):
        first, other = _as_lists(first), _as_lists(other)
        return first is not None and other is not None and _can_join(first.items, other.items)
    known = [kind for kind in first.kinds + other.kinds if kind not in (None, pa.null())]
    return len(distinct(map_type(_as_python_sees, kind) for kind in known)) <= 1


def _as_lists(column: Any) -> Any:
    return column if isinstance(column, ObjectLists) else column.as_lists


def _as_python_sees(kind: pa.DataType) -> pa.DataType:
    """One type for all of those that give the same Python objects."""
    if isinstance(kind, pa.DictionaryType):
        return kind.value_type
    if isinstance(kind, pa.TimestampType):
        return pa.timestamp("us", kind.tz and "UTC")
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return pa.int64() if pa.types.is_integer(kind) else pa.float64()
    if pa.types.is_string(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary(kind) else kind


def _join_objects(parts: Sequence[ObjectColumn]) -> ObjectColumn:
    return ObjectColumn(
        [chunk for part in parts for chunk in part.chunks],
        stays_list=any(part.stays_list for part in parts),
    )


def _join_numbers(path: Path, parts: Sequence[NumberColumn]) -> NumberColumn:
    depth = max(len(part.axes) for part in parts)
    parts = [part.unfolded(depth) for part in parts]
    dtype = promote({part.dtype for part in parts})
    for number, part in enumerate(parts):
        if category(dtype) == INTEGER and exact_integers(part.dtype)[1] > exact_integers(dtype)[1]:
            raise ValueError(
                f"Column {spell_path(path)} is {part.kind} in source {number}, and signed in "
                "another, and no dtype holds both. Replace one with with_columns."
            )
    axes = [
        Runs([array for runs in axis for array in runs.arrays])
        for axis in zip(*(part.axes for part in parts), strict=True)
    ]
    nulls = None
    if any(part.nulls is not None for part in parts):
        nulls = Chunks([mask for part in parts for mask in _null_masks(part)])
    return NumberColumn(dtype, _join_values(parts, dtype), axes, nulls)


def _join_values(parts: Sequence[NumberColumn], dtype: torch.dtype) -> Chunks | CastChunks:
    found: list[tuple[Chunks, torch.dtype]] = []
    for part in parts:
        values = part.values
        found += values.parts if isinstance(values, CastChunks) else [(values, part.dtype)]
    if any(own is not dtype for _, own in found):
        return CastChunks(found, dtype)
    return Chunks([array for values, _ in found for array in values.arrays])


def _null_masks(column: NumberColumn) -> list[Array]:
    if column.nulls is not None:
        return column.nulls.arrays
    # Zeros that are never written take no memory.
    return [np.zeros((column.values.count, *column.values.dense), np.bool_)]

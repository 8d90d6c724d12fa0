"""Columns of single numbers, stored side by side so that one call gathers all of one type.

In a wide table, the calls for each column cost more than moving its numbers does.
"""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ...collate.inputs import arrow
from ...containers.chunks import Chunks
from ...containers.dtypes import Array, from_numpy
from ...containers.offsets import Offsets
from ...containers.ragged import Ragged
from ...containers.runs import host_words
from .numbers import NumberColumn
from .stored import Columns, Path, map_leaves

_NO_AXES = Offsets(())
_MANY_VALUES = 8192  # below this, looking for a run costs more than it saves
_TYPE_IDS = frozenset(pa.from_numpy_dtype(np.dtype(code)).id for code in "?bhiqBHIQefd")


class Block:
    """Values, and nulls if there may be any, as ``[columns, entries]``."""

    def __init__(self, columns: list[pa.ChunkedArray], nullable: bool) -> None:
        chunks = [chunk for column in columns for chunk in column.chunks]
        joined = arrow.to_ragged(pa.concat_arrays(chunks) if chunks else columns[0])
        shape = (len(columns), len(columns[0]))
        self.dtype, self.has_nulls = joined.dtype, nullable
        self.values = joined.values.numpy().reshape(shape)
        self.nulls = joined._null_mask().numpy().reshape(shape) if nullable else None

    def take(self, entries: Array) -> list[Tensor] | list[Ragged]:
        # Unlike the views that unbind gives, these tensors can be edited and saved one by one.
        values = map(torch.from_numpy, _gather(self.values, entries))
        if self.nulls is None:
            return list(values)
        nulls = map(torch.from_numpy, _gather(self.nulls, entries))
        return [Ragged._of(own, _NO_AXES, mask) for own, mask in zip(values, nulls, strict=True)]


def _gather(array: Array, entries: Array) -> Array:
    """A copy of some entries of each column. A run of them, as in a stream, is copied whole."""
    if len(array) * len(entries) >= _MANY_VALUES:
        start, stop = entries.item(0), entries.item(-1) + 1
        if stop - start == len(entries) and (entries[1:] > entries[:-1]).all():
            return array[:, start:stop].copy()
    return array.take(entries, 1)


class BlockColumn(NumberColumn):
    """One column of a block. It makes what it needs to work alone only when asked to."""

    def __init__(self, block: Block, slot: int) -> None:
        self.block, self.slot, self.dtype, self.axes = block, slot, block.dtype, []
        self._numpy_dtype = block.values.dtype

    @functools.cached_property
    def values(self) -> Chunks:  # type: ignore[override]
        return self._own(self.block.values)

    @functools.cached_property
    def nulls(self) -> Chunks | None:  # type: ignore[override]
        return None if self.block.nulls is None else self._own(self.block.nulls)

    def _own(self, array: Array) -> Chunks:
        return Chunks([host_words(from_numpy(array[self.slot]))])


def store_in_blocks(
    columns: dict[Any, pa.ChunkedArray], nullable: Collection[Path]
) -> dict[Any, BlockColumn]:
    """Store those of `columns` that hold single numbers."""
    groups: dict[tuple[int, bool], list[Any]] = {}
    for name, column in columns.items():
        if (kind := column.type.id) in _TYPE_IDS:
            groups.setdefault((kind, (name,) in nullable or column.null_count > 0), []).append(name)
    stored: dict[Any, BlockColumn] = {}
    for (_, has_nulls), names in groups.items():
        block = Block([columns[name] for name in names], has_nulls)
        stored |= {name: BlockColumn(block, slot) for slot, name in enumerate(names)}
    return stored


def reordered(columns: Columns, order: Array) -> Columns:
    """The rows of `order`, of columns that have just been stored and are not used again.

    Blocks are rewritten now, a column at a time. Gathering scattered rows for each batch would
    miss the processor's cache at every number.
    """
    blocks = {column.block for column in columns.values() if isinstance(column, BlockColumn)}
    for block in blocks:
        block.values = block.values.take(order, 1)
        block.nulls = None if block.nulls is None else block.nulls.take(order, 1)
    return map_leaves(lambda _, each: each if each.block else each.with_index(order), columns)

"""A stored column of numbers, or of lists that end in numbers."""

import copy
import zlib
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ...collate.sizes import as_extents, extents_of
from ...containers.chunks import Chunks
from ...containers.dtypes import TO_NUMPY, Array, to_numpy
from ...containers.offsets import Offsets, join_offsets
from ...containers.ragged import Ragged
from ...containers.runs import choose_rows, even_offsets, from_words, host_words, lengths_of
from ...containers.selection import Selection
from .stored import StoredColumn, piece_offsets

_INT32_MAX = 2**31 - 1
_NO_AXES = Offsets(())
_ENTRIES_AT_ONCE = 1 << 16  # overlapping windows can hold far more items than the column does


class NumberColumn(StoredColumn):
    """What a batch of it looks like is settled here, once."""

    def __init__(
        self, dtype: torch.dtype, axes: list[Array], values: Chunks, nulls: Chunks | None
    ) -> None:
        self.dtype, self.axes, self.values, self.nulls = dtype, axes, values, nulls
        self._numpy_dtype = TO_NUMPY.get(dtype)

    @classmethod
    def of(cls, parts: Sequence[Ragged], *, join: bool = False, nullable: bool = False) -> Self:
        """Store the rows of `parts`. With `join`, copy them into one buffer."""
        axes = join_axes(part._offsets.arrays() for part in parts)
        values = Chunks([host_words(part.values) for part in parts], join=join)
        nulls = None
        if any(part.nulls is not None for part in parts) or (nullable and not axes):
            nulls = Chunks([host_words(part._null_mask()) for part in parts], join=len(parts) > 1)
        return cls(parts[0].dtype, axes, values, nulls)

    def __len__(self) -> int:
        return len(self.axes[0]) - 1 if self.axes else len(self.values)

    def take(self, entries: Array) -> Tensor | Ragged:
        starts, runs, offsets = entries, None, _NO_AXES
        if self.axes:
            starts, axes = choose_rows(self.axes, entries)
            runs, offsets = axes[-1], Offsets(tuple(map(torch.from_numpy, axes)))
        words = self.values.gather(starts, runs)
        if self._numpy_dtype is None:
            values = from_words(words, self.dtype)
        else:  # NumPy changes the type of a view in a tenth of torch's time
            values = torch.from_numpy(words.view(self._numpy_dtype))
        if self.nulls is None:
            return Ragged._of(values, offsets) if self.axes else values
        nulls = torch.from_numpy(self.nulls.gather(starts, runs).view(np.bool_))
        return Ragged._of(values, offsets, nulls)

    hand_out = take

    def select(self, entries: Array) -> Tensor | Ragged | Selection:
        values, nulls = self.values, self.nulls
        is_single = not (self.axes or values.dense)
        if (self.axes and nulls is None) or (is_single and nulls is not None):
            return Selection(values, self.dtype, self.axes, entries, nulls)
        return self.take(entries)

    @property
    def holds_lists(self) -> bool:
        return bool(self.axes)

    def lengths(self, entries: Array) -> Array | None:
        if self.axes:
            offsets = self.axes[0]
            return np.subtract(offsets[1:].take(entries), offsets.take(entries), dtype=np.int64)
        return np.full(len(entries), self.values.dense[0]) if self.values.dense else None

    def unfolded(self, depth: int) -> Self:
        """Treat fixed-size lists as ragged, until `depth` axes are or none is left."""
        column = copy.copy(self)
        while len(column.axes) < depth and column.values.dense:
            column.axes = [*column.axes, even_offsets(len(column.values), column.values.dense[0])]
            column.values = column.values.flattened()
            column.nulls = None if column.nulls is None else column.nulls.flattened()
        return column

    def cut(self, entries: Array, starts: Array, lengths: Array) -> Self:
        column = self.unfolded(1)
        column.axes = [piece_offsets(column.axes[0], entries, starts, lengths), *column.axes[1:]]
        return column

    def extents(self, entries: Array) -> Array | None:
        if not self.axes:
            return None
        extents = np.empty((len(entries), len(self.axes) + len(self.values.dense)))
        for start in range(0, len(entries), _ENTRIES_AT_ONCE):
            part = slice(start, start + _ENTRIES_AT_ONCE)
            extents[part] = extents_of(choose_rows(self.axes, entries[part])[1], self.values.dense)
        return extents

    def sizes(self, entries: Array) -> Array:
        if self.values.dense:
            return as_extents(np.tile(self.values.dense, (len(entries), 1)), len(entries))
        values = from_words(self.values.gather(entries, None), self.dtype)
        return as_extents(to_numpy(values), len(entries))

    def digest(self, entries: Array) -> int:
        starts, axes = choose_rows(self.axes, entries)
        runs = axes[-1] if axes else None
        values = self.values.gather(starts, runs)
        if self.nulls is not None:  # what lies under a null is arbitrary
            values[self.nulls.gather(starts, runs).view(np.bool_)] = 0
        return zlib.crc32(b"".join(array.tobytes() for array in (*axes, values)))

    @property
    def kind(self) -> str:
        dense = "".join(f"[{size}]" for size in self.values.dense)
        leaf = str(self.dtype).removeprefix("torch.") + dense
        return "list<" * len(self.axes) + leaf + ">" * len(self.axes)

    def describe(self, entries: Array) -> str:
        lengths = [lengths_of(offsets) for offsets in choose_rows(self.axes, entries)[1]]
        spans = [
            f"{axis.min()}-{axis.max()} (mean {axis.mean():.1f})" for axis in lengths if len(axis)
        ]
        notes = [f"lengths {' by '.join(spans)}"] * bool(spans)
        return ", ".join([self.kind, *notes, *["has nulls"] * (self.nulls is not None)])


def join_axes(parts: Iterable[Sequence[Array]]) -> list[Array]:
    """The offsets of each axis of the parts, one after the other, in 32 bits if they fit."""
    return [
        join_offsets(axis, np.int32 if sum(int(o[-1]) for o in axis) <= _INT32_MAX else np.int64)
        for axis in zip(*parts, strict=True)
    ]

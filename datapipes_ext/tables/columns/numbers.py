"""A stored column of numbers, or of lists that end in numbers."""

import copy
import zlib
from typing import Any, Self

import numpy as np
from torch import Tensor

from ...collate.sizes import as_extents, extents_of
from ...containers.deferred import CastChunks, Numbers, Selection
from ...containers.dtypes import Array, to_numpy
from ...containers.ragged import Ragged
from ...containers.runs import choose_rows, choose_runs, even_offsets, from_words, lengths_of
from ...kernels.gather import Chunks, Runs
from .stored import StoredColumn, piece_offsets

_ENTRIES_AT_ONCE = 1 << 16  # overlapping windows can hold far more items than the column does


class NumberColumn(Numbers, StoredColumn):
    """Every read of entries goes through `select`, so a subclass may find them in its own way."""

    def select(self, entries: Array) -> Selection:
        return Selection(self, entries)

    def take(self, entries: Array) -> Tensor | Ragged:
        return self.select(entries).gather()

    def _offsets(self, entries: Array) -> list[Array]:
        chosen = self.select(entries)
        return choose_rows(chosen.source.axes, chosen.rows)[1]

    @property
    def holds_lists(self) -> bool:
        return bool(self.axes)

    def lengths(self, entries: Array) -> Array | None:
        if self.axes:
            chosen = self.select(entries)
            return lengths_of(choose_runs(chosen.source.axes[0], chosen.rows)[1])
        return np.full(len(entries), self.values.dense[0]) if self.values.dense else None

    def unfolded(self, depth: int) -> Self:
        """Treat fixed-size lists as ragged, until `depth` axes are or none is left."""
        column = self
        while len(column.axes) < depth and column.values.dense:
            values, nulls = column.values, column.nulls
            axes = [*column.axes, Runs([even_offsets(values.count, values.dense[0])])]
            column = copy.copy(column)
            Numbers.__init__(column, self.dtype, _flat(values), axes, nulls and _flat(nulls))
        return column

    def cut(self, entries: Array, starts: Array, lengths: Array) -> "NumberColumn":
        chosen = self.unfolded(1).select(entries)
        source = chosen.source
        outer = Runs([piece_offsets(source.axes[0], chosen.rows, starts, lengths)])
        return NumberColumn(source.dtype, source.values, [outer, *source.axes[1:]], source.nulls)

    def extents(self, entries: Array) -> Array | None:
        if not self.axes:
            return None
        extents = np.empty((len(entries), len(self.axes) + len(self.values.dense)))
        for start in range(0, len(entries), _ENTRIES_AT_ONCE):
            part = slice(start, start + _ENTRIES_AT_ONCE)
            extents[part] = extents_of(self._offsets(entries[part]), self.values.dense)
        return extents

    def sizes(self, entries: Array) -> Array:
        if self.values.dense:
            return as_extents(np.tile(self.values.dense, (len(entries), 1)), len(entries))
        values = from_words(self.select(entries).arrays()[0], self.dtype)
        return as_extents(to_numpy(values), len(entries))

    def digest(self, entries: Array) -> int:
        values, axes, nulls = self.select(entries).arrays()
        if nulls is not None:  # what lies under a null is arbitrary
            values[nulls] = 0
        return zlib.crc32(b"".join(array.tobytes() for array in (*axes, values)))

    @property
    def kind(self) -> str:
        dense = "".join(f"[{size}]" for size in self.values.dense)
        leaf = str(self.dtype).removeprefix("torch.") + dense
        return "list<" * len(self.axes) + leaf + ">" * len(self.axes)

    def describe(self, entries: Array) -> str:
        lengths = map(lengths_of, self._offsets(entries))
        spans = [
            f"{axis.min()}-{axis.max()} (mean {axis.mean():.1f})" for axis in lengths if len(axis)
        ]
        notes = [f"lengths {' by '.join(spans)}"] * bool(spans)
        return ", ".join([self.kind, *notes, *["has nulls"] * (self.nulls is not None)])


def _flat(values: Chunks | CastChunks) -> Any:
    """The same memory, with the first dense axis merged into the items."""
    if isinstance(values, CastChunks):
        return CastChunks([(_flat(part), dtype) for part, dtype in values.parts], values.dtype)
    return Chunks([a.reshape(len(a) * a.shape[1], *a.shape[2:]) for a in values.arrays])

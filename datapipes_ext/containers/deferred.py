"""Rows that have been chosen but not gathered: the lazy column, and the deferred batch.

Padding a lazy column gathers and pads in one pass, and never touches what truncation cuts.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..kernels.gather import Chunks, Gatherer, Rule, Runs, gather_columns
from .dtypes import Array
from .offsets import NO_AXES, Offsets
from .ragged import Ragged
from .runs import (
    choose_rows,
    from_words,
    host_array,
    lengths_of,
    offsets_of,
    place_chunks,
)

# A column in NumPy's terms: its values, the offsets of each ragged axis, and any nulls.
Arrays: TypeAlias = tuple[Array, list[Array], Array | None]
_AS_IT_IS = Rule()


class CastChunks:
    """Arrays of several dtypes, one after the other. Only what is read from them is cast."""

    def __init__(self, parts: Sequence[tuple[Chunks, torch.dtype]], dtype: torch.dtype) -> None:
        self.parts, self.dtype, self.dense = parts, dtype, parts[0][0].dense
        self._bounds = offsets_of(np.array([part.count for part, _ in parts]))
        self.count = int(self._bounds[-1])

    def gather(self, starts: Array, offsets: Array) -> Array:
        owners = np.searchsorted(self._bounds[1:-1], starts, side="right")
        lengths, cast_starts = lengths_of(offsets), np.empty_like(starts)
        cast: list[Array] = []
        for number, (part, dtype) in enumerate(self.parts):
            runs = np.flatnonzero(owners == number)
            local = offsets_of(lengths[runs])
            cast_starts[runs] = local[:-1] + sum(map(len, cast))
            values = _gather(part, starts[runs] - self._bounds[number], local)
            cast.append(host_array(from_words(values, dtype).to(self.dtype)))
        return _gather(Chunks(cast), cast_starts, offsets)


def _gather(source: Chunks | CastChunks, starts: Array, offsets: Array) -> Array:
    if isinstance(source, CastChunks):
        return source.gather(starts, offsets)
    return place_chunks(source, starts, offsets, offsets, (offsets.item(-1),))


class Numbers:
    """Stored numbers, or lists that end in numbers, in pieces that stay where they are."""

    def __init__(
        self,
        dtype: torch.dtype,
        values: Chunks | CastChunks,
        axes: list[Runs],
        nulls: Chunks | None = None,
    ) -> None:
        self.dtype, self.values, self.axes, self.nulls = dtype, values, axes, nulls
        self.form = len(axes), len(values.dense), dtype  # its ragged axes, dense axes and dtype

    @classmethod
    def of_arrays(cls, parts: Sequence[Arrays], dtype: torch.dtype) -> Self:
        """The rows of `parts`, with nothing copied.

        Offsets are int32 or int64. They may start anywhere, but the next axis must have just the
        items from their first to their last.
        """
        nulls = None
        if any(part[2] is not None for part in parts):
            # Zeros that are never written take no memory.
            nulls = Chunks([np.zeros(v.shape, np.bool_) if n is None else n for v, _, n in parts])
        axes = [Runs([part[1][axis] for part in parts]) for axis in range(len(parts[0][1]))]
        return cls(dtype, Chunks([part[0] for part in parts]), axes, nulls)

    def __len__(self) -> int:
        return self.axes[0].count if self.axes else self.values.count

    def read(self, starts: Array, axes: list[Array]) -> Arrays:
        """A copy of the rows that `choose_rows` has chosen."""
        runs = axes[-1] if axes else np.arange(len(starts) + 1, dtype=np.int64)
        nulls = None if self.nulls is None else _gather(self.nulls, starts, runs)
        return _gather(self.values, starts, runs), axes, nulls


class Selection:
    """The chosen `rows` of stored numbers. Whatever is gathered from it is a copy."""

    __slots__ = ("rows", "source")

    def __init__(self, source: Numbers, rows: Array) -> None:
        self.source, self.rows = source, rows

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    @property
    def depth(self) -> int:
        """The number of ragged axes."""
        return len(self.source.axes)

    def arrays(self) -> Arrays:
        """The rows in NumPy's terms. A dtype that NumPy lacks comes as ints of its size."""
        gathered = Gatherer(self.rows).gather(self.source, _AS_IT_IS)
        return gathered or self.source.read(*choose_rows(self.source.axes, self.rows))

    def gather(self) -> Tensor | Ragged:
        """The rows as a batch has them: a tensor, unless they are lists or may be null."""
        return as_column(self.arrays(), self.dtype)


def as_column(arrays: Arrays, dtype: torch.dtype) -> Tensor | Ragged:
    array, axes, nulls = arrays
    values = from_words(array, dtype)
    if not axes and nulls is None:
        return values
    offsets = Offsets(tuple(map(torch.from_numpy, axes))) if axes else NO_AXES
    return Ragged._of(values, offsets, None if nulls is None else torch.from_numpy(nulls))


def arrays_of(selections: Sequence[Selection]) -> list[Arrays]:
    """`Selection.arrays` of each, in one compiled call."""
    found: list[Any] = list(selections)
    gather_columns(_rules(len(found)), found, None)
    return [each if type(each) is tuple else each.arrays() for each in found]


@functools.lru_cache(maxsize=64)
def _rules(count: int) -> list[Rule]:
    return [Rule(index) for index in range(count)]


def gather_all(columns: dict[Any, Any]) -> dict[Any, Any]:
    """A batch of columns, with each `Selection` in it gathered."""
    lazy = {name: column for name, column in columns.items() if type(column) is Selection}
    gathered = dict(columns)
    for (name, column), arrays in zip(lazy.items(), arrays_of([*lazy.values()]), strict=True):
        gathered[name] = as_column(arrays, column.source.dtype)
    if len(lazy) < len(columns):
        gathered |= {name: gather_all(c) for name, c in columns.items() if type(c) is dict}
    return gathered


class DocumentRows(NamedTuple):
    """How the documents of a batch fill its rows. See `PackedBatch`."""

    rows: Array  # the offsets that divide the documents
    length: int
    by: Any


class DeferredBatch:
    """Rows of a table, which are gathered only once it is known what for."""

    packing: DocumentRows | None = None  # if they are the documents of a packed batch

    def columns(self) -> Any:
        """A dict of columns, a `PackedBatch`, or the list of rows if those have been handed out."""
        raise NotImplementedError

    def selections(self, names: Collection[Any] | None = None) -> Any:
        """The named columns, or all, with a `Selection` for each that holds numbers.

        In a packed batch each has an entry for each document. Any other batch that has been read
        already may have been edited, and then this gives what `columns` does.
        """
        raise NotImplementedError

    def packed(self, rows: Array, length: int, by: Any) -> Self:
        """This batch, whose rows are now documents that the offsets `rows` divide."""
        self.packing = DocumentRows(rows, length, by)
        return self


class TakesDeferred:
    """A stage that may be given a `DeferredBatch`."""

    __slots__ = ()

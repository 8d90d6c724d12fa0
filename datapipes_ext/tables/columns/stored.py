"""What the stored columns of a table have in common, and the walks over them.

A table keeps its columns in a dict, with a dict for each struct. A column holds entries, and its
`index` says which entry each row of the table has. So a view is the same entries under a new index.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeAlias

import numpy as np

from ...containers.dtypes import Array
from ...containers.runs import choose_runs
from ...errors import quote
from ...kernels.gather import Runs

Path: TypeAlias = tuple[Any, ...]
Columns: TypeAlias = dict[Any, Any]


class StoredColumn:
    """Its methods take the positions of entries, which `locate` finds for rows."""

    index: Array | None = None  # None if row i has entry i

    def __len__(self) -> int:
        """The number of entries."""
        raise NotImplementedError

    def locate(self, rows: Array) -> Array:
        return rows if self.index is None else self.index.take(rows)

    def with_index(self, index: Array | None) -> Self:
        column = copy.copy(self)
        column.index = index
        return column

    def take(self, entries: Array) -> Any:
        """A copy of the entries, as a tensor, a `Ragged` or a list."""
        raise NotImplementedError

    def select(self, entries: Array) -> Any:
        """The entries as a batch has them, but with numbers left as a `Selection`."""
        raise NotImplementedError

    @property
    def holds_lists(self) -> bool:
        """Whether the entries are lists of no fixed size."""
        raise NotImplementedError

    def lengths(self, entries: Array) -> Array | None:
        """The length of each entry, or None if they are not lists of any kind."""
        raise NotImplementedError

    def cut(self, entries: Array, starts: Array, lengths: Array) -> "StoredColumn":
        """A column whose entry ``2 * i + 1`` is a piece of the list ``entries[i]``."""
        raise NotImplementedError

    def extents(self, entries: Array) -> Array | None:
        """The longest length on each axis of each entry, if they are ragged numbers."""
        return None

    def sizes(self, entries: Array) -> Array:
        """The sizes that other entries stand for, where a user batches by them."""
        raise NotImplementedError

    def digest(self, entries: Array) -> int:
        """A checksum of the entries, which is the same in every process."""
        raise NotImplementedError

    @property
    def kind(self) -> str:
        """The name of the type of the entries."""
        raise NotImplementedError

    def describe(self, entries: Array) -> str:
        return self.kind


def piece_offsets(runs: Runs, entries: Array, starts: Array, lengths: Array) -> Array:
    """Offsets in which each odd run is a piece of one of `runs`.

    Pieces may overlap, so the even runs between them mean nothing. They are never read.
    """
    bounds: Array = np.empty(2 * len(entries) + 2, offset_type(runs.items))
    bounds[0], bounds[-1] = 0, runs.items
    bounds[1:-1:2] = firsts = choose_runs(runs, entries)[0] + starts
    bounds[2:-1:2] = firsts + lengths
    return bounds


def offset_type(items: int) -> type:
    return np.int32 if items < 2**31 else np.int64


def leaves(columns: Columns, path: Path = ()) -> Iterator[tuple[Path, StoredColumn]]:
    for name, column in columns.items():
        if type(column) is dict:
            yield from leaves(column, (*path, name))
        else:
            yield (*path, name), column


def map_leaves(
    function: Callable[[Path, StoredColumn], Any], columns: Columns, path: Path = ()
) -> Columns:
    return {
        name: map_leaves(function, column, (*path, name))
        if type(column) is dict
        else function((*path, name), column)
        for name, column in columns.items()
    }


def at_rows(
    columns: Columns, method: str, rows: Array, located: dict[int, Array] | None = None
) -> Columns:
    """Call a method of each column on the entries of `rows`. Each index is looked up once."""
    located = {} if located is None else located
    results = {}
    for name, column in columns.items():
        if type(column) is dict:
            results[name] = at_rows(column, method, rows, located)
            continue
        entries, index = rows, column.index
        if index is not None:
            if id(index) not in located:
                located[id(index)] = index.take(rows)
            entries = located[id(index)]
        results[name] = getattr(column, method)(entries)
    return results


def spell_path(path: Path) -> str:
    return ".".join(map(quote, path))

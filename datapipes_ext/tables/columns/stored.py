"""What the stored columns of a table have in common, and the walks over them.

A table keeps its columns in a dict, with a dict for each struct. A column holds entries, and its
`index` says which entry each row of the table has. So a view is the same entries under a new index.
"""

import copy
import datetime
import zlib
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeAlias

import numpy as np

from ...containers.dtypes import Array
from ...errors import quote

Path: TypeAlias = tuple[Any, ...]
Columns: TypeAlias = dict[Any, Any]


class StoredColumn:
    """Its methods take the positions of entries, which `locate` finds for rows."""

    index: Array | None = None  # None if row i has entry i
    block: Any = None  # if it is gathered together with other columns, as their number `slot`
    slot = 0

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

    def hand_out(self, entries: Array) -> Any:
        """A copy of the entries, as a batch has them."""
        return self.take(entries)

    def select(self, entries: Array) -> Any:
        """The entries in the form that is quickest to pad."""
        return self.hand_out(entries)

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
        return zlib.crc32(repr(_plain_leaves(self.take(entries))).encode())

    def describe(self, entries: Array) -> str:
        raise NotImplementedError


def _plain_leaves(value: Any) -> Any:
    """`value` without the objects whose text may hold an address or have no fixed order."""
    if isinstance(value, list | tuple | dict):
        return [*map(_plain_leaves, value.values() if isinstance(value, dict) else value)]
    if isinstance(value, datetime.date):
        return str(value)
    if isinstance(value, np.number):
        return value.item()
    return value if type(value) in (str, bytes, int, float, bool) else None


def piece_offsets(offsets: Array, entries: Array, starts: Array, lengths: Array) -> Array:
    """Offsets in which each odd run is a piece of a run of `offsets`.

    Pieces may overlap, so the even runs between them mean nothing. They are never read.
    """
    bounds = np.empty(2 * len(entries) + 2, offsets.dtype)
    bounds[0], bounds[-1] = 0, offsets[-1]
    bounds[1:-1:2] = firsts = offsets.take(entries) + starts
    bounds[2:-1:2] = firsts + lengths
    return bounds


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
    columns: Columns, method: str, rows: Array, found: dict[Any, Any] | None = None
) -> Columns:
    """Call a method of each column on the entries of `rows`.

    `found` remembers the work that columns share: looking up an index, and gathering a block.
    """
    found = {} if found is None else found
    results = {}
    for name, column in columns.items():
        if type(column) is dict:
            results[name] = at_rows(column, method, rows, found)
            continue
        entries, index = rows, column.index
        if index is not None:
            if id(index) not in found:
                found[id(index)] = index.take(rows)
            entries = found[id(index)]
        block = column.block  # a column with nulls is gathered alone, as they are filled
        if block is None or method == "with_index" or (method == "select" and block.has_nulls):
            results[name] = getattr(column, method)(entries)
            continue
        key = (block, id(index))
        if key not in found:
            found[key] = block.take(entries)
        results[name] = found[key][column.slot]
    return results


def spell_path(path: Path) -> str:
    return ".".join(map(quote, path))

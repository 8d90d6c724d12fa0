"""The rows of a table: what `Table` and the loading layer read, and the views that they make."""

import copy
import zlib
from collections.abc import Callable, Collection
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ..collate.sizes import Extents, check_names
from ..containers.dtypes import Array
from ..containers.indexing import positions
from ..containers.ragged import Ragged
from .columns.stored import Columns, Path, at_rows, leaves
from .mapped.files import MappedFile
from .mapped.paging import read_ahead
from .rows import Rows
from .sharing import Storage
from .views.joining import join_columns
from .views.pieces import cut_columns, parallel_to, window_columns

_ROWS_IN_FINGERPRINT = 32


class Mapped(Protocol):
    """Files that hold a table. It pickles as their paths."""

    @property
    def mapped(self) -> list[MappedFile]: ...

    def columns(self) -> tuple[Columns, int]:
        """The columns, and the number of their rows."""


class Store:
    """Stored columns of `size` rows, of which it has the chosen `rows`, or all in order.

    Making a store, or a batch of it, does no work for the rows that are not chosen.
    """

    is_sample = False  # whether `mix` has left out rows of its sources for good

    def __init__(self, columns: Columns, size: int, rows: Array | None = None) -> None:
        self.storage, self.size, self.rows = Storage(columns), size, rows
        self._origin = ""  # how the stored rows were chosen from other tables

    @property
    def columns(self) -> Columns:
        return self.storage.columns

    def __len__(self) -> int:
        return self.size if self.rows is None else len(self.rows)

    def locate(self, rows: Array) -> Array:
        """The stored rows that these rows are."""
        return rows if self.rows is None else self.rows.take(rows)

    def stored_rows(self) -> Array:
        """All of them, which are about to be read in order."""
        for file in self.storage.files:
            file.expect(scan=True)
        return np.arange(self.size, dtype=np.int64) if self.rows is None else self.rows

    def sample(self, count: int) -> Array:
        """At most so many stored rows, evenly spread."""
        return self.locate(np.linspace(0, len(self) - 1, min(len(self), count)).astype(np.int64))

    def defer(self, rows: Array) -> Rows:
        """The batch of these rows, which must be int64 and in range."""
        batch = Rows(self.storage.columns, self.locate(rows))
        if self.storage.files:
            read_ahead(self.storage.files, batch.stored, batch.rows)
        return batch

    def lengths(self, name: Any) -> Array | None:
        """The length of a column's list in each row, or None if it holds no lists."""
        column = self.columns[name]
        return None if type(column) is dict else column.lengths(column.locate(self.stored_rows()))

    def parallel_to(self, name: Any) -> list[Path]:
        """The list columns that have the lengths of this one in every row."""
        others = (column for path, column in leaves(self.columns) if path != (name,))
        if not any(column.lengths(np.arange(0)) is not None for column in others):
            return [(name,)]  # without reading the lengths
        return parallel_to(self.columns, (name,), self.stored_rows())

    def extents(self, names: list[Any] | None) -> Extents:
        """The sizes of each row in the named columns, or in all that are ragged."""
        check_names(names or (), self.columns)
        extents, rows = {}, self.stored_rows()
        for path, column in leaves({name: self.columns[name] for name in names or self.columns}):
            entries = column.locate(rows)
            found = column.extents(entries)
            if found is None and names and len(path) == 1:
                found = column.sizes(entries)
            if found is not None:
                extents[path] = found
        return extents

    @property
    def signature(self) -> str:
        """Tells which rows a view has. Saved states hold it, so its form must not change."""
        chosen = "" if self.rows is None else f", rows={zlib.crc32(self.rows.data):08x}"
        return self._origin + chosen

    def fingerprint(self) -> str:
        """A checksum of a few rows, which tells most other data from this. States hold it too."""
        rows = self.sample(_ROWS_IN_FINGERPRINT)
        digests = sorted(column.digest(column.locate(rows)) for _, column in leaves(self.columns))
        return f"{zlib.crc32(repr(digests).encode()):08x}"

    def take(self, index: Any) -> "Store":
        """A view of the rows that a slice, indices or a mask choose."""
        rows = row_positions(list(index) if type(index) is tuple else index, len(self))
        view = copy.copy(self)
        view.rows = rows.copy() if self.rows is None else self.rows[rows]
        return view

    def select(self, names: list[Any]) -> "Store":
        return self._derived({name: self.columns[name] for name in names}, Store.select, names)

    def with_columns(self, added: Storage) -> "Store":
        own = self.columns if self.rows is None else at_rows(self.columns, "with_index", self.rows)
        store = self._derived(own | added.columns, Store.with_columns, added)
        return store._over_all(len(self), self.signature)

    def windows(self, names: list[Any] | None, *sizes: int) -> "Store":
        columns, count = window_columns(self.columns, names, self.stored_rows(), *sizes)
        store = self._derived(columns, Store.windows, names, *sizes)
        return store._over_all(count, f"{self.signature}, windows={sizes}")

    def pieces(
        self, paths: Collection[Path], rows: Array, starts: Array, lengths: Array
    ) -> "Store":
        """A row for each piece of the lists at `paths`, with the other columns whole."""
        columns = cut_columns(self.columns, paths, self.locate(rows), starts, lengths)
        if self.storage.files:
            cut = {path: column for path, column in leaves(columns) if path in paths}
            read_ahead(self.storage.files, cut, np.arange(len(rows)))
        return Store(columns, len(rows))

    def joined(self, *others: "Store") -> "Store":
        """The rows of this and the others, in order, with no value copied."""
        stores = [self, *others]
        rows = [store.stored_rows() for store in stores]
        columns = join_columns([store.columns for store in stores], rows)
        parts = "; ".join(f"{len(store)}{store.signature}" for store in stores)
        joined = self._derived(columns, Store.joined, *others)
        return joined._over_all(sum(map(len, rows)), f", parts=({parts})")

    def _derived(self, columns: Columns, method: Callable[..., Any], *arguments: Any) -> "Store":
        """This store with other columns, which ``method(self, *arguments)`` makes."""
        sources = [store for store in (self, *arguments) if isinstance(store, Store)]
        in_files = any(store.storage.recipe for store in sources)
        store = copy.copy(self)
        files = [*dict.fromkeys(file for each in sources for file in each.storage.files)]
        store.storage = Storage(columns, (method, (self, *arguments)) if in_files else None, files)
        return store

    def _over_all(self, size: int, origin: str) -> "Store":
        self.size, self.rows, self._origin = size, None, origin
        return self


def mapped_store(source: Mapped) -> Store:
    """The rows of some files, which a worker or a pickle opens again."""
    columns, size = source.columns()
    store = Store(columns, size)
    store.storage = Storage(columns, (mapped_store, (source,)), source.mapped)
    return store


def row_positions(index: Any, size: int) -> Array:
    """As `positions`, but for the indices and masks of other libraries too. A null is false."""
    if isinstance(index, list) and index and isinstance(index[0], str):
        raise TypeError(f"To choose columns, use table.select({index!r}).")
    # Before version 3, pandas exports no Arrow stream.
    is_one_piece = hasattr(index, "__arrow_c_array__") or hasattr(index, "isna")
    if isinstance(index, Ragged) and index.ndim == 1:
        index = index._true_values() if index.dtype is torch.bool else index.values
    elif is_one_piece or hasattr(index, "__arrow_c_stream__"):
        index = pa.array(index) if is_one_piece else pa.chunked_array(index)
        index = np.asarray(index.fill_null(False) if index.type == pa.bool_() else index)
    elif hasattr(index, "__array__") and not isinstance(index, Tensor):
        index = np.asarray(index)
    return positions(index, size)

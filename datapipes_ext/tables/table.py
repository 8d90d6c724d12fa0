"""A table of flat column buffers, from which rows are gathered a column at a time."""

import copy
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, Self, overload

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..checks import check_count
from ..collate.sizes import Extents, check_names
from ..containers.dtypes import Array
from ..containers.indexing import positions, single_index
from ..containers.ragged import Ragged
from ..errors import describe, listed, quote
from .columns.stored import Columns, Path, at_rows, leaves, spell_path
from .columns.storing import store_given
from .rows import Rows, row_of
from .sharing import Storage
from .views.joining import join_columns
from .views.pieces import cut_columns, parallel_to, window_columns

_SAMPLED_ROWS = 32


class ColumnStore(Dataset[Any]):
    """The rows, columns and views of `Table`, which adds its constructors and pipes."""

    def __init__(self, columns: Columns, size: int, rows: Array | None = None) -> None:
        self._storage = Storage(columns)
        self._size = size
        self._rows = rows  # which stored rows are this table's, if not all of them in order
        self._origin = ""  # how the stored rows were chosen from other tables

    @classmethod
    def _of(cls, columns: Columns, size: int, rows: Array | None = None) -> Self:
        table = object.__new__(cls)
        ColumnStore.__init__(table, columns, size, rows)
        return table

    @property
    def column_names(self) -> list[Any]:
        """The names of the columns, in order."""
        return list(self._columns)

    @property
    def _columns(self) -> Columns:
        return self._storage.columns

    def __len__(self) -> int:
        return self._size if self._rows is None else len(self._rows)

    def __iter__(self) -> Iterator[dict[Any, Any]]:
        for start in range(0, len(self), 256):
            yield from map(dict, self.__getitems__(range(len(self))[start : start + 256]))

    @overload
    def __getitem__(self, index: str) -> Any: ...

    @overload
    def __getitem__(self, index: int | slice | Sequence[int] | Array | Tensor) -> Columns: ...

    def __getitem__(self, index: Any) -> Any:
        """A row for an int, a column for a name, and a batch for a slice, indices or a mask.

        All of these are copies.
        """
        if isinstance(index, str):
            return at_rows(self._named(index, "The index"), "hand_out", self._stored_rows())[index]
        row = single_index(index, len(self))
        if row is not None:
            stored = np.array([row if self._rows is None else self._rows[row]])
            return row_of(at_rows(self._columns, "take", stored), 0)
        return self._defer(positions(_as_row_index(index), len(self))).columns()

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        if not self._gathers_columns:
            return [self[index] for index in indices]
        return self._defer(positions(indices, len(self)))

    def select(self, names: Sequence[Any] | str) -> Self:
        """A table of just these columns, in this order. It shares their buffers.

        >>> Table.from_arrow({"a": [1], "b": [2], "c": [3]}).select(["c", "a"])[0]
        {'c': tensor(3), 'a': tensor(1)}
        """
        columns = self._named(names, "select")
        return self._derived(columns, ColumnStore.select, list(columns))

    def with_columns(self, /, **columns: Any) -> Self:
        """A table with these columns added or replaced. It shares the buffers of all others.

        >>> table = Table.from_rows([{"items": [1, 2]}, {"items": [3]}])
        >>> table.with_columns(count=table["items"].lengths())[0]
        {'items': tensor([1, 2]), 'count': tensor(2)}

        Args:
            columns: each has a value for each row. It is a `Ragged`, a tensor, a list, a NumPy
                or Arrow array, a pandas or Polars series, or a dict of those.
        """
        added = {name: store_given(values, (name,)) for name, values in columns.items()}
        for path, column in leaves(added):
            if len(column) != len(self):
                raise ValueError(
                    f"Column {spell_path(path)} has {len(column):,} rows, but the table has "
                    f"{len(self):,}."
                )
        return self._with_stored(Storage(added))

    def _with_stored(self, added: Storage) -> Self:
        own = self._columns
        if self._rows is not None:
            own = at_rows(own, "with_index", self._rows)
        table = self._derived(own | added.columns, ColumnStore._with_stored, added)
        return table._over_all(len(self), self._signature)

    def take(self, indices_or_mask: Any) -> Self:
        """A view of these rows, which stores their indices and copies no column.

        >>> table = Table.from_rows([{"items": [1, 2]}, {"items": [3]}, {"items": [4, 5]}])
        >>> table.take(table["items"].lengths() > 1)["items"].tolist()
        [[1, 2], [4, 5]]

        Args:
            indices_or_mask: a slice, or ints or bools in a list, a tensor or any kind of array.
        """
        if type(indices_or_mask) is int:
            raise TypeError(
                f"take needs indices or a mask, such as range({indices_or_mask}), not a count."
            )
        index = list(indices_or_mask) if type(indices_or_mask) is tuple else indices_or_mask
        rows = positions(_as_row_index(index), len(self))
        view = copy.copy(self)
        view._rows = rows.copy() if self._rows is None else self._rows[rows]
        return view

    def windows(
        self,
        size: int,
        *,
        step: int = 1,
        min_size: int | None = None,
        columns: Sequence[Any] | str | None = None,
    ) -> Self:
        """A view with a row for each window over the list columns. It stores indices alone.

        >>> table = Table.from_rows([{"user": 7, "items": [1, 2, 3, 4, 5]}])
        >>> windows = table.windows(3, step=2, min_size=1)
        >>> windows["user"], windows["items"].tolist()
        (tensor([7, 7, 7]), [[1, 2, 3], [3, 4, 5], [5]])

        Args:
            size: the most items in a window.
            step: how far each window of a row starts after the one before it.
            min_size: the fewest items in a window; by default `size`. Windows that the end of
                their row cuts shorter are left out, so a row shorter than this has none.
            columns: the columns to cut, which must have equal lengths in each row. By default
                they are all of the list columns. Each window gets the other columns whole.
        """
        size, step = check_count("size", size, 1), check_count("step", step, 1)
        min_size = size if min_size is None else check_count("min_size", min_size, 1)
        if min_size > size:
            raise ValueError(f"min_size={min_size} is more than size={size}.")
        names = None if columns is None else list(self._named(columns, "columns"))
        return self._windows(names, size, step, min_size)

    def _windows(self, names: list[Any] | None, *sizes: int) -> Self:
        columns, count = window_columns(self._columns, names, self._stored_rows(), *sizes)
        table = self._derived(columns, ColumnStore._windows, names, *sizes)
        return table._over_all(count, f"{self._signature}, windows={sizes}")

    def _joined(self, *others: "ColumnStore") -> Self:
        """One table of the rows of this and the others, in order, which copies no values."""
        tables: list[ColumnStore] = [self, *others]
        rows = [table._stored_rows() for table in tables]
        joined = self._derived(
            join_columns([table._columns for table in tables], rows), ColumnStore._joined, *others
        )
        parts = "; ".join(f"{len(table)}{table._signature}" for table in tables)
        return joined._over_all(sum(map(len, rows)), f", parts=({parts})")

    def _derived(self, columns: Columns, method: Callable[..., Any], *arguments: Any) -> Self:
        """This table with other columns, which ``method(self, *arguments)`` makes."""
        sources = [table for table in (self, *arguments) if isinstance(table, ColumnStore)]
        in_files = any(table._storage.recipe for table in sources)
        table = copy.copy(self)
        table._storage = Storage(columns, (method, (self, *arguments)) if in_files else None)
        return table

    def _over_all(self, size: int, origin: str) -> Self:
        self._size, self._rows, self._origin = size, None, origin
        return self

    def _named(self, names: Any, label: str) -> Columns:
        """The stored columns that a name or several names stand for."""
        names = [names] if isinstance(names, str) or not isinstance(names, Iterable) else [*names]
        for name in names:
            if not isinstance(name, str | int) or name not in self._columns:
                shown = quote(name) if isinstance(name, str) else describe(name)
                raise KeyError(
                    f"{label} names {shown}, but the columns are {listed(self._columns)}."
                )
        if not names:
            raise ValueError(f"{label} needs at least one of {listed(self._columns)}.")
        return {name: self._columns[name] for name in names}

    def _stored_rows(self) -> Array:
        return np.arange(self._size, dtype=np.int64) if self._rows is None else self._rows

    @property
    def _gathers_columns(self) -> bool:
        """False for a subclass that makes rows in its own way."""
        return type(self).__getitem__ is ColumnStore.__getitem__

    @property
    def _signature(self) -> str:
        """Tells which rows a view has. Saved states hold it, so its form must not change."""
        chosen = "" if self._rows is None else f", rows={zlib.crc32(self._rows.data):08x}"
        return self._origin + chosen

    def _fingerprint(self) -> str:
        """A checksum of a few evenly spread rows, which tells most other data from this."""
        rows = np.linspace(0, len(self) - 1, min(len(self), _SAMPLED_ROWS)).astype(np.int64)
        rows = rows if self._rows is None else self._rows[rows]
        digests = sorted(column.digest(column.locate(rows)) for _, column in leaves(self._columns))
        return f"{zlib.crc32(repr(digests).encode()):08x}"

    def _defer(self, rows: Array) -> Rows:
        return Rows(self._columns, rows if self._rows is None else self._rows.take(rows))

    def _pieces(self, paths: Collection[Path], rows: Array, starts: Array, lengths: Array) -> Self:
        """A table with a row for each piece of the lists at `paths`, and the others whole."""
        rows = rows if self._rows is None else self._rows.take(rows)
        return self._of(cut_columns(self._columns, paths, rows, starts, lengths), len(rows))

    def _lengths(self, name: Any) -> Array | None:
        """The length of a column's list in each row, or None if it holds no lists."""
        column = self._columns[name]
        return None if type(column) is dict else column.lengths(column.locate(self._stored_rows()))

    def _parallel_to(self, name: Any) -> list[Path]:
        return parallel_to(self._columns, (name,), self._stored_rows())

    def _extents(self, names: list[Any] | None) -> Extents:
        check_names(names or (), self._columns)
        extents, rows = {}, self._stored_rows()
        for path, column in leaves({name: self._columns[name] for name in names or self._columns}):
            entries = column.locate(rows)
            found = column.extents(entries)
            if found is None and names and len(path) == 1:
                found = column.sizes(entries)
            if found is not None:
                extents[path] = found
        return extents

    def __repr__(self) -> str:
        rows = self._stored_rows()
        lines = [
            f"\n  {'.'.join(map(str, path))}: {column.describe(column.locate(rows))}"
            for path, column in leaves(self._columns)
        ]
        return f"Table of {len(self):,} rows" + "".join(lines)


def _as_row_index(index: Any) -> Any:
    """Bring the other forms of indices and masks to one that `positions` reads. A null is false."""
    if isinstance(index, list) and index and isinstance(index[0], str):
        raise TypeError(f"To choose columns, use table.select({index!r}).")
    if isinstance(index, Ragged):
        return index._true_values() if (index.ndim, index.dtype) == (1, torch.bool) else index
    # Before version 3, pandas exports no Arrow stream.
    is_one_piece = hasattr(index, "__arrow_c_array__") or hasattr(index, "isna")
    if is_one_piece or hasattr(index, "__arrow_c_stream__"):
        index = pa.array(index) if is_one_piece else pa.chunked_array(index)
        return np.asarray(index.fill_null(False) if index.type == pa.bool_() else index)
    is_array = hasattr(index, "__array__") and not isinstance(index, Tensor)
    return np.asarray(index) if is_array else index

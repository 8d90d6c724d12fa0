"""A table of flat column buffers, from which rows are gathered a column at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self, overload

import numpy as np
import torch
from torch import Tensor

from ..checks import check_count
from ..containers.dtypes import Array
from ..containers.indexing import positions, single_index
from ..containers.packed import nested_in
from ..containers.ragged import Ragged
from ..errors import describe, listed, quote
from .base import StoredDataset
from .columns.objects import ObjectColumn
from .columns.stored import Columns, at_rows, leaves, spell_path
from .columns.storing import store_given
from .rows import row_of
from .sharing import Storage
from .store import Store, row_positions

_ROWS_DESCRIBED = 100_000


class BaseTable(StoredDataset):
    """The rows, columns and views of `Table`, which adds its constructors and pipes."""

    @classmethod
    def _of(cls, columns: Columns, size: int, rows: Array | None = None) -> Self:
        table = object.__new__(cls)
        table._store = Store(columns, size, rows)
        return table

    def _plain_store(self) -> Store | None:
        return self._store if type(self).__getitem__ is BaseTable.__getitem__ else None

    @property
    def column_names(self) -> list[Any]:
        """The names of the columns, in order."""
        return list(self._store.columns)

    def __len__(self) -> int:
        return len(self._store)

    def __iter__(self) -> Iterator[dict[Any, Any]]:
        for start in range(0, len(self), 256):
            yield from map(dict, self.__getitems__(range(len(self))[start : start + 256]))

    @overload
    def __getitem__(self, index: str) -> Any: ...

    @overload
    def __getitem__(
        self, index: int | slice | Sequence[int] | Array | Tensor | Ragged
    ) -> Columns: ...

    def __getitem__(self, index: Any) -> Any:
        """A row for an int, a column for a name, and a batch for a slice, indices or a mask.

        A `Ragged` of indices gives the batch of those rows, nested as the indices are.

        >>> items = Table.from_arrow({"price": [1.5, 2.5, 4.0]})
        >>> items[pack_nested([[2, 0], [1]])]["price"].tolist()
        [[4.0, 1.5], [2.5]]

        All of these are copies.
        """
        store = self._store
        if isinstance(index, str):
            column = store.select([*self._named(index, "The index")])
            return column.defer(np.arange(len(self), dtype=np.int64)).columns()[index]
        if isinstance(index, Ragged) and index.ndim > 1:
            if index.dtype is torch.bool:
                raise TypeError(f"Nested indices must be integers, got {index!r}.")
            index = index._unfold(index.ndim - 1)
            batch = store.defer(positions(index.values, len(self))).columns()
            return nested_in(batch, [axis.copy() for axis in index._offsets.arrays()])
        row = single_index(index, len(self))
        if row is not None:
            return row_of(at_rows(store.columns, "take", store.locate(np.array([row]))), 0)
        return store.defer(row_positions(index, len(self))).columns()

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        if self._plain_store() is None:
            return [self[index] for index in indices]
        return self._store.defer(positions(indices, len(self)))

    def lengths(self, name: Any) -> Tensor:
        """The items in each row's list, or the bytes of its text. No value is read.

        >>> Table.from_arrow({"items": [[1, 2], [3]]}).lengths("items")
        tensor([2, 1])
        """
        (column,) = self._named([name], "lengths").values()
        lengths = self._store.lengths(name)
        if lengths is None and isinstance(column, ObjectColumn):
            lengths = column.byte_lengths(column.locate(self._store.stored_rows()))
        if lengths is None:
            kind = "a struct" if type(column) is dict else column.kind
            raise TypeError(f"lengths needs lists, text or bytes, but {quote(name)} holds {kind}.")
        return torch.from_numpy(lengths)

    def select(self, names: Sequence[Any] | str) -> Self:
        """A table of just these columns, in this order. It shares their buffers.

        >>> Table.from_arrow({"a": [1], "b": [2], "c": [3]}).select(["c", "a"])[0]
        {'c': tensor(3), 'a': tensor(1)}
        """
        return self._with(self._store.select([*self._named(names, "select")]))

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
        return self._with(self._store.with_columns(Storage(added)))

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
        return self._with(self._store.take(indices_or_mask))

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
        return self._with(self._store.windows(names, size, step, min_size))

    def _named(self, names: Any, label: str) -> Columns:
        """The stored columns that a name or several names stand for."""
        names = [names] if isinstance(names, str) or not isinstance(names, Iterable) else [*names]
        for name in names:
            if not isinstance(name, str | int) or name not in self._store.columns:
                shown = quote(name) if isinstance(name, str) else describe(name)
                raise KeyError(
                    f"{label} names {shown}, but the columns are {listed(self._store.columns)}."
                )
        if not names:
            raise ValueError(f"{label} needs at least one of {listed(self._store.columns)}.")
        return {name: self._store.columns[name] for name in names}

    def __repr__(self) -> str:
        rows = self._store.sample(_ROWS_DESCRIBED)
        if len(rows) == len(self):
            rows, note = self._store.stored_rows(), ""
        else:
            note = f", with the lengths of a sample of {len(rows):,}"
        lines = [
            f"\n  {'.'.join(map(str, path))}: {column.describe(column.locate(rows))}"
            for path, column in leaves(self._store.columns)
        ]
        return f"Table of {len(self):,} rows{note}" + "".join(lines)

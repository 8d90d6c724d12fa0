"""A batch of columns that can pass for the list of rows that a `collate_fn` expects."""

import operator
from collections.abc import Collection, Iterator, MutableSequence, Sequence
from typing import Any

from ..collate.batches import collate
from ..collate.inputs.struct_lists import Records
from ..collate.options import AS_IT_IS
from ..compat import default_collate_fn_map
from ..containers.deferred import DeferredBatch, gather_all
from ..containers.dtypes import Array
from ..containers.packed import in_rows
from .columns.stored import Columns, at_rows


def row_of(batch: dict[Any, Any], row: int) -> dict[Any, Any]:
    return {name: _cell(column, row) for name, column in batch.items()}


def _cell(column: Any, row: int) -> Any:
    if type(column) is dict:
        return row_of(column, row)
    return column._row(row) if type(column) is Records else column[row]


def _rows_of(batch: dict[Any, Any], count: int, kind: type[Any]) -> list[Any]:
    """All rows at once, with a call for each column where `row_of` needs one for each cell."""
    columns = [
        _rows_of(column, count, dict) if type(column) is dict else column
        for column in batch.values()
    ]
    cells = zip(*columns, strict=True) if columns else [()] * count
    return [kind(zip(batch, row, strict=True)) for row in cells]


class Row(dict[Any, Any]):
    """Tells `default_collate`, which looks at the first row only, where a batch came from."""


class Rows(DeferredBatch, MutableSequence[Any]):
    """Our stages and `default_collate` take the columns; other code gets a list of rows."""

    _columns: dict[Any, Any] | None = None
    _first: tuple[Row, list[Any]] | None = None  # and what was in it
    _list: list[Any] | None = None

    def __init__(self, stored: Columns, rows: Array) -> None:
        self.stored, self.rows = stored, rows

    def columns(self) -> Any:
        if self._list is not None or (self._first and not _is_unchanged(*self._first)):
            return self._as_list()  # a collate_fn may have edited the rows
        columns = self._gathered()
        return columns if self.packing is None else in_rows(columns, *self.packing)

    def selections(self, names: Collection[Any] | None = None) -> Any:
        if self._columns is not None and self.packing is None:
            return self.columns()
        stored = self.stored
        if names is not None:
            stored = {name: column for name, column in stored.items() if name in names}
        return at_rows(stored, "select", self.rows)

    def _gathered(self) -> dict[Any, Any]:
        if self._columns is None:
            self._columns = gather_all(at_rows(self.stored, "select", self.rows))
        return self._columns

    def _as_list(self) -> list[Any]:
        if self._list is None:
            self._list = _rows_of(self._gathered(), len(self.rows), Row)
            if self._first is not None:
                self._list[0] = self._first[0]
        return self._list

    def __len__(self) -> int:
        return len(self.rows if self._list is None else self._list)

    def __getitem__(self, index: Any) -> Any:
        # default_collate looks at the first row, which must not cost all of them.
        if self._list is None and type(index) is int and index == 0 and len(self):
            if self._first is None:
                row = Row(row_of(self._gathered(), 0))
                self._first = row, _contents(row)
            return self._first[0]
        return self._as_list()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._as_list())

    def __setitem__(self, index: Any, value: Any) -> None:
        self._as_list()[index] = value

    def __delitem__(self, index: Any) -> None:
        del self._as_list()[index]

    def insert(self, index: int, value: Any) -> None:
        self._as_list().insert(index, value)

    def sort(self, **options: Any) -> None:
        self._as_list().sort(**options)

    def __reduce__(self) -> tuple[Any, ...]:
        # Never the whole table.
        return (list, (self._as_list(),)) if self.packing is None else self.columns().__reduce__()


def _contents(value: Any) -> list[Any]:
    """The keys and values in a row, at any depth."""
    if isinstance(value, dict | list):
        children = [*value, *value.values()] if isinstance(value, dict) else value
        return [value, *(item for child in children for item in _contents(child))]
    return [value]


def _is_unchanged(row: Row, before: list[Any]) -> bool:
    now = _contents(row)
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _collate(batch: Sequence[Row], *, collate_fn_map: Any = None) -> Any:
    columns = batch.columns() if isinstance(batch, Rows) else batch
    return columns if type(columns) is dict else collate(columns, AS_IT_IS)


default_collate_fn_map[Row] = _collate

"""Columns that are zipped again. Each read of the zip evaluates its rows once, for all columns."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from ...model.index import Index, ItemForItem, Left
from ...model.ranges import Items, as_ints
from ...model.step import Pass, Step, gathered
from .columns import Column


class CurrentRows(threading.local):
    """The rows of one `unzip` that a zip has evaluated for the item that it is making."""

    def __init__(self) -> None:
        self.values: dict[Hashable, Sequence[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return CurrentRows, ()


class ZippedColumn(Column):
    """It is indexed like its source, which the loader seeds as it does any pipe."""

    def __init__(self, apart: Column, rows: CurrentRows) -> None:
        super().__init__(apart.source, apart.unzip, apart.column)
        self.rows, self.batched = rows, apart.source.batched
        self.drop_last = apart.source.drop_last

    def index(self, pass_: Pass, left: Left = None) -> Index:
        return _Values(self, self.source.index(pass_, left), pass_.number)

    def value(self, item: Any) -> Any:
        known = self.rows.values
        if item not in known:
            known[item] = self.unzip.splitter.split(self.source.get(item), item)
        return known[item][self.column]


class _Values(ItemForItem):
    def __init__(self, step: ZippedColumn, source: Index, number: int) -> None:
        super().__init__(source)
        self._step, self._number = step, number

    def read(self, items: Items, part: str = "") -> Iterator[Any]:
        current, column = self._step.rows, self._step.column
        split, rows = self._step.unzip.splitter.split, None
        for at, item in enumerate(as_ints(items)):
            key = self._number, item, part
            values = current.values.get(key)
            if values is None:
                # The column that comes first reads the source, in bulk until another is ahead.
                if rows is None:
                    rows = self.source.read(items[at:], part)
                values = current.values[key] = split(gathered(next(rows)), item)
            else:
                rows = None
            yield values[column]


def whole_unzips(sides: Sequence[Step]) -> list[Any]:
    """Each `unzip` of which all columns are in these sides, and not only in one of them."""
    found: dict[Any, tuple[set[int], set[int]]] = {}
    for number, side in enumerate(sides):
        for step in side.walk():
            if isinstance(step, Column):
                columns, holders = found.setdefault(step.unzip, (set(), set()))
                columns.add(step.column)
                holders.add(number)
    return [
        unzip
        for unzip, (columns, holders) in found.items()
        if len(columns) == len(unzip.columns) and len(holders) > 1
    ]

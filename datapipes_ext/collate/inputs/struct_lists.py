"""Lists of structs, held as flat fields so that their numbers keep their dtypes."""

import functools
import importlib
import sys
from collections import UserList
from collections.abc import Iterator
from typing import Any, Self

from ...tree.saving import allow_saving, restore
from .fields import Lists


class Records(UserList[Any]):
    """A table's lists of structs, in a batch. It makes their dicts only if they are asked for.

    Until those are edited, padding reads the numbers in `_fields`, which move with the batch.
    """

    _array: Any = None
    _fields: Lists
    _rows: list[Any] | None = None

    @classmethod
    def _of(cls, array: Any) -> Self:
        records = cls.__new__(cls)
        records._hold(array)
        return records

    def _hold(self, array: Any) -> None:
        self._array, self._fields = array, _record_of_lists(array)

    @property
    def data(self) -> list[Any]:
        if self._rows is None:
            self._rows = _rows_of(self._array)
        return self._rows

    @data.setter
    def data(self, rows: list[Any]) -> None:
        self._array, self._rows = None, rows

    def _row(self, row: int) -> Any:
        return _rows_of(self._array[row : row + 1])[0] if self._rows is None else self._rows[row]

    def _contents(self) -> Any:
        """The Arrow array, or the list of rows if that has been edited."""
        if self._array is None:
            return self._rows
        is_intact = self._rows is None or _are_same(self._rows, _rows_of(self._array))
        return self._array if is_intact else self._rows

    def __len__(self) -> int:
        return len(self._array if self._rows is None else self._rows)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)

    def __copy__(self) -> Self:
        return self._of(self._array) if self._rows is None else type(self)(self._rows)

    def __reduce__(self) -> tuple[Any, ...]:
        contents = self._contents()
        if type(contents) is list:
            return restore, ("Records", contents)
        return restore, ("Records",), {"arrow": arrow_reader().to_bytes(contents)}

    def __setstate__(self, state: dict[str, bytes]) -> None:
        self._hold(arrow_reader().from_bytes(state["arrow"]))


allow_saving(Records)


def _record_of_lists(array: Any) -> Lists:
    """Lists of structs or maps as a column for each field, with copies of the numbers."""
    arrow = arrow_reader()
    lists: Lists = arrow.from_arrow(array, splits_lists=True)
    for name, field in lists.items():
        if arrow.holds_numbers(field.type):
            lists[name] = arrow.to_ragged(field).clone()
        elif arrow.ends_in_structs(field.type):
            lists[name] = Records._of(field)
        elif arrow.is_record(field.type):
            lists[name] = _record_of_lists(field)
    return lists


def _rows_of(array: Any) -> list[Any]:
    return arrow_reader().as_in_batches(array.to_pylist(), array.type)  # type: ignore[no-any-return]


def _are_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if type(one) is dict:
        return [*one] == [*other] and all(map(_are_same, one.values(), other.values()))
    if type(one) in (list, tuple):
        return len(one) == len(other) and all(map(_are_same, one, other))
    return bool(one == other or (one != one and other != other))


def as_records(column: Any) -> Records | None:
    """`column` as `Records`, if it is Arrow's lists of structs or a table's."""
    if type(column) is Records:
        return column
    pyarrow = sys.modules.get("pyarrow")
    if not (pyarrow and isinstance(column, (pyarrow.Array, pyarrow.ChunkedArray))):
        return None
    if not arrow_reader().ends_in_structs(column.type) or arrow_reader().is_record(column.type):
        return None
    return Records._of(column if isinstance(column, pyarrow.Array) else column.combine_chunks())


@functools.cache
def arrow_reader() -> Any:
    """The reader of Arrow data, which is imported when it is first needed."""
    return importlib.import_module(".arrow", __package__)

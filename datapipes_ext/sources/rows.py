"""A batch of columns that can pass for the list of rows that a `collate_fn` expects."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data._utils.collate import default_collate_fn_map

from ..ragged.batches import collate
from ..ragged.dtypes import Array
from ..ragged.forms import DeferredBatch
from ..ragged.options import AS_IT_IS


def row_of(batch: dict[Any, Any], row: int) -> dict[Any, Any]:
    return {
        name: row_of(column, row) if type(column) is dict else column[row]
        for name, column in batch.items()
    }


class Row(dict[Any, Any]):
    """Tells `default_collate`, which looks at the first row only, where a batch came from."""


class Rows(DeferredBatch, Sequence[Any]):
    """Our stages and `default_collate` take the columns; other code gets rows as it asks."""

    def __init__(self, stored: dict[Any, Any], rows: Array) -> None:
        self._stored = stored
        self._rows = rows
        self._columns: dict[Any, Any] | None = None

    def columns(self) -> dict[Any, Any]:
        if self._columns is None:
            self._columns = _each(self._stored, "take", self._rows)
        return self._columns

    def selections(self) -> dict[Any, Any]:
        return self._columns or _each(self._stored, "select", self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[row] for row in chosen]
        return Row(row_of(self.columns(), chosen))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)  # never the whole table


def _each(stored: dict[Any, Any], method: str, rows: Array) -> dict[Any, Any]:
    return {
        name: _each(column, method, rows) if type(column) is dict else getattr(column, method)(rows)
        for name, column in stored.items()
    }


def _collate(batch: Sequence[Row], *, collate_fn_map: Any = None) -> Any:
    return batch.columns() if isinstance(batch, Rows) else collate(batch, AS_IT_IS)


default_collate_fn_map[Row] = _collate

"""A batch of columns that can pass for the list of rows that a `collate_fn` expects."""

from collections.abc import Sequence
from typing import Any

from torch.utils.data._utils.collate import default_collate_fn_map

from ..ragged.batches import collate
from ..ragged.options import AS_IT_IS


def row_of(batch: dict[Any, Any], row: int) -> dict[Any, Any]:
    return {
        name: row_of(column, row) if type(column) is dict else column[row]
        for name, column in batch.items()
    }


class Row(dict[Any, Any]):
    """Tells `default_collate`, which looks at the first row only, where a batch came from."""


class Rows(Sequence[Any]):
    """Our stages and `default_collate` take the columns; other code gets rows as it asks."""

    def __init__(self, columns: dict[Any, Any], count: int) -> None:
        self._columns = columns
        self._count = count

    def _as_columns(self) -> dict[Any, Any]:
        return self._columns

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._count)[index]
        if isinstance(chosen, range):
            return [self[row] for row in chosen]
        return Row(row_of(self._columns, chosen))


def _collate(batch: Sequence[Row], *, collate_fn_map: Any = None) -> Any:
    return batch._as_columns() if isinstance(batch, Rows) else collate(batch, AS_IT_IS)


default_collate_fn_map[Row] = _collate

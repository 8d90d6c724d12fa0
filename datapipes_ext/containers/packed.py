"""`PackedBatch`: what `pack_sequences` yields."""

import itertools
from collections import UserList
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compat import pytree
from ..tree import records
from ..tree.saving import allow_saving, restore
from .dtypes import Array
from .objects import of_objects
from .ragged import Ragged


class PackedBatch(dict[Any, Any]):
    """A dict of columns from `pack_sequences`, which also knows how long its rows are to be.

    >>> batch = PackedBatch({"input_ids": pack_nested([[[5, 6], [7]]])}, length=4)
    >>> join_sequences(batch, attention="positions")["input_ids"]
    tensor([[5, 6, 7, 0]])

    Args:
        columns: what `dict` takes.
        length: the length to which `join_sequences` fills each row.
        by: the name of the token field.
    """

    def __init__(self, columns: Any = (), length: int | None = None, by: Any = "input_ids") -> None:
        super().__init__(columns)
        self.length, self.by = length, by

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("PackedBatch", dict(self), self.length, self.by)


allow_saving(PackedBatch)
pytree.register_pytree_node(
    PackedBatch,
    lambda batch: (list(batch.values()), (list(batch), batch.length, batch.by)),
    lambda columns, known: PackedBatch(zip(known[0], columns, strict=True), *known[1:]),
)


def in_rows(documents: dict[Any, Any], rows: Array, length: int, by: Any) -> PackedBatch:
    """A batch of columns that have an entry for each document, divided by the offsets `rows`."""
    return PackedBatch(nested_in(documents, [rows]), length, by)


def nested_in(column: Any, axes: list[Array]) -> Any:
    """A column, or a record of them, with its entries divided by offsets for further axes."""
    if type(column) is Ragged:
        return column._nested_in(axes)
    if isinstance(column, Tensor):
        return Ragged._from_arrays(column, axes)
    if isinstance(column, list | UserList):
        items = list(column)
        for bounds in reversed(axes):
            items = [items[start:stop] for start, stop in itertools.pairwise(bounds.tolist())]
        return of_objects(items)
    fields = records.fields(column).items()
    return records.with_fields(column, {name: nested_in(field, axes) for name, field in fields})


def concatenated(parts: Sequence[Any]) -> Any:
    """The rows of several columns, or of records of them, one after the other."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, dict):
        return {name: concatenated([part[name] for part in parts]) for name in first}
    if isinstance(first, list | UserList):
        return [row for part in parts for row in part]
    are_dense = all(isinstance(part, Tensor) for part in parts)
    return torch.cat(list(parts)) if are_dense else Ragged.cat(parts)

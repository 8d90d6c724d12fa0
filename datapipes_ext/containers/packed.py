"""`PackedBatch`: what `pack_sequences` yields."""

import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compat import pytree
from ..tree import records
from ..tree.saving import allow_saving, restore
from .dtypes import TO_NUMPY, Array
from .objects import of_objects
from .offsets import Offsets
from .ragged import Ragged
from .runs import choose_rows
from .selection import DeferredBatch, Selection

INTEGERS = {own: dtype for own, dtype in TO_NUMPY.items() if np.dtype(dtype).kind in "biu"}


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


class IntegerLists(NamedTuple):
    """Lists of integers or bools as arrays, which cost far less to handle than tensors."""

    offsets: Array
    values: Array

    @classmethod
    def gathered(cls, column: Any) -> "IntegerLists | None":
        """The rows of `column`, if it is a `Selection` of such lists."""
        if type(column) is not Selection or column.dtype not in INTEGERS or len(column.axes) != 1:
            return None
        starts, (offsets,) = choose_rows(column.axes, column.rows)
        return cls(offsets, column.words.gather(starts, offsets).view(INTEGERS[column.dtype]))

    def part(self, start: int, stop: int) -> "IntegerLists":
        offsets = self.offsets[start : stop + 1]
        first = offsets.item(0)
        return IntegerLists(offsets - first, self.values[first : offsets.item(-1)])


class DeferredPacking(DeferredBatch):
    """A packed batch whose documents are gathered only once it is known what for.

    `documents` is a batch of columns, or gives one when asked. `rows` divides them into rows.
    """

    __slots__ = ("by", "documents", "length", "rows")

    def __init__(self, documents: Any, rows: Array, length: int, by: Any) -> None:
        self.documents, self.rows, self.length, self.by = documents, rows, length, by

    def columns(self) -> PackedBatch:
        documents = self.documents if type(self.documents) is dict else self.documents.columns()
        return PackedBatch(_in_rows(documents, self.rows), self.length, self.by)

    selections = columns

    def of_documents(self, names: Collection[Any]) -> dict[Any, Any]:
        """The named columns, with an entry for each document. Some may be `IntegerLists`."""
        if type(self.documents) is dict:
            return {name: column for name, column in self.documents.items() if name in names}
        return self.documents.named(names)  # type: ignore[no-any-return]


def _in_rows(column: Any, offsets: Array) -> Any:
    """A column, or a record of them, with its entries divided among rows by `offsets`."""
    if type(column) is Ragged:
        axes = Offsets((torch.from_numpy(offsets), *column.offsets))
        if column.values.is_cpu:
            return Ragged._of(column.values, axes, column.nulls)
        return Ragged._from_arrays(
            column.values, [offsets, *column._offsets.arrays()], column.nulls
        )
    if isinstance(column, Tensor):
        return Ragged._from_arrays(column, [offsets])
    if isinstance(column, list):
        bounds = itertools.pairwise(offsets.tolist())
        return of_objects([column[start:stop] for start, stop in bounds])
    fields = records.fields(column).items()
    return records.with_fields(column, {name: _in_rows(field, offsets) for name, field in fields})

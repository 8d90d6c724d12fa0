"""Reading the tokens of a batch of documents, and the fields that have a value for each token."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..collate.batches import collate
from ..collate.options import AS_IT_IS
from ..compat import assert_on_device
from ..containers.dtypes import Array
from ..containers.packed import INTEGERS, DeferredPacking, IntegerLists, PackedBatch
from ..containers.placement import move
from ..containers.ragged import Ragged
from ..containers.runs import lengths_of, offsets_of
from ..containers.selection import DeferredBatch
from ..errors import describe, listed, quote, spell
from ..tree import records
from .segments import Values

TOKENS = "input_ids"

_CPU = torch.device("cpu")
_PADDED_ON_DEVICE = (
    "attention_mask marks padding inside the documents. Tokenize without padding, or call "
    "join_sequences before the move to the device."
)


class TokenFields:
    """The `wanted` columns of a batch, in any form. The others are not read, whatever they hold.

    `documents` divides the tokens into documents, and `rows` divides those into rows.
    """

    def __init__(self, batch: Any, wanted: Collection[Any]) -> None:
        self._deferred = self.length = None
        if type(batch) is DeferredPacking and batch.by == TOKENS:
            self._deferred, self.length = batch, batch.length
            self.columns: Mapping[Any, Any] = batch.of_documents(wanted)
            self._depth = 1
        else:
            batch = batch.columns() if isinstance(batch, DeferredBatch) else batch
            self.length = batch.length if type(batch) is PackedBatch else None
            self.columns = _read(batch, wanted)
            self._depth = getattr(self.columns[TOKENS], "ndim", 0) - 1
        found = self._flat(TOKENS) if self._depth in (1, 2) else None
        if found is None:
            raise TypeError(
                f"Field {quote(TOKENS)} must hold a list of token ids for each document, as "
                "[documents, tokens] or, once packed, [rows, documents, tokens]; got "
                f"{describe(self.whole(TOKENS))}. If this is one document, put it in a list."
            )
        self._axes, tokens = found
        self.documents, self.rows = self._axes[-1], self._axes[0]
        if self._deferred:
            self.rows = self._deferred.rows
        elif self._depth == 1:
            self.rows = np.array([0, len(self.documents) - 1], np.int64)
        self.device = tokens.device if isinstance(tokens, Tensor) else _CPU
        self._kept: Array | None = None
        if "attention_mask" in self.columns:
            self._leave_out_padding(self.values("attention_mask"))
            tokens = self._without_padding(tokens)
        self.tokens = self._as_integers(TOKENS, tokens)

    def _flat(self, name: Any, *, allows_nulls: bool = False) -> tuple[list[Array], Values] | None:
        """A column's offsets and values, if it has as many ragged axes as the tokens."""
        column = self.columns[name]
        if type(column) is IntegerLists:
            return [column.offsets], column.values
        if isinstance(column, Tensor) and column.ndim:
            column = Ragged._from_arrays(column, [])
        if type(column) is not Ragged:
            return None
        if len(column.offsets) < self._depth:
            column = column._unfold(self._depth)
        if len(column.offsets) != self._depth:
            return None
        values, nulls = column.values, column.nulls
        if nulls is not None and not allows_nulls and (not nulls.is_cpu or nulls.any()):
            raise ValueError(
                f"Field {quote(name)} has nulls in place of numbers. Replace them first, with "
                "pack_nested(fill_null=...)."
            )
        is_array = values.is_cpu and values.dtype in INTEGERS
        return column._offsets.arrays(), values.numpy() if is_array else values

    def _leave_out_padding(self, mask: Values) -> None:
        if isinstance(mask, Tensor):
            if mask.is_meta or (type(self.columns["attention_mask"]) is Ragged and not mask.is_cpu):
                # Such rows are hardly ever padded, and counting their tokens would mean waiting.
                assert_on_device(mask.all(), _PADDED_ON_DEVICE)
                return
            mask = mask.bool().cpu().numpy()
        if np.count_nonzero(mask) < len(mask):
            self._kept = np.flatnonzero(mask)
            self.documents = offsets_of(mask != 0)[self.documents]

    def _without_padding(self, values: Values) -> Values:
        if self._kept is None:
            return values
        if isinstance(values, Tensor):
            return values[move(torch.from_numpy(self._kept), values.device)]
        return values[self._kept]

    def _fits(self, found: tuple[list[Array], Values] | None) -> bool:
        return found is not None and all(
            own.tobytes() == other.tobytes()
            for own, other in zip(found[0], self._axes, strict=True)
        )

    def is_parallel(self, name: Any) -> bool:
        return self._fits(self._flat(name, allows_nulls=True))

    def whole(self, name: Any) -> Any:
        """A column as the batch has it."""
        return (self._deferred.columns() if self._deferred else self.columns)[name]

    def values(self, name: Any) -> Values:
        """The flat values of a field that must have one for each token."""
        found = self._flat(name)
        if found is None or not self._fits(found):
            raise ValueError(self._not_parallel(name, found and found[0][-1]))
        return self._without_padding(found[1])

    def integers(self, name: Any) -> Values:
        return self._as_integers(name, self.values(name))

    def _as_integers(self, name: Any, values: Values) -> Values:
        is_inexact = isinstance(values, Tensor) and (
            values.is_floating_point() or values.is_complex()
        )
        if values.ndim != 1 or (is_inexact and len(values)):
            column = self.whole(name)
            raise TypeError(
                f"Field {quote(name)} must hold one integer for each token, got {column.dtype} "
                f"of shape {tuple(column.shape)}."
            )
        return values

    def _not_parallel(self, name: Any, offsets: Array | None) -> str:
        rule = f"Field {quote(name)} must have a value for each token of {quote(TOKENS)}"
        if offsets is None or len(offsets) != len(self._axes[-1]):
            fix = 'For labels of whole documents, pass attention="bidirectional", extra=["labels"].'
            return f"{rule}, got {describe(self.whole(name))}." + f" {fix}" * int(name == "labels")
        found, expected = lengths_of(offsets), lengths_of(self._axes[-1])
        document = int((found != expected).argmax())
        row = int(self.rows.searchsorted(document, "right")) - 1
        is_packed = self._deferred or self._depth == 2
        place = (row, document - int(self.rows[row])) if is_packed else (document,)
        return (
            f"{rule}, but {spell(name, *place)} has {found[document]} values for "
            f"{expected[document]} tokens."
        )


def _read(batch: Any, wanted: Collection[Any]) -> Mapping[Any, Any]:
    if type(batch) is PackedBatch and TOKENS not in batch and batch.by in batch:
        batch = {**batch, TOKENS: batch[batch.by]}
    if isinstance(batch, list) and not batch:
        raise ValueError("The batch is empty, so join_sequences has nothing to join.")
    if isinstance(batch, Mapping):
        _require_tokens(batch)
        batch = {name: column for name, column in batch.items() if name in wanted}
        if all(type(column) is Ragged for column in batch.values()):
            return batch  # type: ignore[no-any-return]
    elif isinstance(batch, list) and all(isinstance(row, Mapping) for row in batch):
        _require_tokens(batch[0])
        batch = [{name: row[name] for name in row if name in wanted} for row in batch]
    columns = collate(batch, AS_IT_IS)
    return _require_tokens(
        {TOKENS: columns} if isinstance(columns, Ragged | Tensor) else records.fields(columns)
    )


def _require_tokens(fields: Mapping[Any, Any]) -> Mapping[Any, Any]:
    if TOKENS not in fields:
        raise ValueError(
            f"join_sequences needs the token ids in a field {quote(TOKENS)}, but the fields are "
            f"{listed(fields)}. Tokenize the text first, or rename the field."
        )
    return fields

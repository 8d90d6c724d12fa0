"""Reading the tokens of a batch of documents, and the fields that have a value for each token."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..collate.batches import collate
from ..collate.labels import IGNORED, LOSS_MASKS, masked
from ..collate.options import AS_IT_IS
from ..compat import assert_on_device
from ..containers.deferred import DeferredBatch, Selection
from ..containers.dtypes import INTEGER, TO_NUMPY, Array, category
from ..containers.packed import PackedBatch
from ..containers.placement import move
from ..containers.ragged import Ragged
from ..containers.runs import lengths_of, offsets_of, take
from ..errors import describe, listed, quote, spell
from ..tree import records
from .segments import Values

TOKENS = "input_ids"
# These have a value for each token, wherever they are.
TOKEN_FIELDS = ("labels", "shift_labels", "token_type_ids", "attention_mask", *LOSS_MASKS)
LABEL_FIELDS = frozenset({"labels", *LOSS_MASKS})
KNOWN_FIELDS = frozenset({TOKENS, *TOKEN_FIELDS, "seq_lengths", "position_ids"})

_INTEGERS = frozenset(dtype for dtype in TO_NUMPY if category(dtype) <= INTEGER)
_CPU = torch.device("cpu")
_PADDED_ON_DEVICE = (
    "attention_mask marks padding inside the documents. Tokenize without padding, or call "
    "join_sequences before the move to the device."
)


class TokenFields:
    """The `wanted` columns of a batch, in any form. The others are not read, whatever they hold.

    `documents` divides the tokens into documents, and `rows` divides those into rows. An entry of
    the batch is one document, or several if it is packed already.
    """

    def __init__(self, batch: Any, wanted: Collection[Any]) -> None:
        self._batch = batch
        self.columns, self._packed_rows, self.length = _read(batch, wanted)
        self._depth = 1 if self._packed_rows is not None else _ndim(self.columns[TOKENS]) - 1
        found = _flat(self.columns[TOKENS], self._depth, TOKENS) if self._depth in (1, 2) else None
        if found is None:
            raise TypeError(
                f"Field {quote(TOKENS)} must hold a list of token ids for each document, as "
                "[documents, tokens] or, once packed, [rows, documents, tokens]; got "
                f"{describe(self.whole(TOKENS))}. If this is one document, put it in a list."
            )
        self._axes, tokens = found
        self._entries = self._axes[-1]
        if self._depth == 2:
            self._packed_rows = self._axes[0]
        self.device = tokens.device if isinstance(tokens, Tensor) else _CPU
        self._kept: Array | None = None
        if "attention_mask" in self.columns:
            self._leave_out_padding(self.values("attention_mask"))
            tokens = self._without_padding(tokens)
        self.tokens = self._as_integers(TOKENS, tokens)
        self.documents, rows = self._entries, self._packed_rows
        self.rows = np.array([0, len(self._entries) - 1], np.int64) if rows is None else rows
        self.positions = self._read_positions() if "position_ids" in self.columns else None
        if "seq_lengths" in self.columns:
            self._split_at(self._starts_by_lengths())
        elif self.positions is not None:
            self._split_at(_starts_by_positions(self.positions))

    def _leave_out_padding(self, mask: Values) -> None:
        if isinstance(mask, Tensor):
            if mask.is_meta or (type(self.columns["attention_mask"]) is Ragged and not mask.is_cpu):
                # Such rows are hardly ever padded, and counting their tokens would mean waiting.
                assert_on_device(mask.all(), _PADDED_ON_DEVICE)
                return
            mask = mask.bool().cpu().numpy()
        if np.count_nonzero(mask) < len(mask):
            self._kept = np.flatnonzero(mask)
            self._entries = offsets_of(mask != 0)[self._entries]

    def _without_padding(self, values: Values) -> Values:
        if self._kept is None:
            return values
        if isinstance(values, Tensor):
            return values[move(torch.from_numpy(self._kept), values.device)]
        return values[self._kept]

    # Rows that are packed already

    def _read_positions(self) -> Array:
        """The given positions, as ``[tokens, axes]``."""
        name = "position_ids"
        found = _flat(self.columns[name], self._depth + 1, name)
        if found is None:
            return _on_host(self.integers(name))[:, None]
        (*_, by_entry, by_axis), values = found
        lengths, counts = lengths_of(self._axes[-1]), lengths_of(by_entry)
        axes = int(counts.max(initial=1))
        if len(counts) != len(lengths) or not (
            np.array_equal(lengths_of(by_axis), lengths.repeat(counts))
            and (counts[lengths > 0] == axes).all()
        ):
            raise ValueError(
                f"Field {quote(name)} must be [tokens] or [axes, tokens] for each document, with "
                f"as many tokens as {quote(TOKENS)}, got {describe(self.whole(name))}."
            )
        # An entry holds all positions of its first axis, then all of the next.
        entry = np.arange(len(lengths)).repeat(lengths)
        first_axis = np.arange(len(entry)) + (axes - 1) * self._axes[-1][entry]
        places = first_axis[:, None] + lengths[entry, None] * np.arange(axes)
        return _on_host(self._without_padding(_on_host(self._as_integers(name, values))[places]))

    def _starts_by_lengths(self) -> Array:
        name = "seq_lengths"
        found = _flat(self.columns[name], self._depth, name)
        if found is None or len(found[0][-1]) != len(self._entries):
            raise ValueError(
                f"Field {quote(name)} must list the lengths of the documents in each row, got "
                f"{describe(self.whole(name))}."
            )
        lengths = _on_host(self._as_integers(name, found[1]))
        if (lengths < 0).any():
            raise ValueError(f"Field {quote(name)} holds a negative length, {lengths.min()}.")
        starts = offsets_of(lengths)
        sums, expected = lengths_of(starts[found[0][-1]]), lengths_of(self._entries)
        if (sums != expected).any():
            entry = int((sums != expected).argmax())
            raise ValueError(
                f"{self._place(name, entry)} adds up to {sums[entry]}, but that row has "
                f"{expected[entry]} tokens. Do not cut a row that is packed already."
            )
        return starts

    def _split_at(self, starts: Array) -> None:
        self.documents = np.union1d(self._entries, starts)
        self.rows = self.documents.searchsorted(self._entries[self.rows])

    def positions_run_on(self) -> bool:
        """Whether the given positions count on from some document into the next in its row."""
        if self.positions is None or self.positions.shape[1] > 1:
            return False
        starts = np.setdiff1d(self.documents, self.documents[self.rows])
        return bool((self.positions[starts] == self.positions[starts - 1] + 1).any())

    # The other fields

    def labels(self) -> Values:
        """The given labels, or else the tokens, less those that a loss mask leaves out."""
        labels = self.integers("labels") if "labels" in self.columns else self.tokens
        if self.columns.keys().isdisjoint(LOSS_MASKS):
            return labels
        return masked(labels, map(self.values, self.columns.keys() & LOSS_MASKS))

    def is_parallel(self, name: Any) -> bool:
        return self._fits(_flat(self.columns[name], self._depth, None))

    def whole(self, name: Any) -> Any:
        """A column as the batch has it."""
        is_lazy = self._depth == 1 and self._packed_rows is not None
        return (self._batch.columns() if is_lazy else self.columns)[name]

    def values(self, name: Any) -> Values:
        """The flat values of a field that must have one for each token."""
        found = _flat(self.columns[name], self._depth, name)
        if found is None or not self._fits(found):
            raise ValueError(self._not_parallel(name, found and found[0][-1]))
        return self._without_padding(found[1])

    def integers(self, name: Any) -> Values:
        return self._as_integers(name, self.values(name))

    def repeated(self, name: Any) -> Tensor:
        """A field that has one number for each entry, with that number for each of its tokens."""
        found = _flat(self.columns[name], self._depth - 1, name)
        if found is None or found[1].shape != (len(self._entries) - 1,):
            raise ValueError(
                f"per_token needs one number for each document, but field {quote(name)} is "
                f"{describe(self.whole(name))}. Number text first, and name a field that has a "
                "value for each token in extra."
            )
        owners = np.arange(len(self._entries) - 1).repeat(lengths_of(self._entries))
        return take(torch.as_tensor(found[1]), owners)

    def _fits(self, found: tuple[list[Array], Values] | None) -> bool:
        return found is not None and all(
            own.tobytes() == other.tobytes()
            for own, other in zip(found[0], self._axes, strict=True)
        )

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

    def _place(self, name: Any, entry: int) -> str:
        if self._packed_rows is None:
            return spell(name, entry)
        row = int(self._packed_rows.searchsorted(entry, "right")) - 1
        return spell(name, row, entry - int(self._packed_rows[row]))

    def _not_parallel(self, name: Any, offsets: Array | None) -> str:
        rule = f"Field {quote(name)} must have a value for each token of {quote(TOKENS)}"
        if offsets is None or len(offsets) != len(self._axes[-1]):
            fix = 'For labels of whole documents, pass attention="bidirectional", extra=["labels"].'
            return f"{rule}, got {describe(self.whole(name))}." + f" {fix}" * int(name == "labels")
        found, expected = lengths_of(offsets), lengths_of(self._axes[-1])
        entry = int((found != expected).argmax())
        return (
            f"{rule}, but {self._place(name, entry)} has {found[entry]} values for "
            f"{expected[entry]} tokens."
        )


def read_parts(batch: Any, wanted: Collection[Any]) -> list[TokenFields]:
    """The fields of a batch, or those of each packed batch in a list of them."""
    if not (isinstance(batch, list) and batch and _is_packed(batch[0])):
        return [TokenFields(batch, wanted)]
    for index, part in enumerate(batch):
        if not _is_packed(part):
            raise TypeError(
                f"{spell(0)} is a packed batch, but {spell(index)} is {describe(part)}. Call "
                "pack_sequences on every source of the mix."
            )
    return [TokenFields(part, wanted) for part in batch]


def has_labels(batch: Any) -> Array | None:
    """Whether each document of a batch has a token to learn from, or None if nothing says."""
    try:
        fields = TokenFields(batch, LABEL_FIELDS | {TOKENS})
        if fields.columns.keys().isdisjoint(LABEL_FIELDS):
            return None
        counts = offsets_of(_on_host(fields.labels()) != IGNORED)
    except (TypeError, ValueError):  # the labels are not those of its tokens
        return None
    return lengths_of(counts[fields.documents]) > 0


def _starts_by_positions(positions: Array) -> Array:
    if positions.shape[1] > 1:  # within an image, each axis stands still or goes back
        return np.flatnonzero(~positions.any(1))
    return np.flatnonzero(positions[1:] <= positions[:-1]) + 1


def _on_host(values: Values) -> Array:
    array = values.cpu().numpy() if isinstance(values, Tensor) else values
    return array.astype(np.int64, copy=False)


def _ndim(column: Any) -> int:
    return getattr(column, "ndim", 0)


def _flat(column: Any, depth: int, name: Any) -> tuple[list[Array], Values] | None:
    """A column's offsets and values, if it has `depth` ragged axes. Given a name, nulls raise."""
    if type(column) is Selection:
        if column.depth == depth and column.dtype in _INTEGERS and column.source.nulls is None:
            array, axes, _ = column.arrays()  # arrays cost far less to handle than tensors
            return axes, array
        column = column.gather()
    if isinstance(column, Tensor) and column.ndim:
        column = Ragged._from_arrays(column, [])
    if type(column) is not Ragged:
        return None
    if len(column.offsets) < depth:
        column = column._unfold(depth)
    if len(column.offsets) != depth:
        return None
    nulls = column.nulls
    if nulls is not None and name is not None and (not nulls.is_cpu or nulls.any()):
        raise ValueError(
            f"Field {quote(name)} has nulls in place of numbers. Replace them first, with "
            "pack_nested(fill_null=...)."
        )
    values = column._values
    is_array = values.is_cpu and values.dtype in _INTEGERS
    return column._offsets.arrays(), values.numpy() if is_array else values


def _is_packed(batch: Any) -> bool:
    if isinstance(batch, DeferredBatch):
        return batch.packing is not None
    if type(batch) is PackedBatch:
        return True
    tokens = batch.get(TOKENS) if isinstance(batch, Mapping) else None
    return type(tokens) is Ragged and tokens.ndim == 3


def _read(
    batch: Any, wanted: Collection[Any]
) -> tuple[Mapping[Any, Any], Array | None, int | None]:
    """The wanted columns, the rows if the columns do not show them, and the length of a row."""
    if isinstance(batch, DeferredBatch):
        if (packing := batch.packing) and packing.by == TOKENS:
            return batch.selections(wanted), packing.rows, packing.length
        batch = batch.columns()
    if type(batch) is not PackedBatch:
        return _columns(batch, wanted), None, None
    renamed = {TOKENS: batch[batch.by]} if TOKENS not in batch and batch.by in batch else {}
    return _columns(batch | renamed, wanted), None, batch.length


def _columns(batch: Any, wanted: Collection[Any]) -> Mapping[Any, Any]:
    if isinstance(batch, list):
        if not batch:
            raise ValueError("The batch is empty, so join_sequences has nothing to join.")
        if isinstance(batch[0], DeferredBatch):
            batch = [part.columns() for part in batch]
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

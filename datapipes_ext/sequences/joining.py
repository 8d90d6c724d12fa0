"""Joining documents into the inputs of a language model, so that none of them sees another."""

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias, TypedDict, get_args

import numpy as np
import torch

from ..checks import check_count, explained, integer
from ..errors import describe, listed, quote
from .segments import Segments, Values
from .token_fields import TOKENS, TokenFields

Attention: TypeAlias = Literal["positions", "mask", "bidirectional"]

LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
# These have a value for each token, wherever they are.
TOKEN_FIELDS = ("labels", "token_type_ids", "attention_mask", *LOSS_MASKS)
_IGNORED = -100
_MADE = {TOKENS, "position_ids", "attention_mask", "seq_idx", "use_cache"} | {
    f"{name}_{side}" for name in ("cu_seq_lens", "max_length") for side in "qk"
}


class JoinOptions(TypedDict, total=False):
    length: int | None
    attention: Attention
    first_position: int
    extra: Iterable[Any]


class JoinSequences:
    """`join_sequences` with its options fixed. It is a `collate_fn` that needs no padding.

    >>> rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]
    >>> join = JoinSequences(attention="positions")
    >>> loader = torch.utils.data.DataLoader(rows, 2, collate_fn=join)
    >>> next(iter(loader))["position_ids"]
    tensor([[0, 1, 2, 0, 1]])

    The arguments are those of `join_sequences`.
    """

    _takes_deferred = True

    def __init__(
        self,
        padding: int = 0,
        *,
        length: int | None = None,
        attention: Attention,
        first_position: int = 0,
        extra: Iterable[Any] = (),
    ) -> None:
        if attention not in get_args(Attention):
            choices = listed(get_args(Attention))
            raise ValueError(f"attention must be one of {choices}, got {describe(attention)}.")
        self.padding = explained(integer(-(2**62)), "padding", padding)
        self.length = None if length is None else check_count("length", length, 1)
        self.attention = attention
        self.first_position = check_count("first_position", first_position)
        self.extra = (extra,) if isinstance(extra, str) else tuple(extra)
        self._causal = attention != "bidirectional"
        for name in self.extra:
            if name in _MADE or (name == "labels" and self._causal):
                raise ValueError(f"extra names {quote(name)}, which join_sequences makes itself.")
        self._wanted = {TOKENS, *TOKEN_FIELDS, *self.extra}

    def __repr__(self) -> str:
        defaults = (vars(JoinSequences(attention="mask")) | {"attention": None}).items()
        changed = [name for name, value in defaults if getattr(self, name) != value]
        shown = (f"{name}={getattr(self, name)!r}" for name in changed if name[0] != "_")
        return f"JoinSequences({', '.join(shown)})"

    def __call__(self, batch: Any) -> dict[str, Any]:
        fields = TokenFields(batch, self._wanted)
        columns, length = fields.columns, self.length or fields.length
        segments = Segments(fields.rows, fields.documents, length, fields.device)
        inputs: dict[str, Any] = {TOKENS: segments.spread_as_int64(fields.tokens, self.padding)}
        if self._causal or ("labels" in columns and "labels" not in self.extra):
            # Or a document's last token would learn to predict the first of the next one.
            labels = _labels(fields)
            inputs["labels"] = segments.spread_as_int64(labels, _IGNORED, from_second=self._causal)
        inputs["position_ids"], ids = segments.number(self.first_position)
        if "token_type_ids" in columns:
            types = fields.integers("token_type_ids")
            inputs["token_type_ids"] = segments.spread_as_int64(types, 0)
        if self.attention != "positions":
            inputs["attention_mask"] = segments.attention_mask(ids, causal=self._causal)
        inputs["seq_idx"] = ids
        inputs["cu_seq_lens_q"] = inputs["cu_seq_lens_k"] = segments.bounds()
        inputs["max_length_q"] = inputs["max_length_k"] = segments.longest
        # With a cache, transformers does not look for boundaries in the positions.
        inputs["use_cache"] = False
        for name in self.extra:
            if name not in columns:
                raise ValueError(f"extra names {quote(name)}, but the batch has no such field.")
            if not fields.is_parallel(name):
                inputs[name] = fields.whole(name)
            elif name not in inputs:
                inputs[name] = segments.spread(fields.values(name), _IGNORED * (name == "labels"))
        return inputs


def _labels(fields: TokenFields) -> Values:
    labels: Any = fields.integers("labels") if "labels" in fields.columns else fields.tokens
    for name in fields.columns.keys() & LOSS_MASKS:
        mask = fields.values(name)
        if isinstance(labels, np.ndarray):
            labels = np.where(mask != 0, labels.astype(np.int64, copy=False), _IGNORED)
        else:
            labels = labels.long().masked_fill(torch.as_tensor(mask) == 0, _IGNORED)
    return labels  # type: ignore[no-any-return]


def join_sequences(
    batch: Any,
    padding: int = 0,
    *,
    length: int | None = None,
    attention: Attention,
    first_position: int = 0,
    extra: Iterable[Any] = (),
) -> dict[str, Any]:
    """Lay documents end to end, so that in ``model(**batch)`` none of them sees another.

    >>> batch = join_sequences([[5, 6, 7], [8, 9]], attention="positions")
    >>> batch["input_ids"], batch["position_ids"]
    (tensor([[5, 6, 7, 8, 9]]), tensor([[0, 1, 2, 0, 1]]))
    >>> batch["labels"].tolist(), batch["cu_seq_lens_q"].tolist()
    ([[-100, 6, 7, -100, 9]], [0, 3, 5])

    Labels come from ``labels``, or else from ``input_ids``. They are -100 on filler, on each
    document's first token, and where ``loss_mask``, ``completion_mask`` or ``assistant_masks``
    is 0. The results are new tensors on the device of the tokens, which is waited for
    only to read an ``attention_mask`` that is a dense tensor, and so may mark padding.

    Args:
        batch: a batch from `pack_sequences`, which gives ``[batch_size, length]``, or plain
            documents as rows or columns, which give ``[1, total]``.
        padding: the token id of the filler at the end of a row.
        length: the cells in a row. By default it is the length that the rows were packed to, or
            else what the tokens need.
        attention: ``"positions"`` marks the documents by ``position_ids`` and their boundaries.
            ``"mask"`` adds a causal block mask. ``"bidirectional"`` adds an encoder's block mask,
            keeps the first labels, and makes no labels if the batch has none.
        first_position: the position of each document's first token. RoBERTa needs 2.
        extra: other fields to keep. One with a value for each token is laid out like the
            tokens, with 0 as filler, and any other stays as it is.
    """
    return JoinSequences(
        padding, length=length, attention=attention, first_position=first_position, extra=extra
    )(batch)

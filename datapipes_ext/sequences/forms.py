"""The forms in which a batch can tell a model where its documents end."""

from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .segments import Segments

Attention: TypeAlias = Literal["positions", "mask", "bidirectional"]

BOUNDARY_KEYS = frozenset(
    {"position_ids", "attention_mask", "seq_idx", "use_cache"}
    | {f"{name}_{side}" for name in ("cu_seq_lens", "max_length") for side in "qk"}
)
_MAX_MASK_BYTES = 8 << 30


class Form(NamedTuple):
    """All that `join_sequences` needs to know of a model."""

    causal: bool = True
    mask_dtype: torch.dtype | None = None  # None for no mask; any dtype but bool is additive
    first_position: int = 0
    window: int | None = None  # in the mask, a token sees those that are nearer than this
    has_full_layers: bool = False  # beside those with the window, so each kind gets a mask
    needs_one_row: bool = False  # as do the kernels of linear attention
    refused_keys: frozenset[str] = frozenset()
    # The sizes past which the model's attention changes in a way that this form does not follow.
    longest_document: int | None = None
    longest_row: int | None = None

    @classmethod
    def named(cls, attention: Attention, first_position: int) -> "Form":
        mask_dtype = None if attention == "positions" else torch.float32
        return cls(attention != "bidirectional", mask_dtype, first_position)

    @property
    def attention(self) -> Attention:
        if not self.causal:
            return "bidirectional"
        return "positions" if self.mask_dtype is None else "mask"

    def boundaries(self, segments: Segments) -> dict[str, Any]:
        """The inputs that keep the segments apart."""
        if self.longest_document or self.longest_row or self.needs_one_row:
            self._check_sizes(segments)
        positions, ids = segments.number(self.first_position)
        bounds = segments.bounds()
        inputs: dict[str, Any] = {
            "position_ids": positions,
            "seq_idx": ids,
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds,
            "max_length_q": segments.longest,
            "max_length_k": segments.longest,
            # With a cache, transformers does not look for boundaries in the positions.
            "use_cache": False,
        }
        if self.mask_dtype is not None:
            inputs["attention_mask"] = self._masks(ids, self.mask_dtype)
        for key in self.refused_keys:
            inputs.pop(key, None)
        return inputs

    def _masks(self, ids: Tensor, dtype: torch.dtype) -> Tensor | dict[str, Tensor]:
        rows, length = ids.shape
        nbytes = rows * length**2 * dtype.itemsize * (1 + self.has_full_layers)
        if nbytes > _MAX_MASK_BYTES:
            raise ValueError(
                f"An attention mask for {rows:,} rows of {length:,} tokens would take "
                f"{nbytes / 2**30:.1f} GiB, and the limit is {_MAX_MASK_BYTES >> 30}. Use fewer "
                "or shorter rows."
            )
        visible = ids[:, :, None] == ids[:, None, :]
        if self.causal:
            visible.tril_()
        if self.window is None:
            return _as_mask(visible, dtype)
        sliding = _as_mask(visible.triu(1 - self.window).tril_(self.window - 1), dtype)
        if not self.has_full_layers:
            return sliding
        return {"full_attention": _as_mask(visible, dtype), "sliding_attention": sliding}

    def _check_sizes(self, segments: Segments) -> None:
        if self.needs_one_row and segments.shape[0] > 1:
            raise ValueError(
                "This model keeps documents apart only in a batch of one row, but this batch has "
                f"{segments.shape[0]}. Pack with batch_size=1, into a longer row if you like."
            )
        if self.longest_document and segments.longest > self.longest_document:
            raise ValueError(
                f"A document has {segments.longest:,} tokens, which is more than this model's "
                f"sliding window of {self.longest_document:,}. The mask that keeps its documents "
                "apart would remove that window. Cut the documents to the window, or pad them "
                "with PadNested.for_tokenizer."
            )
        if self.longest_row and segments.shape[1] > self.longest_row:
            raise ValueError(
                f"A row has {segments.shape[1]:,} tokens, but this model attends within chunks of "
                f"{self.longest_row:,}, which would cut the documents at other places than when "
                "they are alone. Use rows that fit in a chunk."
            )


def _as_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask of ``[rows, 1, length, length]``."""
    if dtype == torch.bool:
        return visible.unsqueeze(1)
    mask = torch.full(visible.shape, torch.finfo(dtype).min, dtype=dtype, device=visible.device)
    return mask.masked_fill_(visible, 0).unsqueeze(1)

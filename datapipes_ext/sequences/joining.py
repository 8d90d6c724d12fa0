"""Joining documents into the inputs of a language model, so that none of them sees another."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict, Unpack, get_args

import numpy as np
import torch
from torch import Tensor, nn

from ..checks import check_count, explained, integer
from ..collate.labels import IGNORED, warn_if_none
from ..collate.meanings import filler_of
from ..containers.deferred import TakesDeferred
from ..containers.packed import concatenated
from ..containers.placement import move
from ..errors import describe, listed, quote
from .forms import BOUNDARY_KEYS, Attention, Form
from .probing import find_form, traits_of
from .segments import Segments, Values, chained
from .token_fields import KNOWN_FIELDS, LABEL_FIELDS, TOKENS, TokenFields, read_parts

# So that the function, which gets the model with each batch, tries it only once.
_FOUND: weakref.WeakKeyDictionary[nn.Module, dict[Any, Form]] = weakref.WeakKeyDictionary()
_IMAGE_GRIDS = frozenset({"image_grid_thw", "video_grid_thw"})


class JoinOptions(TypedDict, total=False):
    model: nn.Module | None
    attention: Attention | None
    length: int | None
    multiple_of: int | None
    first_position: int | None
    extra: Iterable[Any]
    per_token: Iterable[Any]


class JoinSequences(TakesDeferred):
    """`join_sequences` with its options fixed. It is a `collate_fn` that needs no padding.

    >>> rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]
    >>> join = JoinSequences(attention="positions")
    >>> next(iter(torch.utils.data.DataLoader(rows, 2, collate_fn=join)))["position_ids"]
    tensor([[0, 1, 2, 0, 1]])

    The arguments are those of `join_sequences`. The stage does not keep the model.
    """

    def __init__(
        self,
        padding: int = 0,
        *,
        model: nn.Module | None = None,
        attention: Attention | None = None,
        length: int | None = None,
        multiple_of: int | None = None,
        first_position: int | None = None,
        extra: Iterable[Any] = (),
        per_token: Iterable[Any] = (),
    ) -> None:
        self.padding = explained(integer(-(2**62)), "padding", padding)
        self.length = None if length is None else check_count("length", length, 1)
        self.multiple_of = 1 if multiple_of is None else check_count("multiple_of", multiple_of, 1)
        self.extra, self.per_token = _names(extra), _names(per_token)
        self._form = _form_for(model, attention, first_position)
        self.attention, self.first_position = self._form.attention, self._form.first_position
        made = {TOKENS, *BOUNDARY_KEYS, *["labels"] * self._form.causal}
        for option, names in {"extra": self.extra, "per_token": self.per_token}.items():
            for name in made.intersection(names):
                raise ValueError(
                    f"{option} names {quote(name)}, which join_sequences makes itself."
                )
        for name in set(self.extra).intersection(self.per_token):
            raise ValueError(f"Both extra and per_token name {quote(name)}. Choose one.")
        self._named = (*self.extra, *self.per_token)
        self._wanted = KNOWN_FIELDS.union(self._named)

    def __repr__(self) -> str:
        defaults = {"padding": 0, "attention": None, "length": None, "multiple_of": 1}
        defaults |= {"first_position": 0, "extra": (), "per_token": ()}  # type: ignore[dict-item]
        changed = [name for name, value in defaults.items() if getattr(self, name) != value]
        return f"JoinSequences({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def __call__(self, batch: Any) -> dict[str, Any]:
        parts = read_parts(batch, self._wanted)
        segments = self._segments(parts)
        tokens = _flat_values([part.tokens for part in parts])
        inputs: dict[str, Any] = {TOKENS: segments.spread_as_int64(tokens, self.padding)}
        given = {name for part in parts for name in part.columns}
        # A causal model must not learn to predict a document's first token from the one before it.
        causal = self._form.causal
        if causal and LABEL_FIELDS.isdisjoint(given):
            inputs["labels"] = segments.spread_as_int64(tokens, IGNORED, from_second=True)
        elif causal or ("labels" in given and "labels" not in self._named):
            labelled = parts if causal else _require("labels", parts)
            labels = _flat_values([part.labels() for part in labelled])
            inputs["labels"] = segments.spread_as_int64(labels, IGNORED, from_second=causal)
            warn_if_none(inputs["labels"])
        inputs |= self._form.boundaries(segments)
        if len(given) > 1 or self._named:
            self._add_given_fields(inputs, given, parts, segments)
        return inputs

    def _segments(self, parts: Sequence[TokenFields]) -> Segments:
        first = parts[0]
        rows, documents, length = first.rows, first.documents, self.length or first.length
        if len(parts) > 1:
            rows = chained([part.rows for part in parts])
            documents = chained([part.documents for part in parts])
            length = self.length or max([part.length or 0 for part in parts]) or None
        return Segments(rows, documents, length, first.device, self.multiple_of)

    def _add_given_fields(
        self, inputs: dict[str, Any], given: set[Any], parts: Sequence[TokenFields], cells: Segments
    ) -> None:
        for name in self._named:
            if name not in given:
                option = "extra" if name in self.extra else "per_token"
                raise ValueError(f"{option} names {quote(name)}, but the batch has no such field.")
        for name in ("token_type_ids", "shift_labels"):
            if name in given and name not in self.per_token:
                values = _flat_values([part.integers(name) for part in _require(name, parts)])
                inputs[name] = cells.spread_as_int64(values, filler_of(name))
        if "position_ids" in given:
            inputs["position_ids"] = self._given_positions(_require("position_ids", parts), cells)
        elif not _IMAGE_GRIDS.isdisjoint(given):
            raise ValueError(
                f"A model that takes {listed(_IMAGE_GRIDS & given)} numbers the tokens of an image "
                "on three axes. Give each row its position_ids, of shape [3, tokens]."
            )
        for name in self.per_token:
            values = _flat_values([part.repeated(name) for part in _require(name, parts)])
            inputs[name] = cells.spread(values, filler_of(name))
        for name in self.extra:
            if not all(part.is_parallel(name) for part in _require(name, parts)):
                inputs[name] = concatenated([part.whole(name) for part in parts])
            elif name not in inputs:
                values = _flat_values([part.values(name) for part in parts])
                inputs[name] = cells.spread(values, filler_of(name))

    def _given_positions(self, parts: Sequence[TokenFields], segments: Segments) -> Tensor:
        if self._form.mask_dtype is None and any(part.positions_run_on() for part in parts):
            raise ValueError(
                "The given position_ids count on from one document into the next, so the model "
                'would take the two for one. Drop that field, or pass attention="mask".'
            )
        values = torch.from_numpy(np.concatenate([part.positions for part in parts]))
        given = segments.spread(move(values, segments.device), -1).movedim(-1, 0)
        of_filler, _ = segments.number(self.first_position)
        return torch.where(given < 0, of_filler, given).squeeze(0).contiguous()


def _names(names: Iterable[Any]) -> tuple[Any, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _form_for(model: nn.Module | None, attention: Attention | None, first: int | None) -> Form:
    if attention is not None and attention not in get_args(Attention):
        choices = listed(get_args(Attention))
        raise ValueError(f"attention must be one of {choices}, got {describe(attention)}.")
    first = None if first is None else check_count("first_position", first)
    if model is not None:
        key = (attention, first, *traits_of(model))
        forms = _FOUND.setdefault(model, {})
        if key not in forms:
            forms[key] = find_form(model, attention, first)
        return forms[key]
    if attention is None:
        raise TypeError(
            "join_sequences needs to know how your model keeps documents apart, as no one way is "
            "right for all. Pass join_sequences(model=model), which finds out by trying it. Or say "
            'so yourself, with join_sequences(attention="positions"), "mask" or "bidirectional".'
        )
    return Form.named(attention, first or 0)


def _require(name: Any, parts: Sequence[TokenFields]) -> Sequence[TokenFields]:
    for index, part in enumerate(parts):
        if name not in part.columns:
            raise ValueError(
                f"Packed batch {index} of this list has no field {quote(name)}, but another has. "
                "Give that field to every source of the mix, or to none."
            )
    return parts


def _flat_values(parts: Sequence[Values]) -> Values:
    if len(parts) == 1:
        return parts[0]
    dtypes = {part.dtype for part in parts}
    if all(isinstance(dtype, np.dtype) for dtype in dtypes):
        # NumPy would make floats of uint64 and signed integers.
        return np.concatenate(parts, dtype=np.int64 if len(dtypes) > 1 else None, casting="unsafe")
    tensors = [torch.as_tensor(part) for part in parts]
    if len(dtypes) > 1:  # torch promotes no unsigned integers but uint8
        tensors = [each if each.is_floating_point() else each.long() for each in tensors]
    return torch.cat(tensors)


def join_sequences(batch: Any, padding: int = 0, **options: Unpack[JoinOptions]) -> dict[str, Any]:
    """Lay documents end to end, so that in ``model(**batch)`` none of them sees another.

    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=12))
    >>> batch = join_sequences([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}], model=model)
    >>> batch["input_ids"], batch["position_ids"]
    (tensor([[5, 6, 7, 8, 9]]), tensor([[0, 1, 2, 0, 1]]))
    >>> batch["labels"].tolist(), batch["cu_seq_lens_q"].tolist()
    ([[-100, 6, 7, -100, 9]], [0, 3, 5])

    Labels come from ``labels``, or else from ``input_ids``. They are -100 on filler, on each
    document's first token, and where ``loss_mask``, ``completion_mask`` or ``assistant_masks``
    is 0. ``seq_lengths`` or ``position_ids`` mark the documents of a row that is packed already.
    The results are new tensors on the device of the tokens, which is waited for only to read those
    two fields, or an ``attention_mask`` that is a dense tensor and so may mark padding.

    Args:
        batch: a batch from `pack_sequences`, or a list of them, which gives ``[rows, length]``.
            Or plain documents as rows or columns, which give ``[1, total]``.
        padding: the token id of the filler at the end of a row.
        model: it is run once on a few short documents, to find the form in which they come out as
            they do alone. If there is none, this raises. The model is left as it was.
        attention: the form, which is checked only if `model` is given too. ``"positions"`` marks
            the documents by ``position_ids`` and their boundaries. ``"mask"`` adds a causal block
            mask. ``"bidirectional"`` adds an encoder's block mask, keeps the first labels, and
            makes no labels if the batch has none.
        length: the tokens in a row, with its filler. By default it is the length that the rows
            were packed to, or else what the tokens need.
        multiple_of: round that length up.
        first_position: the position of each document's first token. It is found from `model`, and
            is otherwise 0. RoBERTa needs 2.
        extra: other fields to keep. One with a value for each token is laid out like the
            tokens, and any other stays as it is.
        per_token: fields with one number for each document, such as a reward, to lay out for each
            of its tokens.
    """
    return JoinSequences(padding, **options)(batch)

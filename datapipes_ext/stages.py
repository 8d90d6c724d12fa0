"""Stages: picklable ``batch -> batch`` callables that check their options once.

Each serves as a `collate_fn`, in ``pipe.map(...)`` and in `torchdata.nodes.Mapper`.
"""

import reprlib
from collections.abc import Collection, Sequence
from typing import Any, Self, TypeVar, Unpack

import torch

from .checks import DeviceLike
from .collate.batch_plan import size_rule
from .collate.batches import collate
from .collate.embeddings import Builder, Orientation, Widths
from .collate.labels import finish_padded
from .collate.options import PackOptions, PadOptions, PerField, Settings, Tokenizer, check_options
from .containers.deferred import TakesDeferred
from .containers.dtypes import Number
from .device.target import Target
from .device.transfer import move_batch
from .errors import describe

T = TypeVar("T")
_BRIEF = reprlib.Repr()
_BRIEF.maxdict = _BRIEF.maxlist = 8


class _Stage:
    """A stage shows as the call that made it."""

    _shown: str

    def _show(self, name: str, *arguments: Any, **options: Any) -> None:
        given = [f"{key}={_BRIEF.repr(v)}" for key, v in options.items() if v is not None]
        self._shown = f"{name}({', '.join([*map(_BRIEF.repr, arguments), *given])})"

    def __repr__(self) -> str:
        return self._shown


class _Collating(_Stage, TakesDeferred):
    _settings: Settings

    def __call__(self, batch: Any) -> Any:
        return collate(batch, self._settings)

    def size_rule(
        self, path: tuple[Any, ...], axes: int, beside: Collection[tuple[Any, ...]] = ()
    ) -> list[tuple[int | None, int | None, int | None]]:
        """The `max_length`, `length` and `multiple_of` that a field gets on each of its axes.

        Planners ask this, so that `max_cells` bounds the padded batch. `path` is the keys that
        lead to the field, and `beside` are the paths of other fields of the batch.
        """
        return size_rule(self._settings, path, axes, beside)


class PadNested(_Collating):
    """`pad_nested` with its options fixed, for use as a `collate_fn`.

    >>> loader = torch.utils.data.DataLoader([[1, 2], [3]], 2, collate_fn=PadNested(-1))
    >>> next(iter(loader)).tolist()
    [[1, 2], [3, -1]]
    """

    def __init__(self, padding: PerField[Number] = 0, **options: Unpack[PadOptions]) -> None:
        self._settings = check_options({"padding": padding, **options}, pads=True)
        self._show(type(self).__name__, *[padding] * ("padding" in self._settings.given), **options)

    @classmethod
    def for_tokenizer(
        cls,
        tokenizer: Any,
        *,
        model: Any = None,
        padding: PerField[Number] = 0,
        **options: Unpack[PadOptions],
    ) -> Self:
        """A stage that replaces Hugging Face's collators for tokenized rows.

        >>> from types import SimpleNamespace
        >>> collate = PadNested.for_tokenizer(SimpleNamespace(pad_token_id=9, padding_side="left"))
        >>> batch = collate([{"input_ids": [5, 6], "label": 1}, {"input_ids": [7], "label": 0}])
        >>> {key: value.tolist() for key, value in batch.items()}
        {'input_ids': [[5, 6], [9, 7]], 'attention_mask': [[1, 1], [0, 1]], 'labels': [1, 0]}

        It serves causal and seq2seq models, classification, token classification and multiple
        choice. It adds an `attention_mask` if the rows have none, renames `label` to `labels`, and
        gives ids, masks and labels as int64. A label becomes -100 where `loss_mask`,
        `completion_mask` or `assistant_masks` is 0.

        Args:
            tokenizer: it gives the pad id, the side to pad and the side to cut.
            model: an encoder-decoder, which then makes `decoder_input_ids` from the labels.
            padding: the padding of fields that have no known meaning, or a dict by field.
            options: as for `pad_nested`.
        """
        pad_id = getattr(tokenizer, "pad_token_id", ...)
        if pad_id is ...:
            raise TypeError(
                f"for_tokenizer needs a tokenizer with a pad_token_id, got {describe(tokenizer)}. "
                "For a processor, pass processor.tokenizer."
            )
        if pad_id is None:
            raise ValueError(
                "This tokenizer has no padding token. Give it one, for instance with "
                "tokenizer.pad_token = tokenizer.eos_token."
            )
        known = Tokenizer(
            int(pad_id),
            int(getattr(tokenizer, "pad_token_type_id", 0)),
            getattr(tokenizer, "padding_side", "right"),
            "tail" if getattr(tokenizer, "truncation_side", "right") == "left" else "head",
            bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False)),
        )
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        stage: Any = object.__new__(_PadForTokenizer)
        stage._settings = check_options({"padding": padding, **options}, pads=True, tokenizer=known)
        stage._show(f"{cls.__name__}.for_tokenizer", pad_token_id=known.pad_id, **options)
        stage._shift, stage._cuts = shift, options.get("max_length") is not None
        return stage  # type: ignore[no-any-return]


class _PadForTokenizer(PadNested):
    _shift: Any
    _cuts: bool

    def __call__(self, batch: Any) -> Any:
        padded = collate(batch, self._settings)
        if self._shift and "labels" in padded and "decoder_input_ids" not in padded:
            padded["decoder_input_ids"] = self._shift(labels=padded["labels"])
        finish_padded(padded, may_be_cut=self._cuts)
        return padded


class PackNested(_Collating):
    """`pack_nested` with its options fixed, for use as a `collate_fn`.

    >>> PackNested(max_length=2)([[1, 2, 3], [4]]).tolist()
    [[1, 2], [4]]
    """

    def __init__(self, **options: Unpack[PackOptions]) -> None:
        self._settings = check_options(options, pads=False)
        self._show(type(self).__name__, **options)


class ToMultiEmbedding(_Stage, TakesDeferred):
    """`to_multi_embedding` with its options fixed, for use as a `collate_fn`.

    >>> ToMultiEmbedding(["b", "a"])([{"a": [1.0, 2.0], "b": 3.0}]).values
    tensor([[3., 1., 2.]])

    Unlike the function, it needs `layout` for a list of 2-D tensors, which may well be samples.
    """

    def __init__(
        self,
        columns: Sequence[Any] | None = None,
        *,
        into: str | None = None,
        widths: Widths | None = None,
        dtype: torch.dtype | None = None,
        fill_null: float | None = None,
        layout: Orientation | None = None,
    ) -> None:
        self._build = Builder(
            columns, into, widths, dtype, fill_null, layout, assumes_columns=False
        )
        options = {"widths": widths, "dtype": dtype, "fill_null": fill_null, "layout": layout}
        self._show(type(self).__name__, columns=columns, into=into, **options)

    def __call__(self, batch: Any) -> Any:
        return self._build(batch)


class ToDevice(_Stage):
    """`to_device` with its options fixed. It moves a batch when called, and does not look ahead.

    >>> ToDevice("cpu", torch.half)({"x": torch.ones(1)})
    {'x': tensor([1.], dtype=torch.float16)}
    """

    def __init__(
        self,
        device: DeviceLike,
        dtype: torch.dtype | None = None,
        *,
        non_blocking: bool = False,
        **to_kwargs: Any,
    ) -> None:
        self._target = Target(device, dtype, {"non_blocking": non_blocking, **to_kwargs})
        self._show(
            type(self).__name__, device, dtype=dtype, non_blocking=non_blocking or None, **to_kwargs
        )

    def __call__(self, batch: T) -> T:
        return move_batch(batch, self._target)  # type: ignore[no-any-return]

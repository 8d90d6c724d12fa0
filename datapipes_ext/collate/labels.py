"""Which tokens a model learns from: the one rule for labels, in padding and in joining."""

import copy
import warnings
from collections.abc import Iterable, MutableMapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..containers.dtypes import Array
from ..containers.padded import Padded
from ..containers.ragged import Ragged
from ..errors import describe, quote

IGNORED = -100
LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")

Labels = TypeVar("Labels", bound=Array | Tensor)


def masked(labels: Labels, masks: Iterable[Any]) -> Labels:
    """`labels` with -100 wherever a mask is 0. A negative label is ignored already, and stays."""
    result: Any = labels
    for mask in masks:
        if isinstance(result, np.ndarray):
            result = result.astype(np.int64, copy=False)
            result = np.where(np.asarray(mask != 0) | (result < 0), result, IGNORED)
        else:
            result = result.long()
            is_off = torch.as_tensor(mask, device=result.device) == 0
            result = result.masked_fill(is_off & (result >= 0), IGNORED)
    return result  # type: ignore[no-any-return]


def warn_if_none(labels: Tensor) -> None:
    """Say why a loss will be NaN. Labels on a device are not read, since that means waiting."""
    if labels.is_cpu and labels.numel() and labels.numpy().max() == IGNORED:
        warnings.warn(
            "Every label of a batch is -100, so its mean loss is NaN. Its documents have no token "
            "to learn from, or were cut before the first one. padding_report counts them.",
            stacklevel=2,
        )


def finish_padded(batch: Any, *, may_be_cut: bool) -> None:
    """Apply each loss mask of a collated batch to the labels that have its prefix."""
    if not isinstance(batch, MutableMapping):
        return
    for key, given in batch.items():
        if isinstance(given, dict):
            finish_padded(given, may_be_cut=may_be_cut)
        elif isinstance(key, str) and key.endswith("labels") and _are_ints(_data(given)):
            names = (key.removesuffix("labels") + name for name in LOSS_MASKS)
            masks = [
                _data(batch[name]) for name in names if _fits(batch.get(name), given, name, key)
            ]
            if masks:
                batch[key] = _with_data(given, masked(_data(given), masks))
            if masks or (may_be_cut and not _is_flat(given)):
                warn_if_none(_data(batch[key]))


def _fits(mask: Any, labels: Any, name: str, key: str) -> bool:
    """Whether `mask` has a value for each label. Labels of tokens raise if it has not."""
    if not isinstance(_data(mask), Tensor):
        return False
    fits = _data(mask).shape == _data(labels).shape
    if isinstance(labels, Ragged) and isinstance(mask, Ragged):
        fits = fits and all(map(torch.equal, labels.offsets, mask.offsets))
    if not fits and not _is_flat(labels):
        raise ValueError(
            f"Field {quote(name)} says which of {quote(key)} count, but it is {describe(mask)} and "
            f"they are {describe(labels)}. Give both a value for each token, or rename the mask."
        )
    return bool(fits)


def _data(column: Any) -> Any:
    if isinstance(column, Ragged):
        return column._values
    return column.data if isinstance(column, Padded) else column


def _with_data(column: Any, data: Tensor) -> Any:
    if isinstance(column, Padded):
        column = copy.copy(column)
        column.data = data
        return column
    return column.with_values(data) if isinstance(column, Ragged) else data


def _are_ints(data: Any) -> bool:
    return isinstance(data, Tensor) and not data.is_floating_point()


def _is_flat(labels: Any) -> bool:
    """Whether they may be one for each row, rather than for each token."""
    return bool((labels.data if isinstance(labels, Padded) else labels).ndim <= 1)

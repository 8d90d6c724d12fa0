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
from ..errors import quote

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
    """Apply each loss mask of a padded batch to the labels that have its prefix."""
    if not isinstance(batch, MutableMapping):
        return
    for key, given in batch.items():
        if isinstance(given, dict):
            finish_padded(given, may_be_cut=may_be_cut)
        elif isinstance(key, str) and key.endswith("labels") and _are_token_labels(_data(given)):
            labels, prefix = _data(given), key.removesuffix("labels")
            found = {prefix + name: _data(batch.get(prefix + name)) for name in LOSS_MASKS}
            masks = {name: mask for name, mask in found.items() if isinstance(mask, Tensor)}
            for name, mask in masks.items():
                if mask.shape != labels.shape:
                    raise ValueError(
                        f"Field {quote(name)} says which of {quote(key)} count, but it is padded "
                        f"to {tuple(mask.shape)} and they to {tuple(labels.shape)}. Give both a "
                        "value for each token, or rename the mask."
                    )
            labels = masked(labels, masks.values())
            if isinstance(given, Padded):
                batch[key] = copy.copy(given)
                batch[key].data = labels
            else:
                batch[key] = labels
            if masks or may_be_cut:
                warn_if_none(labels)


def _data(value: Any) -> Any:
    return value.data if isinstance(value, Padded) else value


def _are_token_labels(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 1 and not value.is_floating_point()

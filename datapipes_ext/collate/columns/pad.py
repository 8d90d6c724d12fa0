"""Padding values that have been packed: on the CPU, with Triton, or with torch ops."""

import functools
import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ...containers.dtypes import Array, Number
from ...containers.placement import move
from ...containers.runs import (
    as_words,
    padded_shape,
    padded_starts,
    place_runs,
    place_words,
    tracks_gradient,
    word_of,
)
from .plan import Axis, ColumnPlan
from .values import Packed

# What a reader's `pad` gives: the padded tensor, the offsets of its ragged axes if the plan needs
# them, and its mask if the reader has made that too.
Written: TypeAlias = tuple[Tensor, Any, Tensor | None]


def pad_packed(packed: Packed, plan: ColumnPlan, width: int = 0) -> Written:
    """`width` is that of the column's vectors, if rows may all lack theirs."""
    values, offsets = packed.values, packed.offsets
    if not offsets:
        return values, offsets, None
    longest, dense = list(padded_shape(offsets)), values.shape[1:]
    if width:
        longest[plan.field.depth + 1] = min(width, plan.axes[plan.field.depth].limit)
    shape = plan.fit(longest, dense)
    if not plan.joins:
        return place(packed, plan, plan.axes, shape)
    shape = (offsets[0].item(-1), *shape[2:])
    plan.check_size(longest, (*shape, *dense))
    if len(offsets) == 1:
        return values, offsets, None
    data, _, mask = place(Packed(values, offsets[1:]), plan, plan.axes[1:], shape)
    return data, offsets, mask


def place(
    packed: Packed,
    plan: ColumnPlan,
    axes: Sequence[Axis],
    shape: tuple[int, ...],
    starts: Array | None = None,
    uncut: Sequence[Tensor] = (),
) -> Written:
    """Pad to `shape`.

    If the values still hold what was cut, `starts` are those of the innermost rows, and `uncut` are
    the offsets that lie beside the values.
    """
    values, offsets = packed.values, packed.offsets
    padding = plan.fill("padding")
    if suits_triton(values):
        stored = uncut or [*map(torch.from_numpy, offsets)]
        data, mask = _pad_with_triton(values, stored, axes, shape, padding, plan.masks)
        return data, offsets, mask
    targets = targets_of(offsets, shape, axes)
    return place_runs(values, starts, offsets[-1], targets, shape, padding), offsets, None


def targets_of(offsets: list[Array], shape: tuple[int, ...], axes: Sequence[Axis]) -> Array | None:
    """The cell at which each innermost row starts, or None if they are evenly spaced."""
    if len(offsets) == 1 and not axes[0].left:
        return None
    return padded_starts(offsets, shape, sides_of(axes))


def sides_of(axes: Sequence[Axis]) -> tuple[Any, ...]:
    sides = ["left" if axis.left else None for axis in axes]
    while sides and sides[-1] is None:
        sides.pop()
    return tuple(sides)


def mask_of(offsets: list[Array], shape: tuple[int, ...], axes: Sequence[Axis]) -> Tensor:
    # Every row copies its cells from the same run of true values.
    mask = np.frombuffer(bytearray(b"\1") * shape[-1], np.uint8)
    if offsets:
        starts = np.zeros(len(offsets[-1]) - 1, np.int64)
        mask = place_words(mask, starts, offsets[-1], targets_of(offsets, shape, axes), shape, 0)
    return torch.from_numpy(mask.view(np.bool_))


def suits_triton(values: Tensor) -> bool:
    return values.is_cuda and not tracks_gradient(values) and _triton_works(values.device)


@functools.cache
def _triton_works(device: torch.device) -> bool:
    if importlib.util.find_spec("triton") is None:
        return False
    # Only a launch shows whether this Triton is new enough, and has a compiler and a GPU it knows.
    try:
        values = torch.zeros(1, dtype=torch.int64, device=device)
        _pad_with_triton(values, [torch.arange(2, device="cpu")], [Axis()], (1, 1), 0, False)
    except Exception as error:
        warnings.warn(
            f"Padding on {device} uses torch ops, as Triton failed: {error}", stacklevel=2
        )
        return False
    return True


def _pad_with_triton(
    values: Tensor,
    stored: Sequence[Tensor],
    axes: Sequence[Axis],
    shape: tuple[int, ...],
    padding: Number,
    masks: bool,
) -> tuple[Tensor, Tensor | None]:
    from ...kernels import triton_pad

    rules = [
        triton_pad.Axis(move(offsets, values.device), size, axis.limit, axis.tail, axis.left)
        for offsets, size, axis in zip(stored, shape[1:], axes, strict=False)
    ]
    words = as_words(values.detach().contiguous())
    out = words.new_empty(shape + words.shape[1:])
    mask = words.new_empty(shape, dtype=torch.bool) if masks else None
    triton_pad.pad(words, rules, word_of(padding, values.dtype), out, mask)
    return out.view(values.dtype), mask

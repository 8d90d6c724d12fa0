"""The Triton kernel that pads packed values, at any depth, in one launch.

Each output word finds its own source: it splits its position into an index for each axis, and
follows the offsets down from the batch axis. So every word is written once, reads and writes
are contiguous within a row, and the host needs nothing from the device.
"""

import contextlib
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
# Indices are 32-bit below this, since 64-bit division is several times slower on a GPU.
NARROW_LIMIT = 2**31 - BLOCK


class Axis(NamedTuple):
    offsets: Tensor
    size: int  # once padded
    limit: int  # longer rows are cut
    tail: bool
    left: bool


def _opaque(value: int) -> int:
    """Encode a count as an odd 64-bit number.

    Triton compiles again when an int is 1, is a multiple of 16 or changes width, and tuples
    cannot opt out of that. Encoded, every batch shape looks alike to it.
    """
    return (1 << 62) | (value << 1) | 1


@triton.jit  # type: ignore[untyped-decorator]
def _decode(value, INDEX: tl.constexpr):  # type: ignore[no-untyped-def]
    return ((value << 2) >> 3).to(INDEX)


@triton.jit  # type: ignore[untyped-decorator]
def pad_kernel(  # type: ignore[no-untyped-def]
    values,
    out,
    mask,
    offsets,
    axes,
    counts,
    fill,
    DEPTH: tl.constexpr,
    INDEX: tl.constexpr,
    HAS_MASK: tl.constexpr,
    DENSE: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    word = tl.program_id(0).to(INDEX) * BLOCK + tl.arange(0, BLOCK)
    inside = word < _decode(counts[0], INDEX)
    cell = word
    if DENSE:
        width = _decode(counts[1], INDEX)
        cell = word // width
    stride = _decode(counts[2], INDEX)
    item = cell // stride
    rest = cell - item * stride
    real = inside
    for axis in tl.static_range(DEPTH):
        size = _decode(axes[4 * axis], INDEX)
        limit = _decode(axes[4 * axis + 1], INDEX)
        flags = _decode(axes[4 * axis + 2], INDEX)
        index = rest
        if axis < DEPTH - 1:
            stride = stride // size
            index = rest // stride
            rest -= index * stride
        start = tl.load(offsets[axis] + item, mask=real, other=0).to(INDEX)
        stop = tl.load(offsets[axis] + item + 1, mask=real, other=0).to(INDEX)
        length = tl.minimum(stop - start, limit)
        index -= tl.where((flags & 1) != 0, size - length, 0)
        item = tl.where((flags & 2) != 0, stop - length, start) + index
        real &= (index >= 0) & (index < length)
        # Offsets that were edited on the device must not lead outside a buffer.
        real &= (item >= 0) & (item < _decode(axes[4 * axis + 3], INDEX))
    source = item
    first = inside
    if DENSE:
        source = item * width + (word - cell * width)
        first = inside & (word == cell * width)
    padding = (_decode(fill[0], tl.int64) << 32) | _decode(fill[1], tl.int64)
    if PAIRS:
        imaginary = (_decode(fill[2], tl.int64) << 32) | _decode(fill[3], tl.int64)
        padding = tl.where((word & 1) != 0, imaginary, padding)
    found = tl.load(values + source, mask=real, other=0)
    tl.store(out + word, tl.where(real, found, padding.to(found.dtype)), mask=inside)
    if HAS_MASK:
        tl.store(mask + cell, real.to(tl.uint8), mask=first)


def arguments(
    values: Tensor, axes: Sequence[Axis], fill: Any, out: Tensor, mask: Tensor | None
) -> dict[str, Any]:
    pairs = values.is_complex()
    if pairs:  # 16-byte elements travel as two words
        values, out = (torch.view_as_real(tensor).view(torch.int64) for tensor in (values, out))
        fills = struct.unpack("2q", struct.pack("2d", fill.real, fill.imag))
    else:
        fills = (fill, fill)
    width = math.prod(values.shape[1:])
    items = [*(len(axis.offsets) - 1 for axis in axes[1:]), len(values)]
    per_axis = [
        number
        for axis, count in zip(axes, items, strict=True)
        for number in (axis.size, min(axis.limit, axis.size), axis.left | axis.tail << 1, count)
    ]
    counts = (out.numel(), width, math.prod(axis.size for axis in axes))
    narrow = max(out.numel(), values.numel(), *items) < NARROW_LIMIT
    return {
        "values": values,
        "out": out,
        "mask": out if mask is None else mask.view(torch.uint8),
        "offsets": tuple(axis.offsets for axis in axes),
        "axes": tuple(map(_opaque, per_axis)),
        "counts": tuple(map(_opaque, counts)),
        "fill": tuple(_opaque(word >> shift & 0xFFFFFFFF) for word in fills for shift in (32, 0)),
        "DEPTH": len(axes),
        "INDEX": tl.int32 if narrow else tl.int64,
        "HAS_MASK": mask is not None,
        "DENSE": values.ndim > 1,
        "PAIRS": pairs,
        "BLOCK": BLOCK,
    }


def pad(values: Tensor, axes: Sequence[Axis], fill: Any, out: Tensor, mask: Tensor | None) -> None:
    """Write `out`, and `mask` if given. `values` and `out` are contiguous tensors of words."""
    if not out.numel():
        if mask is not None and mask.numel():  # a dense axis of size 0: pad a stand-in
            pad(values.new_empty(len(values)), axes, fill, values.new_empty(mask.shape), mask)
        return
    given = arguments(values, axes, fill, out, mask)
    with torch.cuda.device(out.device) if out.is_cuda else contextlib.nullcontext():
        pad_kernel[(triton.cdiv(given["out"].numel(), BLOCK),)](**given)

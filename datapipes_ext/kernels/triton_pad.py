"""The Triton kernel that pads packed values, with one launch for each ragged axis.

The output is a series of lines, each of which holds one row and its padding. For an outer axis the
kernel writes the numbers of the rows within, with -1 as padding, and those tell the next launch
which row each of its lines holds. Every word is written once, and the host needs nothing back.
"""

import itertools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# Of the sizes tried on an H100, this was the fastest over short and long rows.
TILE, _WARPS = 1024, 2  # the words that one program writes, and its warps
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Axis(NamedTuple):
    offsets: Tensor
    size: int  # once padded
    limit: int  # longer rows are cut
    tail: bool
    left: bool


# By default, Triton compiles again when a number is 1, or it or an address is a multiple of 16.
@triton.jit(do_not_specialize=range(15))  # type: ignore[untyped-decorator]
def pad_kernel(  # type: ignore[no-untyped-def]
    values,
    out,
    mask,
    rows,
    offsets,
    lines: tl.int64,
    items: tl.int64,
    size: tl.int64,
    width: tl.int64,
    limit: tl.int64,
    tail: tl.int32,
    left: tl.int32,
    even_fill: tl.int64,
    odd_fill: tl.int64,
    across: tl.int32,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    line = (tl.program_id(0) // across).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None]
    place = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    exists = line < lines
    row = tl.where(exists, line, -1) if rows is None else tl.load(rows + line, exists, -1)
    # Offsets that were edited on the device must not lead outside a buffer.
    start = tl.minimum(tl.maximum(tl.load(offsets + row, row >= 0, 0), 0), items)
    stop = tl.minimum(tl.maximum(tl.load(offsets + row + 1, row >= 0, 0), start), items)
    length = tl.minimum(stop - start, limit)
    begin = tl.where(left != 0, size - length, 0)
    end = begin + length
    source = (tl.where(tail != 0, stop - length, start) - begin) * width + place
    real = (place >= begin * width) & (place < end * width)
    if values is None:
        found = tl.where(real, source, -1)
    else:
        fill = tl.where((place & 1) != 0, odd_fill, even_fill).to(values.dtype.element_ty)
        found = tl.load(values + source, real, fill)
    tl.store(out + line * size * width + place, found, exists & (place < size * width))
    if mask is not None:
        is_real = (place >= begin) & (place < end)
        tl.store(mask + line * size + place, is_real, exists & (place < size))


def pad(values: Tensor, axes: Sequence[Axis], fill: Any, out: Tensor, mask: Tensor | None) -> None:
    """Write `out`, and `mask` if given. `values` and `out` are contiguous tensors of words."""
    if values.is_complex():
        pattern = struct.pack("2d", fill.real, fill.imag)
    else:
        word = (fill % (1 << 8 * values.itemsize)).to_bytes(values.itemsize, "little")
        pattern = word * (16 // values.itemsize)
    # Copy each value in the widest words that divide it.
    nbytes = math.prod(values.shape[1:]) * values.itemsize
    itemsize = math.gcd(8, nbytes, values.data_ptr())
    source, target = (triton.reinterpret(each, _WORDS[itemsize]) for each in (values, out))
    with torch.cuda.device(out.get_device()):
        lines, rows = len(out), None
        for axis, inner in itertools.pairwise(axes):
            numbers = out.new_empty(lines * axis.size, dtype=torch.int64)
            _launch(None, numbers, None, rows, axis, lines, len(inner.offsets) - 1, 1, (0, 0))
            lines, rows = len(numbers), numbers
        width, fills = nbytes // itemsize, struct.unpack("2q", pattern)
        _launch(source, target, mask, rows, axes[-1], lines, len(values), width, fills)


def _launch(
    values: Any,
    out: Any,
    mask: Tensor | None,
    rows: Tensor | None,
    axis: Axis,
    lines: int,
    items: int,
    width: int,
    fills: tuple[int, ...],
) -> None:
    span = axis.size * max(width, 1)  # values of no width still have a mask
    if not lines * span:
        return
    columns = min(max(8, 1 << (span - 1).bit_length()), TILE)  # each is compiled on first use
    across, down = -(-span // columns), -(-lines * columns // TILE)
    rule = min(axis.limit, axis.size), int(axis.tail), int(axis.left)
    pad_kernel[(across * down,)](
        *(values, out, mask, rows, axis.offsets),
        *(lines, items, axis.size, width, *rule, *fills, across),
        LINES=TILE // columns,
        COLUMNS=columns,
        num_warps=_WARPS,
        enable_fp_fusion=False,  # there are no floats, and Triton 3.9 warns if this is left open
    )

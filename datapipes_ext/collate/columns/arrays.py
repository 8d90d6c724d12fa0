"""Rows that are tensors or NumPy arrays, or lists of them. An array may be ragged on any axis."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ...containers import dtypes, runs
from ...containers.dtypes import Array
from ...kernels import lists
from ..inputs.fields import PLAIN, Misfit
from ..options import SIZES
from . import levels
from .mixed import check_leaf_types, on_one_device
from .pad import Written, pad_packed, place, sides_of
from .plan import Axis, ColumnPlan, unplaced
from .values import Group, Packed, settle

# From this many elements on, a call for each block costs less than a second copy of it.
_LARGE_BLOCK = 10_000
# Up to this many short blocks, joining them with their gaps costs less than a second pass.
# Each tensor that is joined costs several times what an array does.
_FEW_BLOCKS, _FEW_TENSORS, _LONGEST_GAP = 48, 24, 512
# From this size on, NumPy asks for huge pages, which saves more than a quicker join does.
_HUGE_BYTES = 4 << 20
_dtype_of = operator.attrgetter("dtype")

# The arrays of a column, once cut. The first axis of each is ragged, and maybe later ones.
Blocks: TypeAlias = tuple[
    list[Any],  # all of them, with None or an empty list for some of those that are empty
    list[Any],  # those whose first axis is not empty
    list[Array],  # the offsets of the lists, and then of the ragged axes of the arrays
    tuple[int, ...],  # the number of rows, and the longest length on each of those axes
    tuple[int, ...],  # the sizes of the other axes
]


def prepare(plan: ColumnPlan) -> tuple[Any, ...]:
    """What `measure_blocks` is to check of each block."""
    kind, _, rank, dtype = plan.field
    if kind not in (Tensor, np.ndarray):
        return None, None, rank, None
    if kind is Tensor and dtypes.category(dtype) <= dtypes.INTEGER:
        dtype = None  # if torch.cat promotes to this dtype, it changes no value
    return kind, dtype, rank, Tensor.numel if kind is Tensor and rank == 1 else None


def measure(rows: list[Any], plan: ColumnPlan) -> Blocks:
    depth = plan.field.depth
    blocks, offsets, longest = _listed_blocks(rows, plan) if depth else (rows, [], (len(rows),))
    ends = np.empty(len(blocks) + 1, np.int64)
    found = lists.measure_blocks(blocks, ends, *plan.prepared)
    if found is None:
        raise Misfit
    filled, sizes, ragged = found
    if ragged == 2 == len(sizes) and not depth:
        _refuse_single_size(filled, sizes, plan)
    if plan.cuts and any(s > axis.limit for s, axis in zip(sizes, plan.axes[depth:], strict=True)):
        blocks = _cut(blocks, ends, sizes, plan.axes[depth:])
        filled, sizes, cut_ragged = lists.measure_blocks(blocks, ends, *plan.prepared)  # type: ignore[misc]
        ragged = max(ragged, cut_ragged)
    if plan.ragged > ragged + depth:
        ragged = plan.ragged - depth
    if sizes[-1] < 0:
        sizes = _sizes_of_empties(blocks, sizes, ragged, plan)
    offsets.append(ends)
    longest += tuple(sizes[:ragged])
    if ragged > 1:
        offsets += _inner_offsets(filled, ragged, longest, plan)
    return blocks, filled, offsets, longest, tuple(sizes[ragged:])


def _listed_blocks(
    rows: list[Any], plan: ColumnPlan
) -> tuple[list[Any], list[Array], tuple[int, ...]]:
    walk = levels.measure(rows, plan)
    if walk.count > 1 << 20 and plan.pads and not plan.joins:
        first: Any = rows
        while type(first) is list and first:
            first = first[0]
        # Lists that share their arrays can stand for far more than they occupy.
        if type(first) in PLAIN and not plan.cuts:
            plan.fit(walk.shape + tuple(np.shape(first)))
    return *levels.items_of(walk, plan), walk.shape


def _refuse_single_size(filled: list[Any], sizes: list[int], plan: ColumnPlan) -> None:
    names = [] if plan.joins else unplaced(plan.options, (*SIZES, "counts"))
    if names and all(block.shape[0] == sizes[0] for block in filled):
        raise ValueError(
            f"{names[0]}={getattr(plan.options, names[0])!r} would apply to the first axis of the "
            f"arrays of {plan.place}, which is {sizes[0]} in all of them, while the second axis "
            "is the one that differs. Say which axis is ragged: ragged_axes=(-1,) for "
            "[channels, time]."
        )


def _cut(blocks: list[Any], ends: Array, sizes: list[int], axes: Sequence[Axis]) -> list[Any]:
    lengths, cut = runs.lengths_of(ends), list(blocks)
    kept: Any = axes[0].kept
    chosen = lengths > axes[0].limit
    if any(size > axis.limit for size, axis in zip(sizes[1:], axes[1:], strict=True)):
        kept, chosen = tuple(axis.kept for axis in axes), lengths
    for index in np.flatnonzero(chosen).tolist():
        cut[index] = cut[index][kept]
    return cut


def _sizes_of_empties(
    blocks: list[Any], sizes: list[int], ragged: int, plan: ColumnPlan
) -> list[int]:
    """Complete the sizes of axes within empty ones, from the arrays or else from `example`."""
    example = plan.options.example
    shapes = [block.shape for block in blocks if getattr(block, "ndim", 0) == len(sizes)]
    if not shapes and example and len(example.dense) == len(sizes) - 1:
        shapes = [(0, *example.dense)]
    unseen = [max((shape[axis] for shape in shapes), default=0) for axis in range(len(sizes))]
    return [
        size if size >= 0 else unseen[axis] * (axis >= ragged) for axis, size in enumerate(sizes)
    ]


def _inner_offsets(
    filled: list[Any], ragged: int, longest: tuple[int, ...], plan: ColumnPlan
) -> list[Array]:
    shapes = np.array([block.shape[:ragged] for block in filled], np.int64).reshape(-1, ragged)
    rows, offsets = shapes[:, 0], []
    for axis in range(1, ragged):
        if rows.sum() > plan.max_objects:
            raise plan.too_large(longest, f"to keep track of over {plan.max_objects:,} items")
        offsets.append(runs.offsets_of(shapes[:, axis].repeat(rows)))
        rows = rows * shapes[:, axis]
    return offsets


def pack(rows: list[Any], plan: ColumnPlan) -> Packed:
    _, _, offsets, longest, dense = blocks = measure(rows, plan)
    plan.check_size(longest, (offsets[-1].item(-1), *dense))
    return _join(blocks, plan)


def pad(rows: list[Any], plan: ColumnPlan) -> Written:
    if plan.joins:
        return pad_packed(pack(rows, plan), plan)
    if plan.field.rank > 1 and (stacked := _stacked(rows, plan)) is not None:
        return stacked, None, None
    every, filled, offsets, shape, dense = blocks = measure(rows, plan)
    cells, width = math.prod(shape), math.prod(dense)
    if plan.resizes or cells * width > plan.max_cells:
        shape = plan.fit(shape, dense)
        cells = math.prod(shape)
    if not dense and _are_few_and_short(filled, shape, plan):
        return _pad_few(every, offsets[0], shape, plan), offsets, None
    count = offsets[-1].item(-1)
    is_full = count == cells
    are_large = count * width >= _LARGE_BLOCK * len(every)
    if are_large and filled and not is_full and _can_copy_bytes(filled, plan):
        return _pad_large(blocks, shape, plan), offsets, None
    packed = _join(blocks, plan)
    if is_full:
        plan.fill("padding")  # a bad one is refused in every batch alike
        return packed.values.view(*shape, *dense), offsets, None
    return place(packed, plan, plan.axes, shape)


def _stacked(rows: list[Any], plan: ColumnPlan) -> Tensor | None:
    """Tensors that all have one shape, as images often do. Torch compares shapes far sooner."""
    kind, depth, _, dtype = plan.field
    if kind is not Tensor or depth or dtype is not plan.dtype:
        return None
    if plan.cuts or plan.resizes or plan.masks or plan.needs_offsets:
        return None
    try:
        shape = rows[0].shape
        if shape != rows[-1].shape or len(rows) * shape.numel() > plan.max_cells:
            return None
        stacked = torch.stack(rows) if {*map(_dtype_of, rows)} == {dtype} else None
    except (AttributeError, RuntimeError, TypeError):  # they differ after all
        return None
    if type(stacked) is not Tensor or stacked.layout is not torch.strided or stacked.is_meta:
        return None
    plan.fill("padding")  # a bad one is refused in every batch alike
    return stacked.contiguous()


def _join(blocks: Blocks, plan: ColumnPlan) -> Packed:
    _, filled, offsets, _, dense = blocks
    kind = plan.prepared[0]
    if kind is None or not filled:
        return _join_mixed(blocks, plan)
    if kind is not Tensor:
        values = _concatenate(filled, (offsets[-1].item(-1), *dense), plan)
    elif len(offsets) - plan.field.depth > 1:
        values = _cat([block.ravel() for block in filled], 1, plan.field.dtype)
        values = values.view(offsets[-1].item(-1), *dense)
    else:
        values = _cat(filled, len(dense) + 1, plan.field.dtype)
    if values.dtype is plan.dtype:
        return Packed(values, offsets)
    return settle(plan, [Group(values)], offsets)


def _join_mixed(blocks: Blocks, plan: ColumnPlan) -> Packed:
    """Join arrays of several types, dtypes or devices, some of which may be masked."""
    every, _, offsets, _, dense = blocks
    present = np.flatnonzero(runs.lengths_of(offsets[plan.field.depth])).tolist()
    arrays = {index: every[index] for index in present}
    # Empty arrays have no say, unless there are no others.
    if plan.field.rank > 1:
        arrays = {index: block for index, block in arrays.items() if 0 not in block.shape}
    arrays = arrays or {i: block for i, block in enumerate(every) if hasattr(block, "shape")}
    tensors = [block if type(block) is Tensor else _as_tensor(block) for block in arrays.values()]
    found = {(tensor.dtype, tensor.layout) for tensor in tensors}
    if any(layout is not torch.strided for _, layout in found):
        raise Misfit
    check_leaf_types({dtype for dtype, _ in found}, plan)
    tensors = on_one_device(tensors, list(arrays), plan, offsets[: plan.field.depth])
    count, width = offsets[-1].item(-1), math.prod(dense)
    if not count * width:
        # Taken from the arrays, these keep their device and their history for autograd.
        empties = [dtypes.cast(tensor.flatten(), plan.dtype) for tensor in tensors]
        values = torch.cat(empties or [torch.empty(0, dtype=plan.dtype, device="cpu")])
        return Packed(values.view(count, *dense), offsets)
    if len(offsets) - plan.field.depth > 1:
        tensors = [tensor.reshape(-1, *dense) for tensor in tensors]
    groups, start = [], 0
    for _, alike in itertools.groupby(tensors, _dtype_of):
        values = torch.cat(list(alike))
        groups.append(Group(values, range(start, start := start + len(values))))
    nulls = None
    if any(issubclass(cls, np.ma.MaskedArray) for cls in set(map(type, arrays.values()))):
        masks = [np.ma.getmask(block) | np.zeros(block.shape, bool) for block in arrays.values()]
        nulls = torch.from_numpy(np.concatenate(masks, axis=None).reshape(count, *dense))
    return settle(plan, groups, offsets, nulls)


def _as_tensor(block: Any) -> Tensor:
    if isinstance(block, Tensor):
        return block
    if not (isinstance(block, np.ndarray) and dtypes.is_numeric(block.dtype)):
        raise Misfit
    return dtypes.from_numpy(np.ma.filled(block, 0))


def _are_few_and_short(filled: list[Any], shape: tuple[int, ...], plan: ColumnPlan) -> bool:
    is_simple = len(shape) == 2 and len(filled) > 0 and not plan.axes[0].left
    if not is_simple or shape[0] > _FEW_BLOCKS or shape[1] > _LONGEST_GAP:
        return False
    if plan.prepared[0] is Tensor:
        return shape[0] <= _FEW_TENSORS and plan.dtype is plan.field.dtype and filled[0].is_cpu
    return plan.prepared[0] is np.ndarray and dtypes.FROM_NUMPY[plan.field.dtype] is plan.dtype


def _pad_few(blocks: list[Any], offsets: Array, shape: tuple[int, ...], plan: ColumnPlan) -> Tensor:
    dtype, kind = plan.dtype, plan.prepared[0]
    gaps = _gaps(runs.word_of(plan.fill("padding"), dtype), dtype, kind)
    parts = lists.with_gaps(blocks, offsets, shape[1], gaps)
    if kind is Tensor:
        return _cat(parts, 1, dtype).view(*shape)
    return _concatenate(parts, shape, plan)


@functools.lru_cache(maxsize=16)
def _gaps(word: Any, dtype: torch.dtype, kind: type) -> list[Any]:
    """A run of padding of each length."""
    words = runs.empty_words((_LONGEST_GAP,), dtype)
    words.fill(word)
    gaps = [runs.from_words(words[:length], dtype) for length in range(_LONGEST_GAP + 1)]
    return gaps if kind is Tensor else [gap.numpy() for gap in gaps]


def _concatenate(arrays: list[Any], shape: tuple[int, ...], plan: ColumnPlan) -> Tensor:
    """Join the elements of arrays, which have the dtype of the field."""
    dtype = dtypes.without_alias(plan.field.dtype)
    if 0 < math.prod(shape) * dtype.itemsize < _HUGE_BYTES:
        try:
            return torch.from_numpy(np.ndarray(shape, dtype, bytearray().join(arrays)))
        except TypeError:  # one is not contiguous
            pass
    axis = 0 if arrays[0].ndim == len(shape) else None
    return dtypes.from_numpy(np.concatenate(arrays, axis).reshape(shape))


def _cat(tensors: list[Tensor], rank: int, dtype: torch.dtype) -> Tensor:
    """Join tensors. That shows what would be slow to ask of each: its device, layout and rank."""
    try:
        values = torch.cat(tensors)
    except RuntimeError:
        raise Misfit from None
    is_dense = values.layout is torch.strided and not values.is_meta
    if values.dtype is not dtype or values.ndim != rank or not is_dense:
        raise Misfit
    return values


def _can_copy_bytes(filled: list[Any], plan: ColumnPlan) -> bool:
    kind, _, rank, _ = plan.prepared
    if kind is None or plan.field.leaf_types != {plan.dtype}:
        return False
    return kind is np.ndarray or all(
        (block.dtype, block.ndim, block.layout) == (plan.dtype, rank, torch.strided)
        and runs.suits_compiled_loop(block)
        for block in filled
    )


def _pad_large(blocks: Blocks, shape: tuple[int, ...], plan: ColumnPlan) -> Tensor:
    """Copy large CPU blocks straight to their places, writing each byte once."""
    depth, (_, filled, offsets, _, dense) = plan.field.depth, blocks
    out = runs.empty_words(shape + dense, plan.dtype)
    cells = out.reshape(-1, *out.shape[depth + 1 :])
    slots = np.flatnonzero(runs.lengths_of(offsets[depth]))
    if depth:
        outer = offsets[:depth]
        slots = runs.expand(runs.padded_starts(outer, shape, sides_of(plan.axes)), outer[-1])[slots]
    fill = runs.word_of(plan.fill("padding"), plan.dtype)
    unused = np.ones(len(cells), np.bool_)
    unused[slots] = False
    cells[unused] = fill
    left = [axis.left for axis in plan.axes[depth : len(offsets)]]
    pairs = list(zip(slots.tolist(), filled, strict=True))

    def write(first: int, last: int) -> bool:
        for slot, block in pairs[first:last]:
            _write_block(cells[slot], block, left, fill)
        return True

    runs.in_parallel(write, (), len(pairs), out.nbytes)
    return runs.from_words(out, plan.dtype)


def _write_block(cell: Array, block: Any, left: Sequence[bool], fill: Any) -> None:
    block = runs.host_words(block) if isinstance(block, Tensor) else block.view(cell.dtype)
    if not block.size:
        cell[...] = fill
        return
    inside: tuple[slice, ...] = ()
    for size, length, on_left in zip(cell.shape, block.shape, left, strict=False):
        if length < size:
            cell[(*inside, slice(size - length) if on_left else slice(length, None))] = fill
        inside += (slice(size - length, None) if on_left else slice(length),)
    cell[inside] = block

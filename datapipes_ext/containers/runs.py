"""Moving runs of values: the compiled loop on the CPU, and torch ops for all else.

Padding, packing, gathering rows and building masks are all this one operation.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compat import is_transforming
from ..kernels import buffers
from ..kernels.gather import Chunks, Runs
from .dtypes import TO_NUMPY, Array, Number, constant
from .placement import move

# Copies need only the size of an element, so one loop for each size serves every dtype.
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_INDEXED_DTYPES = frozenset(TO_NUMPY) - {torch.uint16, torch.uint32, torch.uint64} | {
    torch.bfloat16
}
_BYTES_PER_THREAD = 2 << 20
UNLIMITED = 2**63 - 1


def corrupt_offsets() -> ValueError:
    return ValueError(
        "Offsets must start at 0, never decrease, and end at the size of the next axis."
    )


def offsets_of(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, out=offsets[1:])
    return offsets


def even_offsets(rows: int, length: int) -> Array:
    return np.arange(rows + 1, dtype=np.int64) * length


def lengths_of(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]


def indices_of(item: int, offsets: Sequence[Array]) -> list[int]:
    """The index on each axis of the item that has this flat position."""
    indices = []
    for axis in reversed(offsets):
        row = int(np.searchsorted(axis, item, side="right")) - 1
        indices.append(item - int(axis[row]))
        item = row
    return [item, *reversed(indices)]


def expand(starts: Array, offsets: Array, scale: int = 1) -> Array:
    """The position of each item, times `scale`, given where its run starts."""
    positions = np.empty(offsets.item(-1), np.int64)
    if not buffers.expand_runs(starts, offsets, scale, positions):
        raise corrupt_offsets()
    return positions


def longest_length(offsets: Array) -> int:
    longest = buffers.longest_run(offsets, offsets.item(-1)) if len(offsets) else -1
    if longest < 0:
        raise corrupt_offsets()
    return longest


def padded_shape(axes: Sequence[Array]) -> tuple[int, ...]:
    """The number of rows, and the longest length on each of these one or more axes."""
    return len(axes[0]) - 1, *map(longest_length, axes)


def choose_runs(
    offsets: Array | Runs, chosen: Array, limit: int = UNLIMITED, tail: bool = False
) -> tuple[Array, Array, int]:
    """Where the chosen runs start, their new offsets and the longest length, once each is cut."""
    runs = offsets if isinstance(offsets, Runs) else Runs([offsets])
    starts, kept = np.empty(len(chosen), np.int64), np.empty(len(chosen) + 1, np.int64)
    longest = runs.choose(chosen, limit, tail, starts, kept)
    if longest < 0:
        raise corrupt_offsets()
    return starts, kept, longest


def choose_rows(
    axes: Sequence[Array | Runs], rows: Array, cuts: Sequence[tuple[Any, ...]] = ()
) -> tuple[Array, list[Array]]:
    """Where each innermost run of the chosen rows starts, and the new offsets of each axis.

    `cuts` has the limit of each axis, and whether its tail is kept.
    """
    starts = rows
    kept: list[Array] = []
    for axis, offsets in enumerate(axes):
        chosen = expand(starts, kept[-1]) if kept else rows
        starts, new, _ = choose_runs(offsets, chosen, *(cuts[axis][:2] if cuts else ()))
        kept.append(new)
    return starts, kept


def padded_starts(axes: Sequence[Array], shape: Sequence[int], side: Sequence[str | None]) -> Array:
    """The cell at which each row of the last axis starts, in a padded tensor of this shape."""
    step = shape[1]
    starts = (
        np.arange(0, shape[0] * step, step, dtype=np.int64)
        if step
        else np.zeros(shape[0], np.int64)
    )
    for axis, offsets in enumerate(axes):
        if axis:
            starts = expand(starts, axes[axis - 1], shape[axis + 1])
        if axis < len(side) and side[axis] == "left":
            starts += shape[axis + 1] - lengths_of(offsets)
    return starts


def as_words(values: Tensor) -> Tensor:
    if values.is_conj() or values.is_neg():
        values = values.resolve_conj().resolve_neg()
    word = _WORDS[values.itemsize]
    return values if values.dtype is word else values.view(word)


def from_words(words: Array, dtype: torch.dtype) -> Tensor:
    own = TO_NUMPY.get(dtype)
    if own is None:
        return torch.from_numpy(words).view(dtype)
    return torch.from_numpy(words if words.dtype is own else words.view(own))


def word_of(value: Number, dtype: torch.dtype) -> Any:
    """The bits of `value`, so that padding never passes through another type."""
    return 0 if value == 0 and type(value) is int else _word_of(value, repr(value), dtype)


@functools.lru_cache(maxsize=256)
def _word_of(value: Number, _tells_zeros_apart: str, dtype: torch.dtype) -> Any:
    return as_words(constant(value, dtype)).item()


def word_type(itemsize: int) -> np.dtype[Any]:
    return TO_NUMPY[_WORDS[itemsize]]


def empty_words(shape: tuple[int, ...], dtype: torch.dtype) -> Array:
    # NumPy allocates sooner than torch, and asks for huge pages, which spares most page faults.
    return np.empty(shape, word_type(dtype.itemsize))


def allocate(
    shape: tuple[int, ...], dtype: np.dtype[Any], fill: Any, real: int
) -> tuple[Array, Any]:
    """An array for `real` values and padding, and the padding still to be written, or None."""
    # Zeroed memory comes from the fastest fill there is, or free with fresh pages.
    if type(fill) is int and not fill and 2 * real < math.prod(shape):
        return np.zeros(shape, dtype), None
    return np.empty(shape, dtype), fill


def tracks_gradient(values: Tensor) -> bool:
    if values.requires_grad and torch.is_grad_enabled():
        return True
    # Forward mode and torch.func leave no mark that is as quick to test.
    return is_transforming()


def suits_compiled_loop(values: Tensor) -> bool:
    return values.is_cpu and not tracks_gradient(values)


def host_words(values: Tensor) -> Array:
    array = host_array(values)  # NumPy changes the type of a view sooner than torch does
    word = word_type(array.itemsize)
    return array if array.dtype is word else array.view(word)


def host_array(values: Tensor) -> Array:
    """A view of `values` in their own dtype, or as words if NumPy lacks that."""
    if values.dtype not in TO_NUMPY:
        return as_words(values.detach()).numpy()
    is_plain = not (values.requires_grad or values.is_neg() or values.is_conj())
    return values.numpy() if is_plain else values.numpy(force=True)


def in_parallel(
    work: Callable[..., bool], arguments: tuple[Any, ...], count: int, nbytes: int
) -> bool:
    """Whether ``work(*arguments, first, last)`` succeeds on all parts of ``range(count)``."""
    if nbytes < 2 * _BYTES_PER_THREAD:
        return work(*arguments, 0, count)
    threads = max(1, min(torch.get_num_threads(), nbytes // _BYTES_PER_THREAD, count))
    own, *others = itertools.pairwise(count * part // threads for part in range(threads + 1))
    # A pool that outlived the call would not survive the fork of a DataLoader worker.
    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(work, *arguments, *part) for part in others]
        return all([work(*arguments, *own), *(future.result() for future in futures)])


def place_runs(
    values: Tensor,
    starts: Array | None,
    offsets: Array,
    targets: Array | None,
    shape: tuple[int, ...],
    padding: Number = 0,
) -> Tensor:
    """A new tensor with run i of `values` at cell ``targets[i]``, and `padding` elsewhere.

    Cells are counted over `shape`, to which the trailing axes of `values` are added. Without
    `starts` the runs lie back to back, and without `targets` each starts a row of the result.
    """
    if not suits_compiled_loop(values):
        return _place_with_torch(values, starts, offsets, targets, shape, padding)
    dtype = values.dtype
    fill = word_of(padding, dtype)
    return from_words(place_words(host_words(values), starts, offsets, targets, shape, fill), dtype)


def place_words(
    source: Array,
    starts: Array | None,
    offsets: Array,
    targets: Array | None,
    shape: tuple[int, ...],
    fill: Any,
) -> Array:
    dense = source.shape[1:]
    width = math.prod(dense)
    out, fill = allocate(shape + dense, source.dtype, fill, offsets.item(-1) * width)
    arguments = source.ravel(), starts, offsets, out.ravel(), targets, width, fill
    if out.size and not in_parallel(buffers.copy_runs, arguments, len(offsets) - 1, out.nbytes):
        raise corrupt_offsets()
    return out


def place_chunks(
    source: Chunks,
    starts: Array,
    offsets: Array,
    targets: Array | None,
    shape: tuple[int, ...],
    fill: Any = None,
) -> Array:
    """`place_words` for an array in pieces. With no gaps to fill, `fill` may be None."""
    word = word_type(source.dtype.itemsize)
    if len(source.arrays) == 1:
        out = place_words(source.arrays[0].view(word), starts, offsets, targets, shape, fill)
        return out.view(source.dtype)
    targets = padded_starts([offsets], shape, ()) if targets is None else targets
    out, fill = allocate(shape + source.dense, word, fill, real=0)
    if fill is not None:
        out.fill(fill)
    if not source.copy(starts, offsets, targets, out.reshape(-1).view(np.uint8)):
        raise corrupt_offsets()
    return out.view(source.dtype)


def gather_runs(values: Tensor, starts: Array, offsets: Array) -> Tensor:
    """The runs of `values`, back to back."""
    total = offsets.item(-1)
    if not suits_compiled_loop(values):
        return select_items(values, _expand_on(values.device, starts, offsets))
    return place_runs(values, starts, offsets, offsets, (total,))


def _expand_on(device: torch.device, starts: Array, offsets: Array) -> Tensor:
    """`expand`, on a device. Only a number for each run is sent to it, and nothing waits."""
    if device.type == "cpu":
        return torch.from_numpy(expand(starts, offsets))
    total = offsets.item(-1)
    shifts, lengths = move(
        torch.from_numpy(np.stack([starts - offsets[:-1], lengths_of(offsets)])), device
    )
    firsts: Tensor = shifts.repeat_interleave(lengths, output_size=total)
    return firsts + torch.arange(total, device=device)


def take(values: Tensor, positions: Array) -> Tensor:
    if suits_compiled_loop(values) and values.is_contiguous():
        return from_words(host_words(values).take(positions, 0), values.dtype)
    return select_items(values, move(torch.from_numpy(positions), values.device))


def select_items(values: Tensor, index: Tensor) -> Tensor:
    """`index_select` on the first axis, for the dtypes that torch cannot index too."""
    if values.dtype in _INDEXED_DTYPES or tracks_gradient(values):
        return values.index_select(0, index)
    return as_words(values.detach()).index_select(0, index).view(values.dtype)


def filled(values: Tensor, nulls: Tensor, fill: Number) -> Tensor:
    """A copy of `values` with `fill`, which their dtype holds, wherever `nulls` is true."""
    dtype = values.dtype
    if tracks_gradient(values):
        return values.masked_fill(move(nulls, values.device), constant(fill, dtype).item())
    if not values.is_cpu:  # as words, since masked_fill lacks some dtypes
        words = as_words(values.detach())
        return words.masked_fill(move(nulls, values.device), word_of(fill, dtype)).view(dtype)
    array = host_words(values).copy()
    np.putmask(array, nulls.numpy(), word_of(fill, dtype))
    return from_words(array, dtype)


def _place_with_torch(
    values: Tensor,
    starts: Array | None,
    offsets: Array,
    targets: Array | None,
    shape: tuple[int, ...],
    padding: Number,
) -> Tensor:
    if starts is None:
        starts = offsets[:-1]
    if targets is None:
        targets = np.arange(len(starts), dtype=np.int64) * shape[-1]
    if len(values) != offsets[-1] or not np.array_equal(starts, offsets[:-1]):
        values = gather_runs(values, starts, offsets)
    dtype, trailing = values.dtype, values.shape[1:]
    if tracks_gradient(values):
        fill = constant(padding, dtype).item()
    else:
        values, fill = as_words(values.detach()), word_of(padding, dtype)
    index = _expand_on(values.device, targets[: len(starts)], offsets)
    out = values.new_full((math.prod(shape), *trailing), fill).index_put_((index,), values)
    return (out if out.dtype is dtype else out.view(dtype)).view(*shape, *trailing)

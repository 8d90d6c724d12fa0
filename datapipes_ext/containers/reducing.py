"""Sums, means and maxima of the runs on the last axis of some offsets. Nulls are left out."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..compat import assert_on_device
from ..errors import describe
from ..kernels import reductions
from .dtypes import FLOAT, TO_NUMPY, Number, as_number, category, holds
from .offsets import Offsets
from .runs import corrupt_offsets, host_array, lengths_of, longest_length, suits_compiled_loop

_FLOATS = (torch.float32, torch.float64)
_LOOP_DTYPES = (*_FLOATS, torch.int64, torch.int32, torch.uint8)


def sums(values: Tensor, offsets: Offsets, nulls: Tensor | None) -> Tensor:
    dtype = values.dtype if category(values.dtype) >= FLOAT else torch.int64
    return _sums(values, offsets, nulls, dtype).to(dtype)


def means(values: Tensor, offsets: Offsets, nulls: Tensor | None, empty: Number | None) -> Tensor:
    dtype = wide = values.dtype
    if nulls is None and dtype in _FLOATS and _suits_loop(values):
        results, empties = _run_loop(reductions.sum_floats, values, offsets, dtype, True)
        if empty is None and not empties:
            return results
        return _where_filled(results, offsets, None, empty, "mean", dtype)
    if category(dtype) < FLOAT:
        # Float32 would round a timestamp, and a few of those add up to more than int64 holds.
        wide = _widest_float(values)
        dtype = wide if dtype.itemsize >= 4 else torch.get_default_dtype()
    results = _sums(values, offsets, nulls, wide) / _counts(values, offsets, nulls).clamp(min=1)
    return _where_filled(results, offsets, nulls, empty, "mean", dtype)


def maxima(values: Tensor, offsets: Offsets, nulls: Tensor | None, empty: Number | None) -> Tensor:
    dtype = values.dtype
    if dtype.is_complex or dtype is torch.uint64:
        raise TypeError(f"Torch has no max for {dtype}. Cast with .to(dtype) first.")
    if dtype in (torch.bool, torch.uint16, torch.uint32):  # torch has few operations on these
        values = values.long()
    lowest = -math.inf if dtype.is_floating_point else torch.iinfo(values.dtype).min
    if nulls is not None:
        values = values.masked_fill(nulls, lowest)
    if _suits_loop(values):
        highest, empties = _run_loop(reductions.max_runs, values, offsets, values.dtype)
        if empty is None and nulls is None and not empties:
            return highest.to(dtype)
    else:
        rows = _as_wide_as(_owners(values, offsets), values).expand_as(values)
        highest = values.new_full(_result_shape(values, offsets), lowest)
        highest = highest.scatter_reduce(0, rows, values, "amax")
    return _where_filled(highest, offsets, nulls, empty, "max", dtype)


def _widest_float(values: Tensor) -> torch.dtype:
    return torch.float32 if values.device.type == "mps" else torch.float64


def _sums(values: Tensor, offsets: Offsets, nulls: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The sums in `dtype`, or in a wider one where adding up would lose precision."""
    if nulls is not None:  # masked_fill lacks the wide unsigned types
        values = (values if values.dtype.is_signed else values.to(dtype)).masked_fill(nulls, 0)
    if dtype.is_floating_point and dtype.itemsize < 4:
        dtype = torch.float32
    if dtype is not torch.int64:
        values = values.to(dtype)
    elif values.dtype is torch.bool and not is_compiling():
        values = values.view(torch.uint8)
    if _suits_loop(values):
        if dtype is torch.int64:
            return _run_loop(reductions.sum_integers, values, offsets, dtype)[0]
        return _run_loop(reductions.sum_floats, values, offsets, dtype, False)[0]
    # Torch adds one value at a time, so the error of float32 grows with the length of a row.
    if dtype is torch.float32 and (is_compiling() or longest_length(offsets.arrays()[-1]) > 1024):
        dtype = _widest_float(values)
    totals = values.new_zeros(_result_shape(values, offsets), dtype=dtype)
    return totals.index_add(0, _owners(values, offsets), values.to(dtype))


def _suits_loop(values: Tensor) -> bool:
    """Whether a compiled loop can do it, in a fifth of the time that torch takes to scatter."""
    if is_compiling():
        return False
    return values.ndim == 1 and values.dtype in _LOOP_DTYPES and suits_compiled_loop(values)


def _run_loop(
    loop: Callable[..., int], values: Tensor, offsets: Offsets, dtype: torch.dtype, *options: Any
) -> tuple[Tensor, int]:
    """The results, and how many runs are empty."""
    bounds = offsets.arrays()[-1]
    out = np.empty(len(bounds) - 1, TO_NUMPY[dtype])
    empties = loop(np.ascontiguousarray(host_array(values)), bounds, out, *options)
    if empties < 0:
        raise corrupt_offsets()
    return torch.from_numpy(out), empties


def _counts(like: Tensor, offsets: Offsets, nulls: Tensor | None) -> Tensor:
    """How many numbers go into each result, with as many axes as `like`."""
    if nulls is None:
        return _as_wide_as(offsets.tensors[-1].diff(), like)
    return _sums(~nulls, offsets, None, torch.int64)


def _where_filled(
    results: Tensor,
    offsets: Offsets,
    nulls: Tensor | None,
    empty: Any,
    name: str,
    dtype: torch.dtype,
) -> Tensor:
    """Put `empty` where a row has no number, or raise if there is none to put."""
    if empty is None:
        _refuse_empty_rows(results, offsets, nulls, name)
        return results.to(dtype)
    if not is_compiling():
        given, empty = empty, as_number(empty)
        if empty is None or not holds(dtype, empty):
            raise ValueError(f"empty must be a number that {dtype} holds, got {describe(given)}.")
    return results.masked_fill(_counts(results, offsets, nulls) == 0, empty).to(dtype)


def _refuse_empty_rows(results: Tensor, offsets: Offsets, nulls: Tensor | None, name: str) -> None:
    problem = f"has no numbers, and so no {name}. Pass empty=... to give such rows a value."
    if is_compiling() or nulls is not None:
        filled = _counts(results, offsets, nulls) > 0
        # Only the device knows where the nulls are, and asking it would wait.
        if is_compiling() or not filled.is_cpu:
            assert_on_device(filled.all(), f"A row {problem}")
            return
        empty = (~filled).nonzero()[:, 0].numpy()
    else:
        empty = np.flatnonzero(lengths_of(offsets.arrays()[-1]) == 0)
    if len(empty):
        row = offsets.spell_row(len(offsets.tensors) - 1, int(empty[0]))
        raise ValueError(f"Row {row} {problem}")


def _owners(values: Tensor, offsets: Offsets) -> Tensor:
    return offsets.owners(len(offsets.tensors) - 1, values)


def _result_shape(values: Tensor, offsets: Offsets) -> tuple[int, ...]:
    return (offsets.tensors[-1].shape[0] - 1, *values.shape[1:])


def _as_wide_as(column: Tensor, values: Tensor) -> Tensor:
    return column if values.ndim == 1 else column.view(-1, *[1] * (values.ndim - 1))

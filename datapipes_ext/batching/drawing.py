"""Which rows an epoch has under `weights`, and which may share a batch under `within`."""

import functools
import zlib
from typing import Any

import numpy as np
from torch import Tensor

from ..containers.dtypes import Array, to_numpy
from ..containers.runs import expand, offsets_of
from ..errors import describe
from .orders import Shuffler


class Draws:
    """The rows of each group. Every epoch has as many of each, and so as many batches."""

    def __init__(self, rows: int, weights: Any, within: Any) -> None:
        groups = np.zeros(rows, np.int64) if within is None else _group_numbers(within, rows)
        self._by_group, sizes = np.argsort(groups, kind="stable"), np.bincount(groups, minlength=1)
        self._bounds, self.counts = offsets_of(sizes), sizes
        self.is_weighted, self._running = weights is not None, np.zeros(1)
        if self.is_weighted and rows:
            self._running = np.append(0, _check_weights(weights, rows)[self._by_group].cumsum())
            shares = self._running[self._bounds] / self._running[-1]
            self.counts = np.diff(np.rint(shares * rows).astype(np.int64))

    @functools.cached_property
    def checksum(self) -> str:
        arrays = self._by_group, self._bounds, self._running
        return f"{zlib.crc32(b''.join(array.tobytes() for array in arrays)):08x}"

    def rows(self, shuffler: Shuffler | None, counts: Array) -> Array:
        """So many rows of each group, group after group."""
        if shuffler and self.is_weighted and counts.any():
            edges = self._running[self._bounds]
            low, high = edges[:-1].repeat(counts), edges[1:].repeat(counts)
            points = low + (high - low) * ((shuffler.words(len(low)) >> np.uint64(11)) / 2**53)
            np.minimum(points, np.nextafter(high, 0), out=points)  # rounding could reach the end
            return self._by_group[self._running.searchsorted(points, "right") - 1]
        order = self._by_group
        if shuffler:
            groups = np.arange(len(counts)).repeat(np.diff(self._bounds))
            mixed = shuffler.permutation(len(order))
            order = order[mixed[np.argsort(groups[mixed], kind="stable")]]
        return order[expand(self._bounds[:-1], offsets_of(counts))]


def _check_weights(given: Any, rows: int) -> Array:
    try:
        weights = np.asarray(to_numpy(given) if isinstance(given, Tensor) else given, np.float64)
    except (TypeError, ValueError):
        weights = np.zeros(())
    if weights.shape != (rows,):
        raise ValueError(
            f"weights must give a number for each of {rows} rows, got {describe(given)}."
        )
    if len(wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise ValueError(
            f"weights gives row {wrong[0]} the weight {weights[wrong[0]]}; it must be a finite "
            "number, 0 or more."
        )
    if not weights.any():
        raise ValueError("All weights are 0. Give at least one row a weight above 0.")
    return weights / weights.max()  # type: ignore[no-any-return]


def _group_numbers(given: Any, rows: int) -> Array:
    """A number for each row, the same for equal values."""
    if not hasattr(given, "__len__") or len(given) != rows:
        raise ValueError(
            f"within must give a value for each of {rows} rows, got {describe(given)}."
        )
    values = to_numpy(given) if isinstance(given, Tensor) else given
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
        return np.unique(values, return_inverse=True)[1].astype(np.int64)
    seen: dict[Any, int] = {}
    return np.array([seen.setdefault(_key(value), len(seen)) for value in values], np.int64)


def _key(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_key, value)) if isinstance(value, list | tuple) else value

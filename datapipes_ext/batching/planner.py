"""Planning an epoch's batches on indices."""

import functools
import heapq
import itertools
import math
import zlib
from typing import Any, NamedTuple

import numpy as np

from ..checks import check_count
from ..collate.sizes import Extents
from ..containers.dtypes import Array
from ..containers.runs import offsets_of
from ..kernels import batching
from .drawing import Draws
from .orders import Shuffler, compact, in_like_steps, order_by

# Sizes are blurred by this share in each epoch, so that rows meet other neighbours.
_BLUR = 0.04
# With more rows than this, the blur always finds neighbours to swap, and trials cost time.
_FEW_ROWS = 10_000
_REDRAWS = 20
_STARTS_AND_STOPS = slice(None, -1), slice(1, None)


class Plan(NamedTuple):
    """Batch i is the rows ``order[starts[i]:stops[i]]``."""

    order: Array
    starts: Array
    stops: Array


class Limits:
    """The checked options that say when a batch is full."""

    def __init__(self, batch_size: int | None, max_cells: float | None) -> None:
        if batch_size is None and max_cells is None:
            raise TypeError("Pass batch_size, max_cells or both.")
        self.batch_size = None if batch_size is None else check_count("batch_size", batch_size, 1)
        if isinstance(max_cells, float) and max_cells.is_integer():  # such as 1e6
            max_cells = int(max_cells)
        self.max_cells = None if max_cells is None else check_count("max_cells", max_cells, 1)

    def __repr__(self) -> str:
        limits = vars(self).items()
        return ", ".join(f"{name}={value}" for name, value in limits if value is not None)


class Planner:
    """Puts `rows` rows in batches. With `by_size`, rows of like size share a batch."""

    def __init__(
        self,
        rows: int,
        limits: Limits,
        extents: Extents,
        *,
        by_size: bool,
        drop_last: bool,
        draws: Draws | None = None,
    ) -> None:
        self.rows, self.limits, self.drop_last, self.draws = rows, limits, drop_last, draws
        measured = rows if by_size or limits.max_cells else 0
        fields = list(extents.values()) or [np.ones((measured, 1))]
        self.extents = fields[0] if len(fields) == 1 else np.hstack(fields)
        self.ends_field = np.zeros(self.extents.shape[1], np.uint8)
        self.ends_field[np.cumsum([field.shape[1] for field in fields]) - 1] = 1
        self.sizes = None
        if by_size:
            cells = (field[:, 0] if field.shape[1] == 1 else field.prod(axis=1) for field in fields)
            self.sizes = functools.reduce(np.add, cells).astype(np.float32)
        # How many rows an epoch has of each group. No batch mixes them.
        self._groups = np.array([rows]) if draws is None else draws.counts

    @functools.cached_property
    def checksum(self) -> str:
        return f"{zlib.crc32(np.ascontiguousarray(self.extents).data):08x}"

    def plan(self, shuffler: Shuffler | None, steps: int | None = None, ranks: int = 1) -> Plan:
        """Plan an epoch for so many `ranks`. `steps` is what `steady_steps` gave, if anything."""
        order, starts, stops = self.draw(shuffler, steps)
        order = compact(order)
        is_sorted = self.sizes is not None or len(self._groups) > 1
        if shuffler and self.sizes is not None and ranks > 1 and len(starts):
            starts, stops = split_to(starts, stops, steps or len(starts))
            costs = (stops - starts) * self.sizes[order[stops - 1]]
            mixed = in_like_steps(costs, ranks, shuffler)
            return Plan(order, starts[mixed], stops[mixed])
        if shuffler and is_sorted:
            mixed = shuffler.permutation(len(starts))
            starts, stops = starts[mixed], stops[mixed]
        return Plan(order, *split_to(starts, stops, steps or len(starts)))

    @functools.cached_property
    def _trial(self) -> tuple[int, int]:
        """The most batches in a few trial epochs, and the seed of the one that had them."""
        seeds = range(4 if self.rows < _FEW_ROWS else 1)
        return max((len(self.draw(Shuffler(seed), None).starts), seed) for seed in seeds)

    @functools.cached_property
    def steady_steps(self) -> int:
        """The number of batches in every shuffled epoch, or in any epoch without `max_cells`.

        Trainers and schedulers take the length once, and would cut a longer epoch short.
        """
        if self.limits.max_cells is None:
            size = self.limits.batch_size or 1
            return int(((self._groups + (size - 1) * (not self.drop_last)) // size).sum())
        steps = self._trial[0]
        if self.draws is not None and self.draws.is_weighted:
            return min(steps + math.isqrt(steps), self.rows)
        varies = self.rows >= _FEW_ROWS and np.ptp(self.extents, axis=0).any()
        return min(steps + math.isqrt(steps) // 2, self.rows) if varies else steps

    def draw(self, shuffler: Shuffler | None, most: int | None) -> Plan:
        """An order, and at most this many batches in it."""
        for _ in range(_REDRAWS):
            order, counts = self._order(shuffler)
            bounds = itertools.pairwise(offsets_of(counts).tolist())
            cuts = [start + self._cut(order[start:stop]) for start, stop in bounds]
            starts, stops = (np.concatenate([own[at] for own in cuts]) for at in _STARTS_AND_STOPS)
            if most is None or len(starts) <= most:
                return Plan(order, starts, stops)
        return self.draw(Shuffler(self._trial[1]), None)

    def _order(self, shuffler: Shuffler | None) -> tuple[Array, Array]:
        """The rows of an epoch, group after group, and how many each group has."""
        fixed, counts = self.limits.max_cells is None, self._groups
        if self.drop_last and fixed:
            counts = counts - counts % (self.limits.batch_size or 1)
        if self.draws is not None:
            order = self.draws.rows(shuffler, counts)
            if self.sizes is not None:
                groups = np.arange(len(counts)).repeat(counts)
                order = order[np.lexsort((_keys(self.sizes[order], shuffler), groups))]
            return order, counts
        kept = counts.item(0)
        if self.sizes is None:
            return (shuffler.permutation(self.rows) if shuffler else np.arange(kept))[:kept], counts
        keys = _keys(self.sizes, shuffler)
        if spare := self.rows - kept:  # any rows may be the ones dropped, not always the largest
            dropped = shuffler.permutation(self.rows)[:spare] if shuffler else slice(kept, None)
            keys[dropped] = np.inf
        # The bits of positive floats sort as the floats do.
        wide = keys.view(np.uint32).astype(np.uint64)
        wide <<= np.uint64(32)
        order = order_by(wide)[:kept]
        if shuffler and self.drop_last and not fixed and self.rows:
            order = np.roll(order, int(shuffler.words(1)[0]) % self.rows)
        return order, counts

    def _cut(self, order: Array) -> Array:
        """The offsets of the batches, each of which takes rows until it is full."""
        max_cells, max_rows = self.limits.max_cells, self.limits.batch_size or 2**62
        if max_cells is None:
            return fixed_offsets(len(order), max_rows)
        offsets, longest = np.empty(len(order) + 1, np.int64), np.zeros(len(self.ends_field))
        extents = self.extents.take(order, axis=0)
        count = batching.split_by_cells(
            extents, self.ends_field, max_cells, max_rows, longest, offsets
        )
        if self.drop_last and count:
            rows = offsets[count] - offsets[count - 1]
            fields = np.split(longest, np.flatnonzero(self.ends_field)[:-1] + 1)
            has_room = (rows + 1) * max(sum(field.prod() for field in fields), 1) <= max_cells
            count -= int(has_room and rows < max_rows)
        return offsets[: count + 1]


def _keys(sizes: Array, shuffler: Shuffler | None) -> Any:
    """What to sort rows by."""
    if not shuffler:
        return np.abs(sizes)
    spread = sizes * np.float32(_BLUR)
    # Few rows may be too far apart for that to reorder them.
    gap = np.median(np.diff(np.sort(sizes))) if 1 < len(sizes) < _FEW_ROWS else 0
    spread += np.float32(max(3 * gap, _BLUR))
    spread *= shuffler.uniform(len(sizes))
    spread += sizes
    return spread


def fixed_offsets(rows: int, batch_size: int) -> Array:
    return np.append(np.arange(0, rows, batch_size, dtype=np.int64), rows)


def split_to(starts: Array, stops: Array, count: int) -> tuple[Array, Array]:
    """Split the largest batches until there are `count`, or each has one row."""
    missing = count - len(starts)
    if not missing or not len(starts):
        return starts, stops
    sizes = stops - starts
    largest = np.argsort(sizes, kind="stable")[-missing:].tolist()
    heap = [(-float(sizes[batch]), -batch, 1) for batch in largest]
    heapq.heapify(heap)
    parts = np.ones(len(starts), np.int64)
    for _ in range(missing):
        negative_size, batch, pieces = heap[0]
        if negative_size < -1:
            parts[-batch] = pieces + 1
            heapq.heapreplace(heap, (-sizes[-batch] / (pieces + 1), batch, pieces + 1))
    batch = np.repeat(np.arange(len(starts)), parts)
    part = np.arange(len(batch)) - np.repeat(np.cumsum(parts) - parts, parts)
    first, last = (starts[batch] + sizes[batch] * (part + end) // parts[batch] for end in (0, 1))
    return first, last

"""The old batches of `sample_batches` and `pack_sequences`, as ranges of an order."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...batching.orders import Shuffler
from ...batching.packing import Packer, Packing, Pieces
from ...batching.planner import Limits, Plan, Planner
from ...containers.dtypes import Array
from ...containers.runs import expand, offsets_of
from ..model.index import Index, halved
from ..model.plans import Arrays, Plans
from ..model.ranges import Items, as_array
from ..model.step import Pass, Step
from ..packing.options import PackingOptions
from ..packing.planned import FittedPacking, FittedRows, PackedRows, Seeds
from ..steps.batches import Gather
from ..steps.planned import Planned, refuse_other_size
from ..steps.shuffles import Picked, Shuffle
from .legs import Context

T = TypeVar("T")
_kept: weakref.WeakKeyDictionary[Step, dict[Any, Any]] = weakref.WeakKeyDictionary()


def kept_with(step: Step, key: Any, make: Callable[[], T]) -> T:
    """What `make` gives, made once for a step. It must not refer to that step."""
    own = _kept.setdefault(step, {})
    return own[key] if key in own else own.setdefault(key, make())  # type: ignore[no-any-return]


def recast(given: Any, kind: type[T], /, **changes: Any) -> T:
    """A copy of `given` that is of a subclass."""
    copy = object.__new__(kind)
    vars(copy).update(vars(given), **changes)
    return copy


class Batches(Index):
    """Batch i is the items of `source` from ``starts[i]`` to ``stops[i]``."""

    def __init__(
        self, source: Index, starts: Array, stops: Array, fetch: Callable[..., Any] | None = None
    ) -> None:
        self.source, self._starts, self._stops, self.size = source, starts, stops, len(starts)
        self._fetch = source.gather if fetch is None else functools.partial(fetch, source)

    def bounds(self, item: int, part: str) -> tuple[int, int]:
        return halved(self._starts.item(item), self._stops.item(item), part)[:2]

    def read(self, items: Items, part: str = "") -> Iterator[Any]:
        starts, stops = self._starts[as_array(items)], self._stops[as_array(items)]
        for at, item in enumerate(items if part else ()):
            starts[at], stops[at] = self.bounds(item, part)
        return self.fetch(starts, stops)

    def fetch(self, starts: Array, stops: Array) -> Iterator[Any]:
        counts = stops - starts
        return self._fetch(expand(starts, offsets_of(counts)), counts.tolist(), {})

    def pieces(self, item: int, part: str) -> Iterable[tuple[Index, int, str]]:
        return ((self.source, row, "") for row in range(*self.bounds(item, part)))

    def width(self, item: int, part: str) -> int:
        return len(range(*self.bounds(item, part)))

    def stretch(self, item: int) -> range:
        return range(self.size)


class Chosen(Picked):
    """The items of `source` that `numbers` gives for the first `size` positions."""

    def __init__(self, source: Index, size: int, numbers: Callable[[Items], Items]) -> None:
        super().__init__(source, size, lambda: numbers)

    def stretch(self, item: int) -> range:
        return range(self.size)


# sample_batches


class Sampling(NamedTuple):
    rows: Step
    planner: Planner
    seed: int | None  # None for no shuffling
    plans: Plans

    @classmethod
    def of(cls, step: Gather | Planned, *, format_1: bool = False) -> "Sampling":
        return kept_with(step, format_1, lambda: cls._planned(step, format_1))

    @classmethod
    def _planned(cls, step: Gather | Planned, format_1: bool) -> "Sampling":
        rows, extents, by_size, draws = step.source, {}, False, None
        if isinstance(step, Planned):
            limits, seed, draws = step.planner.limits, step.seed, step.planner.draws
            by_size = step.planner.sizes is not None
            extents = step.measured if format_1 else step.sizing.padded(step.measured)
        else:
            limits = Limits(step.batch_size, None)
            rows, seed = (rows.source, rows.seed) if isinstance(rows, Shuffle) else (rows, None)
        options: dict[str, Any] = {"by_size": by_size, "drop_last": step.drop_last, "draws": draws}
        return cls(rows, Planner(len(rows), limits, extents, **options), seed, Plans(len(rows)))

    def batches(self, pass_: Pass, context: Context) -> Index:
        source, planner = self.rows.index(pass_), self.planner
        refuse_other_size(source, planner.rows)
        seeds = None if self.seed is None else (self.seed, pass_.seed, pass_.number)
        steps = planner.steady_steps if seeds else None
        order, starts, stops = self.plans.get(seeds, lambda: self._plan(seeds, steps), None)
        bounds = context.batches(
            starts, stops, drop_last=planner.drop_last, in_runs=False, at_least=steps or 0
        )
        return Batches(Chosen(source, len(order), order.take), *bounds)

    def _plan(self, seeds: tuple[int, ...] | None, steps: int | None) -> Plan:
        shuffler = Shuffler(*seeds) if seeds else None
        order, starts, stops = self.planner.draw(shuffler, steps)
        if shuffler and self.planner.sizes is not None:
            mixed = shuffler.permutation(len(starts))
            starts, stops = starts[mixed], stops[mixed]
        return Plan(order, starts, stops)


# pack_sequences


def is_packed(step: Step) -> bool:
    return isinstance(step, Gather) and step.source.name == "pack_sequences"


class _Packer(Packer):
    """Under "wrap", it shuffles the documents and leaves the rows in order."""

    def pack(self, pieces: Pieces, shuffler: Shuffler | None) -> Packing:
        if self.overflow == "wrap" and shuffler:
            pieces, shuffler = pieces.take(shuffler.permutation(len(pieces.sizes))), None
        return super().pack(pieces, shuffler)


def old_packing(packing: PackingOptions) -> PackingOptions:
    return recast(packing, PackingOptions, packer=recast(packing.packer, _Packer))


def replanned(step: Any, kind: type[T], /, **changes: Any) -> T:
    """A copy of `step` that also packs the documents which truncation leaves with no label."""
    plans = Plans(len(step.lengths))
    old = recast(step, kind, lengths_to_pack=step.lengths, _plans=plans, **changes)
    for cached in ("_trial", "row_count_varies"):
        vars(old).pop(cached, None)
    return old


def truncating(step: FittedPacking) -> FittedPacking:
    return replanned(step, FittedPacking, pieces=step.packing.packer.cut(step.lengths))


class Wrapping(FittedPacking):
    """Its plan also holds the pieces, since they are cut anew in each pass."""

    def lay_out(self, seeds: Seeds) -> Arrays:
        packed = self.packing.packer.pack(self.pieces, Shuffler(*seeds) if seeds else None)
        return packed.offsets, packed.order, *packed.pieces

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        seeds = (self.packing.seed, pass_.seed, pass_.number) if self.shuffles else None
        plan = self._plans.get(seeds, functools.partial(self.lay_out, seeds), None)
        source, rows, pieces = self.source.index(pass_), len(plan[0]) - 1, Pieces(*plan[2:])
        return FittedRows(self.packing, source, rows, self.documents, pieces, lambda: plan)


def packed_batches(step: Any, pass_: Pass, context: Context) -> Index:
    """`step` gives the packed rows in their old order."""
    rows, packing = step.arrange(pass_, step.shape(pass_)), step.packing
    starts, stops = rows.units(np.arange(rows.size))
    offsets = np.append(starts, stops[-1] if rows.size else 0)
    firsts = np.arange(0, rows.size, packing.batch_size)
    if packing.drop_last:
        firsts = firsts[: rows.size // packing.batch_size]
    bounds = offsets[firsts], offsets.take(firsts + packing.batch_size, mode="clip")
    left = context.batches(*bounds, drop_last=packing.drop_last, in_runs=step.has("is_slow"))
    return _PackedBatches(rows, offsets, *left)


class _PackedBatches(Batches):
    """A batch is a range of pieces of documents, so one that was split may have part of a row."""

    source: PackedRows

    def __init__(self, rows: PackedRows, offsets: Array, starts: Array, stops: Array) -> None:
        super().__init__(rows, starts, stops)
        self._offsets = offsets

    def _rows(self, starts: Any, stops: Any) -> tuple[Any, Any]:
        return self._offsets.searchsorted(starts, "right") - 1, self._offsets.searchsorted(stops)

    def fetch(self, starts: Array, stops: Array) -> Iterator[Any]:
        first, last = self._rows(starts, stops)
        counts = last - first
        rows = expand(first, offsets_of(counts))
        starts = np.maximum(self._offsets[rows], starts.repeat(counts))
        stops = np.minimum(self._offsets[rows + 1], stops.repeat(counts))
        return self.source.fetch(starts, stops, counts.tolist())

    def pieces(self, item: int, part: str) -> Iterable[tuple[Index, int, str]]:
        return ((self.source, row, "") for row in range(*self._rows(*self.bounds(item, part))))

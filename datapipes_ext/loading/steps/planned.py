"""Batches of rows of like size: `sample_batches` on indices, and `bucket_by_size` on a stream."""

import functools
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from ...batching.drawing import Draws
from ...batching.orders import Shuffler
from ...batching.planner import Limits, Plan, Planner
from ...batching.sizing import SizeRule, Sizing
from ...checks import check_count, check_seed
from ...collate.inputs.forms import Samples
from ...collate.sizes import By, Extents, as_extents, measure_rows, names_in
from ...containers.dtypes import Array
from ...containers.ragged import Ragged
from ...containers.runs import expand, offsets_of
from ...errors import describe, listed, quote
from ...tree import records
from ..model.index import Index, halved
from ..model.orders import Order
from ..model.plans import Plans
from ..model.ranges import Items, as_array
from ..model.restarts import Position, of_input
from ..model.step import Pass, Reader, Step
from ..sources.datasets import rows_in_order, store_behind
from .batches import Gather, batch_count
from .shuffles import Shuffle


def sample_batches(
    source: Step,
    limits: Limits,
    sizing: Sizing,
    /,
    *,
    by: By,
    weights: Any,
    within: Any,
    shuffle: bool,
    seed: int,
    drop_last: bool,
    fetches: Step | None = None,
) -> Step:
    """The options are those of `BatchPlanner`. Rows come from `fetches`, if that is given."""
    if not source.indexed:
        raise TypeError(
            f"Planning batches needs rows by index, and {source!r} has no length. For a stream, "
            "use bucket_by_size."
        )
    label = f"{source!r}.sample_batches({limits!r}{', shuffle=True' * bool(shuffle)})"
    seed, drop_last, rows = check_seed(seed), bool(drop_last), fetches or source
    measures = by is not None or limits.max_cells is not None
    draws = None
    if weights is not None or within is not None:
        columns = _column(source, "weights", weights), _column(source, "within", within)
        draws = Draws(len(source), *columns)
    elif limits.batch_size and not measures:
        order = Shuffle(rows, seed=seed) if shuffle else rows
        defers = store_behind(rows) is not None
        return Gather(order, limits.batch_size, drop_last, label, defers=defers)
    measured = _measure(source, by) if measures else {}
    has_shapes = measures and len(source)
    extents = _as_shapes(measured, by, lambda: source.get(0)) if has_shapes else measured
    make = functools.partial(
        Planner, len(source), limits, by_size=by is not None, drop_last=drop_last, draws=draws
    )
    shuffles = shuffle or weights is not None
    return Planned(rows, make, sizing, measured, extents, seed if shuffles else None, label)


def _column(source: Step, option: str, given: Any) -> Any:
    """The values of the column that an option names, or else the option itself."""
    if not isinstance(given, str):
        return given
    store = store_behind(source)
    if not len(source):
        return []
    names = records.fields(source.get(0)) if store is None else store.columns
    if given not in names:
        raise ValueError(f"{option} names {quote(given)}, but the columns are {listed(names)}.")
    if store is None:
        return [records.fields(row)[given] for row in rows_in_order(source)]
    column = store.select([given]).defer(np.arange(len(store))).columns()[given]
    return column.tolist() if isinstance(column, Ragged) else column


def _measure(source: Step, by: By) -> Extents:
    if not (by is None or callable(by) or names_in(by)):
        return {(): as_extents(by, len(source))}
    if not len(source):
        return {}
    store = store_behind(source)
    if store is None or callable(by):
        return measure_rows(rows_in_order(source), by)
    return store.extents(names_in(by))


def _as_shapes(extents: Extents, by: By, first_row: Callable[[], Any]) -> Extents:
    """Columns of single numbers, such as a height and a width, are the axes of one field."""
    names = names_in(by) or []
    if by is None and not extents and not _holds_lists(first_row()):
        raise ValueError(
            "max_cells counts the ragged fields, and these rows have none. Give the size of each "
            'row with by, as in by=["height", "width"], or pass batch_size alone.'
        )
    if len(names) < 2:
        return extents
    row = records.fields(first_row())
    axes = [(name,) for name in names if _is_number(row.get(name))]
    others = {path: field for path, field in extents.items() if path not in axes}
    return others | {(): np.hstack([extents[path] for path in axes])} if axes[1:] else extents


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) or getattr(value, "ndim", None) == 0


def _holds_lists(value: Any) -> bool:
    if records.is_record(value):
        return any(map(_holds_lists, records.fields(value).values()))
    return isinstance(value, Sized) and not (_is_number(value) or isinstance(value, str | bytes))


class Planned(Order):
    """Each pass's batches, planned on the sizes of all rows. Without a `seed` they are in order."""

    name = "sample_batches"
    asks_for_shard = True

    def __init__(
        self,
        source: Step,
        make_planner: Callable[[Extents], Planner],
        sizing: Sizing,
        measured: Extents,
        extents: Extents,
        seed: int | None,
        label: str,
    ) -> None:
        super().__init__(source)
        self._make_planner, self.extents, self._label = make_planner, extents, label
        self.measured = measured  # before columns of numbers became the axes of one field
        self.seed, self.shuffles = seed, seed is not None
        self._size_by(sizing)
        self.batched, self.drop_last = True, self.planner.drop_last
        self.defers = store_behind(source) is not None

    def _size_by(self, sizing: Sizing) -> None:
        self.sizing, self.planner = sizing, self._make_planner(sizing.padded(self.extents))
        self._plans = Plans(self.planner.rows)

    def padded_by(self, rule: SizeRule) -> Step:
        if self.planner.limits.max_cells is None:
            return self
        changed = self.with_inputs(*self.inputs)
        changed._size_by(self.sizing.following(rule))
        return changed

    def options(self) -> dict[str, Any]:
        planner = self.planner
        return vars(planner.limits) | {
            "by": planner.sizes is not None,
            "sizes": planner.checksum,
            "weights and within": planner.draws and planner.draws.checksum,
            "seed": self.seed,
            "drop_last": self.drop_last,
        }

    def _planning(self, pass_: Pass) -> tuple[Any, Callable[[], Plan], str | None]:
        if self.seed is None:
            return None, functools.partial(self.planner.plan, None), pass_.folder
        seeds, steps = (self.seed, pass_.seed, pass_.number), self.planner.steady_steps
        make = functools.partial(self.planner.plan, Shuffler(*seeds), steps, pass_.ranks)
        return (*seeds, pass_.ranks), make, pass_.folder

    def plan(self, pass_: Pass) -> Plan:
        return Plan(*self._plans.get(*self._planning(pass_)))

    def plan_ahead(self, pass_: Pass) -> None:
        if self.shuffles:
            self._plans.start(*self._planning(pass_))

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        source, planner = self.source.index(pass_), self.planner
        refuse_other_size(source, planner.rows)
        is_known = self.shuffles or planner.limits.max_cells is None
        size = planner.steady_steps if is_known else len(self.plan(pass_).starts)
        return PlannedBatches(source, size, functools.partial(self.plan, pass_))

    def __repr__(self) -> str:
        return self._label


def refuse_other_size(source: Index, planned: int) -> None:
    if source.size != planned:
        raise RuntimeError(
            f"The source had {planned} rows when its batches were planned, and now has "
            f"{source.size}. Build the pipe again."
        )


class PlannedBatches(Index):
    def __init__(self, source: Index, size: int, plan: Callable[[], Plan]) -> None:
        self._source, self.size, self._plan = source, size, functools.cache(plan)

    def _rows(self, item: int, part: str) -> Array:
        order, starts, stops = self._plan()
        start, stop, _ = halved(starts.item(item), stops.item(item), part)
        return order[start:stop]

    def read(self, items: Items, part: str = "") -> Iterator[Any]:
        if part:
            batches = [self._rows(int(item), part) for item in items]
            return self._source.gather(np.concatenate(batches), [*map(len, batches)], {})
        (order, starts, stops), chosen = self._plan(), as_array(items)
        counts = stops[chosen] - starts[chosen]
        rows = order[expand(starts[chosen], offsets_of(counts))]
        return self._source.gather(rows, counts.tolist(), {})

    def pieces(self, item: int, part: str) -> Iterable[tuple[Index, int, str]]:
        return ((self._source, row, "") for row in self._rows(item, part).tolist())

    def width(self, item: int, part: str) -> int:
        return len(self._rows(item, part))


class Bucket(Step):
    """Puts rows of like size together within each `pool` of rows."""

    name = "bucket_by_size"
    takes_seed = True

    def __init__(
        self,
        source: Step,
        limits: Limits,
        sizing: Sizing,
        *,
        by: By,
        pool: int,
        shuffle: bool,
        seed: int,
    ) -> None:
        if not (by is None or callable(by) or names_in(by)):
            raise TypeError(f"On a stream, by is a column name or a function; got {describe(by)}.")
        super().__init__(source)
        self.indexed, self.batched = False, True
        self.limits, self.sizing, self.by = limits, sizing, by
        self.pool, self.seed = check_count("pool", pool, 1), check_seed(seed)
        self.shuffles, self.runs_user_code = bool(shuffle), callable(by)

    def options(self) -> dict[str, Any]:
        by = getattr(self.by, "__qualname__", type(self.by).__name__) if callable(self.by) else None
        return vars(self.limits) | {
            "by": by or names_in(self.by),
            "pool": self.pool,
            "seed": self.seed if self.shuffles else None,
            "sizes": self.sizing.signature,
        }

    def padded_by(self, rule: SizeRule) -> Step:
        changed = self.with_inputs(*self.inputs)
        changed.sizing = self.sizing.following(rule) if self.limits.max_cells else self.sizing
        return changed

    def seeds(self, reader: Reader) -> tuple[int, ...]:
        return (reader.pass_.seed_of(self),) if reader.pass_.is_seeded else reader.pass_[:2]

    def measure(self, rows: list[Any]) -> Extents:
        extents = measure_rows(rows, self.by)
        is_needed = self.limits.max_cells is not None or self.by is not None
        return self.sizing.padded(
            _as_shapes(extents, self.by, lambda: rows[0]) if is_needed else extents
        )

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        stream = self.source.items(reader, of_input(position))
        shuffler = Shuffler(self.seed, *self.seeds(reader)) if self.shuffles else None
        if shuffler and "shuffler" in position:
            shuffler.state = position["shuffler"]
        rows: list[Any] = []
        more = True
        while more:
            waiting = len(rows)
            rows += itertools.islice(stream, self.pool)
            more = len(rows) == waiting + self.pool
            if not rows:
                return
            # Rows that would make a short batch wait for the next pool.
            planner = Planner(
                len(rows), self.limits, self.measure(rows), by_size=True, drop_last=more
            )
            order, starts, stops = planner.plan(shuffler)
            position |= {"shuffler": shuffler.state} if shuffler else {}
            left, held = np.ones(len(rows), np.bool_), len(rows)
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                left[order[start:stop]], held = False, held - (stop - start)
                position["holds"] = held > 0
                yield Samples([rows[row] for row in order[start:stop].tolist()])
            rows = list(itertools.compress(rows, left))

    def stream_size(self, reader: Reader) -> int | None:
        rows, size = self.source.count(reader), self.limits.batch_size
        if rows is None or not size or self.limits.max_cells:
            return None
        return batch_count(rows, size, False)

    def arguments(self) -> str:
        return repr(self.limits)

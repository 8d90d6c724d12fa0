"""`sample_batches`: an epoch's batches planned on indices, and each fetched with one call."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ..batching.orders import Shuffler
from ..batching.planner import Limits, Plan, Planner
from ..batching.sizing import SizeRule, Sizing
from ..checks import check_seed
from ..collate.inputs.forms import Samples
from ..collate.sizes import By, Extents, as_extents, measure_rows, names_in
from ..containers.dtypes import Array
from ..errors import describe
from ..tables.base import StoredDataset, store_of
from .ahead import WORTH_A_THREAD, Ahead
from .context import Context
from .indexed import Indexed, read_in_order
from .reading import Reading, Seeking, gathered


def _measure(source: Any, store: Any, by: By) -> Extents:
    if not (by is None or callable(by) or names_in(by)):
        return {(): as_extents(by, len(source))}
    if store is not None and not callable(by):
        return store.extents(names_in(by))  # type: ignore[no-any-return]
    return measure_rows(read_in_order(source), by)


class PlannedIndices(Seeking):
    """Batches of indices into `rows`. The options are those of `BatchPlanner`."""

    def __init__(
        self,
        rows: Indexed,
        limits: Limits,
        sizing: Sizing,
        *,
        by: By,
        shuffle: bool,
        seed: int,
        drop_last: bool,
    ) -> None:
        given = rows.dataset
        if not (hasattr(given, "__len__") and hasattr(given, "__getitem__")):
            raise TypeError(
                f"Planning batches needs rows by index, got {describe(given)}. "
                "For a stream, use bucket_by_size."
            )
        self.rows, self.data, self.size = rows, given, len(given)
        self.store = store_of(given)
        self.limits, self.sizing, self.groups = limits, sizing, by is not None
        self.shuffles, self.seed, self.drop_last = bool(shuffle), check_seed(seed), bool(drop_last)
        self.extents = (
            {} if by is None and limits.max_cells is None else _measure(given, self.store, by)
        )
        store = self.store if isinstance(given, StoredDataset) else None
        self._selection = "" if store is None else store.signature
        self._planners: dict[int, Planner] = {}
        self._latest: tuple[Any, Plan] | None = None
        self._ahead: Ahead[Plan] = Ahead()

    def padded_by(self, rule: SizeRule) -> Reading:
        if self.limits.max_cells is None:
            return self
        changed = copy.copy(self)
        changed.sizing, changed._planners, changed._latest = self.sizing.following(rule), {}, None
        return changed

    def _planner(self, version: int) -> Planner:
        if version not in self._planners:
            extents = self.sizing.padded(self.extents) if version > 1 else self.extents
            self._planners[version] = Planner(
                self.size, self.limits, extents, groups=self.groups, drop_last=self.drop_last
            )
        return self._planners[version]

    def signature(self, version: int) -> str:
        order = f"shuffle={self.shuffles}, seed={self.seed}"
        return f"source({self._planner(version).signature}, {order}{self._selection})"

    def fingerprint(self) -> str:
        return "".join(link.fingerprint() for link in self.rows.walk())

    def announce(self, epoch: int) -> None:
        for link in self.rows.walk():
            link.announce(epoch)

    def _steady_steps(self, context: Context) -> int | None:
        return self._planner(context.version).steady_steps if self.shuffles else None

    def _drawing(self, context: Context) -> tuple[Any, Callable[[], Plan]]:
        """What draws the epoch's batches, before they are shared out, and a key for that."""
        planner = self._planner(context.version)
        shuffler = Shuffler(self.seed, *context.seeds) if self.shuffles else None
        draw = functools.partial(planner.plan, shuffler, self._steady_steps(context))
        return (planner, context.seeds), draw

    def plan_ahead(self, context: Context) -> None:
        if self.shuffles and self.size >= WORTH_A_THREAD:
            self._ahead.start(*self._drawing(context))

    def _plan(self, context: Context) -> Plan:
        """This leg's plan. The last one is kept, since `len` and each reader ask for it."""
        seeds = context.seeds if self.shuffles else ()
        key = seeds, context.shard.ranks, context.even, context.legs, context.version
        latest = self._latest
        if latest is None or latest[0] != key:
            steps = self._steady_steps(context)
            order, starts, stops = self._ahead.get(*self._drawing(context))
            bounds = context.remaining(
                starts, stops, shuffled=self.shuffles, drop_last=self.drop_last, at_least=steps or 0
            )
            latest = self._latest = key, Plan(order, *bounds)
        return latest[1]

    def total(self, context: Context) -> int:
        # Most counts need no plan, which spares a cycle from planning each epoch that it skips.
        size, batches = self.limits.batch_size or 1, self._steady_steps(context)
        if self.limits.max_cells is None:
            batches = self.size // size if self.drop_last else -(-self.size // size)
        if batches is None or context.legs:
            return len(self._plan(context).starts)
        return context.even_count(
            batches, self.size, shuffled=self.shuffles, drop_last=self.drop_last
        )

    def read(self, context: Context) -> Iterator[Any]:
        if len(self.rows) != self.size:
            raise RuntimeError(
                f"The source had {self.size} rows when its batches were planned, and now has "
                f"{len(self.rows)}. Build the pipe again."
            )
        plan = self._plan(context)
        return (self._fetch(rows) for rows in plan.batches(context.steps(len(plan.starts))))

    def _fetch(self, rows: Array) -> Any:
        return rows.tolist()


class SampleBatches(PlannedIndices):
    """The batches themselves: columns from a `Table`, and lists of rows from other sources."""

    @property
    def defers(self) -> bool:  # type: ignore[override]
        return self._is_table

    @property
    def runs_user_code(self) -> bool:  # type: ignore[override]
        return not self._is_table and self.rows.has_user_code()

    @functools.cached_property
    def _is_table(self) -> bool:
        return self.store is not None

    def _fetch(self, rows: Array) -> Any:
        data = self.data
        if self.store is not None:
            return self.store.defer(rows)
        if callable(getattr(type(data), "__getitems__", None)):
            batch = data.__getitems__(rows.tolist())
            return Samples(batch) if type(batch) is list else gathered(batch)
        return Samples(self.rows.take(rows.tolist()))

    def __repr__(self) -> str:
        source = f"Table({self.size:,} rows)" if self._is_table else repr(self.rows)
        return f"{source}.sample_batches({self.limits!r}{', shuffle=True' * self.shuffles})"

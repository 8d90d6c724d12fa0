"""Reading an epoch of an indexed pipe, which any readers can take over at any step."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from ..model.index import Index, RowNumbers, Subset
from ..model.ranges import ENDLESS
from ..model.seeds import seed_from
from ..model.shards import Schedule
from ..model.step import Step
from ..steps.batches import Batch
from .run import Run, Start


class IndexedRun(Run):
    """A batch is known by its turn; see `shards`."""

    def __init__(self, step: Step, start: Start) -> None:
        super().__init__(step, start)
        # A last batch of batches groups them after the ranks have been evened out.
        last = self.source
        self._groups = last if type(last) is Batch and last.source.batched else None
        self._items = last if self._groups is None else last.source
        self._group = 1 if self._groups is None else self._groups.batch_size

    @functools.cached_property
    def _index(self) -> Index:
        return self._items.index(self.pass_, self.start.left)

    @functools.cached_property
    def _schedule(self) -> Schedule:
        group = self._group
        drop = group if self.source.drop_last else 1 if self._items.drop_last else None
        stretches = self.source.has("is_slow")
        return Schedule(
            self._index, self.shard, even=self.even, drop=drop, group=group, stretches=stretches
        )

    def _count(self) -> tuple[int | None, bool]:
        steps = self._schedule.steps(self.shard.rank)
        return steps, self._schedule.repeats and steps <= self.most

    def turn(self, step: int) -> int:
        return step * self.shard.ranks + self.shard.rank

    def _open(self, worker: int) -> tuple[Iterator[Any], Iterable[int]]:
        schedule, groups = self._schedule, self._groups
        stop = min(schedule.turns, self.most * self.shard.ranks)
        turns = range(self.turn(self.start.position + worker), stop, self.shard.total)
        items = schedule.read(turns)
        if groups is None:
            return items, turns
        return (groups.collect(items, schedule.width(turn)) for turn in turns), turns

    def _seed(self, worker: int, number: int) -> int:
        return seed_from(self.pass_.seed, self._index.place(*self._schedule.first_piece(number)))

    def rows(self, number: int) -> RowNumbers:
        for piece in self._schedule.pieces(number):
            yield from self._index.rows(*piece)

    def _owed(self, position: int) -> Subset:
        return self._schedule.left_after(position * self.shard.ranks)

    def state(self, position: int) -> dict[str, Any]:
        left = self._index.keep(self._owed(position)) if position else self.start.left
        return {"start": self.start.left, "left": left}

    def passes(self, position: int) -> collections.Counter[Any]:
        """How many passes over each source the earlier epochs and this one have used."""
        whole = self._items.index(self.pass_)
        most = ENDLESS if self.limit is None else self.limit * self.shard.ranks * self._group
        in_epoch = min(whole.size, most)
        each = whole.passes(Subset.between(0, 0 if in_epoch == ENDLESS else in_epoch))
        used = whole.passes(Subset.between(0, whole.size))
        used.update({source: self.pass_.number * count for source, count in each.items()})
        used.subtract(self._index.passes(self._owed(position)))
        return used

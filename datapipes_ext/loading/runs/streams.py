"""Reading an epoch of a stream, which resumes from its last restart point and skips from there."""

import collections
import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from ..model.ranges import ENDLESS
from ..model.restarts import Position, of_input, restart_point
from ..model.seeds import seed_from, seeded
from ..model.step import Clock, Reader, Share, Step
from ..sources.fingerprints import begin_alike
from ..sources.iterables import Iterable as IterableSource
from ..sources.torch_graphs import TorchGraph
from ..steps.batches import Batch, EvenBatches
from ..steps.headers import ran_dry
from ..steps.maps import Map, Move
from ..steps.planned import Bucket
from .run import NotedBatch, Run, Start

_END: Any = object()


class StreamRun(Run):
    """A batch is known by its number among those of its reader.

    For each worker, `restart` has how many batches it has `given`, its last restart `point`, and
    how many it had given `at` that point. They serve only the rank that saved them.
    """

    def __init__(self, step: Step, start: Start) -> None:
        super().__init__(step, start)
        self.restart = start.restart
        if self.restart is None or self.restart["rank"] != self.shard.rank:
            workers = [{"given": 0, "at": 0, "point": {}}] * self.shard.workers
            self.restart = {
                "rank": self.shard.rank,
                "next": 0,
                "first_rows": {},
                "workers": workers,
            }
        self._before = self._saved = self.restart
        # A dataset that two steps read has one state, which cannot say where both are.
        datasets = [*_datasets_with_state(self.source)]
        self._has_points = len(set(datasets)) == len(datasets)
        self._notes: collections.deque[Any] | None = None
        self._live: Position | None = None  # the position of a reader that leaves no notes

    def _reader(self, rank: int, worker: int) -> Reader:
        return Reader(self.pass_, self.shard._replace(rank=rank, worker=worker), Clock())

    @functools.cached_property
    def _stream(self) -> Step:
        reader = self._reader(0, 0)
        is_counted = self.even and self.source.count(reader) not in (None, ENDLESS)
        return _evened(self.source, reader) if is_counted else self.source

    def _steps_of(self, rank: int) -> int | None:
        workers = range(self.shard.workers)
        counts: list[Any] = [self._stream.count(self._reader(rank, worker)) for worker in workers]
        return None if None in counts else min(sum(counts), self.most)

    @functools.cached_property
    def _counts(self) -> tuple[int | None, int, bool]:
        """This rank's steps, how many more it repeats, and whether any rank does."""
        own = self._steps_of(self.shard.rank)
        if own is None or not self.even:
            return own, 0, False
        # The first rank has the most items, and the last the fewest.
        most, fewest = (self._steps_of(rank) or 0 for rank in (0, self.shard.ranks - 1))
        return own, max(most - own, 0), fewest < most

    def _count(self) -> tuple[int | None, bool]:
        own, more, repeats = self._counts
        return None if own is None else own + more, repeats

    def _seed(self, worker: int, number: int) -> int:
        return seed_from(self.pass_.seed, self.pass_.number, self.shard.rank, worker, number)

    def _items(self, reader: Reader, position: Position) -> Iterator[Any]:
        more = self._counts[1] if self.even and not reader.shard.worker else 0
        items = self._stream.read(reader, of_input(position))
        return itertools.chain(items, self._repeated(more, position)) if more else items

    def _repeated(self, count: int, position: Position) -> Iterator[Any]:
        position["holds"] = True
        passes = (self._stream.read(self._reader(0, 0).whole(), {}) for _ in range(count))
        yield from itertools.islice(itertools.chain.from_iterable(passes), count)

    def _open(self, worker: int) -> tuple[Iterator[Any], Iterable[int]]:
        saved, reader = self._saved["workers"][worker], self._reader(self.shard.rank, worker)
        position, notes = copy.deepcopy(saved["point"]), self._notes
        reader.clock.step = saved["at"]
        if notes is not None and not worker:
            reader = reader._replace(first_rows={})
        items = self._items(reader, position)
        if notes is None:
            self._live = position
        else:
            items = self._noted(items, reader, position)
        seeds = self._seeds_user_code and self.source.has("runs_user_code")
        skip = functools.partial(next, items, _END)
        for number in range(saved["at"], saved["given"]):
            item = seeded(self._seed(worker, number), skip) if seeds else skip()
            if item is _END:
                raise _ended_early(saved["given"], number)
            if notes is not None:
                notes.clear()
        return items, range(saved["given"], ENDLESS)

    def _noted(self, items: Iterator[Any], reader: Reader, position: Position) -> Iterator[Any]:
        assert self._notes is not None
        saved = self._saved["first_rows"]
        known: dict[Any, Any] = {}
        numbers = {step.token: number for number, step in enumerate(self._stream.sources())}
        for item in items:
            grown = None
            if reader.first_rows and reader.first_rows != known:
                known = reader.first_rows.copy()
                grown = {f"{numbers[token]} {salt}": own for (token, salt), own in known.items()}
                if not all(begin_alike(saved[key], grown[key]) for key in saved.keys() & grown):
                    raise ValueError(_OTHER_ROWS)
            point = restart_point(position) if self._has_points else None
            self._notes.append((reader.shard.worker, point, grown))
            reader.clock.step += 1
            yield item
            del item

    def read_noted(self, worker: int) -> Generator[NotedBatch, None, None]:
        notes = self._notes = collections.deque()
        with contextlib.closing(self.read(worker)) as batches:
            if worker < self._saved["next"]:
                # Workers are asked from the first on, and it is not this one's turn.
                yield None, None
            for batch in batches:
                yield batch, notes.popleft()
                del batch

    def read_alone(self) -> Iterator[Any]:
        worker, workers = self.shard.worker, self.shard.workers
        if workers > 1:  # of torch's DataLoader, which has no state
            return itertools.islice(self.read(worker), len(range(worker, self.most, workers)))
        # Notes take time, and are needed only if the steps are ahead of the batches handed out.
        has_given = self._saved["workers"][0]["given"] == self.position
        if has_given and not any(isinstance(step, Move) for step in self._maps):
            return self._unrecorded(self.read(0))
        return self._recorded(self.read_noted(0))

    def _unrecorded(self, batches: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from itertools.islice(batches, max(self.most - self.position, 0))
        except (Exception, KeyboardInterrupt):
            self._has_points = False  # the steps are past a batch that was never handed out
            raise

    def _recorded(self, noted: Generator[NotedBatch, None, None]) -> Iterator[Any]:
        with contextlib.closing(noted):
            for batch, note in self.owed(noted):
                self.record(note)
                yield batch
                del batch

    def owed(self, noted: Iterator[NotedBatch]) -> Iterator[NotedBatch]:
        noted = filter(operator.itemgetter(1), noted)
        for done in range(sum(own["given"] for own in self._saved["workers"]), self.position):
            _, note = next(noted, (None, None))
            if note is None and self.shard.ranks == 1:
                raise _ended_early(self.position, done)
            if note is None:  # another rank may have had a batch more
                return
            self.record(note)
        steps = self.position
        for each in itertools.islice(noted, max(self.most - steps, 0)):
            steps += 1
            yield each
            del each
        if self.source.endless and steps < self.most and (steps or self.shard.ranks > 1):
            raise ran_dry(f"rank {self.shard.rank}", steps)

    def record(self, note: Any) -> None:
        (worker, point, first_rows), self._before = note, self.restart
        workers = list(self.restart["workers"])
        given = workers[worker]["given"] + 1
        workers[worker] = workers[worker] | {"given": given}
        workers[worker] |= {} if point is None else {"at": given, "point": point}
        self.restart = self.restart | {"workers": workers, "next": (worker + 1) % len(workers)}
        if first_rows is not None:
            self.restart["first_rows"] = self.restart["first_rows"] | first_rows

    def state(self, position: int) -> dict[str, Any]:
        if self._live is None:
            return {"restart": self.restart if position == self.position else self._before}
        (own,), point = self.restart["workers"], self._has_points and restart_point(self._live)
        own = own | {"given": position} | ({"at": position, "point": point} if point else {})
        return {"restart": self.restart | {"workers": [own]}}


_OTHER_ROWS = (
    "A wrapped iterable now begins this epoch with other rows than when the state was saved, so "
    "replaying it would repeat and lose rows. Let its order follow from a set_epoch method, or "
    "from the global generators. If only a random transform differs, set "
    'state["details"][0]["restart"]["first_rows"] to {}.'
)


def _ended_early(saved: int, found: int) -> ValueError:
    return ValueError(
        f"The state was saved after {saved} batches, but the pipe now ends after {found}. Its data "
        "has changed, or a trainer has counted the steps of several epochs, as it does for a pipe "
        "with no length. Such a pipe needs .cycle() at its end."
    )


def _datasets_with_state(step: Step) -> Iterator[int]:
    if isinstance(step, IterableSource) and step.has_state:
        yield id(step.data)
    for each in step.inputs:
        yield from _datasets_with_state(each)


def _evened(step: Step, reader: Reader) -> Step:
    """A stream of known length, in which the last batching step gives all ranks as many batches."""
    if step.indexed or isinstance(step, Share):
        source, in_turns = (step, False) if step.indexed else (step.source, step.in_turns)  # type: ignore[attr-defined]
        share = Share(source, even=True, in_turns=in_turns)
        return step if source.endless or share.schedule(reader).repeats else share
    if isinstance(step, Batch | Bucket):
        return EvenBatches(step)
    is_plain_graph = isinstance(step, TorchGraph) and not step.zips
    if (step.keeps_items and not step.endless) or isinstance(step, Map) or is_plain_graph:
        return step.with_inputs(*(_evened(each, reader) for each in step.inputs))
    return step

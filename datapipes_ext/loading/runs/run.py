"""`Run`: one rank's reading of an epoch, from its start or from a state."""

import contextlib
import functools
import warnings
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from ...device import lookahead
from .. import migration
from ..model.index import Left, RowNumbers
from ..model.notes import note_rows
from ..model.ranges import ENDLESS
from ..model.seeds import seeded
from ..model.shards import Shard
from ..model.step import Pass, Step, gathered
from ..steps.filters import ShardingFilter
from ..steps.headers import Header
from ..steps.maps import Map, Move

# A batch, and what the state is to record once it has been handed out.
NotedBatch: TypeAlias = tuple[Any, Any]
_END: Any = object()


class Start(NamedTuple):
    """All that a run depends on, other than the pipe. A worker is given this."""

    pass_: Pass
    shard: Shard = Shard()  # of this rank's first worker
    even: bool | None = None  # as in Loader
    left: Left = None  # what earlier runs left of the epoch
    steps_before: int = 0  # how many steps those took
    position: int = 0  # how many steps this run has taken
    restart: Any = None  # a stream's restart points
    frozen: Any = None  # see `migration`


class Head(NamedTuple):
    """A pipe, with the last steps taken off, which the loader runs itself."""

    source: Step
    maps: list[Map]
    limit: int | None  # of steps on each rank

    @classmethod
    def of(cls, step: Step) -> "Head":
        maps, limits = [], []
        while isinstance(step, Map | Header) or (isinstance(step, ShardingFilter) and step.indexed):
            maps += [step] if isinstance(step, Map) else []
            limits += [step.limit] if isinstance(step, Header) else []
            step = step.source
        return cls(step, maps[::-1], min(limits, default=None))


class Run:
    """A subclass gives the items of `source`. This seeds them, and runs the maps and moves."""

    def __init__(self, step: Step, start: Start) -> None:
        self.start, self.position, self.shard = start, start.position, start.shard
        self.source, self._maps, self.limit = Head.of(step)
        self.pipe = self.source  # as the user built it
        if start.frozen is not None:
            self.source = migration.rebuilt(self.source, start.frozen)
        shard = start.shard
        self.pass_ = start.pass_._replace(ranks=shard.ranks, workers=shard.workers)
        self.pass_ = self.pass_.salted(self.source)
        self.even = start.even is not False and shard.ranks > 1
        self._defers = step.defers
        self._seeds_user_code = self.pass_.is_seeded and self.pass_.is_ours
        # How many steps this run may take.
        self.most = ENDLESS if self.limit is None else max(self.limit - start.steps_before, 0)

    # What a subclass gives

    def _count(self) -> tuple[int | None, bool]:
        """This rank's steps if there were no limit, and whether some rank repeats rows in time."""
        raise NotImplementedError

    def _open(self, worker: int) -> tuple[Iterator[Any], Iterable[int]]:
        """One reader's items from the position on, and a number for each."""
        raise NotImplementedError

    def _seed(self, worker: int, number: int) -> int:
        raise NotImplementedError

    def rows(self, number: int) -> RowNumbers:
        return iter(())

    def read_noted(self, worker: int) -> Generator[NotedBatch, None, None]:
        """`read`, with a note for each batch."""
        with contextlib.closing(self.read(worker)) as batches:
            for batch in batches:
                yield batch, None
                del batch

    def owed(self, noted: Iterator[NotedBatch]) -> Iterator[NotedBatch]:
        """What is still to be handed out, of all that this rank's readers give."""
        return noted

    def record(self, note: Any) -> None:
        """Take the note of a batch that is being handed out."""

    def state(self, position: int) -> dict[str, Any]:
        """What a state holds of this kind of run, after that many steps."""
        raise NotImplementedError

    # The same for all

    @functools.cached_property
    def steps(self) -> int | None:
        """How many batches this rank gets in this run, if that is known."""
        count, repeats = self._count()
        if repeats and self.start.even is None:
            cause = (
                f"The {self.shard.ranks} ranks can take equal steps only if some rows are read "
                "twice, since no batch can be split any further."
            )
            fix = "Pass even=True to Loader to allow that, or even=False to read each row once."
            if not self.source.has("shuffles"):
                raise ValueError(f"{cause} {fix}")
            warnings.warn(f"{cause} So some will be. {fix}", stacklevel=2)
        return None if count is None or min(count, self.most) == ENDLESS else min(count, self.most)

    def check_steps(self) -> None:
        """Warn or raise now, rather than in a worker, if the ranks cannot take equal steps."""
        if self.even:
            self.steps  # noqa: B018

    def read(self, worker: int) -> Generator[Any, None, None]:
        """One reader's batches."""
        if self._seeds_user_code:
            self.source.announce(self.pass_.number)
            self.source.expect_reader(self.pass_.number - self.pass_.peeks)
        items, numbers = self._open(worker)
        maps: list[Map] = []
        stage, has_user_code = 0, self.source.has("runs_user_code")
        for step in self._maps:
            if isinstance(step, Move):
                # A move reads ahead, so the code before it is seeded for the batch that it makes.
                made = self._made(items, numbers, maps, worker, stage if has_user_code else None)
                batches = map(gathered, made) if step.gathers else made
                items = lookahead.move_batches(batches, step.target, step.prefetch)
                maps, stage, has_user_code = [], stage + 1, False
            else:
                maps.append(step)
                has_user_code |= step.runs_user_code
        return self._made(items, numbers, maps, worker, stage if has_user_code else None, True)

    def read_alone(self) -> Iterator[Any]:
        """The batches of the reader that `start` names, when there is no `Loader`."""
        return self.read(self.shard.worker)

    def _made(
        self,
        items: Iterator[Any],
        numbers: Iterable[int],
        maps: list[Map],
        worker: int,
        stage: int | None,
        is_last: bool = False,
    ) -> Generator[Any, None, None]:
        """`items` after `maps`. With a `stage`, each is made under a seed of its own."""
        gathers, rows = is_last and self._defers, self.rows

        def make(number: int) -> Any:
            item = next(items, _END)
            if item is not _END:
                for step in maps:
                    item = step.apply(item, rows, number)
            return gathered(item) if gathers else item

        salt = stage if self._seeds_user_code else None
        try:
            for number in numbers:
                if salt is None:
                    item = make(number)
                else:
                    item = seeded(self._seed(worker, number) ^ salt, make, number)
                if item is _END:
                    break
                yield item
                del item
            if is_last:
                self.source.note_end()
        except Exception as error:
            note_rows(error, rows(number))
            raise
        finally:
            if isinstance(items, Generator):
                items.close()

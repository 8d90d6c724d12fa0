"""`cycle`: one pass over a pipe after another. A mix reads each of its sources this way too."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..model.index import Choice, Index, Left, Subset
from ..model.ranges import ENDLESS, Ranges, capped
from ..model.restarts import HoldsRows, Position, restart_point, snapshot
from ..model.step import Pass, Reader, Step

# An endless cycle in epoch 1 must not go through the orders that it had in epoch 0.
PASSES_PER_EPOCH = 1_000_003
_MOST_SEEDED_ALONE = 1024
_END: Any = object()


class Cycle(Step):
    name = "cycle"
    keeps_items = True

    def __init__(self, source: Step, times: int | None) -> None:
        super().__init__(source)
        self.times, self.endless = times, times is None

    def options(self) -> dict[str, Any]:
        return {"count": self.times}

    def _numbers(self, epoch: int) -> range:
        first = epoch * (self.times or PASSES_PER_EPOCH)
        return range(first, first + (ENDLESS if self.times is None else self.times))

    def plan_ahead(self, pass_: Pass) -> None:
        self.source.plan_ahead(pass_._replace(number=self._numbers(pass_.number).start))

    def index(self, pass_: Pass, left: Left = None) -> Index:
        return Passes(self.source, pass_, self._numbers(pass_.number), left)

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        numbers = self._numbers(reader.pass_.number)
        passes = stream_passes(self.source, reader, position, numbers, rotates=self.endless)
        if self.endless:
            return until_empty(passes, reader)
        return itertools.chain.from_iterable(passes)

    def stream_size(self, reader: Reader) -> int | None:
        if self.times is None:
            return 0 if self.source.count(reader.whole()) == 0 else ENDLESS
        count = self.source.count(reader)
        return None if count is None else count * self.times

    def arguments(self) -> str:
        return "" if self.times is None else str(self.times)


def cycled(source: Step, times: int | None = None) -> Step:
    return source if source.endless and times != 0 else Cycle(source, times)


class _Run(NamedTuple):
    """Neighbouring passes of one size."""

    first: int
    passes: int
    size: int


class Passes(Choice):
    """Passes over `source`, one after the other. Their keys count from 0."""

    def __init__(self, source: Step, pass_: Pass, numbers: range, left: Left) -> None:
        self._source, self._pass, self._first = source, pass_, numbers.start
        self._begun = {} if left is None else {int(key): own for key, own in left["begun"].items()}
        self._whole = source.index(pass_._replace(number=self._first))
        self._inputs: dict[int, Index] = {}
        self._reading = -1
        whole = Ranges([(0, len(numbers))] if left is None else left["whole"])
        runs = [_Run(start, stop - start, self._whole.size) for start, stop in whole]
        runs += [_Run(key, 1, self.input(key).size) for key in self._begun]
        self._runs = sorted(run for run in runs if run.size)
        sizes = (run.passes * run.size for run in self._runs)
        self._starts = [*map(capped, itertools.accumulate(sizes, initial=0))]
        self.size = self._starts[-1]

    def locate(self, item: int) -> tuple[int, int]:
        run = bisect.bisect_right(self._starts, item) - 1
        passes, at = divmod(item - self._starts[run], self._runs[run].size)
        return self._runs[run].first + passes, at

    def _pass_of(self, key: int) -> Pass:
        return self._pass._replace(number=self._first + key)

    def input(self, key: int) -> Index:
        if key not in self._inputs:
            if len(self._inputs) > 2:  # one that has been read may hold a plan, or Parquet's rows
                self._inputs = {at: own for at, own in self._inputs.items() if at == self._reading}
            self._inputs[key] = self._source.index(self._pass_of(key), self._begun.get(key))
        return self._inputs[key]

    def _read_input(self, key: int, items: list[int], part: str) -> Iterator[Any]:
        if key == self._reading:
            yield from self.input(key).read(items, part)
            return
        self._source.announce(self._first + key)
        self._inputs, self._reading = {}, key
        if key not in self._begun and self.input(key).size != self._whole.size:
            raise RuntimeError(
                f"{self._source!r} had {self._whole.size} items, and now has "
                f"{self.input(key).size}. Its length must be the same in every pass."
            )
        found = self.input(key).read(items, part)
        first = next(found)
        if key + 1 < self._runs[-1].first + self._runs[-1].passes:
            self._source.plan_ahead(self._pass_of(key + 1))
        yield first
        yield from found

    def _split(self, wanted: Subset) -> tuple[Ranges, dict[int, Subset]]:
        """The passes that no reader has begun and that are wanted whole, and what of the others."""
        whole, partly = [], {self.locate(item)[0] for item, _ in wanted.parts}
        for run, bounds in zip(self._runs, itertools.pairwise(self._starts), strict=True):
            for start, stop in wanted.whole.within(*bounds):
                first = run.first + -(-start // run.size)
                last = ENDLESS if stop == ENDLESS else run.first + stop // run.size
                if run.first in self._begun:
                    partly.add(run.first)
                    continue
                whole.append((first, last))
                partly |= {
                    run.first + at // run.size
                    for at in (start, stop)
                    if at % run.size and at != ENDLESS
                }
        return Ranges(whole), {key: wanted.within(*self._bounds(key)) for key in sorted(partly)}

    def _bounds(self, key: int) -> tuple[int, int]:
        at = bisect.bisect_right(self._runs, key, key=lambda run: run.first) - 1
        start = self._starts[at] + (key - self._runs[at].first) * self._runs[at].size
        return start, start + self._runs[at].size

    def keep(self, wanted: Subset) -> Left:
        whole, partly = self._split(wanted)
        begun = {str(key): self.input(key).keep(own) for key, own in partly.items()}
        return {"whole": whole.pairs, "begun": begun}

    def passes(self, wanted: Subset) -> collections.Counter[Any]:
        whole, partly = self._split(wanted)
        count = sum(stop - start for start, stop in whole)
        each = self._whole.passes(Subset.between(0, self._whole.size))
        total = collections.Counter({source: share * count for source, share in each.items()})
        for key, own in partly.items():
            total.update(self.input(key).passes(own))
        return total


def stream_passes(
    source: Step, reader: Reader, position: Position, numbers: Iterable[int], *, rotates: bool
) -> Iterator[Iterator[Any]]:
    """One reader's items in each pass over a stream.

    With `rotates`, it gets the share of the next reader each time. Otherwise a reader with a small
    share would read that more often than the others do theirs.
    """
    done, saved = position.get("passes", 0), position.get("input", {})
    for count, number in itertools.islice(enumerate(numbers), done, None):
        own = reader.in_pass(number)
        if rotates:
            own = own._replace(shard=reader.shard.numbered(reader.shard.number + count))
        position.update(passes=count, input=saved)
        yield _stream_pass(source, own, position)
        saved = {}


def _stream_pass(source: Step, reader: Reader, position: Position) -> Iterator[Any]:
    """The start of a pass is a restart point, though it mostly lies within a batch.

    So the items from there to the end of that batch each get a seed of their own. They can then be
    made again and skipped, whatever the later steps did with the random numbers between them.
    """
    saved = position["input"]
    inner, skip = ({}, saved["skip"]) if "skip" in saved else (saved, 0)
    is_alone, given, step = not saved, 0, reader.clock.step

    def point() -> Any:
        try:
            return snapshot(inner)
        except HoldsRows:
            if is_alone and reader.clock.step == step:
                return {"skip": given}
            raise

    def next_alone() -> Any:
        return reader.seeded(("cycle", reader.shard.number, given), next, items, _END)

    source.announce(reader.pass_.number)
    items, position["input"] = source.read(reader, inner), point
    for given in range(skip):  # noqa: B007 (next_alone reads it)
        next_alone()
    while is_alone and reader.clock.step == step and given < _MOST_SEEDED_ALONE:
        if (item := next_alone()) is _END:
            return
        given += 1
        # A source that has restart points of its own needs none of this.
        is_alone = given > 1 or restart_point(inner) is None
        yield item
    is_alone = False
    yield from items


def until_empty(passes: Iterator[Iterator[Any]], reader: Reader) -> Iterator[Any]:
    """The items of all passes, until so many have had none for this reader that none ever will."""
    patience, empty = 20 * reader.shard.total, 0
    for items in passes:
        first = next(items, _END)
        empty = empty + 1 if first is _END else 0
        if empty == patience:
            return
        if first is not _END:
            yield first
            yield from items

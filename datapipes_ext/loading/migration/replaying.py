"""The pipes that used to resume by replaying, as streams that give each reader its old items."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import IterDataPipe
from torch.utils.data.datapipes import iter as torch_iter

from ...batching.mixing import take_turns
from ...collate.sizes import Extents, measure_rows
from ..model.index import Index, Left
from ..model.restarts import Position, of_input
from ..model.step import Pass, Reader, Share, Step
from ..packing.pooled import PooledPacking
from ..packing.truncating import NONE
from ..sources.fingerprints import begin_alike
from ..sources.iterables import Iterable, refuse_shares
from ..sources.torch_graphs import TorchGraph
from ..steps.batches import Batch, EvenBatches
from ..steps.cycles import Cycle
from ..steps.filters import Filter, ShardingFilter, Unbatch
from ..steps.headers import Header
from ..steps.joins import Concat, Zip
from ..steps.maps import Map, Move
from ..steps.mixes import Mix
from ..steps.planned import Bucket
from ..steps.shuffles import ShuffleBuffer
from . import seeds
from .legs import Context
from .planning import old_packing, recast
from .seeking import Old, index_of, paired, pass_numbers, pass_over
from .signatures import inputs_of, links, seeks

_ROUNDS_PER_SEED = 8
_END: Any = object()


def stream_of(step: Step, context: Context) -> Step:
    if seeks(step, context.format_1):
        return Share(_OfReaders(step, context), in_turns=True)
    inputs, inner = _inputs(step, context)
    streams = tuple(stream_of(each, inner) for each in inputs)
    if isinstance(step, Move):  # it reads ahead, so it seeded its own source
        streams = (Seeded(streams[0], context),)
    kind = next((old for old in _OLD_STEPS if type(step) is old.__base__), type(step))
    stream: Any = recast(step, kind, inputs=streams, indexed=False, given=step, context=context)
    if isinstance(step, PooledPacking):
        stream.packing = old_packing(step.packing)
    evens = isinstance(step, Batch | Bucket) and context.readers.even and not context.format_1
    return EvenBatches(stream) if evens else stream


def _inputs(step: Step, context: Context) -> tuple[list[Step], Context]:
    """What a step read, and in which context."""
    match step:
        case Zip():
            return _sides(step, context), paired(step, None, context)
        case TorchGraph():
            pairs = len(step.ours) > 1 or any(node.is_source for node in step.theirs)
            in_turns = context.in_turns or (pairs and not context.format_1)
            return [node.pipe.step for node in step.ours], context._replace(in_turns=in_turns)
        case Mix():
            context = context.uneven()._replace(in_turns=False)
        case Batch() | Bucket() | Filter() | Unbatch() | PooledPacking() | Cycle(times=None):
            context = context.uneven()
    return list(step.inputs), context


def _sides(step: Zip, context: Context) -> list[Step]:
    """If the sides of a zip regrouped their shares differently, they were shared out after that."""
    ordered = [side for side in step.sides if side.shards and not _has_own_order(side)]
    steps = {side: _regrouping(side) for side in ordered}
    if context.format_1 or len(set(steps.values())) < 2:
        return list(step.sides)
    late = [side for side in ordered if steps[side]]
    # The branches of one unzip or fork share a pass, so all of them read the whole.
    shared = {pipe for side in late for pipe in _torch_pipes(side)}
    return [ShardingFilter(x) if x in late or _torch_pipes(x) & shared else x for x in step.sides]


def _has_own_order(side: Step) -> bool:
    return side.has("shuffles") or any(isinstance(x, Iterable) and x.shards for x in side.walk())


def _regrouping(step: Step) -> tuple[Any, ...]:
    is_source = isinstance(step, ShardingFilter | Mix | Zip | TorchGraph) or not step.inputs
    if is_source or seeks(step, False):
        return ()
    earlier = tuple(each for source in step.inputs for each in _regrouping(source))
    if isinstance(step, Map):
        return earlier
    counted = step.inputs if isinstance(step, Unbatch | Concat) else ()
    counts = (each.count(Reader.alone(each)) for each in counted)
    return *earlier, (type(step), links(step)[0].signature, *counts)


def _torch_pipes(side: Step) -> set[int]:
    return {id(link.subject) for link in links(side) if not isinstance(link.subject, Step)}


def _had_bookmark(step: Step) -> bool:
    """Whether it went on from the states of its datasets."""
    if isinstance(step, Mix | PooledPacking) and not seeks(step, False):
        return all(seeks(each, False) or _had_bookmark(each) for each in step.inputs)
    if isinstance(step, Map | Filter | Batch | ShardingFilter | Cycle | Header):
        return _had_bookmark(inputs_of(step)[0])
    return isinstance(step, Iterable) and step.has_state


class _OfReaders(Old):
    def index(self, pass_: Pass, left: Left = None) -> Index:
        readers = self.context.readers._replace(ranks=pass_.ranks, workers=pass_.workers)
        return index_of(self.source, pass_, self.context._replace(readers=readers))


class Seeded(Step):
    """Makes each item under the old seed of its step. The loader puts the generators back."""

    def __init__(self, source: Step, context: Context, *, is_last: bool = False) -> None:
        super().__init__(source)
        self.defers, self._format_1 = source.defers, context.format_1
        self._first = (is_last and any(isinstance(each, Move) for each in source.walk())) << 48

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        pass_, shard = reader.pass_, reader.shard
        is_seeded = pass_.is_seeded and self.source.has("runs_user_code")
        items = self.source.read(reader, of_input(position))
        for done in itertools.count(position.get("steps", 0)):
            step = self._first + shard.worker + done * shard.workers
            if is_seeded and self._format_1:
                seeds.set_seed(seeds.seed_from(pass_.seed, pass_.number, shard.rank) + step)
            elif is_seeded:
                seeds.set_state_for_step(pass_, shard.rank, step)
            if (item := next(items, _END)) is _END:
                return
            position["steps"] = done + 1
            yield item

    def stream_size(self, reader: Reader) -> int | None:
        return self.source.count(reader)

    def __repr__(self) -> str:
        return repr(self.source)


class Checked(Seeded):
    """Raises if the iterables begin with other rows than they did for the reader in `notes`."""

    def __init__(self, source: Step, context: Context, notes: Mapping[str, Any]) -> None:
        super().__init__(source, context, is_last=True)
        self._notes = notes

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        compares = not position and reader.shard.rank == self._notes.get("reader", [None])[0]
        saved, found = self._notes.get("first_rows", ()) if compares else (), reader.first_rows
        for item in super().stream(reader, position):
            for old, (number, *now) in zip(saved, (found or {}).values(), strict=False):
                if not begin_alike([number, *old], [number, *now]):
                    raise ValueError(
                        "A wrapped iterable now begins this epoch with other rows than when the "
                        "state was saved, so replaying it would repeat and lose rows. If only a "
                        'random transform differs, delete state["notes"]["first_rows"].'
                    )
            yield item


class _OldStep:
    """A copy of the step `given`, which behaves as that kind of step used to."""

    given: Any
    context: Context

    def shuffle_seed(self, reader: Reader, subject: Any) -> int:
        return seeds.shuffle_seed(reader.pass_, self.context.numbers[id(subject)])


class _Iterable(Iterable, _OldStep):
    _seed: int | None = None

    def opening_seed(self, reader: Reader) -> int:
        self._seed = seeds.seed_from(*reader.pass_[:2]) + self.context.numbers[id(self.given)]
        # Format 1 left the generator of a DataLoader at the seed that its user gave it.
        return 0 if self.context.format_1 else self._seed

    def _open(self, data: Any, from_start: bool) -> Iterator[Any]:
        if self._seed is not None:
            seeds.set_seed(self._seed)
        return self.given._open(data, from_start)  # type: ignore[no-any-return]


class _ShuffleBuffer(ShuffleBuffer, _OldStep):
    def seed(self, reader: Reader) -> int:
        return self.shuffle_seed(reader, self.given)


class _Bucket(Bucket, _OldStep):
    def seeds(self, reader: Reader) -> tuple[int, ...]:
        if not reader.pass_.is_seeded:
            return super().seeds(reader)
        return (self.shuffle_seed(reader, self.given),)

    def measure(self, rows: list[Any]) -> Extents:
        extents = measure_rows(rows, self.by)
        return extents if self.context.format_1 else self.sizing.padded(extents)


class _PooledPacking(PooledPacking, _OldStep):
    def unlabelled(self, documents: Any) -> Any:
        return NONE  # truncation left no document out

    def read_pool(self, reader: Reader, items: Iterator[Any], first: int) -> list[Any]:
        if not reader.pass_.is_seeded:
            return self._read_pool(items)
        seed = seeds.seed_from(*reader.pass_[:2], reader.shard.number, first)
        return seeds.under_seed(seed, self._read_pool, items)


class _ShardingFilter(ShardingFilter, _OldStep):
    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        items, shard = self.source.read(reader.whole(), of_input(position)), reader.shard
        if shard.total == 1:
            return items
        refuse_shares(self.source, shard)
        # Only with one round to a seed is the source never ahead of the items that were given.
        is_seeded = not self.context.format_1 and self.source.has("runs_user_code")
        rounds = 1 if is_seeded and _had_bookmark(self.given) else _ROUNDS_PER_SEED
        position["holds"] = rounds > 1
        if not is_seeded:
            return itertools.islice(items, shard.number, None, shard.total)
        return _own_turns(items, reader, rounds, position)


def _own_turns(
    items: Iterator[Any], reader: Reader, rounds: int, position: Position
) -> Iterator[Any]:
    """A reader's turns at `items`, which are made under seeds that all readers share."""
    shard, seed = reader.shard, seeds.seed_from(*reader.pass_[:2], -1)
    size, seen = rounds * shard.total, position.get("seen", 0)
    some: list[Any]
    while some := seeds.under_seed(seed + seen, list, itertools.islice(items, size)):
        own = some[(shard.number - seen) % shard.total :: shard.total]
        seen = position["seen"] = seen + len(some)
        yield from own


class _TorchGraph(TorchGraph, _OldStep):
    def seed(self, reader: Reader, shuffler: int) -> int:
        return self.shuffle_seed(reader, self.shufflers[shuffler].pipe)

    def opening_seed(self, reader: Reader) -> int:
        return 0 if self.context.format_1 else seeds.seed_from(*reader.pass_[:2])

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        takes_turns = reader.shard.total > 1 and not self.context.format_1
        with contextlib.ExitStack() as stack:
            for pipe, *_ in self.sharders if takes_turns else ():
                if type(pipe) is torch_iter.ShardingFilter:
                    stack.callback(setattr, pipe, "source_datapipe", pipe.source_datapipe)
                    pipe.source_datapipe = _Turns(pipe.source_datapipe, reader)
            items = super().stream(reader, position)
            first = list(itertools.islice(items, 1))  # the filters have their sources by now
        yield from itertools.chain(first, items)


class _Turns(IterDataPipe[Any]):
    """Stands before torch's sharding filter, to seed its source as ours did."""

    def __init__(self, source: Any, reader: Reader) -> None:
        self._source, self._reader = source, reader

    def __iter__(self) -> Iterator[Any]:
        for item in _own_turns(iter(self._source), self._reader, _ROUNDS_PER_SEED, {}):
            yield from [item] * self._reader.shard.total  # the filter keeps one


class _Cycle(Cycle, _OldStep):
    """Each reader had the same share in every pass."""

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        numbers = enumerate(pass_numbers(self, reader.pass_.number))
        for count, number in itertools.islice(numbers, position.get("cycles", 0), None):
            if count != position.get("cycles", 0):
                position.update(cycles=count, input={})
            own = reader.in_pass(number)._replace(first_rows=None if count else reader.first_rows)
            is_empty = not of_input(position)  # a pass that goes on from a restart point had items
            self.source.announce(number)
            for item in self.source.read(own, of_input(position)):
                is_empty = False
                yield item
            if is_empty and self.endless:
                return


class _Mix(Mix, _OldStep):
    """Each reader mixed its own share of each source, and applied the stop rule to those."""

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        shares = self._shares
        sources = [_MixedSource(self, reader, n, of_input(position, n)) for n in range(len(shares))]
        owing = {n for n, source in enumerate(sources) if shares[n] and not source.own["passes"]}
        done = position.get("turns", 0)
        turns = take_turns(shares, (self.seed, reader.shard.number), done) if owing else ()
        for turn, number in enumerate(turns, done + 1):
            source = sources[number]
            item, repeats = source.next(), self.weights and source.own["has_items"]
            if item is _END and number in owing:
                owing.remove(number)
                if not owing or (self.stop == "first" and repeats):
                    return
            if item is _END and repeats:
                source.own["ended"] = False
                item = source.next()
            if item is not _END:
                position["turns"] = turn
                yield item


class _MixedSource:
    def __init__(self, mix: Mix, reader: Reader, number: int, own: Position) -> None:
        self._step, self._reader, self._number, self.own = mix.inputs[number], reader, number, own
        own |= {"passes": 0, "has_items": False, "ended": False} | own
        self._items: Iterator[Any] | None = None

    def next(self) -> Any:
        """The next item of this pass, or `_END`."""
        own, reader = self.own, self._reader
        if own["ended"]:
            return _END
        if self._items is None:
            if own["passes"]:
                pass_ = pass_over(reader.pass_, self._number, own["passes"])
                reader = reader._replace(pass_=pass_, first_rows=None)
            self._items = self._step.read(reader, of_input(own))
        if (item := next(self._items, _END)) is _END:
            own.update(passes=own["passes"] + 1, ended=True, input={})
            self._items = None
        else:
            own["has_items"] = True
        return item


_OLD_STEPS: list[type[Step]] = [
    _Iterable,
    _ShuffleBuffer,
    _Bucket,
    _PooledPacking,
    _ShardingFilter,
    _TorchGraph,
    _Cycle,
    _Mix,
]

"""`TorchGraph`: an iter-style graph of torch's pipes, which gets torch's own hooks."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper, ShardingFilter, Zipper
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES
from torch.utils.data.graph import traverse_dps

from ... import compat
from ...checks import known_length
from ..model.restarts import Position
from ..model.seeds import seed_from
from ..model.shards import Shard
from ..model.step import Reader, Share, Step
from . import fingerprints
from .iterables import SHARDED_TWICE, refuse_if_reads_once, refuse_shares, samplers_seeded

_SETTINGS = ("batch_size", "drop_last", "buffer_size")
_END: Any = object()
_shards: dict[int, list[list[Shard]]] = {}  # of those who are reading each pipe, oldest first


class OurPipe:
    """What a pipe of ours is to a graph of torch's that reads it."""

    step: Step
    assigned: tuple[Step, Reader] | None = None  # what to read, while such a graph is running


class _Node(NamedTuple):
    pipe: Any
    before_filter: bool  # a pipe that shards follows it, so each reader is to read all of it
    is_source: bool


class TorchGraph(Step):
    """Its inputs are the steps of our own pipes in the graph."""

    name = "graph"
    runs_user_code = True

    def __init__(self, pipe: IterDataPipe[Any]) -> None:
        graph = traverse_dps(pipe)
        nodes = list({id(node.pipe): node for node in _nodes(graph, False)}.values())
        self.pipe, self.ours = pipe, [node for node in nodes if isinstance(node.pipe, OurPipe)]
        self.theirs = [node for node in nodes if not isinstance(node.pipe, OurPipe)]
        steps = (node.pipe.step for node in self.ours)
        # With several inputs it may pair their items, as zip does.
        in_turns = len(self.ours) > 1 or any(node.is_source for node in self.theirs)
        super().__init__(*(Share(s, in_turns=True) if in_turns and s.indexed else s for s in steps))
        self.indexed, self.endless, self.shards = False, False, _is_sharded(graph)
        self.sharders = [node for node in self.theirs if _shards_itself(node.pipe)]
        self.shufflers = [node for node in self.theirs if hasattr(type(node.pipe), "set_seed")]
        self.zips = any(isinstance(node.pipe, Zipper) for node in self.theirs)
        self.asks_for_shard = bool(self.sharders)
        self.shuffles = self.takes_seed = bool(self.shufflers)
        pipes = (node.pipe for node in self.theirs)
        self._wrapped = [pipe.iterable for pipe in pipes if isinstance(pipe, IterableWrapper)]

    @functools.cached_property
    def _sources(self) -> dict[str, Any]:
        sources = [node.pipe for node in self.theirs if node.is_source]
        digests = "".join(map(fingerprints.of_data, sources))
        return {"rows": [*map(known_length, sources)], "data": digests}

    def options(self) -> dict[str, Any]:
        return {"steps": [_spell(node.pipe) for node in self.theirs], **self._sources}

    def is_a_share(self, shard: Shard) -> bool:
        return any(map(compat.is_hugging_face_stream, self._wrapped))

    def announce(self, number: int) -> None:
        super().announce(number)
        for pipe, *_ in self.theirs:
            if hasattr(type(pipe), "set_epoch"):
                pipe.set_epoch(number)

    def stream_size(self, reader: Reader) -> int | None:
        is_plain = all(type(node.pipe) is ShardingFilter for node in self.sharders)
        if reader.shard.total > 1 and not is_plain:
            return None
        with self._sharded(reader):
            return self._caller(reader)(known_length, self.pipe)  # type: ignore[no-any-return]

    def seed(self, reader: Reader, shuffler: int) -> int:
        return seed_from(reader.pass_.seed_of(self), shuffler)

    def opening_seed(self, reader: Reader) -> int:
        return seed_from(reader.pass_.seed, reader.pass_.number)

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        if position.get("ended"):
            return
        position["holds"], pass_, call = True, reader.pass_, self._caller(reader)
        for data in self._wrapped if get_worker_info() else ():
            refuse_if_reads_once(data)
        with self._sharded(reader), contextlib.ExitStack() as stack:
            for number, (pipe, *_) in enumerate(self.shufflers if pass_.is_seeded else ()):
                pipe.set_seed(self.seed(reader, number))
                if not pass_.shuffles and hasattr(pipe, "set_shuffle"):
                    pipe.set_shuffle(False)
                    stack.callback(pipe.set_shuffle, True)
            loaders = self._wrapped if pass_.is_seeded else []
            with samplers_seeded(loaders, self.opening_seed(reader)):
                items = call(iter, self.pipe)
                item = call(next, items, _END)
            while item is not _END:
                yield item
                item = call(next, items, _END)
        position.update(holds=False, ended=True)

    def _caller(self, reader: Reader) -> Callable[..., Any]:
        """Gives a way to call a function, during which our pipes in the graph read for `reader`."""
        inputs = []
        for (pipe, before_filter, _), step in zip(self.ours, self.inputs, strict=True):
            if before_filter and reader.shard.total > 1:
                refuse_shares(step, reader.shard)
            inputs.append((pipe, (step, reader.whole() if before_filter else reader)))

        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            for pipe, what_to_read in inputs:
                pipe.assigned = what_to_read
            try:
                return function(*arguments)
            finally:
                for pipe, _ in inputs:
                    pipe.assigned = None

        return call if inputs else operator.call

    @contextlib.contextmanager
    def _sharded(self, reader: Reader) -> Iterator[None]:
        """With no loader and one reader, the pipes stay as their user has set them up."""
        is_managed = reader.pass_.is_seeded or reader.shard.total > 1
        hidden = any(node.before_filter for node in self.sharders) or self.is_a_share(reader.shard)
        if reader.shard.total > 1 and self.sharders and hidden:
            raise RuntimeError(SHARDED_TWICE.format("an earlier pipe"))
        pipes, own = [node.pipe for node in self.sharders if is_managed], [reader.shard]
        for pipe in pipes:
            _shards.setdefault(id(pipe), []).append(own)
            _apply_latest_shard(pipe)
        try:
            yield
        finally:
            for pipe in pipes:
                _shards[id(pipe)] = [held for held in _shards[id(pipe)] if held is not own]
                _apply_latest_shard(pipe)

    def __repr__(self) -> str:
        return f"{type(self.pipe).__name__}({', '.join(map(repr, self.inputs))})"


def _apply_latest_shard(pipe: Any) -> None:
    held = _shards[id(pipe)]
    shard = held[-1][0] if held else Shard()
    if not held:
        del _shards[id(pipe)]
    has_groups = len(inspect.signature(pipe.apply_sharding).parameters) > 2
    pipe.apply_sharding(shard.total, shard.number, *[SHARDING_PRIORITIES.DEFAULT] * has_groups)


def _shards_itself(pipe: Any) -> bool:
    return not isinstance(pipe, OurPipe) and hasattr(type(pipe), "apply_sharding")


def _nodes(graph: Any, before_filter: bool) -> Iterator[_Node]:
    for pipe, sources in graph.values():
        yield _Node(pipe, before_filter, not sources)
        yield from _nodes(sources, before_filter or _shards_itself(pipe))


def _is_sharded(graph: Any) -> bool:
    """Whether every way to a source passes something that shards."""
    return bool(graph) and all(
        isinstance(pipe, IterDataPipe) and pipe.step.shards
        if isinstance(pipe, OurPipe)
        else _shards_itself(pipe) or _is_sharded(sources)
        for pipe, sources in graph.values()
    )


def _spell(pipe: Any) -> str:
    attributes = vars(pipe)
    details = [f"{name}={attributes[name]}" for name in _SETTINGS if name in attributes]
    details += filter(None, [getattr(attributes.get("filter_fn"), "__name__", None)])
    details += [hook for hook in ("apply_sharding", "set_seed") if hasattr(type(pipe), hook)]
    return ", ".join(details)

"""`Step`: one step of a pipe. It holds options and inputs, and never any progress.

A step is *indexed* if its inputs are, unless it has to see the rows, as a filter does. Then `index`
gives its items by number, and any reader can make any of them. Otherwise it is a *stream*, and
`stream` gives one reader's items in order.
"""

import copy
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, Self, TypeAlias, TypeVar

from ...batching.sizing import SizeRule
from ...containers.deferred import DeferredBatch
from .index import Index, Left
from .notes import spell_rows
from .ranges import ENDLESS
from .restarts import Position
from .seeds import draw_seed, seed_from, seeded
from .shards import Schedule, Shard

T = TypeVar("T")
Quality: TypeAlias = Literal[
    "runs_user_code", "shuffles", "takes_seed", "asks_for_shard", "is_slow"
]


class Pass(NamedTuple):
    """All that the items of a pass depend on, other than the pipe itself."""

    seed: int = 0
    number: int = 0  # the epoch, or under a cycle or a mix the pass over that source
    ranks: int = 1
    workers: int = 1
    # A number for each step that shuffles without a seed of its own, so that they all differ.
    salts: Mapping[object, int] = {}
    # With no loader, such steps draw their seeds as torch's do, and keep them here.
    drawn: dict[Hashable, int] | None = None
    shuffles: bool = True  # false under DataLoader(shuffle=False), which turns those steps off
    is_ours: bool = True  # false under torch's DataLoader, which seeds user code and knows no epoch
    peeks: int = 0  # how many earlier epochs were left unfinished since an epoch was last set
    folder: str | None = None  # where the processes of a rank share their plans

    @property
    def is_seeded(self) -> bool:
        """Whether a loader gives the seeds."""
        return self.drawn is None

    def salted(self, step: "Step", name: str = "") -> "Pass":
        """This pass for all of `step`. A `name` sets it apart from other pipes in the same pass."""
        first = zlib.crc32(name.encode()) << 16
        tokens = dict.fromkeys(each.token for each in step.walk() if each.takes_seed)
        return self._replace(salts=dict(zip(tokens, itertools.count(first))))

    def seed_of(self, step: "Step") -> int:
        """The seed that all readers share for a step that has `takes_seed`."""
        if self.drawn is None:
            return seed_from(self.seed, self.number, self.salts[step.token])
        key = self.salts[step.token], self.number
        return self.drawn[key] if key in self.drawn else self.drawn.setdefault(key, draw_seed())


@dataclasses.dataclass
class Clock:
    step: int = 0  # the number of the batch that is being made


class Reader(NamedTuple):
    """Who reads a stream, and in which pass."""

    pass_: Pass
    shard: Shard
    clock: Clock
    first_rows: dict[Any, Any] | None = None  # gets digests of how each iterable begins its pass

    @classmethod
    def alone(cls, step: "Step") -> "Reader":
        """The only reader of the first pass, with no loader."""
        return cls(Pass(drawn={}).salted(step), Shard(), Clock())

    def whole(self) -> "Reader":
        """This reader, if it is to read the items of all."""
        return self._replace(shard=Shard())

    def in_chunks(self) -> "Reader":
        """This reader, for a step that reads chunks under its own seeds, and counts those."""
        return self._replace(clock=Clock())

    def in_pass(self, number: int) -> "Reader":
        return self._replace(pass_=self.pass_._replace(number=number))

    def seeded(self, key: Hashable, function: Callable[..., T], *arguments: Any) -> T:
        """Call `function`, under a loader with random numbers that `key` and the pass decide."""
        if not self.pass_.is_seeded:
            return function(*arguments)
        return seeded(seed_from(self.pass_.seed, self.pass_.number, key), function, *arguments)


class Step:
    # What a kind of step is. These are about the step alone, and not about its inputs.
    name = ""
    keeps_items = False  # its items are those of its inputs, though maybe not all or in order
    is_order = False  # see `orders`
    runs_user_code = False
    shuffles = False  # its order differs from one pass to the next
    takes_seed = False  # see `Pass.seed_of`
    asks_for_shard = False  # torch's DataLoader is to shard it, with no sharding_filter
    is_slow = False  # it is slow to jump in, so each reader should get neighbouring items

    def __init__(self, *inputs: "Step") -> None:
        self.inputs = inputs
        self.token = object()  # the same in a copy
        # What follows from the inputs, unless a step says otherwise.
        self.indexed: bool = all(each.indexed for each in inputs)
        self.shards: bool = all(each.shards for each in inputs)  # each reader gets its own items
        self.endless: bool = any(each.endless for each in inputs)
        kept = inputs if self.keeps_items else ()
        self.defers: bool = any(each.defers for each in kept)  # an item may be a `DeferredBatch`
        self.batched: bool = bool(kept) and all(each.batched for each in kept)
        self.drop_last: bool = bool(kept) and all(each.drop_last for each in kept)

    @property
    def source(self) -> "Step":
        return self.inputs[0]

    def options(self) -> dict[str, Any]:
        """What decides which rows go where, in plain values. A state is checked against these."""
        return {}

    def free_options(self) -> tuple[str, ...]:
        """Those that may change in mid-epoch, unless an order or a stream follows."""
        return ()

    def named_inputs(self) -> dict[str, "Step"]:
        return {str(number): each for number, each in enumerate(self.inputs)}

    def announce(self, number: int) -> None:
        """Tell any wrapped dataset which pass comes."""
        for each in self.inputs:
            each.announce(number)

    def plan_ahead(self, pass_: Pass) -> None:
        """Begin any slow planning for a pass that comes soon."""
        for each in self.inputs:
            each.plan_ahead(pass_)

    def expect_reader(self, epoch: int | None = None) -> None:
        """Note a new iterator, which may not come to this step until later, or a loader's epoch."""
        for each in self.inputs:
            each.expect_reader(epoch)

    def note_end(self) -> None:
        """Note that an iterator has come to its end."""
        for each in self.inputs:
            each.note_end()

    def is_a_share(self, shard: Shard) -> bool:
        """Whether this source is known to give a reader only a part of the rows, by itself."""
        return False

    def spell(self, rows: list[int]) -> str:
        """Some rows of this source, as an error names them."""
        return f"{spell_rows(rows)} of {self!r}"

    # As an indexed pipe

    def index(self, pass_: Pass, left: Left = None) -> Index:
        """The items of a pass, or of what `Index.keep` has left of it."""
        raise NotImplementedError

    def get(self, item: Any) -> Any:
        """One item of a map-style pipe."""
        raise NotImplementedError

    def __len__(self) -> int:
        """The length of a map-style pipe."""
        return len(self.source)

    def __bool__(self) -> bool:
        return True

    # As a stream. Where one begins on an indexed pipe, each reader gets its share of that.

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        raise NotImplementedError

    def stream_size(self, reader: Reader) -> int | None:
        return None

    def read(self, reader: Reader, position: Position) -> Iterator[Any]:
        """This reader's items, from a position that they keep up to date. See `restarts`."""
        return (Share(self) if self.indexed else self).stream(reader, position)

    def items(self, reader: Reader, position: Position) -> Iterator[Any]:
        """`read`, for code that cannot take a `DeferredBatch`."""
        items = self.read(reader, position)
        return map(gathered, items) if self.defers else items

    def count(self, reader: Reader) -> int | None:
        """How many items `read` gives from the start, if that is known."""
        return (Share(self) if self.indexed else self).stream_size(reader)

    # The graph

    def walk(self) -> list["Step"]:
        """This step and all before it, each once, from the end of the pipe to its sources."""
        found = {id(self): self}
        for each in self.inputs:
            found |= {id(step): step for step in each.walk()}
        return list(found.values())

    def sources(self) -> list["Step"]:
        return [step for step in self.walk() if not step.inputs]

    def has(self, quality: Quality) -> bool:
        """Whether this step or any before it is of that kind."""
        return any(getattr(step, quality) for step in self.walk())

    def with_inputs(self, *inputs: "Step") -> Self:
        changed = copy.copy(self)
        changed.inputs = inputs
        return changed

    def padded_by(self, rule: SizeRule) -> "Step":
        """What to read instead, so that planners know the sizes that its batches are padded to."""
        if not self.keeps_items:
            return self
        inputs = tuple(each.padded_by(rule) for each in self.inputs)
        return self if inputs == self.inputs else self.with_inputs(*inputs)

    def arguments(self) -> str:
        """What stands between the brackets in a `repr`."""
        return ", ".join(map(repr, self.inputs[1:]))

    def __repr__(self) -> str:
        return f"{self.source!r}.{self.name}({self.arguments()})"


class Share(Step):
    """The stream of one reader's share of an indexed pipe.

    With `in_turns`, its k-th item is the one that a `sharding_filter` would give it.
    """

    keeps_items = True

    def __init__(self, source: Step, *, even: bool = False, in_turns: bool = False) -> None:
        super().__init__(source)
        self.indexed, self.even, self.in_turns = False, even, in_turns

    @functools.cached_property
    def _stretches(self) -> bool:
        return not self.in_turns and self.source.has("is_slow")

    def schedule(self, reader: Reader) -> Schedule:
        shard, drop = reader.shard, 1 if self.drop_last else None
        index = self.source.index(reader.pass_._replace(ranks=shard.ranks, workers=shard.workers))
        return Schedule(index, shard, even=self.even, drop=drop, stretches=self._stretches)

    def stream_size(self, reader: Reader) -> int:
        turns, shard = self.schedule(reader).turns, reader.shard
        return ENDLESS if turns == ENDLESS else len(range(shard.number, turns, shard.total))

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        schedule, shard, done = self.schedule(reader), reader.shard, position.get("items", 0)
        turns = range(shard.number, schedule.turns, shard.total)[done:]
        for position["items"], item in enumerate(schedule.read(turns), done + 1):
            yield item

    def __repr__(self) -> str:
        return repr(self.source)


def gathered(item: Any) -> Any:
    return item.columns() if isinstance(item, DeferredBatch) else item


def name_of(function: Any) -> str:
    """A function or stage as a `repr` shows it."""
    return getattr(function, "__name__", None) or repr(function)

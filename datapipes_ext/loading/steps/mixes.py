"""`mix`: drawing on several sources in fixed proportions."""

import collections
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...batching.mixing import Stop, Turns, quotas, refuse_empty, take_turns
from ...containers.dtypes import Array
from ...containers.packed import PackedBatch
from ...errors import quote
from ..model.index import Choice, Index, Left, Subset
from ..model.orders import Order
from ..model.ranges import ENDLESS, Items, Ranges, as_array, capped
from ..model.restarts import Position, of_input
from ..model.seeds import seed_from
from ..model.step import Pass, Reader, Step, gathered
from ..sources.datasets import warn_of_fixed_rows, within
from .cycles import PASSES_PER_EPOCH, cycled, stream_passes, until_empty
from .filters import ShardingFilter
from .joins import Concat
from .shuffles import Picked

_MOST_ITEMS = 2**40
_END: Any = object()


class SameColumns:
    """Checks that the first item of each source has the columns of the others."""

    def __init__(self) -> None:
        self._names: dict[Any, list[Any] | None] = {}

    def check(self, source: Any, item: Any) -> None:
        if source in self._names:
            return
        item = gathered(item)
        # `join_sequences` reads only some fields of packed rows, and checks those itself.
        item = None if type(item) is PackedBatch else item
        item = item[0] if isinstance(item, list) and item else item
        own = self._names[source] = list(item) if isinstance(item, Mapping) else None
        for other, names in self._names.items():
            for name in (*own, *names) if own and names else ():
                if (name in own) != (name in names):  # type: ignore[operator]
                    has, lacks = (source, other) if name in own else (other, source)  # type: ignore[operator]
                    raise ValueError(
                        f"Source {quote(has)} has the column {quote(name)}, and source "
                        f"{quote(lacks)} does not. Give them the same columns before you mix them."
                    )


class Mix(Step):
    """The items of several pipes. Each goes on from one pass, or epoch, into the next.

    Without `weights`, each item comes once, unless the mix has no end.
    """

    name = "mix"
    keeps_items = asks_for_shard = True

    def __init__(
        self, sources: Mapping[Any, Step], weights: list[float] | None, stop: Stop, seed: int
    ) -> None:
        steps = list(sources.values())
        super().__init__(*(each if each.shards else ShardingFilter(each) for each in steps))
        self.names, self.weights, self.stop, self.seed = list(sources), weights, stop, seed
        self.is_named = isinstance(self.names[0], str)
        sizes = [self._size(each) for each in steps] if self.indexed or not weights else []
        self._shares: Sequence[float] = weights or [*map(_as_weight, sizes)]
        ends = [each.endless for each, share in zip(steps, self._shares, strict=True) if share]
        self.endless = stop == "never" or (bool(ends) and (all if stop == "first" else any)(ends))
        for name, size, weight in zip(self.names, sizes, weights or (), strict=False):
            if weight and size == 0:
                raise refuse_empty(name)
        if self.indexed and not self.endless:
            self._quotas(sizes)  # which raises if there are too many

    @staticmethod
    def _size(source: Step) -> int | None:
        return source.count(Reader.alone(source))

    def options(self) -> dict[str, Any]:
        weights = self.weights and dict(zip(self.named_inputs(), self.weights, strict=True))
        return {"names": self.names, "weights": weights, "stop": self.stop, "seed": self.seed}

    def free_options(self) -> tuple[str, ...]:
        return ("names", "weights", "sources") if self.is_named and self.stop == "never" else ()

    def named_inputs(self) -> dict[str, Step]:
        return dict(zip(map(str, self.names), self.inputs, strict=True))

    def _pass_of(self, number: int, pass_: Pass) -> Pass:
        """Its name alone sets a named source's shuffles apart, so that the others may change."""
        return pass_.salted(self.inputs[number], self.names[number]) if self.is_named else pass_

    def plan_ahead(self, pass_: Pass) -> None:
        """Each source plans its own next pass."""

    def _quotas(self, sizes: Sequence[Any]) -> list[int]:
        if self.weights is None:
            return list(sizes)
        finite = [None if size == ENDLESS else size for size in sizes]
        return quotas(finite, self.weights, self.stop, _MOST_ITEMS)

    def index(self, pass_: Pass, left: Left = None) -> Index:
        # With an end, the epochs take one stretch after another of the same passes.
        first = pass_._replace(number=pass_.number if self.endless else 0)
        passes = [self._pass_of(number, first) for number in range(len(self.inputs))]
        sizes = [each.index(own).size for each, own in zip(self.inputs, passes, strict=True)]
        counts = None if self.endless or left is not None else self._quotas(sizes)
        inputs, left = {}, dict(left or {})
        for number, (key, source) in enumerate(self.named_inputs().items()):
            if not self._shares[number]:
                continue
            cycle, own = cycled(source), left.pop(key, None)
            if counts is not None:
                wanted = Subset.between(
                    *(n * counts[number] for n in (pass_.number, pass_.number + 1))
                )
                own = cycle.index(passes[number]).keep(wanted)
            inputs[self.names[number]] = cycle.index(passes[number], own)
        weights = [share for share in self._shares if share]
        slow = zip(self.inputs, sizes, self._shares, strict=True)
        # Within so many items, each source that is slow to jump in gets through a whole pass.
        stretch = max(
            (
                min(size * sum(weights) / share, _MOST_ITEMS)
                for each, size, share in slow
                if share and each.has("is_slow")
            ),
            default=1,
        )
        return _Mixed(inputs, weights, seed_from(self.seed, pass_.number), int(stretch), left)

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        sources = [self._passes(number, reader, position) for number in range(len(self.inputs))]
        owing = {
            n for n, share in enumerate(self._shares) if share and not position.get(f"ended{n}")
        }
        if not owing and not self.endless:
            return
        columns, done = SameColumns(), position.get("turns", 0)
        turns = take_turns(self._shares, (self.seed, reader.shard.number), done)
        for turn, number in enumerate(turns, done + 1):
            first_pass, later_passes = sources[number]
            item = next(first_pass, _END)
            if item is _END and number in owing:
                owing.remove(number)
                position[f"ended{number}"] = True
                if not self.endless and (not owing or (self.stop == "first" and self.weights)):
                    position |= {f"ended{other}": True for other in owing}
                    self._warn_of_unread(owing, reader)
                    return
            if item is _END and (self.weights or self.endless):
                item = next(later_passes, _END)
                if item is _END:
                    raise refuse_empty(self.names[number], _where(reader))
            if item is not _END:
                columns.check(self.names[number], item)
                position["turns"] = turn
                yield item

    def _warn_of_unread(self, unfinished: set[int], reader: Reader) -> None:
        fixed = [self.names[n] for n in sorted(unfinished) if not self.inputs[n].has("shuffles")]
        if fixed and reader.pass_.number:
            warnings.warn(
                'A mix with a stream begins every source anew in each epoch. With stop="first", '
                f"any later rows of source {quote(fixed[0])} are never read, unless it shuffles "
                'itself. Shuffle it, or pass stop="never" and end the pipe with a header.',
                stacklevel=2,
            )

    def _passes(
        self, number: int, reader: Reader, position: Position
    ) -> tuple[Iterator[Any], Iterator[Any]]:
        """One reader's items in its first pass over a source, and in all later ones."""
        epoch, own = reader.pass_.number, of_input(position, number)
        later = (epoch + 1) * PASSES_PER_EPOCH % 2**31  # a dataset may seed NumPy with it
        numbers = itertools.chain([epoch], itertools.count(later))
        reader = reader._replace(pass_=self._pass_of(number, reader.pass_))
        passes = stream_passes(self.inputs[number], reader, own, numbers, rotates=True)
        return iter(()) if own.get("passes") else next(passes), until_empty(passes, reader)

    def stream_size(self, reader: Reader) -> int | None:
        return ENDLESS if self.endless else None

    def __repr__(self) -> str:
        sources = self.named_inputs() if self.is_named else list(self.inputs)
        return f"mix({sources}, weights={self.weights}, stop={self.stop!r}, seed={self.seed})"


def _as_weight(size: int | None) -> int:
    if size is None or size == ENDLESS:
        raise TypeError(
            "mix weighs its sources by their sizes, but not all of these have a length. Pass "
            "weights."
        )
    return size


def _where(reader: Reader) -> str:
    if reader.shard.total == 1:
        return ", or gives nothing when it is read again"
    return f", or has fewer shards than there are workers and ranks ({reader.shard.total})"


class _Mixed(Choice):
    """All the items of `inputs` or, if those have no end, so many of each as `weights` say.

    `absent` is what is left of sources that take no part, which the state keeps for their return.
    """

    def __init__(
        self, inputs: dict[Any, Index], weights: list[float], seed: int, stretch: int, absent: Left
    ) -> None:
        self._inputs, self._names, self._absent = inputs, list(inputs), absent
        sizes = [each.size for each in inputs.values()]
        self.size = capped(sum(sizes))
        self._turns = Turns(weights if self.size == ENDLESS else sizes, self.size, seed)
        self._stretch = stretch if self.size == ENDLESS or stretch == 1 else max(self.size, 1)
        self._columns = SameColumns()

    def locate(self, item: int) -> tuple[Any, int]:
        source, at = self._turns.at(item)
        return self._names[source], at

    def input(self, key: Any) -> Index:
        return self._inputs[key]

    def _read_input(self, key: Any, items: list[int], part: str) -> Iterator[Any]:
        found = self._inputs[key].read(items, part)
        first = next(found)
        self._columns.check(key, first)
        yield first
        del first
        yield from found

    def stretch(self, item: int) -> range:
        start = item - item % self._stretch
        return range(start, min(start + self._stretch, self.size))

    def subsets(self, wanted: Subset) -> Mapping[str, tuple[Index, Subset]]:
        endless = [ENDLESS] * len(self._names)
        bounds = [
            [endless if at == ENDLESS else self._turns.before(at) for at in pair]
            for pair in wanted.whole
        ]
        parts = collections.defaultdict(list)
        for item, part in wanted.parts:
            name, at = self.locate(item)
            parts[name].append((at, part))
        return {
            str(name): (index, Subset(Ranges((a[n], b[n]) for a, b in bounds), parts[name]))
            for n, (name, index) in enumerate(self._inputs.items())
        }

    def keep(self, wanted: Subset) -> Left:
        own = {key: index.keep(some) for key, (index, some) in self.subsets(wanted).items()}
        return self._absent | own


class MixedRows(Order):
    """A fixed choice of the rows of several map-style pipes, which are numbered end to end."""

    name = "mix"
    keeps_items = True

    def __init__(
        self, sources: Sequence[Step], rows: Array, options: dict[str, Any], *, is_sample: bool
    ) -> None:
        super().__init__(Concat(*sources))
        self.rows, self._options, self._warns = rows, options, is_sample

    def options(self) -> dict[str, Any]:
        return self._options

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        return Picked(self.source.index(pass_), len(self), lambda: self._picker(pass_.number))

    def _picker(self, number: int) -> Any:
        if number and self._warns:
            self._warns = False
            warn_of_fixed_rows()
        return self._pick

    def _pick(self, items: Items) -> Items:
        return self.rows[as_array(items)]

    def __len__(self) -> int:
        return len(self.rows)

    def get(self, item: Any) -> Any:
        return self.source.get(self.rows.item(within(item, len(self))))

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self._options.items())
        return f"mix({list(self.source.inputs)}, {shown})"


def source_names(step: Step) -> dict[Step, Any]:
    """The name of each source of a pipe: that in its mix, or else its number."""
    names: dict[Step, Any] = {source: number for number, source in enumerate(step.sources())}
    for mix in reversed(step.walk()):
        if isinstance(mix, Mix) and mix.is_named:
            for name, each in mix.named_inputs().items():
                sources = each.sources()
                names |= {own: f"{name}/{names[own]}" if sources[1:] else name for own in sources}
    return names

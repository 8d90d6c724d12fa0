"""`zip` and `concat`."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..model.index import Choice, Index, Left, Subset
from ..model.orders import Order
from ..model.ranges import Items, capped
from ..model.restarts import Position, of_input
from ..model.shards import Shard
from ..model.step import Pass, Reader, Share, Step, gathered
from ..sources.datasets import is_position, within
from ..sources.torch_graphs import TorchGraph
from .batches import Batch
from .cycles import Cycle
from .filters import ShardingFilter, Unbatch
from .headers import Header
from .maps import Map
from .shuffles import Shuffle
from .unzip.columns import Column
from .unzip.zipped import CurrentRows, ZippedColumn, whole_unzips


class Zip(Order):
    """It gives the same pairs for any number of readers."""

    name = "zip"

    def __init__(self, *sides: Step) -> None:
        _refuse_other_orders(sides)
        steps, self.unzipped = _rejoined(sides)
        super().__init__(*(steps if all(step.indexed for step in steps) else _aligned(steps)))
        self.sides, self.endless = sides, all(side.endless for side in sides)
        self.batched = all(step.batched for step in steps)
        self.drop_last = all(step.drop_last for step in steps)

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        return _Pairs(self, pass_)

    def together(self, make: Callable[..., tuple[Any, ...]], *arguments: Any) -> tuple[Any, ...]:
        """Make one item. The columns of an `unzip` share their rows for that long."""
        try:
            return make(*arguments)
        finally:
            for rows in self.unzipped:
                rows.values.clear()

    def __len__(self) -> int:
        return min(map(len, self.inputs))

    def get(self, item: Any) -> Any:
        item = within(item, len(self)) if self.indexed and is_position(item) else item
        return self.together(tuple, (side.get(item) for side in self.inputs))

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        sides = [side.items(reader, of_input(position, n)) for n, side in enumerate(self.inputs)]
        return zip(*sides, strict=False)

    def stream_size(self, reader: Reader) -> int | None:
        counts: list[Any] = [side.count(reader) for side in self.inputs]
        return None if None in counts else min(counts)


class _Pairs(Index):
    def __init__(self, step: Zip, pass_: Pass) -> None:
        self._zip, self._steps = step, step.inputs
        self._sides = [side.index(pass_) for side in step.inputs]
        self.size = min(side.size for side in self._sides)

    def read(self, items: Items, part: str = "") -> Iterator[Any]:
        pairs = zip(self._steps, (side.read(items, part) for side in self._sides), strict=True)
        sides = [map(gathered, own) if step.defers else own for step, own in pairs]
        rows = zip(*sides, strict=True)
        if not self._zip.unzipped:
            return rows
        return (self._zip.together(next, rows) for _ in range(len(items)))

    def pieces(self, item: int, part: str) -> Iterable[tuple[Index, int, str]]:
        return [(side, item, part) for side in self._sides]

    def subsets(self, wanted: Subset) -> Mapping[str, tuple[Index, Subset]]:
        return {str(number): (side, wanted) for number, side in enumerate(self._sides)}

    def stretch(self, item: int) -> range:
        steps = zip(self._steps, self._sides, strict=True)
        own = next((side for step, side in steps if step.has("is_slow")), self._sides[0])
        around = own.stretch(item)
        return range(around.start, min(around.stop, self.size))


def _rejoined(sides: Sequence[Step]) -> tuple[Sequence[Step], list[CurrentRows]]:
    """Indexed sides that read each whole `unzip` once, or else the sides as they are."""
    shared = {unzip: CurrentRows() for unzip in whole_unzips(sides)}
    rejoined: list[Any] = [_with_zipped_columns(side, shared) for side in sides]
    if shared and all(side is not None and side.indexed for side in rejoined):
        return rejoined, list(shared.values())
    return sides, []


def _with_zipped_columns(step: Step, shared: Mapping[Any, CurrentRows]) -> Step | None:
    """`step` over zipped columns, or None if it may read a row before the zip asks for it."""
    if isinstance(step, Share):  # which an earlier zip put beside a stream
        return _with_zipped_columns(step.source, shared)
    if not any(isinstance(each, Column) and each.unzip in shared for each in step.walk()):
        return step
    inputs: list[Any] = [_with_zipped_columns(each, shared) for each in step.inputs]
    if not all(each is not None and each.indexed for each in inputs):
        return None
    rebuilt = step.with_inputs(*inputs)
    if isinstance(rebuilt, Column):
        return ZippedColumn(rebuilt, shared[rebuilt.unzip]) if rebuilt.unzip in shared else None
    rebuilt.indexed = True
    is_plain = isinstance(step, Map | Batch | Zip | Shuffle | ShardingFilter | Header | Cycle)
    return rebuilt if is_plain else None


def _refuse_other_orders(sides: Sequence[Step]) -> None:
    """One seed gives tables of one size one order, but the order of Parquet follows its layout."""
    found: dict[Any, tuple[Step, Any]] = {}
    # Batches of two sizes pair no rows, unless they are taken apart.
    unbatches = any(isinstance(step, Unbatch) for side in sides for step in side.walk())
    for step in (step for side in sides for step in side.sources()):
        if step.is_slow and step.shuffles:
            own, shape = step.options(), step.shape(Pass())  # type: ignore[attr-defined]
            kind = own["seed"], own["rows"], unbatches or shape["batch_size"]
            other, layout = found.setdefault(kind, (step, (own["layout"], shape)))
            if layout != (own["layout"], shape):
                raise ValueError(
                    f"{other!r} and {step!r} have as many rows and one seed, but their row groups, "
                    "the sizes of their rows or their options differ, so zip would pair rows that "
                    "do not belong together. Put the columns in the same files, or zip them "
                    "unshuffled. If the rows are not meant to match, give each its own seed."
                )


def _aligned(sides: Sequence[Step]) -> list[Step]:
    """Streams whose k-th items belong together, in each reader."""
    ordered = [side for side in sides if _keeps_order(side)]
    differ = len({*map(_regrouping, ordered)}) > 1
    return [
        Share(side, in_turns=not _is_shuffled_parquet(side))
        if side.indexed
        else ShardingFilter(side)
        if differ and side in ordered
        else side
        for side in sides
    ]


def _is_shuffled_parquet(side: Step) -> bool:
    """If so, only Parquet with the same seed matches it, and a stream reads that in stretches."""
    return all(step.is_slow and step.shuffles for step in side.sources())


def _keeps_order(side: Step) -> bool:
    """Whether it is shared out by us, and has one order that a pair could rely on."""
    own = any(step.is_a_share(Shard()) for step in side.walk())
    return side.shards and not own and not side.has("shuffles")


def _regrouping(step: Step) -> tuple[Any, ...]:
    """The steps after the sharding that make a reader's items depend on the number of readers."""
    if step.indexed or isinstance(step, ShardingFilter | Share):
        return ()
    if isinstance(step, TorchGraph):  # Parquet is shared out in stretches, and not in turns
        return (step.token,) * step.has("is_slow")
    if isinstance(step, Map | Zip | Column):
        return tuple(dict.fromkeys(each for side in step.inputs for each in _regrouping(side)))
    return (*_regrouping(step.source), step.batch_size) if type(step) is Batch else (step.token,)


class Concat(Step):
    name = "concat"
    keeps_items = True

    def index(self, pass_: Pass, left: Left = None) -> Index:
        def index_of(number: int) -> Index:
            return self.inputs[number].index(pass_, left and left[str(number)])

        inputs = [*map(index_of, range(len(self.inputs)))]
        return EndToEnd(inputs, index_of if self.has("is_slow") else None)

    def __len__(self) -> int:
        return sum(map(len, self.inputs))

    def get(self, item: Any) -> Any:
        item = within(item, len(self))
        for each in self.inputs:
            if item < len(each):
                break
            item -= len(each)
        return each.get(item)

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        for number, each in enumerate(self.inputs):
            yield from each.read(reader, of_input(position, number))

    def stream_size(self, reader: Reader) -> int | None:
        counts: list[Any] = [each.count(reader) for each in self.inputs]
        return None if None in counts else capped(sum(counts))


class EndToEnd(Choice):
    """`renew` makes an input afresh once it has been read, which frees any rows that it holds."""

    def __init__(
        self, inputs: Sequence[Index], renew: Callable[[int], Index] | None = None
    ) -> None:
        self._inputs, self._renew, self._reading = list(inputs), renew, 0
        sizes = (each.size for each in inputs)
        self._starts = [*map(capped, itertools.accumulate(sizes, initial=0))]
        self.size = self._starts[-1]

    def locate(self, item: int) -> tuple[int, int]:
        key = bisect.bisect_right(self._starts, item) - 1
        return key, item - self._starts[key]

    def input(self, key: int) -> Index:
        return self._inputs[key]

    def _read_input(self, key: int, items: list[int], part: str) -> Iterator[Any]:
        if self._renew is not None and key != self._reading:
            self._inputs[self._reading], self._reading = self._renew(self._reading), key
        yield from self._inputs[key].read(items, part)

    def subsets(self, wanted: Subset) -> Mapping[str, tuple[Index, Subset]]:
        bounds = enumerate(itertools.pairwise(self._starts))
        return {str(key): (self._inputs[key], wanted.within(*own)) for key, own in bounds}

"""Shuffling: all the items of a map-style pipe, or a stream within a buffer."""

import functools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...batching.orders import Permutation
from ..model.index import Index
from ..model.orders import Order
from ..model.ranges import Items, as_array, as_ints
from ..model.restarts import Position, of_input
from ..model.seeds import seed_from
from ..model.step import Pass, Reader, Step
from ..sources import fingerprints


class Shuffle(Order):
    """All items, or those at `indices`, in a new order in each pass. It needs no memory.

    Shuffles of as many items with the same `seed` have the same order. Without one, each differs.
    """

    name = "shuffle"
    keeps_items = shuffles = True

    def __init__(
        self, source: Step, *, seed: int | None = None, indices: Sequence[Any] | None = None
    ) -> None:
        super().__init__(source)
        self.seed, self.takes_seed = seed, seed is None
        self.indices = None if indices is None else list(indices)
        self.indexed = self.shards = True
        if indices is None:
            len(source)  # which raises if there is none

    def options(self) -> dict[str, Any]:
        chosen = {} if self.indices is None else {"data": fingerprints.of_data(self.indices)}
        return {"seed": self.seed, "indices": self.indices and len(self.indices), **chosen}

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        source = self.source.index(pass_)
        size = source.size if self.indices is None else len(self.indices)
        return Picked(source, size, functools.partial(self._picker, pass_, size))

    def _picker(self, pass_: Pass, size: int) -> Callable[[Items], Items]:
        order: Callable[[Items], Items]
        if self.seed is not None:
            order = Permutation(size, seed_from(self.seed, pass_.seed, pass_.number)).take
        else:
            order = Permutation(size, pass_.seed_of(self)).take if pass_.shuffles else as_array
        if (indices := self.indices) is None:
            return order
        return lambda items: [indices[at] for at in as_ints(order(items))]


class Picked(Index):
    """Items of `source` by their numbers, which a function that is made on first use gives."""

    def __init__(
        self, source: Index, size: int, picker: Callable[[], Callable[[Items], Items]]
    ) -> None:
        self._source, self.size, self._picker = source, size, functools.cache(picker)

    def read(self, items: Items, part: str = "") -> Iterator[Any]:
        return self._source.read(self._picker()(items), part)

    def gather(self, items: Items, counts: list[int], parts: Mapping[int, str]) -> Iterator[Any]:
        return self._source.gather(self._picker()(items), counts, parts)

    def pieces(self, item: int, part: str) -> Iterable[tuple[Index, int, str]]:
        return [(self._source, as_ints(self._picker()([item]))[0], part)]


class ShuffleBuffer(Step):
    """It gives the order that torch's does for the same seed."""

    name = "shuffle"
    keeps_items = shuffles = takes_seed = True

    def __init__(self, source: Step, buffer_size: int) -> None:
        super().__init__(source)
        self.indexed, self.buffer_size = False, buffer_size
        self.defers = False  # a deferred batch would keep its whole window of Parquet in memory

    def options(self) -> dict[str, Any]:
        return {"buffer_size": self.buffer_size}

    def seed(self, reader: Reader) -> int:
        return reader.pass_.seed_of(self)

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        items = self.source.items(reader, of_input(position))
        if not reader.pass_.shuffles:
            yield from items
            return
        position["holds"] = True
        below = random.Random(self.seed(reader)).randrange
        buffer: list[Any] = []
        for item in items:
            if len(buffer) < self.buffer_size:
                buffer.append(item)
            else:
                index = below(len(buffer))
                item, buffer[index] = buffer[index], item
                yield item
        while buffer:
            yield buffer.pop(below(len(buffer)))
        position["holds"] = False

    def stream_size(self, reader: Reader) -> int | None:
        return self.source.count(reader)

    def arguments(self) -> str:
        return f"buffer_size={self.buffer_size}"

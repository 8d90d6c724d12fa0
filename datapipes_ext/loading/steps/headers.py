"""`header`. Where only maps follow it, the loader takes it off and counts the steps itself."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from ..model.index import Choice, Index, Subset
from ..model.orders import Order
from ..model.restarts import Position, of_input
from ..model.step import Pass, Reader, Step


class Header(Order):
    """The first `limit` items for each rank that began the epoch."""

    name = "header"
    keeps_items = True

    def __init__(self, source: Step, limit: int) -> None:
        super().__init__(source)
        self.limit, self.endless = limit, False

    def options(self) -> dict[str, Any]:
        return {"limit": self.limit}

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        return First(self.source.index(pass_), self.limit * pass_.ranks)

    def _share(self, reader: Reader) -> int:
        return len(range(reader.shard.worker, self.limit, reader.shard.workers))

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        items, done = self.source.read(reader, of_input(position)), position.get("items", 0)
        items = itertools.islice(items, self._share(reader) - done)
        for position["items"], item in enumerate(items, done + 1):
            yield item
        given = position.get("items", 0)
        if self.source.endless and given < self._share(reader) and self.stream_size(reader) != 0:
            raise ran_dry(f"worker {reader.shard.worker} of rank {reader.shard.rank}", given)

    def stream_size(self, reader: Reader) -> int | None:
        count = self.source.count(reader)
        return None if count is None else min(count, self._share(reader))

    def arguments(self) -> str:
        return str(self.limit)


def ran_dry(reader: str, given: int) -> RuntimeError:
    return RuntimeError(
        f"This pipe has no end, but {reader} finds nothing to read after {given} items. Give every "
        "worker and rank a share of the data in each pass, and see that a filter leaves some of it."
    )


class First(Choice):
    def __init__(self, source: Index, count: int) -> None:
        self._source, self.size = source, min(source.size, count)

    def locate(self, item: int) -> tuple[str, int]:
        return "", item

    def input(self, key: str) -> Index:
        return self._source

    def subsets(self, wanted: Subset) -> Mapping[str, tuple[Index, Subset]]:
        return {"": (self._source, wanted)}

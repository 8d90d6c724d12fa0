"""Steps that make a stream by what they see of the items: `filter`, `unbatch` and sharding."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..model.index import Index, Left
from ..model.ranges import ENDLESS
from ..model.restarts import Position, of_input, restart_point
from ..model.step import Pass, Reader, Step, name_of
from ..sources.iterables import SHARDED_TWICE, refuse_shares
from .cycles import Cycle
from .maps import Map, is_list_of_rows, rows_in

# Seeding costs about as much as reading a few cheap rows, so several rounds share one seed.
_ROUNDS_PER_SEED = 8
_ITEMS_ARE_BATCHES = (
    "The items of this pipe are batches, so filter keeps or drops a whole batch. To filter rows, "
    "put .unbatch() before it, or filter the data with pyarrow or Polars first."
)


class Filter(Step):
    name = "filter"
    keeps_items = runs_user_code = True

    def __init__(self, source: Step, keeps: Callable[..., Any], columns: Any) -> None:
        super().__init__(source)
        self.indexed = self.defers = False
        self.keeps = keeps
        self.columns = columns if isinstance(columns, list | tuple | None) else [columns]

    def options(self) -> dict[str, Any]:
        return {"filter": getattr(self.keeps, "__name__", None)}

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        if reader.shard.total > 1 and (once := _one_pass(self.source)) is not None:
            # A reader's share may have no match. In the cycle of a stream, readers swap shares.
            return Cycle(self.with_inputs(once), None).stream(reader, position)
        keeps = self.keeps if self.columns is None else self._keeps_columns
        items = self.source.items(reader, position)
        if self.batched:
            return (batch for batch in items if _keeps_batch(keeps, batch))
        return (item for item in items if keeps(item))

    def _keeps_columns(self, item: Any) -> Any:
        return self.keeps(*[item[column] for column in self.columns or ()])

    def arguments(self) -> str:
        return name_of(self.keeps)


def _one_pass(step: Step) -> Step | None:
    """`step` without its endless indexed cycle, if the steps after that take one item at a time."""
    if isinstance(step, Cycle) and step.endless and step.indexed:
        return step.source
    is_by_item = isinstance(step, Map | Unbatch) or (step.indexed and type(step) is ShardingFilter)
    once = _one_pass(step.source) if is_by_item else None
    return None if once is None else step.with_inputs(once)


class _Column(list[Any]):
    """A column of text, which is never equal to one value, and so refuses that question."""

    def __eq__(self, other: object) -> bool:
        if other is not None and not isinstance(other, list):
            raise TypeError(f"A column of {len(self)} rows is compared with {other!r}.")
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other


def _keeps_batch(keeps: Callable[[Any], Any], batch: Any) -> bool:
    if type(batch) is dict and list in map(type, batch.values()):
        batch = {name: _Column(own) if type(own) is list else own for name, own in batch.items()}
    try:
        return bool(keeps(batch))
    except Exception as error:
        error.add_note(_ITEMS_ARE_BATCHES)
        raise


class Unbatch(Step):
    name = "unbatch"

    def __init__(self, source: Step, levels: int) -> None:
        super().__init__(source)
        self.indexed, self.levels = False, levels

    def options(self) -> dict[str, Any]:
        return {"unbatch_level": self.levels}

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        read = self.source.read if self.levels else self.source.items
        for batch in read(reader, of_input(position)):
            rows = _opened(batch, self.levels)
            position["holds"] = True
            yield from rows[:-1]
            position["holds"] = False
            yield from rows[-1:]

    def arguments(self) -> str:
        return "" if self.levels == 1 else str(self.levels)


def _opened(item: Any, levels: int) -> list[Any]:
    if levels == 0 or (levels < 0 and not is_list_of_rows(item)):
        return [item]
    rows = list(rows_in(item, "unbatch"))
    return rows if levels == 1 else [row for part in rows for row in _opened(part, levels - 1)]


class ShardingFilter(Step):
    """Every reader reads the whole of a stream, and keeps its turn of the items.

    On an indexed pipe it has nothing to do, but to ask torch's `DataLoader` for a shard.
    """

    name = "sharding_filter"
    keeps_items = asks_for_shard = True

    def __init__(self, source: Step) -> None:
        super().__init__(source)
        self.shards = True

    def options(self) -> dict[str, Any]:
        return {} if self.indexed else {"sharded": True}

    def index(self, pass_: Pass, left: Left = None) -> Index:
        return self.source.index(pass_, left)

    def stream_size(self, reader: Reader) -> int | None:
        size, shard = self.source.count(reader.whole()), reader.shard
        return size if size in (None, ENDLESS) else len(range(shard.number, size, shard.total))

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        if reader.shard.total == 1:
            return self.source.read(reader, position)
        refuse_shares(self.source, reader.shard)
        return self._take_turns(reader, position)

    def _take_turns(self, reader: Reader, position: Position) -> Iterator[Any]:
        """The source runs under seeds that all readers share, or each would see other items.

        Since those seeds are its own, this step can go back to any restart point of the source.
        """
        shard, whole = reader.shard, reader.whole().in_chunks()
        size, seen = _ROUNDS_PER_SEED * shard.total, position.get("seen", 0)
        inner = restart_point(of_input(position)) or {}
        items, skip = self.source.read(whole, inner), position.setdefault("given", 0)
        found = size
        while found == size:
            whole.clock.step = seen
            found, own = self.read_round(reader, seen, _own_items, items, size, shard.number)
            seen, point = seen + found, restart_point(inner)
            if found < size:
                _refuse_a_share(seen, self.source.count(whole), reader)
            for number, item in enumerate(own[skip:], skip + 1):
                position["given"] += 1
                if number == len(own) and point is not None:
                    position.update(seen=seen, input=point, given=0)
                yield item
            skip = max(skip - len(own), 0)

    def read_round(self, reader: Reader, seen: int, read: Callable[..., Any], *given: Any) -> Any:
        return reader.seeded(("sharding_filter", seen), read, *given)


def _own_items(items: Iterator[Any], size: int, first: int) -> tuple[int, list[Any]]:
    """How many of the next `size` items there were, and one reader's turns at them."""
    found, own, readers = 0, [], size // _ROUNDS_PER_SEED
    for found, item in enumerate(itertools.islice(items, size), 1):
        if (found - 1) % readers == first:
            own.append(item)
    return found, own


def _refuse_a_share(seen: int, length: int | None, reader: Reader) -> None:
    """Raise if a source gave no more than one reader's part of what its length promises."""
    parts = min(count for count in (reader.shard.ranks, reader.shard.workers) if count > 1)
    if length and length != ENDLESS and seen < length and seen <= -(-length // parts):
        found = f"a source with a length of {length}, which gave {seen} rows here,"
        raise RuntimeError(SHARDED_TWICE.format(found))

"""`batch`, which also makes the batches of `sample_batches`, `read_parquet` and packed rows."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ...collate.inputs.forms import Samples
from ...containers.runs import expand, offsets_of
from ..model.index import Index, Left, Subset, halved
from ..model.ranges import ENDLESS, Items, Ranges, as_array
from ..model.restarts import Position, of_input
from ..model.step import Pass, Reader, Step, gathered
from ..sources.datasets import within

_ROWS_AT_ONCE = 1 << 14


def batch_count(rows: int, batch_size: int, drop_last: bool) -> int:
    return ENDLESS if rows == ENDLESS else (rows + (batch_size - 1) * (not drop_last)) // batch_size


class Batch(Step):
    """Lists of `batch_size` items."""

    name = "batch"

    def __init__(self, source: Step, batch_size: int, drop_last: bool) -> None:
        super().__init__(source)
        self.batch_size, self.drop_last, self.batched = batch_size, drop_last, True
        self.gathers = source.defers  # unless the next step takes a list of deferred batches

    def options(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, "drop_last": self.drop_last}

    def free_options(self) -> tuple[str, ...]:
        return "batch_size", "drop_last"

    def collect(self, items: Iterator[Any], count: int) -> Samples:
        some = itertools.islice(items, count)
        return Samples(map(gathered, some) if self.gathers else some)

    def fetch(
        self, source: Index, items: Items, counts: list[int], parts: Mapping[int, str]
    ) -> Iterator[Any]:
        rows = source.read_parts(items, parts)
        return (self.collect(rows, count) for count in counts)

    def index(self, pass_: Pass, left: Left = None) -> Index:
        return _Batches(self, self.source.index(pass_, left))

    def __len__(self) -> int:
        return batch_count(len(self.source), self.batch_size, self.drop_last)

    def get(self, item: Any) -> Any:
        size, batch = self.batch_size, Samples()
        start = (within(item, len(self)) if self.indexed else item) * size
        with contextlib.suppress(IndexError):  # nothing else shows where a source with no len ends
            batch.extend(map(self.source.get, range(start, start + size)))
        if len(batch) < (size if self.drop_last else 1):
            raise IndexError(f"Batch {item} is past the end.")
        return batch

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        items = self.source.read(reader, position)
        while len(batch := self.collect(items, self.batch_size)) == self.batch_size:
            yield batch
        if batch and not self.drop_last:
            yield batch

    def stream_size(self, reader: Reader) -> int | None:
        rows = self.source.count(reader)
        return None if rows is None else batch_count(rows, self.batch_size, self.drop_last)

    def arguments(self) -> str:
        return f"{self.batch_size}{', drop_last=True' * self.drop_last}"


class Gather(Batch):
    """Batches that the source fetches with one call each, as a table does its columns."""

    asks_for_shard = True

    def __init__(
        self, source: Step, batch_size: int, drop_last: bool, label: str, *, defers: bool
    ) -> None:
        super().__init__(source, batch_size, drop_last)
        self.label, self.defers = label, defers

    def fetch(
        self, source: Index, items: Items, counts: list[int], parts: Mapping[int, str]
    ) -> Iterator[Any]:
        return source.gather(items, counts, parts)

    def __repr__(self) -> str:
        return self.label


class _Batches(Index):
    def __init__(self, step: Batch, source: Index) -> None:
        self._step, self._source, self._batch_size = step, source, step.batch_size
        self.size = batch_count(source.size, step.batch_size, step.drop_last)

    def _bounds(self, item: int, part: str) -> tuple[int, int, str]:
        start = item * self._batch_size
        return halved(start, min(start + self._batch_size, self._source.size), part)

    def read(self, items: Items, part: str = "") -> Iterator[Any]:
        most = 1 if part else max(_ROWS_AT_ONCE // self._batch_size, 1)
        chunks = (items[start : start + most] for start in range(0, len(items), most))
        return itertools.chain.from_iterable(self._read(some, part) for some in chunks)

    def _read(self, items: Items, part: str) -> Iterator[Any]:
        if len(items) == 1:
            start, stop, rest = self._bounds(int(items[0]), part)
            parts = {0: rest} if rest else {}
            return self._step.fetch(self._source, range(start, stop), [stop - start], parts)
        starts = as_array(items) * self._batch_size
        counts = np.minimum(self._source.size - starts, self._batch_size)
        rows = expand(starts, offsets_of(counts))
        return self._step.fetch(self._source, rows, counts.tolist(), {})

    def pieces(self, item: int, part: str) -> Iterable[tuple[Index, int, str]]:
        start, stop, rest = self._bounds(item, part)
        return ((self._source, at, rest) for at in range(start, stop))

    def width(self, item: int, part: str) -> int:
        start, stop, rest = self._bounds(item, part)
        # A list of one batch is not halved, but the documents of one packed row are.
        is_packed_row = stop - start == 1 and isinstance(self._step, Gather)
        return self._source.width(start, rest) if is_packed_row else stop - start

    def subsets(self, wanted: Subset) -> Mapping[str, tuple[Index, Subset]]:
        size, end = self._batch_size, self._source.size
        whole = [(start * size, min(stop * size, end)) for start, stop in wanted.whole]
        halves = [self._bounds(*part) for part in wanted.parts]
        whole += [(start, stop) for start, stop, rest in halves if not rest]
        parts = [(start, rest) for start, _, rest in halves if rest]
        return {"": (self._source, Subset(Ranges(whole), parts))}

    def stretch(self, item: int) -> range:
        rows, size = self._source.stretch(item * self._batch_size), self._batch_size
        return range(-(-rows.start // size), min(-(-rows.stop // size), self.size))


class EvenBatches(Step):
    """A reader splits its first batches, or drops its last, to make as many as the other ranks."""

    keeps_items = True

    def _counts(self, reader: Reader) -> tuple[Any, Any]:
        """How many batches this reader's rows make, and how many it is to make of them."""
        own, rank = self.source.count(reader), reader.shard.ranks - 1 if self.drop_last else 0
        other = self.source.count(reader._replace(shard=reader.shard._replace(rank=rank)))
        rows = self.source.source.count(reader)
        if own is None or other is None or rows is None:
            return own, own
        return own, min(own, other) if self.drop_last else max(own, min(other, rows))

    def stream_size(self, reader: Reader) -> int | None:
        return self._counts(reader)[1]  # type: ignore[no-any-return]

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        (own, wanted), given = self._counts(reader), position.get("given", 0)
        missing = position.get("missing", 0 if own is None else max(wanted - own, 0))
        batches = self.source.read(reader, of_input(position))
        drops = own is not None and wanted < own
        for batch in itertools.islice(batches, wanted - given if drops else None):
            parts = min(missing + 1, len(batch))
            missing, given = missing - (parts - 1), given + 1
            for part in range(parts):
                position.update(missing=missing, given=given, holds=part < parts - 1)
                yield Samples(batch[len(batch) * part // parts : len(batch) * (part + 1) // parts])

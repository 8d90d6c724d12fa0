"""Packing a stream, a pool of documents at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ...batching.orders import Shuffler
from ...batching.packing import Packing, Pieces, Tally
from ...containers.dtypes import Array
from ..model.restarts import Position, restart_point
from ..model.step import Reader, Step
from .documents import RowDocuments, documents_in
from .options import PackingOptions
from .truncating import emptied, unlabelled_once_cut

POOL = 10_000


class PooledPacking(Step):
    """Rows that are not full, or that would make a short batch, wait for the next pool.

    Each pool is read under a seed of its own, so it can be read again. The position holds the
    pieces that waited for the current pool, and the source's last restart point before them.
    """

    name = "pack_sequences"

    def __init__(self, source: Step, packing: PackingOptions) -> None:
        super().__init__(source)
        self.indexed, self.batched = False, True
        self.packing, self.shuffles, self.pool = packing, packing.shuffle, packing.pool or POOL
        self.tally = Tally()  # of the latest pass, for `padding_report` alone

    def options(self) -> dict[str, Any]:
        batches = {"batch_size": self.packing.batch_size, "drop_last": self.packing.drop_last}
        return self.packing.of_rows() | batches | {"pool": self.pool}

    def arguments(self) -> str:
        return repr(self.packing)

    def read_pool(self, reader: Reader, items: Iterator[Any], first: int) -> list[Any]:
        return reader.seeded(("pool", reader.shard.number, first), self._read_pool, items)

    def _read_pool(self, items: Iterator[Any]) -> list[Any]:
        rows: list[Any] = []
        for item in items:
            rows += documents_in(item, self.packing.by)
            if len(rows) >= self.pool:
                break
        return rows

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        inner, own = restart_point(position.get("input", {})) or {}, reader.in_chunks()
        # Documents are numbered through the stream, and a pool is known by its first.
        first, current, given = (position.get(key, 0) for key in ("first", "pool", "given"))
        waiting = Pieces(*np.array(position.get("waiting", [[]] * 3), np.int64))
        points, items = {first: position.get("input", {})}, self.source.read(own, inner)
        held: dict[int, Any] = {}
        self.tally, more = Tally(), True
        while more:
            own.clock.step = first
            rows = self.read_pool(own, items, first)
            held |= enumerate(rows, first)
            more = len(rows) >= self.pool
            if first >= current:
                oldest = max(
                    pool for pool in points if pool <= waiting.documents.min(initial=first)
                )
                points = {pool: point for pool, point in points.items() if pool >= oldest}
                position.update(first=oldest, input=points[oldest], pool=first, given=given)
                position["waiting"] = [array.tolist() for array in waiting]
                seeds = self.packing.seed, *reader.pass_[:2], reader.shard.number, first
                shuffler = Shuffler(*seeds) if self.shuffles else None
                documents, packed, waiting = self._pack(held, first, waiting, shuffler, more)
                for batch in self._batches(documents, packed, given):
                    position["given"] += 1
                    yield batch
                given = 0
            held = {n: held[n] for n in sorted(held.keys() & waiting.documents.tolist())}
            first += len(rows)
            if (point := restart_point(inner)) is not None:
                points[first] = point

    def unlabelled(self, documents: RowDocuments) -> Array:
        return unlabelled_once_cut(documents, self.packing)

    def _pack(
        self,
        held: dict[int, Any],
        first: int,
        waiting: Pieces,
        shuffler: Shuffler | None,
        more: bool,
    ) -> tuple[RowDocuments, Packing, Pieces]:
        """Pack the waiting pieces with the documents from `first` on, and say which now wait."""
        packer, numbers = self.packing.packer, np.fromiter(held, np.int64, len(held))
        documents = RowDocuments([*held.values()].__getitem__, len(held), self.packing.by, numbers)
        older = numbers.searchsorted(first)
        # The older documents have labels, or they would not be waiting.
        unlabelled = self.unlabelled(documents)
        tally = packer.tally(documents.lengths[older:], first, len(unlabelled))
        self.tally = self.tally.plus(tally)
        fresh = packer.cut(emptied(documents.lengths, unlabelled)[older:])
        parts = (
            waiting._replace(documents=numbers.searchsorted(waiting.documents)),
            fresh._replace(documents=fresh.documents + older),
        )
        packed = packer.pack(Pieces(*map(np.concatenate, zip(*parts, strict=True))), shuffler)
        if more:
            packed, waiting = packer.hold_back(packed, self.packing.batch_size, len(waiting.sizes))
            waiting = waiting._replace(documents=numbers[waiting.documents])
        return documents, packed, waiting

    def _batches(self, documents: RowDocuments, packed: Packing, skip: int) -> Iterator[Any]:
        pieces, rows = packed.pieces.take(packed.order), len(packed.offsets) - 1
        self.tally = self.tally.plus(Tally(rows=rows, packed_tokens=int(pieces.sizes.sum())))
        size = self.packing.batch_size
        whole, rest = divmod(rows, size)
        counts = ([size] * whole + [rest] * bool(rest and not self.packing.drop_last))[skip:]
        offsets = packed.offsets[min(skip * size, rows) :]
        pieces = Pieces(*(array[offsets[0] :] for array in pieces))
        return self.packing.batches(documents, pieces, offsets - offsets[0], counts)

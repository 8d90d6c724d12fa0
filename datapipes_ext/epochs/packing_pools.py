"""Packing a stream, a pool of documents at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..batching.orders import Shuffler
from ..batching.packing import Packing, Pieces, Tally
from .context import Context
from .documents import RowDocuments, documents_in
from .marked import Marked, can_mark
from .packing import PackingOptions, fetch_batches
from .reading import Reading
from .seeds import seed_from, seeded
from .stages import Stage

POOL = 10_000


class PooledPacking(Stage):
    """Rows that are not full, or that would make a short batch, wait for the next pool.

    The bookmark holds the pieces that waited for the current pool, and the place in the source
    of the earliest pool that has one. So resuming reads about two pools again, and no more.
    """

    counts_in_bookmark = defers = takes_seed = True

    def __init__(self, source: Reading, options: PackingOptions) -> None:
        super().__init__(source)
        self.options, self.shuffles, self.resumes = options, options.shuffle, can_mark(source)
        self.pool = options.pool or POOL
        self.tally = Tally()  # of the latest reading, for `padding_report` alone

    def __repr__(self) -> str:
        return f"{self.source!r}.pack_sequences({self.options!r})"

    def signature(self, version: int) -> str:
        return f"pack_sequences({self.options.signature}, pool={self.pool})"

    def _read_pool(self, items: Marked, seed: int | None) -> list[Any]:
        """Under a loader, a pool has a seed of its own, so that it is the same when read again."""
        rows: list[Any] = []
        with contextlib.nullcontext() if seed is None else seeded(seed):
            for item in items:
                rows += documents_in(item, self.options.by)
                if len(rows) >= self.pool:
                    break
        return rows

    def read(self, context: Context) -> Iterator[Any]:
        own = {} if context.bookmark is None else context.bookmark
        items = Marked(self.source, context.uneven(), own.get("place"))
        # Documents are numbered through the stream, and a pool is known by its first.
        first, current, given = own.get("first", 0), own.get("pool", 0), own.get("given", 0)
        waiting = Pieces(*np.array(own.get("waiting", [[]] * 3), np.int64))
        held: dict[int, Any] = {}
        places: dict[int, dict[str, Any]] = {}
        self.tally, more = Tally(), True
        while more:
            seeds = (*context.seeds, context.shard.number, first)
            places[first] = items.mark()
            rows = self._read_pool(items, None if context.numbers is None else seed_from(*seeds))
            held |= enumerate(rows, first)
            more = len(rows) >= self.pool
            if first >= current:
                needed = waiting.documents.min(initial=first)
                oldest = max(pool for pool in places if pool <= needed)
                places = {pool: place for pool, place in places.items() if pool >= oldest}
                own.update(first=oldest, place=places[oldest], pool=first, given=given)
                own["waiting"] = [array.tolist() for array in waiting]
                shuffler = Shuffler(self.options.seed, *seeds) if self.shuffles else None
                documents, packing, waiting = self._pack(held, first, waiting, shuffler, more)
                for batch in self._batches(documents, packing, given):
                    own["given"] += 1
                    yield batch
                given = 0
            held = {n: held[n] for n in sorted(held.keys() & waiting.documents.tolist())}
            first += len(rows)

    def _pack(
        self,
        held: dict[int, Any],
        first: int,
        waiting: Pieces,
        shuffler: Shuffler | None,
        more: bool,
    ) -> tuple[RowDocuments, Packing, Pieces]:
        """Pack the waiting pieces with the documents from `first` on, and say which now wait."""
        packer, numbers = self.options.packer, np.fromiter(held, np.int64, len(held))
        documents = RowDocuments(list(held.values()), self.options.by, numbers)
        older = numbers.searchsorted(first)
        self.tally = self.tally.plus(packer.tally(documents.lengths[older:], first))
        fresh = packer.cut(documents.lengths[older:])
        parts = (
            waiting._replace(documents=numbers.searchsorted(waiting.documents)),
            fresh._replace(documents=fresh.documents + older),
        )
        packing = packer.pack(Pieces(*map(np.concatenate, zip(*parts, strict=True))), shuffler)
        if more:
            waited = len(waiting.sizes)
            packing, waiting = packer.hold_back(packing, self.options.batch_size, waited)
            waiting = waiting._replace(documents=numbers[waiting.documents])
        return documents, packing, waiting

    def _batches(self, documents: RowDocuments, packing: Packing, skip: int) -> Iterator[Any]:
        tokens = int(packing.pieces.sizes[packing.order].sum())
        self.tally = self.tally.plus(Tally(rows=len(packing.offsets) - 1, packed_tokens=tokens))
        starts, stops = (bounds[skip:] for bounds in self.options.batch_bounds(packing.offsets))
        columns = fetch_batches(documents, packing, starts, stops)
        return self.options.batches(columns, packing.offsets, starts, stops)

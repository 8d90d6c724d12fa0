"""Reading an epoch of packed rows, where the lengths of all documents are known ahead.

An epoch numbers its pieces of documents row after row, and a batch is a range of those numbers.
So a batch can be split to even out the ranks, even if it has a single row.
"""

import functools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..batching.orders import Shuffler
from ..batching.packing import Overflow, Packer, Packing, Tally
from ..batching.planner import round_up, split_to
from ..checks import check_count, check_seed
from ..containers.dtypes import Array
from ..containers.packed import in_rows
from ..containers.runs import expand, offsets_of
from ..errors import describe, quote
from ..tables.base import store_of
from .ahead import WORTH_A_THREAD, Ahead
from .context import Context
from .documents import Documents, RowDocuments, TableDocuments
from .indexed import Indexed
from .reading import Seeking

Seeds: TypeAlias = tuple[int, ...] | None  # None for no shuffling

_TRIALS = 3
_REDRAWS = 20
_BATCHES_AT_ONCE = 256


class PackingOptions:
    """The checked options of `pack_sequences`."""

    def __init__(
        self,
        length: int,
        batch_size: int,
        by: Any,
        overflow: Overflow,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        pool: int | None,
    ) -> None:
        if not (by is None or isinstance(by, str | int)):
            raise TypeError(f"by must be the name of the token field, got {describe(by)}.")
        self.packer = Packer(length, overflow)
        self.batch_size = check_count("batch_size", batch_size, 1)
        self.pool = None if pool is None else check_count("pool", pool, 1)
        self.by: Any = "input_ids" if by is None else by
        self.shuffle, self.seed, self.drop_last = bool(shuffle), check_seed(seed), bool(drop_last)

    @property
    def signature(self) -> str:
        return (
            f"{self.packer.length}, {self.batch_size}, by={self.by!r}, "
            f"overflow={self.packer.overflow!r}, shuffle={self.shuffle}, seed={self.seed}, "
            f"drop_last={self.drop_last}"
        )

    def __repr__(self) -> str:
        overflow = f", overflow={quote(self.packer.overflow)}" * (self.packer.overflow != "raise")
        return f"{self.packer.length}, {self.batch_size}{overflow}{', shuffle=True' * self.shuffle}"

    def batch_bounds(self, offsets: Array) -> tuple[Array, Array]:
        """The first piece of each batch and the one after its last, from those of each row."""
        stops = offsets[self.batch_size :: self.batch_size]
        if (len(offsets) - 1) % self.batch_size and not self.drop_last:
            stops = np.append(stops, offsets[-1])
        return offsets[:: self.batch_size][: len(stops)], stops

    def batches(
        self, fetched: Iterator[Any], offsets: Array, starts: Array, stops: Array
    ) -> Iterator[Any]:
        """Divide the documents of each batch among the rows that `offsets` marks."""
        length, by = self.packer.length, self.by
        for some in _a_few_at_a_time(len(starts)):
            begins, ends = starts[some], stops[some]
            bounds = begins, ends, offsets.searchsorted(begins, "right"), offsets.searchsorted(ends)
            for start, stop, second, last in zip(*(a.tolist() for a in bounds), strict=True):
                rows = offsets[second - 1 : last + 1] - start
                rows[0], rows[-1] = 0, stop - start  # a batch that was split may have part of a row
                documents = next(fetched)
                if type(documents) is dict:
                    yield in_rows(documents, rows, length, by)
                else:
                    yield documents.packed(rows, length, by)


def _a_few_at_a_time(count: int) -> Iterator[slice]:
    return (slice(first, first + _BATCHES_AT_ONCE) for first in range(0, count, _BATCHES_AT_ONCE))


def fetch_batches(
    documents: Documents, packing: Packing, starts: Array, stops: Array
) -> Iterator[Any]:
    for some in _a_few_at_a_time(len(starts)):
        offsets = offsets_of(stops[some] - starts[some])
        numbers = packing.order[expand(np.ascontiguousarray(starts[some]), offsets)]
        yield from documents.fetch(packing.pieces.take(numbers), offsets)


class Epoch(NamedTuple):
    """The rows of one epoch."""

    seeds: Seeds
    offsets: Array  # the number of each row's first piece
    detail: Any  # what else a source needs to fetch the pieces


class PlannedPacking(Seeking):
    """Packs each epoch from the lengths alone, into as many rows as every other epoch.

    Trainers and schedulers take the length once, and would cut a longer epoch short.
    """

    defers = True

    def __init__(self, options: PackingOptions, lengths: Array, *, shuffles: bool) -> None:
        self.options, self.shuffles, self._lengths = options, shuffles, lengths
        self._tally = options.packer.tally(lengths)
        self._latest: tuple[Seeds, Epoch] | None = None
        self._ahead: Ahead[Epoch] = Ahead()

    def _count_rows(self, seeds: Seeds) -> int:
        raise NotImplementedError

    @property
    def _row_count_varies(self) -> bool:
        raise NotImplementedError

    def _lay_out(self, seeds: Seeds) -> Epoch:
        raise NotImplementedError

    def _fetch(self, epoch: Epoch, starts: Array, stops: Array) -> Iterator[Any]:
        raise NotImplementedError

    def _left(self, context: Context, starts: Array, stops: Array) -> tuple[Array, Array]:
        """This leg's batches, for all readers."""
        drop_last = self.options.drop_last
        return context.remaining(starts, stops, shuffled=self.shuffles, drop_last=drop_last)

    def _own(self, context: Context, count: int) -> Any:
        """An index for this reader's share of the leg's `count` batches."""
        steps = context.steps(count)
        return slice(steps.start, None, steps.step)

    @functools.cached_property
    def _checksum(self) -> int:
        return zlib.crc32(np.ascontiguousarray(self._lengths).data)

    def signature(self, version: int) -> str:
        lengths = f"{len(self._lengths)} documents, lengths={self._checksum:08x}"
        return f"pack_sequences({self.options.signature}, {lengths})"

    @functools.cached_property
    def _trial(self) -> tuple[int, Seeds]:
        """The most rows in a few trial epochs, and the seeds of the one that had them."""
        if not self.shuffles:
            return self._count_rows(None), None
        trials = range(_TRIALS if self._row_count_varies else 1)
        return max((self._count_rows((seed,)), (seed,)) for seed in trials)

    def _draw(self, key: Seeds) -> Epoch:
        """Pack until the rows are few enough, and then split rows until they are as many."""
        if key is None or not self._row_count_varies:
            return self._lay_out(key)
        rows, fallback = self._trial
        draws = ((*key, draw) for draw in range(_REDRAWS))
        epoch = self._lay_out(next((d for d in draws if self._count_rows(d) <= rows), fallback))
        starts, _ = split_to(epoch.offsets[:-1], epoch.offsets[1:], rows)
        return epoch._replace(offsets=np.append(starts, epoch.offsets[-1]))

    def _key(self, context: Context) -> Seeds:
        return (self.options.seed, *context.seeds) if self.shuffles else None

    def plan_ahead(self, context: Context) -> None:
        if self.shuffles and len(self._lengths) >= WORTH_A_THREAD:
            key = self._key(context)
            self._ahead.start(key, functools.partial(self._draw, key))

    def _epoch(self, context: Context) -> Epoch:
        key, latest = self._key(context), self._latest
        if latest is None or latest[0] != key:
            latest = self._latest = None  # so that the old plan is freed first
            latest = self._latest = key, self._ahead.get(key, functools.partial(self._draw, key))
        return latest[1]

    def total(self, context: Context) -> int:
        rows, size, drop_last = self._trial[0], self.options.batch_size, self.options.drop_last
        batches = rows // size if drop_last else round_up(rows, size) // size
        tally = self._tally
        pieces = max(rows, tally.documents - tally.empty - tally.too_long)  # there may be more
        if not context.legs and round_up(batches, context.shard.ranks) <= pieces:
            return context.even_count(batches, pieces, shuffled=self.shuffles, drop_last=drop_last)
        return len(self._left(context, *self.options.batch_bounds(self._epoch(context).offsets))[0])

    def read(self, context: Context) -> Iterator[Any]:
        epoch = self._epoch(context)
        starts, stops = self._left(context, *self.options.batch_bounds(epoch.offsets))
        own = self._own(context, len(starts))
        starts, stops = starts[own], stops[own]
        return self.options.batches(self._fetch(epoch, starts, stops), epoch.offsets, starts, stops)

    @property
    def tally(self) -> Tally:
        """What becomes of the documents in an epoch."""
        packed = self._tally.tokens - self._tally.lost_tokens
        return self._tally._replace(rows=self._trial[0], packed_tokens=packed)


class IndexedPacking(PlannedPacking):
    """`pack_sequences` on a table or a map-style dataset."""

    def __init__(self, rows: Indexed, options: PackingOptions) -> None:
        self.rows, view = rows, store_of(rows.dataset)
        self._is_table = view is not None
        self.documents: Documents = (
            TableDocuments(view, options.by) if view is not None else RowDocuments(rows, options.by)
        )
        super().__init__(options, self.documents.lengths, shuffles=options.shuffle)
        self.runs_user_code = not self._is_table and any(x.runs_user_code for x in rows.walk())
        self._pieces = options.packer.cut(self.documents.lengths)

    def __repr__(self) -> str:
        source = f"Table({len(self.rows):,} rows)" if self._is_table else repr(self.rows)
        return f"{source}.pack_sequences({self.options!r})"

    def fingerprint(self) -> str:
        return "".join(link.fingerprint() for link in self.rows.walk())

    def announce(self, epoch: int) -> None:
        for link in self.rows.walk():
            link.announce(epoch)

    @functools.cached_property
    def _row_count_varies(self) -> bool:
        return self.options.packer.row_count_varies(self._pieces)

    def _count_rows(self, seeds: Seeds) -> int:
        return self.options.packer.count_rows(self._pieces, Shuffler(*seeds) if seeds else None)

    def _lay_out(self, seeds: Seeds) -> Epoch:
        packing = self.options.packer.pack(self._pieces, Shuffler(*seeds) if seeds else None)
        return Epoch(seeds, packing.offsets, packing)

    def _fetch(self, epoch: Epoch, starts: Array, stops: Array) -> Iterator[Any]:
        if len(self.rows) != len(self._lengths):
            raise RuntimeError(
                f"The source had {len(self._lengths)} rows when pack_sequences planned for it, "
                f"and now has {len(self.rows)}. Build the pipe again."
            )
        return fetch_batches(self.documents, epoch.detail, starts, stops)

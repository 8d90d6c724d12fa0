"""Packed rows as an order, where the lengths of all documents are known ahead."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from ...batching.orders import Shuffler, compact, in_like_steps
from ...batching.packing import Pieces, Tally
from ...batching.planner import split_to
from ...containers.dtypes import Array
from ...containers.runs import expand, lengths_of, offsets_of
from ..model.index import Index, halved
from ..model.orders import Order
from ..model.plans import Arrays, Plans
from ..model.ranges import Items, as_array
from ..model.step import Pass, Step
from ..sources.datasets import store_behind
from ..steps.planned import refuse_other_size
from .documents import Documents, RowDocuments, TableDocuments
from .options import PackingOptions
from .truncating import emptied, unlabelled_once_cut

Seeds: TypeAlias = tuple[int, ...] | None  # None for no shuffling

_TRIALS = 3
_REDRAWS = 20
_TOKENS_AT_ONCE = 1 << 21


def documents_of(source: Step, by: Any) -> Documents:
    store = store_behind(source)
    return RowDocuments(source.get, len(source), by) if store is None else TableDocuments(store, by)


class PlannedPacking(Order):
    """Packs each pass from the lengths alone, into as many rows as every other pass.

    Trainers and schedulers take the length once, and would cut a longer epoch short. A plan's
    first array is the number of each row's first piece, where pieces count row after row.
    """

    name = "pack_sequences"

    def __init__(
        self, source: Step, packing: PackingOptions, lengths: Array, unlabelled: Array
    ) -> None:
        super().__init__(source)
        self.packing, self.lengths, self.shuffles = packing, lengths, packing.shuffle
        self.lengths_to_pack, self._plans = emptied(lengths, unlabelled), Plans(len(lengths))
        self._tally = packing.packer.tally(lengths, unlabelled=len(unlabelled))

    def count_rows(self, seeds: Seeds) -> int:
        raise NotImplementedError

    def lay_out(self, seeds: Seeds) -> Arrays:
        raise NotImplementedError

    @property
    def row_count_varies(self) -> bool:
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        return self.packing.of_rows() | {"lengths": self.checksum}

    @functools.cached_property
    def checksum(self) -> str:
        return f"{zlib.crc32(np.ascontiguousarray(self.lengths_to_pack, np.int64).data):08x}"

    @functools.cached_property
    def _trial(self) -> tuple[int, Seeds]:
        """The most rows in a few trial passes, and the seeds of the one that had them."""
        if not self.shuffles:
            return self.count_rows(None), None
        trials = range(_TRIALS if self.row_count_varies else 1)
        return max((self.count_rows((seed,)), (seed,)) for seed in trials)

    @property
    def row_count(self) -> int:
        return self._trial[0]

    @property
    def tally(self) -> Tally:
        """What becomes of the documents in a pass."""
        packed = self._tally.tokens - self._tally.lost_tokens
        return self._tally._replace(rows=self.row_count, packed_tokens=packed)

    def draw(self, key: Seeds, batch_size: int, ranks: int) -> Arrays:
        """Pack until the rows are few enough, and then split rows until they are as many."""
        if key is None or not self.row_count_varies:
            return self.lay_out(key)
        rows, fallback = self._trial
        draws = ((*key, draw) for draw in range(_REDRAWS))
        offsets, *rest = self.lay_out(
            next((d for d in draws if self.count_rows(d) <= rows), fallback)
        )
        starts, _ = split_to(offsets[:-1], offsets[1:], rows)
        return np.append(starts, offsets[-1]), *rest

    def _planning(self, pass_: Pass, batch_size: int) -> tuple[Any, Callable[[], Arrays], Any]:
        seeds = (self.packing.seed, pass_.seed, pass_.number) if self.shuffles else None
        key = seeds, *((batch_size, pass_.ranks) if self.packing.balance else (1, 1))
        return key, functools.partial(self.draw, *key), pass_.folder

    def shape(self, pass_: Pass) -> dict[str, int]:
        return super().shape(pass_) | {"batch_size": self.packing.batch_size}

    def plan(self, pass_: Pass, shape: Mapping[str, int]) -> Arrays:
        return self._plans.get(*self._planning(pass_, shape["batch_size"]))

    def plan_ahead(self, pass_: Pass) -> None:
        if self.shuffles:
            self._plans.start(*self._planning(pass_, self.packing.batch_size))


class PackedRows(Index):
    """Rows, each of which is a range of *units*: pieces of documents, or tokens."""

    documents: Documents  # unless a subclass has a `fetch` of its own

    def __init__(self, packing: PackingOptions, source: Index, size: int) -> None:
        self.packing, self.source, self.size = packing, source, size

    def units(self, rows: Array) -> tuple[Array, Array]:
        """The first unit of each row, and the one after its last."""
        raise NotImplementedError

    def cut(self, starts: Array, stops: Array) -> tuple[Pieces, Array]:
        """The pieces in these ranges of units, and the offsets that divide them by range."""
        raise NotImplementedError

    def fetch(self, starts: Array, stops: Array, counts: list[int]) -> Iterator[Any]:
        return self.packing.batches(self.documents, *self.cut(starts, stops), counts)

    def _units(self, items: Items, parts: Mapping[int, str]) -> tuple[Array, Array]:
        starts, stops = self.units(as_array(items))
        for at, part in parts.items():
            starts[at], stops[at], _ = halved(starts.item(at), stops.item(at), part)
        return starts, stops

    def gather(self, items: Items, counts: list[int], parts: Mapping[int, str]) -> Iterator[Any]:
        starts, stops = self._units(items, parts)
        # A few batches at a time, since the disk is asked for all the pages of those at once.
        step = max(_TOKENS_AT_ONCE // (self.packing.packer.length * counts[0]), 1)
        firsts = list(itertools.accumulate(counts, initial=0))
        for at in range(0, len(counts), step):
            rows = slice(firsts[at], firsts[min(at + step, len(counts))])
            yield from self.fetch(starts[rows], stops[rows], counts[at : at + step])

    def width(self, item: int, part: str) -> int:
        starts, stops = self._units([item], {0: part})
        return int(stops[0] - starts[0])

    def pieces(self, item: int, part: str) -> Iterable[tuple[Index, int, str]]:
        documents = self.cut(*self._units([item], {0: part}))[0].documents
        return ((self.source, document, "") for document in documents.tolist())


class FittedPacking(PlannedPacking):
    """Whole documents of a table or a map-style pipe, fitted into rows."""

    def __init__(self, source: Step, packing: PackingOptions) -> None:
        self.documents = documents_of(source, packing.by)
        unlabelled = unlabelled_once_cut(self.documents, packing)
        super().__init__(source, packing, self.documents.lengths, unlabelled)
        documents, firsts, sizes = map(compact, packing.packer.cut(self.lengths_to_pack))
        firsts = firsts if firsts.any() else np.broadcast_to(np.int32(0), len(firsts))
        self.pieces = Pieces(documents, firsts, sizes)

    @functools.cached_property
    def row_count_varies(self) -> bool:
        return self.packing.packer.row_count_varies(self.pieces)

    def count_rows(self, seeds: Seeds) -> int:
        return self.packing.packer.count_rows(self.pieces, Shuffler(*seeds) if seeds else None)

    def lay_out(self, seeds: Seeds) -> Arrays:
        packed = self.packing.packer.pack(self.pieces, Shuffler(*seeds) if seeds else None)
        return packed.offsets, compact(packed.order)

    def draw(self, key: Seeds, batch_size: int, ranks: int) -> Arrays:
        offsets, order = super().draw(key, batch_size, ranks)
        batches = (len(offsets) - 1) // batch_size
        if ranks == 1 or not batches:
            return offsets, order
        # Attention costs the square of each document's length. A last, short batch stays last.
        bounds = offsets[: batches * batch_size + 1 : batch_size]
        squares = self.pieces.sizes[order[: bounds[-1]]].astype(np.float64) ** 2
        mixed = in_like_steps(np.add.reduceat(squares, bounds[:-1]), ranks, Shuffler(*key or (), 1))
        rows = np.arange(len(offsets) - 1)
        rows[: batches * batch_size] = (mixed[:, None] * batch_size + np.arange(batch_size)).ravel()
        moved = offsets_of(lengths_of(offsets)[rows])
        return moved, order[expand(offsets[rows], moved)]

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        source = self.source.index(pass_)
        refuse_other_size(source, len(self.lengths))
        plan = functools.partial(self.plan, pass_, shape)
        return FittedRows(self.packing, source, self.row_count, self.documents, self.pieces, plan)


class FittedRows(PackedRows):
    """`plan` gives the offsets of the rows, and the number of each of their `pieces`."""

    def __init__(
        self,
        packing: PackingOptions,
        source: Index,
        size: int,
        documents: Documents,
        pieces: Pieces,
        plan: Callable[[], Arrays],
    ) -> None:
        super().__init__(packing, source, size)
        self.documents, self._pieces, self._plan = documents, pieces, functools.cache(plan)

    def units(self, rows: Array) -> tuple[Array, Array]:
        offsets = self._plan()[0]
        return offsets[rows], offsets[rows + 1]

    def cut(self, starts: Array, stops: Array) -> tuple[Pieces, Array]:
        rows = offsets_of(stops - starts)
        return self._pieces.take(self._plan()[1][expand(starts, rows)]), rows

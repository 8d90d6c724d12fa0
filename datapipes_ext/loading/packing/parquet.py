"""Packing Parquet files that are larger than memory, one window of rows at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ...batching.orders import Shuffler
from ...batching.packing import Packing, Pieces
from ...containers.dtypes import Array
from ...containers.packed import concatenated
from ...containers.runs import expand, lengths_of, offsets_of
from ...sequences.token_fields import LABEL_FIELDS
from ...tables.parquet.cursors import read_in_order
from ..model.index import Index, RowNumbers
from ..model.plans import Arrays
from ..model.step import Pass
from ..sources.parquet import Parquet, WindowLoader
from ..sources.windows import IN_ORDER_BYTES, Window, layout_of
from .documents import TableDocuments, require_field
from .options import PackingOptions
from .planned import PackedRows, PlannedPacking, Seeds
from .truncating import NONE, cut_documents, unlabelled_once_cut


class ParquetPacking(PlannedPacking):
    """Reads the lengths once, and packs each window alone.

    A plan is the offsets of the rows, the number of each window's first piece, and the seeds.
    """

    def __init__(self, files: Parquet, packing: PackingOptions) -> None:
        require_field(packing.by, files.files.schema.names)
        lengths = files.lengths(packing.by)
        super().__init__(files, packing, lengths, _unlabelled_once_cut(files, packing, lengths))
        self.files, self.shuffles = files, packing.shuffle or files.shuffles
        self._layout = layout_of(files.files, files.buffer_bytes, shuffle=self.shuffles)

    def options(self) -> dict[str, Any]:
        seeds = [self.packing.seed, self.files.seed] if self.shuffles else None
        windows = {"layout": [*self._layout], "batch_size of read_parquet": self.files.batch_size}
        return super().options() | {"seed": seeds} | windows

    def windows(self, seeds: Seeds) -> list[Window]:
        """A pass's windows, whoever reads them."""
        shape = self.files.shape(Pass()) | {"drop_last": False}
        windows = self.files.windows(self._layout, seeds and (self.files.seed, *seeds), shape)
        return list(windows.from_place(0))

    def _in_window(self, window: Window, seeds: Seeds) -> tuple[Pieces, Shuffler | None]:
        shuffler = Shuffler(self.files.seed, *seeds, window.places.start) if seeds else None
        return self.packing.packer.cut(self.lengths_to_pack[window.rows()]), shuffler

    def pack(self, window: Window, seeds: Seeds) -> Packing:
        return self.packing.packer.pack(*self._in_window(window, seeds))

    @functools.cached_property
    def row_count_varies(self) -> bool:
        windows, varies = self.windows((0,)), self.packing.packer.row_count_varies
        return len(windows) > 1 or any(varies(self._in_window(w, (0,))[0]) for w in windows)

    def count_rows(self, seeds: Seeds) -> int:
        count = self.packing.packer.count_rows
        return sum(count(*self._in_window(window, seeds)) for window in self.windows(seeds))

    def lay_out(self, seeds: Seeds) -> Arrays:
        sizes = [lengths_of(self.pack(window, seeds).offsets) for window in self.windows(seeds)]
        firsts = offsets_of(np.array([own.sum() for own in sizes], np.int64))
        offsets = offsets_of(np.concatenate([np.empty(0, np.int64), *sizes]))
        bits = np.array([seed % 2**64 for seed in seeds or ()], np.uint64)
        return offsets, firsts, bits.view(np.int64)

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        return _PackedWindows(
            self, self.files.index(pass_), functools.partial(self.plan, pass_, shape)
        )


def _unlabelled_once_cut(files: Parquet, packing: PackingOptions, lengths: Array) -> Array:
    """This reads the tokens again, with their labels, but only if some with labels are cut."""
    names = sorted(LABEL_FIELDS.intersection(files.files.schema.names) - {packing.by})
    if not (names and len(cut_documents(lengths, packing))):
        return NONE
    found, first = [], 0
    for table in read_in_order(files.files.only(packing.by, *names), IN_ORDER_BYTES):
        numbers = np.arange(first, first + table.num_rows)
        documents = TableDocuments(files.store(table), packing.by, numbers)
        found.append(numbers[unlabelled_once_cut(documents, packing)])
        first += table.num_rows
    return np.concatenate(found)


class _PackedWindows(PackedRows):
    """It keeps one window in memory."""

    def __init__(self, step: ParquetPacking, source: Index, plan: Callable[[], Arrays]) -> None:
        super().__init__(step.packing, source, step.row_count)
        self._step, self._plan = step, functools.cache(plan)
        self._loader: WindowLoader | None = None
        self._packed: tuple[int, Packing] | None = None
        self._loaded: tuple[int, TableDocuments] | None = None

    @functools.cached_property
    def _seeds(self) -> Seeds:
        return tuple(self._plan()[2].tolist()) or None

    @functools.cached_property
    def _windows(self) -> list[Window]:
        return self._step.windows(self._seeds)

    def units(self, rows: Array) -> tuple[Array, Array]:
        offsets = self._plan()[0]
        return offsets[rows], offsets[rows + 1]

    def _window_of(self, starts: Array) -> Array:
        return self._plan()[1].searchsorted(starts, "right") - 1

    def cut(self, starts: Array, stops: Array) -> tuple[Pieces, Array]:
        """The ranges must lie in one window, within which the documents are numbered."""
        window, rows = self._window_of(starts[:1]).item(), offsets_of(stops - starts)
        if self._packed is None or self._packed[0] != window:
            self._packed = window, self._step.pack(self._windows[window], self._seeds)
        pieces, order, _ = self._packed[1]
        return pieces.take(order[expand(starts - self._plan()[1][window], rows)]), rows

    def _documents(self, window: int) -> TableDocuments:
        if self._loaded is None or self._loaded[0] != window:
            files, own, self._loaded = self._step.files, self._windows[window], None
            self._loader = self._loader or WindowLoader(files)
            store = files.store(self._loader.load(own))
            self._loaded = window, TableDocuments(store, self.packing.by, own.rows())
        return self._loaded[1]

    def fetch(self, starts: Array, stops: Array, counts: list[int]) -> Iterator[Any]:
        fetched, windows = self._by_window(starts, stops, counts), self._window_of(starts)
        for start, stop in itertools.pairwise(itertools.accumulate(counts, initial=0)):
            documents = next(fetched)
            if windows[start] != windows[stop - 1]:
                more = itertools.islice(fetched, len(set(windows[start:stop].tolist())) - 1)
                documents = concatenated([documents.columns(), *(own.columns() for own in more)])
            yield self.packing.batch(documents, offsets_of(stops[start:stop] - starts[start:stop]))

    def _by_window(self, starts: Array, stops: Array, counts: list[int]) -> Iterator[Any]:
        """The documents of each batch, or of each part of a batch that lies in several windows."""
        windows, firsts = self._window_of(starts), offsets_of(np.array(counts))
        changes = [0, *(np.flatnonzero(np.diff(windows)) + 1).tolist(), len(windows)]
        for start, stop in itertools.pairwise(changes):
            pieces, rows = self.cut(starts[start:stop], stops[start:stop])
            bounds = np.unique(firsts.clip(start, stop)) - start
            yield from self._documents(windows.item(start)).fetch(pieces, rows[bounds])

    def stretch(self, item: int) -> range:
        return range(self.size)

    def rows(self, item: int, part: str) -> RowNumbers:
        starts, stops = self._units([item], {0: part})
        numbers = self._windows[self._window_of(starts).item()].rows()
        yield self._step.files, numbers[self.cut(starts, stops)[0].documents].tolist()

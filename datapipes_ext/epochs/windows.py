"""The order of an epoch over Parquet files, worked out from their footers alone.

The row groups are lined up, shuffled or not, and each reader that begins the epoch gets a range of
those rows. It deals its row groups onto several *lanes*, fills a *window* of memory with the next
rows of every lane, and shuffles that. The windows, one after the other, are the epoch's order.
Readers that take over in mid-epoch keep to that order, and share out what is left of it.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..batching.orders import Shuffler
from ..containers.dtypes import Array
from ..tables.parquet.files import ParquetFiles
from .ranges import Deal, Line

IN_ORDER_BYTES = 16 << 20
_OPEN_GROUPS_SHARE = 3  # open row groups may take this many times buffer_bytes
# However small the buffer, this many row groups are mixed if they fit in this many bytes.
_FEW_LANES, _FEW_LANES_BYTES = 8, 32 << 20
_MOST_LANES, _MOST_LANES_IN_MANY_FILES = 1024, 128  # the second saves file descriptors
_FOOTER_GROWTH = 8  # from stored to parsed
_DATA_PER_FOOTER_BYTE = 30  # then parsing a footer takes a fraction of the time of decoding


class Layout(NamedTuple):
    """The numbers that decide a shuffled order, beside the files and the seeds."""

    window: int  # in batches
    lanes: int = 1
    run: int = 1  # how many row groups that follow each other in a file stay together


def shuffled_layout(files: ParquetFiles, batch_size: int, buffer_bytes: int) -> Layout:
    window = max(files.rows_in(buffer_bytes) // batch_size, 1)
    costs, run = np.array([group.open_bytes + 1 for group in files.groups], np.int64), 1
    if len(files.files) > files.most_open and files.groups:
        # The footers do not all stay in memory, so each visit to a file must be worth its footer.
        footers = np.array([files.versions[group.file].footer_bytes for group in files.groups])
        run = -(-_DATA_PER_FOOTER_BYTE * int(footers.sum()) // int(files.decoded_bytes.sum()))
        costs += _FOOTER_GROWTH * footers
    worst = np.cumsum(np.sort(costs)[::-1])
    allowed, few = np.searchsorted(worst, [_OPEN_GROUPS_SHARE * buffer_bytes, _FEW_LANES_BYTES])
    most = _MOST_LANES if len(files.files) <= files.most_open else _MOST_LANES_IN_MANY_FILES
    return Layout(window, int(max(min(allowed, most), min(few, _FEW_LANES), 1)), run)


class Window(NamedTuple):
    places: range  # in the epoch's order
    lanes: list[list[range]]  # the rows that each lane adds, numbered through the files
    seeds: tuple[int, ...] | None

    def rows(self) -> Array:
        """The numbers of the rows, in the order in which they are read."""
        return np.concatenate([np.arange(r.start, r.stop) for lane in self.lanes for r in lane])

    def order(self) -> Array:
        """In which order the rows, once they are read, are handed out."""
        size = len(self.places)
        return np.arange(size) if self.seeds is None else Shuffler(*self.seeds).permutation(size)


class Order:
    """The `rows` rows of an epoch that the readers of `deal` began. No seeds means file order."""

    def __init__(
        self,
        files: ParquetFiles,
        rows: int,
        layout: Layout,
        seeds: tuple[int, ...] | None,
        deal: Deal,
    ) -> None:
        self._rows, self._layout, self._seeds, self._deal = rows, layout, seeds, deal
        runs = [range(files.rows)]
        if seeds is not None:
            runs = _runs(files, layout.run)
            runs = [runs[index] for index in Shuffler(*seeds).permutation(len(runs))]
        self._line = Line(runs)

    def windows(self, places: range) -> Iterator[Window]:
        """The windows that hold these places."""
        for reader in range(self._deal.readers):
            batches = self._deal.batches_of(reader)
            own = range(self._start(batches.start), self._start(batches.stop))
            if max(own.start, places.start) < min(own.stop, places.stop):
                yield from self._windows_of(reader, own, places)
        if places and not self._deal.total:  # drop_last left the first readers nothing
            yield Window(range(self._rows), [self._line.parts], self._seeds)

    def _start(self, batch: int) -> int:
        # Rows that drop_last leaves out join the last window, so that the shuffle chooses them.
        is_end = batch and batch >= self._deal.total
        return self._rows if is_end else min(self._deal.start(batch), self._rows)

    def _windows_of(self, reader: int, own: range, places: range) -> Iterator[Window]:
        parts = self._line.cut(own.start, own.stop)
        count = min(self._layout.lanes, len(parts))
        lanes = [Line(parts[lane::count]) for lane in range(count)]
        left = [lane.size for lane in lanes]
        batches, step = self._deal.batches_of(reader), self._layout.window
        for number in range(0, len(batches), step):
            held = batches[number : number + step]
            start, stop = self._start(held.start), self._start(held.stop)
            if start >= places.stop:
                return
            shares = _apportion(stop - start, left)
            if stop > places.start:
                cuts = [
                    lane.cut(lane.size - unread, lane.size - unread + share)
                    for lane, unread, share in zip(lanes, left, shares, strict=True)
                ]
                seeds = None if self._seeds is None else (*self._seeds, reader, number)
                yield Window(range(start, stop), cuts, seeds)
            if stop == own.stop:
                return
            left = [unread - share for unread, share in zip(left, shares, strict=True)]


def _runs(files: ParquetFiles, length: int) -> list[range]:
    starts = []
    for _, indices in itertools.groupby(range(len(files.groups)), lambda i: files.groups[i].file):
        starts += [files.starts[index] for index in list(indices)[::length]]
    return list(itertools.starmap(range, itertools.pairwise([*starts, files.rows])))


def _apportion(total: int, weights: list[int]) -> list[int]:
    whole = sum(weights)
    bounds = [total * running // whole for running in itertools.accumulate(weights, initial=0)]
    return [stop - start for start, stop in itertools.pairwise(bounds)]

"""The order of an epoch over Parquet files, worked out from their footers alone.

The row groups are lined up, shuffled or not, and each reader that begins the epoch gets a range of
those rows. It keeps several queues of row groups open, fills a *window* of memory with the next
rows of every queue, and shuffles that. The windows, one after the other, are the epoch's order.
Readers that take over in mid-epoch keep to that order, and share out what is left of it.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...batching.orders import Shuffler
from ...containers.dtypes import Array
from ...tables.parquet.files import ParquetFiles

IN_ORDER_BYTES = 16 << 20
_OPEN_GROUPS_SHARE = 3  # open row groups may take this many times buffer_bytes
# However small the buffer, this many row groups are mixed if they fit in this many bytes.
_FEW_QUEUES, _FEW_QUEUES_BYTES = 8, 32 << 20
_MOST_QUEUES, _MOST_QUEUES_IN_MANY_FILES = 1024, 128  # the second saves file descriptors
_FOOTER_GROWTH = 8  # from stored to parsed
_DATA_PER_FOOTER_BYTE = 30  # then parsing a footer takes a fraction of the time of decoding


class WindowLayout(NamedTuple):
    """The numbers that decide a shuffled order, beside the files and the seeds."""

    rows: int  # the most in a window
    queues: int = 1
    run: int = 1  # how many row groups that follow each other in a file stay together


def layout_of(files: ParquetFiles, buffer_bytes: int, *, shuffle: bool) -> WindowLayout:
    if not shuffle:
        return WindowLayout(files.rows_in(min(buffer_bytes, IN_ORDER_BYTES)))
    costs, run = np.array([group.open_bytes + 1 for group in files.groups], np.int64), 1
    if len(files.files) > files.most_open and files.groups:
        # The footers do not all stay in memory, so each visit to a file must be worth its footer.
        footers = np.array([files.versions[group.file].footer_bytes for group in files.groups])
        run = -(-_DATA_PER_FOOTER_BYTE * int(footers.sum()) // int(files.decoded_bytes.sum()))
        costs += _FOOTER_GROWTH * footers
    worst = np.cumsum(np.sort(costs)[::-1])
    allowed, few = np.searchsorted(worst, [_OPEN_GROUPS_SHARE * buffer_bytes, _FEW_QUEUES_BYTES])
    most = _MOST_QUEUES if len(files.files) <= files.most_open else _MOST_QUEUES_IN_MANY_FILES
    queues = int(max(min(allowed, most), min(few, _FEW_QUEUES), 1))
    return WindowLayout(files.rows_in(buffer_bytes), queues, run)


class Window(NamedTuple):
    places: range  # in the epoch's order
    queues: list[list[range]]  # the rows that each queue adds, numbered through the files
    seeds: tuple[int, ...] | None

    def rows(self) -> Array:
        """The numbers of the rows, in the order in which they are read."""
        return np.concatenate([np.arange(r.start, r.stop) for own in self.queues for r in own])

    def order(self) -> Array:
        """In which order the rows, once they are read, are handed out."""
        size = len(self.places)
        return np.arange(size) if self.seeds is None else Shuffler(*self.seeds).permutation(size)


class Line:
    """Ranges laid end to end."""

    def __init__(self, parts: Iterable[range]) -> None:
        self.parts = [part for part in parts if part]
        self._starts = list(itertools.accumulate(map(len, self.parts), initial=0))
        self.size = self._starts[-1]

    def cut(self, start: int, stop: int) -> list[range]:
        """The parts between two places in the line."""
        found = []
        while start < stop:
            part = bisect.bisect_right(self._starts, start) - 1
            found.append(self.parts[part][start - self._starts[part] :][: stop - start])
            start += len(found[-1])
        return found


class Windows:
    """The windows of one pass. No seeds means file order.

    `starts` gives, for each reader that began the pass, the place at which each of its windows
    begins. A window ends where the next begins, and the last one with the rows.
    """

    def __init__(
        self,
        files: ParquetFiles,
        layout: WindowLayout,
        seeds: tuple[int, ...] | None,
        starts: Sequence[Sequence[int]],
    ) -> None:
        self._layout, self._seeds, self._starts = layout, seeds, starts
        self._readers = [reader for reader, own in enumerate(starts) if own]
        self._bounds = [*(starts[reader][0] for reader in self._readers), files.rows]
        runs = [range(files.rows)]
        if seeds is not None:
            runs = _runs(files, layout.run)
            runs = [runs[index] for index in Shuffler(*seeds).permutation(len(runs))]
        self._line = Line(runs)

    def from_place(self, place: int) -> Iterator[Window]:
        """The window that holds this place, and all that follow it."""
        for at in range(bisect.bisect_right(self._bounds, place) - 1, len(self._readers)):
            first, end = self._bounds[at : at + 2]
            yield from self._of_reader(self._readers[at], first, end, place)

    def _of_reader(self, reader: int, first: int, end: int, place: int) -> Iterator[Window]:
        parts = self._line.cut(first, end)
        count = min(self._layout.queues, len(parts))
        queues = [Line(parts[queue::count]) for queue in range(count)]
        left = [queue.size for queue in queues]
        bounds = itertools.pairwise(itertools.chain(self._starts[reader], [end]))
        for number, (start, stop) in enumerate(bounds):
            shares = _apportion(stop - start, left)
            if stop > place:
                cuts = [
                    queue.cut(queue.size - unread, queue.size - unread + share)
                    for queue, unread, share in zip(queues, left, shares, strict=True)
                ]
                yield Window(range(start, stop), cuts, self.seeds_of(reader, number))
            left = [unread - share for unread, share in zip(left, shares, strict=True)]

    def seeds_of(self, reader: int, number: int) -> tuple[int, ...] | None:
        return None if self._seeds is None else (*self._seeds, reader, number)


def _runs(files: ParquetFiles, length: int) -> list[range]:
    starts = []
    for _, indices in itertools.groupby(range(len(files.groups)), lambda i: files.groups[i].file):
        starts += [files.starts[index] for index in list(indices)[::length]]
    return list(itertools.starmap(range, itertools.pairwise([*starts, files.rows])))


def _apportion(total: int, weights: list[int]) -> list[int]:
    whole = sum(weights)
    bounds = [total * running // whole for running in itertools.accumulate(weights, initial=0)]
    return [stop - start for start, stop in itertools.pairwise(bounds)]

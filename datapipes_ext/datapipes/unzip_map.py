"""`unzip` for map-style pipes: the columns share their evaluations of the source.

An evaluation is kept until every column has read it. Nothing tells a pipe that is read by index
when an epoch begins, so a row is evaluated anew when a column reads it for the second time, unless
the pattern of reads shows a peek, or an index that is twice in one batch.
"""

import itertools
import operator
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import MapDataPipe, get_worker_info

from ..collate.unzipping import Splitter, check_buffer_size
from ..loading.model.step import known_length
from .base import Transient
from .unzip_watch import Watch, out_of_reach, serialised

# So many rows are always kept for a column that lags, and more while they fit in so many bytes.
WINDOW = 1000
MOST_BYTES = 256 << 20
_BYTES_OF_BOOKKEEPING = 512
_LONGEST_BATCH = 16384
_NEVER_IDLE = 2**63
_starting = threading.Lock()


class _Evaluation(NamedTuple):
    values: Sequence[Any]
    read_at: list[int]  # when each column last read them, or 0


class _Recent:
    """The evaluations that the columns of this process may still share."""

    def __init__(self, shared: "_Shared") -> None:
        self.source, self.splitter, self.watch = shared.upstream, shared.splitter, shared.watch
        self.process = os.getpid()
        self.lock = threading.Lock()
        self.rows: OrderedDict[Any, _Evaluation] = OrderedDict()
        self.held: dict[Any, list[int]] = {}  # `counts`, when a row was last given again
        self.capacity = self.fewest_kept = shared.fewest_kept
        self.row_bytes = 0
        self.clock = self.evaluated_at = self.dropped_at = 0
        self.streak = 0  # how many times in a row the last column has read, which is its turn
        columns = range(len(self.splitter.keys))
        self.counts = [0] * len(columns)  # how many reads each column has made
        self.read_at, self.started_at = [0] * len(columns), [0] * len(columns)
        # When each column, before its current turn, last read a row that was new to it.
        self.active_at = [0] * len(columns)
        self.active_now = 0  # the same for the current turn
        # For each column, the `read_at` of the last row that was new to it.
        self.places = [[0] * len(columns)] * len(columns)
        self.elsewhere = out_of_reach(shared, UnzipMapDataPipe)
        self.in_worker = get_worker_info() is not None
        size = known_length(self.source) or WINDOW
        # So many reads in a row are neither a batch nor a peek, which need two columns to matter.
        self.epoch = min(size, _LONGEST_BATCH) if len(columns) - len(self.elsewhere) > 1 else 1
        self.patience = min(size, WINDOW) * 3 // 4  # a column that is idle for longer is absent
        self.period = max(self.patience // 12, 1)
        self.reader = min(set(columns) - self.elsewhere)
        self.unread = [0] * len(columns)
        for column in self.elsewhere:  # no row need wait for it
            self.unread[column], self.active_at[column] = -1, _NEVER_IDLE
        # The process that this one was copied from has kept its values to itself.
        self.watch.note(self.watch.kept)
        self.watch.kept = set()

    def read(self, column: int, index: Any) -> Any:
        clock = self.clock = self.read_at[column] = self.clock + 1
        if column != self.reader or self.streak == self.epoch:
            self.active_at[self.reader] = self.active_now
        if column != self.reader:
            self.reader, self.streak, self.active_now = column, 0, self.active_at[column]
        self.streak += 1
        self.counts[column] += 1
        row = self.rows.get(index)
        if row is None or (row.read_at[column] > 0 and not self._still_shared(index, row, column)):
            row = _Evaluation(self._evaluate(index), self.unread.copy())
            self.evaluated_at = clock
            self.rows.pop(index, None)
            self.held.pop(index, None)
            self._make_room()
            if self.epoch < self.streak < 2 * self.epoch:  # this may be a peek after an epoch
                self.held[index] = self.counts.copy()
            self.rows[index] = row
        if row.read_at[column] <= 0:
            self.active_now = _NEVER_IDLE if self.streak >= self.epoch else clock
            self.places[column] = row.read_at
        row.read_at[column] = clock
        if clock == 1 or not clock % self.period:
            self._look_for_absent_columns(index, row)
        return row.values[column]

    def _evaluate(self, index: Any) -> Sequence[Any]:
        return self.splitter.split(self.source[index], index)

    def _still_shared(self, index: Any, row: _Evaluation, column: int) -> bool:
        """Whether a column that reads a row again must get the same values, to stay aligned."""
        if self.clock - row.read_at[column] < self.streak <= self.epoch:
            return True  # the index is twice in one batch
        # If another column has read the row while this one was idle, this one had only peeked.
        since = self.active_at[column]
        if self._is_held(index, column):
            since = min(since, row.read_at[column])
        others = (time for other, time in enumerate(row.read_at) if other != column)
        if not (any(time > since for time in others) or self._lies_ahead(row, column)):
            return False
        # Or it leads into a new epoch, and the others must get these values when they follow.
        self.held[index] = self.counts.copy()
        return True

    def _lies_ahead(self, row: _Evaluation, column: int) -> bool:
        """Whether another column came to `row` after the row that `column` has now come to."""
        times = enumerate(zip(row.read_at, self.places[column], strict=True))
        return any(time > place > 0 for other, (time, place) in times if other != column)

    def _is_held(self, index: Any, column: int) -> bool:
        """Whether a row was given again so lately that `column` may still be following."""
        if index not in self.held:
            return False
        return self.counts[column] - self.held[index][column] <= self.epoch // 2

    def _is_awaited(self, index: Any, row: _Evaluation) -> bool:
        """Whether a column may yet come back for a row that all have read."""
        if index not in self.held and max(row.read_at) <= min(map(min, self.places)):
            return False  # the usual case, which this tells quickly
        here = set(range(len(self.counts))) - self.elsewhere
        return any(self._lies_ahead(row, at) or self._is_held(index, at) for at in here)

    def _make_room(self) -> None:
        while self.rows:
            index, row = next(iter(self.rows.items()))
            is_done = all(row.read_at) and max(row.read_at) < min(self.active_at)
            if not is_done or self._is_awaited(index, row):
                if len(self.rows) <= self.capacity:
                    break
                self.dropped_at = self.clock
            del self.rows[index]
            self.held.pop(index, None)

    def _look_for_absent_columns(self, index: Any, row: _Evaluation) -> None:
        if len(self.rows) > self.patience and self.row_bytes * WINDOW <= MOST_BYTES:
            self.row_bytes = max(self.row_bytes, len(serialised(row.values)))
            fitting = MOST_BYTES // (self.row_bytes + _BYTES_OF_BOOKKEEPING)
            self.capacity = max(self.fewest_kept, fitting)
        idle = {at for at, time in enumerate(self.read_at) if self.clock - time > self.patience}
        present = set(range(len(self.read_at))) - idle - self.elsewhere
        behind = {column for column in idle if self.read_at[column] < self.evaluated_at}
        lost = {column for column in behind if self.read_at[column] < self.dropped_at}
        lost |= self.elsewhere
        self.watch.note(itertools.product(present, lost))
        if not self.in_worker:  # whose loader will come to the columns that it holds
            self.watch.kept = set(itertools.product(present, behind))
        pairs = self.watch.kept.union(itertools.product(present, lost))
        self.watch.check(pairs, lambda: self._evaluate(index))

    def start_epoch(self, column: int) -> None:
        """Start afresh, unless that would part this column from one that has gone ahead."""
        with self.lock:
            self.active_at[self.reader] = self.active_now
            began_since = (
                self.read_at[column] <= start < self.read_at[other]
                for other, start in enumerate(self.started_at)
            )
            is_peek = any(began_since) and self.active_at[column] != _NEVER_IDLE
            if not is_peek and all(row.read_at[column] for row in self.rows.values()):
                self.rows.clear()
                self.held.clear()
                self.streak = 0
            for row in self.rows.values():
                if not all(row.read_at):  # any read by this column was a peek
                    row.read_at[column] = 0
            self.started_at[column] = self.clock


class _Shared(MapDataPipe[Any]):
    """What the columns have in common. It is a datapipe so that torch finds the source."""

    def __init__(self, source: Any, splitter: Splitter, buffer_size: int | None) -> None:
        self.upstream = source
        self.splitter = splitter
        self.fewest_kept = sys.maxsize if buffer_size is None else max(buffer_size, WINDOW)
        self.watch = Watch(splitter.keys)
        self._recent: Transient[_Recent] = Transient(None)

    @property
    def recent(self) -> _Recent:
        recent = self._recent.value
        if recent is not None and recent.process == os.getpid():
            return recent
        with _starting:
            if self._recent.value is recent:
                self._recent.value = _Recent(self)
        return self.recent


class UnzipMapDataPipe(MapDataPipe[Any]):
    """One column of `unzip_map`."""

    def __init__(self, shared: _Shared, column: int) -> None:
        self.shared = shared
        self.column = column

    def __len__(self) -> int:
        return len(self.shared.upstream)

    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int or index < 0:
            if isinstance(index, slice):
                return [self[row] for row in range(len(self))[index]]
            if isinstance(index, list):
                return self.__getitems__(index)
            if hasattr(index, "__index__"):
                index = operator.index(index)
                if index < 0 and index >= -len(self):
                    index += len(self)
        recent = self.shared.recent
        with recent.lock:
            return recent.read(self.column, index)

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        values = {index: self[index] for index in dict.fromkeys(indices)}
        return [values[index] for index in indices]

    def __iter__(self) -> Iterator[Any]:
        self.expect_reader()
        return (self[row] for row in range(len(self)))

    def set_epoch(self, epoch: int) -> None:
        self.expect_reader()

    def expect_reader(self) -> None:
        self.shared.recent.start_epoch(self.column)


def unzip_map(
    source: MapDataPipe[Any],
    sequence_length: int | None = None,
    columns_to_skip: Sequence[Any] | None = None,
    *,
    keys: Sequence[Any] | None = None,
    buffer_size: int = WINDOW,
) -> list[UnzipMapDataPipe]:
    """Split rows into a pipe for each kept column. The columns share one evaluation of each row.

    At least `buffer_size` rows are kept for a column that lags, or with -1 any number. The other
    options are those of `datapipes_ext.unzip`.
    """
    splitter = Splitter(sequence_length, columns_to_skip, keys)
    shared = _Shared(source, splitter, check_buffer_size(buffer_size))
    return [UnzipMapDataPipe(shared, column) for column in range(len(splitter.keys))]

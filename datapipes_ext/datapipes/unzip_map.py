"""`unzip` for map-style pipes: the columns share recent evaluations of the source."""

import operator
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import MapDataPipe

from ..unzipping import Splitter
from .base import Transient, known_length, read_in_order

WINDOW = 1000
_starting = threading.Lock()


class _Recent:
    """Recent rows, and when each column read them.

    Reading a row again normally evaluates it again. The exception is a peek: if another column
    has read the row while this one was idle, the two are meant to be read together.
    """

    def __init__(self, columns: int, size: int | None) -> None:
        self.size = size
        self.process = os.getpid()
        self.lock = threading.Lock()
        self.rows: OrderedDict[Any, tuple[Sequence[Any], list[int]]] = OrderedDict()
        self.clock = 0
        self.active_at = [0] * columns  # when each column last read a row that was new to it
        self.reader = self.streak = 0  # the last column to read, and how many rows in a row

    def read(self, source: Any, splitter: Splitter, column: int, index: Any) -> Any:
        self.clock += 1
        entry = self.rows.get(index)
        if entry is None or (entry[1][column] and not self._was_peek(entry[1], column)):
            entry = splitter.split(source[index], index), [0] * len(self.active_at)
            self.rows.pop(index, None)
            self._make_room()
            self.rows[index] = entry
        values, read_at = entry
        if not read_at[column]:
            self._note_activity(column)
        read_at[column] = self.clock
        return values[column]

    def _was_peek(self, read_at: list[int], column: int) -> bool:
        idle_since = self.active_at[column]
        return any(time > idle_since for other, time in enumerate(read_at) if other != column)

    def _note_activity(self, column: int) -> None:
        self.streak = self.streak + 1 if column == self.reader else 1
        self.reader = column
        self.active_at[column] = self.clock
        # To read every row is an epoch and no peek, however idle the column is afterwards.
        if self.size is not None and self.streak >= self.size:
            self.active_at[column] = 2**63

    def _make_room(self) -> None:
        while self.rows:
            _, read_at = next(iter(self.rows.values()))
            finished = all(read_at) and max(read_at) < min(self.active_at)
            if not finished and len(self.rows) <= WINDOW:
                break
            self.rows.popitem(last=False)

    def start_epoch(self, column: int) -> None:
        if any(read_at[column] for _, read_at in self.rows.values()):
            self.rows.clear()


class _Shared(MapDataPipe[Any]):
    """What the columns have in common. It is a datapipe so that torch finds the source."""

    def __init__(self, source: Any, splitter: Splitter) -> None:
        self.upstream = source
        self.splitter = splitter
        self._recent: Transient[_Recent] = Transient(None)

    @property
    def recent(self) -> _Recent:
        recent = self._recent.value
        if recent is not None and recent.process == os.getpid():
            return recent
        with _starting:
            if self._recent.value is recent:
                self._recent.value = _Recent(len(self.splitter.keys), known_length(self.upstream))
        return self.recent


class UnzipMapDataPipe(MapDataPipe[Any]):
    """One column of `unzip_map`."""

    def __init__(self, shared: _Shared, column: int) -> None:
        self.shared = shared
        self.column = column

    def __len__(self) -> int:
        return len(self.shared.upstream)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        if hasattr(index, "__index__"):
            index = operator.index(index)
            if index < 0 and index >= -len(self):
                index += len(self)
        shared, recent = self.shared, self.shared.recent
        with recent.lock:
            return recent.read(shared.upstream, shared.splitter, self.column, index)

    def __iter__(self) -> Iterator[Any]:
        recent = self.shared.recent
        with recent.lock:
            recent.start_epoch(self.column)
        return read_in_order(self)


def unzip_map(
    source: MapDataPipe[Any],
    sequence_length: int | None = None,
    columns_to_skip: Sequence[Any] | None = None,
    *,
    keys: Sequence[Any] | None = None,
) -> list[UnzipMapDataPipe]:
    """Split rows into a pipe for each kept column.

    Columns that are read in one process, within 1,000 rows of each other, share one evaluation
    of each row. The options are those of `datapipes_ext.unzip`.
    """
    splitter = Splitter(sequence_length, columns_to_skip, keys)
    shared = _Shared(source, splitter)
    return [UnzipMapDataPipe(shared, column) for column in range(len(splitter.keys))]

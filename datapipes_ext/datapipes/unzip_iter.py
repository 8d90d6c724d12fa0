"""`unzip` for iter-style pipes: the columns share one pass over the source.

As in torchdata 0.9, a column that starts again starts a new pass, and ends the iterators that were
reading the old one. Two cases differ, in which 0.9 would mispair the rows or raise:

- An iterator that has not yet given a row reads the new pass.
- If a column was only peeked at, and another one began after that, the two are meant to be read
  together. The first then gets its values again.
"""

import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, cast

from torch.utils.data import IterDataPipe, get_worker_info

from ..collate.unzipping import Splitter, check_buffer_size
from ..errors import quote
from .base import Transient
from .unzip_logs import PassLog
from .unzip_watch import Watch, out_of_reach

_SECONDS_FOR_ANOTHER_THREAD = 5.0
_END = object()
_opening = threading.RLock()
_now = itertools.count().__next__


class _Reader:
    """One iterator over a column."""

    def __init__(self, column: int) -> None:
        self.column = column
        self.opened_at = self.read_at = _now()
        self.thread: int | None = None  # who reads it, from its first row until it is closed
        self.peeked: list[Any] | None = None  # its values, until it takes turns with another column
        self.stopped = ""  # why it may not go on


class _Pass:
    """One reading of the source, with a queue of unread values for each column."""

    def __init__(self, shared: "_Shared") -> None:
        self.source, self.splitter = shared.upstream, shared.splitter
        self.buffer_size = shared.buffer_size
        self.rows: Iterator[Any] | None = None
        self.log = PassLog(shared.watch, shared.epoch)
        self.elsewhere = out_of_reach(shared, UnzipIterDataPipe) if get_worker_info() else None
        self.process = os.getpid()
        self.lock = threading.Lock()
        self.queues: list[deque[Any]] = [deque() for _ in self.splitter.keys]
        self.count = 0
        self.error: BaseException | None = None
        self.readers: dict[int, _Reader] = {}  # of the columns that have begun
        self.last: _Reader | None = None  # the one that read last

    def admits(self, column: int) -> bool:
        """Whether this pass can give `column` from its start, which rewinds it after a peek."""
        reader, queue = self.readers.get(column), self.queues[column]
        if reader is None:
            return True
        later = [other for other in self.readers.values() if other.opened_at > reader.read_at]
        if reader.peeked is None or not any(queue or other.thread for other in later):
            return False
        queue.extendleft(reversed(reader.peeked))
        del self.readers[column]
        return True

    def read(self, reader: _Reader) -> Iterator[Any]:
        queue = self.queues[reader.column]
        reader.thread, reader.read_at = threading.get_ident(), _now()
        with _opening:
            if not reader.stopped:
                self.readers[reader.column] = self.last = reader
            if not self._absent():
                self.log.withdraw()
        reader.peeked = [] if len(self.queues) > 1 else None
        peeked = reader.peeked
        try:
            while not reader.stopped:
                if peeked is not None:
                    reader.read_at = _now()
                    if self.last is not reader:
                        reader.peeked = peeked = None
                self.last = reader
                if not queue and not self._pull(queue):
                    return
                if peeked is not None:
                    peeked.append(queue[0])
                yield queue.popleft()
            raise RuntimeError(f"This iterator has been invalidated, since {reader.stopped}.")
        finally:
            reader.thread = None

    def _pull(self, own: deque[Any]) -> bool:
        """Fill `own` from the next row, or return false at the end."""
        with self.lock:
            if own:
                return True
            if self.error is not None:
                raise self.error
            try:
                if self.rows is None:
                    self.rows = iter(self.source)
                row = next(self.rows, _END)
                if row is _END:
                    self.rows = iter(())
                    self.log.add(-1, (), self._absent())
                    return False
                values = self.splitter.split(row, self.count)
                if self.count == self.log.next_row:
                    self.log.add(self.count, values, self._absent())
            except BaseException as error:
                self.error = error
                raise
            self.count += 1
            longest = 0
            for queue, value in zip(self.queues, values):  # noqa: B905 (the splitter has checked)
                queue.append(value)
                if len(queue) > longest:
                    longest = len(queue)
        if self.buffer_size is not None and longest > self.buffer_size:
            self._wait_for_laggards(own, self.buffer_size)
        return True

    def _absent(self) -> set[int]:
        """The columns that this worker cannot read or, outside a worker, that have not begun."""
        if self.elsewhere is not None:
            return self.elsewhere
        return set(range(len(self.queues))) - self.readers.keys()

    def _wait_for_laggards(self, own: deque[Any], limit: int) -> None:
        for column, queue in enumerate(self.queues):
            if queue is own:
                continue
            if reader := self.readers.get(column):
                elsewhere = reader.thread not in (None, threading.get_ident())
            else:  # its thread may be about to start
                elsewhere = threading.active_count() > 1
            deadline = time.monotonic() + _SECONDS_FOR_ANOTHER_THREAD * elsewhere
            while len(queue) > limit and time.monotonic() < deadline:
                time.sleep(0.001)
            if len(queue) > limit:
                raise BufferError(
                    f"Column {quote(self.splitter.keys[column])} lags behind another by more than "
                    f"buffer_size={limit} rows. Read the columns together, leave this one out "
                    "with columns_to_skip, or raise buffer_size (-1 for no limit)."
                )


class _Shared(IterDataPipe[Any]):
    """What the columns have in common. It is a datapipe so that torch finds the source."""

    def __init__(self, source: Any, splitter: Splitter, buffer_size: int | None) -> None:
        self.upstream = source
        self.splitter = splitter
        self.buffer_size = buffer_size
        self.watch = Watch(splitter.keys)
        self.epoch: int | None = None
        self.current: Transient[_Pass] = Transient(None)
        self.newest: Transient[dict[int, _Reader]] = Transient(None)

    def __iter__(self) -> Iterator[Any]:
        yield from self.upstream

    def open(self, column: int) -> Iterator[Any]:
        name = f"column {quote(self.splitter.keys[column])}"
        with _opening:
            newest = self.newest.value = self.newest.value or {}
            reader = _Reader(column)
            if older := newest.get(column):
                older.stopped = f"{name} has a newer one"
                if older.read_at == older.opened_at:  # it only announced this one
                    reader.read_at = reader.opened_at = older.opened_at
            newest[column] = reader
            current = self.current.value
            if current is None or current.process != os.getpid() or not current.admits(column):
                for other in current.readers.values() if current else ():
                    other.stopped = other.stopped or f"{name} has started a new epoch"
                if current is not None and current.process == os.getpid() and not get_worker_info():
                    current.log.withdraw()
                self.current.value = _Pass(self)
        # Which pass it reads is settled at its first row.
        return itertools.chain.from_iterable(map(self._read, [reader]))

    def _read(self, reader: _Reader) -> Iterator[Any]:
        return cast(_Pass, self.current.value).read(reader)


class _Column:
    """Outside the datapipe class, where torch would wrap `__iter__` at a microsecond an item."""

    def __init__(self, shared: _Shared, column: int) -> None:
        self.shared = shared
        self.column = column

    def __len__(self) -> int:
        return len(self.shared.upstream)

    def __iter__(self) -> Iterator[Any]:
        return self.shared.open(self.column)

    def set_epoch(self, epoch: int) -> None:
        self.shared.epoch = epoch

    def expect_reader(self) -> None:
        """Start again now, though the pipe that reads this one will call `iter` only later."""
        self.shared.open(self.column)


class UnzipIterDataPipe(_Column, IterDataPipe[Any]):
    """One column of `unzip_iter`."""


def unzip_iter(
    source: IterDataPipe[Any],
    sequence_length: int | None = None,
    buffer_size: int = 1000,
    columns_to_skip: Sequence[Any] | None = None,
    *,
    keys: Sequence[Any] | None = None,
) -> list[UnzipIterDataPipe]:
    """Split rows into a pipe for each kept column. The columns share one evaluation of each row.

    `buffer_size` is how many rows one column may run ahead of another, or -1 for any number.
    The other options are those of `datapipes_ext.unzip`.
    """
    splitter = Splitter(sequence_length, columns_to_skip, keys)
    shared = _Shared(source, splitter, check_buffer_size(buffer_size))
    return [UnzipIterDataPipe(shared, column) for column in range(len(splitter.keys))]

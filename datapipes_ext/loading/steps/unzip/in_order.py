"""Columns of an iter-style pipe that are read apart. They share one pass over the source.

A column that starts again begins a new pass, and ends the iterators that were reading the old one.
But if another column was started since it stopped, and is under way, it gets its values again.
"""

import dataclasses
import itertools
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from ....batching.sizing import SizeRule
from ....errors import quote
from ...model.restarts import Position
from ...model.shards import Shard
from ...model.step import Reader, Step
from .columns import Column, Unzip

_SECONDS_FOR_ANOTHER_THREAD = 5.0
_END: Any = object()
_starting = threading.RLock()


class StreamUnzip(Unzip["_Pass"]):
    def pass_for(self, column: int) -> "_Pass":
        """The pass of this process that can give `column` from its start."""
        with _starting:
            current = self.local.get(os.getpid())
            if current is None or not current.rewind(column):
                for cursor in current.cursors.values() if current else ():
                    cursor.is_stale = True
                current = self.local[os.getpid()] = _Pass(self)
            current.started.add(column)
            return current


@dataclasses.dataclass(slots=True)
class _Cursor:
    """One iterator over a column."""

    thread: int | None  # who reads it, until it is closed
    # Its values so far, and the columns that had not been started when it gave the last of them.
    given: list[Any]
    ahead_of: set[int]
    is_stale: bool = False


class _Pass:
    """One reading of the source, with a queue of unread values for each column."""

    def __init__(self, unzip: StreamUnzip) -> None:
        self._unzip, self._lock = unzip, threading.Lock()
        self._queues: list[deque[Any]] = [deque() for _ in unzip.columns]
        self._rows: Iterator[Any] | None = None
        self._shard, self._count, self._has_ended = Shard(), 0, False
        self._error: BaseException | None = None
        self.started: set[int] = set()  # the columns that have an iterator
        self.cursors: dict[int, _Cursor] = {}  # those that have been asked for a value

    def rewind(self, column: int) -> bool:
        """Go back to the start of a column if this pass is to give that, and say whether it is."""
        cursor, queue = self.cursors.get(column), self._queues[column]
        if cursor is not None:
            later = [self.cursors[other] for other in cursor.ahead_of & self.cursors.keys()]
            if not any(queue or other.thread for other in later):
                return False
            queue.extendleft(reversed(cursor.given))
            self.cursors.pop(column).is_stale = True
        return True

    def open(self, step: "StreamColumn", reader: Reader) -> _Cursor:
        """The column that comes first opens the source for all."""
        if self._rows is None:
            self._rows, self._shard = step.source.items(reader, {}), reader.shard
        if reader.shard != self._shard:
            raise RuntimeError(
                "The columns of an unzip share one pass, so they must be sharded alike. Put "
                "sharding_filter before unzip."
            )
        cursor = _Cursor(threading.get_ident(), [], set(self._unzip.columns))
        self.cursors[step.column] = cursor
        return cursor

    def read(self, column: int, cursor: _Cursor) -> Iterator[Any]:
        queue, ahead_of = self._queues[column], cursor.ahead_of
        try:
            while not cursor.is_stale:
                if not queue and not self._pull(queue):
                    return
                if ahead_of:
                    ahead_of -= self.started
                    cursor.given.append(queue[0])
                    if not ahead_of:
                        cursor.given.clear()
                yield queue.popleft()
            if queue or not self._has_ended:
                raise RuntimeError(
                    "This iterator has been invalidated, since a column of its unzip has started "
                    "a new epoch."
                )
        finally:
            cursor.thread = None

    def _pull(self, own: deque[Any]) -> bool:
        """Fill `own` from the next row, or return false at the end."""
        with self._lock:
            if own:
                return True
            if self._error is not None:
                raise self._error
            try:
                row = next(self._rows, _END)  # type: ignore[arg-type]
                if row is _END:
                    self._has_ended = True
                    return False
                values = self._unzip.splitter.split(row, self._count)
            except BaseException as error:
                self._error = error
                raise
            self._count += 1
            longest = 0
            for queue, value in zip(self._queues, values):  # noqa: B905 (the splitter has checked)
                queue.append(value)
                if len(queue) > longest:
                    longest = len(queue)
        limit = self._unzip.buffer_size
        if limit is not None and longest > limit:
            self._wait_for_laggards(own, limit)
        return True

    def _wait_for_laggards(self, own: deque[Any], limit: int) -> None:
        for column, queue in enumerate(self._queues):
            if queue is own:
                continue
            if cursor := self.cursors.get(column):
                elsewhere = cursor.thread not in (None, threading.get_ident())
            else:  # its thread may be about to start
                elsewhere = threading.active_count() > 1
            deadline = time.monotonic() + _SECONDS_FOR_ANOTHER_THREAD * elsewhere
            while len(queue) > limit and time.monotonic() < deadline:
                time.sleep(0.001)
            if len(queue) > limit:
                raise BufferError(
                    f"Column {quote(self._unzip.splitter.keys[column])} lags behind another by "
                    f"more than buffer_size={limit} rows. Read the columns together, leave this "
                    "one out with columns_to_skip, or raise buffer_size (-1 for no limit)."
                )


class StreamColumn(Column):
    unzip: StreamUnzip
    keeps_items = True  # one for each row, so the ranks can be evened out before it

    def __init__(self, source: Step, unzip: StreamUnzip, column: int) -> None:
        super().__init__(source, unzip, column)
        self.indexed = self.defers = False

    def padded_by(self, rule: SizeRule) -> Step:
        return self  # all columns must have the same batches

    def expect_reader(self, epoch: int | None = None) -> None:
        super().expect_reader(epoch)
        self.unzip.pass_for(self.column)

    def stream_size(self, reader: Reader) -> int | None:
        return self.source.count(reader)

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        position["holds"] = True  # the queues do, so an epoch is resumed by reading it again
        # Which pass it reads is settled at its first value.
        return itertools.chain.from_iterable(map(self._values, [reader]))

    def _values(self, reader: Reader) -> Iterator[Any]:
        unzip, column = self.unzip, self.column
        with _starting:
            current = unzip.pass_for(column)
            cursor = current.open(self, reader)
        if self.source.has("runs_user_code") or self.source.has("shuffles"):
            unzip.note_reader(column, current.started)
            for other in unzip.read_elsewhere(column, current.started):
                raise unzip.parted(column, other, "they are streams in different processes")
        return current.read(column, cursor)

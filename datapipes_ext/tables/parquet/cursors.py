"""Reading ranges of rows from Parquet files, a piece at a time."""

import bisect
import collections
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa
from torch.utils.data import get_worker_info

from .files import ParquetFiles
from .opening import OpenFile, Stamp, blamed
from .remote import MOST_REQUESTS, side_by_side

_WHOLE_PIECE_BYTES = 16 << 20
_BYTES_WORTH_THREADS = 4 << 20
# For remote files read in order: small row groups are fetched together, a large one is fetched
# whole up to a limit, and those that follow are fetched before they are needed.
_MERGED_BYTES, _WHOLE_GROUP_BYTES, _AHEAD_BYTES = 8 << 20, 256 << 20, 96 << 20


class _Cursor:
    """How far a queue has decoded."""

    def __init__(self) -> None:
        self.batches: Iterator[pa.RecordBatch] = iter(())
        self.batch: pa.RecordBatch = None
        self.held = range(0)  # the numbers of the rows in that batch


class Pass:
    """One pass over some files. It keeps a few open, and sees that none of them changes."""

    def __init__(self, files: ParquetFiles) -> None:
        self.files = files
        self._decoder = _Decoder(files)
        self._cursors: list[_Cursor] = []
        self._ahead: dict[int, Future[Iterator[pa.RecordBatch]]] = {}  # by first row group

    def read(self, queues: Sequence[Sequence[range]], piece: int, *, in_order: bool) -> pa.Table:
        """The rows of each queue's ranges, one after the other, decoded `piece` rows at a time.

        A queue is quickest if it goes on where it stopped in the last call. `in_order` says that
        the rows after these will be wanted next.
        """
        if len(self._cursors) != len(queues):
            self._cursors = [_Cursor() for _ in queues]

        def read_queue(queue: int) -> list[pa.RecordBatch]:
            cursor = self._cursors[queue]
            return [
                b for rows in queues[queue] for b in self._pieces(cursor, rows, piece, in_order)
            ]

        waits = self.files.is_remote and not in_order
        try:
            pieces = [b for own in side_by_side(read_queue, range(len(queues)), waits) for b in own]
        except ValueError:
            self._decoder.check_unchanged()  # a change can look like damage
            raise
        self._decoder.check_unchanged()
        return pa.Table.from_batches(pieces, self.files.schema)

    def _pieces(
        self, cursor: _Cursor, rows: range, piece: int, in_order: bool
    ) -> Iterator[pa.RecordBatch]:
        files, row = self.files, rows.start
        while row < rows.stop:
            group = bisect.bisect_right(files.starts, row) - 1
            start = files.starts[group]
            if row < cursor.held.start or start > cursor.held.stop:
                cursor.batches, cursor.held = iter(()), range(0)
            while row >= cursor.held.stop:
                cursor.batch, end = next(cursor.batches, None), cursor.held.stop
                if cursor.batch is None:
                    cursor.batches = self.decode(group, piece, in_order)
                    cursor.held = range(start, start)
                else:
                    cursor.held = range(end, end + cursor.batch.num_rows)
            stop = min(rows.stop, cursor.held.stop)
            wanted = cursor.batch.slice(row - cursor.held.start, stop - row)
            yield files.conform(files.files[files.groups[group].file], wanted)
            row = stop

    def decode(self, first: int, piece: int, in_order: bool) -> Iterator[pa.RecordBatch]:
        """Decode a row group from its start, which is the only way that pyarrow can.

        With `in_order` it runs on into the file's next row groups, since each call has a cost.
        """
        files, decoder = self.files, self._decoder
        if not files.is_remote:
            return decoder.stream(files.span(first) if in_order else range(first, first + 1), piece)
        group = files.groups[first]
        if group.stored_bytes > (_WHOLE_GROUP_BYTES if in_order else group.open_bytes):
            return decoder.stream(range(first, first + 1), piece)
        if not in_order:
            return decoder.fetch(range(first, first + 1), piece)
        pool, begun, self._ahead = ThreadPoolExecutor(MOST_REQUESTS), self._ahead, {}
        for span in itertools.islice(self._spans_from(first), MOST_REQUESTS):
            fetch = begun.get(span.start) or pool.submit(decoder.fetch, span, piece)
            self._ahead[span.start] = fetch
        pool.shutdown(wait=False)
        return self._ahead.pop(first).result()

    def _spans_from(self, first: int) -> Iterator[range]:
        """The row groups to fetch now, and those to fetch ahead."""
        files, room = self.files, _AHEAD_BYTES
        while room > 0 and first < len(files.groups):
            if files.groups[first].stored_bytes > _WHOLE_GROUP_BYTES:
                return
            yield (span := files.span(first, _MERGED_BYTES))
            room -= sum(files.groups[group].stored_bytes for group in span)
            first = span.stop


class _Decoder:
    """Decodes row groups of one file at a time, on any thread."""

    def __init__(self, files: ParquetFiles) -> None:
        self._files, self._began = files, time.time_ns()
        self._stamps: dict[int, Stamp] = {}
        self._recent: collections.OrderedDict[int, OpenFile] = collections.OrderedDict()
        self._unchecked: dict[int, OpenFile] = {}
        self._lock = threading.Lock()
        self._opening: dict[int, threading.Lock] = {}

    def stream(self, span: range, piece: int) -> Iterator[pa.RecordBatch]:
        """Read the pages of these row groups as they are needed."""
        index = self._files.groups[span.start].file
        opened = self._open(index)
        batches = self._batches(opened, span if opened.can_span_groups else span[:1], piece, False)
        self._will_check(index, opened)
        for batch in batches:
            yield batch
            self._will_check(index, opened)

    def fetch(self, span: range, piece: int) -> Iterator[pa.RecordBatch]:
        """Read all the pages of these row groups now, in as few requests as pyarrow can."""
        opened = self._open(self._files.groups[span.start].file)
        parts = [span] if opened.can_span_groups else [range(g, g + 1) for g in span]
        batches = (b for part in parts for b in self._batches(opened, part, piece, True))
        try:
            # pyarrow fetches a row group when it decodes its first row.
            decoded = list(batches if len(span) > 1 else itertools.islice(batches, 1))
        finally:
            opened.check_unchanged()
        return itertools.chain(decoded, batches)

    def _batches(
        self, opened: OpenFile, span: range, piece: int, whole: bool
    ) -> Iterator[pa.RecordBatch]:
        files, first = self._files, self._files.groups[span.start]
        rows = files.starts[span.stop] - files.starts[span.start]
        stored = set(opened.schema.names)
        names = [name for name in files.schema.names if name in stored]
        piece_bytes = min(piece, rows) * first.decoded_bytes // first.rows
        # Workers already keep the cores busy, and fetches would queue for Arrow's few threads.
        threads = piece_bytes >= _BYTES_WORTH_THREADS and not whole and get_worker_info() is None
        reader = opened.take_reader(pre_buffer=whole)
        numbers = [files.groups[group].number for group in span]
        batches = reader.iter_batches(piece, numbers, names, use_threads=threads)
        while rows > 0:
            with blamed(opened.file):
                batch = next(batches, None)
            if batch is None:
                raise ValueError(f"{opened.file.path} has fewer rows than its footer says.")
            rows -= batch.num_rows
            if rows <= 0:
                opened.give_back(reader)
                del reader, batches  # with the pages that they hold
            yield batch

    def _open(self, index: int) -> OpenFile:
        with self._opening.setdefault(index, threading.Lock()):
            opened = self._recent.get(index) or self._open_anew(index)
            with self._lock:
                self._recent[index] = opened
                self._recent.move_to_end(index)
                if len(self._recent) > self._files.most_open:
                    self._recent.popitem(last=False)
        return opened

    def _open_anew(self, index: int) -> OpenFile:
        opened, found = self._files.open(index), self._files.versions[index]
        stamp = self._stamps.setdefault(index, opened.stamp)
        # A file with the same footer, if it was in place before this pass, is one whole version.
        is_new = stamp != found.stamp and (stamp.modified or 0) > self._began
        if is_new or stamp != opened.stamp or opened.footer_checksum() != found.footer_checksum:
            raise opened.changed()
        return opened

    def _will_check(self, index: int, opened: OpenFile) -> None:
        is_full = len(self._unchecked) >= self._files.most_open and index not in self._unchecked
        if is_full and not self._files.is_remote:
            self.check_unchanged()  # which lets those files close
        self._unchecked[index] = opened

    def check_unchanged(self) -> None:
        """Raise if a file has changed that was streamed since the last call."""
        unchecked, self._unchecked = self._unchecked.values(), {}
        list(side_by_side(OpenFile.check_unchanged, unchecked, self._files.is_remote))


def read_all(files: ParquetFiles) -> pa.Table:
    # In pieces, since Arrow cannot decode more than 2 GB of a nested column at once, and its
    # threads keep some of the memory that large pieces needed.
    nested = [field.name for field in files.schema if field.type.num_fields]
    piece = files.only(*nested).rows_in(_WHOLE_PIECE_BYTES)
    return Pass(files).read([[range(files.rows)]], piece, in_order=True)


def read_in_order(files: ParquetFiles, nbytes: int) -> Iterator[pa.Table]:
    """All the rows, in tables of about this many bytes."""
    whole, step = Pass(files), files.rows_in(nbytes)
    for start in range(0, files.rows, step):
        yield whole.read([[range(files.rows)[start : start + step]]], step, in_order=True)

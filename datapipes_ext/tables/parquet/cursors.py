"""Reading ranges of rows from Parquet files, a piece at a time."""

import bisect
import collections
import itertools
import os
import time
from collections.abc import Iterable, Iterator

import pyarrow as pa
from torch.utils.data import get_worker_info

from .files import ParquetFiles
from .opening import OpenFile, Stamp, blamed

_WHOLE_PIECE_BYTES = 16 << 20
_BYTES_WORTH_THREADS = 4 << 20


class Pass:
    """One pass over some files. It keeps a few open, and sees that none of them changes."""

    def __init__(self, files: ParquetFiles) -> None:
        self.files = files
        self._began = time.time_ns()
        self._stamps: dict[int, Stamp] = {}
        self._recent: collections.OrderedDict[int, OpenFile] = collections.OrderedDict()
        self._unchecked: dict[int, OpenFile] = {}

    def read(self, pieces: Iterable[pa.RecordBatch]) -> pa.Table:
        """Collect pieces from this pass's cursors, or raise if a file changed under them."""
        try:
            table = pa.Table.from_batches(list(pieces), self.files.schema)
        except ValueError:
            self._check_unchanged()  # a change can look like damage
            raise
        self._check_unchanged()
        return table

    def decode(self, first: int, piece: int, *, in_order: bool) -> Iterator[pa.RecordBatch]:
        """Decode a row group from its start, which is the only way that pyarrow can.

        With `in_order` it runs on into the file's next row groups, since each call has a cost.
        """
        groups, file = self.files.groups, self.files.groups[first].file
        opened = self._open(file)
        reader = opened.idle_readers.pop() if opened.idle_readers else opened.new_reader()
        stop = first + 1
        if in_order and opened.can_span_groups:
            stop = bisect.bisect_right(groups, file, key=lambda group: group.file)
        numbers = [group.number for group in groups[first:stop]]
        stored = set(opened.schema.names)
        names = [name for name in self.files.schema.names if name in stored]
        rows = self.files.starts[stop] - self.files.starts[first]
        piece_bytes = min(piece, rows) * groups[first].decoded_bytes // groups[first].rows
        # Workers already keep the cores busy.
        threads = piece_bytes >= _BYTES_WORTH_THREADS and get_worker_info() is None
        batches = reader.iter_batches(piece, numbers, names, use_threads=threads)
        while rows > 0:
            self._will_check(file, opened)
            with blamed(opened.file):
                batch = next(batches, None)
            if batch is None:
                raise ValueError(f"{opened.file.path} has fewer rows than its footer says.")
            rows -= batch.num_rows
            if rows <= 0:
                opened.idle_readers.append(reader)
            yield batch

    def _open(self, index: int) -> OpenFile:
        opened = self._recent.pop(index, None) or self._open_anew(index)
        self._recent[index] = opened
        if len(self._recent) > self.files.most_open:
            self._recent.popitem(last=False)
        return opened

    def _open_anew(self, index: int) -> OpenFile:
        file, found = self.files.files[index], self.files.versions[index]
        opened = OpenFile(file, in_new_process=os.getpid() != self.files.process)
        stamp = self._stamps.setdefault(index, opened.stamp)
        # A file with the same footer, if it was in place before this pass, is one whole version.
        is_new = stamp != found.stamp and (stamp.modified or 0) > self._began
        if is_new or stamp != opened.stamp or opened.footer_checksum() != found.footer_checksum:
            raise _changed(file.path)
        return opened

    def _will_check(self, index: int, opened: OpenFile) -> None:
        if len(self._unchecked) >= self.files.most_open and index not in self._unchecked:
            self._check_unchanged()  # which lets those files close
        self._unchecked[index] = opened

    def _check_unchanged(self) -> None:
        while self._unchecked:
            _, opened = self._unchecked.popitem()
            with blamed(opened.file):
                stamp = opened.stamp_now()
            if stamp != opened.stamp:
                raise _changed(opened.file.path)


def _changed(path: str) -> ValueError:
    return ValueError(
        f"{path} has changed since it was first opened, so rows would be lost or repeated. "
        "Write new data to new files, or open the files again once the writer has finished."
    )


class Cursor:
    """Reads ranges of rows, and goes on from where it stopped if the next range allows."""

    def __init__(self, within: Pass) -> None:
        self._pass = within
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._batch: pa.RecordBatch = None
        self._held = range(0)  # the numbers of the rows in that batch

    def pieces(self, rows: range, piece: int, *, in_order: bool) -> Iterator[pa.RecordBatch]:
        """The rows, with the schema of all files. They are decoded `piece` rows at a time."""
        files, row = self._pass.files, rows.start
        while row < rows.stop:
            group = bisect.bisect_right(files.starts, row) - 1
            start = files.starts[group]
            if row < self._held.start or start > self._held.stop:
                self._batches, self._held = iter(()), range(0)
            while row >= self._held.stop:
                self._batch = next(self._batches, None)
                if self._batch is None:
                    self._batches = self._pass.decode(group, piece, in_order=in_order)
                    self._held = range(start, start)
                else:
                    self._held = range(self._held.stop, self._held.stop + self._batch.num_rows)
            stop = min(rows.stop, self._held.stop)
            wanted = self._batch.slice(row - self._held.start, stop - row)
            yield files.conform(files.files[files.groups[group].file], wanted)
            row = stop


def read_all(files: ParquetFiles) -> pa.Table:
    whole = Pass(files)
    # In pieces, since Arrow cannot decode more than 2 GB of a nested column at once, and its
    # threads keep some of the memory that large pieces needed.
    nested = [field.name for field in files.schema if field.type.num_fields]
    piece = files.only(*nested).rows_in(_WHOLE_PIECE_BYTES)
    return whole.read(Cursor(whole).pieces(range(files.rows), piece, in_order=True))


def read_in_order(files: ParquetFiles, nbytes: int) -> Iterator[pa.Table]:
    """All the rows, in tables of about this many bytes."""
    whole, step = Pass(files), files.rows_in(nbytes)
    cursor = Cursor(whole)
    for start, stop in itertools.pairwise([*range(0, files.rows, step), files.rows]):
        yield whole.read(cursor.pieces(range(start, stop), step, in_order=True))

"""Opening a Parquet file in any process, seeing that it has changed, and naming it in errors."""

import contextlib
import functools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from .finding import File
from .remote import is_remote

_READ_BUFFER, _REMOTE_READ_BUFFER = 256 << 10, 1 << 20


class Stamp(NamedTuple):
    size: int
    modified: int | None  # in nanoseconds, if the filesystem says


class UnreadableFile(OSError, ValueError):
    """pyarrow raises the same plain `OSError` for a damaged file as for a failed transfer."""


@contextlib.contextmanager
def blamed(file: File) -> Iterator[None]:
    """Put the file's name in any error, and keep the type of one that the filesystem raised."""
    try:
        yield
    except Exception as error:
        if isinstance(error, pa.ArrowException) and not isinstance(error, MemoryError):
            raise ValueError(f"Cannot read {file.path} as Parquet: {error}") from error
        if isinstance(error, OSError) and error.errno is not None:
            error.filename = error.filename or file.path
        elif type(error) is OSError:
            raise UnreadableFile(f"Cannot read {file.path} as Parquet: {error}") from error
        elif error.args in ((), (str(error),)):
            error.args = (f"Cannot read {file.path}: {str(error) or type(error).__name__}",)
        else:
            error.add_note(f"This happened while reading {file.path}.")
        raise


def open_handle(file: File) -> pa.NativeFile:
    remote: Any = getattr(getattr(file.filesystem, "handler", None), "fs", None)
    if getattr(remote, "async_impl", False):
        # It would fetch many megabytes ahead at each jump between columns and row groups.
        return pa.PythonFile(remote.open(file.path, "rb", cache_type="none"), mode="r")
    return file.filesystem.open_input_file(file.path)


class OpenFile:
    """A file and its parsed footer, which any number of readers share. It closes when dropped.

    Args:
        known: a stamp, and the footer that the file had then, which saves reading it again.
    """

    def __init__(self, file: File, known: tuple[Stamp, Any] | None = None) -> None:
        self.file, self._is_remote = file, is_remote(file.filesystem)
        self._idle: list[pq.ParquetFile] = []
        with blamed(file):
            self.stamp = self._stamp_now()
            self._handle = None if self._is_remote else open_handle(file)
            self.metadata: Any = known[1] if known and known[0] == self.stamp else None
            if self.metadata is None:
                reader = self.new_reader()
                self.give_back(reader)
            else:  # a reader that is given a footer does not touch its file until it reads rows
                reader = self._reader(pa.BufferReader(b""))
            self.metadata, self.schema = reader.metadata, reader.schema_arrow

    def new_reader(self, **options: Any) -> pq.ParquetFile:
        # A Python file serves one request at a time, so each remote reader has its own.
        return self._reader(self._handle or open_handle(self.file), **options)

    def _reader(self, handle: Any, pre_buffer: bool = False, **options: Any) -> pq.ParquetFile:
        return pq.ParquetFile(
            handle,
            metadata=self.metadata,
            buffer_size=_REMOTE_READ_BUFFER if self._is_remote else _READ_BUFFER,
            pre_buffer=pre_buffer,
            page_checksum_verification=True,
            # Spark's old timestamps would overflow in nanoseconds, as the year 9999 does.
            coerce_int96_timestamp_unit="us",
            **options,
        )

    def take_reader(self, *, pre_buffer: bool) -> pq.ParquetFile:
        with blamed(self.file):
            return self._idle.pop() if self._idle else self.new_reader(pre_buffer=pre_buffer)

    def give_back(self, reader: pq.ParquetFile) -> None:
        """A new reader costs time for each column, but a remote one would keep what it fetched."""
        if not self._is_remote:
            self._idle.append(reader)

    @functools.cached_property
    def can_span_groups(self) -> bool:
        """pyarrow cannot decode a dictionary within a list or struct across row groups."""
        return not any(kind.num_fields and "dictionary" in str(kind) for kind in self.schema.types)

    def _stamp_now(self) -> Stamp:
        info = self.file.filesystem.get_file_info(self.file.path)
        return Stamp(info.size, info.mtime_ns)

    def check_unchanged(self) -> None:
        with blamed(self.file):
            stamp = self._stamp_now()
        if stamp != self.stamp:
            raise self.changed()

    def changed(self) -> ValueError:
        return ValueError(
            f"{self.file.path} has changed since it was first opened, so rows would be lost or "
            "repeated. Write new data to new files, or open the files again once the writer has "
            "finished."
        )

    def footer_checksum(self) -> int:
        footer = pa.BufferOutputStream()
        self.metadata.write_metadata_file(footer)
        return zlib.crc32(footer.getvalue())

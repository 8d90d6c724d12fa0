"""Opening a Parquet file in any process, seeing that it has changed, and naming it in errors."""

import contextlib
import copy
import functools
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs as fs
import pyarrow.parquet as pq

from .finding import File

_READ_BUFFER = 256 << 10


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


class OpenFile:
    """A file and its parsed footer, which any number of readers share. It closes when dropped."""

    def __init__(self, file: File, *, in_new_process: bool = False) -> None:
        self.file, self._filesystem = file, file.filesystem
        with blamed(file):
            if in_new_process and _is_fsspec(file.filesystem):
                # Its event loop and connections belong to the parent. A copy makes its own.
                self._filesystem = copy.deepcopy(file.filesystem)
            self.stamp = self.stamp_now()
            self._handle = _open(self._filesystem, file.path)
            weakref.finalize(self, self._handle.close)
            self.metadata: Any = None
            reader = self.new_reader()
            self.metadata, self.schema = reader.metadata, reader.schema_arrow
        self.idle_readers = [reader]  # a new one costs time for each column of the file

    def new_reader(self, **options: Any) -> pq.ParquetFile:
        return pq.ParquetFile(
            self._handle,
            metadata=self.metadata,
            buffer_size=_READ_BUFFER,
            pre_buffer=False,
            page_checksum_verification=True,
            # Spark's old timestamps would overflow in nanoseconds, as the year 9999 does.
            coerce_int96_timestamp_unit="us",
            **options,
        )

    @functools.cached_property
    def can_span_groups(self) -> bool:
        """pyarrow cannot decode a dictionary within a list or struct across row groups."""
        return not any(kind.num_fields and "dictionary" in str(kind) for kind in self.schema.types)

    def stamp_now(self) -> Stamp:
        info = self._filesystem.get_file_info(self.file.path)
        return Stamp(info.size, info.mtime_ns)

    def footer_checksum(self) -> int:
        footer = pa.BufferOutputStream()
        self.metadata.write_metadata_file(footer)
        return zlib.crc32(footer.getvalue())


def _is_fsspec(filesystem: Any) -> bool:
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return _is_fsspec(filesystem.base_fs)
    return isinstance(getattr(filesystem, "handler", None), fs.FSSpecHandler)


def _open(filesystem: Any, path: str) -> pa.NativeFile:
    remote: Any = getattr(getattr(filesystem, "handler", None), "fs", None)
    if getattr(remote, "async_impl", False):
        # It would fetch many megabytes ahead at each jump between columns and row groups.
        return pa.PythonFile(remote.open(path, "rb", cache_type="none"), mode="r")
    return filesystem.open_input_file(path)

"""Parquet files as one table, whose rows are numbered through the files in order."""

import bisect
import copy
import functools
import hashlib
import itertools
import os
import warnings
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.fs as fs

from ...containers.dtypes import Array
from ...errors import quote
from ..casting import cast
from .finding import File, Paths, find_files, key_types
from .footers import RowGroup, Survey, chosen_leaves, hidden_text_bytes
from .opening import OpenFile, Stamp, blamed, open_handle
from .remote import base_of, is_remote, side_by_side
from .schemas import Path, SchemaLike, Unifier, leaf_paths

_SAMPLED_GROUPS = 8
_MOST_OPEN_FILES, _OPEN_FOOTER_BYTES = 128, 8 << 20
_INDEX_BYTES = 8  # a row's place in the shuffled order
# These decide `digest`, which saved states hold.
_SAMPLE_BYTES, _SMALL_FILE_BYTES, _SAMPLES = 16 << 10, 256 << 10, 24
# A shuffle is poor if a window has rows of fewer row groups than this, and this share of each.
_FEW_GROUPS, _SMALL_SHARE = 8, 1 / 8


class Version(NamedTuple):
    """A file as it was first found."""

    stamp: Stamp
    footer_checksum: int
    footer_bytes: int


class ParquetFiles:
    """Finds some files, and reads their footers."""

    def __init__(
        self,
        paths: Paths,
        columns: Sequence[str] | None,
        filesystem: object,
        schema: SchemaLike | None = None,
    ) -> None:
        with_rows, without_rows = Unifier(columns, schema), Unifier(columns, schema)
        self.files, self._process = find_files(paths, filesystem), os.getpid()
        self.is_remote = any(is_remote(file.filesystem) for file in self.files)
        self.versions: list[Version] = []
        self._footers: dict[int, tuple[Stamp, Any]] = {}  # of remote files, as many as fit
        survey, room = Survey(), _OPEN_FOOTER_BYTES * self.is_remote
        everywhere: set[Path] | None = None
        for index, opened in enumerate(side_by_side(OpenFile, self.files, self.is_remote)):
            file, footer, size = opened.file, opened.metadata, opened.metadata.serialized_size
            if (room := room - size) > 0:
                self._footers[index] = opened.stamp, footer
            self.versions.append(Version(opened.stamp, opened.footer_checksum(), size))
            # Writers make up the types of a file with no rows, so those are a last resort.
            # One of them leaves the file's total at 0, so the row groups decide.
            if not any(footer.row_group(n).num_rows for n in range(footer.num_row_groups)):
                without_rows.add(file.path, opened.schema)
                continue
            with_rows.add(file.path, opened.schema)
            leaves = chosen_leaves(opened, with_rows.chooses)
            survey.add(index, opened, leaves)
            present = {leaf.path for leaf in leaves}
            present |= {(name,) for name, value in file.keys.items() if value is not None}
            everywhere = present if everywhere is None else everywhere & present
        self.groups, self.format_1_bytes = survey.groups, survey.format_1_bytes
        keys = repr([file.keys for file in self.files]).encode()
        self.fingerprint = f"{zlib.crc32(keys, survey.checksum):08x}"
        largest_footer = max(version.footer_bytes for version in self.versions)
        self.most_open = min(max(_OPEN_FOOTER_BYTES // largest_footer, 2), _MOST_OPEN_FILES)
        self.starts = list(itertools.accumulate((group.rows for group in self.groups), initial=0))
        self.rows = self.starts[-1]
        where = self.files[0].path + " or the other files" * (len(self.files) > 1)
        self.schema = (with_rows if self.rows else without_rows).unify(key_types(self.files), where)
        paths_to_leaves = {p for f in self.schema for p in leaf_paths(f.type, (f.name,))}
        nullable = survey.nullable | (paths_to_leaves - (everywhere or set()))
        self.nullable = {path[:end] for path in nullable for end in range(1, len(path) + 1)}

    def open(self, index: int) -> OpenFile:
        return OpenFile(self._own(index), self._footers.get(index))

    def _own(self, index: int) -> File:
        """A file whose filesystem works in this process."""
        file = self.files[index]
        if os.getpid() == self._process or isinstance(base_of(file.filesystem), fs.FileSystem):
            return file
        # fsspec's event loop and connections belong to the parent. A copy makes its own.
        return file._replace(filesystem=copy.deepcopy(file.filesystem))

    def span(self, first: int, nbytes: int | None = None) -> range:
        """A row group and those after it in its file, as far as they fit in `nbytes` decoded."""
        stop = bisect.bisect_right(self.groups, self.groups[first].file, key=lambda g: g.file)
        if nbytes is None:
            return range(first, stop)
        fitting = np.searchsorted(np.cumsum(self.decoded_bytes[first:stop]), nbytes, "right")
        return range(first, first + max(int(fitting), 1))

    @functools.cached_property
    def digest(self) -> str:
        """A checksum of the folders' keys, the footers, and samples of the bytes between.

        Files with the same rows in another order can have the same footer.
        """
        count, samples = max(_SAMPLES // len(self.files), 2), []
        for index, version in enumerate(self.versions):
            size, tail = version.stamp.size, version.footer_bytes + 8
            if size <= _SMALL_FILE_BYTES:
                samples.append((index, 0, size))
                continue
            starts = ((size - tail) * (2 * n + 1) // (2 * count) for n in range(count))
            samples += [(index, start, min(_SAMPLE_BYTES, size - start)) for start in starts]
            samples.append((index, size - tail, tail))

        def read(sample: tuple[int, int, int]) -> bytes:
            index, start, size = sample
            with blamed(self.files[index]), open_handle(self._own(index)) as handle:
                return bytes(handle.read_at(size, start))

        checksum = hashlib.blake2b(repr([file.keys for file in self.files]).encode(), digest_size=8)
        for data in side_by_side(read, samples, self.is_remote):
            checksum.update(data)
        return checksum.hexdigest()

    def warn_if_poorly_shuffled(self, window_rows: int, queues: int) -> None:
        """Warn if windows of so many rows, from so many open row groups, mix the rows little."""
        # The size of the group that holds the average row.
        typical = sum(group.rows**2 for group in self.groups) / max(self.rows, 1)
        mixed = min(queues, round(self.rows / max(typical, 1)))
        if mixed < _FEW_GROUPS and window_rows < _SMALL_SHARE * typical * mixed:
            warnings.warn(
                f"shuffle=True keeps much of the order of {self.files[0].path}: its row groups "
                f"have about {typical:,.0f} rows, and the buffer holds {window_rows:,} rows from "
                f"{mixed} of them. For a full shuffle, store the rows once with Table.write, and "
                "read that table. Or raise buffer_bytes, or write smaller row groups.",
                stacklevel=3,
            )

    def only(self, *names: str) -> "ParquetFiles":
        """The same rows, with these columns."""
        narrow = copy.copy(self)
        narrow.schema = pa.schema([self.schema.field(name) for name in names])
        return narrow

    def rows_in(self, nbytes: int) -> int:
        """How many rows fit in this much memory, even if they come from the heaviest row groups."""
        rows = np.array([group.rows for group in self.groups], np.float64)
        row_bytes = self.decoded_bytes / rows
        heaviest = np.argsort(-row_bytes, kind="stable")
        filled = np.cumsum([0, *self.decoded_bytes[heaviest]])
        return max(int(np.interp(nbytes, filled, np.cumsum([0, *rows[heaviest]]))), 1)

    @functools.cached_property
    def decoded_bytes(self) -> Array:
        """About how much memory each row group takes once it is read."""
        hidden = self._hidden_bytes_in_a_row()
        return np.array(
            [
                group.decoded_bytes
                + group.rows * (_INDEX_BYTES + (hidden if group.repeatable_bytes else 0))
                for group in self.groups
            ],
            np.int64,
        )

    def _hidden_bytes_in_a_row(self) -> int:
        groups = [group for group in self.groups if group.repeatable_bytes]
        sampled = set(groups[:: -(-len(groups) // _SAMPLED_GROUPS) or 1])
        if groups:
            sampled |= {extreme(groups, key=_stored_text_in_a_row) for extreme in (min, max)}
        open_file = functools.lru_cache(1)(self.open)

        def measure(group: RowGroup) -> int:
            opened = open_file(group.file)
            leaves = chosen_leaves(opened, set(self.schema.names).__contains__)
            if not any(leaf.is_text for leaf in leaves):
                return 0
            with blamed(opened.file):
                return int(hidden_text_bytes(opened, group.number, leaves) / group.rows)

        return max(side_by_side(measure, sorted(sampled), self.is_remote), default=0)

    def conform(self, file: File, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Give rows of one file the columns and types of all."""
        if batch.schema.equals(self.schema):
            return batch
        stored = dict(zip(batch.schema.names, batch.columns, strict=True))
        columns = []
        for field in self.schema:
            if field.name in stored:
                columns.append(_cast(stored[field.name], field, file))
            elif file.keys.get(field.name) is None:
                columns.append(pa.nulls(batch.num_rows, field.type))
            else:
                key = _cast(pa.array([file.keys[field.name]]), field, file)
                columns.append(key.take(np.zeros(batch.num_rows, np.int8)))
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)


def _stored_text_in_a_row(group: RowGroup) -> float:
    return group.repeatable_bytes / group.rows


def _cast(array: pa.Array, field: pa.Field, file: File) -> pa.Array:
    try:
        return cast(array, field.type)
    except pa.ArrowException as error:
        raise ValueError(
            f"Column {quote(field.name)} of {file.path} is {array.type}, and cannot be read as "
            f"{field.type}: {error}. Give another type with schema=, or leave it out with columns=."
        ) from error

"""Parquet files as one table, whose rows are numbered through the files in order."""

import copy
import functools
import itertools
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...containers.dtypes import Array
from ...errors import quote
from .finding import File, Paths, find_files, key_types
from .footers import RowGroup, Survey, chosen_leaves, hidden_text_bytes
from .opening import OpenFile, Stamp, blamed
from .schemas import Path, SchemaLike, Unifier, leaf_paths

_SAMPLED_GROUPS = 8
_MOST_OPEN_FILES, _OPEN_FOOTER_BYTES = 128, 8 << 20
_INDEX_BYTES = 8  # a row's place in the shuffled order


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
        self.files, self.process = find_files(paths, filesystem), os.getpid()
        self.versions: list[Version] = []
        survey = Survey()
        everywhere: set[Path] | None = None
        for index, file in enumerate(self.files):
            opened = OpenFile(file)
            size = opened.metadata.serialized_size
            self.versions.append(Version(opened.stamp, opened.footer_checksum(), size))
            # Writers make up the types of a file with no rows, so those are a last resort.
            if not opened.metadata.num_rows:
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
        hidden = max(self._hidden_bytes_in_a_row(), default=0)
        return np.array(
            [
                group.decoded_bytes
                + group.rows * (_INDEX_BYTES + (hidden if group.repeatable_bytes else 0))
                for group in self.groups
            ],
            np.int64,
        )

    def _hidden_bytes_in_a_row(self) -> Iterator[int]:
        groups = [group for group in self.groups if group.repeatable_bytes]
        sampled = set(groups[:: -(-len(groups) // _SAMPLED_GROUPS) or 1])
        if groups:
            sampled |= {extreme(groups, key=_stored_text_in_a_row) for extreme in (min, max)}
        for index, in_file in itertools.groupby(sorted(sampled), lambda group: group.file):
            opened = OpenFile(self.files[index])
            leaves = chosen_leaves(opened, set(self.schema.names).__contains__)
            with blamed(opened.file):
                for group in in_file if any(leaf.is_text for leaf in leaves) else ():
                    yield int(hidden_text_bytes(opened, group.number, leaves) / group.rows)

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
        return array if array.type == field.type else array.cast(field.type)
    except pa.ArrowException as error:
        raise ValueError(
            f"Column {quote(field.name)} of {file.path} is {array.type}, and cannot be read as "
            f"{field.type}: {error}. Give another type with schema=, or leave it out with columns=."
        ) from error

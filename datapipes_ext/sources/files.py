"""Finding Parquet files, and checking that they make one table. pyarrow does all reading."""

import contextlib
import fnmatch
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs as fs
import pyarrow.parquet as pq

from ..places import describe, listed, quote

Paths: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_WILDCARD = re.compile(r"[*?[]")


class File(NamedTuple):
    filesystem: Any
    path: str
    partition: dict[str, pa.Scalar]  # columns that its folders give, as in year=2024/

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"Cannot read {self.path} as Parquet: {error}") from error

    def open(self, **options: Any) -> pq.ParquetFile:
        return pq.ParquetFile(self.path, filesystem=self.filesystem, **options)


class RowGroup(NamedTuple):
    file: int
    number: int
    rows: int


class ParquetFiles:
    """What the footers of some files say."""

    def __init__(self, paths: Paths, columns: Sequence[str] | None, filesystem: Any) -> None:
        if isinstance(columns, str) or (columns is not None and len(set(columns)) != len(columns)):
            raise TypeError(f"columns must be a list of distinct names, got {describe(columns)}.")
        if columns is not None and not columns:
            raise ValueError("columns is empty. Pass None to read all columns.")
        entries = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
        self.files = [file for entry in entries for file in _find(os.fspath(entry), filesystem)]
        if not self.files:
            raise ValueError("Expected at least one Parquet file, got an empty list.")
        self.groups: list[RowGroup] = []
        self.nullable: set[tuple[str, ...]] = set()
        self.decoded_bytes = 0
        for index, file in enumerate(self.files):
            with file.blamed(), file.open() as opened:
                schema, metadata = _select(file, opened.schema_arrow, columns), opened.metadata
            if index == 0:
                self.schema = schema
            self._check_schema(file, schema)
            self._survey(index, metadata)
        self.rows = sum(group.rows for group in self.groups)

    def _check_schema(self, file: File, schema: pa.Schema) -> None:
        expected, found = ({f.name: f.type for f in each} for each in (self.schema, schema))
        for name in expected | found:
            if _meaning(expected.get(name)) != _meaning(found.get(name)):
                raise ValueError(
                    f"Column {quote(name)} is {found.get(name, 'absent')} in {file.path}, but "
                    f"{expected.get(name, 'absent')} in {self.files[0].path}. Rewrite one of "
                    "them, or leave the column out with columns=."
                )

    def _survey(self, index: int, metadata: pq.FileMetaData) -> None:
        leaves = {}
        for leaf in range(metadata.num_columns):
            if path := _field_path(self.schema, metadata.schema.column(leaf).path):
                leaves[leaf] = path
        for number in range(metadata.num_row_groups):
            group = metadata.row_group(number)
            if not group.num_rows:
                continue
            self.groups.append(RowGroup(index, number, group.num_rows))
            for leaf, path in leaves.items():
                chunk = group.column(leaf)
                self.decoded_bytes += max(chunk.total_uncompressed_size, 8 * chunk.num_values)
                counts = chunk.statistics
                counted = counts is not None and counts.has_null_count
                if (
                    counts.null_count
                    if counted
                    else metadata.schema.column(leaf).max_definition_level
                ):
                    self.nullable.add(path)
        self.nullable |= {
            (name,) for name, value in self.files[index].partition.items() if not value.is_valid
        }

    @property
    def signature(self) -> str:
        """Tells other data from this, wherever the files have been moved."""
        names = [os.path.basename(file.path) for file in self.files]
        return f"{self.rows} rows, files={zlib.crc32(repr((names, self.groups)).encode()):08x}"

    def stored_columns(self, file: File) -> list[str]:
        return [name for name in self.schema.names if name not in file.partition]

    def conform(self, file: File, data: pa.Table | pa.RecordBatch) -> pa.Table:
        columns = [
            pa.repeat(file.partition[field.name], data.num_rows)
            if field.name in file.partition
            else data.column(field.name)
            for field in self.schema
        ]
        table = pa.table(columns, self.schema.names)
        return table if table.schema == self.schema else table.cast(self.schema)

    def read_all(self) -> pa.Table:
        tables = []
        for file in self.files:
            with file.blamed(), file.open() as opened:
                tables.append(self.conform(file, opened.read(self.stored_columns(file))))
        return pa.concat_tables(tables)


def _find(path: str, filesystem: Any) -> list[File]:
    if filesystem is None and "://" in path:
        filesystem, path = fs.FileSystem.from_uri(path)
    elif filesystem is None:
        filesystem = fs.LocalFileSystem()
        path = os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")
    elif not isinstance(filesystem, fs.FileSystem):
        filesystem = fs.PyFileSystem(fs.FSSpecHandler(filesystem))
    kind = filesystem.get_file_info(path).type
    if kind == fs.FileType.File:
        return [File(filesystem, path, {})]
    if kind == fs.FileType.Directory:
        # With a schema given, discovery opens no file, so a bad one is reported later, by name.
        folder = ds.dataset(path, pa.schema([]), "parquet", filesystem)
        found = _with_partitions(filesystem, path, sorted(folder.files))
    else:
        matches = _glob(filesystem, path) if _WILDCARD.search(path) else []
        found = [File(filesystem, match, {}) for match in matches]
    if not found:
        raise FileNotFoundError(f"No Parquet file is at {path}.")
    return found


def _with_partitions(filesystem: Any, folder: str, paths: list[str]) -> list[File]:
    files = [File(filesystem, path, {}) for path in paths]
    if not any("=" in os.path.dirname(path.removeprefix(folder)) for path in paths):
        return files
    with files[0].blamed():
        dataset = ds.dataset(paths, None, "parquet", filesystem, "hive", folder)
    parts = list(dataset.get_fragments())
    # Some writers keep the column in the files too, where it has its true type.
    fields = [
        f for f in dataset.partitioning.schema if f.name not in parts[0].physical_schema.names
    ]
    files = []
    for part in parts:
        keys = ds.get_partition_keys(part.partition_expression)
        partition = {field.name: pa.scalar(keys.get(field.name), field.type) for field in fields}
        files.append(File(filesystem, part.path, partition))
    return files


def _glob(filesystem: Any, pattern: str) -> list[str]:
    parts = pattern.split("/")
    fixed = next(index for index, part in enumerate(parts) if _WILDCARD.search(part))
    base = "/".join(parts[:fixed]) or "/" * pattern.startswith("/")
    selector = fs.FileSelector(base, True, recursive=fixed < len(parts) - 1 or "**" in parts)
    paths = [info.path for info in filesystem.get_file_info(selector) if info.is_file]
    return sorted(path for path in paths if _matches(path.split("/"), parts))


def _matches(names: list[str], parts: list[str]) -> bool:
    if not names or not parts:
        return not names and not any(part != "**" for part in parts)
    hidden = names[0].startswith(".") and _WILDCARD.match(parts[0])
    if parts[0] == "**":
        return _matches(names, parts[1:]) or (not hidden and _matches(names[1:], parts))
    return not hidden and fnmatch.fnmatchcase(names[0], parts[0]) and _matches(names[1:], parts[1:])


def _select(file: File, schema: pa.Schema, columns: Sequence[str] | None) -> pa.Schema:
    types = {field.name: field.type for field in schema}
    for name, value in file.partition.items():
        types.setdefault(name, value.type)
    if len(set(schema.names)) != len(schema):
        raise ValueError(f"{file.path} has a column name twice: {listed(schema.names)}.")
    names = columns or [name for name in types if not _PANDAS_INDEX.fullmatch(name)]
    for name in names:
        if name not in types:
            raise ValueError(f"{file.path} has no column {quote(name)}; it has {listed(types)}.")
    return pa.schema([(name, types[name]) for name in names])


def _meaning(kind: pa.DataType | None) -> Any:
    """A type without the details in which writers differ."""
    if isinstance(kind, pa.DictionaryType):
        return _meaning(kind.value_type)
    if isinstance(kind, pa.StructType):
        return {field.name: _meaning(field.type) for field in kind}
    if type(kind) in (pa.ListType, pa.LargeListType):
        return [_meaning(kind.value_type)]  # type: ignore[union-attr]
    if isinstance(kind, pa.FixedSizeListType):
        return [_meaning(kind.value_type), kind.list_size]
    return str(kind).removeprefix("large_").removesuffix("_view")


def _field_path(fields: Any, leaf: str) -> tuple[str, ...]:
    """The names, down through structs, of the field that a Parquet leaf belongs to."""
    for field in sorted(fields, key=lambda field: -len(field.name)):
        if f"{leaf}.".startswith(f"{field.name}."):
            inner = field.type if pa.types.is_struct(field.type) else []
            return (field.name, *_field_path(inner, leaf[len(field.name) + 1 :]))
    return ()

"""Writing batches to one file of Arrow IPC, which appears whole or not at all."""

import contextlib
import glob
import os
import secrets
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
from tqdm.auto import tqdm

from ..checks import known_length
from ..errors import describe, listed, quote
from .arrow_export import batch_as_arrow, stored_as_arrow
from .base import store_of
from .casting import cast, common_type, plain_type
from .store import Store

# Opening a file touches each of its record batches, so they are large.
_RECORD_BATCH_BYTES = 64 << 20
_ARRAY_BYTES = 1 << 10  # what an array costs beside its buffers
_MOST_ROWS_AT_ONCE = 1 << 15


def write(data: Any, path: str | os.PathLike[str]) -> str:
    """Write `data`, and return the path of the file."""
    if "://" in os.fspath(path):
        raise ValueError(f"Table.write needs a local path, got {path}.")
    path = os.path.realpath(os.path.expanduser(path))
    if os.path.isdir(path):
        raise IsADirectoryError(f"Table.write makes one file, and {path} is a folder.")
    batches, rows = _batches_of(data)
    total, unit = (known_length(batches), " batches") if rows is None else (rows, " rows")
    name = os.path.basename(path)
    with _replacing(path) as file, tqdm(desc=name, total=total, unit=unit, disable=None) as bar:
        writer = _Writer(file)
        for number, batch in enumerate(batches):
            try:
                writer.add(table := batch_as_arrow(batch))
            except (TypeError, ValueError) as error:
                error.add_note(f"This happened in batch {number} of those for {path}.")
                raise
            bar.update(1 if rows is None else table.num_rows)
        writer.finish()
    return path


def _batches_of(data: Any) -> tuple[Iterable[Any], int | None]:
    """The batches, and the number of their rows if that is known."""
    if (store := store_of(data)) is not None:
        return _batches_in(store), len(store)
    if isinstance(data, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        return [data], None  # its stream would have its index as a column
    if isinstance(data, ds.Dataset):
        data = data.scanner(batch_readahead=2, fragment_readahead=1)
    if isinstance(data, ds.Scanner):
        data = data.to_reader()
    if hasattr(data, "__arrow_c_stream__"):
        # Not its `len`, which would run the query of a DuckDB relation once more.
        return _with_schema(pa.RecordBatchReader.from_stream(data)), None
    if getattr(data, "_evens_ranks", False):
        raise ValueError(
            "This Loader gives this rank only its share of the rows. To write them all on one "
            "rank, pass distributed=False to it. To write a file on each rank, pass even=False."
        )
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise TypeError(
            "Table.write needs a table, an Arrow stream or dataset, or an iterable of batches; "
            f"got {describe(data)}."
        )
    return data, None


def _with_schema(reader: pa.RecordBatchReader) -> Iterator[Any]:
    yield pa.Table.from_batches([], reader.schema)  # in case there are no rows
    yield from reader


def _batches_in(store: Store) -> Iterator[pa.Table]:
    """The rows may be numbers or whole recordings, so the batches begin small."""
    start, count = 0, 1
    while start < len(store) or not start:
        rows = store.defer(np.arange(start, min(start + count, len(store)))).rows
        table = pa.table({name: stored_as_arrow(c, rows) for name, c in store.columns.items()})
        yield table
        fitting = count * _RECORD_BATCH_BYTES // (8 * table.nbytes + 1) + 1
        start, count = start + count, min(2 * count, fitting, _MOST_ROWS_AT_ONCE)


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[BinaryIO]:
    """A hidden file that takes the place of `path` once it is whole and on disk."""
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    prefix = os.path.join(folder, f".{name}.")
    for left_by_a_kill in glob.glob(f"{glob.escape(prefix)}{'?' * 8}.partial"):
        with contextlib.suppress(OSError):
            os.remove(left_by_a_kill)
    partial = f"{prefix}{secrets.token_hex(4)}.partial"
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not os.path.exists(partial):
            raise RuntimeError(
                f"Another process began to write {path} before this one had finished. Write on "
                "one rank alone, or give each its own path."
            )
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.remove(partial)


class _Writer:
    """Joins batches into large record batches. The first of those settles the types."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._types: dict[str, pa.DataType] = {}
        self._waiting: list[pa.Table] = []
        self._nbytes, self._has_rows = 0, False
        self._writer: Any = None

    def add(self, table: pa.Table) -> None:
        if len(set(table.column_names)) < table.num_columns:
            raise ValueError(f"A column name comes twice: {listed(table.column_names)}.")
        # The file format has room for one dictionary, and each batch may have its own.
        types = {field.name: plain_type(field.type, "dictionaries") for field in table.schema}
        if not self._has_rows:  # the types of a batch with no rows may be made up
            self._types, self._has_rows = types or self._types, table.num_rows > 0
        elif table.num_rows and types != self._types:
            self._widen(types)
        step = table.num_rows * _RECORD_BATCH_BYTES // (table.nbytes + 1) + 1
        for start in range(0, table.num_rows, step):
            self._waiting.append(part := table.slice(start, step))
            self._nbytes += part.nbytes + _ARRAY_BYTES * part.num_columns
            if self._nbytes >= _RECORD_BATCH_BYTES:
                self._flush()

    def _widen(self, types: dict[str, pa.DataType]) -> None:
        if types.keys() != self._types.keys():
            raise ValueError(
                f"The columns are {listed(types)}, but earlier batches had {listed(self._types)}."
            )
        for name, before in self._types.items():
            both = before if types[name] == before else common_type([before, types[name]])
            if both is None or (self._writer is not None and both != before):
                raise ValueError(
                    f"Column {quote(name)} is {types[name]}, but it was {before} in earlier "
                    "batches. Give it one type, as pyarrow.array(values, type) does."
                )
            self._types[name] = both

    def _flush(self) -> None:
        schema = pa.schema(self._types)
        self._writer = self._writer or pa.ipc.new_file(self._file, schema)
        columns = [
            pa.chunked_array([cast(c, kind) for t in self._waiting for c in t[name].chunks], kind)
            for name, kind in self._types.items()
        ]
        self._waiting, self._nbytes = [], 0
        self._writer.write_table(pa.table(columns, schema=schema).combine_chunks())

    def finish(self) -> None:
        if not self._types:
            raise ValueError("Table.write was given no batch with a column, so it wrote nothing.")
        self._flush()
        self._writer.close()

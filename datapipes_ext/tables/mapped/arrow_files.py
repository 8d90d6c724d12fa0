"""Files of Arrow IPC, in its file format or its stream format."""

import json
import os
import warnings

import pyarrow as pa

from ...collate.inputs.arrow import holds_numbers
from ...errors import listed, quote
from ..columns.stored import Columns
from ..columns.storing import store_table
from ..columns.times import TimeUnit
from ..parquet.finding import Paths
from .files import MappedFile, local_files, names_ending

_FILE_MAGIC, _END_OF_STREAM = b"ARROW1", b"\xff" * 4 + bytes(4)
_AS_BYTES = {pa.string().id: pa.binary(), pa.large_string().id: pa.large_binary()}


class ArrowFiles:
    def __init__(self, paths: Paths, time_unit: TimeUnit | None) -> None:
        self.mapped = [*map(MappedFile, local_files(paths, "Arrow", _in_folder))]
        self._time_unit = time_unit

    def columns(self) -> tuple[Columns, int]:
        tables = [(file.path, _read(file)) for file in self.mapped]
        # Writers make up the types of a file with no rows.
        tables = [(path, table) for path, table in tables if table.num_rows] or tables[:1]
        first_path, schema = tables[0][0], tables[0][1].schema
        for path, table in tables[1:]:
            if difference := _difference(table.schema, schema):
                raise ValueError(
                    f"{path} has {difference[0]}, but {first_path} has {difference[1]}. Write "
                    "them with one schema, or open them as two tables."
                )
        columns = [
            pa.chunked_array([c for _, table in tables for c in table[name].chunks], kind)
            for name, kind in zip(schema.names, schema.types, strict=True)
        ]
        rows = sum(table.num_rows for _, table in tables)
        return store_table(pa.table(columns, schema.names), time_unit=self._time_unit), rows


def _in_folder(folder: str) -> list[str]:
    names = names_ending(folder, ".arrow", ".arrows", ".feather", ".ipc")
    # `datasets` lists its files, and may keep beside them the results of `map` and `shuffle`.
    state = os.path.join(folder, "state.json")
    if os.path.exists(state) and os.path.exists(os.path.join(folder, "dataset_info.json")):
        with open(state, "rb") as file:
            return [entry["filename"] for entry in json.load(file)["_data_files"]]
    return names


def _read(file: MappedFile) -> pa.Table:
    """The file's table, whose buffers are the file's own unless it is compressed."""
    is_stream = file.bytes[: len(_FILE_MAGIC)].tobytes() != _FILE_MAGIC
    try:
        table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file.buffer).read_all()
        table.validate()
        file.expect(scan=True)
        for column in table.columns:
            _check_offsets(column)
        file.expect(scan=False)
        if len(set(table.column_names)) < table.num_columns:
            raise ValueError(f"it has a column name twice: {listed(table.column_names)}")
    except (pa.ArrowException, OSError, ValueError) as error:
        raise ValueError(
            f"Cannot read {file.path} as Arrow IPC: {str(error).rstrip('.')}. For Parquet use "
            "Table.from_parquet, and for token files Table.from_tokens."
        ) from error
    if is_stream and file.bytes[-len(_END_OF_STREAM) :].tobytes() != _END_OF_STREAM:
        warnings.warn(
            f"{file.path} lacks the mark that ends an Arrow stream, so rows may be missing. It may "
            "be cut short, or still being written.",
            stacklevel=2,
        )
    return table


def _check_offsets(column: pa.ChunkedArray) -> None:
    """Arrow trusts the offsets of what it reads. Our loops check those of numbers as they go."""
    if isinstance(column.type, pa.StructType):
        for field in column.flatten():
            _check_offsets(field)
    elif column.type.id in _AS_BYTES:  # so that the text itself is not read
        for chunk in column.chunks:
            chunk.view(_AS_BYTES[column.type.id]).validate(full=True)
    elif not holds_numbers(column.type):
        column.validate(full=True)


def _difference(one: pa.Schema, other: pa.Schema) -> tuple[str, str] | None:
    if set(one.names) != set(other.names):
        return f"the columns {listed(one.names)}", listed(other.names)
    for field in one:
        if field.type != (expected := other.field(field.name).type):
            return f"{field.type} in column {quote(field.name)}", str(expected)
    return None

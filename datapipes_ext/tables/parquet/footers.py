"""What a Parquet file's footer says of its row groups: their nulls, and the memory they need."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from .opening import OpenFile
from .schemas import Path, leaf_paths

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}
# Measured: an open column holds its dictionary and a page, each both as stored and as decoded.
_OPEN_COLUMN_BYTES = 8 << 10, 2300 << 10
_VALUES_IN_A_PAGE = 1024  # writers see that a page is full only after this many
_LEAVES_IN_CHECKSUM, _GROUPS_IN_CHECKSUM = 8, 32  # of each file
_SAMPLED_ROWS = 128


class RowGroup(NamedTuple):
    file: int
    number: int
    rows: int
    decoded_bytes: int
    open_bytes: int  # what a reader holds while it is part of the way through
    repeatable_bytes: int  # text, as stored, that may be much longer once its repeats are undone
    stored_bytes: int


class Leaf(NamedTuple):
    """One of the flat columns in which Parquet stores a field."""

    number: int
    path: Path
    column: Any

    @property
    def is_text(self) -> bool:
        return bool(self.column.physical_type == "BYTE_ARRAY")


def chosen_leaves(opened: OpenFile, chooses: Callable[[str], bool]) -> list[Leaf]:
    paths = (path for field in opened.schema for path in leaf_paths(field.type, (field.name,)))
    stored = opened.metadata.schema
    return [Leaf(n, path, stored.column(n)) for n, path in enumerate(paths) if chooses(path[0])]


class Survey:
    """Sums up the footers of some files."""

    def __init__(self) -> None:
        self.groups: list[RowGroup] = []
        self.nullable: set[Path] = set()
        self.checksum = 0  # of the least and greatest values, which tells other data from this
        self.format_1_bytes = 0  # the guess at the decoded size that format 1 states rest on

    def add(self, file: int, opened: OpenFile, leaves: list[Leaf]) -> None:
        groups = [opened.metadata.row_group(n) for n in range(opened.metadata.num_row_groups)]
        decoded, held, repeatable, in_file = ([0] * len(groups) for _ in range(4))
        stride = -(-len(groups) // _GROUPS_IN_CHECKSUM)
        least, most = _OPEN_COLUMN_BYTES
        for position, leaf in enumerate(leaves):
            is_text = leaf.is_text
            width = _WIDTHS.get(leaf.column.physical_type, max(leaf.column.length or 0, 8))
            seeks_nulls = leaf.column.max_definition_level and leaf.path not in self.nullable
            for number, group in enumerate(groups):
                chunk = group.column(leaf.number)
                values, stored = chunk.num_values, chunk.total_uncompressed_size
                if group.num_rows:
                    self.format_1_bytes += max(stored, 8 * values)
                if not values:
                    continue
                decoded[number] += values * width + stored * is_text
                in_file[number] += chunk.total_compressed_size
                page = _VALUES_IN_A_PAGE * stored // values
                held[number] += least + min(2 * stored, max(most, page))
                if is_text and (chunk.has_dictionary_page or "DELTA_BYTE_ARRAY" in chunk.encodings):
                    repeatable[number] += stored
                if seeks_nulls and _null_count(chunk) != 0:
                    self.nullable.add(leaf.path)
                    seeks_nulls = False
                is_sampled = position < _LEAVES_IN_CHECKSUM and not number % stride
                if is_sampled and (known := chunk.statistics) is not None:
                    extremes = (known.min_raw, known.max_raw) if known.has_min_max else None
                    self.checksum = zlib.crc32(repr(extremes).encode(), self.checksum)
        self.groups += [
            RowGroup(file, number, group.num_rows, *sizes)
            for number, (group, *sizes) in enumerate(
                zip(groups, decoded, held, repeatable, in_file, strict=True)
            )
            if group.num_rows
        ]


def _null_count(chunk: Any) -> int | None:
    known = chunk.statistics
    return known.null_count if known is not None and known.has_null_count else None


def hidden_text_bytes(opened: OpenFile, number: int, leaves: list[Leaf]) -> float:
    """About how many more bytes a row group's text takes in memory than its footer says.

    A value that repeats is stored once, so this reads the dictionaries and the first few rows.
    """
    group = opened.metadata.row_group(number)
    names = dict.fromkeys(leaf.path[0] for leaf in leaves if leaf.is_text)
    leaves = [leaf for leaf in leaves if leaf.path[0] in names]
    chunks = [group.column(leaf.number) for leaf in leaves]
    encoded = [
        leaf.column.path
        for leaf, chunk in zip(leaves, chunks, strict=True)
        if leaf.is_text and chunk.has_dictionary_page and "DELTA" not in "".join(chunk.encodings)
    ]
    reader = opened.new_reader(read_dictionary=encoded)
    sample = next(reader.iter_batches(_SAMPLED_ROWS, [number], list(names), use_threads=False))
    arrays = (array for name in names for array in _leaf_arrays(sample.column(name)))
    hidden = 0.0
    for leaf, chunk, array in zip(leaves, chunks, arrays, strict=True):
        if leaf.is_text:
            decoded = _mean_length(array) * (chunk.num_values - (_null_count(chunk) or 0))
            hidden += max(decoded - chunk.total_uncompressed_size, 0)
    return hidden


def _leaf_arrays(array: Any) -> Iterator[pa.Array]:
    if isinstance(array, pa.ExtensionArray):
        yield from _leaf_arrays(array.storage)
    elif isinstance(array, pa.StructArray):
        for field in array.flatten():
            yield from _leaf_arrays(field)
    elif array.type.num_fields:
        yield from _leaf_arrays(array.values)
    else:
        yield array


def _mean_length(text: Any) -> float:
    if not isinstance(text, pa.DictionaryArray):
        return float(text.nbytes / max(len(text) - text.null_count, 1))
    lengths = pc.binary_length(text.dictionary)
    # The first rows may be unlike the rest, and the dictionary does not say what is common.
    return float(max(pc.mean(each).as_py() or 0 for each in (lengths, lengths.take(text.indices))))

"""A stored column of text, dates and all else that a batch has as a list."""

import copy
import datetime
import decimal
import functools
import itertools
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...collate.inputs.arrow import LIST_TYPES, as_in_batches, ends_in_structs, to_list
from ...collate.inputs.struct_lists import Records
from ...collate.sizes import as_extents, sizes_of_values
from ...containers.dtypes import Array
from ...containers.objects import Objects, of_objects
from ...containers.runs import choose_runs, expand, lengths_of, offsets_of
from ...kernels.gather import Runs
from ..casting import cast, plain_type
from .stored import StoredColumn, piece_offsets

Chunk: TypeAlias = pa.Array | list[Any]
_WORTH_REMEMBERING = 32  # the items of a list or dict that cost more to copy than to look up
_UNKNOWN = pa.null()  # it does not say that the column holds no numbers
_BINARY_TYPES = pa.binary(), pa.large_binary()
TEXT_TYPES = pa.string(), pa.large_string(), *_BINARY_TYPES
_TEXT = {str, type(None)}
_IMMUTABLE = {*_TEXT, bytes, bool, int, float, complex, decimal.Decimal}
_IMMUTABLE |= {datetime.datetime, datetime.date, datetime.time, datetime.timedelta}


class ObjectColumn(StoredColumn):
    """Entries in chunks, each an Arrow array or a list of objects that only the table holds."""

    def __init__(self, chunks: Sequence[Chunk], *, stays_list: bool = False) -> None:
        self.stays_list = stays_list  # whether to tell later stages not to pad any numbers in it
        self.chunks = [chunk for chunk in chunks if len(chunk)] or [chunks[0]]
        self.bounds = offsets_of(np.array([len(chunk) for chunk in self.chunks], np.int64))
        self.kinds = distinct(getattr(chunk, "type", None) for chunk in self.chunks)
        self.has_records = len(self.kinds) == 1 and ends_in_structs(self.kinds[0])

    @classmethod
    def of_arrow(cls, data: pa.ChunkedArray) -> Self:
        if "string_view" in str(data.type) or "binary_view" in str(data.type):
            kind = plain_type(data.type)
            data = pa.chunked_array([cast(chunk, kind) for chunk in data.chunks], kind)
        return cls(data.chunks or [data.combine_chunks()])

    @classmethod
    def of_list(cls, items: list[Any]) -> Self:
        # Unlike Python objects, a buffer is not copied as a forked worker reads it.
        if (text := _as_text(items)) is not None:
            return cls([text])
        return cls([_copies(items, {})], stays_list=type(items) is Objects)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def take(self, entries: Array) -> list[Any]:
        return self.marked(self.to_list(entries))

    def marked(self, rows: list[Any]) -> list[Any]:
        if self.stays_list:
            return Objects(rows)
        return rows if self.kinds == [_UNKNOWN] else of_objects(rows)

    def select(self, entries: Array) -> Any:
        return Records._of(self.to_arrow(entries)) if self.has_records else self.take(entries)

    def to_list(self, entries: Array, *, as_stored: bool = False) -> list[Any]:
        """The entries, as the rows of a batch have them or else `as_stored`."""
        if len(self.chunks) == 1:
            return _read(self.chunks[0], entries, as_stored)
        parts, order = self.by_chunk(entries)
        items = [item for chunk, local in parts for item in _read(chunk, local, as_stored)]
        return [items[position] for position in order.tolist()]

    def digest(self, entries: Array) -> int:
        return _digest(self.to_list(entries, as_stored=True))

    def to_arrow(self, entries: Array) -> pa.Array:
        if len(self.chunks) == 1 or not len(entries):
            return pc.take(self.chunks[0], entries)
        parts, order = self.by_chunk(entries)
        return pa.concat_arrays([pc.take(chunk, local) for chunk, local in parts]).take(order)

    def by_chunk(self, entries: Array) -> tuple[Iterator[tuple[Chunk, Array]], Array]:
        """Each chunk with its own entries, and the order that puts them back as they were.

        Arrow's own take would first join all chunks.
        """
        owners = np.searchsorted(self.bounds[1:-1], entries, side="right")
        order = np.argsort(owners, kind="stable")
        numbers, firsts = np.unique(owners[order], return_index=True)
        local = np.split((entries - self.bounds[owners])[order], firsts[1:])
        chunks = [self.chunks[number] for number in numbers.tolist()]
        return zip(chunks, local, strict=False), np.argsort(order)

    @functools.cached_property
    def as_lists(self) -> "ObjectLists | None":
        """The same entries as runs of their items, if they are lists. A null has no items."""
        parts = [*map(_list_parts, self.chunks)]
        if not all(parts):
            return None
        lengths, items = zip(*filter(None, parts), strict=True)
        flat = ObjectColumn(items, stays_list=self.stays_list)
        return ObjectLists(flat, offsets_of(np.concatenate(lengths)))

    @property
    def holds_lists(self) -> bool:
        return self.as_lists is not None and not isinstance(self.kinds[0], pa.FixedSizeListType)

    def lengths(self, entries: Array) -> Array | None:
        return None if self.as_lists is None else self.as_lists.lengths(entries)

    def cut(self, entries: Array, starts: Array, lengths: Array) -> StoredColumn:
        assert self.as_lists is not None
        return self.as_lists.cut(entries, starts, lengths)

    def byte_lengths(self, entries: Array) -> Array | None:
        """The bytes in each entry, from the offsets alone, if they are text or binary."""
        if not all(kind in TEXT_TYPES for kind in self.kinds):
            return None
        lengths = [pc.binary_length(chunk).fill_null(0).to_numpy() for chunk in self.chunks]
        return np.concatenate(lengths, dtype=np.int64).take(entries)

    def sizes(self, entries: Array) -> Array:
        if all(kind in _BINARY_TYPES for kind in self.kinds):  # text counts its characters
            return as_extents(self.byte_lengths(entries), len(entries))
        lists = self.as_lists
        return sizes_of_values(self.to_list(entries)) if lists is None else lists.sizes(entries)

    @property
    def kind(self) -> str:
        return " or ".join("object" if kind is None else str(kind) for kind in self.kinds)


class ObjectLists(StoredColumn):
    """Lists of objects, as runs of items. Windows over such lists share the items."""

    def __init__(self, items: ObjectColumn, offsets: Array) -> None:
        self.items, self.offsets = items, offsets

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, entries: Array, *, as_stored: bool = False) -> list[Any]:
        starts, offsets, _ = choose_runs(self.offsets, entries)
        items = self.items.to_list(expand(starts, offsets), as_stored=as_stored)
        runs = itertools.pairwise(offsets.tolist())
        return self.items.marked([items[start:stop] for start, stop in runs])

    def digest(self, entries: Array) -> int:
        return _digest(self.take(entries, as_stored=True))

    def select(self, entries: Array) -> Any:
        if not self.items.has_records:
            return self.take(entries)
        starts, offsets, _ = choose_runs(self.offsets, entries)
        items = self.items.to_arrow(expand(starts, offsets))
        return Records._of(pa.LargeListArray.from_arrays(offsets, items))

    @property
    def holds_lists(self) -> bool:
        return True

    def lengths(self, entries: Array) -> Array:
        return lengths_of(choose_runs(self.offsets, entries)[1])

    def cut(self, entries: Array, starts: Array, lengths: Array) -> StoredColumn:
        return ObjectLists(
            self.items, piece_offsets(Runs([self.offsets]), entries, starts, lengths)
        )

    def sizes(self, entries: Array) -> Array:
        return self.lengths(entries).astype(np.float64)[:, None]

    @property
    def kind(self) -> str:
        return f"list<{self.items.kind}>"


def text_buffers(array: pa.Array) -> tuple[Array, Array]:
    """The offsets and the bytes of an array of one of `TEXT_TYPES`, which must not be empty."""
    _, offsets, data = array.buffers()
    dtype = np.int32 if array.type in (pa.string(), pa.binary()) else np.int64
    offsets = np.frombuffer(offsets, dtype, array.offset + len(array) + 1)
    return offsets[array.offset :], np.frombuffer(data or b"", np.uint8)


def distinct(kinds: Iterable[Any]) -> list[Any]:
    """Each type once. Extension types have no hash, so a set cannot hold them."""
    found: list[Any] = []
    for kind in kinds:
        if kind not in found:
            found.append(kind)
    return found


def map_type(change: Callable[[pa.DataType], pa.DataType], kind: pa.DataType) -> pa.DataType:
    """Apply `change` to a type and to each type within it. All lists become large lists."""
    if isinstance(kind, pa.StructType):
        kind = pa.struct([field.with_type(map_type(change, field.type)) for field in kind])
    elif isinstance(kind, pa.MapType):
        kind = pa.map_(map_type(change, kind.key_type), map_type(change, kind.item_type))
    elif isinstance(kind, LIST_TYPES):
        kind = pa.large_list(map_type(change, kind.value_type))
    elif isinstance(kind, pa.DictionaryType):
        kind = pa.dictionary(kind.index_type, map_type(change, kind.value_type))
    return change(kind)


def _as_text(items: list[Any]) -> pa.Array | None:
    """`items` in Arrow, if they are text or lists that end in text."""
    types = {*map(type, items)}
    if types <= _TEXT:
        try:
            return pa.array(items, pa.large_string())
        except UnicodeEncodeError:  # lone surrogates, as in some file names
            return None
    if not types <= {list, type(None)}:
        return None
    text = _as_text(functools.reduce(operator.iadd, filter(None, items), []))
    if text is None:
        return None
    offsets = offsets_of(np.fromiter(map(operator.length_hint, items), np.int64, len(items)))
    nulls = pa.array([item is None for item in items]) if len(types) > 1 else None
    return pa.LargeListArray.from_arrays(offsets, text, mask=nulls)


def _list_parts(chunk: Chunk) -> tuple[Array, Chunk] | None:
    """The length of each list in a chunk, and their items; None if it holds no lists."""
    if isinstance(chunk, list):
        if not {*map(type, chunk)} <= {list, tuple, type(None)}:
            return None
        lengths = np.array([len(row or ()) for row in chunk], np.int64)
        return lengths, [item for row in chunk for item in row or ()]
    chunk = chunk.storage if isinstance(chunk, pa.ExtensionArray) else chunk
    if type(chunk.type) not in LIST_TYPES:
        return None
    return pc.list_value_length(chunk).fill_null(0).to_numpy().astype(np.int64), chunk.flatten()


def _read(chunk: Chunk, entries: Array, as_stored: bool) -> list[Any]:
    if isinstance(chunk, list):
        return _copies([chunk[entry] for entry in entries.tolist()])
    rows = [chunk[entries.item()].as_py()] if len(entries) == 1 else to_list(chunk.take(entries))
    return rows if as_stored else as_in_batches(rows, chunk.type)


def _digest(rows: list[Any]) -> int:
    return zlib.crc32(repr(_plain_leaves(rows)).encode())


def _plain_leaves(value: Any) -> Any:
    """`value` without the objects whose text may hold an address or have no fixed order."""
    if isinstance(value, list | tuple | dict):
        return [*map(_plain_leaves, value.values() if isinstance(value, dict) else value)]
    if isinstance(value, datetime.date):
        return str(value)
    if isinstance(value, np.number):
        return value.item()
    return value if type(value) in (str, bytes, int, float, bool) else None


def _copies(items: list[Any], memo: dict[int, Any] | None = None) -> list[Any]:
    """Copies that a user may edit at any depth without changing the table.

    With a `memo`, an object that many rows refer to is copied once.
    """
    if _IMMUTABLE.issuperset(map(type, items)):
        return list(items)
    return [_copy(item, memo) for item in items]


def _copy(item: Any, memo: dict[int, Any] | None) -> Any:
    if type(item) in _IMMUTABLE:
        return item
    if memo is not None and id(item) in memo:
        return memo[id(item)]
    copied: Any
    if type(item) is list:
        copied = _copies(item, memo)
    elif type(item) is dict and _IMMUTABLE.issuperset(map(type, item.values())):
        copied = item.copy()
    elif type(item) is dict:
        copied = {key: _copy(value, memo) for key, value in item.items()}
    else:
        try:
            return copy.deepcopy(item, memo)
        except (TypeError, RuntimeError):  # it holds what has no copy, such as an open file
            return item
    if memo is not None and len(item) > _WORTH_REMEMBERING:
        memo[id(item)] = copied
    return copied

"""The documents that `pack_sequences` packs: measuring them, and fetching pieces of them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ...batching.orders import compact
from ...batching.packing import Pieces
from ...collate.batches import collate
from ...collate.options import AS_IT_IS
from ...containers.deferred import Numbers
from ...containers.dtypes import Array
from ...containers.ragged import Ragged
from ...containers.runs import offsets_of
from ...errors import describe, listed, quote
from ...sequences.token_fields import TOKEN_FIELDS
from ...tables.list_index import ListIndex
from ...tables.rows import Rows, row_of
from ...tree import records
from ..model.step import gathered

Path: TypeAlias = tuple[Any, ...]
Columns: TypeAlias = dict[Any, Any]


class Documents:
    lengths: Array

    def index(self) -> ListIndex:
        """Where each document begins, once they lie end to end."""
        return ListIndex.of_offsets([offsets_of(self.lengths)])

    def fetch(self, pieces: Pieces, offsets: Array) -> Iterator[Any]:
        """Columns, or a `DeferredBatch`, for each run of `pieces` that `offsets` marks."""
        raise NotImplementedError


class TableDocuments(Documents):
    """The rows of a table, which is a part of a larger source if `numbers` says which."""

    def __init__(self, table: Any, by: Any, numbers: Array | None = None) -> None:
        require_field(by, table.columns)
        self.table, self._by, column = table, by, table.columns[by]
        if type(column) is dict or column.lengths(np.arange(0)) is None:
            raise _not_tokens(by, "that column holds no lists")
        self._parallel = table.parallel_to(by)
        for name in TOKEN_FIELDS:
            if name in table.columns and (name,) not in self._parallel:
                _check_parallel(name, table.lengths(name), by, self.lengths, numbers)

    @functools.cached_property
    def lengths(self) -> Array:  # type: ignore[override]
        return compact(self.table.lengths(self._by))

    def index(self) -> ListIndex:
        """Unless the table is a view, the stored offsets serve, and none of them is read."""
        column = self.table.columns[self._by]
        is_lists = isinstance(column, Numbers) and column.axes
        if not (is_lists and self.table.rows is None and column.index is None):
            return super().index()
        outer = column.axes[0]
        return outer if type(outer) is ListIndex else ListIndex.of_offsets(outer.arrays)

    def fetch(self, pieces: Pieces, offsets: Array) -> Iterator[Rows]:
        store = self.table.pieces(self._parallel, *pieces)
        rows = np.arange(len(store), dtype=np.int64)
        for start, stop in itertools.pairwise(offsets.tolist()):
            yield store.defer(rows[start:stop])


class RowDocuments(Documents):
    """The rows of a map-style dataset or a list. Each is read once, now, to measure it."""

    def __init__(
        self, get: Callable[[int], Any], count: int, by: Any, numbers: Array | None = None
    ) -> None:
        self._get, self.by = get, by
        sizes: dict[Path, list[int]] = {(by,): []}
        for index in range(count):
            row = self._read(index)
            if not index:
                sizes = {path: [] for path, value in _leaves(row) if _size(value) >= 0} | sizes
            for path, found in sizes.items():
                found.append(_size(_at(row, path)))
            if sizes[by,][-1] < 0:
                number = index if numbers is None else numbers[index]
                raise _not_tokens(by, f"document {number} has {describe(row[by])}")
        self.lengths = np.array(sizes[by,], np.int64)
        self._parallel = {path for path, found in sizes.items() if found == sizes[by,]}
        for name in TOKEN_FIELDS:
            if (name,) in sizes.keys() - self._parallel:
                _check_parallel(name, np.array(sizes[name,]), by, self.lengths, numbers)

    def _read(self, index: int) -> Mapping[Any, Any]:
        row: Mapping[Any, Any] = self._get(index)
        if type(row) is not dict:
            if _is_list_of_rows(row):
                raise TypeError(
                    f"pack_sequences needs documents, but item {index} is a batch of them. It "
                    "makes the batches itself, so remove the step that batches, or add .unbatch()."
                )
            row = records.fields(row) if records.is_record(row) else {self.by: row}
        require_field(self.by, row)
        return row

    def fetch(self, pieces: Pieces, offsets: Array) -> Iterator[Columns]:
        remaining = zip(*(array.tolist() for array in pieces), strict=True)
        for count in np.diff(offsets).tolist():
            rows = [self._piece(*piece) for piece in itertools.islice(remaining, count)]
            yield collate(rows, AS_IT_IS)

    def _piece(self, document: int, first: int, size: int) -> Mapping[Any, Any]:
        row, length = self._read(document), self.lengths.item(document)
        if _size(row[self.by]) != length:
            raise ValueError(
                f"Document {document} had {length} tokens when pack_sequences measured it, and "
                f"now has {_size(row[self.by])}. If a random transform changes the lengths, pass "
                "pool=10_000, which packs the documents as they are read."
            )
        return _cut(row, self._parallel, slice(first, first + size), length)


def require_field(by: Any, names: Iterable[Any]) -> None:
    if by not in names:
        raise ValueError(
            f"pack_sequences looks for tokens in the field {quote(by)}, but the fields are "
            f"{listed(names)}. Name the token field with by=, or tokenize the text first."
        )


def _not_tokens(by: Any, found: str) -> TypeError:
    return TypeError(
        f"pack_sequences needs a list of tokens in the field {quote(by)}, but {found}. Name the "
        "token field with by=, or tokenize the text first."
    )


def _check_parallel(
    name: str, found: Array | None, by: Any, lengths: Array, numbers: Array | None
) -> None:
    """Refuse a field that belongs with the tokens, and in some document does not fit them."""
    if found is None or not (wrong := np.flatnonzero(found != lengths)).size:
        return
    if name == "labels" and 2 * len(wrong) > len(lengths):
        return  # labels of whole documents, such as several classes for each
    first = wrong[0]
    raise ValueError(
        f"Field {quote(name)} must have a value for each token of {quote(by)}, but document "
        f"{first if numbers is None else numbers[first]} has {max(found[first], 0)} values for "
        f"{lengths[first]} tokens. Repair or leave out such documents."
    )


def _size(value: Any) -> int:
    """The length of a list of any kind, 0 for None, and -1 for all else."""
    if type(value) is list or getattr(value, "ndim", 0) > 0:
        return len(value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return len(value)
    return 0 if value is None else -1


def _leaves(row: Mapping[Any, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, (*path, name))
        else:
            yield (*path, name), value


def _at(value: Any, path: Path) -> Any:
    for name in path:
        value = value.get(name) if type(value) is dict or isinstance(value, Mapping) else None
    return value


def _cut(
    row: Mapping[Any, Any], paths: set[Path], kept: slice, length: int, at: Path = ()
) -> Columns:
    cut = dict(row)
    for name, value in row.items():
        if (*at, name) in paths:
            value = list(value) if isinstance(value, tuple) else value  # or it would be a record
            cut[name] = value if kept.stop - kept.start == length else value[kept]
        elif isinstance(value, Mapping):
            cut[name] = _cut(value, paths, kept, length, (*at, name))
    return cut


def documents_in(item: Any, by: Any) -> list[Any]:
    """The documents in an item of a stream, which is a document or a batch of them."""
    if isinstance(item, Rows) and item.packing is None:
        return list(item)
    item = gathered(item)
    if isinstance(item, Mapping) and _holds_documents(item.get(by)):
        return [row_of(dict(item), row) for row in range(len(item[by]))]
    return item if _is_list_of_rows(item) else [item]


def _holds_documents(tokens: Any) -> bool:
    """Whether these are several lists of tokens, as a tokenizer gives for several texts."""
    if type(tokens) is list and tokens:
        return isinstance(tokens[0], list) or getattr(tokens[0], "ndim", 0) > 0
    return type(tokens) is Ragged


def _is_list_of_rows(item: Any) -> bool:
    return isinstance(item, list) and bool(item) and isinstance(item[0], Mapping)

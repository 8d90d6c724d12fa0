"""Reading Arrow's text and bytes where they lie. This is imported when such data first arrives."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..collate.inputs.arrow import LIST_TYPES, innermost, stored_parts
from ..containers.dtypes import Array
from ..containers.runs import choose_rows, offsets_of
from ..kernels.gather import Runs
from ..kernels.words import Lexicon, Words
from ..tables.casting import cast, plain_type
from ..tables.columns.objects import TEXT_TYPES, ObjectColumn, ObjectLists, text_buffers
from ..tables.columns.stored import Columns, StoredColumn, at_rows
from .values import ChosenWords

# By the id of a column's `bounds`, which its views and pieces share, for as long as that lives.
_texts: dict[int, "Text | None"] = {}


def as_chunked(column: Any) -> pa.ChunkedArray:
    if isinstance(column, pa.ChunkedArray):
        return column
    if hasattr(column, "__arrow_c_stream__"):
        return pa.chunked_array(column)
    return pa.chunked_array([column if isinstance(column, pa.Array) else pa.array(column)])


def holds_text(kind: pa.DataType) -> bool:
    """Whether this is a type of text or bytes, or of lists that end in them or only in nulls."""
    leaf = innermost(kind)[1]
    if isinstance(leaf, pa.DictionaryType | pa.RunEndEncodedType):
        return holds_text(leaf.value_type)
    return pa.types.is_fixed_size_binary(leaf) or plain_type(leaf) in (*TEXT_TYPES, pa.null())


def unnest(array: pa.Array) -> tuple[list[Array], pa.Array]:
    """The offsets of each level of lists, and their items, which may be a dictionary array."""
    axes = []
    while True:
        kind = array.type
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif type(kind) in LIST_TYPES:
            offsets, array = stored_parts(array)
            axes.append(offsets)
        elif isinstance(array, pa.RunEndEncodedArray):
            array = pc.run_end_decode(array)
        elif isinstance(array, pa.DictionaryArray):
            levels, words = unnest(array.dictionary)
            if not levels and not isinstance(words, pa.DictionaryArray):
                return axes, pa.DictionaryArray.from_arrays(array.indices, words, safe=False)
            array = array.dictionary_decode()
        elif pa.types.is_fixed_size_binary(kind) or pa.types.is_null(kind):
            return axes, array.cast(pa.large_binary())
        else:
            return axes, array if kind.num_fields else cast(array, plain_type(kind))


class Text:
    """A column that `holds_text`, any rows of which can be encoded with no copy of their words."""

    def __init__(self, chunks: Sequence[pa.Array]) -> None:
        levels, items = zip(*map(unnest, chunks), strict=True)
        self._axes = [Runs([*parts]) for parts in zip(*levels, strict=True)]
        self._bounds = offsets_of(np.array([*map(len, items)], np.int64))
        self._memo_starts: dict[Any, int] = {}
        self._memo_size = 0
        self._memo: tuple[Lexicon | None, Array] = None, np.zeros(0, np.int64)
        self._chunks = [*map(self._words, items)]

    def _words(self, array: pa.Array) -> Words:
        if not isinstance(array, pa.DictionaryArray):
            return Words(*_buffers(array))
        words = array.dictionary
        # The slices of one array share its dictionary, which is then encoded once for them all.
        key = words.offset, len(words), *(getattr(part, "address", 0) for part in words.buffers())
        if key not in self._memo_starts:
            self._memo_starts[key] = self._memo_size
            self._memo_size += len(words)
        indices = array.indices.cast(pa.int32()).fill_null(-1).to_numpy()
        return Words(*_buffers(words), indices.data, self._memo_starts[key])

    def encode(
        self, outer: list[Array], rows: Array, lexicon: Lexicon
    ) -> tuple[Array, list[Array]] | None:
        """The ids of these rows of any `outer` lists, and offsets. None if a word has no id."""
        starts, axes = choose_rows([*outer, *self._axes], rows)
        offsets = axes[-1] if axes else np.arange(len(rows) + 1, dtype=np.int64)
        owner, memo = self._memo
        if self._memo_size and owner is not lexicon:
            memo = np.zeros(self._memo_size, np.int64)
            self._memo = lexicon, memo
        ids = np.empty(offsets.item(-1), np.int64)
        done = lexicon.encode_runs(
            self._chunks, self._bounds, starts.data, offsets.data, memo.data, ids
        )
        if done < 0:
            raise ValueError("An Arrow array of text has offsets or indices that pass its values.")
        return (ids, axes) if done else None


def _buffers(array: pa.Array) -> tuple[Any, Any, Any]:
    """The bytes of a flat array, its offsets and its nulls."""
    if not len(array):
        return b"", None, None
    offsets, data = text_buffers(array)
    nulls = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
    flags = None if nulls is None else nulls.view(np.uint8).data
    return data.data, np.require(offsets, None, "A").data, flags


def all_rows(column: Any) -> ChosenWords | None:
    """The rows of an Arrow column, if it holds text."""
    data = as_chunked(column)
    if not holds_text(data.type):
        return None
    text = Text(data.chunks or [data.combine_chunks()])
    rows = np.arange(len(data), dtype=np.int64)
    return ChosenWords(partial(text.encode, [], rows), data.to_pylist)


def selections(batch: Any, encoders: Any) -> Any:
    """The columns of a table's deferred batch, with the text to be encoded left in place."""
    if batch.selections(()) != {}:  # user code has read the batch, and may have edited it
        return batch.columns()
    return _select(batch.stored, batch.rows, encoders)


def _select(stored: Columns, rows: Array, encoders: Any) -> Columns:
    chosen: Columns = {}
    for name in stored.keys() & encoders if isinstance(encoders, Mapping) else ():
        column = stored[name]
        if type(column) is dict:
            chosen[name] = _select(column, rows, encoders[name])
        elif not isinstance(encoders[name], Mapping) and (words := _chosen(column, rows)):
            chosen[name] = words
    chosen |= at_rows({name: c for name, c in stored.items() if name not in chosen}, "select", rows)
    return {name: chosen[name] for name in stored}


def _chosen(column: StoredColumn, rows: Array) -> ChosenWords | None:
    """These rows of a stored column, if it holds text of one depth."""
    items = column.items if isinstance(column, ObjectLists) else column
    if not isinstance(items, ObjectColumn):
        return None
    if (key := id(items.bounds)) not in _texts:
        depths = {innermost(k)[0] if k is not None and holds_text(k) else -1 for k in items.kinds}
        _texts[key] = Text(items.chunks) if len(depths) == 1 and -1 not in depths else None
        weakref.finalize(items.bounds, _texts.pop, key, None)
    if (text := _texts[key]) is None:
        return None
    entries = column.locate(rows)
    outer = [column.offsets] if isinstance(column, ObjectLists) else []
    return ChosenWords(partial(text.encode, outer, entries), partial(column.take, entries))

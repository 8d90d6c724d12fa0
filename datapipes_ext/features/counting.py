"""Counting the words of a vocabulary, with Arrow, in memory for the distinct ones alone."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from ..collate.inputs.fields import MAX_AXES
from ..collate.inputs.foreign import native
from ..containers.dtypes import Array, is_numeric
from ..containers.ragged import Ragged
from ..errors import describe
from ..kernels.words import spell
from .text import as_chunked, holds_text, unnest
from .values import holds_arrow, kind_of_words, to_python

Tally: TypeAlias = tuple[type, pa.Table]  # the type of some words; their bytes and counts
_BYTES = pa.large_binary()
_AT_ONCE = 1 << 16  # the Python objects, or the counts of words, that are worth a call to Arrow
_SINGLE = (str, bytes, bytearray, int, np.generic)
_USUAL = frozenset({str, bytes, int, type(None)})


def most_common(values: Any, min_count: int, max_size: int | None) -> tuple[str, bytes, Array]:
    """The kind of the words that are kept, their bytes in order, and the offsets of those."""
    if isinstance(values, _SINGLE):
        raise TypeError(f"fit needs a column of words, got {describe(values)}.")
    types = set()
    tallies = [pa.table({"word": pa.array([], _BYTES), "count": np.zeros(0, np.int64)})]
    waiting = 0
    for cls, tally in _count(values):
        tallies.append(tally)
        types |= {cls} if len(tally) else set()
        waiting += len(tally)
        if waiting > max(_AT_ONCE, 2 * len(tallies[0])):
            tallies, waiting = [_total(tallies)], 0
    kind = kind_of_words(types)
    total = _total(tallies).filter(pc.field("count") >= min_count)
    words, counts = total["word"].combine_chunks(), total["count"].to_numpy()
    order = _sorting_order(words, kind)
    kept = words.take(order[np.argsort(-counts[order], kind="stable")[:max_size]])
    offsets = np.frombuffer(kept.buffers()[1], np.int64, len(kept) + 1).copy()
    return kind, bytes(kept.buffers()[2][: offsets[-1]]), offsets


def _total(tallies: list[pa.Table]) -> pa.Table:
    filled = [tally for tally in tallies if len(tally)]
    return filled[0] if len(filled) == 1 else _added_up(pa.concat_tables(tallies))


def _added_up(tally: pa.Table) -> pa.Table:
    groups = tally.group_by("word", use_threads=False)
    return groups.aggregate([("count", "sum")]).rename_columns({"count_sum": "count"})


def _sorting_order(words: pa.Array, kind: str) -> Array:
    if kind != "int":
        return np.asarray(pc.sort_indices(words))
    try:
        return np.argsort(words.cast(pa.int64()))
    except pa.ArrowInvalid:  # some need more bits
        return np.argsort(np.array([*map(int, words.to_pylist())], object))


def _count(values: Any) -> Iterator[Tally]:
    """The counts of one part of the words after another."""
    objects: list[Any] = []
    for part in _parts(values, 0):
        if type(part) is not list:
            yield from _of_arrow(part)
            continue
        objects += part
        if len(objects) >= _AT_ONCE:
            yield _of_objects(objects)
            objects = []
    yield _of_objects(objects)


def _parts(node: Any, depth: int) -> Iterator[Any]:
    """All the words, in lists of Python's values and in columns that Arrow can read."""
    if isinstance(node, _SINGLE) or node is None:
        yield [to_python(node)]
    elif (type(node) is list and _USUAL.issuperset(map(type, node))) or holds_arrow(node):
        yield node
    elif isinstance(node := native(node), Ragged):
        yield node.to_arrow()
    elif isinstance(node, Tensor) or (isinstance(node, np.ndarray) and is_numeric(node.dtype)):
        flat = node.numpy(force=True).ravel() if isinstance(node, Tensor) else node.ravel()
        yield flat if len(flat) >= _AT_ONCE // 64 else flat.tolist()
    elif isinstance(node, Mapping) or not isinstance(node, Iterable) or depth > MAX_AXES:
        raise _not_words(describe(node))
    else:
        for item in node:
            yield from _parts(item, depth + 1)


def _of_arrow(column: Any) -> Iterator[Tally]:
    items = [unnest(chunk)[1] for chunk in as_chunked(column).chunks]
    if items and pa.types.is_nested(items[0].type):
        raise _not_words(str(items[0].type))
    if items and not isinstance(items[0], pa.DictionaryArray):
        yield _tally(*pc.value_counts(pa.chunked_array(items)).flatten())
        return
    for chunk in items:  # Arrow cannot unify all dictionaries, so each is counted alone
        indices, counts = pc.value_counts(chunk.indices).flatten()
        cls, tally = _tally(chunk.dictionary.take(indices), counts)
        yield cls, _added_up(tally)  # a dictionary may have a word twice


def _tally(words: pa.Array, counts: pa.Array) -> Tally:
    cls: type = str if words.type in (pa.string(), pa.large_string()) else bytes
    if pa.types.is_integer(words.type):
        cls, words = int, words.cast(pa.large_string())
    elif not holds_text(words.type):
        if words.null_count < len(words):
            raise _not_words(str(words.type))
        words = pa.nulls(len(words))
    return cls, pa.table({"word": words.cast(_BYTES), "count": counts}).drop_null()


def _of_objects(objects: list[Any]) -> Tally:
    words = [word for word in objects if word is not None]
    spelled = spell(words)
    if len(spelled) < len(words):
        raise _not_words(describe(words[len(spelled)]))
    kind_of_words(map(type, words))  # which refuses a mixture
    _, tally = _tally(*pc.value_counts(pa.array(spelled, _BYTES)).flatten())
    return type(words[0]) if words else str, tally


def _not_words(found: str) -> TypeError:
    return TypeError(f"fit counts a column of UTF-8 text, bytes or ints, got {found}.")

"""`encode`: a batch with ids in place of the fields that have an encoder."""

import functools
import importlib
import reprlib
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, from_numpy

from ..collate.batches import rebuild
from ..collate.inputs.fields import MAX_AXES, PLAIN
from ..collate.inputs.forms import Split, as_batch, is_column, split_record
from ..containers.deferred import DeferredBatch, TakesDeferred, as_column
from ..containers.offsets import Offsets
from ..containers.packed import in_rows
from ..containers.ragged import Ragged
from ..containers.runs import indices_of
from ..errors import Place, describe, listed, quote
from ..kernels.lists import glance
from ..kernels.words import flatten
from ..tree import records
from .columns import PACKED, check_row_counts, pack_others, read_numbers
from .encoders import Encoder
from .values import ChosenWords, holds_arrow, to_python

Encoders: TypeAlias = "Encoder | Mapping[Any, Encoders]"
_ROOT = Place()
_INT64 = np.dtype(np.int64)
# A list that contains itself must not be unrolled much further than this.
_USUAL_LEVELS = 3


def encode(batch: Any, encoders: Encoders) -> Any:
    """Replace the named fields with int64 ids, and pack the batch as `pack_nested` does.

    >>> rows = [{"tags": ["red", "new"], "age": 31, "y": 1}, {"tags": [], "age": None, "y": 0}]
    >>> batch = encode(rows, {"tags": Vocabulary(["new", "red"]), "age": Buckets([18, 65])})
    >>> batch["tags"].tolist(), batch["age"], batch["y"]
    ([[3, 2], []], tensor([2, 0]), tensor([1, 0]))

    The ids are nested as the values are. A null gets id 0, and a null list is empty. Text from a
    table, Parquet or Arrow is read where it lies, and never becomes Python's strings.

    Args:
        batch: anything that `pack_nested` takes.
        encoders: a `Hash`, `Vocabulary` or `Buckets` for each field to encode. The fields within
            a record, or within lists of records, take a dict of their own. A batch that is one
            column takes one encoder.
    """
    if not isinstance(batch, DeferredBatch):
        return _encode(batch, encoders, _ROOT)
    encoded = _encode(_arrow_text().selections(batch, encoders), encoders, _ROOT)
    return encoded if batch.packing is None else in_rows(encoded, *batch.packing)


class Encode(TakesDeferred):
    """`encode` with its encoders fixed, for use as a `collate_fn`.

    >>> Encode({"user": Vocabulary(["ada"])})([{"user": "ada"}, {"user": "bo"}])
    {'user': tensor([2, 1])}
    """

    def __init__(self, encoders: Encoders) -> None:
        self._encoders = _checked(encoders)

    def __call__(self, batch: Any) -> Any:
        return encode(batch, self._encoders)

    def __repr__(self) -> str:
        return f"Encode({reprlib.repr(self._encoders)})"


def _checked(encoders: Any, *keys: Any) -> Encoders:
    if isinstance(encoders, Encoder):
        return encoders
    if not isinstance(encoders, Mapping):
        path = "".join(f"[{quote(key)}]" for key in keys)
        raise TypeError(
            f"encoders{path} must be a Hash, a Vocabulary, Buckets or a dict of those, got "
            f"{describe(encoders)}."
        )
    return {key: _checked(encoder, *keys, key) for key, encoder in encoders.items()}


def _encode(data: Any, encoders: Encoders, place: Place) -> Any:
    if isinstance(encoders, Encoder):
        return _encode_column(data, encoders, place)
    if type(encoders) is not dict:
        return _encode(data, _checked(encoders, *place.keys), place)
    like, given, indices = _split(data, encoders, place)
    columns = dict(given)
    for key, encoder in encoders.items():
        if key not in given:
            raise KeyError(f"encoders names {quote(key)}, but {place} has {listed(given)}.")
        column, ids = given[key], None
        if type(column) is list and isinstance(encoder, Encoder):  # a request: each call shows
            ids = _of_lists(column, encoder)
        columns[key] = _encode(column, encoder, place.field(key, indices)) if ids is None else ids
    others = {key: column for key, column in given.items() if key not in encoders}
    packed = pack_others(others, indices, place)
    if not indices:
        counts = {key: len(columns[key]) for key in encoders if isinstance(encoders[key], Encoder)}
        check_row_counts(counts, others, packed)
    columns |= packed
    return columns if type(like) is dict else rebuild(like, columns, PACKED)


def _split(data: Any, encoders: Mapping[Any, Any], place: Place) -> Split:
    is_field = bool(place.keys)
    data = as_batch(data, splits_lists=is_field)
    if (split := split_record(data, place, splits_lists=is_field)) is not None:
        return split
    if type(data) is list:  # rows with nothing in them do not show that they are records
        items, axes = flatten(data, _USUAL_LEVELS)
        if all(item is None for item in items):
            return Split({}, dict.fromkeys(encoders, data), len(axes) + 1)
    raise TypeError(
        f"encoders names the fields {listed(encoders)}, so {place} must be records or columns; "
        f"got {describe(data)}. A single column takes a single encoder."
    )


def _encode_column(column: Any, encoder: Encoder, place: Place) -> Tensor | Ragged:
    """Try the quick reader for the column's form. The one for Python's values explains failures."""
    words = _arrow_text().all_rows(column) if holds_arrow(column) else column
    if type(words) is ChosenWords:
        if encoder._lexicon and (found := words.encode(encoder._lexicon)):
            return as_column((*found, None), torch.int64)
        column = words.to_list()
    data = as_batch(column)
    if records.holds_columns(data):
        fields = listed(records.fields(data))
        raise TypeError(f"{place} has the fields {fields}, so it needs a dict of encoders.")
    if not is_column(data):
        raise TypeError(
            f"Expected a value for each row in {place}, got {describe(data)}. If this is one "
            "sample, put it in a list."
        )
    ids = None
    if isinstance(data, list):
        ids = _of_lists(list(data), encoder)
    if ids is None and (not isinstance(data, list) or _starts_with_array(data)):
        ids = _of_numbers(data, encoder, place)
    return _of_anything(data, encoder, place) if ids is None else ids


@functools.cache
def _arrow_text() -> Any:
    """The reader of Arrow's text, which is imported when it is first needed."""
    return importlib.import_module(".text", __package__)


def _starts_with_array(rows: list[Any]) -> bool:
    found = glance(rows, PLAIN, True)
    return found is not None and found[2] > 0


def _of_lists(rows: list[Any], encoder: Encoder, levels: int = _USUAL_LEVELS) -> Any:
    values, axes = flatten(rows, levels)
    ids = np.empty(len(values), _INT64)
    if encoder._write_objects(values, ids) < len(values):
        return None
    if not axes:
        return from_numpy(ids)
    offsets: tuple[Tensor, ...] = ()
    for axis in axes:  # as `as_column` does, in half of its time
        offsets += (from_numpy(np.array(axis, _INT64)),)
    return Ragged._of(from_numpy(ids), Offsets(offsets))


def _of_numbers(data: Any, encoder: Encoder, place: Place) -> Tensor | Ragged | None:
    if (found := read_numbers(data, place)) is None:
        return None
    (values, axes, nulls), device = found
    present = values.ravel() if nulls is None else values[~nulls]
    ids: Any = np.empty(len(present), np.int64)
    if not encoder._write_numbers(present, ids):
        return None
    if nulls is not None:
        ids, known = np.zeros(values.shape, np.int64), ids
        ids[~nulls] = known
    arrays = ids.reshape(values.shape), [offsets.copy() for offsets in axes], None
    column = as_column(arrays, torch.int64)
    return column if device.type == "cpu" else column.to(device)


def _of_anything(data: Any, encoder: Encoder, place: Place) -> Tensor | Ragged:
    rows = to_python(data)
    if (ids := _of_lists(rows, encoder, MAX_AXES)) is not None:
        return ids  # type: ignore[no-any-return]
    values, axes = flatten(rows, MAX_AXES)
    bad = encoder._write_objects(values, np.empty(len(values), np.int64))
    value, path = values[bad], indices_of(bad, [*map(np.array, axes)])
    error, reason = encoder._explain(value)
    if type(value) is list:
        reason = "a list stands where other rows have a single value. They must nest alike."
    elif records.is_record(value):
        reason = "a record needs a dict with an encoder for each field to encode."
    raise error(f"{place.at(*path)}: {reason}")

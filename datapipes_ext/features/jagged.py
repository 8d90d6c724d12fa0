"""`to_keyed_jagged`: columns of ids in the one flat form that TorchRec takes."""

import math
import reprlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..collate.inputs.forms import as_batch, is_column, split_record
from ..containers.deferred import Arrays, DeferredBatch, Selection, TakesDeferred, arrays_of
from ..containers.dtypes import TO_NUMPY, Array
from ..containers.placement import move
from ..containers.runs import even_offsets, offsets_of
from ..errors import Place, describe, listed, quote
from ..kernels.words import flatten
from .columns import check_row_counts, pack_others, read_numbers
from .values import to_python

_ROOT = Place()
_UINT64 = np.dtype(np.uint64)
_INTEGERS = frozenset(dtype for dtype, own in TO_NUMPY.items() if np.dtype(own).kind in "iu")


def to_keyed_jagged(batch: Any, keys: Iterable[Any], *, into: Any = None) -> dict[Any, Any]:
    """Join columns of ids into the arguments of TorchRec's ``KeyedJaggedTensor``.

    >>> rows = [{"user": 7, "viewed": [3, 1]}, {"user": None, "viewed": [5]}]
    >>> to_keyed_jagged(rows, ["user", "viewed"])
    {'keys': ['user', 'viewed'], 'values': tensor([7, 3, 1, 5]), 'lengths': tensor([1, 0, 2, 1])}

    `values` and `lengths` are int64, and have all rows of the first key, then all rows of the
    next. A single id is a list of one, and a null is left out.

    Args:
        batch: anything that `pack_nested` takes.
        keys: the fields to join, in order. Each has an int or a list of ints in each row.
        into: return the whole batch, packed, with those fields replaced by the result under this
            key. That keeps labels and dense features.
    """
    return ToKeyedJagged(keys, into=into)(batch)


class ToKeyedJagged(TakesDeferred):
    """`to_keyed_jagged` with its options fixed, for use as a `collate_fn`.

    >>> batch = ToKeyedJagged(["ids"], into="sparse")([{"ids": [4, 2], "label": 1}])
    >>> batch["sparse"]["values"], batch["label"]
    (tensor([4, 2]), tensor([1]))
    """

    def __init__(self, keys: Iterable[Any], *, into: Any = None) -> None:
        if isinstance(keys, str | set | frozenset) or not isinstance(keys, Iterable):
            raise TypeError(f"keys must be a list of field names, got {describe(keys)}.")
        given = list(keys)
        self._keys, self._into = dict.fromkeys(given), into
        if not given or len(self._keys) < len(given):
            raise ValueError(f"keys must name one or more fields, each once; got {given}.")

    def __call__(self, batch: Any) -> dict[Any, Any]:
        if isinstance(batch, DeferredBatch) and batch.packing is None:
            batch = batch.selections(self._keys if self._into is None else None)
        split = split_record(as_batch(batch), _ROOT)
        if split is None:
            raise TypeError(f"to_keyed_jagged needs a batch of records, got {describe(batch)}.")
        _, columns, indices = split
        if missing := [key for key in self._keys if key not in columns]:
            raise KeyError(f"keys names {listed(missing)}, which the batch does not have.")
        lists, device = _read({key: columns[key] for key in self._keys}, indices)
        others = {} if self._into is None else {k: c for k, c in columns.items() if k not in lists}
        if self._into in others:
            raise ValueError(f"into={quote(self._into)} would replace a field of the batch.")
        packed = pack_others(others, indices, _ROOT)
        check_row_counts(
            {key: len(bounds) - 1 for key, (_, bounds) in lists.items()}, others, packed
        )
        ids, offsets = zip(*lists.values(), strict=True)
        values = np.concatenate(ids, dtype=np.int64, casting="unsafe")
        lengths = np.diff(np.concatenate(offsets).reshape(len(offsets), -1)).ravel()
        jagged = {
            "keys": [*self._keys],
            "values": move(torch.from_numpy(values), device),
            "lengths": move(torch.from_numpy(lengths), device),
        }
        return jagged if self._into is None else packed | {self._into: jagged}

    def __repr__(self) -> str:
        into = "" if self._into is None else f", into={self._into!r}"
        return f"ToKeyedJagged({reprlib.repr([*self._keys])}{into})"


def _read(columns: dict[Any, Any], indices: int) -> tuple[dict[Any, Any], torch.device | None]:
    """What `_as_lists` gives for each column, and the device of any that is not on the CPU."""
    lazy = [c for c in columns.values() if type(c) is Selection and c.source.dtype in _INTEGERS]
    if len(lazy) == len(columns):
        return dict(zip(columns, map(_as_lists, arrays_of(lazy), columns), strict=True)), None
    lists, device = {}, None
    for key, given in columns.items():
        column = as_batch(given)
        found = read_numbers(column, _ROOT.field(key, indices)) if is_column(column) else None
        if found is None or (found[0][0].dtype.kind not in "iu" and found[0][0].size):
            arrays = _only_nulls(column, key)
        else:
            arrays, device = found[0], device if found[1].type == "cpu" else found[1]
        lists[key] = _as_lists(arrays, key)
    return lists, device


def _only_nulls(column: Any, key: Any) -> Arrays:
    """A column that shows no ints must have no values at all, and then each row is empty."""
    rows = to_python(column)
    wrong = [x for x in flatten(rows, 1)[0] if x is not None] if type(rows) is list else [rows]
    if wrong:
        raise TypeError(
            f"Field {quote(key)} must hold int ids for each row, got {describe(wrong[0])}. encode "
            "makes ids of text and of floats."
        )
    return np.zeros(0, np.int64), [np.zeros(len(rows) + 1, np.int64)], None


def _as_lists(arrays: Arrays, key: Any) -> tuple[Array, Array]:
    """A column's ids without nulls, and the offsets of its rows."""
    ids, axes, nulls = arrays
    if len(axes) == ids.ndim == 1 and nulls is None and ids.dtype != _UINT64:
        return ids, axes[0]
    if len(axes) + ids.ndim > 2:
        raise ValueError(
            f"Field {quote(key)} has lists of lists, but TorchRec takes one list for each row. "
            "Ragged.merge(1) joins the inner lists."
        )
    offsets = axes[0] if axes else even_offsets(len(ids), math.prod(ids.shape[1:]))
    if nulls is not None:
        ids, offsets = ids[~nulls], offsets_of(~nulls.ravel())[offsets]
    if ids.dtype == _UINT64 and ids.size and ids.max() >= 2**63:
        raise ValueError(f"Field {quote(key)} has the id {ids.max()}, which int64 cannot hold.")
    return ids.ravel(), offsets

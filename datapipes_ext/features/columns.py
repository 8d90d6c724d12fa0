"""What both steps do with a batch's columns: read those of numbers, and pack all the others."""

from typing import Any

import torch
from torch import Tensor

from ..collate.batches import collate, rebuild
from ..collate.inputs.forms import as_batch, split_record
from ..collate.options import AS_IT_IS, settings_for
from ..containers.deferred import Arrays
from ..containers.dtypes import TO_NUMPY
from ..containers.ragged import Ragged
from ..errors import Place, quote

PACKED = settings_for({}, pads=False)


def read_numbers(column: Any, place: Place) -> tuple[Arrays, torch.device] | None:
    """The arrays of a column, which may be views, and its device. None unless it holds numbers."""
    is_finished = type(column) is Tensor and not column.is_nested and place.steps
    if not (is_finished or type(column) is Ragged):
        column = collate(column, AS_IT_IS, place)
    if isinstance(column, Ragged):
        values, axes, nulls = column._values, column._offsets.arrays(), column.nulls
    elif isinstance(column, Tensor) and column.ndim:
        values, axes, nulls = column, [], None
    else:
        return None
    array = (values if values.dtype in TO_NUMPY else values.float()).numpy(force=True)
    return (array, axes, None if nulls is None else nulls.numpy(force=True)), values.device


def pack_others(columns: dict[Any, Any], indices: int, place: Place) -> dict[Any, Any]:
    """The columns of a record as `pack_nested` gives them. `indices` is as in `Split`."""
    if indices or not columns:  # one by one, so that an error gives a place in a row
        return {key: _pack_field(c, place.field(key, indices)) for key, c in columns.items()}
    return collate(columns, PACKED, place)  # type: ignore[no-any-return]


def _pack_field(column: Any, place: Place) -> Any:
    if place.indices > 1:  # within lists of records, further lists of records are split too
        data = as_batch(column, splits_lists=True)
        if (split := split_record(data, place, splits_lists=True)) is not None:
            return rebuild(split.like, pack_others({**split.columns}, split.indices, place), PACKED)
        column = data if isinstance(data, list) else column
    return collate(column, PACKED, place)


def check_row_counts(counts: dict[Any, int], given: dict[Any, Any], packed: dict[Any, Any]) -> None:
    """Compare `counts`, and those of the `packed` columns. A tensor that is given has no say."""
    for key, column in packed.items():
        if isinstance(column, Tensor | Ragged) and not isinstance(given[key], Tensor):
            counts[key] = len(column)
    if len(set(counts.values())) > 1:
        first, rows = next(iter(counts.items()))
        other = next(key for key in counts if counts[key] != rows)
        raise ValueError(
            f"In a batch of columns, field {quote(other)} has {counts[other]} rows, but field "
            f"{quote(first)} has {rows}. If this is one sample, put it in a list."
        )

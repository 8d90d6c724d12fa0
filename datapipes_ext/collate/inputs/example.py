"""What the option `example` says about each field."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import Place
from ...tree import records
from .fields import Field
from .forms import split_record
from .nodes import is_array, survey


class Example(NamedTuple):
    """A part of a sample. It keeps none of the sample's values."""

    field: Field | None = None  # None for a record
    dense: tuple[int, ...] = ()  # the shape of an array, after its first axis
    like: Any = None  # for a record, an empty one of its type
    fields: dict[Any, "Example"] | None = None
    depth: int = 0  # for a record, the lists that lie around it
    # A tensor that stands alone, or among tensors only, gives these to the result in any case.
    dtype: torch.dtype | None = None
    device: torch.device | None = None


def read_example(sample: Any) -> Example:
    if isinstance(sample, Tensor):
        return _read([sample], Place(), True)._replace(device=sample.device)
    return _read([sample], Place(), all(isinstance(leaf, Tensor) for leaf in _leaves(sample)))


def _leaves(sample: Any) -> Iterator[Any]:
    if records.is_record(sample):
        for value in records.fields(sample).values():
            yield from _leaves(value)
    elif sample is not None:
        yield sample


def _read(column: list[Any], place: Place, sets_dtype: bool) -> Example:
    split = split_record(column, place, splits_lists=True)
    if split is not None:
        fields = {
            key: _read(part, place.field(key, split.indices), sets_dtype)
            for key, part in split.columns.items()
            if part[0] is not None
        }
        like = records.with_fields(split.like, dict.fromkeys(split.columns))
        return Example(like=like, fields=fields, depth=split.indices - 1)
    (leaf,), field = survey(column, place)
    if sets_dtype:
        # A sample on the CPU must not pull a batch back from its GPU.
        device = None if leaf.is_cpu else leaf.device
        return Example(field, tuple(leaf.shape[1:]), dtype=leaf.dtype, device=device)
    for _ in range(field.depth if field.rank else 0):
        leaf = next((item for item in leaf if item is not None and len(item)), leaf)
    return Example(field, tuple(leaf.shape[1:]) if is_array(leaf) else ())

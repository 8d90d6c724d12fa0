"""The entries of a schema, which say what each part of a batch is."""

import enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...containers import dtypes

MAX_AXES = 32
PYTHON_NUMBERS = (bool, int, float)  # each kind can hold those before it
# The types and dtypes that `glance` knows, each with whether it belongs to an array.
PLAIN: dict[Any, bool] = dict.fromkeys(
    [*PYTHON_NUMBERS, *(dtype.type for dtype in dtypes.FROM_NUMPY)], False
) | dict.fromkeys([Tensor, np.ndarray, torch.bfloat16, *dtypes.FROM_NUMPY, *dtypes.TO_NUMPY], True)


class Kind(enum.IntEnum):  # ints, because a plain Enum is slow to hash
    """What a column is, unless it is lists whose leaves all have one plain type."""

    MIXED = enum.auto()  # lists with leaves of several types
    EMPTY = enum.auto()  # lists with no leaves
    SELECTED = enum.auto()  # a Selection, from a table or from Arrow data
    PACKED = enum.auto()  # a Ragged
    BORROWED = enum.auto()  # a Ragged in NumPy's memory, which no result may share
    FINISHED = enum.auto()  # a tensor in a batch of columns
    OBJECTS = enum.auto()  # a list of text or the like
    OTHER = enum.auto()  # anything that is not read
    RECORD = enum.auto()


class Field(NamedTuple):
    """What one column is. A plain tuple of the same values stands for it."""

    kind: Any  # a `Kind`, or the type of the leaves
    depth: int = 0  # the axes of a row that are lists, or have offsets
    rank: int = 0  # the further axes, which belong to arrays
    dtype: Any = None  # for MIXED and EMPTY, a frozenset of what `leaf_type` gives

    @property
    def axes(self) -> int:
        return self.depth + self.rank

    @property
    def holds_numbers(self) -> bool:
        return self.kind not in (Kind.OBJECTS, Kind.OTHER)

    @property
    def is_packed(self) -> bool:
        """Whether its values lie in one buffer already."""
        return self.kind in (Kind.SELECTED, Kind.PACKED, Kind.BORROWED, Kind.FINISHED)

    @property
    def is_dense(self) -> bool:
        """Whether it has single numbers, or vectors of one size, rather than sequences."""
        return self.is_packed and not self.depth

    @property
    def leaf_types(self) -> frozenset[Any]:
        """Python's number types, which have no width of their own, and torch's dtypes."""
        if type(self.dtype) is frozenset:
            return self.dtype
        if self.kind in PYTHON_NUMBERS:
            return frozenset({self.kind})
        return frozenset({dtypes.as_torch(self.kind if self.dtype is None else self.dtype)})


class Record(NamedTuple):
    """A record, whose entry follows those of its fields."""

    kind: Kind
    type: type
    keys: tuple[Any, ...]
    indices: int  # that come before a key: 0 in columns, 1 in rows, and more in lists of records


class Lists(dict[Any, Any]):
    """A column of lists of records, as a column of lists for each field."""

    def __init__(self, columns: dict[Any, Any], depth: int) -> None:
        super().__init__(columns)
        self.depth = depth


def leaf_type(leaf: Any) -> Any:
    if isinstance(leaf, Tensor | np.ndarray | np.generic):
        return dtypes.as_torch(leaf.dtype)
    return next((kind for kind in (bool, float, complex) if isinstance(leaf, kind)), int)


class Misfit(Exception):
    """A column is not what its plan expected. It holds the right `Field`, if that is known."""

    def __init__(self, field: Field | None = None, data: Any = None) -> None:
        self.field, self.data = field, data


def sparse_error(path: str) -> TypeError:
    return TypeError(f"{path}: expected a dense tensor, got a sparse one. Call to_dense() first.")

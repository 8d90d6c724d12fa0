"""Turning the many kinds of row index into positions."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..errors import describe


def single_index(index: Any, size: int, what: str = "row") -> int | None:
    """The position that `index` names, or None if it is not one integer."""
    if type(index) is not int:
        if isinstance(index, (slice, list)) or index is Ellipsis:  # torch.compile stops at hasattr
            return None
        if not hasattr(index, "__index__") or getattr(index, "ndim", None):
            return None
        if isinstance(index, bool) or "int" not in str(getattr(index, "dtype", "int")):
            raise _not_an_index(index, what)
        index = operator.index(index)
    if not -size <= index < size:
        raise _out_of_range(index, size, what)
    return int(index % size)


def positions(index: Any, size: int, what: str = "row") -> NDArray[np.int64]:
    """The positions that a slice, a list, array or tensor of ints, or a bool mask selects."""
    if isinstance(index, slice):
        return np.arange(*index.indices(size), dtype=np.int64)
    if isinstance(index, Tensor):
        array = index.numpy(force=True)
    elif isinstance(index, list | range | np.ndarray):
        array = np.asarray(index)
    else:
        raise _not_an_index(index, what)
    if array.ndim != 1 or (array.dtype.kind not in "iub" and array.size):
        raise _not_an_index(index, what)
    if array.dtype.kind == "b":
        if len(array) != size:
            raise IndexError(f"A mask of length {len(array)} does not fit {size} {what}s.")
        return np.flatnonzero(array)
    if array.size:
        lowest, highest = int(array.min()), int(array.max())
        if lowest < -size or highest >= size:
            raise _out_of_range(highest if highest >= size else lowest, size, what)
        if lowest < 0:
            return array.astype(np.int64) % size
    return np.require(array, np.int64, ["C", "W", "A"])


def _out_of_range(index: int, size: int, what: str) -> IndexError:
    return IndexError(f"Index {index} is out of range for {size} {what}s.")


def _not_an_index(index: Any, what: str) -> TypeError:
    return TypeError(
        f"A {what} index must be an int, a slice, or a 1-D list, array or tensor of ints or "
        f"bools; got {describe(index)}."
    )


def is_everything(index: Any) -> bool:
    if isinstance(index, slice):
        return index.start is None and index.stop is None and index.step is None
    return index is Ellipsis

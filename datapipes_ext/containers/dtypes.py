"""Which dtype a column gets, and which values a dtype can hold."""

import functools
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Number: TypeAlias = bool | int | float | complex
Array: TypeAlias = NDArray[Any]

BOOL, INTEGER, FLOAT, COMPLEX = range(4)

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_NAMES += " float16 float32 float64 complex64 complex128"
TO_NUMPY: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name) for name in _NAMES.split()
}
FROM_NUMPY = {numpy: dtype for dtype, numpy in TO_NUMPY.items()}
# The dtypes that the loops over Python numbers are compiled for.
COMPILED_DTYPES = frozenset(
    {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64}
)


def category(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return FLOAT
    if dtype.is_complex:
        return COMPLEX
    return BOOL if dtype is torch.bool else INTEGER


def as_number(value: Any) -> Number | None:
    """`value` as a built-in number, or None if it is not one."""
    if isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    for cls in (bool, int, float, complex):
        if isinstance(value, cls):
            return cls(value)  # type: ignore[arg-type]
    return None


def as_torch(dtype: Any) -> torch.dtype:
    """A dtype of torch's or of NumPy's, or a NumPy scalar type, as torch has it."""
    return dtype if type(dtype) is torch.dtype else FROM_NUMPY[np.dtype(dtype).newbyteorder("=")]


def python_dtype(cls: type) -> torch.dtype:
    """The dtype of Python numbers of this type."""
    if cls is int:
        return torch.int64
    if cls is float:
        return torch.get_default_dtype()
    return torch.bool if cls is bool else torch.tensor(0j).dtype


def promote(dtypes: Collection[torch.dtype]) -> torch.dtype:
    """The common dtype, by torch's rules where it has some, and in any order."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    highest = max(map(category, dtypes))
    if highest <= INTEGER:
        common = np.result_type(*(TO_NUMPY[dtype] for dtype in dtypes))
        # No integer holds both int64 and uint64; the cast checks each value.
        return torch.int64 if common.kind == "f" else FROM_NUMPY[common]
    inexact = {dtype for dtype in dtypes if category(dtype) >= FLOAT}
    if len(inexact) > 1:
        # Torch promotes no 8-bit float, and has no complex type to go with bfloat16.
        inexact = {torch.float32 if dtype.itemsize <= 2 else dtype for dtype in inexact}
    return functools.reduce(torch.promote_types, inexact)


@functools.cache
def exact_integers(dtype: torch.dtype) -> tuple[int, int]:
    """The range in which `dtype` holds every integer."""
    if dtype is torch.bool:
        return 0, 1
    if category(dtype) == INTEGER:
        return torch.iinfo(dtype).min, torch.iinfo(dtype).max
    limit = int(min(2 / torch.finfo(dtype).eps, torch.finfo(dtype).max))
    return -limit, limit


def holds(dtype: torch.dtype, value: Number) -> bool:
    """Whether `dtype` keeps `value`. A float may round to another float; nothing else changes."""
    if isinstance(value, int):
        lowest, highest = exact_integers(dtype)
        if lowest <= value <= highest:
            return True
        if category(dtype) <= INTEGER or abs(value) > 2**1023 or float(value) != value:
            return False
        return torch.tensor(float(value), dtype=torch.float64).to(dtype).item() == value
    return _holds_inexact(dtype, value)


@functools.lru_cache(maxsize=256, typed=True)
def _holds_inexact(dtype: torch.dtype, value: complex) -> bool:
    wide = torch.tensor([value], dtype=torch.float64 if type(value) is float else torch.complex128)
    return first_change(wide, dtype, rounding=True) is None


def constant(value: Number, dtype: torch.dtype) -> Tensor:
    """A one-element CPU tensor, from a value that `dtype` holds."""
    if category(dtype) <= INTEGER:
        return torch.tensor([int(value.real)], dtype=dtype, device="cpu")
    if category(dtype) == FLOAT:
        return torch.tensor([float(value.real)], dtype=torch.float64, device="cpu").to(dtype)
    return torch.tensor([complex(value)], dtype=torch.complex128, device="cpu").to(dtype)


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    return (values.real if values.is_complex() and not dtype.is_complex else values).to(dtype)


def first_change(values: Tensor, dtype: torch.dtype, *, rounding: bool) -> int | None:
    """The flat index of the first value that a cast to `dtype` would change.

    Floats may always round to other floats, and integers may if `rounding` is set.
    """
    if always_holds(dtype, values.dtype, rounding) or not values.numel():
        return None
    changed = _changed(to_numpy(values).reshape(-1), dtype, rounding)
    return None if changed is None or not changed.any() else int(changed.argmax())


def first_moved_by_one(values: Tensor, dtype: torch.dtype) -> int | None:
    """The flat index of the first float below 2**53 that a cast would move by 1 or more.

    Such a float counts something, like seconds, where a larger one is only a magnitude.
    """
    wide = to_numpy(values).reshape(-1)
    large = np.flatnonzero((np.abs(wide) > exact_integers(dtype)[1]) & (np.abs(wide) < 2.0**53))
    moved = large[np.abs(_stored(wide[large], dtype.to_real()) - wide[large]) >= 1]
    return int(moved[0]) if len(moved) else None


@functools.cache
def always_holds(dtype: torch.dtype, source: torch.dtype, rounding: bool) -> bool:
    if category(source) >= FLOAT:
        wide_enough = (
            category(dtype) >= category(source)
            and torch.finfo(dtype).max >= torch.finfo(source).max
        )
        return dtype == source or (wide_enough and dtype.itemsize > 1)
    lowest, highest = safe_range(dtype, rounding)
    return lowest <= exact_integers(source)[0] and exact_integers(source)[1] <= highest


def safe_range(dtype: torch.dtype, rounding: bool) -> tuple[int, int]:
    """The range of the integers that `dtype` holds or, with `rounding`, comes near."""
    if rounding and category(dtype) >= FLOAT:
        return -int(torch.finfo(dtype).max), int(torch.finfo(dtype).max)
    return exact_integers(dtype)


def to_numpy(values: Tensor) -> Array:
    """The same values, in a wider type if NumPy lacks theirs."""
    if values.dtype not in TO_NUMPY:
        values = values.to(torch.complex64 if values.is_complex() else torch.float32)
    return values.numpy(force=True)


def from_numpy(array: Array) -> Tensor:
    """A tensor to read `array` through. It is a view where torch allows, even if read-only."""
    flags = array.flags
    if not (array.dtype.isnative and flags.aligned and flags.c_contiguous):
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    elif not flags.writeable:
        interface = array.__array_interface__
        interface["data"] = (interface["data"][0], False)
        return torch.from_numpy(
            np.asarray(SimpleNamespace(__array_interface__=interface, of=array))
        )
    # This also resets the strides on axes of size 1, which torch may refuse.
    return torch.from_numpy(np.ndarray(array.shape, without_alias(array.dtype), array))


def without_alias(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The equal dtype that torch takes, as it refuses aliases such as longlong."""
    return TO_NUMPY[FROM_NUMPY[dtype]]


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype in FROM_NUMPY or (dtype.kind in "iufc" and dtype.newbyteorder("=") in FROM_NUMPY)


def _changed(values: Array, dtype: torch.dtype, rounding: bool) -> Array | None:
    """Which values change, or None if the range alone shows that none does."""
    if dtype.is_complex:
        dtype = dtype.to_real()
        if values.dtype.kind == "c":
            return _overflows(values.real, dtype) | _overflows(values.imag, dtype)
    if values.dtype.kind == "c":
        changed = _changed(values.real, dtype, rounding)
        return (values.imag != 0) | (False if changed is None else changed)  # type: ignore[no-any-return]
    is_float = values.dtype.kind == "f"
    lowest, highest = safe_range(dtype, rounding or is_float)
    if is_float and category(dtype) <= INTEGER:
        wide = values.astype(np.float64)
        return ~_within(wide, lowest, highest) | (wide != np.floor(wide))  # type: ignore[no-any-return]
    if lowest <= values.min().item() and values.max().item() <= highest:
        return None
    if category(dtype) <= INTEGER:
        limits = np.iinfo(values.dtype)
        return (values < max(lowest, limits.min)) | (values > min(highest, limits.max))
    if is_float or rounding:
        return _overflows(values, dtype)
    stored = _stored(values, dtype)
    inside = _within(stored, np.iinfo(values.dtype).min, np.iinfo(values.dtype).max)
    return ~inside | (np.where(inside, stored, 0).astype(values.dtype) != values)  # type: ignore[no-any-return]


def _within(wide: Array, lowest: int, highest: int) -> Array:
    # A double holds highest + 1, a power of two, but may not hold highest.
    return (wide >= float(lowest)) & (wide < float(highest + 1))


def _stored(values: Array, dtype: torch.dtype) -> Array:
    return torch.from_numpy(values.copy()).to(dtype).double().numpy()


def _overflows(values: Array, dtype: torch.dtype) -> Array:
    wide, stored = values.astype(np.float64), _stored(values, dtype)
    limits = torch.finfo(dtype)
    # Some 8-bit floats saturate, or give NaN, where others give infinity.
    too_large = ~np.isfinite(stored) | (np.abs(wide) / (1 + limits.eps / 2) > limits.max)
    return np.where(np.isinf(wide), stored != wide, too_large & ~np.isnan(wide))

"""`MultiEmbeddingTensor`: a table whose cells are vectors."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..errors import describe, listed, quote
from . import dtypes
from .container import Container
from .indexing import is_everything, positions, single_index
from .placement import move
from .runs import take


class MultiEmbeddingTensor(Container):
    """A table of vectors, ``[rows, columns, *]``, in which each column has its own width.

    It has the interface of PyTorch Frame's class of the same name.

    >>> m = to_multi_embedding([{"a": [1.0, 2.0], "b": 3.0}, {"a": [4.0, 5.0], "b": 6.0}])
    >>> m
    MultiEmbeddingTensor(num_rows=2, num_cols=2, device='cpu')
    >>> m[1, 0], m[:, "b"].values.tolist(), m.offset
    (tensor([4., 5.]), [[3.0], [6.0]], tensor([0, 2, 3]))

    Args:
        values: ``[num_rows, total width]``. It is shared, not copied.
        offset: ``num_cols + 1`` integers, from 0 to the total width.
        names: an optional name for each column.
    """

    __slots__ = ("_bounds", "_offset", "names", "values")
    ndim = 3

    def __init__(
        self,
        num_rows: int,
        num_cols: int,
        values: Tensor,
        offset: Tensor | Sequence[int],
        names: Sequence[str] | None = None,
    ) -> None:
        self._bounds = _bounds_of(offset)
        self._offset: Tensor | None = None
        self.names = None if names is None else tuple(names)
        if isinstance(values, Tensor) and values.shape == (0,) and not num_rows * self._bounds[-1]:
            values = values.reshape(num_rows, self._bounds[-1])  # PyTorch Frame's empty values
        self.values = values
        _check_parts(num_rows, num_cols, values, self._bounds, self.names)

    @classmethod
    def _of(
        cls,
        values: Tensor,
        bounds: tuple[int, ...],
        names: tuple[str, ...] | None,
        offset: Tensor | None = None,
    ) -> Self:
        new = object.__new__(cls)
        new.values, new._bounds, new.names, new._offset = values, bounds, names, offset
        return new

    @classmethod
    def from_tensor_list(
        cls, tensor_list: Sequence[Tensor], names: Sequence[str] | None = None
    ) -> Self:
        """Join one ``[rows, width]`` tensor for each column."""
        values, bounds = side_by_side(tensor_list)
        if names is None:
            return cls._of(values, bounds, None)
        return cls(len(values), len(tensor_list), values, bounds, names)

    @classmethod
    def cat(cls, xs: Sequence["MultiEmbeddingTensor"], dim: int = 0) -> Self:
        """Join by rows, which needs equal columns, or by columns, which needs equal rows."""
        if not len(xs):
            raise RuntimeError("cat needs at least one MultiEmbeddingTensor.")
        for x in xs:
            if not isinstance(x, MultiEmbeddingTensor):
                raise TypeError(f"cat needs MultiEmbeddingTensors, got {describe(x)}.")
        if _axis(dim):
            values, _ = side_by_side([x.values for x in xs])
            bounds = [0]
            for x in xs:
                start = bounds[-1]
                bounds += [start + bound for bound in x._bounds[1:]]
            named = all(x.names is not None for x in xs)
            names = tuple(name for x in xs for name in x.names or ()) if named else None
            return cls._of(values, tuple(bounds), names)
        first = xs[0]
        names = first.names
        for index, x in enumerate(xs):
            names = names or x.names
            if x._bounds != first._bounds or (x.names and x.names != names):
                raise RuntimeError(
                    f"cat by rows needs the same columns, but xs[{index}] has widths {x.widths} "
                    f"and names {x.names}, against widths {first.widths} and names {names}."
                )
        return cls._of(_join([x.values for x in xs], 0), first._bounds, names, first._offset)

    @property
    def offset(self) -> Tensor:
        """Where each column starts in `values`, as int64 on the same device."""
        if self._offset is None or self._offset.device != self.values.device:
            self._offset = move(torch.tensor(self._bounds, device="cpu"), self.values.device)
        return self._offset

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of each column."""
        return tuple(stop - start for start, stop in itertools.pairwise(self._bounds))

    @property
    def num_rows(self) -> int:
        """The number of rows."""
        return self.values.shape[0]

    @property
    def num_cols(self) -> int:
        """The number of columns."""
        return len(self._bounds) - 1

    @property
    def shape(self) -> tuple[int, int, int]:
        """``(num_rows, num_cols, -1)``, since the last axis has no single size."""
        return self.num_rows, self.num_cols, -1

    def size(self, dim: int) -> int:
        """The number of rows if `dim` is 0, and of columns if it is 1."""
        return self.shape[_axis(dim)]

    def dim(self) -> int:
        """The number of axes, which is 3."""
        return self.ndim

    def __len__(self) -> int:
        return self.values.shape[0]

    def __iter__(self) -> Iterator[Self]:
        return (self[row] for row in range(len(self)))

    def is_floating_point(self) -> bool:
        """Whether the values are floats."""
        return self.values.is_floating_point()

    def validate(self) -> None:
        """Raise if an edit has left the parts in disagreement."""
        _check_parts(self.num_rows, self.num_cols, self.values, self._bounds, self.names)
        if not self.offset.is_meta and _bounds_of(self.offset) != self._bounds:
            raise ValueError(
                "offset was edited in place. Build a new MultiEmbeddingTensor instead."
            )

    def __getitem__(self, index: Any) -> Any:
        """``m[i, j]`` is a cell's 1-D tensor; any other index gives a `MultiEmbeddingTensor`."""
        if type(index) is not tuple:
            return self._select(index, ...)
        rows, columns = index if len(index) == 2 else _two_axes(index)
        values, bounds = self.values, self._bounds
        if type(rows) is type(columns) is int and 0 <= columns < len(bounds) - 1:
            return values[rows, bounds[columns] : bounds[columns + 1]]
        column = _column_number(columns, len(bounds) - 1, self.names)
        row = None if column is None else single_index(rows, values.shape[0])
        if row is None or column is None:
            return self._select(rows, columns)
        return values[row, bounds[column] : bounds[column + 1]]

    def _select(self, rows: Any, columns: Any) -> Self:
        if rows is None:
            raise TypeError("None is not an index: a MultiEmbeddingTensor has no axis to add.")
        rows = None if is_everything(rows) else rows
        names = self.names
        if is_everything(columns):
            values = self.values if rows is None else _select_rows(self.values, rows)
            return self._of(values, self._bounds, names, self._offset)
        numbers = _column_numbers(columns, len(self._bounds) - 1, names)
        values, bounds = _select_cells(self.values, rows, numbers, self._bounds)
        return self._of(values, bounds, names and tuple([names[number] for number in numbers]))

    def __setitem__(self, index: Any, value: Any) -> None:
        raise RuntimeError("A MultiEmbeddingTensor cannot be assigned to. Edit its values instead.")

    def select(self, index: Any, dim: int) -> Self:
        """Index one axis. An int keeps the axis, with size 1."""
        return self._select(..., index) if _axis(dim) else self._select(index, ...)

    def index_select(self, index: Tensor, dim: int) -> Self:
        """The rows or columns that `index` lists."""
        return self.select(index, dim)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """The `length` rows or columns that begin at `start`."""
        size, start, length = self.size(dim), operator.index(start), operator.index(length)
        first = start + size if start < 0 else start
        if first < 0 or length < 0 or first + length > size:
            raise IndexError(f"narrow({dim}, {start}, {length}) is out of range for size {size}.")
        return self.select(slice(first, first + length), dim)

    def unbind(self) -> tuple[Tensor, ...]:
        """A ``[rows, width]`` view of each column."""
        return tuple(self.values[:, start:stop] for start, stop in itertools.pairwise(self._bounds))

    def fillna_col(
        self, col_index: int | str, fill_value: float | Tensor | Sequence[float]
    ) -> None:
        """Replace NaN, or -1 in integers, in place. A vector fills by position."""
        number = _column_number(col_index, self.num_cols, self.names)
        if number is None:
            raise TypeError(f"fillna_col needs one column, got {describe(col_index)}.")
        column = self.values[:, self._bounds[number] : self._bounds[number + 1]]
        fill = _fill_for(column, fill_value)
        if column.is_floating_point() or column.is_complex():
            column.copy_(torch.where(column.isnan(), fill, column))
        elif column.dtype.is_signed:
            column.copy_(torch.where(column == -1, fill, column))

    @classmethod
    def allclose(
        cls,
        tensor1: "MultiEmbeddingTensor",
        tensor2: "MultiEmbeddingTensor",
        equal_nan: bool = False,
    ) -> bool:
        """Whether two have the same shape and widths, and values that are close."""
        if tensor1.shape != tensor2.shape or tensor1._bounds != tensor2._bounds:
            return False
        return torch.allclose(tensor1.values, tensor2.values, equal_nan=equal_nan)

    def to_dict(self) -> dict[str, Any]:
        """The constructor's arguments."""
        parts = {"num_rows": self.num_rows, "num_cols": self.num_cols, "values": self.values}
        offset = self._bounds if self.values.is_meta else self.offset  # meta has no numbers
        return parts | {"offset": offset} | ({"names": self.names} if self.names else {})

    def to_torch_frame(self, col_names: Sequence[str] | None = None) -> Any:
        """PyTorch Frame's own class, sharing `values` unless the columns must be reordered.

        Its datasets and models keep columns sorted by name, and see no names here. So named
        columns in another order are refused, unless `col_names` gives the order that is wanted.
        """
        from torch_frame.data import MultiEmbeddingTensor as Theirs

        ordered = self
        if col_names is not None and tuple(col_names) != self.names:
            ordered = self[:, list(col_names)]
        elif col_names is None and self.names and list(self.names) != sorted(self.names):
            raise ValueError(
                f"PyTorch Frame sorts columns by name, but these are {listed(self.names)}. "
                "Pass the model's order: to_torch_frame(col_names_dict[stype.embedding])."
            )
        return Theirs(ordered.num_rows, ordered.num_cols, ordered.values, ordered.offset)

    @classmethod
    def from_torch_frame(cls, tensor: Any, names: Sequence[str] | None = None) -> Self:
        """Wrap PyTorch Frame's class, sharing its values."""
        return cls(tensor.num_rows, tensor.num_cols, tensor.values, tensor.offset, names)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(num_rows={self.num_rows}, num_cols={self.num_cols}, "
            f"device='{self.device}')"
        )

    @property
    def _data(self) -> Tensor:
        return self.values

    def _tensors(self) -> list[Tensor]:
        return [self.values, self.offset]

    def _with_tensors(self, tensors: Sequence[Tensor]) -> Self:
        return self._of(tensors[0], self._bounds, self.names, tensors[1])

    def _flatten(self) -> tuple[list[Any], Any]:
        return [self.values], (self._bounds, self.names)

    @classmethod
    def _unflatten(cls, leaves: Any, context: Any) -> Self:
        (values,) = leaves
        return cls._of(values, *context)

    def _arguments(self) -> dict[str, Any]:
        return self.to_dict() | {"offset": self._bounds}

    @classmethod
    def _collate(cls, batch: Sequence["MultiEmbeddingTensor"]) -> Self:
        return cls.cat(batch)


# Checks on arguments


def _bounds_of(offset: Any) -> tuple[int, ...]:
    entries = offset.tolist() if isinstance(offset, Tensor | np.ndarray) else offset
    if not isinstance(entries, Sequence) or any(type(entry) is not int for entry in entries):
        raise TypeError(f"offset must be a 1-D tensor of integers, got {describe(offset)}.")
    if not entries or entries[0] != 0 or any(a > b for a, b in itertools.pairwise(entries)):
        raise ValueError(f"offset must start at 0 and never decrease, got {describe(entries)}.")
    return tuple(entries)


def _check_parts(
    rows: int, columns: int, values: Any, bounds: tuple[int, ...], names: Sequence[str] | None
) -> None:
    if not isinstance(values, Tensor):
        raise TypeError(f"values must be a tensor, got {describe(values)}.")
    if len(bounds) != columns + 1:
        raise ValueError(f"{columns} columns need {columns + 1} offsets, got {len(bounds)}.")
    if values.shape != (rows, bounds[-1]):
        raise ValueError(
            f"num_rows and offset call for values of shape {(rows, bounds[-1])}, "
            f"got {tuple(values.shape)}."
        )
    if names is not None and (len(names) != columns or not all(isinstance(n, str) for n in names)):
        raise ValueError(f"names must be {columns} strings, got {describe(names)}.")


def _axis(dim: int) -> int:
    if dim in (0, -3):
        return 0
    if dim in (1, -2):
        return 1
    raise IndexError(f"dim must be 0 (rows) or 1 (columns), got {dim!r}. Cells have no one size.")


def _two_axes(index: tuple[Any, ...]) -> tuple[Any, Any]:
    if len(index) == 3 and index[2] is Ellipsis:
        return index[0], index[1]
    if len(index) > 2:
        raise IndexError(f"Only rows and columns can be indexed, got {len(index)} indices.")
    return index[0] if index else ..., ...


def _join(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat`, but refusing a promotion that changes a value."""
    found = {tensor.dtype for tensor in tensors}
    if len(found) > 1:
        dtype = dtypes.promote(found)
        for index, tensor in enumerate(tensors):
            changed = None if tensor.is_meta else dtypes.first_change(tensor, dtype, rounding=False)
            if changed is not None:
                row, cell = divmod(changed, tensor.shape[1])
                raise ValueError(
                    f"Row {row} of input {index} holds {tensor[row, cell].item()!r}, which would "
                    f"change in {dtype}, the common dtype. Cast the inputs to one dtype first."
                )
        tensors = [tensor.to(dtype) for tensor in tensors]
    return torch.cat(tensors if isinstance(tensors, list) else list(tensors), dim)


def side_by_side(tensors: Sequence[Tensor]) -> tuple[Tensor, tuple[int, ...]]:
    """The values and bounds of these 2-D tensors, side by side."""
    try:
        widths = [tensor.shape[1] for tensor in tensors]
        values = _join(tensors, 1)
        if values.ndim == 2 and not isinstance(tensors, Tensor):
            return values, tuple(itertools.accumulate(widths, initial=0))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        _find_bad_column(tensors)
        raise
    _find_bad_column(tensors)
    raise TypeError(f"Expected a list of 2-D tensors, got {describe(tensors)}.")


def _find_bad_column(tensors: Sequence[Tensor]) -> None:
    if not isinstance(tensors, Sequence):
        raise TypeError(f"Expected a list of 2-D tensors, got {describe(tensors)}.") from None
    if not tensors:
        raise ValueError("Expected at least one tensor, got none.") from None
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or tensor.ndim != 2:
            error = ValueError if isinstance(tensor, Tensor) else TypeError
            raise error(f"Input {index} must be a 2-D tensor, got {describe(tensor)}.") from None
        if (len(tensor), tensor.device) != (len(tensors[0]), tensors[0].device):
            raise RuntimeError(
                f"Input {index} has {len(tensor)} rows on {tensor.device}, but input 0 has "
                f"{len(tensors[0])} rows on {tensors[0].device}."
            ) from None


def _fill_for(column: Tensor, value: Any) -> Tensor:
    """`value` as a tensor that can stand in for missing entries of `column`."""
    fill = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    if fill.shape not in ((), (1,), column.shape[1:]):
        raise ValueError(
            f"fill_value must be a number or a vector of width {column.shape[1]}, "
            f"got {describe(value)}."
        )
    if fill.is_cpu and dtypes.first_change(fill, column.dtype, rounding=True) is not None:
        raise ValueError(f"fill_value={value!r} does not fit {column.dtype}.")
    return move(dtypes.cast(fill, column.dtype), column.device)


# Selecting. Column bounds are Python ints, so no int, slice or list makes it wait for a device.


def _select_rows(values: Tensor, index: Any) -> Tensor:
    count = values.shape[0]
    if type(index) is Tensor and index.ndim == 1 and index.dtype is torch.int64:
        if not index.is_cpu or torch.compiler.is_compiling():
            return values[index]
        if values.is_cpu:
            try:
                return values.index_select(0, index)
            except (IndexError, RuntimeError):
                pass  # negative, or out of range: the general path tells which
    if isinstance(index, slice) and (index.step is None or index.step > 0):
        return values[index]
    row = single_index(index, count)
    if row is not None:
        return values[row : row + 1]
    if torch.compiler.is_compiling():
        return values[list(range(count))[index] if isinstance(index, slice) else index]
    return take(values, positions(index, count))


def _column_number(index: Any, count: int, names: Sequence[str] | None) -> int | None:
    """The column that an int or a name stands for, or None for any other index."""
    if not isinstance(index, str):
        return single_index(index, count, "column")
    matches = [number for number, name in enumerate(names or ()) if name == index]
    if len(matches) != 1:
        known = "have no names" if names is None else f"are {listed(names)}"
        raise IndexError(
            f"{quote(index)} is not the name of exactly one column; the columns {known}."
        )
    return matches[0]


def _column_numbers(index: Any, count: int, names: Sequence[str] | None) -> Sequence[int]:
    if isinstance(index, slice):
        return range(count)[index]
    if isinstance(index, list):
        if all(type(item) is int and 0 <= item < count for item in index):
            return index
        if all(type(item) is int or isinstance(item, str) for item in index):
            return [_column_numbers(item, count, names)[0] for item in index]
        if len(index) == count and all(type(item) is bool for item in index):
            return [number for number, chosen in enumerate(index) if chosen]
    number = _column_number(index, count, names)
    if number is not None:
        return range(number, number + 1)
    return positions(index, count, "column").tolist()  # type: ignore[no-any-return]


def _select_cells(
    values: Tensor, rows: Any, columns: Sequence[int], bounds: Sequence[int]
) -> tuple[Tensor, tuple[int, ...]]:
    """The values and bounds of these rows and columns."""
    if isinstance(columns, range) and columns.step == 1 and columns:
        kept = bounds[columns.start : columns.stop + 1]
        first = kept[0]
        values = values[:, first : kept[-1]]
        return values if rows is None else _select_rows(values, rows), tuple(
            [b - first for b in kept]
        )
    values = values if rows is None else _select_rows(values, rows)
    parts = [values[:, bounds[column] : bounds[column + 1]] for column in columns]
    kept = tuple(itertools.accumulate([part.shape[1] for part in parts], initial=0))
    return torch.cat(parts, dim=1) if parts else values[:, :0], kept

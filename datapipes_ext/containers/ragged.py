"""`Ragged`: the packed form that all stages share."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from ..compat import assert_on_device
from ..errors import describe
from . import export, reducing
from .arithmetic import Operation, compute
from .container import Container
from .dtypes import INTEGER, Array, Number, as_number, category, holds, promote
from .indexing import is_everything, positions, single_index
from .offsets import NO_AXES, Offsets, join_offsets
from .placement import move
from .runs import (
    choose_rows,
    even_offsets,
    expand,
    filled,
    gather_runs,
    indices_of,
    lengths_of,
    longest_length,
    offsets_of,
    select_items,
    take,
)

if TYPE_CHECKING:
    import pyarrow as pa

_WITHOUT_OPERATORS = (torch.uint16, torch.uint32)  # in torch; Polars gives its counts as uint32
_FAR = 2**61  # beyond the end of any row, and still safe to add to a length


def _operator(operation: Operation, *, reflected: bool = False) -> Callable[[Any, Any], "Ragged"]:
    def method(self: "Ragged", other: Any) -> "Ragged":
        operand = _as_operand(other, self)
        if operand is None:
            return cast("Ragged", NotImplemented)
        return _apply(operation, self, operand, reflected)

    return method


class Ragged(Container):
    """Rows of unequal length, as flat values and the offsets that divide them.

    >>> ragged = pack_nested([[[1, 2], []], [[3]]])
    >>> ragged
    Ragged(shape=(2, ~2, ~2), dtype=torch.int64, device='cpu')
    >>> ragged.values, ragged.offsets
    (tensor([1, 2, 3]), (tensor([0, 2, 3]), tensor([0, 2, 2, 3])))
    >>> ragged[[1, 0]].merge(1).tolist()
    [[3], [1, 2]]
    >>> ragged[ragged > 1].tolist(), (ragged * 10).sum().tolist()
    ([[[2], []], [[3]]], [[30, 0], [30]])

    Arithmetic, comparisons and ``& | ~`` take a number, a `Ragged` of the same lengths, or a
    tensor whose first axis has a value for each row. Dtypes follow torch's rules, and a null
    gives a null.

    Args:
        values: ``[items, *dense axes]``. It is shared, not copied.
        offsets: one int64 tensor for each ragged axis, outermost first, as in Arrow. Each rises
            from 0 to the size of the next axis. With none, this is a column of single values.
        nulls: an optional bool tensor of the shape of `values`, true where a number is missing.
    """

    __slots__ = ("_offsets", "_values", "nulls")
    __array_ufunc__ = None  # so that NumPy leaves `array + ragged` to us
    __hash__ = object.__hash__

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__ = _operator(operator.truediv)
    __rtruediv__ = _operator(operator.truediv, reflected=True)
    __floordiv__ = _operator(operator.floordiv)
    __rfloordiv__ = _operator(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, reflected=True)
    __and__ = __rand__ = _operator(operator.and_)
    __or__ = __ror__ = _operator(operator.or_)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__ = _operator(operator.eq)  # type: ignore[assignment]
    __ne__ = _operator(operator.ne)  # type: ignore[assignment]

    def __init__(
        self, values: Tensor, offsets: Sequence[Tensor] | Tensor, nulls: Tensor | None = None
    ) -> None:
        if not isinstance(values, Tensor) or values.is_nested or values.layout != torch.strided:
            raise TypeError(f"values must be a dense tensor, got {describe(values)}.")
        if values.ndim == 0:
            raise ValueError("values needs at least one axis, got a 0-d tensor.")
        if nulls is not None and (nulls.dtype, nulls.shape) != (torch.bool, values.shape):
            raise ValueError(f"nulls must be a bool tensor of shape {tuple(values.shape)}.")
        self._values = values
        self.nulls = None if nulls is None else nulls.to(values.device)
        self._offsets = Offsets.check(offsets, len(values), values.device)

    @classmethod
    def _of(cls, values: Tensor, offsets: Offsets, nulls: Tensor | None = None) -> Self:
        ragged = object.__new__(cls)
        ragged._values, ragged._offsets, ragged.nulls = values, offsets, nulls
        return ragged

    @classmethod
    def _from_arrays(
        cls, values: Tensor, offsets: Sequence[Array], nulls: Tensor | None = None
    ) -> Self:
        return cls._of(values, Offsets.from_arrays(offsets, values.device), nulls)

    @classmethod
    def from_padded(cls, data: Tensor, mask: Tensor) -> Self:
        """The inverse of padding: the items of `data` where `mask` is true, on either side.

        >>> tokens = torch.tensor([[0, 5, 6], [7, 0, 0]])
        >>> Ragged.from_padded(tokens, tokens != 0).tolist()
        [[5, 6], [7]]

        The values are copied, and gradients flow through. A mask on a GPU makes the host wait.

        Args:
            data: ``[rows, *ragged axes, *dense axes]``.
            mask: bools, or ints that are 0 on padding, as ``[rows, *ragged axes]``. Every row is
                kept. A list within a row is taken for padding if nothing in it is true.
        """
        if not (isinstance(mask, Tensor) and category(mask.dtype) <= INTEGER):
            kind = mask.dtype if isinstance(mask, Tensor) else describe(mask)
            raise TypeError(f"mask must be a tensor of bools or ints, got {kind}.")
        if not isinstance(data, Tensor) or mask.ndim < 2 or data.shape[: mask.ndim] != mask.shape:
            raise ValueError(
                f"mask must have two or more axes, and be the leading axes of data. Got "
                f"{describe(mask)} for {describe(data)}."
            )
        real = mask.numpy(force=True) != 0
        values = take(data.flatten(0, mask.ndim - 1), np.flatnonzero(real))
        axes: list[Array] = []
        while real.ndim > 1:
            lengths = real.sum(-1)
            real = lengths > 0
            axes.insert(0, offsets_of(lengths[real] if real.ndim > 1 else lengths))
        return cls._from_arrays(values, axes)

    @property
    def values(self) -> Tensor:
        """The numbers of all rows, back to back. If one is missing, this raises."""
        nulls = self.nulls
        if nulls is None:
            return self._values
        fix = "so .values has no number for it. Call fill_null(value) first."
        if torch.compiler.is_compiling() or not nulls.is_cpu:  # asking a device would mean waiting
            assert_on_device(~nulls.any(), f"A Ragged holds a null, {fix}")
        elif nulls.any():
            item, *inner = nulls.nonzero()[0].tolist()
            place = "".join(f"[{i}]" for i in [*indices_of(item, self._offsets.arrays()), *inner])
            raise ValueError(f"This Ragged holds a null at {place}, {fix}")
        return self._values

    @values.setter
    def values(self, values: Tensor) -> None:
        changed = self.with_values(values)
        self._values, self._offsets, self.nulls = values, changed._offsets, changed.nulls

    @property
    def offsets(self) -> tuple[Tensor, ...]:
        """For each ragged axis, where each row starts, and then where the last one ends."""
        return self._offsets.tensors

    @property
    def ndim(self) -> int:
        """The number of axes, with the batch axis."""
        return len(self.offsets) + self._values.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape once padded."""
        return (len(self), *map(longest_length, self._offsets.arrays()), *self._values.shape[1:])

    def __neg__(self) -> Self:
        return self.with_values(-self._values)

    def __invert__(self) -> Self:
        return self.with_values(~self._values)

    def __bool__(self) -> bool:
        # Otherwise `if first == second` would pass whenever there are rows.
        if self.dtype is torch.bool:
            raise ValueError(
                "A Ragged of bools has no single truth value. Use .values.all(), .values.any() "
                "or len()."
            )
        return len(self) > 0

    def __len__(self) -> int:
        offsets = self._offsets.tensors
        return offsets[0].shape[0] - 1 if offsets else self._values.shape[0]

    def __iter__(self) -> Iterator[Any]:
        if len(self.offsets) == 1 and self.nulls is None and not torch.compiler.is_compiling():
            lengths = lengths_of(self._offsets.arrays()[0]).tolist()
            return iter(self._values.split_with_sizes(lengths))
        if self.ndim == 1 and self.nulls is not None:
            pairs = zip(self._values.unbind(), self.nulls.tolist(), strict=True)
            return (None if missing else value for value, missing in pairs)
        return (self._row(row) for row in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """Select rows, slice within them, or filter them with a `Ragged` of bools.

        >>> ragged = pack_nested([[1, 2, 3], [4]])
        >>> ragged[:, -2:].tolist(), ragged[:, 0]
        ([[2, 3], [4]], tensor([1, 4]))

        An int takes an axis away, which gives a tensor if none is left ragged. One row, and a
        slice of rows without a step, share values with this `Ragged`.
        """
        if type(index) is tuple:
            return _index_axes(self, index)
        if isinstance(index, Ragged):
            return _filter_items(self, index)
        row = single_index(index, len(self))
        if row is not None:
            return self._row(row)
        if isinstance(index, slice) and index.step in (None, 1):
            start, stop, _ = index.indices(len(self))
            return self._narrow(self._offsets.arrays(), start, max(start, stop))
        return self._take(positions(index, len(self)))

    def _row(self, row: int) -> Any:
        if not self.offsets:
            if self.nulls is None or not self.nulls[row].any():
                return self._values[row]
            dense = self._values.ndim > 1
            return self._of(self._values[row], self._offsets, self.nulls[row]) if dense else None
        outer, *inner = self._offsets.arrays()
        part = self._narrow(inner, int(outer[row]), int(outer[row + 1]))
        return part if inner or (part.nulls is not None and part.nulls.any()) else part._values

    def _narrow(self, axes: Sequence[Array], start: int, stop: int) -> Self:
        kept = []
        for offsets in axes:
            kept.append(offsets[start : stop + 1] - offsets[start])
            start, stop = int(offsets[start]), int(offsets[stop])
        nulls = None if self.nulls is None else self.nulls[start:stop]
        return self._from_arrays(self._values[start:stop], kept, nulls)

    def _take(self, rows: Array) -> Self:
        if not self.offsets:
            return self._map(lambda tensor: take(tensor, rows))
        starts, axes = choose_rows(self._offsets.arrays(), rows)
        nulls = None if self.nulls is None else gather_runs(self.nulls, starts, axes[-1])
        return self._from_arrays(gather_runs(self._values, starts, axes[-1]), axes, nulls)

    def _nested_in(self, axes: list[Array]) -> Self:
        """These rows, divided by the offsets of further outer axes."""
        offsets = Offsets.from_arrays(axes, self._values.device).around(self._offsets)
        return self._of(self._values, offsets, self.nulls)

    def _unfold(self, depth: int) -> Self:
        """Treat dense axes as ragged, until `depth` axes are or none is left."""
        count = min(depth - len(self.offsets), self._values.ndim - 1)
        if count <= 0:
            return self
        shape = self._values.shape
        added = [even_offsets(math.prod(shape[: i + 1]), shape[i + 1]) for i in range(count)]
        nulls = None if self.nulls is None else self.nulls.flatten(0, count)
        return self._from_arrays(
            self._values.flatten(0, count), [*self._offsets.arrays(), *added], nulls
        )

    @classmethod
    def cat(cls, parts: Iterable["Ragged | Tensor"], dim: int = 0) -> "Ragged":
        """Join the rows of several, or with ``dim=1`` join them row by row.

        >>> Ragged.cat([pack_nested([[1, 2], [3]]), pack_nested([[4], []])], dim=1).tolist()
        [[1, 2, 4], [3]]

        The parts must agree in device and dense axes, and in all axes before `dim`. Integers of
        several widths are widened, and so are floats.
        """
        given = list(parts)
        wrapped = [cls._of(p, NO_AXES) if isinstance(p, Tensor) and p.ndim else p for p in given]
        checked = [part for part in wrapped if isinstance(part, Ragged)]
        if not given or len(checked) < len(given):
            raise TypeError(f"cat needs one or more Ragged or tensors, got {describe(given)}.")
        return _cat(checked, dim)

    def _true_values(self) -> Tensor:
        return self._values if self.nulls is None else self._values & ~self.nulls

    def _null_mask(self) -> Tensor:
        return (
            torch.zeros_like(self._values, dtype=torch.bool) if self.nulls is None else self.nulls
        )

    def _check_axis(self, axis: int, highest: int) -> None:
        if not 1 <= axis <= highest:
            raise IndexError(
                f"Axis {axis} is out of range: it must be from 1 to {highest} for {self!r}."
            )

    def lengths(self, axis: int = 1) -> Tensor:
        """The length of each row along a ragged axis, in order and without padding."""
        self._check_axis(axis, len(self.offsets))
        return self.offsets[axis - 1].diff()

    def positions(self) -> Tensor:
        """The index of each value within its innermost row, as for position embeddings."""
        count, lengths = self._values.shape[0], self.lengths(len(self.offsets))
        starts = self.offsets[-1][:-1].repeat_interleave(lengths, output_size=count)
        return torch.arange(count, device=starts.device) - starts

    def row_ids(self) -> Tensor:
        """The row of the batch that each of `values` is in, as for ``index_add`` or a graph net.

        >>> pack_nested([[5, 6], [], [7]]).row_ids()
        tensor([0, 0, 2])
        """
        return self._offsets.owners(0, self._values)

    def with_values(self, values: Tensor) -> Self:
        """The same rows with other values, whose dtype and dense axes may differ. Nulls stay.

        >>> ragged = pack_nested([[1, 5], [9]])
        >>> ragged.with_values(ragged.values.clamp(max=6)).tolist()
        [[1, 5], [6]]
        """
        count, offsets, nulls = self._values.shape[0], self._offsets, self.nulls
        if not isinstance(values, Tensor) or values.is_nested or values.shape[:1] != (count,):
            raise ValueError(
                f"with_values needs a tensor with {count} items on its first axis, as .values "
                f"has; got {describe(values)}."
            )
        if nulls is not None and nulls.shape != values.shape:
            missing = nulls.flatten(1).any(1) if nulls.ndim > 1 else nulls
            nulls = missing.view(-1, *[1] * (values.ndim - 1)).expand_as(values).contiguous()
        if values.device != self._values.device:
            offsets = offsets.moved([move(tensor, values.device) for tensor in offsets.tensors])
            nulls = None if nulls is None else move(nulls, values.device)
        return self._of(values, offsets, nulls)

    def fill_null(self, value: Number) -> Self:
        """The same rows, with `value` for each missing number. The dtype must hold it.

        >>> Table.from_rows([{"ids": [1, None]}])["ids"].fill_null(-1).values
        tensor([ 1, -1])
        """
        values, nulls = self._values, self.nulls
        if torch.compiler.is_compiling():
            return self._of(
                values if nulls is None else values.masked_fill(nulls, value), self._offsets
            )
        number = as_number(value)
        if number is None or not holds(values.dtype, number):
            raise ValueError(
                f"fill_null needs a number that {values.dtype} holds, got {describe(value)}. "
                "Choose another, or cast with .to(dtype) first."
            )
        return self._of(values if nulls is None else filled(values, nulls, number), self._offsets)

    def sum(self) -> Any:
        """The sum over the last ragged axis, without nulls: a tensor, if no other is ragged.

        >>> pack_nested([[1, 2], []]).sum()
        tensor([3, 0])
        """
        return self._reduced("sum", reducing.sums)

    def mean(self, empty: Number | None = None) -> Any:
        """The mean, as in `sum`. A row with no numbers raises, unless `empty` gives its value.

        >>> pack_nested([[1, 2], []]).mean(empty=0)
        tensor([1.5000, 0.0000], dtype=torch.float64)

        Integers of 32 or 64 bits give float64, since float32 would round a timestamp.
        """
        return self._reduced("mean", reducing.means, empty)

    def max(self, empty: Number | None = None) -> Any:
        """The maximum, as in `sum`. A row with no numbers raises, unless `empty` gives its value.

        >>> pack_nested([[1, 2], []]).max(empty=-1)
        tensor([ 2, -1])
        """
        return self._reduced("max", reducing.maxima, empty)

    def _reduced(self, name: str, reduce: Callable[..., Tensor], *options: Any) -> Any:
        depth = len(self._offsets.tensors)
        if not depth:
            raise ValueError(
                f"{name} works within rows, and {self!r} has no ragged axis. For a tensor, use "
                "fill_null(value).values."
            )
        results = reduce(self._values, self._offsets, self.nulls, *options)
        return self._of(results, self._offsets.outer(depth - 1)) if depth > 1 else results

    def merge(self, axis: int) -> Self:
        """Join an axis with the next: documents of sentences of words become documents of words.

        Axis 0 is the batch axis, so ``merge(0)`` gives a batch of sentences.
        """
        if axis != 0 or self.ndim < 2:
            self._check_axis(axis, self.ndim - 2)
        source = self._unfold(axis + 1)
        return self._of(source._values, source._offsets.merged(axis), source.nulls)

    def tolist(self) -> list[Any]:
        """Nested Python lists, with None for missing numbers."""
        return export.to_lists(self._values, self._offsets.arrays(), self.nulls)

    def to_nested(self) -> Tensor:
        """A torch nested tensor of the jagged layout, which shares the values."""
        if len(self.offsets) != 1 or self.nulls is not None:
            raise ValueError(
                f"Torch's jagged layout has one ragged axis and no nulls, unlike {self!r}. "
                "Use merge or fill_null first."
            )
        # Given the extremes, torch need not read them back from the device.
        lengths = lengths_of(self._offsets.arrays()[0]).tolist() or [0]
        return torch.nested.nested_tensor_from_jagged(
            self._values, self.offsets[0], min_seqlen=min(lengths), max_seqlen=max(lengths)
        )

    def to_arrow(self) -> "pa.Array":
        """An Arrow array of large lists, which shares CPU memory where Arrow can."""
        return export.to_arrow(self._values, self._offsets.arrays(), self.nulls)

    def __repr__(self) -> str:
        ragged = range(1, len(self.offsets) + 1)
        sizes = [
            f"~{size}" if axis in ragged else str(size) for axis, size in enumerate(self.shape)
        ]
        shape = ", ".join(sizes) + "," * (len(sizes) == 1)
        return f"Ragged(shape=({shape}), dtype={self.dtype}, device='{self.device}')"

    @property
    def _data(self) -> Tensor:
        return self._values

    def _tensors(self) -> list[Tensor]:
        return [self._values, *self.offsets, *(() if self.nulls is None else (self.nulls,))]

    def _with_tensors(self, tensors: Sequence[Tensor]) -> Self:
        offsets = self._offsets.moved(tensors[1 : len(self.offsets) + 1])
        return self._of(tensors[0], offsets, None if self.nulls is None else tensors[-1])

    def _flatten(self) -> tuple[list[Any], Any]:
        return self._tensors(), self.nulls is not None

    @classmethod
    def _unflatten(cls, leaves: Any, context: Any) -> Self:
        values, *offsets = leaves
        nulls = offsets.pop() if context else None
        return cls._of(values, Offsets(tuple(offsets)), nulls)

    def _arguments(self) -> dict[str, Any]:
        return {"values": self._values, "offsets": self.offsets, "nulls": self.nulls}

    @classmethod
    def _collate(cls, batch: Sequence["Ragged"]) -> Self:
        """Stack samples along a new batch axis, which undoes ``ragged[i]``."""
        joined = cls.cat(batch)
        rows = offsets_of(np.array([len(sample) for sample in batch]))
        return cls._from_arrays(joined._values, [rows, *joined._offsets.arrays()], joined.nulls)


def _check_parallel(first: Ragged, second: Ragged, depth: int) -> None:
    """Check that both have the same rows, of the same lengths on the first `depth` ragged axes."""
    if len(first) != len(second):
        raise ValueError(
            f"The first axis must have a value for each row, but one side has {len(first)} rows "
            f"and the other {len(second)}. To compute on the flat values, use with_values."
        )
    first._offsets.check_equal(second._offsets, depth)


# Indexing within rows. The host works out what is kept, so only a filter waits for a device.


def _index_axes(ragged: Ragged, index: tuple[Any, ...]) -> Any:
    """Apply an index for each axis: any row index first, and then ints and slices."""
    rows, *within = _spelled_out(index, ragged.ndim)
    chosen = ragged if is_everything(rows) else ragged[rows]
    if not within or chosen is None:
        return chosen
    if chosen.ndim < ragged.ndim:  # one row was chosen
        return chosen[tuple(within)]
    result = _within_rows(chosen, within, NO_AXES)
    return result if result.offsets or result.nulls is not None else result._values


def _spelled_out(index: tuple[Any, ...], ndim: int) -> list[Any]:
    given = [part for part in index if part is not Ellipsis]
    if len(given) > ndim or len(index) > len(given) + 1:
        raise IndexError(f"Too many indices for a Ragged of {ndim} axes: {describe(index)}.")
    parts: list[Any] = []
    for part in index or (Ellipsis,):
        parts += [slice(None)] * (ndim - len(given)) if part is Ellipsis else [part]
    return [parts[0], *map(_int_or_slice, parts[1:])]


def _int_or_slice(part: Any) -> int | slice:
    if type(part) is int or isinstance(part, slice):
        return part
    is_int = hasattr(part, "__index__") and "int" in str(getattr(part, "dtype", ""))
    if not is_int or part.ndim:
        raise TypeError(
            f"Within rows, an index is an int or a slice; got {describe(part)}. To filter within "
            "rows, index with a Ragged of bools alone."
        )
    return operator.index(part)


def _within_rows(ragged: Ragged, parts: list[Any], outer: Offsets) -> Ragged:
    """Apply `parts` to the axes from 1 on. Errors find the place of a row through `outer`."""
    if not ragged.offsets:
        return ragged._map(lambda tensor: tensor[(slice(None), *parts)])
    part, *deeper = parts
    if not isinstance(part, slice):
        items = _item_of_each_row(ragged, part, outer)
        return _within_rows(items, deeper, outer) if deeper else items
    if not is_everything(part):
        ragged = _slice_of_each_row(ragged, part)
    if not deeper:
        return ragged
    rows = ragged._offsets.outer(1)
    items = _within_rows(ragged.merge(0), deeper, outer.around(rows))
    return items._of(items._values, rows.around(items._offsets), items.nulls)


def _item_of_each_row(ragged: Ragged, position: int, outer: Offsets) -> Ragged:
    problem = f"too short for the index {position}. Drop such rows first, or take a slice"
    least = position + 1 if position >= 0 else -position
    outer.around(ragged._offsets).check_shortest(len(outer.tensors), least, problem)
    items = ragged.merge(0)
    if items.offsets:
        offsets = ragged._offsets.arrays()[0]
        return items._take((offsets[:-1] if position >= 0 else offsets[1:]) + position)
    on_device = ragged.offsets[0]
    index = (on_device[:-1] if position >= 0 else on_device[1:]) + position
    return items._map(lambda tensor: select_items(tensor, index))


def _slice_of_each_row(ragged: Ragged, part: slice) -> Ragged:
    offsets, items = ragged._offsets.arrays()[0], ragged.merge(0)
    step = _near(part.indices(0)[2])  # this refuses what Python refuses
    firsts, counts = _slice_indices(part, step, lengths_of(offsets))
    starts, kept = offsets[:-1] + firsts, offsets_of(counts)
    if step != 1:
        steps = expand(np.zeros_like(starts), kept, step)
        items = items._take(starts.repeat(counts) + steps)
    elif items.offsets:
        items = items._take(expand(starts, kept))
    else:
        items = items._map(lambda tensor: gather_runs(tensor, starts, kept))
    return items._nested_in([kept])


def _near(number: int) -> int:
    return max(-_FAR, min(number, _FAR))


def _slice_indices(part: slice, step: int, lengths: Array) -> tuple[Any, Array]:
    """Where a slice starts in rows of these lengths, and how many items it has, as in Python."""
    lowest, highest = (0, lengths) if step > 0 else (-1, lengths - 1)

    def resolve(bound: Any, default: Any) -> Any:
        if bound is None:
            return default
        bound = _near(operator.index(bound))
        return np.maximum(lengths + bound, lowest) if bound < 0 else np.minimum(highest, bound)

    first = resolve(part.start, lowest if step > 0 else highest)
    counts = resolve(part.stop, highest if step > 0 else lowest) - first
    if step != 1:
        counts = -(-counts // step)
    return first, np.maximum(counts, 0, out=counts)


def _filter_items(ragged: Ragged, mask: Ragged) -> Ragged:
    """Keep the items of the last axis of `mask` for which it is true and not null."""
    depth = len(mask.offsets)
    ragged = ragged._unfold(depth)
    if mask.dtype is not torch.bool or mask._values.ndim > 1 or len(ragged.offsets) < depth:
        raise TypeError(
            f"A filter needs a bool for each item of one axis of {ragged!r}; got {mask!r}."
        )
    _check_parallel(ragged, mask, depth)
    keep = mask._true_values().cpu()
    chosen = np.flatnonzero(keep.numpy())
    items = ragged._of(ragged._values, ragged._offsets.inner(depth), ragged.nulls)._take(chosen)
    if not depth:
        return items
    *outer, last = ragged._offsets.arrays()[:depth]
    counts = mask._from_arrays(keep, [last]).sum()
    return items._nested_in([*outer, offsets_of(counts.numpy())])


# Joining


def _cat(parts: list[Ragged], dim: int) -> Ragged:
    ndim = parts[0].ndim
    if type(dim) is not int or not -ndim <= dim < ndim:
        raise IndexError(f"dim must be an int from {-ndim} to {ndim - 1}, got {dim!r}.")
    dim %= ndim
    depth = max(len(part.offsets) for part in parts)
    parts = _in_one_dtype([part._unfold(depth) for part in parts])
    forms = [_form(part, dim) for part in parts]
    for index, form in enumerate(forms):
        if form != forms[0]:
            raise ValueError(
                f"Part {index} is {parts[index]!r}, but part 0 is {parts[0]!r}. They must agree "
                f"in rank, dense axes, dtype and device{', and in their rows' if dim else ''}."
            )
    first = parts[0]
    if dim:
        for part in parts[1:]:
            _check_parallel(first, part, min(dim - 1, depth))
    if dim > depth:
        return _with_joined_values(parts, first._offsets, dim - depth)
    if not dim:
        return _one_after_another(parts)
    joined = _row_by_row(
        [part._of(part._values, part._offsets.inner(dim - 1), part.nulls) for part in parts]
    )
    return joined._of(
        joined._values, first._offsets.outer(dim - 1).around(joined._offsets), joined.nulls
    )


def _in_one_dtype(parts: list[Ragged]) -> list[Ragged]:
    """Widen integers, or floats, that differ in width alone, which changes no value."""
    dtypes = {part.dtype for part in parts}
    if len(dtypes) == 1 or len({*map(category, dtypes)}) > 1 or torch.uint64 in dtypes:
        return parts
    return [part.to(promote(dtypes)) for part in parts]


def _form(part: Ragged, dim: int) -> tuple[object, ...]:
    """All in which parts must agree."""
    dense = enumerate(part._values.shape[1:], len(part.offsets) + 1)
    sizes = [size for axis, size in dense if axis != dim]
    return part.ndim, sizes, part.dtype, part.device, len(part) if dim else None


def _with_joined_values(parts: list[Ragged], offsets: Offsets, dim: int) -> Ragged:
    nulls = None
    if any(part.nulls is not None for part in parts):
        nulls = torch.cat([part._null_mask() for part in parts], dim)
    return parts[0]._of(torch.cat([part._values for part in parts], dim), offsets, nulls)


def _one_after_another(parts: list[Ragged]) -> Ragged:
    axes = zip(*(part._offsets.arrays() for part in parts), strict=True)
    offsets = Offsets.from_arrays([join_offsets(axis) for axis in axes], parts[0].device)
    return _with_joined_values(parts, offsets, 0)


def _row_by_row(parts: list[Ragged]) -> Ragged:
    count, rows = len(parts), len(parts[0])
    in_turn = np.arange(count * rows, dtype=np.int64).reshape(count, rows).T.ravel()
    pieces = _one_after_another(parts)._take(in_turn)
    outer, *inner = pieces._offsets.arrays()
    return pieces._from_arrays(pieces._values, [outer[::count].copy(), *inner], pieces.nulls)


# Operators


def _as_operand(other: Any, ragged: Ragged) -> Any:
    """A number or a `Ragged`, which has no ragged axis if it stands for a tensor; else None."""
    if isinstance(other, (Ragged, int, float, complex)):
        return other
    if isinstance(other, (np.ndarray, np.generic)) and other.dtype.kind in "biufc":
        other = torch.from_numpy(other.copy()) if other.ndim else other.item()
        return _as_operand(other, ragged)
    if not isinstance(other, Tensor):
        return None
    if other.ndim == 0:
        return other
    depth = len(ragged.offsets)
    # As on a padded tensor, a size of 1 may stand in the place of each ragged axis.
    if other.ndim == ragged.ndim and all(size == 1 for size in other.shape[1 : depth + 1]):
        other = other.flatten(0, depth)
    return ragged._of(other, NO_AXES)


def _apply(operation: Operation, ragged: Ragged, operand: Any, reflected: bool) -> Ragged:
    deeper, other, other_nulls = ragged, operand, None
    ndim = ragged._values.ndim
    if isinstance(operand, Ragged):
        deeper = ragged if len(ragged.offsets) >= len(operand.offsets) else operand
        _check_parallel(ragged, operand, min(len(ragged.offsets), len(operand.offsets)))
        ndim = max(ndim, operand._values.ndim)
        other, other_nulls = _spread(operand, deeper, ndim)
    own, own_nulls = _spread(ragged, deeper, ndim)
    values = compute(operation, *((other, own) if reflected else (own, other)))
    if own_nulls is None and other_nulls is None:
        return deeper._of(values, deeper._offsets)
    none = torch.zeros_like(values, dtype=torch.bool)
    own_nulls = none if own_nulls is None else own_nulls
    other_nulls = none if other_nulls is None else other_nulls
    nulls = none | own_nulls | other_nulls
    # As in SQL, "true or null" is true, and "false and null" is false.
    if values.dtype is torch.bool and operation is operator.or_:
        nulls = nulls & ~(own & ~own_nulls) & ~(other & ~other_nulls)
    elif values.dtype is torch.bool and operation is operator.and_:
        nulls = nulls & values
    return deeper._of(values, deeper._offsets, nulls)


def _spread(operand: Ragged, deeper: Ragged, ndim: int) -> tuple[Tensor, Any]:
    """The values and nulls of `operand`, with one for each value of `deeper` and `ndim` axes."""
    values, nulls = operand._values, operand.nulls
    if values.dtype in _WITHOUT_OPERATORS:
        values = values.long()
    if nulls is not None:
        # A 1 under each null is safe to divide by, and leaves "and" to the other side.
        values = values.masked_fill(nulls, True)
    depth = len(operand.offsets)
    if depth < len(deeper.offsets):
        if values.ndim > deeper._values.ndim:
            raise ValueError(
                f"Each row of {deeper!r} takes one value, but the other side has the shape "
                f"{operand.shape}. If that is padded, strip it first, with Padded.unpad."
            )
        rows = deeper._offsets.owners(depth, deeper._values)
        values = values.index_select(0, rows)
        nulls = None if nulls is None else nulls.index_select(0, rows)
    if values.ndim == ndim:
        return values, nulls
    shape = (*values.shape, *[1] * (ndim - values.ndim))
    return values.reshape(shape), None if nulls is None else nulls.reshape(shape)

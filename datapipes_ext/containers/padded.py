"""`Padded`: a padded tensor that remembers its rows."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..errors import describe
from .container import Container
from .dtypes import Array, Number
from .offsets import Offsets
from .ragged import Ragged
from .runs import expand, gather_runs, lengths_of, offsets_of, padded_starts, place_runs

Side: TypeAlias = Literal["right", "left"]


class Padded(Container):
    """What ``pad_nested(..., mask=True)`` returns. It unpacks as ``data, mask = padded``.

    >>> padded = pad_nested([[5, 0], [5, 6, 0]], mask=True)
    >>> padded.mask
    tensor([[ True,  True, False],
            [ True,  True,  True]])
    >>> padded.unpad(padded.data * 10).tolist()
    [[50, 0], [50, 60, 0]]

    Attributes:
        data: ``[rows, *ragged axes, *dense axes]``.
        mask: ``[rows, *ragged axes]``, false on padding.
    """

    __slots__ = ("_axes", "_offsets", "_padding", "_side", "data", "mask")

    def __init__(
        self,
        data: Tensor,
        mask: Tensor,
        offsets: Sequence[Tensor] | Offsets,
        side: Sequence[Side | None] = (),
        padding: Number = 0,
        axes: Sequence[int] | None = None,
    ) -> None:
        self.data = data
        self.mask = mask
        if not isinstance(offsets, Offsets):
            offsets = Offsets.check(offsets, None, data.device)
        self._offsets = offsets
        self._side = tuple(side)
        self._padding = padding
        # The axes of a row that the mask covers, unless they are all those that have offsets.
        self._axes = tuple(axes) if axes and len(axes) < len(offsets.tensors) else None

    @property
    def lengths(self) -> tuple[Tensor, ...]:
        """For each ragged axis, the length of each of its rows, as `Ragged.lengths` gives it."""
        offsets = self._offsets
        if self._axes:
            offsets = Offsets.from_arrays(masked_offsets(offsets.arrays(), self._axes), self.device)
        return tuple(axis.diff() for axis in offsets.tensors)

    @property
    def _shape(self) -> torch.Size:
        """The shape of `data` on the batch axis and those that have offsets."""
        return self.data.shape[: len(self._offsets.tensors) + 1]

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.data, self.mask))

    def unpad(self, x: Tensor | None = None) -> Ragged:
        """Strip the padding from `data`, or from a tensor `x` with the same leading axes.

        `x` may have axes beyond those of the mask, or stop short of them, as a prediction for
        each word of padded bytes does. Gradients flow through.
        """
        x = self.data if x is None else x
        shape, axes, side = self._shape, self._offsets.arrays(), self._side
        if self._axes and getattr(x, "shape", ())[: len(shape)] != shape:
            shape, axes = self.mask.shape, masked_offsets(axes, self._axes)
            side = tuple(side[axis] if axis < len(side) else None for axis in self._axes)
        rank = min(len(shape), x.ndim) if isinstance(x, Tensor) else 0
        if not rank or x.shape[:rank] != shape[:rank]:
            raise ValueError(
                f"unpad needs a tensor whose leading axes are {tuple(shape)}, got {describe(x)}."
            )
        axes = axes[: rank - 1]
        if not axes:
            return Ragged._from_arrays(x, [])
        starts = padded_starts(axes, x.shape[:rank], side)
        return Ragged._from_arrays(gather_runs(x.flatten(0, rank - 1), starts, axes[-1]), axes)

    def __repr__(self) -> str:
        return f"Padded(shape={tuple(self.data.shape)}, dtype={self.dtype}, device='{self.device}')"

    def _tensors(self) -> list[Tensor]:
        return [self.data, self.mask, *self._offsets.tensors]

    def _with_tensors(self, tensors: Sequence[Tensor]) -> Self:
        data, mask, *offsets = tensors
        return type(self)(
            data, mask, self._offsets.moved(offsets), self._side, self._padding, self._axes
        )

    def _flatten(self) -> tuple[list[Any], Any]:
        return self._tensors(), (self._side, self._padding, self._axes)

    @classmethod
    def _unflatten(cls, leaves: Any, context: Any) -> Self:
        data, mask, *offsets = leaves
        return cls(data, mask, Offsets(tuple(offsets)), *context)

    def _arguments(self) -> dict[str, Any]:
        tensors = {"data": self.data, "mask": self.mask, "offsets": self._offsets.tensors}
        return (
            tensors
            | {"side": self._side, "padding": self._padding}
            | ({"axes": self._axes} if self._axes else {})
        )

    @classmethod
    def _collate(cls, batch: Sequence["Padded"]) -> Self:
        """Stack samples along a new batch axis, padding them to the largest."""
        if len({(sample.mask.ndim, sample._axes) for sample in batch}) > 1:
            raise ValueError("These Padded samples differ in their ragged axes. Set ragged_axes.")
        stacked, first = Ragged._collate([sample.unpad() for sample in batch]), batch[0]
        sizes = tuple(map(max, zip(*(sample._shape for sample in batch), strict=True)))
        side = (None, *first._side)
        axes, shape = stacked._offsets.arrays(), (len(batch), *sizes)
        runs = axes[-1][:-1], axes[-1], padded_starts(axes, shape, side), shape
        data = place_runs(stacked.values, *runs, first._padding)
        mask = place_runs(data.new_ones(len(stacked.values), dtype=torch.bool), *runs)
        covered = first._axes and (0, *(axis + 1 for axis in first._axes))
        if covered:
            mask = mask.any(tuple(axis + 1 for axis in range(len(axes)) if axis not in covered))
        return cls(data, mask, stacked._offsets, side, first._padding, covered)


def masked_offsets(offsets: Sequence[Array], axes: Sequence[int]) -> list[Array]:
    """The offsets of just these axes. On each other axis, a row's first item stands for all."""
    chosen = np.arange(len(offsets[0]) - 1)
    kept = []
    for axis, bounds in enumerate(offsets[: axes[-1] + 1]):
        # -1 chooses an extra, empty row.
        starts, lengths = bounds[chosen], np.append(lengths_of(bounds), 0)[chosen]
        if axis in axes:
            kept.append(offsets_of(lengths))
            chosen = expand(starts, kept[-1])
        else:
            chosen = np.where(lengths > 0, starts, -1)
    return kept

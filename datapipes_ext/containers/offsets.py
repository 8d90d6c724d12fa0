"""Offsets that travel with their values, and stay known on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compat import assert_on_device
from ..errors import describe
from ..kernels import buffers
from .dtypes import Array
from .placement import move
from .runs import indices_of, lengths_of

_CPU = torch.device("cpu")  # comparing with this is far quicker than reading a device's type


class Offsets:
    """One int64 tensor for each ragged axis.

    A move keeps the CPU tensors too, so that no shape or check of lengths waits for a device.
    Under `torch.compile`, the checks become part of the graph.
    """

    __slots__ = ("host", "tensors")

    def __init__(self, tensors: tuple[Tensor, ...], host: tuple[Tensor, ...] | None = None) -> None:
        self.tensors = tensors
        self.host = host

    @classmethod
    def from_arrays(cls, arrays: Sequence[Array], device: torch.device) -> "Offsets":
        host = tuple(map(torch.from_numpy, arrays))
        if device == _CPU:
            return cls(host)
        return cls(tuple(move(tensor, device) for tensor in host), host)

    @classmethod
    def check(cls, given: Any, items: int | None, device: torch.device) -> "Offsets":
        """Accept a user's offsets, whose last axis has `items` items."""
        tensors = [
            torch.as_tensor(axis) for axis in ((given,) if torch.is_tensor(given) else given)
        ]
        for axis, tensor in enumerate(tensors):
            if tensor.ndim != 1 or tensor.dtype not in (torch.int64, torch.int32):
                raise TypeError(
                    "offsets must be a list with a 1-D int64 tensor for each axis, but "
                    f"offsets[{axis}] is {describe(tensor)}, of {tensor.dtype}."
                )
        host = tuple(tensor.cpu().long().contiguous() for tensor in tensors)
        for axis in reversed(range(len(host))):
            array = host[axis].numpy()
            end = array[-1:].sum() if items is None else items
            if buffers.longest_run(array, end) < 0:
                raise ValueError(
                    f"offsets[{axis}] must start at 0, never decrease and end at {end}, the size "
                    f"of the next axis; got {np.array2string(array, threshold=8)}."
                )
            items = len(array) - 1
        return cls(host).moved([move(tensor, device) for tensor in host])

    def moved(self, tensors: Sequence[Tensor]) -> "Offsets":
        """The same offsets, held in other tensors."""
        if not tensors or tensors[0].is_cpu:
            return Offsets(tuple(tensors))
        if not self.tensors[0].is_cpu:
            return Offsets(tuple(tensors), self.host)
        # Copies, since the source may reuse its buffers for the next batch.
        return Offsets(tuple(tensors), tuple(tensor.clone() for tensor in self.tensors))

    def arrays(self) -> list[Array]:
        if self.host is None and self.tensors and not self.tensors[0].is_cpu:
            self.host = tuple(tensor.cpu() for tensor in self.tensors)
        return [tensor.numpy() for tensor in self.host or self.tensors]

    def outer(self, count: int) -> "Offsets":
        """The first `count` axes."""
        return Offsets(self.tensors[:count], self.host and self.host[:count])

    def inner(self, count: int) -> "Offsets":
        """The axes after the first `count`."""
        return Offsets(self.tensors[count:], self.host and self.host[count:])

    def around(self, inner: "Offsets") -> "Offsets":
        """These axes, and then those of `inner`."""
        if not (self.tensors and inner.tensors):
            return self if self.tensors else inner
        return Offsets(
            self.tensors + inner.tensors, self.host and inner.host and self.host + inner.host
        )

    def merged(self, axis: int) -> "Offsets":
        """The offsets once `axis` is joined with the next."""
        return Offsets(_merge(self.tensors, axis), self.host and _merge(self.host, axis))

    def owners(self, axis: int, values: Tensor) -> Tensor:
        """For each of `values`, which of the rows that `axis` divides it is in."""
        if axis == len(self.tensors):
            return torch.arange(values.shape[0], device=values.device)
        bounds = self.tensors[axis]
        for offsets in self.tensors[axis + 1 :]:
            bounds = offsets.index_select(0, bounds)
        return torch.repeat_interleave(bounds.diff(), output_size=values.shape[0])

    def check_equal(self, other: "Offsets", depth: int) -> None:
        """Check that as many rows have the same lengths, on the first `depth` axes."""
        for axis in range(depth):
            if self.tensors[axis] is other.tensors[axis]:
                continue
            if torch.compiler.is_compiling():
                are_equal = (self.tensors[axis] == other.tensors[axis]).all()
                assert_on_device(are_equal, "Two Ragged differ in their lengths.")
                continue
            own, theirs = self.arrays()[axis], other.arrays()[axis]
            if (differs := own != theirs).any():
                row = int(differs.argmax()) - 1
                raise ValueError(
                    f"Both sides must have the same lengths, but row {self.spell_row(axis, row)} "
                    f"has {lengths_of(own)[row]} items in one and {lengths_of(theirs)[row]} in "
                    "the other."
                )

    def check_shortest(self, axis: int, least: int, problem: str) -> None:
        """Check that each row that `axis` divides has at least `least` items."""
        if torch.compiler.is_compiling():
            assert_on_device((self.tensors[axis].diff() >= least).all(), f"A row is {problem}.")
            return
        lengths = lengths_of(self.arrays()[axis])
        if len(lengths) and lengths.min() < least:
            row = int((lengths < least).argmax())
            raise IndexError(
                f"Row {self.spell_row(axis, row)} has length {lengths[row]}, which is {problem}."
            )

    def spell_row(self, axis: int, row: int) -> str:
        """The indices, such as ``[3][1]``, of one of the rows that `axis` divides."""
        return "".join(f"[{index}]" for index in indices_of(row, self.arrays()[:axis]))


NO_AXES = Offsets(())


def join_offsets(parts: Sequence[Array]) -> Array:
    """The offsets of the runs of all parts, one after the other."""
    joined: Array = np.empty(sum(map(len, parts)) - len(parts) + 1, np.int64)
    joined[0] = done = 0
    for offsets in parts:
        np.add(offsets[1:], joined[done], out=joined[done + 1 : done + len(offsets)])
        done += len(offsets) - 1
    return joined


def _merge(axes: tuple[Tensor, ...], axis: int) -> tuple[Tensor, ...]:
    if axis == 0:
        return axes[1:]
    return (*axes[: axis - 1], axes[axis][axes[axis - 1]], *axes[axis + 1 :])

"""Many tensors in one buffer, for one message to another process."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from ..containers.dtypes import TO_NUMPY, Array

# Vector loads, and the kernels that Inductor specialises, want aligned addresses.
_ALIGNMENT = 64
_STORED_AS = TO_NUMPY | {torch.bfloat16: np.dtype(np.int16)}

# The dtype, shape, offset and strides of a tensor in a buffer. The last two are in bytes, and a
# contiguous tensor has no strides.
Slot = tuple[torch.dtype, tuple[int, ...], int, list[int] | None]


class Layout(NamedTuple):
    nbytes: int
    slots: Sequence[Slot]


def is_plain(value: Any) -> TypeGuard[Tensor]:
    """Whether `value` is a CPU tensor that its dtype, shape, strides and bytes fully describe."""
    return (
        type(value) is Tensor
        and value.is_cpu
        and not value.requires_grad
        and value.dtype in _STORED_AS
        and value.layout is torch.strided
        and not value.is_nested
    )


def lay_out(tensors: Iterable[Tensor]) -> Layout:
    """Find each tensor a place, with the strides that `Tensor.to` would give its copy."""
    slots, end = [], 0
    for tensor in tensors:
        strides = None
        if not tensor.is_contiguous():
            like = torch.empty_like(tensor, device="meta")
            strides = [stride * tensor.itemsize for stride in like.stride()]
        # Pickling is far slower for a torch.Size.
        slots.append((tensor.dtype, tuple(tensor.shape), end, strides))
        end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    return Layout(end or _ALIGNMENT, slots)


def write(buffer: bytearray | Array, slots: Sequence[Slot], tensors: Sequence[Tensor]) -> None:
    if tensors:
        torch._foreach_copy_(read(buffer, slots), [*tensors])


def read(buffer: bytearray | Array, slots: Sequence[Slot]) -> list[Tensor]:
    """The tensors in `buffer`, without a copy. Each keeps all of the buffer alive.

    Torch's own views would share a storage, which `torch.save` refuses for mixed dtypes and pickle
    writes once for each, and a version counter, by which an edit to one breaks backward through
    another. A view through NumPy has its own.
    """
    tensors = []
    for dtype, shape, offset, strides in slots:
        tensor = torch.from_numpy(np.ndarray(shape, _STORED_AS[dtype], buffer, offset, strides))
        tensors.append(tensor.view(dtype) if dtype is torch.bfloat16 else tensor)
    return tensors

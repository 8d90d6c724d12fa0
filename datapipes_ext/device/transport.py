"""Sending a batch from a worker as one buffer: in the message if small, else in shared memory."""

import io
import pickle
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..containers.container import Container
from ..containers.dtypes import Array
from ..containers.runs import host_words
from . import layout

_SHARED_FROM = 512 << 10
# Each shared buffer holds a file descriptor. Past this many alive, batches are copied out.
_MOST_SHARED = 64
_COPIED_OUT_FROM = 16 << 10
_shared_alive: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Parcel(NamedTuple):
    skeleton: bytes  # the pickled batch, with a number in place of each tensor
    layout: layout.Layout
    buffer: bytearray | Tensor


def _tensor_number(number: int) -> Tensor:
    raise pickle.UnpicklingError("Only unpack() can load the skeleton of a parcel.")


def _rebuild(cls: type[Container], leaves: list[Any], context: Any) -> Container:
    return cls._unflatten(leaves, context)


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []

    def reducer_override(self, obj: Any) -> Any:
        if layout.is_plain(obj):
            self.tensors.append(obj)
            return _tensor_number, (len(self.tensors) - 1,)
        if isinstance(obj, Container):  # its own pickling would copy and check it
            return _rebuild, (type(obj), *obj._flatten())
        return NotImplemented


class _Unpacker(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self.tensors = tensors

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _tensor_number.__name__):
            return self.tensors.__getitem__
        return super().find_class(module, name)


def pack(batch: Any) -> Parcel:
    file = io.BytesIO()
    packer = _Packer(file)
    packer.dump(batch)
    plan = layout.lay_out(packer.tensors)
    if plan.nbytes >= _SHARED_FROM:
        return Parcel(file.getvalue(), plan, _share(plan, packer.tensors))
    buffer = bytearray(plan.nbytes)
    layout.write(buffer, plan.slots, packer.tensors)
    return Parcel(file.getvalue(), plan, buffer)


def _share(plan: layout.Layout, tensors: list[Tensor]) -> Tensor:
    # As default_collate does in a worker; share_memory_() would copy it once more.
    storage = torch.UntypedStorage._new_shared(plan.nbytes)
    buffer = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    has_file = torch.multiprocessing.get_sharing_strategy() == "file_descriptor"
    slots, others = [], []
    for slot, tensor in zip(plan.slots, tensors, strict=True):
        # Writing to the file spares the fault for each page that a copy into its mapping takes.
        if has_file and tensor.nbytes >= _SHARED_FROM and tensor.is_contiguous():
            with open(storage._get_shared_fd(), "wb", closefd=False) as file:
                file.seek(slot[2])
                file.write(host_words(tensor).data)
        else:
            slots.append(slot)
            others.append(tensor)
    layout.write(buffer.numpy(), slots, others)
    return buffer


def unpack(parcel: Parcel) -> Any:
    buffer = _kept(parcel.buffer) if isinstance(parcel.buffer, Tensor) else parcel.buffer
    tensors = layout.read(buffer, parcel.layout.slots)
    if parcel.layout.nbytes >= _COPIED_OUT_FROM:
        # Each tensor keeps the whole buffer alive, which labels must not do to their images.
        small = max(tensor.nbytes for tensor in tensors) // 8
        tensors = [tensor.clone() if tensor.nbytes <= small else tensor for tensor in tensors]
    return _Unpacker(parcel.skeleton, tensors).load()


def _kept(shared: Tensor) -> Array:
    if len(_shared_alive) >= _MOST_SHARED:
        return shared.clone().numpy()
    storage = shared.untyped_storage()
    _shared_alive[id(storage)] = storage
    return shared.numpy()

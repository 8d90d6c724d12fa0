"""A stand-in for two GPUs, which reports what could go wrong on real ones.

It replaces torch's own CUDA calls, so all of our code runs as it is. A "device" tensor is a CPU
tensor that claims to be on a GPU. Work is done at once, but the simulator keeps a clock for each
stream and for the host, which says what that one is sure to come after. Anything that relies on an
order that CUDA does not promise is a fault, whether or not it would have been lucky.

Where each rule comes from:

- A blocking copy waits for its stream, and another reads a pinned source when the stream gets there
  (`Copy.cu`). One from pageable memory has read its source when it returns, and may have waited for
  its stream or not (CUDA's "API synchronization behavior"; on an H100 it waits past about 2 MB).
- Freed memory is reused at once on the stream that allocated it, unless it was recorded for
  another (`CUDACachingAllocator.cpp`).
- Pinning uses the current GPU if none has a context yet (`CachingHostAllocator.cpp`), and leaving
  `torch.cuda.stream` selects the GPU that was current before (`torch/cuda/__init__.py`).
- By default, CUDA calls on any thread can break a graph capture (`torch/cuda/graphs.py`).
"""

import contextlib
import importlib.util
import threading
import types
import weakref

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from datapipes_ext.containers.runs import host_words
from datapipes_ext.device import lookahead

UNFINISHED = "a tensor is read before the work that writes it is sure to have ended"
REUSED = "memory is freed for reuse while another stream may be reading it"
OVERWRITTEN = "pinned memory is changed before its copy is sure to have ended"
OTHER_THREAD = "another thread makes a CUDA call, which could break a graph capture"

# The host needs the result of these, or its size.
READ_BY_HOST = {
    *("item", "tolist", "numpy", "equal", "allclose", "nonzero", "argwhere", "masked_select"),
    *("unique", "unique_consecutive", "bincount", "__bool__", "__int__", "__float__", "__index__"),
}
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
NEW_FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Clock(dict):
    """For each stream, how many of its operations are sure to have ended."""

    def learn(self, other):
        for stream, count in other.items():
            self[stream] = max(count, self.get(stream, 0))

    def follows(self, stream, count):
        return self.get(stream, 0) >= count


class Event:
    def __init__(self, stream):
        self.simulator, self.clock = stream.simulator, Clock(stream.clock)

    def synchronize(self):
        if self.simulator.obeys("Event.synchronize"):
            self.simulator.host_learns(self.clock)


class Stream:
    def __init__(self, simulator, device):
        self.simulator, self.device, self.clock = simulator, device, Clock()

    def launch(self):
        self.simulator.contexts.add(self.device.index)
        self.clock.learn(self.simulator.host)
        self.clock[self] = self.clock.get(self, 0) + 1
        return self, self.clock[self]

    def record_event(self):
        self.simulator.obeys("record_event")
        self.launch()
        return Event(self)

    def wait_event(self, event):
        if self.simulator.obeys("wait_event"):
            self.clock.learn(event.clock)

    def synchronize(self):
        if self.simulator.obeys("Stream.synchronize"):
            self.simulator.wait_for(self)

    def is_idle(self):
        return self.simulator.host.follows(self, self.clock.get(self, 0))


class Allocation:
    def __init__(self, stream):
        self.stream, self.written = stream, stream.launch()
        self.reads, self.recorded = {}, {stream}


class SimulatedCuda(TorchFunctionMode):
    """Use it as a context manager. `ignored` names calls that then do nothing, as if left out."""

    def __init__(self):
        super().__init__()
        self.ignored, self.faults = set(), set()
        self.thread = threading.current_thread()
        self.host, self.index, self.contexts = Clock(), 0, set()
        self.defaults = [Stream(self, torch.device("cuda", index)) for index in range(2)]
        self.streams = list(self.defaults)  # the current one of each GPU
        self.pools = set()  # the streams that have memory of their own
        self.copying = []  # each unfinished copy from pinned memory, and what that held
        self.sync_debug_mode = "default"
        self.uploads = self.pinned_bytes = self.most_copying = 0

    def __enter__(self):
        self.patch = pytest.MonkeyPatch()
        for name, stand_in in {
            "device_count": lambda: 2,
            "current_device": lambda: self.index,
            "current_stream": lambda device=None: self.streams[self._index(device)],
            "default_stream": lambda device=None: self.defaults[self._index(device)],
            "Stream": lambda device=None: Stream(self, torch.device("cuda", self._index(device))),
            "stream": self._on_stream,
            "device": self._on_device,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_debug_mode", mode),
            "_sleep": lambda cycles: None,
        }.items():
            self.patch.setattr(torch.cuda, name, stand_in)
        self.patch.setattr(Tensor, "record_stream", lambda *given: self._record(*given))
        if importlib.util.find_spec("triton"):
            from datapipes_ext.kernels import triton_pad

            self.patch.setattr(triton_pad, "pad", self._as_kernel(triton_pad.pad))
        lookahead.copy_stream.cache_clear()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.patch.undo()
        lookahead.copy_stream.cache_clear()
        self.host_learns(Clock({stream: count for (stream, count), _, _ in self.copying}))

    def obeys(self, call):
        if threading.current_thread() is not self.thread:
            self.faults.add(OTHER_THREAD)
        return call not in self.ignored

    def _index(self, device):
        index = device if isinstance(device, int | None) else torch.device(device).index
        return self.index if index is None else index

    @contextlib.contextmanager
    def _on_device(self, device):
        before = self.index
        if self.obeys("device"):
            self.index = self._index(device)
        try:
            yield
        finally:
            self.index = before

    @contextlib.contextmanager
    def _on_stream(self, stream):
        self.obeys("stream")
        index, streams = self.index, list(self.streams)
        self.index = stream.device.index
        self.streams[self.index] = stream
        try:
            yield
        finally:
            self.index, self.streams = index, streams
            self.contexts.add(index)

    def wait_for(self, stream):
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.host_learns(stream.clock)

    def host_learns(self, clock):
        self.host.learn(clock)
        with torch._C.DisableTorchFunction():
            for moment, source, contents in self.copying:
                if self.host.follows(*moment) and _bytes(source) != contents:
                    self.faults.add(OVERWRITTEN)
        self.copying = [copy for copy in self.copying if not self.host.follows(*copy[0])]

    def _allocate(self, tensor, stream):
        storage = tensor.untyped_storage()
        storage.allocation = Allocation(stream)
        self.pools.add(stream)
        weakref.finalize(storage, self._free, storage.allocation)
        return tensor

    def _free(self, allocation):
        for stream, count in allocation.reads.items():
            ended = any(c.follows(stream, count) for c in (self.host, allocation.stream.clock))
            if not ended and stream not in allocation.recorded:
                self.faults.add(REUSED)

    def _read(self, tensors):
        """Launch work that reads these device tensors, and return its stream."""
        (index,) = {_allocation(tensor).stream.device.index for tensor in tensors}
        stream, count = self.streams[index].launch()
        for allocation in map(_allocation, tensors):
            allocation.reads[stream] = count
            if not stream.clock.follows(*allocation.written):
                self.faults.add(UNFINISHED)
        return stream

    def _pin(self, tensor):
        self.contexts = self.contexts or {self.index}
        self.pinned_bytes += tensor.nbytes
        tensor.untyped_storage().pinned = self.obeys("pin_memory")
        return tensor

    def _as_kernel(self, kernel):
        def launched(*arguments):
            with torch._C.DisableTorchFunction():
                tensors = [leaf for leaf in pytree.tree_leaves(arguments) if torch.is_tensor(leaf)]
                assert all(map(_allocation, tensors)), "the kernel was given a host tensor"
                self._read(tensors)
                kernel(*arguments)

        return launched

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__name__
        if name == "__get__":
            return self._attribute(function, *args)
        if name in ("to", "cpu", "cuda"):
            return self._to(name, *args, **kwargs)
        if name == "is_pinned":
            return _is_pinned(args[0])
        if name == "pin_memory":
            return self._pin(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return self._pin(function(*args, **kwargs))
        return self._call(name, function, args, kwargs)

    def _attribute(self, getter, tensor):
        name, allocation = getattr(getter.__self__, "__name__", ""), _allocation(tensor)
        if allocation and name in ("device", "is_cuda", "is_cpu"):
            return {"device": allocation.stream.device, "is_cuda": True, "is_cpu": False}[name]
        return getter(tensor)

    def _record(self, tensor, stream):
        if self.obeys("record_stream"):
            _allocation(tensor).recorded.add(stream)

    def _to(self, name, tensor, *args, non_blocking=False, copy=False, **kwargs):
        options = _parse_to(name, args, kwargs, non_blocking, copy)
        here = _allocation(tensor).stream.device if _allocation(tensor) else tensor.device
        there = options.device or here
        if there.type == "cuda":
            there = torch.device("cuda", self._index(there))
        result = tensor.to(
            "cpu" if there.type == "cuda" else there,
            options.dtype or tensor.dtype,
            copy=options.copy or here != there,
            memory_format=kwargs.get("memory_format", torch.preserve_format),
        )
        if result is tensor or "cuda" not in (here.type, there.type):
            return result
        if here.type == "cuda":
            stream = self._read([tensor])
            if there.type != "cuda":
                self.wait_for(stream)
                return result
        stream = self.streams[there.index]
        self._allocate(result, stream)
        if here.type == "cpu":
            self.uploads += 1
            if options.non_blocking and _is_pinned(tensor):
                self.copying.append((stream.launch(), tensor, _bytes(tensor)))
                self.most_copying = max(self.most_copying, len(self.copying))
            elif not options.non_blocking:
                self.wait_for(stream)
            elif stream in self.defaults and self.sync_debug_mode == "error":
                raise RuntimeError("called a CUDA operation that may be synchronizing")
        return result

    def _call(self, name, function, args, kwargs):
        wanted = kwargs.get("device") and torch.device(kwargs["device"])
        tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
        on_device = [tensor for tensor in tensors if _allocation(tensor)]
        if wanted and wanted.type == "cuda":
            kwargs["device"] = "cpu"
        elif wanted or not on_device:
            return function(*args, **kwargs)
        result = function(*args, **kwargs)
        made = [leaf for leaf in pytree.tree_leaves(result) if torch.is_tensor(leaf)]
        given = {id(tensor.untyped_storage()) for tensor in tensors}
        new = [tensor for tensor in made if id(tensor.untyped_storage()) not in given]
        in_place = name == "__setitem__" or name.endswith("_") != name.endswith("__")
        in_place = in_place or name.startswith("__i") or "out" in kwargs
        if not (new or in_place or name in READ_BY_HOST):
            return result  # a view, or a question about the shape
        stream = self._read(on_device) if on_device else self.streams[self._index(wanted)]
        on_host = [tensor for tensor in tensors if tensor.ndim and not _allocation(tensor)]
        if on_host and name not in {*INDEXING, *NEW_FROM_DATA, "copy_"}:
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        if on_host or _makes_host_wait(name, args, kwargs):
            self.wait_for(stream)
        for tensor in new:
            self._allocate(tensor, stream)
        return result


def _parse_to(name, args, kwargs, non_blocking, copy):
    device, dtype = kwargs.get("device", None if name == "to" else name), kwargs.get("dtype")
    flags = [argument for argument in args if isinstance(argument, bool)]
    for argument in args:
        if isinstance(argument, torch.dtype):
            dtype = argument
        elif isinstance(argument, str | torch.device):
            device = argument
    non_blocking, copy = [*flags, *(non_blocking, copy)[len(flags) :]]
    device = device and torch.device(device)
    return types.SimpleNamespace(device=device, dtype=dtype, non_blocking=non_blocking, copy=copy)


def _makes_host_wait(name, args, kwargs):
    if name in INDEXING:
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        tensors = [index for index in indices if torch.is_tensor(index)]
        # Torch uploads an index or a number that it is given on the host, and waits for that.
        return (
            any(isinstance(index, list | np.ndarray) for index in indices)
            or any(index.dtype is torch.bool for index in tensors)
            or bool(
                tensors and args[2:] and not (torch.is_tensor(args[2]) and _allocation(args[2]))
            )
        )
    if name == "repeat_interleave":
        return torch.is_tensor(args[:2][-1]) and kwargs.get("output_size") is None
    if name == "segment_reduce":
        return "lengths" in kwargs and not kwargs.get("unsafe")
    return name in READ_BY_HOST or name in NEW_FROM_DATA or (name == "where" and len(args) == 1)


def _allocation(tensor):
    has_storage = tensor.layout is torch.strided
    return getattr(tensor.untyped_storage(), "allocation", None) if has_storage else None


def _is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


def _bytes(tensor):
    return host_words(tensor.detach()).tobytes()

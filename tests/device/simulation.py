"""A stand-in for CUDA that does all work as late as the stream rules allow.

"Device" memory is CPU memory that holds garbage until its copy has run. An allocation that has
been dropped is overwritten at once, unless it is recorded for a stream that is still at work.
"""

import contextlib
import threading
import weakref

import numpy as np
import torch

GARBAGE = 0x55


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, len(stream.work)

    def synchronize(self):
        self.stream.run(self.position)


class Stream:
    def __init__(self, lock):
        self.lock, self.work, self.done = lock, [], 0

    def launch(self, job):
        with self.lock:
            self.work.append(job)

    def record_event(self):
        return Event(self)

    def wait_event(self, event):
        self.launch(event.synchronize)

    def run(self, until=None):
        with self.lock:
            while self.done < (len(self.work) if until is None else until):
                job, self.work[self.done] = self.work[self.done], None
                self.done += 1
                job()


class SimulatedCuda:
    def __init__(self):
        self.lock = threading.RLock()
        self.local = threading.local()
        self.default = self.new_stream()
        self.pinned = set()
        self.users = {}
        self.uploads = self.allocated = self.most_allocated = 0

    def adopt_thread(self, stream):
        self.local.stream = stream

    def current_stream(self):
        return getattr(self.local, "stream", self.default)

    def new_stream(self):
        return Stream(self.lock)

    @contextlib.contextmanager
    def on(self, stream):
        before, self.local.stream = self.current_stream(), stream
        yield
        self.local.stream = before

    def pinned_buffer(self, nbytes):
        buffer = torch.empty(nbytes, dtype=torch.uint8)
        self.pinned.add(buffer.data_ptr())
        weakref.finalize(buffer, self.pinned.discard, buffer.data_ptr())
        return buffer

    def is_pinned(self, tensor):
        return tensor.data_ptr() in self.pinned

    def upload(self, tensor, target):
        # CUDA reads pageable memory before the call returns, and pinned memory when it copies.
        source = tensor if self.is_pinned(tensor) else tensor.clone()
        memory = np.full(tensor.nbytes, GARBAGE, np.uint8)
        handle = memory[:]
        users = self.users[memory.ctypes.data] = []
        weakref.finalize(handle, self.free, memory, users)
        with self.lock:
            self.uploads += 1
            self.allocated += 1
            self.most_allocated = max(self.most_allocated, self.allocated)
        self.current_stream().launch(
            lambda: np.copyto(memory, source.numpy().ravel().view(np.uint8))
        )
        return torch.from_numpy(handle).view(tensor.dtype).view(tensor.shape)

    def keep_for(self, stream, allocation):
        self.users[allocation.data_ptr()].append(stream)

    def free(self, memory, users):
        def reuse():
            memory.fill(GARBAGE)
            self.allocated -= 1

        if users:
            users[0].launch(reuse)
        else:
            reuse()
        self.users[memory.ctypes.data].append(memory)  # queued kernels may still read it

    def launch_sum(self, tensor, results):
        """Queue a kernel. Like a real one, it holds an address and no reference."""
        interface = dict(tensor.numpy().__array_interface__)
        view = np.asarray(type("Address", (), {"__array_interface__": interface}))
        self.current_stream().launch(lambda: results.append(view.sum().item()))

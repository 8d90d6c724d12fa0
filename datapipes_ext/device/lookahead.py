"""Moving the next batches to a GPU while the consumer computes.

A thread pulls each batch, gathers it into pinned memory and copies it on a side stream. These
rules keep that safe:

1. The consumer's stream waits for the event that follows a copy, before it can use the batch.
2. Device memory is allocated on the side stream but used on the consumer's, so each allocation
   is recorded for that stream. The record goes on the allocation itself, since torch ignores it
   on the tensors that `layout.read` cuts from it.
3. A staging buffer is used once and dropped. Torch's pinned allocator does not hand it out again
   until its copy has ended.
4. A pinned tensor from upstream is read by the copy itself, so the thread waits for that copy
   before it lets upstream run again and perhaps overwrite the tensor.
5. Each batch needs a permit. Taking a batch returns one, with an event on the consumer's stream
   that the thread waits for. So memory stays bounded, even when Python runs far ahead of the GPU.
6. Upstream code, and the `to` of any leaf that is not a plain CPU tensor, run on the stream that
   was current when iteration began, as they would without a thread. If a batch has such leaves,
   the thread waits for that stream, which stands in for rules 1 and 4. Tensors inside an object
   with its own `to` are out of reach of rule 2, and stay tied to that stream.
"""

import queue
import threading
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..tree.walk import leaves
from .cuda import Cuda
from .target import Target
from .transfer import move_batch, upload

_STOP = object()
# An upstream that blocks for good must not hang a consumer that has left.
_SECONDS_TO_STOP = 10


class _InFlight(NamedTuple):
    batch: Any
    copied: Any
    allocations: list[Tensor]


def move_batches(
    batches: Iterable[Any], target: Target, prefetch: int
) -> Generator[Any, None, None]:
    if target.device.type == "cuda" and prefetch:
        return look_ahead(batches, target.without_blocking(), prefetch, Cuda(target.device))
    return (move_batch(batch, target) for batch in batches)


def look_ahead(
    batches: Iterable[Any], target: Target, prefetch: int, cuda: Cuda
) -> Generator[Any, None, None]:
    permits: queue.SimpleQueue[Any] = queue.SimpleQueue()
    ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
    stopping = threading.Event()
    home, side = cuda.current_stream(), cuda.new_stream()
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    # Here rather than in the thread: a DataLoader forks and sets signal handlers in __iter__.
    source = iter(batches)

    def start(batch: Any) -> _InFlight:
        with cuda.on(side):
            started = upload(batch, target, cuda)
        copied, allocations = side.record_event(), started.allocations
        moved = started.rebuild(batch, target)
        if started.has_other_leaves:
            home.record_event().synchronize()  # rule 6
            allocations += [leaf for leaf in leaves(moved) if type(leaf) is Tensor and leaf.is_cuda]
        if started.reads_pinned_source:
            copied.synchronize()  # rule 4
        return _InFlight(moved, copied, allocations)

    def produce() -> None:
        try:
            cuda.adopt_thread(home)
            with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
                while (permit := permits.get()) is not _STOP and not stopping.is_set():
                    if permit is not None:
                        permit.synchronize()  # rule 5
                    batch = next(source, _STOP)
                    if batch is _STOP:
                        break
                    ready.put(start(batch))
                    del batch
            ready.put(_STOP)
        except BaseException as error:
            ready.put(error)

    def hand_over(item: _InFlight) -> Any:
        stream = cuda.current_stream()
        permits.put(stream.record_event())  # rule 5
        stream.wait_event(item.copied)  # rule 1
        for allocation in item.allocations:
            cuda.keep_for(stream, allocation)  # rule 2
        return item.batch

    for _ in range(prefetch):
        permits.put(None)
    thread = threading.Thread(target=produce, name="datapipes_ext look-ahead", daemon=True)
    thread.start()
    try:
        while (item := ready.get()) is not _STOP:
            if isinstance(item, BaseException):
                raise item
            yield hand_over(item)
    finally:
        stopping.set()
        permits.put(_STOP)
        if thread is not threading.current_thread():  # the garbage collector runs anywhere
            thread.join(_SECONDS_TO_STOP)
        # A traceback can keep this frame alive, but need not keep batches or workers too.
        item, source = None, iter(())
        while not ready.empty():
            ready.get()

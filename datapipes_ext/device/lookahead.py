"""Copying the next batches to a GPU while it computes on the current one.

Each `next` reads one more batch from the source, and queues its copy on a stream of our own. These
rules keep that safe:

1. The source, all other user code and all CUDA calls run on the calling thread, within `next`. So
   they race neither for the random generators nor with the capture of a CUDA graph. A helper
   thread only gathers large tensors into pinned memory, which is a copy on the host.
2. The consumer's stream waits for a copy before anything reads it: when the batch is handed out,
   or earlier if rebuilding it runs a constructor.
3. Device memory is allocated on our stream but used on the consumer's, so each allocation is
   recorded for that stream.
4. The source may overwrite its tensors for the next batch, so it does not run again until they have
   been read. A pinned tensor is read by the copy itself, and any other before `to` returns.
5. The host stays at most `prefetch` steps ahead of the GPU, which bounds the memory in use.
6. Leaves that are not plain CPU tensors move on the consumer's stream, as they would without a
   look-ahead. If it takes the batch on another stream, that one waits for the first.
"""

import functools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import refuse_forked_cuda
from ..tree.kinds import rebuilds_by_constructor
from ..tree.walk import leaves
from .layout import is_plain
from .target import Target, is_movable
from .transfer import Bundle, bundles, move_batch, with_copies

# A copy from memory that is not pinned holds up the calling thread. For tensors from this size on,
# if a batch has enough of them, that takes longer than handing them to the helper thread.
_LARGE = 64 << 10
_WORTH_A_THREAD = 1 << 20
_END = object()


def move_batches(
    batches: Iterable[Any], target: Target, prefetch: int
) -> Generator[Any, None, None]:
    """Move each batch. For CUDA, this reads `batches` up to `prefetch` ahead."""
    if target.device.type != "cuda" or not prefetch:
        for batch in batches:
            yield move_batch(batch, target)
        return
    refuse_forked_cuda(target.device)
    # The thread starts when it first gets work.
    with ThreadPoolExecutor(1, "datapipes_ext look-ahead") as helper:
        ahead = _LookAhead(target.without_blocking(), prefetch, helper)
        try:
            ahead.source = iter(batches)
            while ahead.fill():
                yield ahead.hand_over()
            if ahead.error is not None:
                raise ahead.error
        finally:
            del ahead  # a traceback can keep this frame alive, but need not keep batches too


@functools.cache
def copy_stream(gpu: int) -> torch.cuda.Stream:
    """The one stream of all look-ahead copies to a GPU.

    Torch reuses freed memory only on the stream that allocated it, so a new stream for each epoch
    would leave the last epoch's memory unused.
    """
    return torch.cuda.Stream(gpu)


class _Upload:
    """A batch, with its leaves sorted by how they travel. The target GPU must be current."""

    def __init__(self, batch: Any, target: Target) -> None:
        self.batch = batch
        self.containers: list[Any] = []
        self.leaves = leaves(batch, self.containers)  # held, so that their ids stay theirs
        self.bundles = [*bundles(self.leaves, target)]
        bundled = {id(part) for bundle in self.bundles for part in bundle.parts}
        rest = [leaf for leaf in self.leaves if id(leaf) not in bundled]
        self.has_other_leaves = any(not is_plain(leaf) and is_movable(leaf) for leaf in rest)
        self.direct: list[Tensor] = []
        self.has_pinned = False
        large: list[Tensor] = []
        for tensor in filter(is_plain, rest):
            is_pinned = tensor.is_pinned()
            self.has_pinned |= is_pinned
            (self.direct if is_pinned or tensor.nbytes < _LARGE else large).append(tensor)
        # A copy that reads the source must start now, or the next read would have to wait for it.
        can_wait = not (self.has_pinned or self.has_other_leaves)
        self.wants_thread = can_wait and sum(tensor.nbytes for tensor in large) >= _WORTH_A_THREAD
        if self.wants_thread:
            self.bundles += map(Bundle.of_one, large)
        else:
            self.direct += large

    def gather(self) -> None:
        # The buffers may have been made in inference mode, and then can be written in no other.
        with torch.inference_mode():
            for bundle in self.bundles:
                bundle.gather()


class _InFlight(NamedTuple):
    batch: Any
    allocations: list[Tensor]
    copied: torch.cuda.Event
    home: torch.cuda.Stream  # the consumer's stream when the batch was rebuilt
    rebuilt: torch.cuda.Event


class _LookAhead:
    def __init__(self, target: Target, prefetch: int, helper: ThreadPoolExecutor) -> None:
        self.target, self.prefetch, self.helper = target, prefetch, helper
        index: int | None = target.device.index
        self.gpu = torch.cuda.current_device() if index is None else index
        self.source: Iterator[Any] | None = None
        self.error: Exception | None = None
        self.gathering: tuple[_Upload, Future[None]] | None = None
        self.in_flight: deque[_InFlight] = deque()
        self.reading_source: list[torch.cuda.Event] = []
        self.steps: deque[torch.cuda.Event] = deque()

    def fill(self) -> bool:
        """Read ahead, and say whether there is a batch to hand over."""
        try:
            self._finish_gathering()
            while self.source is not None and len(self.in_flight) <= self.prefetch:
                self._read(self.source)
                if self.gathering and len(self.in_flight) >= max(self.prefetch, 2):
                    break  # this batch can be gathered during the consumer's step
                self._finish_gathering()
        except Exception as error:
            self.source, self.error = None, error  # the batches before it come first
        return bool(self.in_flight)

    def _read(self, source: Iterator[Any]) -> None:
        with torch.cuda.device(self.gpu):
            while self.reading_source:
                self.reading_source.pop().synchronize()  # rule 4
            while len(self.steps) >= max(self.prefetch, 2):
                self.steps.popleft().synchronize()  # rule 5
        batch = next(source, _END)
        if batch is _END:
            self.source = None
            return
        with torch.cuda.device(self.gpu):
            upload = _Upload(batch, self.target)
        if upload.wants_thread:
            self.gathering = upload, self.helper.submit(upload.gather)
        else:
            upload.gather()
            self._start(upload)

    def _finish_gathering(self) -> None:
        if self.gathering is not None:
            (upload, gathered), self.gathering = self.gathering, None
            gathered.result()  # rule 4
            self._start(upload)

    def _start(self, upload: _Upload) -> None:
        with torch.cuda.device(self.gpu):
            home, side = torch.cuda.current_stream(self.gpu), copy_stream(self.gpu)
            with torch.cuda.stream(side):
                copies = {id(tensor): self.target.move_tensor(tensor) for tensor in upload.direct}
                allocations = [*copies.values()]
                allocations += [bundle.send(self.target, copies) for bundle in upload.bundles]
            copied = side.record_event()
            if any(map(rebuilds_by_constructor, upload.containers)):
                _receive(home, copied, allocations)
        batch = with_copies(upload.batch, copies, self.target)
        rebuilt = home.record_event()
        self.reading_source += [copied] * upload.has_pinned + [rebuilt] * upload.has_other_leaves
        self.in_flight.append(_InFlight(batch, allocations, copied, home, rebuilt))

    def hand_over(self) -> Any:
        item = self.in_flight.popleft()
        with torch.cuda.device(self.gpu):
            stream = torch.cuda.current_stream(self.gpu)
            self.steps.append(stream.record_event())
            _receive(stream, item.copied, item.allocations)
            if stream != item.home:  # rule 6
                _receive(stream, item.rebuilt, filter(self._can_record, leaves(item.batch)))
        return item.batch

    def _can_record(self, leaf: Any) -> bool:
        # The `cudaMallocAsync` allocator raises for memory that is not its own.
        return (
            type(leaf) is Tensor
            and leaf.device == torch.device("cuda", self.gpu)
            and leaf.layout is torch.strided
            and leaf.untyped_storage().resizable()
        )


def _receive(stream: torch.cuda.Stream, ready: torch.cuda.Event, tensors: Iterable[Tensor]) -> None:
    stream.wait_event(ready)  # rule 2
    for tensor in tensors:
        tensor.record_stream(stream)  # rule 3

"""The `to_device` datapipes."""

import weakref
from collections.abc import Generator, Iterator
from typing import Any

import torch
from torch.utils.data import IterDataPipe, MapDataPipe

from ..device.lookahead import move_batches
from ..device.target import Target
from ..device.transfer import move_batch
from ..devices import DeviceLike
from ..ragged.options import check_count
from .base import Transient, read_in_order


class _ToDevice:
    def __init__(
        self,
        source: Any,
        /,
        device: DeviceLike,
        dtype: torch.dtype | None = None,
        *,
        prefetch: int = 2,
        **to_kwargs: Any,
    ) -> None:
        self.upstream = source
        self.prefetch = check_count("prefetch", prefetch)
        self.target = Target(device, dtype, to_kwargs)

    def __len__(self) -> int:
        return len(self.upstream)


class ToDeviceIterDataPipe(_ToDevice, IterDataPipe[Any]):
    """Move each batch, as `datapipes_ext.to_device` does.

    On CUDA a thread keeps the next `prefetch` batches in flight on a side stream.
    """

    _running: Transient[weakref.ref[Generator[Any, None, None]]] = Transient(None)

    def __iter__(self) -> Iterator[Any]:
        # The thread of an abandoned epoch must not go on reading from upstream.
        if (running := self._running.value) and (previous := running()):
            previous.close()
        batches = move_batches(self.upstream, self.target, self.prefetch)
        self._running = Transient(weakref.ref(batches))
        return batches


class ToDeviceMapDataPipe(_ToDevice, MapDataPipe[Any]):
    """Move each batch, as `datapipes_ext.to_device` does.

    Iterating it on CUDA keeps the next `prefetch` batches in flight on a side stream.
    """

    def __getitem__(self, index: Any) -> Any:
        return move_batch(self.upstream[index], self.target)

    def __iter__(self) -> Iterator[Any]:
        return move_batches(read_in_order(self.upstream), self.target, self.prefetch)

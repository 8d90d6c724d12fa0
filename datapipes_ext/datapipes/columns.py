"""Iterating one column of an iter-style `unzip`, with no step after it."""

import itertools
from collections.abc import Iterator
from typing import Any

from ..loading.model.shards import Shard
from ..loading.model.step import Reader
from ..loading.runs.progress import raising_again
from .protocols import IterProtocol


class ColumnProtocol(IterProtocol[Any]):
    """It keeps no position, since counting the values of each column would double the time."""

    def __iter__(self) -> Iterator[Any]:
        has_orders = self.assigned is not None or self._seed is not None or self._shard != Shard()
        if has_orders or self._progress.is_loaded or self._progress.started:
            return super().__iter__()
        self._refuse_misuse()
        self.hand_to_loader()  # so that its state does not claim to know the position
        self.step.expect_reader()
        return raising_again(itertools.chain.from_iterable(self._next_epoch()))

    def _next_epoch(self) -> Iterator[Iterator[Any]]:
        epoch = self._progress.epoch
        self._progress.move_to(epoch + 1)
        yield self.step.read(Reader.alone(self.step).in_pass(epoch), {})

"""Columns of a map-style pipe that are read apart.

A row is evaluated under a seed made of its index and the epoch, so the columns match in any order
and any process, and the cache only saves time. But no seed reaches a generator that the source
keeps for itself. Then only the cache keeps the columns together, and a read that it cannot serve
raises.
"""

import contextlib
import dataclasses
import functools
import io
import itertools
import os
import pickle
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import get_worker_info

from ....collate.unzipping import Splitter
from ....containers.runs import host_words
from ...model.index import Index, ItemForItem
from ...model.orders import Order
from ...model.ranges import Items, as_ints
from ...model.restarts import Position
from ...model.seeds import seed_from, seeded
from ...model.step import Pass, Reader, Step
from ...sources.datasets import rows_until_end
from .columns import Column, Unzip, shared_zeros

_FEWEST_KEPT = 1000
# Rows that all columns have read are kept only if they cannot be made again. With so many of them
# in memory, it is worth finding that out.
_KEPT_UNTESTED = 32
_TRIALS = 32  # a coin flip goes unnoticed in so many evaluations once in two billion times


class MapUnzip(Unzip["_Cache"]):
    def __init__(self, source: Step, splitter: Splitter, buffer_size: int | None) -> None:
        most = sys.maxsize if buffer_size is None else max(buffer_size, _FEWEST_KEPT)
        super().__init__(splitter, most)
        self.source, self.is_seeded = source, source.has("runs_user_code") and len(self.columns) > 1
        self.epoch = shared_zeros(1)  # of all reads but those of a `Loader`, which has its own
        self.loader_epochs = shared_zeros(len(self.columns))

    def cache(self) -> "_Cache":
        return self.local.get(os.getpid()) or self.local.setdefault(os.getpid(), _Cache(self))

    def evaluate(self, epoch: int, item: Any) -> Sequence[Any]:
        get = self.source.get
        row = seeded(seed_from(epoch, item), get, item) if self.is_seeded else get(item)
        return self.splitter.split(row, item)

    def changing(self, epochs: Iterable[int], item: Any) -> set[int]:
        """The columns that are not always the same when a row is evaluated for these epochs."""
        found: set[int] = set()
        if self.is_seeded:
            rows = ([*map(_serialised, self.evaluate(epoch, item))] for epoch in epochs)
            for before, after in itertools.pairwise(rows):
                found.update(column for column in self.columns if before[column] != after[column])
                if len(found) == len(self.columns):
                    break
        return found


@dataclasses.dataclass(slots=True)
class _Row:
    values: Sequence[Any]
    unread: set[int]


class _Cache:
    """The recent rows of one process, by epoch and index."""

    def __init__(self, unzip: MapUnzip) -> None:
        self._unzip, self._lock = unzip, threading.RLock()
        self._most: Any = unzip.buffer_size
        self._waiting: OrderedDict[tuple[int, Any], _Row] = OrderedDict()  # for some column
        self._done: OrderedDict[tuple[int, Any], _Row] = OrderedDict()
        self._here: set[int] = set()  # the columns that this process reads
        self._noted: set[int] = set()  # those of which other processes have been told
        # The epoch in which a row was dropped that one column had read, and another had not.
        self._lost: dict[tuple[int, int], int] = {}
        self._unseeded: set[int] | None = None  # the columns that differ under one seed
        self._random: set[int] | None = None  # those that differ between epochs
        self.finished: set[int] = set()  # the columns that have been iterated to their end
        self.loader_epochs = unzip.loader_epochs.numpy()
        # A worker keeps a new epoch to itself.
        self._epoch, self._in_worker = unzip.epoch.numpy(), get_worker_info() is not None

    @property
    def epoch(self) -> int:
        return self._epoch.item()  # type: ignore[no-any-return]

    def set_epoch(self, epoch: int) -> None:
        self._epoch = self._epoch.copy() if self._in_worker else self._epoch
        self._epoch[0] = epoch
        self.finished.clear()

    def start(self, column: int) -> None:
        self._here.add(column)
        if column in self.finished and not self._in_worker:
            self.set_epoch(self.epoch + 1)

    def read(self, column: int, epoch: int, item: Any) -> Any:
        key = epoch, item
        with self._lock:
            if column not in self._noted:
                self._here.add(column)
                self._noted.add(column)
                self._unzip.note_reader(column, self._here)
            row = self._waiting.get(key) or self._admit(column, key)
            row.unread.discard(column)
            if not row.unread:
                self._retire(key)
            return row.values[column]

    def _admit(self, column: int, key: tuple[int, Any]) -> _Row:
        unzip, done = self._unzip, self._done.pop(key, None)
        if done is None and unzip.is_seeded:
            self._refuse_if_parted(column, *key)
        values = unzip.evaluate(*key) if done is None else done.values
        row = self._waiting[key] = _Row(values, set(unzip.columns))
        if len(self._waiting) > self._most:
            (epoch, _), old = self._waiting.popitem(last=False)
            pairs = itertools.product(set(unzip.columns) - old.unread, old.unread)
            self._lost.update(dict.fromkeys(pairs, epoch))
            self._here -= old.unread
            self._noted -= old.unread
        return row

    def _retire(self, key: tuple[int, Any]) -> None:
        row = self._waiting.pop(key)
        if self._unzip.is_seeded and (self._unseeded is None or len(self._unseeded) > 1):
            self._done[key] = row
            if len(self._done) > _KEPT_UNTESTED and len(self._unseeded_columns(*key)) < 2:
                self._done.clear()
            elif len(self._done) > self._most:
                self._done.popitem(last=False)

    def _unseeded_columns(self, epoch: int, item: Any) -> set[int]:
        if self._unseeded is None:
            self._unseeded = self._unzip.changing([epoch] * _TRIALS, item)
        return self._unseeded

    def _refuse_if_parted(self, column: int, epoch: int, item: Any) -> None:
        """Raise if another column has had other random values than a new evaluation would give."""
        unzip = self._unzip
        if self._unseeded is not None and column not in self._unseeded:
            return
        others = [one for (one, to), at in self._lost.items() if to == column and at == epoch]
        if len(self._here) < len(unzip.columns):
            others += unzip.read_elsewhere(column, self._here)
        for other in others:
            if {column, other} <= self._unseeded_columns(epoch, item):
                raise unzip.parted(column, other, _OWN_GENERATOR.format(self._most))

    def refuse_if_behind(self, column: int, item: Any) -> None:
        """Raise if the `Loader` of another random column has gone on to a later epoch."""
        epochs = self.loader_epochs.tolist()
        for other, epoch in enumerate(epochs):
            if epoch > epochs[column]:
                if self._random is None:
                    with self._lock:
                        self._random = self._unzip.changing(range(_TRIALS), item)
                if {column, other} <= self._random:
                    cause = _OTHER_EPOCHS.format(epochs[column], epoch)
                    raise self._unzip.parted(column, other, cause)


_OWN_GENERATOR = (
    "the source makes both with a generator of its own, and they are read in different processes "
    "or more than buffer_size={} rows apart"
)
_OTHER_EPOCHS = "both are random, and their loaders are in epochs {} and {}. Call set_epoch on both"


class MapColumn(Column, Order):
    unzip: MapUnzip

    def announce(self, number: int) -> None:
        super().announce(number)
        self.unzip.cache().set_epoch(number)

    def expect_reader(self, epoch: int | None = None) -> None:
        super().expect_reader(epoch)
        cache = self.unzip.cache()
        if epoch is None:
            cache.start(self.column)
        else:
            if epoch < cache.loader_epochs[self.column]:  # the others are about to go back too
                cache.loader_epochs[:] = 0
            cache.loader_epochs[self.column] = epoch

    def note_end(self) -> None:
        super().note_end()
        self.unzip.cache().finished.add(self.column)

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        return _Values(self, pass_)

    def value(self, item: Any) -> Any:
        cache = self.unzip.cache()
        return cache.read(self.column, cache.epoch, item)

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        return rows_until_end(self.get, position)


class _Values(ItemForItem):
    def __init__(self, step: MapColumn, pass_: Pass) -> None:
        super().__init__(step.source.index(pass_))
        self._step, self._number = step, pass_.number - pass_.peeks
        self._is_loader = pass_.is_seeded and pass_.is_ours

    @functools.cached_property
    def _epoch(self) -> int:
        """It is settled at the first read, so that a pass is not disturbed when it moves on."""
        return self._number if self._is_loader else self._step.unzip.cache().epoch

    def read(self, items: Items, part: str = "") -> Iterator[Any]:
        cache, column, epoch = self._step.unzip.cache(), self._step.column, self._epoch
        for item in as_ints(items):
            if self._is_loader:
                cache.refuse_if_behind(column, item)
            yield cache.read(column, epoch, item)

    def width(self, item: int, part: str) -> int:
        return 1  # half of a batch would be another evaluation


class _ByValue(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if not isinstance(obj, Tensor):
            return NotImplemented
        # A tensor's own pickle has its address in it.
        return tuple, ((obj.shape, host_words(obj.detach().cpu()).tobytes()),)


def _serialised(value: Any) -> bytes:
    """Bytes that are the same for equal values."""
    file = io.BytesIO()
    pickler = _ByValue(file, pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # or it would matter which equal parts are one object
    with contextlib.suppress(Exception):  # of what cannot be pickled, compare the part that can
        pickler.dump(value)
    return file.getvalue()

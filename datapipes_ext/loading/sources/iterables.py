"""`Iterable`: any iterable of the user's, as a source."""

import collections.abc
import contextlib
import copy
import functools
import importlib
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, get_worker_info

from ... import compat
from ...checks import known_length
from ..model.restarts import Position
from ..model.seeds import seeded
from ..model.shards import Shard
from ..model.step import Reader, Step
from . import fingerprints

SHARDED_TWICE = (
    "Sharding twice would lose rows: {} gives each worker and rank its own rows, and then "
    "sharding_filter takes a part of those. Remove sharding_filter, and wrap a dataset of your "
    "own with as_datapipe(dataset, sharded=True)."
)


class Iterable(Step):
    """With `sharded`, it gives each reader its own items by itself."""

    name = "iterable"
    runs_user_code = takes_seed = True

    def __init__(self, data: Any, *, sharded: bool) -> None:
        super().__init__()
        self.data, self.indexed = data, False
        self.shards = self.asks_for_shard = sharded
        self.shuffles = hasattr(data, "set_epoch") or _is_shuffled_loader(data)
        self.has_state = hasattr(data, "load_state_dict") and hasattr(data, "state_dict")
        if compat.is_hugging_face_stream(data) and compat.state_loses_rows(data):
            self.has_state = False
        self._was_read = self._had_rows = False

    @functools.cached_property
    def _digest(self) -> str:
        return fingerprints.of_data(self.data)

    def options(self) -> dict[str, Any]:
        # Rank 0's state serves all, though each may have other rows.
        data = {} if self.shards else {"data": self._digest}
        return {"sharded": self.shards, "rows": known_length(self.data), **data}

    def announce(self, number: int) -> None:
        if compat.is_hugging_face_stream(self.data) and get_worker_info() is not None:
            compat.keep_epoch_private(self.data)
        if hasattr(self.data, "set_epoch"):
            self.data.set_epoch(number)
        elif isinstance(self.data, DataLoader) and hasattr(self.data.dataset, "set_epoch"):
            self.data.dataset.set_epoch(number)

    def is_a_share(self, shard: Shard) -> bool:
        data = self.data
        if self.shards or not isinstance(data, DataLoader):
            return self.shards
        by_worker = compat.is_hugging_face_stream(data.dataset) and shard.workers > 1
        return by_worker or getattr(_sampler_of(data), "num_replicas", 1) > 1

    def stream_size(self, reader: Reader) -> int | None:
        return None if self.shards and reader.shard.total > 1 else known_length(self.data)

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        if position.get("ended"):  # many datasets rewind their state as they end
            return
        data, saved = self._share(reader.shard), position.get("state")
        if saved is not None:
            data.load_state_dict(copy.deepcopy(saved))
        if reader.pass_.is_seeded and not self.shards:
            # A source that shuffles itself as it starts must do so alike for all, and on resuming.
            seed = self.opening_seed(reader)
            with samplers_seeded([data], seed):
                rows = seeded(seed, self._open, data, saved is None)
        else:
            rows = self._open(data, saved is None)
        if saved is not None and compat.is_hugging_face_stream(data):
            data.load_state_dict({})  # or it would start there whenever this epoch is read again
        if self.has_state:  # which may be the very dict that it goes on changing
            position["state"] = lambda: copy.deepcopy(data.state_dict())
        else:
            position["holds"] = True
        if reader.first_rows is not None and saved is None:
            key, number = (self.token, reader.pass_.salts[self.token]), reader.pass_.number
            yield from fingerprints.noting_first(rows, reader.first_rows, key, number)
        yield from rows
        position.clear()
        position["ended"] = True

    def opening_seed(self, reader: Reader) -> int:
        return reader.pass_.seed_of(self)

    def _share(self, shard: Shard) -> Any:
        """Hugging Face's streams find their worker, but not their rank."""
        data = self.data
        if shard.ranks == 1 or not compat.is_hugging_face_stream(data) or compat.is_split(data):
            return data
        split_by_rank = importlib.import_module("datasets.distributed").split_dataset_by_node
        share = split_by_rank(data, shard.rank, shard.ranks)
        share.set_epoch(data.epoch)
        return share

    def _open(self, data: Any, from_start: bool) -> Iterator[Any]:
        """An iterator whose first row has been read."""
        if get_worker_info() is not None:
            refuse_if_reads_once(data)
        if self._was_read and _reads_once(data):
            raise _spent(data)
        self._was_read = True
        # A generator of our own, since asking its iterator for an iterator again may rewind it.
        rows = (row for row in data)
        first = list(itertools.islice(rows, 1))
        is_own_iterator = isinstance(data, collections.abc.Iterator)
        if self._had_rows and from_start and not first and is_own_iterator:
            raise _spent(data)
        self._had_rows |= bool(first)
        return itertools.chain(first, rows)

    def __repr__(self) -> str:
        marked = self.shards and not compat.is_hugging_face_stream(self.data)
        return f"as_datapipe({type(self.data).__name__}{', sharded=True' * marked})"


def refuse_shares(step: Step, shard: Shard) -> None:
    """Raise if what stands before a `sharding_filter` shards itself."""
    if any(each.is_a_share(shard) for each in step.walk()):
        raise RuntimeError(SHARDED_TWICE.format("the dataset"))


def _spent(data: Any) -> RuntimeError:
    return RuntimeError(
        f"This pipe wraps a {type(data).__name__}, which can be read only once. For more epochs, "
        "wrap a list, or an object whose __iter__ starts again."
    )


def _reads_once(data: Any) -> bool:
    """Whether it is a generator, a file or the like. One with its own `__iter__` may rewind."""
    package = type(data).__module__.partition(".")[0]
    if package == "tqdm":
        return _reads_once(data.iterable)
    if package == "tempfile":  # its files only wrap an iterator
        return True
    if isinstance(data, IterableDataset) or not isinstance(data, collections.abc.Iterator):
        return False
    start = type(data).__iter__
    return start is collections.abc.Iterator.__iter__ or not inspect.isfunction(start)


def refuse_if_reads_once(data: Any) -> None:
    if _reads_once(data):
        raise RuntimeError(
            f"A {type(data).__name__} cannot be read from workers: their copies would share one "
            "place in any file, and could not start again. Use num_workers=0, or wrap an object "
            "whose __iter__ opens the file or calls the generator."
        )


def _is_shuffled_loader(data: Any) -> bool:
    if not isinstance(data, DataLoader) or isinstance(data.dataset, IterableDataset):
        return False
    return not isinstance(_sampler_of(data), SequentialSampler)


def _sampler_of(loader: DataLoader[Any]) -> Any:
    batches = loader.batch_sampler
    return loader.sampler if batches is None else getattr(batches, "sampler", batches)


@contextlib.contextmanager
def samplers_seeded(sources: list[Any], seed: int) -> Iterator[None]:
    """Make each `DataLoader` that starts in this block shuffle by `seed`, and not by its past."""
    with contextlib.ExitStack() as stack:
        for data in sources:
            for generator in _generators(data):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed((seed + generator.initial_seed()) % 2**63)
        yield


def _generators(data: Any) -> list[torch.Generator]:
    """The generators by which a `DataLoader` shuffles."""
    if not isinstance(data, DataLoader):
        return []
    holders = data, _sampler_of(data)
    found = (getattr(holder, "generator", None) for holder in holders)
    return list({id(g): g for g in found if isinstance(g, torch.Generator)}.values())

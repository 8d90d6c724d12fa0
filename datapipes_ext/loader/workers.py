"""A loader's worker processes, which torch's `DataLoader` runs."""

import functools
import gc
import multiprocessing
import os
import pickle
import secrets
import shutil
import signal
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from .. import compat
from ..device import transport
from ..loading.model.seeds import seed_from
from ..loading.model.step import Step
from ..loading.runs.progress import run_of
from ..loading.runs.run import NotedBatch, Run, Start
from ..loading.sources.iterables import Iterable, refuse_if_reads_once
from .trainers import unchanged

_forks_workers: list[None] = []  # one entry for each loader that is starting its workers


def _freeze_inherited_objects() -> None:
    """Keep a new worker from collecting its parent's garbage, which may hold CUDA memory."""
    if _forks_workers:
        gc.freeze()
        _forks_workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_freeze_inherited_objects)


class _Share(IterableDataset[Any]):
    """A plain dataset around the pipe, so that torch applies no seeds or sharding of its own."""

    def __init__(self, step: Step, start: Start, given: Any) -> None:
        self.step, self.start, self.given = step, start, given
        # The arguments of `_at`, where persistent workers see them change.
        self.place = torch.zeros(3, dtype=torch.int64, device="cpu").share_memory_()

    def __iter__(self) -> Iterator[Any]:
        return self._parcels(_at(self.start, *self.place.tolist()))

    def _parcels(self, start: Start) -> Iterator[Any]:
        worker: Any = get_worker_info()
        try:
            for batch, note in run_of(self.step, start).read_noted(worker.id):
                parcel = transport.pack(batch)
                del batch
                yield parcel, note
        except Exception as error:
            yield _sendable(error), None


def _at(start: Start, epoch: int, peeks: int, position: int) -> Start:
    return start._replace(pass_=start.pass_._replace(number=epoch, peeks=peeks), position=position)


def _sendable(error: Exception) -> Exception:
    """The error itself, if pickle can carry it. Otherwise this raises it, for torch to rebuild."""
    try:
        copied: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        raise error from error.__cause__
    trace = "".join(traceback.format_exception(error))
    copied.add_note(f"It was raised in a worker, with this traceback:\n{trace}")
    return copied


def _start_worker(then: Callable[[int], None] | None, persistent: bool, number: int) -> None:
    if persistent:  # Ctrl-C reaches the whole process group, and they are to outlive it
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    worker: Any = get_worker_info()
    compat.show_dataset_to_worker(worker.dataset.given)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if then is not None:
        then(number)


def _end_with_parent() -> None:
    """A worker whose parent is killed would wait for good to write its batches to the pipe."""
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)


class Workers:
    """They belong to the process that starts them."""

    def __init__(self, step: Step, given: Any, **options: Any) -> None:
        for source in step.sources():
            if isinstance(source, Iterable):
                refuse_if_reads_once(source.data)
        self._step, self._given, self._options = step, given, options
        self._folder: tuple[int, str] | None = None
        self._loader: Any = None
        self._batches: Any = None  # the loader's iterator
        self._orders: Any = None  # all that the running workers were told when they started
        self._stop: Any = None  # ends them, once

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | dict.fromkeys(["_folder", "_loader", "_batches", "_orders", "_stop"])

    @property
    def folder(self) -> str:
        """Where this process and its workers share large plans. It is made if there are any."""
        if self._folder is None or self._folder[0] != os.getpid():
            path = os.path.join(tempfile.gettempdir(), f"datapipes_ext-{secrets.token_hex(8)}")
            self._folder = os.getpid(), path
            weakref.finalize(self, _remove, *self._folder)
        return self._folder[1]

    def _open(self, start: Start) -> Any:
        """The iterator of workers that have been told `start`. It keeps the old ones if it can."""
        orders = _at(start, 0, 0, 0), os.getpid()
        # A dataset's state may hold arrays, so restart points are not compared.
        is_same = start.restart is None and self._orders == orders and self._stop.alive
        if not (is_same and compat.workers_are_alive(self._batches)):
            if self._stop is not None:
                self._stop()
            options, is_same = dict(self._options), False
            first = options["worker_init_fn"], options["persistent_workers"]
            options["worker_init_fn"] = functools.partial(_start_worker, *first)
            self._loader = DataLoader(
                _Share(self._step, start, self._given),
                batch_size=None,
                collate_fn=unchanged,
                num_workers=start.shard.workers,
                generator=torch.Generator(),  # leaves the global generator alone
                **options,
            )
        pass_ = start.pass_
        place = pass_.number, pass_.peeks, start.position
        self._loader.dataset.place.copy_(torch.tensor(place, device="cpu"))
        self._loader.generator.manual_seed(seed_from(pass_.seed, pass_.number, start.shard.rank))
        _forks_workers.append(None)
        try:
            self._batches, self._orders = iter(self._loader), orders
        finally:
            _forks_workers.pop()
        if not is_same:
            # Also at exit, before multiprocessing pulls the queues from under the workers.
            self._stop = weakref.finalize(self, _stop, self._batches, os.getpid())
        return self._batches

    def read(self, run: Run) -> Generator[NotedBatch, None, None]:
        """This rank's batches, as parcels."""
        batches, stop = self._open(run.start), self._stop
        keep = self._options["persistent_workers"]
        try:
            for parcel, note in batches:
                if isinstance(parcel, Exception):
                    raise parcel
                yield parcel, note
                del parcel
        except GeneratorExit:
            raise
        except BaseException:
            keep = False  # they may be dead
            raise
        finally:
            if not keep:
                stop()
                self._batches = None if self._batches is batches else self._batches


def _stop(batches: Any, process: int) -> None:
    compat.stop_workers(batches, ours=process == os.getpid())


def _remove(process: int, folder: str) -> None:
    if process == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)

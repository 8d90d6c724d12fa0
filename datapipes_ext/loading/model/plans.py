"""Keeping the plan of a pass, which is made once for each rank and ahead of its use."""

import os
import shutil
import uuid
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import filelock
import numpy as np

from ...containers.dtypes import Array
from .seeds import seed_from

Arrays: TypeAlias = tuple[Array, ...]

WORTH_A_THREAD = 50_000  # fewer rows are planned in about a millisecond
WORTH_A_FILE = 500_000
_MOST_KEPT = 3


class Plans:
    """The plans of one step over so many `rows`. A plan is arrays, and runs no user code.

    Processes that give the same `folder` share a large plan. The first to need it writes it there,
    and all map it.
    """

    def __init__(self, rows: int) -> None:
        self._rows, self._name = rows, uuid.uuid4().hex
        self._latest: tuple[Hashable, Arrays] | None = None
        self._next: tuple[Hashable, int, Future[Arrays]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": None, "_next": None}

    def start(self, key: Hashable, make: Callable[[], Arrays], folder: str | None) -> None:
        """Begin a plan on a thread, so that no batch waits for it."""
        if self._rows >= WORTH_A_THREAD:
            thread = ThreadPoolExecutor(1, "datapipes_ext planner")
            self._next = key, os.getpid(), thread.submit(self._shared, key, make, folder)
            thread.shutdown(wait=False)

    def get(self, key: Hashable, make: Callable[[], Arrays], folder: str | None) -> Arrays:
        latest, begun = self._latest, self._next
        if latest is None or latest[0] != key:
            latest = self._latest = None  # so that the old plan is freed first
            if begun is not None and begun[:2] == (key, os.getpid()):  # a fork has no such thread
                latest, self._next = (key, begun[2].result()), None
            else:
                latest = key, self._shared(key, make, folder)
            self._latest = latest
        return latest[1]

    def _shared(self, key: Hashable, make: Callable[[], Arrays], folder: str | None) -> Arrays:
        if folder is None or self._rows < WORTH_A_FILE:
            return make()
        os.makedirs(folder, 0o700, exist_ok=True)
        path = Path(folder, f"{self._name}-{seed_from(key)}.plan")
        with filelock.FileLock(Path(folder, f"{self._name}.lock")):
            if not path.exists():
                # A process that still maps a removed file is not disturbed.
                older = sorted(path.parent.glob(f"{self._name}-*.plan"), key=os.path.getmtime)
                for old in older[: 1 - _MOST_KEPT]:
                    shutil.rmtree(old)
                _write(path, make())
            return tuple(np.asarray(np.load(file, "r")) for file in sorted(path.iterdir()))


def _write(path: Path, arrays: Arrays) -> None:
    unfinished = path.with_suffix(".part")
    unfinished.mkdir(exist_ok=True)
    for number, array in enumerate(arrays):
        np.save(unfinished / f"{number}.npy", array)
    unfinished.rename(path)

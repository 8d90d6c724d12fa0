"""Finding local files, mapping them, and telling the kernel how they will be read."""

import ctypes
import glob
import mmap
import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from ...containers.dtypes import Array
from ..parquet.finding import Paths

CAN_ADVISE = hasattr(mmap, "MADV_WILLNEED")
_HINT_BYTES = 128 << 10  # Linux may read no more than this for one hint

if CAN_ADVISE:
    _madvise = ctypes.CDLL(None).madvise
    _madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def local_files(paths: Paths, kind: str, in_folder: Callable[[str], Iterable[str]]) -> list[str]:
    """The files that `paths` names. `in_folder` gives the names that a folder stands for."""
    found: list[str] = []
    for entry in [paths] if isinstance(paths, str | os.PathLike) else paths:
        if "://" in os.fspath(entry):
            raise ValueError(f"Only a local file can be mapped, so download {entry} first.")
        path, before = os.path.abspath(os.path.expanduser(entry)), len(found)
        for match in [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True)):
            if not os.path.isdir(match):
                found.append(match)
            elif "**" not in path:  # which matches the files in the folder too
                found += [os.path.join(match, name) for name in in_folder(match)]
        if len(found) == before:
            raise FileNotFoundError(f"No {kind} file is at {path}.")
    if not found:
        raise ValueError(f"Expected at least one {kind} file, got an empty list.")
    return found


def names_ending(folder: str, *suffixes: str) -> list[str]:
    names = sorted(os.listdir(folder))
    return [name for name in names if name.endswith(suffixes) and not name.startswith(("_", "."))]


class MappedFile:
    """A read-only file in memory. It holds no descriptor, and pickles as its path."""

    def __init__(self, path: str, stamp: tuple[int, int] | None = None) -> None:
        with pa.memory_map(path) as file:
            self.path, self.stamp = path, _stamp(os.fstat(file.fileno()))
            # pyarrow has the kernel fetch what is asked for, and one byte keeps the whole map.
            first = file.read_buffer(1)
            self.buffer = pa.foreign_buffer(first.address, file.size(), first)
        if stamp not in (None, self.stamp):
            raise self._changed()
        self.bytes: Array = np.frombuffer(self.buffer, np.uint8)
        self._expects_scan = True
        self.expect(scan=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedFile, (self.path, self.stamp)

    def check_unchanged(self) -> None:
        if _stamp(os.stat(self.path)) != self.stamp:
            raise self._changed()

    def _changed(self) -> ValueError:
        return ValueError(
            f"{self.path} has changed since the table was opened, so rows would be lost or "
            "repeated. Write new data to new files, or open the table again."
        )

    def expect(self, *, scan: bool) -> None:
        """Say whether the kernel should read the neighbours of a missing page too.

        That speeds up a scan, but makes a shuffled epoch read hundreds of times what it needs.
        """
        if CAN_ADVISE and scan != self._expects_scan:
            self._expects_scan = scan
            advice = mmap.MADV_NORMAL if scan else mmap.MADV_RANDOM
            _madvise(self.buffer.address, self.buffer.size, advice)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def will_need(starts: Array, stops: Array) -> None:
    """Have the kernel start to read the memory between each pair of addresses."""
    order = np.flatnonzero(stops > starts)
    order = order[np.argsort(starts[order])]
    starts, stops = starts[order] & -mmap.PAGESIZE, np.maximum.accumulate(stops[order])
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    merged = np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:])
    for start, stop in zip(*(each.tolist() for each in merged), strict=True):
        for address in range(start, stop, _HINT_BYTES):
            _madvise(address, min(stop - address, _HINT_BYTES), mmap.MADV_WILLNEED)

"""Filesystems on which every request waits, so that requests are best made side by side."""

import collections
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import pyarrow.fs as fs

Item = TypeVar("Item")
Result = TypeVar("Result")
MOST_REQUESTS = 32


def base_of(filesystem: Any) -> Any:
    """The pyarrow or fsspec filesystem that does the work."""
    if isinstance(filesystem, fs.SubTreeFileSystem):
        return base_of(filesystem.base_fs)
    handler = getattr(filesystem, "handler", None)
    return handler.fs if isinstance(handler, fs.FSSpecHandler) else filesystem


def is_remote(filesystem: Any) -> bool:
    base = base_of(filesystem)
    return not (isinstance(base, fs.LocalFileSystem) or getattr(base, "local_file", False))


def side_by_side(
    function: Callable[[Item], Result], items: Iterable[Item], waits: bool
) -> Iterator[Result]:
    """As `map` does, but on threads if `function` waits for requests. Few results pile up."""
    if not waits:
        yield from map(function, items)
        return
    # A pool that outlived the call would not survive the fork of a worker.
    with ThreadPoolExecutor(MOST_REQUESTS) as pool:
        pending: collections.deque[Future[Result]] = collections.deque()
        for item in items:
            if len(pending) == MOST_REQUESTS:
                yield pending.popleft().result()
            pending.append(pool.submit(function, item))
        while pending:
            yield pending.popleft().result()

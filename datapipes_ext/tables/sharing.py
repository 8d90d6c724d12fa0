"""Handing large buffers to spawned workers by mapping them, where pickle would copy them."""

import itertools
import mmap
import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from multiprocessing import context, reduction
from typing import Any

from .mapped.files import MappedFile


def is_spawning() -> bool:
    """Whether pickle is being called to start a process that can inherit a file."""
    return os.name == "posix" and context.get_spawning_popen() is not None


class Storage:
    """The columns that a table and its views have in common, so that workers map them once.

    Columns that lie in files already have a `recipe`: a function that gives a store of them, and
    its arguments. A spawned worker follows that instead, and so does any pickle if the table
    mapped those `files` itself.
    """

    def __init__(
        self,
        columns: dict[Any, Any],
        recipe: tuple[Callable[..., Any], Any] | None = None,
        files: Sequence[MappedFile] = (),
    ) -> None:
        self._columns, self.recipe, self.files = columns, recipe, files
        self._process = os.getpid()
        self._shared: Shared | None = None

    @property
    def columns(self) -> dict[Any, Any]:
        # A forked worker inherits the maps, and would die on touching a file that was cut short.
        if self.files and self._process != os.getpid():
            for file in self.files:
                file.check_unchanged()
            self._process = os.getpid()
        return self._columns

    def __reduce__(self) -> tuple[Any, ...]:
        if self.recipe is not None and (self.files or is_spawning()):
            return _follow, self.recipe
        if not is_spawning():
            return Storage, (self._columns,)
        if self._shared is None:
            self._shared = Shared(self._columns)
            self._columns = self._shared.load()  # frees this process's own copy
        return Storage, (self._shared,)


def _follow(make_store: Callable[..., Any], arguments: Any) -> Any:
    return make_store(*arguments).storage


class Shared:
    """A value whose buffers lie in a nameless file, which goes when its last user does."""

    def __init__(self, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        self._skeleton = pickle.dumps(value, 5, buffer_callback=buffers.append)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._spans = []
        for buffer in itertools.chain(buffers, [pickle.PickleBuffer(b"never empty")]):
            start = self._file.seek(-self._file.tell() % 64, os.SEEK_CUR)
            self._spans.append((start, start + self._file.write(buffer.raw())))
        self._file.flush()

    def load(self) -> Any:
        return _load(self._file.fileno(), self._skeleton, self._spans)

    def __reduce__(self) -> tuple[Any, ...]:
        """In a process that is being spawned, this unpickles as the value."""
        return _load_inherited, (reduction.DupFd(self._file.fileno()), self._skeleton, self._spans)

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()


def _load(descriptor: int, skeleton: bytes, spans: list[tuple[int, int]]) -> Any:
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
    return pickle.loads(skeleton, buffers=[memory[start:stop] for start, stop in spans])


def _load_inherited(inherited: Any, skeleton: bytes, spans: list[tuple[int, int]]) -> Any:
    return _load(inherited.detach(), skeleton, spans)

"""Local files behind a filesystem on which every request waits, as those to a cloud store do."""

import dataclasses
import os
import threading
import time

from fsspec.spec import AbstractBufferedFile, AbstractFileSystem


@dataclasses.dataclass
class Log:
    reads: list[int] = dataclasses.field(default_factory=list)  # the bytes of each
    most_at_once: int = 0


class SlowFileSystem(AbstractFileSystem):
    """A listing, a look at a file's size, and a read are one request each."""

    root_marker = "/"

    def __init__(self, seconds):
        super().__init__()
        self.seconds, self.log, self._waiting = seconds, Log(), set()

    def _wait(self):
        self._waiting.add(threading.get_ident())
        self.log.most_at_once = max(self.log.most_at_once, len(self._waiting))
        time.sleep(self.seconds)
        self._waiting.remove(threading.get_ident())

    def info(self, path, **options):
        self._wait()
        return _describe(path)

    def ls(self, path, detail=True, **options):
        self._wait()
        paths = [os.path.join(path, name) for name in os.listdir(path)]
        return [*map(_describe, paths)] if detail else paths

    def cat_file(self, path, start=None, end=None, **options):
        self._wait()
        self.log.reads.append(end - start)
        with open(path, "rb") as file:
            return os.pread(file.fileno(), end - start, start)

    def _open(self, path, mode="rb", **options):
        return AbstractBufferedFile(self, path, mode, cache_type="none")


def _describe(path):
    status, kind = os.stat(path), "directory" if os.path.isdir(path) else "file"
    return {"name": path, "size": status.st_size, "type": kind, "mtime": status.st_mtime}

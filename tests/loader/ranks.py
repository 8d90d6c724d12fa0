"""Playing one rank after another in this process."""

import contextlib
import io
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401, it registers the backend

from datapipes_ext.device import transport
from datapipes_ext.loader.workers import Workers
from datapipes_ext.loading.runs.progress import run_of


@contextlib.contextmanager
def as_rank(rank, world_size):
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def workers_in_this_process():
    """Real workers take too long to start for many cases."""

    def read(self, run):
        workers = range(run.shard.workers)
        readers = [run_of(self._step, run.start).read_noted(worker) for worker in workers]
        for turn in itertools.zip_longest(*readers):
            yield from ((transport.pack(own[0]), own[1]) for own in turn if own is not None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workers, "read", read)
        yield


def stored(state, most=4000):
    """`state` after a trip through a checkpoint, which takes only plain values."""
    file = io.BytesIO()
    torch.save(state, file)
    assert file.tell() < most
    return torch.load(io.BytesIO(file.getvalue()))

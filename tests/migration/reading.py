"""Reading as several ranks would, in one process, and listing the rows that come."""

import contextlib
import itertools
import json
from collections.abc import Mapping
from typing import NamedTuple

import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401, it registers the backend


class Run(NamedTuple):
    ranks: int = 1
    workers: int = 0
    even: bool | None = None
    steps: int | None = None  # None reads to the end of the epoch


@contextlib.contextmanager
def as_rank(rank, ranks):
    if ranks == 1:
        yield
        return
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def rows_in(item):
    """The numbers of the rows or tokens in an item. A pair from `zip` makes one number."""
    if isinstance(item, tuple):
        pairs = itertools.zip_longest(*map(rows_in, item), fillvalue=999)
        return [right * 10_000 + left for left, right in pairs]
    if isinstance(item, Mapping):
        return rows_in(item["input_ids" if "input_ids" in item else "id"])
    item = item.tolist() if hasattr(item, "tolist") else item
    return [item] if isinstance(item, int) else [row for part in item for row in rows_in(part)]


def read(make, state, run):
    """The rows of each rank's batches after `state`, and the first rank's state after those."""
    batches = []
    for rank in reversed(range(run.ranks)):
        with as_rank(rank, run.ranks):
            reader = make(run.workers, run.even)
            reader.load_state_dict(state)
            batches.insert(0, [*map(rows_in, itertools.islice(reader, run.steps))])
            after = reader.state_dict()
    return batches, json.loads(json.dumps(after))


def read_runs(make, state, runs):
    """All rows, sorted, when each run goes on from the state of the one before."""
    found = []
    for run in runs:
        batches, state = read(make, state, run)
        found += rows_in(batches)
        if len(batches[0]) != run.steps:  # the epoch has ended
            break
    return sorted(found)


def spell(rows):
    """Numbers in few characters, as in "0-3 7 7"."""
    runs = itertools.groupby(enumerate(sorted(rows)), lambda pair: pair[1] - pair[0])
    runs = [[row for _, row in run] for _, run in runs]
    return " ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def spelt(text):
    bounds = ([*map(int, word.split("-"))] for word in text.split())
    return [row for ends in bounds for row in range(ends[0], ends[-1] + 1)]


def by_source(rows):
    sources = {}
    for row in rows:
        sources.setdefault(row // 1000, []).append(row)
    return sources

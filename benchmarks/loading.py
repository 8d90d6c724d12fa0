"""Loader with steps of the user's, and over long runs."""

import contextlib
import itertools
import statistics
import time
import tracemalloc
from functools import partial

import numpy as np
import pyarrow as pa
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401, it registers the backend
from torch.utils.data import DataLoader, IterableDataset

import datapipes_ext as dx

from .harness import Case, Figure, Peer


def first_batch(make, state):
    loader = dx.Loader(make())
    loader.load_state_dict(state)
    return next(iter(loader))


def shift(row):
    return {"ids": row["ids"][1:], "label": row["label"]}


class Shifted:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return shift(self.rows[index])


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def steps_of_the_users():
    rows = [{"ids": list(range(2 + row * 7 % 60)), "label": row % 2} for row in range(3200)]
    stock = DataLoader(Shifted(rows), 16, collate_fn=dx.PadNested())
    source, stream = dx.as_datapipe(rows), dx.as_datapipe(Stream(rows))
    for name, pipe in {
        "a map of rows, then batch": source.map(shift).batch(16).pad_nested(),
        "a map of rows, then sample_batches": source.map(shift).sample_batches(16).pad_nested(),
        "a map of a stream": stream.map(shift).batch(16).pad_nested(),
        "a dataset of the user's": dx.as_datapipe(Shifted(rows)).batch(16).pad_nested(),
    }.items():
        peer = Peer("DataLoader", partial(list, stock), 0.7)
        yield Case(f"no workers, batches of 16, {name}", partial(list, dx.Loader(pipe)), [peer])
    table = dx.Table.from_rows(rows)
    stock = DataLoader(table, 16, collate_fn=lambda batch: dict(dx.pad_nested(batch)))
    ours = dx.Loader(table.sample_batches(16).pad_nested().map(dict))
    peer = Peer("DataLoader", partial(list, stock), 0.7)
    yield Case("no workers, batches of 16, a map of batches", partial(list, ours), [peer])
    batches = table.sample_batches(256)
    peer = Peer(".pad_nested()", partial(list, dx.Loader(batches.pad_nested())), 0.9)
    ours = dx.Loader(batches.map(dx.PadNested()))
    yield Case(".map(PadNested()) on a table's batches", partial(list, ours), [peer])


def shuffled_rows():
    rows = [{"ids": list(range(2 + row * 7 % 60)), "label": row % 2} for row in range(20_000)]
    source = dx.as_datapipe(rows)
    planned = dx.Loader(source.sample_batches(64, shuffle=True).pad_nested())
    peer = Peer("sample_batches", partial(list, planned), 0.9)
    ours = dx.Loader(source.shuffle().batch(64).pad_nested())
    yield Case("shuffle().batch(64) of Python rows, padded", partial(list, ours), [peer], len)


def state_of_eight_ranks(make, steps):
    with playing(0, 8):
        loader = dx.Loader(make())
        loader.load_state_dict(loader.state_dict() | {"position": steps})
        return loader.state_dict()


@contextlib.contextmanager
def playing(rank, ranks):
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=dist.HashStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def slowest_rank(name, pipe, cost):
    """A step takes as long as its slowest rank."""
    costs = []
    for rank in range(8):
        with playing(rank, 8):
            costs.append([cost(batch["input_ids"]) for batch in dx.Loader(pipe)])
    ratio = np.max(costs, 0).sum() / np.mean(costs, 0).sum()
    return Figure(
        f"the slowest of 8 ranks over the mean, {name}", f"{ratio:.3f}", "1.05", ratio <= 1.05
    )


def attention_cost(tokens):
    lengths = tokens.merge(0).lengths().double()
    return float((24576 * lengths + lengths**2).sum())


def balance():
    lengths = np.random.default_rng(0).lognormal(6.5, 1.3, 100_000).astype(int).clip(1, 32768)
    table = table_of(lengths)
    by = table.sample_batches(16, by="input_ids", shuffle=True)
    yield slowest_rank("by size", by, lambda tokens: np.prod(tokens.shape))
    packed = table.pack_sequences(32768, shuffle=True, balance=True)
    yield slowest_rank("packed rows of 32k tokens", packed, attention_cost)


def table_of(lengths):
    offsets = np.append(0, lengths.cumsum())
    ids = pa.LargeListArray.from_arrays(offsets, np.ones(offsets[-1], np.int8))
    return dx.Table.from_arrow({"input_ids": ids})


def plan_memory(name, table, make):
    """What stays in memory once the first batch has been made."""
    tracemalloc.start()
    batches = iter(dx.Loader(make()))
    next(batches)
    each = tracemalloc.get_traced_memory()[0] / len(table)
    tracemalloc.stop()
    return Figure(f"the memory of the plan, {name}", f"{each:.1f} bytes a row", "16", each <= 16.5)


def gap_between_cycles(name, pipe):
    """The longest wait where a cycle ends, for a consumer that takes 5 ms for each batch."""
    steps = len(pipe)
    loader = dx.Loader(pipe.cycle(), num_workers=2)
    loader.load_state_dict(loader.state_dict() | {"position": steps - 60})
    times = []
    for _ in itertools.islice(loader, 80):
        time.sleep(0.005)
        times.append(time.perf_counter())
    gaps = [after - before for before, after in itertools.pairwise(times)]
    batches = max(gaps[55:]) / statistics.median(gaps)
    return Figure(f"the gap between cycles, {name}", f"{batches:.1f} batches", "a few", batches < 5)


def long_runs():
    table = table_of(np.random.default_rng(0).integers(1, 40, 1_000_000))
    pipes = {
        "a million rows": lambda: table.sample_batches(64, shuffle=True),
        "a million rows by size": lambda: table.sample_batches(
            max_cells=2048, by="input_ids", shuffle=True
        ),
        "a million rows, packed": lambda: table.pack_sequences(512, 4, shuffle=True),
        "a million rows, shuffled and batched": lambda: dx.as_datapipe(table).shuffle().batch(64),
        "a mix of a million rows, wrapped": lambda: dx.mix(
            {name: table.pack_sequences(512, overflow="wrap", shuffle=True) for name in "ab"}
        ).batch(4),
    }
    for name, make in pipes.items():
        start = dx.Loader(make()).state_dict()
        late = start | {"position": len(make()) * 9 // 10}
        moved = state_of_eight_ranks(make, late["position"] // 8)
        peer = Peer("starting an epoch", partial(first_batch, make, start), 0.9, agrees=False)
        for how, state in {"": late, ", from 8 ranks to 1": moved}.items():
            resume = partial(first_batch, make, state)
            yield Case(f"resuming at 90% of {name}{how}", resume, [peer], rounds=3)
        yield gap_between_cycles(name, make())
        yield plan_memory(name, table, make)


def cases():
    yield from steps_of_the_users()
    yield from shuffled_rows()
    yield from long_runs()
    yield from balance()

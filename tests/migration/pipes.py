"""The pipes that the stored states were saved from. They must build on the release too.

Rows and tokens carry their own numbers, and each source has a thousand numbers to itself.
"""

import functools
import random
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import datapipes_ext as dx

STORED = Path(__file__).parents[1] / "stored"


def rows(count=41, first=0):
    return [{"id": n, "items": [n] * (n % 4)} for n in range(first, first + count)]


def documents(count=40, first=0, longest=6):
    tokens = iter(range(first, first + 1000))
    sizes = (n * n // 3 % (longest + 1) for n in range(count))
    return [{"input_ids": [next(tokens) for _ in range(size)]} for size in sizes]


def chats():
    """Some long ones have no label before their fifth token. They are in chats.parquet too."""
    return [
        row | {"loss_mask": [int(at >= n % 6) for at in range(len(row["input_ids"]))]}
        for n, row in enumerate(documents(60, longest=10))
    ]


def truncated(source, **options):
    return source.pack_sequences(4, overflow="truncate", shuffle=True, **options)


def dataset(count=41, first=0):
    return dx.as_datapipe(rows(count, first))


@functools.cache
def table(count=41, first=0):
    return dx.Table.from_rows(rows(count, first))


@functools.cache
def corpus(count=40, first=0, longest=6):
    return dx.Table.from_rows(documents(count, first, longest))


def parquet(batch_size=4, buffer_bytes=400, **options):
    return dx.read_parquet(STORED / "parquet", batch_size, buffer_bytes=buffer_bytes, **options)


def parquet_corpus(**options):
    return dx.read_parquet(STORED / "documents.parquet", 2, buffer_bytes=700, **options)


class Stream:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)

    def __len__(self):
        return len(self.items)


class Unsized:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Resumable(Stream):
    """Rewinds its state as it ends, as many do."""

    start = done = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for row in range(start, len(self.items)):
            self.done = row + 1
            yield self.items[row]
        self.done = 0

    def state_dict(self):
        return {"next_row": self.done}

    def load_state_dict(self, state):
        self.start = state["next_row"]


class SelfShuffling(Stream):
    def __iter__(self):
        return iter(random.sample(self.items, len(self.items)))


class ShufflingByEpoch(Stream):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(self.items, len(self.items)))


class SelfSharding(Unsized):
    def __iter__(self):
        ranks, worker = torch.distributed, torch.utils.data.get_worker_info()
        items = self.items
        if ranks.is_initialized():
            items = items[ranks.get_rank() :: ranks.get_world_size()]
        return iter(items[worker.id :: worker.num_workers] if worker else items)


def stream(kind=Stream, count=41, first=0):
    return dx.as_datapipe(kind(rows(count, first)))


def keep(row):
    return True


def most(row):
    return row["id"] % 5 != 2


def by_chance(row):
    return random.random() + np.random.random() + torch.rand(()).item() < 2


def is_even(batch):
    return sum(batch["id"].tolist()) % 2 == 0


def items_in(row):
    return len(row["items"])


def shuffled(count=41, first=0, size=3):
    return table(count, first).sample_batches(size, shuffle=True)


def packed(count=40, first=0, **options):
    return corpus(count, first).pack_sequences(8, 2, shuffle=True, **options)


def overflowing(overflow, **options):
    return corpus(longest=12).pack_sequences(8, 2, overflow=overflow, **options)


def tables():
    return [table(30), table(9, 1000)]


def batch_pipes():
    return [shuffled(30), shuffled(12, 1000)]


PIPES = {
    # Tables
    "table": lambda: table().sample_batches(3),
    "table, shuffled": lambda: table().sample_batches(3, shuffle=True, seed=5).pad_nested(),
    "table, single rows": lambda: shuffled(size=1),
    "table, drop_last": lambda: table().sample_batches(3, shuffle=True, drop_last=True),
    "table, by": lambda: table().sample_batches(3, by="items"),
    "table, by, shuffled": lambda: table().sample_batches(3, by="items", shuffle=True),
    "table, by, drop_last": lambda: table().sample_batches(
        3, by="items", shuffle=True, drop_last=True
    ),
    "table, max_cells": lambda: table().sample_batches(max_cells=6),
    "table, max_cells, shuffled": lambda: table().sample_batches(4, max_cells=6, shuffle=True),
    "table, max_cells, by, padded": lambda: (
        table().sample_batches(max_cells=8, by="items", shuffle=True).pad_nested(multiple_of=2)
    ),
    "view": lambda: table(60).split([0.7, 0.3])[0].sample_batches(3, shuffle=True),
    "subset": lambda: dx.as_datapipe(Subset(table(60), range(7, 50))).sample_batches(3),
    # Map-style datasets
    "dataset": dataset,
    "dataset, batch": lambda: dataset().map(dict).batch(3).pad_nested(),
    "dataset, batch, drop_last": lambda: dataset().batch(3, drop_last=True),
    "dataset, batch, batch": lambda: dataset().batch(2).batch(2),
    "dataset, shuffle": lambda: dataset().shuffle(),
    "dataset, shuffle, indices": lambda: dataset().shuffle(indices=range(5, 41)).batch(2),
    "dataset, batch, shuffle": lambda: dataset().batch(3).shuffle(),
    "dataset, shuffle, batch": lambda: dataset().shuffle().batch(3),
    "dataset, shuffle, batch, drop_last": lambda: dataset().shuffle().batch(3, drop_last=True),
    "dataset, sharding_filter, batch": lambda: dataset().sharding_filter().map(dict).batch(3),
    "dataset, planned": lambda: dataset().map(dict).sample_batches(3, shuffle=True),
    "dataset, planned by": lambda: dataset().sample_batches(max_cells=6, by=items_in, shuffle=True),
    "datasets, zip": lambda: dataset().zip(dataset(45, 1000)).batch(3),
    "datasets, concat": lambda: dataset(20).concat(dataset(21, 1000)).shuffle().batch(3),
    "batches, batch": lambda: shuffled(size=2).batch(2),
    "torch's map-style": lambda: SequenceWrapper(rows()).batch(3),
    # Packing
    "packed": lambda: corpus().pack_sequences(8, 2),
    "packed, shuffled": packed,
    "packed, single rows": lambda: corpus().pack_sequences(8, shuffle=True, seed=2),
    "packed, drop_last": lambda: packed(drop_last=True),
    "packed, split": lambda: overflowing("split", shuffle=True),
    "packed, truncate": lambda: overflowing("truncate", shuffle=True),
    "packed chats": lambda: truncated(dx.Table.from_rows(chats())),
    "packed chats, Parquet": lambda: truncated(
        dx.read_parquet(STORED / "chats.parquet", 2, buffer_bytes=2000)
    ),
    "packed chats, pools": lambda: truncated(dx.as_datapipe(chats()), pool=7),
    "packed, drop": lambda: overflowing("drop", shuffle=True),
    "packed, wrap": lambda: overflowing("wrap"),
    "packed, wrap, shuffled": lambda: overflowing("wrap", shuffle=True),
    "packed dataset": lambda: dx.as_datapipe(documents()).pack_sequences(8, 2, shuffle=True),
    "packed Parquet": lambda: parquet_corpus().pack_sequences(8, 2, overflow="split"),
    "packed Parquet, shuffled": lambda: parquet_corpus(shuffle=True).pack_sequences(12, 2),
    "packed Parquet, wrap": lambda: parquet_corpus().pack_sequences(
        8, 2, overflow="wrap", shuffle=True
    ),
    "packed in pools": lambda: dx.as_datapipe(documents(60)).pack_sequences(
        8, shuffle=True, pool=7
    ),
    "packed in pools, wrap": lambda: (
        dx.as_datapipe(Stream(documents(60)))
        .sharding_filter()
        .pack_sequences(8, overflow="wrap", shuffle=True, pool=7)
    ),
    "packed in pools, stateful": lambda: (
        dx.as_datapipe(Resumable(documents(60))).sharding_filter().pack_sequences(8, pool=7)
    ),
    "packed in pools, Parquet": lambda: parquet_corpus(shuffle=True).pack_sequences(12, pool=7),
    # Parquet
    "Parquet": parquet,
    "Parquet, shuffled": lambda: parquet(shuffle=True, seed=5),
    "Parquet, one window": lambda: parquet(5, 1 << 20, shuffle=True),
    "Parquet, drop_last": lambda: parquet(shuffle=True, drop_last=True),
    "Parquet, filter": lambda: parquet(3, shuffle=True).filter(is_even),
    "Parquet, batch": lambda: parquet(shuffle=True).batch(2),
    # Mixes
    "mixed tables": lambda: dx.mix(tables(), [2, 1]).sample_batches(3, shuffle=True),
    "mixed tables, first": lambda: dx.mix(tables(), [2, 1], stop="first").sample_batches(2),
    "mixed tables, packed": lambda: dx.mix([corpus(), corpus(9, 1000)], [3, 1]).pack_sequences(
        8, 2, shuffle=True
    ),
    "mixed datasets": lambda: dx.mix([rows(30), rows(9, 1000)], [2, 1], seed=4).shuffle().batch(3),
    "mixed pipes": lambda: dx.mix(batch_pipes()),
    "mixed pipes, all": lambda: dx.mix(batch_pipes(), [3, 2], seed=4),
    "mixed pipes, first": lambda: dx.mix(batch_pipes(), [2, 1], stop="first"),
    "mixed packed pipes": lambda: dx.mix([packed(), packed(15, 1000)], [1, 1]),
    "mixed Parquet": lambda: dx.mix(
        [parquet(shuffle=True), table(20, 1000).select(["id"]).sample_batches(4)], [3, 1]
    ),
    "mixed mixes": lambda: dx.mix([dx.mix(batch_pipes()), shuffled(9, 2000)], [3, 1]),
    "mixed streams": lambda: dx.mix([stream(count=30), stream(Stream, 12, 1000)]).batch(3),
    "mixed streams, all": lambda: dx.mix([stream(Unsized, 30), rows(9, 1000)], [2, 1]).batch(3),
    "mixed streams, stateful": lambda: dx.mix(
        [stream(Resumable, 30), dataset(18, 1000).shuffle()], [2, 1], stop="first"
    ).batch(2),
    # Cycles, limits, zips and concats
    "cycle": lambda: shuffled(13).cycle(3),
    "cycle, packed": lambda: packed(15).cycle(3),
    "cycle, Parquet": lambda: parquet(20, shuffle=True).cycle(3),
    "cycle, mixed pipes": lambda: dx.mix([shuffled(9), shuffled(6, 1000)], [1, 1]).cycle(3),
    "cycle, batch": lambda: dataset(13).shuffle().cycle(3).batch(3),
    "batch, cycle": lambda: dataset(13).shuffle().batch(3).cycle(3),
    "cycle, filter": lambda: dataset(17).shuffle().filter(most).batch(3).cycle(3),
    "cycle, stateful": lambda: stream(Resumable, 13).sharding_filter().batch(3).cycle(3),
    "header": lambda: shuffled(90).header(9),
    "header, Parquet": lambda: parquet(2, shuffle=True).header(9),
    "header, batch": lambda: dataset(90).shuffle().header(20).batch(2),
    "header, stream": lambda: stream(Unsized, 90).sharding_filter().batch(2).header(9),
    "zip": lambda: shuffled().zip(shuffled(first=1000)),
    "zip, unequal": lambda: shuffled().zip(shuffled(35, 1000, 2)),
    "zip, Parquet": lambda: table(101, 1000).sample_batches(4).zip(parquet()),
    "zip, stream": lambda: table().sample_batches(3).zip(stream().sharding_filter().batch(3)),
    "concat": lambda: shuffled(14).concat(dataset(10, 1000).batch(3), shuffled(20, 2000)),
    "concat, Parquet": lambda: shuffled(8, 1000).concat(parquet(8, shuffle=True)),
    "concat, stream": lambda: shuffled(14).concat(stream(first=1000).sharding_filter().batch(3)),
    # Streams
    "stream": lambda: stream().sharding_filter().batch(3),
    "stream, shuffle": lambda: stream().shuffle(buffer_size=5).sharding_filter().batch(3),
    "stream, no length": lambda: stream(Unsized).sharding_filter().shuffle(buffer_size=5).batch(3),
    "stream, stateful": lambda: stream(Resumable).sharding_filter().filter(most).batch(3),
    "stream, shuffles itself": lambda: stream(SelfShuffling).sharding_filter().batch(3),
    "stream, set_epoch": lambda: stream(ShufflingByEpoch).sharding_filter().batch(3),
    "stream, shards itself": lambda: dx.as_datapipe(SelfSharding(rows()), sharded=True).batch(3),
    "stream, bucket": lambda: stream().sharding_filter().bucket_by_size(3, pool=6),
    "stream, DataLoader": lambda: dx.as_datapipe(
        DataLoader(rows(), 3, shuffle=True, collate_fn=list)
    ).sharding_filter(),
    "torch's stream": lambda: dx.as_datapipe(
        IterableWrapper(rows()).shuffle(buffer_size=5).sharding_filter().batch(3)
    ),
    "filter": lambda: dataset().shuffle().filter(most).batch(3),
    "filter, sharding_filter": lambda: dataset().shuffle().filter(most).sharding_filter().batch(3),
    "filter by chance": lambda: dataset().shuffle().filter(by_chance).batch(3),
    "filter by chance, stream": lambda: stream().filter(by_chance).sharding_filter().batch(3),
    "unbatch": lambda: shuffled(size=2).unbatch().batch(3),
    "bucket": lambda: dataset().shuffle().bucket_by_size(max_cells=6, pool=9),
    "batches, shuffle": lambda: shuffled().shuffle(buffer_size=4),
}

# Pipes without end, each with a pipe that gives one pass over its sources.
ENDLESS = {
    "endless": (lambda: shuffled(13).cycle(), lambda: shuffled(13)),
    "endless, header": (lambda: shuffled(13).cycle().header(500), lambda: shuffled(13)),
    "endless, wrap": (
        lambda: packed(15, overflow="wrap").cycle(),
        lambda: packed(15, overflow="wrap"),
    ),
    "endless, Parquet": (lambda: parquet(20, shuffle=True).cycle(), parquet),
    "endless, batch": (lambda: dataset(13).shuffle().cycle().batch(3), lambda: dataset(13)),
    "endless, mixed pipes": (lambda: dx.mix(batch_pipes()).cycle(), PIPES["mixed pipes"]),
    "endless, mixed cycles": (
        lambda: dx.mix([pipe.cycle() for pipe in batch_pipes()], [1, 1]),
        PIPES["mixed pipes"],
    ),
}

# These keep a state of their own, with no loader.
PLANNERS = {
    "BatchPlanner": {"batch_size": 3, "shuffle": True},
    "BatchPlanner, by": {"max_cells": 6, "by": items_in, "shuffle": True, "seed": 1},
}
OWN = ["table, shuffled", "packed, wrap, shuffled", "Parquet, shuffled", "mixed pipes, all"]
OWN += ["cycle", "stream", "stream, bucket", "packed in pools"]


def reader(name, workers=0, even=None):
    """The loader, planner or pipe that gives the batches and keeps the state."""
    if name in PLANNERS:
        return dx.BatchPlanner(rows(), even=even, **PLANNERS[name])
    if name.startswith("own "):
        return PIPES[name.removeprefix("own ")]()
    pipe = ENDLESS[name][0]() if name in ENDLESS else PIPES[name]()
    return dx.Loader(pipe, num_workers=workers, even=even, seed=3)

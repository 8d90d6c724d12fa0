"""The pipes of the states in `tests/stored/*.json`, and those states as cases of the same form."""

import json

from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import datapipes_ext as dx

from .pipes import STORED, Resumable, dataset, keep, rows, stream, table
from .reading import rows_in, spell

PIPES = {
    "table": lambda n: table(n).sample_batches(3, by="items", shuffle=True),
    "cells": lambda n: dataset(n).sample_batches(max_cells=6, shuffle=True),
    "parquet": lambda n: dx.read_parquet(
        STORED / "first_parquet" / str(n), 3, shuffle=True, buffer_bytes=300
    ),
    "map": lambda n: dataset(n).batch(3),
    "shuffled batches": lambda n: dataset(n).batch(3).shuffle(),
    "concat": lambda n: table(20).sample_batches(3).concat(dataset(n - 20, 20).sample_batches(3)),
    "torch's map": lambda n: SequenceWrapper(rows(n)).batch(3),
    "torch's steps": lambda n: (
        dataset(n).sample_batches(3, shuffle=True).fork(1).collate(collate_fn=list)
    ),
}
STREAMS = {
    "torch": lambda n: dataset(n).shuffle().sharding_filter().batch(3),
    "bucket": lambda n: (
        IterableWrapper(rows(n)).shuffle().sharding_filter().bucket_by_size(3, pool=6)
    ),
    "stream": lambda n: stream(count=n).shuffle(buffer_size=5).sharding_filter().batch(3),
    "stateful": lambda n: stream(Resumable, n).sharding_filter().batch(3),
    "filtered": lambda n: dataset(n).shuffle().filter(keep).sharding_filter().batch(3),
    "data loader": lambda n: dx.as_datapipe(
        DataLoader(rows(n), 3, shuffle=True, collate_fn=list)
    ).sharding_filter(),
}
OTHERS = {
    "planner": lambda workers, even: dx.BatchPlanner(range(10), 3, shuffle=True, even=even),
    "source": lambda workers, even: dx.as_datapipe(range(10)).sample_batches(3, shuffle=True),
    "multiple_of": lambda workers, even: dx.Loader(
        table()
        .sample_batches(max_cells=12, by="items", shuffle=True)
        .pad_nested(multiple_of={"items": 4}),
        even=even,
    ),
}
FILES = {"loader_format_1": 23, "loader_format_1_ranks": 41, "loader_format_2": 41}


def loader_of(build):
    return lambda workers, even: dx.Loader(build(), num_workers=workers, even=even)


def maker(name, count):
    build = (PIPES | STREAMS).get(name)
    return OTHERS.get(name) or loader_of(lambda: build(count).pad_nested().map(dict))


def cases():
    for file, count in FILES.items():
        for name, saved in json.loads((STORED / f"{file}.json").read_text()).items():
            state, ranks = saved["state"], saved["remaining"]
            owed = rows_in([rank["ids"] if isinstance(rank, dict) else rank for rank in ranks])
            readers = None
            if name in (*STREAMS, "source") or (name == "concat" and state["version"] == 1):
                workers = state.get("num_workers", 1)
                readers = state.get("world_size", 1), workers * (workers > 1), None
            case = {"readers": readers, "owed": spell(owed), "state": state}
            yield case | {"pipe": f"{file}, {name}", "make": maker(name, count)}
    for file in sorted((STORED / "parquet").glob("*.json")):
        for saved in json.loads(file.read_text()):
            yield {
                "pipe": file.stem,
                "make": loader_of(lambda options=saved["options"]: parquet(options)),
                "readers": None,
                # The last rank of these repeats row 0, only to take as many steps as the others.
                "owed": spell(rows_in(saved["remaining"])[: -1 if repeats(saved) else None]),
                "state": saved["state"],
            }


def parquet(options):
    return dx.read_parquet(STORED / "parquet", **options).pad_nested()


def repeats(saved):
    return saved["options"]["batch_size"] == 1 and not saved["options"]["shuffle"]

"""An epoch of shuffled, padded batches from a table."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import datapipes_ext as dx

from . import by_hand
from .data import list_columns, real_file
from .harness import Case, Figure, Peer, last_of, optional


def take_and_scatter(arrow, rows):
    flat = map(by_hand.flat, arrow.take(rows).columns)
    padded = (by_hand.scatter(values, np.diff(offsets)) for offsets, values in flat)
    return dict(zip(arrow.schema.names, padded, strict=True))


def gather(columns, rows):
    return {name: by_hand.gather(*column, rows) for name, column in columns.items()}


def through_datasets(dataset, rows):
    columns = dataset[rows].items()
    return {name: pad_sequence([*map(torch.tensor, lists)], True) for name, lists in columns}


def epoch_case(name, table, arrow, size, dataset=None, front_end="pipe", target=None):
    pipe, planner = (
        table.sample_batches(size, shuffle=True).pad_nested(),
        dx.BatchPlanner(table, size, shuffle=True),
    )
    plan = [np.array(rows) for rows in planner]
    runner = {
        "pipe": pipe,
        "Loader": dx.Loader(pipe),
        "DataLoader": DataLoader(table, batch_sampler=planner, collate_fn=dx.PadNested()),
    }[front_end]

    def ours():
        (planner if front_end == "DataLoader" else runner).set_epoch(0)
        return last_of(runner)

    def peer(name, fetch, data, target):
        return Peer(name, lambda: last_of(fetch(data, rows) for rows in plan), target)

    flat = {name: by_hand.flat(arrow[name]) for name in arrow.schema.names}
    peers = [
        peer("Arrow take and NumPy", take_and_scatter, arrow, 2),
        peer("a NumPy gather", gather, flat, target),
    ]
    if dataset is not None:
        peers.append(peer("datasets and pad_sequence", through_datasets, dataset, 40))
    name = f"{name}, batches of {size:,}" + f", {front_end}" * (front_end != "pipe")
    return Case(name, ours, peers, rounds=3 if dataset is not None else 7)


def cases():
    datasets, arrow = optional("datasets"), list_columns(32_768)
    table, name = dx.Table.from_arrow(arrow), "32,768 rows, 8 list columns"
    for size in (32, 256, 1024, 4096):
        dataset = datasets.Dataset(arrow) if datasets and size == 1024 else None
        yield epoch_case(name, table, arrow, size, dataset, target=4 if size == 32 else None)
    for front_end in ("Loader", "DataLoader"):
        yield epoch_case(name, table, arrow, 256, front_end=front_end)
    # The peer keeps its one chunk, on which Arrow's take is at its best.
    chunked = dx.Table.from_arrow(pa.Table.from_batches(arrow.to_batches(1000)))
    yield epoch_case("the same in 33 chunks, the peer in one", chunked, arrow, 1024)
    for rows in (2048, 32_768):  # the larger does not fit in a processor's cache
        wide = list_columns(rows, 150, step=0.125)
        name = f"{rows:,} rows, 150 list columns"
        yield epoch_case(name, dx.Table.from_arrow(wide), wide, 128, target=5)
    if path := real_file("retail_invoices.parquet"):
        columns = ["items", "quantities", "prices"]
        invoices, arrow = dx.Table.from_parquet(path, columns), pq.read_table(path, columns=columns)
        for size in (32, 256, 4096):
            yield epoch_case("invoices", invoices, arrow.combine_chunks(), size)
        batches = [
            batch["items"] for batch in invoices.sample_batches(64, by="items", shuffle=True)
        ]
        share = sum(len(b.values) for b in batches) / sum(np.prod(b.shape) for b in batches)
        yield Figure('invoices, 64 by "items": real cells', f"{share:.1%}", "90%", share >= 0.9)

    sizes = np.random.default_rng(0).lognormal(4, 1, 10_000_000).astype(np.int64)
    argsort = Peer("one numpy.argsort", partial(np.argsort, sizes), 1 / 3, agrees=False)
    for label, limit in {"batch_size": 64, "max_cells": 8192}.items():
        plan = partial(plan_an_epoch, sizes, {label: limit})
        yield Case(f"planning 10 million rows by size, {label}", plan, [argsort], rounds=3)
    yield from memory()


def plan_an_epoch(sizes, limit):
    return len(dx.BatchPlanner(sizes, by=sizes, shuffle=True, **limit))


MEASURE_MEMORY = """
import sys, datapipes_ext as dx
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096
dx.Table.from_parquet(sys.argv[1])
before = resident()
table = dx.Table.from_parquet(sys.argv[2])
print(resident() - before)
"""


def memory():
    with tempfile.TemporaryDirectory() as folder:
        arrow, paths = list_columns(150_000), [Path(folder, name) for name in ("warm-up", "data")]
        for path, part in zip(paths, (arrow[:100], arrow), strict=True):
            pq.write_table(part, path, row_group_size=12_500)
        grown = int(subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, *paths]))
    ratio = grown / arrow.nbytes
    yield Figure("memory of a Table over its Arrow size", f"{ratio:.2f}x", "1.2x", ratio <= 1.2)

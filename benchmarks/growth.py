"""The time that each other operation takes for a row, on a small input and on a large one.

The time for a row should not grow with the input, but for the effect of the processor's caches.
"""

import contextlib
import io
import types

import numpy as np
import torch

import datapipes_ext as dx

from .data import list_columns
from .harness import Figure, duration, last_of, time_in_turns

SMALL, LARGE = 700, 30_000


def inputs(count):
    lists = list_columns(count, 4)["c3"]
    arrow = {"input_ids": lists, "labels": lists, "user": np.arange(count) // 3}
    table = dx.Table.from_arrow(arrow)
    rows = [{"input_ids": ids, "user": row // 3} for row, ids in enumerate(lists.to_pylist())]
    return types.SimpleNamespace(
        arrow=arrow,
        table=table,
        rows=rows,
        indexed=dx.as_datapipe(rows),
        stream=dx.as_datapipe(dict(enumerate(rows)).values()),
        ragged=table["input_ids"],
        padded=dx.pad_nested(lists, mask=True),
        order=torch.randperm(count),
    )


def report(batches):
    with contextlib.redirect_stdout(io.StringIO()):
        dx.padding_report(batches)


def loaded(pipe):
    return last_of(dx.Loader(pipe))


CALLS = {
    "Table.from_arrow": lambda x: dx.Table.from_arrow(x.arrow),
    "Table.from_rows": lambda x: dx.Table.from_rows(x.rows),
    "Table.take": lambda x: x.table.take(x.order),
    "Table.select and with_columns": lambda x: x.table.select("user").with_columns(ids=x.ragged),
    "Table.split by a column": lambda x: x.table.split([0.8, 0.2], by="user"),
    "Table.windows": lambda x: x.table.windows(8),
    "a Table, row by row": lambda x: last_of(x.table),
    "BatchPlanner by size": lambda x: last_of(dx.BatchPlanner(x.table, 32, by="input_ids")),
    "padding_report": lambda x: report(x.table.sample_batches(32)),
    "unzip": lambda x: dx.unzip(x.rows, keys=["input_ids", "user"]),
    "Ragged, gathering rows": lambda x: x.ragged[x.order],
    "Ragged, arithmetic": lambda x: x.ragged * 2 + x.order,
    "Ragged.row_ids": lambda x: x.ragged.row_ids(),
    "Ragged.positions": lambda x: x.ragged.positions(),
    "Ragged.cat": lambda x: dx.Ragged.cat([x.ragged, x.ragged]),
    "Ragged.tolist": lambda x: x.ragged.tolist(),
    "Ragged.to_arrow": lambda x: x.ragged.to_arrow(),
    "Ragged.to_nested": lambda x: x.ragged.to_nested(),
    "Padded.unpad": lambda x: x.padded.unpad(),
}
# These run through Loader, which adds its cost for each item that it delivers.
PIPES = {
    "batch": lambda x: x.stream.batch(32),
    "map": lambda x: x.stream.map(len).batch(32),
    "filter": lambda x: x.stream.filter(len).batch(32),
    "shuffle of a stream": lambda x: x.stream.shuffle(buffer_size=500).batch(32),
    "shuffle of a dataset": lambda x: x.indexed.shuffle().batch(32),
    "sharding_filter": lambda x: x.stream.sharding_filter().batch(32),
    "unbatch": lambda x: x.stream.batch(8).unbatch().batch(32),
    "unbatch of a Table": lambda x: x.table.sample_batches(256).unbatch().batch(32),
    "zip": lambda x: x.indexed.zip(x.indexed).batch(32),
    "concat": lambda x: x.indexed.concat(x.indexed).batch(32),
    "cycle and header": lambda x: x.indexed.batch(32).cycle().header(len(x.rows) // 32),
    "bucket_by_size": lambda x: x.stream.bucket_by_size(32),
    "sample_batches of rows by size": lambda x: x.indexed.sample_batches(32, by="input_ids"),
    "mix of datasets": lambda x: dx.mix([x.rows, x.rows]).sample_batches(32),
    "mix of streams": lambda x: dx.mix([x.stream, x.stream], [1, 1]).batch(32),
    "pack_sequences of a Table": lambda x: x.table.pack_sequences(512, 4).join_sequences(
        attention="positions"
    ),
    "pack_sequences of rows": lambda x: x.indexed.pack_sequences(512, 4).join_sequences(
        attention="positions"
    ),
    "pack_sequences of a stream": lambda x: x.stream.pack_sequences(512, 4).join_sequences(
        attention="positions"
    ),
}


def figure(name, run, small, large):
    rounds = time_in_turns([lambda: run(small), lambda: run(large)], 3, 0)
    early, late = np.min(rounds, 0) / (SMALL, LARGE)
    value = f"{duration(early)} at {SMALL:,} rows, {duration(late)} at {LARGE:,}"
    return Figure(name, value, "within 3x", late <= 3 * early)


def cases():
    sizes = inputs(SMALL), inputs(LARGE)
    for name, run in CALLS.items():
        yield figure(name, run, *sizes)
    for name, make in PIPES.items():
        yield figure(f"Loader, {name}", lambda x, make=make: loaded(make(x)), *sizes)

"""Whole pipelines: an epoch of 20,000 records in memory, shuffled, batched by 64 and padded."""

import random
from functools import partial

import numpy as np
import torch
from torch.utils.data import DataLoader

import datapipes_ext as dx

from .data import nested
from .harness import Case, Peer, optional
from .lists import numpy_loop

SIZE = 64


def collate_by_hand(rows):
    """Neither Grain nor SPDL pads, so they get the fastest collate function that NumPy allows."""
    return {key: numpy_loop([row[key] for row in rows], "int64") for key in rows[0]}


def checksum(batches):
    return sum(int(batch["labels"].sum()) for batch in batches)


def with_grain(grain, rows):
    dataset = grain.MapDataset.source(rows).shuffle(seed=0).batch(SIZE, batch_fn=collate_by_hand)
    # Its docs advise no threads for data in memory.
    return checksum(dataset.to_iter_dataset(grain.ReadOptions(0, 0)))


def with_spdl(spdl, rows):
    # Its docs ask for a light source; whole batches spare it a task for each row.
    order = random.Random(0).sample(range(len(rows)), len(rows))
    indices = (order[start : start + SIZE] for start in range(0, len(rows), SIZE))
    builder = spdl.PipelineBuilder().add_source(indices)
    builder = builder.pipe(lambda batch: collate_by_hand([rows[row] for row in batch]))
    pipeline = builder.add_sink(3).build(num_threads=1)
    with pipeline.auto_stop():
        return checksum(pipeline)


def cases():
    grain, spdl = optional("grain"), optional("spdl.pipeline")
    rows = [{"ids": ids, "labels": [i % 9 for i in ids]} for ids in nested(20_000, (10, 128))]
    # Grain walks every Python number for its statistics, so it gets rows of arrays.
    arrays = [{key: np.array(value) for key, value in row.items()} for row in rows]
    stock = DataLoader(rows, SIZE, shuffle=True, collate_fn=collate_by_hand)
    peers = [
        grain and Peer("Grain", partial(with_grain, grain, arrays), 1),
        spdl and Peer("SPDL", partial(with_spdl, spdl, rows), 1),
        Peer("DataLoader", partial(checksum, stock), 1),
    ]
    table = dx.Table.from_rows(rows)
    ours = {
        "Table and Loader": dx.Loader(table.sample_batches(SIZE, shuffle=True).pad_nested()),
        "Python rows and Loader": dx.Loader(
            dx.as_datapipe(rows).sample_batches(SIZE, shuffle=True).pad_nested()
        ),
        "PadNested as collate_fn": DataLoader(rows, SIZE, shuffle=True, collate_fn=dx.PadNested()),
        "torch's shuffle and batch": dx.as_datapipe(rows).shuffle().batch(SIZE).pad_nested(),
    }
    for name, batches in ours.items():
        yield Case(name, partial(checksum, batches), peers, torch.tensor, rounds=5)

"""One rank of test_distributed.py. It runs every case, and reports what it saw."""

import itertools
import json
import os
import random
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import datapipes_ext as dx

dist.init_process_group("gloo")
RANK = dist.get_rank()
sizes = itertools.count(100)  # so that no two cases are taken for the same loader


def source(seed=0, **options):
    return dx.as_datapipe(range(next(sizes))).sample_batches(3, shuffle=True, seed=seed, **options)


def in_step(loader, steps=12, group=None):
    """Read as training does, with a collective in each step. All stop if any rank raises."""
    batches, error = iter(loader), ""
    for _ in range(steps):
        try:
            next(batches)
        except RuntimeError as raised:
            error = str(raised)
        dist.all_reduce(failed := torch.tensor(len(error)), group=group)
        if failed:
            return error or "the other rank raised"
    return ""


def in_turn(loader):
    """Read a whole epoch on one rank after the other, with no collective in it."""
    errors = [""] * 2
    for rank in (1, 0):
        try:
            list(loader if rank == RANK else ())
        except RuntimeError as raised:
            errors[RANK] = str(raised)
        dist.barrier()
    dist.all_gather_object(errors, errors[RANK])
    return "".join(errors)


def with_one_rank_behind():
    """Both evaluate twenty sets of one size, and rank 0 pauses in the fourth."""
    count = next(sizes)
    for fold in range(20):
        for step, _ in enumerate(dx.Loader(random.Random(fold).sample(range(count), count), 3)):
            if (fold, step) == ((3, 4) if RANK == 0 else (19, 9)):
                dist.barrier()
    return ""


def after(before, loader):
    if RANK == 0:
        before(loader)
    return loader


def peek(loader):
    next(iter(loader))


def load(loader):
    loader.load_state_dict(loader.state_dict() | {"position": 2})


def at_epoch(epoch, loader):
    loader.set_epoch(epoch)
    return loader


def shuffled(seed):
    count = next(sizes)
    return dx.as_datapipe(random.Random(seed).sample(range(count), count)).sample_batches(3)


def evaluating_alone():
    count = next(sizes)
    train, test = (dx.Loader([start + row for row in range(count)], 3) for start in (0, 1000))
    after(list, test)
    return train


def evaluating_alone_first():
    count = next(sizes)
    if RANK == 0:
        list(dx.Loader(range(1000, 1000 + count), 3))
    return dx.Loader(range(count), 3)


def stopping_at_other_steps():
    loader = dx.Loader(source())
    list(itertools.islice(loader, 3 + 5 * RANK))
    return loader


def two_at_other_epochs():
    pipe = source()
    return zip(dx.Loader(pipe), at_epoch(5, dx.Loader(pipe)), strict=False)


def mixed(wrap):
    return dx.Loader(dx.mix([wrap(range(next(sizes))), wrap(range(50))], seed=RANK), even=False)


def packed_in_its_own_order():
    lengths = random.Random(RANK).choices([1, 2, 3], k=next(sizes))
    return dx.Loader(dx.as_datapipe([{"input_ids": [1] * n} for n in lengths]).pack_sequences(4))


def one_rank_also_reads_a_sample():
    train, sample = source(), source()
    return zip(dx.Loader(sample) if RANK else range(99), dx.Loader(train), strict=False)


def file_of_its_own(first_row):
    path = Path(sys.argv[1], f"{(count := next(sizes))}-{RANK}.parquet")
    pq.write_table(pa.table({"id": range(first_row, first_row + count)}), path)
    return dx.Loader(dx.read_parquet(path, 3))


FAULTS = {
    "peek": lambda: after(peek, dx.Loader(source())),
    "loader's seed": lambda: dx.Loader(source(), seed=RANK),
    "pipe's seed": lambda: dx.Loader(source(RANK)),
    "shuffled data": lambda: dx.Loader(shuffled(RANK)),
    "seed of a mix": lambda: mixed(list),
    "seed of a mix of pipes": lambda: mixed(lambda rows: dx.as_datapipe(rows).sample_batches(2)),
    "planner's seed": lambda: dx.BatchPlanner(range(next(sizes)), 3, shuffle=True, seed=RANK),
    "a share of the data": lambda: dx.Loader(range(2001)[RANK::2], 3),
    "documents in its own order": packed_in_its_own_order,
    "a share of the files": lambda: file_of_its_own(1000 * RANK),
    "its own epoch": lambda: at_epoch(RANK, dx.Loader(source())),
    "a state on one rank": lambda: after(load, dx.Loader(source())),
}
INNOCENT = {
    "peek, then set_epoch": lambda: at_epoch(0, after(peek, dx.Loader(source()))),
    "peek at an order that stays": lambda: after(peek, dx.Loader(shuffled(0))),
    "peek at a shuffle within each rank": lambda: after(
        peek, dx.Loader(dx.as_datapipe(range(next(sizes))).bucket_by_size(3, by=int))
    ),
    "a seed that orders nothing": lambda: dx.Loader(shuffled(0), seed=RANK),
    "its own data": lambda: dx.Loader(shuffled(RANK), distributed=False),
    "a dataset that shards itself": lambda: dx.Loader(
        dx.as_datapipe(range(3001)[RANK::2], sharded=True).batch(3)
    ),
    "a copy of the file": lambda: file_of_its_own(0),
    "stopping at other steps": stopping_at_other_steps,
    "two at other epochs": two_at_other_epochs,
}
report = {
    "faults": {name: [in_step(make())] for name, make in FAULTS.items()}
    | {"on another group": [in_step(FAULTS["its own epoch"](), group=dist.new_group([0, 1]))]},
    "innocent": {name: [in_step(make()), in_turn(make())] for name, make in INNOCENT.items()}
    | {"one rank is behind": [with_one_rank_behind()]}
    | {"evaluating alone": [in_step(evaluating_alone())]}
    | {"evaluating alone first": [in_step(evaluating_alone_first())]}
    | {"one rank also reads a sample": [in_step(one_rank_also_reads_a_sample())]},
}

pipe = dx.as_datapipe(range(25)).sample_batches(5, shuffle=True)
loaders = {
    "Loader": dx.Loader(pipe, num_workers=2),
    "batch": dx.Loader(dx.as_datapipe(range(25)).batch(5).pad_nested().map(torch.Tensor.tolist)),
    "both ranks' group": dx.Loader(pipe, distributed=dist.new_group([0, 1])),
    "DataLoader": DataLoader(pipe, None),
    "DataLoader with workers": DataLoader(pipe, None, num_workers=2),
    "batch_sampler": DataLoader(
        range(25), batch_sampler=dx.BatchPlanner(range(25), 5), collate_fn=list
    ),
}
report["batches"] = {name: list(loader) for name, loader in loaders.items()}
own_group = [dist.new_group([rank]) for rank in (0, 1)][RANK]
report["own group"] = list(dx.Loader(pipe, distributed=own_group))
report["descriptors"] = []
for epochs in (2, 12):
    for _ in range(epochs):
        list(loaders["Loader"])
    report["descriptors"].append(len(os.listdir("/dev/fd")))
Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(report))
dist.destroy_process_group()

"""unzip, and to_device's walk over a batch that is on its device already."""

import itertools
import operator
from functools import partial

import torch
from torch.utils.data.datapipes.iter import IterableWrapper

import datapipes_ext as dx

from .harness import Case, Peer, optional


def read_together(columns):
    return list(zip(*columns, strict=True))


def with_tee(rows, width):
    """This is no datapipe: it can be read once, and its buffer has no bound."""
    copies = enumerate(itertools.tee(rows, width))
    return read_together(map(operator.itemgetter(column), copy) for column, copy in copies)


def unzipping():
    for width in (2, 5):
        rows = [tuple(range(row, row + width)) for row in range(5000)]
        ours = IterableWrapper(rows, deepcopy=False).unzip(width)
        forks = IterableWrapper(rows, deepcopy=False).fork(width)
        theirs = [fork.map(operator.itemgetter(column)) for column, fork in enumerate(forks)]
        peers = [
            Peer("torch's fork and map", partial(read_together, theirs), 2),
            Peer("itertools.tee", partial(with_tee, rows, width)),
        ]
        yield Case(
            f"unzip, iter, {width} columns", partial(read_together, ours), peers, torch.tensor
        )

        source = dx.as_datapipe(rows).map(lambda row: torch.tensor(row).flip(0).tolist())
        theirs = [source.map(operator.itemgetter(column)) for column in range(width)]
        peer = Peer("a map for each column", partial(read_together, theirs))
        ours = partial(read_together, source.unzip(width))
        yield Case(f"unzip, map, {width} columns, light transform", ours, [peer], torch.tensor)

        first, *others = source.unzip(width)
        peer = Peer("a map for each column", partial(list, theirs[0].zip(*theirs[1:])), 1)
        ours = partial(list, first.zip(*others))
        yield Case(f"unzip, map, {width} columns, zipped again", ours, [peer], torch.tensor)


def one_by_one(batch):
    return {key: tensor.to("cpu") for key, tensor in batch.items()}


def walking():
    accelerate = optional("accelerate.utils")
    for count in (4, 200):
        batch = {f"field{index}": torch.ones(8) for index in range(count)}
        peers = [
            accelerate
            and Peer("send_to_device", partial(accelerate.send_to_device, batch, "cpu"), 1),
            Peer("a dict comprehension", partial(one_by_one, batch)),
        ]
        yield Case(f"to_device, {count} tensors", partial(dx.to_device, batch, "cpu"), peers)
        yield Case(f"to_device, {count} tensors, stage", partial(dx.ToDevice("cpu"), batch), peers)


def cases():
    yield from unzipping()
    yield from walking()

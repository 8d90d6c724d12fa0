"""unzip, and the walk of to_device."""

import operator
from functools import partial

import torch
from torch.utils.data.datapipes.iter import IterableWrapper

import datapipes_ext as dx

from .harness import Case, Peer, optional


def read_together(columns):
    return list(zip(*columns, strict=True))


def cases():
    for width in (2, 5):
        rows = [tuple(range(row, row + width)) for row in range(5000)]
        ours = IterableWrapper(rows, deepcopy=False).unzip(width)
        forks = IterableWrapper(rows, deepcopy=False).fork(width)
        theirs = [fork.map(operator.itemgetter(column)) for column, fork in enumerate(forks)]
        peer = Peer("fork and map", partial(read_together, theirs), 2)
        yield Case(
            f"unzip, iter, {width} columns", partial(read_together, ours), [peer], torch.tensor
        )

        source = dx.as_datapipe(rows).map(lambda row: torch.tensor(row).flip(0).tolist())
        theirs = [source.map(operator.itemgetter(column)) for column in range(width)]
        peer = Peer("a map for each column", partial(read_together, theirs))
        ours = partial(read_together, source.unzip(width))
        yield Case(f"unzip, map, {width} columns, light transform", ours, [peer], torch.tensor)

    accelerate = optional("accelerate.utils")
    for count in (4, 200) if accelerate else ():
        batch = {f"field{index}": torch.ones(8) for index in range(count)}
        peer = Peer("send_to_device", partial(accelerate.send_to_device, batch, "cpu"), 1)
        yield Case(f"to_device, {count} tensors", partial(dx.to_device, batch, "cpu"), [peer])
        yield Case(f"to_device, {count} tensors, stage", partial(dx.ToDevice("cpu"), batch), [peer])

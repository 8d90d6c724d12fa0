"""Padding tensors, arrays, Arrow and Ragged, and un-padding."""

import random
import warnings
from functools import partial

import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence

import datapipes_ext as dx

from .data import nested
from .harness import Case, Peer


def strided_nested(tensors):
    with warnings.catch_warnings(action="ignore"):
        return torch.nested.as_nested_tensor(tensors).to_padded_tensor(0)


def slices_to_lists(padded, lengths):
    return [row[:length].tolist() for row, length in zip(padded, lengths, strict=True)]


def cases():
    for count in (8, 200, 500, 5000):
        tensors = [torch.tensor(row) for row in nested(count, (1, 40))]
        arrays = [tensor.numpy() for tensor in tensors]
        target = 3 if count > 100 else None
        peer = Peer("pad_sequence", partial(pad_sequence, tensors, True), target)
        yield Case(f"{count:,} short tensors", partial(dx.pad_nested, tensors), [peer])
        run = partial(lambda rows: pad_sequence([*map(torch.from_numpy, rows)], True), arrays)
        peer = Peer("pad_sequence", run, target)
        yield Case(f"{count:,} short arrays", partial(dx.pad_nested, arrays), [peer])

    size = random.Random(0).randint
    large = {
        "32 spectrograms of 200-1,600 by 80": [torch.rand(size(200, 1600), 80) for _ in range(32)],
        "32 waveforms of 16,000-160,000": [torch.rand(size(16000, 160000)) for _ in range(32)],
        "64 sequences of 20-100 by 64": [torch.rand(size(20, 100), 64) for _ in range(64)],
        "24 images of 3 by 200-500 by 200-500": [
            torch.rand(3, size(200, 500), size(200, 500)) for _ in range(24)
        ],
    }
    for name, tensors in large.items():
        peers = [Peer("torch.nested", partial(strided_nested, tensors), 1)]
        if "images" not in name:
            peers.append(Peer("pad_sequence", partial(pad_sequence, tensors, True), 1))
        yield Case(name, partial(dx.pad_nested, tensors), peers)

    for count, lengths in ((256, (100, 400)), (4096, (100, 400)), (4096, (1, 20))):
        rows = nested(count, lengths)
        name = f"{count:,} rows of {lengths[0]}-{lengths[1]}"
        ragged, padded = dx.pack_nested(rows), dx.pad_nested(rows, mask=True)
        peers = [
            Peer("jagged to_padded_tensor", partial(ragged.to_nested().to_padded_tensor, 0), 10),
            Peer("cloning the output", padded.data.clone, 0.5 if lengths[0] >= 100 else None),
        ]
        yield Case(f"Ragged, {name}", partial(dx.pad_nested, ragged), peers)
        yield Case(f"Arrow, {name}", partial(dx.pad_nested, pa.array(rows)), peers)
        loop = partial(slices_to_lists, padded.data, padded.lengths[0].tolist())
        yield Case(
            f"unpad to lists, {name}",
            lambda padded=padded: padded.unpad().tolist(),
            [Peer("slices and tolist", loop, 2)],
            dx.pad_nested,
        )

"""Padding Python lists."""

from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import datapipes_ext as dx

from . import by_hand
from .data import ner_bytes, nested
from .harness import Case, Peer, optional

# The number of rows and the range of lengths on each axis, and the target against foldedtensor.
SHAPES = {
    "7 rows of 1-10": (7, [(1, 10)], 3),
    "8 rows of 1-10": (8, [(1, 10)], 3),
    "64 rows of 100-220": (64, [(100, 220)], 5),
    "3,000 rows of 1-6": (3000, [(1, 6)], 5),
    "1,024 rows of 10-512": (1024, [(10, 512)], 5),
    "10,240 rows of 10-512": (10240, [(10, 512)], 5),
    "depth 3, long rows": (16, [(5, 15), (40, 100)], 5),
    "depth 3, short rows": (128, [(10, 40), (1, 6)], 5),
    "depth 4, long rows": (8, [(3, 6), (3, 8), (40, 100)], 5),
    "depth 4, short rows": (32, [(4, 10), (5, 20), (1, 8)], 5),
}


def numpy_loop(rows):
    out = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        out[index, : len(row)] = row
    return torch.from_numpy(out)


def tensor_for_each(rows):
    return pad_sequence([*map(torch.tensor, rows)], batch_first=True)


def plain(result):
    return result.as_tensor() if hasattr(result, "as_tensor") else result


def cases():
    foldedtensor, stage = optional("foldedtensor"), dx.PadNested()

    def case(name, rows, dtype, target, *others):
        # Given the dtype, it skips a walk over the data.
        fold = foldedtensor and partial(foldedtensor.as_folded_tensor, rows, dtype=dtype)
        peers = [fold and Peer("foldedtensor", fold, target), *others]
        return Case(name, partial(stage, rows), peers, plain)

    for name, (count, lengths, target) in SHAPES.items():
        rows = nested(count, *lengths)
        others = [
            Peer("np.fromiter and a mask", partial(by_hand.pad_lists, rows)),
            Peer("a NumPy loop over rows", partial(numpy_loop, rows)),
            Peer("pad_sequence", partial(tensor_for_each, rows)),
        ]
        are_compared = len(lengths) == 1 and count < 10_000
        yield case(f"{name}, ints", rows, torch.int64, target, *others * are_compared)
        yield case(f"{name}, floats", nested(count, *lengths, floats=True), torch.float32, target)
    if documents := ner_bytes()[:32]:
        yield case("32 NER documents, 4 levels", documents, torch.int64, 4)

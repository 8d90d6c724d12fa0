"""Collating records."""

from functools import partial

import numpy as np
import torch
from torch.utils.data import default_collate

import datapipes_ext as dx

from . import by_hand
from .data import nested, tokenizer
from .harness import Case, Peer, optional

FILLS = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def with_foldedtensor(foldedtensor, rows):
    batch = {}
    for key, fill in FILLS.items():
        folded = foldedtensor.as_folded_tensor([row[key] for row in rows], dtype=torch.int64)
        batch[key] = folded.as_tensor()
        if fill:
            batch[key].masked_fill_(~folded.mask, fill)
    return batch


def with_numpy(rows):
    return {key: by_hand.pad_lists([row[key] for row in rows], fill) for key, fill in FILLS.items()}


def token_cases():
    foldedtensor, transformers = optional("foldedtensor"), optional("transformers")
    pads = transformers and tokenizer()
    stage = dx.PadNested.for_tokenizer(pads) if pads else dx.PadNested()
    for count, lengths, target in ((12, (5, 40), 4), (32, (50, 256), 4), (256, (50, 512), 4)):
        rows = [
            {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [i % 9 for i in ids]}
            for ids in nested(count, lengths)
        ]
        peers = [Peer("np.fromiter and a mask", partial(with_numpy, rows))]
        if foldedtensor:
            run = partial(with_foldedtensor, foldedtensor, rows)
            peers.append(Peer("foldedtensor for each field", run, target))
        if transformers:
            collator = transformers.DataCollatorForTokenClassification(pads)
            peers.append(Peer("Hugging Face's collator", partial(collator, rows), 20))
        name = f"{count} records of 3 token fields of {lengths[0]}-{lengths[1]}"
        yield Case(name, partial(stage, rows), peers, dict)


def scalars(count, whole, fraction):
    kinds = [whole, fraction] * 12
    return [{f"f{i}": kind(row + i) for i, kind in enumerate(kinds)} for row in range(count)]


def as_doubles(batch):
    """`default_collate` makes float64 of Python's floats, and we make float32."""
    fields = batch.values() if isinstance(batch, dict) else batch
    return [field.double() for field in fields]


def cases():
    yield from token_cases()
    for count in (12, 256):
        images = [(torch.rand(3, 32, 32), row) for row in range(count)]
        for name, rows, target in [
            ("records of 24 Python scalars", scalars(count, int, float), 3),
            ("records of 24 NumPy scalars", scalars(count, np.int64, np.float32), 1),
            ("pairs of a small image and a label", images, 1),
        ]:
            peer = Peer("default_collate", partial(default_collate, rows), target)
            yield Case(f"{count} {name}", partial(dx.PadNested(), rows), [peer], as_doubles)

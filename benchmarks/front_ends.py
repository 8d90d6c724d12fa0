"""What each front end adds to the function, and how time grows with the batch."""

from functools import partial

import torch

import datapipes_ext as dx

from .data import nested
from .harness import Case, Peer

BATCHES = 20
OPERATIONS = {
    "pad_nested": (dx.PadNested, {"padding": {"ids": -1}}),
    "pack_nested": (dx.PackNested, {}),
    "to_multi_embedding": (dx.ToMultiEmbedding, {"columns": ["vector", "weight"]}),
    "to_device": (dx.ToDevice, {"device": "cpu", "dtype": torch.bfloat16}),
}


def records(count):
    return [{"ids": ids, "vector": [0.5] * 16, "weight": 1.0} for ids in nested(count, (10, 128))]


def drain(batches):
    for _ in batches:
        pass


def apply_to_all(function, batches):
    return drain(map(function, batches))


def cases():
    for name, (stage_type, options) in OPERATIONS.items():
        function, stage = partial(getattr(dx, name), **options), stage_type(**options)
        for label, count in {"tiny": 4, "usual": 256, "tenfold": 2560}.items():
            batches = [
                dx.pad_nested(records(count)) if name == "to_device" else records(count)
            ] * BATCHES
            front_ends = {
                "stage": partial(apply_to_all, stage, batches),
                "iter pipe": partial(
                    drain,
                    getattr(dx.as_datapipe(dict(enumerate(batches)).values()), name)(**options),
                ),
                "map pipe": partial(drain, getattr(dx.as_datapipe(batches), name)(**options)),
            }
            peers = [Peer(front_end, run, agrees=False) for front_end, run in front_ends.items()]
            title = f"{name} as a function, {BATCHES} {label} batches of {count:,}"
            yield Case(title, partial(apply_to_all, function, batches), peers, rounds=5)

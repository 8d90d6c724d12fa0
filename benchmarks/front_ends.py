"""Each operation as a function, a pipe and a step of Loader, beside its stage.

A ratio near 1 means that the front end adds nothing. The batches differ, as in training.
"""

from functools import partial

import torch

import datapipes_ext as dx

from .data import nested
from .harness import Case, Peer, last_of

OPERATIONS = {
    "pad_nested": (dx.PadNested, {"padding": {"input_ids": -1}}),
    "pack_nested": (dx.PackNested, {}),
    "join_sequences": (dx.JoinSequences, {"attention": "positions"}),
    "to_multi_embedding": (dx.ToMultiEmbedding, {"columns": ["vector", "weight"]}),
    "to_device": (dx.ToDevice, {"device": "cpu", "dtype": torch.bfloat16}),
}


def records(count, seed):
    rows = nested(count, (10, 128), seed=seed)
    return [{"input_ids": ids, "vector": [0.5] * 16, "weight": 1.0} for ids in rows]


def apply_to_all(function, batches):
    return last_of(map(function, batches))


def contents(result):
    fields = result.values() if isinstance(result, dict) else [result]
    return [f.values if isinstance(f, dx.Ragged | dx.MultiEmbeddingTensor) else f for f in fields]


def cases():
    for size, count in ((5, 200), (700, 20)):
        rows = [records(size, seed) for seed in range(count)]
        for name, (stage_type, options) in OPERATIONS.items():
            batches = [*map(dx.pad_nested, rows)] if name == "to_device" else rows
            stage = Peer("the stage", partial(apply_to_all, stage_type(**options), batches))
            stream, indexed = (
                getattr(dx.as_datapipe(source), name)(**options)
                for source in (dict(enumerate(batches)).values(), batches)
            )
            for front_end, run in {
                "function": partial(apply_to_all, partial(getattr(dx, name), **options), batches),
                "iter pipe": partial(last_of, stream),
                "map pipe": partial(last_of, indexed),
                "Loader": partial(last_of, dx.Loader(indexed)),
            }.items():
                title = f"{name}, {front_end}, {count} batches of {size}"
                yield Case(title, run, [stage], contents, rounds=5)

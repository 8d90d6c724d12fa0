"""Padding Python lists."""

from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import datapipes_ext as dx

from .data import ner_bytes, nested
from .harness import Case, Peer, optional

SHAPES = {
    "64 rows of 100-220": (64, (100, 220)),
    "3,000 rows of 1-6": (3000, (1, 6)),
    "1,024 rows of 10-512": (1024, (10, 512)),
    "10,240 rows of 10-512": (10240, (10, 512)),
    "depth 3, long rows": (16, (5, 15), (40, 100)),
    "depth 3, short rows": (128, (10, 40), (1, 6)),
    "depth 4, long rows": (8, (3, 6), (3, 8), (40, 100)),
    "depth 4, short rows": (32, (4, 10), (5, 20), (1, 8)),
}


def numpy_loop(rows, dtype):
    out = np.zeros((len(rows), max(map(len, rows))), dtype)
    for index, row in enumerate(rows):
        out[index, : len(row)] = row
    return torch.from_numpy(out)


def plain(result):
    return result.as_tensor() if hasattr(result, "as_tensor") else result


def cases():
    foldedtensor, transformers = optional("foldedtensor"), optional("transformers")

    def folded(rows, dtype, target):
        # Given the dtype, it skips a walk over the data.
        run = foldedtensor and partial(foldedtensor.as_folded_tensor, rows, dtype=dtype)
        return run and Peer("foldedtensor", run, target)

    tiny = nested(8, (1, 10))
    yield Case("8 short rows", partial(dx.pad_nested, tiny), [folded(tiny, torch.int64, 1)], plain)
    stage = partial(dx.PadNested(), tiny)
    yield Case("8 short rows, stage", stage, [folded(tiny, torch.int64, 1)], plain)
    for name, shape in SHAPES.items():
        for kind, dtype in (("ints", torch.int64), ("floats", torch.float32)):
            rows = nested(*shape, floats=kind == "floats")
            peers = [folded(rows, dtype, 3)]
            if name in list(SHAPES)[:2] and kind == "ints":
                peers += [
                    Peer("NumPy row loop", partial(numpy_loop, rows, np.int64)),
                    Peer(
                        "pad_sequence", lambda r=rows: pad_sequence([*map(torch.tensor, r)], True)
                    ),
                ]
            yield Case(f"{name}, {kind}", partial(dx.pad_nested, rows), peers, plain)
    if documents := ner_bytes()[:32]:
        peers = [folded(documents, torch.int64, 3)]
        yield Case("32 NER documents, 4 levels", partial(dx.pad_nested, documents), peers, plain)
    for count, lengths in ((8, (10, 60)), (32, (50, 256)), (256, (50, 512))):
        yield records(nested(count, lengths), foldedtensor, transformers)


def records(ids, foldedtensor, transformers):
    rows = [{"input_ids": row, "labels": [token % 9 for token in row]} for row in ids]
    stage = dx.PadNested({"labels": -100}, mask={"input_ids": "attention_mask"})

    def per_field():
        ids, labels = (
            foldedtensor.as_folded_tensor([row[key] for row in rows], dtype=torch.int64)
            for key in ("input_ids", "labels")
        )
        labels = labels.as_tensor().masked_fill_(~ids.mask, -100)
        return {"input_ids": ids.as_tensor(), "attention_mask": ids.mask, "labels": labels}

    peers = [foldedtensor and Peer("foldedtensor per field", per_field, 2)]
    if transformers:
        from tokenizers import Tokenizer, models

        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>")), pad_token="<pad>"
        )
        collator = transformers.DataCollatorForTokenClassification(tokenizer)
        peers.append(Peer("Hugging Face collator", partial(collator, rows), 20))
    return Case(
        f"{len(rows)} records of ids and labels, with a mask",
        partial(stage, rows),
        peers,
        lambda batch: {key: value.long() for key, value in batch.items()},
    )

"""Seeded inputs. REAL_DATA names a folder of real files to time as well."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pyarrow as pa


def nested(rows, *ranges, floats=False, seed=0):
    """`rows` samples, whose lengths on each axis are drawn from these inclusive ranges."""
    lengths, values = random.Random(seed), np.random.default_rng(seed)

    def build(axes):
        count = lengths.randint(*axes[0])
        if len(axes) > 1:
            return [build(axes[1:]) for _ in range(count)]
        return (values.random(count) if floats else values.integers(0, 30_000, count)).tolist()

    return [build(ranges) for _ in range(rows)]


def list_columns(rows, columns=8, top=1 << 20, step=10):
    """An Arrow table of lists of ids below `top`. Those of column n have up to `step` n ids."""
    draw = np.random.default_rng(0)
    table = {}
    for column in range(columns):
        lengths = draw.integers(1, max(int(step * (column + 1)), 2), rows)
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        table[f"c{column}"] = pa.ListArray.from_arrays(offsets, draw.integers(0, top, offsets[-1]))
    return pa.table(table)


def tokenizer():
    """A Hugging Face tokenizer that pads with 0."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")


def real_file(name):
    path = Path(os.environ.get("REAL_DATA", "")) / name
    return path if "REAL_DATA" in os.environ and path.exists() else None


def ner_bytes():
    """Documents of sentences of words of bytes, if the file is at hand."""
    path = real_file("ner_documents.jsonl")
    documents = [json.loads(line) for line in path.read_text().splitlines()] if path else []
    return [[[list(word.encode()) for word in line] for line in d["words"]] for d in documents]

"""Seeded inputs. REAL_DATA names a folder of real files to time as well."""

import json
import os
import random
from pathlib import Path


def nested(rows, *ranges, floats=False, seed=0):
    """`rows` samples, whose lengths on each axis are drawn from these inclusive ranges."""
    draw = random.Random(seed)

    def build(axes):
        count = draw.randint(*axes[0])
        if len(axes) > 1:
            return [build(axes[1:]) for _ in range(count)]
        return [draw.random() if floats else draw.randrange(30_000) for _ in range(count)]

    return [build(ranges) for _ in range(rows)]


def real_file(name):
    path = Path(os.environ.get("REAL_DATA", "")) / name
    return path if "REAL_DATA" in os.environ and path.exists() else None


def ner_bytes():
    """Documents of sentences of words of bytes, if the file is at hand."""
    path = real_file("ner_documents.jsonl")
    documents = [json.loads(line) for line in path.read_text().splitlines()] if path else []
    return [[[list(word.encode()) for word in line] for line in d["words"]] for d in documents]

"""Train PyTorch Frame's FT-Transformer on our batches: is a line of Python an assignment?

Usage: python examples/pytorch_frame_model.py (needs pytorch-frame)
"""

import zlib

import torch
from corpus import load_documents, number_values
from torch_frame import TensorFrame, stype
from torch_frame.data.stats import StatType
from torch_frame.nn import FTTransformer, LinearEmbeddingEncoder

import datapipes_ext as dx

EPOCHS = 4
BUCKETS = 32


def describe_line(words, tags, tag_numbers):
    return {
        "words": count([zlib.crc32(word.encode()) % BUCKETS for word in words], BUCKETS),
        "tags": count([tag_numbers[tag] for tag in tags], len(tag_numbers)),
        "length": len(words) / 10,
        "assigns": int("=" in words),
    }


def count(numbers, size):
    return [float(numbers.count(number)) for number in range(size)]


def main():
    torch.manual_seed(0)
    documents = load_documents()[:60]
    tag_numbers = number_values(documents, "tags")
    rows = [
        describe_line(words, tags, tag_numbers)
        for document in documents
        for words, tags in zip(document["words"], document["tags"], strict=True)
    ]
    widths = {"words": BUCKETS, "tags": len(tag_numbers), "length": 1}
    pipe = dx.as_datapipe(rows).shuffle().batch(128)
    pipe = pipe.to_multi_embedding(list(widths), into="features", widths=widths).pad_nested()

    names = {stype.embedding: sorted(widths)}
    stats = {name: {StatType.EMB_DIM: width} for name, width in widths.items()}
    model = FTTransformer(32, 2, 1, stats, names, {stype.embedding: LinearEmbeddingEncoder()})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for batch in pipe:
            # Given the model's own list of names, the columns cannot arrive in another order.
            features = batch["features"].to_torch_frame(names[stype.embedding])
            logits = model(TensorFrame({stype.embedding: features}, names))
            loss = torch.nn.functional.cross_entropy(logits, batch["assigns"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        print(f"epoch {epoch}/{EPOCHS}  loss {total / len(pipe):.4f}", flush=True)


if __name__ == "__main__":
    main()

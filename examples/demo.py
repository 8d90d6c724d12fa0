"""Tag words with a small model, fed by unzip, to_multi_embedding, pad_nested and to_device.

Usage: python examples/demo.py [FILE.jsonl]
"""

import math
import sys

import torch
from corpus import load_documents, number_values
from torch import nn

import datapipes_ext as dx

EPOCHS = 8
IGNORED = -100


def encode(document, words, tags):
    text = {
        "words": [[words[word] + 1 for word in line] for line in document["words"]],
        "tags": [[tags[tag] for tag in line] for line in document["tags"]],
    }
    letters = "".join(word for line in document["words"] for word in line) or " "
    tests = (str.isupper, str.islower, str.isdigit)
    features = {
        "letter_shares": [sum(map(test, letters)) / len(letters) for test in tests],
        "log_lines": math.log1p(len(document["words"])),
    }
    return text, features


class Tagger(nn.Module):
    def __init__(self, words, tags, width=32):
        super().__init__()
        self.word = nn.Embedding(words + 1, width, padding_idx=0)
        self.document = nn.Linear(4, width)
        self.tag = nn.Sequential(nn.GELU(), nn.Linear(width, tags))

    def forward(self, words, features):
        return self.tag(self.word(words) + self.document(features.values)[:, None, None])


def main(path=None):
    torch.manual_seed(0)
    documents = [document for document in load_documents(path) if any(document["words"])]
    words, tags = number_values(documents, "words"), number_values(documents, "tags")
    samples = [encode(document, words, tags) for document in documents]

    texts, features = dx.as_datapipe(samples).shuffle().unzip(2)
    texts = texts.batch(8).pad_nested(padding={"tags": IGNORED}, max_length=(64, 48))
    features = features.batch(8).to_multi_embedding()
    batches = texts.zip(features).to_device("auto")

    text, table = next(iter(batches))
    print(f"{len(samples)} documents, {len(words)} distinct words, {len(tags)} tags")
    print(f"one batch: words {tuple(text['words'].shape)}, {table}")

    model = Tagger(len(words), len(tags)).to(table.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for text, table in batches:
            logits = model(text["words"], table)
            loss = nn.functional.cross_entropy(logits.flatten(0, 2), text["tags"].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        print(f"epoch {epoch}/{EPOCHS}  loss {total / len(batches):.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Tag words from their bytes: pad document > word > byte, train, and un-pad the predictions.

Usage: python examples/hierarchical_tagger.py [FILE.jsonl]
"""

import sys

import torch
from corpus import load_documents, number_values
from torch import nn

import datapipes_ext as dx

EPOCHS = 5
MAX_WORDS, MAX_BYTES = 256, 12


def encode(document, tags):
    return {
        "bytes": [[list(word.encode()) for word in line] for line in document["words"]],
        "tags": [[tags[tag] for tag in line] for line in document["tags"]],
    }


def collate(samples):
    # Padding lines as well would leave almost no real cells, so merge them away first.
    batch = {key: ragged.merge(1) for key, ragged in dx.pack_nested(samples).items()}
    limits = {"bytes": (MAX_WORDS, MAX_BYTES), "tags": MAX_WORDS}
    return dx.pad_nested(batch, {"tags": -100}, max_length=limits, mask=True)


class Tagger(nn.Module):
    def __init__(self, tags, width=32):
        super().__init__()
        self.byte = nn.Embedding(256 * MAX_BYTES, width)
        self.context = nn.Conv1d(width, width, 3, padding=1)
        self.tag = nn.Linear(width, tags)

    def forward(self, data, mask):
        at_position = data + 256 * torch.arange(data.shape[-1], device=data.device)
        words = (self.byte(at_position) * mask[..., None]).sum(2)
        return self.tag(words + self.context(words.mT).mT.relu())


def main(path=None):
    torch.manual_seed(0)
    documents = [document for document in load_documents(path) if any(document["words"])]
    tags = number_values(documents, "tags")
    samples = [encode(document, tags) for document in documents]
    batches = dx.as_datapipe(samples).shuffle().batch(8).map(collate).to_device("auto")

    model = dx.to_device(Tagger(len(tags)), "auto")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(1, EPOCHS + 1):
        total = 0.0
        for batch in batches:
            loss = nn.functional.cross_entropy(model(*batch["bytes"]).mT, batch["tags"].data)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        print(f"epoch {epoch}/{EPOCHS}  loss {total / len(batches):.4f}", flush=True)

    padded = dx.to_device(collate(samples[:1]), "auto")["bytes"]
    (predicted,) = padded.unpad(model(*padded).argmax(-1)).tolist()
    words, names = [word for line in documents[0]["words"] for word in line], list(tags)
    print([(word[:MAX_BYTES], names[tag]) for word, tag in zip(words, predicted[:8], strict=False)])


if __name__ == "__main__":
    main(*sys.argv[1:])

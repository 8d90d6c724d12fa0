"""Train a recommender from Parquet: given the earlier baskets, which items are in the next?

Usage: python examples/recommender.py [FILE.parquet]

The file needs `items`, a list of ints from 1, and `history`, a list of such lists. By default
a basket is the set of words on a line of Python's own source, and its history the lines above.
"""

import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from corpus import load_documents, number_values
from torch import nn

import datapipes_ext as dx

EPOCHS = 3


def write_default_data(path):
    documents = load_documents()
    numbers = number_values(documents, "words")
    rows = []
    for document in documents:
        baskets = [sorted({numbers[word] + 1 for word in line}) for line in document["words"]]
        rows += [{"items": b, "history": baskets[max(i - 5, 0) : i]} for i, b in enumerate(baskets)]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


class Recommender(nn.Module):
    def __init__(self, items, width=32):
        super().__init__()
        self.seen = nn.Embedding(items, width, padding_idx=0)
        self.score = nn.Linear(width, items)

    def forward(self, history):
        history = history.flatten(1)
        mean = self.seen(history).sum(1) / history.count_nonzero(1).clamp(min=1)[:, None]
        return self.score(mean).log_softmax(-1)


def main(path=None):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = path or write_default_data(Path(folder) / "baskets.parquet")
        table = dx.Table.from_parquet(path, ["items", "history"])
    print(table)
    pipe = table.sample_batches(256, max_cells=65536, by=["items", "history"], shuffle=True)
    dx.padding_report(pipe)
    # Padding after the move sends no padding over the bus.
    pad = dx.PadNested(dtype=torch.int64, mask={"items": True})
    loader = dx.Loader(pipe, device="auto", on_device=pad)

    items = 1 + max(int(column.values.max()) for column in table[:].values())
    model = dx.to_device(Recommender(items), "auto")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(1, EPOCHS + 1):
        total = count = 0
        for batch in loader:
            bought, real = batch["items"]
            loss = -(model(batch["history"]).gather(1, bought) * real).sum()
            optimizer.zero_grad()
            (loss / real.sum().clamp(min=1)).backward()
            optimizer.step()
            total, count = total + loss.detach(), count + real.sum()
        print(f"epoch {epoch}/{EPOCHS}  loss {total / count:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""From raw logs in Parquet to a served recommender: which item will a customer buy next?

Usage: python examples/recommender.py [FILE.parquet]

The file has a row for each invoice, with a `customer`, a `country`, a `time`, and lists of `items`
and their `prices`. Ids may be text or ints. Without a file, the invoices are generated.
"""

import datetime
import random
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import nn

import datapipes_ext as dx

EPOCHS = 3
CONTEXT = 50


def generate_invoices(path):
    """Customers who mostly buy the item that stands next on the shelf."""
    chance, invoices = random.Random(0), []
    for _ in range(6000):
        customer, shelf = chance.randrange(600), [chance.randrange(500)]
        while chance.random() < 0.9:
            shelf.append((shelf[-1] + chance.choice([1, 1, 2, 7])) % 500)
        invoice = {
            "customer": f"customer-{customer}",
            "country": ["France", "Japan", "Peru"][customer % 3],
            "time": datetime.datetime(2020, 1, 1) + datetime.timedelta(365 * chance.random()),
            "items": [f"sku-{place:04d}" for place in shelf],
            "prices": [1.0 + place % 9 for place in shelf],
        }
        invoices.append(invoice)
    pq.write_table(pa.Table.from_pylist(invoices), path)
    return path


def read_purchases(path):
    """A row for each item that a known customer bought, in the order of time."""
    invoices = pq.read_table(path, columns=["customer", "country", "time", "items", "prices"])
    invoices = invoices.drop_null().sort_by("time")
    owners = pc.list_parent_indices(invoices["items"])
    purchases = invoices.select(["customer", "time"]).take(owners)
    purchases = purchases.append_column("country", invoices["country"].cast("str").take(owners))
    for name in ("items", "prices"):
        purchases = purchases.append_column(name, pc.list_flatten(invoices[name]))
    return purchases


def make_windows(purchases):
    """Pieces of each customer's history, with the seconds that passed before each item."""
    groups = purchases.group_by("customer", use_threads=False)  # threads would change the order
    histories = groups.aggregate([("country", "last"), ("items", "list"), ("time", "list")])
    names = {"country_last": "country", "items_list": "items", "time_list": "time"}
    table = dx.Table.from_arrow(histories.rename_columns(names), time_unit="s")
    time = table["time"]
    first_gap = torch.zeros(len(table), 1, dtype=torch.int64)
    table = table.with_columns(
        gap=dx.Ragged.cat([first_gap, time[:, 1:] - time[:, :-1]], dim=1),
        weight=time.lengths().rsqrt(),  # so that a few wholesalers do not fill the batches
    )
    table = table.select(["customer", "country", "items", "gap", "weight"])
    # Windows overlap by one item, so each item but a customer's first is a target exactly once.
    return table.windows(CONTEXT + 1, step=CONTEXT, min_size=2)


def list_prices(purchases, vocabulary):
    """A table whose row i describes the item with id i."""
    ids = dx.encode(purchases["items"], vocabulary)
    paid = dx.pack_nested(purchases["prices"], dtype=torch.float32).clamp(min=0).log1p()
    means = torch.zeros(len(vocabulary)).scatter_reduce(0, ids, paid, "mean", include_self=False)
    return {"price": means}


def model_inputs(batch, catalogue):
    """Training and serving share this, as they share the encoders."""
    inputs = {name: batch[name] for name in ("country", "items", "gap")}
    return dx.pad_nested(inputs | catalogue[batch["items"]], mask={"items": True})


class Recommender(nn.Module):
    def __init__(self, encoders, width=32):
        super().__init__()
        self.tables = nn.ModuleDict(
            {f"of_{name}": nn.Embedding(len(encoder), width) for name, encoder in encoders.items()}
        )
        self.price = nn.Linear(1, width)
        self.memory = nn.GRU(width, width, batch_first=True)
        self.score = nn.Linear(width, len(encoders["items"]))

    def forward(self, country, items, gap, price):
        """Scores for the item after each real one, row after row."""
        events = self.tables.of_items(items.data) + self.tables.of_gap(gap)
        events = events + self.price(price[..., None])
        states, _ = self.memory(events, self.tables.of_country(country)[None])
        return self.score(items.unpad(states).values)


@torch.no_grad()
def hit_rate(model, loader):
    """The share of targets among the ten best guesses. An unknown item is a miss."""
    hits = count = 0
    for inputs, targets in loader:
        is_hit = (model(**inputs).topk(10).indices == targets[:, None]).any(1) & (targets > 1)
        hits, count = hits + is_hit.sum(), count + len(targets)
    return hits / count


def train(path, saved):
    purchases = read_purchases(path)
    training, held_out = make_windows(purchases).split([0.9, 0.1], by="customer")
    encoders = {
        "items": dx.Vocabulary.fit(training["items"], min_count=2),
        "country": dx.Hash(200),
        "gap": dx.Buckets([1, 3600, 86_400, 7 * 86_400, 30 * 86_400]),
    }
    print(training, encoders, sep="\n")
    prices = list_prices(purchases, encoders["items"])
    catalogue = dx.Table.from_arrow(prices)

    def shift(batch):
        earlier = batch | {name: batch[name][:, :-1] for name in ("items", "gap")}
        return model_inputs(earlier, catalogue), batch["items"][:, 1:].values

    batches = training.sample_batches(32, weights="weight", shuffle=True)
    loader = dx.Loader(batches.encode(encoders).map(shift), device="auto")
    batches = held_out.sample_batches(64, by="items")
    evaluation = dx.Loader(batches.encode(encoders).map(shift), device="auto", even=False)

    model = dx.to_device(Recommender(encoders), "auto")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for epoch in range(1, EPOCHS + 1):
        total = count = 0
        for inputs, targets in loader:
            loss = nn.functional.cross_entropy(model(**inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total, count = total + loss.detach() * len(targets), count + len(targets)
        scores = f"loss {total / count:.4f}  held-out hit@10 {hit_rate(model, evaluation):.1%}"
        print(f"epoch {epoch}/{EPOCHS}  {scores}", flush=True)
    torch.save({"encoders": encoders, "prices": prices, "weights": model.state_dict()}, saved)


@torch.no_grad()
def serve(saved):
    """Score one request, with nothing but the saved file."""
    encoders, prices, weights = torch.load(saved, map_location="cpu").values()
    model, vocabulary = Recommender(encoders), encoders["items"]
    model.load_state_dict(weights)
    request = {"country": "France", "items": vocabulary.words[:2], "gap": [0, 0]}
    scores = model(**model_inputs(dx.encode([request], encoders), dx.Table.from_arrow(prices)))[-1]
    scores[:2] = -torch.inf  # the ids of padding and of unknown items
    print(f"after {request['items']}, recommend {vocabulary.decode(scores.topk(5).indices)}")


def main(path=None):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "recommender.pt")
        train(path or generate_invoices(Path(folder, "invoices.parquet")), saved)
        serve(saved)


if __name__ == "__main__":
    main(*sys.argv[1:])

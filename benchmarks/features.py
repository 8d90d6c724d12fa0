"""From text to ids, and from ids to TorchRec."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

import datapipes_ext as dx

from .harness import Case, Figure, Peer, last_of, optional

HASH_SIZE = 100_000


def make_words(count):
    """Distinct words of 11 to 17 bytes."""
    numbers = np.random.default_rng(0).choice(10**12, count, replace=False)
    numbers //= 10 ** (np.arange(count) % 4)
    return pc.unique(pc.binary_join_element_wise("item", pa.array(numbers).cast(pa.string()), "_"))


def draw(generator, words, count):
    """Words whose frequency falls with their rank, as in logs."""
    return words.take((len(words) ** generator.random(count)).astype(np.int64) - 1)


def lists_of(values, rows, columns, longest=12):
    generator, table = np.random.default_rng(0), {}
    for column in range(columns):
        offsets = np.append(0, generator.integers(0, longest + 1, rows).cumsum()).astype(np.int32)
        table[f"f{column}"] = pa.ListArray.from_arrays(offsets, values(generator, offsets[-1]))
    return pa.table(table)


def in_turns(name, table, size, step, by_hand_on_rows, peer, target, **options):
    """An epoch of shuffled batches. The peer is given the same rows for nothing."""
    pipe = step(table.sample_batches(size, shuffle=True))
    plan = [np.array(rows) for rows in dx.BatchPlanner(table, size, shuffle=True)]

    def ours():
        pipe.set_epoch(0)
        return last_of(pipe)

    agrees = options.pop("agrees", True)
    theirs = Peer(peer, lambda: last_of(map(by_hand_on_rows, plan)), target, agrees)
    return Case(name, ours, [theirs], rounds=5, **options)


def take_and_encode(arrow, ids_of, rows):
    batch = {}
    for name, column in zip(arrow.schema.names, arrow.take(rows).columns, strict=True):
        lists = column.chunk(0)
        arrays = ids_of(lists.values), lists.offsets.to_numpy().astype(np.int64)
        batch[name] = [*map(torch.from_numpy, arrays)]
    return batch


def polars_hash(polars, words):
    return (polars.Series(words).hash().to_numpy() % (HASH_SIZE - 1) + 1).view(np.int64)


def index_in(known, words):
    return pc.index_in(words, known).fill_null(-1).to_numpy().astype(np.int64) + 2


def tensors_of(batch):
    return {
        name: [column.values, *column.offsets] if isinstance(column, dx.Ragged) else column
        for name, column in batch.items()
    }


def encoding_cases(polars):
    name = "30 columns of lists of up to 12 words"
    for count, rows, target in [(50_000, 8192, 4), (1_000_000, 1024, 25)]:
        words = make_words(count)
        arrow = lists_of(
            lambda generator, size, words=words: draw(generator, words, size), rows, 30
        )
        table = dx.Table.from_arrow(arrow)

        def step(encoder, pipe, names=arrow.schema.names):
            return pipe.encode(dict.fromkeys(names, encoder))

        for size in (1024, 32) if polars and count == 50_000 else ():
            yield in_turns(
                f"{name}, hashed, batches of {size:,}",
                table,
                size,
                partial(step, dx.Hash(HASH_SIZE)),
                partial(take_and_encode, arrow, partial(polars_hash, polars)),
                "Arrow's take and Polars's hash",
                3,
                agrees=False,  # Polars has a hash function of its own
            )
        yield in_turns(
            f"{name}, a vocabulary of {count:,}, batches of 1,024",
            table,
            1024,
            partial(step, dx.Vocabulary(words)),
            partial(take_and_encode, arrow, partial(index_in, words)),
            "Arrow's take and index_in",
            target,
            view=tensors_of,
        )


def join_with_compute(lists):
    values = np.concatenate([pc.list_flatten(column).to_numpy() for column in lists])
    lengths = np.concatenate([pc.list_value_length(column).to_numpy() for column in lists])
    return {"values": torch.from_numpy(values), "lengths": torch.from_numpy(lengths).long()}


def join_buffers(lists):
    values = np.concatenate([column.values.to_numpy() for column in lists])
    lengths = np.diff([column.offsets.to_numpy() for column in lists]).astype(np.int64)
    return {"values": torch.from_numpy(values), "lengths": torch.from_numpy(lengths.ravel())}


def jagged_case():
    arrow = lists_of(lambda generator, size: generator.integers(0, 10**6, size), 4096, 150)
    batch = arrow.to_batches()[0]
    case = in_turns(
        "150 id columns to keyed jagged, batches of 128",
        dx.Table.from_arrow(arrow),
        128,
        lambda pipe: pipe.to_keyed_jagged(arrow.schema.names),
        lambda rows: join_with_compute(arrow.take(rows).columns),
        "Arrow's take, list_flatten and NumPy",
        5,
        view=lambda jagged: (jagged["values"], jagged["lengths"]),
    )
    plan = np.random.default_rng(0).permutation(len(arrow)).reshape(-1, 128)

    def from_buffers():
        return last_of(join_buffers(batch.take(rows).columns) for rows in plan)

    case.peers.append(Peer("a record batch's take, and its buffers", from_buffers, agrees=False))
    return case


def request_case():
    words = make_words(50_000)
    request = lists_of(lambda generator, size: draw(generator, words, size), 1, 30).to_pylist()
    stage = dx.Encode(dict.fromkeys(request[0], dx.Vocabulary(words)))
    ids = {word: number for number, word in enumerate(words.to_pylist(), 2)}

    def with_a_dict():
        batch = {}
        for name in request[0]:
            values, offsets = [], [0]
            for row in request:
                values += [ids.get(word, 1) for word in row[name]]
                offsets.append(len(values))
            batch[name] = [torch.tensor(values, dtype=torch.int64), torch.tensor(offsets)]
        return batch

    peer = Peer("a dict and torch.tensor", with_a_dict, 2)
    return Case("one request of 30 fields", partial(stage, request), [peer], tensors_of)


def count_and_sort(words):
    counts = pa.Table.from_struct_array(pc.value_counts(words))
    return counts.sort_by([("counts", "descending"), ("values", "ascending")])["values"]


MEASURE_MEMORY = """
import sys, numpy as np, pyarrow as pa, datapipes_ext as dx
words = pa.array(np.arange(10**12, 10**12 + 50_000)).cast(pa.string())
dx.Vocabulary.fit(words.take(np.arange(100_000) % len(words)) for _ in range(int(sys.argv[1])))
print(pa.default_memory_pool().max_memory())
"""


def fitting_cases():
    for count in (50_000, 1_000_000):
        words = draw(np.random.default_rng(0), make_words(count), 10_000_000)
        yield Case(
            f"fit on ten million words, drawn from {count:,}",
            partial(dx.Vocabulary.fit, words),
            [Peer("value_counts and a sort", partial(count_and_sort, words), 1)],
            lambda result: hash(tuple(getattr(result, "words", None) or result.to_pylist())),
            rounds=3,
        )
    few, many = (
        int(subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, parts]))
        for parts in ("10", "100")
    )
    name = "fit on a stream: peak memory for ten million words over that for one million"
    yield Figure(name, f"{many / few:.2f}x", "1.1x", many / few <= 1.1)


def training_case(polars, torchrec, folder, size=1024, steps=32):
    words, path = make_words(50_000), Path(folder, "logs.parquet")
    arrow = lists_of(lambda generator, count: draw(generator, words, count), size * steps, 30)
    keys = arrow.schema.names
    arrow = arrow.append_column("label", pa.array(np.arange(len(arrow), dtype=np.float32) % 2))
    pq.write_table(arrow, path, row_group_size=8 * size)
    tables = [
        torchrec.EmbeddingBagConfig(HASH_SIZE, 16, name=key, feature_names=[key]) for key in keys
    ]
    bags, head = torchrec.EmbeddingBagCollection(tables), torch.nn.Linear(16 * len(keys), 1)
    for bag in bags.embedding_bags.values():
        bag.sparse = True
    optimizer = torch.optim.SGD([*bags.parameters(), *head.parameters()], lr=0.01)

    def train(batches):
        for batch in batches():
            scores = head(bags(torchrec.KeyedJaggedTensor(**batch["sparse"])).values())[:, 0]
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy_with_logits(scores, batch["label"]).backward()
            optimizer.step()

    def with_arrow_and_polars():
        """It shuffles as many rows as we do. It hashes them once, so batches take no text."""
        logs = pq.read_table(path).combine_chunks().to_batches()[0]
        ids = [
            pa.ListArray.from_arrays(lists.offsets, polars_hash(polars, lists.values))
            for lists in logs.select(keys).columns
        ]
        hashed, labels = pa.record_batch(ids, keys), logs["label"].to_numpy()
        for rows in np.random.default_rng(0).permutation(len(logs)).reshape(-1, size):
            sparse = {"keys": keys, **join_buffers(hashed.take(rows).columns)}
            yield {"sparse": sparse, "label": torch.from_numpy(labels[rows])}

    pipe = dx.read_parquet(path, batch_size=size, shuffle=True)
    pipe = pipe.encode(dict.fromkeys(keys, dx.Hash(HASH_SIZE))).to_keyed_jagged(keys, into="sparse")
    peer = Peer("pyarrow and Polars", partial(train, with_arrow_and_polars), 1.3, agrees=False)
    name = "training a TorchRec model from 30 columns of text in Parquet"
    return Case(name, partial(train, lambda: dx.Loader(pipe)), [peer], rounds=5, steps=steps)


def cases():
    polars, torchrec = optional("polars"), optional("torchrec")
    yield from encoding_cases(polars)
    yield jagged_case()
    yield request_case()
    yield from fitting_cases()
    if polars and torchrec:
        with tempfile.TemporaryDirectory() as folder:
            yield training_case(polars, torchrec, folder)

"""Packing documents of log-normal length into rows of 2,048 tokens."""

import collections
import itertools
import operator
import time
import tracemalloc
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

import datapipes_ext as dx

from .harness import Case, Figure, Peer, duration, optional

LENGTH = 2048


def draw_lengths(count, median=400):
    return np.random.default_rng(0).lognormal(np.log(median), 1, count).astype(np.int64) + 1


def corpus(lengths):
    offsets = np.cumsum([0, *lengths.tolist()]).astype(np.int32)
    tokens = np.random.default_rng(1).integers(1, 50_000, offsets[-1], dtype=np.int32)
    return pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})


def blank_table(lengths):
    """Tokens that are never written take no memory."""
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    tokens = np.zeros(offsets[-1], np.int8)
    return dx.Table.from_arrow({"input_ids": pa.LargeListArray.from_arrays(offsets, tokens)})


def first_batch(table):
    return next(iter(table.pack_sequences(LENGTH, 4, shuffle=True)))


def planning():
    lightbinpack = optional("lightbinpack")
    lengths = draw_lengths(1_000_000).clip(max=LENGTH)
    table, listed = blank_table(lengths), lengths.tolist()
    rows = {"ours": len(table.pack_sequences(LENGTH, shuffle=True))}
    if lightbinpack:
        rows["lightbinpack"] = len(lightbinpack.obfd(listed, LENGTH))
    fills = {name: lengths.sum() / count / LENGTH for name, count in rows.items()}
    value = ", ".join(f"{name} {fill:.3%}" for name, fill in fills.items())
    yield Figure("cells filled", value, "99.9%", fills["ours"] >= 0.999)
    peer = lightbinpack and Peer(
        "lightbinpack", partial(lightbinpack.obfd, listed, LENGTH), 2, False
    )
    yield Case(
        "plan a million documents, with the first batch",
        partial(first_batch, table),
        [peer],
        rounds=5,
    )


def planning_at_scale():
    def cost(table):
        start = time.perf_counter()
        first_batch(table)
        return (time.perf_counter() - start) / len(table)

    small, large = (blank_table(draw_lengths(n, 100).clip(max=LENGTH)) for n in (10**6, 10**7))
    small_cost, large_cost = (min(cost(table) for _ in range(3)) for table in (small, large))
    value = f"{duration(large_cost)} a document, and {duration(small_cost)} at a million"
    yield Figure("plan ten million documents", value, "within 2x", large_cost < 2 * small_cost)
    tracemalloc.start()
    first_batch(large)
    peak = tracemalloc.get_traced_memory()[1] / len(large)
    tracemalloc.stop()
    yield Figure("peak memory of that plan", f"{peak:.0f} bytes a document", "100", peak <= 100)


def our_epoch(arrow, size, through_loader):
    table = dx.Table.from_arrow(arrow)
    pipe = table.pack_sequences(LENGTH, size, overflow="truncate", shuffle=True).join_sequences(
        attention="positions"
    )
    return dx.Loader(pipe) if through_loader else pipe


def checksum(batches):
    return sum(batch["input_ids"].numpy().sum() for batch in batches)


def exhaust(epoch):
    collections.deque(epoch(), maxlen=0)


def by_hand(lightbinpack, arrow, size):
    """The fastest planner there is, and the fewest inputs that keep documents apart."""
    column = arrow["input_ids"].chunk(0)
    offsets, tokens = column.offsets.to_numpy(), column.values.to_numpy()
    starts, lengths = offsets.tolist(), np.diff(offsets).clip(max=LENGTH).tolist()
    rows, counting = lightbinpack.obfd(lengths, LENGTH), np.arange(LENGTH)
    rows = [rows[row] for row in np.random.default_rng(0).permutation(len(rows)).tolist()]
    for first in range(0, len(rows), size):
        chosen = rows[first : first + size]
        ids, positions = np.zeros((2, len(chosen), LENGTH), np.int64)
        for row, documents in enumerate(chosen):
            cell = 0
            for document in documents:
                start, length = starts[document], lengths[document]
                ids[row, cell : cell + length] = tokens[start : start + length]
                positions[row, cell : cell + length] = counting[:length]
                cell += length
        labels = np.where(positions == 0, -100, ids)
        batch = {"input_ids": ids, "labels": labels, "position_ids": positions}
        yield {name: torch.from_numpy(array) for name, array in batch.items()}


def with_trl(trl, datasets, arrow):
    """It gives Arrow columns, which a collator has yet to make into tensors."""
    datasets.disable_progress_bars()
    return trl.pack_dataset(datasets.Dataset(arrow), LENGTH).data["input_ids"]


def epochs():
    lightbinpack, datasets, trl = map(optional, ("lightbinpack", "datasets", "trl.data_utils"))
    for name, median, size, loader in [
        ("batches of 4", 400, 4, False),
        ("batches of 4, through Loader", 400, 4, True),
        ("batches of 32", 400, 32, False),
        ("batches of 4, short documents", 50, 4, False),
    ]:
        arrow = corpus(draw_lengths(12_000_000 // median // 2, median))
        ours, peers = partial(our_epoch, arrow, size, loader), []
        tokens = checksum(ours())  # each side makes other rows of the same tokens
        if lightbinpack:
            theirs = partial(by_hand, lightbinpack, arrow, size)
            assert checksum(theirs()) == tokens
            peers.append(Peer("lightbinpack and NumPy", partial(exhaust, theirs), 1, agrees=False))
        if trl and median == 400:
            packing = partial(with_trl, trl, datasets, arrow)
            assert pc.sum(pc.list_flatten(packing())).as_py() == tokens
            peers.append(Peer("TRL's pack_dataset alone", packing, 5, agrees=False))
        title = f"an epoch from Arrow to model inputs, {name}"
        yield Case(title, partial(exhaust, ours), peers)


def mixed_rows():
    """Pre-training from two corpora: each batch is a list of eight packed rows."""
    arrows = [corpus(draw_lengths(8_000, median).clip(max=LENGTH)) for median in (400, 200)]

    def ours():
        rows = [dx.Table.from_arrow(arrow).pack_sequences(LENGTH, shuffle=True) for arrow in arrows]
        return dx.Loader(dx.mix(rows).batch(8).join_sequences(attention="positions"))

    if lightbinpack := optional("lightbinpack"):
        theirs = partial(by_hand, lightbinpack, pa.concat_tables(arrows).combine_chunks(), 8)
        assert checksum(theirs()) == checksum(ours())
        peer = Peer("lightbinpack and NumPy", partial(exhaust, theirs), 1, agrees=False)
        yield Case(
            "an epoch of a mix of packed rows, in batches of 8", partial(exhaust, ours), [peer]
        )


def trying_a_model():
    if transformers := optional("transformers"):
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=49152, **sizes, **heads)
        )
        start = time.perf_counter()
        dx.JoinSequences(model=model)
        seconds = time.perf_counter() - start
        yield Figure("the check on a model of 135M weights", duration(seconds), "1 s", seconds <= 1)


def flatten_by_hand(rows):
    lists = [row["input_ids"] for row in rows]
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    ids = np.fromiter(itertools.chain.from_iterable(lists), np.int64, lengths.sum())
    positions = np.arange(len(ids)) - np.repeat(lengths.cumsum() - lengths, lengths)
    batch = {"input_ids": ids, "labels": np.where(positions, ids, -100), "position_ids": positions}
    return {name: torch.from_numpy(array[None]) for name, array in batch.items()}


def flattening():
    rows = [{"input_ids": ids} for ids in corpus(draw_lengths(16))["input_ids"].to_pylist()]
    peers = [Peer("np.fromiter", partial(flatten_by_hand, rows))]
    if transformers := optional("transformers"):
        theirs = transformers.DataCollatorWithFlattening(
            return_flash_attn_kwargs=True, return_seq_idx=True
        )
        peers.append(Peer("DataCollatorWithFlattening", partial(theirs, rows), 2))
    name = "JoinSequences as a collate_fn, 16 Python rows"
    inputs = operator.itemgetter("input_ids", "labels", "position_ids")
    yield Case(name, partial(dx.JoinSequences(attention="positions"), rows), peers, inputs)


def cases():
    yield from planning()
    yield from planning_at_scale()
    yield from epochs()
    yield from mixed_rows()
    yield from flattening()
    yield from trying_a_model()

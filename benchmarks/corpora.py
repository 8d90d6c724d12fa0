"""Pre-training from token files."""

import itertools
import logging
import os
import resource
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import torch

import datapipes_ext as dx
from tests.tables.token_files import megatron_index, sparse

from .harness import Case, Figure, Peer, duration, last_of, optional

LENGTH, TOKENS = 2048, 50_000_000


def write_corpus(folder, tokens=TOKENS):
    """Megatron's files of uint16 tokens, in documents of log-normal lengths with a mean of 800."""
    random = np.random.default_rng(0)
    lengths = random.lognormal(6.2, 1, tokens // 800).astype(np.int64) + 1
    path = folder / "corpus.bin"
    with path.open("wb") as file:
        for part in np.array_split(lengths, 100):
            random.integers(0, 50_000, part.sum(), np.uint16).tofile(file)
    path.with_suffix(".idx").write_bytes(megatron_index(lengths, [1] * len(lengths)))
    return path, lengths


def wrapped(table, rows):
    pipe = table.pack_sequences(LENGTH, rows, overflow="wrap", shuffle=True)
    return pipe.join_sequences(attention="positions")


def mixed(table, rows):
    source = partial(table.pack_sequences, LENGTH, overflow="wrap", shuffle=True)
    pipe = dx.mix({"a": source(seed=0), "b": source(seed=1)}, {"a": 3, "b": 1}, stop="never")
    return pipe.batch(rows).join_sequences(attention="positions")


def read(batches, count):
    return last_of(itertools.islice(batches, count))


class MegatronStyle:
    """Shuffled documents, cut into samples that are shuffled too. Its indexes are made ahead."""

    def __init__(self, path, lengths):
        random = np.random.default_rng(0)
        self.data, self.lengths = memoryview(np.memmap(path, np.uint8, "r")), lengths
        self.pointers = 2 * (np.cumsum(lengths) - lengths)
        self.documents = random.permutation(len(lengths))
        ends = np.cumsum(lengths[self.documents])
        cuts = np.arange(0, ends[-1], LENGTH)
        places = ends.searchsorted(cuts, "right")
        self.samples = np.stack([places, cuts - (ends - lengths[self.documents])[places]], 1)
        self.order = random.permutation(len(cuts) - 1)

    def sample(self, number):
        (first, start), (last, stop) = self.samples[number], self.samples[number + 1]
        parts = []
        for place in range(first, last + 1):
            document = self.documents[place]
            begin = start if place == first else 0
            end = stop if place == last else self.lengths[document]
            offset = self.pointers[document] + 2 * begin
            parts.append(np.frombuffer(self.data, np.uint16, end - begin, offset))
        return np.concatenate(parts)

    def read(self, rows, count):
        for numbers in self.order[: rows * count].reshape(count, rows):
            batch = torch.from_numpy(np.stack([*map(self.sample, numbers)]).astype(np.int64))
        return batch


def litdata_reader(folder, path):
    """Its shuffle is one of chunks, and then of the rows within each."""
    if not (litdata := optional("litdata")):
        return None
    logging.getLogger("litdata").setLevel(logging.ERROR)
    place, loader = str(folder / "litdata"), litdata.TokensLoader
    cache = litdata.streaming.Cache(place, chunk_size=LENGTH * 8192, item_loader=loader())
    for number, tokens in enumerate(np.array_split(np.fromfile(path, np.uint16), 1000)):
        cache[number] = tokens
    cache.done()
    cache.merge()

    def run(rows, count):
        samples = iter(litdata.StreamingDataset(place, item_loader=loader(LENGTH), shuffle=True))
        for _ in range(count):
            batch = np.stack([next(samples) for _ in range(rows)])
            batch = torch.from_numpy(batch.astype(np.int64))
        return batch

    return run


def cases():
    with tempfile.TemporaryDirectory() as folder:
        yield from warm(Path(folder))
        yield from cold(Path(folder))
        yield from starting(Path(folder))


def warm(folder):
    """Ours gives labels, positions and boundaries too. The peers give ids alone."""
    path, lengths = write_corpus(folder)
    tokens = dx.Table.from_tokens(path)
    arrow = dx.Table.write(tokens, folder / "corpus.arrow")
    megatron, litdata = MegatronStyle(path, lengths), litdata_reader(folder, path)
    for name, pipe, rows in [
        ("Megatron's files", wrapped(tokens, 8), 8),
        ("Megatron's files", wrapped(tokens, 32), 32),
        ("an Arrow file", wrapped(arrow, 8), 8),
        ("a mix of two sources", mixed(tokens, 8), 8),
    ]:
        count = 20_000 // rows
        peers = [
            Peer("a Megatron-style loop", partial(megatron.read, rows, count), 3, agrees=False),
            litdata and Peer("LitData", partial(litdata, rows, count), 1.3, agrees=False),
        ]
        run = partial(read, dx.Loader(pipe), count)
        yield Case(f"20,000 shuffled rows from {name}, {rows} by 2,048", run, peers, lambda _: 0, 5)


def evict(*paths):
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read():
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def cold(folder):
    path, _ = write_corpus(folder, 8 * TOKENS)
    stored = folder / "cold.arrow"
    dx.Table.write(dx.Table.from_tokens(path), stored)
    for name, opener in [
        ("Megatron's files", partial(dx.Table.from_tokens, path)),
        ("a bare file", partial(dx.Table.from_tokens, folder / "bare.bin", dtype="uint16")),
        ("an Arrow file", partial(dx.Table.open, stored)),
    ]:
        if not (folder / "bare.bin").exists():
            os.link(path, folder / "bare.bin")
        for count in (32, 1024):
            evict(path, path.with_suffix(".idx"), stored)
            before = bytes_read()
            read(dx.Loader(wrapped(opener(), 8).header(count)), count)
            ratio = (bytes_read() - before) / (2 * 8 * LENGTH * count)
            label = f"bytes read over bytes used, in {count:,} batches from {name} on a cold disk"
            yield Figure(label, f"{ratio:.1f}", "under 3", ratio < 3)


def first_batch(path, make_pipe, state=None):
    loader = dx.Loader(make_pipe(dx.Table.from_tokens(path, dtype="uint16")))
    if state:
        loader.load_state_dict(state)
    next(iter(loader))
    return loader.state_dict()


def time_and_memory(run):
    seconds = min(-time.perf_counter() + (run() and time.perf_counter()) for _ in range(5))
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def starting(folder):
    """Sparse files of ten billion tokens and of a trillion, with documents of 100,000."""

    def fixed(table):
        return table.sample_batches(8, shuffle=True).pad_nested(max_length=LENGTH)

    wrap = partial(wrapped, rows=8)
    for name, document, make_pipe in [
        ('"wrap" on a bare file', None, wrap),
        ('"wrap" with an index', 10**5, wrap),
        ("fixed batches with an index", 10**5, fixed),
    ]:
        paths = [sparse(folder / f"{n} by {document}.bin", 10**n, document) for n in (10, 12)]
        for verb in ("starting", "resuming"):
            states = [
                first_batch(path, make_pipe) if verb == "resuming" else None for path in paths
            ]
            small, large = (
                time_and_memory(partial(first_batch, path, make_pipe, state))
                for path, state in zip(paths, states, strict=True)
            )
            shown = [f"{duration(time)}, {peak >> 10:,} KB" for time, peak in (small, large)]
            label = f"{verb} {name}, on 10 billion tokens and on a trillion"
            is_flat = large[0] < 2 * small[0] and large[1] < 2 * small[1]
            yield Figure(label, " and ".join(shown), "flat", is_flat)

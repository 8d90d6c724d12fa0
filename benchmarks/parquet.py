"""Streaming Parquet files."""

import itertools
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import torch

import datapipes_ext as dx

from .by_hand import scatter
from .data import list_columns, real_file
from .harness import Case, Figure, Peer, last_of
from .slow_files import SlowFileSystem


def wide_table(rows, scalars=120, lists=12):
    """Counts, categories and measurements, a quarter of them with nulls, and short lists of ids."""
    random = np.random.default_rng(0)
    table = {}
    for column in range(scalars):
        values = random.random(rows, np.float32) if column % 2 else random.integers(0, 1000, rows)
        missing = random.random(rows) < 0.1 if column % 8 < 2 else None
        table[f"s{column}"] = pa.array(values, mask=missing)
    for column in range(lists):
        offsets = np.cumsum([0, *random.integers(0, 20, rows)], dtype=np.int32)
        items = random.integers(0, 10_000, offsets[-1])
        table[f"l{column}"] = pa.ListArray.from_arrays(offsets, items)
    return pa.table(table)


def pad_by_hand(batch):
    padded = {}
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        if isinstance(array, pa.ListArray):
            lengths, items = np.diff(array.offsets.to_numpy()), array.flatten().to_numpy()
            padded[name] = scatter(items, lengths)
        else:
            array = array.fill_null(0) if array.null_count else array
            padded[name] = torch.from_numpy(array.to_numpy(zero_copy_only=False, writable=True))
    return padded


def in_order_by_hand(path, size, columns=None):
    return last_of(map(pad_by_hand, pq.ParquetFile(path).iter_batches(size, columns=columns)))


def shuffled_by_hand(path, size):
    for window in pq.ParquetFile(path).iter_batches(32 * size):
        order = np.random.default_rng(0).permutation(window.num_rows)
        for start in range(0, len(order), size):
            batch = pad_by_hand(window.take(order[start : start + size]))
    return batch


def ours(path, size, *, loader=False, **options):
    pipe = dx.read_parquet(path, size, **options).pad_nested(fill_null=0)
    return last_of(dx.Loader(pipe) if loader else pipe)


def decode(path, size):
    return last_of(pq.ParquetFile(path).iter_batches(size))


def cases():
    with tempfile.TemporaryDirectory() as folder:
        yield from speed(Path(folder))
        yield from starting(Path(folder))
        yield from remote(Path(folder))
        yield from memory(Path(folder))


def speed(folder):
    path, by_hand = folder / "wide.parquet", "iter_batches and NumPy"
    pq.write_table(wide_table(51_200), path, row_group_size=25_600)
    name = "120 scalar and 12 list columns, batches of"
    floor = Peer("decoding alone", partial(decode, path, 8192), agrees=False)
    for size, target in ((512, 3), (4096, None)):
        peers = [Peer(by_hand, partial(in_order_by_hand, path, size), target), floor]
        yield Case(f"{name} {size:,}", partial(ours, path, size), peers, rounds=3)
    peer = Peer(by_hand, partial(in_order_by_hand, path, 512), 3)
    yield Case(f"{name} 512, Loader", partial(ours, path, 512, loader=True), [peer], rounds=3)
    peer = Peer("iter_batches, take and NumPy", partial(shuffled_by_hand, path, 512), 2, False)
    yield Case(f"{name} 512, shuffled", partial(ours, path, 512, shuffle=True), [peer], rounds=3)
    if invoices := real_file("retail_invoices.parquet"):
        columns = ["customer", "items", "quantities", "prices"]
        peer = Peer(by_hand, partial(in_order_by_hand, invoices, 64, columns))
        yield Case("invoices, batches of 64", partial(ours, invoices, 64, columns=columns), [peer])


def first_batch(path, state=None):
    loader = dx.Loader(dx.read_parquet(path, 512, shuffle=True))
    if state:
        loader.load_state_dict(state)
    return next(iter(loader))


def read_whole(path):
    return pq.ParquetFile(path).read()


def starting(folder):
    """The first shuffled batch draws on all the rows of these small files."""
    for columns, groups in ((300, 2), (3000, 2), (2, 300), (2, 3000)):
        path = folder / f"{columns} by {groups}.parquet"
        table = pa.table({f"c{column}": np.arange(256 * groups) for column in range(columns)})
        pq.write_table(table, path, row_group_size=256)
        peer = Peer("pyarrow's read", partial(read_whole, path), agrees=False)
        name = f"the first shuffled batch of {columns:,} columns in {groups:,} row groups"
        yield Case(name, partial(first_batch, path), [peer], lambda _: 0, rounds=3)


def resuming(path):
    loader = dx.Loader(dx.read_parquet(path, 512, shuffle=True))
    last_of(itertools.islice(loader, len(loader) * 9 // 10))
    fresh = Peer("a fresh start", partial(first_batch, path), 0.5, agrees=False)
    resume = partial(first_batch, path, loader.state_dict())
    return Case("resuming at 90%, shuffled", resume, [fresh], lambda _: 0, rounds=3)


def count_ours(path, **options):
    return sum(len(batch["c0"]) for batch in dx.read_parquet(path, 4096, **options))


def count_with_dataset(path, filesystem, columns):
    batches = ds.dataset(path, filesystem=filesystem).to_batches(columns=columns, batch_size=4096)
    return sum(map(len, batches))


def remote(folder):
    """Each side finds the files, reads their footers, and reads all their rows."""
    random, filesystem = np.random.default_rng(0), SlowFileSystem(0.03)
    table = pa.table({f"c{column}": random.random(400_000) for column in range(40)})
    wide, many = str(folder / "40 columns.parquet"), folder / "many"
    pq.write_table(table, wide, row_group_size=20_000)
    many.mkdir()
    for file in range(100):
        pq.write_table(table.select(range(4)).slice(2000 * file, 2000), many / f"{file}.parquet")
    for name, path, columns, shuffle in [
        ("40 columns in 20 row groups", wide, None, False),
        ("10 of those columns", wide, table.column_names[::4], False),
        ("100 small files", str(many), None, False),
        ("100 small files, shuffled", str(many), None, True),
    ]:
        peer = Peer("pyarrow.dataset", partial(count_with_dataset, path, filesystem, columns), 1)
        run = partial(count_ours, path, filesystem=filesystem, columns=columns, shuffle=shuffle)
        yield Case(f"30 ms for each request: {name}", run, [peer], rounds=3)


MEASURE_MEMORY = """
import re, sys, datapipes_ext as dx
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
list(dx.read_parquet(sys.argv[1], 256, shuffle=True))
before = peak()
for batch in dx.read_parquet(sys.argv[2], 256, shuffle=True):
    pass
print(peak() - before)
"""


def repeated_text(rows):
    texts = pa.array([f"{number:04}" * 2500 for number in range(50)])
    return pa.table({"text": texts.take(np.arange(rows) % 50)})


def memory(folder):
    kinds = {"8 list columns": list_columns(4000), "text that repeats": repeated_text(1000)}
    for name, group in kinds.items():
        paths = [folder / f"{name} {copies}.parquet" for copies in (0, 20, 200)]
        for path, groups in zip(paths, ([group[:100]], [group] * 20, [group] * 200), strict=True):
            with pq.ParquetWriter(
                path, group.schema, use_dictionary=["text"], compression="none"
            ) as writer:
                for each in groups:
                    writer.write_table(each)
        command = [sys.executable, "-c", MEASURE_MEMORY, paths[0]]
        small, large = (int(subprocess.check_output([*command, path])) for path in paths[1:])
        sizes = f"{20 * group.nbytes >> 20:,} and {200 * group.nbytes >> 20:,} MB"
        yield Figure(
            f"peak memory on {sizes} of {name}, with a buffer of 32 MB",
            f"{small} and {large} MB",
            "256 MB",
            large <= 256,
        )
    yield resuming(paths[2])

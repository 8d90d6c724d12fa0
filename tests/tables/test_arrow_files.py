import datetime
import decimal
import io
import mmap
import multiprocessing
import os
import pickle
import signal
import warnings
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import datapipes_ext as dx
from datapipes_ext.tables import writing
from datapipes_ext.tables.mapped import files, paging

from ..loader.ranks import as_rank
from ..reference import assert_same
from .token_files import bare

STORED = Path(__file__).parents[1] / "stored/table_format_1.arrow"
RICH = pa.table(
    {
        "id": [0, 1, 2],
        "input_ids": pa.array([[1, 2], [], [65535]], pa.list_(pa.uint16())),
        "lines": [[[1.5], []], [], [[2.5, 3.5]]],
        "vector": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "maybe": [1, None, 3],
        "flag": [True, False, True],
        "text": ["é", None, ""],
        "audio": [b"\0\1\2", b"", b"RIFF"],
        "kind": pa.array(["a", "b", "a"]).dictionary_encode(),
        "words": [["a"], [], ["b", "c"]],
        "user": [{"age": n, "name": "x"} for n in range(3)],
        "events": [[{"at": 1, "what": "y"}], [], []],
        "day": [datetime.date(2024, 1, n) for n in (1, 2, 3)],
        "price": [decimal.Decimal(text) for text in ("1.50", "22.00", "0.01")],
    }
)
PLAIN = RICH.select(["id", "input_ids", "text", "audio"])


def contents(table):
    def plain(column):
        if isinstance(column, dict):
            return {name: plain(field) for name, field in column.items()}
        return (column.dtype, column.tolist()) if hasattr(column, "dtype") else list(column)

    return plain(table[:])


def numbered(count, size=10):
    return ({"id": np.arange(start, start + size)} for start in range(0, count, size))


@pytest.fixture
def small_record_batches(monkeypatch):
    monkeypatch.setattr(writing, "_RECORD_BATCH_BYTES", 5000)


def as_dataset(folder):
    pq.write_table(RICH, folder / "a.parquet", row_group_size=2)
    return ds.dataset(folder / "a.parquet")


SOURCES = {
    "a table": lambda _: dx.Table.from_arrow(RICH),
    "a Subset": lambda _: Subset(dx.Table.from_arrow(RICH.take([2, 0, 1])), [1, 2, 0]),
    "pyarrow's table": lambda _: RICH,
    "a stream": lambda _: RICH.to_reader(1),
    "a dataset": as_dataset,
    "a scanner": lambda folder: as_dataset(folder).scanner(),
    "record batches": lambda _: RICH.to_batches(2),
    "Polars": lambda _: pl.DataFrame(RICH),
    "a pipe": lambda _: dx.Table.from_arrow(RICH).sample_batches(2),
    "a Loader": lambda _: dx.Loader(dx.Table.from_arrow(RICH).sample_batches(1), num_workers=2),
}


@pytest.mark.parametrize("source", SOURCES)
def test_what_is_written_opens_as_it_was(source, tmp_path):
    table = dx.Table.write(SOURCES[source](tmp_path), tmp_path / "new/a.arrow")
    expected = contents(dx.Table.from_arrow(RICH))
    assert contents(table) == contents(dx.Table.open(tmp_path / "new")) == expected
    assert os.listdir(tmp_path / "new") == ["a.arrow"]


def test_the_stored_table_opens():
    assert contents(dx.Table.open(STORED)) == contents(dx.Table.from_arrow(RICH))


@pytest.mark.parametrize(
    "data",
    [
        {"x": [[1], [2, 3]], "y": ["a", "b"]},
        pd.DataFrame({"x": [[1], [2, 3]], "y": ["a", "b"]}, [5, 3]),
        datasets.Dataset.from_dict({"x": [[2, 3], [1]], "y": ["b", "a"]}).select([1, 0]),
        [[{"x": [1], "y": "a"}], [], [{"y": "b", "x": torch.tensor([2, 3])}]],
        [{"x": [np.array([1])], "y": ("a",)}, {"x": torch.tensor([[2, 3]]), "y": ["b"]}],
        [{"x": [], "y": []}, pd.DataFrame({"x": [[1], [2, 3]], "y": ["a", "b"]})],
    ],
    ids=["a dict", "pandas", "datasets", "rows", "arrays", "frames"],
)
def test_other_forms_of_tables_and_batches(data, tmp_path):
    table = dx.Table.write(data, tmp_path / "a")
    assert contents(table) == {"x": (torch.int64, [[1], [2, 3]]), "y": ["a", "b"]}


def test_a_view_is_written_over_its_own_file(tmp_path, small_record_batches):
    table = dx.Table.write(({"x": [[n, n + 1, n + 2]]} for n in range(300)), tmp_path / "a")
    view = table.take(range(299, -1, -1)).windows(2)
    assert contents(dx.Table.write(view, tmp_path / "a")) == contents(view)


def test_no_rows_keep_their_columns(tmp_path):
    for data in (RICH[:0], dx.Table.from_arrow(RICH[:0])):
        table = dx.Table.write(data, tmp_path / "a")
        assert len(table) == 0 and table.column_names == RICH.column_names


def test_types_widen_until_the_first_rows_are_on_disk(tmp_path, small_record_batches):
    batches = [{"x": [[]], "y": [None]}, {"x": [[1]], "y": ["a"]}, {"x": [[0.1]], "y": [None]}]
    table = dx.Table.write(batches * 5, tmp_path / "a")
    assert table["x"].tolist() == [[], [1], [0.1]] * 5 and table["y"] == [None, "a", None] * 5
    with pytest.raises(ValueError, match=r'(?s)"id" is double, but it was int64.*batch 10 '):
        dx.Table.write([*numbered(100), {"id": [0.5]}], tmp_path / "a")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "no batch with a column"),
        ("a.parquet", "needs a table"),
        ([[1, 2]], "a dict of columns or a list of rows"),
        ([{"x": 1}], "a value for each row"),
        ([{"x": [1], "y": [1, 2]}], "length"),
        ([{"x": [1]}, {"y": [1]}], 'earlier batches had "x"'),
        ([{"x": [1]}, {"x": ["1"]}], "string, but it was int64"),
    ],
)
def test_a_write_that_fails_leaves_the_old_table(data, cause, tmp_path):
    dx.Table.write(PLAIN, tmp_path / "a")
    with pytest.raises((TypeError, ValueError), match=cause):
        dx.Table.write(data, tmp_path / "a")
    assert os.listdir(tmp_path) == ["a"] and len(dx.Table.open(tmp_path / "a")) == 3


def write_until_killed(path, calls):
    """Die at one of the calls that change what is on disk."""

    def count():
        nonlocal calls
        if (calls := calls - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)

    class Dying(io.FileIO):
        def write(self, data):
            count()
            return super().write(data)

    replace = os.replace
    writing.open, os.replace = Dying, lambda *paths: count() or replace(*paths)
    dx.Table.write(numbered(60), path)


def test_a_write_that_is_killed_at_any_point_leaves_the_old_table(tmp_path, small_record_batches):
    path = tmp_path / "a.arrow"
    dx.Table.write(PLAIN, path)
    for calls in range(100):
        writer = multiprocessing.get_context("fork").Process(
            target=write_until_killed, args=(path, calls)
        )
        writer.start()
        writer.join()
        if writer.exitcode != -signal.SIGKILL:
            break
        assert contents(dx.Table.open(tmp_path)) == contents(dx.Table.from_arrow(PLAIN))
    assert calls > 10 and dx.Table.open(tmp_path)["id"].tolist() == list(range(60))
    assert os.listdir(tmp_path) == ["a.arrow"]


def test_a_rank_writes_only_its_share_if_it_says_so(tmp_path):
    pipe = dx.Table.from_arrow({"id": range(10)}).sample_batches(2)
    for rank in (0, 1):
        with as_rank(rank, 2):
            with pytest.raises(ValueError, match="distributed=False"):
                dx.Table.write(dx.Loader(pipe), tmp_path / "all")
            assert len(dx.Table.write(dx.Loader(pipe, distributed=False), tmp_path / "all")) == 10
            dx.Table.write(dx.Loader(pipe, even=False), tmp_path / f"{rank}.arrow")
    assert sorted(dx.Table.open(tmp_path)["id"].tolist()) == list(range(10))


def test_two_writers_of_one_path_do_not_both_succeed(tmp_path):
    def interrupted():
        yield {"id": [1]}
        dx.Table.write({"id": [2]}, tmp_path / "a")

    with pytest.raises(RuntimeError, match="Another process"):
        dx.Table.write(interrupted(), tmp_path / "a")
    assert dx.Table.open(tmp_path / "a")["id"].tolist() == [2]


def test_writing_takes_bounded_memory_and_opening_none(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "_RECORD_BATCH_BYTES", 1 << 18)
    before, used = pa.total_allocated_bytes(), []

    def batches():
        for _ in range(200):
            used.append(pa.total_allocated_bytes() - before)
            yield {"audio": [bytes(20_000)], "ids": [[1] * 1000]}

    table = dx.Table.write(batches(), tmp_path / "a")
    assert max(used) < 1 << 20 and pa.total_allocated_bytes() - before < 1 << 16
    assert 10 < pa.ipc.open_file(tmp_path / "a").num_record_batches < 40 and len(table) == 200


def test_polars_and_datasets_read_what_is_written(tmp_path):
    path = str(tmp_path / "a.arrow")
    dx.Table.write(dx.Table.from_arrow(RICH), path)
    assert pl.read_ipc(path).to_dicts() == RICH.to_pylist()
    from datasets.packaged_modules.arrow.arrow import Arrow  # load_dataset would go online

    builder = Arrow(data_files=path, cache_dir=str(tmp_path / "cache"))
    builder.download_and_prepare()
    assert builder.as_dataset("train").to_list() == RICH.to_pylist()


def save_with_datasets(path):
    datasets.Dataset(PLAIN).save_to_disk(path, num_shards=2)
    datasets.load_from_disk(path).map(lambda row: row)  # which leaves a file of its own there


@pytest.mark.parametrize(
    "write",
    [
        lambda path: pl.DataFrame(PLAIN).write_ipc(path),
        lambda path: pl.DataFrame(PLAIN).write_ipc_stream(path, compression="zstd"),
        lambda path: pyarrow.feather.write_feather(PLAIN, path, chunksize=1),
        save_with_datasets,
    ],
)
def test_files_of_other_writers_open(write, tmp_path):
    write(tmp_path / "a")
    with warnings.catch_warnings(action="error"):
        assert contents(dx.Table.open(tmp_path / "a")) == contents(dx.Table.from_arrow(PLAIN))


def test_several_files_are_one_table(tmp_path):
    dx.Table.write({"a": [1], "b": ["x"]}, tmp_path / "1.arrow")
    dx.Table.write(pa.table({"c": pa.nulls(0)}), tmp_path / "2.arrow")
    dx.Table.write({"b": ["y"], "a": [2]}, tmp_path / "3.arrow")
    assert contents(dx.Table.open(tmp_path / "*")) == {"a": (torch.int64, [1, 2]), "b": ["x", "y"]}
    for other, cause in [({"a": [1]}, 'the columns "a", but'), ({"a": [1], "b": [1]}, "int64 in")]:
        dx.Table.write(other, tmp_path / "4.arrow")
        with pytest.raises(ValueError, match=rf"4\.arrow has {cause}.*1\.arrow"):
            dx.Table.open(tmp_path)


def test_bad_files_are_named(tmp_path):
    whole = STORED.read_bytes()
    pq.write_table(PLAIN, tmp_path / "a")
    for content in ((tmp_path / "a").read_bytes(), b"", whole[:-1], whole[:200], b"text\n" * 9):
        (tmp_path / "bad").write_bytes(content)
        with pytest.raises(ValueError, match=r"Cannot read .*/bad as Arrow IPC"):
            dx.Table.open(tmp_path / "bad")
    stream = pl.DataFrame(PLAIN).write_ipc_stream(None).getvalue()
    (tmp_path / "cut").write_bytes(stream[:-8])
    with pytest.warns(UserWarning, match="rows may be missing"):
        dx.Table.open(tmp_path / "cut")
    with pytest.raises(ValueError, match="Only a local file"):
        dx.Table.open("s3://bucket/a.arrow")


@pytest.mark.parametrize("item", ["abc", b"abc", {"a": "abc"}, ["a"] * 3, [1] * 3, [{"a": 1}] * 3])
def test_a_damaged_offset_raises(item, tmp_path):
    dx.Table.write(pa.table({"x": [item] * 4}), tmp_path / "a")
    offsets = (np.int32([0, 3, middle, 9, 12]).tobytes() for middle in (6, 2**30))
    (tmp_path / "b").write_bytes((tmp_path / "a").read_bytes().replace(*offsets))
    with pytest.raises(ValueError, match="ffset"):
        dx.Table.open(tmp_path / "b")[[1, 0]]


def test_lengths_count_items_and_bytes():
    table = dx.Table.open(STORED).take([2, 0, 1])
    found = {name: table.lengths(name).tolist() for name in ("lines", "words", "audio", "text")}
    assert found == {"lines": [1, 2, 0], "words": [2, 1, 0], "audio": [4, 3, 0], "text": [0, 2, 0]}
    assert_same(table.lengths("vector"), torch.tensor([2, 2, 2]))
    with pytest.raises(TypeError, match='"id" holds int64'):
        table.lengths("id")


def test_bytes_are_batched_by_size_without_being_read(monkeypatch):
    table = dx.Table.open(STORED).select(["audio"])
    monkeypatch.setattr("datapipes_ext.tables.columns.objects.ObjectColumn.to_list", None)
    assert len(table.sample_batches(by="audio", max_cells=6)) == 2


OPENERS = {
    "Arrow": lambda path, ids: dx.Table.write({"input_ids": [[n] for n in ids]}, path),
    "tokens": lambda path, ids: dx.Table.from_tokens(
        bare(path.with_name("new"), ids).replace(path), dtype="uint16", eos=ids[0]
    ),
}


def in_a_worker(table, context):
    loader = DataLoader(table, 10**6, num_workers=1, multiprocessing_context=context)
    batches = iter(loader)
    try:
        return next(batches)["input_ids"].values.tolist()
    finally:
        batches._shutdown_workers()  # the garbage collector would take five seconds


@pytest.mark.parametrize("kind", OPENERS)
def test_pickles_and_workers_open_the_file_again(kind, tmp_path):
    ids = list(range(5000))
    table = OPENERS[kind](tmp_path / "a", ids).select("input_ids")
    saved = pickle.dumps(table)
    assert len(saved) < 2000 and pickle.loads(saved)["input_ids"].values.tolist() == ids
    assert in_a_worker(table, "fork") == ids
    OPENERS[kind](tmp_path / "a", ids[::-1][1:])
    assert table["input_ids"].values.tolist() == ids
    for attempt in (lambda: pickle.loads(saved), lambda: in_a_worker(table, "fork")):
        with pytest.raises(ValueError, match="/a has changed since"):
            attempt()


def test_a_spawned_worker_opens_the_file_again(tmp_path):
    table = OPENERS["Arrow"](tmp_path / "a", [1, 2, 3]).take([2, 0]).with_columns(n=[1, 2])
    assert in_a_worker(table, "spawn") == [3, 1]


def test_a_new_worker_never_touches_a_file_that_was_cut_short(tmp_path):
    table = OPENERS["tokens"](tmp_path / "a", range(5000))
    os.truncate(tmp_path / "a", 10)
    with pytest.raises(ValueError, match="/a has changed since"):
        in_a_worker(table, "fork")


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_mapped_files_hold_no_descriptor():
    before = len(os.listdir("/proc/self/fd"))
    table = dx.Table.open([STORED] * 20)
    assert len(os.listdir("/proc/self/fd")) <= before and len(table) == 60


@pytest.mark.skipif(not files.CAN_ADVISE, reason="there is no madvise")
def test_a_batch_asks_for_its_own_pages_while_the_disk_is_busy(tmp_path, monkeypatch):
    size = 3 * mmap.PAGESIZE
    columns = {"audio": [bytes([n]) * size for n in range(1, 9)], "ids": np.ones((8, size), "u1")}
    table = dx.Table.write(columns, tmp_path / "a")
    hints = []
    monkeypatch.setattr(files, "_madvise", lambda *hint: hints.append(hint))
    monkeypatch.setattr(paging._disk, "is_busy", lambda: True)
    table[[6, 1, 2]]
    assert [hint[2] for hint in hints] == [mmap.MADV_WILLNEED] * 4
    asked = b"".join(pa.foreign_buffer(*hint[:2]).to_pybytes() for hint in hints[:2])
    assert [n for n in range(1, 9) if bytes([n]) * size in asked] == [2, 3, 7]
    monkeypatch.setattr(paging._disk, "is_busy", lambda: False)
    table[[0]]
    assert len(hints) == 4


def test_from_arrow_takes_what_with_columns_takes():
    import transformers

    columns = {
        "ragged": dx.pack_nested([[1], [2, 3]]),
        "array": np.eye(2),
        "tensors": [torch.ones(1), torch.ones(2)],
        "record": {"a": torch.ones(2, 3), "b": ["x", "y"]},
    }
    expected = dx.Table.from_arrow({"id": [0, 1]}).with_columns(**columns).select([*columns])
    assert contents(dx.Table.from_arrow(columns)) == contents(expected)
    encoding = transformers.BatchEncoding({"input_ids": [[1], [2, 3]], "mask": torch.ones(2, 2)})
    assert dx.Table.from_arrow(encoding)["input_ids"].tolist() == [[1], [2, 3]]
    assert dx.Table.from_arrow({"x": [0.1]})["x"].dtype == torch.float64
    with pytest.raises(ValueError, match='"b" has 1 rows, but "a" has 2'):
        dx.Table.from_arrow({"a": [1, 2], "b": np.eye(1)})


def test_list_views_of_text_keep_their_items():
    words = [["a", "b"], None, [], ["c", "d"]]
    column = pa.array(words, pa.list_view(pa.string_view()))
    assert dx.Table.from_arrow({"x": column})["x"] == words


def test_a_duckdb_relation_is_written(tmp_path):
    relation = pytest.importorskip("duckdb").sql("select range as x from range(3)")
    assert dx.Table.write(relation, tmp_path / "a.arrow")["x"].tolist() == [0, 1, 2]


def test_nanoseconds_survive_batches_of_python_objects(tmp_path):
    times = pa.array([[1001], []], pa.list_(pa.timestamp("ns", "UTC")))
    table = dx.Table.from_arrow({"at": times, "gap": pa.array([None, 1], pa.duration("ns"))})
    for data in (table.sample_batches(1), table[:], dx.Table.from_rows(table)):
        assert dx.Table.write(data, tmp_path / "a.arrow")[:] == table[:]


def test_a_stream_of_tensors_is_written(tmp_path):
    values = np.arange(12.0).reshape(2, 2, 3)
    arrow = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(values)})
    assert dx.Table.write(arrow, tmp_path / "a.arrow")["x"].tolist() == values.tolist()


def test_an_empty_list_beside_a_tensor_in_a_record_takes_the_type_of_later_ones(tmp_path):
    batches = [[{"x": {"words": words, "ids": torch.tensor([1])}}] for words in ([], ["a"])]
    assert dx.Table.write(batches, tmp_path / "a.arrow")["x"]["words"] == [[], ["a"]]


def test_a_streaming_dataset_is_written_as_its_rows(tmp_path):
    texts = datasets.Dataset.from_dict({"text": ["ab", "c"] * 200}).to_iterable_dataset()
    tokens = texts.map(lambda row: {"ids": [*row["text"].encode()]}, remove_columns="text")
    assert dx.Table.write(tokens, tmp_path / "a.arrow")["ids"].tolist() == [[97, 98], [99]] * 200

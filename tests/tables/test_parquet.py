import datetime
import os
import shutil
import time
import warnings

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
import torch
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

import datapipes_ext as dx
from benchmarks.slow_files import SlowFileSystem
from datapipes_ext.tables.parquet.files import ParquetFiles

from ..reference import assert_same
from .test_table import ROWS, form, hugging_face

readers = pytest.mark.parametrize(
    "read",
    [
        lambda paths, **options: dx.Table.from_parquet(paths, **options).sample_batches(3),
        lambda paths, **options: dx.read_parquet(paths, 3, **options),
    ],
    ids=["Table", "read_parquet"],
)


def write(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(
        rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), path, **options
    )
    return path


def ids(pipe):
    return [row for batch in pipe for row in batch["id"].tolist()]


WRITERS = {
    "pyarrow": lambda rows, path: write(path, rows, row_group_size=2, write_statistics=False),
    "pandas": lambda rows, path: (
        pd.DataFrame(rows, [9 - r["id"] ** 2 for r in rows]).convert_dtypes().to_parquet(path)
    ),
    "polars": lambda rows, path: pl.DataFrame(rows).write_parquet(path),
    "duckdb": lambda rows, path: duckdb.from_arrow(pa.Table.from_pylist(rows)).write_parquet(
        str(path)
    ),
    "datasets": lambda rows, path: hugging_face(rows).to_parquet(path),
}


@readers
@pytest.mark.parametrize("writer", WRITERS)
def test_every_writer_gives_the_same_batches(read, writer, tmp_path):
    WRITERS[writer](ROWS[:4], tmp_path / "a.parquet")
    write(tmp_path / "b.parquet", [dict(reversed(row.items())) for row in ROWS[4:]])
    expected = [dx.pad_nested(ROWS[start : start + 3], fill_null=0) for start in (0, 3, 6)]
    assert_same(list(read(tmp_path).pad_nested(fill_null=0)), expected)


@readers
def test_ways_to_name_files(read, tmp_path):
    files = [
        write(tmp_path / f"d[1]/{name}.parquet", ROWS[part])
        for name, part in (("a", slice(4)), ("b", slice(4, 7)))
    ]
    (tmp_path / "d[1]/_SUCCESS").touch()
    for paths in (files, files[0].parent, f"{tmp_path}/*/*.parquet", f"{tmp_path}/**/?.parquet"):
        assert ids(read(paths)) == list(range(7))
    assert ids(read(files[1].as_uri())) == [4, 5, 6]
    subtree = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    assert ids(read("*/a.*", filesystem=subtree)) == [0, 1, 2, 3]
    assert list(next(iter(read(files, columns=["name", "id"])))) == ["name", "id"]


@readers
@pytest.mark.parametrize("writer", ["pyarrow", "polars", "duckdb"])
def test_partition_folders_give_columns(read, writer, tmp_path):
    rows = pa.table({"id": [0, 1, 2], "key": [-5, 2**40, 2**40], "zip": ["007", "7", None]})
    folder, keys = tmp_path / "data", ["key", "zip"]
    if writer == "pyarrow":
        pq.write_to_dataset(rows, folder, partition_cols=keys)
    elif writer == "polars":
        pl.DataFrame(rows).write_parquet(folder, partition_by=keys)
    else:
        duckdb.from_arrow(rows).write_parquet(str(folder), partition_by=keys)
    files = sorted(folder.rglob("*.parquet"))
    for paths in (folder, f"{folder}/**/*.parquet", f"{folder}/*", files, [*folder.iterdir()]):
        (batch,) = read(paths)
        found = zip(batch["id"].tolist(), batch["key"].tolist(), batch["zip"], strict=True)
        assert sorted(found) == [(0, -5, "007"), (1, 2**40, "7"), (2, 2**40, None)]
    (file,) = folder.glob("*/zip=7/*")
    for paths in (file, [file], file.parent, f"{file.parent}/*"):
        (batch,) = read(paths)
        assert batch["key"].tolist() == [2**40] and batch["id"].tolist() == [1]


@readers
@pytest.mark.parametrize("order", [1, -1])
def test_a_file_whose_lists_are_all_empty(read, order, tmp_path):
    files = [write(tmp_path / "a", [{"x": []}]), write(tmp_path / "b", [{"x": [0.5]}])]
    assert next(iter(read(files[::order])))["x"].tolist() == [[], [0.5]][::order]


@readers
def test_bad_files_are_named(read, tmp_path):
    good = write(tmp_path / "good.parquet", ROWS)
    (tmp_path / "cut.parquet").write_bytes(good.read_bytes()[:-20])
    (tmp_path / "empty.parquet").touch()
    (tmp_path / "broken.parquet").write_bytes(b"PAR1" + bytes(200) + good.read_bytes()[204:])
    write(tmp_path / "words.parquet", [row | {"id": "a"} for row in ROWS])
    for name, cause in [
        ("cut", "magic bytes"),
        ("empty", "0 bytes"),
        ("broken", "Cannot read"),
        ("words", '"id" is string'),
    ]:
        with pytest.raises(ValueError, match=cause) as error:
            list(read([good, tmp_path / f"{name}.parquet"]))
        assert f"{name}.parquet" in str(error.value)
    assert "int64 in " + str(good) in str(error.value)
    for options in ({"columns": ["item"]}, {"schema": {"item": "int8"}}):
        with pytest.raises(ValueError, match=r'no column "item" in .*good.*"items"'):
            read(good, **options)
    for missing in ("none.parquet", "none*"):
        with pytest.raises(FileNotFoundError, match="none"):
            read(tmp_path / missing)


@readers
def test_zero_rows_give_zero_batches(read, tmp_path):
    pipe = read(write(tmp_path / "a.parquet", pa.Table.from_pylist(ROWS)[:0]))
    assert (len(pipe), list(pipe)) == (0, [])


def test_the_form_of_a_batch_never_depends_on_its_rows(tmp_path):
    rows = [row | {"deep": {"maybe": row["maybe"], "sure": 1}} for row in ROWS]
    batches = list(
        dx.read_parquet(write(tmp_path / "a", rows, row_group_size=2), 2, buffer_bytes=1)
    )
    assert all(form(batch) == form(dx.Table.from_parquet(tmp_path / "a")[:1]) for batch in batches)


@readers
def test_globs_over_spark_output(read, tmp_path):
    folder = tmp_path / "_runs"  # only names that a wildcard matches are passed over
    write(folder / "a.parquet/part-0.parquet", [{"id": 0}])
    write(folder / "a.parquet/_temporary/0/part-0.parquet", [{"id": 0}])
    write(folder / "_temporary/part-1.parquet", [{"id": 1}])
    write(folder / "b.parquet", [{"id": 1}])
    for note in ("_SUCCESS", "a.parquet/_SUCCESS", "a.parquet/.part-0.parquet.crc"):
        (folder / note).touch()
    for pattern in ("", "*", "**", "*.parquet", "**/*", "**/*.parquet", "[ab_]*"):
        assert ids(read(f"{folder}/{pattern}")) == [0, 1], pattern
    assert ids(read(f"{folder}/_temp*/*")) == [1]


@readers
def test_a_part_of_a_dataset_has_the_types_of_the_whole(read, tmp_path):
    folder = tmp_path / "lr=0.1/data"
    files = [write(folder / f"zip={key}/a.parquet", [{"id": 0}]) for key in ("007", "7")]
    for paths in (files[1], files[1:], f"{folder}/zip=7*", files[1].parent):
        (batch,) = read(paths)
        assert list(batch) == ["id", "zip"] and batch["zip"] == ["7"]
    assert next(iter(read(folder, columns=["zip"])))["zip"] == ["007", "7"]
    assert next(iter(read(folder, schema={"zip": "int16"})))["zip"].tolist() == [7, 7]


@readers
def test_a_key_that_some_files_hold_too_has_their_type(read, tmp_path):
    day = datetime.date(2024, 1, 2)
    write(tmp_path / "day=2024-01-01/a.parquet", [{"id": 0}])
    write(tmp_path / "day=2024-01-02/a.parquet", [{"id": 1, "day": day}])
    write(tmp_path / "old.parquet", [{"id": 2}])
    assert next(iter(read(tmp_path)))["day"] == [day.replace(day=1), day, None]


NOON = datetime.datetime(2024, 1, 1, 12)
LATER = NOON.replace(microsecond=5)
CODES = pa.dictionary(pa.int8(), pa.string())
DRIFTS = {
    "int width": (pa.array([1], pa.int8()), pa.array([2**40])),
    "int and float": (pa.array([1]), pa.array([0.5])),
    "in lists": (
        pa.array([[1]], pa.list_(pa.int8())),
        pa.array([[999]], pa.large_list(pa.int32())),
    ),
    "time unit": (pa.array([NOON], pa.timestamp("ms")), pa.array([LATER], pa.timestamp("us"))),
    "dictionary index": (pa.array(["a"], CODES), pa.array(["b"]).dictionary_encode()),
    "dictionary and text": (pa.array([["a"]], pa.list_(CODES)), pa.array([["b"]])),
    "null column": (pa.array([None]), pa.array(["a"])),
    "null field": (pa.array([{"a": None, "b": 1}]), pa.array([{"a": "x", "b": 2}])),
}


def plain(column):
    if isinstance(column, dict):
        fields = zip(*map(plain, column.values()), strict=True)
        return [dict(zip(column, row, strict=True)) for row in fields]
    return column if isinstance(column, list) else column.tolist()


@readers
@pytest.mark.parametrize("drift", DRIFTS)
def test_files_that_drift_are_unified(read, drift, tmp_path):
    for arrays in (DRIFTS[drift], DRIFTS[drift][::-1]):
        files = [write(tmp_path / str(n), pa.table({"x": x})) for n, x in enumerate(arrays)]
        (batch,) = read(files)
        assert plain(batch["x"]) == [x[0].as_py() for x in arrays]


@pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 21, reason="it cannot cast these structs")
@readers
def test_columns_and_fields_that_were_added_later_are_null_before(read, tmp_path):
    write(tmp_path / "a", [{"id": n, "deep": {"a": 1}} for n in range(3)])
    write(tmp_path / "b", [{"id": 3, "deep": {"b": 2, "a": 1}, "new": 5, "list": [1], "text": "x"}])
    pd.DataFrame({"id": [], "text": [], "other": []}).to_parquet(tmp_path / "no rows")
    early, late = read(tmp_path)
    assert form(early) == form(late) and list(early) == ["id", "deep", "new", "list", "text"]
    assert early["id"].dtype == early["deep"]["a"].dtype == torch.int64
    assert early["new"].tolist() == early["deep"]["b"].tolist() == early["text"] == [None] * 3
    assert (late["new"].tolist(), late["deep"]["b"].tolist()) == ([5], [2])
    assert early["list"].tolist() == [[]] * 3


@readers
def test_small_dictionaries_join_into_a_large_one(read, tmp_path):
    words = [f"w{n}" for n in range(300)]
    for start in (0, 100, 200):
        write(tmp_path / f"{start:03}", pa.table({"x": pa.array(words[start:][:100], CODES)}))
    assert [word for batch in read(tmp_path) for word in batch["x"]] == words


@readers
def test_lists_of_categories_in_several_row_groups(read, tmp_path):
    rows = [[f"w{n}"] for n in range(7)]
    path = write(tmp_path / "a", pa.table({"x": pa.array(rows, pa.list_(CODES))}), row_group_size=2)
    assert [row for batch in read(path) for row in batch["x"]] == rows


@readers
def test_a_schema_casts_what_it_names_and_loses_nothing(read, tmp_path):
    files = [
        write(tmp_path / "a", [{"id": 300, "x": [0.5], "code": 7}]),
        write(tmp_path / "b", [{"id": 1, "x": [1.5], "code": "n/a"}]),
    ]
    schema = pa.schema({"x": pa.list_(pa.float32(), 1), "code": pa.string()})
    (batch,) = read(files, schema=schema)
    assert_same(batch["x"], torch.tensor([[0.5], [1.5]]))
    assert batch["code"] == ["7", "n/a"] and batch["id"].tolist() == [300, 1]
    assert list(next(iter(read(files, schema=schema, columns=["code"])))) == ["code"]
    with pytest.raises(ValueError, match=r'"id" of .*/a is int64, and cannot be read as int8.*300'):
        list(read(files, schema={"id": pa.int8()}, columns=["id"]))
    with pytest.raises(TypeError, match="schema must be"):
        read(files, schema={"id": torch.int8})


@readers
def test_times_as_spark_writes_them(read, tmp_path):
    times = [NOON, datetime.datetime(9999, 12, 31)]
    path = write(tmp_path / "a", pa.table({"t": times}), flavor="spark", store_schema=False)
    assert next(iter(read(path)))["t"] == times
    seconds = [int(time.replace(tzinfo=datetime.UTC).timestamp()) for time in times]
    batch = next(iter(read(path, time_unit="s").pad_nested()))
    assert_same(batch["t"], torch.tensor(seconds))


@readers
def test_a_damaged_page_raises(read, tmp_path):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    path = write(tmp_path / "a.parquet", pa.table({"id": range(100)}), **options)
    assert ids(read(path)) == list(range(100))
    path.write_bytes(path.read_bytes().replace(np.int64([50, 51]).tobytes(), bytes(16)))
    with pytest.raises(ValueError, match=r"a\.parquet.*checksum"):
        list(read(path))


def rewrite(path, values, *, in_place):
    """Files that differ in nothing but the order of their values have the same footer."""
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    target = path if in_place else path.with_name("new")
    write(target, pa.table({"id": values}), row_group_size=50, **options)
    os.utime(target, ns=(time.time_ns(),) * 2)  # a filesystem's own clock moves in steps
    target.replace(path)
    return path


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("values", [range(99, -1, -1), range(150), range(50)])
@pytest.mark.parametrize("name", ["a", "b"])
def test_a_file_that_is_rewritten_in_mid_epoch_raises(in_place, values, name, tmp_path):
    files = [rewrite(tmp_path / each, range(100), in_place=True) for each in "ab"]
    batches = iter(dx.read_parquet(files, 10, buffer_bytes=1))
    next(batches)
    rewrite(tmp_path / name, values, in_place=in_place)
    with pytest.raises(ValueError, match=f"/{name} has changed"):
        list(batches)


def test_a_file_that_is_rewritten_between_epochs(tmp_path):
    path = rewrite(tmp_path / "a", range(100), in_place=True)
    pipe = dx.read_parquet(path, 10)
    for values in (range(100), range(99, -1, -1)):
        rewrite(path, values, in_place=False)
        assert ids(pipe) == list(values)
    rewrite(path, range(150), in_place=False)
    with pytest.raises(ValueError, match="/a has changed"):
        list(pipe)


class Remote(AsyncFileSystem):
    """Local files behind an event loop, as a cloud store's are."""

    failure = None

    async def _info(self, path, **options):
        return LocalFileSystem().info(path)

    async def _ls(self, path, detail=True, **options):
        return LocalFileSystem().ls(path, detail)

    async def _cat_file(self, path, start=None, end=None, **options):
        if Remote.failure:
            raise Remote.failure()
        return LocalFileSystem().cat_file(path, start, end)

    def _open(self, path, mode="rb", cache_type="readahead", **options):
        return AbstractBufferedFile(self, path, mode, cache_type=cache_type)


@pytest.mark.parametrize("wrap", [False, True])
def test_an_async_filesystem_works_in_forked_workers(wrap, tmp_path):
    write(tmp_path / "a.parquet", ROWS, row_group_size=2)
    filesystem = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(Remote())) if wrap else Remote()
    pipe = dx.read_parquet(f"{tmp_path}/*.parquet", 2, filesystem=filesystem)
    loader = dx.Loader(pipe, num_workers=2, multiprocessing_context="fork", timeout=60)
    assert sorted(ids(loader)) == ids(pipe) == list(range(7))


@pytest.mark.parametrize("failure", [TimeoutError, lambda: ConnectionResetError(104, "reset")])
def test_a_filesystem_error_keeps_its_type_and_names_the_file(failure, tmp_path, monkeypatch):
    path = str(write(tmp_path / "a.parquet", ROWS))
    pipe = dx.read_parquet(path, 1, filesystem=Remote(), buffer_bytes=1)
    # More files than are fetched ahead, so that the failure comes in mid-epoch.
    batches = iter(dx.read_parquet([path] * 40, 7, filesystem=Remote(), buffer_bytes=1))
    next(batches)
    monkeypatch.setattr(Remote, "failure", failure)
    opens = lambda: dx.Table.from_parquet(path, filesystem=Remote())  # noqa: E731
    for attempt in (opens, lambda: list(pipe), lambda: list(batches)):
        with pytest.raises(type(failure())) as error:
            attempt()
        assert path in str(error.value) and not isinstance(error.value, ValueError)


@readers
def test_an_fsspec_filesystem_takes_its_own_urls(read, tmp_path):
    write(tmp_path / "k=1/a.parquet", ROWS)
    for pattern in ("", "/", "/*/*.parquet", "/k=1/a.parquet"):
        pipe = read(f"file://{tmp_path}{pattern}", filesystem=LocalFileSystem())
        assert ids(pipe) == list(range(7)) and next(iter(pipe))["k"].tolist() == [1] * 3


def digest(paths):
    return ParquetFiles(paths, None, None).digest


@pytest.mark.parametrize("rows", [100, 100_000])
def test_the_digest_tells_the_same_rows_in_another_order(rows, tmp_path):
    options = {"compression": "none", "use_dictionary": False, "row_group_size": rows // 4}
    values = np.arange(rows).reshape(4, -1)
    path = write(tmp_path / "old/a", pa.table({"id": values.ravel()}), **options)
    values[2] = values[2, ::-1]
    other = write(tmp_path / "new/a", pa.table({"id": values.ravel()}), **options)
    assert pq.read_metadata(path).equals(pq.read_metadata(other))
    assert digest(path) != digest(other)
    assert digest(path) == digest(shutil.copy(path, tmp_path / "moved"))


@readers
def test_the_row_groups_count_if_the_footer_has_a_total_of_no_rows(read, tmp_path):
    path = write(tmp_path / "a", pa.table({"id": range(7)}), row_group_size=4)
    # In Thrift: the next field is an int64 with the value 7, and then a list of two structs.
    path.write_bytes(path.read_bytes().replace(b"\x16\x0e\x19\x2c", b"\x16\x00\x19\x2c"))
    assert pq.read_metadata(path).num_rows == 0
    assert ids(read(path)) == list(range(7))


@readers
@pytest.mark.parametrize(
    ("log", "folder", "library"),
    [
        ("_delta_log/00000000000000000000.json", "", "deltalake"),
        (".hoodie/hoodie.properties", "", "hudi"),
        ("metadata/v1.metadata.json", "data/", "pyiceberg"),
    ],
)
def test_a_table_format_is_read_only_as_a_list_of_files(read, log, folder, library, tmp_path):
    table = tmp_path / "lake/events"
    file = write(table / f"{folder}k=1/a.parquet", [{"id": 0}])
    (table / log).parent.mkdir()
    (table / log).write_text("{}")
    for paths in (table, table.parent, file.parent, f"{table}/**/*.parquet", f"{file.parent}/*"):
        with pytest.raises(ValueError, match=f"lake/events/ is a table of .* {library}"):
            read(paths)
    write(tmp_path / "lake/events2/data/a.parquet", [{"id": 1}])
    write(tmp_path / "lake/events2/metadata/b.parquet", [{"id": 2}])
    assert ids(read([file])) == [0] and ids(read(f"{tmp_path}/lake/*2/*/*")) == [1, 2]
    assert ids(read(tmp_path / "lake/events2/data")) == [1]


WORDS = [["a", "b"], None, [], ["c", "d", "e"]]
VIEWS = [pa.list_view(pa.string_view()), pa.large_list_view(pa.string())]
with_views = pytest.mark.skipif(int(pa.__version__.split(".")[0]) < 25, reason="it stores none")


@with_views
@readers
@pytest.mark.parametrize("kind", VIEWS, ids=str)
@pytest.mark.parametrize(
    ("nest_type", "nest"),
    [
        (lambda kind: kind, lambda row: row),
        (pa.list_, lambda row: [row, row]),
        (lambda kind: pa.list_(kind, 1), lambda row: [row]),
        (lambda kind: pa.struct({"a": kind}), lambda row: {"a": row}),
        (lambda kind: pa.map_(pa.string(), kind), lambda row: [("a", row)]),
    ],
)
def test_list_views_are_read_as_lists(read, kind, nest_type, nest, tmp_path):
    views, lists = (
        write(tmp_path / name, pa.table({"x": pa.array(map(nest, WORDS), nest_type(own))}))
        for name, own in (("views", kind), ("lists", pa.list_(pa.string())))
    )
    expected = list(read([lists, lists]))
    assert list(read([views, views])) == list(read([views, lists])) == expected
    assert list(read([lists, views], schema={"x": nest_type(kind)})) == expected


@with_views
def test_list_views_are_packed(tmp_path):
    tokens = pa.array([[1, 2], [3], [4, 5, 6]], pa.list_view(pa.int32()))
    path = write(tmp_path / "a", pa.table({"input_ids": tokens}))
    (batch,) = dx.read_parquet(path, 2).pack_sequences(3, 2)
    assert sorted(batch["input_ids"].tolist()) == [[[1, 2], [3]], [[4, 5, 6]]]


def test_only_a_buffer_with_a_small_part_of_a_few_row_groups_is_a_poor_shuffle(tmp_path):
    def files(group):
        path = write(tmp_path / str(group), pa.table({"id": range(4000)}), row_group_size=group)
        return ParquetFiles(path, None, None)

    with pytest.warns(UserWarning, match=r"about 2,000 rows.*Table\.write"):
        files(2000).warn_if_poorly_shuffled(100, 8)
    with warnings.catch_warnings(action="error"):
        files(2000).warn_if_poorly_shuffled(2000, 8)
        files(100).warn_if_poorly_shuffled(100, 40)


def distant(seconds=0.0):
    filesystem = SlowFileSystem(seconds, skip_instance_cache=True)
    return filesystem, filesystem.log


@pytest.mark.parametrize("shuffle", [False, True])
def test_requests_for_a_remote_file_are_merged(shuffle, tmp_path):
    columns = {f"c{n}": np.arange(4000) + n for n in range(40)}
    path = write(tmp_path / "a", pa.table({"id": range(4000), **columns}), row_group_size=1000)
    remote, log = distant()
    batches = list(dx.read_parquet(str(path), 100, filesystem=remote, shuffle=shuffle))
    assert_same(batches, list(dx.read_parquet(path, 100, shuffle=shuffle)))
    assert len(log.reads) < 40  # of 164 chunks of columns


@pytest.mark.parametrize("shuffle", [False, True])
def test_remote_files_are_read_side_by_side(shuffle, tmp_path):
    for file in range(20):
        write(tmp_path / f"{file:02}", pa.table({"id": np.arange(10) + 10 * file}))
    remote, log = distant(0.02)
    pipe = dx.read_parquet(str(tmp_path), 10, filesystem=remote, shuffle=shuffle)
    assert log.most_at_once > 4
    log.most_at_once = 0
    assert sorted(ids(pipe)) == list(range(200)) and log.most_at_once > 4


@pytest.mark.parametrize("limit", ["_AHEAD_BYTES", "_WHOLE_GROUP_BYTES"])
def test_what_is_fetched_ahead_has_a_limit(limit, tmp_path, monkeypatch):
    monkeypatch.setattr("datapipes_ext.tables.parquet.cursors._MERGED_BYTES", 1)
    monkeypatch.setattr(f"datapipes_ext.tables.parquet.cursors.{limit}", 100_000)
    options = {"row_group_size": 20_000, "use_dictionary": False, "compression": "none"}
    path = write(tmp_path / "a", pa.table({"id": range(400_000)}), **options)
    remote, log = distant()
    pipe = dx.read_parquet(str(path), 1000, filesystem=remote, buffer_bytes=50_000)
    next(iter(pipe))
    assert sum(log.reads) < path.stat().st_size / 3
    assert ids(pipe) == list(range(400_000))


def test_a_remote_file_that_is_rewritten_in_mid_epoch_raises(tmp_path):
    files = [str(rewrite(tmp_path / f"{n:02}", range(100), in_place=True)) for n in range(40)]
    batches = iter(dx.read_parquet(files, 10, buffer_bytes=1, filesystem=distant()[0]))
    next(batches)
    rewrite(tmp_path / "39", range(99, -1, -1), in_place=False)
    with pytest.raises(ValueError, match="/39 has changed"):
        list(batches)

import datetime
import decimal
import os
import pickle
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

import datapipes_ext as dx

from ..reference import assert_same
from ..strategies import axis_options, batches

NUMBERS = st.none() | st.integers(-(2**31), 2**31 - 1)
COLUMNS = {
    "number": (pa.int64(), NUMBERS),
    "flags": (pa.large_list(pa.bool_()), st.lists(st.none() | st.booleans(), max_size=3)),
    "lists": (pa.list_(pa.list_(pa.int32())), st.lists(st.lists(NUMBERS, max_size=3), max_size=3)),
    "pair": (pa.list_(pa.int32(), 2), st.lists(NUMBERS, min_size=2, max_size=2)),
    "text": (pa.string(), st.none() | st.text(max_size=3)),
    "view": (pa.string_view(), st.none() | st.text(max_size=3)),
    "words": (pa.list_(pa.string()), st.lists(st.text(max_size=2), max_size=2)),
    "code": (pa.dictionary(pa.int8(), pa.string()), st.sampled_from(["a", "b", None])),
    "time": (pa.timestamp("us"), st.none() | st.datetimes()),
    "price": (pa.decimal128(5, 2), st.decimals(-9, 9, places=2)),
    "nested": (pa.struct({"x": pa.int32()}), st.fixed_dictionaries({"x": NUMBERS})),
}
SCHEMA = pa.schema({name: kind for name, (kind, _) in COLUMNS.items()})
ROW = st.fixed_dictionaries({name: values for name, (_, values) in COLUMNS.items()})


def plain(value):
    if isinstance(value, dict):
        return {key: plain(field) for key, field in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def join(first, *others):
    return first._with(first._store.joined(*(other._store for other in others)))


def form(column):
    if isinstance(column, dict):
        return {key: form(field) for key, field in column.items()}
    return (
        isinstance(column, list) or type(column),
        getattr(column, "dtype", None),
        getattr(column, "ndim", None),
    )


@given(st.lists(st.lists(ROW, max_size=3), min_size=1, max_size=3), st.data())
def test_a_table_gives_back_its_rows(chunks, data):
    rows = [row for chunk in chunks for row in chunk]
    arrow = pa.concat_tables(pa.Table.from_pylist(chunk, SCHEMA) for chunk in chunks)
    table = dx.Table.from_arrow(arrow)
    assert [plain(row) for row in table] == [plain(table[i]) for i in range(len(table))] == rows
    chosen = data.draw(st.lists(st.integers(-len(rows), len(rows) - 1))) if rows else []
    expected = {name: [rows[row][name] for row in chosen] for name in COLUMNS}
    expected["nested"] = {"x": [field["x"] for field in expected["nested"]]}
    assert plain(table[chosen]) == plain(pickle.loads(pickle.dumps(table))[chosen]) == expected
    assert form(table[chosen]) == form(table[:]) == form(table[[]])


@given(batches(), st.data())
def test_padding_while_gathering_equals_gathering_and_then_padding(batch, data):
    rows, depth, dtype = batch
    dense = data.draw(st.booleans())
    ragged = dx.pack_nested(rows, dtype=dtype, ndim=depth + 1)
    if dense:
        ragged = dx.Ragged(ragged.values[:, None].repeat(1, 2), ragged.offsets)
    chunks = pa.chunked_array([ragged.to_arrow()] * data.draw(st.integers(1, 3)))
    pipe = dx.Table.from_arrow({"x": chunks}).sample_batches(3, shuffle=True)
    options = data.draw(axis_options(depth + dense)) | {
        "padding": data.draw(st.integers(0, 1)),
        "mask": True,
    }
    options["dtype"] = data.draw(st.sampled_from([None, {"x": torch.float64}]))
    fused = list(pipe.pad_nested(**options))
    pipe.set_epoch(0)
    assert_same(fused, [dx.pad_nested(columns, **options) for columns in pipe])


ROWS = [
    {"id": row, "items": list(range(row % 3)), "name": f"row {row}", "maybe": row or None}
    for row in range(7)
]


def hugging_face(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


@pytest.mark.parametrize(
    "load",
    [
        dx.Table.from_rows,
        lambda rows: dx.Table.from_arrow(pa.RecordBatch.from_pylist(rows)),
        lambda rows: dx.Table.from_arrow(pa.Table.from_pylist(rows).to_reader(2)),
        lambda rows: dx.Table.from_arrow(pl.DataFrame(rows)),
        lambda rows: dx.Table.from_arrow(pd.DataFrame(rows, range(7, 0, -1)).convert_dtypes()),
        lambda rows: dx.Table.from_arrow(hugging_face(rows)),
        lambda rows: dx.Table.from_arrow(
            hugging_face(rows * 2).shuffle(0).sort("id").select(range(0, 14, 2))
        ),
    ],
)
def test_every_origin_gives_the_same_batches(load):
    table = load(ROWS)
    assert_same(
        list(table.sample_batches(4).pad_nested(fill_null=-1)),
        [dx.pad_nested(part, fill_null=-1) for part in (ROWS[:4], ROWS[4:])],
    )
    assert [batch["id"].tolist() for batch in table.sample_batches(3, by="items")][:1] == [
        [0, 3, 6]
    ]
    assert "items: list<int64>, lengths 0-2 (mean 0.9)" in repr(table)


def test_polars_text():
    frame = pl.DataFrame({"words": [["a"], []], "spans": [[{"tag": "b"}], []], "kind": ["c", "d"]})
    frame = frame.with_columns(pl.col("kind").cast(pl.Categorical))
    assert dx.Table.from_arrow(frame)[[0, 1]] == frame.to_dict(as_series=False)


def test_a_null_raises_only_when_it_is_made_into_a_tensor():
    batch = dx.to_device(dx.pack_nested(dx.Table.from_rows(ROWS)[:2]), "cpu")
    with pytest.raises(ValueError, match=r'batch\["maybe"\]\[0\].*fill_null'):
        dx.pad_nested(batch)
    assert dx.pad_nested(dx.Table.from_rows(ROWS)[1:3])["maybe"].tolist() == [1, 2]


def test_from_rows_keeps_dtypes_and_objects():
    day, price = datetime.date(2020, 1, 1), decimal.Decimal("1.5")
    rows = [{"x": torch.ones(n, 2).bfloat16(), "meta": (day, price)} for n in (1, 2)]
    batch = dx.Table.from_rows(rows)[[1]]
    assert_same(batch["x"][0], rows[1]["x"])
    assert batch["meta"] == {0: [day], 1: [price]}
    with pytest.raises(ValueError, match=r'batch\[1\] has the extra key "b"'):
        dx.Table.from_rows([{"a": 1}, {"a": 1, "b": 2}])


def test_a_data_loader_takes_the_batched_path(monkeypatch):
    table, calls = dx.Table.from_rows(ROWS), []
    expected, take = table[:4], table._store.defer
    monkeypatch.setattr(table._store, "defer", lambda rows: calls.append(len(rows)) or take(rows))
    stage = dx.PadNested(fill_null=0)
    assert_same(next(iter(DataLoader(table, 4, collate_fn=stage))), stage(expected))
    assert_same(next(iter(DataLoader(table, 4))), expected)
    assert [plain(row) for row in next(iter(DataLoader(table, 4, collate_fn=list)))] == ROWS[:4]
    assert calls == [4, 4, 4]


@pytest.mark.parametrize("finish", [dx.pad_nested, default_collate])
@pytest.mark.parametrize("edited", [1, 3])
def test_a_collate_fn_may_edit_its_rows(finish, edited):
    def collate(rows):
        for row in range(edited):
            rows[row]["id"] = rows[row]["id"] + 100
        if edited > 1:
            rows.sort(key=lambda row: -row["id"])
        return finish(rows)["id"].tolist()

    (ids,) = DataLoader(dx.Table.from_rows({"id": row} for row in range(3)), 3, collate_fn=collate)
    assert ids == ([100, 1, 2] if edited == 1 else [102, 101, 100])


def test_a_subclass_may_make_its_own_rows():
    class Shifted(dx.Table):
        def __getitem__(self, index):
            return {"id": super().__getitem__(index)["id"] + 100}

    table = Shifted.from_rows(ROWS[:2])
    for loader in (DataLoader(table, 2), table.sample_batches(2).pad_nested()):
        assert next(iter(loader))["id"].tolist() == [100, 101]


def test_text_that_is_null_throughout_a_batch_stays_a_list():
    pipe = dx.Table.from_arrow({"text": ["a", None]}).sample_batches(1)
    loader = dx.Loader(pipe, num_workers=1, device="cpu", on_device=dx.PadNested(fill_null=0))
    assert list(loader) == [{"text": ["a"]}, {"text": [None]}]


def test_mapped_data_stays_mapped_and_unchanged(tmp_path):
    arrow = pa.table({"x": pa.array(np.arange(100_000).reshape(-1, 100).tolist())})
    with pa.ipc.new_file(tmp_path / "data.arrow", arrow.schema) as writer:
        writer.write(arrow)
        writer.write(arrow)
    mapped = pa.ipc.open_file(pa.memory_map(str(tmp_path / "data.arrow"))).read_all()
    table = dx.Table.from_arrow(mapped)
    addresses = [piece.ctypes.data for piece in table._store.columns["x"].values.arrays]
    assert addresses == [chunk.values.buffers()[1].address for chunk in mapped["x"].chunks]
    table[:]["x"].values.zero_()
    assert table[1999]["x"].tolist() == list(range(99_900, 100_000))


def own_megabytes(batch):
    """Pages from a fork are anonymous but not private; those of a mapped file are the reverse."""
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    return batch["x"].sum().item(), min(
        int(line.split()[1]) >> 10
        for line in lines
        if line.startswith(("Anonymous", "Private_Dirty"))
    )


@pytest.mark.skipif(not os.path.exists("/proc/self/smaps_rollup"), reason="needs Linux")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_share_the_table(context):
    def worker_memory(megabytes):
        values = np.ones(megabytes << 20, np.uint8)
        table = dx.Table.from_arrow({"x": pa.FixedSizeListArray.from_arrays(values, 1 << 20)})
        pipe = table.sample_batches(1).map(own_megabytes)
        results = list(DataLoader(pipe, None, num_workers=1, multiprocessing_context=context))
        assert [total for total, _ in results] == [1 << 20] * megabytes
        return results[-1][1]

    assert worker_memory(200) - worker_memory(4) < 100


def test_editing_rows_leaves_the_table_unchanged():
    def make():
        objects = {"events": [{"tags": ["a"]}], "words": ["b"], "seen": {1}, "raw": bytearray(1)}
        return objects | {"name": "\udc80", "items": np.zeros(2, np.int64)}

    def edit(row):
        row["events"][0]["tags"].append("z")
        row["words"].append("z")
        row["seen"].add(2)
        row["raw"][0] = row["items"][0] = 1

    rows = [make(), make()]
    table = dx.Table.from_rows(rows)
    for row in (*rows, table[0], *table, *next(iter(DataLoader(table, 2, collate_fn=list)))):
        edit(row)
    assert [plain(row) for row in table] == [plain(make())] * 2


def test_an_object_that_rows_share_is_stored_once_and_one_with_no_copy_is_kept():
    shared, lock = [{"word": str(n)} for n in range(100)], threading.Lock()
    table = dx.Table.from_rows({"shared": shared, "lock": lock} for _ in range(2))
    first, second = table._store.columns["shared"].chunks[0]
    assert first is second is not shared
    assert table[1] == {"shared": shared, "lock": lock}

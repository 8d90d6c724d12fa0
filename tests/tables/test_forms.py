"""A table gives what collating its source directly gives."""

import copy
import io
import pickle

import awkward as ak
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

import datapipes_ext as dx

from ..reference import assert_same
from .test_table import join, plain

EVENT = pa.struct({"item": pa.int32(), "at": pa.float64(), "kind": pa.string()})
EVENTS = [[{"item": 1, "at": 1.7e9 + 0.5, "kind": "a"}] * 2, [{"item": 2, "at": 0, "kind": "b"}]]
COLUMNS = {
    "map": (pa.array([[(2**40, 0.1)], [], None, []], pa.map_(pa.int64(), pa.float64())), {}),
    "map of structs": (
        pa.array([[("a", EVENTS[0][0])], [], None, []], pa.map_(pa.string(), EVENT)),
        {},
    ),
    "nulls": (pa.nulls(4), {"fill_null": -1}),
    "some nulls": (pa.array([1, None, 3, 4], pa.int8()), {"fill_null": -1}),
    "vector": (pa.array([[1, 2], None, None, None], pa.list_(pa.int32(), 2)), {"fill_null": -1}),
    "full vector": (
        pa.array([[1, 2], [3, 4], None, None], pa.list_(pa.int8(), 2)),
        {"fill_null": 9},
    ),
    "events": (pa.array([*EVENTS, [], None], pa.list_(EVENT)), {"how": {"x": "pad"}}),
    "unnamed events": (pa.array([*EVENTS, [], None], pa.list_(EVENT)), {}),
    "awkward words": (ak.to_arrow(ak.Array([["a"], ["b", "c"], [], []])), {}),
    "periods": (pa.array(pd.period_range("2020", periods=4, freq="D")), {}),
    "awkward record": (ak.to_arrow(ak.Array([{"a": [0.1], "b": 1}, {"a": [], "b": 2}] * 2)), {}),
    "awkward events": (ak.to_arrow(ak.Array([*EVENTS, [], []])), {"how": {"x": "pad"}}),
}


def saved(batch):
    torch.save(batch, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only="Period" not in repr(batch))


@pytest.mark.parametrize("name", COLUMNS)
def test_nested_arrow_types(name, tmp_path):
    column, options = COLUMNS[name]
    arrow = pa.table({"x": pa.chunked_array([column[:1], column[1:]])})
    expected = [dx.pad_nested(arrow[start : start + 2], **options) for start in (0, 2)]
    table = dx.Table.from_arrow(arrow)
    assert_same(join(table, table)[4:], table[:])
    assert_same(list(table.sample_batches(2).pad_nested(**options)), expected)
    assert_same(list(DataLoader(table, 2, collate_fn=dx.PadNested(**options))), expected)
    for batches in (table.sample_batches(2), DataLoader(table, 2)):
        assert_same([dx.pad_nested(saved(batch), **options) for batch in batches], expected)
    # Older releases of pyarrow cannot read a null fixed-size list from Parquet.
    if "awkward" not in name and ("vector" not in name or int(pa.__version__[:2]) >= 27):
        pq.write_table(arrow, tmp_path / "data.parquet", row_group_size=2)
        pipe = dx.read_parquet(tmp_path / "data.parquet", 2, buffer_bytes=1)
        assert_same(list(pipe.pad_nested(**options)), expected)


@pytest.mark.parametrize("name", ["events", "awkward events"])
def test_windows_over_lists_of_structs_keep_their_dtypes(name):
    windows = dx.Table.from_arrow({"x": COLUMNS[name][0]}).windows(1)
    (batch,) = windows.sample_batches(3).pad_nested(how={"x": "pad"})
    assert batch["x"]["at"].tolist() == [[1.7e9 + 0.5], [1.7e9 + 0.5], [0]]


def test_lists_of_structs_keep_their_dtypes_as_rows_and_when_edited():
    arrow, how = pa.table({"x": COLUMNS["events"][0][:2], "input_ids": [[1], [2]]}), {"x": "pad"}
    table, expected = dx.Table.from_arrow(arrow), dx.pad_nested(arrow, how=how)
    assert table["x"] == EVENTS
    assert_same(dx.pad_nested([table[0], table[1]], how=how), expected)
    assert_same(dx.pad_nested(table.with_columns(x=table["x"])[:], how=how), expected)
    packed = dx.pad_nested(next(iter(table.pack_sequences(2))), how=how)
    assert_same(packed["x"]["at"][0], expected["x"]["at"])
    batch = table[:]
    batch["x"][1][0]["at"] += 0.25
    expected["x"]["at"][1, 0] += 0.25
    assert_same(dx.pad_nested(copy.deepcopy(batch), how=how), expected)
    assert table["x"] == EVENTS


def test_lists_of_structs_move_without_becoming_dicts(monkeypatch):
    monkeypatch.delattr("datapipes_ext.collate.inputs.struct_lists._rows_of")
    batches = dx.Table.from_arrow({"x": COLUMNS["events"][0]}).sample_batches(2)
    loader = dx.Loader(batches, device="meta", on_device=dx.PadNested(how={"x": "pad"}))
    assert [(b["x"]["at"].dtype, b["x"]["at"].is_meta) for b in loader] == [
        (torch.float64, True)
    ] * 2


def test_from_rows_never_rounds_float_timestamps():
    rows = [{"at": [1_700_000_000.0, 1_700_000_030.5]}]
    with pytest.raises(ValueError, match=r'\["at"\].*dtype'):
        dx.Table.from_rows(rows)
    assert plain(dx.Table.from_rows(rows, dtype=torch.float64)[0]) == rows[0]


ROWS = [
    {"ids": [1, 2], "events": [{"item": 3}], "meta": {"a": 1}, "boxes": [], "tags": [5]},
    {"ids": [4], "events": [], "meta": {"a": 2}, "boxes": []},
]


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": {"ids": torch.int16}},
        {"how": {"events": "pack", "meta": "drop"}},
        {"how": {"ids": "list", "meta": "list"}},
        {"example": ROWS[0] | {"boxes": [[0.5] * 4]}},
    ],
)
def test_from_rows_follows_pack_nested(options):
    options |= {"optional": ["tags"]}
    table, packed = dx.Table.from_rows(ROWS, **options), dx.pack_nested(ROWS, **options)
    assert_same(table[:], packed)
    assert_same(next(iter(table.sample_batches(2).pad_nested())), dx.pad_nested(packed))


def test_from_rows_keeps_lists_of_text_as_they_are():
    words = [[["a"], None, []], None, [], [["b", None]]]
    assert dx.Table.from_rows({"words": row} for row in words)["words"] == words


def test_an_added_array_is_like_an_added_tensor():
    table, vectors = dx.Table.from_arrow({"ids": [[1, 2], [3]]}), torch.ones(2, 3)
    added = table.with_columns(vector=vectors.numpy(), name=np.array(["a", "b"])).windows(2)
    expected = {"ids": table["ids"][:1], "vector": vectors[:1], "name": ["a"]}
    assert_same(saved(added[:]), expected)


def test_from_rows_cannot_join_rows():
    with pytest.raises(ValueError, match=r"concat.*pad_nested"):
        dx.Table.from_rows([{"ids": [1, 2]}, {"ids": []}], how={"ids": "concat"})


@pytest.mark.parametrize("text", [None, "a"])
def test_a_batch_with_text_loads_by_default(text):
    table = dx.Table.from_arrow({"text": pa.array([text], pa.string()), "ids": [[1]]})
    for batch in (table[:], *table.sample_batches(1)):
        assert_same(saved(batch), batch)
        assert b"datapipes_ext." not in pickle.dumps(batch)

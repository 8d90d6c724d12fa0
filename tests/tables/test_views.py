import copy
import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset, random_split

import datapipes_ext as dx
from datapipes_ext.tables.base import store_of, table_like
from datapipes_ext.tables.columns.storing import store_table

from ..reference import assert_same
from .test_table import ROW, ROWS, SCHEMA, form, join, plain

DAY = datetime.date(2020, 1, 1)
LISTS = ["items", "nested", "words", "events", "meta"]


def histories(lengths, first=0):
    """Rows with a parallel list of each kind."""
    rows = []
    for user, length in enumerate(lengths, first):
        items = [100 * user + item for item in range(length)]
        rows.append(
            {
                "user": user,
                "name": f"user {user}",
                "items": items,
                "nested": [[item, None][: item % 3] for item in items],
                "words": [str(item) for item in items],
                "events": [{"item": item} for item in items],
                "meta": {"age": user, "days": [DAY] * length},
            }
        )
    return rows


def from_chunks(rows):
    schema = pa.Table.from_pylist(histories([3])).schema
    parts = [pa.Table.from_pylist(part, schema) for part in (rows[:2], rows[2:])]
    return dx.Table.from_arrow(pa.concat_tables(parts))


def cut(row, start, stop):
    pieces = {name: row[name][start:stop] for name in LISTS[:-1]}
    return row | pieces | {"meta": row["meta"] | {"days": row["meta"]["days"][start:stop]}}


def windows_of(rows, size, step, min_size):
    every = [
        cut(row, start, start + size) for row in rows for start in range(0, len(row["items"]), step)
    ]
    return [row for row in every if len(row["items"]) >= min_size]


def rows_of(table):
    return [plain(row) for row in table]


@given(st.lists(st.integers(0, 6), max_size=4), st.booleans(), st.data())
def test_any_chain_of_views_equals_the_same_on_lists(lengths, arrow, data):
    build = from_chunks if arrow else dx.Table.from_rows
    rows = histories([3, *lengths])
    table = build(rows)
    for step in data.draw(
        st.lists(st.sampled_from(["take", "windows", "add", "join"]), max_size=4)
    ):
        if step == "take":
            chosen = data.draw(st.lists(st.integers(0, len(rows) - 1), max_size=5)) if rows else []
            table, rows = table.take(chosen), [rows[row] for row in chosen]
        elif step == "windows":
            size, stride = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 4))
            least = data.draw(st.none() | st.integers(1, size))
            table = table.windows(size, step=stride, min_size=least)
            rows = windows_of(rows, size, stride, least or size)
        elif step == "add":
            table = table.with_columns(items=table["items"].to(torch.int32), user=table["user"] + 1)
            rows = [row | {"user": row["user"] + 1} for row in rows]
        else:
            more = histories([3, 0, 2], first=10)
            table, rows = join(table, from_chunks(more).take([2, 1])), [*rows, more[2], more[1]]
    assert rows_of(table) == rows_of(pickle.loads(pickle.dumps(table))) == rows
    assert table["items"].tolist() == [row["items"] for row in rows]
    assert table._store.lengths("words").tolist() == [len(row["words"]) for row in rows]
    assert f"Table of {len(rows)} rows" in repr(table)
    order = [row for batch in dx.BatchPlanner(table, 2, by="items") for row in batch]
    assert sorted(order) == list(range(len(rows)))
    for start, batch in enumerate(table.sample_batches(3).pad_nested(fill_null=-1)):
        part = rows[3 * start : 3 * start + 3]
        assert batch["items"].tolist() == dx.pad_nested([row["items"] for row in part]).tolist()
        assert batch["events"] == [row["events"] for row in part]


@given(st.lists(st.lists(ROW, max_size=3), min_size=1, max_size=3))
def test_tables_of_every_type_join(parts):
    first, *others = (dx.Table.from_arrow(pa.Table.from_pylist(rows, SCHEMA)) for rows in parts)
    assert rows_of(join(first, *others)) == [row for rows in parts for row in rows]


@given(st.lists(st.lists(ROW, max_size=3), min_size=1, max_size=3), st.booleans())
def test_joined_chunks_equal_those_left_apart(chunks, nullable):
    arrow = pa.concat_tables(pa.Table.from_pylist(rows, SCHEMA) for rows in chunks)
    for kind in ("int64", "bool", "float32"):
        arrow = arrow.append_column(kind, arrow["number"].cast(kind, safe=False))
        arrow = arrow.append_column(f"full {kind}", [np.arange(len(arrow)).astype(kind)])
    paths = {("number",), ("full bool",)} if nullable else ()
    alone, joined = (
        dx.Table._of(store_table(arrow, paths, join=joins), len(arrow)).take(slice(None, None, -1))
        for joins in (False, True)
    )
    assert form(joined[:]) == form(alone[:])
    assert repr(joined) == repr(alone)
    for change in (
        copy.deepcopy,
        lambda t: t.with_columns(n=range(len(t))),
        lambda t: join(t, t),
    ):
        assert plain(change(joined)[:]) == plain(change(alone)[:])


def test_joining_widens_numbers_and_unfolds_fixed_sizes():
    fixed = pa.array([[1, 2]], pa.list_(pa.uint8(), 2))
    first = dx.Table.from_arrow({"x": fixed, "text": pa.array(["a"]).dictionary_encode()})
    joined = join(first, dx.Table.from_rows([{"text": "b", "x": [-300]}]))
    assert plain(joined[[1, 0]]) == {"x": [[-300], [1, 2]], "text": ["b", "a"]}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"x": [[1]]}, 'Source 0 has the column "y", and source 1'),
        ({"x": [[1]], "y": ["a"], "z": [1]}, 'Source 1 has the column "z", and source 0'),
        ({"x": [[1.5]], "y": ["a"]}, '"x" is list<float64> in source 1, but list<int64>'),
        ({"x": [1], "y": ["a"]}, '"x" is int64 in source 1'),
        ({"x": [[1]], "y": [DAY]}, '"y" is date32'),
        ({"x": pa.array([[1]], pa.list_(pa.uint64())), "y": ["a"]}, "no dtype holds both"),
    ],
)
def test_tables_that_differ_do_not_join(other, message):
    with pytest.raises(ValueError, match=message):
        join(dx.Table.from_arrow({"x": [[1]], "y": ["a"]}), dx.Table.from_arrow(other))


def test_pieces_of_parallel_columns():
    rows = [row | {"tags": [1]} for row in histories([3, 0, 5])]
    table = dx.Table.from_rows(rows).take([2, 0])
    paths = table._store.parallel_to("items")
    assert paths == [("items",), ("nested",), ("words",), ("events",), ("meta", "days")]
    batch = table._with(table._store.pieces(paths, *np.array([[1, 0, 0], [1, 0, 4], [2, 4, 1]])))
    assert rows_of(batch) == [cut(rows[0], 1, 3), cut(rows[2], 0, 4), cut(rows[2], 4, 5)]


def test_windows_cut_the_named_columns_and_repeat_the_others():
    vectors = pa.array([[1, 2, 3]], pa.list_(pa.int8(), 3))
    table = dx.Table.from_arrow({"items": [[4, 5, 6]], "tags": [[7]], "vector": vectors})
    with pytest.raises(ValueError, match=r'row 0 "items" has 3 items and "tags" has 1.*columns='):
        table.windows(2)
    assert rows_of(table.windows(2, step=5, columns=["items", "vector"])) == [
        {"items": [4, 5], "tags": [7], "vector": [1, 2]}
    ]
    assert table.select(["items", "vector"]).windows(2)["vector"].tolist() == [[1, 2, 3]] * 2


def test_views_share_their_values():
    table = dx.Table.from_rows(histories([5, 4]))
    view = table.select(["items"]).take([1, 0]).windows(2).with_columns(n=range(7))
    assert (
        view.split([0.5, 0.5])[0]._store.columns["items"].values
        is table._store.columns["items"].values
    )
    joined = join(table, table)._store.columns["items"].values.arrays
    assert all(np.shares_memory(p, table._store.columns["items"].values.arrays[0]) for p in joined)


@pytest.mark.parametrize(
    "make", [list, tuple, np.array, torch.tensor, pa.array, pl.Series, pd.Series]
)
def test_columns_indices_and_masks_come_in_any_form(make):
    table = dx.Table.from_rows(ROWS[:3])
    assert table.with_columns(id=make([7, 8, 9]))["id"].tolist() == [7, 8, 9]
    assert table.with_columns(id=make([7, 8, 9])).column_names == table.column_names
    assert table.take(make([2, -3]))["id"].tolist() == [2, 0]
    assert table.take(make([True, False, True]))["name"] == ["row 0", "row 2"]


@pytest.mark.parametrize("ids", [[[2, 0], [], [1]], [[[2], []], [[0, 0]]], [[], []]])
def test_ragged_ids_give_columns_that_are_nested_as_they_are(ids):
    def look_up(node, get):
        return [look_up(each, get) for each in node] if isinstance(node, list) else get(rows[node])

    table = from_chunks(histories([3, 0, 2])).take([2, 1, 0])
    rows = rows_of(table)
    batch = table[dx.pack_nested(ids)]
    for name in ("user", "name", "items", "nested", "words", "events"):
        assert plain(batch[name]) == look_up(ids, lambda row, name=name: row[name])
    assert batch["meta"]["age"].tolist() == look_up(ids, lambda row: row["meta"]["age"])


def test_ragged_ids_must_name_rows():
    table = dx.Table.from_arrow({"vector": pa.array([[1, 2]], pa.list_(pa.int8(), 2))})
    assert dx.pad_nested(table[dx.pack_nested([[0], []])])["vector"].tolist() == [
        [[1, 2]],
        [[0, 0]],
    ]
    with pytest.raises(IndexError, match="Index 1 is out of range"):
        table[dx.pack_nested([[0, 1]])]
    with pytest.raises(ValueError, match="fill_null"):
        table[dx.Table.from_arrow({"ids": [[0, None]]})["ids"]]
    for wrong in ([[True]], [[0.0]]):
        with pytest.raises(TypeError, match="int"):
            table[dx.pack_nested(wrong)]


def test_a_null_in_a_mask_is_false():
    table = dx.Table.from_rows(ROWS[:3])
    flags = [None, False, True]
    for mask in (
        table["maybe"] > 1,
        pa.array(flags),
        pl.Series(flags),
        pd.Series(flags, dtype="boolean"),
    ):
        assert table.take(mask)["id"].tolist() == table[mask]["id"].tolist() == [2]


def test_a_view_keeps_its_own_indices():
    indices = np.array([1, 2])
    view = dx.Table.from_rows(ROWS).take(indices)
    indices[:] = 0
    assert view["id"].tolist() == [1, 2]


@given(st.lists(st.integers(0, 8) | st.none(), min_size=1, max_size=40), st.integers(0, 3))
def test_split_gives_each_row_once_and_keeps_groups_whole(users, seed):
    names = [user if user is None else str(user) for user in users]
    columns = {"id": range(len(users)), "user": pa.array(users, pa.int8()), "name": names}
    table = dx.Table.from_arrow(columns)
    splits = [
        table.split([0.6, 0, 0.3, 0.1], by=by, seed=seed) for by in ("user", ["name", "user"])
    ]
    ids, same = ([part["id"].tolist() for part in parts] for parts in splits)
    assert ids == same == [sorted(part) for part in ids]
    assert sorted(row for part in ids for row in part) == list(range(len(users)))
    assert sum(len({users[row] for row in part}) for part in ids) == len(set(users))
    assert not ids[1]
    assert sum(map(bool, ids)) == min(3, len(set(users)))


def test_split_follows_the_fractions_and_the_seed():
    table = dx.Table.from_arrow({"id": np.arange(1000), "user": np.arange(1000) % 250})
    for fractions in ([0.7, 0.2, 0.1], [700, 200, 100]):
        for by in (None, "user"):
            assert [len(part) for part in table.split(fractions, by=by)] == [700, 200, 100]
    held_out = [table.split([0.997, 0.003], seed=seed)[1]["id"].tolist() for seed in (0, 0, 1)]
    assert held_out[0] == held_out[1] != held_out[2]


def test_a_subset_is_a_view():
    table = dx.Table.from_rows(ROWS)
    subset = Subset(random_split(table, [5, 2])[0], torch.tensor([3, 0]))
    assert rows_of(table_like(subset, store_of(subset))) == [plain(subset[row]) for row in range(2)]
    (batch,) = dx.as_datapipe(subset).sample_batches(max_cells=99)
    assert_same(batch, table_like(subset, store_of(subset))[:])
    other = Subset(ROWS, [0])
    assert store_of(other) is None


def test_planning_on_a_subset_reads_no_row(monkeypatch):
    subset = random_split(dx.Table.from_rows(ROWS), [0.5, 0.5])[0]
    monkeypatch.setattr(Subset, "__getitem__", None)
    assert sorted(row for rows in dx.BatchPlanner(subset, max_cells=4) for row in rows) == [
        0,
        1,
        2,
        3,
    ]


def test_the_signature_tells_views_apart():
    table = dx.Table.from_rows(histories([4, 4]))
    views = [table, table.take([0, 1]), table.take([1, 0]), table.windows(2), table.windows(3)]
    assert len({view._store.signature for view in views}) == len(views)
    assert views[2].with_columns(n=[1, 2]).select("n")._store.signature == views[2]._store.signature


def test_the_fingerprint_follows_the_values_alone():
    rows = histories([3, 0, 2])
    table, backward = dx.Table.from_rows(rows), dx.Table.from_rows(rows[::-1])
    assert (
        table._store.fingerprint()
        == from_chunks(rows)._store.fingerprint()
        != backward._store.fingerprint()
    )
    assert table.take([2, 1, 0])._store.fingerprint() == backward._store.fingerprint()
    assert table.select("name")._store.fingerprint() != backward.select("name")._store.fingerprint()


def test_the_splits_of_a_dataset_are_not_taken_for_columns():
    datasets = pytest.importorskip("datasets")
    with pytest.raises(TypeError, match=r'dataset\["train"\]'):
        dx.Table.from_arrow(datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)))


def test_views_of_a_mapped_dataset_reach_spawned_workers_as_paths(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.Dataset.from_list(histories([4, 3])).save_to_disk(tmp_path)
    table = dx.Table.from_arrow(datasets.load_from_disk(tmp_path)).take([1, 0])
    view = table.select(["user", "items"]).windows(2).with_columns(n=range(5)).take([4, 0, 1])
    loader = DataLoader(view, 3, num_workers=1, multiprocessing_context="spawn")
    assert_same(list(loader), [view[:]])
    assert view._store.storage._shared is None


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda table: dx.Table(ROWS), TypeError, r"Table.from_rows\(rows\)"),
        (lambda table: dx.Table.from_rows({"id": [1]}), TypeError, "from_arrow"),
        (lambda table: dx.Table.from_arrow(pl.LazyFrame(ROWS)), TypeError, "collect"),
        (lambda table: dx.Table.from_arrow("a.jsonl"), TypeError, "pyarrow.json"),
        (lambda table: table.shuffle(), AttributeError, "shuffle=True"),
        (lambda table: table.pad_nested(), AttributeError, r"sample_batches\(size\).pad_nested"),
        (lambda table: table["item"], KeyError, 'the columns are "id", "items"'),
        (lambda table: table[["id"]], TypeError, "select"),
        (lambda table: table.select([]), ValueError, "at least one"),
        (lambda table: table.take(3), TypeError, r"range\(3\)"),
        (lambda table: table[0, 1], TypeError, "row index"),
        (lambda table: table.take([7]), IndexError, "7 rows"),
        (lambda table: table.with_columns(x=[1]), ValueError, '"x" has 1 rows'),
        (lambda table: table.with_columns(x="abcdefg"), TypeError, "a value for each row"),
        (lambda table: table.split(0.8), ValueError, r"\[0.9, 0.1\]"),
        (lambda table: table.split([0.8, 0.1]), ValueError, "add up to 0.9"),
        (lambda table: table.split([1], by="items"), TypeError, "single value"),
        (lambda table: table.windows(2, min_size=3), ValueError, "more than size"),
        (lambda table: table.windows(2, columns="name"), TypeError, '"name" is not one'),
        (lambda table: table.select("id").windows(2), ValueError, "has none"),
    ],
)
def test_misuse(action, error, message):
    with pytest.raises(error, match=message):
        action(dx.Table.from_rows(ROWS))

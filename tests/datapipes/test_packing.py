"""`pack_sequences` on each kind of source. Every token is a different number."""

import itertools
import json
import pickle
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import datapipes_ext as dx

from .runs import RUNS, read_in_runs

PLANNED = ["table", "view", "dataset", "parquet"]
KINDS = [*PLANNED, "stream", "batches"]
MODES = st.sampled_from(["split", "truncate", "drop", "wrap"])


def documents(lengths):
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=1))
    return [
        {
            "input_ids": list(tokens),
            "labels": [-token for token in tokens],
            "words": [str(token) for token in tokens],
            "notes": {"score": [token / 2 for token in tokens], "name": f"d{number}"},
            "number": number,
            "tags": [number] * 50,
        }
        for number, tokens in enumerate(itertools.starmap(range, bounds))
    ]


def some_lengths(count, most=12):
    return np.random.default_rng(count).integers(1, most, count).tolist()


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("packing"), itertools.count()

    def build(kind, rows, *arguments, **options):
        if kind in ("parquet", "batches"):
            path = folder / f"{next(numbers)}.parquet"
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=7)
            source = dx.read_parquet(path, 3, buffer_bytes=6000)
        elif kind == "view":
            source = dx.Table.from_arrow(pa.Table.from_pylist(rows[::-1])).take(
                slice(None, None, -1)
            )
        else:
            source = dx.Table.from_rows(rows) if kind == "table" else dx.as_datapipe(rows)
        if kind == "stream":
            source = torch.utils.data.datapipes.iter.IterableWrapper(rows).sharding_filter()
        pool = {} if kind in PLANNED else {"pool": 9}
        return source.pack_sequences(*arguments, **options, **pool)

    return build


def rows_in(batches):
    return [row for batch in batches for row in batch["input_ids"].tolist()]


def tokens_in(batches):
    return [token for row in rows_in(batches) for piece in row for token in piece]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25)
@given(
    st.lists(st.integers(0, 20), max_size=30),
    st.integers(1, 16),
    st.integers(1, 3),
    MODES,
    st.booleans(),
)
def test_each_token_comes_once_with_its_fields(
    pack, kind, lengths, length, size, overflow, shuffle
):
    rows = documents([3, *lengths])
    pipe = pack(kind, rows, length, size, overflow=overflow, shuffle=shuffle)
    batches = list(pipe)
    kept = [row["input_ids"] for row in rows]
    if overflow in ("truncate", "drop"):
        kept = [ids[:length] for ids in kept if overflow == "truncate" or len(ids) <= length]
    assert sorted(tokens_in(batches)) == [token for ids in kept for token in ids]
    assert all(len(batch["input_ids"]) == size for batch in batches[:-1])
    assert all(0 < sum(map(len, row)) <= length for row in rows_in(batches))
    assert kind not in PLANNED or len(pipe) == len(batches)
    for batch in batches:
        columns = [batch[name] for name in ("input_ids", "labels", "words", "number", "tags")]
        columns += [batch["notes"][name] for name in ("score", "name")]
        lists = [column if isinstance(column, list) else column.tolist() for column in columns]
        for row in zip(*lists, strict=True):
            for ids, labels, words, number, tags, scores, name in zip(*row, strict=True):
                assert ids == [-label for label in labels] == [*map(int, words)]
                assert ids == [2 * score for score in scores]
                assert set(ids) <= set(rows[number]["input_ids"])
                assert (tags, name) == ([number] * 50, f"d{number}")


@pytest.mark.filterwarnings("ignore:The . ranks")
@pytest.mark.parametrize("kind", ["table", "parquet"])
@settings(max_examples=30)
@given(RUNS, st.sampled_from([None, False]), st.integers(1, 3), MODES, st.booleans())
def test_any_readers_finish_an_epoch_with_each_token_once(
    pack, kind, runs, even, size, overflow, shuffle
):
    lengths = some_lengths(150, 9)
    rows = [{"input_ids": row["input_ids"]} for row in documents(lengths)]
    pipe = pack(kind, rows, 8, size, overflow=overflow, shuffle=shuffle)
    assert sorted(tokens_in(read_in_runs(pipe, runs, even))) == [*range(1, sum(lengths) + 1)]


@pytest.mark.parametrize("kind", ["table", "parquet"])
@settings(max_examples=15)
@given(runs=RUNS)
def test_with_drop_last_any_readers_get_whole_batches_and_no_token_twice(pack, kind, runs):
    rows = [{"input_ids": row["input_ids"]} for row in documents(some_lengths(150, 9))]
    pipe = pack(kind, rows, 8, 3, shuffle=True, drop_last=True)
    batches = read_in_runs(pipe, runs, None)
    assert len(pipe) - 1 <= len(batches) and {len(b["input_ids"]) for b in batches} == {3}
    assert len(set(tokens_in(batches))) == len(tokens_in(batches))


@pytest.mark.parametrize("kind", KINDS)
def test_each_epoch_has_new_rows_and_a_seed_repeats_them(pack, kind):
    rows = documents(some_lengths(100, 40))
    pipe, again = (pack(kind, rows, 100, shuffle=True, seed=3) for _ in range(2))
    epochs = [rows_in(pipe) for _ in range(6)]
    assert epochs[0] == rows_in(again)
    groups = [{frozenset(piece[0] for piece in row) for row in epoch} for epoch in epochs]
    assert len(groups[0] & groups[1]) < len(groups[0]) * (0.5 if kind in PLANNED else 1)
    assert kind not in PLANNED or {*map(len, epochs)} == {len(pipe)}


@pytest.mark.parametrize(
    ("kind", "workers"),
    [(kind, 0) for kind in KINDS] + [("table", 2), ("parquet", 2), ("stream", 2)],
)
def test_a_loader_resumes_exactly(pack, kind, workers):
    lengths = some_lengths(120)
    rows = documents(lengths)
    pipe = pack(kind, rows, 16, 2, shuffle=True)
    loader = dx.Loader(pipe, num_workers=workers)
    list(loader)
    batches = iter(loader)
    start = list(itertools.islice(batches, 5))
    state, rest = loader.state_dict(), list(batches)
    assert sorted(tokens_in(start + rest)) == [*range(1, sum(lengths) + 1)]
    assert dx.join_sequences(rest[-1], attention="positions")["input_ids"].shape[1] == 16
    for others in (workers, 1) if kind in PLANNED else (workers,):
        resumed = dx.Loader(pickle.loads(pickle.dumps(pipe)), num_workers=others)
        resumed.load_state_dict(state)
        found = tokens_in(resumed)
        assert sorted(found) == sorted(tokens_in(rest))
        assert others != workers or found == tokens_in(rest)


def test_cycles_that_are_planned_ahead_are_the_epochs(pack, monkeypatch):
    monkeypatch.setattr("datapipes_ext.loading.model.plans.WORTH_A_THREAD", 0)
    first, second = (pack("table", documents(some_lengths(50)), 16, shuffle=True) for _ in "ab")
    assert rows_in(first.cycle(3)) == [row for _ in range(3) for row in rows_in(second)]


def test_a_state_is_refused_by_other_options_or_documents(pack):
    rows = documents(some_lengths(30))
    state = dx.Loader(pack("table", rows, 16)).state_dict()
    for other in (pack("table", rows, 17), pack("table", rows[::-1], 16)):
        with pytest.raises(ValueError, match="saved"):
            dx.Loader(other).load_state_dict(state)


@pytest.mark.parametrize("kind", KINDS)
def test_drop_last_leaves_whole_batches(pack, kind):
    pipe = pack(kind, documents([4] * 22), 8, 3, drop_last=True)
    shapes = [
        tuple(batch["input_ids"].shape) for batch in pipe.join_sequences(attention="positions")
    ]
    assert set(shapes) == {(3, 8)} and len(shapes) in ((3, 4) if kind == "parquet" else (3,))


def test_other_token_fields_and_forms_of_rows():
    expected = [[5, 6, 7, 0]]
    pipes = [
        dx.Table.from_rows([{"ids": [5, 6]}, {"ids": [7]}]).pack_sequences(4, by="ids"),
        dx.as_datapipe([[5, 6], [7]]).pack_sequences(4),
        dx.as_datapipe([(np.array([5, 6]), "a"), (np.array([7]), "b")]).pack_sequences(4, by=0),
        dx.as_datapipe([{"input_ids": ids} for ids in ((5, 6), None, (7,))]).pack_sequences(4),
        dx.as_datapipe(iter([[{"input_ids": [5, 6]}, {"input_ids": [7]}]])).pack_sequences(4),
        dx.as_datapipe(iter([{"input_ids": [[5, 6], [7]], "id": [0, 1]}])).pack_sequences(4),
    ]
    for pipe in pipes:
        assert [
            batch["input_ids"].tolist() for batch in pipe.join_sequences(attention="positions")
        ] == [expected]
    fixed = pa.table({"input_ids": pa.array([[1, 2, 3]] * 2, pa.list_(pa.int32(), 3))})
    wrapped = dx.Table.from_arrow(fixed).pack_sequences(4, 2, overflow="wrap")
    assert rows_in(wrapped) == [[[1, 2, 3], [1]], [[2, 3]]]
    assert list(dx.Table.from_arrow(fixed[:0]).pack_sequences(4, shuffle=True)) == []


@pytest.mark.parametrize("kind", KINDS)
def test_bad_documents_are_explained(pack, kind):
    rows = documents([2, 9, 3, 12])
    with pytest.raises(ValueError, match=r'2 of 4 documents .* document 1, .* has 12.*"split"'):
        pipe = pack(kind, rows, 8)
        assert kind not in PLANNED
        list(pipe)
    with pytest.raises(ValueError, match=r'field "tokens", but the fields are "input_ids"'):
        list(pack(kind, rows, 16, by="tokens"))
    with pytest.raises(TypeError, match=r'"number"'):
        list(pack(kind, rows, 16, by="number"))
    rows[2]["labels"].pop()
    with pytest.raises(ValueError, match=r'"labels" .* document 2 has 2 values for 3 tokens'):
        list(pack(kind, rows, 16))
    classes = [row | {"labels": [0, 1]} for row in rows]
    assert next(iter(pack(kind, classes, 32)))["labels"][0][0].tolist() == [0, 1]


def test_a_map_style_pipe_of_batches_is_told_to_unbatch():
    batches = dx.as_datapipe(documents([2, 3])).batch(2)
    with pytest.raises(TypeError, match=r"add \.unbatch\(\)"):
        batches.pack_sequences(8)
    assert rows_in(batches.unbatch().pack_sequences(8)) == [[[3, 4, 5], [1, 2]]]


def test_lengths_that_change_are_refused_unless_packed_as_they_come():
    sizes = itertools.count(1)
    source = dx.as_datapipe([0, 0]).map(lambda _: {"input_ids": [1] * next(sizes)})
    with pytest.raises(ValueError, match="pass pool="):
        list(source.pack_sequences(20))
    assert len(list(source.pack_sequences(20, pool=10))) == 1


@pytest.mark.parametrize(
    "options", [{"overflow": "cut"}, {"batch_size": 0}, {"by": len}, {"pool": 0}, {"seed": 0.5}]
)
def test_bad_options_are_named(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be"):
        dx.Table.from_rows(documents([1])).pack_sequences(8, **options)


@pytest.mark.parametrize("kind", ["table", "parquet", "stream"])
def test_the_report_shows_the_fill_and_what_is_lost(pack, kind, capsys):
    pipe = pack(kind, documents([6, 0, 10, 2, 4]), 8, overflow="drop")
    for reported in (pipe, pipe.join_sequences(attention="positions"), dx.Loader(pipe)):
        dx.padding_report(reported)
        printed = capsys.readouterr().out
        assert "5 documents fill 75.00% of 2 rows of 8 tokens" in printed
        assert 'Longer than a row: 1 (overflow="drop"). Empty: 1. Tokens lost: 10 of 22.' in printed


@pytest.mark.parametrize("kind", KINDS)
def test_joining_in_the_pipe_gives_what_joining_its_batches_gives(pack, kind):
    rows = [
        row | {name: [token % n for token in row["input_ids"]] for name, n in masks.items()}
        for masks in [{"attention_mask": 5, "loss_mask": 3, "token_type_ids": 2, "weight": 0.7}]
        for row in documents(some_lengths(20))
    ]
    stage = dx.JoinSequences(1, attention="positions", extra=["weight", "number", "tags", "words"])
    first, second = (pack(kind, rows, 8, 2, overflow="split") for _ in range(2))
    for found, expected in zip(first.map(stage), map(stage, second), strict=True):
        assert plain(found) == plain(expected)
        assert all(token % 5 for token in found["input_ids"].flatten().tolist())


def plain(inputs):
    return {name: getattr(value, "tolist", lambda v=value: v)() for name, value in inputs.items()}


def test_a_stream_that_seeks_resumes_without_reading_from_its_start():
    reads = []

    def noted(row):
        reads.append(row["number"])
        return row

    rows = documents(some_lengths(400))
    loader, resumed = (
        dx.Loader(dx.as_datapipe(rows).map(noted).pack_sequences(16, 2, pool=20)) for _ in range(2)
    )
    batches = iter(loader)
    list(itertools.islice(batches, 60))
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    last, rest = reads[-1], rows_in(batches)
    reads.clear()
    assert rows_in(resumed) == rest and last - 100 < min(reads) < last


def test_text_that_is_null_throughout_a_packed_batch_stays_a_list():
    table = dx.Table.from_arrow({"input_ids": [[1], [2]], "note": pa.nulls(2, pa.string())})
    (batch,) = table.pack_sequences(2).pad_nested()
    assert batch["note"] == [[None, None]]


def test_a_plan_keeps_about_sixteen_bytes_for_each_document():
    offsets = np.arange(0, 4_000_000, 20)
    table = dx.Table.from_arrow(
        {"input_ids": pa.LargeListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))}
    )
    list(table.take([0]).pack_sequences(512, shuffle=True))  # for its imports
    tracemalloc.start()
    batches = iter(table.pack_sequences(512, overflow="truncate", shuffle=True).header(1))
    next(batches)
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 22 * len(table)

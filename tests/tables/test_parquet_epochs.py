"""The order of `read_parquet`'s rows, their sharing among readers, and its memory."""

import itertools
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import datapipes_ext as dx
from datapipes_ext.epochs.context import Context, Leg, Shard
from datapipes_ext.epochs.parquet import WindowLoader
from datapipes_ext.tables.parquet import cursors

from ..loader.ranks import as_rank, stored
from .test_parquet import ids, write

STORED = Path(__file__).parents[1] / "stored/parquet"


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbered")

    def build(count, group):
        path = folder / f"{count}-{group}.parquet"
        if not path.exists():
            write(path, pa.table({"id": range(count)}), row_group_size=group)
        return path

    return build


def read_leg(reading, context):
    """The batches of all readers, in the order of their numbers."""
    batches = {}
    for number in range(context.shard.total):
        own = context._replace(shard=context.shard.numbered(number))
        found = [batch["id"].tolist() for batch in reading.items(own)]
        batches |= zip(own.steps(reading.total(own)), found, strict=True)
    return [batches[step] for step in sorted(batches)]


@given(st.data())
def test_any_readers_can_take_over_anywhere_and_again(numbered, data):
    count, group = data.draw(st.integers(1, 60)), data.draw(st.sampled_from([1, 7, 100]))
    size, in_turns = data.draw(st.integers(1, 8)), data.draw(st.booleans())
    options = {name: data.draw(st.booleans()) for name in ("shuffle", "drop_last")}
    options["buffer_bytes"] = data.draw(st.integers(1, 600))
    reading = dx.read_parquet(numbered(count, group), size, **options).reading
    owed, legs = set(range(count)), ()
    for _ in range(3):
        ranks, workers = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 3))
        even = data.draw(st.booleans())
        context = Context(
            shard=Shard(0, ranks, 0, workers), even=even, legs=legs, in_turns=in_turns
        )
        batches = read_leg(reading, context)
        rows = [*itertools.chain(*batches)]
        assert all(1 <= len(batch) <= size for batch in batches)
        if options["drop_last"]:
            whole = len(owed) // size
            assert len(batches) == whole - whole % (ranks if even else 1)
            assert len(set(rows) & owed) == len(rows) == size * len(batches)
        else:
            assert set(rows) == owed and len(rows) == max(len(owed), len(batches))
            assert len(batches) % ranks == 0 if even else len(rows) == len(owed)
        position = data.draw(st.integers(0, len(batches)))
        assert read_leg(reading, context._replace(position=position)) == batches[position:]
        if len(rows) > len(owed):  # a repeated row may come before the row itself
            break
        owed -= {*itertools.chain(*batches[:position])}
        legs += (Leg(ranks, workers, even, position),)


@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_are_repeated_only_by_consent_or_with_a_warning(numbered, shuffle):
    reading = dx.read_parquet(numbered(7, 7), 1, shuffle=shuffle).reading
    context = Context(shard=Shard(0, 2))
    expect, kind = (pytest.warns, UserWarning) if shuffle else (pytest.raises, ValueError)
    with expect(kind, match="even=False"):
        assert reading.total(context) == 8
    assert [reading.total(context._replace(even=even)) for even in (True, False)] == [8, 7]


def resume(options, state, ranks, workers, steps=None, even=None):
    """The batches of each rank after `state`, and the first rank's state after those."""
    batches = []
    for rank in reversed(range(ranks)):
        with as_rank(rank, ranks):
            pipe = dx.read_parquet(STORED, **options).pad_nested()
            loader = dx.Loader(pipe, num_workers=workers, even=even)
            loader.load_state_dict(state)
            batches.insert(0, [batch["id"].tolist() for batch in itertools.islice(loader, steps)])
            saved = stored(loader.state_dict())
    return batches, saved


def rows_in(ranks):
    return sorted(row for batches in ranks for batch in batches for row in batch)


# Format 1 was written by the released version, and format 2 after a change of world size.
SAVED = [
    case
    for version in (1, 2)
    for case in json.loads((STORED / f"_states_format_{version}.json").read_text())
]


@pytest.mark.parametrize("case", SAVED, ids=range(len(SAVED)))
def test_stored_states_resume_on_the_same_readers_and_on_others(case):
    options, state = case["options"], case["state"]
    assert resume(options, state, case["ranks"], case["workers"])[0] == case["remaining"]
    first, state = resume(options, state, 4, 0, steps=1, even=False)
    second, state = resume(options, state, 2, 0, steps=1)
    rest, state = resume(options, state, 1, 0)
    expected = rows_in(case["remaining"])
    if options["batch_size"] == 1 and not options["shuffle"]:
        expected.remove(0)  # it was to come a second time, to even out two ranks
    assert rows_in(first + second + rest) == expected
    assert not state["format_1"] and rows_in(resume(options, state, 1, 0)[0]) == list(range(101))


def test_a_state_is_refused_by_other_rows_of_the_same_size(tmp_path):
    def loader(values):
        path = write(tmp_path / "a", pa.table({"id": values}), row_group_size=10)
        return dx.Loader(dx.read_parquet(path, 5))

    saving = loader(range(30))
    next(iter(saving))
    loader(range(30)).load_state_dict(saving.state_dict())
    with pytest.raises(ValueError, match="have changed"):
        loader(range(29, -1, -1)).load_state_dict(saving.state_dict())


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (3, 0)])
def test_a_zip_pairs_rows_with_those_of_a_table(ranks, workers):
    rows = []
    for rank in range(ranks):
        table = dx.Table.from_parquet(STORED).sample_batches(4)
        with as_rank(rank, ranks):
            pipe = table.zip(dx.read_parquet(STORED, 4, buffer_bytes=200))
            for left, right in dx.Loader(pipe, num_workers=workers):
                assert left["id"].tolist() == right["id"].tolist()
                rows += right["id"].tolist()
    assert sorted(rows) == list(range(101))


def test_drop_last_leaves_out_other_rows_in_each_epoch(numbered):
    pipe = dx.read_parquet(numbered(43, 100), 10, shuffle=True, drop_last=True)
    epochs = [ids(pipe) for _ in range(5)]
    assert len(pipe) == 4 and {*map(len, epochs)} == {40} and len({*np.ravel(epochs)}) == 43


def test_shuffling_mixes_row_groups_and_changes_each_epoch(numbered):
    pipe = dx.read_parquet(numbered(4000, 250), 100, shuffle=True, buffer_bytes=4000)
    first, second = ids(pipe), ids(pipe)
    assert len({row // 250 for row in first[:100]}) >= 6
    assert first != second and sorted(first) == sorted(second) == list(range(4000))


def test_the_first_batch_draws_on_all_the_row_groups_that_the_buffer_allows(tmp_path):
    labels = pa.table({"id": np.repeat(np.arange(60), 20_000)})
    path = write(tmp_path / "a", labels, row_group_size=20_000)
    batch = next(iter(dx.read_parquet(path, 2000, shuffle=True, buffer_bytes=1 << 20)))
    assert len(batch["id"].unique()) == 60


def test_windows_say_which_rows_they_hold(tmp_path):
    rows = [{"id": n, "items": [0] * (n % 5) if n % 7 else None} for n in range(200)]
    path = write(tmp_path / "a", rows, row_group_size=9)
    reading = dx.read_parquet(path, 4, buffer_bytes=900).reading
    assert reading.lengths("items").tolist() == [len(row["items"] or []) for row in rows]
    for seeds in (None, (1,)):
        windows, loader = reading.windows(seeds), WindowLoader(reading)
        assert sorted(np.concatenate([window.rows() for window in windows])) == list(range(200))
        for window in windows + windows[::-1]:
            assert loader.load(window)["id"].to_pylist() == window.rows().tolist()


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def test_resuming_decodes_only_the_row_groups_that_were_open(numbered, monkeypatch):
    reading = dx.read_parquet(numbered(20_000, 100), 50, shuffle=True, buffer_bytes=8000).reading
    decoded = count_calls(monkeypatch, cursors.Pass, "decode")
    context = Context(shard=Shard(0, 3), legs=(Leg(2, 1, True, 360),))
    assert sum(map(len, read_leg(reading, context))) == 2000
    assert len(decoded) <= 20 + 4 * 16  # of 200


def test_row_groups_in_order_are_decoded_in_one_call(tmp_path, monkeypatch):
    # pyarrow ends a piece at each row group of a dictionary column.
    table = pa.table({"id": range(100), "kind": pa.array(["a"] * 100).dictionary_encode()})
    path = write(tmp_path / "a", table, row_group_size=10)
    decoded = count_calls(monkeypatch, cursors.Pass, "decode")
    assert ids(dx.read_parquet(path, 7)) == list(range(100)) and len(decoded) == 1


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_columns_of_a_wide_table_stay_matched(shuffle, tmp_path):
    rows = np.arange(2000)
    columns = {f"c{n}": pa.array(rows + n, mask=(rows % 7 == 0) & (n >= 20)) for n in range(40)}
    path = write(tmp_path / "a", pa.table({"id": rows, **columns}), row_group_size=300)
    pipe = dx.read_parquet(path, 512, shuffle=shuffle).pad_nested(fill_null=-1)
    assert sorted(ids(pipe)) == rows.tolist()
    for batch, n in itertools.product(pipe, range(40)):
        missing = (batch["id"] % 7 == 0) & (n >= 20)
        assert batch[f"c{n}"].equal((batch["id"] + n).masked_fill(missing, -1))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_many_files_are_opened_a_few_times_and_a_few_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("datapipes_ext.tables.parquet.files._MOST_OPEN_FILES", 4)
    monkeypatch.setattr("datapipes_ext.epochs.windows._MOST_LANES_IN_MANY_FILES", 8)
    for file in range(40):
        write(tmp_path / str(file), pa.table({"id": np.arange(20) + 20 * file}), row_group_size=1)
    pipe = dx.read_parquet(tmp_path, 10, shuffle=True, buffer_bytes=1600)
    opened = count_calls(monkeypatch, cursors.ParquetFiles, "open")
    before, rows = len(os.listdir("/proc/self/fd")), []
    for batch in pipe:
        rows += batch["id"].tolist()
        assert len(os.listdir("/proc/self/fd")) <= before + 16
    assert sorted(rows) == list(range(800)) and len(opened) <= 200
    assert len(os.listdir("/proc/self/fd")) <= before


def peak_bytes(pipe, batches=None):
    before = pa.total_allocated_bytes()
    return max(pa.total_allocated_bytes() - before for _ in itertools.islice(pipe, batches))


def test_memory_does_not_grow_with_the_data(tmp_path):
    def peak(count):
        path = write(tmp_path / f"{count}", pa.table({"id": range(count)}), row_group_size=100_000)
        return peak_bytes(dx.read_parquet(path, 1000, buffer_bytes=1 << 18))

    assert peak(2_000_000) < 1.5 * peak(200_000)


LONG = pa.array([f"{number:04}" * 1000 for number in range(10)])
REPEATS = {
    "dictionary": lambda text: ({"x": text}, {}),
    "prefixes": lambda text: (
        {"x": text},
        {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    ),
    "nested": lambda text: (
        {
            "x": pa.ListArray.from_arrays(
                range(len(text) + 1), pa.StructArray.from_arrays([text], "a")
            )
        },
        {},
    ),
    "after short rows": lambda text: (
        {"x": pa.concat_arrays([pa.array(["a", None] * 200), text])},
        {},
    ),
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", REPEATS)
def test_text_that_repeats_stays_within_a_few_buffers(kind, shuffle, tmp_path):
    columns, options = REPEATS[kind](LONG.take(np.arange(5000) // 500))
    table = pa.table(columns)
    write(tmp_path / "a", table[:0])
    write(tmp_path / "b", table, compression="zstd", **options)
    pipe = dx.read_parquet(tmp_path, 16, shuffle=shuffle, buffer_bytes=1 << 20)
    assert peak_bytes(pipe, 100) < 4 << 20  # of 20 MB


def test_a_file_of_much_larger_rows_stays_within_a_few_buffers(tmp_path):
    for name, rows, length in (("a", 200_000, 1), ("b", 2000, 1000)):
        items = pa.ListArray.from_arrays(np.arange(rows + 1) * length, np.zeros(rows * length))
        pq.write_table(pa.table({"x": items}), tmp_path / name)
    assert peak_bytes(dx.read_parquet(tmp_path, 100, buffer_bytes=1 << 20)) < 6 << 20

"""The order of `read_parquet`'s rows, their sharing among readers, and its memory."""

import itertools
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datapipes_ext as dx
from datapipes_ext.loading.model.step import Pass
from datapipes_ext.loading.sources.parquet import WindowLoader
from datapipes_ext.tables.parquet import cursors

from ..datapipes.runs import read_run
from ..loader.ranks import as_rank
from .test_parquet import ids, write

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True keeps")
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


def ids_in_turns(shares):
    """The batches of all ranks, step after step."""
    steps = itertools.zip_longest(*shares)
    return [batch["id"].tolist() for step in steps for batch in step if batch is not None]


@settings(max_examples=50)
@given(st.data())
def test_any_readers_can_take_over_anywhere_and_again(numbered, data):
    count, group = data.draw(st.integers(1, 60)), data.draw(st.sampled_from([1, 7, 100]))
    options = {name: data.draw(st.booleans()) for name in ("shuffle", "drop_last")}
    options["buffer_bytes"] = data.draw(st.integers(1, 600))
    owed, state, size = set(range(count)), None, data.draw(st.integers(1, 8))
    for _ in range(3):
        size = size if options["drop_last"] else data.draw(st.integers(1, 8))
        pipe = dx.read_parquet(numbered(count, group), size, **options)
        readers = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 3))
        even, ranks = data.draw(st.booleans()), readers[0]
        batches = ids_in_turns(read_run(pipe, state, *readers, even=even)[0])
        rows = [*itertools.chain(*batches)]
        assert all(1 <= len(batch) <= size for batch in batches)
        if options["drop_last"]:
            whole = len(owed) // size
            assert len(batches) == whole - whole % (ranks if even else 1)
            assert len(set(rows) & owed) == len(rows) == size * len(batches)
        else:
            assert set(rows) == owed and len(rows) == max(len(owed), len(batches))
            assert len(batches) % ranks == 0 if even else len(rows) == len(owed)
        steps = data.draw(st.integers(0, -(-len(batches) // ranks)))
        _, state = read_run(pipe, state, *readers, steps, even)
        rest = ids_in_turns(read_run(pipe, state, *readers, even=even)[0])
        assert rest == batches[steps * ranks :]
        owed -= {*itertools.chain(*batches[: steps * ranks])}


@pytest.mark.parametrize("shuffle", [False, True])
def test_rows_are_repeated_only_by_consent_or_with_a_warning(numbered, shuffle):
    pipe = dx.read_parquet(numbered(7, 7), 1, shuffle=shuffle)
    expect, kind = (pytest.warns, UserWarning) if shuffle else (pytest.raises, ValueError)
    with as_rank(1, 2):
        with expect(kind, match="even=False"):
            assert len(dx.Loader(pipe)) == 4
        assert [len(dx.Loader(pipe, even=even)) for even in (True, False)] == [4, 3]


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
    source = dx.read_parquet(path, 4, buffer_bytes=900).step.source
    assert source.lengths("items").tolist() == [len(row["items"] or []) for row in rows]
    for seeds in (None, (1,)):
        windows = list(source.windows(source.layout, seeds, source.shape(Pass())).from_place(0))
        loader = WindowLoader(source)
        assert sorted(np.concatenate([window.rows() for window in windows])) == list(range(200))
        for window in windows + windows[::-1]:
            assert loader.load(window)["id"].to_pylist() == window.rows().tolist()


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def test_resuming_decodes_only_the_row_groups_that_were_open(numbered, monkeypatch):
    pipe = dx.read_parquet(numbered(20_000, 100), 50, shuffle=True, buffer_bytes=8000)
    _, state = read_run(pipe, None, 2, 1, 180)
    decoded = count_calls(monkeypatch, cursors.Pass, "decode")
    assert sum(map(len, ids_in_turns(read_run(pipe, state, 3, 1)[0]))) == 2000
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
    monkeypatch.setattr("datapipes_ext.loading.sources.windows._MOST_QUEUES_IN_MANY_FILES", 8)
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


def test_shuffled_files_that_are_zipped_match_or_raise(tmp_path):
    def shuffled(name, seed=0, **columns):
        path = write(tmp_path / name, pa.table({"id": range(300), **columns}), row_group_size=20)
        return dx.read_parquet(path, 8, shuffle=True, seed=seed, buffer_bytes=2000)

    shares, _ = read_run(shuffled("a").zip(shuffled("b")), None, 2, 2)
    assert all(a["id"].equal(b["id"]) for share in shares for a, b in share)
    stream, indexed = shuffled("a").filter(bool), shuffled("b")
    for pipe in stream.zip(indexed), indexed.zip(stream).map(lambda pair: pair[0]).zip(indexed):
        pairs = list(dx.Loader(pipe, num_workers=2))
        assert len(pairs) == 38 and all(a["id"].equal(b["id"]) for a, b in pairs)
    with pytest.raises(ValueError, match="rows that do not belong together"):
        shuffled("a").zip(shuffled("c", features=[[1.0] * 9] * 300))
    assert len(shuffled("a").zip(shuffled("c", 1, features=[[1.0] * 9] * 300))) == 38


def test_a_packed_batch_of_several_windows_keeps_its_lists_of_records(tmp_path):
    rows = [{"input_ids": [n] * 3, "messages": [{"role": "user", "n": n}]} for n in range(300)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "chats.parquet", row_group_size=50)
    chats = dx.read_parquet(tmp_path, 10, buffer_bytes=3000)
    found = [
        {"input_ids": ids, "messages": messages}
        for batch in chats.pack_sequences(7, 4, shuffle=True)
        for row in zip(batch["input_ids"].tolist(), batch["messages"], strict=True)
        for ids, messages in zip(*row, strict=True)
    ]
    assert sorted(found, key=lambda row: row["input_ids"]) == rows

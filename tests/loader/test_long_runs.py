"""Cycles, limits and mixes without end, and what a loader tells of them."""

import collections
import itertools
import random
import weakref

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import IterableDataset, get_worker_info

import datapipes_ext as dx
from datapipes_ext.loading.sources.parquet import ParquetRows

from ..datapipes.runs import read_run
from .pipes import Stream, ids, parquet, table
from .ranks import as_rank, stored, workers_in_this_process

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def joined(lists):
    return [*itertools.chain(*lists)]


def resumed(pipe, state, **options):
    loader = dx.Loader(pipe, **options)
    loader.load_state_dict(stored(state))
    return loader


def write(path, count):
    pq.write_table(pa.table({"id": range(count)}), path, row_group_size=4)
    return path


def has_seven(batch):
    return 7 in batch["id"]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_rank_whose_share_has_no_match_takes_as_many_steps(shuffle, tmp_path):
    pipe = dx.read_parquet(write(tmp_path / "a", 24), 4, shuffle=shuffle).filter(has_seven)
    for rank in (0, 1):
        with as_rank(rank, 2):
            assert len(list(dx.Loader(pipe.cycle().header(50)))) == 50


def test_a_rank_that_can_never_get_a_row_raises():
    with as_rank(1, 2), pytest.raises(RuntimeError, match="rank 1 finds nothing to read"):
        list(
            dx.Loader(
                dx.as_datapipe(Stream([1])).sharding_filter().filter(callable).cycle().header(3)
            )
        )


@pytest.mark.parametrize(
    "source",
    [dx.as_datapipe(range(7)).shuffle(), dx.as_datapipe(Stream(range(7))).shuffle()],
    ids=repr,
)
@pytest.mark.parametrize("to_the_end", [False, True])
def test_a_run_is_made_longer_and_gains_a_map(source, to_the_end):
    endless = source.cycle().batch(2)
    loader = dx.Loader(endless.header(10))
    head = list(loader if to_the_end else itertools.islice(loader, 10))
    longer = resumed(endless.header(20).map(tuple), loader.state_dict())
    assert longer.epoch == 0 and longer.steps_left == 10
    assert joined(head) + joined(longer) == joined(dx.Loader(endless.header(20)))
    assert resumed(endless.header(10), loader.state_dict()).epoch == to_the_end


def test_no_limit():
    assert list(dx.as_datapipe(range(12)).header(None)) == list(range(12))


class Drawing:
    """Shuffles by the global generator as it goes, and counts its rows."""

    reads = 0

    def __iter__(self):
        rows = list(range(10))
        while rows:
            Drawing.reads += 1
            yield rows.pop(random.randrange(len(rows)))


def mostly(_):
    return random.random() < 0.8


def noisy(row):
    return row, random.random()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    "steps",
    [
        lambda rows: rows.sharding_filter().filter(mostly).cycle().map(noisy).batch(3),
        lambda rows: rows.sharding_filter().filter(mostly).batch(3).cycle().map(noisy),
        lambda rows: rows.shuffle(buffer_size=3).sharding_filter().cycle().batch(4),
        lambda rows: rows.filter(mostly).cycle().sharding_filter().map(noisy).batch(3),
    ],
)
def test_a_stream_resumes_from_the_start_of_its_cycle(steps, ranks):
    with as_rank(ranks - 1, ranks):
        loader, batches, states = dx.Loader(steps(dx.as_datapipe(Drawing()))), [], []
        for batch in itertools.islice(loader, 120):
            batches.append(batch), states.append(loader.state_dict())
        for at in range(100, 115):
            rest, Drawing.reads = iter(resumed(loader.pipe, states[at])), 0
            assert next(rest) == batches[at + 1] and Drawing.reads <= 70  # of 300 or more
            assert list(itertools.islice(rest, 4)) == batches[at + 2 : at + 6]
    if ranks == 2:  # the restart points of another rank are no use, so it replays
        with as_rank(0, 2):
            own = list(itertools.islice(dx.Loader(loader.pipe), 102))
            assert next(iter(resumed(loader.pipe, states[100]))) == own[101]


def test_equal_shards_are_read_equally_often():
    shards = dx.as_datapipe(Stream([[name] * 4 for name in "abc"])).sharding_filter().unbatch()
    counts = collections.Counter(dx.Loader(shards.cycle().header(240), num_workers=2))
    assert counts == dict.fromkeys("abc", 80)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("cycles", [False, True])
def test_the_large_source_goes_on_with_its_other_rows(shuffle, cycles):
    large, small = (
        table(*bounds).sample_batches(2, shuffle=shuffle) for bounds in [(100,), (110, 100)]
    )
    pipe = dx.mix([large, small], [1, 1], stop="first")
    loader = dx.Loader(pipe.cycle(10) if cycles else pipe)
    counts = collections.Counter(row for _ in range(1 if cycles else 10) for row in ids(loader))
    assert [counts[row] for row in range(110)] == [1] * 100 + [10] * 10
    assert loader.passes == {0: 1, 1: 10}


@pytest.mark.parametrize("wrap", [dx.Table.from_rows, list])
def test_a_list_of_tables_that_leaves_rows_out_warns_in_the_second_epoch(wrap, recwarn):
    sources = [wrap([{"id": row} for row in range(count)]) for count in (100, 10)]
    whole, sample = (dx.Loader(dx.mix(sources, [1, 1], stop=stop), 4) for stop in ("all", "first"))
    list(whole), list(whole), list(sample), len(sample), sample.state_dict()
    assert not recwarn
    list(sample), list(sample)
    (warning,) = recwarn
    assert "weights=" in str(warning.message) and "name the sources" in str(warning.message)


class InFirstWorker(IterableDataset):
    def __iter__(self):
        return iter("x" * 50 * (get_worker_info().id == 0))


def test_the_weights_hold_with_fewer_shards_than_workers():
    many = dx.as_datapipe(Stream(["y" * 5] * 12)).sharding_filter().map(list).unbatch()
    few = dx.as_datapipe(Stream(["x" * 5])).sharding_filter().map(list).unbatch()
    with workers_in_this_process():
        counts = collections.Counter(dx.Loader(dx.mix([many, few], [1, 1]), num_workers=3))
    assert counts["y"] == 60 and abs(counts["x"] - 60) <= 6
    sources = {"many": many, "few": dx.as_datapipe(InFirstWorker(), sharded=True)}
    with pytest.raises(ValueError, match=r'"few" .* fewer shards than'):
        list(dx.Loader(dx.mix(sources, {"many": 1, "few": 1}), num_workers=2))


class ShufflesItself:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(100, 110), 10))


def test_a_small_stream_has_a_new_order_in_each_pass():
    loader = dx.Loader(dx.mix([Stream(range(40)), ShufflesItself()], [1, 1]))
    small = [row for _ in range(2) for row in [row for row in loader if row >= 100][:30]]
    assert len({tuple(small[at : at + 10]) for at in range(0, 60, 10)}) == 6


def test_a_mix_of_pipes_splits_its_batches():
    pipe = dx.mix([table(20).sample_batches(10), table(30, 20).sample_batches(10)])
    shares, _ = read_run(pipe, None, 2, 0)
    assert [*map(len, shares)] == [2, 2] and sorted(ids(joined(shares))) == list(range(30))


def test_no_rank_gets_one_source_alone():
    pipe = dx.mix({"a": ["a"], "b": ["b"]}, stop="never").header(200)
    for share in read_run(pipe, None, 2, 0)[0]:
        assert 70 < share.count("a") < 130


def test_parquet_in_a_mix_goes_on_with_other_weights_and_readers(tmp_path):
    path, state, seen = write(tmp_path / "a", 400), None, []
    for weight, size, ranks, workers in [(1, 2, 2, 2), (3, 3, 3, 1), (0, 2, 1, 0), (2, 1, 1, 2)]:
        sources = {"files": dx.read_parquet(path, size, shuffle=True, buffer_bytes=600)}
        sources["table"] = table(1010, 1000).select("id").sample_batches(size)
        pipe = dx.mix(sources, {"files": weight, "table": 1}, stop="never")
        shares, state = read_run(pipe.header(1000), state, ranks, workers, 10)
        seen += ids(joined(shares))
        from_files = [row for row in seen if row < 1000]
        assert len(set(from_files)) == len(from_files)
    assert resumed(pipe, state).passes == {
        "files": len(from_files) / 400,
        "table": (len(seen) - len(from_files)) / 10,
    }


def test_a_source_keeps_its_place_while_it_is_out_of_the_mix():
    sources = {
        "a": dx.as_datapipe(range(50)).shuffle(),
        "b": dx.as_datapipe(range(50, 99)).shuffle(),
    }
    state, seen = None, []
    for names in ("ab", "b", "a", "ba"):
        loader = dx.Loader(dx.mix({name: sources[name] for name in names}, stop="never"))
        loader.load_state_dict(state or loader.state_dict())
        seen += itertools.islice(loader, 20)
        state = stored(loader.state_dict(), 8000)
    assert len(set(seen)) == 80
    other = dx.mix({"a": dx.as_datapipe(range(51)).shuffle()}, stop="never")
    with pytest.raises(ValueError, match='rows of dataset in source "a" = 50, but now it is 51'):
        dx.Loader(other).load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (
            lambda n: dx.mix([table(9).sample_batches(2)] * 2, [1, n], stop="never"),
            "weights of mix",
        ),
        (lambda n: dx.mix({"a": range(9), "b": range(9)}, {"a": 1, "b": n}), "weights of mix"),
        (lambda n: table(9).sample_batches(2, shuffle=True, seed=n), "seed of shuffle"),
        (lambda n: table(9).sample_batches(n, by="items"), "batch_size of sample_batches"),
        (lambda n: dx.as_datapipe(range(9)).batch(n).shuffle(), "batch_size of batch"),
        (lambda n: dx.as_datapipe(range(9)).cycle(n), "count of cycle"),
    ],
)
def test_any_other_change_names_what_differs(make, named):
    loader = dx.Loader(make(2))
    next(iter(loader))
    with pytest.raises(ValueError, match=f"saved with {named}"):
        resumed(make(3), loader.state_dict())


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, 2], 'a dict with a number for each of "a", "b"'),
        ({"a": 1}, "a dict"),
        ({"a": 1, "b": -1}, r'weights\["b"\]'),
    ],
)
def test_named_sources_need_named_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        dx.mix({"a": [1], "b": [2]}, weights)


@pytest.mark.parametrize("count", [37, 40, 9])
def test_all_ranks_get_as_many_micro_batches_in_each_step(count):
    shares, _ = read_run(table(count).sample_batches(4).batch(3), None, 4, 2)
    assert len({tuple(map(len, share)) for share in shares}) == 1
    assert sorted(ids(joined(joined(shares)))) == list(range(count))


def test_a_trillion_rows_start_and_resume_at_once():
    pipe = dx.as_datapipe(range(10**12)).sample_batches(8, shuffle=True).cycle()
    state = dx.Loader(pipe).state_dict() | {"position": 10**12}
    loader = resumed(pipe, state)
    assert next(iter(loader)) == loader.rows_at(10**12)[0] and int(loader.passes[0]) == 8
    with as_rank(1, 3):
        assert len(next(iter(resumed(pipe, loader.state_dict())))) == 8


@pytest.mark.parametrize(("batches", "sizes"), [(9, {32, 64}), (1, {8}), (2, {16})])
def test_evening_halves_many_batches_rather_than_one_many_times(batches, sizes):
    found = set()
    for rank in range(8):
        with as_rank(rank, 8):
            found.update(map(len, dx.Loader(dx.as_datapipe(range(64 * batches)).batch(64))))
    assert found == sizes


def test_passes_count_only_the_steps_within_a_limit():
    batches = dx.as_datapipe(range(10)).shuffle().batch(2)
    for pipe, passes in [(batches.header(1), 0.4), (batches.cycle().header(12), 4.8)]:
        loader = dx.Loader(pipe)
        list(loader), list(loader)
        assert loader.passes == {0: passes}


def test_a_mix_with_a_stream_that_leaves_rows_out_warns_in_the_second_epoch(recwarn):
    large = dx.as_datapipe(range(20))
    fixed, shuffled = (
        dx.Loader(dx.mix([source, Stream([0, 1])], [1, 1], stop="first"))
        for source in (large, large.shuffle())
    )
    list(fixed), list(shuffled), list(shuffled)
    assert not recwarn
    with pytest.warns(UserWarning, match="later rows of source 0 are never read"):
        list(fixed)


@pytest.mark.parametrize("repeat", [lambda pipe: pipe.cycle(), lambda p: p.concat(*[p] * 60)])
def test_the_rows_of_parquet_that_has_been_read_are_let_go(repeat, tmp_path, monkeypatch):
    loaded, load = weakref.WeakSet(), ParquetRows._load
    monkeypatch.setattr(ParquetRows, "_load", lambda *given: (loaded.add(given[0]), load(*given)))
    batches = iter(dx.Loader(repeat(dx.read_parquet(parquet(tmp_path, 8), 4))))
    assert max(len(loaded) for _ in itertools.islice(batches, 100)) in (1, 2)


def test_a_filter_after_the_cycle_leaves_no_rank_without_a_match(tmp_path):
    seen = itertools.count()

    def is_wanted(row):
        assert next(seen) < 1000, "a rank would search for ever"
        return row["id"] in (0, 2)

    batches = dx.read_parquet(parquet(tmp_path, 8), 2)
    for rows in (dx.as_datapipe(table(8)).cycle(), batches.cycle().unbatch()):
        for rank in range(2):
            with as_rank(rank, 2):
                found = list(dx.Loader(rows.filter(is_wanted).header(4)))
            assert [row["id"] for row in found] == [0, 2, 0, 2]

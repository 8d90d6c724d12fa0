"""`mix` over tables, datasets, pipes that seek and streams. Source s has the rows from 1000 * s."""

import itertools
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data.datapipes.iter import IterableWrapper

import datapipes_ext as dx

from .runs import RUNS, read_in_runs

KINDS = {
    "tables": dx.Table.from_rows,
    "datasets": list,
    "pipes": lambda rows: dx.Table.from_rows(rows).sample_batches(1, shuffle=True),
    "streams": IterableWrapper,
}


def rows(source, count):
    return [{"id": 1000 * source + row, "input_ids": [source] * 3} for row in range(count)]


def sources(kind, *sizes):
    return [KINDS[kind](rows(source, size)) for source, size in enumerate(sizes)]


def ids(items):
    return [int(item["id"]) for item in items]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("stop", "counts"), [("all", (120, 40)), ("first", (30, 10))])
def test_the_shares_hold_from_the_start_and_the_rule_ends_the_mix(kind, stop, counts):
    mixed = dx.mix(sources(kind, 120, 10, 5), [3, 1, 0], stop=stop)
    found = ids(mixed)
    owners = [row // 1000 for row in found]
    for end in range(len(found)):
        assert abs(owners[:end].count(1) - end / 4) <= 2
    slack = 3 if kind == "streams" else 0
    assert all(abs(owners.count(s) - count) <= slack for s, count in enumerate((*counts, 0)))
    seen = Counter(found)
    assert all(seen[row] for row in range(1000, 1010))
    assert all(seen[row] == 1 for row in range(120)) if stop == "all" else max(seen.values()) == 1
    assert kind == "streams" or len(mixed) == len(found)


@pytest.mark.parametrize("kind", ["tables", "datasets", "pipes"])
def test_by_default_each_row_comes_once_and_the_seed_fixes_the_turns(kind):
    first, again, other = (ids(dx.mix(sources(kind, 30, 0, 20), seed=s)) for s in (1, 1, 2))
    assert len(first) == len(set(first)) == 50
    assert first == again != other


def test_tables_give_a_table_that_packs_and_batches():
    mixed = dx.mix(sources("tables", 12, 2), [1, 1])
    assert isinstance(mixed, dx.Table)
    (batch,) = mixed.pack_sequences(72)
    assert Counter(batch["input_ids"].values.tolist()) == {0: 36, 1: 36}
    both = dx.mix([dx.Table.from_rows(rows(0, 3)), rows(1, 3)]).sample_batches(6).pad_nested()
    assert next(iter(both))["input_ids"].sum() == 9


def test_a_source_that_is_partly_used_is_sampled_throughout():
    found = ids(dx.mix(sources("tables", 900, 50), [1, 1], stop="first"))
    large = [row for row in found if row < 1000]
    assert large == sorted(large) and large[0] < 200 and large[-1] > 700


def test_each_pass_over_a_shuffled_pipe_has_a_new_order():
    mixed = dx.mix(sources("pipes", 60, 20), [1, 1])
    passes = [[row for row in ids(mixed) if row >= 1000] for _ in range(2)]
    orders = {tuple(epoch[at : at + 20]) for epoch in passes for at in (0, 20, 40)}
    assert len(orders) == 6 and len({*map(frozenset, orders)}) == 1


@pytest.fixture(scope="module")
def pipes(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixing") / "rows.parquet"
    pq.write_table(pa.Table.from_pylist(rows(1, 45)), path, row_group_size=10)
    table = dx.Table.from_rows(rows(0, 14))
    return [table.sample_batches(2, shuffle=True), dx.read_parquet(path, 2, shuffle=True)]


@settings(max_examples=25)
@given(runs=RUNS, even=st.sampled_from([None, False]))
def test_any_readers_finish_an_epoch_with_each_planned_row_once(pipes, runs, even):
    mixed = dx.mix(pipes, [1, 1])
    planned, found = (
        Counter(row for batch in batches for row in batch["id"].tolist())
        for batches in (read_in_runs(mixed, [], False), read_in_runs(mixed, runs, even))
    )
    assert not planned - found
    # The source that repeats anyway evens out the ranks.
    assert all(even is None and row < 1000 for row in found - planned)


@pytest.mark.parametrize(("kind", "workers"), [("pipes", 0), ("pipes", 2), ("streams", 2)])
def test_a_loader_resumes_exactly(kind, workers):
    loader = dx.Loader(dx.mix(sources(kind, 30, 4), [2, 1]), num_workers=workers)
    items = iter(loader)
    start = ids(itertools.islice(items, 7))
    state, rest = loader.state_dict(), ids(items)
    assert sorted(row for row in start + rest if row < 1000) == [*range(30)]
    resumed = dx.Loader(dx.mix(sources(kind, 30, 4), [2, 1]), num_workers=workers)
    resumed.load_state_dict(state)
    assert ids(resumed) == rest


def test_endless_sources_mix_without_end():
    mixed = dx.mix([pipe.cycle() for pipe in sources("pipes", 3, 5)], [1, 1])
    assert 49 <= sum(row >= 1000 for row in ids(itertools.islice(mixed, 100))) <= 51


@pytest.mark.parametrize("kind", KINDS)
def test_sources_that_do_not_fit_are_named(kind):
    odd = KINDS[kind]([row | {"score": 1} for row in rows(1, 3)])
    with pytest.raises(ValueError, match='Source 1 has the column "score", and source 0 does not'):
        list(dx.mix([*sources(kind, 3), odd], [1, 1]))
    with pytest.raises(ValueError, match="Source 1 of the mix is empty"):
        list(dx.mix(sources(kind, 3, 0), [1, 1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1]}, "a number for each of the 2 sources"),
        ({"weights": [1, -1]}, r"weights\[1\] must be"),
        ({"weights": [float("nan"), 1]}, r"weights\[0\] must be"),
        ({"weights": [1, "2"]}, r"weights\[1\] must be"),
        ({"weights": [0, 0]}, "All weights are 0"),
        ({"weights": [1, 1e-12]}, "the limit is"),
        ({"stop": "last"}, 'stop must be one of "all", "first"'),
        ({"sources": []}, "a list of one or more"),
        ({"sources": rows(0, 2)}, "Source 0"),
        ({"sources": [iter(()), iter(())]}, "Pass weights"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dx.mix(**{"sources": sources("tables", 3, 3)} | options)

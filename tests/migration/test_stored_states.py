"""Each state that a release saved gives exactly the rows that it gave under that release."""

import collections
import functools
import json

import pytest

import datapipes_ext as dx

from . import first_pipes, pipes
from .reading import Run, by_source, read, read_runs, rows_in, spelt

pytestmark = pytest.mark.filterwarnings("ignore")

LINES = (pipes.STORED / "loader_format_2.jsonl").read_text().splitlines()
CASES = [
    case | {"make": functools.partial(pipes.reader, case["pipe"])}
    for case in map(json.loads, LINES)
]
CASES += first_pipes.cases()
ENDLESS = [case for case in CASES if case["pipe"] in pipes.ENDLESS]
ANY_READERS = [case for case in CASES if not case["readers"] and case not in ENDLESS]
SAME_READERS = [case for case in CASES if case["readers"]]


def label(case):
    state = case["state"]
    readers = f"{state.get('world_size', 1)}x{state.get('num_workers', 1)}"
    return f"{case['pipe']} ({readers}, epoch {state['epoch']})"


def each_of(cases):
    return pytest.mark.parametrize("case", cases, ids=label)


def last_of_each_pipe(cases):
    return each_of(list({case["pipe"]: case for case in cases}.values()))


@each_of(ANY_READERS)
def test_on_other_ranks_and_saved_again(case):
    make, state, owed = case["make"], case["state"], spelt(case["owed"])
    assert read_runs(make, state, [Run()]) == owed
    assert read_runs(make, state, [Run(3, 0, False, 1), Run(steps=1), Run(2, 0, False)]) == owed


@each_of([case for case in ANY_READERS if case["state"].get("world_size", 1) > 1])
def test_the_ranks_that_saved_it_take_equal_steps(case):
    ranks = case["state"]["world_size"]
    batches, _ = read(case["make"], case["state"], Run(ranks, 0, True))
    assert len({*map(len, batches)}) == 1
    found, owed = collections.Counter(rows_in(batches)), collections.Counter(spelt(case["owed"]))
    largest = max((len(batch) for rank in batches for batch in rank), default=0)
    assert found >= owed and (found - owed).total() <= ranks * largest


@each_of(SAME_READERS)
def test_on_the_same_readers_and_saved_again(case):
    make, state, owed = case["make"], case["state"], spelt(case["owed"])
    run = Run(*case["readers"])
    assert read_runs(make, state, [run._replace(steps=1), run]) == owed


@each_of(ENDLESS)
def test_an_endless_pipe_finishes_its_pass_first(case):
    (first,), state = read(case["make"], case["state"], Run(steps=1))
    (rest,), _ = read(case["make"], state, Run(steps=40))
    found = by_source(rows_in(first + rest))
    for source, owed in by_source(spelt(case["owed"])).items():
        assert sorted(found[source][: len(owed)]) == owed


@each_of([case for case in ANY_READERS if case["pipe"] in ("Parquet, shuffled", "cycle")][-6::5])
def test_on_other_workers(case):
    assert read_runs(case["make"], case["state"], [Run(workers=2)]) == spelt(case["owed"])


@last_of_each_pipe([case for case in ANY_READERS if "mixed" not in case["pipe"]])
def test_the_next_epoch_is_that_of_a_new_loader(case):
    resumed, fresh = case["make"](0, None), case["make"](0, None)
    resumed.load_state_dict(case["state"])
    fresh.seed = case["state"].get("seed")
    fresh.set_epoch(case["state"]["epoch"] + 1)
    list(resumed)
    assert [*map(rows_in, resumed)] == [*map(rows_in, fresh)]


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ("table, shuffled", lambda: pipes.table().sample_batches(3, shuffle=True, seed=6)),
        ("table, shuffled", lambda: pipes.table(42).sample_batches(3, shuffle=True, seed=5)),
        ("table, shuffled", lambda: pipes.table(41, 4).sample_batches(3, shuffle=True, seed=5)),
        ("dataset, shuffle, batch", lambda: pipes.dataset(41, 4).shuffle().batch(3)),
        ("dataset, shuffle, batch", lambda: pipes.dataset().batch(3).shuffle()),
        ("packed, wrap", lambda: pipes.overflowing("split")),
        ("Parquet, shuffled", lambda: pipes.parquet(shuffle=True, seed=6)),
        ("mixed pipes", lambda: dx.mix(pipes.batch_pipes()[::-1])),
        (
            "stream, shuffle",
            lambda: pipes.stream().shuffle(buffer_size=6).sharding_filter().batch(3),
        ),
    ],
)
def test_another_pipe_or_other_data_refuses_it(saved, other):
    state = next(case["state"] for case in CASES if case["pipe"] == saved)
    pipe = other().pad_nested() if saved == "table, shuffled" else other()
    with pytest.raises(ValueError, match="state"):
        dx.Loader(pipe).load_state_dict(state)

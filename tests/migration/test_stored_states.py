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
        ("table", lambda: pipes.table().sample_batches(3, within=[0] * 41)),
        ("mixed datasets", lambda: dx.mix({"a": pipes.rows(30), "b": pipes.rows(9, 1000)})),
        (
            "dataset of the user's",
            lambda: dx.as_datapipe(pipes.Holding(pipes.rows()[::-1])).sample_batches(
                3, shuffle=True
            ),
        ),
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
    with pytest.raises(ValueError, match="The state was saved with"):
        loaded(other(), state_of(saved))


def state_of(pipe, ranks=1):
    cases = (case for case in CASES if case["pipe"] == pipe)
    return next(case["state"] for case in cases if case["state"]["world_size"] == ranks)


def loaded(pipe, state):
    loader = dx.Loader(pipe)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize(
    ("pipe", "build"),
    [
        ("header", lambda: pipes.shuffled(90)),
        ("header, Parquet", lambda: pipes.parquet(2, shuffle=True)),
    ],
)
def test_a_higher_limit_and_a_new_map_go_on_with_the_other_rows(pipe, build):
    case = next(c for c in CASES if c["pipe"] == pipe and c["state"]["world_size"] == 3)
    rest = rows_in([*loaded(build().map(lambda batch: batch["id"]).header(99), case["state"])])
    read_before = 3 * 2 * len(next(iter(build()))["id"])
    assert len(set(rest)) == len(rest) == len(rows_in([*build()])) - read_before
    assert set(rest) > set(spelt(case["owed"]))


def test_the_steps_before_count_towards_the_length():
    assert len(loaded(pipes.shuffled(90).header(9), state_of("header"))) == 9
    assert len(loaded(pipes.PIPES["stream"](), state_of("stream"))) == 14


def test_the_batch_size_stays_until_the_epoch_ends():
    state = loaded(pipes.table().sample_batches(3), state_of("table")).state_dict()
    with pytest.raises(ValueError, match="batch sizes cannot change"):
        loaded(pipes.table().sample_batches(4), state)


def test_what_was_replayed_needs_the_same_ranks():
    with pytest.raises(ValueError, match="world_size"):
        loaded(pipes.PIPES["dataset, shuffle, batch"](), state_of("dataset, shuffle, batch", 3))


def test_a_replay_that_begins_with_other_rows_raises():
    pipe = dx.as_datapipe(pipes.Stream(pipes.rows()[::-1])).sharding_filter().batch(3)
    with pytest.raises(ValueError, match="other rows"):
        list(loaded(pipe, state_of("stream")))


@pytest.mark.parametrize(
    "pipe",
    ["stream, stateful", "cycle, stateful", "mixed streams, stateful", "packed in pools, stateful"],
)
def test_a_dataset_with_a_state_is_not_read_from_its_start(pipe):
    reads = []
    for state in (state_of(pipe), state_of(pipe) | {"notes": {}}):
        pipes.Resumable.reads = 0
        list(loaded(pipes.PIPES[pipe](), state))
        reads.append(pipes.Resumable.reads)
    assert reads[0] <= reads[1] - 7


def test_a_pipe_takes_the_state_of_its_dataset_which_it_used_to_give_as_its_own():
    pipe = pipes.stream(pipes.Resumable).batch(3)
    with pytest.raises(ValueError, match="Expected a state"):
        loaded(pipe, {"next_row": 30})
    pipe.load_state_dict({"next_row": 30})
    assert rows_in([*pipe]) == [*range(30, 41)]

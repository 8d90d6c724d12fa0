import itertools
import operator
import pickle
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterDataPipe, StackDataset

import datapipes_ext as dx


class Stream:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)

    def __len__(self):
        return len(self.rows)


class Stamp:
    """Stands for a random transform: each evaluation gives its columns a new, shared number."""

    def __init__(self, columns=2):
        self.calls, self.columns = 0, columns

    def __call__(self, row):
        self.calls += 1
        return [(row, self.calls)] * self.columns


def iter_pipe(rows):
    return dx.as_datapipe(Stream(rows))


styles = pytest.mark.parametrize("style", [iter_pipe, dx.as_datapipe], ids=["iter", "map"])
front_ends = pytest.mark.parametrize(
    "unzip",
    [
        dx.unzip,
        lambda rows, *args, **options: list(map(list, iter_pipe(rows).unzip(*args, **options))),
        lambda rows, *args, **options: list(
            map(list, dx.as_datapipe(rows).unzip(*args, **options))
        ),
    ],
    ids=["function", "iter", "map"],
)


@front_ends
@given(
    st.lists(st.tuples(st.integers(), st.text(), st.none())), st.sets(st.integers(0, 2), max_size=2)
)
def test_equals_the_reference(unzip, rows, skip):
    expected = [[row[column] for row in rows] for column in range(3) if column not in skip]
    assert unzip(rows, 3, columns_to_skip=list(skip)) == expected
    mappings = [dict(zip("cab", row, strict=True)) for row in rows]
    assert unzip(mappings, keys=list("cab"), columns_to_skip=["cab"[i] for i in skip]) == expected


@front_ends
@pytest.mark.parametrize(
    ("rows", "options", "error", "message"),
    [
        ([(1, 2), (1,)], {}, ValueError, "Row 1 has 1 values"),
        ([(1, 2), (1, 2, 3)], {}, ValueError, "Row 1 has 3 values"),
        (["ab"], {}, TypeError, "Row 0"),
        ([3], {}, TypeError, "Row 0"),
        ([{0: 1, 1: 2}], {}, TypeError, "keys="),
        (
            [{"a": 1}],
            {"sequence_length": None, "keys": ["b"]},
            ValueError,
            'Row 0 lacks the key "b"',
        ),
        ([], {"sequence_length": 0}, ValueError, "at least 1"),
        ([], {"sequence_length": None}, TypeError, "either"),
        ([], {"columns_to_skip": [0, 1]}, RuntimeError, "no column"),
        ([], {"columns_to_skip": [2]}, ValueError, "columns_to_skip"),
        ([], {"columns_to_skip": [-1]}, ValueError, "columns_to_skip"),
        ([], {"columns_to_skip": [True]}, ValueError, "columns_to_skip"),
    ],
)
def test_error(unzip, rows, options, error, message):
    with pytest.raises(error, match=message):
        unzip(rows, **{"sequence_length": 2} | options)


@styles
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("batch_size", [None, 4, 10])
@pytest.mark.parametrize("peek", [None, "dropped", "kept"])
def test_columns_stay_aligned_and_each_epoch_is_fresh(style, order, batch_size, peek):
    stamp = Stamp(3)
    columns = style(range(10)).map(stamp).unzip(3)
    if peek:
        peeking = iter(columns[0])
        next(peeking)
        if peek == "dropped":
            del peeking
    readers = [columns[i].batch(batch_size) if batch_size else columns[i] for i in order]
    seen = set()
    for _ in range(3):
        calls = stamp.calls
        steps = list(zip(*readers, strict=True))
        assert all(first == second == third for first, second, third in steps)
        values = [v for step in steps for v in (step[0] if batch_size else [step[0]])]
        assert [row for row, _ in values] == list(range(10))
        assert 9 <= stamp.calls - calls <= 10
        assert seen.isdisjoint(values)
        seen.update(values)


@styles
def test_columns_read_one_after_the_other(style):
    first, second = style(range(5)).map(Stamp()).unzip(2)
    epochs = [(list(first), list(second)) for _ in range(2)]
    assert all(left == right for left, right in epochs)
    assert epochs[0] != epochs[1]
    list(first)
    assert all(left == right for left, right in zip(second, first, strict=True))


@styles
def test_a_peek_at_the_column_that_is_read_last(style):
    first, second = style(range(5)).map(Stamp()).unzip(2)
    next(iter(second))
    assert list(first) == list(second)
    next(iter(second))
    assert all(left == right for left, right in zip(first.batch(8), second.batch(8), strict=True))


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=8), max_size=6))
def test_indices_that_repeat_stay_aligned(batches):
    first, second = dx.as_datapipe(range(20)).map(Stamp()).unzip(2)
    for batch in batches:
        assert [first[row] for row in batch] == [second[row] for row in batch]
    first, second = dx.as_datapipe(range(10)).map(Stamp()).unzip(2)
    for batch in batches:
        assert all(x == y for x, y in StackDataset(first, second).__getitems__(batch * 3))


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 11)), max_size=5),
    st.permutations(range(3)),
    st.integers(1, 12),
    st.lists(st.tuples(st.permutations(range(12)), st.integers(1, 12)), min_size=1, max_size=4),
)
def test_peeks_at_any_rows_and_epochs_that_end_early(peeks, order, size, epochs):
    columns = dx.as_datapipe(range(12)).map(Stamp(3)).unzip(3)
    for column, row in peeks:
        columns[column][row]
    for rows, steps in epochs:
        for start in range(0, 12, size)[:steps]:
            batches = [[columns[at][row] for row in rows[start : start + size]] for at in order]
            assert batches[0] == batches[1] == batches[2]


@given(st.lists(st.permutations(range(24)), min_size=2, max_size=4), st.integers(1, 8))
def test_a_column_that_reads_ahead_through_shuffled_epochs(epochs, lead):
    first, second = dx.as_datapipe(range(24)).map(Stamp()).unzip(2)
    for rows in epochs:
        ahead = [first[row] for row in rows[:lead]]
        for step, row in enumerate(rows):
            assert second[row] == ahead[step]
            ahead += [first[row] for row in rows[lead + step :][:1]]


@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 23)), min_size=1, max_size=3),
    st.lists(st.permutations(range(24)), min_size=2, max_size=3),
    st.tuples(*[st.integers(1, 12)] * 2) | st.just((24, 24)),
    st.integers(0, 8),
)
def test_peeks_before_columns_are_read_at_different_paces(peeks, epochs, sizes, lead):
    columns = dx.as_datapipe(range(24)).map(Stamp()).unzip(2)
    for rows in epochs:
        for column, row in peeks:
            columns[column][row]
        read = [], []
        for step, column in itertools.product(range(24), (0, 1)):
            while len(done := read[column]) <= min(step + lead * column, 23):
                done += [columns[column][row] for row in rows[len(done) :][: sizes[column]]]
        assert read[0] == read[1]


def test_a_peek_at_a_late_row_of_the_column_that_lags(simulated_gpu):
    first, second = dx.as_datapipe(range(24)).map(Stamp()).unzip(2)
    second[9]
    assert all(x == y for x, y in zip(first.to_device("cuda"), second, strict=True))


def test_a_column_that_is_read_alone_is_fresh_in_each_epoch():
    first, _ = dx.as_datapipe(range(5)).map(Stamp()).unzip(2)
    assert len({value for _ in range(3) for value in first}) == 15
    (only,) = dx.as_datapipe(range(5)).map(Stamp()).unzip(2, columns_to_skip=[1])
    assert len({only[row] for _ in range(3) for row in range(5)}) == 15


@styles
def test_memory_is_bounded(style):
    alive = weakref.WeakSet()

    def make(_):
        alive.add(value := torch.nn.Identity())
        return value, 0

    first, second = style(range(3000)).map(make).unzip(2)
    assert max(len(alive) for _ in first.zip(second)) < 5
    counts = [len(alive) for _ in zip(first, second, strict=True)]
    assert max(counts) < 40 and max(counts[40:]) < 5


@styles
def test_every_column_raises_if_the_source_does(style):
    for column in style([1, 0]).map(lambda row: (1 / row, row)).unzip(2):
        with pytest.raises(ZeroDivisionError):
            list(column)


@styles
def test_a_source_that_reuses_its_row(style):
    def reuse(value, row=[0, 0]):  # noqa: B006
        row[:] = value, -value
        return row

    assert list(map(list, style(range(3)).map(reuse).unzip(2))) == [[0, 1, 2], [0, -1, -2]]


def test_a_lagging_column_is_named():
    rows = [(0, 1, 2)] * 5
    with pytest.raises(BufferError, match=r"Column 2 lags.*columns_to_skip.*buffer_size"):
        list(iter_pipe(rows).unzip(3, 4, [1])[0])
    assert (
        len(list(iter_pipe(rows).unzip(3, 5)[0])) == len(list(iter_pipe(rows).unzip(3, -1)[0])) == 5
    )
    assert list(iter_pipe(rows).unzip(3, 1, [1, 2])[0]) == [0] * 5


def test_an_iterator_of_a_past_epoch_raises():
    first, second = iter_pipe([(0, 1)] * 5).unzip(2)
    stale = iter(second)
    next(stale), next(iter(first)), next(iter(first))
    with pytest.raises(RuntimeError, match="new epoch"):
        list(stale)


def test_two_threads():
    columns = iter_pipe(range(5000)).map(Stamp()).unzip(2, buffer_size=100)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(list, columns)
        assert first == second == [(row, row + 1) for row in range(5000)]
        columns = dx.as_datapipe(range(900)).map(Stamp()).unzip(2)
        first, second = pool.map(list, columns)
        assert first == second and [row for row, _ in first] == [*range(900)]


class Epochs(IterDataPipe):
    """Each row says which pass over the source it belongs to."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        yield from [(f"{self.epoch}.{row}",) * 2 for row in range(3)]


def play(columns, script):
    """Run steps such as "iter a", "next a" and "drop a". "a2" is a second iterator over a."""
    columns, iterators, seen = dict(zip("ab", columns, strict=True)), {}, []
    for step in script.split(", "):
        action, name = step.split()
        try:
            if action == "iter":
                iterators[name] = iter(columns[name[0]])
            elif action == "drop":
                del iterators[name]
            elif action == "next":
                seen.append(next(iterators[name], "end"))
            else:
                rows = zip(*map(columns.get, name), strict=True)
                seen += itertools.islice(rows, 1 if action == "break" else None)
        except (RuntimeError, BufferError) as error:
            seen.append(type(error))
    return seen


# The unzip of torchdata 0.9 is torch's fork, which takes one value from each row.
@pytest.mark.filterwarnings("ignore:Some child DataPipes", "ignore:Unlimited buffer")
@pytest.mark.parametrize("buffer_size", [0, 1, 2, 3, -1, -2])
@pytest.mark.parametrize(
    "script",
    [
        "break ab, read ab",
        "break ab, read ba",
        "break a, read ab",
        "break a, read a",
        "iter a, iter b, next a, next b, read ab",
        "iter a, iter b, next a, next b, read ba",
        "iter a, iter b, next a, next b, next b, drop a, drop b, read ab",
        "iter a, next a, iter a2, next a, next a2",
        "iter a, iter b, next a, next b, iter a2, next b",
        "iter a, iter b, next a, next b, iter a2, next a2, iter b2, next b2, next a, next b",
        "read a, read b",
    ],
)
def test_iterators_behave_as_in_torchdata(script, buffer_size, monkeypatch):
    monkeypatch.setattr("threading.active_count", lambda: 1)  # earlier tests leave idle threads
    expected = play(Epochs().map(operator.itemgetter(0)).fork(2, buffer_size), script)
    actual = play(Epochs().unzip(2, buffer_size), script)
    # What follows an overflow is not defined.
    count = expected.index(BufferError) + 1 if BufferError in expected else None
    assert actual[:count] == expected[:count]


def test_where_torchdata_would_raise_the_rows_are_fresh_and_aligned():
    assert play(Epochs().unzip(2), "break a, read ba")[1:] == [
        (f"2.{row}",) * 2 for row in range(3)
    ]


@pytest.mark.parametrize("load", [iter, dx.Loader, lambda pipe: DataLoader(pipe, None)])
@pytest.mark.parametrize("steps", [1, 2])
@styles
def test_rows_are_fresh_after_a_break(style, steps, load):
    first, second = style(range(9)).map(Stamp()).unzip(2)
    pairs = first.batch(2).zip(second.batch(2))
    kept = iter(load(pairs))
    before = [value for pair in itertools.islice(kept, steps) for value in pair[0]]
    after = list(load(pairs))
    assert len(after) == 5 and all(left == right for left, right in after)
    if style is iter_pipe:
        assert not any(value in before for left, _ in after for value in left)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_shards_and_resumes_zipped_columns(workers):
    def build():
        rows = dx.as_datapipe(range(12)).shuffle().sharding_filter()
        first, second = rows.map(lambda row: [(row, random.random())] * 2).unzip(2)
        return dx.Loader(first.batch(2).zip(second.batch(2)), num_workers=workers)

    saving, resumed = build(), build()
    batches = iter(saving)
    head = [next(batches)]
    resumed.load_state_dict(saving.state_dict())
    rest = list(batches)
    assert list(resumed) == rest and all(left == right for left, right in head + rest)
    assert sorted(row for left, _ in head + rest for row, _ in left) == list(range(12))


def test_a_list_takes_a_buffer_size_too():
    columns = dx.as_datapipe([(1, 2), (3, 4)]).unzip(2, buffer_size=9)
    assert list(map(list, columns)) == [[1, 3], [2, 4]]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_after_a_peek(context):
    first, second = iter_pipe(range(8)).shuffle().sharding_filter().map(Stamp()).unzip(2)
    next(iter(first))
    assert len(pickle.loads(pickle.dumps(first))) == 8
    pairs = list(
        DataLoader(second.zip(first), None, num_workers=2, multiprocessing_context=context)
    )
    assert all(left == right for left, right in pairs)
    assert sorted(left[0] for left, _ in pairs) == list(range(8))

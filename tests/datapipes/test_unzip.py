import itertools
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, StackDataset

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


def test_a_column_that_is_read_alone_is_fresh_in_each_epoch():
    first, _ = dx.as_datapipe(range(5)).map(Stamp()).unzip(2)
    assert len({first[row] for _ in range(3) for row in range(5)}) == 15


@styles
def test_memory_is_bounded(style):
    alive = weakref.WeakSet()

    def make(_):
        alive.add(value := torch.nn.Identity())
        return value, 0

    first, second = style(range(3000)).map(make).unzip(2)
    assert max(len(alive) for _ in zip(first, second, strict=True)) < 5


def test_map_columns_share_a_window_of_1000_rows():
    first, second = dx.as_datapipe(range(1500)).map(Stamp()).unzip(2)
    values = first[:1400]
    assert second[400:1400] == values[400:]
    assert second[0] != values[0]
    assert first[-1] == second[1499]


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
        assert first == second == [(row, row + 1) for row in range(900)]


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

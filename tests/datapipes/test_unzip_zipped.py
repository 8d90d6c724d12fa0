"""Columns that are zipped again: fresh for each read, indexed, and resumable on any ranks."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from torch.utils.data import DataLoader

import datapipes_ext as dx

from ..loader.ranks import as_rank, workers_in_this_process
from .test_unzip import Stamp

ROWS = 50


def noisy(row):
    return [(row, random.random())] * 2


def test_each_read_is_one_fresh_evaluation():
    stamp = Stamp(3)
    first, second, third = dx.as_datapipe(range(5)).map(stamp).unzip(3)
    triples = first.zip(second).zip(third.map(tuple))
    for calls, row in enumerate([1, 1, -1], 1):
        value = row % 5, calls
        assert triples[row] == ((value, value), value)
    assert [third for _, third in triples] == [(row, row + 4) for row in range(5)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_dataloader_gets_fresh_pairs_in_each_epoch(workers):
    first, second = dx.as_datapipe(range(9)).map(noisy).unzip(2)
    loader = DataLoader(first.zip(second), None, shuffle=True, num_workers=workers)
    pairs = [*loader, *loader]
    assert all(left == right for left, right in pairs)
    assert len({tuple(left) for left, _ in pairs}) == 18


def test_slices_pickles_and_threads():
    first, second = dx.as_datapipe(range(2000)).map(noisy).unzip(2)
    pairs = pickle.loads(pickle.dumps(first.zip(second)))
    left, right = pairs[3:5]
    assert left == right and [row for row, _ in left] == [3, 4]
    with ThreadPoolExecutor(4) as pool:
        assert all(left == right for left, right in pool.map(pairs.__getitem__, range(2000)))


def test_a_zip_of_some_columns_matches_the_others():
    first, second, third = dx.as_datapipe(range(9)).map(lambda row: [random.random()] * 3).unzip(3)
    assert list(first.zip(second)) == [(value, value) for value in third]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_side_that_reads_ahead_still_matches(shuffle):
    rows = dx.as_datapipe(range(20)).map(noisy)
    first, second = (rows.shuffle() if shuffle else rows).unzip(2)
    pairs = list(dx.Loader(first.batch(8).unbatch().zip(second), num_workers=2))
    assert all(left == right for left, right in pairs)
    assert sorted(left[0] for left, _ in pairs) == [*range(20)]


def of_rows(count):
    first, second = dx.as_datapipe(range(ROWS)).map(count).map(noisy).unzip(2)
    return first.sample_batches(4, shuffle=True).zip(second.sample_batches(4, shuffle=True))


def of_shuffled_rows(count):
    first, second = dx.as_datapipe(range(ROWS)).shuffle().map(count).map(noisy).unzip(2)
    return first.batch(4).map(list).zip(second.batch(4))


def of_table(count):
    def as_pairs(values):
        return [(row, 0) for row in values.tolist()]

    table = dx.Table.from_arrow(pa.table({"x": range(ROWS), "y": range(ROWS)}))
    batches = table.sample_batches(4, shuffle=True).pad_nested()
    batches = batches.map(lambda batch: ([*map(count, batch["x"].tolist())], batch)[1])
    first, second = batches.unzip(keys=["x", "y"])
    return first.map(as_pairs).zip(second.map(as_pairs))


@pytest.mark.parametrize("build", [of_rows, of_shuffled_rows, of_table])
@pytest.mark.parametrize(("before", "after"), [((2, 2), (3, 0)), ((1, 0), (2, 3))])
def test_each_reader_makes_its_own_share_and_any_readers_resume(build, before, after):
    made, pairs, state = [], [], None
    for (ranks, workers), steps in [(before, 3), (after, None)]:
        saved, lengths = state, set()
        made.clear()
        for rank in range(ranks):
            with as_rank(rank, ranks), workers_in_this_process():
                loader = dx.Loader(build(lambda row: made.append(row) or row), num_workers=workers)
                if saved:
                    loader.load_state_dict(saved)
                batches = iter(loader)
                own = list(batches) if steps is None else [next(batches) for _ in range(steps)]
                state = loader.state_dict()
            pairs += own
            lengths.add(len(own))
        assert len(lengths) == 1
    assert all(list(left) == list(right) for left, right in pairs)
    rows = [row for left, _ in pairs for row, _ in left]
    assert sorted(rows) == [*range(ROWS)]
    assert sorted(made) == sorted(rows[before[0] * 3 * 4 :])


def test_columns_of_a_table_that_are_read_apart_get_equal_steps():
    table = dx.Table.from_arrow(pa.table({"x": range(9), "y": range(9)}))
    shares = []
    for rank in range(2):
        with as_rank(rank, 2):
            columns = table.sample_batches(4, shuffle=True).unzip(keys=["x", "y"])
            pairs = list(zip(*map(dx.Loader, columns), strict=True))
        assert all(left.tolist() == right.tolist() for left, right in pairs)
        shares.append([left.tolist() for left, _ in pairs])
    assert len(shares[0]) == len(shares[1])
    assert sorted(row for share in shares for batch in share for row in batch) == [*range(9)]


def test_a_bare_column_moves_through_the_epochs_of_its_source():
    batches = dx.as_datapipe([(row, row) for row in range(20)]).sample_batches(2, shuffle=True)
    first, second = batches.unzip(2)
    for _ in range(3):
        assert list(zip(second, first, strict=True)) == [(right, left) for left, right in batches]

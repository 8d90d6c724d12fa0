"""Columns that are read far apart: they match, or that is an error."""

import contextlib
import random
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, StackDataset, Subset

import datapipes_ext as dx

MISMATCH = "Columns 0 and 1 of unzip would not match"
# No seed reaches this, as with the generators that augmentation libraries keep.
OWN_GENERATOR = random.SystemRandom()


def flip_both(row):
    sign = OWN_GENERATOR.choice([-1, 1])
    return torch.tensor(sign * (row + 1)), sign * (row + 1), row


def noise_in_both(row):
    noise = random.getrandbits(20) + np.random.randint(2**20) + int(torch.randint(2**20, ()))
    return torch.tensor(noise), noise, row


def columns(count, transform=flip_both, **options):
    """Two random columns that must be equal, and one that is not random."""
    return dx.as_datapipe(range(count)).map(transform).unzip(3, **options)


def values(batches):
    return [int(value) for batch in batches for value in batch]


def load(column, workers, loader=DataLoader, **options):
    if loader is DataLoader:
        return DataLoader(column, 10, num_workers=workers, **options)
    return dx.Loader(column.sample_batches(10), num_workers=workers, **options)


@contextlib.contextmanager
def running(loader):
    """After an error, torch's workers would wait five seconds for the garbage collector."""
    batches = iter(loader)
    yield batches
    getattr(batches, "_shutdown_workers", list)()


@pytest.mark.parametrize("size", [1024, 2000])
def test_large_batches(size):
    first, second, _ = columns(2500, noise_in_both)
    next(iter(second.batch(size)))
    epochs = [list(zip(first.batch(size), second.batch(size), strict=True)) for _ in "ab"]
    assert all(values([left]) == right for epoch in epochs for left, right in epoch)
    assert epochs[0][0][1] != epochs[1][0][1]


def test_large_batches_in_which_indices_repeat():
    first, second, _ = columns(3000, noise_in_both)
    for _ in range(3):
        batch = random.choices(range(3000), k=2048)
        assert [int(first[row]) for row in batch] == [second[row] for row in batch]


@pytest.mark.parametrize("loader", [DataLoader, dx.Loader])
def test_columns_in_separate_loaders_of_one_process(loader):
    pipes = columns(3000, noise_in_both)[:2]
    first, second = (load(column, 0, loader) for column in pipes)
    earlier = None
    for epoch in range(2):
        if loader is DataLoader:
            pipes[0].set_epoch(epoch)
        left, right = values(first), values(second)
        assert left == right != earlier
        earlier = left
    assert all(values([x]) == values([y]) for x, y in zip(second, first, strict=True))


@pytest.mark.parametrize("loader", [DataLoader, dx.Loader])
def test_separate_loaders_after_a_peek(loader):
    first, second, _ = columns(100)
    first[0], first[3]
    pairs = zip(load(second, 0, loader), load(first, 0, loader), strict=True)
    assert all(values([x]) == values([y]) for x, y in pairs)


@pytest.mark.parametrize("count", [1100, 3000])
def test_further_apart_than_the_buffer_allows(count):
    first, second, _ = columns(count)
    list(first)
    with pytest.raises(RuntimeError, match=MISMATCH):
        list(second)
    first, second, _ = columns(count, buffer_size=-1)
    assert values([first]) == list(second)


def test_at_any_distance_one_random_column_is_fine():
    first, second, rows = columns(3000)
    assert list(rows) == [abs(value) - 1 for value in second]
    assert all(left == right for left, right in zip(first, second, strict=True))
    first, second = dx.as_datapipe(range(3000)).map(lambda row: [torch.tensor(row)] * 2).unzip(2)
    assert list(first) == list(second)


def test_a_column_that_is_read_alone_holds_bounded_memory():
    alive = weakref.WeakValueDictionary()
    source = dx.as_datapipe(range(4000)).map(
        lambda at: (at, alive.setdefault(at, torch.ones(1024)))
    )
    assert 1000 <= max(len(alive) for _ in source.unzip(2)[0]) <= 1001


@pytest.mark.parametrize(
    ("workers", "loader", "context"),
    [
        ((1, 2), DataLoader, None),
        ((2, 1), dx.Loader, None),
        ((0, 1), DataLoader, None),
        ((1, 0), DataLoader, None),
        ((0, 1), DataLoader, "spawn"),
    ],
)
def test_columns_in_different_processes(workers, loader, context):
    first, second, _ = columns(40)
    list(load(first, workers[0], loader))
    later = load(second, workers[1], loader, multiprocessing_context=context)
    with running(later) as batches, pytest.raises(RuntimeError, match=MISMATCH):
        list(batches)


@pytest.mark.parametrize("loader", [DataLoader, dx.Loader])
def test_loaders_side_by_side_give_no_wrong_pair(loader):
    first, second, _ = columns(40)
    with (
        running(load(first, 1, loader)) as left,
        running(load(second, 1, loader)) as right,
        pytest.raises(RuntimeError, match=MISMATCH),
    ):
        next(zip(left, right, strict=True))


def test_what_workers_may_do():
    first, second, rows = columns(40)
    for _ in range(2):
        assert [abs(value) - 1 for value in values(load(second, 2))] == values(load(rows, 1))
    first, second, _ = columns(40)
    first[0], second[0]
    together = Subset(StackDataset(first, second), range(40))
    assert all(torch.equal(*pair) for pair in DataLoader(together, 40, num_workers=1))
    pairs = dx.Loader(first.batch(35).zip(second.batch(35)), num_workers=2)
    assert all(values([left]) == right for left, right in pairs)


def doubled(row):
    return row, row, 0


def seeded_noise(row):
    return doubled(random.randrange(10**9))


STREAMS = {
    "flipped": lambda rows: rows.sharding_filter().map(flip_both),
    "seeded": lambda rows: rows.sharding_filter().map(seeded_noise),
    "shuffled": lambda rows: rows.shuffle().sharding_filter().map(doubled),
    "plain": lambda rows: dx.as_datapipe([*map(doubled, rows)]).sharding_filter(),
}


def stream_loaders(kind, loader, workers, size=None, **options):
    streams = STREAMS[kind](dx.as_datapipe(range(120))).unzip(3)
    return [
        loader(stream.batch(size) if size else stream, None, num_workers=count, **options)
        for stream, count in zip(streams, workers, strict=False)
    ]


@pytest.mark.parametrize(
    ("kind", "loader", "workers"),
    [
        ("flipped", dx.Loader, (2, 2)),
        ("flipped", DataLoader, (1, 2)),
        ("flipped", dx.Loader, (0, 1)),
        ("flipped", DataLoader, (1, 0)),
        ("seeded", DataLoader, (1, 1)),
        ("shuffled", DataLoader, (2, 2)),
        ("shuffled", dx.Loader, (1, 1)),
    ],
)
def test_streams_that_differ_between_processes(kind, loader, workers):
    first, second = stream_loaders(kind, loader, workers)
    list(first)
    with running(second) as batches, pytest.raises(RuntimeError, match=MISMATCH):
        list(batches)


def test_streams_side_by_side_give_no_wrong_pair():
    first, second = stream_loaders("flipped", dx.Loader, (1, 1), 10)
    with pytest.raises(RuntimeError, match=MISMATCH):
        for left, right in zip(first, second, strict=True):
            assert values([left]) == right


class Together:
    def __init__(self, *streams):
        self.streams = streams

    def __iter__(self):
        return zip(*self.streams, strict=True)


def test_what_streams_may_do_in_workers():
    first, second = stream_loaders("plain", DataLoader, (1, 2))
    assert list(first) == list(second) == [*range(120)]
    first, second, rows = STREAMS["flipped"](dx.as_datapipe(range(40))).unzip(3)
    for _ in range(2):
        assert list(dx.Loader(rows, num_workers=1)) == [*range(40)]
    first, second = STREAMS["flipped"](dx.as_datapipe(range(40))).unzip(3, columns_to_skip=[2])
    next(iter(second))
    together = dx.as_datapipe(Together(first, second), sharded=True)
    assert all(left == right for left, right in dx.Loader(together, num_workers=1))
    pairs = dx.Loader(second.batch(9).zip(first.batch(9)), num_workers=2)
    assert all(left == values([right]) for left, right in pairs)
    assert all(left == right for left, right in zip(second, first, strict=True))


@pytest.mark.parametrize("transform", [flip_both, noise_in_both])
def test_200_draws_from_100_rows_in_one_loader_after_the_other(transform):
    first, second, _ = columns(100, transform)
    draws = random.Random(0).choices(range(100), k=200)
    left, right = (values(load(column, 0, sampler=draws)) for column in (first, second))
    assert left == right and len(set(left)) > 50


ROWS = 1100  # more than the cache holds
WAYS = {
    "index": lambda column, rows: [column[row] for row in rows],
    "negative index": lambda column, rows: [column[row - ROWS] for row in rows],
    "iteration": lambda column, rows: column.shuffle(indices=rows).header(len(rows) - 1),
    "flood": lambda column, rows: column[:],
    "DataLoader": lambda column, rows: DataLoader(column, None, sampler=rows),
    "workers": lambda column, rows: DataLoader(column, None, sampler=rows, num_workers=1),
}


def numbered_noise(row):
    return [(row, noise_in_both(row)[1])] * 3


@settings(max_examples=12, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 2),
            st.integers(0, 2),
            st.sampled_from([*WAYS, "Loader"]),
            st.lists(st.integers(0, 5), min_size=1, max_size=12),
            st.integers(0, 2),
        ),
        min_size=4,
        max_size=8,
    )
)
def test_any_order_process_and_epoch_gives_matched_pairs(reads):
    pipes, seen = dx.as_datapipe(range(ROWS)).map(numbered_noise).unzip(3), {}
    reference = dx.as_datapipe(range(ROWS)).map(numbered_noise).unzip(3)[0]
    for column, epoch, way, rows, workers in reads:
        if way == "Loader":
            # Loaders are compared with each other, so those of the other columns go along.
            loaders = [
                dx.Loader(
                    pipe.shuffle(indices=rows), seed=len(rows), num_workers=workers * (at == column)
                )
                for at, pipe in enumerate(pipes)
            ]
            for loader in loaders:
                loader.set_epoch(epoch)
            found = [pair for loader in loaders for pair in loader]
        else:
            pipes[workers].set_epoch(epoch)
            found = WAYS[way](pipes[column], rows)
        reference.set_epoch(epoch)
        for row, noise in found:
            assert seen.setdefault((epoch, row), noise) == noise
            assert row > 5 or reference[row] == (row, noise)
    for row in range(6):
        epochs = [seen[epoch, row] for epoch in range(3) if (epoch, row) in seen]
        assert len(set(epochs)) == len(epochs)


def test_the_epoch_moves_on_only_after_an_end_or_by_set_epoch():
    first, second, _ = columns(5, noise_in_both)
    before = first[:]
    next(iter(first)), next(iter(second))
    assert list(second) == before == list(first)
    assert list(second) == first[:] != before
    first.set_epoch(0)
    assert second[:] == before


def test_reading_leaves_the_global_generators_alone():
    first, _, _ = columns(5, noise_in_both)
    states = random.getstate(), torch.get_rng_state().tolist()
    list(first)
    assert states == (random.getstate(), torch.get_rng_state().tolist())


def test_set_epoch_reaches_persistent_workers():
    first, second, _ = columns(20, noise_in_both)
    loader, epochs = load(first, 1, persistent_workers=True), []
    for epoch in range(2):
        second.set_epoch(epoch)
        epochs.append(values(loader))
        assert epochs[-1] == second[:]
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize("order", [1, -1])
def test_loaders_in_different_epochs(order):
    first, second, rows = (load(column, 0, dx.Loader) for column in columns(40, noise_in_both))
    list(first)
    with pytest.raises(RuntimeError, match="epochs 0 and 1"):
        list(zip(*[first, second][::order], strict=True))
    assert values(rows) == [*range(40)]
    for epoch in (3, 0):
        first.set_epoch(epoch), second.set_epoch(epoch)
        assert values(first) == values(second)


def test_columns_that_cycle_in_batches_of_different_sizes():
    first, second, _ = columns(10, noise_in_both)
    for wrap in (iter, dx.Loader):
        left, right = (
            iter(wrap(pipe.cycle().batch(size))) for pipe, size in [(first, 4), (second, 12)]
        )
        for _ in range(4):
            assert values([next(left), next(left), next(left)]) == next(right)


def test_a_dataset_with_no_length():
    class Unsized(torch.utils.data.Dataset):
        def __getitem__(self, row):
            return noise_in_both([0, 1, 2][row])

    first, second, rows = dx.as_datapipe(Unsized()).unzip(3)
    assert values([first]) == list(second) and list(rows) == [0, 1, 2]


def test_streams_that_are_sharded_after_unzip():
    first, second, _ = dx.as_datapipe(Together(range(8), range(8), range(8))).unzip(3)
    left, right = first.sharding_filter(), second.sharding_filter()
    assert list(dx.Loader(left.zip(right), num_workers=2)) == [(row, row) for row in range(8)]
    first, second = dx.as_datapipe(range(8)).map(lambda row: (row, row)).shuffle().unzip(2)
    unlike = first.sharding_filter().filter(bool).zip(second)
    with pytest.raises(RuntimeError, match="sharded alike"):
        list(dx.Loader(unlike, num_workers=2))


def twice(_):
    return (random.random(),) * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_peek_at_one_loader_does_not_part_the_columns(workers):
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    first, second = (dx.Loader(c, **options) for c in dx.as_datapipe(range(12)).map(twice).unzip(2))
    next(iter(first))
    epochs = [list(loader) for loader in (second, first, first, second)]
    assert epochs[0] == epochs[1] != epochs[2] == epochs[3]
    first.set_epoch(5), second.set_epoch(5)
    assert list(first) == list(second) not in epochs

"""Wrapped datasets and iterables under a loader."""

import dataclasses
import functools
import itertools
import random
import tempfile
from pathlib import Path

import numpy as np
import pandas
import pyarrow as pa
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    StackDataset,
    TensorDataset,
    get_worker_info,
    random_split,
)
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import datapipes_ext as dx

from .pipes import Resumable, Stream, rows, table
from .ranks import as_rank, stored

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Local func")


def flat(batches):
    return [int(row) for batch in batches for row in batch]


def on_ranks(ranks, make, **options):
    items = []
    for rank in range(ranks):
        with as_rank(rank, ranks):
            items += dx.Loader(make(), **options)
    return items


def after(steps, loader):
    list(itertools.islice(loader, steps))
    return stored(loader.state_dict())


class Files(Dataset):
    def __init__(self, names, folder="/data"):
        self.paths = [(f"{folder}/{name}.png", name % 3) for name in names]
        self.seen = []

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.seen.append(index)
        return np.random.default_rng().random()


@dataclasses.dataclass
class Example:
    path: Path


def split(source, seed):
    return random_split(source, [30, 10], torch.Generator().manual_seed(seed))[0]


def shuffled(seed):
    return random.Random(seed).sample(range(40), 40)


@pytest.mark.parametrize(
    "data",
    [
        lambda seed: split(rows(40), seed),
        lambda seed: split(table(40), seed),
        lambda seed: [rows(40)[row] for row in shuffled(seed)],
        lambda seed: dx.Table.from_rows(rows(40)[row] for row in shuffled(seed)),
        lambda seed: TensorDataset(torch.tensor(shuffled(seed)) / 7),
        lambda seed: [Example(Path(f"/data/{row}.png")) for row in shuffled(seed)],
        lambda seed: StackDataset(id=shuffled(seed)),
        lambda seed: pandas.Series(shuffled(seed)),
        lambda seed: pa.array(shuffled(seed)),
        lambda seed: pytest.importorskip("datasets").Dataset.from_list(rows(40)).shuffle(seed),
    ],
)
def test_other_data_of_the_same_size_is_refused(data):
    for make in (
        lambda d: d.sample_batches(4),
        lambda d: d.map(id).batch(4),
        lambda d: d.shuffle(),
    ):
        state = after(1, dx.Loader(make(dx.as_datapipe(data(0)))))
        dx.Loader(make(dx.as_datapipe(data(0)))).load_state_dict(state)
        with pytest.raises(ValueError, match="saved with"):
            dx.Loader(make(dx.as_datapipe(data(1)))).load_state_dict(state)


def test_the_same_data_elsewhere_or_after_use_resumes():
    files = Files(range(9))
    state = after(2, dx.Loader(files, 4))
    for same in (files, Files(range(9), "/scratch/job")):
        loader = dx.Loader(same, 4)
        loader.load_state_dict(state)
        assert [len(batch) for batch in loader] == [1]
    for other in (Files(range(10)), TensorDataset(torch.arange(9))):
        with pytest.raises(ValueError, match="saved with"):
            dx.Loader(other, 4).load_state_dict(state)


@pytest.mark.parametrize("wrap", [dx.as_datapipe, IterableWrapper])
def test_what_reads_once_is_refused_under_workers(wrap, tmp_path):
    (path := tmp_path / "lines").write_text("a\nb\n")
    options = {"deepcopy": False} if wrap is IterableWrapper else {}
    with path.open() as file:
        for source in (file, (line for line in "ab")):
            pipe = wrap(source, **options).sharding_filter()
            with pytest.raises(RuntimeError, match="num_workers=0"):
                list(dx.Loader(pipe, num_workers=2))
            assert [line[0] for line in dx.Loader(pipe)] == ["a", "b"]


def test_a_wrapper_does_not_hide_what_reads_once():
    progress_bar = functools.partial(pytest.importorskip("tqdm").tqdm, disable=True)
    with tempfile.NamedTemporaryFile() as named, tempfile.SpooledTemporaryFile() as spooled:
        for source in (named, spooled, progress_bar(iter("ab"))):
            with pytest.raises(RuntimeError, match="num_workers=0"):
                dx.Loader(dx.as_datapipe(source).sharding_filter(), num_workers=2)
    loader = dx.Loader(progress_bar("ab"))
    assert list(loader) == list(loader) == ["a", "b"]


@pytest.mark.parametrize(
    "make",
    [
        lambda pipe: pipe,
        lambda pipe: pipe.batch(1).to_device("cpu"),
        lambda pipe: DataLoader(pipe.sample_batches(1), None),
        lambda pipe: pipe.sharding_filter().map(lambda row: (row, row)).unzip(2)[0],
    ],
)
def test_an_error_never_passes_for_the_end_without_our_loader(make):
    items = iter(make(dx.as_datapipe([1, 0, 1]).map(lambda row: 1 / row)))
    next(items)
    with pytest.raises(ZeroDivisionError):
        next(items)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="stopped by ZeroDivisionError"):
            next(items)


def test_an_iterator_that_rewinds_itself_is_not_refused():
    class Rewinding:
        def __iter__(self):
            self.rows = iter(range(4))
            return self

        def __next__(self):
            return next(self.rows)

    for workers in (0, 2):
        loader = dx.Loader(dx.as_datapipe(Rewinding()).sharding_filter(), num_workers=workers)
        assert [*loader, *loader] == [0, 1, 2, 3] * 2


def lookup(row):
    return [0, 1, 2, 3][row]


@pytest.mark.parametrize("wrap", [dx.as_datapipe, SequenceWrapper])
def test_an_index_error_in_a_map_drops_no_rows(wrap):
    pipe = wrap(range(6)).map(lookup).batch(3).pad_nested()
    for read in (list, lambda pipe: pipe[1], lambda pipe: list(dx.Loader(pipe))):
        with pytest.raises(RuntimeError, match="row 4"):
            read(pipe)


@pytest.mark.parametrize("workers", [None, 0, 1])
@pytest.mark.parametrize("error", [ValueError, StopIteration])
def test_an_error_never_passes_for_the_end(workers, error):
    faults = [2]

    def fail(batch):
        if batch[0] in faults:
            raise error("bad")
        return batch

    pipe = dx.as_datapipe(range(4)).sample_batches(1).map(fail)
    loader = pipe if workers is None else dx.Loader(pipe, num_workers=workers)
    batches = iter(loader)
    assert [next(batches), next(batches)] == [[0], [1]]
    with pytest.raises((ValueError, RuntimeError)):
        next(batches)
    with pytest.raises(RuntimeError, match="cannot go on"):
        next(batches)
    faults.clear()
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == [[2], [3]]


class ShufflesAsItGoes:
    def __iter__(self):
        for start in range(0, 90, 9):
            block = list(range(start, start + 9))
            random.shuffle(block), np.random.shuffle(block)
            yield from (block[index] for index in torch.randperm(9))


def noisy(row):
    return row, random.random()


@pytest.mark.parametrize(
    "wrap", [dx.as_datapipe, functools.partial(IterableWrapper, deepcopy=False)]
)
def test_random_code_before_a_sharding_filter(wrap):
    def make():
        return wrap(ShufflesAsItGoes()).sharding_filter().map(noisy).batch(4)

    batches = on_ranks(2, make, num_workers=2)
    found, noise = zip(*itertools.chain(*batches), strict=True)
    assert sorted(found) == list(range(90)) and len(set(noise)) == 90


def test_random_code_before_a_sharding_filter_under_a_data_loader():
    pipe = dx.as_datapipe(ShufflesAsItGoes()).sharding_filter()
    assert sorted(DataLoader(pipe, None, num_workers=2)) == list(range(90))


class ShardsItself(IterableDataset):
    def __iter__(self):
        return iter(range(get_worker_info().id, 7, get_worker_info().num_workers))

    def __len__(self):
        return 7


def test_a_dataset_that_shards_itself():
    pipe = dx.as_datapipe(ShardsItself(), sharded=True)
    assert list(dx.Loader(pipe, num_workers=2)) == list(range(7))
    with pytest.raises(TypeError):
        len(dx.Loader(pipe.batch(2), num_workers=2))
    by_rank = dx.as_datapipe(DataLoader(range(8), sampler=DistributedSampler(range(8), 2, 0)))
    for source in (pipe, by_rank, dx.as_datapipe(ShardsItself()), IterableWrapper(ShardsItself())):
        with pytest.raises(RuntimeError, match="Sharding twice"):
            list(dx.Loader(source.sharding_filter(), num_workers=2))


def test_a_length_that_is_a_little_off_loses_nothing():
    class SkipsSome(Stream):
        def __len__(self):
            return 12

    def make():
        return dx.as_datapipe(SkipsSome(range(10))).sharding_filter().batch(2)

    assert sorted(flat(on_ranks(2, make))) == list(range(10))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "wrap", [dx.as_datapipe, functools.partial(IterableWrapper, deepcopy=False)]
)
def test_a_data_loader_with_a_generator_resumes_in_a_later_epoch(workers, wrap):
    def loader():
        inner = DataLoader(range(24), 3, shuffle=True, generator=torch.Generator().manual_seed(1))
        options = {"num_workers": workers, "persistent_workers": bool(workers)}
        return dx.Loader(wrap(inner).sharding_filter(), **options)

    saving, resumed = loader(), loader()
    first, head = flat(saving), flat(itertools.islice(saving, 3))
    resumed.load_state_dict(saving.state_dict())
    second = head + flat(resumed)
    assert first != second and sorted(second) == list(range(24))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "within",
    [
        lambda stream: dx.as_datapipe(Stream(rows(2))).concat(stream).header(50),
        lambda stream: dx.mix([stream, Stream([{"id": 0, "noise": 0}])], [1, 1]).header(50),
        lambda stream: stream,
    ],
)
def test_a_source_with_a_shuffle_state_of_its_own_is_refused(workers, within):
    never_the_same = itertools.count()

    class KeepsItsOwn:
        def __init__(self):
            self.generator = random.Random(0)

        def __iter__(self):
            for row in self.generator.sample(range(50), 50):
                yield {"id": row, "noise": next(never_the_same)}

    def loader():
        return dx.Loader(
            within(KeepsItsOwn()), num_workers=workers, persistent_workers=bool(workers)
        )

    saving, resumed = loader(), loader()
    resumed.load_state_dict(after(3, saving))
    assert len(list(resumed)) == 47
    resumed = loader()
    resumed.load_state_dict(after(3, saving))
    with pytest.raises(ValueError, match="set_epoch method"):
        list(resumed)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("size", [1, 8])
def test_fields_that_agree_by_chance_do_not_hide_another_order(workers, size):
    class Shuffled:
        def __init__(self, seed):
            self.order = [0, *random.Random(seed).sample(range(1, 80), 79)]

        def __iter__(self):
            return ({"id": row, "label": row % 2, "source": "web"} for row in self.order)

    def loader(seed):
        return dx.Loader(dx.as_datapipe(Shuffled(seed)).batch(size), num_workers=workers)

    same, other = loader(0), loader(1)
    for resumed in (same, other):
        resumed.load_state_dict(after(8, loader(0)))
    assert list(same) == list(loader(0))[8:]
    with pytest.raises(ValueError, match="set_epoch method"):
        next(iter(other))


class Counted(Resumable):
    """Gives each row with how many rows its process has read."""

    def __iter__(self):
        return ((row, self.reads) for row in super().__iter__())


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize(
    "steps", [lambda p: p, lambda p: p.cycle(2), lambda p: p.cycle().header(9)]
)
def test_a_dataset_with_a_state_resumes_through_it(workers, persistent, steps):
    def loader():
        pipe = dx.as_datapipe(Counted(range(22))).sharding_filter().batch(4).map(noisy)
        return dx.Loader(steps(pipe), num_workers=workers, persistent_workers=persistent)

    def view(batches):
        return [([row for row, _ in batch], noise) for batch, noise in batches]

    saving, whole, states = loader(), [], []
    for batch in saving:
        whole.append(batch), states.append(stored(saving.state_dict()))
    for point in {2, 5, len(whole) - 2, len(whole) - 1}:
        resumed = loader()
        resumed.load_state_dict(states[point])
        rest = list(resumed)
        assert view(rest) == view(whole[point + 1 :])
        assert not rest or rest[0][0][0][1] <= (16 if workers else 1)  # the rounds under one seed
    assert view(resumed) == view(saving)


def test_an_object_that_is_its_own_iterator_does_not_pass_for_an_empty_epoch():
    class Once:
        rows = iter(range(3))

        def __iter__(self):
            return self

        def __next__(self):
            return next(self.rows)

    loader = dx.Loader(Once())
    assert list(loader) == [0, 1, 2]
    with pytest.raises(RuntimeError, match="only once"):
        list(loader)

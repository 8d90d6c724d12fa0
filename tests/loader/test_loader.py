import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import datapipes_ext as dx

from ..datapipes.test_unzip import iter_pipe
from ..reference import assert_same
from .pipes import Stream, augment, rows, summary
from .ranks import as_rank

KINDS = ["table", "cells", "parquet", "map", "torch", "bucket"]

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'", "ignore:This DataLoader will create")


def quiet(batch):
    return batch | {"noise": None}


def test_workers_do_not_change_the_batches(build):
    assert [
        len(b) for b in dx.Loader(dx.as_datapipe(range(15)).sample_batches(5), num_workers=2)
    ] == [5] * 3
    alone = dx.Loader(build("table"))
    epochs = [summary(alone), summary(alone)]
    assert epochs[0] != epochs[1] != summary(dx.Loader(build("table"), seed=1))
    for options in (
        {},
        {"persistent_workers": True},
        {"multiprocessing_context": "spawn", "persistent_workers": True},
    ):
        loader = dx.Loader(build("table"), num_workers=2, **options)
        assert summary(itertools.islice(loader, 2)) == epochs[0][:2]
        alone.load_state_dict(loader.state_dict())
        assert summary(alone) == epochs[0][2:]
        assert summary(loader) == epochs[1]


def test_set_epoch_keeps_a_loaded_position(build):
    loader = dx.Loader(build("table"), seed=5)
    whole = summary(loader)
    loader.set_epoch(0)
    next(iter(loader))
    resumed = dx.Loader(build("table"))
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(0)
    assert summary(resumed) == whole[1:]
    loader.set_epoch(0)
    assert summary(loader) == whole


def test_the_callers_random_numbers_are_left_alone(build):
    def draws(loading):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return [augment({}) for _ in loading]

    assert (
        draws(dx.Loader(build("map")))
        == draws(dx.Loader(build("map"), num_workers=1))
        == draws(range(8))
    )


def test_resuming_a_source_seeks():
    read = []
    loader = dx.Loader(
        dx.as_datapipe(range(100)).map(lambda row: read.append(row) or row).sample_batches(1)
    )
    loader.load_state_dict(loader.state_dict() | {"position": 98})
    assert list(loader) == [[98], [99]] and read == [98, 99]


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_for_something_else_is_refused(build, kind):
    loader = dx.Loader(build(kind))
    next(iter(loader))
    state = loader.state_dict()
    others = [dx.Loader(build(kind, count=24))]
    others += [dx.Loader(build(other)) for other in KINDS if other != kind]
    if kind in ("table", "cells", "bucket"):
        others.append(dx.Loader(build(kind, size=4)))
    if kind == "bucket":
        others.append(dx.Loader(build(kind), num_workers=2))
    for other in others:
        with pytest.raises(ValueError, match="saved with"):
            other.load_state_dict(state)
    with pytest.raises(ValueError, match="format"):
        loader.load_state_dict(state | {"version": 4})
    with as_rank(0, 2):
        if kind == "bucket":
            with pytest.raises(ValueError, match="world_size"):
                loader.load_state_dict(state)
        loader.load_state_dict(state | {"position": 0})


def test_a_stream_that_has_shrunk_is_refused():
    data = [1, 2, 3]
    loader = dx.Loader(iter_pipe(data).filter(bool))
    loader.load_state_dict(loader.state_dict() | {"position": 3})
    data[0] = 0
    with pytest.raises(ValueError, match="ends after 2"):
        list(loader)


def test_a_pipe_that_nothing_shards_is_refused():
    sharded = iter_pipe(range(4)).sharding_filter()
    for pipe in (
        iter_pipe(range(4)),
        iter_pipe(range(4)).shuffle().pad_nested(),
        sharded.zip(iter_pipe(range(4))),
    ):
        with pytest.raises(ValueError, match="sharding_filter"):
            dx.Loader(pipe, num_workers=2)
    loader = dx.Loader(iter_pipe(range(4)))
    with as_rank(0, 2), pytest.raises(ValueError, match="sharding_filter"):
        iter(loader)


def test_a_stream_that_shuffles_itself_as_it_starts():
    pipe = dx.as_datapipe(DataLoader(range(23), 4, shuffle=True)).sharding_filter()
    loader = dx.Loader(pipe, num_workers=2)
    first, second = (torch.cat(list(loader)).tolist() for _ in "ab")
    assert first != second and sorted(first) == sorted(second) == list(range(23))


def test_the_state_of_a_source_is_not_that_of_its_loader():
    pipe = dx.as_datapipe(range(6)).sample_batches(2)
    next(iter(pipe))
    pipe.load_state_dict(pipe.state_dict())
    for loader in (DataLoader(pipe, None), dx.Loader(pipe)):
        with pytest.raises(RuntimeError, match="Loader instead"):
            list(loader)
    pipe.set_epoch(1)
    next(iter(DataLoader(pipe, None)))
    with pytest.raises(ValueError, match="Loader instead"):
        pipe.load_state_dict(pipe.state_dict())


def test_a_paused_loader_leaves_its_pipe_whole():
    pipe = dx.as_datapipe(range(6)).sample_batches(1)
    loader = dx.Loader(pipe)
    loader.load_state_dict(loader.state_dict() | {"position": 4})
    paused = iter(loader)
    assert next(paused) == [4] and len(list(pipe)) == 6


def test_another_selection_of_the_same_size_is_refused():
    dataset = pytest.importorskip("datasets").Dataset.from_list(rows(9))
    first, second = (
        dx.Loader(dx.Table.from_arrow(dataset.shuffle(s)).sample_batches(2)) for s in (0, 1)
    )
    with pytest.raises(ValueError, match="saved with"):
        second.load_state_dict(first.state_dict())


@pytest.mark.parametrize("workers", [0, 2])
def test_look_ahead_does_not_move_the_state(simulated_gpu, workers):
    pipe = dx.Table.from_rows(rows(20)).sample_batches(3, shuffle=True)
    options = {"device": "cuda", "on_device": lambda batch: (os.getpid(), dx.pad_nested(batch))}
    loader, resumed = (dx.Loader(pipe, num_workers=workers, **options) for _ in "ab")
    expected = [(os.getpid(), dx.pad_nested(batch)) for batch in pipe]
    head = list(itertools.islice(loader, 2))
    resumed.load_state_dict(loader.state_dict())
    assert_same(dx.to_device(head + list(resumed), "cpu"), expected)


@pytest.mark.parametrize("kind", ["table", "parquet"])
@pytest.mark.parametrize("point", [0, 3, 7])
def test_our_sources_resume_under_nodes(build, kind, point, simulated_gpu):
    def loader():
        return nodes.Loader(nodes.IterableWrapper(build(kind).map(quiet).to_device("cuda")))

    saving, resumed = loader(), loader()
    list(saving)
    batches = iter(saving)
    list(itertools.islice(batches, point))
    resumed.load_state_dict(saving.state_dict())
    epochs = [list(resumed), list(resumed)], [list(batches), list(saving)]
    assert_same(*dx.to_device(epochs, "cpu"))


@pytest.mark.filterwarnings(
    "ignore::pytest.PytestUnraisableExceptionWarning"
)  # torchdata's __del__
def test_loaders_that_would_resume_wrongly_are_refused(build):
    for workers in (0, 1):
        with pytest.raises(RuntimeError, match=r"datapipes_ext\.Loader"):
            next(iter(StatefulDataLoader(build("table"), None, num_workers=workers)))
    saving, resumed = (
        nodes.Loader(nodes.IterableWrapper(build("table").collate(collate_fn=dict))) for _ in "ab"
    )
    next(iter(saving))
    resumed.load_state_dict(saving.state_dict())
    with pytest.raises(RuntimeError, match=r"datapipes_ext\.Loader"):
        list(resumed)


@pytest.mark.parametrize("kind", ["table", "parquet"])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_our_sources_shard_in_a_plain_data_loader(build, kind, workers, persistent):
    loader = DataLoader(build(kind), None, num_workers=workers, persistent_workers=persistent)
    first, second = ([row for batch in loader for row in batch["id"].tolist()] for _ in "ab")
    assert first != second and sorted(first) == sorted(second) == list(range(23))


@pytest.mark.parametrize("kind", ["table", "map", "stateful"])
def test_random_transforms_do_not_depend_on_the_device(simulated_gpu, build, kind):
    def noise(pipe):
        return [batch["noise"] for batch in pipe]

    expected = noise(dx.Loader(build(kind)))
    for device in ("cpu", "cuda"):
        loader, resumed = (dx.Loader(build(kind).to_device(device)) for _ in "ab")
        head = noise(itertools.islice(loader, 2))
        resumed.load_state_dict(loader.state_dict())
        assert head + noise(resumed) == expected
    assert noise(dx.Loader(build(kind).to_device("cpu").map(augment))) != expected


def test_a_pipe_is_unchanged_by_a_data_loader_that_does_not_shuffle():
    pipe = dx.as_datapipe(range(20)).shuffle()
    expected = list(dx.Loader(pipe))
    assert list(DataLoader(pipe, None, shuffle=False)) == list(range(20))
    assert list(dx.Loader(pipe)) == expected != list(range(20)) != list(pipe)


def test_two_pipes_of_one_stream_run_one_inside_the_other():
    stream = dx.as_datapipe(Stream(range(3)))
    outer, inner = stream.map(str), stream.batch(2)
    assert [(a, b) for a in outer for b in inner] == [(a, b) for a in "012" for b in ([0, 1], [2])]


@pytest.mark.parametrize("kind", ["table", "filtered"])
def test_telling_the_sampler_its_epoch_inside_the_loop(build, kind):
    whole, loader = summary(dx.Loader(build(kind))), dx.Loader(build(kind))
    for step, _ in enumerate(loader, 1):
        loader.sampler.set_epoch(0)
        resumed = dx.Loader(build(kind))
        resumed.load_state_dict(loader.state_dict())
        assert summary(resumed) == whole[step:]


def test_a_batch_has_the_same_random_numbers_on_any_ranks(build):
    alone, shared = summary(dx.Loader(build("table", 36))), []
    for rank in range(3):
        with as_rank(rank, 3):
            shared += summary(dx.Loader(build("torch", 36)))
    assert sorted(shared) == sorted(summary(dx.Loader(build("torch", 36))))
    assert len({tuple(noise) for _, noise in alone}) == len(alone)

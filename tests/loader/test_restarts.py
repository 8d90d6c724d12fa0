"""States of streams, and states that other tools carry."""

import itertools
import json
import random

import pytest
import torch
import torch.distributed.checkpoint as dcp

import datapipes_ext as dx

from .pipes import Stream, keep
from .ranks import as_rank


class Counting:
    """Its state is the very dict that it goes on changing."""

    def __init__(self):
        self.state = {"generator": torch.zeros(3), "at": [0]}

    def __iter__(self):
        at = self.state["at"]
        while at[0] < 40:
            at[0] += 1
            yield at[0] - 1
        at[0] = 0

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def counting():
    return dx.as_datapipe(Counting()).sharding_filter().batch(3)


def shuffled():
    return dx.as_datapipe(range(20)).shuffle()


def test_a_dataset_may_go_on_changing_the_state_that_it_gave_or_was_given():
    with as_rank(0, 2):
        expected, loader = list(dx.Loader(counting())), dx.Loader(counting())
        for batch in expected:
            assert next(iter(loader)) == batch
            state, loader = loader.state_dict(), dx.Loader(counting())
            loader.load_state_dict(state)


def test_workers_start_twice_from_a_state_with_a_tensor():
    loader = dx.Loader(counting(), num_workers=1)
    next(iter(loader))
    state = loader.state_dict()
    for _ in range(2):
        loader.load_state_dict(state)
        assert next(iter(loader)) == [3, 4, 5]


def test_a_pipe_with_no_loader_tries_a_failed_batch_again():
    errors = [OSError()]

    def flaky(batch):
        if batch[0] == 4 and errors:
            raise errors.pop()
        return batch

    pipe = dx.as_datapipe(range(8)).filter(keep).batch(2).map(flaky)
    with pytest.raises(OSError):
        list(pipe)
    pipe.load_state_dict(pipe.state_dict())
    assert list(pipe) == [[4, 5], [6, 7]]


def test_two_mixes_may_give_one_name_to_different_iterables():
    def make():
        first, second = (dx.mix({"web": Stream(range(n, n + 5))}) for n in (0, 10))
        return dx.Loader(first.concat(second))

    loader, resumed = make(), make()
    list(itertools.islice(loader, 7))
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [12, 13, 14]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "make",
    [
        lambda: shuffled().batch(2),
        lambda: shuffled().filter(keep).batch(2),
        lambda: dx.mix({"a": shuffled(), "b": range(3)}, stop="never").header(9),
        counting,
    ],
)
def test_a_loader_goes_through_a_distributed_checkpoint(make, tmp_path):
    loader, resumed = dx.Loader(make()), dx.Loader(make())
    batches = iter(loader)
    next(batches), next(batches)
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": resumed}, checkpoint_id=tmp_path)
    assert list(resumed) == list(batches)


def test_a_cycle_outlasts_passes_that_a_random_filter_empties():
    pipe = dx.as_datapipe(range(3)).filter(lambda _: random.random() < 0.3).cycle()
    assert len(list(dx.Loader(pipe.header(200)))) == 200


@pytest.mark.parametrize("ending", [lambda pipe: pipe, lambda pipe: pipe.header(8).batch(2)])
def test_a_cycle_that_runs_dry_raises(ending):
    once = Stream(iter(range(3)))
    with pytest.raises(RuntimeError, match="nothing to read after 3 items"):
        [*iter(dx.Loader(ending(dx.as_datapipe(once).cycle())))]
    assert [*iter(dx.Loader(ending(dx.as_datapipe(Stream([])).cycle())))] == []


def test_a_state_may_be_stored_with_its_keys_sorted():
    def make(names):
        return dx.Loader(dx.mix({name: shuffled() for name in names}).batch(2))

    loader, resumed = make("za"), make("za")
    batches = iter(loader)
    next(batches)
    state = json.loads(json.dumps(loader.state_dict(), sort_keys=True))
    resumed.load_state_dict(state)
    assert list(resumed) == list(batches)
    with pytest.raises(ValueError, match="names of mix"):
        make("az").load_state_dict(state)

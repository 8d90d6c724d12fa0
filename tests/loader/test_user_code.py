"""What user code sees under a loader: its worker, its epoch and its random numbers."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    Dataset,
    get_worker_info,
)

import datapipes_ext as dx

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:Local func")


class Epochal(Dataset):
    epoch = opened = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        worker = get_worker_info()
        return self.epoch, self.opened, worker and worker.seed, worker and worker.dataset is self


def open_dataset(number):
    get_worker_info().dataset.opened = number


def test_what_user_code_sees_in_a_worker():
    loader = dx.Loader(Epochal(), num_workers=2, worker_init_fn=open_dataset)
    epochs, opened, seeds, is_dataset = zip(*loader, *loader, strict=True)
    assert (epochs, opened) == ((0, 0, 1, 1), (0, 1, 0, 1))
    assert len(set(seeds)) == 4 and all(is_dataset)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_wrapped_dataset_is_told_each_epoch(workers):
    for make in (lambda pipe: pipe.sample_batches(2), lambda pipe: pipe.shuffle().batch(2)):
        pipe = make(dx.as_datapipe(Epochal()).map(tuple))
        loader = dx.Loader(pipe, num_workers=workers, persistent_workers=bool(workers))
        assert [batch[0][0] for _ in range(3) for batch in loader] == [0, 1, 2]
    assert [batch[0][0] for batch in dx.Loader(pipe.cycle(3), num_workers=workers)] == [0, 1, 2]


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize("normals", [0, 1, 2])
def test_seeding_puts_the_generators_back_exactly(bits, normals):
    def draws(inside):
        np.random.set_bit_generator(bits(5))
        random.seed(5)
        np.random.randn(normals), [random.gauss() for _ in range(normals)]
        inner = []
        for count in inside:
            pipe = dx.as_datapipe([count]).map(lambda n: (np.random.randn(n)[0], random.gauss()))
            inner += dx.Loader(pipe)
        assert len(set(inner)) <= 1
        return np.random.randn(3).tolist(), np.random.rand(700).tolist(), random.gauss()

    before = np.random.get_bit_generator()
    try:
        assert draws([]) == draws([1]) == draws([2, 1, 701])
    finally:
        np.random.set_bit_generator(before)


def test_each_batch_has_random_numbers_of_its_own():
    def draw(_):
        return random.random(), np.random.rand(), torch.rand((), dtype=torch.float64).item()

    pipe = dx.as_datapipe(range(500)).map(draw)
    numbers = np.array(list(dx.Loader(pipe)))
    assert len(set(numbers.flat)) == 1500 and abs(numbers.mean(0) - 0.5).max() < 0.05
    lagged = np.corrcoef(np.hstack([numbers[1:], numbers[:-1]]).T) - np.eye(6)
    assert abs(lagged).max() < 0.15
    assert np.array_equal(list(dx.Loader(pipe)), numbers)


@pytest.mark.parametrize("when", ["in the pipe", "while they are put back"])
def test_ctrl_c_leaves_the_generators_as_they_were(when, monkeypatch):
    def interrupt(*_):
        monkeypatch.undo()
        raise KeyboardInterrupt

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    if when != "in the pipe":
        monkeypatch.setattr(random, "setstate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        list(dx.Loader(dx.as_datapipe([1]).map(interrupt if when == "in the pipe" else str)))
    assert states() == before

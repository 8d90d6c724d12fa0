"""The keyed permutation, drawing by weight, batches within groups, and steps of like cost."""

import collections
import gc
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import datapipes_ext as dx
from datapipes_ext.batching.orders import Permutation
from datapipes_ext.batching.planner import Planner
from datapipes_ext.kernels import permuting

from ..datapipes.runs import read_run
from ..kernels.test_loops import from_source
from ..loader.pipes import ids


def test_the_permutation_is_a_bijection_at_every_small_size():
    for size in [*range(600), 4095, 4096, 4097]:
        assert sorted(Permutation(size, size).take(range(size))) == list(range(size))
    with pytest.raises(IndexError):
        Permutation(5, 0).take([5])


@given(st.integers(1, 2**62), st.integers(0, 2**32 - 1))
def test_the_permutation_is_the_same_without_a_compiler(size, key):
    results = np.array([[0, size // 2, size - 1]] * 2)
    keys = np.random.default_rng(key).integers(0, 2**32, 8, np.uint32)
    for module, numbers in zip((permuting, from_source("permuting")), results, strict=True):
        assert module.permute(numbers, size, keys)
    assert results[0].tolist() == results[1].tolist() and results.max() < size


def test_the_permutation_never_changes():
    """Saved states hold places in it."""
    assert Permutation(10**12, 1).take(range(2)).tolist() == [667623145607, 432739104886]


def chi_squared(counts):
    """How many standard deviations the counts are from being uniform."""
    counts = np.ravel(counts)
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    return abs(statistic - len(counts) + 1) / np.sqrt(2 * len(counts))


def test_the_permutation_is_uniform():
    orders = collections.Counter(tuple(Permutation(4, seed).take(range(4))) for seed in range(2400))
    assert len(orders) == 24 and chi_squared([*orders.values()]) < 4
    for size in (10**6, 7 * 10**9):
        rows = Permutation(size, 0).take(range(100_000))
        for cells in (rows * 16 // size, rows % 16):  # each is independent of the one before it
            assert chi_squared(np.bincount(cells[:-1:2] * 16 + cells[1::2], minlength=256)) < 4


SIZES = np.random.default_rng(0).lognormal(4, 1, 6000).astype(int).clip(1, 1024)


@pytest.mark.parametrize("limits", [{"batch_size": 8}, {"max_cells": 3000}])
def test_the_batches_of_a_step_have_like_sizes(limits):
    pipe = dx.as_datapipe(SIZES).sample_batches(by=SIZES, shuffle=True, **limits)
    shares, _ = read_run(pipe, None, 8, 0)
    costs = np.array([[len(batch) * max(batch) for batch in share] for share in shares])
    assert sum(len(batch) for share in shares for batch in share) == len(SIZES)
    assert costs.max(0).sum() < 1.1 * costs.mean(0).sum()
    assert abs(np.corrcoef(costs[0], np.arange(len(costs[0])))[0, 1]) < 0.5


@pytest.mark.parametrize("shuffle", [False, True])
def test_balanced_packing_gives_a_step_like_costs(shuffle):
    table = dx.Table.from_arrow({"input_ids": [[0] * size for size in SIZES]})

    def slowest_over_mean(balance):
        pipe = table.pack_sequences(1024, 2, shuffle=shuffle, balance=balance)
        shares, _ = read_run(pipe.map(lambda b: b["input_ids"].merge(0).lengths()), None, 8, 0)
        assert sum(len(batch) for share in shares for batch in share) == len(SIZES)
        costs = np.array([[batch.square().sum() for batch in share] for share in shares])
        return costs.max(0).sum() / costs.mean(0).sum()

    assert slowest_over_mean(True) < 1.1 and slowest_over_mean(False) > 1.4
    with pytest.raises(ValueError, match="balance=True"):
        table.pack_sequences(1024, overflow="wrap", balance=True)


ROWS = [
    {"id": n, "weight": [0, 1, 3][n % 3], "group": "xyzz"[n % 4], "items": [0] * (1 + n % 7)}
    for n in range(90)
]


@pytest.mark.parametrize(
    "source", [dx.Table.from_rows(ROWS), dx.as_datapipe(ROWS)], ids=["table", "rows"]
)
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "by": "items", "drop_last": True},
        {"max_cells": 20},
        {"max_cells": 20, "by": "items"},
    ],
)
@pytest.mark.parametrize(
    ("weights", "within"), [("weight", None), (None, "group"), ("weight", "group")]
)
def test_weights_and_within(source, options, weights, within):
    pipe = source.sample_batches(
        **options, weights=weights, within=within, shuffle=True
    ).pad_nested()
    length, epochs = len(pipe), [list(pipe) for _ in range(30)]
    assert {*map(len, epochs)} == {length} and ids(epochs[0]) != ids(epochs[1])
    for batches in epochs:
        assert "drop_last" in options or len(ids(batches)) == 90
        assert weights or len(set(ids(batches))) == len(ids(batches))
        assert not within or all(len(set(batch["group"])) == 1 for batch in batches)
        assert "drop_last" not in options or all(len(batch["id"]) == 4 for batch in batches)
    counts = collections.Counter(row % 3 for batches in epochs for row in ids(batches))
    assert (counts[0] == 0 and 2.6 < counts[2] / counts[1] < 3.5) if weights else counts[0] > 700


def test_within_keeps_the_order_and_takes_shapes():
    shapes = torch.tensor([[1, 2], [2, 1], [1, 2], [1, 2], [2, 1]])
    assert list(dx.BatchPlanner(range(5), 2, within=shapes)) == [[0, 2], [3], [1, 4]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -1]}, "row 1 the weight -1"),
        ({"weights": [float("nan"), 1]}, "row 0 the weight nan"),
        ({"weights": [0, 0]}, "All weights are 0"),
        ({"weights": [1]}, "each of 2 rows"),
        ({"within": [1]}, "each of 2 rows"),
        ({"within": "b"}, 'within names "b", but the columns are "a"'),
        ({"weights": "b"}, 'weights names "b", but the columns are "a"'),
    ],
)
def test_bad_weights_and_groups_are_named(options, message):
    for source in (dx.Table.from_rows([{"a": 1}] * 2), dx.as_datapipe([{"a": 1}] * 2)):
        with pytest.raises(ValueError, match=message):
            source.sample_batches(1, **options)


def test_max_cells_bounds_height_times_width():
    rows = [{"height": 10, "width": width, "path": "a"} for width in (20, 20, 20, 5)]
    for source in (dx.Table.from_rows(rows), dx.as_datapipe(rows)):
        pipe = source.sample_batches(max_cells=400, by=["height", "width"]).pad_nested()
        assert [batch["width"].tolist() for batch in pipe] == [[5, 20], [20, 20]]
        with pytest.raises(ValueError, match="these rows have none"):
            source.sample_batches(max_cells=400)
    assert len(dx.as_datapipe([{"items": []}]).sample_batches(max_cells=4)) == 1


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_share_each_plan_and_leave_no_file(monkeypatch, tmp_path):
    def plan(*arguments, original=Planner.plan):
        with (tmp_path / "plans").open("a") as file:
            file.write(".")
        return original(*arguments)

    pipe = dx.as_datapipe(range(60)).sample_batches(2, by=np.arange(60), shuffle=True).cycle(2)
    alone = dx.Loader(pipe)
    expected = [list(alone) for _ in range(2)]
    monkeypatch.setattr("datapipes_ext.loading.model.plans.WORTH_A_FILE", 0)
    monkeypatch.setattr(Planner, "plan", plan)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    pipe = dx.as_datapipe(range(60)).sample_batches(2, by=np.arange(60), shuffle=True).cycle(2)
    loader = dx.Loader(pipe, num_workers=3, persistent_workers=True)
    assert [list(loader) for _ in range(2)] == expected
    assert (tmp_path / "plans").read_text() == "." * 4
    del loader
    gc.collect()
    assert not [name for name in os.listdir(tmp_path) if name.startswith("datapipes_ext")]

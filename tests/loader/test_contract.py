"""One contract for every pipe: each row once, the right length, and an exact resume."""

import collections
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datapipes_ext as dx

from . import pipes
from .pipes import ids, summary
from .ranks import as_rank, stored, workers_in_this_process

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:The . ranks")
NO_LENGTH = {"filtered", "unbatch", "packed in pools", "packed stateful", "mixed streams"}
CANNOT_SPLIT = {"zip of a stream", "batches", "data loader"}
INDEXED = ["table", "cells", "parquet", "map", "concat", "torch's map", "torch's steps"]
INDEXED += ["batches", "shuffled batches", "zip", "one cycle"]
INDEXED += ["packed", "packed parquet", "mixed tables", "mixed pipes", "torch"]


def check_an_epoch(build, kind, count, size, ranks, workers, even, epoch, share):
    """Read an epoch on each rank, and resume each from rank 0's state after `share` of it."""
    seen, steps, options = [], [], {"num_workers": workers, "even": even}
    for rank in range(ranks):
        with as_rank(rank, ranks):
            loader, resumed = (dx.Loader(build(kind, count, size), **options) for _ in "ab")
            loader.set_epoch(epoch)
            states, whole, lengths = [loader.state_dict()], [], set()
            for batch in loader:
                whole += summary([batch])
                states.append(loader.state_dict())
                lengths |= set() if kind in NO_LENGTH else {len(loader)}
            if rank == 0:
                point = int(share * len(whole))
                state = stored(states[point])
            resumed.load_state_dict(state)
            assert kind in NO_LENGTH or lengths | {len(resumed)} == {len(whole)}
            assert summary(resumed) == whole[point:]
            assert resumed.state_dict() == loader.state_dict()
        seen += [row for batch, _ in whole for row in batch]
        steps.append(len(whole))
    assert set(seen) == set(range(count))
    if not even or kind in NO_LENGTH:
        assert len(seen) == count
    else:
        assert len(set(steps)) == 1
        # Rows repeat only where no split can even the ranks out.
        can_split = kind not in CANNOT_SPLIT and size > 2 and count >= 4 * ranks
        assert len(seen) == count if can_split else len(seen) <= count + 2 * ranks * size


@pytest.mark.parametrize("kind", pipes.KINDS)
@settings(max_examples=12)
@given(
    st.integers(1, 45), st.integers(1, 5), st.integers(1, 3), st.booleans(), st.integers(0, 2),
    st.floats(0, 1),
)  # fmt: skip
def test_over_ranks(build, kind, count, size, ranks, even, epoch, share):
    check_an_epoch(build, kind, count, size, ranks, 0, even, epoch, share)


@pytest.mark.parametrize("kind", pipes.KINDS)
def test_over_ranks_and_workers(build, kind):
    check_an_epoch(build, kind, 49, 3, ranks=2, workers=2, even=True, epoch=1, share=0.4)


RUNS = st.lists(
    st.tuples(st.integers(1, 4), st.integers(0, 3), st.booleans(), st.integers(0, 4)), max_size=3
)


def run_runs(make, runs):
    """Each run's rows. Each run resumes from the state of rank 0 in the one before."""
    state, seen = None, []
    for ranks, workers, even, steps in runs:
        seen.append([])
        for rank in reversed(range(ranks)):
            with as_rank(rank, ranks):
                loader = dx.Loader(make(), num_workers=workers, even=even)
                if state:
                    loader.load_state_dict(state)
                seen[-1] += ids(itertools.islice(loader, steps))
                after = loader.state_dict()
        state = stored(after)
        if state["epoch"]:
            break
    return seen


@pytest.mark.parametrize("kind", INDEXED)
@settings(max_examples=12)
@given(st.integers(1, 60), st.integers(1, 5), RUNS, st.integers(1, 4), st.integers(0, 3))
def test_a_state_resumes_on_other_ranks_and_workers(build, kind, count, size, runs, ranks, workers):
    with workers_in_this_process():
        runs = [*runs, (ranks, workers, False, None)]
        seen = run_runs(lambda: build(kind, count, size), runs)
    rows = [row for run in seen for row in run]
    assert set(rows) == set(range(count))
    may_repeat = any(even for _, _, even, _ in runs[: len(seen)])
    assert len(rows) == count or (may_repeat and len(rows) <= count + 2 * 3 * size)


@pytest.mark.parametrize("kind", ["table", "parquet", "shuffled batches"])
@settings(max_examples=12)
@given(st.integers(1, 30), st.integers(1, 5), RUNS, st.sampled_from([None, 3]))
def test_cycles_resume_on_other_ranks(build, kind, count, size, runs, times):
    with workers_in_this_process():
        runs = [(ranks, workers, False, 3 * steps) for ranks, workers, _, steps in runs]
        last = (1, 0, False, None if times else 200)
        seen = run_runs(lambda: build(kind, count, size).cycle(times), [*runs, last])
    counts = collections.Counter(row for run in seen for row in run)
    reads = [counts[row] for row in range(count)]
    assert set(reads) == {times} if times else 1 <= min(reads) >= max(reads) - 1

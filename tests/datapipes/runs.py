"""Reading an epoch in several runs, each on other ranks and workers, in one process."""

import itertools

from hypothesis import strategies as st

import datapipes_ext as dx

from ..loader.ranks import as_rank, workers_in_this_process

# Each is the ranks, the workers, and how many steps they take.
RUNS = st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(0, 4)), max_size=3)


def read_run(pipe, state, ranks, workers, steps=None, even=None):
    """The batches of each rank after `state`, and the first rank's state after those."""
    shares = []
    for rank in reversed(range(ranks)):
        with as_rank(rank, ranks), workers_in_this_process():
            loader = dx.Loader(pipe, num_workers=workers, even=even)
            if state is not None:
                loader.load_state_dict(state)
            left = loader.steps_left
            shares.insert(
                0, list(itertools.islice(loader, left if steps is None else min(steps, left)))
            )
            assert len(shares[0]) + loader.steps_left == left
            after = loader.state_dict()
    return shares, after


def read_in_runs(pipe, runs, even):
    """All items of an epoch that each of `runs` reads a part of, and two last ranks finish."""
    state, items = None, []
    for ranks, workers, steps in [*runs, (2, 2, None)]:
        shares, state = read_run(pipe, state, ranks, workers, steps, even)
        assert even is False or len({*map(len, shares)}) == 1
        items += [item for share in shares for item in share]
    return items

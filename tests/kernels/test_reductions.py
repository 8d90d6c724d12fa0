import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datapipes_ext.kernels import reductions

from .test_loops import WILD, from_source


@pytest.mark.parametrize("module", [reductions, from_source("reductions")])
@pytest.mark.parametrize(
    ("name", "dtype", "reference"),
    [
        ("sum_integers", np.int64, sum),
        ("sum_floats", np.float32, sum),
        ("mean", np.float32, lambda run: float(np.float32(sum(run) / max(len(run), 1)))),
        ("max_runs", np.int32, lambda run: max(run, default=0)),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered")
@given(st.lists(st.integers(-9, 9), max_size=12), st.lists(WILD, min_size=1), st.booleans())
def test_a_loop_reduces_good_runs_and_reports_bad_ones(
    module, name, dtype, reference, values, offsets, tame
):
    offsets = sorted(offset % (len(values) + 1) for offset in offsets) if tame else offsets
    runs, out = list(itertools.pairwise(offsets)), np.zeros(len(offsets) - 1, dtype)
    options = [name == "mean"] * (dtype is np.float32)
    loop = getattr(module, "sum_floats" if options else name)
    empties = loop(np.array(values, dtype), np.array(offsets, np.int64), out, *options)
    if all(0 <= start <= stop <= len(values) for start, stop in runs):
        assert empties == sum(start == stop for start, stop in runs)
        assert out.tolist() == [reference(values[start:stop]) for start, stop in runs]
    else:
        assert empties == -1


@pytest.mark.parametrize("module", [reductions, from_source("reductions")])
def test_runs_of_every_length_are_summed(module):
    offsets = np.cumsum(range(90))
    values, out = np.arange(offsets[-1], dtype=np.float64), np.empty(89)
    assert module.sum_floats(values, offsets, out, False) == 0
    assert out.tolist() == np.add.reduceat(values, offsets[:-1]).tolist()

"""The real kernel: on a GPU if there is one, and otherwise in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import datapipes_ext as dx
from datapipes_ext.collate.columns import pad

from .. import reference
from ..reference import assert_same
from ..strategies import ALL_DTYPES, axis_options, batches

pytest.importorskip("triton", "3.4")
triton_pad = pytest.importorskip("datapipes_ext.kernels.triton_pad", exc_type=ImportError)
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


def pad_with(executor, ragged, *args, **options):
    ragged = ragged.to(DEVICE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pad, "suits_triton", lambda values: executor != "torch ops")
        if executor == "torch ops":
            patch.setattr("datapipes_ext.containers.runs.suits_compiled_loop", lambda values: False)
        return dx.pad_nested(ragged, *args, mask=True, **options).cpu()


executors = pytest.mark.parametrize("executor", ["kernel", "torch ops"])


@executors
@settings(max_examples=60)
@given(batches(depths=(1, 4)), st.data())
def test_equals_the_reference(executor, batch, data):
    rows, depth, dtype = batch
    options = data.draw(axis_options(depth))
    ragged = dx.pack_nested(rows, dtype=dtype, ndim=depth + 1)
    padded = pad_with(executor, ragged, 1, **options)
    assert_same(tuple(padded), reference.pad(rows, depth, dtype, 1, **options))


@executors
@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", ALL_DTYPES)
@pytest.mark.parametrize("dense", [(), (3, 2), (0,)])
def test_every_dtype_and_dense_axes(executor, dtype, dense):
    values = torch.randint(0, 2, (500, *dense)).to(dtype)
    ragged = dx.Ragged(values, [torch.tensor([0, 400, 400, 500])])
    padding = 1 - 2j if dtype.is_complex else -1.5 if dtype.is_floating_point else 1
    expected, padded = (
        dx.pad_nested(ragged, padding, mask=True),
        pad_with(executor, ragged, padding),
    )
    assert_same(padded.mask, expected.mask)
    assert (padded.dtype, padded.data.shape) == (dtype, expected.data.shape)
    assert torch.equal(*(p.data.flatten().view(torch.uint8) for p in (padded, expected)))


@executors
@pytest.mark.parametrize("padding", [2**53 + 1, 2**63 - 1, -(2**63), -100])
def test_padding_is_exact(executor, padding):
    assert pad_with(executor, dx.pack_nested([[1], []]), padding).data.tolist() == [[1], [padding]]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32])
@pytest.mark.parametrize("dense", [(), (3,), (6,), (8,)])
def test_rows_of_any_alignment_over_several_programs(monkeypatch, dtype, dense):
    monkeypatch.setattr(triton_pad, "TILE", 64)
    lengths = torch.tensor([0, 17, 3, 19, 0, 1, 16, 18, 5])
    offsets = [torch.tensor([0, 4, 4, 9]), torch.cat([lengths[:1], lengths.cumsum(0)])]
    values = torch.randint(0, 100, (80, *dense)).to(dtype)
    for first, options in enumerate([{}, {"side": ("left", "left"), "max_length": (3, 17)}]):
        ragged = dx.Ragged(values[first : first + 79], offsets)
        expected = dx.pad_nested(ragged, 101, mask=True, **options)
        assert_same(pad_with("kernel", ragged, 101, **options), expected)


def test_offsets_that_were_edited_stay_inside_the_values():
    memory = torch.tensor([9, 9, 9, 1, 2, 3, 9, 9, 9], device=DEVICE)
    axis = triton_pad.Axis(torch.tensor([-2, 2, 1, 6], device=DEVICE), 5, 5, False, False)
    out = memory.new_empty(3, 5)
    triton_pad.pad(memory[3:6], [axis], 0, out, None)
    assert out.tolist() == [[1, 2, 0, 0, 0], [0] * 5, [2, 3, 0, 0, 0]]


def test_a_triton_that_cannot_launch_is_not_used(monkeypatch):
    probe = pad._triton_works.__wrapped__
    assert probe(torch.device(DEVICE))
    monkeypatch.setattr(triton_pad, "pad_kernel", None)
    with pytest.warns(UserWarning, match="torch ops"):
        assert not probe(torch.device(DEVICE))


def test_it_compiles_for_real_gpus_once_for_each_axis_and_without_warnings():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = str(Path(dx.__file__).parents[1])
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_ahead_of_time.py")],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "triton" not in result.stderr.lower(), result.stderr
    assert json.loads(result.stdout) == {"nested tokens": [True, True], "complex vectors": [True]}

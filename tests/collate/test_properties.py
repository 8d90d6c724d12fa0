import copy

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import datapipes_ext as dx
from datapipes_ext.collate.columns import arrays

from .. import reference
from ..reference import assert_same
from ..strategies import axis_options, batches, nested

ARROW = {torch.int64: pa.int64(), torch.float32: pa.float32(), torch.bool: pa.bool_()}


def innermost(rows, depth, convert):
    return [convert(row) if depth == 1 else innermost(row, depth - 1, convert) for row in rows]


def arrow(rows, depth, dtype, list_type=pa.list_):
    kind = ARROW[dtype]
    for _ in range(depth):
        kind = list_type(kind)
    return pa.array(rows, kind)


def forms(rows, depth, dtype):
    def tensor(row):
        return torch.tensor(row, dtype=dtype)

    half = len(rows) // 2
    yield rows
    yield innermost(rows, depth, tuple) if depth > 1 else tuple(rows)
    yield innermost(rows, depth, iter)
    yield innermost(rows, depth, tensor)
    yield innermost(rows, depth, lambda row: tensor(row).numpy())
    yield innermost(rows, depth, lambda row: list(tensor(row).numpy()))
    yield innermost(rows, depth, lambda row: list(tensor(row)))
    yield innermost(rows, depth, lambda row: tensor(row) if len(row) % 2 else row)
    yield [row or None for row in rows]
    yield pd.Series(rows, index=range(len(rows), 0, -1), dtype=object)
    yield arrow(rows, depth, dtype)
    yield arrow([row or None for row in rows], depth, dtype, pa.large_list)
    yield arrow(rows, depth, dtype, pa.list_view)
    yield arrow(rows * 3, depth, dtype).slice(len(rows), len(rows))
    yield pa.chunked_array([arrow(rows[:half], depth, dtype), arrow(rows[half:], depth, dtype)])
    yield dx.pack_nested(rows, dtype=dtype, ndim=depth + 1)


@given(batches(), st.data())
def test_every_reader_equals_the_reference(batch, data):
    rows, depth, dtype = batch
    options = data.draw(axis_options(depth)) | {"padding": data.draw(st.sampled_from([0, 1]))}
    expected = reference.pad(rows, depth, dtype, **options)
    cut = reference.truncate(rows, depth, options.get("max_length"), options.get("keep"))
    before = copy.deepcopy(rows)
    for form in forms(rows, depth, dtype):
        padded = dx.pad_nested(form, dtype=dtype, ndim=depth + 1, mask=True, **options)
        assert_same(tuple(padded), expected)
        assert padded.unpad().tolist() == cut
    assert rows == before


@given(batches(), st.data())
def test_every_reader_packs_alike(batch, data):
    rows, depth, dtype = batch
    options = data.draw(axis_options(depth))
    options = {name: options[name] for name in options.keys() & {"max_length", "keep"}}
    for form in forms(rows, depth, dtype):
        packed = dx.pack_nested(form, dtype=dtype, ndim=depth + 1, **options)
        assert packed.tolist() == reference.truncate(rows, depth, **options)
        assert (packed.dtype, len(packed.offsets)) == (dtype, depth)


@given(batches())
def test_dtype_and_rank_are_inferred_from_any_reader(batch):
    rows, depth, dtype = batch
    expected, mask = reference.pad(rows, depth, dtype)
    for form in forms(rows, depth, dtype) if mask.any() else ():
        assert_same(dx.pad_nested(form), expected)


@pytest.mark.parametrize("large", [0, 2**40], ids=["direct", "packed"])
@given(data=st.data())
def test_arrays_ragged_on_every_axis(large, data):
    rank, outer = data.draw(st.integers(1, 3)), data.draw(st.integers(0, 1))
    shapes = st.lists(st.integers(0, 3), min_size=rank, max_size=rank)
    tensors = shapes.map(lambda shape: torch.arange(1, np.prod(shape) + 1).reshape(shape))
    rows = data.draw(nested(tensors, outer))
    lists = innermost(rows, outer + 1, torch.Tensor.tolist)
    depth = rank + outer
    expected, mask = reference.pad(lists, depth, torch.int64)
    if not mask.any():
        return
    options = data.draw(axis_options(depth))
    expected, mask = reference.pad(lists, depth, torch.int64, padding=-1, **options)
    if not mask.any():
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "_LARGE_BLOCK", large)
        for form in (rows, innermost(rows, outer + 1, torch.Tensor.numpy)):
            assert_same(dx.pad_nested(form, -1, **options), expected)
            padded = dx.pad_nested(form, -1, mask=True, ragged_axes=depth, **options)
            assert_same(tuple(padded), (expected, mask))


ROWS = st.one_of(
    st.lists(st.booleans() | st.integers(0, 100) | st.just(0.5), max_size=2),
    st.builds(
        lambda size, dtype: torch.ones(size, dtype=dtype),
        st.integers(0, 2),
        st.sampled_from(
            [
                torch.bool,
                torch.uint8,
                torch.int8,
                torch.uint16,
                torch.uint64,
                torch.float16,
                torch.bfloat16,
                torch.float64,
                torch.complex64,
            ]
        ),
    ),
)


@given(st.lists(ROWS, min_size=1, max_size=4), st.randoms())
def test_row_order_never_changes_the_dtype(rows, random):
    order = random.sample(range(len(rows)), len(rows))
    padded = dx.pad_nested(rows, mask=True)
    shuffled = dx.pad_nested([rows[index] for index in order], mask=True)
    assert shuffled.dtype == padded.dtype
    values = [row if isinstance(row, list) else row.tolist() for row in rows]
    assert shuffled.unpad().tolist() == [values[index] for index in order]


INTEGERS = [
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.uint32,
    torch.int64,
    torch.uint64,
]
EDGES = [
    sign * 2**bits + step
    for bits in (0, 7, 8, 24, 31, 32, 53, 63, 64)
    for sign in (1, -1)
    for step in (-1, 0, 1)
]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_an_integer_is_kept_or_refused(dtype):
    low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for value in EDGES:
        rows = [[value]] + [np.array([value])] * (-(2**63) <= value < 2**64)
        rows += [[float(value)], np.array([float(value)])] * (float(value) == value)
        for row in rows:
            if low <= value <= high:
                assert dx.pad_nested([row], dtype=dtype).tolist() == [[value]]
            else:
                with pytest.raises(ValueError, match=r"batch\[0\]\[0\]"):
                    dx.pad_nested([row], dtype=dtype)


def test_an_integer_beside_a_float_is_kept_or_refused():
    for value in EDGES:
        exact = float(np.float32(value)) == value and -(2**63) <= value < 2**64
        for rows in ([[value], [0.5]], [[0.5], [value]]):
            if exact:
                assert dx.pad_nested(rows).tolist() == rows
            else:
                with pytest.raises(ValueError, match=r"batch\[.\]\[0\]"):
                    dx.pad_nested(rows)


def test_threads_share_a_large_output(two_threads):
    lengths = np.random.default_rng(0).integers(0, 3000, 600)
    rows = [torch.arange(length) for length in lengths]
    for side in ("left", "right"):
        expected = torch.nn.utils.rnn.pad_sequence(rows, True, -1, padding_side=side)
        assert_same(dx.pad_nested(dx.pack_nested(rows), -1, side=side), expected)
        wide = [row[:, None].expand(-1, 4) for row in rows]
        assert_same(dx.pad_nested(wide, -1, side=side), expected[..., None].expand(-1, -1, 4))

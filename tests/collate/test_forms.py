"""A result depends on the batch and the options alone: not on its form, nor on earlier batches."""

import concurrent.futures
import math

import awkward as ak
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import datapipes_ext as dx

from ..reference import assert_same
from ..strategies import axis_options, nested
from .test_meanings import FORMS, listed

NAN = math.nan


def outcome(collate, batch):
    try:
        return collate(batch)
    except (TypeError, ValueError) as error:
        return str(error)


@st.composite
def records(draw):
    """Rows that have a leaf in each field, so that every form can infer its type."""
    size, columns = draw(st.integers(1, 4)), {}
    for name in draw(
        st.sets(st.sampled_from(["a", "input_ids", "attention_mask", "labels"]), min_size=1)
    ):
        leaves, leaf = draw(st.sampled_from([(st.integers(-9, 9), 1), (st.booleans(), True)]))
        depth = draw(st.integers(name == "input_ids", 2))
        for _ in range(depth):
            leaves, leaf = st.lists(leaves, max_size=3), [leaf]
        columns[name] = draw(st.lists(leaves, min_size=size, max_size=size))
        columns[name].insert(draw(st.integers(0, size)), leaf)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


@given(records(), axis_options(1), st.sampled_from([0, 1]), st.booleans())
def test_every_form_of_a_record_gives_one_result(rows, options, padding, masks):
    stage = dx.PadNested(padding, mask=masks, **options)
    expected = outcome(stage, rows)
    for name in ("columns", "arrow", "pandas", "packed", "table"):
        result = outcome(stage, FORMS[name](rows))
        if isinstance(expected, str):
            assert isinstance(result, str)
        else:
            assert_same(result, expected)


LEAVES = st.sampled_from([0, 7, True, 0.5, 2**24 + 1, None, "a", np.int8(1), np.float64(0.1)])
ARRAYS = st.builds(
    lambda shape, dtype, convert: convert(torch.ones(shape, dtype=dtype)),
    st.lists(st.integers(0, 2), min_size=1, max_size=2),
    st.sampled_from([torch.int64, torch.uint8, torch.float32]),
    st.sampled_from([torch.as_tensor, torch.Tensor.numpy]),
)
COLUMNS = st.one_of(
    *(nested(leaves, depth, 3) for leaves in (st.integers(0, 9), LEAVES) for depth in (0, 1, 2)),
    nested(ARRAYS, 0),
    nested(ARRAYS | st.lists(st.integers(0, 9), max_size=2), 0),
)
BATCHES = COLUMNS | st.builds(
    lambda ids, other, key: [{"input_ids": a, key: b} for a, b in zip(ids, other, strict=False)],
    nested(st.integers(0, 9), 1),
    COLUMNS,
    st.sampled_from(["labels", "x"]),
)
OPTIONS = st.sampled_from(
    [{}, {"padding": -1}, {"fill_null": 0}, {"mask": True, "side": "left"}, {"max_length": 2}]
)


@given(st.lists(BATCHES, min_size=2, max_size=6), OPTIONS)
def test_earlier_batches_never_change_a_result(batches, options):
    stage = dx.PadNested(**options)
    for batch in [*batches, *batches]:
        expected = repr(outcome(dx.PadNested(**options), batch))
        assert repr(outcome(stage, batch)) == expected
        assert repr(outcome(lambda batch: dx.pad_nested(batch, **options), batch)) == expected


def test_options_that_are_equal_but_of_other_types_share_no_plan():
    assert dx.pad_nested([[], []], 1).dtype == torch.int64
    assert dx.pad_nested([[], []], 1.0).dtype == torch.float32
    assert dx.pad_nested([[], []], True).dtype == torch.bool
    assert dx.pad_nested([[0.5], []], 0.0)[1].signbit().tolist() == [False]
    assert dx.pad_nested([[0.5], []], -0.0)[1].signbit().tolist() == [True]


def test_an_edited_option_and_a_new_default_dtype_take_effect(request):
    padding = {"x": 1}
    for padding["x"] in (1, 2):
        assert dx.pad_nested([{"x": [0]}, {"x": []}], padding)["x"][1, 0] == padding["x"]
    stage = dx.PadNested()
    assert stage([[0.5]]).dtype == torch.float32
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    assert stage([[0.5]]).dtype == torch.float64


def test_threads_share_a_stage_whose_plans_stay_few():
    stage = dx.PadNested(-1)

    def check(number):
        key = number % 200
        assert listed(stage([{key: [number]}, {key: []}])) == {key: [[number], [-1]]}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(1000)))
    assert 0 < len(stage._settings.plans) < 100


def forms_of(column, kind):
    table = pa.table({"x": pa.array(column, kind)})
    yield {"x": column}
    yield table
    yield table.to_pandas()
    yield dx.Table.from_arrow(table)[:]
    if "None" not in repr(column):
        yield dx.pack_nested({"x": column})


@pytest.mark.parametrize(
    ("column", "kind", "options", "expected"),
    [
        ([[1], []], pa.list_(pa.int64()), {"padding": {"x": NAN}}, torch.tensor([[1], [NAN]])),
        ([[], []], pa.list_(pa.int64()), {"ndim": 3}, torch.zeros(2, 0, 0, dtype=torch.int64)),
        ([0.5, None], pa.float32(), {"fill_null": -1}, torch.tensor([0.5, -1])),
        ([[0.5, NAN]], pa.list_(pa.float32()), {}, torch.tensor([[0.5, NAN]])),
        ([[0.5, None]], pa.list_(pa.float32()), {"fill_null": -1}, torch.tensor([[0.5, -1]])),
    ],
)
def test_awkward_options_give_one_result_in_every_form(column, kind, options, expected):
    for form in forms_of(column, kind):
        assert_same(dx.pad_nested(form, **options)["x"], expected)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([[1, None], [4]], [[1, -1], [4, 0]]),
        ([[[1, None]], [[4], None]], [[[1, -1], [0, 0]], [[4, 0], [0, 0]]]),
        ([{"a": [1, None]}, {"a": [4]}], {"a": [[1, -1], [4, 0]]}),
    ],
)
def test_a_null_that_pandas_has_read_as_nan_is_filled(column, expected, tmp_path):
    pq.write_table(pa.table({"x": column}), tmp_path / "data.parquet")
    frame = pd.read_parquet(tmp_path / "data.parquet")
    assert listed(dx.pad_nested(frame, fill_null=-1)) == {"x": expected}


def test_fill_null_leaves_the_text_of_a_pandas_column_as_it_is():
    frame = pa.table({"words": [["a", "b"], ["c"]]}).to_pandas()
    words = dx.pad_nested(frame, fill_null=-1)["words"]
    assert [row.tolist() for row in words] == [["a", "b"], ["c"]]


@pytest.mark.parametrize("cut", [3, 3.5, np.int32(3)])
def test_a_cut_may_leave_only_nulls(cut):
    batch = dx.pad_nested([[None, cut], []], max_length=1, fill_null=-1)
    assert batch.tolist() == [[-1], [0]]
    assert batch.dtype == dx.pad_nested([[None], []], fill_null=-1).dtype


def test_a_batch_of_only_nulls_takes_the_padding_of_floats():
    rows = [{"x": [None, None]}, {"x": [None]}]
    assert dx.pad_nested(rows, 0.5, fill_null=-1)["x"].tolist() == [[-1, -1], [-1, 0.5]]


def test_a_nan_in_arrow_is_a_number():
    assert dx.pad_nested(pa.array([[NAN]]), fill_null=-1).isnan().all()


@pytest.mark.parametrize("empty", [(), range(0), [], None])
@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_an_empty_row_of_any_kind_pads_beside_arrays(empty, convert):
    for row in ([1, 2], [[1, 2]]):
        expected = dx.pad_nested([{"x": row}, {"x": []}])
        assert_same(dx.pad_nested([{"x": convert(row)}, {"x": empty}]), expected)


def test_a_named_index_is_a_column_in_every_form():
    frame = pd.DataFrame({"x": [[1], [2, 3]]}, index=pd.Index([7, 5], name="user"))
    for form in (frame, pa.Table.from_pandas(frame), dx.Table.from_arrow(frame)[:]):
        assert listed(dx.pad_nested(form)) == {"x": [[1, 0], [2, 3]], "user": [7, 5]}


@pytest.mark.parametrize("column", [[[1, 2], None], [None, None]])
def test_a_null_vector_is_filled_at_full_width(column):
    table = pa.table({"x": pa.array(column, pa.list_(pa.int8(), 2))})
    for form in (table, dx.Table.from_arrow(table)[:]):
        assert dx.pad_nested(form, fill_null=-1)["x"].tolist() == [r or [-1, -1] for r in column]


def test_a_map_gives_keys_and_values():
    column = pa.array([[(2**40 + 1, 0.1)], []], pa.map_(pa.int64(), pa.float64()))
    expected = {
        "keys": torch.tensor([[2**40 + 1], [0]]),
        "values": torch.tensor([[0.1], [0]], dtype=torch.float64),
    }
    assert_same(dx.pad_nested(column), expected)
    assert_same(dx.pad_nested(dx.Table.from_arrow(pa.table({"m": column}))[:])["m"], expected)


def test_awkward_arrays_keep_their_dtype():
    array, expected = ak.Array([[0.1, 0.2], []]), torch.tensor([[0.1, 0.2], [0, 0]], dtype=float)
    assert_same(dx.pad_nested(ak.to_arrow(array)), expected)
    assert_same(dx.pad_nested({"x": array})["x"], expected)
    assert_same(dx.pad_nested([{"x": row} for row in array])["x"], expected)


@pytest.mark.parametrize(
    "middle",
    [torch.ones(2, 2), torch.ones(1, 3), torch.ones(2, 2).double(), np.ones((2, 2), "f4"), None],
)
def test_tensors_whose_first_and_last_are_alike_pad_as_any_others(middle):
    rows = [torch.ones(2, 2), middle, torch.ones(2, 2)]
    assert_same(dx.pad_nested(rows, -1), dx.pad_nested(rows, -1, mask=True).data)
    with pytest.raises(ValueError, match="max_bytes"):
        dx.pad_nested(rows, max_bytes=40)


def test_an_image_is_an_object():
    images = [Image.new("RGB", (size, 2)) for size in (2, 3)]
    batch = dx.pad_nested([{"image": image, "label": 1} for image in images])
    assert [*map(id, batch["image"])] == [*map(id, images)]
    with pytest.raises(TypeError, match=r"batch\[0\]: expected a number, got Image"):
        dx.pad_nested(images)


def test_a_float_that_float32_would_move_by_one_is_refused():
    times = [[1700000000.0, 1700000030.5]]
    for rows in (
        times,
        [[0.5, 1700000030.5]],
        [[1, 1700000030.5]],
        [[np.float32(1), 1700000030.5]],
    ):
        with pytest.raises(ValueError, match=r"batch\[0\]\[1\]: 1700000030.5 would change"):
            dx.pad_nested(rows)
    assert dx.pad_nested(times, dtype=torch.float64).tolist() == times
    assert_same(dx.pad_nested(times, dtype=torch.float32), torch.tensor(times))
    innocent = [[0.1, 1e6 + 0.01, -1e9, 1e30, -math.inf, NAN, 2.0**40]]
    assert_same(dx.pad_nested(innocent), torch.tensor(innocent))


@pytest.mark.parametrize("count", [3, 60])
@pytest.mark.parametrize("dtype", [np.longlong, np.ulonglong, np.half, np.bool_, ">i4"])
@pytest.mark.parametrize("step", [1, 2, -1])
def test_arrays_in_any_layout_pad_as_lists_do(count, dtype, step):
    rows = [np.arange(size % 7).astype(dtype)[::step] for size in range(count)]
    fill = True if dtype is np.bool_ else 9
    expected = dx.pad_nested([row.tolist() for row in rows], fill)
    assert dx.pad_nested(rows, fill).tolist() == expected.tolist()

"""Typed data gives one result in every form, and each field has one dtype in every batch."""

import itertools
import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import datapipes_ext as dx

from ..reference import assert_same

SMALL = st.integers(0, 9)
NUMBERS = st.none() | SMALL
MAP = pa.map_(pa.int32(), pa.float64())
PAIRS = st.lists(st.tuples(SMALL, NUMBERS), max_size=2)


def lists(items):
    return st.none() | st.lists(items, max_size=3)


def pairs(items):
    return st.lists(items, min_size=2, max_size=2)


COLUMNS = {
    "numbers": (pa.int32(), NUMBERS),
    "flags": (pa.bool_(), st.none() | st.booleans()),
    "ids": (pa.list_(pa.uint8()), lists(SMALL)),
    "lists": (pa.large_list(pa.float32()), lists(NUMBERS)),
    "lists of lists": (pa.list_(pa.list_(pa.int16())), lists(lists(NUMBERS))),
    "vectors": (pa.list_(pa.float32(), 2), pairs(SMALL)),
    "missing vectors": (pa.list_(pa.int8(), 2), st.none() | pairs(NUMBERS)),
    "lists of vectors": (pa.list_(pa.list_(pa.int64(), 2)), lists(pairs(SMALL))),
    "maps": (MAP, st.none() | PAIRS),
    "structs": (pa.struct({"a": pa.int8()}), st.none() | st.fixed_dictionaries({"a": NUMBERS})),
    "maps in lists of structs": (
        pa.list_(pa.struct({"m": MAP})),
        lists(st.fixed_dictionaries({"m": PAIRS})),
    ),
}
CHOICES = {
    "how": ["pad", "pack", "concat", "list", "drop"],
    "padding": [1, -1, 0.5],
    "fill_null": [1, -1, math.nan],
    "dtype": [torch.int64, torch.float64, torch.float16, torch.int8, torch.bool],
    "mask": [True],
    "counts": ["n"],
    "side": ["left"],
    "max_length": [1, 2],
    "keep": ["tail"],
    "length": [2, 4],
    "multiple_of": [4],
}


@st.composite
def tables(draw):
    kind, values = COLUMNS[draw(st.sampled_from(list(COLUMNS)))]
    chunks = draw(st.lists(st.lists(values, min_size=1, max_size=3), min_size=1, max_size=2))
    column = pa.chunked_array([pa.array([None, *chunk], kind)[1:] for chunk in chunks])
    return pa.table({"x": column, "row": range(len(column))})


@st.composite
def options(draw):
    """Each option is plain, or names the field."""
    chosen = {}
    for name in draw(st.sets(st.sampled_from(list(CHOICES)), max_size=4)):
        value = draw(st.sampled_from(CHOICES[name]))
        chosen[name] = {"x": value} if draw(st.booleans()) or value in ("list", "drop") else value
    return chosen


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except (TypeError, ValueError) as error:
        return type(error)


def comparable(result):
    """What lies under a null is arbitrary."""
    if isinstance(result, dict):
        return {key: comparable(value) for key, value in result.items()}
    if isinstance(result, list):
        return [*map(comparable, result)]
    if isinstance(result, dx.Ragged):
        return result.dtype, len(result.offsets), repr(result.tolist())
    return result


@given(tables(), options(), st.booleans())
def test_arrow_data_and_a_table_of_it_give_one_result(arrow, options, packs):
    if packs:
        options = {
            name: options[name]
            for name in options.keys() - {"padding", "mask", "side", "length", "multiple_of"}
        }
    stage = (dx.PackNested if packs else dx.PadNested)(**options)
    table, expected = dx.Table.from_arrow(arrow), comparable(outcome(stage, arrow))
    deferred = table.__getitems__(range(len(table)))
    for form in (arrow.combine_chunks().to_batches()[0], table[:], deferred):
        assert_same(comparable(outcome(stage, form)), expected)


def dtypes_in(result):
    if isinstance(result, dict):
        return {key: dtypes_in(value) for key, value in result.items()}
    return getattr(result, "dtype", None)


@given(tables(), options())
def test_a_field_has_one_dtype_in_every_batch(arrow, options):
    stage, table = dx.PadNested(**options), dx.Table.from_arrow(arrow)
    batches = [arrow, *(arrow[row : row + 1] for row in range(len(arrow)))]
    batches += [table.__getitems__([row]) for row in range(len(arrow))]
    results = [outcome(stage, batch) for batch in batches]
    found = [dtypes_in(result.get("x")) for result in results if isinstance(result, dict)]
    assert found == found[:1] * len(found)


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist, lambda r: dx.Table.from_rows(r)[:]])
def test_a_named_nan_makes_integers_float_whether_or_not_one_is_missing(form):
    for ages in ([30, 40], [30, None]):
        batch = dx.pad_nested(form([{"age": age} for age in ages]), fill_null={"age": math.nan})
        assert_same(batch["age"], torch.tensor([30, ages[1] or math.nan], dtype=torch.float32))


def test_lists_of_text_are_counted_in_a_batch_that_has_none():
    arrow = pa.table({"words": pa.array([None], pa.list_(pa.string()))})
    assert dx.pad_nested(arrow, counts={"words": "n"})["n"].tolist() == [0]


def test_a_plain_dtype_casts_vectors_and_a_plain_mask_skips_them():
    arrow = pa.table({"v": pa.array([[1, 2]], pa.list_(pa.float32(), 2)), "ids": [[3]]})
    table, options = dx.Table.from_arrow(arrow), {"dtype": torch.half, "mask": "mask"}
    expected = {
        "v": torch.tensor([[1, 2]]).half(),
        "ids": torch.tensor([[3]]),
        "mask": torch.tensor([[True]]),
    }
    for form in (arrow, table[:], table.__getitems__([0])):
        assert_same(dx.pad_nested(form, **options), expected)


@pytest.mark.parametrize("how", ["pad", "pack", "list"])
def test_a_map_in_a_list_of_structs_gives_keys_and_values_from_single_rows_too(how):
    events = [[{"m": [(1, 0.1), (2, 0.2)]}, {"m": []}], [{"m": [(3, 0.3)]}]]
    arrow = pa.table({"x": pa.array(events, COLUMNS["maps in lists of structs"][0])})
    table = dx.Table.from_arrow(arrow)
    assert table[1]["x"] == [{"m": {"keys": [3], "values": [0.3]}}]
    for options in ({}, {"how": {"x": how}}):
        expected = dx.pad_nested(arrow, **options)
        assert_same(dx.pad_nested([table[0], table[1]], **options), expected)


@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("options", [{}, {"padding": -1, "side": "left"}, {"max_length": 2700}])
def test_columns_too_large_for_the_one_call_are_padded_beside_the_others(chunks, options):
    rows = [
        {"long": [row] * (row * 14), "short": [row] * (row % 3), "vector": [row] * 2700}
        for row in range(200)
    ]
    kinds = {
        "long": pa.list_(pa.int64()),
        "short": pa.list_(pa.int64()),
        "vector": pa.list_(pa.int64(), 2700),
    }
    arrow = pa.Table.from_pylist(rows, pa.schema(kinds))
    table = dx.Table.from_arrow(pa.Table.from_batches(arrow.to_batches(200 // chunks)))
    order = list(reversed(range(200)))
    expected = dx.pad_nested(rows[::-1], **options)
    assert_same(dx.pad_nested(table.__getitems__(order), **options), expected)
    assert table[order]["long"].tolist() == [row["long"] for row in rows[::-1]]


EDGES = [0, -1, 127, 128, 2**24 + 1, 2**31, 2**53 + 1, 0.5, 0.1, 7e4, 1e39, math.inf, math.nan]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.uint64]
DTYPES += [torch.float16, torch.float32, torch.float64]


@pytest.mark.parametrize(
    "stored", [pa.int64(), pa.uint64(), pa.int32(), pa.float32(), pa.float64()], ids=str
)
def test_the_one_call_casts_or_refuses_as_any_other_route_does(stored):
    for value, dtype, padding in itertools.product(EDGES, DTYPES, (0, -1, 0.1)):
        values = pa.array([value]).cast(stored, safe=False)
        table = dx.Table.from_arrow({"x": pa.ListArray.from_arrays([0, 1, 1], values)})
        stage = dx.PadNested(padding, dtype={"x": dtype})
        assert_same(outcome(stage, table.__getitems__([0, 1])), outcome(stage, table[:]))


@pytest.mark.parametrize("kind", [pa.list_(pa.int8()), pa.list_(pa.int8(), 1 << 20)], ids=str)
@pytest.mark.parametrize("function", [dx.pad_nested, dx.pack_nested])
def test_rows_that_repeat_past_max_bytes_are_refused_before_they_are_gathered(kind, function):
    table = dx.Table.from_arrow({"x": pa.array([np.zeros(1 << 20, np.int8)], kind)})
    with pytest.raises(ValueError, match="max_bytes"):
        function(table.__getitems__([0] * 1_000_000))
    with pytest.raises(ValueError, match="max_bytes"):
        function(table.__getitems__([0]), max_bytes=(1 << 20) - 1)
    assert function(table.__getitems__([0]), max_bytes=1 << 20)["x"].shape == (1, 1 << 20)


def test_an_error_in_a_table_gives_its_place_before_the_cut():
    rows = dx.Table.from_arrow({"x": [[[1]], [[2], [3, 4, None, 5]]]}).__getitems__([0, 1])
    with pytest.raises(ValueError, match=r'batch\["x"\]\[1\]\[1\]\[2\]: expected a number'):
        dx.pad_nested(rows, max_length=(1, 2), keep=("tail", "tail"))
    with pytest.raises(ValueError, match=r'batch\["x"\]\[1\]\[1\] has length 4'):
        dx.pad_nested(rows, length=(None, 3), fill_null=0)


def test_a_result_shares_no_memory_with_arrow_or_with_another_column():
    arrow = pa.table({"a": [1, 2], "b": [[3], [4]], "c": [[5], [6]]})
    for function in (dx.pad_nested, dx.pack_nested):
        for column in function(arrow).values():
            values = column if torch.is_tensor(column) else column.values
            assert values.untyped_storage().nbytes() == values.nbytes
            values.zero_()
    assert arrow.to_pydict() == {"a": [1, 2], "b": [[3], [4]], "c": [[5], [6]]}

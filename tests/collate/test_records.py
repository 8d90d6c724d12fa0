import collections
import dataclasses
import datetime
import math

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from torch import tensor

import datapipes_ext as dx

from ..reference import assert_same

Pair = collections.namedtuple("Pair", "ids label")


@dataclasses.dataclass(frozen=True, slots=True)
class Sample:
    ids: list
    label: int


def mapping(cls):
    return lambda ids, label: cls(ids=ids, label=label)


ROWS = [
    {"ids": [1, 2, 3], "labels": [0, 1, 0], "vector": [0.5] * 4, "weight": 2, "text": "a"},
    {"ids": [4], "labels": [1], "vector": [1.5] * 4, "weight": 3, "text": "b"},
]


@pytest.mark.parametrize(
    "record",
    [Pair, Sample, lambda *fields: fields]
    + [mapping(cls) for cls in (dict, collections.OrderedDict, collections.UserDict)],
)
def test_the_result_is_one_record_of_the_same_type(record):
    rows = [record([1, 2], 0), record([3], 1)]
    expected = record(tensor([[1, 2], [3, 0]]), tensor([0, 1]))
    for result in (dx.pad_nested(rows), dx.pad_nested(dx.pack_nested(rows))):
        assert type(result) is type(expected)
        assert repr(result) == repr(expected)
    assert rows == [record([1, 2], 0), record([3], 1)]


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: {key: [row[key] for row in rows] for key in rows[0]},
        lambda rows: [dict(reversed(rows[0].items())), rows[1]],
        tuple,
        pa.Table.from_pylist,
        pa.RecordBatch.from_pylist,
        pa.array,
        pd.DataFrame,
        pl.DataFrame,
        dx.pack_nested,
        dx.pad_nested,
    ],
)
def test_rows_and_columns_agree(form):
    options = {"dtype": {"vector": torch.float32}}
    assert_same(dx.pad_nested(form(ROWS), **options), dx.pad_nested(ROWS))


def test_records_nest_and_options_follow():
    rows = [{"a": {"x": [1], "y": [2]}, "size": (3, 4)}, {"a": None, "size": (5, 6)}]
    expected = {
        "a": {"x": tensor([[1], [-1]]), "y": tensor([[2], [0]])},
        "size": (tensor([3, 5]), tensor([4, 6])),
    }
    options = {"padding": {"a": {"x": -1}}}
    assert_same(dx.pad_nested(rows, **options), expected)
    assert_same(dx.pad_nested(dx.pack_nested(rows), **options), expected)
    structs = pa.array([{"a": row["a"]} for row in rows])
    assert_same(dx.pad_nested(structs, **options)["a"], expected["a"])
    assert dx.pad_nested(rows, {"a": 9})["a"]["y"].tolist() == [[2], [9]]


def test_an_outer_tuple_is_rows():
    ids, _ = zip(*[([1], 0), ([2, 3], 1)], strict=True)
    assert dx.pad_nested(ids).tolist() == [[1, 0], [2, 3]]


@pytest.mark.parametrize(
    "column",
    [
        ["ab", None],
        [None, None],
        [b"ab", b""],
        [["a", "b"], []],
        [{1}, {2}],
        [datetime.date(2020, 1, 1)] * 2,
        [[(0, 5, "PER")], []],
        [[{"role": "user"}], []],
    ],
)
def test_objects_come_out_as_a_list(column):
    assert dx.pad_nested([{"x": value, "y": 1} for value in column])["x"] == column


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([None, None], pa.string()), [None, None]),
        (pa.array([[], None], pa.list_(pa.string())), [[], None]),
        (pd.Series([None, None], dtype="string"), [None, None]),
        (pd.period_range("2020", periods=2, freq="Y"), [pd.Period("2020"), pd.Period("2021")]),
        (pl.Series(["a", "b"], dtype=pl.Categorical), ["a", "b"]),
    ],
)
def test_a_column_whose_type_is_not_numbers_stays_a_list(column, expected):
    batch = {"x": column, "ids": [[1], [2, 3]]}
    for data in (batch, dx.pack_nested(batch)):
        result = dx.pad_nested(data, fill_null=0, max_length=1)["x"]
        assert type(result) is list and result == expected


def test_a_fixed_size_list_gets_a_mask_if_it_is_named():
    table = pa.table({"ids": pa.array([[1, 2]], pa.list_(pa.int8(), 2))})
    assert list(dx.pad_nested(table, mask="mask")) == ["ids"]
    assert dx.pad_nested(table, mask={"ids": "mask"})["mask"].tolist() == [[True, True]]


def test_a_generator_of_text_is_not_lost():
    assert dx.pad_nested([{"x": iter("ab")}, {"x": iter("c")}]) == {"x": [["a", "b"], ["c"]]}


def test_finished_columns_pass_through_unless_named():
    batch = {"x": torch.ones(1, 3), "m": dx.to_multi_embedding([[1.0]]), "name": "train"}
    passed = dx.pad_nested(batch, max_length=1, dtype=torch.int8, mask=True, side="left")
    assert all(passed[key] is batch[key] for key in batch)
    assert dx.pad_nested(batch, dtype=torch.half)["x"].dtype == torch.half
    assert dx.pad_nested(batch, max_length={"x": 2})["x"].shape == (1, 2)
    assert dx.pad_nested(batch, device="meta")["x"].is_meta


def test_a_plain_dtype_casts_its_own_kind_only():
    rows = [ROWS[0] | {"flag": True}]
    half = dx.pad_nested(rows, example=torch.zeros(1).half())
    small = dx.pad_nested(rows, dtype=torch.int16)
    keys = ("ids", "vector", "flag")
    assert [half[key].dtype for key in keys] == [torch.int64, torch.half, torch.bool]
    assert [small[key].dtype for key in keys] == [torch.int16, torch.float32, torch.bool]
    assert dx.pad_nested(rows, dtype={"ids": torch.half})["ids"].dtype == torch.half


def test_plain_lengths_apply_to_fields_that_agree():
    rows = [{key: row[key] for key in ("ids", "labels", "weight")} for row in ROWS]
    batch = dx.pad_nested(rows, {"labels": -100}, max_length=2, multiple_of=3, mask={"ids": "mask"})
    expected = {
        "ids": tensor([[1, 2, 0], [4, 0, 0]]),
        "mask": tensor([[True, True, False], [True, False, False]]),
        "labels": tensor([[0, 1, -100], [1, -100, -100]]),
        "weight": tensor([2, 3]),
    }
    assert_same(batch, expected)


def test_single_numbers_are_never_padded():
    rows = [{"x": [0.5], "flag": True, "small": np.uint8(1)}]
    batch = dx.pad_nested(rows, -100, mask=True, length=2, ndim=2)
    assert batch["x"].data.tolist() == [[0.5, -100]]
    assert_same((batch["flag"], batch["small"]), (tensor([True]), tensor([1], dtype=torch.uint8)))


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (ROWS, {"padding": math.nan}, ValueError, r'field "ids".*padding=\{"ids": ...\}'),
        (ROWS, {"padding": {"lables": 1}}, ValueError, '"lables".*"labels"'),
        (ROWS, {"padding": {"text": 1}}, TypeError, r'batch\[0\]\["text"\]'),
        (ROWS, {"mask": {"ids": "labels"}}, ValueError, "overwrite"),
        (ROWS, {"mask": "mask"}, ValueError, "overwrite"),
        ([Pair([1], 0)], {"mask": {"ids": "mask"}}, ValueError, "mapping"),
        ([{"a": 1}, {"b": 1}], {}, ValueError, r'batch\[1\] lacks the key "a"'),
        ([{"a": 1}, {"a": 1, "b": 1}], {}, ValueError, r'batch\[1\] has the extra key "b"'),
        ([{"a": 1}, None], {}, TypeError, r"batch\[1\]: expected a record"),
        ([{"a": [1]}, {"a": [2, "3"]}], {}, TypeError, r'batch\[1\]\["a"\]\[1\]'),
        ([{"a": "1"}, {"a": 2}], {}, TypeError, r'batch\[0\]\["a"\]'),
        ({"a": [[1], [2, None]]}, {}, ValueError, r'batch\["a"\]\[1\]\[1\]'),
        ([Sample([1], 0), Sample([None], 0)], {}, ValueError, r"batch\[1\].ids\[0\]"),
        ({"a": [1, 2], "b": [1]}, {}, ValueError, "1 rows"),
    ],
)
def test_error(data, options, error, message):
    with pytest.raises(error, match=message):
        dx.pad_nested(data, **options)


def test_a_stage_checks_its_options_when_built():
    with pytest.raises(TypeError, match="no option 'side'"):
        dx.PackNested(side="left")
    with pytest.raises(ValueError, match=r'keep\["a"\] must be'):
        dx.PadNested(keep={"a": "end"})

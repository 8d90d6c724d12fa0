"""The options that shape a record: `how`, `optional`, `counts`, `example` and `ragged_axes`."""

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import ones

import datapipes_ext as dx

from ..reference import assert_same
from .test_meanings import FORMS, listed

ROWS = [{"x": [1, 2], "docs": [[1], [2, 3]], "id": "a"}, {"x": [3], "docs": [[4]], "id": "b"}]
EVENTS = [
    {"user": 1, "events": [{"item": 3, "price": 1.5}, {"item": 4, "price": 2.0}]},
    {"user": 2, "events": []},
    {"user": 3, "events": [{"item": 5, "price": 0.5}]},
]
RECORD_FORMS = [name for name in FORMS if name not in ("tensors", "arrays")]


@pytest.mark.parametrize("form", FORMS)
def test_how(form):
    how = {"x": "pack", "docs": "concat", "id": "drop"}
    batch = dx.pad_nested(FORMS[form](ROWS), how=how, counts={"docs": "n"}, mask={"docs": "real"})
    assert type(batch["x"]) is dx.Ragged and batch.pop("x").tolist() == [[1, 2], [3]]
    assert listed(batch) == {
        "docs": [[1, 0], [2, 3], [4, 0]],
        "real": [[True, False], [True, True], [True, False]],
        "n": [2, 1],
    }


@pytest.mark.parametrize("form", RECORD_FORMS)
def test_a_listed_field_comes_as_it_was(form):
    rows = [{"x": [1, 2], "target": {"boxes": [[0, 1]], "n": 1}}] * 2
    batch = dx.pad_nested(FORMS[form](rows), how={"x": "list", "target": "list"})
    assert batch == {"x": [[1, 2]] * 2, "target": [rows[0]["target"]] * 2}


def test_a_listed_field_keeps_its_objects_through_two_stages():
    rows = [(ones(2), {"boxes": ones(size, 4)}) for size in (1, 2)]
    for data in (rows, dx.pack_nested(rows, how={1: "list"})):
        _, targets = dx.pad_nested(data, **({"how": {1: "list"}} if data is rows else {}))
        assert [id(target) for target in targets] == [id(row[1]) for row in rows]


def test_concat_joins_the_images_of_prompts():
    rows = [{"images": [ones(3, 2, 1), ones(3, 1, 2)]}, {"images": []}, {"images": [ones(3, 1, 1)]}]
    batch = dx.pad_nested(rows, how={"images": "concat"}, counts={"images": "n"})
    assert_same(batch["images"], dx.pad_nested([i for row in rows for i in row["images"]]))
    assert batch["n"].tolist() == [2, 0, 1]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("axes", [(-1,), (1,)])
def test_concat_joins_the_one_ragged_axis(form, axes):
    edges = [torch.arange(2 * count).view(2, count) for count in (3, 0, 1)]
    rows = [{"edges": each.tolist()} for each in edges]
    options = {"how": "concat", "ragged_axes": axes, "counts": "n"}
    batch = dx.pad_nested(FORMS[form](rows), **options)
    assert listed(batch) == {"edges": torch.cat(edges, 1).tolist(), "n": [3, 0, 1]}
    batch = dx.pad_nested(FORMS[form](rows), max_length=2, **options)
    assert listed(batch) == {"edges": [[0, 1, 0], [3, 4, 1]], "n": [2, 0, 1]}


def test_concat_of_arrays_along_an_inner_axis():
    options = {"how": "concat", "ragged_axes": (2,)}
    for counts in ((3, 1), (2, 2), (0, 0)):
        arrays = [torch.rand(2, 3, count, 4) for count in counts]
        assert_same(dx.pad_nested(arrays, **options), torch.cat(arrays, 2))
    edges = [ones(2, 0), None, ones(2, 3)]
    assert_same(dx.pad_nested(edges, how="concat", ragged_axes=(-1,)), ones(2, 3))
    assert dx.pad_nested(edges[:1], how="concat", ragged_axes=(-1,)).shape == (2, 0)
    for uneven in ([[[1, 2, 3], [4]]], [[[[1], [2]], []], [[], [[3], [4]]]]):
        with pytest.raises(ValueError, match="within one row differ"):
            dx.pad_nested(uneven, how="concat", ragged_axes=(-1,))
    with pytest.raises(ValueError, match="agree on axis 0"):
        dx.pad_nested([ones(2, 1), ones(3, 1)], how="concat", ragged_axes=(-1,))


@pytest.mark.parametrize("form", FORMS)
def test_counts_are_taken_after_the_cut(form):
    rows = [{"x": [1, 2, 3]}, {"x": [4]}]
    for collate in (dx.pad_nested, dx.pack_nested):
        counts = collate(FORMS[form](rows), max_length=2, counts={"x": "n"})["n"]
        assert (counts.dtype, counts.tolist()) == (torch.int64, [2, 1])


class TestOptional:
    def test_a_missing_row_is_empty(self):
        rows = [{"a": 1}, {"a": 2, "x": [5, 6]}, {"a": 3, "x": None}]
        expected = {"a": [1, 2, 3], "x": [[0, 0], [5, 6], [0, 0]]}
        assert listed(dx.pad_nested(rows, optional=["x"])) == expected
        with pytest.raises(ValueError, match=r'batch\[1\] has the extra key "x"'):
            dx.pad_nested(rows)

    @pytest.mark.parametrize("form", FORMS)
    @pytest.mark.parametrize(("name", "fill"), [("labels", -100), ("token_type_ids", 0)])
    def test_a_token_field_is_as_wide_as_its_ids_though_the_longest_lacks_it(
        self, form, name, fill
    ):
        rows = [{"input_ids": [1, 2], name: [1, 2]}, {"input_ids": [3, 4, 5, 6], name: None}]
        batch = dx.pad_nested(FORMS[form](rows), optional=[name], side="left", max_length=3)
        assert batch[name].tolist() == [[fill, 1, 2], [fill] * 3]

    @pytest.mark.parametrize("row", [{"a": 1}, {"a": 1, "x": None}])
    def test_a_field_that_no_row_has_is_left_out_unless_the_example_shows_it(self, row):
        options = {"optional": ["x"], "how": {"x": "concat"}}
        assert list(dx.pad_nested([row] * 2, **options)) == ["a"]
        example = {"a": 1, "x": torch.zeros(2, 3, 4, 4, dtype=torch.uint8)}
        images = dx.pad_nested([row] * 2, example=example, **options)["x"]
        assert (images.shape, images.dtype) == ((0, 3, 4, 4), torch.uint8)


class TestExample:
    def test_empty_rows_keep_the_type_of_their_field(self):
        example = {
            "words": ["a"],
            "spans": [{"at": 1}],
            "x": [[0.5]],
            "image": ones(3, 2, 2).half(),
        }
        rows = [{"words": [], "spans": [], "x": [], "image": None}] * 2
        batch = dx.pad_nested(rows, example=example)
        assert batch["words"] == [[], []]
        assert_same(batch["spans"], {"at": torch.zeros(2, 0, dtype=torch.int64)})
        assert_same(batch["x"], torch.zeros(2, 0, 0))
        assert (batch["image"].ndim, batch["image"].dtype) == (4, torch.half)

    def test_it_changes_nothing_that_the_batch_shows(self):
        assert_same(dx.pad_nested(ROWS, example=ROWS[0] | {"x": [0.5]}), dx.pad_nested(ROWS))


class TestRaggedAxes:
    audio = (ones(2, 5), ones(2, 3))

    @pytest.mark.parametrize("options", [{"max_length": 4}, {"length": 6}, {"multiple_of": 4}])
    @pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray])
    def test_a_single_size_on_channels_and_time_is_refused(self, options, convert):
        with pytest.raises(ValueError, match=r"ragged_axes=\(-1,\)"):
            dx.pad_nested([*map(convert, self.audio)], **options)

    def test_time_and_features_need_no_word(self):
        assert dx.pad_nested([ones(5, 2), ones(3, 2)], max_length=4).shape == (2, 4, 2)
        assert dx.pad_nested([ones(5, 2), ones(5, 2)], max_length=4).shape == (2, 4, 2)

    @pytest.mark.parametrize("convert", [torch.as_tensor, np.asarray, torch.Tensor.tolist])
    def test_the_cut_the_mask_and_the_counts_are_for_the_named_axis(self, convert):
        rows = [{"x": convert(row)} for row in self.audio]
        batch = dx.pad_nested(rows, ragged_axes=(-1,), max_length=4, mask="real", counts="n")
        assert batch["x"].sum(2).tolist() == [[4, 4], [3, 3]]
        assert batch["real"].tolist() == [[True] * 4, [True] * 3 + [False]]
        assert batch["n"].tolist() == [4, 3]

    def test_images_gain_no_channels(self):
        images = [ones(3, 5, 2), ones(3, 1, 9)]
        for options in ({"multiple_of": 4}, {"length": 12}):
            with pytest.raises(ValueError, match=r"ragged_axes=\(-2, -1\)"):
                dx.pad_nested(images, **options)
        padded = dx.pad_nested(images, multiple_of=4, ragged_axes=(-2, -1), mask=True)
        assert padded.data.shape == (2, 3, 8, 12)
        assert_same(padded.mask, padded.data[:, 0].bool())
        assert_same(dx.pad_nested(images, multiple_of=(None, 4, 4)), padded.data)

    def test_a_list_of_images_keeps_its_image_axis(self):
        rows = [[ones(3, 2, 2)] * 2, [ones(3, 2, 2)]]
        packed = dx.pack_nested(rows, ragged_axes=(0,))
        assert (packed.values.shape, packed.lengths().tolist()) == ((3, 3, 2, 2), [2, 1])
        padded = dx.pad_nested(rows, ragged_axes=(0,), mask=True)
        assert padded.mask.tolist() == [[True, True], [True, False]]

    def test_an_axis_that_is_not_named_must_agree(self):
        with pytest.raises(ValueError, match="agree on axis 0"):
            dx.pad_nested([ones(1, 5), ones(2, 3)], ragged_axes=(-1,))


def test_rows_given_to_the_table_class_are_sent_to_its_constructors():
    with pytest.raises(TypeError, match=r"Table\.from_rows\(rows\)"):
        dx.Table(ROWS)


def through_parquet(rows, folder):
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    return next(iter(dx.read_parquet(folder / "rows.parquet", batch_size=len(rows))))


@pytest.mark.parametrize("form", [*RECORD_FORMS, "awkward", "arrow table", "parquet"])
def test_a_list_of_records_becomes_a_record_of_lists_when_named(form, tmp_path):
    convert = FORMS | {
        "awkward": ak.Array,
        "arrow table": lambda rows: dx.Table.from_arrow(pa.Table.from_pylist(rows))[:],
        "parquet": lambda rows: through_parquet(rows, tmp_path),
    }
    data = convert[form](EVENTS)
    assert dx.pad_nested(data)["events"] == [row["events"] for row in EVENTS]
    expected = {"item": [[3, 4], [0, 0], [5, 0]], "price": [[1.5, 2], [0, 0], [0.5, 0]]}
    assert listed(dx.pad_nested(data, how={"events": "pad"}))["events"] == expected
    assert listed(dx.pad_nested(data, example=EVENTS[0]))["events"] == expected
    last = {"max_length": {"events": 1}, "keep": "tail", "counts": {"events": "n"}}
    assert listed(dx.pad_nested(data, **last)) == {
        "user": [1, 2, 3],
        "events": {"item": [[4], [0], [5]], "price": [[2], [0], [0.5]]},
        "n": [1, 0, 1],
    }


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"how": {"x": "stack"}}, r'how\["x"\] must be "pad" or'),
        (ROWS, {"counts": {"x": "docs"}}, "overwrite"),
        (ROWS, {"counts": "n"}, "a key of its own"),
        (ROWS, {"optional": "x"}, "a list of fields"),
        ([[1]], {"how": "drop"}, "for the fields of records"),
        ([[1]], {"counts": "n"}, "mapping rows"),
        ([], {"padding": {"labels": -100}}, "The batch is empty"),
        ([[1]], {"padding_value": 1}, "Pass padding"),
        ([[1]], {"batch_first": True}, "always first"),
        ([[1]], {"padding": "longest"}, "padded to the longest"),
        ([[1]], {"max_lenght": 1}, "Did you mean max_length"),
        (
            [{"e": [{"a": 1}]}, {"e": [{"a": 1}, {"b": 1}]}],
            {"how": {"e": "pad"}},
            r'batch\[1\]\["e"\]\[1\] lacks the key "a"',
        ),
        (
            [{"e": [{"a": 1}]}, {"e": [{"a": 1}, {"a": None}]}],
            {"how": {"e": "pad"}},
            r'batch\[1\]\["e"\]\[1\]\["a"\]: expected a number',
        ),
    ],
)
def test_error(rows, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dx.pad_nested(rows, **options)


@pytest.mark.parametrize("cut", [{}, {"max_length": 1}], ids=str)
@pytest.mark.parametrize("form", ["arrow", "batch", "pipe"])
def test_packing_first_keeps_the_dtypes_of_a_list_of_records(form, cut):
    arrow = pa.Table.from_pylist([{"events": [{"price": 0.1}, {"price": 0.2}]}, {"events": []}])
    table = dx.Table.from_arrow(arrow)
    packed = {
        "arrow": dx.pack_nested(arrow, **cut),
        "batch": dx.pack_nested(table[:], **cut),
        "pipe": next(iter(table.sample_batches(2).pack_nested(**cut))),
    }[form]
    how = {"events": "pad"}
    assert_same(dx.pad_nested(packed, how=how), dx.pad_nested(arrow, how=how, **cut))

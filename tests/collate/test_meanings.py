"""Fields with a known meaning, and which fields belong together."""

import datetime
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import datapipes_ext as dx

TOKENS = [
    {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "labels": [5, 6, 7]},
    {"input_ids": [8], "attention_mask": [1], "labels": [8]},
]
CHOICES = [
    {"input_ids": [[1, 2, 3], [4]], "attention_mask": [[1, 1, 1], [1]], "label": 0},
    {"input_ids": [[5], [6, 7]], "attention_mask": [[1], [1, 1]], "label": 1},
]


def with_leaves(convert):
    def one(value):
        if not isinstance(value, list):
            return value
        return [*map(one, value)] if value and isinstance(value[0], list) else convert(value)

    return lambda rows: [{key: one(value) for key, value in row.items()} for row in rows]


FORMS = {
    "lists": list,
    "tensors": with_leaves(torch.tensor),
    "arrays": with_leaves(np.array),
    "columns": lambda rows: {key: [row[key] for row in rows] for key in rows[0]},
    "arrow": pa.Table.from_pylist,
    "pandas": pd.DataFrame,
    "packed": dx.pack_nested,
    "table": lambda rows: dx.Table.from_rows(rows)[:],
}


@pytest.fixture(params=FORMS)
def pad(request):
    def run(rows, *arguments, **options):
        return listed(dx.pad_nested(FORMS[request.param](rows), *arguments, **options))

    return run


def listed(value):
    if isinstance(value, dict):
        return {key: listed(part) for key, part in value.items()}
    return value.tolist() if isinstance(value, torch.Tensor) else value


def plus(rows, **columns):
    return [row | {key: column[i] for key, column in columns.items()} for i, row in enumerate(rows)]


@pytest.mark.parametrize("padding", [0, 50256])
def test_a_plain_padding_is_for_the_ids_alone(pad, padding):
    assert pad(TOKENS, padding) == {
        "input_ids": [[5, 6, 7], [8, padding, padding]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
        "labels": [[5, 6, 7], [8, -100, -100]],
    }


@pytest.mark.parametrize("prefix", ["", "decoder_", "chosen_"])
def test_each_known_field_has_its_own_padding(pad, prefix):
    zeros = "attention_mask token_type_ids position_ids loss_mask completion_mask assistant_masks"
    fills = dict.fromkeys(zeros.split(), 0) | {"special_tokens_mask": 1}
    fills |= {"labels": -100, "shift_labels": -100}
    fills = {prefix + name: fill for name, fill in (fills | {"input_ids": 9}).items()}
    rows = [{name: [1] * size for name in fills} for size in (2, 1)]
    expected = {name: [[1, 1], [1, fill]] for name, fill in fills.items()}
    assert pad(rows, 9) == expected
    assert listed(dx.pad_nested([{"pair": row} for row in rows], 9)) == {"pair": expected}


def test_an_option_that_names_a_field_overrides_its_meaning(pad):
    batch = pad(TOKENS, {"labels": 0, "attention_mask": 2})
    assert (batch["labels"][1], batch["attention_mask"][1]) == ([8, 0, 0], [1, 2, 2])


@pytest.mark.parametrize("source", ["input_ids", "input_values", "input_features"])
def test_labels_of_a_small_dtype_become_int64(source):
    rows = [{source: [1] * 4, "labels": np.arange(size, dtype=np.uint8)} for size in (2, 1)]
    labels = dx.pad_nested(rows)["labels"]
    assert (labels.dtype, labels.tolist()) == (torch.int64, [[0, 1], [0, -100]])


@pytest.mark.parametrize(
    "other",
    [{"boxes": [[0.0] * 4]}, {"pixel_values": [0.5]}, {"decoder_input_ids": [1]}],
    ids=str,
)
def test_labels_with_no_input_of_their_own_are_left_alone(pad, other):
    rows = [other | {"labels": [1, 2]}, other | {"labels": [3]}]
    assert pad(rows)["labels"] == [[1, 2], [3, 0]]


def test_labels_that_are_not_token_sequences_are_left_alone():
    floats = plus(TOKENS, labels=[[0.5, 1.0], [1.0]])
    assert dx.pad_nested(floats)["labels"].tolist() == [[0.5, 1], [1, 0]]
    maps = plus(TOKENS, labels=[torch.ones(n, n, dtype=torch.uint8) for n in (2, 1)])
    labels = dx.pad_nested(maps)["labels"]
    assert (labels.dtype, labels[1].tolist()) == (torch.uint8, [[1, 0], [0, 0]])


def test_another_mask_refuses_a_plain_padding(pad):
    rows = plus(TOKENS, span_mask=[[1, 0, 1], [1]])
    with pytest.raises(ValueError, match=r'"span_mask" is a mask.*dict form'):
        pad(rows, 9)
    assert pad(rows)["span_mask"] == pad(rows, {"input_ids": 9})["span_mask"]
    segments = [{"image": torch.ones(n, n), "mask": torch.ones(n, n)} for n in (2, 1)]
    assert dx.pad_nested(segments, 255)["mask"][1].tolist() == [[1, 255], [255, 255]]


def test_true_is_a_padding_for_bools_alone():
    for rows in ([[1], []], [torch.ones(1), torch.ones(2)], [[1], [2]], pa.array([[1], []])):
        with pytest.raises(ValueError, match="padding is the value to fill with"):
            dx.pad_nested(rows, True)
    assert dx.pad_nested([[False], []], True).tolist() == [[False], [True]]


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ({"side": "left"}, [[5, 6, 7], [0, 0, 8]]),
        ({"max_length": 2}, [[5, 6], [8, 0]]),
        ({"max_length": 2, "keep": "tail"}, [[6, 7], [8, 0]]),
        ({"multiple_of": 4}, [[5, 6, 7, 0], [8, 0, 0, 0]]),
        ({"length": 4, "side": "left"}, [[0, 5, 6, 7], [0, 0, 0, 8]]),
    ],
    ids=str,
)
def test_the_mask_follows_its_ids(pad, options, ids):
    rows = plus(TOKENS, labels=[0, 1])
    batch = pad(rows, **{name: {"input_ids": value} for name, value in options.items()})
    assert batch["input_ids"] == ids
    assert batch["attention_mask"] == [[int(token > 0) for token in row] for row in ids]


@pytest.mark.parametrize("options", [{"side": "left"}, {"max_length": 2}], ids=str)
def test_labels_never_come_apart_from_their_ids(pad, options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=r'"labels" and field "input_ids".*line up'):
        pad(TOKENS, **{name: {"input_ids": value}})
    both = pad(TOKENS, **{name: {"input_ids": value, "labels": value}})
    assert both == pad(TOKENS, **options)
    apart = pad(TOKENS, **{name: {"input_ids": value, "labels": None}})
    assert apart["labels"] == pad(TOKENS)["labels"]


@pytest.mark.parametrize("name", ["labels", "span_mask", "global_attention_mask"])
@pytest.mark.parametrize("options", [{"side": "left"}, {"max_length": 9}], ids=str)
def test_a_dict_that_leaves_out_labels_or_a_mask_raises_whatever_their_lengths(pad, name, options):
    rows = [{"input_ids": [1, 2], name: [1]}]
    ((option, value),) = options.items()
    with pytest.raises(ValueError, match=f'{option} names "input_ids" and leaves out "{name}"'):
        pad(rows, **{option: {"input_ids": value}})
    assert pad(rows, **{option: {"input_ids": value, name: None}}) == pad(rows)


def test_each_option_must_name_the_labels(pad):
    with pytest.raises(ValueError, match="keep names"):
        pad(TOKENS, max_length=2, keep={"input_ids": "tail"})
    with pytest.raises(ValueError, match="max_length names"):
        pad(TOKENS, max_length={"input_ids": 2}, side={"labels": "left"})


def test_the_guard_on_labels_and_masks_lets_correct_programs_pass(pad):
    left = {"side": {"input_ids": "left"}}
    assert pad(TOKENS, side={"input_ids": "right"}, keep={"input_ids": "tail"}) == pad(TOKENS)
    assert [*map(len, pad(TOKENS, how={"labels": "list"}, **left)["labels"])] == [3, 1]
    cut = {"max_length": {"input_ids": 2, "labels": None}, "keep": {"input_ids": "tail"}}
    assert pad(TOKENS, **cut)["labels"] == pad(TOKENS)["labels"]
    others = {"labels": [0, 1], "pixel_mask": [[[1]], [[1]]], "tags": [[1, 2, 3], [4]]}
    others |= {f"decoder_{name}": [[1, 1], [1]] for name in ("input_ids", "attention_mask")}
    batch = pad(plus(TOKENS, decoder_span_mask=[[1, 1], [1]], **others), **left)
    assert (batch["tags"][1], batch["decoder_span_mask"][1]) == ([4, 0, 0], [1, 0])


def test_fields_whose_lengths_happen_to_agree_do_not_belong_together(pad):
    rows = [{"prompt": [1, 2], "target": [3, 4]}, {"prompt": [5], "target": [6]}]
    assert pad(rows, side={"prompt": "left"}) == {
        "prompt": [[1, 2], [0, 5]],
        "target": [[3, 4], [6, 0]],
    }


def test_a_plain_size_applies_to_every_list(pad):
    rows = [{"a": [1, 2, 3], "b": [4]}, {"a": [5], "b": [6, 7, 8, 9]}]
    assert pad(rows, max_length=2, multiple_of=3) == {
        "a": [[1, 2, 0], [5, 0, 0]],
        "b": [[4, 0, 0], [6, 7, 0]],
    }


@pytest.mark.parametrize(
    "options", [{"multiple_of": {"input_ids": 4}}, {"length": {"input_ids": 4}}], ids=str
)
def test_labels_are_at_least_as_wide_as_the_size_of_their_ids(pad, options):
    assert pad(TOKENS, **options)["labels"] == [[5, 6, 7, -100], [8, -100, -100, -100]]
    assert pad(plus(TOKENS, labels=[[1] * 5] * 2), **options)["labels"] == [[1] * 5] * 2


def test_another_mask_of_multiple_choice_is_cut_on_its_tokens(pad):
    rows = [row | {"span_mask": row["attention_mask"]} for row in CHOICES]
    batch = pad(rows, max_length=2, side="left")
    assert batch["span_mask"] == batch["attention_mask"]


@pytest.mark.parametrize("form", ["lists", "columns", "arrow", "pandas", "packed", "table"])
def test_the_fields_of_a_list_of_records_stay_together(form):
    events = [{"item": n, "kind": str(n), "tags": [n, n], "by": {"id": n}} for n in (1, 2, 3)]
    data = FORMS[form]([{"events": events}, {"events": events[:1]}])
    options = {
        "max_length": {"item": 2, "tags": (None, 1)},
        "keep": {"item": "tail"},
        "side": {"by": {"id": "left"}},
    }
    batch = dx.pad_nested(data, **{name: {"events": value} for name, value in options.items()})
    assert listed(batch["events"]) == {
        "item": [[2, 3], [0, 1]],
        "kind": [["2", "3"], ["1"]],
        "tags": [[[2], [3]], [[0], [1]]],
        "by": {"id": [[2, 3], [0, 1]]},
    }
    apart = dx.pad_nested(data, max_length={"events": {"item": 1, "kind": None}})["events"]
    assert (apart["by"]["id"].tolist(), apart["kind"][0]) == ([[1], [1]], ["1", "2", "3"])


def test_multiple_choice_gains_no_choices(pad):
    batch = pad(CHOICES, multiple_of=4, side="left")
    assert batch["input_ids"] == [[[0, 1, 2, 3], [0, 0, 0, 4]], [[0, 0, 0, 5], [0, 0, 6, 7]]]
    assert np.array_equal(batch["attention_mask"], np.sign(batch["input_ids"]))
    assert pad(CHOICES, max_length=1)["input_ids"] == [[[1], [4]], [[5], [6]]]
    assert pad(CHOICES, max_length=(1,))["input_ids"] == [[[1, 2, 3]], [[5, 0, 0]]]


def test_plain_options_leave_the_images_of_a_prompt_alone():
    rows = plus(TOKENS, pixel_values=[torch.ones(3, 2, 2), torch.ones(3, 1, 2)])
    batch = dx.pad_nested(rows, 9, multiple_of=8, side="left", max_length=2)
    assert batch["input_ids"].shape == (2, 8)
    assert batch["pixel_values"][1].tolist() == [[[1, 1], [0, 0]]] * 3


DAY = datetime.datetime(2020, 1, 1)


@pytest.mark.parametrize("item", ["word", DAY, {"kind": "click"}], ids=str)
@pytest.mark.parametrize("form", ["lists", "columns", "arrow", "pandas", "packed", "table"])
def test_a_plain_cut_applies_to_lists_of_objects(form, item):
    rows = plus(TOKENS, parallel=[[item] * 3, [item]], other=[[item], [item] * 3], id=["abc", "d"])
    batch = dx.pad_nested(FORMS[form](rows), max_length=2, keep="tail")
    assert batch["parallel"] == [[item] * 2, [item]]
    assert (batch["other"], batch["id"]) == ([[item], [item] * 2], ["abc", "d"])
    batch = dx.pad_nested(FORMS[form](rows), max_length={"input_ids": 2, "labels": 2})
    assert batch["parallel"] == [[item] * 3, [item]]


@pytest.mark.parametrize(
    "options", [{"max_length": 2}, {"multiple_of": 4}, {"length": {"input_ids": 4}}], ids=str
)
def test_tokens_are_sized_even_if_their_rows_came_stacked(options):
    rows = [TOKENS[0]] * 2
    stacked = {key: torch.tensor([row[key] for row in rows]) for key in rows[0]}
    assert listed(dx.pad_nested(stacked, **options)) == listed(dx.pad_nested(rows, **options))
    assert all(map(torch.is_tensor, dx.pad_nested(stacked, mask=True, max_length=2).values()))
    assert dx.pad_nested(stacked, 9, side="left")["labels"] is stacked["labels"]


def test_one_sample_is_not_taken_for_a_batch():
    with pytest.raises(ValueError, match=r"\.batch\(size\)"):
        dx.pad_nested(TOKENS[0])


class TestForTokenizer:
    tokenizer = SimpleNamespace(pad_token_id=9, padding_side="left")

    @pytest.mark.parametrize("form", FORMS)
    def test_it_adds_the_mask_and_renames_the_label(self, form):
        rows = [
            {"input_ids": [9, 6], "label": 1, "id": "a"},
            {"input_ids": [7], "label": 0, "id": "b"},
        ]
        stage = pickle.loads(pickle.dumps(dx.PadNested.for_tokenizer(self.tokenizer)))
        assert listed(stage(FORMS[form](rows))) == {
            "input_ids": [[9, 6], [9, 7]],
            "attention_mask": [[1, 1], [0, 1]],
            "labels": [1, 0],
            "id": ["a", "b"],
        }

    def test_ids_masks_and_classes_are_int64_and_scores_stay_floats(self):
        collate = dx.PadNested.for_tokenizer(self.tokenizer)
        small = with_leaves(lambda row: np.array(row, np.int8))(
            plus(TOKENS, labels=np.int8([0, 1]))
        )
        assert {value.dtype for value in collate(small).values()} == {torch.int64}
        assert collate([{"input_ids": [1], "label": math.pi}])["labels"].dtype == torch.float32

    def test_stacked_rows_get_their_mask_and_dtype(self):
        batch = {"input_ids": torch.ones(1, 2).int(), "label": torch.ones(1).int()}
        batch = dx.PadNested.for_tokenizer(self.tokenizer)(batch)
        assert listed(batch) == {"input_ids": [[1, 1]], "attention_mask": [[1, 1]], "labels": [1]}
        assert {value.dtype for value in batch.values()} == {torch.int64}

    @pytest.mark.parametrize("form", FORMS)
    def test_a_plain_size_leaves_scores_for_classes_and_images_alone(self, form):
        rows = plus(TOKENS, labels=[[1.0, 0, 1], [0.0, 0, 1]], weights=[[1.0, 2, 3], [4.0]])
        collate = dx.PadNested.for_tokenizer(self.tokenizer, max_length=2, multiple_of=4)
        batch = listed(collate(FORMS[form](rows)))
        assert batch["labels"] == [[1, 0, 1], [0, 0, 1]]
        assert batch["weights"] == [[0, 0, 1, 2], [0, 0, 0, 4]]
        assert collate(plus(TOKENS, image=torch.ones(2, 3, 5, 5)))["image"].shape == (2, 3, 5, 5)

    @pytest.mark.parametrize("options", [{"max_length": 2}, {"multiple_of": 8}], ids=str)
    def test_a_plain_size_leaves_the_sound_and_pictures_of_a_prompt_alone(self, options):
        shapes = {
            "audio_input_values": (13,),
            "audio_attention_mask": (13,),
            "input_features": (6, 13),
            "feature_attention_mask": (13,),
            "pixel_values_videos": (5, 7),
            "image_grid_thw": (3, 3),
        }
        rows = plus(TOKENS, **{name: [torch.ones(shape)] * 2 for name, shape in shapes.items()})
        batch = dx.PadNested.for_tokenizer(self.tokenizer, **options)(rows)
        assert {name: batch[name].shape[1:] for name in shapes} == shapes
        assert batch["input_ids"].shape == batch["attention_mask"].shape == (2, *options.values())

    def test_a_label_that_is_none_in_every_row_is_left_out(self):
        collate = dx.PadNested.for_tokenizer(self.tokenizer)
        assert "labels" not in collate(plus(TOKENS, labels=[None, None]))
        with pytest.raises(ValueError, match=r'batch\[1\]\["labels"\]: expected a number'):
            collate(plus(TOKENS, labels=[1, None]))

    def test_tokens_never_get_another_padding_for_lack_of_a_name(self):
        collate = dx.PadNested.for_tokenizer(self.tokenizer)
        assert collate([[1, 2], [3]]).tolist() == [[1, 2], [9, 3]]
        assert collate([{"query": row} for row in TOKENS])["query"]["input_ids"][1, 0] == 9
        for rows in ([{"ids": [1, 2]}], [([1, 2], 0)]):
            with pytest.raises(ValueError, match="Rename that field"):
                collate(rows)

    def test_options_override_the_tokenizer(self):
        collate = dx.PadNested.for_tokenizer(self.tokenizer, side="right", multiple_of=2)
        assert collate(TOKENS)["input_ids"].tolist() == [[5, 6, 7, 9], [8, 9, 9, 9]]

    def test_it_names_what_is_wrong_with_a_tokenizer(self):
        with pytest.raises(ValueError, match="eos_token"):
            dx.PadNested.for_tokenizer(SimpleNamespace(pad_token_id=None))
        with pytest.raises(TypeError, match=r"processor\.tokenizer"):
            dx.PadNested.for_tokenizer(object())
        with pytest.raises(TypeError, match="for_tokenizer"):
            dx.PadNested(self.tokenizer)

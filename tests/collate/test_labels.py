"""The rule for labels is the same in padding and in joining."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import datapipes_ext as dx

from .test_meanings import FORMS

TOKENIZER = SimpleNamespace(pad_token_id=9)
PAD = dx.PadNested.for_tokenizer(TOKENIZER)
JOIN = dx.JoinSequences(attention="positions")


def chats(mask="completion_mask", prefix=""):
    rows = [([5, 6, 7], [0, 0, 1]), ([3, 4], [0, 1])]
    names = [prefix + name for name in ("input_ids", "labels", mask)]
    return [dict(zip(names, [ids, ids, kept], strict=True)) for ids, kept in rows]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mask", ["loss_mask", "completion_mask", "assistant_masks"])
def test_a_mask_of_zero_makes_the_label_ignored(form, mask):
    batch = FORMS[form](chats(mask))
    assert PAD(batch)["labels"].tolist() == [[-100, -100, 7], [-100, 4, -100]]
    assert JOIN(batch)["labels"].tolist() == [[-100, -100, 7, -100, 4]]
    assert dx.pad_nested(batch)["labels"].tolist() == [[5, 6, 7], [3, 4, -100]]


@pytest.mark.parametrize("mask", [True, {"labels": True}, {"completion_mask": True}], ids=str)
def test_the_rule_holds_for_fields_that_come_with_their_padding_masks(mask):
    labels = dx.PadNested.for_tokenizer(TOKENIZER, mask=mask)(chats())["labels"]
    assert labels.data.tolist() == [[-100, -100, 7], [-100, 4, -100]]


@pytest.mark.parametrize(
    ("how", "expected"),
    [("pack", [[-100, -100, 7], [-100, 4]]), ("concat", [-100, -100, 7, -100, 4])],
)
def test_the_rule_holds_without_padding(how, expected):
    collate = dx.PadNested.for_tokenizer(TOKENIZER, how=how)
    assert collate(chats())["labels"].tolist() == expected
    assert collate([row | {"labels": 2} for row in chats()])["labels"].tolist() == [2, 2]


def test_a_packed_mask_with_other_rows_is_refused():
    first, second = chats()
    rows = [first | {"labels": [1, 2]}, second | {"labels": [3, 4, 5]}]
    with pytest.raises(ValueError, match='"completion_mask" says which of "labels" count'):
        dx.PadNested.for_tokenizer(TOKENIZER, how="pack")(rows)


def test_a_mask_is_for_the_labels_beside_it():
    rows = [
        chosen | {"input_ids": [1], "labels": [1], "inner": inner}
        for chosen, inner in zip(chats(prefix="chosen_"), chats(), strict=True)
    ]
    batch = PAD(rows)
    expected = [[-100, -100, 7], [-100, 4, -100]]
    assert batch["chosen_labels"].tolist() == batch["inner"]["labels"].tolist() == expected
    assert batch["labels"].tolist() == [[1], [1]]
    assert PAD([row | {"labels": 2} for row in chats()])["labels"].tolist() == [2, 2]


def test_a_mask_that_does_not_fit_its_labels_is_refused():
    with pytest.raises(ValueError, match='"completion_mask" says which of "labels" count'):
        PAD([row | {"labels": [1]} for row in chats()])


def test_labels_may_have_their_own_padding_and_be_absent():
    pad = dx.PadNested.for_tokenizer(TOKENIZER, padding={"labels": -1})
    assert pad(chats())["labels"].tolist() == [[-100, -100, 7], [-100, 4, -1]]
    assert list(pad([{"input_ids": [5]}])) == ["input_ids", "attention_mask"]
    with pytest.raises(ValueError, match='names the field "lables"'):
        dx.PadNested.for_tokenizer(TOKENIZER, padding={"lables": -1})(chats())


def test_unsigned_shifted_labels_hold_their_filler():
    rows = [{"input_ids": [1] * n, "shift_labels": np.ones(n, np.uint16)} for n in (2, 1)]
    assert dx.pad_nested(rows)["shift_labels"].tolist() == [[1, 1], [1, -100]]


def test_a_batch_that_is_cut_before_its_first_label_says_so():
    cut = dx.PadNested.for_tokenizer(TOKENIZER, max_length=2)
    with pytest.warns(UserWarning, match="loss is NaN"):
        cut(chats()[:1])
    with warnings.catch_warnings(action="error"):
        assert cut(chats())["labels"].tolist() == [[-100, -100], [-100, 4]]

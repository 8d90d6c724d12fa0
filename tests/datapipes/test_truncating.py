"""Truncation leaves out a document that it leaves with no label, and no other."""

import pytest

import datapipes_ext as dx

from .test_packing import KINDS, pack  # noqa: F401

# Each is the length of a document, and its first token that has a label.
SHAPES = [(6, 5), (3, 1), (9, 3), (4, 4), (7, 4), (2, 0)] * 5


def chats(field, by="input_ids"):
    off = -100 if field == "labels" else 0
    return [
        {by: [number + 1] * size, field: [off] * first + [1] * (size - first), "number": number}
        for number, (size, first) in enumerate(SHAPES)
    ]


def numbers(pipe):
    return sorted(number for batch in pipe for number in batch["number"].values.tolist())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("field", "by"), [("labels", "input_ids"), ("assistant_masks", "tokens")])
def test_a_document_that_is_cut_before_its_first_label_is_left_out(pack, kind, field, by, capsys):  # noqa: F811
    pipe = pack(kind, chats(field, by), 4, 2, by=by, overflow="truncate", shuffle=True)
    kept = [number for number, (size, first) in enumerate(SHAPES) if size <= 4 or first < 4]
    assert numbers(pipe) == kept
    dx.padding_report(pipe)
    report = capsys.readouterr().out
    assert "Empty: 0. Tokens lost: 90 of 155" in report
    assert "Left out, as the cut leaves them with no label: 10." in report
    assert "No label to learn from: 5 of the 20 documents" in report  # these were not cut


@pytest.mark.parametrize("kind", KINDS)
def test_documents_whose_tokens_have_no_labels_of_their_own_all_stay(pack, kind):  # noqa: F811
    for rows in (chats("weight"), [row | {"labels": -100} for row in chats("weight")]):
        assert numbers(pack(kind, rows, 4, overflow="truncate")) == list(range(len(SHAPES)))
    assert set(numbers(pack(kind, chats("labels"), 4, overflow="split"))) == set(range(len(SHAPES)))


def test_many_long_documents_are_read_in_turns():
    length = 100_000
    masks = ([0] * length + [1], [0] * (length - 1) + [1, 1])
    rows = [{"input_ids": masks[n % 2], "loss_mask": masks[n % 2], "number": n} for n in range(5)]
    assert numbers(dx.Table.from_rows(rows).pack_sequences(length, overflow="truncate")) == [1, 3]

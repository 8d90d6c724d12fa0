"""`join_sequences` against a token-by-token reference."""

import io
import pickle
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import datapipes_ext as dx
from datapipes_ext.compat import pytree

from ..kernels.test_loops import from_source

join = partial(dx.join_sequences, attention="positions")

pytestmark = pytest.mark.filterwarnings("ignore:Every label")
ROWS = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]
TOKEN = st.fixed_dictionaries(
    {
        "input_ids": st.integers(1, 2**40),
        "labels": st.sampled_from([-100, 3, 4]),
        "loss_mask": st.booleans(),
        "assistant_masks": st.integers(0, 1),
        "token_type_ids": st.integers(0, 1),
    }
)
PACKED = st.lists(st.lists(st.lists(TOKEN, max_size=4), max_size=3), min_size=1, max_size=3).filter(
    lambda rows: any(map(any, rows))
)
OPTIONAL = st.sets(st.sampled_from(["labels", "loss_mask", "assistant_masks", "token_type_ids"]))


def plain(inputs):
    return {name: v.tolist() if torch.is_tensor(v) else v for name, v in inputs.items()}


def reference(rows, names, padding, length, attention, first):
    longest = max(len(document) for row in rows for document in row)
    cells, bounds = [], [0]
    for row in rows:
        filler = [None] * (length - sum(map(len, row)))
        runs = [*row, *(filler[at : at + longest] for at in range(0, len(filler), longest))]
        cells.append([])
        for run in filter(None, runs):
            cells[-1] += [(token, at, len(bounds) - 1) for at, token in enumerate(run)]
            bounds.append(bounds[-1] + len(run))

    def each(function):
        return [[function(*cell) for cell in row] for row in cells]

    def label(token, at, _):
        if token is None or (at == 0 and attention != "bidirectional"):
            return -100
        masked = any(not token[name] for name in names if "mask" in name)
        return -100 if masked else token["labels" if "labels" in names else "input_ids"]

    expected = {
        "input_ids": each(lambda token, *_: token["input_ids"] if token else padding),
        "position_ids": each(lambda _, at, __: at + first),
        "seq_idx": each(lambda _, __, segment: segment),
        "use_cache": False,
    }
    for side in "qk":
        expected |= {f"cu_seq_lens_{side}": bounds, f"max_length_{side}": longest}
    if attention != "bidirectional" or "labels" in names:
        expected["labels"] = each(label)
    if "token_type_ids" in names:
        expected["token_type_ids"] = each(lambda token, *_: token["token_type_ids"] if token else 0)
    if attention != "positions":
        hidden, ahead = torch.finfo(torch.float32).min, attention == "bidirectional"
        expected["attention_mask"] = [
            [
                [
                    [0 if q[2] == k[2] and (ahead or k[1] <= q[1]) else hidden for k in row]
                    for q in row
                ]
            ]
            for row in cells
        ]
    return expected


@given(PACKED, OPTIONAL, st.sampled_from(["positions", "mask", "bidirectional"]), st.integers(0, 9))
def test_packed_rows_match_the_reference(rows, names, attention, spare):
    batch = {
        name: dx.pack_nested([[[t[name] for t in document] for document in row] for row in rows])
        for name in ["input_ids", *names]
    }
    length = max(sum(map(len, row)) for row in rows) + spare
    options = {"attention": attention, "first_position": 2, "length": length if spare else None}
    inputs = join(batch, 7, **options)
    assert plain(inputs) == reference(rows, names, 7, length, attention, 2)


@pytest.mark.parametrize("attention", ["positions", "mask", "bidirectional"])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_device_gives_the_same_without_being_waited_for(device, attention):
    tokens = [[[5, 6], [7]], [[8, 9, 10, 11]]]
    batch = {name: dx.pack_nested(tokens) for name in ("input_ids", "labels", "loss_mask", "w")}
    stage = dx.JoinSequences(length=6, attention=attention, extra=["w"])
    expected, inputs = stage(batch), stage(dx.to_device(batch, device))
    for name, value in expected.items():
        if torch.is_tensor(value):
            found = inputs[name]
            assert (found.shape, found.dtype, found.device.type) == (
                value.shape,
                value.dtype,
                device,
            )
    if device == "cuda":
        assert plain(inputs) == plain(expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_tensors_of_a_mix_may_have_different_integer_types(device, monkeypatch):
    monkeypatch.setattr("datapipes_ext.sequences.token_fields._INTEGERS", ())  # as on a device
    rows = [
        dx.PackedBatch({"input_ids": dx.pack_nested([[[5, 6], [7]]], dtype=dtype)}, 4)
        for dtype in (torch.uint16, torch.int64, torch.int16)
    ]
    assert join(dx.to_device(rows, device))["input_ids"].tolist() == [[5, 6, 7, 0]] * 3


def test_the_tensor_operations_for_devices_give_the_values_of_the_loops(monkeypatch):
    tokens = [[[5, 6], [], [7]], [[8, 9, 10]]]
    batch = {name: dx.pack_nested(tokens) for name in ("input_ids", "loss_mask")}
    stage = dx.JoinSequences(1, attention="positions", length=8, first_position=2)
    expected = plain(stage(batch))
    monkeypatch.setattr("datapipes_ext.sequences.segments._uses_loops", lambda device: False)
    assert plain(stage(batch)) == expected


def test_the_loops_give_the_same_as_plain_python(monkeypatch):
    batch = {"input_ids": dx.pack_nested([[[5, 6], [], [7]], [[8, 9, 10]]])}
    expected = plain(join(batch, length=8))
    monkeypatch.setattr("datapipes_ext.sequences.segments.sequences", from_source("sequences"))
    assert plain(join(batch, length=8)) == expected


def test_offsets_that_were_edited_are_refused():
    for axis, place, value in [(0, 1, 9), (0, 1, -1), (1, 1, 9), (1, -1, 9)]:
        tokens = dx.pack_nested([[[5, 6], [7]], [[8]]])
        tokens.offsets[axis][place] = value
        with pytest.raises((ValueError, IndexError)):
            join({"input_ids": tokens}, length=20)


def test_every_form_of_plain_rows_gives_one_result():
    lists = [row["input_ids"] for row in ROWS]
    expected = join(ROWS)
    assert plain(expected)["labels"] == [[-100, 6, 7, -100, 9]]
    table = dx.Table.from_rows(ROWS)
    forms = [
        lists,
        {"input_ids": lists},
        [{"input_ids": np.array(ids, np.uint16), "other": object()} for ids in lists],
        [{"input_ids": torch.tensor(ids, dtype=torch.int32)} for ids in lists],
        pa.table({"input_ids": lists}),
        dx.pack_nested(ROWS),
        table[:],
        table.__getitems__([0, 1]),
        [ROWS[0], {"input_ids": []}, ROWS[1]],
    ]
    for form in forms:
        torch.testing.assert_close(join(form), expected, rtol=0, atol=0)
    dense = join({"input_ids": torch.tensor([[1, 2], [3, 4]])})
    assert plain(dense)["position_ids"] == [[0, 1, 0, 1]]


def test_the_batch_is_left_as_it_was_and_shares_no_memory():
    batch = dx.pack_nested([row | {"labels": row["input_ids"]} for row in ROWS])
    inputs = join(batch)
    inputs["input_ids"].zero_()
    assert batch["labels"].tolist() == batch["input_ids"].tolist() == [[5, 6, 7], [8, 9]]


def test_an_attention_mask_is_dropped_with_the_padding_that_it_marks():
    padded = [
        {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1]},
        {"input_ids": [0, 8, 9], "attention_mask": [0, 1, 1]},
    ]
    assert plain(join(padded)) == plain(join(ROWS))
    assert "attention_mask" not in join(padded[:1])


def test_extra_fields_follow_their_tokens_or_stay_as_they_are():
    rows = [
        {"input_ids": [5, 6], "weight": [0.5, 1.5], "id": 1, "text": "a", "other": 0},
        {"input_ids": [7], "weight": [2.5], "id": 2, "text": "b", "other": 0},
    ]
    inputs = plain(join(rows, length=4, extra=["weight", "id", "text"]))
    assert (inputs["weight"], inputs["id"]) == ([[0.5, 1.5, 2.5, 0]], [1, 2])
    assert inputs["text"] == ["a", "b"] and "other" not in inputs
    classes = [row | {"labels": row["id"]} for row in rows]
    inputs = join(classes, attention="bidirectional", extra=["labels"])
    assert inputs["labels"].tolist() == [1, 2]


def test_each_known_name_has_one_filler_wherever_it_is_used():
    names = ["special_tokens_mask", "shift_labels", "loss_mask", "weight"]
    rows = [row | dict.fromkeys(names, np.ones(len(row["input_ids"]), np.uint8)) for row in ROWS]
    joined, padded = join(rows, length=6, extra=names), dx.pad_nested(rows)
    assert [joined[name][0, -1] for name in names] == [1, -100, 0, 0]
    assert [padded[name][-1, -1] for name in names] == [1, -100, 0, 0]
    assert join(rows, length=6)["shift_labels"].tolist() == [[1, 1, 1, 1, 1, -100]]


def test_multiple_of_rounds_up_the_row():
    assert join(ROWS, 1, multiple_of=4)["input_ids"].tolist() == [[5, 6, 7, 8, 9, 1, 1, 1]]
    assert plain(join(ROWS, multiple_of=4)) == plain(join(ROWS, length=8))
    assert plain(join(ROWS, multiple_of=5)) == plain(join(ROWS))
    assert join(ROWS, length=9, multiple_of=4)["labels"].shape == (1, 12)


def test_per_token_lays_a_value_of_each_document_out():
    rows = [ROWS[0] | {"reward": 0.5, "source": 2}, ROWS[1] | {"reward": -1.0, "source": 3}]
    rows.insert(1, {"input_ids": [], "reward": 9.0, "source": 9})
    table = dx.Table.from_rows(rows)
    options = {"length": 6, "per_token": ["reward", "source"]}
    pipe = table.pack_sequences(6)
    padded = dx.pad_nested(rows, mask={"input_ids": "attention_mask"}, side="left")
    batches = [join(form, **options) for form in (rows, table[:], padded, *pipe)]
    for inputs in [*batches, *pipe.join_sequences(attention="mask", **options)]:
        assert inputs["reward"].tolist() == [[0.5, 0.5, 0.5, -1, -1, 0]]
        assert inputs["source"].tolist() == [[2, 2, 2, 3, 3, 0]]


@given(PACKED, st.sampled_from(["seq_lengths", "position_ids", "both"]), st.booleans())
def test_rows_that_are_packed_already_keep_their_documents(rows, marks, repacks):
    def fields(tokens):
        return {name: [token[name] for token in tokens] for name in ("input_ids", "loss_mask")}

    def packed(row):
        known = {
            "seq_lengths": [len(document) for document in row],
            "position_ids": [at for document in row for at in range(len(document))],
        }
        tokens = [token for document in row for token in document]
        return fields(tokens) | (known if marks == "both" else {marks: known[marks]})

    rows = [row for row in rows if any(row)]
    given = [packed(row) for row in rows]
    if repacks:  # as a single packed row
        given = {name: dx.pack_nested([[row[name] for row in given]]) for name in given[0]}
    documents = [fields(document) for row in rows for document in row]
    assert plain(join(given, length=40)) == plain(join(documents, length=40))


@pytest.mark.parametrize("convert", [list, torch.tensor, np.array])
def test_positions_on_three_axes_are_kept(convert):
    image = [[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]]
    rows = [
        {"input_ids": [1, 2, 2, 2, 2, 3], "position_ids": convert(image)},
        {"input_ids": [4, 5, 6], "position_ids": convert([[0, 0, 1]] * 3)},
    ]
    inputs = plain(join(rows, length=11))
    assert inputs["position_ids"] == [[[*axis, 0, 0, 1, 0, 1]] for axis in image]
    assert inputs["cu_seq_lens_q"] == [0, 6, 7, 9, 11]
    assert plain(join(rows[:1] * 2))["position_ids"] == [[axis * 2] for axis in image]


def test_given_positions_are_kept_unless_they_would_hide_a_boundary():
    rows = [ROWS[0] | {"position_ids": [4, 5, 9]}, ROWS[1] | {"position_ids": [2, 3]}]
    inputs = plain(join(rows))
    assert (inputs["position_ids"], inputs["cu_seq_lens_q"]) == ([[4, 5, 9, 2, 3]], [0, 3, 5])
    rows[1]["position_ids"] = [10, 11]
    with pytest.raises(ValueError, match="count on from one document into the next"):
        join(rows)
    assert join(rows, attention="mask")["position_ids"].tolist() == [[4, 5, 9, 10, 11]]


def corpus(first, dtype=np.int32, **fields):
    rows = [
        {"input_ids": np.arange(first, first + size, dtype=dtype), "id": size, "name": f"n{size}"}
        | {name: [value] * size for name, value in fields.items()}
        for size in (5, 2, 4, 3, 1, 6)
    ]
    return dx.Table.from_rows(rows)


@pytest.mark.parametrize("attention", ["positions", "mask"])
def test_a_list_of_packed_batches_gives_their_rows_one_after_another(attention):
    pipes = [
        corpus(10, np.uint16, weight=0.5).pack_sequences(8),
        corpus(20, labels=7, weight=1.5).pack_sequences(8, 2),
        corpus(30, np.int64, loss_mask=0, weight=2.5).pack_sequences(6),
    ]
    options = {"attention": attention, "extra": ["weight", "name"], "per_token": ["id"]}
    for batches in zip(*pipes, strict=False):
        inputs = dx.join_sequences(list(batches), **options)
        each = [dx.join_sequences(batch, length=8, **options) for batch in batches]
        for name in ("input_ids", "labels", "weight", "id"):
            assert torch.equal(inputs[name], torch.cat([one[name] for one in each]))
        assert inputs["name"] == [row for one in each for row in one["name"]]
        starts = (inputs["position_ids"].flatten() == 0).nonzero().flatten()
        assert inputs["cu_seq_lens_q"].tolist() == [*starts, inputs["labels"].numel()]


def test_a_mix_of_packed_pipes_is_joined_as_its_lists_are():
    pipes = [corpus(10, np.uint16, labels=1), corpus(20, np.uint16, labels=2)]
    lists = dx.mix([table.pack_sequences(8) for table in pipes]).batch(4)
    options = {"attention": "positions", "extra": ["name"], "per_token": ["id"]}
    expected = [plain(dx.join_sequences(batches, **options)) for batches in lists]
    assert [*map(plain, lists.join_sequences(**options))] == expected
    assert np.shape(expected[0]["labels"]) == (4, 8)
    assert set(np.ravel(expected[0]["labels"])) == {-100, 1, 2}


def test_a_list_of_packed_batches_that_do_not_match_is_explained():
    plain_one, typed = (
        next(iter(table.pack_sequences(8))) for table in (corpus(1), corpus(1, token_type_ids=1))
    )
    with pytest.raises(ValueError, match='batch 0 of this list has no field "token_type_ids"'):
        join([plain_one, typed])
    with pytest.raises(TypeError, match=r"batch\[1\] is dict"):
        join([plain_one, ROWS[0]])


def test_a_batch_with_no_label_says_so_and_the_report_counts_its_documents(capsys):
    table = dx.Table.from_rows([{"input_ids": [1] * 10, "loss_mask": [0] * 8 + [1, 1]}])
    for overflow in ("split", "wrap"):
        pipe = table.pack_sequences(4, overflow=overflow)
        with pytest.warns(UserWarning, match="loss is NaN"):
            list(pipe.join_sequences(attention="positions"))
        dx.padding_report(pipe)
        assert "No label to learn from: 2 of the 3 documents" in capsys.readouterr().out
    dx.padding_report(table.sample_batches(1).pad_nested(max_length=4))
    assert "No label to learn from: 1 of the 1 documents" in capsys.readouterr().out
    for innocent in (table.pack_sequences(16), table.pack_sequences(16).map(join)):
        dx.padding_report(innocent)
        assert "No label" not in capsys.readouterr().out


def test_a_packed_batch_keeps_its_length_wherever_it_goes():
    batch = dx.PackedBatch({"tokens": dx.pack_nested([[[5, 6], [7]]])}, 4, "tokens")
    file = io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    copies = [
        torch.load(file),
        pickle.loads(pickle.dumps(batch)),
        dx.to_device(batch, "meta"),
        pytree.tree_map(torch.clone, batch),
    ]
    for copy in copies:
        assert join(copy)["input_ids"].shape == (1, 4)
    assert join(batch, length=5)["input_ids"].tolist() == [[5, 6, 7, 0, 0]]


def test_the_stage_pickles_and_shows_its_options():
    stage = pickle.loads(pickle.dumps(dx.JoinSequences(3, attention="mask", extra="id")))
    assert repr(stage) == "JoinSequences(padding=3, attention='mask', extra=('id',))"


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ([{"text": "a"}], {}, 'field "input_ids", but the fields are "text"'),
        ({"input_ids": [1, 2]}, {}, "If this is one document, put it in a list"),
        ([{"input_ids": [1.5]}], {}, "one integer for each token"),
        ([{"input_ids": [1, None]}], {}, "has nulls"),
        ([{"input_ids": []}], {}, "No row has tokens"),
        ([], {}, "empty|no documents"),
        (ROWS, {"length": 4}, "Row 0 has 5 tokens, but length is 4"),
        (ROWS, {"length": 2**32}, "Use smaller batches"),
        (ROWS, {"length": 2**17, "attention": "mask"}, "64.0 GiB"),
        (ROWS, {"attention": None}, r'join_sequences\(model=model\).*attention="positions"'),
        (ROWS, {"model": "gpt2"}, "model must be a torch.nn.Module"),
        (ROWS, {"multiple_of": 0}, "multiple_of must be"),
        (ROWS, {"per_token": ["id"]}, 'per_token names "id", but the batch has no such field'),
        (ROWS, {"per_token": ["id"], "extra": ["id"]}, "Choose one"),
        ([ROWS[0] | {"id": "a"}], {"per_token": ["id"]}, "one number for each document"),
        ([ROWS[0] | {"id": [1, 2, 3]}], {"per_token": ["id"]}, "one number for each document"),
        ([ROWS[0] | {"id": 1}, ROWS[1] | {"id": None}], {"per_token": ["id"]}, "has nulls"),
        ([ROWS[0] | {"seq_lengths": [2, 2]}], {}, r'"seq_lengths"\]\[0\] adds up to 4, but'),
        ([ROWS[0] | {"seq_lengths": [4, -1]}], {}, "negative length"),
        ([ROWS[0] | {"seq_lengths": 3}], {}, "must list the lengths"),
        ([ROWS[0] | {"position_ids": [0, 1]}], {}, "has 2 values for 3 tokens"),
        ([ROWS[0] | {"position_ids": [[0, 1]] * 3}], {}, r"\[axes, tokens\]"),
        ([ROWS[0] | {"image_grid_thw": [1, 2]}], {"extra": "image_grid_thw"}, "three axes"),
        (ROWS, {"attention": "causal"}, "attention must be one of"),
        (ROWS, {"padding": None}, "padding must be an int"),
        (ROWS, {"extra": ["id"]}, "no such field"),
        (ROWS, {"extra": ["position_ids"]}, "makes itself"),
        ([row | {"labels": 1} for row in ROWS], {}, "labels of whole documents"),
        (
            [row | {"loss_mask": [1, 1, 1]} for row in ROWS],
            {},
            r'batch\["loss_mask"\]\[1\] has 3 values for 2 tokens',
        ),
        ([ROWS[0], ROWS[1] | {"labels": [1, 2]}], {}, 'extra key "labels"'),
    ],
)
def test_bad_input_is_explained(batch, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        join(batch, **options)


def test_tokens_of_another_name_that_nest_too_deep_are_explained():
    pipe = dx.Table.from_arrow({"x": [[[1], [2]]]}).pack_sequences(4, by="x")
    with pytest.raises(TypeError, match="must hold a list of token ids"):
        list(pipe.join_sequences(attention="positions"))

import collections
import dataclasses
import gc
import math
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

import datapipes_ext as dx

from . import reference

TEXT = st.sampled_from(["", "a", "é", "12", "a much longer word"]) | st.text(max_size=20)
LEAVES = {
    pa.string(): TEXT,
    pa.large_string(): TEXT,
    pa.string_view(): TEXT,
    pa.dictionary(pa.int8(), pa.string()): TEXT,
    pa.binary(): st.binary(max_size=80),
    pa.large_binary(): st.binary(max_size=3),
    pa.binary_view(): st.binary(max_size=20),
    pa.binary(2): st.binary(min_size=2, max_size=2),
    pa.int8(): st.integers(-128, 127),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.uint64(): st.integers(0, 2**64 - 1),
}
HASH = dx.Hash(1000)
hashed = reference.hashed(1000)


@st.composite
def columns(draw, leaves=LEAVES):
    """Rows, their depth and their Arrow type."""
    kind = draw(st.sampled_from(list(leaves)))
    rows, depth = leaves[kind], draw(st.integers(0, 2))
    for _ in range(depth):
        rows = st.lists(rows | st.none(), max_size=3)
        kind = draw(st.sampled_from([pa.list_, pa.large_list]))(kind)
    return draw(st.lists(rows | st.none(), min_size=1, max_size=6)), depth, kind


def batches(rows, depth, kind):
    """The same batch in each form."""
    whole = pa.array(rows, kind)
    sliced = pa.array(rows + rows, kind)[len(rows) :]
    chunked = pa.chunked_array([whole[:1], whole[:0], pa.array(rows[1:], kind)])
    for column in (whole, sliced, chunked):
        yield {"x": column}
        yield dx.Table.from_arrow({"x": column}).__getitems__(range(len(rows)))
    backwards = dx.Table.from_arrow(pa.table({"x": pa.array(rows[::-1], kind)}))
    yield backwards.take(slice(None, None, -1)).__getitems__(range(len(rows)))
    yield backwards[::-1] if reference.leaves(rows, depth) else pa.table({"x": whole})
    yield pa.table({"x": chunked}).to_pandas(types_mapper=pd.ArrowDtype)
    if reference.leaves(rows, depth):  # Python's lists have no type to show their depth
        yield [{"x": row} for row in rows]
        yield {"x": rows}
        yield {"x": pd.Series(rows, dtype=object)}


def assert_encodes(column, encoder, id_of):
    expected = reference.encoded(*column[:2], id_of)
    for batch in batches(*column):
        ids = dx.encode(batch, {"x": encoder})["x"]
        assert (ids.tolist(), ids.dtype, ids.ndim) == (expected, torch.int64, column[1] + 1)
        assert type(ids) is (dx.Ragged if column[1] else torch.Tensor)


@given(columns(), st.integers(0, 3), st.integers(4, 2**62))
def test_hash_gives_the_same_ids_in_every_form(loops, column, reserved, size):
    assert_encodes(column, dx.Hash(size, reserved=reserved), reference.hashed(size, reserved))


@given(columns(), st.integers(0, 3))
def test_a_vocabulary_gives_the_same_ids_in_every_form(loops, column, unknown):
    words = list(dict.fromkeys(reference.leaves(*column[:2])))[:: -2 if unknown else -1]
    encoder = dx.Vocabulary(words, unknown=unknown)
    assert_encodes(column, encoder, reference.looked_up(words, unknown))


NEAR_EDGES = st.sampled_from([-1, 0, 1, 2**53 - 1, 2**53, 2**53 + 1, 2**63 - 1])
NUMBERS = {
    pa.float64(): st.floats() | st.sampled_from([0.7, 1.0]),
    pa.float32(): st.floats(width=32),
    pa.int64(): NEAR_EDGES,
    pa.uint8(): st.integers(0, 255),
}


@given(columns(NUMBERS), st.lists(NEAR_EDGES | st.floats(allow_nan=False) | st.just(0.7)))
def test_buckets_give_the_same_ids_in_every_form(column, edges):
    assert_encodes(column, dx.Buckets(sorted(edges)), reference.bucketed(edges))


WORDS = [["a", None, "b"], [], ["b"]]
INTS = [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("column", "rows"),
    [
        (pl.Series(WORDS), WORDS),
        (pl.Series(WORDS, dtype=pl.List(pl.Categorical)), WORDS),
        (pl.Series(WORDS[0], dtype=pl.Enum(["b", "a"])), WORDS[0]),
        (pd.Series(WORDS[0]), WORDS[0]),
        (pd.Series(WORDS[0], dtype="category"), WORDS[0]),
        (pd.Series([1, None], dtype="Int32"), [1, None]),
        (pa.array(WORDS).to_pandas(), WORDS),
        (pa.array(WORDS, pa.list_view(pa.string())), WORDS),
        (pa.array([["a", "b"], None], pa.list_(pa.string(), 2)), [["a", "b"], []]),
        (pc.run_end_encode(pa.array(["a", "a", None])), ["a", "a", None]),
        (pa.DictionaryArray.from_arrays([1, 0, None], ["a", None]), [None, "a", None]),
        (pa.DictionaryArray.from_arrays([2, 0], pa.array(WORDS)), [WORDS[2], WORDS[0]]),
        (pa.array([b"x" * 16], pa.uuid()), [b"x" * 16]),
        (pa.array([[None], []]), [[None], []]),
        (pa.array([None], pa.float64()), [None]),
        (np.array(["a", "bc"]), ["a", "bc"]),
        (np.array([["a"], ["bc"]], object), [["a"], ["bc"]]),
        (np.array(INTS, np.int16).T, [[1, 3], [2, 4]]),
        (torch.tensor(INTS), INTS),
        (torch.nested.nested_tensor(INTS, layout=torch.jagged), INTS),
        ([torch.tensor([1]), torch.tensor([2, 3])], [[1], [2, 3]]),
        ([np.int8(1), torch.tensor(2), 10**30], [1, 2, 10**30]),
        ([range(2), (2,)], [[0, 1], [2]]),
        ([[[[[["deep"]]]]]], [[[[[["deep"]]]]]]),
    ],
)
def test_other_forms_of_a_column(column, rows):
    ids = dx.encode({"x": column}, {"x": HASH})["x"]
    assert ids.tolist() == reference.encoded(rows, ids.ndim - 1, hashed)


def test_buckets_take_any_kind_of_number():
    buckets = dx.Buckets(torch.tensor([0.5, 0.5, math.inf]))
    assert dx.encode([0.5 - 1e-7, Decimal("0.5"), True, math.inf], buckets).tolist() == [
        1,
        3,
        3,
        4,
    ]
    halves = torch.tensor([0.25, math.nan], dtype=torch.bfloat16, requires_grad=True)
    assert dx.encode(halves, buckets).tolist() == [1, 0]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_request_gets_the_buckets_of_a_float32_column(dtype):
    prices = [cents / 100 for cents in range(-300, 300)]
    encoders = {"p": dx.Buckets(np.array(prices, dtype).repeat(2))}
    rows = [{"p": price} for price in prices]
    for batch in (rows, dx.Table.from_rows(rows)[:], {"p": np.array(prices)}):
        assert dx.encode(batch, encoders)["p"].tolist() == list(range(3, 1202, 2))


def test_buckets_keep_apart_whole_numbers_and_edges_that_float32_does_not():
    buckets = dx.Buckets([1e-60, 0.3, 0.3 + 1e-12, 5 + 1e-9, 1_700_000_000])
    numbers = [0, 0.3, 0.3 + 1e-12, 5, 1_699_999_999.5, 1_700_000_000]
    for column in (numbers, np.array(numbers)):
        assert dx.encode(column, buckets).tolist() == [1, 3, 4, 4, 5, 6]


def test_the_other_fields_and_the_type_of_record_are_as_pack_nested_gives_them():
    Row = collections.namedtuple("Row", "word ids label note")
    Item = dataclasses.make_dataclass("Item", Row._fields)
    values = [("a", [1, 2], 0.5, "x"), ("b", [], 1.5, "y")]
    for make, key in [(Row, "word"), (Item, "word"), (lambda *row: row, 0)]:
        packed = dx.pack_nested([make(hashed(word), *rest) for word, *rest in values])
        encoded = dx.encode([make(*row) for row in values], {key: HASH})
        assert type(encoded) is type(packed)
        assert repr(dx.pad_nested(encoded)) == repr(dx.pad_nested(packed))


def test_fields_within_records_take_a_dict_of_encoders():
    rows = [
        {"user": {"city": "Oslo", "age": 3}, "events": [{"item": "a", "at": 1}]},
        {"user": {"city": None, "age": 4}, "events": []},
    ]
    encoders = {"user": {"city": HASH}, "events": {"item": HASH}}
    arrow = pa.Table.from_pylist(rows)
    for batch in (rows, arrow, dx.Table.from_arrow(arrow).__getitems__([0, 1])):
        user, events = dx.encode(batch, encoders).values()
        assert (user["city"].tolist(), user["age"].tolist()) == ([hashed("Oslo"), 0], [3, 4])
        assert (events["item"].tolist(), events["at"].tolist()) == ([[hashed("a")], []], [[1], []])
    assert dx.encode(rows[1:], encoders)["events"]["item"].tolist() == [[]]


def test_fields_beside_an_encoded_one_may_be_lists_of_records():
    rows = [{"events": [{"item": "a", "parts": [{"n": 1}]}], "log": [{"n": 2}], "odd": len}]
    encoders = {"events": {"item": HASH}}
    assert dx.encode(rows, encoders)["odd"] == [rows[0].pop("odd")]
    arrow = pa.Table.from_pylist(rows)
    for batch in (rows, arrow, dx.Table.from_arrow(arrow).__getitems__([0])):
        encoded = dx.encode(batch, encoders)
        assert encoded["events"]["parts"]["n"].tolist() == [[[1]]]
        assert list(encoded["log"]) == [[{"n": 2}]]


def test_every_front_end_gives_the_same_ids(tmp_path):
    rows = [{"words": [f"w{i}"] * (i % 3 + 1), "y": i} for i in range(10)]
    encoders = {"words": dx.Vocabulary(["w1", "w2"], unknown=5)}
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet", row_group_size=3)
    table, stage = dx.Table.from_rows(rows), dx.Encode(encoders)
    for source in [
        table.sample_batches(4, shuffle=True).encode(encoders),
        table.sample_batches(4).map(stage),
        dx.Loader(table.sample_batches(4).encode(encoders), num_workers=1),
        dx.read_parquet(tmp_path, batch_size=4, shuffle=True).encode(encoders),
        dx.as_datapipe(rows).batch(4).encode(encoders),
        IterableWrapper(rows).batch(4).encode(encoders),
        DataLoader(table, 4, collate_fn=stage),
        DataLoader(rows, 4, collate_fn=stage),
    ]:
        pairs = [pair for b in source for pair in zip(b["y"], b["words"].tolist(), strict=True)]
        expected = reference.encoded(
            [r["words"] for r in rows], 1, reference.looked_up(["w1", "w2"], 5)
        )
        assert [ids for _, ids in sorted(pairs)] == expected


def test_windows_mixes_and_packed_rows_of_text_are_encoded():
    table = dx.Table.from_rows([{"x": list("abc"), "n": [1, 2, 3]}, {"x": ["d"], "n": [4]}])
    encoders = {"x": dx.Vocabulary(list("abcd"), unknown=0)}
    pipes = [
        table.windows(2, min_size=1).sample_batches(9),
        dx.mix([table, table.take([1])]).sample_batches(9),
        table.pack_sequences(4, by="n", batch_size=2),
    ]
    for pipe in pipes:
        batch = next(iter(pipe.encode(encoders)))
        assert batch["x"].tolist() == batch["n"].tolist() != []
    assert (type(batch), batch.length) == (dx.PackedBatch, 4)


def test_rows_that_a_collate_fn_has_edited_are_encoded_as_edited():
    rows = dx.Table.from_rows([{"x": "a"}, {"x": "b"}]).__getitems__([0, 1])
    rows[0]["x"] = "c"
    assert dx.encode(rows, {"x": HASH})["x"].tolist() == [hashed("c"), hashed("b")]


def test_no_python_string_is_made_of_arrows_text(tmp_path):
    arrow = pa.table({"x": [[f"{row}{'-' * 5000}"] for row in range(1000)]})
    pq.write_table(arrow, tmp_path / "a.parquet")
    for pipe in (
        dx.Table.from_arrow(arrow).sample_batches(1000, shuffle=True),
        dx.read_parquet(tmp_path, batch_size=1000),
        dx.as_datapipe([arrow]),
    ):
        pipe = pipe.encode({"x": HASH})
        list(pipe)  # for its imports
        tracemalloc.start()
        list(pipe)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < arrow.nbytes / 5


def test_a_dictionary_serves_several_encoders_and_may_hold_words_that_no_row_uses():
    table = dx.Table.from_arrow({"x": pa.DictionaryArray.from_arrays([2, 0, 2], list("abc"))})
    for words, expected in [("ac", [2, 1, 2]), ("ca", [1, 2, 1])]:
        pipe = table.sample_batches(3).encode({"x": dx.Vocabulary(list(words), unknown=0)})
        assert [batch["x"].tolist() for _ in range(2) for batch in pipe] == [expected] * 2


def test_the_input_is_neither_changed_nor_shared():
    ragged = dx.pack_nested([[1, 2], [3]])
    ids = dx.encode({"x": ragged}, {"x": HASH})["x"]
    ids.values.zero_(), ids.offsets[0].zero_()
    assert ragged.tolist() == [[1, 2], [3]]


@pytest.mark.parametrize("form", [list, pa.Table.from_pylist, dx.Table.from_rows])
@pytest.mark.parametrize(
    ("rows", "encoder", "error", "message"),
    [
        ([[], [None, 1.5]], HASH, TypeError, "Hash takes text, bytes or ints, got float 1.5"),
        ([[], [None, True]], HASH, TypeError, "got bool True"),
        ([["a"], ["a", "b"]], dx.Vocabulary(["a"], unknown=0), ValueError, "'b' is not in the"),
        ([[1], [1, 2]], dx.Vocabulary([1], unknown=0), ValueError, "2 is not in the vocabulary"),
        ([[], [None, "7"]], dx.Buckets([1]), TypeError, "Buckets takes numbers, got str '7'"),
    ],
)
def test_a_value_with_no_id_is_named_with_its_place(form, rows, encoder, error, message):
    if form == dx.Table.from_rows:
        batch = dx.Table.from_arrow({"x": pa.array(rows)}).__getitems__([0, 1])
    else:
        batch = form([{"x": row} for row in rows])
    place = r'batch\[1\]\["x"\]\[1\]' if form is list else r'batch\["x"\]\[1\]\[1\]'
    with pytest.raises(error, match=f"{place}: .*{message}"):
        dx.encode(batch, {"x": encoder})


ENDLESS = []
ENDLESS += [ENDLESS, ENDLESS]


@pytest.mark.parametrize(
    ("batch", "encoders", "message"),
    [
        ([{"x": "a"}], {"y": HASH}, 'encoders names "y", but the batch has "x"'),
        ([{"x": "a"}], {"x": dx.Hash}, r'encoders\["x"\] must be a Hash'),
        ([{"x": "a"}], HASH, "a record needs a dict"),
        ({"x": ["a"]}, HASH, "needs a dict of encoders"),
        ([{"x": "a"}], {"x": {"y": HASH}}, 'field "x" must be records or columns'),
        ({"x": "a"}, {"x": HASH}, "If this is one sample"),
        ({"x": ["a", "b"], "y": [1]}, {"x": HASH}, "has 1 rows"),
        ([{"x": "a"}, {"x": ["b"]}], {"x": HASH}, r'batch\[1\]\["x"\]: a list stands'),
        ([{"x": "\ud800"}], {"x": HASH}, "cannot be written in UTF-8"),
        ([{"x": "a", "y": 1}, {"x": "a", "y": None}], {"x": HASH}, r'batch\[1\]\["y"\]'),
        ({"x": np.array(["2020-01-01"], "M8[ns]")}, {"x": HASH}, "got datetime64"),
        ({"x": ENDLESS}, {"x": HASH}, "contain itself"),
    ],
)
def test_a_bad_batch_or_bad_encoders_are_explained(batch, encoders, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        dx.encode(batch, encoders)


def test_offsets_that_pass_the_text_are_refused():
    offsets = pa.py_buffer(np.array([0, 99, 2], np.int32))
    corrupt = pa.Array.from_buffers(pa.string(), 2, [None, offsets, pa.py_buffer(b"ab")])
    for batch in ({"x": corrupt}, dx.Table.from_arrow({"x": corrupt}).__getitems__([0, 1])):
        with pytest.raises(ValueError, match="offsets"):
            dx.encode(batch, {"x": HASH})


def test_ids_stay_on_the_device_of_their_numbers(gpu):
    batch = dx.to_device({"x": dx.pack_nested([[1], [2, 3]])}, "cuda")
    ids = dx.encode(batch, {"x": HASH})["x"]
    assert ids.device.type == "cuda"
    assert ids.cpu().tolist() == reference.encoded([[1], [2, 3]], 1, hashed)
    assert dx.to_keyed_jagged(batch, ["x"])["values"].device.type == "cuda"


def test_a_column_is_prepared_once_for_all_its_pieces_and_freed_with_them(monkeypatch):
    from datapipes_ext.features import text
    from datapipes_ext.loading.packing import planned

    made, prepare = [], text.Text
    monkeypatch.setattr(planned, "_TOKENS_AT_ONCE", 1)
    monkeypatch.setattr(text, "_texts", {})
    monkeypatch.setattr(text, "Text", lambda chunks: made.append(1) or prepare(chunks))
    table = dx.Table.from_arrow({"input_ids": [[1, 2]] * 3, "source": list("abc")})
    batches = list(table.pack_sequences(2).encode({"source": HASH}))
    assert [batch["source"].tolist() for batch in batches] == [[[hashed(s)]] for s in "abc"]
    del table
    gc.collect()
    assert (made, text._texts) == ([1], {})

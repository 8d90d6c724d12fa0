import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import datapipes_ext as dx

IDS = st.integers(0, 100) | st.none()
FIELDS = {
    pa.int64(): IDS,
    pa.uint8(): IDS,
    pa.list_(pa.int32()): st.lists(IDS, max_size=3) | st.none(),
    pa.large_list(pa.uint64()): st.lists(IDS, max_size=3),
    pa.list_(pa.int16(), 2): st.lists(IDS, min_size=2, max_size=2),
}


@given(st.lists(st.sampled_from(list(FIELDS)), min_size=1, max_size=4), st.data())
def test_every_form_gives_each_keys_rows_in_turn(kinds, data):
    schema = pa.schema({f"f{number}": kind for number, kind in enumerate(kinds)})
    row = st.fixed_dictionaries({field.name: FIELDS[field.type] for field in schema})
    rows = data.draw(st.lists(row, min_size=1, max_size=4))
    keys = data.draw(st.permutations(schema.names))[: data.draw(st.integers(1, 4))]
    lists = [row[key] if type(row[key]) is list else [row[key]] for key in keys for row in rows]
    lists = [[value for value in ids if value is not None] for ids in lists]
    arrow = pa.Table.from_pylist(rows, schema)
    table = dx.Table.from_arrow(pa.Table.from_batches(arrow.to_batches(2)))
    results = [dx.to_keyed_jagged(batch, keys) for batch in (rows, arrow, table[:])]
    for jagged in [*results, *table.sample_batches(4).to_keyed_jagged(keys)]:
        assert [*jagged] == ["keys", "values", "lengths"] and jagged["keys"] == keys
        assert jagged["values"].tolist() == [value for ids in lists for value in ids]
        assert jagged["lengths"].tolist() == [*map(len, lists)]
        assert jagged["values"].dtype is jagged["lengths"].dtype is torch.int64


def test_into_keeps_the_other_fields():
    rows = [
        {"tags": ["a", "b"], "label": 1.0, "note": "x"},
        {"tags": [], "label": 0.0, "note": "y"},
    ]
    pipe = dx.Table.from_rows(rows).sample_batches(2).encode({"tags": dx.Vocabulary(["a"])})
    (batch,) = pipe.to_keyed_jagged(["tags"], into="sparse")
    assert [*batch] == ["label", "note", "sparse"]
    assert (batch["label"].tolist(), batch["note"]) == ([1, 0], ["x", "y"])
    assert (batch["sparse"]["values"].tolist(), batch["sparse"]["lengths"].tolist()) == (
        [2, 1],
        [2, 0],
    )


@pytest.mark.parametrize(
    ("batch", "keys", "message"),
    [
        ({"a": [1]}, "a", "must be a list"),
        ({"a": [1]}, [], "one or more"),
        ({"a": [1]}, ["a", "a"], "each once"),
        ({"a": [1]}, ["b"], 'keys names "b"'),
        ([[1]], ["a"], "a batch of records"),
        ({"a": ["x"]}, ["a"], '"a" must hold int ids.* encode'),
        ({"a": None}, ["a"], "for each row, got None"),
        ({"a": 5}, ["a"], "for each row, got int 5"),
        ({"a": [[1.5]]}, ["a"], "must hold int ids"),
        (dx.Table.from_rows([{"a": 1.5}]).__getitems__([0]), ["a"], "must hold int ids"),
        ({"a": [[[1]]]}, ["a"], "lists of lists"),
        ({"a": [1], "b": [[1], [2]]}, ["a", "b"], '"b" has 2 rows, but field "a" has 1'),
        ({"a": [1], "label": [1, 2]}, ["a"], "has 2 rows"),
        ({"a": pa.array([2**63], pa.uint64())}, ["a"], "int64 cannot hold"),
        ({"a": [1], "sparse": [1]}, ["a"], "would replace"),
    ],
)
def test_bad_input_is_explained(batch, keys, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        dx.to_keyed_jagged(batch, keys, into="sparse")

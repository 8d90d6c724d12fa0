"""Finding the rows behind a batch or an error, and `map_rows`."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import datapipes_ext as dx

from ..datapipes.runs import read_run
from . import pipes
from .ranks import as_rank

ONE_SOURCE = [
    "table",
    "cells",
    "parquet",
    "map",
    "torch",
    "shuffled batches",
    "one cycle",
    "packed",
    "packed parquet",
]


@pytest.mark.parametrize("kind", ONE_SOURCE)
def test_rows_at_gives_the_rows_of_each_step(build, kind):
    with as_rank(1, 3):
        loader = dx.Loader(build(kind, 47))
        foreseen = [loader.rows_at(step) for step in range(len(loader))]
        with pytest.raises(IndexError, match="past the end"):
            loader.rows_at(len(loader))
        assert foreseen == [{0: batch["id"].tolist()} for batch in loader]


def test_rows_at_reads_nothing_and_counts_the_steps_before_a_resume():
    read = []
    sources = {"a": dx.as_datapipe(range(30)).map(read.append), "b": range(30)}
    pipe = dx.mix(sources, stop="never").batch(4)
    _, state = read_run(pipe.header(9), None, 2, 0, 3)
    loader = dx.Loader(pipe)
    loader.load_state_dict(state)
    read.clear()
    rows = loader.rows_at(3)
    assert not read and (rows["a"][0], rows["b"][0], len(rows["a"] + rows["b"])) == (12, 12, 4)
    with pytest.raises(IndexError, match="read by other ranks"):
        loader.rows_at(2)
    with pytest.raises(TypeError, match="is a stream"):
        dx.Loader(pipe.filter(bool)).rows_at(0)


def test_passes_count_over_epochs_and_sides():
    loader = dx.Loader(dx.as_datapipe(range(8)).shuffle().zip(dx.as_datapipe(range(2)).cycle()))
    list(loader), next(iter(loader))
    assert loader.passes == {0: 1.125, 1: 4.5}


def invert(row):
    return 1 / int(row["id"] - 5)


def invert_all(batch):
    return [1 / (row - 5) for row in batch["id"].tolist()]


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_keeps_its_type_and_names_its_rows(workers, tmp_path):
    for name, rows in (("a", range(3)), ("b", range(3, 9))):
        pq.write_table(pa.table({"id": rows}), tmp_path / name)
    ways = {
        r"row 5 of as_datapipe\(list of 9": dx.as_datapipe(pipes.rows(9))
        .map(invert)
        .shuffle()
        .batch(4),
        r"rows 4, 5, 6, 7 of Table\(9 rows\)": pipes.table(9).sample_batches(4).map(invert_all),
        r"row 5 of Table": pipes.table(9).sample_batches(4, shuffle=True).map_rows(invert),
        r"rows 0, 1, 2 of \S+/a, rows 0, 1, 2 of \S+/b": dx.read_parquet(tmp_path, 6)
        .map(invert_all)
        .cycle(),
    }
    for message, pipe in ways.items():
        with pytest.raises(ZeroDivisionError, match=f"raised for {message}"):
            list(dx.Loader(pipe, num_workers=workers))


def test_map_rows_leaves_out_what_raises_and_stays_indexed():
    pipe = pipes.table(9).sample_batches(3, shuffle=True).map_rows(invert, skip=ArithmeticError)
    with pytest.warns(UserWarning, match=r"left out row 5 of Table.*ZeroDivisionError") as caught:
        (head,), state = read_run(pipe, None, 1, 0, 1)
        rest, _ = read_run(pipe, state, 2, 0)
    found = [row for batch in [*head, *rest[0], *rest[1]] for row in batch]
    assert len(caught) == 1 and sorted(found) == sorted(1 / n for n in range(-5, 4) if n)
    with pytest.warns(UserWarning, match="left out row 1 of a batch"):
        assert list(dx.as_datapipe(iter(["1", "x"])).batch(2).map_rows(int, skip=[ValueError])) == [
            [1]
        ]


@pytest.mark.filterwarnings("ignore:map_rows")
def test_map_rows_refuses_what_it_cannot_give():
    with pytest.raises(RuntimeError, match=r"(?s)every row of a batch.*rows 2, 3"):
        list(dx.as_datapipe(["1", "2", "x", "y"]).batch(2).map_rows(int, skip=ValueError))
    with pytest.raises(TypeError, match="before padding"):
        list(pipes.table(4).sample_batches(2).pad_nested().map_rows(invert))
    with pytest.raises(TypeError, match="types of exception"):
        pipes.table(4).sample_batches(2).map_rows(invert, skip="OSError")


def test_a_filter_that_takes_batches_for_rows_is_told_so(tmp_path):
    pq.write_table(pa.table({"country": ["FR", "DE"] * 2, "n": range(4)}), tmp_path / "a")
    pipe = dx.read_parquet(tmp_path, 2)
    for keeps in (
        lambda row: row["country"] == "FR",
        lambda row: row["country"] != "FR",
        lambda row: row["country"] in {"FR"},
        lambda row: row["n"] > 1,
    ):
        with pytest.raises((TypeError, RuntimeError), match="items of this pipe are batches"):
            list(pipe.filter(keeps))
    for keeps in (
        lambda batch: "FR" in batch["country"],
        lambda batch: batch["country"] == ["FR", "DE"],
    ):
        assert [type(batch["country"]) for batch in pipe.filter(keeps)] == [list, list]
    assert len(list(pipe.unbatch().filter(lambda row: row["country"] == "FR"))) == 2

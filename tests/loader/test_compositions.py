"""Random compositions of all indexed steps, resumed after random changes, beside a list model.

Every token is another number, so the tokens of an item say which rows it holds.
"""

import collections
import functools
import itertools
import json
import warnings
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import datapipes_ext as dx

from .ranks import as_rank, workers_in_this_process

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True keeps")
COUNTS, SIZES, FLAGS = st.integers(1, 24), st.integers(1, 4), st.booleans()


def step(name, *options):
    return st.tuples(st.just(name), *options)


def any_style(inner):
    return (
        step("map", inner)
        | step("batch", inner)
        | step("zip", inner, inner)
        | step("concat", inner, inner)
    )


SOURCES = step("list", COUNTS) | step("table", COUNTS)
MAP_STYLE = st.recursive(SOURCES, any_style, max_leaves=2)
ITER_STYLE = st.recursive(
    step("shuffle", MAP_STYLE)
    | step("header", MAP_STYLE, st.none())
    | step("sample_batches", MAP_STYLE, FLAGS)
    | step("by", SOURCES, FLAGS)
    | step("parquet", COUNTS, FLAGS)
    | step(
        "packed",
        SOURCES | step("parquet", COUNTS, FLAGS),
        FLAGS,
        st.sampled_from(["split", "wrap"]),
    ),
    lambda inner: (
        any_style(inner)
        | step("sharding_filter", inner)
        | step("cycle", inner, st.integers(1, 3))
        | step("first", inner, st.integers(1, 9), FLAGS)
        | step("mix", inner, inner, st.sampled_from([None, "all", "first"]))
    ),
    max_leaves=3,
)


class Model(NamedTuple):
    """What one reader gets. Each is None where only an unbroken run can tell."""

    size: int | None
    tokens: list[int] | None  # in any order
    items: list[list[int]] | None  # the tokens of each


def listed(items):
    return Model(len(items), joined(items), items)


def joined(lists):
    return [*itertools.chain(*lists)]


def known(function, *values):
    return None if None in values else function(*values)


def tokens_in(item):
    if isinstance(item, dict):
        column = item["input_ids"]
        return (
            column
            if type(column) is list
            else (column.values if type(column) is dx.Ragged else column).tolist()
        )
    return joined(map(tokens_in, item))


def same(item):
    return item


class Builder:
    """Builds a pipe and its model. Batches above the orders have `size`, and all others 2."""

    def __init__(self, folder, size, ranks):
        self.folder, self.size, self.ranks, self.sources = folder, size, ranks, itertools.count()

    def rows(self, count):
        first = 1000 * next(self.sources)
        return [
            {"input_ids": [first + 4 * n + at for at in range(1 + n % 3)]} for n in range(count)
        ]

    def __call__(self, spec, free=True):
        name, *given = spec
        size = self.size if free else 2
        if name in ("list", "table", "parquet"):
            rows = self.rows(given[0])
            model = listed([row["input_ids"] for row in rows])
            if name != "parquet":
                return dx.as_datapipe(rows if name == "list" else dx.Table.from_rows(rows)), model
            path = self.folder / f"{rows[0]['input_ids'][0]}-{len(rows)}"
            if not path.exists():
                pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=5)
            options = {"shuffle": given[1], "seed": model.tokens[0], "buffer_bytes": 300}
            model = batched(model, size)
            # With several readers, each has its own stretch of the batches.
            return dx.read_parquet(path, size, **options), model._replace(items=None)
        is_order = name in ("zip", "by", "packed", "first") or "shuffle" in name
        is_order |= name == "sample_batches" and given[1]
        pipe, model = self(given[0], free and not is_order)
        if name in ("zip", "concat", "mix"):
            return self.combine(
                name, pipe, model, *self(given[1], free and not is_order), *given[2:]
            )
        return self.extend(name, pipe, model, size, *given[1:])

    def extend(self, name, pipe, model, size, *options):
        mixed = model._replace(items=None)
        match name, *options:
            case ("map",):
                return pipe.map(same), model
            case ("sharding_filter",):
                return pipe.sharding_filter(), model
            case "header", None:
                return pipe.header(None), model
            case ("batch",):
                return pipe.batch(size), batched(model, size)
            case ("shuffle",):
                return pipe.shuffle(), mixed
            case "sample_batches", shuffle:
                return pipe.sample_batches(size, shuffle=shuffle), batched(
                    mixed if shuffle else model, size
                )
            case "by", shuffle:
                pipe = pipe.sample_batches(max_cells=6, by="input_ids", shuffle=shuffle)
                return pipe, mixed._replace(size=None)
            case "packed", shuffle, overflow:
                pipe = pipe.pack_sequences(4, size, shuffle=shuffle, overflow=overflow)
                return pipe, mixed._replace(size=None)
            case "cycle", times:
                return pipe.cycle(times), Model(*(known(lambda v: v * times, own) for own in model))
            case "first", limit, endless:  # a header that is not the loader's limit
                pipe, limit = (
                    (pipe.cycle() if endless else pipe).header(limit).cycle(1),
                    limit * self.ranks,
                )
                if model.items is None:
                    return pipe, Model(
                        limit if endless else known(min, model.size, limit), None, None
                    )
                return pipe, listed((model.items * (limit if endless else 1))[:limit])

    def combine(self, name, pipe, model, other, theirs, stop=None):
        both = Model(
            *(known(lambda a, b: a + b, *pair) for pair in zip(model, theirs, strict=True))
        )
        if name == "concat":
            return pipe.concat(other), both
        if name == "mix" and stop is None:
            return dx.mix([pipe, other]), both._replace(items=None)
        if name == "mix":
            return dx.mix({"a": pipe, "b": other}, {"a": 2, "b": 3}, stop=stop), Model(
                None, None, None
            )
        if both.items is None:
            return pipe.zip(other), Model(known(min, model.size, theirs.size), None, None)
        return pipe.zip(other), listed(
            [a + b for a, b in zip(model.items, theirs.items, strict=False)]
        )


def batched(model, size):
    if model.items is None:
        return model._replace(size=known(lambda count: -(-count // size), model.size))
    return listed([joined(model.items[at : at + size]) for at in range(0, model.size, size)])


class Readers(NamedTuple):
    ranks: int
    workers: int
    even: bool
    size: int
    steps: int | None
    limited: bool  # whether a header stops them, or their loop does


READERS = st.builds(Readers, SIZES, st.integers(0, 3), FLAGS, SIZES, st.integers(1, 4), FLAGS)


def read(pipe, readers, state, epoch):
    """The tokens of each rank's batches, rank 0's state, and whether rows had to be repeated."""
    shares, repeats = [], False
    for rank in reversed(range(readers.ranks)):
        with (
            as_rank(rank, readers.ranks),
            warnings.catch_warnings(action="error", category=UserWarning),
        ):
            warnings.filterwarnings("ignore", "shuffle=True keeps")
            for even in (None, True) if readers.even else (False,):
                loader = dx.Loader(pipe, num_workers=readers.workers, even=even)
                loader.set_epoch(epoch)
                if state:
                    loader.load_state_dict(json.loads(json.dumps(state)))
                try:
                    left = loader.steps_left
                    break
                except (ValueError, UserWarning) as error:
                    assert "read twice" in str(error)
                    repeats = True
            steps = left if readers.steps is None else min(left, readers.steps)
            batches = iter(loader)
            shares.insert(0, [tokens_in(next(batches)) for _ in range(steps)])
            after = loader.state_dict()
            assert steps < left or next(batches, None) is None
    assert not readers.even or len({*map(len, shares)}) == 1
    return shares, after, repeats and steps == left


def count(shares):
    return collections.Counter(joined(joined(shares)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with workers_in_this_process():
        yield tmp_path_factory.mktemp("compositions")


@settings(max_examples=max(settings().max_examples, 150))
@given(
    MAP_STYLE | ITER_STYLE | ITER_STYLE,
    st.lists(READERS, min_size=2, max_size=4),
    st.integers(0, 2),
)
def test_each_row_comes_once_after_any_changes(folder, spec, runs, epoch):
    first = runs[0]

    @functools.cache
    def build(size):
        return Builder(folder, size, first.ranks)(spec)

    pipe, model = build(first.size)
    whole = read(pipe, first._replace(even=False, steps=None), None, epoch)[0]
    in_turns = [item for step in itertools.zip_longest(*whole) for item in step if item]
    assert model.size in (None, len(in_turns))
    assert model.tokens is None or count(whole) == collections.Counter(model.tokens)
    assert model.items in (None, in_turns)

    state, seen, done = None, collections.Counter(), 0
    for readers in [*runs[:-1], runs[-1]._replace(steps=None, limited=False)]:
        pipe = build(readers.size)[0]
        unbroken = read(pipe, readers._replace(steps=None), state, epoch)[0]
        stopped = pipe.header(done + readers.steps).map(same) if readers.limited else pipe
        shares, state, repeats = read(stopped, readers, state, epoch)
        rest = read(pipe, readers._replace(steps=None), state, epoch)[0]
        assert [a + b for a, b in zip(shares, rest, strict=True)] == unbroken
        done += len(shares[0])
        if repeats:
            assert seen + count(shares) + count(rest) >= count(whole)
            assert count(shares).keys() <= count(whole).keys()
            return
        seen += count(shares)
    assert seen == count(whole)


ONE_PASS = st.one_of(
    step("shuffle", SOURCES),
    step("sample_batches", step("concat", SOURCES, SOURCES), FLAGS),
    step("by", SOURCES, FLAGS),
    step("packed", SOURCES, FLAGS, st.sampled_from(["split", "wrap"])),
)
WEIGHTS = st.dictionaries(st.sampled_from("abc"), SIZES, min_size=1)


@settings(max_examples=max(settings().max_examples // 2, 50))
@given(st.tuples(ONE_PASS, ONE_PASS, ONE_PASS), st.lists(st.tuples(READERS, WEIGHTS), max_size=5))
def test_no_row_comes_again_before_the_rest_of_its_source(folder, specs, runs):
    state, seen, done = None, collections.Counter(), 0
    for readers, weights in runs:
        sources = dict(zip("abc", map(Builder(folder, readers.size, 1), specs), strict=True))
        pipe = dx.mix({name: sources[name][0] for name in weights}, weights, stop="never")
        done += 2 * readers.steps
        pipe = pipe.batch(readers.size).header(done)
        shares, state, _ = read(pipe, readers._replace(steps=None), state, 0)
        assert [*map(len, shares)] == [2 * readers.steps] * readers.ranks
        seen += count(shares)
        for _, model in sources.values():
            times = [seen[token] for token in model.tokens]
            assert max(times) - min(times) <= 1

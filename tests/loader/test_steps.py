"""The steps of our pipes beside torch's own, evening out the ranks, and what a user's tools see."""

import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import datapipes_ext as dx

from .pipes import Stream, ids, rows, table
from .ranks import as_rank

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def joined(lists):
    return list(itertools.chain(*lists))


def is_short(item):
    return len(repr(item)) % 3 > 0


STEPS = {
    "map": lambda pipe, _: pipe.map(repr),
    "filter": lambda pipe, _: pipe.filter(is_short),
    "batch": lambda pipe, _: pipe.batch(3),
    "drop_last": lambda pipe, _: pipe.batch(2, drop_last=True),
    "unbatch": lambda pipe, _: pipe.batch(2).batch(2).unbatch(2),
    "flatten": lambda pipe, _: pipe.unbatch(-1),
    "shuffle": lambda pipe, _: pipe.shuffle(buffer_size=4),
    "sharding_filter": lambda pipe, _: pipe.sharding_filter(),
    "zip": lambda pipe, other: pipe.zip(other),
    "concat": lambda pipe, other: pipe.concat(other),
    "columns": lambda pipe, other: pipe.zip(other).map(repr, 0).filter(is_short, input_col=1),
}


def length(pipe):
    try:
        return len(pipe)
    except (TypeError, NotImplementedError):
        return None


def read(pipe):
    torch.manual_seed(0)
    return repr(list(pipe)), length(pipe)


@given(st.integers(0, 20), st.lists(st.sampled_from(sorted(STEPS)), max_size=4))
def test_iter_style_steps_equal_torchs(count, names):
    def chain(wrap):
        pipe = wrap(range(count))
        for name in dict.fromkeys(names):
            pipe = STEPS[name](pipe, wrap(range(7)))
        return pipe

    ours = chain(lambda items: dx.as_datapipe(Stream(items)))
    assert type(ours) is dx.datapipes.IterPipe
    assert read(ours) == read(chain(IterableWrapper)) == read(pickle.loads(pickle.dumps(ours)))


@given(
    st.integers(0, 20), st.lists(st.sampled_from(["map", "batch", "drop_last", "zip", "concat"]))
)
def test_map_style_steps_equal_torchs(count, names):
    def chain(wrap):
        pipe = wrap(range(count))
        for name in dict.fromkeys(names):
            pipe = STEPS[name](pipe, wrap(range(7)))
        return pipe

    ours, theirs = chain(dx.as_datapipe), chain(SequenceWrapper)
    assert list(ours) == [theirs[index] for index in range(len(theirs))]
    assert sorted(map(repr, ours.shuffle())) == sorted(map(repr, ours))
    assert read(ours.shuffle()) == read(ours.shuffle())


def test_torchs_hooks_reach_every_step():
    pipe = dx.as_datapipe(range(20)).shuffle().sharding_filter().batch(4).map(list)
    assert joined(DataLoader(pipe, None, shuffle=False)) == list(range(20))
    loader = DataLoader(pipe, None, shuffle=True, num_workers=2)
    first, second = joined(loader), joined(loader)
    assert first != second and sorted(first) == sorted(second) == list(range(20))
    # Torch's own filter may follow a pipe of ours that has none.
    theirs = dx.as_datapipe(range(20)).shuffle().batch(2).collate().sharding_filter()
    for loader in (DataLoader(theirs, None, num_workers=2), dx.Loader(theirs, num_workers=2)):
        assert sorted(torch.cat(list(loader)).tolist()) == list(range(20))


def test_a_loader_leaves_torchs_pipes_as_they_were():
    source = dx.as_datapipe(range(8)).sample_batches(1)
    theirs = IterableWrapper(range(8)).sharding_filter()
    with as_rank(1, 2):
        paused = iter(dx.Loader(theirs.zip(source)))
        assert next(paused) == (1, [1]) and len(list(source)) == 8
        assert list(paused) == [(3, [3]), (5, [5]), (7, [7])]
    assert list(theirs) == list(range(8))


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: a.zip(b),
        lambda a, b: a.mux(b),
        lambda a, b: a.shuffle(),
        lambda a, b: a.concat(b),
    ],
)
def test_the_length_under_workers(combine):
    sources = (dx.as_datapipe(range(count)).sample_batches(2) for count in (13, 9))
    loader = dx.Loader(combine(*sources), num_workers=2)
    assert len(loader) == sum(1 for _ in loader)


def on_ranks(ranks, pipe, **options):
    shares = []
    for rank in range(ranks):
        with as_rank(rank, ranks):
            shares.append(list(dx.Loader(pipe, **options)))
    return shares


@pytest.mark.parametrize(
    "pipe",
    [
        dx.as_datapipe(range(9)).batch(4),
        dx.as_datapipe(range(9)).sample_batches(4),
        dx.as_datapipe(range(9)).shuffle().sharding_filter().batch(4),
        dx.as_datapipe(range(9)).bucket_by_size(4, by=int),
        IterableWrapper(range(9)).sharding_filter().batch(4),
        SequenceWrapper(range(9)).batch(4),
    ],
    ids=repr,
)
def test_batches_are_split_to_even_out_the_ranks(pipe):
    for even, steps in {None: [2, 2], True: [2, 2], False: [2, 1]}.items():
        shares = on_ranks(2, pipe.pad_nested(), even=even)
        assert list(map(len, shares)) == steps
        assert sorted(torch.cat(joined(shares)).tolist()) == list(range(9))


@pytest.mark.parametrize(
    "make",
    [
        lambda pipe, shuffle: pipe.sample_batches(1, shuffle=shuffle),
        lambda pipe, shuffle: pipe.batch(1).shuffle() if shuffle else pipe.batch(1),
        lambda pipe, shuffle: (pipe.shuffle() if shuffle else pipe).sharding_filter().batch(1),
    ],
)
def test_where_no_split_can_even_them(make):
    source = dx.as_datapipe(range(5))
    with pytest.raises(ValueError, match="even=True"):
        on_ranks(2, make(source, False))
    with pytest.warns(UserWarning, match="read twice"):
        assert list(map(len, on_ranks(2, make(source, True)))) == [3, 3]
    assert on_ranks(2, make(source, False), even=True) == [[[0], [2], [4]], [[1], [3], [0]]]
    assert on_ranks(2, make(source, False), even=False) == [[[0], [2], [4]], [[1], [3]]]
    assert on_ranks(2, make(source, False), distributed=False) == [[[0], [1], [2], [3], [4]]] * 2
    # Ranks that stop early, or never, need no evening.
    assert on_ranks(2, make(source, False).header(2)) == [[[0], [2]], [[1], [3]]]
    assert list(map(len, on_ranks(2, make(source, False).cycle().header(7)))) == [7, 7]


def numbers(count=13):
    return dx.as_datapipe(Stream(range(count)))


def regrouped_rows(size):
    return dx.as_datapipe(range(13)).sample_batches(size).unbatch()


def columns_beside_batches():
    first, second = numbers().sharding_filter().map(lambda row: (row, row)).unzip(2)
    batches = dx.as_datapipe(range(13)).sample_batches(1).map(sum)
    return batches.zip(first.batch(4).unbatch(), second)


@pytest.mark.parametrize(
    "make",
    [
        lambda: regrouped_rows(4).zip(numbers().sharding_filter()),
        lambda: regrouped_rows(4).zip(regrouped_rows(3)),
        lambda: numbers().sharding_filter().batch(4).zip(numbers().batch(4).sharding_filter()),
        lambda: (
            numbers().sharding_filter().concat(numbers().sharding_filter()).zip([*range(13)] * 2)
        ),
        lambda: (
            IterableWrapper(range(13))
            .sharding_filter()
            .batch(4)
            .zip(dx.as_datapipe(range(13)).sample_batches(4))
        ),
        columns_beside_batches,
    ],
)
def test_zip_gives_the_same_pairs_to_any_readers(make):
    pairs = []
    for rank in range(3):
        with as_rank(rank, 3):
            pairs += dx.Loader(make(), even=False)
    assert sorted(pairs) == sorted(make()) and all(pair[0] == pair[-1] for pair in pairs)


def test_sides_that_are_batched_alike_read_only_their_share():
    read = []
    sides = [numbers(12).sharding_filter().map(read.append).batch(2) for _ in "ab"]
    with as_rank(0, 3):
        assert len(list(dx.Loader(sides[0].zip(sides[1])))) == 2
    assert len(read) == 8


def test_a_pipe_that_cannot_resume_on_other_ranks_names_the_step():
    pipe = dx.as_datapipe([{"input_ids": [1, 2]}]).cycle().pack_sequences(4, pool=4)
    loader = dx.Loader(pipe.join_sequences(attention="positions"))
    next(iter(loader))
    state = loader.state_dict()
    message = r"pack_sequences\(4, 1\) is a stream.*no filter"
    with as_rank(0, 2), pytest.raises(ValueError, match=message):
        dx.Loader(pipe.join_sequences(attention="positions")).load_state_dict(state)


def test_each_cycle_is_a_new_epoch():
    pipe = table(12).sample_batches(4, shuffle=True)
    loader = dx.Loader(pipe)
    epochs = [ids(loader) for _ in range(4)]
    twice = dx.Loader(pipe.cycle(2), num_workers=2)
    assert len(twice) == 6 and [ids(twice), ids(twice)] == [
        joined(epochs[:2]),
        joined(epochs[2:]),
    ]
    assert ids(itertools.islice(pipe.cycle(), 12)) == joined(epochs)
    with pytest.raises(TypeError, match="no end"):
        len(dx.Loader(pipe.cycle()))
    for empty in (dx.as_datapipe([]), dx.as_datapipe(Stream([1])).filter(callable)):
        assert list(empty.cycle()) == []
    assert list(IterableWrapper("ab").cycle(2).header(3)) == ["a", "b", "a"]


def test_a_cycle_that_is_planned_ahead_is_the_same(monkeypatch):
    pipe = table(40).sample_batches(max_cells=9, by="items", shuffle=True).pad_nested()
    expected = ids(dx.Loader(pipe.cycle(3)))
    monkeypatch.setattr("datapipes_ext.loading.model.plans.WORTH_A_THREAD", 0)
    paused = iter(dx.Loader(pipe.cycle(3)))
    head = ids(itertools.islice(paused, 2))
    assert ids(dx.Loader(pickle.loads(pickle.dumps(pipe)).cycle(3))) == expected
    assert ids(dx.Loader(pipe.cycle(3), num_workers=2)) == expected == head + ids(paused)


class FromOneWorker:
    def __iter__(self):
        return iter(range(99 * (torch.utils.data.get_worker_info().id == 1)))


def test_header_counts_over_the_rank():
    seeks = dx.as_datapipe(range(99)).header(5)
    replays = dx.as_datapipe(Stream(range(99))).sharding_filter().header(5)
    for pipe in (seeks, replays):
        loader = dx.Loader(pipe, num_workers=2)
        assert len(loader) == 5 and list(loader) == [0, 1, 2, 3, 4]
    lopsided = dx.as_datapipe(FromOneWorker(), sharded=True).header(5).map(abs)
    loader, resumed = (dx.Loader(lopsided, num_workers=2) for _ in "ab")
    assert list(itertools.islice(loader, 2)) == [0, 1]
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [2, 3, 4]


def test_the_short_way_to_batch():
    data = table(10)
    expected = ids(dx.Loader(data.sample_batches(4, shuffle=True)))
    assert ids(dx.Loader(data, batch_size=4, shuffle=True)) == expected
    for source in (data, rows(10)):
        padded = list(dx.Loader(source, 4, shuffle=True, collate_fn=dx.PadNested()))
        assert ids(padded) == expected and padded[0]["items"].ndim == 2
        as_rows = dx.Loader(
            source, 4, drop_last=True, collate_fn=lambda b: [int(r["id"]) for r in b]
        )
        assert list(as_rows) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [batch.tolist() for batch in dx.Loader(Stream(range(3)), 2)] == [[0, 1], [2]]
    with pytest.raises(TypeError, match="batch_size"):
        dx.Loader(data.sample_batches(4), shuffle=True)
    with pytest.raises(TypeError, match="batches already"):
        dx.Loader(data.sample_batches(4).pad_nested(), 2)
    assert len(list(dx.Loader(data.sample_batches(4).unbatch().map(len), 5))) == 2
    with pytest.raises(TypeError, match="device="):
        dx.Loader(data, 4, pin_memory=True)
    with pytest.raises(RuntimeError, match="PadNested"):
        list(dx.Loader(rows(10), 4))


def test_a_class_may_collate_unless_it_is_a_stage():
    assert list(dx.Loader(range(3), 2, collate_fn=tuple, on_device=list)) == [[0, 1], [2]]
    with pytest.raises(TypeError, match="function or stage"):
        dx.Loader(range(3), 2, collate_fn=dx.PadNested)


def test_a_pipe_shows_its_chain():
    pipe = table(9).sample_batches(4, shuffle=True).map(dict).pad_nested(-1, mask=True).cycle()
    assert repr(pipe) == (
        "Table(9 rows).sample_batches(batch_size=4, shuffle=True).map(dict)"
        ".pad_nested(-1, mask=True).cycle()"
    )
    assert repr(dx.as_datapipe([1]).batch(2).zip([3])) == (
        "as_datapipe(list of 1 rows).batch(2).zip(as_datapipe(list of 1 rows))"
    )

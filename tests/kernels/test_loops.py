"""The loops themselves, compiled and as plain Python, on input that nothing has checked."""

import importlib.util
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import datapipes_ext as dx
from datapipes_ext import kernels

from .. import reference, strategies

FOLDER = Path(kernels.__file__).parent
pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")


def from_source(name):
    spec = importlib.util.spec_from_file_location(name, FOLDER / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


both_lists = pytest.mark.parametrize("lists", [kernels.lists, from_source("lists")])
both_nested = pytest.mark.parametrize("nested", [kernels.nested, from_source("nested")])
both_buffers = pytest.mark.parametrize("buffers", [kernels.buffers, from_source("buffers")])
both_gather = pytest.mark.parametrize("gather", [kernels.gather, from_source("gather")])
WILD = st.integers(-2, 12) | st.sampled_from([-(2**63), -(2**62), 2**62, 2**63 - 1])


def array(values):
    return np.array(values, np.int64)


def wild(size):
    return st.lists(WILD, min_size=size, max_size=size).map(array)


@pytest.mark.skipif("UNCOMPILED" in os.environ, reason="installed without a compiler on purpose")
def test_the_loops_are_compiled_from_the_current_source():
    assert dx.COMPILED
    if (FOLDER.parents[1] / "pyproject.toml").exists():
        for types in FOLDER.glob("*.pxd"):
            built = Path(getattr(kernels, types.stem).__file__)
            for suffix in (".py", ".pxd"):
                source = FOLDER / (built.name.split(".")[0] + suffix)
                assert source.stat().st_mtime <= built.stat().st_mtime, "stale: run make test"


def test_the_plain_loops_warn_once(monkeypatch):
    monkeypatch.setattr(kernels, "COMPILED", False)
    kernels.warn_if_uncompiled.cache_clear()
    with pytest.warns(RuntimeWarning, match="C compiler") as warnings:
        dx.PadNested()([[1]]), dx.PadNested()([[1]])
    assert len(warnings) == 1


class Hostile:
    def __index__(self):
        raise AssertionError("a loop ran user code")


ITEMS = st.integers(-200, 200) | st.booleans() | st.sampled_from([None, 1.5, "a", [], Hostile()])


WHOLE = (2**63 - 1, False, False)


@both_nested
@given(st.lists(st.lists(ITEMS, max_size=3) | st.lists(st.integers(-9, 9), max_size=90)))
def test_write_writes_everything_or_names_what_it_refused(nested, rows):
    rows = [*rows, [1]]
    walk = nested.Ruler((WHOLE,), True, 1e9, 1e9).measure(rows)
    out = nested.Writer(np.dtype("i1"), -1, int, -128, 127, 0, 7).write(walk, walk.shape)
    rows = [[7 if item is None else item for item in row] for row in rows]
    items = [item for row in rows for item in row]
    bad = [type(item) for item in items if not isinstance(item, int) or not -128 <= item <= 127]
    if bad:
        assert out is bad[0]
    else:
        assert out.tolist() == [row + [-1] * (walk.shape[1] - len(row)) for row in rows]


@both_nested
@given(st.integers(1, 3), st.data())
def test_walks_cut_and_place_as_the_reference_does(nested, depth, data):
    rows = data.draw(strategies.nested(st.integers(1, 9), depth))
    rule = st.tuples(st.integers(1, 4), st.booleans(), st.booleans())
    rules = data.draw(st.tuples(*[rule] * depth))
    cut = {
        "max_length": tuple(limit for limit, _, _ in rules),
        "keep": tuple("tail" if tail else "head" for _, tail, _ in rules),
    }
    side = tuple("left" if left else "right" for _, _, left in rules)
    expected, mask = reference.pad(rows, depth, torch.int64, -1, side, **cut)
    walk = nested.Ruler(rules, True, 1e9, 1e9).measure(rows)
    assert (walk.complete, walk.shape, walk.count) == (True, expected.shape, mask.sum())
    ints = nested.Writer(np.dtype("i8"), -1, int, 0, 9, 0, None)
    if mask.any():
        assert ints.write(walk, walk.shape).tolist() == expected.tolist()
        assert ints.write(walk, None).tolist() == walk.items(depth) == expected[mask].tolist()
    else:
        assert ints.write(walk, walk.shape) is list
    marks = nested.Writer(np.dtype(bool), 0, None, 0, 0, 0, None)
    assert marks.write(walk, walk.shape).tolist() == mask.tolist()
    level = reference.truncate(rows, depth, **cut)
    for axis in range(depth):
        offsets = np.empty(len(level) + 1, np.int64)
        assert walk.write_offsets(axis, offsets)
        assert np.diff(offsets).tolist() == [len(row) for row in level]
        level = [item for row in level for item in row]


@both_nested
@pytest.mark.parametrize("shape", [None, (1, 2)])
@pytest.mark.parametrize("change", [list.clear, lambda row: row.append(3)])
def test_write_notices_a_row_that_has_changed(nested, shape, change):
    row = [1, 2]
    walk = nested.Ruler((WHOLE,), True, 1e9, 1e9).measure([row])
    change(row)
    assert nested.Writer(np.dtype("i8"), 0, int, 0, 9, 0, None).write(walk, shape) is list
    assert not walk.write_offsets(0, array([0, 0]))


@both_lists
def test_equal_keys_come_from_equal_values_of_equal_types(lists):
    values = [1, True, 1.0, 0.0, -0.0, "1", (1,), [1], {1: 1}, {1: (1,)}, [[], []], [[[]]], None]
    values += [torch.ones(2), torch.ones(3), torch.ones(2).half()]
    atoms = frozenset({int, bool, str, type(None)})
    keys = [lists.freeze(value, torch.Tensor, atoms) for value in values * 2]
    assert len(set(keys)) == len(values) and None not in keys
    assert lists.freeze([torch.tensor(1)], torch.Tensor, atoms) is None


@both_lists
def test_blocks_are_measured_or_refused(lists):
    offsets = np.empty(5, np.int64)
    blocks = [np.ones((2, 3, 4)), None, np.ones((1, 0, 9)), []]
    filled, longest, ragged = lists.measure_blocks(blocks, offsets, None, None, 3, None)
    assert (len(filled), longest, ragged, offsets.tolist()) == (2, [2, 3, 4], 2, [0, 2, 2, 3, 3])
    for wrong in ((None, None, 2), (np.ndarray, np.dtype("f4"), 3), (torch.Tensor, None, 3)):
        assert lists.measure_blocks(blocks, offsets, *wrong, None) is None
    assert lists.measure_blocks(blocks, offsets[:4], None, None, 3, None) is None


@both_buffers
@given(st.integers(0, 3), st.integers(1, 2), st.data())
def test_copy_runs_copies_rightly_or_refuses(buffers, count, width, data):
    starts, targets, offsets = (data.draw(wild(size)) for size in (count, count, count + 1))
    source, out = np.arange(8 * width), np.full(12 * width, -9)
    if buffers.copy_runs(source, starts, offsets, out, targets, width, -1, 0, count):
        expected = np.full((12, width), -1)
        for start, target, length in zip(starts, targets, np.diff(offsets), strict=True):
            expected[target : target + length] = source.reshape(8, width)[start : start + length]
        assert out.tolist() == expected.ravel().tolist()


@both_buffers
@given(st.data())
def test_index_loops_are_right_or_refuse(buffers, data):
    offsets, starts = data.draw(wild(4)), data.draw(wild(3))
    lengths = np.diff(offsets.astype(object)).tolist()
    valid = offsets[0] == 0 and min(lengths) >= 0
    assert buffers.longest_run(offsets, offsets[-1]) == (max(lengths) if valid else -1)
    out = np.empty(data.draw(st.integers(0, 6)), np.int64)
    if buffers.expand_runs(starts, offsets, 1, out):
        assert len(out) == np.diff(offsets).sum()


@given(st.integers(0, 1), st.integers(0, 3), WILD)
def test_offsets_edited_after_the_fact_raise_or_give_values_from_the_buffer(axis, position, value):
    ragged = dx.Ragged(torch.arange(1, 5), [torch.tensor([0, 1, 3, 3]), torch.tensor([0, 2, 2, 4])])
    ragged.offsets[axis][position] = value
    for action in (
        lambda: dx.pad_nested(ragged),
        lambda: dx.pad_nested(ragged, max_length=(1, 1), keep="tail"),
        lambda: ragged[[2, 1]].values,
    ):
        try:
            result = action()
        except (ValueError, MemoryError):
            continue
        assert set(result.flatten().tolist()) <= {0, 1, 2, 3, 4}


@pytest.mark.parametrize("offsets", [[0, 9, 2], [0, -5, 2]])
@pytest.mark.parametrize("validity", [None, pa.py_buffer(b"\x01")])
def test_corrupt_arrow_offsets_raise(offsets, validity):
    buffers = [validity, pa.py_buffer(np.array(offsets, np.int32))]
    corrupt = pa.Array.from_buffers(pa.list_(pa.int64()), 2, buffers, children=[pa.array([1, 2])])
    with pytest.raises(ValueError, match=r"(?i)offset"):
        dx.pad_nested(corrupt)


@both_gather
@given(st.integers(0, 3), st.integers(1, 2), st.booleans(), st.data())
def test_runs_in_pieces_are_chosen_rightly_or_refused(gather, count, pieces, tail, data):
    small = st.lists(st.integers(-1, 6), min_size=3, max_size=3).map(sorted)
    arrays = [data.draw(small.map(np.int32) | wild(3)) for _ in range(pieces)]
    chosen = data.draw(
        wild(count) | st.permutations(range(4)).map(lambda rows: array(rows[:count]))
    )
    starts, kept = np.empty(count, np.int64), np.empty(count + 1, np.int64)
    try:
        runs = gather.Runs(arrays)
    except ValueError:
        assert any(not 0 <= own[0] <= own[-1] < 2**56 for own in arrays)
        return
    if runs.choose(chosen, 2, tail, starts, kept) >= 0:
        first = arrays[0].tolist()
        for run, start, length in zip(
            *(a.tolist() for a in (chosen, starts, np.diff(kept))), strict=True
        ):
            own = arrays[run // 2].tolist()
            begin, end = own[run % 2 :][:2]
            assert length == min(end - begin, 2)
            before = (first[-1] - first[0]) * (run // 2) - own[0]
            assert start == before + (end - length if tail else begin)


@both_gather
@given(st.integers(0, 3), st.data())
def test_chunks_are_copied_rightly_or_refused(gather, count, data):
    pieces = [np.arange(3, dtype=np.int16), np.arange(10, 12, dtype=np.int16)]
    small = st.lists(st.integers(-1, 4), min_size=count, max_size=count).map(array)
    starts, lengths, targets = (data.draw(small | wild(count)) for _ in range(3))
    out, expected = np.zeros((2, 6), np.int16)
    if gather.Chunks(pieces).copy(starts, np.cumsum([0, *lengths]), targets, out.view(np.uint8)):
        for start, length, target in zip(starts, lengths, targets, strict=True):
            expected[target : target + length] = np.concatenate(pieces)[start : start + length]
        assert out.tolist() == expected.tolist()


@both_gather
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 100), st.integers(0, 40)), max_size=5))
def test_copying_in_blocks_leaves_the_gaps_filled(gather, runs):
    source = np.arange(200, dtype=np.int16)
    starts, lengths, gaps = (array([run[part] for run in runs]) for part in range(3))
    targets = np.cumsum(gaps + lengths) - lengths
    out, expected = np.full((2, sum(gaps + lengths) + 9), -7, np.int16)
    arguments = (
        starts,
        np.cumsum([0, *lengths]),
        targets,
        out.view(np.uint8),
        out[:1].tobytes() * 32,
    )
    assert gather.Chunks([source]).copy(*arguments)
    for start, length, target in zip(starts, lengths, targets, strict=True):
        expected[target : target + length] = source[start : start + length]
    assert out.tolist() == expected.tolist()


@both_gather
@given(strategies.nested(st.integers(1, 9), 1), st.booleans(), st.booleans(), st.data())
def test_one_call_pads_all_columns_as_the_reference_does(gather, lists, tail, left, data):
    lists = [[1], *lists]
    parts = [lists[:1], lists[1:]]
    values = gather.Chunks([array([item for row in part for item in row]) for part in parts])
    runs = gather.Runs([np.cumsum([5, *map(len, part)]) for part in parts])
    counts = gather.Chunks([array([*map(len, part)]) for part in parts])
    rows = array(data.draw(st.lists(st.integers(0, len(lists) - 1), max_size=5)))
    columns = [
        SimpleNamespace(rows=rows, source=SimpleNamespace(axes=axes, values=chunks, nulls=None))
        for axes, chunks in (([runs], values), ([], counts), ([runs, runs], values))
    ]
    rule = gather.Rule(0, (3, tail, left, None, 2), np.int64(-1), masks=True)
    rules, too_deep = [rule, gather.Rule(1, is_plain=True), gather.Rule(2)], columns[2]
    assert gather.gather_columns(rules, columns, list) == [0, 2]
    chosen = [lists[row] for row in rows]
    options = {"side": "left" if left else "right", "keep": "tail" if tail else "head"}
    expected = reference.pad(chosen, 1, torch.int64, -1, max_length=3, multiple_of=2, **options)
    reference.assert_same([*map(torch.from_numpy, columns[0][::2])], expected)
    assert columns[1:] == [[*map(len, chosen)], too_deep]

import math
import operator

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor

import datapipes_ext as dx

from ..reference import assert_same

BOUNDS = st.none() | st.integers(-5, 5) | st.sampled_from([-(10**30), 10**30])
SLICES = st.builds(slice, BOUNDS, BOUNDS, BOUNDS.filter(lambda step: step != 0))
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
ARITHMETIC += [operator.floordiv, operator.mod]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@st.composite
def nested(draw, depth=None, bools=False):
    """Rows as lists, their depth, and a `Ragged` of them, whose last axis may be dense."""
    depth = depth or draw(st.integers(1, 3))
    numbers = st.sampled_from([-4.0, -1.0, 0.5, 2.0, 8.0])
    lists, kind = draw(st.sampled_from([numbers, numbers | st.none()])), pa.float64()
    if bools:
        lists, kind = st.none() | st.booleans(), pa.bool_()
    for _ in range(depth):
        lists, kind = st.lists(lists, max_size=4), pa.list_(kind)
    rows = draw(st.lists(lists, max_size=4))
    return rows, depth, dx.Table.from_arrow({"x": pa.array(rows, kind)})["x"]


def at_depth(function, depth, *nodes):
    if not depth:
        return function(*nodes)
    return [at_depth(function, depth - 1, *children) for children in zip(*nodes, strict=True)]


def spread(operation, left, right):
    """Apply to leaves, repeating the side that ends first."""
    if isinstance(left, list) or isinstance(right, list):
        count = len(left if isinstance(left, list) else right)
        sides = [side if isinstance(side, list) else [side] * count for side in (left, right)]
        return [spread(operation, *pair) for pair in zip(*sides, strict=True)]
    return None if None in (left, right) else operation(left, right)


def index(node, parts):
    if not parts:
        return node
    part, *rest = parts
    return index(node[part], rest) if type(part) is int else [index(n, rest) for n in node[part]]


def plain(value):
    return value.tolist() if hasattr(value, "tolist") else value


def on_both_paths(ragged):
    """With gradients, the CPU runs the tensor operations that other devices do."""
    return ragged, ragged.with_values(ragged.fill_null(0).values.clone().requires_grad_())


@given(nested(), st.data())
def test_indexing_within_rows_is_that_of_lists(batch, data):
    rows, depth, ragged = batch
    parts = data.draw(st.lists(SLICES | st.integers(-2, 1), min_size=2, max_size=depth + 1))
    if type(parts[0]) is int:  # what follows then indexes a tensor, which has no negative steps
        parts = [part if type(part) is int else slice(part.start and 1, 3) for part in parts]
    try:
        expected = index(rows, parts)
    except IndexError:
        with pytest.raises(IndexError):
            ragged[tuple(parts)]
        return
    for source in on_both_paths(ragged):
        assert plain(source[tuple(parts)]) == expected


def test_indexing_dense_axes():
    rows = [torch.rand(3, 4), torch.rand(1, 4)]
    ragged = dx.pack_nested(rows)
    assert_same(list(ragged[:, 1:, :2]), [row[1:, :2] for row in rows])
    assert_same(list(ragged[..., np.int64(3)]), [row[:, 3] for row in rows])
    assert_same(ragged[[1, 0], -1], torch.stack([rows[1][-1], rows[0][-1]]))


@given(nested(), st.sampled_from(ARITHMETIC + COMPARISONS), st.data())
def test_operators_are_those_of_the_numbers(batch, operation, data):
    rows, depth, ragged = batch
    per_row = [2.0**row for row in range(len(rows))]
    others = [
        (2, 2),
        (np.float32(4), 4),
        (tensor(0.5), 0.5),
        (tensor(per_row), per_row),
        (np.array(per_row), per_row),
        (tensor(per_row).view(-1, *[1] * depth), per_row),
        (ragged[..., ::-1], at_depth(lambda row: row[::-1], depth, rows)),
        (ragged.max(empty=1), plain(ragged.max(empty=1))),
    ]
    other, lists = data.draw(st.sampled_from(others))
    assert operation(ragged, other).tolist() == spread(operation, rows, lists)
    assert operation(other, ragged).tolist() == spread(operation, lists, rows)
    assert (-ragged).tolist() == spread(operator.mul, rows, -1)


@given(nested(1, bools=True))
def test_logic_is_that_of_sql(batch):
    rows, _, ragged = batch
    other, lists = ragged[:, ::-1], [row[::-1] for row in rows]

    def decide(winner):
        return lambda *pair: winner if winner in pair else None if None in pair else not winner

    assert (ragged | other).tolist() == at_depth(decide(True), 2, rows, lists)
    assert (ragged & other).tolist() == at_depth(decide(False), 2, rows, lists)
    assert (True | ragged).tolist() == at_depth(lambda _: True, 2, rows)
    assert (ragged & True).tolist() == rows
    assert (~ragged).tolist() == spread(operator.ne, rows, True)


def test_operators_line_dense_axes_up_from_the_left():
    vectors = dx.pack_nested([torch.ones(2, 2), torch.ones(1, 2)])
    weights = dx.pack_nested([[1, 2], [3]])
    assert (weights * vectors).tolist() == [[[1, 1], [2, 2]], [[3, 3]]]
    assert (vectors * tensor([4, 5])).tolist() == [[[4, 4], [4, 4]], [[5, 5]]]
    assert (vectors * tensor([[1, 2], [3, 4]])).tolist() == [[[1, 2], [1, 2]], [[3, 4]]]


def test_integers_are_not_changed_to_fit_the_other_side():
    times = dx.pack_nested([[1_700_000_000, 1_700_000_030]])
    assert (times > 1_700_000_010.5).tolist() == [[False, True]]
    assert_same((1.7e9 - times).values, tensor([0.0, -30.0]))
    assert_same((times - tensor([1.7e9])).values, tensor([0.0, 30.0]))
    small = dx.pack_nested([[0, 156]], dtype=torch.uint8)
    assert (small > -1).tolist() == (small != -100).tolist() == [[True, True]]


def test_remainders_and_quotients_of_integers():
    ids = dx.Table.from_arrow({"ids": [[2**40 + 7, None, -1]]})["ids"]
    assert ((ids % 10).tolist(), (ids // 2**40).tolist()) == ([[3, None, 9]], [[1, None, -1]])
    assert (7 % ids[:, 1:]).tolist() == [[None, 0]]
    small = dx.pack_nested([[250]], dtype=torch.uint8)
    assert ((small % 1000).tolist(), (small // 300).tolist()) == ([[250]], [[0]])


def test_the_mean_of_timestamps_is_exact():
    times = dx.pack_nested([[1_700_000_000, 1_700_000_031]])
    for dtype in (torch.int64, torch.int32):
        assert_same(times.to(dtype).mean(), tensor([1_700_000_015.5], dtype=torch.float64))
    assert_same((times > 1_700_000_000).mean(), tensor([0.5]))


@given(nested())
def test_values_raise_over_a_null_until_it_is_filled(batch):
    rows, depth, ragged = batch
    for source in on_both_paths(ragged):
        filled = source.fill_null(-7)
        assert filled.tolist() == at_depth(lambda x: -7 if x is None else x, depth + 1, rows)
        assert filled.nulls is None and filled.values.requires_grad == (source is not ragged)
    assert ragged.tolist() == rows
    if "None" in repr(rows):
        with pytest.raises(ValueError, match=r"holds a null at (\[\d\])+.*fill_null"):
            _ = ragged.values


def test_values_come_from_rows_that_have_no_null():
    ids = dx.Table.from_arrow({"ids": pa.array([[1], [2, None]], pa.list_(pa.uint16()))})["ids"]
    assert ids[:1].values.tolist() == [1]
    assert ids.fill_null(9).values.tolist() == [1, 2, 9]
    with pytest.raises(ValueError, match=r"null at \[1\]\[1\]"):
        _ = ids.values
    for wrong in (-1, 0.5, math.nan, "a"):
        with pytest.raises(ValueError, match=r"a number that torch\.uint16 holds"):
            ids.fill_null(wrong)


def test_values_can_be_updated_in_place():
    ragged = dx.pack_nested([[1, 2], [3]])
    ragged.values += 1
    assert ragged.tolist() == [[2, 3], [4]]


@given(nested(), st.sampled_from(["left", "right"]), st.sampled_from([torch.bool, torch.int64]))
def test_from_padded_undoes_padding(batch, side, dtype):
    def without_empties(lists, depth):
        kept = [without_empties(inner, depth - 1) for inner in lists] if depth > 1 else lists
        return [item for item in kept if item != []]

    _, depth, ragged = batch
    ragged = ragged.fill_null(0)
    data, mask = dx.pad_nested(ragged, -1, side=(side,) * depth, mask=True)
    expected = [without_empties(row, depth) for row in ragged.tolist()]
    assert dx.Ragged.from_padded(data, mask.to(dtype)).tolist() == expected


def test_from_padded_keeps_dense_axes_and_gradients():
    data, mask = torch.ones(2, 3, 4, requires_grad=True), tensor([[1, 0, 1], [0, 0, 0]])
    ragged = dx.Ragged.from_padded(data, mask)
    assert (ragged.values.shape, ragged.lengths().tolist()) == ((2, 4), [2, 0])
    ragged.values.sum().backward()
    assert_same(data.grad[..., 0], mask.float())
    with pytest.raises(TypeError, match=r"bools or ints, got torch\.float32"):
        dx.Ragged.from_padded(data, mask.float())
    for wrong in (mask.T, mask[:, 0]):
        with pytest.raises(ValueError, match="leading axes of data"):
            dx.Ragged.from_padded(data, wrong)


def test_equality_gives_bools_and_leaves_identity_alone():
    ragged = dx.pack_nested([[1, 2], [1]])
    assert (ragged == 1).tolist() == [[True, False], [True]]
    assert ragged not in (None, "text")
    assert ragged in {ragged}
    assert ragged
    with pytest.raises(ValueError, match="no single truth value"):
        bool(ragged == ragged + 1)


@given(nested())
def test_filters(batch):
    rows, depth, ragged = batch
    positive = at_depth(lambda row: [x for x in row if x and x > 0], depth, rows)
    summed = at_depth(lambda rows: [r for r in rows if sum(filter(None, r)) > 0], depth - 1, rows)
    for source in on_both_paths(ragged):
        assert source[source > 0].tolist() == positive
        assert source[source.sum() > 0].tolist() == summed


@given(nested())
def test_reductions_and_row_ids(batch):
    rows, depth, ragged = batch

    def expected(reduce):
        return at_depth(lambda row: reduce([x for x in row if x is not None]), depth, rows)

    pairs = ragged.with_values(ragged.fill_null(0).values[:, None].repeat(1, 2))
    for source in (*on_both_paths(ragged), pairs):
        shaped = (lambda x: [x, x]) if source is pairs else (lambda x: x)
        assert source.sum().tolist() == expected(lambda row: shaped(sum(row)))  # noqa: B023
        assert source.max(-9).tolist() == expected(lambda row: shaped(max(row, default=-9)))  # noqa: B023
        means = expected(lambda row: shaped(sum(row) / len(row) if row else 7))  # noqa: B023
        assert source.mean(empty=7).tolist() == means
        if -9 in values_of(ragged.max(-9)):
            for reduce in (source.mean, source.max):
                with pytest.raises(ValueError, match="empty="):
                    reduce()
        else:
            assert source.mean().tolist() == means
    flat = ragged
    for _ in range(depth - 1):
        flat = flat.merge(1)
    assert ragged.row_ids().tolist() == [i for i, row in enumerate(flat.tolist()) for _ in row]


@pytest.mark.parametrize("dense", [(), (2,)])
def test_reductions_lose_nothing_to_narrow_types(dense):
    def row(value, count, dtype):
        return dx.Ragged(torch.full((count, *dense), value, dtype=dtype), tensor([0, count]))

    for dtype in (torch.bool, torch.uint8, torch.uint16, torch.bfloat16, torch.half):
        ones = row(1, 1024, dtype)
        assert (ones.sum() == 1024).all()
        assert (ones.mean() == 1).all()
        assert_same(ones.max(empty=0), ones[:, 0])
    assert (row(60_000, 3, torch.half).mean() == 60_000).all()
    assert (row(2**62, 4, torch.int64).mean() == 2.0**62).all()
    for tenths in on_both_paths(row(0.1, 200_000, torch.float32)):
        assert torch.allclose(tenths.mean(), tensor(0.1))


@given(st.lists(st.lists(st.sampled_from([1.0, -2.0, math.inf, -math.inf, math.nan]), min_size=1)))
def test_infinities_and_nan_reduce_as_in_torch(rows):
    for source in on_both_paths(dx.pack_nested(rows, dtype=torch.float32, ndim=2)):
        for name in ("sum", "mean", "max"):
            expected = tensor([getattr(tensor(row), name)() for row in rows])
            torch.testing.assert_close(getattr(source, name)(), expected, equal_nan=True)


@given(nested(), st.data())
def test_cat_on_any_axis(batch, data):
    rows, depth, ragged = batch
    dim = data.draw(st.integers(0, depth))
    part = (slice(None),) * dim + (slice(None, None, -2),)
    expected = at_depth(lambda a, b: a + b + a, dim, rows, index(rows, part))
    for source in on_both_paths(ragged):
        assert dx.Ragged.cat([source, source[part], source], dim).tolist() == expected


def test_integer_sums_cross_the_blocks_of_the_loop():
    rows = [[2**61 + length] * length for length in (3, 0, 2)] * 3
    rows += [list(range(length)) for length in (2032, 0, 1, 5000)]
    assert dx.pack_nested(rows).sum().tolist() == [*map(sum, rows)]


@pytest.mark.parametrize("kind", [pa.uint8(), pa.uint16(), pa.uint32(), pa.int32()])
def test_integers_of_any_width_work_together(kind):
    ragged = dx.Table.from_arrow({"x": pa.array([[200, None], [3]], pa.list_(kind))})["x"]
    assert (ragged + 1).tolist() == [[201, None], [4]]
    assert ragged[ragged > 3].tolist() == [[200], []]
    assert (ragged < tensor(2**40)).tolist() == [[True, None], [True]]
    assert ragged.sum().tolist() == ragged.max().tolist() == [200, 3]
    joined = dx.Ragged.cat([ragged, torch.full((2, 1), -100)], dim=1)
    assert joined.tolist() == [[200, None, -100], [3, -100]]


def test_cat_takes_tensors_and_dense_axes():
    ragged = dx.pack_nested([[1, 2], []])
    assert dx.Ragged.cat([ragged, torch.full((2, 1), 9)], dim=1).tolist() == [[1, 2, 9], [9]]
    pairs = ragged.with_values(ragged.values[:, None].repeat(1, 2))
    assert dx.Ragged.cat([pairs, -pairs[..., :1]], -1).values.tolist() == [[1, 1, -1], [2, 2, -2]]


OPERATIONS = {
    "slice": lambda r: r[:, 1:][:, ::-1],
    "item": lambda r: r[:, -1],
    "arithmetic": lambda r: (1 - r) * r / (r.sum() + 9),
    "with_values": lambda r: r.with_values(r.fill_null(0).values.exp()),
    "cat": lambda r: dx.Ragged.cat([r, r[:, :1] * 2], dim=1),
    "sum": lambda r: r[:, 1:].sum(),
    "mean": lambda r: r.mean(),
    "mean of none": lambda r: r[:, 1:].mean(empty=0),
    "max": lambda r: r.max(),
    "max of none": lambda r: r[:, 1:].max(empty=0),
}


def values_of(result):
    return result.values if isinstance(result, dx.Ragged) else result


@pytest.mark.parametrize("dense", [(), (2,)])
@pytest.mark.parametrize("name", [*OPERATIONS, "filter"])
def test_gradients(name, dense):
    ragged = dx.Ragged(torch.zeros(6), tensor([0, 3, 4, 6]))
    operation = OPERATIONS.get(name, lambda r: r[ragged.with_values(torch.arange(6)) != 1])
    values = torch.randperm(6 * math.prod(dense)).view(6, *dense).double() / 10
    torch.autograd.gradcheck(
        lambda values: values_of(operation(ragged.with_values(values))), values.requires_grad_()
    )


def test_a_null_sends_no_gradient():
    values = tensor([2.0, 0.0], requires_grad=True)
    ragged = dx.Ragged(values, tensor([0, 2]), tensor([False, True]))
    (1 / ragged + ragged / ragged).sum().backward()
    assert values.grad.tolist() == [-0.25, 0]


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("nulls", [None, torch.zeros(4, dtype=torch.bool)])
def test_no_operation_reads_values_back_from_a_device(name, nulls):
    ragged = dx.Ragged(torch.ones(4), [tensor([0, 2, 3]), tensor([0, 1, 3, 4])], nulls)
    for source in (ragged, ragged.merge(0)):
        assert OPERATIONS[name](source.to("meta")).shape == OPERATIONS[name](source).shape


@pytest.mark.skipif(torch.__version__.startswith("2.6."), reason="it compiles no comparison")
def test_compiling():
    def whole(first, second):
        mixed = (first * second + 1) / second - (first.to(torch.int32) > 1.5) * 0.5
        mixed = mixed.with_values(mixed.values.relu() + mixed.row_ids())
        return (
            mixed.sum() * first.mean() * first.max(empty=1)
            + ((first > 1) & (second != 1)).sum()
            + mixed[:, -1]
        )

    def in_parts(ragged):
        return dx.Ragged.cat([ragged[:, 1:], ragged[ragged > ragged.mean()]], dim=1).sum()

    first, second = (dx.pack_nested([[1.0, 2.0], [3.0]]) for _ in range(2))
    compiled = torch.compile(whole, fullgraph=True, backend="aot_eager")
    assert_same(compiled(first, second), whole(first, second))
    with pytest.raises(RuntimeError, match="differ in their lengths"):
        compiled(first, second[[1, 0]])
    assert_same(torch.compile(in_parts, backend="aot_eager")(first), in_parts(first))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda r: r[:, 1], IndexError, r"Row \[1\] has length 1"),
        (lambda r: r[:, :, 1], IndexError, r"Row \[0\]\[1\] has length 0"),
        (lambda r: r[:, [0]], TypeError, "an int or a slice"),
        (lambda r: r[:, ::0], ValueError, "zero"),
        (lambda r: r[r], TypeError, "a bool for each item"),
        (lambda r: r[r[:, :, 1:] > 0], ValueError, r"row \[0\]\[0\] has 2 items in one and 1"),
        (lambda r: r + r[:, ::-1], ValueError, "the same lengths"),
        (lambda r: r + torch.ones(3), ValueError, "with_values"),
        (lambda r: r.merge(1) + torch.ones(2, 2), ValueError, "unpad"),
        (lambda r: r + [1, 2], TypeError, "unsupported"),  # noqa: RUF005
        (lambda r: r.with_values(torch.ones(2)), ValueError, "3 items"),
        (lambda r: r.max(), ValueError, r"Row \[0\]\[1\] has no numbers"),
        (lambda r: r.max(empty=math.nan), ValueError, "int64 holds"),
        (lambda r: dx.Ragged.cat([r, r[:1]], dim=1), ValueError, "in their rows"),
        (lambda r: dx.Ragged.cat([r, r[:, 1:]], dim=2), ValueError, "the same lengths"),
        (lambda r: dx.Ragged.cat([r], dim=3), IndexError, "from -3 to 2"),
    ],
)
def test_misuse(action, error, message):
    with pytest.raises(error, match=message):
        action(dx.pack_nested([[[1, 2], []], [[3]]]))

"""Slow, obvious versions to test against."""

import torch


def entry(option, axis, default=None):
    values = option if isinstance(option, tuple) else (option,)
    return values[axis] if axis < len(values) and values[axis] is not None else default


def truncate(rows, depth, max_length=None, keep="head", axis=0):
    """`rows` is a list of samples that each have `depth` levels."""
    if not depth:
        return rows
    limit = entry(max_length, axis)
    if limit:
        rows = [row[-limit:] if entry(keep, axis) == "tail" else row[:limit] for row in rows]
    return [truncate(row, depth - 1, max_length, keep, axis + 1) for row in rows]


def pad(rows, depth, dtype, padding=0, side="right", length=None, multiple_of=None, **cut):
    """The padded tensor and its mask, written one cell at a time."""
    rows = truncate(rows, depth, **cut)
    shape, level = [len(rows)], rows
    for axis in range(depth):
        size = entry(length, axis, max(map(len, level), default=0))
        while size % entry(multiple_of, axis, 1):
            size += 1
        shape.append(size)
        level = [item for row in level for item in row]
    data, mask = torch.full(shape, padding, dtype=dtype), torch.zeros(shape, dtype=torch.bool)

    def write(node, index):
        axis = len(index) - 1
        if axis == depth:
            data[index], mask[index] = torch.tensor(node, dtype=dtype), True
            return
        shift = shape[axis + 1] - len(node) if entry(side, axis) == "left" else 0
        for position, child in enumerate(node):
            write(child, (*index, position + shift))

    for position, row in enumerate(rows):
        write(row, (position,))
    return data, mask


def assert_same(actual, expected):
    """Equal in type, structure, dtype, shape and value."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif hasattr(expected, "_arguments"):
        assert type(actual) is type(expected)
        assert_same(actual._arguments(), expected._arguments())
    else:
        assert actual == expected

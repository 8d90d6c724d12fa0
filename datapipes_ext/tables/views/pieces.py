"""Pieces of the lists in a table, such as windows, which are stored as indices alone."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ...containers.dtypes import Array
from ...containers.runs import expand, offsets_of
from ...errors import quote
from ..columns.stored import Columns, Path, StoredColumn, at_rows, leaves, map_leaves, spell_path


def cut_columns(
    columns: Columns, paths: Collection[Path], rows: Array, starts: Array, lengths: Array
) -> Columns:
    """Columns with a row for each piece. Those at `paths` are cut, and the others repeat."""
    odd = np.arange(1, 2 * len(rows), 2, dtype=np.int64)

    def cut(path: Path, column: StoredColumn) -> StoredColumn:
        if path not in paths:
            return column
        assert column.index is not None
        pieces = column.cut(column.index, starts, lengths)
        pieces.index = odd
        return pieces

    return map_leaves(cut, at_rows(columns, "with_index", rows))


def parallel_to(columns: Columns, path: Path, rows: Array) -> list[Path]:
    """The list columns that have the lengths of the one at `path` in all of `rows`."""
    found = dict(leaves(columns))
    model = found[path]
    lengths = model.lengths(model.locate(rows))
    return [
        other
        for other, column in found.items()
        # A vector that happens to be as long as the lists is not one of them.
        if (column.holds_lists or not model.holds_lists)
        and np.array_equal(column.lengths(column.locate(rows)), lengths)  # type: ignore[arg-type]
    ]


def window_columns(
    columns: Columns, names: Sequence[Any] | None, rows: Array, size: int, step: int, min_size: int
) -> tuple[Columns, int]:
    """Columns with a row for each window over the lists of `rows`, and how many there are."""
    paths, lengths = _parallel_lists(columns, names, rows)
    counts = np.maximum((lengths - min_size) // step + 1, 0)
    starts = expand(np.zeros(len(counts), np.int64), offsets_of(counts), step)
    sizes = np.minimum(lengths.repeat(counts) - starts, size)
    return cut_columns(columns, paths, rows.repeat(counts), starts, sizes), len(starts)


def _parallel_lists(
    columns: Columns, names: Sequence[Any] | None, rows: Array
) -> tuple[list[Path], Array]:
    """The paths of the columns to cut, and the lengths that they share."""
    found: dict[Path, Array] = {}
    for name in names or columns:
        before = len(found)
        for path, column in leaves({name: columns[name]}):
            if column.holds_lists or (names and len(path) == 1):
                lengths = column.lengths(column.locate(rows))
                if lengths is not None:
                    found[path] = lengths
        if names and len(found) == before:
            raise TypeError(f"windows needs columns of lists, and {quote(name)} is not one.")
    if not found:
        raise ValueError(
            "windows needs a column of lists, and this table has none. Gather each sequence into "
            "one row first, with group_by in pyarrow or Polars. For fixed-size lists, name them "
            "in columns."
        )
    (first, expected), *others = found.items()
    for path, lengths in others:
        if not np.array_equal(lengths, expected):
            row = int((lengths != expected).argmax())
            raise ValueError(
                f"windows cuts lists of equal lengths, but in row {row} {spell_path(first)} has "
                f"{expected[row]} items and {spell_path(path)} has {lengths[row]}. Name the ones "
                "to cut with columns=[...]; each window gets the others whole."
            )
    return list(found), expected

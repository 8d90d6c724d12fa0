"""Where the lists of a column begin, looked up in files or arrays that are never read whole."""

import functools
from collections.abc import Sequence
from typing import Self

import numpy as np

from ..containers.dtypes import Array
from ..containers.runs import corrupt_offsets, expand, offsets_of
from ..kernels.file_offsets import Index, find_rows, locate_rows


class ListIndex:
    """The lists of several indexes, one after the other. `paths` names their files in errors."""

    def __init__(self, indexes: list[Index], paths: Sequence[str] = ()) -> None:
        first_rows = offsets_of(np.array([index.rows for index in indexes], np.int64))
        first_items = offsets_of(np.array([index.size for index in indexes], np.int64))
        self._parts, self._paths = (indexes, first_rows, first_items), paths
        self.count, self.items = first_rows.item(-1), first_items.item(-1)

    @classmethod
    def of_offsets(cls, arrays: Sequence[Array]) -> Self:
        """The lists of arrays of offsets, each of which may start anywhere."""
        return cls(
            [
                Index(len(a) - 1, a.item(-1) - a.item(0), a.view(np.uint8), a.itemsize, a.item(0))
                for a in arrays
            ]
        )

    def bounds(self, rows: Array) -> Array:
        """Offsets over all the items, in which run ``2 * i + 1`` is the list ``rows[i]``."""
        bounds = np.empty(2 * len(rows) + 2, np.int64)
        bounds[0], bounds[-1] = 0, self.items
        self._check(locate_rows(*self._parts, rows, bounds[1:]))
        return bounds

    def _find(self, items: Array) -> Array:
        """The list that holds each item."""
        rows = np.empty(len(items), np.int64)
        self._check(find_rows(*self._parts, items, rows))
        return rows

    def cut(self, starts: Array, stops: Array) -> tuple[Array, Array, Array, Array]:
        """The pieces of lists from each start to its stop, which count over all the items.

        Returns each piece's list, its first item in that, and its size; and then the offsets that
        divide the pieces among the ranges. No range may be empty.
        """
        first_rows = self._find(starts)
        counts = self._find(stops - 1) - first_rows + 1
        if counts.min(initial=1) < 1:
            raise corrupt_offsets()
        offsets = offsets_of(counts)
        rows = expand(first_rows, offsets)
        bounds = self.bounds(rows)
        begins = np.maximum(bounds[1:-1:2], starts.repeat(counts))
        sizes = np.minimum(bounds[2::2], stops.repeat(counts)) - begins
        kept = sizes > 0  # an empty list has no piece
        return rows[kept], (begins - bounds[1:-1:2])[kept], sizes[kept], offsets_of(kept)[offsets]

    @functools.cached_property
    def arrays(self) -> list[Array]:
        """All the offsets, as `Runs` has them."""
        return [self.bounds(np.arange(self.count))[1::2].copy()]

    def _check(self, faulty: int) -> None:
        if faulty >= 0 and not self._paths:
            raise corrupt_offsets()
        if faulty >= 0:
            raise ValueError(
                f"The index of {self._paths[faulty]} is damaged: its offsets decrease, pass the "
                "end of the tokens, or do not fit its lengths."
            )

"""Where the lists of a column begin, looked up in files or arrays that are never read whole."""

import functools
from collections.abc import Sequence
from typing import Self

import numpy as np

from ..containers.dtypes import Array
from ..containers.runs import corrupt_offsets, offsets_of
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

    def find(self, items: Array) -> Array:
        """The list that holds each item."""
        rows = np.empty(len(items), np.int64)
        self._check(find_rows(*self._parts, items, rows))
        return rows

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

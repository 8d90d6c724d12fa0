"""Sets of item numbers, kept as ranges so that their size does not matter."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ...containers.dtypes import Array

ENDLESS = 2**62
Items: TypeAlias = Sequence[int] | Array


def capped(count: int) -> int:
    """`count`, or `ENDLESS` if it was made from that by sharing out, batching or adding."""
    return ENDLESS if count > ENDLESS >> 8 else count


def as_array(items: Items) -> Array:
    if type(items) is range:
        return np.arange(items.start, items.stop, items.step)
    return np.asarray(items, np.int64)


def as_ints(items: Items) -> Sequence[int]:
    return items.tolist() if isinstance(items, np.ndarray) else items


class Ranges:
    """Numbers in rising order. A range that stops at `ENDLESS` has no end."""

    def __init__(self, pairs: Iterable[Sequence[int]] = ()) -> None:
        self.pairs: list[list[int]] = []
        for start, stop in sorted(tuple(pair) for pair in pairs if pair[0] < pair[1]):
            if self.pairs and start <= self.pairs[-1][1]:
                self.pairs[-1][1] = max(self.pairs[-1][1], capped(stop))
            else:
                self.pairs.append([start, capped(stop)])
        self._before = list(itertools.accumulate((b - a for a, b in self.pairs), initial=0))
        self.size = capped(self._before[-1])

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self.pairs)

    def __getitem__(self, position: int) -> int:
        pair = bisect.bisect_right(self._before, position) - 1
        return self.pairs[pair][0] + position - self._before[pair]

    @functools.cached_property
    def _shifts(self) -> tuple[Array, Array]:
        before = np.array(self._before[:-1], np.int64)
        return before, np.array([start for start, _ in self.pairs], np.int64) - before

    def take(self, positions: Items) -> Items:
        """The numbers at these positions."""
        if len(self.pairs) == 1 and not self.pairs[0][0]:
            return positions
        positions, (before, shifts) = as_array(positions), self._shifts
        return positions + shifts[before.searchsorted(positions, "right") - 1]

    def select(self, positions: "Ranges") -> "Ranges":
        """The numbers at these ranges of positions."""
        return Ranges(
            (start + a, start + b)
            for (start, stop), before in zip(self.pairs, self._before, strict=False)
            for a, b in positions.within(before, before + stop - start)
        )

    def count_below(self, number: int) -> int:
        begun = bisect.bisect_left(self.pairs, [number])
        return begun and capped(self._before[begun] - max(self.pairs[begun - 1][1] - number, 0))

    def within(self, start: int, stop: int) -> "Ranges":
        """The numbers from `start` to `stop`, counted from `start`."""
        first, last = (bisect.bisect_left(self.pairs, [bound]) for bound in (start, stop))
        near = self.pairs[max(first - 1, 0) : last]
        return Ranges((max(a, start) - start, min(b, capped(stop)) - start) for a, b in near)

    def without(self, numbers: Iterable[int]) -> "Ranges":
        gaps = ((a + 1, b) for a, b in itertools.pairwise([-1, *sorted(numbers), ENDLESS]))
        return Ranges((gap + a, gap + b) for gap, end in gaps for a, b in self.within(gap, end))

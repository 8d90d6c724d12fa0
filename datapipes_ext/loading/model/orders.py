"""Orders, in which the state of an epoch is kept.

An *order* is a step that decides for itself which row goes where: a source, a shuffle, a planner
or a zip. The state says which of its items are left. The steps above it are built over those, so
they may change in mid-epoch, and know nothing of resuming.
"""

import collections
from collections.abc import Hashable, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import Any

from .index import Index, Left, Subset
from .ranges import Items, Ranges, as_ints
from .step import Pass, Step


class Order(Step):
    is_order = True

    def shape(self, pass_: Pass) -> dict[str, int]:
        """What an order is fitted to as a pass begins. The state keeps that until the pass ends."""
        return {"ranks": pass_.ranks, "workers": pass_.workers}

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        """All the items of a pass. Anything slow must wait until they are read."""
        raise NotImplementedError

    def index(self, pass_: Pass, left: Left = None) -> Index:
        return Remainder(self, pass_, left)


class Remainder(Index):
    """What is left of an order: its whole items, and then any parts."""

    def __init__(self, step: Order, pass_: Pass, left: Left) -> None:
        self._step, self._number = step, pass_.number
        self._shape = step.shape(pass_) if left is None else left["shape"]
        began = pass_._replace(ranks=self._shape["ranks"], workers=self._shape["workers"])
        self.order = step.arrange(began, self._shape)
        self._whole = Ranges([(0, self.order.size)] if left is None else left["items"])
        self._parts = [] if left is None else [tuple(part) for part in left["parts"]]
        self.size = self._whole.size + len(self._parts)

    def _locate(self, item: int, part: str) -> tuple[int, str]:
        if item < self._whole.size:
            return self._whole[item], part
        at, earlier = self._parts[item - self._whole.size]
        return at, earlier + part

    def _locate_all(
        self, items: Items, parts: Mapping[int, str]
    ) -> tuple[Items, Mapping[int, str]]:
        if not self._parts or max(items) < self._whole.size:
            return self._whole.take(items), parts
        found = [self._locate(item, parts.get(at, "")) for at, item in enumerate(as_ints(items))]
        return [item for item, _ in found], {at: part for at, (_, part) in enumerate(found) if part}

    def read(self, items: Items, part: str = "") -> Iterator[Any]:
        parts = dict.fromkeys(range(len(items)), part) if part else {}
        return self.order.read_parts(*self._locate_all(items, parts))

    def gather(self, items: Items, counts: list[int], parts: Mapping[int, str]) -> Iterator[Any]:
        items, parts = self._locate_all(items, parts)
        return self.order.gather(items, counts, parts)

    def pieces(self, item: int, part: str) -> Iterable[tuple[Index, int, str]]:
        return [(self.order, *self._locate(item, part))]

    def stretch(self, item: int) -> range:
        if item >= self._whole.size:
            return range(item, item + 1)
        own = self.order.stretch(self._whole[item])
        return range(self._whole.count_below(own.start), self._whole.count_below(own.stop))

    def place(self, item: int, part: str) -> Hashable:
        return self._number, *self._locate(item, part)

    def _in_order(self, wanted: Subset) -> Subset:
        earlier = wanted.whole.within(self._whole.size, self.size) if self._parts else Ranges()
        parts = [part for start, stop in earlier for part in self._parts[start:stop]]
        parts += [self._locate(*part) for part in wanted.parts]
        return Subset(self._whole.select(wanted.whole), sorted(parts))

    def keep(self, wanted: Subset) -> Left:
        whole, parts = self._in_order(wanted)
        return {"shape": self._shape, "items": whole.pairs, "parts": [*map(list, parts)]}

    def passes(self, wanted: Subset) -> collections.Counter[Any]:
        wanted = self._in_order(wanted)
        if self.order.subsets(wanted):
            return self.order.passes(wanted)
        count = wanted.whole.size + sum(Fraction(1, 2 ** len(part)) for _, part in wanted.parts)
        share = Fraction(count) / max(self.order.size, 1)
        return collections.Counter(dict.fromkeys(self._step.sources(), share))

"""`Index`: the items of one pass over an indexed pipe, by number.

A batch can be halved, and its halves halved again, so that all ranks get as many. A *part* names
such a piece by the halves that lead to it: "" is the whole item, and "10" is its third quarter.
"""

import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ...collate.inputs.forms import Samples
from .ranges import Items, Ranges, as_ints

# What is left of a pass, in plain values and in the shape of the pipe. None is all of it.
Left: TypeAlias = Any
# Row numbers, each time with the step that is their source.
RowNumbers: TypeAlias = Iterator[tuple[Any, Sequence[int]]]


class Subset(NamedTuple):
    """Some items of an index: whole ones, and a few parts."""

    whole: Ranges
    parts: Sequence[tuple[int, str]] = ()

    @classmethod
    def between(cls, start: int, stop: int) -> "Subset":
        return cls(Ranges([(start, stop)]))

    def within(self, start: int, stop: int) -> "Subset":
        """Those from `start` to `stop`, counted from `start`."""
        parts = [(item - start, part) for item, part in self.parts if start <= item < stop]
        return Subset(self.whole.within(start, stop), parts)


def halved(start: int, stop: int, part: str) -> tuple[int, int, str]:
    """A part of a batch of these items. Once one item is left, the rest of `part` is of that."""
    while part and stop - start > 1:
        middle = (start + stop + 1) // 2
        start, stop = (start, middle) if part[0] == "0" else (middle, stop)
        part = part[1:]
    return start, stop, part


class Index:
    """A subclass gives `size` and `read`, and says what its items are made of."""

    size: int

    def read(self, items: Items, part: str = "") -> Iterator[Any]:
        """These items, or that part of each. User code runs only as each is asked for."""
        raise NotImplementedError

    def pieces(self, item: int, part: str) -> Iterable[tuple["Index", int, str]]:
        """The items of its inputs that make up an item."""
        return ()

    def subsets(self, wanted: Subset) -> Mapping[str, tuple["Index", Subset]]:
        """The same for many items at once, by input. An order need not say."""
        return {}

    def stretch(self, item: int) -> range:
        """The neighbours of an item, of which each reader had better get an unbroken run."""
        return range(item, item + 1)

    # The rest follows from those, unless the index is an order.

    def gather(self, items: Items, counts: list[int], parts: Mapping[int, str]) -> Iterator[Any]:
        """Batches of `counts` items each. Of some positions in `items`, only a part is wanted."""
        rows = self.read_parts(items, parts)
        return (Samples(itertools.islice(rows, count)) for count in counts)

    def read_parts(self, items: Items, parts: Mapping[int, str]) -> Iterator[Any]:
        if not parts:
            return self.read(items)
        numbered = enumerate(as_ints(items))
        return (next(self.read([item], parts.get(at, ""))) for at, item in numbered)

    def width(self, item: int, part: str) -> int:
        """How many things an item holds. With more than one, it can be halved."""
        widths = {index.width(at, rest) for index, at, rest in self.pieces(item, part)}
        return widths.pop() if len(widths) == 1 else 1

    def place(self, item: int, part: str) -> Hashable:
        """What tells an item's first row from all others, however the rows are batched."""
        index, at, rest = next(iter(self.pieces(item, part)))
        return index.place(at, rest)

    def rows(self, item: int, part: str) -> RowNumbers:
        for index, at, rest in self.pieces(item, part):
            yield from index.rows(at, rest)

    def keep(self, wanted: Subset) -> Left:
        """What to give the step, so that its index holds the rows of `wanted` and no others."""
        left = {key: index.keep(own) for key, (index, own) in self.subsets(wanted).items()}
        return left.get("", left)  # a step with one input adds nothing to the state

    def passes(self, wanted: Subset) -> collections.Counter[Any]:
        """How many passes over each source these items make up."""
        total: collections.Counter[Any] = collections.Counter()
        for index, own in self.subsets(wanted).values():
            total.update(index.passes(own))
        return total


class ItemForItem(Index):
    """An index with an item for each item of `source`. A subclass reads them."""

    def __init__(self, source: Index) -> None:
        self.source, self.size = source, source.size

    def pieces(self, item: int, part: str) -> Iterable[tuple[Index, int, str]]:
        return [(self.source, item, part)]

    def subsets(self, wanted: Subset) -> Mapping[str, tuple[Index, Subset]]:
        return {"": (self.source, wanted)}

    def stretch(self, item: int) -> range:
        return self.source.stretch(item)


class Choice(Index):
    """An index whose every item is one item of one of its inputs."""

    def locate(self, item: int) -> tuple[Any, int]:
        """The key of an input, and the item's number in that."""
        raise NotImplementedError

    def input(self, key: Any) -> Index:
        raise NotImplementedError

    def read(self, items: Items, part: str = "") -> Iterator[Any]:
        found = [*map(self.locate, as_ints(items))]
        wanted = collections.defaultdict(list)
        for key, at in found:
            wanted[key].append(at)
        readers = {key: self._read_input(key, own, part) for key, own in wanted.items()}
        # A reader may hold a plan or Parquet's rows, so each is let go with its last item.
        last = {key: turn for turn, (key, _) in enumerate(found)}
        return (
            next(readers.pop(key) if turn == last[key] else readers[key])
            for turn, (key, _) in enumerate(found)
        )

    def _read_input(self, key: Any, items: list[int], part: str) -> Iterator[Any]:
        yield from self.input(key).read(items, part)

    def pieces(self, item: int, part: str) -> Iterable[tuple[Index, int, str]]:
        key, at = self.locate(item)
        return [(self.input(key), at, part)]

    def stretch(self, item: int) -> range:
        key, at = self.locate(item)
        own = self.input(key).stretch(at)
        return range(own.start + item - at, min(own.stop + item - at, self.size))

    def place(self, item: int, part: str) -> Hashable:
        key, at = self.locate(item)
        return key, self.input(key).place(at, part)

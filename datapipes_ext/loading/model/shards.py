"""Sharing out the items of an index among readers, so that all ranks take as many steps.

A *reader* is one worker of one rank. Step s of rank r is *turn* ``s * ranks + r``.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from .index import Index, Subset
from .ranges import ENDLESS, Items, Ranges

# Evening out the ranks looks for a batch to halve among so many at each end of the epoch.
_MOST_LOOKED_AT = 4096
_MOST_AT_ONCE = 1024


class Shard(NamedTuple):
    """One reader's part. Ranks take turns at the items, and then each rank's workers do."""

    rank: int = 0
    ranks: int = 1
    worker: int = 0
    workers: int = 1

    @property
    def number(self) -> int:
        return self.worker * self.ranks + self.rank

    @property
    def total(self) -> int:
        return self.workers * self.ranks

    def numbered(self, number: int) -> "Shard":
        """The part of another of the same readers."""
        worker, rank = divmod(number % self.total, self.ranks)
        return Shard(rank, self.ranks, worker, self.workers)


def unbroken_run(reader: int, readers: int, count: int) -> range:
    """A reader's unbroken run, if all get one and together they cover `count` items."""
    each, extra = divmod(count, readers)
    start = reader * each + min(reader, extra)
    return range(start, start + each + (reader < extra))


class Schedule:
    """Which items of an index come at which turn.

    The items stand in *slots*, and a turn takes the next `group` slots. To even out the ranks, a
    batch near the end keeps one half of itself, and the other half gets a new slot after the last.

    Args:
        index: the items.
        readers: gives the numbers of ranks and workers.
        even: whether all ranks are to get as many items at each step.
        drop: to get there, leave out the last items until their number is a multiple of this.
        group: how many items make a step.
        stretches: whether each reader gets neighbouring items, where the index asks for that.
    """

    def __init__(
        self,
        index: Index,
        readers: Shard,
        *,
        even: bool,
        drop: int | None = None,
        group: int = 1,
        stretches: bool = False,
    ) -> None:
        self.index, self.ranks, self._group = index, readers.ranks, group
        self._stretched = readers.total if stretches else 1
        self._altered: dict[int, tuple[int, str]] = {}
        self._repeated: set[int] = set()
        self._slots = size = index.size
        spread = self.ranks if even else 1
        if size != ENDLESS and drop:
            self._slots -= size % (drop * spread)
        elif size != ENDLESS:
            self._slots += -size % spread
            self._even_out()
        # The slots that make no full step for all ranks are shared out in smaller groups.
        self._full_turns = self._slots // (group * spread) * spread
        self._last_group = self._slots % (group * spread) // spread
        self.turns = self._full_turns + spread * bool(self._last_group)
        if size == ENDLESS:
            self.turns = self._full_turns = ENDLESS

    @property
    def repeats(self) -> bool:
        """Whether some rows come twice, since no batch could be halved."""
        return bool(self._repeated)

    def steps(self, rank: int) -> int:
        return ENDLESS if self.turns == ENDLESS else len(range(rank, self.turns, self.ranks))

    def pieces(self, turn: int) -> list[tuple[int, str]]:
        """The items of a turn, each with its part."""
        return [*map(self._piece, range(self._first_slot(turn), self._first_slot(turn + 1)))]

    def first_piece(self, turn: int) -> tuple[int, str]:
        return self._piece(self._first_slot(turn))

    def width(self, turn: int) -> int:
        return self._group if turn < self._full_turns else self._last_group

    def read(self, turns: range) -> Iterator[Any]:
        """The items of these turns, one after the other."""
        plain = min(min(self._altered, default=ENDLESS) // self._group, self._full_turns)
        first = range(turns.start, min(plain, turns.stop), turns.step)
        chunks = (self.index.read(self._items(some)) for some in _in_growing_chunks(first))
        last = (
            self.index.read([item], part)
            for turn in turns[len(first) :]
            for item, part in self.pieces(turn)
        )
        return itertools.chain.from_iterable(itertools.chain(chunks, last))

    def left_after(self, turns: int) -> Subset:
        """The items that the first `turns` have not handed out."""
        size, group = self.index.size, self._group
        if turns >= self.turns:
            dropped = map(self._item, range(self._slots, size))
            return Subset(Ranges((item, item + 1) for item in dropped))
        pairs = [(turns * group, size)]
        if turns < size // group and self._stretched > 1:
            block, readers = self._block(turns), self._stretched
            pairs = [(block.stop * group, size)]
            for reader in range(readers):
                done = len(range(block.start + reader, turns, readers))
                own = unbroken_run(reader, readers, len(block))[done:]
                pairs.append(((block.start + own.start) * group, (block.start + own.stop) * group))
        halves = {
            slot: piece for slot, piece in self._altered.items() if slot not in self._repeated
        }
        begun = {item for slot, (item, _) in halves.items() if slot < turns * group}
        parts = [
            each for slot, each in halves.items() if slot >= turns * group and each[0] in begun
        ]
        return Subset(Ranges(pairs).without(begun), parts)

    def _first_slot(self, turn: int) -> int:
        full = min(turn, self._full_turns)
        return full * self._group + (turn - full) * self._last_group

    def _piece(self, slot: int) -> tuple[int, str]:
        return self._altered.get(slot) or (self._item(slot), "")

    def _items(self, turns: range) -> Items:
        group = self._group
        if group == self._stretched == 1:
            return turns
        firsts = (self._item(turn * group) for turn in turns)
        return [item for first in firsts for item in range(first, first + group)]

    def _item(self, slot: int) -> int:
        """The item that stands in a slot before any is halved."""
        turn, within = divmod(slot, self._group)
        if self._stretched == 1 or turn >= self.index.size // self._group:
            return slot
        block = self._block(turn)
        taken, reader = divmod(turn - block.start, self._stretched)
        turn = block.start + unbroken_run(reader, self._stretched, len(block))[taken]
        return turn * self._group + within

    def _block(self, turn: int) -> range:
        """The turns around this one, in which each reader gets an unbroken run of items."""
        items, group = self.index.stretch(turn * self._group), self._group
        return range(
            -(-items.start // group), min(-(-items.stop // group), self.index.size // group)
        )

    def _even_out(self) -> None:
        size = self.index.size
        for slot in range(size, self._slots):
            # A reader halves its own last item, since it may be slow to reach any other. If there
            # are fewer items than readers, all are halved once before any is halved again.
            doubled = size << (slot // size).bit_length() - 1
            own = slot - min(max(self._stretched, self.ranks) * self._group, doubled)
            latest, earliest = range(slot)[::-1], range(slot - _MOST_LOOKED_AT)
            donors = itertools.chain([own], latest[:_MOST_LOOKED_AT], earliest[:_MOST_LOOKED_AT])
            donor = next((at for at in donors if self.index.width(*self._piece(at)) > 1), None)
            if donor is None:
                self._repeated = set(range(slot, self._slots))
                self._altered |= {at: self._piece((at - slot) % slot) for at in self._repeated}
                return
            item, part = self._piece(donor)
            self._altered |= {donor: (item, part + "0"), slot: (item, part + "1")}


def _in_growing_chunks(turns: range) -> Iterator[range]:
    """A few at first, so that the first item is quick, and then many, so that all are."""
    size = 4
    while turns:
        yield turns[:size]
        turns, size = turns[size:], min(4 * size, _MOST_AT_ONCE)

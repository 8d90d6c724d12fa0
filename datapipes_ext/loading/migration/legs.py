"""The old arithmetic: how readers shared out the batches of an epoch, and which they left.

The batches were numbered, and the readers took turns at the numbers. Readers who took over in
mid-epoch numbered what was left anew. Each such stretch of an epoch is a *leg*.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ...batching.planner import split_to
from ...containers.dtypes import Array


class Leg(NamedTuple):
    ranks: int = 1
    workers: int = 1
    even: bool = False
    position: int = 0  # how many batches all of its readers took

    def evened(self, batches: int, drop_last: bool) -> int:
        """How many batches to make of these, so that all ranks get as many."""
        if not self.even:
            return batches
        return batches - batches % self.ranks if drop_last else batches + -batches % self.ranks

    def run_starts(self, batches: int) -> Array:
        """Where each reader's unbroken run of batches begins, and where the last ends."""
        readers = np.arange(self.ranks * self.workers + 1)
        each, extra = divmod(batches, len(readers) - 1)
        return readers * each + np.minimum(readers, extra)

    def in_runs(self, batches: int) -> Array:
        """The batch of each turn, if each reader has an unbroken run of them."""
        taken, reader = np.divmod(np.arange(batches), self.ranks * self.workers)
        return self.run_starts(batches)[reader] + taken


class Context(NamedTuple):
    """What the old items of a pass depend on, beside the pipe and the seeds."""

    readers: Leg
    format_1: bool
    numbers: Mapping[int, int]  # by its id, the number from which a step gets its seed
    legs: tuple[Leg, ...] = ()  # the earlier ones
    in_turns: bool = False  # under a zip, readers took turns even where jumping is slow
    is_rest: bool = False  # today's loader shares these items out, so they stay in their order

    def after(self, legs: tuple[Leg, ...]) -> "Context":
        return self._replace(readers=self.readers._replace(workers=1), legs=legs, is_rest=True)

    def leg(self, drop_last: bool) -> Leg:
        """The readers. In the rest of an epoch they still drop batches, but split none."""
        return self.readers._replace(even=False) if self.is_rest and not drop_last else self.readers

    def during(self, leg: Leg, before: tuple[Leg, ...]) -> "Context":
        return self._replace(readers=leg, legs=before, is_rest=False)

    def alone(self) -> "Context":
        return self.during(Leg(), ())._replace(in_turns=False)

    def uneven(self) -> "Context":
        """The context for a source whose items need not come out even among the ranks."""
        if self.format_1:
            return self
        readers, *legs = (leg._replace(even=False) for leg in (self.readers, *self.legs))
        return self._replace(readers=readers, legs=tuple(legs))

    def batches(
        self, starts: Array, stops: Array, *, drop_last: bool, in_runs: bool, at_least: int = 0
    ) -> tuple[Array, Array]:
        """The batches of each turn, out of those from ``starts[i]`` to ``stops[i]`` of an order."""
        in_runs &= not self.in_turns
        count = max(len(starts), at_least)
        for leg in self.legs:
            # Batches that the leg would have repeated or dropped are left to the next one.
            count = leg.evened(count, drop_last)
            starts, stops = split_to(starts, stops, max(count, len(starts)))
            taken = (leg.in_runs(count) if in_runs else np.arange(count))[: leg.position]
            starts, stops = (np.delete(own, taken[taken < len(own)]) for own in (starts, stops))
            count = len(starts)
        count = self.leg(drop_last).evened(count, drop_last)
        starts, stops = split_to(starts[:count], stops[:count], count)
        turns = self.turns(count) if in_runs else np.arange(count)
        # If no batch could be split, the first ones came again.
        return starts.take(turns, mode="wrap"), stops.take(turns, mode="wrap")

    def turns(self, batches: int) -> Any:
        return np.arange(batches) if self.is_rest else self.readers.in_runs(batches)

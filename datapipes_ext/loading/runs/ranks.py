"""Which rank this is, and whether the ranks agree on what they are sharing out.

Two ranks conflict when each is past its second step in an iteration that the other has neither
begun and kept open, nor come that far in, nor finished. They leave notes in the process group's
store, and each reads those of the next rank. That needs no collective, so nobody waits.
"""

import collections
import json
import sys
from collections.abc import Generator, Iterator
from typing import Any, TypeAlias, TypeVar

import torch.distributed as dist

from ... import compat
from ..model.shards import Shard
from ..model.step import Share, Step
from ..sources.fingerprints import digest
from ..sources.iterables import Iterable
from ..sources.torch_graphs import TorchGraph
from ..steps.filters import ShardingFilter
from ..steps.mixes import Mix
from .outlines import outline
from .run import Run

T = TypeVar("T")
Distributed: TypeAlias = "bool | dist.ProcessGroup"
_PEEK = 2  # an iteration of so few steps may be only a look at the data

# For each group, this rank's open iterations, and whether each is past its second step.
_open: collections.defaultdict[str, list[list[Any]]] = collections.defaultdict(list)


def check_distributed(distributed: Any) -> Distributed:
    if isinstance(distributed, bool):
        return distributed
    if dist.is_available() and isinstance(distributed, dist.ProcessGroup):
        return distributed
    raise TypeError(
        f"distributed must be True, False or a ProcessGroup with this rank, got {distributed!r}."
    )


def _group(distributed: Distributed) -> Any:
    if distributed is False or not (dist.is_available() and dist.is_initialized()):
        return None
    return dist.group.WORLD if distributed is True else distributed


def this_rank(distributed: Distributed) -> Shard:
    group = _group(distributed)
    return Shard() if group is None else Shard(dist.get_rank(group), dist.get_world_size(group))


def _shared_out(step: Step) -> Iterator[tuple[Step, bool]]:
    """The parts of a pipe whose items the ranks share out, and whether the epoch orders each."""
    if isinstance(step, TorchGraph) and any(node.before_filter for node in step.theirs + step.ours):
        before = [node.pipe.step for node in step.ours if node.before_filter]
        shuffles = any(node.before_filter for node in step.shufflers)
        yield step, shuffles or any(each.has("shuffles") for each in before)
    elif step.indexed or isinstance(step, Share | ShardingFilter):
        yield step, any(each.shuffles or isinstance(each, Mix) for each in step.walk())
    else:
        for each in step.inputs:
            yield from _shared_out(each)


def _identity(run: Run) -> str:
    """What decides the order of an iteration, and nothing else."""
    parts = list(_shared_out(run.pipe))
    steps = [each for part, _ in parts for each in part.walk()]
    # An iterable may shuffle by the global generators, which the seed sets.
    is_seeded = any(isinstance(each, Iterable) for each in steps)
    is_seeded |= any(by_epoch and part.has("shuffles") for part, by_epoch in parts)
    known = [f"seed {run.pass_.seed}"] * is_seeded
    known += [f"epoch {run.pass_.number}"] * any(by_epoch for _, by_epoch in parts)
    known += [f"a start at step {run.start.steps_before + run.start.position}"] * bool(parts)
    data = digest([outline(part, fixed=True) for part, _ in parts])
    return ", ".join([*known, f"rows and options with the digest {data}"])


def checked(batches: Iterator[T], run: Run, distributed: Distributed) -> Iterator[T]:
    """`batches`, compared with the next rank's at the third, and then ever more rarely."""
    group = _group(distributed) if run.shard.ranks > 1 else None
    return batches if group is None else _checked(batches, _Notes(run, group))


def _checked(batches: Iterator[T], notes: "_Notes") -> Generator[T, None, None]:
    is_exiting = sys.is_finalizing  # by then this module's names may be gone
    try:
        notes.begin()
        for steps, batch in enumerate(batches, 1):
            if steps == _PEEK + 1:
                notes.pass_second_step()
            if steps > _PEEK and (steps <= 8 or steps.bit_count() == 1):
                notes.compare()
            yield batch
            del batch
        notes.pass_second_step()
    finally:
        if not is_exiting():
            notes.end()
            if isinstance(batches, Generator):
                batches.close()


class _Notes:
    """What one iteration tells the other ranks."""

    def __init__(self, run: Run, group: Any) -> None:
        self._prefix = f"datapipes_ext/{digest(dist.get_process_group_ranks(group))}"
        self._rank, self._other = run.shard.rank, (run.shard.rank + 1) % run.shard.ranks
        self._own: list[Any] = [_identity(run), False]
        self._store = compat.default_store()

    def _key(self, rank: int, name: str = "open") -> str:
        return f"{self._prefix}/{rank}/{name}"

    def _ask(self, method: str, *arguments: Any) -> Any:
        try:
            return self._store and getattr(self._store, method)(*arguments)
        except (RuntimeError, ValueError):  # the rank that kept the store has finished
            self._store = None
            return None

    def _publish(self) -> None:
        self._ask("set", self._key(self._rank), json.dumps(_open[self._prefix]))

    def begin(self) -> None:
        _open[self._prefix].append(self._own)
        self._publish()

    def pass_second_step(self) -> None:
        self._own[1] = True
        self._ask("set", self._key(self._rank, self._own[0]), "")
        self._publish()

    def end(self) -> None:
        _open[self._prefix] = [each for each in _open[self._prefix] if each is not self._own]
        self._publish()

    def _knows(self, rank: int, its_open: list[list[Any]], identity: str) -> bool:
        is_open = any(identity == other for other, _ in its_open)
        return is_open or self._ask("check", [self._key(rank, identity)]) is not False

    def compare(self) -> None:
        if not self._ask("check", [self._key(self._other)]):
            return
        theirs, own = json.loads(self._ask("get", self._key(self._other)) or "[]"), self._own[0]
        if self._knows(self._other, theirs, own):
            return
        for identity, is_past in theirs:
            if is_past and not self._knows(self._rank, _open[self._prefix], identity):
                raise RuntimeError(
                    f"Ranks {self._rank} and {self._other} are sharing out different orders of the "
                    f"rows, so some would be lost and others repeated: one has {own}, and the "
                    f"other {identity}. Give every rank all of the data and the same seeds, and "
                    "load any state on all of them. Each new iteration is the next epoch, even a "
                    "look at one batch, so call set_epoch after one. If a rank is meant to read "
                    "alone, or to read all of its own data, pass distributed=False."
                )

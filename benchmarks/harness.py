"""Timing several ways of doing one job, interleaved, after checking that they agree."""

import dataclasses
import gc
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

ROUNDS = 9
SECONDS_PER_ROUND = 0.02


@dataclasses.dataclass
class Peer:
    name: str
    run: Callable[[], Any]
    target: float | None = None  # the least ratio of its time to ours
    agrees: bool = True  # false for a floor, such as copying the output


@dataclasses.dataclass
class Case:
    name: str
    ours: Callable[[], Any]
    peers: list[Peer | None]  # None for a peer that is not installed
    view: Callable[[Any], Any] = lambda result: result  # the part of a result to compare
    rounds: int = ROUNDS


@dataclasses.dataclass
class Result:
    case: str
    peer: str
    ours: float
    theirs: float
    ratio: float
    target: float | None

    def row(self):
        missed = self.target is not None and self.ratio < self.target
        target = "" if self.target is None else f"{self.target:.3g}x{', missed' * missed}"
        cells = self.case, duration(self.ours), self.peer, duration(self.theirs)
        return f"| {' | '.join(cells)} | {self.ratio:.2f}x | {target} |"


@dataclasses.dataclass
class Figure:
    """A measurement that is not a race against a peer."""

    name: str
    value: str
    target: str
    met: bool

    def row(self):
        return f"| {self.name} | {self.value} | | | | {self.target}{', missed' * (not self.met)} |"


HEADER = "| Work | Ours | Peer | Theirs | Ratio | Target |\n|---|--:|---|--:|--:|---|"


def duration(seconds):
    for unit, scale in (("s", 1), ("ms", 1e3), ("µs", 1e6)):
        if seconds * scale >= 1:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds * 1e9:.0f} ns"


def optional(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        print(f"({module} is not installed, so it is skipped)")
        return None


def seconds_per_call(run, calls):
    start = time.perf_counter()
    for _ in range(calls):
        run()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def measure(case):
    peers = [peer for peer in case.peers if peer]
    expected = case.view(case.ours())
    for peer in peers:
        result = peer.run()
        if peer.agrees:
            torch.testing.assert_close(case.view(result), expected, rtol=0, atol=0)
    runs = [case.ours, *(peer.run for peer in peers)]
    calls = [max(1, int(SECONDS_PER_ROUND / seconds_per_call(run, 1))) for run in runs]
    gc.collect()
    gc.freeze()  # or collections would mostly time a walk over the inputs
    rounds = [list(map(seconds_per_call, runs, calls)) for _ in range(case.rounds)]
    gc.unfreeze()
    ours, *others = zip(*rounds, strict=True)
    for peer, theirs in zip(peers, others, strict=True):
        ratio = statistics.median(t / o for t, o in zip(theirs, ours, strict=True))
        times = statistics.median(ours), statistics.median(theirs)
        yield Result(case.name, peer.name, *times, ratio, peer.target)

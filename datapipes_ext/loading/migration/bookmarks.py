"""Bookmarks, by which format 2 went on from the states of datasets, as restart points."""

from collections.abc import Mapping
from typing import Any

from ..model.restarts import Position
from ..model.step import Share, Step
from ..packing.pooled import PooledPacking
from ..sources.iterables import Iterable
from ..steps.batches import EvenBatches
from ..steps.cycles import Cycle
from ..steps.filters import ShardingFilter
from ..steps.headers import Header
from ..steps.mixes import Mix
from .replaying import Seeded


def restart_of(state: Mapping[str, Any], stream: Step, limits: int) -> dict[str, Any] | None:
    """The "restart" of the new state. So many `limits` have been taken off the end of `stream`."""
    notes = state.get("notes", {})
    if "reader" not in notes:
        return None
    marks, upcoming = [notes.get("bookmark", {})] * state["num_workers"], 0
    if snapshot := marks[0].get("_snapshot"):  # of torchdata's loader, which ran the workers
        workers = (snapshot["_worker_snapshots"][f"worker_{n}"] for n in range(len(marks)))
        marks = [(own["dataset_state"] or {}).get("bookmark", {}) for own in workers]
        upcoming = (snapshot["_last_yielded_worker_id"] + 1) % len(marks)
    points = []
    for mark in marks:
        steps = mark.get("steps", 0)
        for _ in range(limits):
            mark = mark.get("source", {})
        point = {"input": {"steps": steps, "input": _position(stream.source, mark)}}
        points.append({"given": steps, "at": steps, "point": point})
    return {"rank": notes["reader"][0], "next": upcoming, "first_rows": {}, "workers": points}


def _position(step: Step, mark: Mapping[str, Any] | None) -> Position:
    if not mark:
        return {}
    match step:
        case Iterable():
            return {"ended": True} if mark.get("ended") else {"state": mark.get("dataset")}
        case Share():
            return {"items": mark["items"]}
        case Seeded():
            return {"steps": mark["moved"], "input": _position(step.source, mark)}
        case EvenBatches():
            return {"input": _position(step.source, mark)}
        case ShardingFilter() | Cycle() | Header():
            own = {name: mark[name] for name in ("seen", "cycles", "items") if name in mark}
            return own | {"input": _position(step.source, mark.get("source"))}
        case PooledPacking():
            own = {name: mark[name] for name in ("first", "pool", "given", "waiting")}
            return own | {"input": _position(step.source, mark["place"])}
        case Mix():
            own = {"turns": mark.get("turns", 0)}
            for number, (each, saved) in enumerate(zip(step.inputs, mark["dataset"], strict=True)):
                counts = {name: saved[name] for name in ("passes", "has_items", "ended")}
                own[f"input{number}"] = counts | {"input": _position(each, saved["mark"])}
            return own
    return _position(step.source, mark)

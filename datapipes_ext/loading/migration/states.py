"""Checking an old state, and turning it into one of today's format."""

import itertools
from collections.abc import Mapping
from typing import Any

from ..model.step import Step
from ..sources.fingerprints import digest
from ..sources.iterables import Iterable
from ..steps.batches import Batch
from ..steps.filters import Filter, ShardingFilter
from ..steps.headers import Header
from ..steps.maps import Map
from . import replaying, seeking, signatures
from .bookmarks import restart_of
from .legs import Context, Leg


def upgrade(state: Mapping[str, Any], step: Step, *, by_loader: bool) -> dict[str, Any]:
    """The entries in which the state of format 3 differs from that of a new loader for `step`."""
    if "position" not in state and not by_loader and (dataset := _stateful_dataset(step)):
        dataset.data.load_state_dict(state)  # such a pipe used to give this as its own state
        return {}
    if state.get("version") not in (1, 2):
        raise ValueError(
            "Expected a state in format 1, 2 or 3, as state_dict() gives; got format "
            f"{state.get('version')}. If it is from a later release, upgrade datapipes_ext."
        )
    ranks = state.get("world_size", state.get("shards", 1))
    readers = Leg(ranks, state.get("num_workers", 1), state.get("even", True))
    legs = [Leg(*leg) for leg in state.get("legs", ())]
    legs += [readers._replace(position=state["position"] * ranks)] * bool(state["position"])
    signatures.check(state, step, data=bool(legs))
    new = {name: state[name] for name in ("epoch", "seed") if name in state}
    if not legs:
        return new
    source, taken_off = _without_last_steps(step)
    format_1 = state.get("format_1", True)
    frozen = {
        "pipeline": _digest(source),
        "legs": [*map(list, legs)],
        "format_1": format_1,
        "indexed": signatures.seeks(source, format_1),
        "taken_off": taken_off,
        "notes": {key: own for key, own in state.get("notes", {}).items() if key != "bookmark"},
    }
    if frozen["indexed"]:
        steps = sum(leg.position // leg.ranks for leg in legs)
        return new | {"frozen": frozen, "steps_before": steps}
    return new | {
        "frozen": frozen,
        "position": state["position"],
        "world_size": ranks,
        "num_workers": readers.workers,
        **({} if format_1 else {"even": readers.even}),
        "restart": restart_of(state, rebuilt(source, frozen), signatures.limits_in(state)),
    }


def is_indexed(step: Step, frozen: Any) -> bool:
    """Whether `step` is indexed in an epoch whose state has this under "frozen"."""
    return step.indexed if frozen is None else bool(frozen["indexed"])


def rebuilt(step: Step, frozen: Any) -> Step:
    """What is left of the epoch. `step` is the pipe without the last steps, which a loader runs."""
    if _digest(step) != frozen["pipeline"]:
        raise ValueError(
            "An earlier release began this state's epoch, so its batch sizes cannot change until "
            'the epoch ends. Restore them, or start a whole epoch with set_epoch(state["epoch"]).'
        )
    legs, format_1 = tuple(Leg(*leg) for leg in frozen["legs"]), frozen["format_1"]
    context = Context(legs[-1], format_1, signatures.seed_numbers(step))
    if frozen["indexed"]:
        return seeking.Rest(step, context.after(legs))
    for limit in frozen["taken_off"]:
        step = ShardingFilter(step) if limit is None else Header(step, limit)
    return replaying.Checked(replaying.stream_of(step, context), context, frozen["notes"])


def _digest(step: Step) -> str:
    return digest(signatures.signature(step, 2))


def _without_last_steps(step: Step) -> tuple[Step, list[int | None]]:
    """The pipe as a loader hands it to `rebuilt`, and what that lacks of the old sharing out.

    That is each `sharding_filter`, as None, and the limit of each `header` before one.
    """
    steps: list[int | None] = []
    while isinstance(step, Map | Header) or (isinstance(step, ShardingFilter) and step.indexed):
        if not isinstance(step, Map):
            steps.append(step.limit if isinstance(step, Header) else None)
        step = step.source
    return step, [*itertools.dropwhile(lambda limit: limit is not None, steps)][::-1]


def _stateful_dataset(step: Step) -> Iterable | None:
    while isinstance(step, Map | Filter | Batch):
        step = step.source
    return step if isinstance(step, Iterable) and step.has_state else None

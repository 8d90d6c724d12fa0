"""States of earlier formats. Nothing else knows that there were any."""

from collections.abc import Mapping
from typing import Any

from ..model.step import Step


def upgrade(state: Mapping[str, Any], step: Step) -> dict[str, Any]:
    """The entries in which the state of format 3 differs from that of a new loader for `step`."""
    raise ValueError(f"Expected a state in format 1, 2 or 3; got format {state.get('version')}.")


def rebuilt(step: Step, frozen: Any) -> Step:
    """`step`, with the old orders that a state names under "frozen"."""
    raise NotImplementedError

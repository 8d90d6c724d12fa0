"""Restart points, from which a stream goes on without being read from its start.

As a stream is read, each step keeps its *position* up to date. That is a dict of plain values,
with the positions of its inputs inside it. A value that is slow to get, such as the state of a
dataset, is a function. A step that is given such a position back goes on from there.

A step that holds rows says so under the key "holds". A moment when none does is a restart point.
"""

from typing import Any, TypeAlias

Position: TypeAlias = dict[str, Any]


class HoldsRows(Exception):
    """This moment is no restart point."""


def snapshot(position: Any) -> Any:
    """A copy of a position as it is now, in plain values. It raises `HoldsRows` if it cannot."""
    if callable(position):
        return position()
    if type(position) is not dict:
        return position
    if position.get("holds"):
        raise HoldsRows
    return {key: snapshot(value) for key, value in position.items()}


def restart_point(position: Position) -> Position | None:
    try:
        return snapshot(position)  # type: ignore[no-any-return]
    except HoldsRows:
        return None


def of_input(position: Position, key: Any = "") -> Position:
    """The position of one of a step's inputs."""
    return position.setdefault(f"input{key}", {})  # type: ignore[no-any-return]

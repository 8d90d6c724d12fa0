"""The one walk over containers, with paths for errors."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from ..errors import spell
from .kinds import walker_of


class _Cycle(Exception):
    def __init__(self) -> None:
        self.keys: list[Any] = []


_WALKING = object()
_INERT = frozenset({int, float, bool, str, bytes, type(None)})


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild `tree` with `function` applied to each leaf but plain numbers and text.

    An object that occurs twice is visited once, and is one object in the result too.
    """
    try:
        return _map(function, [tree], None, {})[0]
    except _Cycle as cycle:
        raise ValueError(
            f"{spell(*reversed(cycle.keys))} is a container that contains itself, "
            "so it cannot be rebuilt. Remove that reference."
        ) from None


def _map(
    function: Callable[[Any], Any],
    nodes: Iterable[Any],
    parent: Any,
    results: dict[int, Any],
) -> list[Any]:
    mapped: list[Any] = []
    try:
        for node in nodes:
            cls: type = type(node)
            if cls in _INERT:
                mapped.append(node)
                continue
            identity = id(node)
            if identity in results:
                result = results[identity][0]
                if result is _WALKING:
                    raise _Cycle
            else:
                if cls is Tensor or (walker := walker_of(cls)) is None:
                    result = function(node)
                else:
                    results[identity] = _WALKING, node
                    result = walker.rebuild(
                        node, _map(function, walker.children(node), node, results)
                    )
                results[identity] = result, node  # holding the node keeps its id from reuse
            mapped.append(result)
    except _Cycle as cycle:
        if parent is not None:
            cycle.keys.append(_key_at(parent, len(mapped)))
        raise
    return mapped


def _key_at(node: Any, position: int) -> Any:
    cls: type = type(node)
    walker = walker_of(cls)
    return list(walker.keys(node))[position] if walker and walker.keys else position


def leaves(tree: Any, containers: list[Any] | None = None) -> list[Any]:
    """The distinct leaves that `map_leaves` would visit. The rest is added to `containers`."""
    found: list[Any] = []
    seen: dict[int, Any] = {}
    pending = [tree]
    for node in pending:
        cls: type = type(node)
        if cls not in _INERT and id(node) not in seen:
            seen[id(node)] = node
            walker = None if cls is Tensor else walker_of(cls)
            if walker is None:
                found.append(node)
            else:
                pending.extend(walker.children(node))
                if containers is not None:
                    containers.append(node)
    return found

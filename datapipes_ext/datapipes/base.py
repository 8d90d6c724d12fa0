"""What all of our datapipes share."""

from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from torch.utils.data import MapDataPipe

T = TypeVar("T")


class Hidden(Generic[T]):
    """Holds data where torch's graph traversal, which pickles every collection, does not look."""

    def __init__(self, value: T) -> None:
        self.value = value


class Transient(Hidden[T | None]):
    """Holds threads, locks and iterators, which stay behind when a pipe is pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None,)


def known_length(pipe: Any) -> int | None:
    try:
        return len(pipe)
    except (TypeError, NotImplementedError):
        return None


def read_in_order(pipe: MapDataPipe[T]) -> Iterator[T]:
    """Iterate a map-style pipe. Python's own way would take any `IndexError` for the end."""
    count = known_length(pipe)
    if count is None:
        return _read_until_index_error(pipe)
    return (pipe[index] for index in range(count))


def _read_until_index_error(pipe: MapDataPipe[T]) -> Iterator[T]:
    index = 0
    while True:
        try:
            item = pipe[index]
        except IndexError:
            return
        yield item
        index += 1


def share_state(pipe: Any, source: Any) -> None:
    """Give `pipe` the state methods that `source` has, and only those, as loaders test for them."""
    for name in ("state_dict", "load_state_dict", "set_epoch"):
        if hasattr(source, name):
            setattr(pipe, name, getattr(source, name))

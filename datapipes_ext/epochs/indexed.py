"""What stands behind each of our map-style pipes: rows by index."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..collate.inputs.forms import Samples
from ..device import lookahead
from ..device.target import Target
from ..device.transfer import move_batch
from . import fingerprints
from .reading import Link, name_of
from .sources import known_length


def read_row(source: Any, index: Any) -> Any:
    """Read at a valid index, where an `IndexError` is a fault and must not pass for the end."""
    try:
        return source[index]
    except IndexError as error:
        raise _fault(source, index, error) from error


def _fault(source: Any, index: Any, error: IndexError) -> RuntimeError:
    name = repr(source) if isinstance(source, Link) else type(source).__name__
    return RuntimeError(f"{name} raised IndexError for its own row {index}: {error}")


def read_in_order(source: Any) -> Iterator[Any]:
    """Iterate rows by index. Python's own way would take any `IndexError` for the end."""
    count = known_length(source)
    if count is not None:
        return (read_row(source, index) for index in range(count))
    return _read_until_index_error(source)


def _read_until_index_error(source: Any) -> Iterator[Any]:
    for index in itertools.count():
        try:
            item = source[index]
        except IndexError:
            return
        yield item


def _is_position(index: Any) -> bool:
    return hasattr(index, "__index__") and not getattr(index, "ndim", None)


def _within(index: Any, count: int) -> int:
    index = operator.index(index)
    if not -count <= index < count:
        raise IndexError(f"Index {index} is out of range for {count} rows.")
    return int(index % count)


class Indexed(Link):
    """Rows by index. Only an index that is out of range raises `IndexError`."""

    def __len__(self) -> int:
        return len(self.inputs[0])

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return read_in_order(self)

    def get_all(self, indices: Sequence[Any]) -> list[Any]:
        return [self[index] for index in indices]

    def take(self, indices: Sequence[int]) -> list[Any]:
        """The rows at indices that are known to be in range."""
        return [read_row(self, index) for index in indices]

    @property
    def dataset(self) -> Any:
        """What a planner is to read: the user's own dataset, if no step follows it."""
        return self


class Wrapped(Indexed):
    """A dataset or sequence of the user's."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.runs_user_code = type(data) not in (list, tuple, range)

    def signature(self, version: int) -> str:
        return f"pipe(length={known_length(self.data)})"

    def fingerprint(self) -> str:
        return self._fingerprint

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprints.of_data(self.data)

    def announce(self, epoch: int) -> None:
        if hasattr(self.data, "set_epoch"):
            self.data.set_epoch(epoch)

    @property
    def dataset(self) -> Any:
        return self.data

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> Any:
        data = self.data
        if type(data) is list or not (hasattr(data, "__len__") and _is_position(index)):
            return data[index]
        # Torch's pipes find the end by IndexError, which not every dataset raises.
        return read_row(data, _within(index, len(data)))

    def take(self, indices: Sequence[int]) -> list[Any]:
        data, rows = self.data, []
        try:
            for index in indices:
                rows.append(data[index])
        except IndexError as error:
            raise _fault(data, index, error) from error
        return rows

    def __repr__(self) -> str:
        count = known_length(self.data)
        rows = "" if count is None else f" of {count:,} rows"
        return f"as_datapipe({type(self.data).__name__}{rows})"


class Mapped(Indexed):
    def __init__(
        self,
        source: Indexed,
        function: Callable[[Any], Any],
        label: str = "",
        *,
        runs_user_code: bool = True,
    ) -> None:
        self.inputs, self.function, self.runs_user_code = (source,), function, runs_user_code
        self.label = label or f"map({name_of(function)})"

    def __getitem__(self, index: Any) -> Any:
        row = self.inputs[0][index]
        try:
            return self.function(row)
        except IndexError as error:
            raise _fault(self, index, error) from error

    def __iter__(self) -> Iterator[Any]:
        function = self.function
        for index, row in enumerate(self.inputs[0]):
            try:
                yield function(row)
            except IndexError as error:
                raise _fault(self, index, error) from error

    def take(self, indices: Sequence[int]) -> list[Any]:
        function, source, results = self.function, self.inputs[0].dataset, []
        try:
            for index in indices:
                results.append(function(source[index]))
        except IndexError as error:
            raise _fault(self, index, error) from error
        return results

    def __repr__(self) -> str:
        return f"{self.inputs[0]!r}.{self.label}"


class Moved(Indexed):
    seeds_its_source = True

    def __init__(self, source: Indexed, target: Target, prefetch: int) -> None:
        self.inputs, self.target, self.prefetch = (source,), target, prefetch

    def __getitem__(self, index: Any) -> Any:
        return move_batch(self.inputs[0][index], self.target)

    def __iter__(self) -> Iterator[Any]:
        return lookahead.move_batches(iter(self.inputs[0]), self.target, self.prefetch)

    def __repr__(self) -> str:
        return f'{self.inputs[0]!r}.to_device("{self.target.device}")'


class Batched(Indexed):
    def __init__(self, source: Indexed, batch_size: int, drop_last: bool) -> None:
        self.inputs, self.batch_size, self.drop_last = (source,), batch_size, drop_last

    def signature(self, version: int) -> str:
        return f"pipe(batch_size={self.batch_size}, drop_last={self.drop_last})"

    def __len__(self) -> int:
        whole, rest = divmod(len(self.inputs[0]), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def __getitem__(self, index: Any) -> Any:
        source, size = self.inputs[0], self.batch_size
        if known_length(source) is not None:
            start = _within(index, len(self)) * size
            return Samples(source.take(range(start, min(start + size, len(source)))))
        batch = Samples()
        with contextlib.suppress(IndexError):  # nothing else shows where such a source ends
            batch.extend(source[row] for row in range(index * size, (index + 1) * size))
        if len(batch) < (size if self.drop_last else 1):
            raise IndexError(f"Batch {index} is past the end.")
        return batch

    def __repr__(self) -> str:
        return f"{self.inputs[0]!r}.batch({self.batch_size}{', drop_last=True' * self.drop_last})"


class Zipped(Indexed):
    def __init__(self, sources: Sequence[Indexed]) -> None:
        self.inputs = tuple(sources)

    def __len__(self) -> int:
        return min(map(len, self.inputs))

    def __getitem__(self, index: Any) -> Any:
        index = _within(index, len(self)) if _is_position(index) else index
        return tuple([source[index] for source in self.inputs])

    def __repr__(self) -> str:
        return f"{self.inputs[0]!r}.zip({', '.join(map(repr, self.inputs[1:]))})"


class Joined(Indexed):
    def __init__(self, sources: Sequence[Indexed]) -> None:
        self.inputs = tuple(sources)

    def __len__(self) -> int:
        return sum(map(len, self.inputs))

    def __getitem__(self, index: Any) -> Any:
        index = _within(index, len(self))
        for source in self.inputs:
            if index < len(source):
                break
            index -= len(source)
        return source[index]

    def __repr__(self) -> str:
        return f"{self.inputs[0]!r}.concat({', '.join(map(repr, self.inputs[1:]))})"

"""`Dataset`: a table, a sequence or a map-style dataset, as a source."""

import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ...checks import known_length
from ...collate.inputs.forms import Samples
from ...tables.base import store_of
from ..model.index import Index, RowNumbers
from ..model.notes import note_rows
from ..model.orders import Order
from ..model.ranges import ENDLESS, Items, as_array, as_ints
from ..model.restarts import Position
from ..model.step import Pass, Reader, Step, gathered
from . import fingerprints

if TYPE_CHECKING:
    from ...tables.store import Store

_TABLE_ROWS_AT_ONCE = 256


class Dataset(Order):
    """Without a length it is a stream, which ends at the first `IndexError`."""

    name = "dataset"

    def __init__(self, data: Any) -> None:
        super().__init__()
        self.data, self.store = data, store_of(data)
        self.indexed = self.shards = known_length(data) is not None
        self.runs_user_code = self.store is None and type(data) not in (list, tuple, range)
        self._warns = self.store is not None and self.store.is_sample

    @functools.cached_property
    def _digest(self) -> str:
        return fingerprints.of_data(self.data)

    def options(self) -> dict[str, Any]:
        view = {} if self.store is None else {"view": self.store.signature}
        return {"rows": known_length(self.data), **view, "data": self._digest}

    def announce(self, number: int) -> None:
        if hasattr(self.data, "set_epoch"):
            self.data.set_epoch(number)

    def note_pass(self, number: int) -> None:
        if number and self._warns:
            self._warns = False
            warn_of_fixed_rows()

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        return _Rows(self, pass_.number)

    def __len__(self) -> int:
        return len(self.data)

    def get(self, item: Any) -> Any:
        data = self.data
        if type(data) is list or not (self.indexed and is_position(item)):
            return data[item]
        # Torch's pipes find the end by IndexError, which not every dataset raises.
        item = within(item, len(data))
        try:
            return data[item]
        except IndexError as error:
            raise own_fault(self, item, error) from error

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        return rows_until_end(self.data.__getitem__, position)

    def __repr__(self) -> str:
        count = known_length(self.data)
        if self.store is not None:
            return f"Table({count:,} rows)"
        rows = "" if count is None else f" of {count:,} rows"
        return f"as_datapipe({type(self.data).__name__}{rows})"


class _Rows(Index):
    def __init__(self, step: Dataset, number: int) -> None:
        self._step, self._number = step, number
        self.size = len(step) if step.indexed else ENDLESS

    def read(self, items: Items, part: str = "") -> Iterator[Any]:
        store = self._step.store
        if store is None:
            return self._read_each(items)
        self._step.note_pass(self._number)
        rows, size = as_array(items), _TABLE_ROWS_AT_ONCE
        batches = (store.defer(rows[start : start + size]) for start in range(0, len(rows), size))
        return map(dict, itertools.chain.from_iterable(batches))

    def _read_each(self, items: Items) -> Iterator[Any]:
        data = self._step.data
        try:
            for item in as_ints(items):
                yield data[item]
        except IndexError as error:
            raise own_fault(self._step, item, error) from error
        except Exception as error:
            note_rows(error, self.rows(item, ""))
            raise

    def gather(self, items: Items, counts: list[int], parts: Mapping[int, str]) -> Iterator[Any]:
        store, data = self._step.store, self._step.data
        bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
        if store is not None:
            self._step.note_pass(self._number)
            rows = as_array(items)
            return (store.defer(rows[start:stop]) for start, stop in bounds)
        if callable(getattr(type(data), "__getitems__", None)):
            batches = (data.__getitems__([*as_ints(items[start:stop])]) for start, stop in bounds)
            return (Samples(batch) if type(batch) is list else gathered(batch) for batch in batches)
        return super().gather(items, counts, parts)

    def rows(self, item: int, part: str) -> RowNumbers:
        yield self._step, [item]


class Positions(Dataset):
    """The numbers of a dataset's rows, which a state knows by that dataset."""

    def __init__(self, data: Any) -> None:
        super().__init__(range(len(data)))
        self.of = Dataset(data)

    def options(self) -> dict[str, Any]:
        return self.of.options()

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        return _Numbers(self, pass_.number)


class _Numbers(_Rows):
    def read(self, items: Items, part: str = "") -> Iterator[Any]:
        return iter(as_ints(items))


def warn_of_fixed_rows() -> None:
    warnings.warn(
        "A mix of a list of tables or datasets has the same rows in every epoch, so with "
        'stop="first" the other rows are never read. To draw on all of them, use '
        'sample_batches(weights=...), or name the sources, as in mix({"a": first, "b": second}).',
        stacklevel=2,
    )


def rows_until_end(get: Callable[[int], Any], position: Position) -> Iterator[Any]:
    for item in itertools.count(position.get("items", 0)):
        try:
            row = get(item)
        except IndexError:
            return
        position["items"] = item + 1
        yield row


def is_position(index: Any) -> bool:
    return hasattr(index, "__index__") and not getattr(index, "ndim", None)


def within(index: Any, count: int) -> int:
    index = operator.index(index)
    if not -count <= index < count:
        raise IndexError(f"Index {index} is out of range for {count} rows.")
    return int(index % count)


def own_fault(step: Step, item: Any, error: IndexError) -> RuntimeError:
    """At a valid index an `IndexError` is a fault, and must not pass for the end of the rows."""
    return RuntimeError(f"{step!r} raised IndexError for its own row {item}: {error}")


def store_behind(step: Step) -> "Store | None":
    """The rows of a table, if no step follows it."""
    return step.store if isinstance(step, Dataset) else None


def rows_in_order(step: Step) -> Iterator[Any]:
    """All rows of a map-style pipe, as a planner reads them to measure them."""
    index = step.index(Reader.alone(step).pass_)
    return index.read(range(index.size))

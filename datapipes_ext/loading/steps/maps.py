"""Steps that give an item for each item: `map`, `map_rows` and `to_device`."""

import functools
import warnings
from collections.abc import Callable, Iterator, MutableSequence
from typing import Any, TypeAlias

from ...collate.inputs.forms import Samples
from ...device.target import Target
from ...device.transfer import move_batch
from ...errors import describe
from ..model.index import Index, ItemForItem, Left, RowNumbers
from ..model.notes import note_rows, spell
from ..model.ranges import Items, as_ints
from ..model.restarts import Position
from ..model.step import Pass, Reader, Step, gathered, name_of
from ..sources.datasets import own_fault

# Gives the rows behind the item with some number. It is called only after an error.
Origin: TypeAlias = Callable[[Any], RowNumbers]


def no_origin(_: Any) -> RowNumbers:
    return iter(())


class Map(Step):
    """`function` of each item.

    Args:
        label: how the step is shown.
        is_ours: the function is one of our stages, which draw no random numbers.
        takes_deferred: the function may be given a `DeferredBatch`.
        map_style: an `IndexError` could pass for the end of the rows, so it is replaced.
    """

    def __init__(
        self,
        source: Step,
        function: Callable[[Any], Any],
        label: str = "",
        *,
        is_ours: bool = False,
        takes_deferred: bool = False,
        map_style: bool = False,
    ) -> None:
        super().__init__(source)
        self.function, self.label = function, label or f"map({name_of(function)})"
        self.runs_user_code, self.map_style = not is_ours, map_style
        self.gathers = source.defers and not takes_deferred
        self.batched, self.drop_last = source.batched, source.drop_last

    def apply(self, item: Any, origin: Origin, number: Any) -> Any:
        try:
            return self.function(gathered(item) if self.gathers else item)
        except Exception as error:
            note_rows(error, origin(number))
            if self.map_style and isinstance(error, IndexError):
                raise own_fault(self, number, error) from error
            raise

    def index(self, pass_: Pass, left: Left = None) -> Index:
        return _Mapped(self, self.source.index(pass_, left))

    def get(self, item: Any) -> Any:
        return self.apply(self.source.get(item), no_origin, item)

    def stream(self, reader: Reader, position: Position) -> Iterator[Any]:
        # Python's map would take a StopIteration from the function for the end of the epoch.
        numbered = enumerate(self.source.read(reader, position))
        return (self.apply(item, no_origin, number) for number, item in numbered)

    def stream_size(self, reader: Reader) -> int | None:
        return self.source.count(reader)

    def __repr__(self) -> str:
        return f"{self.source!r}.{self.label}"


class _Mapped(ItemForItem):
    def __init__(self, step: Map, source: Index) -> None:
        super().__init__(source)
        self._step = step

    def read(self, items: Items, part: str = "") -> Iterator[Any]:
        apply, origin = self._step.apply, functools.partial(self.source.rows, part=part)
        pairs = zip(as_ints(items), self.source.read(items, part), strict=False)
        return (apply(item, origin, number) for number, item in pairs)


class Move(Map):
    """Each batch on a device. Where only maps follow, it reads `prefetch` batches ahead on CUDA."""

    def __init__(self, source: Step, target: Target, prefetch: int) -> None:
        function = functools.partial(move_batch, target=target)
        super().__init__(source, function, f'to_device("{target.device}")', is_ours=True)
        self.target, self.prefetch, self.keeps_items = target, prefetch, True


class MapRows(Map):
    """`function` of each row of each batch. Rows that raise a type in `skip` are left out."""

    def __init__(
        self, source: Step, function: Callable[[Any], Any], skip: tuple[type[Exception], ...]
    ) -> None:
        super().__init__(source, function, f"map_rows({name_of(function)})", takes_deferred=True)
        self.skip = skip

    def apply(self, item: Any, origin: Origin, number: Any) -> Any:
        rows, results = rows_in(item, "map_rows"), Samples()

        def origin_of(row: int) -> RowNumbers:
            found = [(source, [each]) for source, numbers in origin(number) for each in numbers]
            return iter(found[row : row + 1] if len(found) == len(rows) else found)

        for at, row in enumerate(rows):
            try:
                results.append(self.function(row))
            except Exception as error:
                if not isinstance(error, self.skip):
                    note_rows(error, origin_of(at))
                    raise
                if not results and at == len(rows) - 1:
                    lost = RuntimeError(f"{self.label} has left out every row of a batch.")
                    note_rows(lost, origin(number))
                    raise lost from error
                name = spell(origin_of(at)) or f"row {at} of a batch"
                warnings.warn(f"{self.label} left out {name}: {error!r}", stacklevel=2)
        return results


def is_list_of_rows(item: Any) -> bool:
    """Whether it is a list, or the rows of a table, which pass for one unless they are packed."""
    return isinstance(item, MutableSequence) and getattr(item, "packing", None) is None


def rows_in(batch: Any, step: str) -> MutableSequence[Any]:
    if not is_list_of_rows(batch):
        raise TypeError(
            f"{step} needs lists of rows, got {describe(gathered(batch))}. Call it before padding."
        )
    return batch  # type: ignore[no-any-return]

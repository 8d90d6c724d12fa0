"""`IterPipe` and `MapPipe`: datapipes whose steps are real, typed methods."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias, TypedDict, TypeVar, overload

import torch
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe
from torch.utils.data.datapipes import iter as torch_iter

from ..batching.planner import Limits
from ..batching.sizing import Size, Sizing
from ..checks import DeviceLike, check_count
from ..collate.sizes import By
from ..collate.unzipping import Splitter, check_buffer_size
from ..device.target import Target
from ..errors import describe
from ..loading.model.step import Step
from ..loading.steps.batches import Batch
from ..loading.steps.joins import Concat, Zip
from ..loading.steps.maps import MapRows, Move
from ..loading.steps.planned import sample_batches
from ..loading.steps.shuffles import Shuffle, ShuffleBuffer
from ..loading.steps.unzip.by_index import MapColumn, MapUnzip
from ..loading.steps.unzip.in_order import StreamColumn, StreamUnzip
from .columns import ColumnProtocol
from .protocols import IterProtocol, MapProtocol
from .stage_steps import StageSteps
from .stream_steps import StreamSteps, check_function
from .wrappers import is_map_style, mapped, rows_of, step_of

T = TypeVar("T")
U = TypeVar("U")
T_co = TypeVar("T_co", covariant=True)
Skip: TypeAlias = type[Exception] | Sequence[type[Exception]]


class PlanOptions(TypedDict, total=False):
    max_cells: float | None
    by: By
    max_length: Size
    multiple_of: Size
    weights: Any
    within: Any
    shuffle: bool
    seed: int
    drop_last: bool


class IterPipe(  # type: ignore[misc]
    IterProtocol[T_co], StreamSteps[T_co], StageSteps["IterPipe[Any]"], IterDataPipe[T_co]
):
    """An iter-style datapipe, as `as_datapipe`, `sample_batches` and `read_parquet` give.

    >>> pipe = as_datapipe(iter([[1], [2, 3], [4]])).map(sorted).batch(2).pad_nested()
    >>> pipe
    as_datapipe(list_iterator).map(sorted).batch(2).pad_nested()
    >>> [batch.tolist() for batch in pipe]
    [[[1, 0], [2, 3]], [[4]]]

    Each new iteration is the next epoch. Torch's other steps, such as `fork`, work on it too.
    """

    def _then(self, step: Step) -> "IterPipe[Any]":
        return IterPipe(step)

    def _stage(self, stage: Callable[[Any], Any], label: str = "") -> "IterPipe[Any]":
        return IterPipe(mapped(self.step, stage, label))

    @overload  # type: ignore[override]
    def map(self, fn: Callable[[T_co], U]) -> "IterPipe[U]": ...
    @overload
    def map(
        self, fn: Callable[..., Any], input_col: Any, output_col: Any = None
    ) -> "IterPipe[Any]": ...
    def map(
        self, fn: Callable[..., Any], input_col: Any = None, output_col: Any = None
    ) -> "IterPipe[Any]":
        """Apply `fn` to each item or, as in torch, to its `input_col`."""
        if input_col is not None or output_col is not None:
            return as_datapipe(torch_iter.Mapper(self, fn, input_col, output_col))
        return self._stage(check_function("map", fn))

    def batch(self, batch_size: int, drop_last: bool = False) -> "IterPipe[list[T_co]]":  # type: ignore[override]
        """Put items in lists of `batch_size`. With `drop_last`, leave out one that is not full."""
        size = check_count("batch_size", batch_size, 1)
        return IterPipe(Batch(self.step, size, bool(drop_last)))

    def map_rows(self, function: Callable[[Any], U], *, skip: Skip = ()) -> "IterPipe[list[U]]":
        """On a pipe of batches, call `function` on each row, and give a list of the results.

        >>> list(as_datapipe(["1", "2", "3"]).sample_batches(2).map_rows(int))
        [[1, 2], [3]]

        A row that raises one of the types in `skip` is left out, with a warning that names it. A
        batch that loses every row raises. The pipe keeps its length, and resumes as it did.
        """
        return IterPipe(_map_rows(self.step, function, skip))

    def shuffle(self, *, buffer_size: int = 10000, unbatch_level: int = 0) -> "IterPipe[T_co]":
        """Shuffle within a buffer of `buffer_size` items, after any `unbatch`."""
        source = self.unbatch(unbatch_level).step if unbatch_level else self.step
        return IterPipe(ShuffleBuffer(source, check_count("buffer_size", buffer_size, 1)))

    def zip(self, *others: Iterable[Any]) -> "IterPipe[tuple[Any, ...]]":
        """Pair each item with those of `others`, until the shortest ends."""
        return IterPipe(Zip(self.step, *map(step_of, others)))

    def concat(self, *others: Iterable[U]) -> "IterPipe[T_co | U]":
        """Give these items, and then those of `others`."""
        return IterPipe(Concat(self.step, *map(step_of, others)))

    def to_device(
        self,
        device: DeviceLike,
        dtype: torch.dtype | None = None,
        *,
        prefetch: int = 2,
        **to_kwargs: Any,
    ) -> "IterPipe[T_co]":
        """Move each batch, as `to_device` does. On CUDA the next `prefetch` are kept in flight."""
        options = Target(device, dtype, to_kwargs), check_count("prefetch", prefetch)
        return IterPipe(Move(self.step, *options))

    def unzip(
        self,
        sequence_length: int | None = None,
        buffer_size: int = 1000,
        columns_to_skip: Sequence[Any] | None = None,
        *,
        keys: Sequence[Any] | None = None,
    ) -> list["IterPipe[Any]"]:
        """Split rows into a pipe for each kept column. They share one evaluation of each row.

        `buffer_size` is how many rows one column may run ahead of another, or -1 for any number.
        The other options are those of `datapipes_ext.unzip`.
        """
        splitter = Splitter(sequence_length, columns_to_skip, keys)
        unzip = StreamUnzip(splitter, check_buffer_size(buffer_size))
        return [_ColumnPipe(StreamColumn(self.step, unzip, column)) for column in unzip.columns]


class _ColumnPipe(ColumnProtocol, IterPipe[Any]):  # type: ignore[misc]
    """One column of `IterPipe.unzip`."""


class MapPipe(MapProtocol[T_co], StreamSteps[T_co], StageSteps["MapPipe[Any]"], MapDataPipe[T_co]):
    """A map-style datapipe, as `as_datapipe` gives for a dataset or a sequence.

    >>> pipe = as_datapipe([[1], [2, 3], [4]]).batch(2).pad_nested()
    >>> len(pipe), pipe[1].tolist()
    (2, [[4]])

    Steps that have no item by index, such as `filter` and `shuffle`, give an `IterPipe`.
    """

    def _then(self, step: Step) -> IterPipe[Any]:
        return IterPipe(step)

    def _stage(self, stage: Callable[[Any], Any], label: str = "") -> "MapPipe[Any]":
        return MapPipe(mapped(self.step, stage, label, map_style=True))

    def map(self, fn: Callable[[T_co], U]) -> "MapPipe[U]":  # type: ignore[override]
        """Apply `fn` to each item, as it is read."""
        return self._stage(check_function("map", fn))

    def batch(self, batch_size: int, drop_last: bool = False) -> "MapPipe[list[T_co]]":  # type: ignore[override]
        """Put items in lists of `batch_size`. With `drop_last`, leave out one that is not full."""
        size = check_count("batch_size", batch_size, 1)
        return MapPipe(Batch(self.step, size, bool(drop_last)))

    def map_rows(self, function: Callable[[Any], U], *, skip: Skip = ()) -> "MapPipe[list[U]]":
        """Call `function` on each row of each batch, as `IterPipe.map_rows` does."""
        return MapPipe(_map_rows(self.step, function, skip))

    def shuffle(self, *, indices: Sequence[Any] | None = None) -> IterPipe[T_co]:
        """Give all items, or those at `indices`, in a new random order in each epoch."""
        return IterPipe(Shuffle(self.step, indices=indices))

    def sample_batches(
        self,
        batch_size: int | None = None,
        *,
        max_cells: float | None = None,
        by: By = None,
        max_length: Size = None,
        multiple_of: Size = None,
        weights: Any = None,
        within: Any = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
    ) -> IterPipe[Any]:
        """Plan each epoch's batches on indices, and fetch each batch with one call.

        A `Table` gives batches of columns; other sources give lists of rows. The options are
        those of `BatchPlanner`.
        """
        sizes = Limits(batch_size, max_cells), Sizing(max_length, multiple_of)
        rows: dict[str, Any] = {"by": by, "weights": weights, "within": within}
        order: dict[str, Any] = {"shuffle": shuffle, "seed": seed, "drop_last": drop_last}
        return IterPipe(sample_batches(self.step, *sizes, **rows, **order))

    def zip(self, *others: Any) -> "MapPipe[tuple[Any, ...]]":
        """Pair each item with those at the same index in `others`, as far as the shortest goes."""
        return MapPipe(Zip(self.step, *map(rows_of, others)))

    def concat(self, *others: Any) -> "MapPipe[Any]":
        """Give these items, and then those of `others`."""
        return MapPipe(Concat(self.step, *map(rows_of, others)))

    def to_device(
        self,
        device: DeviceLike,
        dtype: torch.dtype | None = None,
        *,
        prefetch: int = 2,
        **to_kwargs: Any,
    ) -> "MapPipe[T_co]":
        """Move each batch, as `to_device` does. Iterating on CUDA keeps `prefetch` in flight."""
        options = Target(device, dtype, to_kwargs), check_count("prefetch", prefetch)
        return MapPipe(Move(self.step, *options))

    def unzip(
        self,
        sequence_length: int | None = None,
        columns_to_skip: Sequence[Any] | None = None,
        *,
        keys: Sequence[Any] | None = None,
        buffer_size: int = 1000,
    ) -> list["MapPipe[Any]"]:
        """Split rows into a pipe for each kept column. They share one evaluation of each row.

        Zipped again, they get a fresh one for each read. Read apart, they get one that the row's
        index and the epoch decide. At least `buffer_size` rows are kept for a column that lags, or
        with -1 any number. The other options are those of `datapipes_ext.unzip`.
        """
        splitter = Splitter(sequence_length, columns_to_skip, keys)
        unzip = MapUnzip(self.step, splitter, check_buffer_size(buffer_size))
        return [MapPipe(MapColumn(self.step, unzip, column)) for column in unzip.columns]

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of any `unzip` behind this pipe, and of any dataset with `set_epoch`."""
        self.step.announce(check_count("epoch", epoch))


def _map_rows(source: Step, function: Callable[[Any], Any], skip: Skip) -> Step:
    types = tuple(skip) if isinstance(skip, Sequence) else (skip,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in types):
        raise TypeError(f"skip must be types of exception, such as OSError; got {describe(skip)}.")
    return MapRows(source, check_function("map_rows", function), types)


class _ByIndex(Protocol[T_co]):
    def __getitem__(self, index: int, /) -> T_co: ...


@overload
def as_datapipe(source: IterableDataset[T], *, sharded: bool = False) -> IterPipe[T]: ...
@overload
def as_datapipe(source: _ByIndex[T]) -> MapPipe[T]: ...
@overload
def as_datapipe(source: Iterable[T], *, sharded: bool = False) -> IterPipe[T]: ...
def as_datapipe(source: Any, *, sharded: bool = False) -> Any:
    """Wrap a dataset, a sequence, an iterable or a pipe of torch's, without copying it.

    >>> [batch.tolist() for batch in as_datapipe([[1], [2, 3], [4]]).batch(2).pad_nested()]
    [[[1, 0], [2, 3]], [[4]]]

    What has rows by index gives a `MapPipe`; an `IterableDataset`, a `DataLoader` or any other
    iterable gives an `IterPipe`. An `IndexError` from a valid index becomes a `RuntimeError`, so
    that nothing can take it for the end of the rows.

    Args:
        source: what to wrap.
        sharded: say that an iterable gives each worker and rank its own rows, so that `Loader`
            asks for no ``sharding_filter``. A streaming Hugging Face dataset needs neither.
    """
    if isinstance(source, IterPipe | MapPipe) and not sharded:
        return source
    step = step_of(source, sharded=sharded)
    return MapPipe(step) if is_map_style(source) and not sharded else IterPipe(step)

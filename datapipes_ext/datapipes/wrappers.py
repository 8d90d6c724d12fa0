"""`as_datapipe`: any source of samples as a datapipe."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import Dataset, IterableDataset, IterDataPipe, MapDataPipe

from ..places import describe
from .base import Hidden, read_in_order


class MapSource(MapDataPipe[Any]):
    def __init__(self, source: Any) -> None:
        self.data = Hidden(source)

    def __len__(self) -> int:
        return len(self.data.value)

    def __getitem__(self, index: Any) -> Any:
        source = self.data.value
        if type(source) is list:
            return source[index]
        if (
            not hasattr(source, "__len__")
            or not hasattr(index, "__index__")
            or getattr(index, "ndim", None)
        ):
            return source[index]
        # Torch's batch finds the end by IndexError, which not every dataset raises.
        index, count = operator.index(index), len(source)
        if not -count <= index < count:
            raise IndexError(f"Index {index} is out of range for {count} rows.")
        return read_row(source, index % count)

    def __iter__(self) -> Iterator[Any]:
        return read_in_order(self)


def read_row(source: Any, index: Any) -> Any:
    """Read at a valid index, where an `IndexError` is a fault and must not pass for the end."""
    try:
        return source[index]
    except IndexError as error:
        raise RuntimeError(
            f"{type(source).__name__} raised IndexError for its own row {index}: {error}"
        ) from error


class IterSource(IterDataPipe[Any]):
    def __init__(self, source: Iterable[Any]) -> None:
        self.data = Hidden(source)
        self.started = False

    def __len__(self) -> int:
        return len(self.data.value)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        source = self.data.value
        iterator = iter(source)
        if iterator is source and self.started and not isinstance(source, IterableDataset):
            raise RuntimeError(
                f"This pipe wraps a {type(source).__name__}, which can be read only once. For "
                "more epochs, wrap a list, or an object whose __iter__ starts again."
            )
        self.started = True
        return iterator


def as_datapipe(source: Any) -> Any:
    """Wrap a dataset, a sequence or an iterable, without copying it.

    >>> [batch.tolist() for batch in as_datapipe([[1], [2, 3], [4]]).batch(2).pad_nested()]
    [[[1, 0], [2, 3]], [[4]]]

    What has rows by index gives a map-style pipe; an `IterableDataset`, a `DataLoader` or any
    other iterable gives an iter-style one. An `IndexError` from a valid index becomes a
    `RuntimeError`, since torch's ``batch`` would drop those rows silently.
    """
    if isinstance(source, IterDataPipe):
        return source
    if isinstance(source, IterableDataset):
        return IterSource(source)
    is_table = hasattr(source, "columns") and hasattr(source, "shape")
    if not isinstance(source, Dataset) and (isinstance(source, str | bytes | Mapping) or is_table):
        raise TypeError(
            f"as_datapipe needs rows, got a {type(source).__name__}. For columns or a file, "
            "use Table.from_arrow or Table.from_parquet."
        )
    if isinstance(source, Dataset) or (
        hasattr(source, "__getitem__") and hasattr(source, "__len__")
    ):
        # A pandas Series is read by position, not by its own index.
        return MapSource(source.array if hasattr(source, "iloc") else source)  # type: ignore[union-attr]
    if not isinstance(source, Iterable):
        raise TypeError(f"as_datapipe needs a dataset or an iterable, got {describe(source)}.")
    return IterSource(source)

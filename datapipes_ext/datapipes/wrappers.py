"""Finding the reading, or the rows, behind anything that a user may pass as a source."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.utils.data import DataChunk, Dataset, IterableDataset, IterDataPipe, MapDataPipe
from torch.utils.data.datapipes import iter as torch_iter
from torch.utils.data.datapipes import map as torch_map

from .. import compat
from ..containers.deferred import TakesDeferred
from ..epochs.batches import Batch
from ..epochs.in_order import InOrder
from ..epochs.indexed import Batched, Indexed, Mapped, Wrapped
from ..epochs.reading import Reading
from ..epochs.sources import Stream
from ..epochs.stages import Map
from ..epochs.zipping import Zip
from ..errors import describe
from ..stages import PackNested, PadNested, ToDevice
from .adapter import Adapter, ForeignRows
from .front import IterFront, MapFront


def as_link(source: Any, *, sharded: bool = False) -> Reading | Indexed:
    if sharded or compat.is_hugging_face_stream(source):
        return Stream(source, sharded=True)
    if isinstance(source, IterFront):
        return source.reading
    if isinstance(source, MapFront):
        return source.rows
    if isinstance(source, IterDataPipe | MapDataPipe):
        return _adapted(source)
    if isinstance(source, IterableDataset):
        return Stream(source, sharded=False)
    is_frame = hasattr(source, "columns") and hasattr(source, "shape")
    if not isinstance(source, Dataset) and (isinstance(source, str | bytes | Mapping) or is_frame):
        raise TypeError(
            f"as_datapipe needs rows, got a {type(source).__name__}. For columns or a file, "
            "use Table.from_arrow or Table.from_parquet."
        )
    if isinstance(source, Dataset) or (
        hasattr(source, "__getitem__") and hasattr(source, "__len__")
    ):
        # A pandas Series is read by position, not by its own index.
        return Wrapped(source.array if hasattr(source, "iloc") else source)  # type: ignore[union-attr]
    if not isinstance(source, Iterable):
        raise TypeError(f"as_datapipe needs a dataset or an iterable, got {describe(source)}.")
    return Stream(source, sharded=False)


def as_reading(source: Any) -> Reading:
    """The items of any pipe, dataset or iterable. A map-style one is read in order."""
    link = as_link(source)
    return link if isinstance(link, Reading) else InOrder(link)


def as_rows(source: Any) -> Indexed:
    link = as_link(source)
    if isinstance(link, Reading):
        raise TypeError(f"This needs rows by index, but {link!r} can only be iterated.")
    return link


def _adapted(pipe: Any) -> Reading | Indexed:
    """Torch's own map, batch and zip become ours, which can seek and can even out the ranks."""
    kind = type(pipe)
    if kind in (torch_iter.Mapper, torch_iter.Collator):
        return mapped(as_reading(pipe.datapipe), compat.function_of(pipe))
    if kind is torch_map.Mapper:
        return mapped_rows(as_rows(pipe.datapipe), pipe.fn)
    if kind is torch_iter.Batcher and pipe.wrapper_class is DataChunk:
        return Batch(as_reading(pipe.datapipe), pipe.batch_size, pipe.drop_last)
    if kind is torch_map.Batcher and pipe.wrapper_class is DataChunk:
        return Batched(as_rows(pipe.datapipe), pipe.batch_size, pipe.drop_last)
    if kind is torch_iter.Zipper:
        return Zip([*map(as_reading, pipe.datapipes)])
    return Adapter(pipe) if isinstance(pipe, IterDataPipe) else ForeignRows(pipe)


def _is_our_stage(function: Any) -> bool:
    """Whether it draws no random numbers. A user's subclass may do anything."""
    is_stage = isinstance(function, TakesDeferred | ToDevice)
    return is_stage and type(function).__module__.partition(".")[0] == "datapipes_ext"


def padded_by(source: Reading, function: Any) -> Reading:
    """`source`, planned for the sizes that `function` will pad to, if it is a padding stage."""
    pads = isinstance(function, PadNested | PackNested)
    return source.padded_by(function.size_rule) if pads else source


def mapped(source: Reading, function: Callable[[Any], Any], label: str = "") -> Reading:
    is_ours = _is_our_stage(function)
    return Map(
        padded_by(source, function),
        function,
        label,
        # Such a stage pads the rows of a table as it gathers them.
        takes_deferred=is_ours and not isinstance(function, ToDevice),
        runs_user_code=not is_ours,
    )


def mapped_rows(source: Indexed, function: Callable[[Any], Any], label: str = "") -> Indexed:
    return Mapped(source, function, label, runs_user_code=not _is_our_stage(function))

"""Finding the step behind anything that a user may pass as a source."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.utils.data import DataChunk, Dataset, IterableDataset, IterDataPipe
from torch.utils.data.datapipes import iter as torch_iter
from torch.utils.data.datapipes import map as torch_map

from .. import compat
from ..containers.deferred import TakesDeferred
from ..errors import describe
from ..loading.model.step import Step
from ..loading.sources import datasets, iterables
from ..loading.sources.torch_graphs import OurPipe, TorchGraph
from ..loading.steps.batches import Batch
from ..loading.steps.filters import ShardingFilter
from ..loading.steps.joins import Zip
from ..loading.steps.maps import Map
from ..sequences.joining import JoinSequences
from ..stages import PackNested, PadNested, ToDevice


def is_map_style(source: Any) -> bool:
    """Whether `source` is read by index."""
    if isinstance(source, IterableDataset) or compat.is_hugging_face_stream(source):
        return False
    has_rows = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return isinstance(source, Dataset) or has_rows


def step_of(source: Any, *, sharded: bool = False) -> Step:
    """The items of any pipe, dataset or iterable."""
    if sharded or compat.is_hugging_face_stream(source):
        return iterables.Iterable(source, sharded=True)
    if isinstance(source, OurPipe):
        return source.step
    if (step := _our_version(source)) is not None:
        return step
    if isinstance(source, IterDataPipe):
        return TorchGraph(source)
    is_frame = hasattr(source, "columns") and hasattr(source, "shape")
    if not isinstance(source, Dataset) and (isinstance(source, str | bytes | Mapping) or is_frame):
        raise TypeError(
            f"as_datapipe needs rows, got a {type(source).__name__}. For columns or a file, "
            "use Table.from_arrow or Table.from_parquet."
        )
    if is_map_style(source):
        # A pandas Series is read by position, not by its own index.
        return datasets.Dataset(
            getattr(source, "array", source) if hasattr(source, "iloc") else source
        )
    if not isinstance(source, Iterable):
        raise TypeError(f"as_datapipe needs a dataset or an iterable, got {describe(source)}.")
    return iterables.Iterable(source, sharded=False)


def rows_of(source: Any) -> Step:
    step = step_of(source)
    if not is_map_style(source):
        raise TypeError(f"This needs rows by index, but {step!r} can only be iterated.")
    return step


def _our_version(pipe: Any) -> Step | None:
    """Torch's own map, batch, zip and sharding become ours, which keep a pipe indexed."""
    kind = type(pipe)
    if kind in (torch_iter.Mapper, torch_iter.Collator):
        return mapped(step_of(pipe.datapipe), compat.function_of(pipe))
    if kind is torch_map.Mapper:
        return mapped(step_of(pipe.datapipe), pipe.fn, map_style=True)
    if kind in (torch_iter.Batcher, torch_map.Batcher) and pipe.wrapper_class is DataChunk:
        return Batch(step_of(pipe.datapipe), pipe.batch_size, pipe.drop_last)
    if kind is torch_iter.Zipper:
        return Zip(*map(step_of, pipe.datapipes))
    if kind is torch_iter.ShardingFilter and pipe.num_of_instances == 1:
        return ShardingFilter(step_of(pipe.source_datapipe))
    return None


def _is_our_stage(function: Any) -> bool:
    """Whether it draws no random numbers. A user's subclass may do anything."""
    is_stage = isinstance(function, TakesDeferred | ToDevice)
    return is_stage and type(function).__module__.partition(".")[0] == "datapipes_ext"


def padded_by(source: Step, function: Any) -> Step:
    """`source`, planned for the sizes that `function` will pad to, if it is a padding stage."""
    pads = isinstance(function, PadNested | PackNested)
    return source.padded_by(function.size_rule) if pads else source


def mapped(
    source: Step, function: Callable[[Any], Any], label: str = "", *, map_style: bool = False
) -> Map:
    is_ours, source = _is_our_stage(function), padded_by(source, function)
    if is_ours and isinstance(function, JoinSequences) and type(source) is Batch:
        source = source.with_inputs(source.source)
        source.gathers = False  # it joins a list of packed batches as it gathers them
    # Such a stage pads the rows of a table as it gathers them.
    takes_deferred = is_ours and isinstance(function, TakesDeferred)
    return Map(
        source, function, label, is_ours=is_ours, takes_deferred=takes_deferred, map_style=map_style
    )

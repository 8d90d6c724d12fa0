"""Datapipes that apply a stage to each item, which is a batch."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch.utils.data import IterDataPipe, MapDataPipe

from ..stages import PackNested, PadNested, ToMultiEmbedding
from .base import read_in_order, share_state
from .seekable import SeekableSource


class _Transform:
    stage_type: ClassVar[Callable[..., Callable[[Any], Any]]]

    def __init__(self, source: Any, /, *args: Any, **options: Any) -> None:
        self.upstream = source
        self.stage = type(self).stage_type(*args, **options)

    def __len__(self) -> int:
        return len(self.upstream)


class IterTransform(_Transform, IterDataPipe[Any]):
    def __init__(self, source: Any, /, *args: Any, **options: Any) -> None:
        super().__init__(source, *args, **options)
        share_state(self, source)

    def __iter__(self) -> Iterator[Any]:
        source = self.upstream
        batches = source.deferred_batches() if isinstance(source, SeekableSource) else source
        return (self.stage(batch) for batch in batches)


class MapTransform(_Transform, MapDataPipe[Any]):
    def __getitem__(self, index: Any) -> Any:
        return self.stage(self.upstream[index])

    def __iter__(self) -> Iterator[Any]:
        return read_in_order(self)


class PadNestedIterDataPipe(IterTransform):
    """Pad each batch. The options are those of `datapipes_ext.pad_nested`."""

    stage_type = PadNested


class PadNestedMapDataPipe(MapTransform):
    """Pad each batch. The options are those of `datapipes_ext.pad_nested`."""

    stage_type = PadNested


class PackNestedIterDataPipe(IterTransform):
    """Pack each batch. The options are those of `datapipes_ext.pack_nested`."""

    stage_type = PackNested


class PackNestedMapDataPipe(MapTransform):
    """Pack each batch. The options are those of `datapipes_ext.pack_nested`."""

    stage_type = PackNested


class ToMultiEmbeddingIterDataPipe(IterTransform):
    """Join each batch's vectors. The options are those of `datapipes_ext.to_multi_embedding`."""

    stage_type = ToMultiEmbedding


class ToMultiEmbeddingMapDataPipe(MapTransform):
    """Join each batch's vectors. The options are those of `datapipes_ext.to_multi_embedding`."""

    stage_type = ToMultiEmbedding

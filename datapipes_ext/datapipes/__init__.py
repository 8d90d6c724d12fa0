"""The datapipes. Importing this registers their names; nothing else imports torch's datapipes."""

from .batching import BucketBySizeIterDataPipe, SampleBatchesIterDataPipe
from .device import ToDeviceIterDataPipe, ToDeviceMapDataPipe
from .registry import register
from .transforms import (
    PackNestedIterDataPipe,
    PackNestedMapDataPipe,
    PadNestedIterDataPipe,
    PadNestedMapDataPipe,
    ToMultiEmbeddingIterDataPipe,
    ToMultiEmbeddingMapDataPipe,
)
from .unzip_iter import unzip_iter
from .unzip_map import unzip_map
from .wrappers import as_datapipe

__all__ = [
    "BucketBySizeIterDataPipe",
    "PackNestedIterDataPipe",
    "PackNestedMapDataPipe",
    "PadNestedIterDataPipe",
    "PadNestedMapDataPipe",
    "SampleBatchesIterDataPipe",
    "ToDeviceIterDataPipe",
    "ToDeviceMapDataPipe",
    "ToMultiEmbeddingIterDataPipe",
    "ToMultiEmbeddingMapDataPipe",
    "as_datapipe",
    "unzip_iter",
    "unzip_map",
]

register(
    {
        "pad_nested": (PadNestedIterDataPipe, PadNestedMapDataPipe),
        "pack_nested": (PackNestedIterDataPipe, PackNestedMapDataPipe),
        "to_multi_embedding": (ToMultiEmbeddingIterDataPipe, ToMultiEmbeddingMapDataPipe),
        "to_device": (ToDeviceIterDataPipe, ToDeviceMapDataPipe),
        "unzip": (unzip_iter, unzip_map),
        "sample_batches": (None, SampleBatchesIterDataPipe),
        "bucket_by_size": (BucketBySizeIterDataPipe, BucketBySizeIterDataPipe),
    }
)

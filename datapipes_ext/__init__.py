"""From ragged samples to batches on the device."""

from .datapipes import as_datapipe
from .embedding.tensor import MultiEmbeddingTensor
from .functional import pack_nested, pad_nested, to_device, to_multi_embedding, unzip
from .kernels import COMPILED
from .ragged.padded import Padded
from .ragged.ragged import Ragged
from .stages import PackNested, PadNested, ToDevice, ToMultiEmbedding

__all__ = [
    "COMPILED",
    "MultiEmbeddingTensor",
    "PackNested",
    "PadNested",
    "Padded",
    "Ragged",
    "ToDevice",
    "ToMultiEmbedding",
    "as_datapipe",
    "pack_nested",
    "pad_nested",
    "to_device",
    "to_multi_embedding",
    "unzip",
]

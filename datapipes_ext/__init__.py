"""From ragged samples to batches on the device."""

import importlib
from typing import TYPE_CHECKING, Any

from .datapipes import as_datapipe
from .embedding.tensor import MultiEmbeddingTensor
from .functional import pack_nested, pad_nested, to_device, to_multi_embedding, unzip
from .kernels import COMPILED
from .ragged.padded import Padded
from .ragged.ragged import Ragged
from .report import padding_report
from .sources.sampler import BatchPlanner
from .stages import PackNested, PadNested, ToDevice, ToMultiEmbedding

if TYPE_CHECKING:
    from .datapipes.tabular import Table, read_parquet
    from .loader import Loader
else:
    # These need pyarrow or torchdata, which would slow every import.
    _LAZY = {
        "Table": ".datapipes.tabular",
        "read_parquet": ".datapipes.tabular",
        "Loader": ".loader",
    }

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name], __name__), name)

    def __dir__() -> list[str]:
        return [*globals(), *_LAZY]


__all__ = [
    "COMPILED",
    "BatchPlanner",
    "Loader",
    "MultiEmbeddingTensor",
    "PackNested",
    "PadNested",
    "Padded",
    "Ragged",
    "Table",
    "ToDevice",
    "ToMultiEmbedding",
    "as_datapipe",
    "pack_nested",
    "pad_nested",
    "padding_report",
    "read_parquet",
    "to_device",
    "to_multi_embedding",
    "unzip",
]

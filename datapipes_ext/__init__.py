"""From ragged samples to batches on the device."""

import importlib
from typing import TYPE_CHECKING, Any

from .containers.embedding import MultiEmbeddingTensor
from .containers.packed import PackedBatch
from .containers.padded import Padded
from .containers.ragged import Ragged
from .datapipes import IterPipe, MapPipe, as_datapipe
from .datapipes.mixing import mix
from .features.encoders import Buckets, Hash, Vocabulary
from .features.encoding import Encode, encode
from .features.jagged import ToKeyedJagged, to_keyed_jagged
from .functional import pack_nested, pad_nested, to_device, to_multi_embedding, unzip
from .kernels import COMPILED
from .loading.runs.sampler import BatchPlanner
from .report import padding_report
from .sequences.joining import JoinSequences, join_sequences
from .stages import PackNested, PadNested, ToDevice, ToMultiEmbedding
from .tree.saving import restore as restore  # saved files name it here

__version__ = "0.3.0"

if TYPE_CHECKING:
    from .datapipes.parquet import read_parquet
    from .datapipes.tabular import Table
    from .loader import Loader
    from .trainer import TrainerMixin
else:
    # These need pyarrow or torchdata, which would slow every import.
    _LAZY = {
        "Table": ".datapipes.tabular",
        "read_parquet": ".datapipes.parquet",
        "Loader": ".loader",
        "TrainerMixin": ".trainer",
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
    "Buckets",
    "Encode",
    "Hash",
    "IterPipe",
    "JoinSequences",
    "Loader",
    "MapPipe",
    "MultiEmbeddingTensor",
    "PackNested",
    "PackedBatch",
    "PadNested",
    "Padded",
    "Ragged",
    "Table",
    "ToDevice",
    "ToKeyedJagged",
    "ToMultiEmbedding",
    "TrainerMixin",
    "Vocabulary",
    "as_datapipe",
    "encode",
    "join_sequences",
    "mix",
    "pack_nested",
    "pad_nested",
    "padding_report",
    "read_parquet",
    "to_device",
    "to_keyed_jagged",
    "to_multi_embedding",
    "unzip",
]

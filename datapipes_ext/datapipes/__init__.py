"""Our pipes. Importing this registers their operations on torch's own pipes too."""

from .pipes import IterPipe, MapPipe, as_datapipe
from .registry import register

__all__ = ["IterPipe", "MapPipe", "as_datapipe"]

register(
    [
        "pad_nested",
        "pack_nested",
        "to_multi_embedding",
        "encode",
        "to_keyed_jagged",
        "to_device",
        "unzip",
        "sample_batches",
        "bucket_by_size",
        "pack_sequences",
        "join_sequences",
        "map_rows",
        "cycle",
        "header",
    ]
)

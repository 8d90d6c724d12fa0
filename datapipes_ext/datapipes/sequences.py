"""Choosing how `pack_sequences` reads its source."""

from typing import Any, TypedDict

from ..batching.packing import Overflow
from ..epochs.in_order import InOrder
from ..epochs.packing import IndexedPacking, PackingOptions
from ..epochs.packing_pools import PooledPacking
from ..epochs.reading import Reading
from ..epochs.sources import known_length
from ..tables.base import store_of


class SequenceOptions(TypedDict, total=False):
    by: Any
    overflow: Overflow
    shuffle: bool
    seed: int
    drop_last: bool
    pool: int | None


def packed(source: Reading, options: PackingOptions) -> Reading:
    """Plan whole epochs wherever the lengths can be known ahead, and else pack in pools."""
    if isinstance(source, InOrder) and known_length(source.rows) is not None:
        if options.pool is None or store_of(source.rows.dataset) is not None:
            return IndexedPacking(source.rows, options)
    elif options.pool is None and hasattr(source, "windows"):
        # Only now, since this needs pyarrow, which read_parquet has loaded by then.
        from ..epochs.packing_parquet import ParquetPacking

        return ParquetPacking(source, options)  # type: ignore[arg-type]
    return PooledPacking(source, options)

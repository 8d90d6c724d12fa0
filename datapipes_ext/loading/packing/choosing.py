"""Choosing how `pack_sequences` reads its source."""

from ..model.step import Step
from ..sources.datasets import store_behind
from ..steps.batches import Gather
from .options import PackingOptions
from .planned import FittedPacking
from .pooled import PooledPacking
from .wrapped import WrappedPacking


def packed(source: Step, packing: PackingOptions, *, map_style: bool) -> Step:
    """Plan whole passes wherever the lengths can be known ahead, and else pack in pools."""
    is_table, wraps = store_behind(source) is not None, packing.packer.overflow == "wrap"
    rows: Step
    if map_style and source.indexed and (packing.pool is None or is_table):
        rows = (WrappedPacking if wraps else FittedPacking)(source, packing)
    elif packing.pool is None and isinstance(source, Gather) and source.source.is_slow:
        # Only now, since this needs pyarrow, which read_parquet has loaded by then.
        from .parquet import ParquetPacking

        rows = ParquetPacking(source.source, packing)  # type: ignore[arg-type]
    else:
        rows = PooledPacking(source, packing)
    if packing.balance and not isinstance(rows, FittedPacking):
        raise ValueError(
            "balance=True plans on the lengths of all rows, so it needs a table or a map-style "
            'dataset, and neither pool nor overflow="wrap".'
        )
    if not rows.indexed:
        return rows
    label = f"{source!r}.pack_sequences({packing!r})"
    return Gather(rows, packing.batch_size, packing.drop_last, label, defers=True)

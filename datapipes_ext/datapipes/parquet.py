"""`read_parquet`. This module, and so pyarrow, loads on first use."""

from collections.abc import Sequence
from typing import Any

from ..checks import check_count, check_seed
from ..loading.sources.parquet import Parquet
from ..loading.steps.batches import Gather
from ..tables.columns.times import TimeUnit, check_time_unit
from ..tables.parquet.files import ParquetFiles
from ..tables.parquet.finding import Paths
from ..tables.parquet.schemas import SchemaLike
from .pipes import IterPipe


def read_parquet(
    paths: Paths,
    batch_size: int,
    *,
    columns: Sequence[str] | None = None,
    schema: SchemaLike | None = None,
    time_unit: TimeUnit | None = None,
    shuffle: bool = False,
    seed: int = 0,
    drop_last: bool = False,
    buffer_bytes: int = 32 << 20,
    filesystem: Any = None,
) -> IterPipe[Any]:
    """Stream batches of columns, like those of a `Table`, from files larger than memory.

    >>> import tempfile, pyarrow, pyarrow.parquet
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rows = pyarrow.table({"items": [[1], [2, 3], [4]]})
    ...     pyarrow.parquet.write_table(rows, f"{folder}/part-0.parquet")
    ...     [batch["items"].tolist() for batch in read_parquet(folder, 2).pad_nested()]
    [[[1, 0], [2, 3]], [[4]]]

    Workers and ranks each get a range of rows, so even one large row group is shared out evenly.

    Args:
        paths: a file, a folder, a glob or a URI, or a list of them.
        batch_size: the most rows in a batch.
        columns: the columns to read, in order. By default all are.
        schema: a pyarrow schema or a dict of types. The columns that it names are cast.
        time_unit: "s", "ms", "us" or "ns", to read timestamps, dates and durations as int64.
        shuffle: shuffle the row groups, draw on many at once, and shuffle the rows in memory.
        seed: with the epoch, it fixes the order.
        drop_last: drop the batch that is not full, and batches left over among ranks.
        buffer_bytes: about how much decoded data each worker shuffles at a time. It needs a few
            times as much memory.
        filesystem: a pyarrow or fsspec filesystem. By default it follows from the path.
    """
    batch_size, seed = check_count("batch_size", batch_size, 1), check_seed(seed)
    buffer_bytes = check_count("buffer_bytes", buffer_bytes, 1)
    time_unit = check_time_unit(time_unit)
    rows = Parquet(
        ParquetFiles(paths, columns, filesystem, schema),
        batch_size,
        shuffle=bool(shuffle),
        seed=seed,
        drop_last=bool(drop_last),
        buffer_bytes=buffer_bytes,
        time_unit=time_unit,
    )
    return IterPipe(Gather(rows, batch_size, rows.drop_last, repr(rows), defers=True))

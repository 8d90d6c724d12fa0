"""`Table`. This module, and so pyarrow, loads on first use."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
import pyarrow as pa

from ..batching.splitting import split_rows
from ..checks import check_count, check_seed
from ..collate.batches import collate
from ..collate.options import as_it_is
from ..compat import is_hugging_face
from ..containers.packed import PackedBatch
from ..errors import describe, listed
from ..tables.arrow_export import frame_as_arrow, read_by_arrow
from ..tables.columns.stored import Columns, Path, leaves, spell_path
from ..tables.columns.storing import store_arrow, store_given, store_packed, store_table
from ..tables.columns.times import TimeUnit, check_time_unit
from ..tables.mapped.arrow_files import ArrowFiles
from ..tables.mapped.token_files import TokenFiles
from ..tables.parquet.cursors import read_all
from ..tables.parquet.files import ParquetFiles
from ..tables.parquet.finding import Paths
from ..tables.parquet.schemas import SchemaLike
from ..tables.store import Store, mapped_store
from ..tables.table import BaseTable
from ..tables.views.groups import group_numbers
from ..tables.writing import write
from ..tree import records
from .pipes import IterPipe, PlanOptions, as_datapipe
from .stream_steps import SequenceOptions

_MISSING_METHODS = {
    "shuffle": " Use table.sample_batches(size, shuffle=True).",
    "batch": " Use table.sample_batches(size).",
    "filter": " Use table.take(mask).",
    "train_test_split": " Use table.split([0.9, 0.1]).",
}


class Table(BaseTable):
    """A map-style dataset of flat column buffers, with no Python object for each row.

    >>> table = Table.from_rows([{"items": [1, 2], "shop": "a"}, {"items": [3], "shop": "b"}])
    >>> table
    Table of 2 rows
      items: list<int64>, lengths 1-2 (mean 1.5)
      shop: large_string
    >>> pad_nested(table[[1, 0]])
    {'items': tensor([[3, 0],
            [1, 2]]), 'shop': ['b', 'a']}

    Build one with `from_parquet`, `from_arrow` or `from_rows`, or map files with `open` or
    `from_tokens`. A batch is a dict of `Ragged` (lists, and numbers that may be null), tensors
    (numbers and fixed-size lists), dicts (structs) and lists (all else). Workers share a table
    rather than copy it.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            "A Table is built by one of its class methods: Table.from_rows(rows) for Python "
            "records, Table.from_arrow(data) for a dict of columns, an Arrow table, a DataFrame "
            "or a Hugging Face dataset, Table.from_parquet(path), Table.open(path) for Arrow "
            "files, or Table.from_tokens(path)."
        )

    if not TYPE_CHECKING:  # so that type checkers still find misspelt names

        def __getattr__(self, name):
            advice = _MISSING_METHODS.get(name, "")
            if not advice and not name.startswith("_") and hasattr(IterPipe, name):
                advice = (
                    f" It is a step of a pipe: table.sample_batches(size).{name}(...) works on "
                    "batches, and as_datapipe(table) gives a pipe of rows."
                )
            raise AttributeError(f"{type(self).__name__!r} has no attribute {name!r}.{advice}")

    @classmethod
    def write(cls, data: Any, path: str | os.PathLike[str]) -> Self:
        """Write one file of plain Arrow IPC in bounded memory, and return it opened.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     batches = [{"ids": [[1, 2], [3]]}, {"ids": [[4]]}]
        ...     Table.write(batches, f"{folder}/corpus.arrow")["ids"].tolist()
        [[1, 2], [3], [4]]

        The file appears only once it is whole, so a write that is cut short harms no older copy.

        Args:
            data: a table, anything that `from_arrow` takes, a pyarrow dataset, or an iterable of
                batches, such as a `Loader`. Each is a dict of columns, a list of rows or a frame.
            path: the file to write or replace.
        """
        if isinstance(data, Mapping) or is_hugging_face(data, "Dataset"):
            data = cls.from_arrow(data)
        elif is_hugging_face(data, "IterableDataset"):
            data = data.iter(256)  # each of its rows would pass for a batch of columns
        return cls.open(write(data, path))

    @classmethod
    def open(cls, paths: Paths, *, time_unit: TimeUnit | None = None) -> Self:
        """Map files of Arrow IPC, from `write`, pyarrow, Polars or `datasets`.

        The values stay in the files, which workers and pickles open again by their paths.

        Args:
            paths: a local file, a folder or a glob, or a list of them.
            time_unit: as in `from_arrow`.
        """
        return cls._of({}, 0)._with(mapped_store(ArrowFiles(paths, check_time_unit(time_unit))))

    @classmethod
    def from_tokens(cls, paths: Paths, *, dtype: Any = None, eos: int | None = None) -> Self:
        """Map token files as the column ``input_ids``, with a row for each document.

        >>> import numpy, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     numpy.array([5, 6, 0, 7, 0], "uint16").tofile(f"{folder}/train.bin")
        ...     Table.from_tokens(folder, dtype="uint16", eos=0)["input_ids"].tolist()
        [[5, 6, 0], [7, 0]]

        Args:
            paths: a local file, a folder or a glob, or a list of them. A file is Megatron's
                ``.bin`` with its ``.idx``, a ``.npy``, or tokens with or without llm.c's header.
            dtype: the type of the tokens, where the file does not say.
            eos: the token that ends a document, where there is no index. Finding those reads the
                files once. Without it, a file is one document.
        """
        eos = None if eos is None else check_count("eos", eos)
        return cls._of({}, 0)._with(mapped_store(TokenFiles(paths, dtype, eos)))

    @classmethod
    def from_parquet(
        cls,
        paths: Paths,
        columns: Sequence[str] | None = None,
        *,
        schema: SchemaLike | None = None,
        time_unit: TimeUnit | None = None,
        filesystem: Any = None,
    ) -> Self:
        """Load a file, a folder, a glob or a list of them into memory.

        >>> import pyarrow, pyarrow.parquet, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     pyarrow.parquet.write_table(pyarrow.table({"ids": [[1, 2]]}), f"{folder}/a.parquet")
        ...     Table.from_parquet(folder)[0]
        {'ids': tensor([1, 2])}

        Args:
            columns: the columns to read, in order. By default all are.
            schema: a pyarrow schema or a dict of types. The columns that it names are cast.
            time_unit: as in `from_arrow`.
            filesystem: a pyarrow or fsspec filesystem. By default it follows from the path.
        """
        check_time_unit(time_unit)
        table = read_all(ParquetFiles(paths, columns, filesystem, schema))
        size, pending = table.num_rows, dict(zip(table.schema.names, table.columns, strict=True))
        del table  # so that each column is freed once it has been copied
        stored = {
            name: store_arrow(pending.pop(name), (name,), join=True, time_unit=time_unit)
            for name in list(pending)
        }
        pa.default_memory_pool().release_unused()
        return cls._of(stored, size)

    @classmethod
    def from_arrow(cls, data: Any, *, time_unit: TimeUnit | None = None) -> Self:
        """Wrap a pyarrow table, a pandas or Polars frame, a Hugging Face dataset or the like.

        >>> import datetime
        >>> Table.from_arrow({"day": [datetime.date(1970, 1, 2)]}, time_unit="s")["day"]
        tensor([86400])

        Values are not copied, so what is memory-mapped stays so.

        Args:
            data: anything that exports an Arrow table, or a dict of columns in any form that
                `with_columns` takes.
            time_unit: "s", "ms", "us" or "ns". Timestamps, dates and durations become int64
                counts of it, rounded down. By default they are Python objects.
        """
        check_time_unit(time_unit)
        if is_hugging_face(data, "Dataset"):
            return cls._from_hugging_face(data, time_unit)
        if is_hugging_face(data, "DatasetDict") or is_hugging_face(data, "IterableDatasetDict"):
            raise TypeError(
                f"from_arrow needs one split of a dataset, and this has {listed(data)}. Choose "
                'one, as in dataset["train"].'
            )
        if isinstance(data, Mapping):
            return cls._of(*_store_dict(data, time_unit))
        if (table := frame_as_arrow(data)) is None:
            raise TypeError(
                f"from_arrow needs a table that speaks Arrow, got {describe(data)}. {_advice(data)}"
            )
        return cls._of(store_table(table, time_unit=time_unit), table.num_rows)

    @classmethod
    def _from_hugging_face(cls, dataset: Any, time_unit: TimeUnit | None) -> Self:
        if dataset.format["type"] == "custom":
            raise ValueError(
                "from_arrow reads a dataset's stored columns, and would skip its transform. "
                "Apply it with dataset.map, or use as_datapipe(dataset)."
            )
        # Shuffling or filtering leaves the data alone and adds these indices.
        chosen = dataset._indices
        rows = None if chosen is None else chosen.column(0).to_numpy().astype(np.int64)
        shown = dataset.format["output_all_columns"] or dataset.format["columns"] is None
        data = dataset.data.table.select(
            dataset.column_names if shown else dataset.format["columns"]
        )
        table = cls._of(store_table(data, time_unit=time_unit), dataset.data.num_rows, rows)
        if dataset.cache_files:  # it pickles as the paths of its files
            table._store.storage.recipe = _hugging_face_store, (dataset, time_unit)
        return table

    @classmethod
    def from_rows(
        cls,
        rows: Iterable[Any],
        *,
        dtype: Any = None,
        how: Any = None,
        optional: Any = None,
        example: Any = None,
        time_unit: TimeUnit | None = None,
    ) -> Self:
        """Pack records, such as dicts, by the rules of `pack_nested`. The table copies them.

        >>> rows = [{"at": [1.7e9 + 0.5], "tags": [3]}, {"at": []}]
        >>> Table.from_rows(rows, dtype={"at": torch.float64}, optional=["tags"])
        Table of 2 rows
          at: list<float64>, lengths 0-1 (mean 0.5)
          tags: list<int64>, lengths 0-1 (mean 0.5)

        Args:
            rows: the records. A missing number is kept as a null.
            dtype, how, optional, example: as in `pack_nested`. ``how={"events": "pack"}`` stores
                a list of records as a column of lists for each of their fields.
            time_unit: as in `from_arrow`.
        """
        check_time_unit(time_unit)
        settings = as_it_is(dtype=dtype, how=how, optional=optional, example=example)
        if _asks_to_concat(how):
            raise ValueError(
                'A table has a value for each row, so it cannot take how="concat". Give that '
                "option to pad_nested, which joins the rows of each batch."
            )
        if isinstance(rows, Mapping):
            raise TypeError(
                "from_rows needs a list of records, got one mapping. For a dict of columns, use "
                "from_arrow."
            )
        rows = list(rows)
        if rows and not records.is_record(rows[0]):
            raise TypeError(f"from_rows needs records, such as dicts; got {describe(rows[0])}.")
        columns = store_packed(collate(rows, settings), (), time_unit) if rows else {}
        return cls._of(columns, len(rows))

    def split(self, fractions: Sequence[float], *, by: Any = None, seed: int = 0) -> list[Self]:
        """Split the rows at random into views, each with its rows in their present order.

        >>> table = Table.from_arrow({"user": [7, 7, 8, 8, 9, 9]})
        >>> [len(part) for part in table.split([2 / 3, 1 / 3], by="user")]
        [4, 2]

        Args:
            fractions: each part's share of the rows. They add up to 1, or are counts of rows.
            by: a column name, or a list of them. Rows that agree there stay in one part, so the
                shares are only as exact as the groups allow. All nulls make one group.
            seed: the same seed and rows give the same parts, on every rank and in every run.
        """
        groups = None
        if by is not None:
            groups = group_numbers(self._named(by, "by"), self._store.stored_rows())
        return [
            self.take(rows) for rows in split_rows(len(self), fractions, groups, check_seed(seed))
        ]

    def sample_batches(
        self, batch_size: int | None = None, **options: Unpack[PlanOptions]
    ) -> IterPipe[Any]:
        """A pipe of batches of columns. The options are those of `BatchPlanner`."""
        return as_datapipe(self).sample_batches(batch_size, **options)

    def pack_sequences(
        self, length: int, batch_size: int = 1, **options: Unpack[SequenceOptions]
    ) -> IterPipe[PackedBatch]:
        """Fill rows of `length` tokens with documents, as the pipes' `pack_sequences` does.

        >>> table = Table.from_rows({"input_ids": ids} for ids in ([1, 2, 3], [4, 5], [6]))
        >>> pipe = table.pack_sequences(4, 2).join_sequences(attention="positions")
        >>> next(iter(pipe))["input_ids"]
        tensor([[1, 2, 3, 6],
                [4, 5, 0, 0]])
        """
        return as_datapipe(self).pack_sequences(length, batch_size, **options)


def _hugging_face_store(dataset: Any, time_unit: TimeUnit | None) -> Store:
    return Table._from_hugging_face(dataset, time_unit)._store


def _store_dict(data: Mapping[Any, Any], time_unit: TimeUnit | None) -> tuple[Columns, int]:
    """The columns and their size. Python's values get the types that pyarrow gives them."""

    def store(values: Any, path: Path) -> Any:
        if isinstance(values, Mapping):
            return {name: store(field, (*path, name)) for name, field in values.items()}
        if (column := read_by_arrow(values)) is None:
            return store_given(values, path)
        return store_arrow(column, path, time_unit=time_unit)

    columns = store(data, ())
    sizes = {len(column): path for path, column in leaves(columns)}
    if len(sizes) > 1:
        (size, first), (other, second), *_ = sizes.items()
        raise ValueError(
            f"Column {spell_path(second)} has {other:,} rows, but {spell_path(first)} has {size:,}."
        )
    return columns, max(sizes, default=0)


def _advice(data: Any) -> str:
    if isinstance(data, str | os.PathLike):
        return "For a file, use from_parquet or open, or read it with pyarrow.csv or pyarrow.json."
    if hasattr(data, "collect"):
        return "If it is a lazy frame, call its collect() first."
    return "For Python rows, use from_rows."


def _asks_to_concat(how: Any) -> bool:
    return any(map(_asks_to_concat, how.values())) if isinstance(how, Mapping) else how == "concat"

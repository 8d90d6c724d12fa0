"""Reading Parquet files larger than memory as batches, one window of rows at a time."""

import itertools
import os
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..batching.planner import fixed_offsets
from ..containers.dtypes import Array
from ..errors import listed, quote
from ..tables.columns.storing import reordered, store_table
from ..tables.columns.times import TimeUnit
from ..tables.parquet.cursors import Pass, read_in_order
from ..tables.parquet.files import ParquetFiles
from ..tables.rows import Rows
from ..tables.store import Store
from .context import Context
from .ranges import Deal, Ranges
from .reading import Seeking
from .windows import IN_ORDER_BYTES, Layout, Order, Window, shuffled_layout

_FORMAT_1_LANES = 8


class ParquetReading(Seeking):
    """What `read_parquet` reads."""

    defers = depends_on_workers = True

    def __init__(
        self,
        files: ParquetFiles,
        batch_size: int,
        *,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        buffer_bytes: int,
        time_unit: TimeUnit | None,
    ) -> None:
        self.files, self.batch_size, self.shuffles, self.seed = files, batch_size, shuffle, seed
        self.drop_last, self.buffer_bytes, self.time_unit = drop_last, buffer_bytes, time_unit
        self._layouts = {
            False: Layout(max(files.rows_in(min(buffer_bytes, IN_ORDER_BYTES)) // batch_size, 1)),
            True: shuffled_layout(files, batch_size, buffer_bytes),
        }

    def __repr__(self) -> str:
        more = f" and {len(self.files.files) - 1} more" * (len(self.files.files) > 1)
        options = ", shuffle=True" * self.shuffles + ", drop_last=True" * self.drop_last
        return f"read_parquet({quote(self.files.files[0].path)}{more}, {self.batch_size}{options})"

    def signature(self, version: int) -> str:
        layout = self._layout(version, self.shuffles)
        mixing = f"seed={self.seed}, window={layout.window}" if self.shuffles else "in order"
        if version != 1 and self.shuffles:
            mixing += f", lanes={layout.lanes}, run={layout.run}"
        # Names without folders, so that the files may be moved.
        names = [os.path.basename(file.path) for file in self.files.files]
        groups = ", ".join(
            f"RowGroup(file={group.file}, number={group.number}, rows={group.rows})"
            for group in self.files.groups
        )
        checksum = zlib.crc32(f"({names}, [{groups}])".encode())
        options = f"batch_size={self.batch_size}, {mixing}" + ", drop_last=True" * self.drop_last
        return f"source({self.files.rows} rows, files={checksum:08x}, {options})"

    def fingerprint(self) -> str:
        return self.files.fingerprint

    def _layout(self, version: int, shuffle: bool) -> Layout:
        if version != 1 or not shuffle:
            return self._layouts[shuffle]
        # An epoch that a format 1 state began is finished with the numbers of that release.
        rows = self.buffer_bytes * self.files.rows // max(self.files.format_1_bytes, 1)
        return Layout(max(rows // self.batch_size, 1), _FORMAT_1_LANES)

    def _rows(self, context: Context) -> int:
        """The length of the epoch's order. Format 1 shuffled in the rows that even out ranks."""
        if context.version != 1 or not self.shuffles:
            return self.files.rows
        first = context.during(context.legs[0], ()) if context.legs else context
        deal = Deal(self.files.rows, self.batch_size, first, shuffled=True, drop_last=False)
        return deal.start(deal.total)

    def _ranges(self, context: Context) -> Ranges:
        options = {"shuffled": self.shuffles, "drop_last": self.drop_last}
        return Ranges(self._rows(context), self.batch_size, context, **options)

    def total(self, context: Context) -> int:
        if context.in_turns and not self.shuffles:
            return len(self._bounds_in_turns(context)[0])
        return self._ranges(context).total

    def read(self, context: Context) -> Iterator[Rows]:
        if context.in_turns and not self.shuffles:
            return self._read_in_turns(context)
        ranges = self._ranges(context)
        seeds = (self.seed, *context.seeds) if self.shuffles else None
        layout = self._layout(context.version, self.shuffles)
        order = Order(self.files, self._rows(context), layout, seeds, ranges.first_deal)
        parts = ((window, span) for span in ranges.spans() for window in order.windows(span))
        return self._batches(parts, ranges.sizes())

    def _bounds_in_turns(self, context: Context) -> tuple[Array, Array]:
        spare = self.files.rows % self.batch_size if self.drop_last else 0
        offsets = fixed_offsets(self.files.rows - spare, self.batch_size)
        return context.remaining(
            offsets[:-1], offsets[1:], shuffled=False, drop_last=self.drop_last
        )

    def _read_in_turns(self, context: Context) -> Iterator[Rows]:
        """The batches that a table would give this reader. It decodes the rows between them too."""
        starts, stops = self._bounds_in_turns(context)
        steps, count = context.steps(len(starts)), self._layouts[False].window
        batches = (range(starts[step], stops[step]) for step in steps)
        groups = iter(lambda: list(itertools.islice(batches, count)), [])
        windows = (Window(range(sum(map(len, rows))), [rows], None) for rows in groups)
        sizes = (int(stops[step] - starts[step]) for step in steps)
        return self._batches(((window, window.places) for window in windows), sizes)

    def _batches(
        self, parts: Iterable[tuple[Window, range]], sizes: Iterator[int]
    ) -> Iterator[Rows]:
        """Batches of these sizes from the rows of each window that lie in its span of places."""
        loader, size, waiting = WindowLoader(self), next(sizes, 0), None
        for window, span in parts:
            table, first = loader.load(window), window.places.start
            order = window.order()[max(span.start - first, 0) : span.stop - first]
            if waiting is not None:
                order = np.concatenate([np.arange(waiting.num_rows) + table.num_rows, order])
                table = pa.concat_tables([table, waiting])
            offsets = [0]
            while size and offsets[-1] + size <= len(order):
                offsets.append(offsets[-1] + size)
                size = next(sizes, 0)
            # After a change of readers, a batch may begin in one window and end in the next.
            waiting = table.take(order[offsets[-1] :]) if offsets[-1] < len(order) else None
            if window.seeds is None:
                store = self.store(table)
            else:
                store, order = self.store(table, order[: offsets[-1]]), np.arange(offsets[-1])
            del table
            for start, stop in itertools.pairwise(offsets):
                yield store.defer(order[start:stop])
            del store  # before the next window is read

    def store(self, table: pa.Table, order: Array | None = None) -> Store:
        """A window's rows as a table of ours, in the given order."""
        columns = store_table(table, self.files.nullable, join=True, time_unit=self.time_unit)
        if order is None:
            return Store(columns, table.num_rows)
        return Store(reordered(columns, order), len(order))

    def windows(self, seeds: tuple[int, ...] | None) -> list[Window]:
        """An epoch's windows, whoever reads them. No seeds means file order."""
        rows, shuffle = self.files.rows, seeds is not None
        deal = Deal(rows, self.batch_size, Context(), shuffled=shuffle, drop_last=False)
        order = Order(self.files, rows, self._layouts[shuffle], seeds, deal)
        return list(order.windows(range(rows)))

    def lengths(self, name: str) -> Array:
        """The length of each row of a column of lists, in file order. It reads that column."""
        schema = self.files.schema
        if name not in schema.names:
            raise ValueError(f"There is no column {quote(name)}, only {listed(schema.names)}.")
        kind = schema.field(name).type
        if not isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            raise TypeError(f"Column {quote(name)} must hold lists, but is {kind}.")
        lengths = (
            pc.list_value_length(table.column(0)).fill_null(0).to_numpy()
            for table in read_in_order(self.files.only(name), IN_ORDER_BYTES)
        )
        return np.concatenate([np.zeros(0, np.int64), *lengths])


class WindowLoader:
    """Reads windows. It is quickest if each follows the one before, as the lanes then stay open."""

    def __init__(self, reading: ParquetReading) -> None:
        self._pass = Pass(reading.files)
        self._most_rows = reading.files.rows_in(reading.buffer_bytes)

    def load(self, window: Window) -> pa.Table:
        """The window's rows, in the order of `window.rows()`."""
        lanes = len(window.lanes)
        # Part of a lane's share, since what a lane decodes beyond its share waits in memory.
        rows = max(len(window.places), self._most_rows // 8)  # a last window may be tiny
        in_order = window.seeds is None
        piece = rows if in_order else max(rows // max(2 * lanes, 4), 1)
        return self._pass.read(window.lanes, piece, in_order=in_order)

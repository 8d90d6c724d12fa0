"""`Parquet`: the rows of files that are larger than memory, read one window at a time."""

import bisect
import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...containers.dtypes import Array
from ...errors import quote
from ...tables.columns.storing import reordered, store_table
from ...tables.columns.times import TimeUnit
from ...tables.parquet import cursors
from ...tables.parquet.files import ParquetFiles
from ...tables.store import Store
from ..model.index import Index, RowNumbers
from ..model.notes import spell_rows
from ..model.orders import Order
from ..model.ranges import Items, as_array
from ..model.shards import unbroken_run
from ..model.step import Pass
from . import fingerprints
from .windows import IN_ORDER_BYTES, Window, WindowLayout, Windows, layout_of


class Parquet(Order):
    """Without a `seed`, the rows are in the order of the files.

    `batch_size` and `drop_last` are those of the batches that follow. They only fit the windows to
    those batches, so that no reader needs a window of another's.
    """

    name = "read_parquet"
    is_slow = True

    def __init__(
        self,
        files: ParquetFiles,
        batch_size: int,
        *,
        seed: int,
        shuffle: bool,
        drop_last: bool,
        buffer_bytes: int,
        time_unit: TimeUnit | None,
    ) -> None:
        super().__init__()
        self.files, self.seed, self.shuffles = files, seed, shuffle
        self.batch_size, self.drop_last = batch_size, drop_last
        self.buffer_bytes, self.time_unit = buffer_bytes, time_unit
        self.layout = layout_of(files, buffer_bytes, shuffle=shuffle)
        if shuffle:
            files.warn_if_poorly_shuffled(self.layout.rows, self.layout.queues)

    def options(self) -> dict[str, Any]:
        groups = [(group.file, group.rows) for group in self.files.groups]
        layout = [*self.layout, fingerprints.digest(groups)] if self.shuffles else None
        seed = self.seed if self.shuffles else None
        # The layout follows from the row groups, the columns and buffer_bytes.
        return {"rows": self.files.rows, "seed": seed, "layout": layout, "data": self.files.digest}

    def shape(self, pass_: Pass) -> dict[str, int]:
        return super().shape(pass_) | {"batch_size": self.batch_size, "drop_last": self.drop_last}

    def windows(
        self, layout: WindowLayout, seeds: tuple[int, ...] | None, shape: Mapping[str, int]
    ) -> Windows:
        size, rows = shape["batch_size"], self.files.rows
        readers = shape["ranks"] * shape["workers"]
        # Rows that drop_last leaves out join the last window, so that the shuffle chooses them.
        batches = max(rows // size, min(rows, 1)) if shape["drop_last"] else -(-rows // size)
        runs = (unbroken_run(reader, readers, batches) for reader in range(readers))
        step = max(layout.rows // size, 1) * size
        starts = [range(run.start * size, run.stop * size, step) for run in runs]
        return Windows(self.files, layout, seeds, starts)

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        seeds = (self.seed, pass_.seed, pass_.number) if self.shuffles else None
        return ParquetRows(self, functools.partial(self.windows, self.layout, seeds, shape))

    def store(self, table: pa.Table, order: Array | None = None) -> Store:
        """A window's rows as a table of ours, in the given order."""
        columns = store_table(table, self.files.nullable, join=True, time_unit=self.time_unit)
        return Store(columns if order is None else reordered(columns, order), table.num_rows)

    def lengths(self, name: str) -> Array:
        """The length of each row of a column of lists, in file order. It reads that column."""
        kind = self.files.schema.field(name).type
        if not isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            raise TypeError(f"Column {quote(name)} must hold lists, but is {kind}.")
        lengths = (
            pc.list_value_length(table.column(0)).fill_null(0).to_numpy()
            for table in cursors.read_in_order(self.files.only(name), IN_ORDER_BYTES)
        )
        return np.concatenate([np.zeros(0, np.int64), *lengths])

    def spell(self, rows: list[int]) -> str:
        files, found = self.files, collections.defaultdict(list)
        for row in rows:
            file = files.groups[bisect.bisect_right(files.starts, row) - 1].file
            first = bisect.bisect_left(files.groups, file, key=lambda group: group.file)
            found[files.files[file].path].append(row - files.starts[first])
        return ", ".join(f"{spell_rows(own)} of {path}" for path, own in found.items())

    def __repr__(self) -> str:
        more = f" and {len(self.files.files) - 1} more" * (len(self.files.files) > 1)
        options = ", shuffle=True" * self.shuffles + ", drop_last=True" * self.drop_last
        path = quote(self.files.files[0].path)
        return f"read_parquet({path}{more}, {self.batch_size}{options})"


class WindowLoader:
    """Reads windows. It is quickest if each follows the one before, as the queues stay open."""

    def __init__(self, source: Parquet) -> None:
        self._pass = cursors.Pass(source.files)
        self._most_rows = source.files.rows_in(source.buffer_bytes)

    def load(self, window: Window) -> pa.Table:
        """The window's rows, in the order of `window.rows()`."""
        # Part of a queue's share, since what a queue decodes beyond its share waits in memory.
        rows = max(len(window.places), self._most_rows // 8)  # a last window may be tiny
        in_order = window.seeds is None
        piece = rows if in_order else max(rows // max(2 * len(window.queues), 4), 1)
        return self._pass.read(window.queues, piece, in_order=in_order)


class ParquetRows(Index):
    """It keeps one window in memory."""

    def __init__(self, source: Parquet, windows: Callable[[], Windows]) -> None:
        self._source, self._windows, self.size = source, functools.cache(windows), source.files.rows
        self._loader: WindowLoader | None = None
        self._following: Iterator[Window] = iter(())
        self._places, self._store = range(0), Store({}, 0)
        self._named: tuple[range, Array] = range(0), np.arange(0)

    def gather(self, items: Items, counts: list[int], parts: Mapping[int, str]) -> Iterator[Any]:
        places, stop = as_array(items), 0
        for count in counts:
            start, stop = stop, stop + count
            if places.item(start) not in self._places:
                self._load(places.item(start))
            if places.item(stop - 1) in self._places:
                yield self._store.defer(places[start:stop] - self._places.start)
            else:
                yield self._across_windows(places[start:stop])

    def _across_windows(self, places: Array) -> Any:
        """After a change of readers or of batch size, a batch may lie in several windows."""
        stores, rest = [], places
        while len(rest):
            if rest.item(0) not in self._places:
                self._load(rest.item(0))
            own, rest = np.split(rest, [rest.searchsorted(self._places.stop)])
            stores.append(self._store.take(own - self._places.start))
        return stores[0].joined(*stores[1:]).defer(np.arange(len(places)))

    def _load(self, place: int) -> None:
        window = next(self._following, None)
        if window is None or place not in window.places:
            self._following = self._windows().from_place(place)
            window = next(self._following)
        self._places, self._store = range(0), Store({}, 0)  # so that the old window is freed first
        self._loader = self._loader or WindowLoader(self._source)
        order = None if window.seeds is None else window.order()
        self._store = self._source.store(self._loader.load(window), order)
        self._places = window.places

    def stretch(self, item: int) -> range:
        return range(self.size)

    def rows(self, item: int, part: str) -> RowNumbers:
        if item not in self._named[0]:
            window = next(self._windows().from_place(item))
            self._named = window.places, window.rows()[window.order()]
        yield self._source, [self._named[1].item(item - self._named[0].start)]

"""Having the kernel fetch the pages of many rows side by side, before they are touched."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...containers.deferred import Selection
from ...containers.dtypes import Array
from ...containers.runs import choose_rows, lengths_of
from ...kernels.gather import Chunks
from ..columns.numbers import NumberColumn
from ..columns.objects import TEXT_TYPES, ObjectColumn, text_buffers
from ..columns.stored import Columns, StoredColumn, leaves
from .files import CAN_ADVISE, MappedFile, will_need

if CAN_ADVISE:
    import resource

_QUIET_CALLS = 8
_LONG_RUN_BYTES = 8 << 20


class _DiskWatch:
    """Hints cost as much as gathering does, so they stop while this process reads no disk."""

    def __init__(self) -> None:
        self._reads = self._quiet_calls = 0

    def is_busy(self) -> bool:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        reads = usage.ru_majflt + usage.ru_inblock
        self._quiet_calls = self._quiet_calls + 1 if reads == self._reads else 0
        self._reads = reads
        return self._quiet_calls < _QUIET_CALLS


_disk = _DiskWatch()


def read_ahead(files: Sequence[MappedFile], columns: Columns, rows: Array) -> None:
    """Start to read these rows of the columns, whose values lie in `files`."""
    if not (CAN_ADVISE and _disk.is_busy()):
        return
    spans = [span for _, column in leaves(columns) for span in _spans(column, column.locate(rows))]
    # Truncation may leave little of a long run, so the kernel fetches that as it is read.
    is_long = any((stops - starts > _LONG_RUN_BYTES).any() for starts, stops in spans)
    for file in files:
        file.expect(scan=is_long)
    for starts, stops in () if is_long else spans:
        will_need(starts, stops)


def _spans(column: StoredColumn, entries: Array) -> list[tuple[Array, Array]]:
    """The addresses at which each run of the entries' values starts and stops."""
    if isinstance(column, NumberColumn) and type(column.values) is Chunks:
        return [_of_numbers(column.select(entries), column.values)]
    if isinstance(column, ObjectColumn) and all(kind in TEXT_TYPES for kind in column.kinds):
        return [_of_text(*chosen) for chosen in column.by_chunk(entries)[0]]
    return []


def _of_numbers(chosen: Selection, values: Chunks) -> tuple[Array, Array]:
    starts, axes = choose_rows(chosen.source.axes, chosen.rows)
    firsts = np.asarray(values.directory.firsts if len(values.arrays) > 1 else [0])
    owners = firsts.searchsorted(starts, "right") - 1
    used, places = np.unique(owners, return_inverse=True)
    bases = np.array([values.arrays[owner].ctypes.data for owner in used.tolist()], np.int64)
    addresses = bases[places] + (starts - firsts[owners]) * values.width
    return addresses, addresses + (lengths_of(axes[-1]) if axes else 1) * values.width


def _of_text(chunk: Any, entries: Array) -> tuple[Array, Array]:
    offsets, data = text_buffers(chunk)
    starts, stops = offsets[[entries, entries + 1]].astype(np.int64) + data.ctypes.data
    return starts, stops

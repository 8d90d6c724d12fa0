"""The old order of Parquet files. Each reader had an unbroken run of rows, which it batched."""

import functools
import os
import zlib
from typing import Any

import numpy as np

from ...batching.planner import fixed_offsets, split_to
from ...containers.dtypes import Array
from ...containers.runs import offsets_of
from ..model.index import Index
from ..model.ranges import Ranges
from ..model.step import Pass
from ..packing.parquet import ParquetPacking
from ..packing.planned import Seeds
from ..sources.parquet import Parquet, ParquetRows
from ..sources.windows import Line, Window, WindowLayout, Windows, layout_of
from .legs import Context, Leg
from .planning import Batches, Chosen, old_packing, replanned

_QUEUES_IN_FORMAT_1 = 8


def _layout(step: Parquet, *, shuffle: bool, format_1: bool) -> tuple[WindowLayout, int]:
    """The layout, and how many batches a window holds."""
    files, layout = step.files, layout_of(step.files, step.buffer_bytes, shuffle=shuffle)
    if format_1 and shuffle:
        rows = step.buffer_bytes * files.rows // max(files.format_1_bytes, 1)
        layout = WindowLayout(rows, _QUEUES_IN_FORMAT_1)
    return layout, max(layout.rows // step.batch_size, 1)


def signature(step: Parquet, version: int) -> str:
    layout, window = _layout(step, shuffle=step.shuffles, format_1=version == 1)
    mixing = f"seed={step.seed}, window={window}" if step.shuffles else "in order"
    if version != 1 and step.shuffles:
        mixing += f", lanes={layout.queues}, run={layout.run}"
    names = [os.path.basename(file.path) for file in step.files.files]
    groups = ", ".join(
        f"RowGroup(file={group.file}, number={group.number}, rows={group.rows})"
        for group in step.files.groups
    )
    checksum = zlib.crc32(f"({names}, [{groups}])".encode())
    options = f"batch_size={step.batch_size}, {mixing}" + ", drop_last=True" * step.drop_last
    return f"source({step.files.rows} rows, files={checksum:08x}, {options})"


def _batch_offsets(rows: int, size: int, leg: Leg, drop_last: bool) -> Array:
    """How a leg cut these rows into batches. Places past the last row stand for repeats."""
    batches = rows // size if drop_last else -(-rows // size)
    count = leg.evened(batches, drop_last)
    if drop_last or not rows:
        return np.arange(count + 1) * size
    full = max(batches - leg.ranks - 1, 0)  # only the last few were split
    last = fixed_offsets(rows - full * size, size)
    starts, stops = split_to(last[:-1], last[1:], count - full)
    return offsets_of(np.append(np.full(full, size), np.resize(stops - starts, count - full)))


class _Windows(Windows):
    """The windows of a pass with this many `rows`, which the readers of `leg` began."""

    def __init__(self, step: Parquet, seeds: Seeds, rows: int, leg: Leg, **how: bool) -> None:
        layout, self._batches = _layout(step, shuffle=bool(seeds), format_1=how["format_1"])
        offsets = _batch_offsets(rows, step.batch_size, leg, how["drop_last"])
        runs = np.split(offsets[:-1], leg.run_starts(len(offsets) - 1)[1:-1])
        starts = [own[own < rows][:: self._batches].tolist() for own in runs]
        super().__init__(step.files, layout, seeds, starts if any(starts) else [range(rows)[:1]])
        if rows > step.files.rows:
            self._bounds[-1], self._line = rows, Line(self._line.parts * leg.ranks)

    def seeds_of(self, reader: int, number: int) -> Seeds:
        return super().seeds_of(reader, number * self._batches)


def batches(step: Parquet, pass_: Pass, context: Context) -> Index:
    size, rows, drop_last = step.batch_size, step.files.rows, step.drop_last
    first = (*context.legs, context.leg(drop_last))[0]
    if context.format_1 and step.shuffles:  # which shuffled in the rows that even out the ranks
        rows = _batch_offsets(rows, size, first, False).item(-1)
    seeds = (step.seed, pass_.seed, pass_.number) if step.shuffles else None
    how = {"format_1": context.format_1, "drop_last": drop_last}
    source = ParquetRows(step, functools.partial(_Windows, step, seeds, rows, first, **how))
    if context.in_turns and not step.shuffles:
        offsets = _batch_offsets(rows, size, Leg(), drop_last)
        bounds = context.batches(offsets[:-1], offsets[1:], drop_last=drop_last, in_runs=False)
        return Batches(source, *bounds)
    left = Ranges([(0, rows)])
    for leg in context.legs:
        offsets = _batch_offsets(left.size, size, leg, drop_last)
        runs, readers = leg.run_starts(len(offsets) - 1), leg.ranks * leg.workers
        done = -((np.arange(readers) - leg.position) // readers)
        starts, stops = offsets[np.minimum(runs[:-1] + done, runs[1:])], offsets[runs[1:]]
        passed_over = offsets.item(-1), left.size
        left = left.select(
            Ranges([*zip(starts.tolist(), stops.tolist(), strict=True), passed_over])
        )
    offsets = _batch_offsets(left.size, size, context.leg(drop_last), drop_last)
    turns = context.turns(len(offsets) - 1)
    starts = offsets[turns] % max(left.size, 1)
    return Batches(Chosen(source, left.size, left.take), starts, starts + np.diff(offsets)[turns])


class _Packing(ParquetPacking):
    def windows(self, seeds: Seeds) -> list[Window]:
        step, seeds = self.files, seeds and (self.files.seed, *seeds)
        windows = _Windows(step, seeds, step.files.rows, Leg(), format_1=False, drop_last=False)
        return list(windows.from_place(0))


def packing(step: Any) -> ParquetPacking:
    return replanned(step, _Packing, packing=old_packing(step.packing))

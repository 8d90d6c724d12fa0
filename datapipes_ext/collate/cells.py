"""Reading columns of vectors into one ``[rows, total width]`` tensor."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..containers import dtypes
from ..containers.dtypes import Array
from ..containers.embedding_checks import join_columns
from ..containers.ragged import Ragged
from ..containers.runs import UNLIMITED, lengths_of
from ..errors import Place, describe
from ..kernels import nested
from .batches import collate
from .columns.plan import Axis
from .inputs.nodes import is_number, plain
from .options import settings_for
from .schema import as_ragged

_ONE_AXIS = nested.Ruler([Axis()], False, UNLIMITED, UNLIMITED)


class Source(NamedTuple):
    """One column to read, and the width that it must have, if that is given."""

    data: Any
    place: Place
    width: int | None


class _RowByRow(Place):
    """Locates cells that are listed row by row. Its `steps` are the places of their columns."""

    __slots__ = ()

    def at(self, row: int, *inner: int) -> str:
        row, column = divmod(row, len(self.steps))
        return self.steps[column].at(row, *inner)  # type: ignore[no-any-return]

    @property
    def keys(self) -> tuple[Any, ...]:
        return ()


def read_cells(
    sources: Sequence[Source], options: dict[str, Any]
) -> tuple[Tensor, tuple[int, ...]]:
    """The values, and the bounds of the columns in them. `options` are `dtype` and `fill_null`."""
    rows = len(sources[0].data)
    for source in sources:
        if (source.data.shape[0] if type(source.data) is Tensor else len(source.data)) != rows:
            raise ValueError(
                f"{source.place} has {len(source.data)} rows, but {sources[0].place} has {rows}."
            )
    if all(type(source.data) is list for source in sources):
        # Row by row, the cells are in the order of the result, so one pass writes all of it.
        values, widths = _read_lists(sources, options)
        return values, tuple(itertools.accumulate(widths, initial=0))
    columns = [
        _read_lists([source], options)[0] if type(source.data) is list else _finished(source)
        for source in sources
    ]
    common = options["dtype"]
    if common is None:
        found = [s.data if c is None else c for s, c in zip(sources, columns, strict=True)]
        voters = {column.dtype for column in found if column.shape[-1]} or {found[0].dtype}
        common = dtypes.promote(set(map(dtypes.as_torch, voters)))
    for index, (source, column) in enumerate(zip(sources, columns, strict=True)):
        if column is None or column.dtype is not common:
            own = dtypes.as_torch((source.data if column is None else column).dtype)
            fixed = {} if options["dtype"] or own is common else {"common_dtype": common}
            if type(source.data) is list:
                columns[index] = _read_lists([source], options, **fixed)[0]
            else:
                columns[index] = _read_buffer(source, options, **fixed)
    return join_columns(columns)


def _finished(source: Source) -> Any:
    """The column as a ``[rows, width]`` tensor, if it needs no reading."""
    data = source.data
    if type(data) is np.ndarray:
        data = dtypes.from_numpy(data)
    elif type(data) is Ragged and not data.offsets and data.nulls is None:
        data = data.values
    if type(data) is not Tensor or data.layout is not torch.strided:
        return None
    data = data[:, None] if data.ndim == 1 else data
    return data if data.ndim == 2 and source.width in (None, data.shape[1]) else None


def _read_lists(
    sources: Sequence[Source], options: dict[str, Any], **fixed: Any
) -> tuple[Tensor, list[int]]:
    count, rows = len(sources), len(sources[0].data)
    place = _RowByRow(tuple([source.place for source in sources]))
    cells: list[Any] = [None] * (count * rows)
    for index, source in enumerate(sources):
        cells[index::count] = _vectors(source)
    offsets = np.empty(len(cells) + 1, np.int64)
    walk = _ONE_AXIS.measure(cells)
    if walk.complete and walk.write_offsets(0, offsets):
        lengths = lengths_of(offsets)
    else:
        cells = [_vector(cell, place, index) for index, cell in enumerate(cells)]
        lengths = np.array([cell.shape[0] if type(cell) is Tensor else len(cell) for cell in cells])
    widths, missing = _widths(lengths.reshape(-1, count), sources, options["fill_null"])
    for index in missing.tolist():
        cells[index] = [None] * widths[index % count]
    packed = collate(cells, settings_for(options, pads=False, **fixed), place)
    if packed.ndim > 2:
        raise _not_a_vector(place.at(int(lengths.argmax())), cells[lengths.argmax()])
    return (packed.values if cells else packed).view(rows, sum(widths)), widths


def _vectors(source: Source) -> list[Any]:
    """A column of Python numbers as vectors, so that it can stay on the compiled path."""
    cells: list[Any] = source.data
    if cells and type(cells[0]) is not list and is_number(cells[0]):
        return [[cell] if type(cell) in (int, float, bool) else cell for cell in cells]
    return cells


def _vector(cell: Any, place: Place, index: int) -> Any:
    cell = plain(cell)
    if isinstance(cell, Tensor | np.ndarray) and cell.ndim <= 1:
        return cell if cell.ndim else cell.reshape(1)
    if isinstance(cell, list | tuple | range):
        return cell
    if cell is None or is_number(cell):
        return [] if cell is None else [cell]
    raise _not_a_vector(place.at(index), cell)


def _not_a_vector(path: str, found: Any) -> Exception:
    error = ValueError if isinstance(found, list | tuple | Tensor | np.ndarray) else TypeError
    return error(
        f"{path}: expected a vector or a number, got {describe(found)}. "
        "Leave other fields out with columns=."
    )


def _read_buffer(source: Source, options: dict[str, Any], **fixed: Any) -> Tensor:
    data, fill = source.data, options["fill_null"]
    if data.ndim > 2:
        raise _not_a_vector(source.place.at(0), data[0] if len(data) else data)
    if not isinstance(data, Ragged) or not data.offsets:
        width = data.shape[1] if data.ndim == 2 else 1
        if source.width not in (None, width):
            raise _wrong_width(source, 0, width, source.width)
        data = data._unfold(1) if isinstance(data, Ragged) else as_ragged(data, source.place)
    else:
        lengths = lengths_of(data._offsets.arrays()[0])
        (width,), missing = _widths(lengths[:, None], [source], fill)
        if len(missing):  # padding fills these
            options = options | {"padding": fill, "length": width}
    values: Tensor = collate(data, settings_for(options, pads=True, **fixed), source.place)
    return values.reshape(len(data), width)


def _widths(lengths: Array, sources: Sequence[Source], fill: Any) -> tuple[list[int], Array]:
    """The width of each column, and the cells that are missing, from ``[rows, columns]``."""
    none = np.zeros(0, np.int64)
    if not len(lengths):
        return [source.width or 0 for source in sources], none
    widths: list[int] = lengths[0].tolist()
    if 0 in widths:
        widths = lengths[(lengths > 0).argmax(axis=0), np.arange(len(sources))].tolist()
    for index, source in enumerate(sources):
        if source.width is not None:
            widths[index] = source.width
        elif not widths[index] and (type(source.data) is not list or source.data[0] is None):
            raise ValueError(
                f"{source.place.at(0)}: every vector of this column is missing, so its width is "
                "unknown. Pass widths and fill_null."
            )
    differs = lengths != widths
    if not differs.any():
        return widths, none
    wrong = differs if fill is None else differs & (lengths > 0)
    if wrong.any():
        row, index = divmod(int(wrong.argmax()), len(sources))
        raise _wrong_width(sources[index], row, lengths[row, index], widths[index])
    return widths, np.flatnonzero(differs)


def _wrong_width(source: Source, row: int, found: int, expected: int | None) -> ValueError:
    wanted = f"{source.place.at(row)}: expected a vector of width {expected}"
    if not found:
        return ValueError(f"{wanted}, got none. Pass fill_null to fill missing vectors.")
    reason = "like the column's first" if source.width is None else "as widths says"
    return ValueError(f"{wanted}, {reason}; got width {found}.")

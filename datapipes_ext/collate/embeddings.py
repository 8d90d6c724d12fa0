"""Making a `MultiEmbeddingTensor` of the vectors in a batch."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..checks import check_count
from ..containers import dtypes
from ..containers.dtypes import Array
from ..containers.embedding import MultiEmbeddingTensor, side_by_side
from ..containers.objects import Objects
from ..containers.ragged import Ragged
from ..containers.runs import UNLIMITED, lengths_of
from ..errors import Place, describe, listed, quote
from ..kernels import nested, warn_if_uncompiled
from ..tree import records
from .batches import collate
from .columns.plan import Axis
from .inputs.forms import Samples, as_batch, is_column, split_record
from .inputs.nodes import is_array, is_number, plain
from .options import check_options, settings_for
from .schema import as_ragged

Orientation: TypeAlias = Literal["rows", "columns"]
Widths: TypeAlias = Sequence[int] | Mapping[Any, int]
_ROOT = Place()
_ONE_AXIS = nested.Ruler([Axis()], False, UNLIMITED, UNLIMITED)


class _Source(NamedTuple):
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


class Builder:
    """The checked options of `to_multi_embedding`, and the work that they describe."""

    def __init__(
        self,
        columns: Sequence[Any] | None,
        into: str | None,
        widths: Widths | None,
        dtype: torch.dtype | None,
        fill_null: float | None,
        layout: Orientation | None,
        *,
        assumes_columns: bool,
    ) -> None:
        if isinstance(columns, str) or not isinstance(columns, Sequence | None):
            raise TypeError(
                f"columns must be a list of names or positions, got {describe(columns)}."
            )
        if columns is not None and len(set(columns)) != len(columns):
            raise ValueError(f"columns names a column twice: {describe(columns)}.")
        if not isinstance(into, str | None):
            raise TypeError(
                f"into must be the key to store the result under, got {describe(into)}."
            )
        if layout not in (None, "rows", "columns"):
            raise ValueError(f'layout must be "rows" or "columns", got {describe(layout)}.')
        if isinstance(widths, Mapping):
            widths = {key: check_count(f"widths[{quote(key)}]", w) for key, w in widths.items()}
        elif isinstance(widths, Sequence):
            widths = [check_count(f"widths[{i}]", width) for i, width in enumerate(widths)]
        elif widths is not None:
            raise TypeError(f"widths must be a list or a dict of ints, got {describe(widths)}.")
        self.columns = None if columns is None else list(columns)
        self.into = into
        self.widths = widths
        self.layout = layout
        # A stage gets samples from a loader as often as columns, so it assumes neither.
        self._assumes_columns = layout == "columns" or (assumes_columns and layout is None)
        self._takes_tensors_as_given = (
            self._assumes_columns and (columns, into, widths, dtype) == (None,) * 4
        )
        self.options: dict[str, Any] = {"dtype": dtype, "fill_null": fill_null}
        if dtype is not None or fill_null is not None:
            check_options(self.options, pads=False)

    def __call__(self, batch: Any) -> Any:
        if self._takes_tensors_as_given and type(batch) is list and _are_alike_tensors(batch):
            with contextlib.suppress(RuntimeError):  # the general path has the better message
                return MultiEmbeddingTensor.from_tensor_list(batch)
        warn_if_uncompiled()
        like, columns, from_rows = self._split(batch)
        keys = self._choose(like, columns)
        sources = []
        for key, width in zip(keys, self._widths_of(keys), strict=True):
            place = _ROOT.field(key, from_rows)
            data = columns[key]
            if type(data) is not Tensor or data.is_nested:
                data = as_batch(data, nan_is_null=self.options["fill_null"] is not None)
            if not is_column(data) or type(data) is Objects:
                raise TypeError(f"{place} is not a column of vectors: {describe(columns[key])}.")
            sources.append(_Source(data, place, width))
        if sources:
            values, bounds = _read_cells(sources, self.options)
        else:
            rows = len(batch) if from_rows else len(next(iter(columns.values()), ()))
            values, bounds = torch.empty(rows, 0, dtype=self.options["dtype"]), (0,)
        names = tuple(map(str, keys)) if keys and all(isinstance(k, str) for k in keys) else None
        result = MultiEmbeddingTensor._of(values, bounds, names)
        return result if self.into is None else self._store(result, like, columns, keys)

    def _split(self, batch: Any) -> tuple[Any, Mapping[Any, Any], bool]:
        """A sample record if there is one, the columns, and whether they came from rows."""
        data = as_batch(batch)
        split = split_record(data, _ROOT)
        if split is not None:
            return split.like, split.columns, bool(split.indices)
        if not is_column(data):
            raise TypeError(f"Expected a batch of rows or of columns, got {describe(batch)}.")
        if not len(data):
            keys = self.columns or (self.widths if isinstance(self.widths, Mapping) else None)
            return {}, {key: [] for key in keys or range(len(self.widths or ()))}, True
        if type(data) is list and self._lists_columns(batch, data):
            return None, dict(enumerate(data)), False
        if isinstance(data, Tensor | np.ndarray) and data.ndim > 1:
            return None, {index: data[:, index] for index in range(data.shape[1])}, True
        return None, _transpose(list(data)), True

    def _lists_columns(self, batch: Any, items: list[Any]) -> bool:
        if self.layout is not None:
            return self.layout == "columns"
        if not all(
            getattr(item, "ndim", 0) == 2 and not isinstance(item, Ragged) for item in items
        ):
            return False
        if (
            not self._assumes_columns
            or isinstance(batch, Samples)
            or hasattr(batch, "raw_iterator")
        ):
            raise ValueError(
                'This batch is a list of 2-D tensors. Pass layout="rows" if each is a sample of '
                'shape [columns, width], or layout="columns" if each is a column.'
            )
        return True

    def _choose(self, like: Any, columns: Mapping[Any, Any]) -> list[Any]:
        if self.columns is None:
            # The order of a mapping's keys can differ from one batch to the next.
            return _sorted(columns) if isinstance(like, Mapping) else list(columns)
        for key in self.columns:
            if key not in columns:
                raise ValueError(
                    f"columns names {quote(key)}, but the batch has {listed(columns)}."
                )
        return self.columns

    def _widths_of(self, keys: list[Any]) -> Sequence[int | None]:
        widths = self.widths or {}
        if isinstance(widths, Mapping) and widths.keys() <= set(keys):
            return [widths.get(key) for key in keys]
        if isinstance(widths, Mapping) or len(widths) != len(keys):
            raise ValueError(f"widths={widths} does not fit the columns {listed(keys)}.")
        return widths

    def _store(self, result: Any, like: Any, columns: Mapping[Any, Any], keys: list[Any]) -> Any:
        rest = {key: column for key, column in columns.items() if key not in keys}
        if self.into in rest:
            raise ValueError(f"into={self.into!r} would overwrite a column. Choose another key.")
        if isinstance(like, Mapping):
            return records.with_fields(like, rest | {self.into: result})
        named = {str(key) if isinstance(key, str) else key: value for key, value in rest.items()}
        return named | {self.into: result}


def _are_alike_tensors(items: list[Any]) -> bool:
    forms = {(item.ndim, item.dtype) if type(item) is Tensor else (0, None) for item in items}
    return len(forms) == 1 and forms.pop()[0] == 2


def _sorted(columns: Mapping[Any, Any]) -> list[Any]:
    if set(map(type, columns)) == {str}:
        return sorted(columns)
    return sorted(columns, key=lambda key: (isinstance(key, str), key))


def _transpose(rows: list[Any]) -> dict[int, list[Any]]:
    if set(map(type, rows)) != {list}:
        rows = list(map(plain, rows))
        for index, row in enumerate(rows):
            if not isinstance(row, list | tuple | range) and not is_array(row):
                raise TypeError(
                    f"{_ROOT.at(index)}: expected a record or a list, got {describe(row)}."
                )
    if len(set(map(len, rows))) > 1:
        index = next(i for i, row in enumerate(rows) if len(row) != len(rows[0]))
        raise ValueError(
            f"{_ROOT.at(index)}: expected {len(rows[0])} columns, like the first row; "
            f"got {len(rows[index])}."
        )
    return dict(enumerate(map(list, zip(*rows, strict=True))))


# Reading columns of vectors into one [rows, total width] tensor


def _read_cells(
    sources: Sequence[_Source], options: dict[str, Any]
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
    return side_by_side(columns)


def _finished(source: _Source) -> Any:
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
    sources: Sequence[_Source], options: dict[str, Any], **fixed: Any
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


def _vectors(source: _Source) -> list[Any]:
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


def _read_buffer(source: _Source, options: dict[str, Any], **fixed: Any) -> Tensor:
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


def _widths(lengths: Array, sources: Sequence[_Source], fill: Any) -> tuple[list[int], Array]:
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


def _wrong_width(source: _Source, row: int, found: int, expected: int | None) -> ValueError:
    wanted = f"{source.place.at(row)}: expected a vector of width {expected}"
    if not found:
        return ValueError(f"{wanted}, got none. Pass fill_null to fill missing vectors.")
    reason = "like the column's first" if source.width is None else "as widths says"
    return ValueError(f"{wanted}, {reason}; got width {found}.")

"""Finding the columns of a `MultiEmbeddingTensor` in a batch."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..checks import check_count
from ..containers.embedding import MultiEmbeddingTensor
from ..containers.objects import Objects
from ..containers.ragged import Ragged
from ..errors import Place, describe, listed, quote
from ..kernels import warn_if_uncompiled
from ..tree import records
from .cells import Source, read_cells
from .inputs.forms import Samples, as_batch, is_column, split_record
from .inputs.nodes import is_array, plain
from .options import check_options

Orientation: TypeAlias = Literal["rows", "columns"]
Widths: TypeAlias = Sequence[int] | Mapping[Any, int]
_ROOT = Place()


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
            sources.append(Source(data, place, width))
        if sources:
            values, bounds = read_cells(sources, self.options)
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

"""Rows of a stored column that have been chosen but not gathered.

Padding them gathers and pads in one pass, and never touches what truncation cuts.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .columns import Column, Packed
from .dtypes import Array
from .nesting import Nesting
from .ragged import Ragged
from .runs import from_words, place_words, word_of
from .values import check_fill, choose_dtype


class Selection:
    __slots__ = ("axes", "dtype", "rows", "words")

    def __init__(
        self, words: Array, dtype: torch.dtype, axes: Sequence[Array], rows: Array
    ) -> None:
        self.words, self.dtype, self.axes, self.rows = words, dtype, axes, rows

    def gather(self) -> Ragged:
        return Ragged._from_column(Selected(self, Nesting(len(self.rows))).pack())


class Selected(Column):
    __slots__ = ("selection", "starts")

    def __init__(self, selection: Selection, nesting: Nesting) -> None:
        self.selection = selection
        self.nesting = nesting
        self.starts: Any = nesting.extend(selection.axes, selection.rows)

    def pack(self) -> Packed:
        values = from_words(self.selection.words, self.selection.dtype)
        return Packed(self.nesting, values, self.starts).pack()

    def pad_directly(self) -> Tensor | None:
        nesting, words, dtype = self.nesting, self.selection.words, self.selection.dtype
        options = nesting.options
        if options.dtype and choose_dtype(nesting, (dtype,), python=False)[0] is not dtype:
            return None
        if options.padding:
            check_fill(nesting, "padding", options.padding, dtype)
        nesting.check_size(dtype.itemsize, words.shape[1:])
        fill, offsets = word_of(options.padding, dtype), nesting.offsets[-1]
        padded = place_words(words, self.starts, offsets, nesting.targets(), nesting.shape, fill)
        return from_words(padded, dtype)

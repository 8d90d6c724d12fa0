"""Rows of a stored column that have been chosen but not gathered.

Padding them gathers and pads in one pass, and never touches what truncation cuts.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .chunks import Chunks
from .columns import Column, Packed
from .dtypes import Array
from .nesting import Nesting
from .ragged import Ragged
from .runs import from_words, word_of


class Selection:
    __slots__ = ("axes", "dtype", "rows", "words")

    def __init__(
        self, words: Chunks, dtype: torch.dtype, axes: Sequence[Array], rows: Array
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
        words, dtype = self.selection.words, self.selection.dtype
        self.nesting.check_size(1, words.dense)
        values = from_words(words.gather(self.starts, self.nesting.offsets[-1]), dtype)
        return Packed(self.nesting, values).pack()

    def pad_directly(self) -> Tensor | None:
        nesting, words, dtype = self.nesting, self.selection.words, self.selection.dtype
        if not self._pads_as_it_is(dtype, words.dense):
            return None
        fill, offsets = word_of(nesting.options.padding, dtype), nesting.offsets[-1]
        padded = words.place(self.starts, offsets, nesting.targets(), nesting.shape, fill)
        return from_words(padded, dtype)

"""Where the documents of a batch go, once they are laid end to end in rows of one length."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..containers.dtypes import Array
from ..containers.placement import move
from ..containers.runs import corrupt_offsets, lengths_of, longest_length, place_runs
from ..kernels import sequences

# On the CPU, integers and bools come as arrays, which cost less to handle than tensors.
Values: TypeAlias = Array | Tensor

_MAX_CELLS = 2**31 - 1  # attention kernels take int32 boundaries
_CPU = torch.device("cpu")
_NONE = np.empty(0, np.int32)
_WIDENED = frozenset(map(np.dtype, ["int32", "int64", "uint16", "uint32"]))


def _uses_loops(device: torch.device) -> bool:
    return device == _CPU


class Segments:
    """Rows of `length` cells, cut into segments: documents, and the filler after them.

    Filler is cut into segments no longer than the longest document, so that its positions never
    pass the model's limit. All sizes come from offsets on the host, so no device is waited for.

    Args:
        rows: offsets that divide the documents into rows.
        documents: offsets that divide the tokens into documents.
        length: the cells in a row, or None for as many as the fullest row needs.
        multiple_of: what that length is rounded up to.
    """

    def __init__(
        self,
        rows: Array,
        documents: Array,
        length: int | None,
        device: torch.device,
        multiple_of: int = 1,
    ) -> None:
        self.longest = max(longest_length(documents), 1)
        length = longest_length(documents[rows]) if length is None else length
        length += -length % multiple_of
        self.shape, self.device = (len(rows) - 1, length), device
        self._uses_loops = _uses_loops(device)
        self.cells = self.shape[0] * length
        if not 0 < self.cells <= _MAX_CELLS:
            raise ValueError(
                f"join_sequences would make {self.cells:,} cells, and it makes from 1 to "
                f"{_MAX_CELLS:,}. "
                + ("Use smaller batches." if self.cells else "No row has tokens.")
            )
        bounds = np.empty(len(documents) + len(rows) + self.cells // self.longest, np.int32)
        self._starts = np.empty(len(rows), np.int64)
        count = sequences.mark_segments(rows, documents, length, self.longest, bounds, self._starts)
        if count < 0 and not 0 <= rows[-1 - count] <= rows[-count] < len(documents):
            raise corrupt_offsets()
        if count < 0:
            raise ValueError(
                f"Row {-1 - count} has {lengths_of(documents[rows])[-1 - count]:,} tokens, but "
                f"length is {length:,}. Raise length, or fill the rows with pack_sequences."
            )
        self._bounds, self._tokens = bounds[: count + 1], documents.item(-1)

    def bounds(self) -> Tensor:
        """The cell at which each segment starts, counted over all rows, and then the end."""
        return torch.from_numpy(self._bounds) if self._uses_loops else self._upload(self._bounds)

    def number(self, first: int) -> tuple[Tensor, Tensor]:
        """Each cell's position in its segment, counted from `first`, and its segment."""
        if self._uses_loops:
            positions, ids = np.empty(self.shape, np.int64), np.empty(self.shape, np.int32)
            sequences.number_cells(self._bounds, first, positions, ids)
            return torch.from_numpy(positions), torch.from_numpy(ids)
        bounds = self.bounds().long()
        segments = torch.repeat_interleave(bounds.diff(), output_size=self.cells)
        counted = torch.arange(first, first + self.cells, device=self.device) - bounds[segments]
        return counted.view(self.shape), segments.int().view(self.shape)

    def spread(self, values: Values, fill: int) -> Tensor:
        """The values of the tokens in their cells, and `fill` in the others."""
        targets = np.arange(self.shape[0], dtype=np.int64) * self.shape[1]
        values = torch.as_tensor(values)
        if fill < 0 and not values.is_floating_point():
            values = values.long()
        return place_runs(values, self._starts[:-1], self._starts, targets, self.shape, fill)

    def spread_as_int64(self, values: Values, fill: int, *, from_second: bool = False) -> Tensor:
        """As `spread` does. With `from_second`, each segment's first cell gets `fill` too."""
        if not (self._uses_loops and isinstance(values, np.ndarray)):
            cells = self.spread(torch.as_tensor(values).long(), fill)
            if from_second:
                cells.view(-1).index_fill_(0, self._upload(self._bounds[:-1]).long(), fill)
            return cells
        if len(values) != self._tokens:
            raise corrupt_offsets()
        if values.dtype not in _WIDENED or not values.flags.c_contiguous:
            values = values.astype(np.int64)
        out = np.empty(self.shape, np.int64)
        sequences.widen_rows(
            values, self._starts, fill, self._bounds if from_second else _NONE, out
        )
        return torch.from_numpy(out)

    def _upload(self, array: Array) -> Tensor:
        return move(torch.from_numpy(array), self.device)


def chained(parts: Sequence[Array]) -> Array:
    """The offsets of several lists of runs, one after another."""
    offsets = np.concatenate(parts)
    return offsets[: sequences.chain_offsets(offsets, np.array([*map(len, parts)], np.int64))]

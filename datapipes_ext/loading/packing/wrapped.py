"""``overflow="wrap"``: rows that are cuts of one stream of tokens, and need no plan."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...batching.orders import Permutation
from ...batching.packing import Pieces, Tally
from ...containers.dtypes import Array
from ...tables.list_index import ListIndex
from ..model.index import Index
from ..model.orders import Order
from ..model.seeds import seed_from
from ..model.step import Pass, Step
from ..steps.planned import refuse_other_size
from .options import PackingOptions
from .planned import PackedRows, documents_of


class WrappedPacking(Order):
    """The documents of a table or a map-style pipe, end to end in their own order.

    A shuffled pass begins at a random token and goes round to it again, so that the cuts move. It
    gives the full rows in a random order, and then the one that is not full.
    """

    name = "pack_sequences"

    def __init__(self, source: Step, packing: PackingOptions) -> None:
        super().__init__(source)
        self.packing, self.shuffles = packing, packing.shuffle
        self.documents, self.document_count = documents_of(source, packing.by), len(source)
        self.tokens = self.token_index.items

    @functools.cached_property
    def token_index(self) -> ListIndex:
        return self.documents.index()

    def __getstate__(self) -> dict[str, Any]:
        # The index looks into the table's files, which a spawned worker opens again.
        return {name: value for name, value in vars(self).items() if name != "token_index"}

    def options(self) -> dict[str, Any]:
        return self.packing.of_rows() | {"tokens": self.tokens}

    @property
    def tally(self) -> Tally:
        rows = -(-self.tokens // self.packing.packer.length)
        tally = self.packing.packer.tally(self.documents.lengths)
        return tally._replace(rows=rows, packed_tokens=self.tokens)

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        source = self.source.index(pass_)
        refuse_other_size(source, self.document_count)
        seed = seed_from(self.packing.seed, pass_.seed, pass_.number) if self.shuffles else None
        return _WrappedRows(self, source, seed)


class _WrappedRows(PackedRows):
    def __init__(self, step: WrappedPacking, source: Index, seed: int | None) -> None:
        self._step, self._seed, self._length = step, seed, step.packing.packer.length
        self._shift = 0 if seed is None else seed % max(min(self._length, step.tokens), 1)
        super().__init__(step.packing, source, -(-step.tokens // self._length))
        self.documents = step.documents

    @functools.cached_property
    def _order(self) -> Callable[[Array], Array]:
        assert self._seed is not None
        return Permutation(self._step.tokens // self._length, self._seed).take

    def units(self, rows: Array) -> tuple[Array, Array]:
        if self._seed is not None:
            rows, full = rows.copy(), rows < self._step.tokens // self._length
            rows[full] = self._order(rows[full])
        starts = rows * self._length
        return starts, np.minimum(starts + self._length, self._step.tokens)

    def cut(self, starts: Array, stops: Array) -> tuple[Pieces, Array]:
        # A row that passes the end of the stream goes on at its start, and so is two cuts.
        end = self._step.tokens
        begins = (starts + self._shift) % end
        ends = begins + (stops - starts)
        cuts, (passing,) = np.arange(len(starts) + 1), (ends > end).nonzero()
        if len(passing):
            begins = np.insert(begins, passing + 1, 0)
            ends = np.insert(ends.clip(max=end), passing + 1, ends[passing] - end)
            cuts += passing.searchsorted(cuts)
        *pieces, offsets = self._step.token_index.cut(begins, ends)
        return Pieces(*pieces), offsets[cuts]

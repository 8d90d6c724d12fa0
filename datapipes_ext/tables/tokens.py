"""The lists of a column as one stream of tokens, which can be cut anywhere."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..containers.deferred import Numbers
from ..containers.dtypes import Array
from ..containers.runs import corrupt_offsets, expand, offsets_of
from .list_index import ListIndex

if TYPE_CHECKING:
    from .store import Store


class Cuts(NamedTuple):
    """Piece i is ``sizes[i]`` tokens of ``rows[i]``, from its token ``firsts[i]`` on."""

    rows: Array
    firsts: Array
    sizes: Array
    offsets: Array  # these divide the pieces among the cuts


class TokenStream:
    """Documents end to end. Its `size` is the number of their tokens."""

    def __init__(self, index: ListIndex) -> None:
        self._index, self.size = index, index.items

    @classmethod
    def of_lengths(cls, lengths: Array) -> "TokenStream":
        return cls(ListIndex.of_offsets([offsets_of(lengths)]))

    @classmethod
    def of_column(cls, store: "Store", name: Any) -> "TokenStream":
        """The stream of a column of lists. Unless the table is a view, this reads none of them."""
        column = store.columns[name]
        is_lists = isinstance(column, Numbers) and column.axes
        if is_lists and store.rows is None and column.index is None:
            outer = column.axes[0]
            return cls(outer if type(outer) is ListIndex else ListIndex.of_offsets(outer.arrays))
        lengths = store.lengths(name)
        assert lengths is not None
        return cls.of_lengths(lengths)

    def cut(self, starts: Array, stops: Array) -> Cuts:
        """The pieces of documents from each start to its stop, which must be greater."""
        first_rows = self._index.find(starts)
        counts = self._index.find(stops - 1) - first_rows + 1
        if counts.min(initial=1) < 1:
            raise corrupt_offsets()
        offsets = offsets_of(counts)
        rows = expand(first_rows, offsets)
        bounds = self._index.bounds(rows)
        begins = np.maximum(bounds[1:-1:2], starts.repeat(counts))
        sizes = np.minimum(bounds[2::2], stops.repeat(counts)) - begins
        firsts = begins - bounds[1:-1:2]
        if sizes.all():
            return Cuts(rows, firsts, sizes, offsets)
        kept = sizes > 0  # an empty document has no piece
        return Cuts(rows[kept], firsts[kept], sizes[kept], offsets_of(kept)[offsets])

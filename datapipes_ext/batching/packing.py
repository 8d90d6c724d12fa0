"""Planning which documents share a row of tokens, from their lengths alone."""

from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from ..checks import check_count
from ..containers.dtypes import Array
from ..containers.runs import choose_runs, expand, lengths_of, offsets_of
from ..errors import describe, listed
from ..kernels import sequences
from .orders import Shuffler

Overflow: TypeAlias = Literal["raise", "split", "truncate", "drop", "wrap"]

# With fewer pieces than this for each size, swapping pieces of one size changes too few rows.
_PIECES_PER_SIZE = 8
_NO_WISHES, _NO_DRAWS = np.empty(0, np.int64), np.empty(0, np.uint32)


class Pieces(NamedTuple):
    """Piece i is ``sizes[i]`` tokens of ``documents[i]``, from its token ``firsts[i]`` on."""

    documents: Array
    firsts: Array
    sizes: Array

    def take(self, chosen: Array) -> "Pieces":
        return Pieces(*(array[chosen].astype(np.int64, copy=False) for array in self))


class Packing(NamedTuple):
    """Row i holds the pieces ``order[offsets[i]:offsets[i + 1]]``."""

    pieces: Pieces
    order: Array
    offsets: Array


class Tally(NamedTuple):
    """What has become of some documents."""

    documents: int = 0
    tokens: int = 0
    empty: int = 0
    too_long: int = 0
    lost_tokens: int = 0
    rows: int = 0
    packed_tokens: int = 0  # those in the rows
    unlabelled: int = 0  # long documents that are left out, as a cut leaves them with no label

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*map(sum, zip(self, other, strict=True)))


class Packer:
    """Cuts documents as `overflow` says, and fills rows of `length` tokens with the pieces."""

    def __init__(self, length: int, overflow: Overflow) -> None:
        if overflow not in get_args(Overflow):
            raise ValueError(
                f"overflow must be one of {listed(get_args(Overflow))}, got {describe(overflow)}."
            )
        self.length, self.overflow = check_count("length", length, 1), overflow

    def tally(self, lengths: Array, first_document: int = 0, unlabelled: int = 0) -> Tally:
        """Count what `cut` loses, and refuse long documents if `overflow` says so."""
        long = np.flatnonzero(lengths > self.length)
        if len(long) and self.overflow == "raise":
            raise ValueError(
                f"{len(long):,} of {len(lengths):,} documents have more than length={self.length} "
                f"tokens. The first is document {first_document + long[0]}, and the longest has "
                f'{lengths.max():,}. Raise length, or pass overflow="split" (cut them into '
                'pieces), "truncate" (lose their ends), "drop" (leave them out) or "wrap" (let '
                "all documents run on from row to row)."
            )
        lost = int(lengths[long].sum()) if self.overflow in ("truncate", "drop") else 0
        lost -= (len(long) - unlabelled) * self.length * (self.overflow == "truncate")
        empty = len(lengths) - int(np.count_nonzero(lengths))
        return Tally(
            len(lengths), int(lengths.sum()), empty, len(long), lost, unlabelled=unlabelled
        )

    def cut(self, lengths: Array) -> Pieces:
        """The pieces to pack, in the order of their documents. An empty document has none."""
        lengths = lengths.astype(np.int64, copy=False)
        pieces = Pieces(np.arange(len(lengths)), np.zeros(len(lengths), np.int64), lengths)
        if self.overflow == "split" and lengths.max(initial=0) > self.length:
            return _cut_at_multiples(pieces, pieces.firsts, self.length)
        if self.overflow == "truncate":
            pieces = pieces._replace(sizes=np.minimum(lengths, self.length))
        kept = (lengths > 0) & (lengths <= self.length) if self.overflow == "drop" else lengths
        return pieces if kept.all() else pieces.take(np.flatnonzero(kept))

    def pack(self, pieces: Pieces, shuffler: Shuffler | None) -> Packing:
        if self.overflow == "wrap":
            return self._wrap(pieces, shuffler)
        sizes = pieces.sizes.astype(np.int64, copy=False)
        slots, offsets, ends = self._fill(sizes, shuffler)
        rows = len(offsets) - 1
        # The rows come longest document first, and have to be spread over the epoch.
        spread = (shuffler or Shuffler(0)).permutation(rows)
        draws = shuffler.words((len(sizes) + 1) // 2).view(np.uint32) if shuffler else _NO_DRAWS
        if not shuffler:  # so that the documents of a row come from one part of the source
            slots, offsets = _choose_rows(slots, offsets, spread)
        sequences.deal(sizes, ends, ends.copy(), draws, np.empty_like(slots), slots)
        if not shuffler:  # a row stands where its middle document does
            spread = np.argsort(slots[(offsets[:-1] + offsets[1:] - 1) // 2])
        return Packing(pieces, *_choose_rows(slots, offsets, spread))

    def count_rows(self, pieces: Pieces, shuffler: Shuffler | None) -> int:
        """How many rows `pack` makes."""
        if self.overflow == "wrap":
            return -(-int(pieces.sizes.sum()) // self.length)
        return len(self._fill(pieces.sizes, shuffler)[1]) - 1

    def row_count_varies(self, pieces: Pieces) -> bool:
        """Whether one shuffle may need more rows than another."""
        return self.overflow != "wrap" and _is_sparse(np.bincount(pieces.sizes))

    def hold_back(self, packing: Packing, batch_size: int, waited: int) -> tuple[Packing, Pieces]:
        """Whole batches, and the pieces of at least one row that wait for more documents.

        Those are the last rows if documents wrap. Otherwise they are the emptiest, but for rows
        with one of the first `waited` pieces, which have waited once already.
        """
        pieces, order, offsets = packing
        ranked = np.arange(len(offsets) - 1)
        if self.overflow != "wrap":
            filled, old = (
                lengths_of(offsets_of(values)[offsets])
                for values in (pieces.sizes[order], order < waited)
            )
            ranked = np.lexsort((-filled, old == 0))
        ready = max(len(ranked) - 1, 0) // batch_size * batch_size
        sent, kept = _choose_rows(order, offsets, np.sort(ranked[:ready]))
        waiting = np.ones(len(order), np.bool_)
        waiting[sent] = False
        return Packing(pieces, sent, kept), pieces.take(np.flatnonzero(waiting))

    def _fill(self, sizes: Array, shuffler: Shuffler | None) -> tuple[Array, Array, Array]:
        """The sizes in each row, the rows' offsets, and how many pieces are at most each size."""
        counts = np.bincount(sizes, minlength=1)
        ends = np.cumsum(counts)
        below = np.maximum(np.arange(len(counts)) - (counts == 0), 0)
        wishes = _NO_WISHES
        if shuffler and _is_sparse(counts):
            wishes = sizes[shuffler.permutation(len(sizes))].astype(np.int64, copy=False)
        slots, offsets = np.empty(len(sizes), np.int64), np.empty(len(sizes) + 1, np.int64)
        rows = sequences.fill_rows(counts, below, self.length, wishes, slots, offsets)
        return slots, offsets[: rows + 1], ends

    def _wrap(self, pieces: Pieces, shuffler: Shuffler | None) -> Packing:
        if shuffler:
            pieces = pieces.take(shuffler.permutation(len(pieces.sizes)))
        pieces = _cut_at_multiples(pieces, offsets_of(pieces.sizes)[:-1], self.length)
        begins_row = offsets_of(pieces.sizes) % self.length == 0
        begins_row[-1] = True
        order, offsets = np.arange(len(pieces.sizes)), np.flatnonzero(begins_row)
        if shuffler and len(offsets) > 2:  # the last row, which is not full, stays last
            rows = np.append(shuffler.permutation(len(offsets) - 2), len(offsets) - 2)
            order, offsets = _choose_rows(order, offsets, rows)
        return Packing(pieces, order, offsets)


def _choose_rows(items: Array, offsets: Array, rows: Array) -> tuple[Array, Array]:
    starts, kept, _ = choose_runs(offsets, rows)
    return items.take(expand(starts, kept)), kept


def _is_sparse(counts: Array) -> bool:
    return bool(counts.sum() < _PIECES_PER_SIZE * np.count_nonzero(counts))


def _cut_at_multiples(pieces: Pieces, starts: Array, length: int) -> Pieces:
    """Put piece i at cell ``starts[i]``, and cut it wherever it crosses a multiple of `length`."""
    cells = starts % length
    counts = (cells + pieces.sizes + (length - 1)) // length
    offsets = offsets_of(counts)
    # Each part's first token, which for the first part of a piece starts out negative.
    begins = expand(np.zeros(len(counts), np.int64), offsets) * length - cells.repeat(counts)
    ends = np.minimum(begins + length, pieces.sizes.repeat(counts))
    np.maximum(begins, 0, out=begins)
    ends -= begins
    begins += pieces.firsts.repeat(counts)
    return Pieces(pieces.documents.repeat(counts), begins, ends)

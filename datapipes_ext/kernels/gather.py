# cython: language_level=3, annotation_typing=False, boundscheck=False, wraparound=False
# cython: initializedcheck=False, cdivision=True
"""Loops that gather chosen rows from stored columns. Their C types are in ``gather.pxd``.

A stored column is in pieces that stay where they are, such as the chunks of a mapped Arrow file.
Nobody has checked its offsets, so each loop checks each run as it comes to it.
"""

from math import prod
from typing import Any

from numpy import arange, count_nonzero, cumsum, empty, int64, ndarray, putmask, require, uint8
from numpy.typing import NDArray

# The calls for a larger column cost little beside its copy, which threads can then share.
_MOST_BYTES = 4 << 20
_ZEROS = bytes(64)


class Piece:
    """An array that a loop can reach without acquiring its buffer for every row."""

    def __init__(self) -> None:
        self.data: NDArray[Any]  # the bytes of values
        self.narrow: memoryview  # offsets, if they are int32
        self.wide: memoryview  # or else
        self.is_wide = False
        self.lowest = self.highest = 0  # the first offset and the last
        self.first_item = 0  # of the items that its offsets divide, among those of all pieces


class Directory:
    """Finds the piece that holds a position, given how many positions each piece has."""

    def __init__(self, counts: list[int]) -> None:
        firsts, total = cumsum([0, *counts], dtype=int64)[: len(counts)], sum(counts)
        # A table of where each stretch of positions begins mostly leaves nothing to search.
        self.shift = (total // (8 * len(counts))).bit_length()
        stretches = arange((total >> self.shift) + 2, dtype=int64) << self.shift
        self.table = (firsts.searchsorted(stretches, "right") - 1).astype(int64)
        self.firsts = firsts

    def find(self, position: int) -> int:
        """`position` must be from 0 to the number of positions."""
        which: int = self.table[position >> self.shift]
        span = self.table[(position >> self.shift) + 1] - which + 1
        while span > 1:
            half = span // 2
            which += half * (self.firsts[which + half] <= position)
            span -= half
        return which


class Runs:
    """Offsets in pieces. Each piece may start anywhere, and its items follow those of the last."""

    def __init__(self, arrays: list[NDArray[Any]]) -> None:
        self.arrays = [_in_order(array) for array in arrays]
        self.pieces: list[Piece] = []
        self.count = self.items = 0
        for array in self.arrays:
            if not (len(array) and 0 <= array.item(0) <= array.item(-1) < 2**56):
                raise ValueError("Offsets must be 0 or more, and never decrease.")
            piece = Piece()
            # A memoryview gives ints that cannot overflow, even where the loop is not compiled.
            if array.itemsize == 8:
                piece.wide, piece.is_wide = array.data, True
            else:
                piece.narrow = array.data
            piece.lowest, piece.highest = array.item(0), array.item(-1)
            piece.first_item = self.items
            self.pieces.append(piece)
            self.count += len(array) - 1
            self.items += piece.highest - piece.lowest
        if len(arrays) > 1:
            self.directory = Directory([len(array) - 1 for array in arrays])

    def __reduce__(self) -> tuple[Any, ...]:
        return Runs, (self.arrays,)

    def choose(
        self, chosen: NDArray[Any], limit: int, tail: bool, starts: NDArray[Any], kept: NDArray[Any]
    ) -> int:
        """Write the starts and offsets of the chosen runs, each cut to `limit` items.

        Returns the longest of them, or -1 at a bad run.
        """
        pieces = len(self.pieces)
        if len(starts) != len(chosen) or len(kept) != len(chosen) + 1 or not pieces:
            return -1
        piece = self.pieces[0]
        if pieces == 1:
            self._touch(piece, chosen)
        kept[0] = total = longest = 0
        for index in range(len(chosen)):
            run = chosen[index]
            if run < 0 or run >= self.count:
                return -1
            if pieces > 1:
                which = self.directory.find(run)
                piece = self.pieces[which]
                run -= self.directory.firsts[which]
            start = piece.wide[run] if piece.is_wide else piece.narrow[run]
            stop = piece.wide[run + 1] if piece.is_wide else piece.narrow[run + 1]
            if not piece.lowest <= start <= stop <= piece.highest:
                return -1
            length = min(stop - start, limit)
            starts[index] = (stop - length if tail else start) - piece.lowest + piece.first_item
            total += length
            if total < 0:
                return -1
            kept[index + 1] = total
            longest = max(longest, length)
        return longest

    def _touch(self, piece: Piece, chosen: NDArray[Any]) -> None:
        """Read the offsets in a loop so short that the processor fetches them side by side."""
        seen = 0
        for index in range(len(chosen) if len(chosen) <= 1024 else 0):  # more would not stay
            run = chosen[index]
            if 0 <= run < self.count:
                seen |= piece.wide[run] if piece.is_wide else piece.narrow[run]
        self.seen = seen  # or the compiler would leave all of this out


class Chunks:
    """An array in pieces, which agree in their dtype and in all axes but the first."""

    def __init__(self, arrays: list[NDArray[Any]]) -> None:
        filled = [array for array in arrays if len(array)] or arrays[:1]
        self.arrays = [_in_order(array) for array in filled]
        first = self.arrays[0]
        self.dtype, self.dense = first.dtype, first.shape[1:]
        self.cells = prod(self.dense)  # in an item
        self.width = self.cells * first.itemsize  # of an item, in bytes
        self.pieces: list[Piece] = []
        self.count = 0
        for array in self.arrays:
            piece = Piece()
            piece.data = array.reshape(-1).view(uint8)
            self.pieces.append(piece)
            self.count += len(array)
        if len(filled) > 1:
            self.directory = Directory([len(array) for array in filled])

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunks, (self.arrays,)

    def copy(
        self,
        starts: NDArray[Any],
        offsets: NDArray[Any],
        targets: NDArray[Any],
        out: Any,
        gap: Any = None,
    ) -> bool:
        """Copy run i from item ``starts[i]`` to item ``targets[i]`` of the bytes `out`.

        No run may span two pieces. Returns false at a bad run.

        The end of a loop over a short run costs more than its copy, as no processor can predict
        it. So if the targets rise and `out` is filled with the 64 bytes `gap`, runs are copied in
        blocks of that size, and `gap` then covers what was too much.
        """
        count, width, pieces = len(starts), self.width, len(self.pieces)
        if len(offsets) != count + 1 or len(targets) < count or (gap is not None and len(gap) < 64):
            return False
        if not width:
            return True
        room = len(out) // width
        piece = self.pieces[0]
        for first in range(0, count, 128):
            last = min(first + 128, count)
            self._touch(starts, offsets, first, last)
            for index in range(first, last):
                start, target = starts[index], targets[index]
                length = offsets[index + 1] - offsets[index]
                if not (0 <= length <= room and 0 <= target <= room - length):
                    return False
                if not 0 <= start <= self.count:
                    return False
                if pieces > 1:
                    which = self.directory.find(start)
                    piece = self.pieces[which]
                    start -= self.directory.firsts[which]
                start, target, length = start * width, target * width, length * width
                spare = min(len(piece.data) - start, len(out) - target) - length
                if spare < 0:
                    return False
                if gap is None or spare < 64 or length > 1024:
                    _copy(piece.data, start, out, target, length)
                    continue
                done = 0
                while not done or done < length:
                    _copy(piece.data, start + done, out, target + done, 64)
                    done += 64
                _copy(gap, 0, out, target + length, 64)
        return True

    def _touch(self, starts: NDArray[Any], offsets: NDArray[Any], first: int, last: int) -> None:
        """Read a few bytes of the blocks of each run, as `Runs._touch` reads offsets."""
        piece, pieces, seen = self.pieces[0], len(self.pieces), 0
        for index in range(first, last):
            start = starts[index]
            if pieces > 1 and 0 <= start <= self.count:
                which = self.directory.find(start)
                piece = self.pieces[which]
                start -= self.directory.firsts[which]
            start *= self.width
            stop = start + ((offsets[index + 1] - offsets[index]) * self.width | 63)
            if 0 <= start <= stop < len(piece.data):
                seen |= piece.data[start] | piece.data[(start + stop) >> 1] | piece.data[stop]
        self.seen = seen


def _in_order(array: NDArray[Any]) -> NDArray[Any]:
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else require(array, None, ["C", "A"])


def _are_consecutive(rows: NDArray[Any]) -> bool:
    for index in range(1, len(rows)):
        if rows[index] != rows[index - 1] + 1:
            return False
    return len(rows) > 0


def _copy(source: NDArray[Any], start: int, out: Any, target: int, length: int) -> None:
    for at in range(length):
        out[target + at] = source[start + at]


class Rule:
    """What is done to the column at `index` of a batch. By default it is gathered as it is.

    Args:
        axis: ``(limit, tail, left, length, multiple)`` for its lists, if it has any.
        padding: a scalar of the column's dtype. With None, lists go back to back.
        null: a scalar for each null. With None, a null is kept if `keeps_nulls`, or else refused.
        dtype: the dtype to which the values are cast, if any.
        bounds: the range outside which that cast is refused, if it can change a value.
    """

    def __init__(
        self,
        index: int = 0,
        axis: tuple[Any, ...] = (2**63 - 1, False, False, None, 1),
        padding: Any = None,
        null: Any = None,
        dtype: Any = None,
        bounds: tuple[Any, Any] | None = None,
        most_cells: int = 2**62,
        keeps_nulls: bool = True,
        masks: bool = False,
        is_plain: bool = False,
    ) -> None:
        self.limit, self.tail, self.left, length, self.multiple = axis
        self.length = -1 if length is None else length
        self.index, self.null, self.dtype, self.most_cells = index, null, dtype, most_cells
        self.keeps_nulls, self.masks, self.is_plain = keeps_nulls, masks, is_plain
        self.bounds = bounds
        self.pads = padding is not None
        self.padding = padding if self.pads and any(padding.tobytes()) else None
        self.gap = _ZEROS if self.padding is None else padding.tobytes() * 64


_AS_IT_IS = Rule()


class Gatherer:
    """Gathers the same rows from one column after another, with one set of work arrays."""

    def __init__(self, rows: NDArray[Any]) -> None:
        self.given, self.rows = rows, rows
        self.offsets: Any = None
        self.is_run = _are_consecutive(self.rows)

    def _make_work_arrays(self) -> None:
        if self.offsets is None:
            self.starts, self.targets = empty(len(self.rows), int64), empty(len(self.rows), int64)
            self.offsets = empty(len(self.rows) + 1, int64)
            self.kept = self.offsets

    def gather(self, column: Any, rule: Rule) -> tuple[Any, Any, Any] | None:
        """The values, the offsets of each axis, and the mask if padded or else the nulls.

        It is None for a column that needs more than this loop does, or an error.
        """
        axes, chunks, missing = column.axes, column.values, column.nulls
        if len(axes) > 1 or type(chunks) is not Chunks:
            return None
        offsets = []
        mask = nulls = None
        if axes:
            self._make_work_arrays()
            runs = axes[0]
            longest = runs.choose(self.rows, rule.limit, rule.tail, self.starts, self.kept)
            shape = self._place(longest, rule, chunks)
            if shape is None:
                return None
            values = self._copied(chunks, shape, rule)
            if missing is not None:
                nulls = self._copied(missing, shape, _AS_IT_IS)
            if rule.masks:
                mask = self._mask(shape)
            if not rule.is_plain:
                offsets.append(self.offsets.copy())
        elif chunks.cells > rule.most_cells // max(len(self.rows), 1):
            return None
        else:
            values = self._taken(chunks)
            if missing is not None:
                nulls = self._taken(missing)
        if values is None or (missing is not None and nulls is None):
            return None
        if nulls is not None and rule.null is not None:
            putmask(values, nulls, rule.null)
        elif nulls is not None and rule.keeps_nulls:
            mask = nulls
        elif nulls is not None and count_nonzero(nulls):
            return None
        bounds = rule.bounds if values.size else None
        if bounds and not (bounds[0] <= values.min().item() and values.max().item() <= bounds[1]):
            return None
        return values if rule.dtype is None else values.astype(rule.dtype), offsets, mask

    def _place(self, longest: int, rule: Rule, chunks: Chunks) -> tuple[int, ...] | None:
        """Write where each run goes, and return the shape."""
        count = len(self.rows)
        size = longest if rule.length < 0 else rule.length
        if not 0 <= longest <= size <= _MOST_BYTES or rule.multiple > _MOST_BYTES:
            return None
        size = (size + rule.multiple - 1) // rule.multiple * rule.multiple
        self.cells = count * size if rule.pads else int(self.kept[count])
        if self.cells > _MOST_BYTES // max(chunks.width, 1):
            return None
        if self.cells * chunks.cells > rule.most_cells:
            return None
        for index in range(count):
            target = index * size if rule.pads else self.kept[index]
            if rule.left:
                target += size - (self.kept[index + 1] - self.kept[index])
            self.targets[index] = target
        if rule.pads:
            return count, size
        return (self.cells,)

    def _copied(self, chunks: Chunks, shape: tuple[int, ...], rule: Rule) -> Any:
        # Zeroed bytes need no view of another type, and each tensor gets a storage of its own.
        # Empty ones would all have one address, which torch.save refuses.
        memory = bytearray(max(self.cells * chunks.width, 1))
        values = ndarray(shape + chunks.dense, chunks.dtype, memory)
        if rule.padding is not None:
            values.fill(rule.padding)
        is_copied = chunks.copy(self.starts, self.kept, self.targets, memory, rule.gap)
        return values if is_copied else None

    def _mask(self, shape: tuple[int, ...]) -> NDArray[Any]:
        memory = bytearray(max(self.cells, 1))
        cells = memory
        for index in range(len(self.rows)):
            target = self.targets[index]
            for cell in range(target, target + self.kept[index + 1] - self.kept[index]):
                cells[cell] = 1
        return ndarray(shape, bool, memory)

    def _taken(self, chunks: Chunks) -> Any:
        """One item for each row."""
        count, is_whole = len(self.rows), len(chunks.pieces) == 1
        if self.is_run and 0 <= self.rows[0] <= chunks.count:
            which = 0 if is_whole else chunks.directory.find(self.rows[0])
            array, start = chunks.arrays[which], self.rows[0]
            start -= 0 if is_whole else chunks.directory.firsts[which]
            if 0 <= start <= len(array) - count:
                return array[start : start + count].copy()
        if is_whole:
            return chunks.arrays[0].take(self.given, 0)
        if count > _MOST_BYTES // max(chunks.width, 1):
            return None
        self._make_work_arrays()
        for index in range(count):
            self.starts[index] = self.rows[index]
            self.targets[index] = self.kept[index] = index
        self.kept[count] = self.cells = count
        return self._copied(chunks, (count,), _AS_IT_IS)


def gather_columns(rules: list[Rule], columns: list[Any], finish: Any) -> list[int]:
    """Replace the selections in `columns` that have a rule with what `Gatherer.gather` gives.

    Under a plain rule, that is ``finish(values)``. Returns the places of the others, and of those
    that are left as they were.
    """
    unfinished = []
    gatherer = None
    for rule in rules:
        if not 0 <= rule.index < len(columns):
            raise IndexError(rule.index)
        selection = columns[rule.index]
        rows = selection.rows
        if gatherer is None or gatherer.given is not rows:
            gatherer = Gatherer(rows)
        gathered = gatherer.gather(selection.source, rule)
        if gathered is not None:
            columns[rule.index] = finish(gathered[0]) if rule.is_plain else gathered
        if gathered is None or not rule.is_plain:
            unfinished.append(rule.index)
    return unfinished

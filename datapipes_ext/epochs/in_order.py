"""Reading a map-style pipe from end to end, in order or shuffled."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..batching.orders import Shuffler
from ..batching.planner import fixed_offsets
from ..collate.inputs.forms import Samples
from ..containers.dtypes import Array
from . import fingerprints
from .context import Context
from .indexed import Batched, Indexed, Mapped, Moved, read_row
from .reading import Reading, Seeking
from .sources import known_length
from .stages import Map, Move, OneToOne, Shuffling


class Items(Seeking):
    """The items of a map-style pipe, which cannot be split to even out the ranks."""

    takes_seed = asks_for_shard = splits = False

    def __init__(self, rows: Indexed) -> None:
        self.rows, self.inputs = rows, (rows,)

    def _order(self, context: Context) -> Sequence[Any]:
        return range(len(self.rows))

    def total(self, context: Context) -> int:
        return max(len(self.rows) - sum(leg.position for leg in context.legs), 0)

    def read(self, context: Context) -> Iterator[Any]:
        order, taken = self._order(context), sum(leg.position for leg in context.legs)
        for step in context.steps(len(order) - taken):
            yield read_row(self.rows, order[taken + step])


class Shuffled(Items, Shuffling):
    """The same in a random order."""

    takes_seed = True

    def __init__(self, rows: Indexed, indices: Sequence[Any] | None) -> None:
        super().__init__(rows)
        self.indices = range(len(rows)) if indices is None else list(indices)

    def signature(self, version: int) -> str:
        return "pipe(set_seed)"

    def fingerprint(self) -> str:
        return "" if type(self.indices) is range else fingerprints.of_data(self.indices)

    def _order(self, context: Context) -> Sequence[Any]:
        if not self.enabled:
            return self.indices
        indices, generator = self.indices, self.generator(context)
        if context.format_1:  # the order of torch's shuffle, which takes 20 times as long
            return generator.sample(indices, len(indices))[::-1]
        order = Shuffler(generator.getrandbits(63)).permutation(len(indices))
        return order.data if type(indices) is range else [indices[at] for at in order.data]

    def total(self, context: Context) -> int:
        return max(len(self.indices) - sum(leg.position for leg in context.legs), 0)

    def __repr__(self) -> str:
        return f"{self.rows!r}.shuffle()"


class _Batches(Seeking):
    def __init__(self, batched: Batched) -> None:
        self.batched = batched

    def _bounds(self, context: Context) -> tuple[Array, Array]:
        batched = self.batched
        if context.format_1:  # which did not even these out
            context = context._replace(format_1=False).uneven()
        rows = min(len(batched.inputs[0]), len(batched) * batched.batch_size)
        offsets = fixed_offsets(rows, batched.batch_size)
        return context.remaining(
            offsets[:-1], offsets[1:], shuffled=False, drop_last=batched.drop_last
        )

    def total(self, context: Context) -> int:
        batched = self.batched
        if context.legs or context.format_1:
            return len(self._bounds(context)[0])
        rows = len(batched.inputs[0])
        return context.even_count(len(batched), rows, shuffled=False, drop_last=batched.drop_last)

    def read(self, context: Context) -> Iterator[Any]:
        (starts, stops), take = self._bounds(context), self.batched.inputs[0].take
        first, last = starts.data, stops.data  # these give Python's ints
        for step in context.steps(len(starts)):
            yield Samples(take(range(first[step], last[step])))


def _reading(rows: Indexed) -> Reading:
    """The last steps become stages, so that a move looks ahead and a batch can be split."""
    if isinstance(rows, Mapped):
        return Map(_reading(rows.inputs[0]), rows.function)
    if isinstance(rows, Moved):
        return Move(_reading(rows.inputs[0]), rows.target, rows.prefetch)
    return _Batches(rows) if isinstance(rows, Batched) else Items(rows)


class InOrder(OneToOne):
    """A map-style pipe as a reading. A state names it only at the end of a chain."""

    def __init__(self, rows: Indexed, *, named: bool = False) -> None:
        self.rows, self.named = rows, named
        self._reading = _Unsized(rows) if known_length(rows) is None else _reading(rows)
        super().__init__(self._reading)
        self.inputs = (rows,)

    @property
    def source(self) -> Reading:
        return self._reading

    def signature(self, version: int) -> str:
        return f"source({known_length(self.rows)} items)" if self.named else ""

    def read(self, context: Context) -> Iterator[Any]:
        return self._reading.read(context)

    def __repr__(self) -> str:
        return repr(self.rows)


class _Unsized(Reading):
    def __init__(self, rows: Indexed) -> None:
        self.rows = rows

    def read(self, context: Context) -> Iterator[Any]:
        return iter(self.rows)

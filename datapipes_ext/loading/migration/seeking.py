"""The pipes that used to resume by arithmetic, as indexes of their old items."""

import collections
import functools
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...batching.mixing import interleave, quotas
from ...batching.orders import Shuffler
from ...batching.planner import fixed_offsets
from ..model.index import Choice, Index, Left, Subset
from ..model.orders import Order, Remainder
from ..model.ranges import ENDLESS, Items, as_array
from ..model.step import Pass, Step
from ..steps.batches import Batch, Gather
from ..steps.cycles import PASSES_PER_EPOCH, Cycle, Passes
from ..steps.headers import First, Header
from ..steps.joins import Concat, EndToEnd, Zip
from ..steps.maps import Map
from ..steps.mixes import Mix
from ..steps.planned import Planned
from ..steps.shuffles import Picked, Shuffle
from . import planning
from .legs import Context, Leg
from .seeds import seed_from, shuffle_seed
from .signatures import is_map_style


class Old(Step):
    """The old items of a pipe, in the order of the readers' turns."""

    keeps_items = True

    def __init__(self, source: Step, context: Context) -> None:
        super().__init__(source)
        self.context = context

    def index(self, pass_: Pass, left: Left = None) -> Index:
        return index_of(self.source, pass_, self.context)

    def plan_ahead(self, pass_: Pass) -> None:
        """Today's plans would be of no use."""

    def __repr__(self) -> str:
        return repr(self.source)


class Rest(Order, Old):
    """What the earlier legs have left of an epoch, as one order."""

    def arrange(self, pass_: Pass, shape: Mapping[str, int]) -> Index:
        return index_of(self.source, pass_, self.context)

    def index(self, pass_: Pass, left: Left = None) -> Index:
        return _Uncounted(self, pass_, left)


class _Uncounted(Remainder):
    def passes(self, wanted: Subset) -> collections.Counter[Any]:
        raise TypeError("passes is not known in an epoch that an earlier release began.")


def index_of(step: Step, pass_: Pass, context: Context) -> Index:
    match step:
        case Gather() | Planned():
            return _planned(step, pass_, context)
        case Batch():
            return _batches(step, pass_, context)
        case Shuffle():
            size = len(step.source if step.indices is None else step.indices)
            order = functools.partial(_shuffled, step, pass_, context, size)
            return _untaken(Picked(step.source.index(pass_), size, order), context)
        case _ if is_map_style(step) and not isinstance(step, Map):
            return _untaken(step.index(pass_), context)
        case Concat():
            return _concat(step, pass_, context)
        case Cycle():
            return _cycle(step, pass_, context)
        case Mix():
            return _Mixed(step, pass_, context)
        case Header():
            steps = step.limit - sum(-(-leg.position // leg.ranks) for leg in context.legs)
            source = index_of(step.source, pass_, context)
            return First(source, max(steps, 0) * context.readers.ranks)
        case Zip():
            context = paired(step, pass_, context)
    return step.with_inputs(*(Old(each, context) for each in step.inputs)).index(pass_)


def _planned(step: Gather | Planned, pass_: Pass, context: Context) -> Index:
    rows: Any = step.source
    if step.has("is_slow"):
        from . import parquet  # only now, since it loads pyarrow

        if rows.is_slow:
            return parquet.batches(rows, pass_, context)
        rows = planning.kept_with(step, "packing", functools.partial(parquet.packing, rows))
    elif not planning.is_packed(step):
        return planning.Sampling.of(step, format_1=context.format_1).batches(pass_, context)
    elif rows.packing.packer.overflow == "wrap":
        make = functools.partial(planning.Wrapping, rows.source, planning.old_packing(rows.packing))
        rows = planning.kept_with(step, "packing", make)
    elif rows.packing.packer.overflow == "truncate":
        rows = planning.kept_with(step, "packing", functools.partial(planning.truncating, rows))
    return planning.packed_batches(rows, pass_, context)


def _batches(step: Batch, pass_: Pass, context: Context) -> Index:
    if context.format_1:  # which did not even these out
        context = context._replace(format_1=False).uneven()
    offsets = fixed_offsets(min(len(step.source), len(step) * step.batch_size), step.batch_size)
    bounds = context.batches(offsets[:-1], offsets[1:], drop_last=step.drop_last, in_runs=False)
    return planning.Batches(step.source.index(pass_), *bounds, step.fetch)


def _shuffled(step: Shuffle, pass_: Pass, context: Context, size: int) -> Callable[[Items], Items]:
    generator = random.Random(shuffle_seed(pass_, context.numbers[id(step)]))
    if context.format_1:
        order = as_array(generator.sample(range(size), size)[::-1])
    else:
        order = Shuffler(generator.getrandbits(63)).permutation(size)
    if (indices := step.indices) is None:
        return order.take
    return lambda items: [indices[at] for at in order.take(items).tolist()]


def _untaken(index: Index, context: Context) -> Index:
    """What is left of items that were never split."""
    taken = sum(leg.position for leg in context.legs)
    return planning.picked(index, max(index.size - taken, 0), lambda items: as_array(items) + taken)


def paired(step: Zip, pass_: Pass | None, context: Context) -> Context:
    """The context in which all sides of a zip agreed on which of their items is which."""
    if context.format_1:
        return context
    in_turns = context._replace(in_turns=True)
    if pass_ is not None and all(map(_splits, step.sides)):
        sizes = {index_of(side, pass_, context.alone()).size for side in step.sides}
        if len(sizes) == 1:
            return in_turns  # they all split the same batches
    return in_turns.uneven()


def _splits(step: Step) -> bool:
    return _splits(step.source) if isinstance(step, Map) else isinstance(step, Batch | Planned)


def _unfinished(
    size_of: Callable[[int, Context], int], count: int, context: Context, *, alike: bool
) -> tuple[int, Context]:
    """The first of `count` parts that the legs did not finish, and the legs that were in it."""
    part, own = 0, tuple[Leg, ...]()
    for leg in context.legs:
        position = leg.position
        while part < count and position >= (size := size_of(part, context.during(leg, own))):
            passed = 1 if own or not alike else position // size if size else count
            part, position, own = part + passed, position - passed * size, ()
        own += (leg._replace(position=position),)
    return part, context._replace(legs=own)


def _concat(step: Concat, pass_: Pass, context: Context) -> Index:
    def size_of(part: int, context: Context) -> int:
        return index_of(step.inputs[part], pass_, context).size

    part, begun = _unfinished(size_of, len(step.inputs), context, alike=False)
    contexts = begun, *[context._replace(legs=())] * len(step.inputs)
    parts = zip(step.inputs[part:], contexts, strict=False)
    return EndToEnd([index_of(each, pass_, own) for each, own in parts])


def pass_numbers(step: Cycle, epoch: int) -> range:
    first = epoch * (step.times or PASSES_PER_EPOCH)
    return range(first, first + (ENDLESS if step.times is None else step.times))


def _cycle(step: Cycle, pass_: Pass, context: Context) -> Index:
    numbers = pass_numbers(step, pass_.number)
    context = context.uneven() if step.endless else context

    def size_of(part: int, context: Context) -> int:
        return index_of(step.source, pass_._replace(number=numbers[part]), context).size

    part, begun = _unfinished(size_of, len(numbers), context, alike=True)
    # A run without end goes over to today's orders once it has finished the pass.
    is_new = step.endless and context.is_rest
    later = step.source if is_new else Old(step.source, context._replace(legs=()))
    parts = (Old(step.source, begun), numbers[part : part + 1]), (later, numbers[part + 1 :])
    return EndToEnd([Passes(source, pass_, own, None) for source, own in parts])


def pass_over(pass_: Pass, source: int, number: int) -> Pass:
    """A pass over a source of a mix. Each after the first had a seed of its own."""
    return pass_._replace(seed=seed_from(pass_.seed, source, number) >> 1) if number else pass_


class _Mixed(Choice):
    """The items of all sources stood in one line, of which each reader had an unbroken run."""

    def __init__(self, step: Mix, pass_: Pass, context: Context) -> None:
        self._step, self._pass, self._alone = step, pass_, context.alone()
        self._input = functools.lru_cache(2 * len(step.inputs))(self._make_input)
        self._sizes = [self._input(source, 0).size for source in range(len(step.inputs))]
        counts = quotas(self._sizes, step.weights, step.stop) if step.weights else self._sizes
        line = interleave(counts, Shuffler(step.seed))
        places, rest = np.arange(len(line)), context.after(context.legs)
        items = line[rest.batches(places, places + 1, drop_last=False, in_runs=True)[0]]
        firsts = np.cumsum([0, *counts])
        sources = firsts.searchsorted(items, "right") - 1
        # To even out the ranks, it went on with a source that repeats or has items to spare.
        self.size = context.leg(False).evened(len(items), False)
        more = self.size - len(items)
        pairs = enumerate(zip(self._sizes, counts, strict=True))
        spares = (n for n, (size, count) in pairs if count > size or 0 < count <= size - more)
        spare = next(spares, int(np.argmax(counts)))
        turns = slice(None) if context.in_turns else context.turns(self.size)
        self._numbers = np.append(items - firsts[sources], counts[spare] + np.arange(more))[turns]
        self._sources = np.append(sources, np.full(more, spare))[turns]

    def _make_input(self, source: int, number: int) -> Index:
        pass_ = pass_over(self._pass, source, number)
        return index_of(self._step.inputs[source], pass_, self._alone)

    def locate(self, item: int) -> tuple[tuple[int, int], int]:
        source = self._sources.item(item)
        passes, at = divmod(self._numbers.item(item), self._sizes[source])
        return (source, passes), at

    def input(self, key: tuple[int, int]) -> Index:
        return self._input(*key)

    def stretch(self, item: int) -> range:
        return range(self.size)

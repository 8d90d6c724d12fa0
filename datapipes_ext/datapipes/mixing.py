"""`mix`: drawing on several sources in fixed proportions."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, overload

from torch.utils.data import IterableDataset

from ..batching.mixing import Stop, check_stop, check_weights, mixed_rows, quotas
from ..batching.orders import Shuffler
from ..checks import check_seed
from ..epochs.context import Context
from ..epochs.indexed import Indexed, read_row
from ..epochs.mixing import MixedRows, SameColumns, SeekingMix, spell_options
from ..epochs.mixing_streams import StreamMix
from ..epochs.reading import is_endless
from ..epochs.sources import known_length
from ..errors import describe
from ..tables.base import store_of, table_like
from .pipes import IterPipe, MapPipe, as_datapipe
from .wrappers import as_reading

if TYPE_CHECKING:
    from .tabular import Table

Weights = Sequence[float] | None


@overload
def mix(
    sources: Sequence["Table"], weights: Weights = None, *, stop: Stop = "all", seed: int = 0
) -> "Table": ...
@overload
def mix(
    sources: Sequence[IterableDataset[Any]],
    weights: Weights = None,
    *,
    stop: Stop = "all",
    seed: int = 0,
) -> IterPipe[Any]: ...
@overload
def mix(
    sources: Sequence[Iterable[Any]], weights: Weights = None, *, stop: Stop = "all", seed: int = 0
) -> Any: ...
def mix(sources: Any, weights: Weights = None, *, stop: Stop = "all", seed: int = 0) -> Any:
    """Take rows from several sources in fixed proportions, which hold from the first rows on.

    >>> "".join(mix([list("abcdef"), list("X")], weights=[3, 1]))
    'abXcdeXf'

    Tables give a `Table` that copies no values, map-style datasets give a map-style pipe, and
    anything else gives a pipe of the sources' items. Each source stays in its order.

    Args:
        sources: a list of tables, datasets or pipes, with the same columns.
        weights: the share of each source, in rows or items and not in tokens. By default they
            are the sources' sizes, so that each row comes once.
        stop: ``"all"`` repeats the sources that end early until the last has ended.
            ``"first"`` ends with the first source, and repeats nothing.
        seed: fixes how the sources take turns, and which rows a table or dataset gives when only
            a part of it is needed.
    """
    if not isinstance(sources, list | tuple) or not sources:
        raise TypeError(f"mix needs a list of one or more sources, got {describe(sources)}.")
    check_stop(stop)
    seed = check_seed(seed)
    shares = None if weights is None else check_weights(weights, len(sources))
    pipes = [_as_pipe(source, number) for number, source in enumerate(sources)]
    if all(isinstance(pipe, MapPipe) and known_length(pipe) is not None for pipe in pipes):
        return _mix_rows([pipe.rows for pipe in pipes], shares, stop, seed)
    readings = [*map(as_reading, pipes)]
    seeks = all(each.seeks and not is_endless(each.total(Context(even=False))) for each in readings)
    return IterPipe((SeekingMix if seeks else StreamMix)(readings, shares, stop, seed))


def _as_pipe(source: Any, number: int) -> Any:
    try:
        return as_datapipe(source)
    except TypeError as error:
        raise TypeError(f"Source {number} of the mix: {error}") from None


def _mix_rows(sources: list[Indexed], weights: list[float] | None, stop: Stop, seed: int) -> Any:
    sizes = [*map(len, sources)]
    rows = mixed_rows(sizes, quotas(sizes, weights, stop), Shuffler(seed))
    tables = [store for source in sources if (store := store_of(source.dataset)) is not None]
    if len(tables) == len(sources):
        # A table of no rows may not know its columns, so it stands in with the others'.
        model = next((table for table in tables if len(table)), tables[0])
        first, *others = (table if len(table) else model.take(slice(0)) for table in tables)
        return table_like(sources[0].dataset, first.joined(*others).take(rows))
    columns = SameColumns()
    for number, source in enumerate(sources):
        if len(source):
            columns.check(number, read_row(source, 0))
    return MapPipe(MixedRows(sources, rows, spell_options(weights, stop, seed)))

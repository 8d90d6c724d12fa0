"""`mix`: drawing on several sources in fixed proportions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, overload

from torch.utils.data import IterableDataset

from ..batching.mixing import Stop, check_stop, check_weights, mixed_rows, quotas, refuse_empty
from ..batching.orders import Shuffler
from ..checks import check_seed
from ..errors import describe, quote
from ..loading.model.step import Step
from ..loading.sources.datasets import store_behind
from ..loading.steps.mixes import Mix, MixedRows, SameColumns
from ..tables.base import table_like
from .pipes import IterPipe, MapPipe, as_datapipe

if TYPE_CHECKING:
    from .tabular import Table

Weights = Sequence[float] | None


@overload
def mix(
    sources: Mapping[str, Any],
    weights: Mapping[str, float] | None = None,
    *,
    stop: Stop = "all",
    seed: int = 0,
) -> IterPipe[Any]: ...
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
def mix(sources: Any, weights: Any = None, *, stop: Stop = "all", seed: int = 0) -> Any:
    """Take rows from several sources in fixed proportions, which hold from the first rows on.

    >>> "".join(mix([list("abcdef"), list("X")], weights=[3, 1]))
    'abXcdeXf'
    >>> endless = mix({"letters": list("abc"), "digits": list("1")}, stop="never")
    >>> sorted(endless.header(8))
    ['1', '1', 'a', 'a', 'b', 'b', 'c', 'c']

    A list of tables gives a `Table` that copies no values, and a list of map-style datasets a
    map-style pipe. Those have the same rows in every epoch. Anything else gives a pipe of the
    sources' items, in which each source goes on from one pass or epoch into the next.

    Args:
        sources: a list of tables, datasets or pipes with the same columns, or a dict that names
            them. With names and ``stop="never"``, a state resumes with other weights and sources.
        weights: the share of each source, in rows or items and not in tokens, as a list or a dict
            by name. By default they are the sources' sizes, so that each row comes once.
        stop: ``"all"`` repeats the sources that end early until the last has ended.
            ``"first"`` ends with the first source, and repeats nothing. ``"never"`` has no end.
        seed: fixes how the sources take turns, and which rows a list of tables or datasets gives
            when only a part of one is needed.
    """
    named = isinstance(sources, Mapping) and all(isinstance(name, str) for name in sources)
    if not (named or isinstance(sources, list | tuple)) or not sources:
        raise TypeError(
            "mix needs a list of one or more sources, or a dict of them by name; got "
            f"{describe(sources)}."
        )
    check_stop(stop)
    given, seed = sources if named else dict(enumerate(sources)), check_seed(seed)
    shares = None if weights is None else check_weights(weights, list(given), named=named)
    pipes = {name: _as_pipe(source, name) for name, source in given.items()}
    has_rows = all(isinstance(pipe, MapPipe) and pipe.step.indexed for pipe in pipes.values())
    if has_rows and not named and stop != "never":
        return _mix_rows([pipe.step for pipe in pipes.values()], shares, stop, seed)
    return IterPipe(Mix({name: pipe.step for name, pipe in pipes.items()}, shares, stop, seed))


def _as_pipe(source: Any, name: Any) -> Any:
    try:
        return as_datapipe(source)
    except TypeError as error:
        raise TypeError(f"Source {quote(name)} of the mix: {error}") from None


def _mix_rows(sources: list[Step], weights: list[float] | None, stop: Stop, seed: int) -> Any:
    sizes = [*map(len, sources)]
    for number, (size, weight) in enumerate(zip(sizes, weights or (), strict=False)):
        if weight and not size:
            raise refuse_empty(number)
    counts = sizes if weights is None else quotas(sizes, weights, stop)
    rows = mixed_rows(sizes, counts, Shuffler(seed))
    is_sample = any(0 < count < size for count, size in zip(counts, sizes, strict=True))
    stores = [store for source in sources if (store := store_behind(source)) is not None]
    if len(stores) == len(sources):
        # A table of no rows may not know its columns, so it stands in with the others'.
        model = next((store for store in stores if len(store)), stores[0])
        first, *others = (store if len(store) else model.take(slice(0)) for store in stores)
        mixed = first.joined(*others).take(rows)
        mixed.is_sample = is_sample or any(store.is_sample for store in stores)
        return table_like(sources[0].data, mixed)  # type: ignore[attr-defined]
    columns = SameColumns()
    for number, source in enumerate(sources):
        if len(source):
            columns.check(number, source.get(0))
    options = {"weights": weights, "stop": stop, "seed": seed}
    return MapPipe(MixedRows(sources, rows, options, is_sample=is_sample))

"""The steps that give an iter-style pipe, from a pipe of either style."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypedDict, TypeVar

from torch.utils.data import MapDataPipe

from ..batching.packing import Overflow
from ..batching.planner import Limits
from ..batching.sizing import Size, Sizing
from ..checks import check_count
from ..collate.sizes import By
from ..containers.packed import PackedBatch
from ..errors import describe
from ..loading.model.step import Step
from ..loading.packing.choosing import packed
from ..loading.packing.options import PackingOptions
from ..loading.steps.cycles import cycled
from ..loading.steps.filters import Filter, ShardingFilter, Unbatch
from ..loading.steps.headers import Header
from ..loading.steps.planned import Bucket

if TYPE_CHECKING:
    from .pipes import IterPipe

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class SequenceOptions(TypedDict, total=False):
    by: Any
    overflow: Overflow
    shuffle: bool
    seed: int
    drop_last: bool
    pool: int | None
    balance: bool


class StreamSteps(Generic[T_co]):
    step: Step

    def _then(self, step: Step) -> "IterPipe[Any]":
        raise NotImplementedError

    def filter(self, filter_fn: Callable[..., Any], input_col: Any = None) -> "IterPipe[T_co]":
        """Keep the items for which `filter_fn` of the item, or of its `input_col`, is true."""
        return self._then(Filter(self.step, check_function("filter", filter_fn), input_col))

    def unbatch(self, unbatch_level: int = 1) -> "IterPipe[Any]":
        """Give the rows of each batch, `unbatch_level` levels down, or all the way with -1."""
        levels = check_count("unbatch_level", unbatch_level, -1)
        return self._then(Unbatch(self.step, levels))

    def sharding_filter(self) -> "IterPipe[T_co]":
        """Give each worker and rank its own items. It belongs after any shuffle.

        An indexed pipe is shared out without it, except under torch's `DataLoader`.
        """
        return self._then(ShardingFilter(self.step))

    def bucket_by_size(
        self,
        batch_size: int | None = None,
        *,
        max_cells: float | None = None,
        by: By = None,
        max_length: Size = None,
        multiple_of: Size = None,
        pool: int = 1000,
        shuffle: bool = True,
        seed: int = 0,
    ) -> "IterPipe[list[T_co]]":
        """Batch a stream, putting rows of like size together within each `pool` of rows.

        `by` is a column name or a size function; by default all ragged fields count. The other
        options are those of `BatchPlanner`.
        """
        sizes = Limits(batch_size, max_cells), Sizing(max_length, multiple_of)
        return self._then(Bucket(self.step, *sizes, by=by, pool=pool, shuffle=shuffle, seed=seed))

    def pack_sequences(
        self,
        length: int,
        batch_size: int = 1,
        *,
        by: Any = None,
        overflow: Overflow = "raise",
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        pool: int | None = None,
        balance: bool = False,
    ) -> "IterPipe[PackedBatch]":
        """Fill rows of `length` tokens with whole documents, and batch `batch_size` of the rows.

        >>> documents = as_datapipe([{"input_ids": ids} for ids in ([1, 2, 3], [4, 5], [6])])
        >>> [batch["input_ids"].tolist() for batch in documents.pack_sequences(4)]
        [[[[1, 2, 3], [6]]], [[[4, 5]]]]

        A token field becomes a `Ragged` of ``[batch_size, documents, tokens]``, and any other has
        a value for each document. `join_sequences` makes a model's inputs from that.

        Args:
            by: the token field, ``input_ids`` by default. Lists as long as it are cut with it.
            overflow: for a document longer than `length`: ``"raise"``, ``"split"`` it into
                pieces, ``"truncate"`` it, ``"drop"`` it, or ``"wrap"`` all documents from one row
                into the next.
            shuffle: pack other documents together in each epoch, and shuffle the rows.
            seed: with the epoch, it fixes the packing.
            drop_last: drop the batch that is not full, and those left over among ranks.
            pool: pack this many documents at a time, as they are read, rather than measure all
                of them now. A stream always does, 10,000 by default.
            balance: give the ranks of a step batches whose attention costs about as much.
        """
        options = PackingOptions(
            length,
            batch_size,
            by=by,
            overflow=overflow,
            shuffle=shuffle,
            seed=seed,
            drop_last=drop_last,
            pool=pool,
            balance=balance,
        )
        return self._then(packed(self.step, options, map_style=isinstance(self, MapDataPipe)))

    def cycle(self, count: int | None = None) -> "IterPipe[T_co]":
        """Go through the pipe `count` times, or without end. Each time is a new epoch."""
        times = None if count is None else check_count("count", count)
        return self._then(cycled(self.step, times))

    def header(self, limit: int | None = 10) -> "IterPipe[T_co]":
        """Stop after `limit` items on each rank, however many workers it has. None is no limit."""
        if limit is None:
            return self._then(self.step)
        return self._then(Header(self.step, check_count("limit", limit)))


def check_function(step: str, function: T) -> T:
    if not callable(function):
        raise TypeError(f"{step} needs a function, got {describe(function)}.")
    return function

"""Batching a stream: `batch` and `bucket_by_size`."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..batching.orders import Shuffler
from ..batching.planner import Limits, Planner
from ..batching.sizing import SizeRule, Sizing
from ..checks import check_count, check_seed
from ..collate.inputs.forms import Samples
from ..collate.sizes import By, measure_rows, names_in
from ..errors import describe
from .context import Context
from .reading import ENDLESS, Reading, is_endless, known_count
from .seeds import seed_of
from .stages import Stage


class _Batching(Stage):
    """Where the length is known, a reader splits a batch to make as many as the other ranks."""

    batch_size: int | None  # None if batches vary, and so cannot be counted
    drop_last = False

    def _batches(self, rows: Iterator[Any], context: Context) -> Iterator[list[Any]]:
        raise NotImplementedError

    def _counts(self, context: Context) -> tuple[int, int]:
        """How many batches this reader's rows make, and how many it is to make of them."""
        if self.batch_size is None:
            raise TypeError("The number of batches depends on the rows.")
        size, shard = self.batch_size, context.shard

        def rows_of(rank: int) -> int:
            return self.source.count(context.uneven()._replace(shard=shard._replace(rank=rank)))

        rows = rows_of(shard.rank)
        if is_endless(rows):
            return ENDLESS, ENDLESS
        own = rows // size if self.drop_last else -(-rows // size)
        if context.even is False or context.format_1 or shard.ranks == 1:
            return own, own
        # The first rank has the most rows, and the last the fewest.
        if self.drop_last:
            return own, min(own, rows_of(shard.ranks - 1) // size)
        return own, max(own, min(-(-rows_of(0) // size), rows))

    def count(self, context: Context) -> int:
        return self._counts(context)[1]

    def read(self, context: Context) -> Iterator[Any]:
        batches = self._batches(self.source.items(context.uneven()), context)
        if context.shard.ranks == 1 or known_count(self, context) is None:
            return batches
        own, wanted = self._counts(context)
        if wanted < own:
            return itertools.islice(batches, wanted)
        return _split(batches, wanted - own) if wanted > own else batches


def _split(batches: Iterator[list[Any]], missing: int) -> Iterator[list[Any]]:
    for batch in batches:
        parts = min(missing + 1, len(batch))
        missing -= parts - 1
        for part in range(parts):
            yield Samples(batch[len(batch) * part // parts : len(batch) * (part + 1) // parts])


class Batch(_Batching):
    batch_size: int

    def __init__(self, source: Reading, batch_size: int, drop_last: bool) -> None:
        super().__init__(source)
        self.batch_size, self.drop_last, self.resumes = batch_size, drop_last, source.resumes

    def signature(self, version: int) -> str:
        return f"pipe(batch_size={self.batch_size}, drop_last={self.drop_last})"

    def _batches(self, rows: Iterator[Any], context: Context) -> Iterator[list[Any]]:
        while len(batch := Samples(itertools.islice(rows, self.batch_size))) == self.batch_size:
            yield batch
        if batch and not self.drop_last:
            yield batch

    def __repr__(self) -> str:
        return f"{self.source!r}.batch({self.batch_size}{', drop_last=True' * self.drop_last})"


class Bucket(_Batching):
    """Puts rows of like size together within each `pool` of rows."""

    takes_seed = True

    def __init__(
        self,
        source: Reading,
        limits: Limits,
        sizing: Sizing,
        *,
        by: By,
        pool: int,
        shuffle: bool,
        seed: int,
    ) -> None:
        if not (by is None or callable(by) or names_in(by)):
            raise TypeError(f"On a stream, by is a column name or a function; got {describe(by)}.")
        super().__init__(source)
        self.limits, self.sizing, self.by = limits, sizing, by
        self.batch_size = limits.batch_size if limits.max_cells is None else None
        self.pool = check_count("pool", pool, 1)
        self.shuffles, self.seed, self.runs_user_code = (
            bool(shuffle),
            check_seed(seed),
            callable(by),
        )

    def signature(self, version: int) -> str:
        by = self.by
        by = getattr(by, "__qualname__", type(by).__name__) if callable(by) else by
        limits = f"batch_size={self.limits.batch_size}, max_cells={self.limits.max_cells}"
        order = f"pool={self.pool}, shuffle={self.shuffles}, seed={self.seed}"
        return f"source({limits}, by={by}, {order}{self.sizing.signature * (version > 1)})"

    def padded_by(self, rule: SizeRule) -> Reading:
        changed = copy.copy(self)
        changed.sizing = self.sizing.following(rule) if self.limits.max_cells else self.sizing
        return changed

    def _batches(self, stream: Iterator[Any], context: Context) -> Iterator[list[Any]]:
        seed = seed_of(self, context)
        seeds = context.seeds if seed is None else (seed,)
        shuffler = Shuffler(self.seed, *seeds) if self.shuffles else None
        rows: list[Any] = []
        more = True
        while more:
            waiting = len(rows)
            rows += itertools.islice(stream, self.pool)
            more = len(rows) == waiting + self.pool
            extents = measure_rows(rows, self.by)
            extents = extents if context.format_1 else self.sizing.padded(extents)
            # Rows that would make a short batch wait for the next pool.
            planner = Planner(len(rows), self.limits, extents, groups=True, drop_last=more)
            plan, left = planner.plan(shuffler), np.ones(len(rows), np.bool_)
            for batch in plan.batches(range(len(plan.starts))):
                left[batch] = False
                yield Samples([rows[row] for row in batch.tolist()])
            rows = list(itertools.compress(rows, left))

    def __repr__(self) -> str:
        return f"{self.source!r}.bucket_by_size({self.limits!r})"

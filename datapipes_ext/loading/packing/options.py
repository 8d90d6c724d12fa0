"""The options of `pack_sequences`, and the batches that they make of pieces of documents."""

import itertools
from collections.abc import Iterator
from typing import Any

from ...batching.packing import Overflow, Packer, Pieces
from ...checks import check_count, check_seed
from ...containers.dtypes import Array
from ...containers.packed import in_rows
from ...errors import describe, quote
from .documents import Documents


class PackingOptions:
    def __init__(
        self,
        length: int,
        batch_size: int,
        *,
        by: Any,
        overflow: Overflow,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        pool: int | None,
        balance: bool,
    ) -> None:
        if not (by is None or isinstance(by, str | int)):
            raise TypeError(f"by must be the name of the token field, got {describe(by)}.")
        self.packer = Packer(length, overflow)
        self.batch_size = check_count("batch_size", batch_size, 1)
        self.pool = None if pool is None else check_count("pool", pool, 1)
        self.by: Any = "input_ids" if by is None else by
        self.shuffle, self.seed, self.drop_last = bool(shuffle), check_seed(seed), bool(drop_last)
        self.balance = bool(balance)

    def of_rows(self) -> dict[str, Any]:
        """The options that decide which documents share a row."""
        seed = self.seed if self.shuffle else None
        return vars(self.packer) | {"by": self.by, "seed": seed, "balance": self.balance}

    def __repr__(self) -> str:
        overflow = f", overflow={quote(self.packer.overflow)}" * (self.packer.overflow != "raise")
        return f"{self.packer.length}, {self.batch_size}{overflow}{', shuffle=True' * self.shuffle}"

    def batches(
        self, documents: Documents, pieces: Pieces, rows: Array, counts: list[int]
    ) -> Iterator[Any]:
        """Batches of `counts` rows each, where the offsets `rows` divide the pieces into rows."""
        firsts = list(itertools.accumulate(counts, initial=0))
        fetched = documents.fetch(pieces, rows[firsts])
        for (start, stop), own in zip(itertools.pairwise(firsts), fetched, strict=True):
            yield self.batch(own, rows[start : stop + 1] - rows.item(start))

    def batch(self, documents: Any, rows: Array) -> Any:
        if type(documents) is dict:
            return in_rows(documents, rows, self.packer.length, self.by)
        return documents.packed(rows, self.packer.length, self.by)

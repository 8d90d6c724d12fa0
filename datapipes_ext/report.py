"""`padding_report`: how much of a pipe's batches would be padding."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from .checks import check_count
from .collate.batches import collate
from .collate.options import AS_IT_IS
from .containers.dtypes import Array
from .containers.packed import PackedBatch
from .containers.padded import Padded
from .containers.ragged import Ragged
from .containers.runs import lengths_of
from .errors import quote
from .loading.packing.planned import PlannedPacking
from .loading.packing.pooled import PooledPacking
from .loading.packing.wrapped import WrappedPacking
from .loading.sources.torch_graphs import OurPipe
from .sequences.token_fields import has_labels
from .tables.base import store_of
from .tree import records

_Packing = PlannedPacking | PooledPacking | WrappedPacking
_PERCENTILES = (50, 90, 99, 100)
_UNKNOWN_SHARE = (
    "?: A plain tensor does not show which values are padding. If it has been padded, report "
    "on the batches before that step."
)


class _Field:
    def __init__(self) -> None:
        self.dtypes: dict[str, None] = {}
        self.lengths: dict[int, list[Array]] = {}
        self.real = self.cells = 0
        self.largest: tuple[int, ...] = (0,)
        self.may_hide_padding = False

    def add(self, column: Tensor | Ragged, shape: tuple[int, ...]) -> None:
        self.dtypes[str(column.dtype).removeprefix("torch.")] = None
        self.cells += math.prod(shape)
        self.may_hide_padding |= isinstance(column, Tensor) and column.ndim > 1
        self.real += (column._values if isinstance(column, Ragged) else column).numel()
        self.largest = max(shape, self.largest, key=math.prod)
        for axis, offsets in enumerate(
            column._offsets.arrays() if isinstance(column, Ragged) else ()
        ):
            self.lengths.setdefault(axis, []).append(lengths_of(offsets))

    def row(self) -> list[str]:
        axes = [np.concatenate(parts) for parts in self.lengths.values()]
        percentiles = [
            " x ".join(
                str(np.percentile(axis, share, method="higher")) for axis in axes if len(axis)
            )
            for share in _PERCENTILES
        ]
        real = f"{self.real / self.cells:.1%}" if self.cells else ""
        largest = f"{self.largest} = {math.prod(self.largest):,}"
        return [
            "/".join(self.dtypes),
            *percentiles,
            "?" if self.may_hide_padding else real,
            largest,
        ]


def _columns(batch: Any, name: str) -> Iterator[tuple[str, Tensor | Ragged]]:
    if isinstance(batch, Padded):
        batch = batch.unpad()
    if isinstance(batch, Tensor | Ragged):
        yield name or "batch", batch
    elif records.is_record(batch) or isinstance(batch, records.ColumnTuple):
        for key, column in records.fields(batch).items():
            yield from _columns(column, f"{name}.{key}" if name else str(key))


def _as_laid_out(column: Tensor | Ragged, batch: Any) -> tuple[Tensor | Ragged, tuple[int, ...]]:
    """The column and its padded shape. Packed tokens are shown by document, and fill rows."""
    if not (isinstance(batch, PackedBatch) and batch.length and isinstance(column, Ragged)):
        return column, tuple(column.shape)
    documents, tokens = column.merge(0), batch[batch.by].merge(0)
    if not (documents.offsets and tokens.offsets and documents.lengths().equal(tokens.lengths())):
        return documents, documents.shape
    return documents, (len(column), batch.length, *documents.shape[2:])


def _describe_packing(packing: _Packing) -> str:
    tally, packer = packing.tally, packing.packing.packer
    fill = tally.packed_tokens / max(tally.rows * packer.length, 1)
    unlabelled = f"\nLeft out, as the cut leaves them with no label: {tally.unlabelled:,}."
    return (
        f"{'In an epoch' if packing.indexed else 'So far'}, {tally.documents:,} documents fill "
        f"{fill:.2%} of {tally.rows:,} rows of {packer.length:,} tokens.\n"
        f"Longer than a row: {tally.too_long:,} (overflow={quote(packer.overflow)}). "
        f"Empty: {tally.empty:,}. Tokens lost: {tally.lost_tokens:,} of {tally.tokens:,}."
        f"{unlabelled if tally.unlabelled else ''}"
    )


def padding_report(pipe: Iterable[Any], batches: int = 100) -> None:
    """Print each field's dtype, length percentiles, share of real values and largest batch.

    >>> padding_report(as_datapipe([{"ids": [1] * n} for n in (1, 2, 3, 10)]).batch(2))
    field  dtype  p50  p90  p99  max  real   largest batch
    ids    int64  3    10   10   10   66.7%  (2, 10) = 20

    It also counts any documents that have no label to learn from. For `pack_sequences` it prints
    how full the rows are, and how many tokens were cut or dropped. A pipe that has a state is put
    back where it was.

    Args:
        pipe: gives batches that are not yet padded, or are padded with ``mask=True``.
        batches: how many batches to read, from the start.
    """
    if store_of(pipe) is not None:
        raise TypeError("padding_report needs batches, such as table.sample_batches(64).")
    stateful: Any = pipe if hasattr(pipe, "load_state_dict") else None
    state = None if stateful is None else stateful.state_dict()
    fields: dict[str, _Field] = {}
    labelled: list[bool] = []
    for batch in itertools.islice(pipe, check_count("batches", batches, 1)):
        packed = batch if isinstance(batch, Padded | Tensor) else collate(batch, AS_IT_IS)
        if (found := has_labels(batch)) is not None:
            labelled += found.tolist()
        for name, column in _columns(packed, ""):
            fields.setdefault(name, _Field()).add(*_as_laid_out(column, batch))
    if state is not None and state.get("position", 0) is not None:
        stateful.load_state_dict(state)
    rows = [["field", "dtype", "p50", "p90", "p99", "max", "real", "largest batch"]]
    rows += [[name, *field.row()] for name, field in fields.items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if any(field.may_hide_padding for field in fields.values()):
        print(f"\n{_UNKNOWN_SHARE}")
    if not all(labelled):
        print(
            f"\nNo label to learn from: {labelled.count(False):,} of the {len(labelled):,} "
            "documents in these batches."
        )
    source = getattr(pipe, "pipe", pipe)  # that of a Loader
    for step in source.step.walk() if isinstance(source, OurPipe) else ():
        # Where workers packed a stream, this process has counted nothing.
        if isinstance(step, _Packing) and step.tally.documents:
            print(f"\n{_describe_packing(step)}")

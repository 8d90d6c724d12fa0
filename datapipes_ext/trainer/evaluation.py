"""Evaluating each row once, on ranks whose batches differ in number and in size."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..collate.labels import IGNORED
from ..compat import pytree
from ..errors import describe
from ..loader import Loader


class Evaluation:
    """The batches of one evaluation, and the sums over them.

    The model and the trainer talk to the other ranks at each step. So a rank that has run out goes
    on with a spare batch, whose results are left out.
    """

    def __init__(self, loader: Loader, accelerator: Any, shifts_labels: bool) -> None:
        self._loader, self._accelerator, self._shifts_labels = loader, accelerator, shifts_labels
        self._rank = accelerator.process_index
        self._rows_by_rank: list[int] = []  # at this step, with 0 for a spare batch
        self._labels_by_rank: list[int] = []
        self._labels_by_step: list[int] = []
        self._loss_sum: Tensor | None = None
        self._own_rows = 0
        self.rows, self.is_last_step = 0, False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        batches = map(_as_inputs, self._loader)
        batch = next(batches, None)
        spare = self._spare(batch)
        while spare is not None and not self.is_last_step:
            following = next(batches, None)
            rows, labels = (0, 0) if batch is None else self._count(batch)
            counts = self._of_all_ranks(torch.tensor([rows, labels, following is not None]))
            self._rows_by_rank, self._labels_by_rank, have_more = counts.T.tolist()
            self._labels_by_step.append(sum(self._labels_by_rank))
            self.rows += sum(self._rows_by_rank)
            self.is_last_step = not any(have_more)
            batch = dict(spare) if batch is None else batch
            self._own_rows = _rows_in(batch)
            yield batch
            batch = following

    def _spare(self, first: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """The first batch with no labels to count, from another rank if this one has none."""
        has_none = self._of_all_ranks(torch.tensor([first is None], dtype=torch.int64))
        if has_none.all():
            return None
        if has_none.any():
            lent = [first]
            dist.broadcast_object_list(lent, int(has_none.argmin()))
            first = lent[0]
        spare = dict(first or {})
        for name in spare.keys() & {"labels", "shift_labels"}:
            if _are_token_labels(spare[name], spare):
                spare[name] = torch.full_like(spare[name], IGNORED)
        return spare

    def _count(self, batch: Mapping[str, Any]) -> tuple[int, int]:
        """The rows of a batch, and the number of things that its loss is the mean of."""
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return _rows_in(batch), _rows_in(batch)
        if self._shifts_labels and labels.ndim > 1 and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return _rows_in(batch), int((labels != IGNORED).sum())

    def _of_all_ranks(self, values: Tensor) -> Tensor:
        gathered: Tensor = self._accelerator.gather(values[None].to(self._accelerator.device))
        return gathered

    def add_loss(self, loss: Tensor) -> Tensor:
        """Count the loss of this step's batch, and return it for each of its rows."""
        loss, weight = loss.detach().float().mean(), self._labels_by_rank[self._rank]
        share = loss * weight if weight else torch.zeros_like(loss)  # the mean of nothing is NaN
        self._loss_sum = share if self._loss_sum is None else self._loss_sum + share
        return loss.repeat(self._own_rows)

    def mean_loss(self) -> float | None:
        if self._loss_sum is None:
            return None
        return (self._of_all_ranks(self._loss_sum).sum() / sum(self._labels_by_step)).item()

    def mean_over_steps(self, means: Sequence[float]) -> float:
        """The mean over all labels, from the mean over those of each step."""
        weights = self._labels_by_step
        total = sum(mean * weight for mean, weight in zip(means[::-1], weights[::-1], strict=False))
        return total / max(sum(weights), 1)

    def gather(self, results: Any) -> Any:
        """The results of all ranks at this step, one rank after another."""
        if len(self._rows_by_rank) == 1:
            return results
        return pytree.tree_map_only(Tensor, self._gather_tensor, results)

    def _gather_tensor(self, values: Tensor) -> Tensor:
        values = torch.atleast_1d(values)
        size = len(values) if self._rows_by_rank[self._rank] else 0
        sizes = self._of_all_ranks(torch.tensor(size)).tolist()
        padded = self._of_all_ranks(self._accelerator.pad_across_processes(values).contiguous())
        return torch.cat([part[:size] for part, size in zip(padded, sizes, strict=True)])


def _as_inputs(batch: Any) -> Mapping[str, Any]:
    if not isinstance(batch, Mapping):
        raise TypeError(
            "TrainerMixin needs a pipe whose items are a model's inputs by name, but one is "
            f"{describe(batch)}. End the pipe with pad_nested or join_sequences."
        )
    return batch


def _rows_in(batch: Mapping[str, Any]) -> int:
    leaves = pytree.tree_leaves([batch.get("input_ids"), dict(batch)])
    return next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 1)


def _are_token_labels(labels: Any, batch: Mapping[str, Any]) -> bool:
    shape = getattr(batch.get("input_ids"), "shape", None)
    return isinstance(labels, Tensor) and labels.dtype == torch.int64 and labels.shape == shape

"""`BatchPlanner`: the planner as a `batch_sampler`."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import Sampler

from ... import compat
from ...batching.planner import Limits
from ...batching.sizing import Size, Sizing
from ...collate.sizes import By
from ...errors import describe
from ..model.step import Pass
from ..sources.datasets import Dataset, Positions
from ..steps.maps import Map
from ..steps.planned import sample_batches
from . import ranks
from .progress import Progress, Tracked, check_even
from .run import Run, Start


class BatchPlanner(Sampler[list[int]]):
    """Plans batches of indices into `source`. It is a `batch_sampler` for any `DataLoader`.

    >>> rows = [[1, 2, 3], [4], [5, 6, 7], [8]]
    >>> list(BatchPlanner(rows, max_cells=6, by=len))
    [[1, 3], [0, 2]]

    Each row appears once in an epoch, and each new iteration is the next epoch. Under
    `torch.distributed` each rank gets its own batches, and as many as the others.

    Args:
        source: a `Table`, a map-style dataset or a sequence.
        batch_size: the most rows in a batch.
        max_cells: the most values in a batch once it is padded, over the fields of `by`, or by
            default over all ragged fields. A larger row gets a batch of its own.
        by: groups rows of like size. It is a column name or a list of them, a function from a
            row to its size or shape, or an array of those. Unless it is an array or names
            columns of a `Table`, each row is read once, now, to measure it. Several columns of
            single numbers, such as a height and a width, are multiplied.
        max_length: the length that padding will cut rows to, so that `max_cells` counts the batch
            that is really made. It takes the forms that `pad_nested` does.
        multiple_of: likewise, the multiple that padding will round lengths up to.
        weights: a column name or an array, with a number for each row. Each epoch draws as many
            rows as the source has, in those proportions, with replacement.
        within: a column name or an array. A batch never mixes its values.
        shuffle: change which rows share a batch, and the order of batches, in each epoch.
        seed: with the epoch, it fixes the order.
        drop_last: drop the batch that is not full, and those left over among ranks.
        distributed: pass False where a framework, such as Accelerate, shards batches itself, or
            the `ProcessGroup` to shard over.
        even: as in `Loader`.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int | None = None,
        *,
        max_cells: float | None = None,
        by: By = None,
        max_length: Size = None,
        multiple_of: Size = None,
        weights: Any = None,
        within: Any = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        distributed: ranks.Distributed = True,
        even: bool | None = None,
    ) -> None:
        if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
            raise TypeError(
                f"Planning batches needs rows by index, got {describe(source)}. For a stream, use "
                "bucket_by_size."
            )
        sizes = Limits(batch_size, max_cells), Sizing(max_length, multiple_of)
        rows: dict[str, Any] = {
            "by": by,
            "weights": weights,
            "within": within,
            "fetches": Positions(source),
        }
        order: dict[str, Any] = {"shuffle": shuffle, "seed": seed, "drop_last": drop_last}
        batches = sample_batches(Dataset(source), *sizes, **rows, **order)
        self._progress = Progress(Map(batches, list, is_ours=True))
        self._distributed, self._even = ranks.check_distributed(distributed), check_even(even)

    def _readers(self) -> Start:
        return Start(Pass(drawn={}), ranks.this_rank(self._distributed), self._even)

    def __len__(self) -> int:
        return self._progress.length(self._readers())

    def __iter__(self) -> Iterator[list[int]]:
        if self._distributed is True and self._readers().shard.ranks > 1:
            compat.refuse_accelerate("BatchPlanner", "Pass distributed=False to BatchPlanner")
        self._progress.begin()
        return Tracked(self._progress, self._readers, self._read)

    def _read(self, run: Run) -> Iterator[list[int]]:
        run.check_steps()
        return ranks.checked(run.read(0), run, self._distributed)

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next one. A position in it that has just been loaded is kept."""
        self._progress.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out."""
        return self._progress.state(self._readers())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from `state`, or raise if it cannot."""
        self._progress.load(state, self._readers())

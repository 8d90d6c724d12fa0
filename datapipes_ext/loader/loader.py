"""`Loader`: its options, and the way of a batch from a worker to the device."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Never

import torch

from .. import compat
from ..checks import DeviceLike, check_count, check_seed
from ..datapipes.pipes import IterPipe, as_datapipe
from ..datapipes.wrappers import padded_by
from ..device import lookahead, transport
from ..device.target import Target
from ..errors import describe
from ..loading.model.notes import by_source
from ..loading.model.step import Pass
from ..loading.runs import ranks
from ..loading.runs.indexed import IndexedRun
from ..loading.runs.progress import Progress, Tracked, check_even
from ..loading.runs.run import NotedBatch, Run, Start
from ..loading.steps.mixes import source_names
from ..sequences.joining import JoinSequences
from ..stages import PackNested, PadNested, ToDevice, ToMultiEmbedding
from . import batching, trainers
from .workers import Workers

_STAGES = PadNested, PackNested, JoinSequences, ToMultiEmbedding, ToDevice


class Loader:
    """Run a pipe of batches over workers and ranks, and resume it exactly.

    >>> pipe = as_datapipe([[1], [2, 3], [4], [5], [6]]).sample_batches(2).pad_nested()
    >>> loader = Loader(pipe)
    >>> next(iter(loader)).tolist()
    [[1, 0], [2, 3]]
    >>> resumed = Loader(pipe)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> [batch.tolist() for batch in resumed]
    [[[4], [5]], [[6]]]

    Each new iteration is the next epoch. Under `torch.distributed` each rank gets its own share.

    Args:
        pipe: a datapipe, dataset or iterable whose items are batches or, with `batch_size`, rows.
        batch_size: batch the rows of a `Table` or dataset, as ``sample_batches`` does.
        shuffle: with `batch_size`, give the rows in a new order in each epoch.
        drop_last: with `batch_size`, drop the batch that is not full, and any left among ranks.
        collate_fn: makes a batch from a list of rows, as in `DataLoader`.
        num_workers: how many processes run the pipe. With 0, this one does.
        seed: with the epoch, it fixes every shuffle, and the global generators for each batch. All
            ranks need the same.
        distributed: False reads everything on this rank, and a `ProcessGroup` shares the rows out
            over that group.
        even: how to give all ranks equal steps. By default batches are split; where that is not
            enough, a shuffled pipe repeats rows and warns, and any other raises. True repeats
            them without a warning. False gives each row exactly once, in unequal steps.
        device: where to move each batch, as `to_device` does.
        on_device: a function, such as `PadNested()`, to apply to each batch once it is there.
        prefetch: how many batches each worker, and the copy to CUDA, may run ahead.
        persistent_workers: keep the workers from one epoch to the next.
        multiprocessing_context: "fork", "spawn" or "forkserver".
        worker_init_fn: called with its number in each new worker.
        timeout: raise if a worker takes more seconds than this for a batch; 0 waits for good.
    """

    def __init__(
        self,
        pipe: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        seed: int = 0,
        distributed: ranks.Distributed = True,
        even: bool | None = None,
        device: DeviceLike | None = None,
        on_device: Callable[[Any], Any] | None = None,
        prefetch: int = 2,
        persistent_workers: bool = False,
        multiprocessing_context: Any = None,
        worker_init_fn: Callable[[int], None] | None = None,
        timeout: float = 0,
        **unknown: Never,
    ) -> None:
        batching.refuse_options(unknown)
        for name, function in {"on_device": on_device, "collate_fn": collate_fn}.items():
            is_stage_class = isinstance(function, type) and issubclass(function, _STAGES)
            if function is not None and (not callable(function) or is_stage_class):
                raise TypeError(f"{name} must be a function or stage, got {describe(function)}.")
        self.seed = check_seed(seed)
        self._num_workers = check_count("num_workers", num_workers)
        self._distributed, self._even = ranks.check_distributed(distributed), check_even(even)
        self._prefetch = check_count("prefetch", prefetch)
        self._target = None if device is None else Target(device, None, {})
        self._on_device = on_device
        self.pipe = batching.batched(as_datapipe(pipe), batch_size, shuffle, drop_last, collate_fn)
        self._step = padded_by(self.pipe.step, on_device)
        self._progress = Progress(self._step)
        self._progress.take_digests()  # before any transform can edit a row
        self._workers = None
        if num_workers:
            self._workers = Workers(
                self._step,
                pipe,
                prefetch_factor=max(prefetch, 1),
                persistent_workers=persistent_workers,
                multiprocessing_context=multiprocessing_context,
                worker_init_fn=worker_init_fn,
                timeout=timeout,
            )
        self._readers()
        self._running: weakref.ref[Any] | None = None
        self._announced: int | None = None  # see _announce
        self._is_read_ahead = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def __repr__(self) -> str:
        return f"Loader({self.pipe!r}, num_workers={self._num_workers})"

    def _readers(self) -> Start:
        shard = ranks.this_rank(self._distributed)._replace(workers=max(self._num_workers, 1))
        if shard.total > 1 and not self._step.shards:
            raise ValueError(
                f"Nothing shards this pipe, so each of {shard.total} workers or ranks would read "
                "all of it. Add .sharding_filter() after any shuffle, start from sample_batches or "
                "read_parquet, or, if the dataset shards itself, wrap it with "
                "as_datapipe(dataset, sharded=True)."
            )
        folder = None if self._workers is None else self._workers.folder
        return Start(Pass(self.seed, folder=folder), shard, self._even)

    @property
    def _evens_ranks(self) -> bool:
        """Whether this rank gets only a share of the rows, of which some may come twice."""
        return self._even is not False and self._readers().shard.ranks > 1

    @property
    def epoch(self) -> int:
        """The epoch that is under way, or else the next one."""
        return self._progress.epoch if self._announced is None else self._announced

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next one. A position in it that has just been loaded is kept."""
        self._progress.set_epoch(epoch)
        self._announced = None

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, in a few plain values."""
        return self._progress.state(self._readers(), behind=int(self._is_read_ahead))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from `state`, with its seed, or raise if it cannot."""
        self.seed, self._announced = self._progress.load(state, self._readers()), None

    def __len__(self) -> int:
        """How many batches this rank gets in the whole of the current epoch."""
        return self._progress.length(self._readers())

    @property
    def steps_left(self) -> int:
        """How many batches this rank has yet to get in the current epoch."""
        run = self._progress.current(self._readers())
        return max(len(self) - run.start.steps_before - run.position, 0)

    @property
    def passes(self) -> dict[Any, float]:
        """How many passes over each source all ranks have made. Unnamed sources are numbered.

        >>> sources = {"small": range(4), "large": range(100)}
        >>> loader = Loader(mix(sources, {"small": 1, "large": 1}, stop="never").batch(20))
        >>> _ = next(iter(loader))
        >>> loader.passes
        {'small': 2.5, 'large': 0.1}
        """
        run = self._indexed_run("passes")
        used = run.passes(run.position)
        return {name: float(used[source]) for source, name in source_names(run.source).items()}

    def rows_at(self, step: int) -> dict[Any, list[int]]:
        """The row numbers, by source, of this rank's batch at a step of the current epoch.

        >>> Loader(range(10), batch_size=4).rows_at(1)
        {0: [4, 5, 6, 7]}

        It reads no row. Steps count from 0, and include those before a resume.
        """
        run = self._indexed_run("rows_at")
        first, steps = run.start.steps_before, run.steps
        if check_count("step", step) < first:
            raise IndexError(f"Step {step} was read by other ranks or batches, up to step {first}.")
        if steps is not None and step >= first + steps:
            raise IndexError(f"Step {step} is past the end, since this epoch has {first + steps}.")
        names = source_names(run.source)
        return by_source((names[source], rows) for source, rows in run.rows(run.turn(step - first)))

    def _indexed_run(self, name: str) -> IndexedRun:
        run = self._progress.current(self._readers())
        if not isinstance(run, IndexedRun):
            raise TypeError(f"{name} needs an indexed pipe, and {self.pipe!r} is a stream.")
        return run

    def __iter__(self) -> Iterator[Any]:
        self._readers()
        if isinstance(self.pipe, IterPipe):
            self.pipe.hand_to_loader()
        if self._announced is not None:
            self.set_epoch(self._announced)
        return Tracked(self._progress, self._readers, self._read)

    def _read(self, run: Run) -> Iterator[Any]:
        if self._running and (previous := self._running()):
            previous.close()
        self._is_read_ahead = compat.is_lightning_reading_ahead()
        self._step.announce(run.pass_.number)  # before it is counted, and before workers copy it
        run.check_steps()
        batches = ranks.checked(self._batches(run), run, self._distributed)
        self._running = weakref.ref(batches)
        return batches

    def _batches(self, run: Run) -> Generator[Any, None, None]:
        workers = self._workers
        with contextlib.ExitStack() as cleanup:
            source = run.read_noted(0) if workers is None else workers.read(run)
            owed = run.owed(cleanup.enter_context(contextlib.closing(source)))
            if workers is not None:
                owed = map(_unpacked, owed)
            if self._target is not None:
                moved = _moved(owed, self._target, self._prefetch)
                owed = cleanup.enter_context(contextlib.closing(moved))
            for batch, note in owed:
                if self._on_device is not None:
                    batch = self._on_device(batch)
                if note is not None:
                    run.record(note)
                yield batch
                del batch
                self._announced = None

    # What Lightning, Accelerate and Trainer expect of a loader

    def _announce(self, epoch: int) -> None:
        """`set_epoch`, but for the next new iterator: one that has begun may go on.

        Lightning calls this after it has taken the first batch, if the loader has no length.
        """
        if self._progress.started:
            self._announced = check_count("epoch", epoch)
        else:
            self.set_epoch(epoch)

    def _skip_to(self, step: int) -> None:
        self._progress.skip_to(step)

    @property
    def sampler(self) -> trainers.EpochHook:
        return trainers.EpochHook(self)

    @property
    def batch_sampler(self) -> trainers.Steps:
        return trainers.Steps(self)

    @property
    def generator(self) -> torch.Generator:
        return torch.Generator()  # so that a DataLoader around this leaves the global one alone

    dataset = trainers.Batches()
    collate_fn = staticmethod(trainers.unchanged)
    prefetch_factor = None


def _unpacked(each: NotedBatch) -> NotedBatch:
    return transport.unpack(each[0]), each[1]


def _moved(
    owed: Iterator[NotedBatch], target: Target, ahead: int
) -> Generator[NotedBatch, None, None]:
    """Move each batch. Its note comes out with it, however far the move reads ahead."""
    notes: collections.deque[Any] = collections.deque()

    def take_batch(each: NotedBatch) -> Any:
        notes.append(each[1])
        return each[0]

    with contextlib.closing(lookahead.move_batches(map(take_batch, owed), target, ahead)) as moved:
        for batch in moved:
            yield batch, notes.popleft()
            del batch

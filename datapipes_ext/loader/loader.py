"""`Loader`: workers, transport and the move. The rules about rows are in `epochs`."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any, Never

import torch

from ..checks import DeviceLike, check_count, check_seed
from ..datapipes.pipes import IterPipe, MapPipe, as_datapipe
from ..datapipes.wrappers import padded_by
from ..device import transport
from ..device.target import Target
from ..epochs import ranks
from ..epochs.chain import Chain
from ..epochs.in_order import InOrder
from ..epochs.progress import Progress, Readers, Tracked, check_even
from ..epochs.reading import Reading
from ..epochs.resuming import Delivery, Resumption, deliveries
from ..epochs.stages import moved_with_notes
from ..errors import describe
from ..sequences.joining import JoinSequences
from ..stages import PackNested, PadNested, ToDevice, ToMultiEmbedding
from . import habits, trainers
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
        seed: with the epoch, it fixes every shuffle and random transform. All ranks need the same.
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
        habits.refuse_options(unknown)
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
        self._pipe = habits.batched(as_datapipe(pipe), batch_size, shuffle, drop_last, collate_fn)
        self._chain = Chain(padded_by(_reading(self._pipe), on_device))
        # This takes the data's fingerprint, before any transform can edit a row.
        ranks.introduce(self._chain, self.seed)
        self._progress = Progress()
        self._readers()
        self._workers = None
        if num_workers:
            self._workers = Workers(
                self._chain,
                pipe,
                prefetch_factor=max(prefetch, 1),
                persistent_workers=persistent_workers,
                multiprocessing_context=multiprocessing_context,
                worker_init_fn=worker_init_fn,
                timeout=timeout,
            )
        self._running: weakref.ref[Generator[Any, None, None]] | None = None
        self._announced: int | None = None  # see _announce
        self._was_announced = self._reads_ahead = False
        self._earlier_notes: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def __repr__(self) -> str:
        return f"Loader({self._pipe!r}, num_workers={self._num_workers})"

    def _readers(self) -> Readers:
        shard = ranks.this_rank(self._distributed)._replace(workers=max(self._num_workers, 1))
        if shard.total > 1 and not self._chain.reading.shards:
            raise ValueError(
                f"Nothing shards this pipe, so each of {shard.total} workers or ranks would read "
                "all of it. Add .sharding_filter() after any shuffle, start from sample_batches or "
                "read_parquet, or, if the dataset shards itself, wrap it with "
                "as_datapipe(dataset, sharded=True)."
            )
        return Readers(shard, self._even)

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
        state = self._progress.state(self._chain, self._readers()) | {"seed": self.seed}
        if self._reads_ahead and self._progress.started and state["position"]:
            state |= {"position": state["position"] - 1, "notes": self._earlier_notes}
        return copy.deepcopy(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from `state`, with its seed, or raise if it cannot."""
        self._progress.load(copy.deepcopy(state), self._chain, self._readers())
        self.seed, self._announced = state.get("seed", self.seed), None

    def __len__(self) -> int:
        """How many batches this rank gets in the whole of the current epoch."""
        return self._progress.length(self._chain, self._readers(), self.seed)

    @property
    def steps_left(self) -> int:
        """How many batches this rank still gets in the current epoch."""
        return len(self) - self._progress.steps_before - self._progress.position

    def __iter__(self) -> Iterator[Any]:
        self._readers()
        if isinstance(self._pipe, IterPipe):
            self._pipe.hand_to_loader()
        if self._announced is not None:
            self.set_epoch(self._announced)
        return Tracked(self._progress, self._start)

    def _start(self) -> Iterator[Any]:
        if self._running and (previous := self._running()):
            previous.close()
        self._reads_ahead &= self._was_announced  # a loop of the user's own does not
        self._was_announced = False
        progress, chain = self._progress, self._chain
        context = progress.context(chain, self._readers(), self.seed)
        resumption = Resumption(progress, chain, context, self._num_workers)
        step = progress.steps_before + progress.position
        agreement = ranks.Agreement(self._distributed, chain, context, step)
        batches = self._batches(resumption)
        self._running = weakref.ref(batches)
        return ranks.checked(batches, agreement) if context.shard.ranks > 1 else batches

    def _batches(self, resumption: Resumption) -> Generator[Any, None, None]:
        context, workers = resumption.context, self._workers
        with contextlib.ExitStack() as cleanup:
            source = deliveries(self._chain, context) if workers is None else workers.read(context)
            owed = resumption.owed(cleanup.enter_context(contextlib.closing(source)))
            if workers is not None:
                owed = map(_unpacked, owed)
            if self._target is not None:
                moved = _moved(owed, self._target, self._prefetch)
                owed = cleanup.enter_context(contextlib.closing(moved))
            for batch, _, bookmark in owed:
                if self._on_device is not None:
                    batch = self._on_device(batch)
                self._earlier_notes = self._progress.notes
                if bookmark is not None:
                    resumption.note(bookmark=bookmark)
                yield batch
                del batch
                if self._announced is not None:
                    self._announced, self._was_announced, self._reads_ahead = None, False, True

    # What Lightning, Accelerate and Trainer expect of a loader

    def _announce(self, epoch: int) -> None:
        """`set_epoch`, but for the next new iterator: one that has begun may go on.

        If it does, the trainer took a batch before it started the epoch. Lightning does so when
        there is no length, and then stays one batch ahead, which the state must not count.
        """
        self._was_announced = True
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


def _unpacked(delivery: Delivery) -> Delivery:
    return transport.unpack(delivery[0]), *delivery[1:]


def _moved(owed: Iterator[Delivery], target: Target, ahead: int) -> Generator[Delivery, None, None]:
    with contextlib.closing(moved_with_notes(((d[0], d[2]) for d in owed), target, ahead)) as moved:
        for batch, bookmark in moved:
            yield batch, None, bookmark
            del batch


def _reading(pipe: IterPipe[Any] | MapPipe[Any]) -> Reading:
    return pipe.reading if isinstance(pipe, IterPipe) else InOrder(pipe.rows, named=True)

"""What torch and its loaders see of our pipes: iteration, length, hooks and state."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Self, TypeVar

from torch.utils.data import get_worker_info

from .. import compat
from ..loading.model.ranges import ENDLESS
from ..loading.model.shards import Shard
from ..loading.model.step import Pass, Step
from ..loading.runs import ranks
from ..loading.runs.progress import Progress, Tracked, raising_again, run_of
from ..loading.runs.run import Run, Start
from ..loading.sources.datasets import Dataset
from ..loading.sources.iterables import Iterable
from ..loading.sources.torch_graphs import OurPipe, TorchGraph
from ..loading.steps.shuffles import Shuffle, ShuffleBuffer

T_co = TypeVar("T_co", covariant=True)
_USE_LOADER = "Save and load the state of a datapipes_ext.Loader instead."


class MapProtocol(OurPipe, Generic[T_co]):
    def __init__(self, step: Step) -> None:
        self.step = step

    @property
    def dataset(self) -> Any:
        """The wrapped dataset if no step follows it, and otherwise this pipe."""
        return self.step.data if isinstance(self.step, Dataset) else self

    def __len__(self) -> int:
        return len(self.step)

    def __getitem__(self, index: Any) -> T_co:
        return self.step.get(index)  # type: ignore[no-any-return]

    def __getitems__(self, indices: Sequence[Any]) -> list[T_co]:
        return [*map(self.step.get, indices)]

    def __iter__(self) -> Iterator[T_co]:
        self.step.expect_reader()
        return raising_again(run_of(self.step, Start(Pass(drawn={}))).read_alone())

    def __repr__(self) -> str:
        return repr(self.step)

    __str__ = __repr__


class IterProtocol(OurPipe, Generic[T_co]):
    """Outside the datapipe class, where torch would wrap `__iter__` at a microsecond an item.

    Torch's traversal does not look into a step, so the last pipe takes the hooks for all.
    """

    def __init__(self, step: Step) -> None:
        self.step = step
        self._shard = Shard()  # from torch's hook
        self._seed: int | None = None  # likewise, for the next iteration only
        self._shuffles = True  # likewise, for iterations that have such a seed
        self._is_read_by_loader = False  # if so, its own state says nothing

    @functools.cached_property
    def _progress(self) -> Progress:
        return Progress(self.step)

    def __repr__(self) -> str:
        return repr(self.step)

    __str__ = __repr__

    def _readers(self) -> Start:
        return Start(Pass(drawn={}), self._shard)

    def __len__(self) -> int:
        if self.assigned is not None:
            count = self.assigned[0].count(self.assigned[1])
            if count is None or count == ENDLESS:
                raise TypeError("The length of this pipe is not known, or it has no end.")
            return count
        steps = self._progress.length(self._readers())
        return len(range(self._shard.worker, steps, self._shard.workers))

    def __iter__(self) -> Iterator[T_co]:
        if self.assigned is not None:
            return self.assigned[0].items(self.assigned[1], {})
        self._refuse_misuse()
        self.step.expect_reader()
        seed, self._seed = self._seed, None
        if seed is not None:
            # The copy in a new worker has not counted the epochs, but this seed is new each time.
            pass_ = Pass(seed, shuffles=self._shuffles, is_ours=False)
            return raising_again(self._read(run_of(self.step, Start(pass_, self._shard))))
        self._is_read_by_loader = False
        self._progress.begin()
        return Tracked(self._progress, self._readers, self._read)

    def _read(self, run: Run) -> Iterator[T_co]:
        run.check_steps()
        return run.read_alone()

    @functools.cached_property
    def _draws_seed(self) -> bool:
        """Whether, with no loader, a shuffle takes its seed from torch's global generator."""
        kinds = Shuffle, ShuffleBuffer, TorchGraph
        return any(isinstance(step, kinds) and step.takes_seed for step in self.step.walk())

    def _refuse_misuse(self) -> None:
        if get_worker_info() is not None:
            self._refuse_accelerate()
        if self._seed is None and self._draws_seed and ranks.this_rank(True).ranks > 1:
            compat.refuse_sharding_by_turns()
        self._refuse_blind_replay()

    def _refuse_blind_replay(self) -> None:
        if any(step.shuffles and not isinstance(step, Iterable) for step in self.step.walk()):
            compat.refuse_blind_replay()

    def _refuse_accelerate(self) -> None:
        if self.step.has("asks_for_shard") and ranks.this_rank(True).ranks > 1:
            compat.refuse_accelerate(
                "pipe", "Use datapipes_ext.Loader(pipe), which needs no prepare"
            )

    # Torch's hooks

    @property
    def apply_sharding(self) -> Callable[[int, int], None]:
        """Torch's hook. Only a pipe that shards has it, so that a `sharding_filter` may follow."""
        if not self.step.has("asks_for_shard"):
            raise AttributeError("apply_sharding")
        return self._apply_sharding

    def _apply_sharding(self, num_of_instances: int, instance_id: int) -> None:
        # Torch numbers readers across ranks and workers, and does not say how many are ranks.
        worker = get_worker_info()
        workers = worker.num_workers if worker and num_of_instances % worker.num_workers == 0 else 1
        self._shard = Shard(0, num_of_instances // workers, 0, workers).numbered(instance_id)

    def set_seed(self, seed: int) -> Self:
        """Torch's hook, which fixes the order of the next iteration."""
        self._refuse_accelerate()
        self._refuse_blind_replay()
        self.hand_to_loader()
        self._seed = seed
        return self

    def set_shuffle(self, shuffle: bool = True) -> Self:
        """Torch's hook, which turns each `shuffle` step on or off under a `DataLoader`."""
        if shuffle and not self.step.has("shuffles"):
            warnings.warn(
                "shuffle=True does nothing, since this pipe has no shuffle.", stacklevel=2
            )
        self._shuffles = shuffle
        return self

    def hand_to_loader(self) -> None:
        """Note that a loader reads this pipe, so that its own state says nothing."""
        if self._progress.is_loaded:
            raise RuntimeError(
                "A state has been loaded into this pipe, but a loader decides where to start. "
                + _USE_LOADER
            )
        self._is_read_by_loader = True

    # The state, for iterating the pipe directly or under torchdata.nodes

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next one, when this pipe is iterated without a loader."""
        self._seed, self._is_read_by_loader = None, False
        self._progress.set_epoch(epoch)
        self.step.announce(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item that iterating this pipe directly has given."""
        state = self._progress.state(self._readers())
        is_lost = self._is_read_by_loader or (self._draws_seed and state["position"])
        return state | {"position": None} if is_lost else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration go on from `state`, or raise if it cannot."""
        if isinstance(state, Mapping) and state.get("position", 0) is None:
            raise ValueError(
                "This state does not know how far its pipe had come, since a loader was reading "
                f"it, or its shuffle had no seed. {_USE_LOADER}"
            )
        self._progress.load(state, self._readers())
        self._seed, self._is_read_by_loader = None, False

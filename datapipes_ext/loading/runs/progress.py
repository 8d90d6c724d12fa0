"""`Progress`: which epoch is under way, how far it has come, and the state that records that."""

import copy
import functools
import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from ...checks import check_count
from ...errors import describe
from .. import migration
from ..model.step import Step
from ..sources.fingerprints import digest
from .indexed import IndexedRun
from .outlines import merged, mismatch, outline
from .run import Head, Run, Start
from .streams import StreamRun

T = TypeVar("T")
FORMAT = 3
# torch.distributed.checkpoint loads only the keys that a fresh state has, at every depth, and takes
# each from any rank. It does not look into a tuple, so one holds the entries whose keys vary.
_DETAILS = "pipeline", "frozen", "start", "left", "restart", "cut_short"


def check_even(even: Any) -> bool | None:
    if even is not None and not isinstance(even, bool):
        raise TypeError(f"even must be None, True or False, got {describe(even)}.")
    return even


def run_of(step: Step, start: Start) -> Run:
    return (IndexedRun if migration.is_indexed(step, start.frozen) else StreamRun)(step, start)


class Progress:
    """The one owner of the position in a pipe. Each new iteration is the next epoch.

    Its methods take the `Start` that says who reads, and fill in where they start.
    """

    def __init__(self, step: Step) -> None:
        self.step, self._head, self._iteration = step, Head.of(step), 0
        self.move_to(0)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "run": None,
            "_saved": self._saved if self.run is None else self._state(self.run),
        }

    def take_digests(self) -> None:
        """Look at the data now, and not when a state is first needed."""
        self._outline  # noqa: B018

    @functools.cached_property
    def _outline(self) -> dict[str, Any]:
        return outline(self._head.source)

    @functools.cached_property
    def _batching(self) -> str:
        """A digest of all that decides which rows share a batch."""
        return digest(outline(self._head.source, fixed=True))

    def move_to(self, epoch: int, peeks: int = 0) -> None:
        self.epoch, self._peeks = epoch, peeks
        self.started = False  # if so, a new iteration is the next epoch
        self.run: Run | None = None  # the one that is under way
        self._saved: dict[str, Any] | None = None  # the state that this epoch goes on from
        self._skip_to: int | None = None
        self._cut_short: dict[str, Any] | None = None  # the state at which a limit ended the last
        self._iteration += 1

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`, unless a position in it has just been loaded."""
        if self.started or check_count("epoch", epoch) != self.epoch:
            self.move_to(check_count("epoch", epoch))
        self._peeks = 0

    def skip_to(self, step: int) -> None:
        """Make the next iteration start at this step of its epoch."""
        self.begin()
        self._skip_to = step

    @property
    def is_loaded(self) -> bool:
        """Whether the next iteration goes on from the middle of an epoch."""
        return not self.started and self._saved is not None and _is_mid_epoch(self._saved)

    def current(self, readers: Start) -> Run:
        """The run that is under way, or else the one that `readers` would begin now."""
        return self.run or run_of(self.step, self._start(readers, self._saved, self.epoch))

    def length(self, readers: Start) -> int:
        """How many batches this rank gets in the whole of the current epoch."""
        run = self.current(readers)
        if run.steps is None:
            raise TypeError("The length of this pipe is not known, or it has no end.")
        return run.start.steps_before + run.steps

    def _start(self, readers: Start, saved: Mapping[str, Any] | None, epoch: int) -> Start:
        start = readers._replace(pass_=readers.pass_._replace(number=epoch, peeks=self._peeks))
        if saved is not None:
            start = start._replace(
                left=saved.get("start"),
                steps_before=saved["steps_before"],
                position=saved["position"],
                restart=saved.get("restart") if saved["position"] else None,
                frozen=saved["frozen"],
            )
            if saved["position"] and (changed := self._changed(saved, start)):
                if not migration.is_indexed(self.step, start.frozen):
                    raise self._cannot_take_over(*changed)
                # The pipe is built anew over what is left.
                steps = start.steps_before + start.position
                start = start._replace(left=saved["left"], steps_before=steps, position=0)
        if self._skip_to in (None, start.steps_before + start.position):
            return start
        if self._skip_to < start.steps_before:
            raise ValueError(
                f"Cannot go back to step {self._skip_to}, which other ranks have read."
            )
        return start._replace(position=self._skip_to - start.steps_before, restart=None)

    def _readers(self, start: Start) -> dict[str, Any]:
        """What decides which batch comes at which step."""
        ranks, workers = start.shard.ranks, start.shard.workers
        even = start.even is not False or ranks == 1
        return {
            "world_size": ranks,
            "even": even,
            "num_workers": workers,
            "batches": self._batching,
        }

    def _changed(self, saved: Mapping[str, Any], start: Start) -> tuple[str, Any, Any] | None:
        now = self._readers(start)
        if migration.is_indexed(self.step, start.frozen) and not self.step.has("is_slow"):
            del now["num_workers"]
        return next(((key, saved[key], now[key]) for key in now if saved[key] != now[key]), None)

    def _cannot_take_over(self, name: str, saved: Any, now: Any) -> ValueError:
        first = [self.step, *(step for step in self.step.walk() if not step.indexed)][-1]
        error = mismatch(name, saved, now, f"{first!r} is a stream, so ")
        return ValueError(
            f"{error} A pipe resumes on other ranks and workers if it reads tables, datasets or "
            "Parquet files, and has no filter, unbatch, shuffle buffer or pool."
        )

    def state(self, readers: Start, *, behind: int = 0) -> dict[str, Any]:
        """The position, or that of one step earlier, in plain values."""
        state = self._state(self.current(readers), behind) | {"cut_short": self._cut_short}
        details = {key: state.pop(key) for key in _DETAILS if key in state}
        return state | {"details": (copy.deepcopy(details),)}

    def _state(self, run: Run, behind: int = 0) -> dict[str, Any]:
        start, position = run.start, max(run.position - behind, run.start.position)
        return {
            "version": FORMAT,
            "epoch": start.pass_.number,
            "seed": start.pass_.seed,
            "steps_before": start.steps_before,
            "position": position,
            **self._readers(start),
            "pipeline": self._outline if self._saved is None else self._saved["pipeline"],
            "frozen": start.frozen,
            **run.state(position),
        }

    def load(self, state: Mapping[str, Any], readers: Start) -> int:
        """Go to a saved position and give its seed, or raise if this pipe cannot go on from it."""
        if not isinstance(state, Mapping):
            raise TypeError(f"Expected the dict that state_dict() gives, got {describe(state)}.")
        saved = copy.deepcopy(dict(state))
        if saved.get("version") == FORMAT:
            saved |= saved.pop("details")[0]
        else:
            fresh = Progress(self.step)
            blank = fresh._state(fresh.current(readers))
            saved = blank | migration.upgrade(saved, self.step, by_loader=readers.pass_.is_seeded)
        ended, limit = saved.pop("cut_short", None), self._head.limit
        if ended and (limit is None or limit > ended["steps_before"] + ended["position"]):
            saved, ended = ended, None
        saved["pipeline"] = merged(saved["pipeline"], self._outline, data=_is_mid_epoch(saved))
        self._skip_to = None
        # To raise now, rather than at the first batch.
        run_of(self.step, self._start(readers, saved, saved["epoch"]))
        self.move_to(saved["epoch"])
        self._saved, self._cut_short = saved, ended
        return saved["seed"]  # type: ignore[no-any-return]

    def begin(self) -> None:
        """Move on to the next epoch if this one has been read from, and end any older iterator."""
        if self.started:
            self.move_to(self.epoch + 1, self._peeks + 1)
        self._iteration += 1

    def finish(self, run: Run) -> None:
        """End the epoch. If the limit ended it, a loader with a higher one may go on from there."""
        is_cut = run.limit is not None and run.position >= run.most
        ended = self._state(run) if is_cut else None
        self.move_to(self.epoch + 1, self._peeks)
        self._cut_short = ended


def _is_mid_epoch(state: Mapping[str, Any]) -> bool:
    return bool(state["position"] or state["steps_before"])


class Tracked(Generic[T]):
    """An iterator over one epoch. After an error it raises that again, and never just ends.

    `readers` says who reads, and `read` gives the batches of their run. One that is never read uses
    no epoch, and Lightning sets the epoch after it has made one.
    """

    def __init__(
        self, progress: Progress, readers: Callable[[], Start], read: Callable[[Run], Iterator[T]]
    ) -> None:
        self._progress, self._readers, self._read = progress, readers, read
        self._batches: Iterator[T] | None = None
        self._iteration = -1
        self._error: BaseException | None = None

    def __iter__(self) -> "Tracked[T]":
        return self

    def __next__(self) -> T:
        progress = self._progress
        if self._error is not None:
            raise self._error
        try:
            if self._batches is None:
                self._batches = self._start()
            elif self._iteration != progress._iteration:
                raise RuntimeError(_REPLACED)
            batch = next(self._batches)
        except StopIteration:
            self._stop(StopIteration())
            progress.finish(progress.run)  # type: ignore[arg-type]
            raise
        except BaseException as error:
            self._stop(_stopped_by(error, _TRY_AGAIN))
            raise
        progress.run.position += 1  # type: ignore[union-attr]
        return batch

    def _start(self) -> Iterator[T]:
        progress = self._progress
        progress.begin()
        self._iteration, run = progress._iteration, progress.current(self._readers())
        batches = self._read(run)
        progress.run, progress.started, progress._cut_short = run, True, None
        return batches

    def close(self) -> None:
        """Stop reading, and release any workers."""
        self._stop(self._error or RuntimeError(_REPLACED))

    def _stop(self, error: BaseException) -> None:
        self._error = error
        batches, self._batches = self._batches, None
        if hasattr(batches, "close"):
            batches.close()  # type: ignore[union-attr]


_REPLACED = "A newer iterator, set_epoch or load_state_dict has replaced this iterator."
_TRY_AGAIN = (
    " To try the same batch again, load the state that state_dict() gives now, and iterate anew."
)


def raising_again(items: Iterator[T]) -> Iterator[T]:
    """`items`, but after an error it raises again, where a generator would seem to have ended."""
    errors: list[RuntimeError] = []

    def watched() -> Iterator[T]:
        try:
            yield from items
        except BaseException as error:
            errors.append(_stopped_by(error))
            raise

    def afterwards() -> Any:
        if errors:
            raise errors[0]

    return itertools.chain(watched(), iter(afterwards, None))


def _stopped_by(error: BaseException, advice: str = "") -> RuntimeError:
    # Keeping the error itself would keep its frames, and the batches and workers in them.
    cause = "".join(traceback.format_exception_only(error))  # which works even if its str fails
    return RuntimeError(
        f"This iterator was stopped by {cause}It cannot go on, since rows would be lost.{advice}"
    )

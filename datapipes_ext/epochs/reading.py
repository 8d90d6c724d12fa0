"""What stands behind each of our iter-style pipes: a `Reading`, which answers to a context."""

from collections.abc import Iterator
from typing import Any

from ..batching.sizing import SizeRule
from ..containers.deferred import DeferredBatch
from .context import Context

ENDLESS = 2**62


class Link:
    """One link of a chain, of either style. It holds options and inputs, and never any progress."""

    inputs: tuple[Any, ...] = ()
    runs_user_code = False  # if so, the global generators are seeded for each batch
    shuffles = False  # whether this link changes the order from one epoch to the next
    seed_matters = False  # whether the seed in its signature orders the rows, even unshuffled
    takes_seed = False  # whether it has a place in `Context.numbers`
    draws_seed = False  # whether, with no loader, that seed comes from torch's global generator
    seeds_its_source = False  # if so, the code after it needs other seeds than the code before
    counts_in_bookmark = False  # whether it has entries of its own in `Context.bookmark`
    asks_for_shard = False  # whether torch's DataLoader is to shard the chain

    @property
    def subject(self) -> Any:
        """What this link stands for. Two links may stand for one pipe of torch's."""
        return self

    def signature(self, version: int) -> str:
        """The options that decide which rows go where, as states of that format record them."""
        return "pipe()"

    def fingerprint(self) -> str:
        """A cheap digest of this link's own data, where the signature cannot tell it from other."""
        return ""

    def announce(self, epoch: int) -> None:
        """Tell a wrapped dataset which epoch comes."""

    def expect_reader(self) -> None:
        """Note that an iterator has been made, which may not come to this link until later."""

    def plan_ahead(self, context: Context) -> None:
        """Begin any slow planning for the cycle with the seeds of `context`, which comes next."""

    def has_user_code(self) -> bool:
        return any(link.runs_user_code for link in self.walk())

    def walk(self) -> list["Link"]:
        """This link and all before it, each once, from the end of the chain to its sources."""
        found = {id(self.subject): self}
        for source in self.inputs:
            for link in source.walk():
                found.setdefault(id(link.subject), link)
        return list(found.values())


class Reading(Link):
    """Gives the items that a context asks for.

    One that does not seek is always asked for position 0, with no earlier legs.
    """

    seeks = False
    shards = False  # whether each reader gets items of its own
    depends_on_workers = True  # whether the number of workers changes which item is which
    defers = False  # whether `read` may give a `DeferredBatch`
    splits = False  # whether it evens out the ranks itself, by splitting batches
    limit: int | None = None  # the most items for a rank, if only the loader can count them
    # Whether it keeps `Context.bookmark` such that, given that back, it goes on without replaying.
    resumes = False

    def read(self, context: Context) -> Iterator[Any]:
        raise NotImplementedError

    def count(self, context: Context) -> int:
        """How many items `read` gives. It raises TypeError if that is not known."""
        raise TypeError("The length of this pipe is not known.")

    def total(self, context: Context) -> int:
        """If this seeks, how many items this leg has for all readers, from position 0."""
        raise NotImplementedError

    def padded_by(self, rule: SizeRule) -> "Reading":
        """What to read instead, for a padding stage that follows directly."""
        return self

    def items(self, context: Context) -> Iterator[Any]:
        """`read`, for code that cannot take a `DeferredBatch`."""
        return map(gathered, self.read(context)) if self.defers else self.read(context)


class Seeking(Reading):
    """A source that numbers its items, and whose `read` gives those of ``context.steps(total)``."""

    seeks = shards = splits = takes_seed = asks_for_shard = True
    depends_on_workers = False

    def count(self, context: Context) -> int:
        return len(context.steps(self.total(context)))


def gathered(item: Any) -> Any:
    return item.columns() if isinstance(item, DeferredBatch) else item


def is_endless(count: int) -> bool:
    """Whether a count is that of an endless cycle, however it was shared out or batched since."""
    return count > ENDLESS >> 24


def known_count(reading: Reading, context: Context) -> int | None:
    try:
        return reading.count(context)
    except (TypeError, NotImplementedError):
        return None


def name_of(function: Any) -> str:
    """A function or stage as a `repr` shows it."""
    return getattr(function, "__name__", None) or repr(function)

"""What all columns of `unzip` have in common."""

import os
from typing import Any, Generic, TypeVar

import torch

from ....collate.unzipping import Splitter
from ....errors import quote
from ...model.step import Step
from ...sources.datasets import is_position, within

T = TypeVar("T")


def shared_zeros(*shape: int) -> torch.Tensor:
    """Ints that a process shares with its workers."""
    zeros = torch.zeros(shape, dtype=torch.int64, device="cpu")
    zeros.share_memory_()
    return zeros


class Unzip(Generic[T]):
    """One call of `unzip`. Its columns share it, and in each process a `T` with recent rows."""

    def __init__(self, splitter: Splitter, buffer_size: int | None) -> None:
        self.splitter, self.buffer_size = splitter, buffer_size
        self.columns = range(len(splitter.keys))
        self.local: dict[int, T] = {}  # by process, since a fork inherits its parent's
        # At [c, d], the last process that has read column c, if it has not also read column d.
        self._without = shared_zeros(len(self.columns), len(self.columns))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"local": {}}

    def note_reader(self, column: int, here: set[int]) -> None:
        """Tell other processes that this one reads `column`, along with those that are `here`."""
        without = self._without.numpy()
        for other in self.columns:
            without[column, other] = 0 if other in here else os.getpid()
            if other in here:
                without[other, column] = 0

    def read_elsewhere(self, column: int, here: set[int]) -> list[int]:
        """The columns that are not `here`, and that another process has read without `column`."""
        readers = enumerate(self._without.numpy()[:, column].tolist())
        return [
            other for other, pid in readers if other not in here and pid not in (0, os.getpid())
        ]

    def parted(self, column: int, other: int, cause: str) -> RuntimeError:
        first, second = (quote(self.splitter.keys[each]) for each in sorted([column, other]))
        return RuntimeError(
            f"Columns {first} and {second} of unzip would not match, since {cause}. Zip them, and "
            "give the result to one loader."
        )


class Column(Step):
    """One value from each row of `source`."""

    name = "unzip"

    def __init__(self, source: Step, unzip: Unzip[Any], column: int) -> None:
        super().__init__(source)
        self.unzip, self.column = unzip, column

    def get(self, item: Any) -> Any:
        if type(item) is not int or item < 0:
            if isinstance(item, slice | list):
                return [*map(self.get, range(len(self))[item] if type(item) is slice else item)]
            item = within(item, len(self)) if self.indexed and is_position(item) else item
        return self.value(item)

    def value(self, item: Any) -> Any:
        """The value in one row of a map-style pipe."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{self.source!r}.unzip()[{quote(self.unzip.splitter.keys[self.column])}]"

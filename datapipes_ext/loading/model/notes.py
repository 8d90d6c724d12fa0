"""Naming the rows behind an item, for a user who asks and in errors."""

import collections
import reprlib
from collections.abc import Iterable
from typing import Any

from .index import RowNumbers

_PREFIX = "It was raised for "
_BRIEF = reprlib.Repr()
_BRIEF.maxlist = 64


def by_source(found: RowNumbers) -> dict[Any, list[int]]:
    rows: dict[Any, list[int]] = collections.defaultdict(list)
    for source, numbers in found:
        rows[source] += numbers
    return dict(rows)


def spell_rows(rows: Iterable[int]) -> str:
    first, *others = dict.fromkeys(rows)
    return f"rows {_BRIEF.repr([first, *others])[1:-1]}" if others else f"row {first}"


def spell(found: RowNumbers) -> str:
    return ", and ".join(source.spell(rows) for source, rows in by_source(found).items() if rows)


def note_rows(error: BaseException, found: RowNumbers) -> None:
    """Say which rows an error is about, unless an earlier step, which knew better, has."""
    is_noted = any(note.startswith(_PREFIX) for note in getattr(error, "__notes__", ()))
    if not is_noted and (rows := spell(found)):
        error.add_note(f"{_PREFIX}{rows}.")

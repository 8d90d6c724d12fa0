"""The forms of a column of words. Python's own values are the one that every other can take."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..collate.inputs.fields import MAX_AXES
from ..collate.inputs.foreign import is_arrow
from ..collate.inputs.nodes import ROWS, plain
from ..containers.dtypes import Array, is_numeric
from ..kernels.words import Lexicon

_LEAVES = frozenset({str, bytes, int, float, type(None)})
_WORDS: dict[str, Any] = {"str": str, "bytes": bytes | bytearray, "int": int}


class ChosenWords(NamedTuple):
    """Rows of Arrow's text, which stay where they lie."""

    encode: Callable[[Lexicon], tuple[Array, list[Array]] | None]  # None if a word has no id
    to_list: Callable[[], list[Any]]


def to_python(node: Any, depth: int = 0) -> Any:
    """`node` with lists in place of all arrays and sequences, and Python's numbers in them."""
    if type(node) in _LEAVES:
        return node
    if depth > MAX_AXES:
        raise ValueError(f"Lists nest more than {MAX_AXES} deep. Does one contain itself?")
    node = plain(node)
    if type(node) in ROWS:
        return [to_python(item, depth + 1) for item in node]
    is_array = isinstance(node, np.ndarray | np.generic) and is_numeric(node.dtype)
    return node.tolist() if is_array or isinstance(node, Tensor) else node


def holds_arrow(column: Any) -> bool:
    """Whether a column's memory is Arrow's. pandas also exports what NumPy holds for it."""
    return is_arrow(column) and not isinstance(getattr(column, "dtype", None), np.dtype)


def kind_of_words(types: Iterable[type]) -> str:
    """Which one of "str", "bytes" and "int" words of these types are. Decoding gives it back."""
    kinds = {name for cls in set(types) for name, base in _WORDS.items() if issubclass(cls, base)}
    if len(kinds) > 1:
        raise TypeError(
            f"The words of a vocabulary must be of one type, got {' and '.join(sorted(kinds))}."
        )
    return kinds.pop() if kinds else "str"

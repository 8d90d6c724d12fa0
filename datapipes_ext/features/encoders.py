"""The encoders, which say what id a value gets. What they pickle is a stored format."""

import bisect
import itertools
import math
import reprlib
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, Self

import numpy as np

from ..checks import check_count
from ..containers.dtypes import Array
from ..containers.runs import offsets_of
from ..errors import describe
from ..kernels.buffers import longest_run
from ..kernels.words import Lexicon, Words, spell
from ..tree.saving import allow_saving, restore
from .values import kind_of_words, to_python

_NO_WORDS = Words(b""), np.zeros(1, np.uint64).data
_MOST_WORDS = 2**32 - 2  # a slot of the table has 32 bits for a word's number


class Encoder:
    """Encoders are values: two with the same state are equal, and give the same ids."""

    _lexicon: Lexicon | None = None  # for those that read words

    def __len__(self) -> int:
        """The number of rows that an embedding of these ids needs."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (type(self).__name__,), self.__getstate__()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.__getstate__() == other.__getstate__()

    def __hash__(self) -> int:
        return hash(tuple(self.__getstate__().values()))

    def _write_objects(self, values: list[Any], out: Array) -> int:
        """Write the ids of Python's values, and return how many come before one that has none."""
        assert self._lexicon is not None
        return self._lexicon.encode_objects(values, out)

    def _write_numbers(self, values: Array, out: Array) -> bool:
        """Write the ids of a flat array, and return whether each has one."""
        assert self._lexicon is not None
        if values.dtype.kind not in "iu":
            return not len(values)
        is_signed = values.dtype.kind == "i"
        bits = np.require(values, np.int64 if is_signed else np.uint64, ["C", "A"]).view(np.uint64)
        return self._lexicon.encode_integers(bits.data, is_signed, out)

    def _explain(self, value: Any) -> tuple[type[Exception], str]:
        """Why a value has no id."""
        if spell([value]):
            return ValueError, (
                f"{describe(value)} is not in the vocabulary. With unknown=1 or more, such words "
                "get ids too."
            )
        if isinstance(value, str):
            return ValueError, f"{describe(value)} cannot be written in UTF-8."
        advice = " Cast whole numbers to an int type, or use Buckets." * isinstance(value, float)
        name = type(self).__name__
        return TypeError, f"{name} takes text, bytes or ints, got {describe(value)}.{advice}"


class Hash(Encoder):
    """Ids by hash, for which nothing has to be counted or stored. Some words share an id.

    >>> encode([["shoe", "hat", None], [42, "42"]], Hash(1000)).tolist()
    [[858, 199, 0], [949, 949]]

    An id is ``reserved + fingerprint % (size - reserved)``. The fingerprint is FarmHash's unsigned
    Fingerprint64 of the UTF-8 text, the bytes, or an int's decimal digits. A null gets 0.

    Args:
        size: the number of ids, which is also ``len(encoder)``.
        reserved: how many ids, from 0, no word gets.
    """

    def __init__(self, size: int, *, reserved: int = 1) -> None:
        self._reserved = check_count("reserved", reserved)
        self._size = check_count("size", size, self._reserved + 1)
        self._lexicon = Lexicon(self._reserved, self._size - self._reserved, *_NO_WORDS)

    def __len__(self) -> int:
        return self._size

    def __getstate__(self) -> dict[str, Any]:
        return {"size": self._size, "reserved": self._reserved}

    def __repr__(self) -> str:
        return f"Hash({self._size}, reserved={self._reserved})"


class Vocabulary(Encoder):
    """An id of its own for each known word.

    >>> vocabulary = Vocabulary(["shoe", "hat"])
    >>> encode(["hat", "shoe", "sock", None], vocabulary), len(vocabulary)
    (tensor([3, 2, 1, 0]), 4)

    It holds no Python object for a word, so forked workers share it. As in `Hash`, text, its UTF-8
    bytes and the int that it spells are one word.

    Args:
        words: text, bytes or ints, each once. They get the ids from ``unknown + 1`` on, in order.
        unknown: other words get one of the ids from 1 to this, by hash. With 0, they raise.
    """

    def __init__(self, words: Iterable[Any], *, unknown: int = 1) -> None:
        if isinstance(words, str | bytes | set | frozenset | Mapping):
            raise TypeError(
                f"words must be a list of words in the order of their ids, got {describe(words)}."
            )
        listed = to_python(words)
        listed = listed if type(listed) is list else to_python(list(listed))
        spelled = spell(listed)
        bad = next((at for at in range(len(spelled)) if listed[at] is None), len(spelled))
        if bad < len(listed):
            got = describe(listed[bad])
            raise TypeError(f"words[{bad}] must be UTF-8 text, bytes or an int, got {got}.")
        offsets = offsets_of(np.fromiter(map(len, spelled), np.int64, len(spelled)))
        self._hold(kind_of_words(map(type, listed)), b"".join(spelled), offsets, unknown)

    @classmethod
    def fit(
        cls, values: Any, *, min_count: int = 1, max_size: int | None = None, unknown: int = 1
    ) -> Self:
        """The vocabulary of some data: the most common word first, and ties in sorted order.

        >>> Vocabulary.fit([["hat", "shoe"], ["sock", "shoe", None]]).words
        ['shoe', 'hat', 'sock']

        Args:
            values: a column of any depth, or an iterable of columns. Only its distinct words are
                held in memory.
            min_count: leave out words that occur less often than this.
            max_size: keep at most this many words.
            unknown: as for the constructor.
        """
        from .counting import most_common  # it imports pyarrow

        check_count("unknown", unknown)
        limit = None if max_size is None else check_count("max_size", max_size)
        vocabulary = cls.__new__(cls)
        vocabulary._hold(*most_common(values, check_count("min_count", min_count), limit), unknown)
        return vocabulary

    def _hold(self, kind: str, text: bytes, offsets: Array, unknown: int) -> None:
        self._kind, self._text, self._offsets = kind, text, offsets
        self._unknown = check_count("unknown", unknown)
        count = len(offsets) - 1
        if count > _MOST_WORDS:
            raise ValueError(f"A vocabulary has at most {_MOST_WORDS:,} words, got {count:,}.")
        if longest_run(offsets, len(text)) < 0:
            raise ValueError("This saved vocabulary is corrupt: its offsets do not fit its text.")
        slots = np.zeros(1 << (2 * count).bit_length(), np.uint64)
        self._lexicon = Lexicon(1, self._unknown, Words(text, offsets.data), slots.data)
        if (twice := self._lexicon.learn()) >= 0:
            word = self._word(twice)
            raise ValueError(
                f"words[{twice}] is {describe(word)}, and so is words[{self.words.index(word)}]. "
                "A vocabulary has each word once."
            )

    def _word(self, number: int) -> Any:
        spelled = self._text[self._offsets[number] : self._offsets[number + 1]]
        if self._kind == "bytes":
            return spelled
        return int(spelled) if self._kind == "int" else spelled.decode()

    @property
    def words(self) -> list[Any]:
        """A new list of the words, in the order of their ids."""
        return [*map(self._word, range(len(self._offsets) - 1))]

    def decode(self, ids: Any) -> Any:
        """The word of each id, nested as the ids are. Id 0 and the unknown ids give None.

        >>> Vocabulary(["shoe", "hat"]).decode(torch.tensor([[3, 2], [1, 0]]))
        [['hat', 'shoe'], [None, None]]
        """
        ids = to_python(ids)
        if type(ids) is list:
            return [*map(self.decode, ids)]
        if ids is not None and type(ids) is not int:
            raise TypeError(f"decode takes ints, got {describe(ids)}.")
        if ids and not 0 < ids < len(self):
            raise IndexError(
                f"The ids of this vocabulary are from 0 to {len(self) - 1}, got {ids}."
            )
        return self._word(ids - 1 - self._unknown) if ids and ids > self._unknown else None

    def __len__(self) -> int:
        return self._unknown + len(self._offsets)

    def __getstate__(self) -> dict[str, Any]:
        # Together these are never empty bytes, which the default `torch.load` refuses.
        data = self._offsets.astype("<i8").tobytes() + self._text
        count = len(self._offsets) - 1
        return {"kind": self._kind, "count": count, "data": data, "unknown": self._unknown}

    def __setstate__(self, state: dict[str, Any]) -> None:
        offsets = np.frombuffer(state["data"], "<i8", state["count"] + 1).astype(np.int64)
        self._hold(state["kind"], state["data"][offsets.nbytes :], offsets, state["unknown"])

    def __repr__(self) -> str:
        return f"Vocabulary(<{len(self._offsets) - 1:,} words>, unknown={self._unknown})"


class Buckets(Encoder):
    """An id for each range of numbers: 1 below the first edge, and one more at each edge.

    >>> encode([9.99, 10, 250, float("nan"), None], Buckets([10, 100]))
    tensor([1, 2, 3, 0, 0])

    A fraction reaches an edge if it does once both are rounded to float32, so 0.7 gets one id from
    a float32 column and from Python. Whole numbers are compared exactly. NaN is null, and gets 0.

    Args:
        edges: numbers in rising order.
    """

    def __init__(self, edges: Iterable[float]) -> None:
        if not isinstance(edges, Iterable):
            raise TypeError(f"edges must be a list of numbers, got {describe(edges)}.")
        self._edges: Any = tuple(map(to_python, edges))
        for at, edge in enumerate(self._edges):
            if type(edge) not in (int, float):
                raise TypeError(f"edges[{at}] must be an int or a float, got {describe(edge)}.")
            if edge != edge:
                raise ValueError(f"edges[{at}] is NaN.")
        for at, (low, high) in enumerate(itertools.pairwise(self._edges)):
            if high < low:
                raise ValueError(
                    f"edges must be sorted, but edges[{at + 1}] is {high} and edges[{at}] is {low}."
                )
        distinct = itertools.pairwise([-math.inf, *dict.fromkeys(self._edges)])
        starts = {edge: _bucket_start(edge, earlier) for earlier, edge in distinct}
        self._starts = [starts[edge] for edge in self._edges]
        # Rounding an int to float64 cannot carry it over an edge that is nearer to zero than this.
        fits = all(abs(edge) < 2**53 or abs(edge) == math.inf for edge in self._edges)
        self._floats = np.array(self._starts, np.float64) if fits else None

    def _write_objects(self, values: list[Any], out: Array) -> int:
        for at, value in enumerate(values):
            if value is None:
                out[at] = 0
            elif isinstance(value, (int, float, Decimal)):
                out[at] = 1 + bisect.bisect_right(self._starts, value) if value == value else 0
            else:
                return at
        return len(values)

    def _write_numbers(self, values: Array, out: Array) -> bool:
        if self._floats is None or values.dtype.kind == "c":
            return self._write_objects(values.tolist(), out) == len(values)
        np.add(self._floats.searchsorted(values.astype(np.float64), "right"), 1, out=out)
        out[np.isnan(values)] = 0
        return True

    def _explain(self, value: Any) -> tuple[type[Exception], str]:
        return TypeError, f"Buckets takes numbers, got {describe(value)}."

    def __len__(self) -> int:
        return len(self._edges) + 2

    def __getstate__(self) -> dict[str, Any]:
        return {"edges": self._edges}

    def __repr__(self) -> str:
        return f"Buckets({reprlib.repr(list(self._edges))})"


def _bucket_start(edge: float, earlier: float) -> float:
    """The least number with the float32 of `edge`, unless an int or an edge lies in between."""
    if not abs(edge) < 2**24:
        return edge
    rounded = np.float32(edge)
    start = (float(rounded) + float(np.nextafter(rounded, np.float32(-np.inf)))) / 2
    start = start if np.float32(start) == rounded else math.nextafter(start, math.inf)
    return edge if math.ceil(start) < edge or start <= earlier else start


allow_saving(Hash)
allow_saving(Vocabulary)
allow_saving(Buckets)

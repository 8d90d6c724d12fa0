"""The options of `pad_nested` and `pack_nested`: checking them, and finding each field's own."""

import difflib
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict, TypeVar

import numpy as np
import torch

from ..checks import DeviceLike, check_device, explained, integer
from ..containers.dtypes import Number, as_number
from ..containers.padded import Side
from ..containers.runs import UNLIMITED
from ..errors import quote
from ..kernels import lists
from .inputs.example import Example, read_example
from .inputs.fields import MAX_AXES

MAX_BYTES = 8 << 30
PER_AXIS = ("side", "max_length", "keep", "length", "multiple_of")
SIZES = ("max_length", "length", "multiple_of")
# The values of options that cannot change, and that say all about themselves by being equal.
_ATOMS: frozenset[type] = frozenset({int, bool, str, type(None), torch.dtype, torch.device})
_MOST_RECENT = 64
_recent: dict[Any, "Settings"] = {}

T = TypeVar("T")
PerField: TypeAlias = T | Mapping[Any, Any] | None
PerAxis: TypeAlias = T | tuple[T | None, ...]
How: TypeAlias = Literal["pad", "pack", "concat", "list", "drop"]


class PackOptions(TypedDict, total=False):
    dtype: PerField[torch.dtype]
    device: PerField[DeviceLike]
    example: Any
    how: PerField[How]
    optional: PerField[Sequence[Any]]
    counts: PerField[str]
    max_length: PerField[PerAxis[int]]
    keep: PerField[PerAxis[Literal["head", "tail"]]]
    ndim: PerField[int]
    ragged_axes: PerField[int | tuple[int, ...]]
    fill_null: PerField[Number]
    max_bytes: PerField[int]


class PadOptions(PackOptions, total=False):
    mask: PerField[bool | str]
    side: PerField[PerAxis[Side]]
    length: PerField[PerAxis[int]]
    multiple_of: PerField[PerAxis[int]]


class Tokenizer(NamedTuple):
    """What `PadNested.for_tokenizer` takes from a tokenizer."""

    pad_id: int
    pad_type_id: int
    side: Side
    keep: str
    is_seq2seq: bool


class Options(NamedTuple):
    """The options of one column. Those in `PER_AXIS` are a single value or a tuple by axis."""

    how: How = "pad"
    padding: Number = 0
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    example: Example | None = None
    counts: str | None = None
    mask: bool | str = False
    side: Any = None
    max_length: Any = None
    keep: Any = None
    length: Any = None
    multiple_of: Any = None
    ndim: int | None = None
    ragged_axes: int | tuple[int, ...] = 0
    fill_null: Number | None = None
    max_bytes: int = MAX_BYTES
    # The options that were given for this column alone. The others may not be meant for it.
    named: frozenset[str] = frozenset()
    # The rest is not for users to set.
    is_optional: bool = False
    keeps_nulls: bool = False
    keeps_lists: bool = False  # whether the result is likely to meet another stage
    common_dtype: torch.dtype | None = None  # shared with other columns; it allows no rounding
    tokenizer: Tokenizer | None = None
    is_tokens: bool = False
    focus: tuple[int, ...] | None = None  # the axes to which a single value applies
    # In a list of records, what other fields are given on the list's axes, by option and axis.
    shared: tuple[tuple[tuple[str, int], Any], ...] = ()
    mask_dtype: torch.dtype = torch.bool

    def without(self, names: Iterable[str]) -> "Options":
        """These options, with the default for each of `names`."""
        return self._replace(**{name: self._field_defaults[name] for name in names})


def _one_of(*choices: str) -> Callable[[Any], str]:
    def check(value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise ValueError(" or ".join(map(quote, choices)))
        return value

    return check


def _instance(cls: Any, name: str) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not isinstance(value, cls):
            raise TypeError(name)
        return value

    return check


def _per_axis(check: Callable[[Any], T]) -> Callable[[Any], PerAxis[T]]:
    def check_axes(value: Any) -> PerAxis[T]:
        if not isinstance(value, tuple | list):
            return check(value)
        checked = [None if entry is None else check(entry) for entry in value]
        while checked and checked[-1] is None:
            checked.pop()
        return tuple(checked)

    return check_axes


def _number(value: Any) -> Number:
    number = as_number(value)
    if number is None:
        raise TypeError("a number")
    return math.nan if number != number else number  # one NaN, which tuples find equal to itself


def _padding(value: Any) -> Number:
    if hasattr(value, "pad_token_id"):
        raise TypeError("a number (for a tokenizer, use PadNested.for_tokenizer)")
    if isinstance(value, str):
        raise TypeError(
            "a number to fill with (rows are padded to the longest, or else to length=...)"
        )
    return _number(value)


def _mask(value: Any) -> bool | str:
    if not isinstance(value, bool | np.bool_ | str):
        raise TypeError("a bool, or the key to store the mask under")
    return value if isinstance(value, str) else bool(value)


def _ragged_axes(value: Any) -> int | tuple[int, ...]:
    if not isinstance(value, tuple | list):
        return integer(0, MAX_AXES)(value)
    if not value:
        raise ValueError("an int, or a tuple of one or more axes")
    return tuple(map(integer(-MAX_AXES, MAX_AXES), value))


def _field_names(value: Any) -> tuple[Any, ...]:
    return tuple(_instance(list | tuple | set | frozenset, "a list of fields")(value))


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "padding": _padding,
    "dtype": _instance(torch.dtype, "a torch.dtype"),
    "how": _one_of("pad", "pack", "concat", "list", "drop"),
    "optional": _field_names,
    "counts": _instance(str, "the key to store the lengths under"),
    "mask": _mask,
    "side": _per_axis(_one_of("right", "left")),
    "max_length": _per_axis(integer(1)),
    "keep": _per_axis(_one_of("head", "tail")),
    "length": _per_axis(integer(0)),
    "multiple_of": _per_axis(integer(1)),
    "ndim": integer(1, MAX_AXES),
    "ragged_axes": _ragged_axes,
    "fill_null": _number,
    "max_bytes": integer(0),
}
# What other libraries call our options.
_SPELLINGS = {
    "padding_value": "Pass padding.",
    "pad_token_id": "Pass padding, or use PadNested.for_tokenizer.",
    "tokenizer": "Use PadNested.for_tokenizer.",
    "label_pad_token_id": 'Pass padding={"labels": ...}; beside input_ids it is -100 already.',
    "padding_side": "Pass side.",
    "pad_to_multiple_of": "Pass multiple_of.",
    "truncation": "Pass max_length, which cuts longer rows.",
    "batch_first": "The batch axis is always first; transpose the result for time first.",
    "return_tensors": "The result is always made of torch tensors.",
}


def _check(name: str, value: Any, label: str) -> Any:
    if name == "example":
        return read_example(value)
    if isinstance(value, Mapping):
        return {
            key: None if entry is None else _check(name, entry, f"{label}[{quote(key)}]")
            for key, entry in value.items()
        }
    return check_device(value) if name == "device" else explained(_CHECKS[name], label, value)


def check_options(options: Mapping[str, Any], *, pads: bool, **fixed: Any) -> "Settings":
    """Check a user's options. `fixed` are `Options` of ours, which apply to every field."""
    known = [*PadOptions.__annotations__, "padding"] if pads else [*PackOptions.__annotations__]
    for name in options:
        if name not in known:
            close = [
                f"Did you mean {meant}?" for meant in difflib.get_close_matches(name, known, 1)
            ]
            hint = _SPELLINGS.get(name) or "".join(close)
            operation = "pad_nested" if pads else "pack_nested"
            raise TypeError(f"{operation} has no option {name!r}. {hint}".strip())
    given = {name: _check(name, v, name) for name, v in options.items() if v is not None}
    if given.get("padding") == 0 and type(given["padding"]) is int:
        del given["padding"]  # the default, which asks for nothing
    named = given.keys() - {"example", "optional"}
    return Settings(
        fixed if pads else {"how": "pack", "keeps_lists": True, **fixed}, given, frozenset(named)
    )


def settings_for(options: dict[str, Any], *, pads: bool, **fixed: Any) -> "Settings":
    """As `check_options`, but equal options give one `Settings`, and so share their plans."""
    key = lists.freeze((options, pads, fixed), torch.Tensor, _ATOMS)
    settings = _recent.get(key)
    if settings is None:
        settings = check_options(options, pads=pads, **fixed)
        if len(_recent) >= _MOST_RECENT:
            _recent.clear()
        if key is not None:
            _recent[key] = settings
    return settings


class Settings:
    """Checked options for a batch, or for one field of it, each plain or a dict by field."""

    def __init__(self, fixed: dict[str, Any], given: dict[str, Any], named: frozenset[str]) -> None:
        self.fixed, self.given, self.named = fixed, given, named
        self.by_field = {name: value for name, value in given.items() if type(value) is dict}
        self.example: Example | None = given.get("example")
        optional = given.get("optional")
        self.optional: Collection[Any] = optional if type(optional) is tuple else ()
        self.is_read = given.get("how") not in ("list", "drop")
        self.plans: dict[Any, Any] = {}  # by schema; `batches.collate` fills it
        self._fields: dict[Any, Settings] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Settings, (self.fixed, self.given, self.named)

    def for_field(self, key: Any) -> "Settings":
        examples = (self.example and self.example.fields) or {}
        named = {name: by_key[key] for name, by_key in self.by_field.items() if key in by_key}
        if not (named or key in examples or key in self.optional):
            key = ...  # one entry serves all the fields that nothing names
        if key not in self._fields:
            given = {n: v for n, v in self.given.items() if n not in (*self.by_field, "optional")}
            given |= {name: value for name, value in named.items() if value is not None}
            if self.example and self.example.fields is not None:
                given["example"] = examples.get(key)
            elif self.example:  # a lone tensor, whose rank says nothing of a record's fields
                given["example"] = self.example._replace(field=None)
            fixed = self.fixed | {"is_optional": key in self.optional}
            self._fields[key] = Settings(fixed, given, frozenset(named))
        return self._fields[key]

    def together(self, axes: int) -> "Settings":
        """For a list of records, whose fields stay together on the first so many axes."""
        shared = dict(self.fixed.get("shared", ()))
        for name in PER_AXIS:
            for value in _plain_values(self.by_field.get(name)):
                for axis, entry in enumerate(value[:axes] if type(value) is tuple else (value,)):
                    if entry is not None:
                        shared.setdefault((name, axis), entry)
        return Settings(self.fixed | {"shared": tuple(shared.items())}, self.given, self.named)

    def for_column(self) -> Options:
        """The options of a field that has no fields of its own."""
        plain = {n: v for n, v in self.given.items() if n not in (*self.by_field, "optional")}
        named, example = self.named, self.example
        if example and example.dtype and "dtype" not in plain:
            plain["dtype"] = example.dtype
            named |= {"dtype"} if example.field else set()
        if example and example.device:
            plain.setdefault("device", example.device)
        return Options(**self.fixed | plain, named=named)


def _plain_values(value: Any) -> list[Any]:
    if type(value) is not dict:
        return [value]
    return [plain for inner in value.values() for plain in _plain_values(inner)]


def as_it_is(**options: Any) -> Settings:
    """Settings that pack data of any size and keep its nulls, as for a table or a report."""
    return check_options(options, pads=False, keeps_nulls=True, max_bytes=UNLIMITED)


AS_IT_IS = as_it_is()

"""The plan of one column. Its dtype, fill, cuts and sides are decided here and nowhere else."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...containers import dtypes
from ...containers.dtypes import Number
from ...containers.runs import UNLIMITED
from ...errors import Place, quote
from ...kernels import nested
from ..inputs.fields import Field, Kind
from ..options import MAX_BYTES, PER_AXIS, Options

_BYTES_TO_INDEX_AN_OBJECT = 24


class Axis(NamedTuple):
    """What is done to one axis of a row."""

    limit: int = UNLIMITED
    tail: bool = False
    left: bool = False
    length: int | None = None
    multiple: int = 1

    @property
    def kept(self) -> slice:
        return slice(-self.limit, None) if self.tail else slice(self.limit)

    def size(self, longest: int) -> int:
        """The size once padded."""
        size = longest if self.length is None else self.length
        return size + -size % self.multiple


class TooLong(Exception):
    """A row on this axis, of this length, is the cause. The message has a ``{row}`` for it."""

    def __init__(self, axis: int, length: int, message: str) -> None:
        self.axis, self.length, self.message = axis, length, message


@dataclasses.dataclass(slots=True)
class ColumnPlan:
    field: Field
    options: Options
    place: Place
    axes: tuple[Axis, ...]  # one for each axis of a row
    ragged: int  # at least so many of them count as ragged
    declared: tuple[int, ...] | None  # the ragged axes, if `ragged_axes` names them exactly
    dtype: torch.dtype
    rounds: bool  # whether the dtype was asked for, which lets values round
    pads: bool
    joins: bool  # whether the rows are joined along their first axis
    masks: bool
    cuts: bool
    resizes: bool  # whether the padded shape can be other than the longest lengths
    needs_offsets: bool
    max_cells: int
    max_objects: int
    ruler: nested.Ruler  # for the levels that are lists
    reader: Any = None  # the module in `readers` that takes this form of column
    # What that reader works out from the above, once.
    prepared: Any = None
    fills_that_fit: set[str] = dataclasses.field(default_factory=set)

    def fit(self, longest: Sequence[int], dense: Sequence[int] = ()) -> tuple[int, ...]:
        """The padded shape, given the number of rows and the longest length on each ragged axis."""
        if not self.resizes and math.prod(longest) * math.prod(dense) <= self.max_cells:
            return tuple(longest)
        shape = [longest[0]]
        for rule in self.axes[: len(longest) - 1]:
            axis, length = len(shape) - 1, longest[len(shape)]
            if rule.length is not None and length > rule.length:
                message = f"{{row}} has length {length}, more than length={rule.length}. "
                raise TooLong(axis, length, message + "Set max_length too, to cut it.")
            shape.append(rule.size(length))
        if math.prod(shape) * math.prod(dense) > self.max_cells and not self.joins:
            self.check_size(longest, (*shape, *dense))
        return tuple(shape)

    def check_size(self, longest: Sequence[int], shape: Sequence[int]) -> None:
        if math.prod(shape) > self.max_cells:
            nbytes = math.prod(shape) * self.dtype.itemsize
            raise self.too_large(longest, f"at least {nbytes:,} bytes for the shape {tuple(shape)}")

    def too_large(self, longest: Sequence[int], need: str) -> Exception:
        message = f"Collating {self.place} needs {need}, more than max_bytes="
        message += f"{self.options.max_bytes:,}. "
        if not any(longest[1:]):
            return ValueError(message + "Raise max_bytes.")
        length = max(longest[1:])
        message += f"The longest row is {{row}}, of length {length:,}. "
        fix = "Cut long rows with max_length, or raise max_bytes."
        return TooLong(list(longest[1:]).index(length), length, message + fix)

    def fill_problem(self, option: str) -> ValueError | None:
        """Why the column cannot take its `padding` or `fill_null`, if it cannot."""
        value, dtype = getattr(self.options, option), self.dtype
        if option == "padding" and type(value) is bool and dtype is not torch.bool:
            return ValueError(
                f"padding={value} would fill {self.place}, whose dtype is {dtype}, with "
                f"{int(value)}. padding is the value to fill with: rows are always padded, and "
                "the batch axis is always first. Pass a number, or leave it out for 0."
            )
        if (type(value) is int and not value) or dtypes.holds(dtype, value):
            return None
        keys = self.place.keys
        by_field = f" For a value for each field, pass {option}={_dict_form(keys)}." if keys else ""
        return ValueError(
            f"{option}={value!r} does not fit {self.place}, whose dtype is {dtype}. "
            f"Choose another {option} or dtype.{by_field}"
        )

    def fill(self, option: str) -> Number:
        value: Number = getattr(self.options, option)
        if option not in self.fills_that_fit:
            if problem := self.fill_problem(option):
                raise problem
            self.fills_that_fit.add(option)
        return value


def _dict_form(keys: Sequence[object]) -> str:
    return f"{{{quote(keys[0])}: {_dict_form(keys[1:])}}}" if keys else "..."


def complete(field: Field, options: Options, place: Place) -> Field:
    """What a column with no leaves is taken to be, going by its options."""
    if field.kind is not Kind.EMPTY:
        return field
    example = options.example and options.example.field
    if example and not example.holds_numbers:
        return Field(Kind.OBJECTS, example.depth)
    if example:
        field = field._replace(dtype=field.dtype or example.leaf_types)
    wanted = max(example.axes if example else 0, axes_wanted(options, bool(field.axes)))
    if not (field.axes or example or options.named or options.fill_null is not None):
        return Field(Kind.OBJECTS) if place.keys else field
    if not example and options.fill_null is None:
        # With nothing to go by, a column of None is one of lists if it is to be padded or masked.
        wanted = max(wanted, bool(options.mask or options.padding or options.how == "concat"))
    missing = max(wanted - field.axes, 0)
    if field.rank:
        return field._replace(rank=field.rank + missing)
    rank = min(example.rank, missing + 1) if example else 0
    return field._replace(depth=field.depth + missing - rank, rank=rank)


def axes_wanted(options: Options, is_sequence: bool) -> int:
    """How many axes a row must have. Plain options ask nothing of single numbers."""
    wanted = [0]
    if options.ndim and (is_sequence or "ndim" in options.named):
        wanted.append(options.ndim - 1 + (options.how == "concat"))
    for name in options.named.intersection(PER_AXIS):
        value = getattr(options, name)
        wanted.append(len(value) if type(value) is tuple else value is not None)
    if "ragged_axes" in options.named:
        axes = options.ragged_axes
        wanted += [axes] if isinstance(axes, int) else [max(axis + 1, -axis) for axis in axes]
    return int(max(wanted))


def plan_column(field: Field, options: Options, place: Place) -> ColumnPlan:
    is_sequence = bool(field.axes)
    pads, joins = options.how != "pack", options.how == "concat" and is_sequence
    declared = declared_axes(options, field.axes)
    axes = plan_axes(options, field.axes)
    if not pads:
        axes = tuple(Axis(axis.limit, axis.tail) for axis in axes)
    if joins:
        axes = (Axis(*axes[0][:2]), *axes[1:])
    masks = pads and bool(options.mask) and (field.axes > joins or "mask" in options.named)
    touched = [index + 1 for index, axis in enumerate(axes) if axis != Axis()]
    at_least = options.ragged_axes if isinstance(options.ragged_axes, int) else 0
    if field.is_dense and "how" in options.named:
        at_least = max(at_least, 1)
    ragged = max(*touched, at_least, declared[-1] + 1 if declared else 0, masks + joins)
    _refuse_guessing(field, options, place)
    dtype, rounds = _choose_dtype(field, options, is_padded=pads and is_sequence)
    max_cells = options.max_bytes // dtype.itemsize
    max_objects = max(options.max_bytes, MAX_BYTES) // _BYTES_TO_INDEX_AN_OBJECT
    # Below the usual limit a column is measured in full, so that its error can give its true size.
    budget = max(max_cells, max_objects)
    return ColumnPlan(
        field,
        options,
        place,
        axes,
        min(ragged, field.axes),
        declared,
        dtype,
        rounds,
        pads,
        joins,
        masks,
        cuts=any(axis.limit != UNLIMITED for axis in axes),
        resizes=any(axis.length is not None or axis.multiple > 1 for axis in axes),
        needs_offsets=bool(options.mask is True or declared or options.counts),
        max_cells=max_cells,
        max_objects=max_objects,
        ruler=nested.Ruler(axes[: field.depth], pads and not joins, budget, max_objects),
    )


def declared_axes(options: Options, count: int) -> tuple[int, ...] | None:
    if isinstance(options.ragged_axes, int):
        return None
    axes = {axis % count for axis in options.ragged_axes if -count <= axis < count}
    return tuple(sorted(axes)) or None


def plan_axes(options: Options, count: int) -> tuple[Axis, ...]:
    """The rule for each axis of rows that have `count` axes."""
    focus = declared_axes(options, count) or options.focus
    if focus is None:
        focus = (1,) if options.how == "concat" and count > 1 else (0,)

    def entry(name: str, axis: int) -> Any:
        value = getattr(options, name)
        if value is None and name in options.named:
            return None
        if type(value) is tuple:
            value = value[axis] if axis < len(value) else None
        elif axis not in focus and axis - count not in focus:
            value = None
        return dict(options.shared).get((name, axis)) if value is None else value

    axes = []
    for axis in range(count):
        side, limit, keep, length, multiple = (entry(name, axis) for name in PER_AXIS)
        tail = keep == "tail" and limit is not None
        axes.append(Axis(limit or UNLIMITED, tail, side == "left", length, multiple or 1))
    return tuple(axes)


def unplaced(options: Options, names: Sequence[str]) -> list[str]:
    """Those of the options that have a single value, if nothing says which axis it is for."""
    if options.focus or options.ragged_axes == 1 or type(options.ragged_axes) is tuple:
        return []
    return [name for name in names if type(getattr(options, name)) in (int, str)]


def _refuse_guessing(field: Field, options: Options, place: Place) -> None:
    # In a Ragged, the first axis of such arrays has become the one that has offsets.
    outer = 1 if field.is_packed else 0
    are_images = field.axes >= 3 and field.depth <= outer and options.how == "pad"
    for name in unplaced(options, ("length", "multiple_of")) if are_images else ():
        raise ValueError(
            f"{name}={getattr(options, name)} could mean any of the {field.axes} axes of a row of "
            f"{place}. Say which are ragged, such as ragged_axes=(-2, -1) for the height and "
            f"width of images, or give {name} a tuple with an entry for each axis."
        )


def _choose_dtype(field: Field, options: Options, *, is_padded: bool) -> tuple[torch.dtype, bool]:
    """The dtype of a column, whether or not it has gaps or nulls, and whether it was asked for."""
    if options.common_dtype:
        return options.common_dtype, False
    fills = {"padding": options.padding if is_padded else 0, "fill_null": options.fill_null}
    found = {
        dtypes.python_dtype(leaf) if isinstance(leaf, type) else leaf for leaf in field.leaf_types
    }
    inferred = dtypes.promote(found) if found else dtypes.python_dtype(type(fills["padding"]))
    asked, category = options.dtype, dtypes.category(inferred)
    if asked and ("dtype" in options.named or dtypes.category(asked) == category):
        return asked, True
    for option, fill in fills.items():
        is_fraction = isinstance(fill, float) and not fill.is_integer()
        if is_fraction and category == dtypes.INTEGER and option in options.named:
            return torch.get_default_dtype(), False
    return inferred, False

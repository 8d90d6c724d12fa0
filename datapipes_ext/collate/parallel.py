"""Keeping parallel fields parallel. Fields are parallel if every row has one length in all."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..containers.dtypes import is_numeric
from ..containers.ragged import Ragged
from ..containers.runs import UNLIMITED, lengths_of
from ..containers.selection import Selection
from ..errors import quote
from .columns.packed import cut_axes
from .columns.plan import Axis, ColumnPlan
from .columns.steps import Step, cut_objects, plan_step
from .inputs.fields import Kind
from .options import PER_AXIS, SIZES


class IfParallel(NamedTuple):
    """The step that a column takes in place of its own, if it is parallel to these `input_ids`."""

    inputs: int
    step: Step


class Parallel:
    """The checks on a batch whose sequences, which `steps` has by index, are cut or placed."""

    def __init__(self, steps: Mapping[int, Step], if_parallel: Mapping[int, IfParallel]) -> None:
        self.steps, self.if_parallel = steps, if_parallel
        plans = [step.plan for step in steps.values()]
        # If so, fields that are parallel need no further look.
        self._are_treated_alike = all(
            plan.field.holds_numbers
            and plan.axes[0] == plans[0].axes[0]
            and not _last_touched(plan)
            for plan in plans
        )

    @classmethod
    def plan(
        cls, steps: Mapping[int, Step], if_parallel: Mapping[int, IfParallel]
    ) -> "Parallel | None":
        """The checks, or None if no batch of this schema could fail them."""
        sequences = {i: s for i, s in steps.items() if type(s.plan) is ColumnPlan and s.plan.axes}
        plans = [step.plan for step in sequences.values()]
        if len(plans) < 2 and all(plan.field.holds_numbers for plan in plans):
            return None
        are_alike = len({plan.axes for plan in plans}) == 1
        if are_alike and all(plan.options.is_tokens for plan in plans):
            return None
        sizes = any(plan.cuts or plan.resizes for plan in plans)
        sides = {_is_left(plan, axis) for plan in plans for axis in range(len(plan.axes))}
        return cls(sequences, if_parallel) if sizes or {True, False} <= sides else None

    def revise(self, parts: list[Any]) -> Iterator[tuple[int, Step, Any]]:
        """Raise if parallel fields have come apart. Yield the steps to run again, with the data."""
        if self._are_treated_alike:
            found = {_lengths(parts[i], step.plan, 0).tobytes() for i, step in self.steps.items()}
            if len(found) == 1:
                return
        steps = dict(self.steps)
        # For each field, the lengths on each axis in turn: equal in fields that are parallel.
        history: dict[int, tuple[bytes, ...]] = dict.fromkeys(steps, ())
        cut_axes_of = dict.fromkeys(steps, 0)
        plans = {index: step.plan for index, step in steps.items()}
        for axis in range(max(map(_last_touched, plans.values())) + 1):
            lengths = {}
            for index, plan in plans.items():
                if (own := _lengths(parts[index], plan, axis)) is not None:
                    lengths[index] = own
                    history[index] += (own.tobytes(),)
            numbers = {i: history[i] for i in lengths if plans[i].field.holds_numbers}
            _check_plain_sizes(plans, numbers, axis, parts)
            groups: dict[Any, list[ColumnPlan]] = {}
            for index in lengths:
                plan, other = plans[index], self.if_parallel.get(index)
                if other and history[index] == history.get(other.inputs):
                    steps[index], plan = other.step, other.step.plan
                elif index not in numbers and _has_plain(plan, "max_length", axis):
                    if numbers and history[index] not in numbers.values():
                        continue
                    cut_axes_of[index] = axis + 1
                groups.setdefault(history[index], []).append(plan)
            for key, group in groups.items():
                _check_treated_alike(group, np.frombuffer(key[-1], np.int64), axis)
        for index, step in steps.items():
            if cut_axes_of[index]:
                yield index, step, cut_objects(parts[index], step.plan, cut_axes_of[index])
            elif step is not self.steps[index]:
                yield index, step, parts[index]


def widen(plan: ColumnPlan, data: Any, ids_plan: ColumnPlan, ids: Any) -> Step | None:
    """The step that makes a column as wide as its `input_ids`, if its own leaves it narrower."""
    own, wanted = (
        each.axes[0].size(min(int(_lengths(rows, each, 0).max(initial=0)), each.axes[0].limit))
        for each, rows in ((plan, data), (ids_plan, ids))
    )
    if own >= wanted:
        return None
    return plan_step(plan.field, plan.options._replace(length=wanted), plan.place, is_named=True)


def _is_left(plan: ColumnPlan, axis: int) -> bool | None:
    return plan.axes[axis].left if plan.pads and axis >= plan.joins else None


def _last_touched(plan: ColumnPlan) -> int:
    return max((index for index, axis in enumerate(plan.axes) if axis != Axis()), default=0)


def _has_plain(plan: ColumnPlan, name: str, axis: int) -> bool:
    """Whether a size option that was given for all fields has an entry for this axis."""
    value = getattr(plan.options, name)
    if value is None or name in plan.options.named or (name != "max_length" and not plan.pads):
        return False
    if type(value) is tuple:
        return axis < len(value) and value[axis] is not None
    rule = plan.axes[axis] if axis < len(plan.axes) else Axis()
    return rule.limit != UNLIMITED or rule.length is not None or rule.multiple > 1


def _check_plain_sizes(
    plans: Mapping[int, ColumnPlan], lengths: Mapping[int, Any], axis: int, parts: list[Any]
) -> None:
    """A plain size is meant for token fields and those parallel to them, or else for all alike."""
    for name in SIZES:
        sized = [
            index
            for index, plan in plans.items()
            if plan.field.holds_numbers and _has_plain(plan, name, axis)
            if index in lengths or _has_values(parts[index], plan)  # empty rows hide their depth
        ]
        firsts = {getattr(plans[index].options, name): index for index in reversed(sized)}
        tokens = [index for index in sized if plans[index].options.is_tokens]
        for index in sized:
            value = getattr(plans[index].options, name)
            others = tokens or [firsts[value]]
            if all(lengths.get(index) != lengths.get(other) for other in others):
                raise ValueError(
                    f"{name} is given for all fields, but {plans[index].place} and "
                    f"{plans[others[0]].place} have different lengths. Use the dict form, "
                    f"{name}={{field: {value}}}."
                )


def _has_values(data: Any, plan: ColumnPlan) -> bool:
    if plan.field.kind is Kind.EMPTY:
        return False
    lengths = _lengths(data, plan, len(plan.axes) - 1)
    return lengths is not None and bool(lengths.any())


def _check_treated_alike(group: list[ColumnPlan], lengths: Any, axis: int) -> None:
    if len(group) < 2 or not lengths.any():
        return
    shortest, longest = int(lengths.min()), int(lengths.max())

    def cut(plan: ColumnPlan) -> Any:
        return plan.axes[axis][:2] if longest > plan.axes[axis].limit else False

    def size(plan: ColumnPlan) -> int:
        return plan.axes[axis].size(min(longest, plan.axes[axis].limit))

    def shift(plan: ColumnPlan) -> Any:
        is_padded = size(plan) > min(shortest, plan.axes[axis].limit)
        return _is_left(plan, axis) and is_padded and size(plan)

    for plan in group:
        if plan.options.named.isdisjoint(PER_AXIS):
            for other in group:
                # In one row, equal lengths may well be chance, and unequal sizes mislead no model.
                if len(lengths) == 1 and size(plan) != size(other):
                    continue
                if cut(plan) != cut(other):
                    raise _apart(plan, other, "cut", "max_length")
                if None not in (shift(plan), shift(other)) and shift(plan) != shift(other):
                    raise _apart(plan, other, "placed", "side")


def _apart(plan: ColumnPlan, other: ColumnPlan, verb: str, option: str) -> ValueError:
    return ValueError(
        f"{plan.place} and {other.place} have the same length in every row, but would be {verb} "
        f"differently, and so no longer line up. Give {option} and the like for all fields, or "
        f"name {quote(plan.place.keys[-1])} in the dict too; None there leaves it as it is."
    )


def _lengths(data: Any, plan: ColumnPlan, axis: int) -> Any:
    """The length of each row on `axis` once the earlier axes are cut, or None if there is none."""
    if axis >= len(plan.axes):
        return None
    if not axis and type(data) is list and set(map(type, data)) == {list}:
        return np.fromiter(map(len, data), np.int64, len(data))
    if isinstance(data, Tensor):
        data = Ragged(data, ())
    if type(data) is Selection and axis >= len(data.axes):
        data = data.gather()
    rules = (*plan.axes[:axis], Axis())
    if type(data) is Selection:
        return lengths_of(cut_axes(data.axes, rules, data.rows)[0][axis])
    if isinstance(data, Ragged):
        return lengths_of(cut_axes(data._unfold(axis + 1)._offsets.arrays(), rules)[0][axis])
    return _listed_lengths(data, rules)


def _holds_numbers(row: Any) -> bool:
    return isinstance(row, np.ndarray) and is_numeric(row.dtype)


def _listed_lengths(rows: Any, rules: tuple[Axis, ...]) -> Any:
    lengths: list[int] = []
    for row in rows:
        shape = row.shape if isinstance(row, Tensor) or _holds_numbers(row) else None
        if shape:
            count = 1
            for size, rule in zip(shape, rules[:-1], strict=False):
                count *= min(size, rule.limit)
            lengths += [shape[len(rules) - 1] if len(shape) >= len(rules) else 0] * count
        elif row is not None and not isinstance(row, list | tuple | range | np.ndarray):
            return None
        elif len(rules) == 1:
            lengths.append(0 if row is None else len(row))
        elif row is not None:
            if (inner := _listed_lengths(row[rules[0].kept], rules[1:])) is None:
                return None
            lengths += inner.tolist()
    return np.array(lengths, np.int64)

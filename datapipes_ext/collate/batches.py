"""Collating a batch: find its schema, look up the plan for that schema, and run the plan."""

import operator
from typing import Any

from torch import Tensor, from_numpy, get_default_dtype

from ..containers.deferred import DeferredBatch
from ..containers.padded import Padded
from ..errors import Place
from ..kernels.gather import gather_columns
from ..kernels.lists import glance
from ..tree import records
from .batch_plan import BatchPlan
from .columns import faults, levels
from .columns.plan import ColumnPlan, TooLong
from .columns.steps import ColumnStep, plan_step
from .columns.values import BadItem
from .inputs.fields import PLAIN, Field, Kind, Misfit
from .inputs.forms import Samples
from .inputs.nodes import scalar_types, survey
from .options import Settings
from .schema import add_entries

_ROOT = Place()
_MOST_PLANS = 64


def collate(batch: Any, settings: Settings, place: Place = _ROOT) -> Any:
    """Pad or pack `batch`, as `settings` say."""
    field = glance(batch, PLAIN, False)
    if field is not None:
        schema, parts = [field], [batch]
    elif type(batch) is Samples:  # the compiled loops take only exact lists
        return collate(list(batch), settings, place)
    else:
        schema, parts = [], []
        add_entries(batch, settings, place, schema, parts)
    # As `_plan_for` looks it up, but without a call, which shows on small batches.
    plan = settings.plans.get((get_default_dtype(), place, *schema))
    if plan is None:
        plan = _plan_for(schema, settings, place)
    if plan.counted and not isinstance(batch, DeferredBatch):
        _check_row_counts(plan, parts)
    results = parts.copy()
    runs = plan.runs
    while True:
        try:
            for index, run, column in runs:
                results[index] = run(parts[index], column)
            break
        except (TooLong, BadItem) as fault:
            raise faults.explain(fault, parts[index], column) from None
        except Misfit as misfit:
            found = misfit.field, misfit.data
        parts[index], schema[index] = _refit(*found, parts[index], column)
        plan = _plan_for(schema, settings, place)
        runs = [each for each in plan.runs if each[0] >= index]
    if plan.rules:
        for index in gather_columns(plan.rules, results, from_numpy):
            results[index] = _run(plan.steps[index], results[index], parts[index])
    if plan.takes_first:
        return results[0][0]
    for index, ids in plan.widened:
        if wider := _widened(plan.steps.get(index), results[index], results[ids]):
            results[index] = _run(wider, parts[index], parts[index])
    for index, slots in plan.records:
        values = {}
        for key, at, part in slots:
            values[key] = results[at] if part is None else results[at][part]
        like = parts[index]
        results[index] = values if type(like) is dict else rebuild(like, values, settings)
    return results[-1]


def _plan_for(schema: list[Any], settings: Settings, place: Place) -> BatchPlan:
    """A plan is a pure function of its key, so threads may race to make it, or clear the cache."""
    key = (get_default_dtype(), place, *schema)
    plan: BatchPlan | None = settings.plans.get(key)
    if plan is None:
        plan = BatchPlan(schema, settings, place)
        if len(settings.plans) >= _MOST_PLANS:
            settings.plans.clear()
        settings.plans[key] = plan
    return plan


def _refit(known: Field | None, converted: Any, data: Any, plan: ColumnPlan) -> tuple[Any, Field]:
    """The data and the true `Field` of a column that was not what it first seemed."""
    field = plan.field
    if known is not None:
        return data if converted is None else converted, known
    if field.kind in (Kind.MIXED, Kind.EMPTY):  # every node has been looked at already
        raise faults.wrong_node(data, plan)
    try:
        items, _ = levels.items_of(levels.measure(data, plan), plan)
    except Misfit:
        return survey(data, plan.place)
    # Where only the types of the leaves differ, there is no need to look at every node.
    classes = set(map(type, items))
    types = None if field.rank else scalar_types(classes)
    if field.rank and classes == {Tensor} and not any(item.is_nested for item in items):
        types = frozenset(item.dtype for item in items)
    if types is not None:
        return data, field._replace(kind=Kind.MIXED, dtype=types)
    return survey(data, plan.place)


def _run(step: ColumnStep, data: Any, given: Any) -> Any:
    try:
        return step.run(data, step.plan)  # type: ignore[misc]
    except (TooLong, BadItem) as fault:
        raise faults.explain(fault, given, step.plan) from None


def _widened(step: ColumnStep | None, result: Any, ids: Any) -> ColumnStep | None:
    """The step that pads a column to the sizes of its `input_ids`, if it came out smaller."""
    own, wanted = (_padded_sizes(each) for each in (result, ids))
    if step is None or type(step.plan) is not ColumnPlan or all(map(operator.ge, own, wanted)):
        return None
    options = step.plan.options._replace(length=tuple(map(max, own, wanted)), multiple_of=None)
    return plan_step(step.plan.field, options, step.plan.place)


def _padded_sizes(result: Any) -> tuple[int, ...]:
    result = result[0] if type(result) is tuple else result
    return tuple((result.data if isinstance(result, Padded) else result).shape[1:])


def rebuild(like: Any, values: dict[Any, Any], settings: Settings) -> Any:
    record = records.with_fields(like, values)
    # A packed tuple is likely to meet another stage, which must not take it for a tuple of rows.
    if type(record) is tuple and "keeps_lists" in settings.fixed:
        return record if records.holds_columns(record) else records.ColumnTuple(record)
    return record


def _check_row_counts(plan: BatchPlan, parts: list[Any]) -> None:
    columns = [parts[index] for index in plan.counted]
    counts = list(map(len, columns))
    if len(set(counts)) > 1:
        wrong = next(number for number, count in enumerate(counts) if count != counts[0])
        first, other = (plan.steps[plan.counted[number]].plan.place for number in (0, wrong))
        raise ValueError(
            f"In a batch of columns, {other} has {counts[wrong]} rows, but {first} has "
            f"{counts[0]}. If this is one sample, put it in a list, or call .batch(size) on the "
            "pipe first."
        )

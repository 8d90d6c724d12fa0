"""Measuring the levels of nested lists, for the readers of their leaves."""

from typing import Any

import numpy as np

from ...containers.dtypes import Array
from ...kernels import nested
from ..inputs.fields import Misfit
from .plan import ColumnPlan


def measure(rows: list[Any], plan: ColumnPlan) -> nested.Walk:
    """Measure the levels that are lists, or refuse them if they are far too large."""
    walk = plan.ruler.measure(rows)
    if not walk.complete:
        raise refusal(walk, plan)
    return walk


def refusal(walk: nested.Walk, plan: ColumnPlan) -> Exception:
    if not walk.too_large:
        return Misfit()
    plan.check_size(walk.shape, walk.shape if plan.pads and not plan.joins else [walk.count])
    return too_many(walk, plan)


def too_many(walk: nested.Walk, plan: ColumnPlan) -> Exception:
    return plan.too_large(walk.shape, f"to keep track of over {plan.max_objects:,} items")


def axes_of(walk: nested.Walk) -> list[Array]:
    axes, rows = [], walk.shape[0]
    for depth in range(len(walk.shape) - 1):
        axes.append(np.empty(rows + 1, np.int64))
        if not walk.write_offsets(depth, axes[-1]):
            raise Misfit
        rows = axes[-1].item(-1)
    return axes


def items_of(walk: nested.Walk, plan: ColumnPlan) -> tuple[list[Any], list[Array]]:
    """What is kept at the innermost level, and the offsets of the levels around it."""
    if walk.count > plan.max_objects:
        raise too_many(walk, plan)
    return walk.items(len(walk.shape) - 1), axes_of(walk)

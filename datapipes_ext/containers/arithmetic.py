"""Operators on tensors, as in torch, but without first changing a number to fit a dtype."""

import operator
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

Operation = Callable[[Any, Any], Any]
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
# Their result would be wrong, and not just wrap around, if an operand wrapped around first.
_NEED_EXACT_INTEGERS = (*_COMPARISONS, operator.mod, operator.floordiv)


def compute(operation: Operation, left: Any, right: Any) -> Tensor:
    for one, other in ((left, right), (right, left)):
        if not isinstance(one, Tensor) or one.dtype not in _INTEGERS or not one.ndim:
            continue
        if operation in _NEED_EXACT_INTEGERS and _may_not_fit(other, one.dtype):
            return cast(Tensor, operation(_cast(left, torch.int64), _cast(right, torch.int64)))
        if one.dtype.itemsize >= 4 and _is_float(other) and one.device.type != "mps":
            # Float32 holds a timestamp only to the nearest two minutes, so round once, at the end.
            exact: Tensor = operation(_cast(left, torch.float64), _cast(right, torch.float64))
            dtype = other.dtype if isinstance(other, Tensor) else torch.get_default_dtype()
            return exact if operation in _COMPARISONS else exact.to(dtype)
    return cast(Tensor, operation(left, right))


def _may_not_fit(operand: Any, dtype: torch.dtype) -> bool:
    """Whether it is a single integer, which torch would bring to `dtype` unchecked."""
    if isinstance(operand, Tensor):
        return operand.dtype in _INTEGERS and not operand.ndim and operand.dtype is not dtype
    return (
        isinstance(operand, int) and not torch.iinfo(dtype).min <= operand <= torch.iinfo(dtype).max
    )


def _is_float(operand: Any) -> bool:
    return (
        operand.is_floating_point() if isinstance(operand, Tensor) else isinstance(operand, float)
    )


def _cast(operand: Any, dtype: torch.dtype) -> Any:
    return operand.to(dtype) if isinstance(operand, Tensor) else operand

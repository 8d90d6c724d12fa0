"""Checks on arguments that many operations take."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

from . import compat
from .errors import describe

T = TypeVar("T")
DeviceLike: TypeAlias = torch.device | str | int


def integer(lowest: int, highest: int = 2**62) -> Callable[[Any], int]:
    def check(value: Any) -> int:
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError("an int")
        if not lowest <= operator.index(value) <= highest:
            raise ValueError(f"at least {lowest}" if value < lowest else f"at most {highest}")
        return operator.index(value)

    return check


def explained(check: Callable[[Any], T], label: str, value: Any) -> T:
    try:
        return check(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{label} must be {error}, got {describe(value)}.") from None


def check_count(label: str, value: Any, lowest: int = 0) -> int:
    """Check an int option of any operation."""
    return explained(integer(lowest), label, value)


def check_seed(seed: Any) -> int:
    """A seed of up to 64 bits, as an int64."""
    return (explained(integer(-(2**63), 2**64 - 1), "seed", seed) + 2**63) % 2**64 - 2**63


def check_device(device: DeviceLike) -> torch.device:
    """Parse `device`, and refuse one that is absent, without initialising CUDA."""
    if device == "auto":
        built_for = torch.accelerator.current_accelerator() if _has_accelerator() else None
        return built_for or torch.device("cpu")
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f'device={device!r} is not a device. Pass "cpu", "cuda", "cuda:1", "mps", "auto" '
            "or a torch.device."
        ) from error
    if parsed.type in ("cuda", "mps", "xpu"):
        count = torch.get_device_module(parsed).device_count()
        if (parsed.index or 0) >= count:
            raise RuntimeError(
                f"device={device!r} is not available: torch {torch.__version__} sees {count} "
                f'{parsed.type} devices. device="auto" uses an accelerator only if there is one.'
            )
    return parsed


def _has_accelerator() -> bool:
    # Counting devices leaves CUDA usable in forked workers; is_available() does not.
    return any(module.device_count() for module in (torch.cuda, torch.mps, torch.xpu))


def refuse_forked_cuda(device: torch.device) -> None:
    """Explain where the move belongs, which torch's own error does not."""
    if device.type == "cuda" and compat.is_in_bad_fork():
        raise RuntimeError(
            "A forked worker cannot use CUDA. Move batches in the main process, after the "
            'loader: as_datapipe(loader).to_device("cuda"), or Loader(pipe, device="cuda").'
        )


def known_length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):
        return None

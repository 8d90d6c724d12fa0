"""Turning a `device` argument into a device that exists."""

from typing import TypeAlias

import torch

DeviceLike: TypeAlias = torch.device | str | int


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
    if device.type == "cuda" and torch.cuda._is_in_bad_fork():
        raise RuntimeError(
            "A forked worker cannot use CUDA. Move batches in the main process, after the "
            'loader: as_datapipe(loader).to_device("cuda"), or Loader(pipe, device="cuda").'
        )


def move(tensor: torch.Tensor, device: torch.device | None) -> torch.Tensor:
    """Move a tensor of ours, without making the host wait for a GPU that receives it."""
    if device is None or tensor.device == device:
        return tensor
    refuse_forked_cuda(device)
    # CUDA stages pageable memory before it returns, so the source is free to change.
    return tensor.to(device, non_blocking=device.type == "cuda" and not tensor.is_pinned())

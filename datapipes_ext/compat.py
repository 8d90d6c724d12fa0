"""Every private interface of another package that we rely on."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree
from torch.utils.data._utils import worker
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = ["default_collate_fn_map", "fx_pytree", "pytree"]


def is_in_bad_fork() -> bool:
    """Whether this process was forked from one that had already started CUDA."""
    return bool(torch.cuda._is_in_bad_fork())


def is_transforming() -> bool:
    """Whether forward-mode autograd or a `torch.func` transform is under way."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Raise once the device finds `condition` false, without waiting for it."""
    torch._assert_async(condition, message)


def listed_path(filesystem: Any, path: str) -> str:
    """A path as an fsspec filesystem's listings give it, such as "bucket/a" for "s3://bucket/a"."""
    return str(filesystem._strip_protocol(path))


# torch.distributed


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


# Torch's datapipes and loaders


def give_way(base: Any, ours: dict[str, Any]) -> None:
    """Let a later package register a name in `ours` on `base`, where torch would raise."""
    register = base.register_datapipe_as_function.__func__

    @functools.wraps(register)
    def replacing(cls: Any, function_name: str, *args: Any, **kwargs: Any) -> None:
        if function_name in ours and cls.functions.get(function_name) is ours[function_name]:
            del cls.functions[function_name]
        register(cls, function_name, *args, **kwargs)

    base.register_datapipe_as_function = classmethod(replacing)


def function_of(mapper: Any) -> Callable[[Any], Any]:
    """What one of torch's iter-style mappers does to an item."""
    return mapper.fn if mapper.input_col is None else mapper._apply_fn  # type: ignore[no-any-return]


def show_dataset_to_worker(dataset: Any) -> None:
    """Make `get_worker_info().dataset` be `dataset` in this worker."""
    info: Any = worker._worker_info
    if dataclasses.is_dataclass(info):
        worker._worker_info = dataclasses.replace(info, dataset=dataset)  # type: ignore[type-var, assignment]
    else:
        object.__setattr__(info, "dataset", dataset)


def workers_are_alive(batches: Any) -> bool:
    return all(process.is_alive() for process in batches._workers)


def stop_workers(batches: Any, *, ours: bool) -> None:
    """End the workers of a `DataLoader`'s iterator, or forget them if another process has them."""
    if ours:
        batches._shutdown_workers()
        return
    batches._shutdown = True
    if batches._worker_pids_set:  # or a later iterator with the same id could not start
        torch._C._remove_worker_pids(id(batches))
        batches._worker_pids_set = False


# Hugging Face


def is_hugging_face(data: Any, kind: str) -> bool:
    """Whether it is of that class of `datasets`, which this does not import."""
    return isinstance(data, getattr(sys.modules.get("datasets"), kind, ()))


def is_hugging_face_stream(data: Any) -> bool:
    return is_hugging_face(data, "IterableDataset")


def keep_epoch_private(stream: Any) -> None:
    """Take a stream's epoch out of shared memory, where one worker's cycle would set another's."""
    stream._epoch = stream.epoch


def is_split(stream: Any) -> bool:
    return bool(stream._distributed)


def state_loses_rows(stream: Any) -> bool:
    """Whether a stream has a shuffle buffer, whose rows its `state_dict` leaves out."""
    pending = [stream._ex_iterable]
    while pending:
        step = pending.pop()
        if "BufferShuffled" in type(step).__name__:
            return True
        pending += getattr(step, "ex_iterables", ())
        pending += [step.ex_iterable] if hasattr(step, "ex_iterable") else []
    return False


# Loaders that would lose our rows. They do not tell a pipe that they are there, so the call stack
# is the only place to find out. It decides no batch.


def _callers() -> Iterator[tuple[str, FrameType]]:
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        module = frame.f_globals.get("__name__", "")
        # Our loader, whatever it is built on or called by.
        if module.startswith(f"{__package__}.loader."):
            return
        yield module, frame


def is_lightning_reading_ahead() -> bool:
    """Whether Lightning is taking a batch as it makes its iterator, and so will stay one ahead."""
    frame = inspect.currentframe()
    while frame := frame.f_back if frame else None:
        if frame.f_code.co_qualname == "_PrefetchDataFetcher.__iter__":
            return True
    return False


def refuse_blind_replay() -> None:
    """Stop a shuffled pipe from running under a loader that resumes it in another order."""
    for module, frame in _callers():
        if module.startswith("torchdata.stateful_dataloader"):
            raise RuntimeError(
                "StatefulDataLoader cannot see the state of a shuffled datapipe, and would repeat "
                "and lose rows on resuming. Use datapipes_ext.Loader."
            )
        if (module, frame.f_code.co_name) == ("torchdata.nodes.adapters", "reset"):
            wrapped = getattr(frame.f_locals.get("self"), "iterable", None)
            if frame.f_locals.get("initial_state") and not hasattr(wrapped, "state_dict"):
                raise RuntimeError(
                    "torchdata.nodes cannot see the state of this shuffled pipe, so it cannot "
                    "resume it. Wrap a pipe of datapipes_ext itself, or use datapipes_ext.Loader."
                )


def refuse_sharding_by_turns() -> None:
    """Stop Accelerate from giving each rank its turns at an order that only that rank has."""
    for module, frame in _callers():
        name = frame.f_code.co_qualname
        if module == "accelerate.data_loader" and name.startswith("IterableDatasetShard."):
            raise RuntimeError(
                "accelerator.prepare has hidden this pipe from torch, so each rank would shuffle "
                "it by its own seed, and rows would be lost and repeated. Use "
                "datapipes_ext.Loader(pipe), which needs no prepare."
            )


def refuse_accelerate(what: str, fix: str) -> None:
    """Stop Accelerate from sharding what has been sharded already."""
    sharders = ("BatchSamplerShard.", "IterableDatasetShard.", "DataLoaderDispatcher.")
    for module, frame in _callers():
        if module == "accelerate.data_loader" and frame.f_code.co_qualname.startswith(sharders):
            raise RuntimeError(
                f"This {what} shares its rows out by itself, and accelerator.prepare has done so "
                f"again, so rows would be lost or repeated. {fix}."
            )

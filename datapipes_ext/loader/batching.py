"""The arguments that users bring from `DataLoader`."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import default_collate

from ..datapipes.pipes import IterPipe, MapPipe
from ..loading.runs.run import Head
from ..loading.steps.batches import Gather
from ..loading.steps.planned import Planned

_INSTEAD = {
    "pin_memory": 'Pass device="cuda", which pins and moves each batch.',
    "prefetch_factor": "Pass prefetch.",
    "generator": "Pass seed.",
    "sampler": "Loader shards by itself. For another order, pass a Subset or use mix.",
    "batch_sampler": "Pass a pipe of batches, such as as_datapipe(dataset).sample_batches(...).",
}


def refuse_options(names: Iterable[str]) -> None:
    for name in names:
        raise TypeError(f"Loader has no option {name}. {_INSTEAD.get(name, '')}".rstrip())


def batched(
    pipe: Any, size: int | None, shuffle: bool, drop_last: bool, collate_fn: Any
) -> IterPipe[Any] | MapPipe[Any]:
    if size is None:
        if shuffle or drop_last:
            raise TypeError(
                "shuffle and drop_last need batch_size. For a pipe of batches, pass them to the "
                "step that makes the batches."
            )
        return pipe if collate_fn is None else pipe.map(collate_fn)  # type: ignore[no-any-return]
    if isinstance(pipe, IterPipe) and isinstance(Head.of(pipe.step).source, Gather | Planned):
        raise TypeError(
            "This pipe gives batches already, so Loader takes no batch_size. For lists of its "
            "batches, add .batch() to the pipe."
        )
    if isinstance(pipe, MapPipe):
        batches = pipe.sample_batches(size, shuffle=shuffle, drop_last=drop_last)
    elif shuffle:
        raise TypeError("shuffle=True needs rows by index. For a stream, add .shuffle() to it.")
    else:
        batches = pipe.batch(size, drop_last)
    if collate_fn is None and batches.step.defers:  # a table's batches are columns already
        return batches
    collated = batches.map(collate_fn or _stacked)
    collated.step.gathers = False  # type: ignore[attr-defined]  # a table's rows pass for a list
    return collated


def _stacked(rows: Any) -> Any:
    try:
        return default_collate(rows)
    except RuntimeError as error:
        if "equal size" not in str(error):
            raise
        raise RuntimeError(f"{error}. To pad ragged rows, pass collate_fn=PadNested().") from error

"""What the old engine made of a pipe: its signature, its digest, and whether it could seek."""

import itertools
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import MapDataPipe
from torch.utils.data.graph import traverse_dps

from ...checks import known_length
from ...tables.base import StoredDataset
from ..model.step import Step
from ..packing.pooled import PooledPacking
from ..sources.datasets import Dataset, Positions
from ..sources.iterables import Iterable
from ..sources.torch_graphs import OurPipe, TorchGraph
from ..steps.batches import Batch, Gather
from ..steps.cycles import Cycle
from ..steps.filters import Filter, ShardingFilter
from ..steps.headers import Header
from ..steps.joins import Concat, Zip
from ..steps.maps import Map
from ..steps.mixes import Mix, MixedRows
from ..steps.planned import Bucket, Planned
from ..steps.shuffles import Shuffle, ShuffleBuffer
from ..steps.unzip.columns import Column
from ..steps.unzip.in_order import StreamColumn
from . import digests
from .planning import Sampling, is_packed

_NO_OPTIONS = "pipe()"
_LIMIT = "pipe(header="
_NEW = ", with options that it did not have"


def inputs_of(step: Step) -> tuple[Step, ...]:
    """The pipes that the user gave a step."""
    if isinstance(step, Zip):
        return step.sides
    return step.source.inputs if isinstance(step, MixedRows) else step.inputs


def is_map_style(step: Step) -> bool:
    if type(step) is Batch or isinstance(step, Map | Zip | Concat | Column):
        return is_map_style(inputs_of(step)[0])
    return isinstance(step, Dataset | MixedRows)


def seeks(step: Step, format_1: bool) -> bool:
    """Whether it resumed by arithmetic. A batch of an iter-style pipe, for one, did not."""
    if is_map_style(step) or isinstance(step, Gather | Planned | Shuffle):
        return step.indexed
    if isinstance(step, Mix) and any(each.endless for each in step.inputs):
        return False
    if isinstance(step, Concat) and format_1:
        return False
    passes_on = isinstance(step, Map | ShardingFilter | Header | Cycle | Zip | Concat | Mix)
    return passes_on and all(seeks(each, format_1) for each in inputs_of(step))


class Link(NamedTuple):
    """A step of ours, or a pipe of torch's."""

    subject: Any
    signature: str
    takes_seed: bool = False


def links(step: Step, version: int = 2) -> list[Link]:
    """Each once, from the end of the pipe to its sources."""
    return list({id(link.subject): link for link in _links(step, version)}.values())


def _links(step: Step, version: int) -> Iterator[Link]:
    pipe: Any = step.pipe if isinstance(step, TorchGraph) else getattr(step, "data", None)
    if isinstance(step, TorchGraph) or (
        isinstance(step, Dataset) and isinstance(pipe, MapDataPipe)
    ):
        yield from _graph_links(traverse_dps(pipe), version)
    elif isinstance(step, Gather | Planned):
        yield Link(step, _source_signature(step, version), takes_seed=True)
    else:
        takes_seed = isinstance(step, Shuffle | ShuffleBuffer | Bucket | PooledPacking)
        takes_seed |= isinstance(step, Mix) and seeks(step, False)
        yield Link(step, _step_signature(step, version), takes_seed)
        if isinstance(step, StreamColumn):
            yield Link(step.unzip, f"pipe(buffer_size={step.unzip.buffer_size})")
        for each in inputs_of(step):
            yield from _links(each, version)


def _graph_links(graph: Any, version: int) -> Iterator[Link]:
    for pipe, sources in graph.values():
        if isinstance(pipe, OurPipe):
            yield from _links(pipe.step, version)
            continue
        own, settings = vars(pipe), ("batch_size", "drop_last", "buffer_size")
        details = [hook for hook in ("apply_sharding", "set_seed") if hasattr(type(pipe), hook)]
        details += [f"{name}={own[name]}" for name in settings if name in own]
        if name := getattr(own.get("filter_fn"), "__name__", None):
            details.append(f"filter={name}")
        details += [] if sources else [f"length={known_length(pipe)}"]
        yield Link(pipe, f"pipe({', '.join(details)})", "set_seed" in details)
        yield from _graph_links(sources, version)


def _step_signature(step: Step, version: int) -> str:
    match step:
        case Dataset():
            return f"pipe(length={known_length(step.data)})"
        case Iterable():
            return f"pipe({'apply_sharding, ' * step.shards}length={known_length(step.data)})"
        case Batch():
            return f"pipe(batch_size={step.batch_size}, drop_last={step.drop_last})"
        case Filter() if name := getattr(step.keeps, "__name__", None):
            return f"pipe(filter={name})"
        case ShardingFilter():
            return "pipe(apply_sharding)"
        case Shuffle():
            return "pipe(set_seed)"
        case ShuffleBuffer():
            return f"pipe(set_seed, buffer_size={step.buffer_size})"
        case Cycle():
            return f"pipe(cycle={step.times})"
        case Header():
            return f"{_LIMIT}{step.limit})"
        case Mix():
            options = f"weights={step.weights}, stop={step.stop!r}, seed={step.seed}"
            return f"mix({options}{_NEW * step.is_named})"
        case MixedRows():
            return "mix(weights={weights}, stop={stop!r}, seed={seed})".format(**step.options())
        case PooledPacking():
            return f"pack_sequences({_packing_options(step)}, pool={step.pool})"
        case Bucket():
            by = step.options()["by"] if callable(step.by) else step.by
            limits = f"batch_size={step.limits.batch_size}, max_cells={step.limits.max_cells}"
            order = f"pool={step.pool}, shuffle={step.shuffles}, seed={step.seed}"
            return f"source({limits}, by={by}, {order}{step.sizing.signature * (version > 1)})"
    return _NO_OPTIONS


def _source_signature(step: Gather | Planned, version: int) -> str:
    rows: Any = step.source
    if rows.is_slow:
        return _parquet().signature(rows, version)  # type: ignore[no-any-return]
    if is_packed(step):
        lengths = rows.documents.lengths if not rows.source.is_slow else rows.lengths
        documents = f"{len(lengths)} documents, lengths={zlib.crc32(lengths.astype('i8')):08x}"
        own = f"pack_sequences({_packing_options(rows)}, {documents})"
        if not (files := rows.source).is_slow:
            return own
        return f"{own} of {_parquet().signature(files, version)}, buffer_bytes={files.buffer_bytes}"
    sampling = Sampling.of(step, format_1=version == 1)
    planner, table = sampling.planner, getattr(_dataset_of(sampling.rows), "data", None)
    view = table._store.signature if isinstance(table, StoredDataset) else ""
    return (
        f"source({planner.rows} rows, batch_size={planner.limits.batch_size}, "
        f"max_cells={planner.limits.max_cells}, drop_last={planner.drop_last}, "
        f"grouped={planner.sizes is not None}, sizes={planner.checksum}, "
        f"shuffle={sampling.seed is not None}, seed={sampling.seed or 0}{view}"
        f"{_NEW * (planner.draws is not None)})"
    )


def _packing_options(step: Any) -> str:
    own = step.packing
    return (
        f"{own.packer.length}, {own.batch_size}, by={own.by!r}, "
        f"overflow={own.packer.overflow!r}, shuffle={own.shuffle}, seed={own.seed}, "
        f"drop_last={own.drop_last}{_NEW * own.balance}"
    )


def _parquet() -> Any:
    from . import parquet  # only now, since it loads pyarrow

    return parquet


def _dataset_of(rows: Step) -> Step:
    return rows.of if isinstance(rows, Positions) else rows


def signature(step: Step, version: int) -> list[str]:
    return _telling([link.signature for link in links(step, version)])


def _telling(parts: list[str]) -> list[str]:
    """The parts of a signature that decide the rows, which maps and the last limits do not."""
    parts = [part for part in parts if not re.fullmatch(r"pipe\(\)|source\(\w+ items\)", part)]
    parts = [re.sub(r"(sizes=\w+, shuffle=False), seed=-?\d+", r"\1", part) for part in parts]
    return [*itertools.dropwhile(lambda part: part.startswith(_LIMIT), parts)]


def limits_in(state: Mapping[str, Any]) -> list[int]:
    """The limit of each `header` at the end of the saved pipe."""
    parts = (part for part in state.get("pipeline", "").split(" < ") if part != _NO_OPTIONS)
    last = itertools.takewhile(lambda part: part.startswith(_LIMIT), parts)
    return [int(part[len(_LIMIT) : -1]) for part in last]


def _data_digests(subject: Any) -> str:
    match subject:
        case Dataset():
            return digests.of_data(_dataset_of(subject).data)  # type: ignore[attr-defined]
        case Iterable():
            return "" if subject.shards else digests.of_data(subject.data)
        case Shuffle():
            return "" if subject.indices is None else digests.of_data(subject.indices)
        case Gather() | Planned():
            rows: Any = subject.source
            if not rows.is_slow:
                rows = rows.source if is_packed(subject) else Sampling.of(subject).rows
            if rows.is_slow:
                return str(rows.files.fingerprint)
            return "".join(_data_digests(link.subject) for link in links(_dataset_of(rows)))
        case Step():
            return ""
    return digests.of_data(vars(subject).get("iterable", vars(subject).get("sequence")))


def check(state: Mapping[str, Any], step: Step, *, data: bool) -> None:
    """Raise unless the state is of this pipe and, with `data`, of these rows."""
    now = signature(step, state["version"])
    if "pipeline" in state:
        saved = _telling(state["pipeline"].split(" < "))
    else:  # the state of a source or a planner named that alone
        saved, now = _telling([f"source({state.get('source')})"]), now[-1:]
    for before, after in itertools.zip_longest(saved, now, fillvalue="no more steps"):
        if before != after:
            raise _mismatch(f"with {before} in its pipeline, which now has {after} there")
    if data and "data" in state:
        found = "".join(_data_digests(link.subject) for link in links(step))
        if f"{zlib.crc32(found.encode()):08x}" != state["data"]:
            raise _mismatch("with other data: the rows or their order have changed")


def _mismatch(how: str) -> ValueError:
    return ValueError(
        f"The state was saved {how}. Resuming would repeat and lose rows. Restore that, or start "
        'a whole epoch with set_epoch(state["epoch"]).'
    )


def seed_numbers(step: Step) -> dict[int, int]:
    """The place of each iterable among those, and of each random link among those.

    The keys are the ids of torch's pipes, and of the tokens of our steps.
    """
    found = links(step)
    iterables = [link for link in found if isinstance(link.subject, Iterable)]
    kinds = iterables, [link for link in found if link.takes_seed]
    return {
        id(link.subject.token if isinstance(link.subject, Step) else link.subject): number
        for kind in kinds
        for number, link in enumerate(kind)
    }

"""The core functions. Stages and datapipes take the same options and do the same work."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, Unpack

import torch

from .checks import DeviceLike
from .collate.batches import collate
from .collate.embeddings import Builder, Orientation, Widths
from .collate.options import PackOptions, PadOptions, PerField, settings_for
from .collate.unzipping import Splitter
from .containers.dtypes import Number
from .device.target import Target
from .device.transfer import move_batch

T = TypeVar("T")
_NO_PADDING = 0
_PLAIN = settings_for({}, pads=True)


def pad_nested(data: Any, padding: PerField[Number] = 0, **options: Unpack[PadOptions]) -> Any:
    """Pad a batch of any depth into a tensor, or a batch of records into a record of tensors.

    >>> pad_nested([[1, 2, 3], [], [4]])
    tensor([[1, 2, 3],
            [0, 0, 0],
            [4, 0, 0]])
    >>> rows = [{"input_ids": [7, 8], "labels": [1, 0]}, {"input_ids": [9], "labels": [1]}]
    >>> pad_nested(rows, 50256)
    {'input_ids': tensor([[    7,     8],
            [    9, 50256]]), 'labels': tensor([[   1,    0],
            [   1, -100]])}

    Every option may be a dict by field. `side`, `max_length`, `keep`, `length` and `multiple_of`
    take a single value, which applies to the first axis of a row, or a tuple with an entry or None
    for each axis. Masks and labels beside `input_ids` get their own padding. A value that its
    dtype cannot hold raises an error that gives its place. The input is never changed.

    Args:
        data: a list of samples or a record of columns. A column is nested lists, tensors or
            arrays, an Arrow array, a pandas Series, a nested tensor or a `Ragged`.
        padding: the value that is added to short rows.
        dtype: the dtype of the result. By default Python's ints give int64, its floats give
            torch's default float, and arrays keep their own.
        device: the device of the result. By default it is that of the input.
        mask: True returns a `Padded`. A string stores a bool mask under that key.
        counts: the key under which to store each row's length, after any cut.
        side: where the padding goes, "right" or "left".
        max_length: cut longer rows to this length.
        keep: which end of a cut row is kept, "head" or "tail".
        length: pad to exactly this size. A longer row raises, unless `max_length` cuts it.
        multiple_of: round the padded size up to a multiple of this.
        how: what to do with a field: "pad", "pack" it into a `Ragged`, "concat" its rows along
            their first axis, keep it as a "list", or "drop" it.
        optional: the fields that a row may lack, or hold None for.
        example: a sample, which gives the type of any field that a batch is too empty to show.
            A tensor, or a dict of tensors only, also sets the dtype and the device.
        ndim: the number of axes of the result, so that a batch of empty rows keeps them.
        ragged_axes: a tuple of the axes of a row that are ragged, such as ``(-1,)`` for
            ``[channels, time]``. An int says that at least the first so many are.
        fill_null: the value of a missing number. Without it, one raises.
        max_bytes: refuse a column larger than this before allocating it. The default is 8 GiB.
    """
    if padding is _NO_PADDING:
        return collate(data, settings_for(options, pads=True) if options else _PLAIN)  # type: ignore[arg-type]
    return collate(data, settings_for({"padding": padding, **options}, pads=True))


def pack_nested(data: Any, **options: Unpack[PackOptions]) -> Any:
    """Pack a batch without padding: a `Ragged` for each ragged column, a tensor for the others.

    >>> packed = pack_nested([{"ids": [7, 8], "label": 1}, {"ids": [9], "label": 0}])
    >>> packed["ids"].values, packed["ids"].offsets, packed["label"]
    (tensor([7, 8, 9]), (tensor([0, 2, 3]),), tensor([1, 0]))

    It reads all that `pad_nested` reads, and takes the same options but for `padding`, `mask`,
    `side`, `length` and `multiple_of`. The result may share memory with a tensor or `Ragged` in
    `data`, but never with NumPy or Arrow.
    """
    return collate(data, settings_for(options, pads=False))  # type: ignore[arg-type]


def to_multi_embedding(
    data: Any,
    columns: Sequence[Any] | None = None,
    *,
    into: str | None = None,
    widths: Widths | None = None,
    dtype: torch.dtype | None = None,
    fill_null: float | None = None,
    layout: Orientation | None = None,
) -> Any:
    """Join columns of vectors, each of its own width, into a `MultiEmbeddingTensor`.

    >>> rows = [{"id": "a", "text": [0.5, 1.5], "age": 3}, {"id": "b", "text": [2, 3], "age": 4}]
    >>> batch = to_multi_embedding(rows, ["text", "age"], into="features")
    >>> batch["id"], batch["features"].values.tolist()
    (['a', 'b'], [[0.5, 1.5, 3.0], [2.0, 3.0, 4.0]])

    Args:
        data: a list of rows (records or lists of vectors; a number is a vector of width 1), a
            record of columns, or a list of one ``[rows, width]`` tensor for each column.
        columns: the names or positions to take, in order. By default all are taken, and the
            keys of a mapping are sorted.
        into: return the batch as columns, with the chosen ones replaced by the result under
            this key.
        widths: the width that each column must have, as a list or a dict by column.
        dtype: the dtype of the result. By default it is promoted, and must keep every integer.
        fill_null: the value of missing numbers and vectors. Without it, they raise.
        layout: whether a list of 2-D tensors holds "rows" or, by default, "columns".
    """
    return Builder(columns, into, widths, dtype, fill_null, layout, assumes_columns=True)(data)


def to_device(
    data: T,
    device: DeviceLike,
    dtype: torch.dtype | None = None,
    *,
    non_blocking: bool = False,
    **to_kwargs: Any,
) -> T:
    """Return the same structure, of the same types, with each tensor on `device`.

    >>> to_device({"ids": torch.tensor([50257]), "x": [torch.ones(1)]}, "cpu", torch.bfloat16)
    {'ids': tensor([50257]), 'x': [tensor([1.], dtype=torch.bfloat16)]}

    It walks lists, tuples, mappings, dataclasses and their like, and calls the ``to`` of other
    objects that have one. The input is never changed, but for a module, which moves in place.
    On the way to CUDA small tensors share one copy, and then one allocation.

    Args:
        device: where to go. "auto" is the accelerator if there is one, else the CPU.
        dtype: cast floating-point tensors, and no others, to this.
        non_blocking: do not wait for a copy to CUDA. Copies to other devices always finish.
        to_kwargs: passed to each ``to`` that accepts them, such as ``memory_format``.
    """
    if to_kwargs or not isinstance(device, (str, torch.device)):
        target = Target(device, dtype, {"non_blocking": non_blocking, **to_kwargs})
    else:
        target = _usual_target(device, dtype, non_blocking)
    return move_batch(data, target)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=64)
def _usual_target(device: DeviceLike, dtype: torch.dtype | None, non_blocking: bool) -> Target:
    return Target(device, dtype, {"non_blocking": non_blocking})


def unzip(
    rows: Iterable[Any],
    sequence_length: int | None = None,
    columns_to_skip: Sequence[Any] | None = None,
    *,
    keys: Sequence[Any] | None = None,
) -> list[list[Any]]:
    """Split rows into a list for each column.

    >>> unzip([(1, "a", 0.5), (2, "b", 1.5)], 3, columns_to_skip=[1])
    [[1, 2], [0.5, 1.5]]

    Args:
        sequence_length: how many values each row must have.
        columns_to_skip: the positions, or keys, to leave out.
        keys: the keys to take from mapping rows, in place of `sequence_length`.
    """
    splitter = Splitter(sequence_length, columns_to_skip, keys)
    split = [splitter.split(row, index) for index, row in enumerate(rows)]
    return [[values[column] for values in split] for column in range(len(splitter.keys))]

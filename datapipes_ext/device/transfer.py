"""Moving one batch."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checks import refuse_forked_cuda
from ..tree.walk import leaves, map_leaves
from .layout import is_plain
from .target import Target

# A copy to a GPU has a fixed cost, which is worth sharing among so many tensors below this size.
_FEWEST_BUNDLED = 8
_SMALL = 32 << 10
# Vector loads, and the kernels that Triton and Inductor specialise, want aligned addresses.
_ALIGNMENT = 16


def move_batch(batch: Any, target: Target) -> Any:
    """Move `batch` on the current stream."""
    if target.device.type != "cuda":
        return map_leaves(target.move, batch)
    refuse_forked_cuda(target.device)
    found = leaves(batch)
    if len(found) < _FEWEST_BUNDLED:
        return map_leaves(target.move, batch)
    copies: dict[int, Tensor] = {}
    with torch.cuda.device(target.device):
        held = [*bundles(found, target)]  # so that the ids of their parts stay theirs
    for bundle in held:
        bundle.gather()
        bundle.send(target, copies)
    return with_copies(batch, copies, target)


def with_copies(batch: Any, copies: dict[int, Tensor], target: Target) -> Any:
    """The batch with `copies`, by id, for its leaves. The others move on the current stream."""
    find, move = copies.get, target.move
    return map_leaves(lambda leaf: move(leaf) if (copy := find(id(leaf))) is None else copy, batch)


class Bundle(NamedTuple):
    """Tensors that travel as one, joined along their first axis in pinned memory.

    Make one with the target GPU current, or pinning may create a context on GPU 0.
    """

    parts: list[Tensor]
    sizes: list[int]
    pinned: Tensor

    @classmethod
    def of_one(cls, tensor: Tensor) -> "Bundle":
        return cls([tensor], [len(tensor)], torch.empty_like(tensor, pin_memory=True))

    def gather(self) -> None:
        """Fill the pinned memory. This makes no CUDA call, so any thread may do it."""
        torch.cat(self.parts, out=self.pinned)

    def send(self, target: Target, copies: dict[int, Tensor]) -> Tensor:
        """Copy on the current stream, add the parts to `copies`, and return their allocation."""
        # Torch does not hand the pinned memory out again until its copy has ended.
        whole = target.move_tensor(self.pinned)
        # After a plain split, an edit to one part would break backward through another.
        pieces = whole.unsafe_split_with_sizes(self.sizes)
        copies.update(zip(map(id, self.parts), pieces, strict=True))
        return whole


def bundles(found: list[Any], target: Target) -> Iterator[Bundle]:
    """Bundle the small tensors among these leaves that differ only in their first size."""
    alike = collections.defaultdict(list)
    for leaf in found:
        if is_plain(leaf) and leaf.nbytes < _SMALL and leaf.is_contiguous() and leaf.ndim:
            alike[leaf.dtype, leaf.shape[1:]].append(leaf)
    for (dtype, row), parts in alike.items():
        if len(parts) < _FEWEST_BUNDLED:
            continue
        row_bytes = math.prod(row) * target.dtype_for(parts[0]).itemsize
        if row_bytes % _ALIGNMENT:
            parts = _with_gaps(parts, _ALIGNMENT // math.gcd(_ALIGNMENT, row_bytes))
        sizes = [part.shape[0] for part in parts]
        pinned = torch.empty(sum(sizes), *row, dtype=dtype, device="cpu", pin_memory=True)
        yield Bundle(parts, sizes, pinned)


def _with_gaps(tensors: list[Tensor], multiple: int) -> list[Tensor]:
    """The tensors, with spare rows between them so that each starts at a multiple of rows."""
    parts, gaps = [], {}
    for tensor in tensors:
        parts.append(tensor)
        if rows := -tensor.shape[0] % multiple:
            if rows not in gaps:
                gaps[rows] = tensor.new_zeros(rows, *tensor.shape[1:])
            parts.append(gaps[rows])
    return parts

"""Moving one batch."""

from typing import Any, NamedTuple

from torch import Tensor

from ..tree.walk import leaves, map_leaves
from . import layout
from .cuda import Cuda
from .target import Target, is_movable

# Above these sizes, copying a tensor into the shared buffer costs more than a transfer of its own.
_LARGE = 4 << 20
_LARGE_IF_PINNED = 64 << 10


def move_batch(batch: Any, target: Target) -> Any:
    """Move `batch` on the current stream."""
    if target.device.type != "cuda":
        return map_leaves(target.move, batch)
    cuda = Cuda(target.device)
    started = upload(batch, target, cuda)
    if cuda.is_on_side_stream():
        # This caller will hand the batch over with record_stream, which needs whole allocations.
        whole = set(map(id, started.allocations))
        for key, copy in started.copies.items():
            started.copies[key] = copy if id(copy) in whole else copy.clone()
    return started.rebuild(batch, target)


class Upload(NamedTuple):
    """The copies that have been started for the plain CPU tensors of a batch."""

    copies: dict[int, Tensor]  # by the id of the original
    originals: list[Any]  # held, so that their ids stay theirs
    allocations: list[Tensor]  # the device memory that the copies lie in
    reads_pinned_source: bool
    has_other_leaves: bool

    def rebuild(self, batch: Any, target: Target) -> Any:
        """`batch` with the copies in it. Its other leaves move on the current stream."""
        copies = self.copies
        return map_leaves(
            lambda leaf: copies[id(leaf)] if id(leaf) in copies else target.move(leaf), batch
        )


def upload(batch: Any, target: Target, cuda: Cuda) -> Upload:
    """Start copies on the current stream: one for all small tensors, one for each large one."""
    found = leaves(batch)
    small: list[Tensor] = []
    large: list[Tensor] = []
    reads_pinned_source = has_other_leaves = False
    for leaf in found:
        if not layout.fits_in_buffer(leaf):
            has_other_leaves = has_other_leaves or is_movable(leaf)
        elif leaf.nbytes < _LARGE_IF_PINNED:
            small.append(leaf)
        elif cuda.is_pinned(leaf):
            large.append(leaf)
            reads_pinned_source = True
        else:
            (small if leaf.nbytes < _LARGE else large).append(leaf)
    allocations = [cuda.upload(tensor, target) for tensor in large]
    copies = dict(zip(map(id, large), allocations, strict=True))
    if small:
        plan = layout.lay_out(
            small,
            [*map(target.dtype_for, small)] if target.dtype else None,
            [*map(target.format_for, small)] if target.memory_format else None,
        )
        staging = cuda.pinned_buffer(plan.nbytes)
        layout.write(staging, plan, small)
        allocations.append(cuda.upload(staging, target))
        copies.update(zip(map(id, small), layout.read(allocations[-1], plan), strict=True))
    return Upload(copies, found, allocations, reads_pinned_source, has_other_leaves)

# cython: language_level=3, annotation_typing=False, boundscheck=False, wraparound=False
"""Loops over flat buffers. Their C types are in ``buffers.pxd``.

A run is a stretch of consecutive items, and run i has ``offsets[i + 1] - offsets[i]`` of them.
Users can edit offsets at any time, so each loop checks each run as it comes to it and reports
a bad one. That is what makes it safe to leave out the checks on single items.
"""

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

# Cython acts on this import wherever it stands; plain Python has no lock to release.
if TYPE_CHECKING:
    from cython import nogil
else:
    from contextlib import nullcontext as nogil


def longest_run(offsets: NDArray[Any], total: int) -> int:
    """Return the longest run, or -1 unless `offsets` rise from 0 to `total`."""
    count = len(offsets) - 1
    if count < 0 or offsets[0] != 0 or offsets[count] != total:
        return -1
    longest = 0
    with nogil(True):
        for index in range(count):
            if offsets[index + 1] < offsets[index]:
                return -1
            longest = max(longest, offsets[index + 1] - offsets[index])
    return longest


def expand_runs(starts: NDArray[Any], offsets: NDArray[Any], scale: int, out: NDArray[Any]) -> bool:
    """Write each item's position times `scale`, given where its run starts; false at a bad run."""
    count = len(starts)
    size = len(out)
    if len(offsets) != count + 1:
        return False
    cell = 0
    with nogil(True):
        for index in range(count):
            start = starts[index]
            length = offsets[index + 1] - offsets[index]
            if length < 0 or length > size - cell:
                return False
            for item in range(length):
                out[cell + item] = (start + item) * scale
            cell += length
    return cell == size


def copy_runs(
    source: NDArray[Any],
    starts: NDArray[Any] | None,
    offsets: NDArray[Any],
    out: NDArray[Any],
    targets: NDArray[Any] | None,
    width: int,
    padding: Any,
    first: int,
    last: int,
) -> bool:
    """Copy run i from item ``starts[i]`` to item ``targets[i]``, and any `padding` to the gaps.

    An item is `width` words. Only runs `first` to `last` are copied, with the gap after each,
    so threads can share one output. Without `starts` the runs lie back to back, and without
    `targets` they go to evenly spaced places. Returns false at a bad run.
    """
    fill = 0 if padding is None else padding
    count = len(offsets) - 1
    if (starts is not None and len(starts) != count) or width < 1:
        return False
    if (targets is not None and len(targets) < count) or not 0 <= first <= last <= count:
        return False
    available = len(source) // width
    step = len(out) // width // max(count, 1)
    done, end = 0, len(out) // width
    if 0 < first < count:
        done = first * step if targets is None else targets[first]
    if last < count:
        end = last * step if targets is None else targets[last]
    if not 0 <= done <= end <= len(out) // width:
        return False
    filled = (end if padding is None else done) * width
    with nogil(True):
        for index in range(first, last):
            start = offsets[index] if starts is None else starts[index]
            target = index * step if targets is None else targets[index]
            length = offsets[index + 1] - offsets[index]
            if length < 0 or start < 0 or length > available - start:
                return False
            if target < done or length > end - target:
                return False
            done = target + length
            start *= width
            target *= width
            if target > filled:
                # Filling ahead spares short runs a loop each.
                ahead = min(target + 32, end * width)
                for cell in range(filled, ahead):
                    out[cell] = fill
                filled = ahead
            for cell in range(length * width):
                out[target + cell] = source[start + cell]
            filled = max(filled, done * width)
        for cell in range(filled, end * width):
            out[cell] = fill
    return True

# cython: language_level=3, annotation_typing=False, boundscheck=False, wraparound=False
# cython: cdivision=True
"""Loops that reduce each run of a flat buffer. Their C types are in ``reductions.pxd``.

Each returns how many runs are empty, or -1 at a bad run.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

# Cython acts on this import wherever it stands; plain Python has no lock to release.
if TYPE_CHECKING:
    from cython import nogil
else:
    from contextlib import nullcontext as nogil


def sum_integers(values: NDArray[Any], offsets: NDArray[Any], out: NDArray[Any]) -> int:
    """Write the sum of each run to `out`, which is int64.

    A loop for each run would cost a mispredicted branch. So it keeps running totals, for a block
    of values at a time, and a sum is the difference of two.
    """
    size = len(values)
    empties = 0
    if len(offsets) != len(out) + 1:
        return -1
    first = last = offsets[0]
    totals = np.zeros(2048, np.int64)
    before = totals[0]
    with nogil(True):
        for run in range(len(out)):
            stop = offsets[run + 1]
            if not 0 <= first <= offsets[run] <= stop <= size:
                return -1
            empties += offsets[run] == stop
            while stop > last:
                total = totals[last - first]
                first, last = last, min(last + len(totals) - 1, size)
                for at in range(last - first):
                    totals[at] = total
                    total += values[first + at]
                totals[last - first] = total
            out[run] = totals[stop - first] - before
            before = totals[stop - first]
    return empties


def sum_floats(
    values: NDArray[Any], offsets: NDArray[Any], out: NDArray[Any], divides: bool
) -> int:
    """Write the sum of each run, added up in float64, or with `divides` its mean."""
    size = len(values)
    empties = 0
    if len(offsets) != len(out) + 1:
        return -1
    with nogil(True):
        for run in range(len(out)):
            at = offsets[run]
            stop = offsets[run + 1]
            if not 0 <= at <= stop <= size:
                return -1
            if at == stop:
                out[run] = 0
                empties += 1
                continue
            # A branch that the processor cannot predict costs more than a short run's additions.
            # So one loop adds pairs, and a product takes in the value that an odd run has over.
            odd = (stop - at) & 1
            first = float(values[at]) * odd
            if first != first and not odd:  # infinity times zero
                first = 0.0
            second = 0.0
            at += odd
            if stop - at >= 48:  # each addition waits for the last, so a long run has eight sums
                a = b = c = d = e = f = g = h = 0.0
                while at + 8 <= stop:
                    a, b = a + float(values[at]), b + float(values[at + 1])
                    c, d = c + float(values[at + 2]), d + float(values[at + 3])
                    e, f = e + float(values[at + 4]), f + float(values[at + 5])
                    g, h = g + float(values[at + 6]), h + float(values[at + 7])
                    at += 8
                second = (a + c + e + g) + (b + d + f + h)
            while at < stop:
                first += float(values[at])
                second += float(values[at + 1])
                at += 2
            out[run] = (first + second) / (stop - offsets[run]) if divides else first + second
    return empties


def max_runs(values: NDArray[Any], offsets: NDArray[Any], out: NDArray[Any]) -> int:
    """Write the maximum of each run that has items, or NaN if it has one."""
    size = len(values)
    empties = 0
    if len(offsets) != len(out) + 1:
        return -1
    with nogil(True):
        for run in range(len(out)):
            start = offsets[run]
            stop = offsets[run + 1]
            if not 0 <= start <= stop <= size:
                return -1
            if start == stop:
                out[run] = 0
                empties += 1
                continue
            last = stop - 1
            highest = probe = values[start]
            at = start
            while at <= last:  # repeating the last value spares a loop for what is left over
                one = values[at]
                two = values[min(at + 1, last)]
                three = values[min(at + 2, last)]
                four = values[min(at + 3, last)]
                highest = max(highest, max(max(one, two), max(three, four)))
                probe += (one + two) + (three + four)
                at += 4
            out[run] = highest
            if probe != probe:  # a NaN, or only infinities of both signs
                for at in range(start, stop):
                    if values[at] != values[at]:
                        out[run] = values[at]
    return empties

"""The documents that ``overflow="truncate"`` leaves out, as the cut leaves them with no label."""

import itertools

import numpy as np

from ...batching.packing import Pieces
from ...containers.dtypes import Array
from ...sequences.token_fields import has_labels
from .documents import Documents
from .options import PackingOptions

NONE = np.empty(0, np.int64)
_TOKENS_AT_ONCE = 1 << 18


def cut_documents(lengths: Array, packing: PackingOptions) -> Array:
    packer = packing.packer
    return np.flatnonzero(lengths > packer.length) if packer.overflow == "truncate" else NONE


def unlabelled_once_cut(documents: Documents, packing: PackingOptions) -> Array:
    """Their numbers. This reads only what would be kept of the documents that are cut."""
    cut, length = cut_documents(documents.lengths, packing), packing.packer.length
    found = [NONE]
    bounds = range(0, len(cut), max(_TOKENS_AT_ONCE // length, 1))
    for start, stop in itertools.pairwise([*bounds, len(cut)]):
        some, one_row = cut[start:stop], np.array([0, stop - start])
        kept = Pieces(some, np.zeros_like(some), np.full_like(some, length))
        (batch,) = packing.batches(documents, kept, one_row, [1])
        if (labelled := has_labels(batch)) is None:
            break
        found.append(some[~labelled])
    return np.concatenate(found)


def emptied(lengths: Array, documents: Array) -> Array:
    """`lengths`, with 0 for these documents, so that they give no piece to pack."""
    if len(documents):
        lengths = lengths.copy()
        lengths[documents] = 0
    return lengths

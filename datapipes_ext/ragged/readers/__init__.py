"""Reading a column, of any kind, into a `Column`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...places import Place
from .. import dtypes
from ..columns import Column, Packed
from ..nesting import Nesting
from ..offsets import Offsets
from ..options import Options
from ..ragged import Ragged
from ..runs import corrupt_offsets
from .arrays import is_sparse, sparse_error
from .nested import read_lists
from .nodes import Nodes


def read_column(data: Any, options: Options, place: Place, nodes: Nodes) -> Column:
    """Read a list, a `Ragged`, a tensor or a numeric NumPy array."""
    if type(data) is list:
        return read_lists(data, Nesting(len(data), options, place), nodes)
    if not isinstance(data, Ragged):
        data = _dense(data, place)._unfold(1)
    asks_for_mask = options.mask and "mask" not in options.shared
    depth = options.axes if data.offsets else max(options.required_axes, bool(asks_for_mask))
    data = data._unfold(depth)
    nesting = Nesting(len(data), options, place)
    axes = data._offsets.arrays()
    if axes and (not len(axes[-1]) or axes[-1][-1] != data.values.shape[0]):
        raise corrupt_offsets()
    return Packed(nesting, data.values, nesting.extend(axes), data.nulls, data.offsets)


def _dense(array: Any, place: Place) -> Ragged:
    if is_sparse(array):
        raise sparse_error(str(place))
    if isinstance(array, Tensor):
        return Ragged._of(array, Offsets(()))
    nulls = None
    if isinstance(array, np.ma.MaskedArray):
        nulls, array = torch.from_numpy(np.ma.getmaskarray(array).copy()), array.filled(0)
    return Ragged._of(dtypes.from_numpy(np.asarray(array)), Offsets(()), nulls)

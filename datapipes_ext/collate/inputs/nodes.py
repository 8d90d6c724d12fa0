"""Nested lists of any make: turning their nodes into plain ones, and seeing what they hold."""

import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ...containers.dtypes import TO_NUMPY, is_numeric
from ...containers.ragged import Ragged
from ...errors import Place, describe
from ...kernels import lists
from .fields import MAX_AXES, PLAIN, Field, Kind, leaf_type
from .foreign import native

ROWS = (list, tuple, range)
TEXT = (str, bytes, bytearray, memoryview)
_SCALARS = frozenset(cls for cls, is_array in PLAIN.items() if not is_array)
_NOTHING = frozenset({type(None)})
_MAX_YIELDS = 1 << 24
_NUMBERS, _OBJECTS = 1, 2


def is_array(node: Any) -> bool:
    return isinstance(node, Tensor | np.ndarray) and node.ndim > 0


def is_number(node: Any) -> bool:
    if isinstance(node, Tensor):
        return node.ndim == 0
    if isinstance(node, np.generic | np.ndarray):
        return node.ndim == 0 and is_numeric(node.dtype)
    return isinstance(node, int | float | complex) or hasattr(type(node), "__index__")


def is_iterator(node: Any) -> bool:
    return isinstance(node, Iterator) and not isinstance(node, io.IOBase)


def read_iterator(iterator: Iterator[Any]) -> list[Any]:
    items = list(itertools.islice(iterator, _MAX_YIELDS + 1))
    if len(items) > _MAX_YIELDS:
        raise ValueError(
            f"An iterator in the batch gave more than {_MAX_YIELDS:,} items. If it does end, "
            "pass a list."
        )
    return items


def not_a_number(path: str, value: Any) -> TypeError:
    return TypeError(
        f"{path}: expected a number, got {describe(value)}. Convert it to numbers first; only a "
        "field with such objects in every row passes through, as a list."
    )


def scalar_types(types: set[type]) -> frozenset[Any] | None:
    """The leaf types of single numbers of these types, or None if some are anything else."""
    types = types - _NOTHING
    return frozenset(leaf_type(cls(0)) for cls in types) if types <= _SCALARS else None


def plain(node: Any) -> Any:
    """`node` as one of `ROWS`, a dense numeric array or None, if it stands for one."""
    if type(node) in ROWS or type(node) in _SCALARS or isinstance(node, (*TEXT, dict)):
        return node
    node = None if node is np.ma.masked else native(node)
    if isinstance(node, Ragged):
        return _rows_of(node)
    if isinstance(node, np.ndarray) and not is_numeric(node.dtype):
        if node.ndim:
            return list(node)  # tolist() would turn dates into ints
        return node.item() if node.dtype == object else node
    if isinstance(node, Sequence):
        return list(node)
    return read_iterator(node) if is_iterator(node) else node


def _rows_of(ragged: Ragged) -> Any:
    if ragged.offsets:
        return list(ragged) if len(ragged) else ragged._values.new_empty(ragged.shape)
    if ragged.nulls is None:
        return ragged._values
    return np.ma.masked_array(ragged._values.numpy(force=True), ragged.nulls.numpy(force=True))


def survey(rows: list[Any], place: Place, *, reads_iterators: bool = True) -> tuple[Any, Field]:
    """Look at every node of a column. Return the column in plain nodes, and what it is.

    All arrays of the result lie at one depth. It is `rows` itself if nothing had to change.
    """
    found = _Survey(place, reads_iterators)
    samples = [found.visit(sample, (index,)) for index, sample in enumerate(rows)]
    if found.object is not None:
        path, value = found.object
        if any(contents == _NUMBERS for _, contents in samples):
            raise not_a_number(place.at(*path), value)
        # What was taken from an iterator must not be lost.
        kept = [sample for sample, _ in samples] if found.has_iterators else rows
        return kept, Field(Kind.OBJECTS, len(path) - 1)
    axes = found.empty_axes if found.axes is None else found.axes
    depth = min(found.depth, axes)
    tidy = _unless_same(rows, [sample for sample, _ in samples])
    if found.shallowest_array < depth:
        tidy = _unbind(tidy, depth + 1, axes - depth, {})
    if found.axes is None:
        if not found.empty_types:
            depth = axes
        return tidy, Field(Kind.EMPTY, depth, axes - depth, frozenset(found.empty_types))
    glanced = None if tidy is rows else lists.glance(tidy, PLAIN, True)
    return tidy, Field(*glanced or (Kind.MIXED, depth, axes - depth, frozenset(found.types)))


class _Survey:
    def __init__(self, place: Place, reads_iterators: bool) -> None:
        self.place, self.reads_iterators = place, reads_iterators
        self.axes: int | None = None  # of the first row that has a leaf
        self.types: set[Any] = set()
        self.empty_axes = 0
        self.empty_types: set[Any] = set()
        self.depth = 0  # of the deepest node
        self.shallowest_array = MAX_AXES
        self.object: tuple[tuple[int, ...], Any] | None = None  # the first, with its path
        self.has_iterators = False
        # Lists may share their rows. Each entry holds its node, which keeps the id from reuse.
        self._visited: dict[tuple[int, int], tuple[Any, tuple[Any, int]]] = {}

    def visit(self, node: Any, path: tuple[int, ...]) -> tuple[Any, int]:
        """The plain form of `node`, and whether it holds numbers, objects or both."""
        key = id(node), len(path)
        if key not in self._visited:
            self._visited[key] = node, self._read(node, path)
        return self._visited[key][1]

    def _read(self, node: Any, path: tuple[int, ...]) -> tuple[Any, int]:
        depth = len(path) - 1
        self.depth = max(self.depth, depth)
        if type(node) not in ROWS:
            opens = is_iterator(node)
            node = plain(node) if self.reads_iterators or not opens else node
            self.has_iterators |= opens
        if type(node) in ROWS:
            return self._read_row(node, path)
        if node is None:
            return node, 0
        if is_array(node):
            self.shallowest_array = min(self.shallowest_array, depth)
            if 0 in node.shape:
                self.empty_axes = max(self.empty_axes, depth + node.ndim)
                self.empty_types.add(leaf_type(node))
                return node, 0
            return node, self._found(depth + node.ndim, {leaf_type(node)})
        if is_number(node):
            return node, self._found(depth, {leaf_type(node)})
        self.object = self.object or (path, node)
        return node, _OBJECTS

    def _read_row(self, row: Any, path: tuple[int, ...]) -> tuple[Any, int]:
        if len(path) >= MAX_AXES:
            raise ValueError(
                f"{self.place.at(*path[:4])}... has more than {MAX_AXES} levels. "
                "Does a list contain itself?"
            )
        self.empty_axes = max(self.empty_axes, len(path))
        types = scalar_types(set(map(type, row[:1] if type(row) is range else row)))
        if types is not None:
            self.depth = max(self.depth, len(path) if row else 0)
            return row, self._found(len(path), types) if types else 0
        children, contents = list(row), 0
        for index, child in enumerate(children):
            children[index], found = self.visit(child, (*path, index))
            contents |= found
            if found & _OBJECTS:
                break
        return _unless_same(row, children), contents

    def _found(self, axes: int, types: Any) -> int:
        self.axes = axes if self.axes is None else self.axes
        self.types |= types
        return _NUMBERS


def _unless_same(row: Any, children: list[Any]) -> Any:
    return row if all(old is new for old, new in zip(row, children, strict=False)) else children


def _unbind(node: Any, levels: int, rank: int, done: dict[tuple[int, int], Any]) -> Any:
    """`node`, with lists in place of the array axes among its first `levels` axes.

    That leaves arrays of this `rank`. One that would not is kept whole, for the error to name it.
    """
    if is_array(node) and node.ndim != levels + rank and 0 not in node.shape:
        return node
    if not levels or not (is_array(node) or (levels > 1 and type(node) in (list, tuple))):
        return node
    if (id(node), levels) not in done:
        items = node
        if type(node) is Tensor and node.ndim == 1 and _is_plain_data(node):
            items = node.numpy(force=True)  # its scalars are much lighter than 0-d tensors
        if type(items) is np.ndarray and levels == 1:
            # The compiled loop is quickest with Python's numbers, which stand for two dtypes.
            is_as_python = items.ndim == 1 and items.dtype in (np.int64, np.bool_)
            unbound = items.tolist() if is_as_python else list(items)
        else:
            unbound = [
                _unbind(None if i is np.ma.masked else i, levels - 1, rank, done) for i in items
            ]
        done[id(node), levels] = node, unbound if is_array(node) else _unless_same(node, unbound)
    return done[id(node), levels][1]


def _is_plain_data(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.requires_grad and tensor.dtype in TO_NUMPY

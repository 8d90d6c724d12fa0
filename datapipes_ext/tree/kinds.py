"""How each type of container comes apart and goes together again.

Containers are rebuilt without calling their constructors, which may take other arguments than
their contents or have effects of their own.
"""

import contextlib
import dataclasses
import functools
import operator
import sys
from collections import ChainMap, OrderedDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple, Self

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..compat import pytree
from ..errors import Attribute

_HEAP_TYPE = 1 << 9  # the flag of classes that are defined in Python


class TensorHolder:
    """An object of ours that is made of tensors, and can be rebuilt around other ones."""

    __slots__ = ()

    def _tensors(self) -> list[Tensor]:
        raise NotImplementedError

    def _with_tensors(self, tensors: Sequence[Tensor]) -> Self:
        """Rebuild around copies of `_tensors()`, keeping what is known on the host."""
        raise NotImplementedError


class Walker(NamedTuple):
    """How to walk one type. `keys` lines up with `children`, and serves only for errors."""

    children: Callable[[Any], Iterable[Any]]
    rebuild: Callable[[Any, list[Any]], Any]
    keys: Callable[[Any], Iterable[Any]] | None = None


def is_tensordict(cls: type) -> bool:
    tensordict = sys.modules.get("tensordict")
    return tensordict is not None and bool(tensordict.is_tensor_collection(cls))


def has_to_method(cls: type) -> bool:
    return callable(getattr(cls, "to", None))


@functools.lru_cache(maxsize=1024)
def walker_of(cls: type) -> Walker | None:
    """How to walk `cls`, or None for a leaf."""
    if cls in _EXACT:
        return _EXACT[cls]
    if issubclass(cls, TensorHolder):
        return Walker(cls._tensors, cls._with_tensors)
    if issubclass(cls, PackedSequence):
        return _PACKED_SEQUENCE
    if is_tensordict(cls):
        return _TENSORDICT
    # The `to` of Hugging Face's mappings works in place and cannot cast, so they are walked.
    if has_to_method(cls) and not (issubclass(cls, Mapping) and _moves_like_transformers(cls)):
        return None
    if issubclass(cls, tuple) and hasattr(cls, "n_sequence_fields"):
        return Walker(iter, lambda node, items: node if _same(items, node) else type(node)(items))
    if issubclass(cls, Mapping) and not issubclass(cls, dict):
        return _MAPPING
    if (
        issubclass(cls, dict | list | tuple | deque | SimpleNamespace | UserList)
        or dataclasses.is_dataclass(cls)
        or hasattr(cls, "__attrs_attrs__")
    ):
        return _OBJECT
    return _PYTREE if cls in pytree.SUPPORTED_NODES else None


def rebuilds_by_constructor(node: Any) -> bool:
    """Whether rebuilding `node` runs code of its class, which may read the new children."""
    walker = walker_of(node.__class__)
    if walker is _MAPPING:
        return not _stores_in_attributes(node)
    return walker is _PYTREE or (walker is _TENSORDICT and hasattr(type(node), "__post_init__"))


def _moves_like_transformers(cls: Any) -> bool:
    return str(cls.to.__module__).startswith("transformers.")


def attributes(node: Any) -> dict[str, Any]:
    """The attributes of an instance, whether in slots or in its ``__dict__``."""
    own = getattr(node, "__dict__", {})
    found = {} if own is node else dict(own)
    for name, slot in _slots(node.__class__).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(node)
    return found


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }


def assemble(like: Any, items: Iterable[Any], state: Mapping[str, Any]) -> Any:
    """An object of the type of `like`, with these items (pairs, for a dict) and attributes."""
    cls: Any = type(like)
    new: Any
    if isinstance(like, tuple):
        new = tuple.__new__(cls, items)
    elif isinstance(like, list):
        new = list.__new__(cls)
        list.extend(new, items)
    elif isinstance(like, deque):
        new = deque.__new__(cls)
        deque.__init__(new, items, like.maxlen)
    elif isinstance(like, dict):
        base: Any = OrderedDict if isinstance(like, OrderedDict) else dict
        new = base.__new__(cls)
        for key, value in items:
            base.__setitem__(new, key, value)
        if isinstance(like, defaultdict):
            new.default_factory = like.default_factory
        if getattr(like, "__dict__", None) is like:
            object.__setattr__(new, "__dict__", new)
    else:
        builtin: Any = next(base for base in cls.__mro__ if not base.__flags__ & _HEAP_TYPE)
        new = builtin.__new__(cls)
    slots = _slots(cls)
    for name, value in state.items():
        if name in slots:
            slots[name].__set__(new, value)
        else:
            vars(new)[name] = value
    return new


def _items(node: Any) -> list[Any]:
    if isinstance(node, dict):
        return list(node.values())
    return list(node) if isinstance(node, list | tuple | deque) else []


def _same(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return all(map(operator.is_, new, old))


def _object_children(node: Any) -> list[Any]:
    return [*_items(node), *attributes(node).values()]


def _object_keys(node: Any) -> list[Any]:
    keys = node if isinstance(node, dict) else range(len(_items(node)))
    return [*keys, *map(Attribute, attributes(node))]


def _rebuild_object(node: Any, children: list[Any]) -> Any:
    if isinstance(node, tuple) and _same(children, _object_children(node)):
        return node  # some tuples, such as torch.Size, cannot be assembled
    names = attributes(node)
    count = len(children) - len(names)
    items = children[:count]
    contents = zip(node, items, strict=True) if isinstance(node, dict) else items
    return assemble(node, contents, dict(zip(names, children[count:], strict=True)))


def _stores_in_attributes(mapping: Any) -> bool:
    """Whether the attributes of a mapping hold its values, so that walking them is enough."""
    first = next(iter(mapping.values()), None)
    return isinstance(mapping, ChainMap) or any(
        isinstance(value, dict) or any(item is first for item in _items(value))
        for value in attributes(mapping).values()
    )


def _rebuild_mapping(node: Any, children: list[Any]) -> Any:
    if _stores_in_attributes(node):
        return _rebuild_object(node, children)
    if _same(children, node.values()):
        return node
    return type(node)(dict(zip(node, children, strict=True)))


def _rebuild_packed_sequence(node: PackedSequence, children: list[Any]) -> Any:
    data, *indices = children
    return assemble(node, (data, node.batch_sizes, *indices), attributes(node))


def _tensordict_children(node: Any) -> list[Any]:
    tensors: list[Tensor] = []
    node.apply(tensors.append, filter_empty=True)
    return tensors


def _rebuild_tensordict(node: Any, tensors: list[Any]) -> Any:
    remaining = iter(tensors)
    # A TensorDict that has a device moves its contents there, so the device has to follow them.
    device = tensors[0].device if tensors and node.device is not None else node.device
    return node.apply(lambda _: next(remaining), device=device, filter_empty=False)


def _flatten_pytree(node: Any) -> Any:
    return pytree.SUPPORTED_NODES[type(node)].flatten_fn(node)


def _rebuild_pytree(node: Any, children: list[Any]) -> Any:
    return pytree.SUPPORTED_NODES[type(node)].unflatten_fn(children, _flatten_pytree(node)[1])


def _rebuild_dict(node: Mapping[Any, Any], values: list[Any]) -> dict[Any, Any]:
    return dict(zip(node, values, strict=True))


_EXACT: dict[type, Walker] = {
    list: Walker(iter, lambda _, items: items),
    tuple: Walker(iter, lambda _, items: tuple(items)),
    dict: Walker(dict.values, _rebuild_dict, iter),
    MappingProxyType: Walker(
        MappingProxyType.values, lambda *parts: MappingProxyType(_rebuild_dict(*parts)), iter
    ),
}
_OBJECT = Walker(_object_children, _rebuild_object, _object_keys)
_MAPPING = Walker(
    lambda node: _object_children(node) if _stores_in_attributes(node) else node.values(),
    _rebuild_mapping,
    lambda node: _object_keys(node) if _stores_in_attributes(node) else node,
)
_PACKED_SEQUENCE = Walker(
    lambda node: (node.data, node.sorted_indices, node.unsorted_indices), _rebuild_packed_sequence
)
_TENSORDICT = Walker(_tensordict_children, _rebuild_tensordict)
_PYTREE = Walker(lambda node: _flatten_pytree(node)[0], _rebuild_pytree)

"""`to_device` on every kind of container. The meta device stands in for an accelerator."""

import collections
import dataclasses
import sys
import time
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence
from torch.utils import _pytree as pytree
from torch.utils.data import DataChunk

import datapipes_ext as dx

from ..reference import assert_same

X = torch.ones(2)


def to_meta(data, **options):
    return dx.to_device(data, "meta", **options)


TREES = st.recursive(
    st.sampled_from(
        [X, torch.tensor([50257]), torch.tensor([True]), torch.tensor([1j]), "a", 1, None]
    ),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
)


@given(TREES)
def test_only_floats_are_cast(tree):
    expected = pytree.tree_map(lambda leaf: leaf.bfloat16() if leaf is X else leaf, tree)
    moved = dx.to_device(tree, "cpu", torch.bfloat16)
    assert pytree.tree_structure(moved) == pytree.tree_structure(tree)
    assert_same(moved, expected)


class Tagged:
    def __init__(self, tag, contents):
        super().__init__(contents)
        self.tag = tag


class TaggedDict(Tagged, dict):
    pass


class TaggedList(Tagged, list):
    pass


class TaggedOrderedDict(Tagged, collections.OrderedDict):
    pass


class TaggedUserDict(Tagged, collections.UserDict):
    pass


class TaggedTuple(tuple):
    def __new__(cls, tag, contents):
        new = super().__new__(cls, contents)
        new.tag = tag
        return new


class TaggedPair(collections.namedtuple("Pair", "first to")):
    def __new__(cls, tag, contents):
        new = super().__new__(cls, contents[0], 1)
        new.tag = tag
        return new


@pytest.mark.parametrize(
    "cls", [TaggedDict, TaggedList, TaggedOrderedDict, TaggedUserDict, TaggedTuple, TaggedPair]
)
def test_subclasses_keep_their_type_and_attributes(cls):
    data = cls("tag", {0: X} if "Dict" in cls.__name__ else [X])
    moved = to_meta(data)
    assert (type(moved), moved.tag, len(moved)) == (cls, "tag", len(data))
    assert moved[0].is_meta
    assert data[0] is X


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    scale: dataclasses.InitVar[int]
    scaled: torch.Tensor = dataclasses.field(init=False)
    unset: int = dataclasses.field(init=False)
    built = []  # noqa: RUF012

    def __post_init__(self, scale):
        self.built.append(self)
        object.__setattr__(self, "scaled", self.x * scale)


@dataclasses.dataclass
class Route:
    x: torch.Tensor
    to: str = "there"


class Registered:
    def __init__(self, x):
        self.x = x


pytree.register_pytree_node(
    Registered, lambda node: ([node.x], None), lambda xs, _: Registered(*xs)
)


@pytest.mark.parametrize(
    ("data", "read", "setting"),
    [
        (collections.defaultdict(list, a=X), lambda d: d["a"], lambda d: d.default_factory),
        (collections.OrderedDict(b=1, a=X), lambda d: d["a"], list),
        (collections.Counter(a=X, b=2), lambda d: d["a"], lambda d: d["b"]),
        (collections.ChainMap({"a": X}, {}), lambda d: d["a"], lambda d: len(d.maps)),
        (collections.UserList([X]), lambda d: d[0], len),
        (types.MappingProxyType({"a": X}), lambda d: d["a"], len),
        (collections.deque([X], maxlen=5), lambda d: d[0], lambda d: d.maxlen),
        (DataChunk([X]), lambda d: d[0], len),
        (DataChunk([X]), lambda d: next(d.raw_iterator()), len),
        (AttributeDict(a=X), lambda d: d.a, len),
        (types.SimpleNamespace(a=X, b=1), lambda d: d.a, lambda d: d.b),
        (Route(X), lambda d: d.x, lambda d: d.to),
        (Registered(X), lambda d: d.x, type),
        (X.max(0), lambda d: d.values, len),
    ],
)
def test_containers_keep_their_settings(data, read, setting):
    moved = to_meta(data)
    assert (type(moved), setting(moved)) == (type(data), setting(data))
    assert read(moved).is_meta
    assert read(data).is_cpu


def test_a_dataclass_is_not_initialised_again():
    data = Frozen(X, 2)
    moved = to_meta(data)
    assert moved.x.is_meta and moved.scaled.is_meta and not hasattr(moved, "unset")
    assert len(Frozen.built) == 1


def test_attrs():
    attrs = pytest.importorskip("attrs")
    cls = attrs.make_class("Sample", ["_x"], slots=True, frozen=True)
    assert to_meta(cls(X))._x.is_meta


@pytest.mark.parametrize(
    "leaf",
    [
        range(3),
        torch.Size([1]),
        time.gmtime(0),
        sys.version_info,
        "text",
        np.ones(2),
        Route,
        torch.Tensor,
        {1},
    ],
)
def test_other_things_stay_as_they_are(leaf):
    assert to_meta([leaf])[0] is leaf


def test_packed_sequence():
    moved = to_meta(
        pack_sequence([torch.tensor([1]), torch.tensor([1, 2])], enforce_sorted=False),
        dtype=torch.half,
    )
    assert (moved.data.is_meta, moved.data.dtype) == (True, torch.int64)
    assert moved.batch_sizes.is_cpu and moved.sorted_indices.is_meta


@pytest.mark.parametrize("device", [None, "cpu"])
def test_tensordict(device):
    tensordict = pytest.importorskip("tensordict")
    data = tensordict.TensorDict(
        {"ids": X.long(), "in": {"x": X, "again": X}, "name": "a"}, [2], device
    )
    moved = to_meta(data, dtype=torch.bfloat16)
    assert (moved.batch_size, moved["name"], moved.device is None) == (
        (2,),
        data["name"],
        not device,
    )
    assert (moved["ids"].dtype, moved["in", "x"].dtype) == (torch.int64, torch.bfloat16)
    assert moved["ids"].is_meta and moved["in", "again"].is_meta and data["ids"].is_cpu


def test_hugging_face_containers():
    transformers, tokenizers = (
        pytest.importorskip("transformers"),
        pytest.importorskip("tokenizers"),
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    encoding = transformers.BatchEncoding({"input_ids": X.long()}, tokenizer.encode("a a"))
    moved = to_meta(encoding, dtype=torch.half)
    assert (moved.input_ids.is_meta, moved.input_ids.dtype) == (True, torch.int64)
    assert moved.word_ids() == [0, 1] and encoding.input_ids.is_cpu
    output = to_meta(transformers.modeling_outputs.BaseModelOutput(X))
    assert output.last_hidden_state is output["last_hidden_state"] is output[0]
    assert output[0].is_meta and output.attentions is None


def test_objects_with_their_own_to():
    @dataclasses.dataclass
    class InPlace:
        x: torch.Tensor
        kept: torch.Tensor

        def to(self, device):
            self.x = self.x.to(device)

    class Flexible:
        def to(self, device, **keywords):
            return keywords

    data = InPlace(X, X)
    moved, keywords = to_meta([data, Flexible()], dtype=torch.half, non_blocking=True, flavour=1)
    assert (moved.x.is_meta, moved.x.dtype, moved.kept is X, data.x is X) == (
        True,
        X.dtype,
        True,
        True,
    )
    assert keywords == {"flavour": 1}


def test_a_to_that_edits_its_own_dict_leaves_the_input_alone():
    class Fields:
        def __init__(self):
            self.fields = {"x": X}

        def to(self, device):
            self.fields["x"] = self.fields["x"].to(device)

    data = Fields()
    assert to_meta(data).fields["x"].is_meta and data.fields["x"] is X


def test_a_mapping_with_a_constructor_of_its_own():
    class Pairs(collections.abc.Mapping):
        def __init__(self, names, tensors):
            self.names, self.tensors = names, tensors

        def __getitem__(self, name):
            return self.tensors[self.names.index(name)]

        def __iter__(self):
            return iter(self.names)

        def __len__(self):
            return len(self.names)

    assert to_meta(Pairs(["x"], [X]))["x"].is_meta


def test_a_module_moves_in_place():
    module = torch.nn.Linear(1, 1)
    assert dx.to_device(module, "cpu", torch.half) is module
    assert module.weight.dtype == torch.half


def test_our_containers_keep_integer_offsets():
    batch = [
        dx.pack_nested([[0.5]]),
        dx.pad_nested([[0.5]], mask=True),
        dx.to_multi_embedding([[0.5]]),
    ]
    for moved in to_meta(batch, dtype=torch.half):
        assert moved.dtype == torch.half
        assert all(t.is_meta and not t.is_floating_point() for t in moved._tensors()[1:])


def test_the_same_tensor_stays_one_object():
    moved = to_meta({"a": X, "b": [X]})
    assert moved["a"] is moved["b"][0]


def test_a_memory_format_applies_where_it_can():
    image, label = dx.to_device(
        [torch.ones(2, 3, 4, 4), X], "cpu", memory_format=torch.channels_last
    )
    assert image.is_contiguous(memory_format=torch.channels_last) and label is X


def test_a_cycle_is_an_error():
    data = {"a": [X]}
    data["a"].append(data)
    with pytest.raises(ValueError, match=r'batch\["a"\]\[1\].*contains itself'):
        to_meta(data)


def test_bad_options_are_refused_when_the_pipe_is_built():
    pipe = dx.as_datapipe([X])
    with pytest.raises(ValueError, match="'cdua' is not a device"):
        pipe.to_device("cdua")
    with pytest.raises(RuntimeError, match="not available"):
        pipe.to_device(f"cuda:{torch.cuda.device_count()}")
    with pytest.raises(TypeError, match="floating-point"):
        pipe.to_device("cpu", torch.int32)
    with pytest.raises(TypeError, match="dtpye"):
        pipe.to_device("cpu", dtpye=torch.half)
    assert pipe.to_device("auto")[0].device.type == ("cuda" if torch.cuda.device_count() else "cpu")


def test_a_forked_worker_is_told_where_the_move_belongs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    with pytest.raises(RuntimeError, match="main process, after the loader"):
        dx.ToDevice("cuda")(X)

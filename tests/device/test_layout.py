import io
import pickle

import torch
from hypothesis import given
from hypothesis import strategies as st

from datapipes_ext.device import layout

from ..reference import assert_same

DTYPES = [torch.bool, torch.uint8, torch.uint16, torch.int64, torch.bfloat16, torch.complex128]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    tensor = torch.randint(0, 100, shape).to(draw(st.sampled_from(DTYPES)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    views = [
        tensor,
        tensor.conj(),
        tensor.expand(2, *tensor.shape),
        tensor[::2] if shape else tensor,
    ]
    return draw(st.sampled_from(views))


def round_trip(originals):
    nbytes, slots = layout.lay_out(originals)
    buffer = bytearray(b"\xff") * nbytes
    layout.write(buffer, slots, originals)
    return layout.read(buffer, slots)


@given(st.lists(tensors(), max_size=5))
def test_values_and_strides_are_those_of_tensor_to(originals):
    for copy, original in zip(round_trip(originals), originals, strict=True):
        expected = original.to("cpu", copy=True).resolve_conj()
        assert_same(copy, expected)
        long_axes = [axis for axis, size in enumerate(copy.shape) if size > 1 and copy.numel()]
        assert [copy.stride(a) for a in long_axes] == [expected.stride(a) for a in long_axes]
        assert copy.data_ptr() % 16 == 0


def test_an_empty_tensor_can_be_viewed_as_bytes():
    assert round_trip([torch.ones(0)])[0].view(torch.uint8).shape == (0,)


def test_fields_save_on_their_own():
    batch = round_trip([torch.ones(100_000), torch.arange(3), torch.ones(2).half()])
    file = io.BytesIO()
    torch.save(batch, file)
    assert_same(torch.load(io.BytesIO(file.getvalue())), batch)
    assert len(pickle.dumps(batch)) < 410_000
    assert len(pickle.dumps(batch[1])) < 1000


def test_editing_one_field_does_not_break_backward_through_another():
    inputs, labels = round_trip([torch.ones(2), torch.ones(2)])
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * inputs).sum()
    labels += 1
    loss.backward()
    assert weight.grad.tolist() == [1, 1]

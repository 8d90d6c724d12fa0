import re

import torch
from hypothesis import strategies as st

LEAVES = {
    torch.int64: st.integers(-(2**63), 2**63 - 1),
    torch.float32: st.floats(width=32, allow_nan=False),
    torch.bool: st.booleans(),
}


def nested(leaves, depth, size=4):
    """A list of samples that each have `depth` levels."""
    for _ in range(depth + 1):
        leaves = st.lists(leaves, max_size=size)
    return leaves


@st.composite
def batches(draw, depths=(1, 3)):
    depth, dtype = draw(st.integers(*depths)), draw(st.sampled_from(list(LEAVES)))
    return draw(nested(LEAVES[dtype], depth)), depth, dtype


@st.composite
def axis_options(draw, depth):
    def per_axis(values):
        return st.lists(st.none() | values, min_size=1, max_size=depth).map(tuple)

    optional = {
        "side": per_axis(st.sampled_from(["left", "right"])),
        "max_length": per_axis(st.integers(1, 3)),
        "keep": per_axis(st.sampled_from(["head", "tail"])),
        "length": per_axis(st.integers(4, 5)),
        "multiple_of": per_axis(st.integers(1, 3)),
    }
    return draw(st.fixed_dictionaries({}, optional=optional))


ALL_DTYPES = [
    getattr(torch, name)
    for name in re.findall(
        r"\w+",
        """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float8_e4m3fn float8_e5m2
        float16 bfloat16 float32 float64 complex32 complex64 complex128""",
    )
]

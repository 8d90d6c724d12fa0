"""Compile the kernel for real GPUs, which needs none. Run without TRITON_INTERPRET.

For each form of batch, this prints what the tests want to know of the machine code, as JSON.
"""

import collections
import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from datapipes_ext.kernels import triton_pad
from datapipes_ext.kernels.triton_pad import pad_kernel as kernel

# The architecture, and the depth, dtype and dense axes of the batch.
FORMS = {
    "nested tokens": (80, 2, torch.int32, ()),
    "complex vectors": (90, 1, torch.complex128, (16,)),
}


def launches(rows, size, depth, dtype, dense):
    """The arguments with which padding such a batch calls the kernel."""
    calls = []
    triton_pad.pad_kernel = collections.defaultdict(
        lambda: lambda *arguments, **keywords: calls.append((arguments, keywords))
    )
    offsets = torch.zeros(rows + size, dtype=torch.int64)[size - 1 :]
    axes = [triton_pad.Axis(offsets, size, size, size > 9, size > 10)] * depth
    out = torch.empty(rows, *[size] * depth, *dense, dtype=dtype)
    mask = torch.empty(out.shape[: depth + 1], dtype=torch.bool)
    triton_pad.pad(torch.empty(rows, *dense, dtype=dtype), axes, size - 10, out, mask)
    return calls


def compile_for(architecture, *form):
    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    variants = {}
    for rows, size in [(1, 9), (16, 10), (33, 11), (2, 16)]:
        for arguments, keywords in launches(rows, size, *form):
            bound = bind(*arguments, **keywords)
            variants[repr(bound[1])] = kernel._pack_args(backend, keywords, *bound)
    for options, *source in variants.values():
        compiled = triton.compile(ASTSource(kernel, *source), target, vars(options))
        yield f".target sm_{architecture}" in compiled.asm["ptx"] and bool(compiled.asm["cubin"])


if __name__ == "__main__":
    print(json.dumps({name: list(compile_for(*form)) for name, form in FORMS.items()}))

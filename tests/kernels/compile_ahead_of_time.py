"""Compile the kernel for real GPUs, which needs none. Run without TRITON_INTERPRET."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from datapipes_ext.kernels.triton_pad import Axis, arguments
from datapipes_ext.kernels.triton_pad import pad_kernel as kernel


def launch(rows, size, depth, dtype, dense):
    axes = [Axis(torch.zeros(rows + 1, dtype=torch.int64), size, size, size > 1, size > 2)] * depth
    out = torch.empty(rows, *[size] * depth, *dense, dtype=dtype)
    return arguments(torch.empty(rows, *dense, dtype=dtype), axes, size - 1, out, out.real.bool())


for architecture, form in [
    (80, (1, torch.int64, ())),
    (90, (3, torch.int16, (8,))),
    (90, (2, torch.complex128, ())),
]:
    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    keys = {
        repr(bind(**launch(rows, size, *form))[1]) for rows in (1, 16, 33) for size in (1, 2, 16)
    }
    bound, specialization, options = bind(**launch(2, 2, *form))
    _, signature, constants, attributes = kernel._pack_args(
        backend, {}, bound, specialization, options
    )
    compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), target=target)
    print(
        len(keys), f".target sm_{architecture}" in compiled.asm["ptx"], bool(compiled.asm["cubin"])
    )

"""A user's own Triton kernel."""

import torch
import triton
import triton.language as tl


@triton.jit
def _double(source, target, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < size
    tl.store(target + offsets, tl.load(source + offsets, inside) * 2, inside)


def doubled_sine(x):
    sine, result = x.sin(), torch.empty_like(x)
    _double[(triton.cdiv(x.numel(), 128),)](sine, result, x.numel(), BLOCK=128)
    return result + 1

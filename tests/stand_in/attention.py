"""CUDA's memory-efficient attention, which has no float64 and no CPU kernel."""

import warnings

import torch

from tests.stand_in.machine import MACHINE

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")


def fused(op, q, k, v, bias, with_log_sum_exp, dropout_p=0.0, is_causal=False, *, scale=None):
    if q.dtype == torch.float64:
        raise RuntimeError("cutlassF: no kernel found to launch!")
    out, _ = aten._scaled_dot_product_attention_math(
        q, k, v, bias, dropout_p, is_causal, scale=scale
    )
    batch, heads, tokens, _ = q.shape
    log_sum_exp = torch.zeros(batch, heads, -(-tokens // 32) * 32 if with_log_sum_exp else 0)
    seed, offset = (torch.zeros((), dtype=torch.long) for _ in range(2))
    return out.transpose(1, 2).contiguous().transpose(1, 2), log_sum_exp, seed, offset


def _choose(
    q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    """Fused where `sdp_utils.cpp` allows it, and written out otherwise."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, float("-inf")).to(q.dtype)
    can_fuse = (
        q.dim() == 4
        and q.dtype != torch.float64
        and q.shape[1] == k.shape[1]
        and q.shape[-1] * q.itemsize % 16 == 0
        and q.stride(-1) == 1
    )
    if not can_fuse:
        return aten._scaled_dot_product_attention_math(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    bias = None if attn_mask is None else attn_mask.expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(
        q, k, v, bias, False, dropout_p, is_causal, scale=scale
    )[0]


def install():
    """Torch's own choice of a kernel asks the driver, both in a run and in a decomposition."""
    op = aten.scaled_dot_product_attention.default
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of overriding a kernel.
        for key in ("CUDA", "AutogradCUDA"):
            _LIBRARY.impl(op, _choose, key)

    @op.py_impl(composite)
    def decompose(q, *args, **kwargs):
        if MACHINE.holds(q):
            return _choose(q, *args, **kwargs)
        return op._op_dk(composite, q, *args, **kwargs)

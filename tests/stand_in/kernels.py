"""Where CUDA's kernels differ from the CPU's. Each gets its operator and host tensors."""

import torch

from tests.stand_in import attention

aten = torch.ops.aten
_SPLIT = 64


def _accumulator(tensor):
    return torch.promote_types(tensor.dtype, torch.float32)


def _as_tf32(tensor, backend):
    """TF32 keeps 10 of float32's 23 bits of mantissa."""
    if tensor.dtype != torch.float32 or backend.fp32_precision != "tf32":
        return tensor
    return (tensor.view(torch.int32) & -(1 << 13)).view(torch.float32)


def _sums_coarsely(left):
    """cuBLAS may split a long sum, and add the parts in the narrow type."""
    name = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(left.dtype)
    flag = f"allow_{name}_reduced_precision_reduction"
    return name and left.shape[-1] >= 8 * _SPLIT and getattr(torch.backends.cuda.matmul, flag)


def _matmul(op, *args, **kwargs):
    *rest, left, right = args
    if not (left.is_floating_point() or left.is_complex()):
        raise NotImplementedError(f'"addmm_cuda" not implemented for {left.dtype}')
    if _sums_coarsely(left) and not kwargs:
        pieces = zip(left.split(_SPLIT, -1), right.split(_SPLIT, -2), strict=True)
        return sum((a @ b for a, b in pieces), *rest)
    factors = (_as_tf32(factor, torch.backends.cuda.matmul) for factor in (left, right))
    return op(*rest, *factors, **kwargs)


def _convolution(op, x, weight, *rest):
    return op(*(_as_tf32(factor, torch.backends.cudnn.conv) for factor in (x, weight)), *rest)


def _softmax(op, x, dim, half_to_float, **kwargs):
    return op(x.float() if half_to_float else x, dim, False, **kwargs)


def _layer_norm(op, x, *rest):
    out, mean, rstd = op(x, *rest)
    return out, mean.to(_accumulator(x)), rstd.to(_accumulator(x))


def _layer_norm_backward(op, grad, x, shape, mean, rstd, *rest):
    return op(grad, x, shape, mean.to(x.dtype), rstd.to(x.dtype), *rest)


def _batch_norm(op, x, weight, bias, *rest, **kwargs):
    """CUDA returns the statistics in inference too, where the CPU returns empty tensors."""
    out, mean, rstd = op(x, weight, bias, *rest, **kwargs)
    *running, training, _, eps = rest
    if running and not training:
        mean, rstd = running[0].clone(), (running[1] + eps).rsqrt()
    return out, mean.to(_accumulator(x)), rstd.to(_accumulator(x))


def _cudnn_batch_norm(op, *args):
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)


def _cudnn_batch_norm_backward(op, x, grad, weight, *rest):
    *statistics, eps, _ = rest
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


KERNELS = {
    **dict.fromkeys(("addmm", "baddbmm", "bmm", "mm"), _matmul),
    **dict.fromkeys(("_softmax", "_log_softmax"), _softmax),
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit"), _batch_norm),
    "_scaled_dot_product_efficient_attention": attention.fused,
    "convolution": _convolution,
    "cudnn_batch_norm": _cudnn_batch_norm,
    "cudnn_batch_norm_backward": _cudnn_batch_norm_backward,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
}

"""Nested tensors work through their buffer's kernels, except where torch calls CUDA's directly."""

import warnings

import torch

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")


def _layer_norm(x, shape, *rest):
    out, mean, rstd = aten.native_layer_norm(x.values().view(-1, *shape), shape, *rest)
    form = x._nested_tensor_size(), x._nested_tensor_strides(), x._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(out.flatten(), *form), mean.flatten(), rstd.flatten()


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of overriding a kernel.
        _LIBRARY.impl("native_layer_norm", _layer_norm, "NestedTensorCUDA", allow_override=True)

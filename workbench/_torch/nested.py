"""The insides of nested tensors."""

from typing import Any

import torch
from torch.nested._internal import nested_tensor
from torch.nested._internal.nested_tensor import NestedTensor


def jagged_parts(tensor: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None, int]:
    """Values, offsets, lengths and the ragged dim."""
    return tensor._values, tensor._offsets, tensor._lengths, tensor._ragged_idx


def jagged_like(tensor: Any, values: torch.Tensor) -> torch.Tensor:
    """The offsets stay the same object, because ragged sizes are equal only if that is."""
    kept = {"_ragged_idx": tensor._ragged_idx, "_metadata_cache": dict(tensor._metadata_cache)}
    return NestedTensor(values, tensor._offsets, lengths=tensor._lengths, **kept)


def strided_nested_like(tensor: Any, buffer: torch.Tensor) -> torch.Tensor:
    sizes, strides = tensor._nested_tensor_size(), tensor._nested_tensor_strides()
    offsets = tensor._nested_tensor_storage_offsets()
    return torch._nested_view_from_buffer(buffer, sizes, strides, offsets).detach()


def share_ragged_size(twin: torch.Tensor, tensor: torch.Tensor) -> None:
    """Let a stand-in for what may be offsets give jagged tensors the same ragged size."""
    if tensor.dim() == 1 and tensor.dtype in (torch.int32, torch.int64):
        nested_tensor._tensor_symint_registry[twin] = nested_tensor.get_tensor_symint(tensor)


def is_ragged_size(value: object) -> bool:
    return isinstance(value, torch.SymInt) and value.node.is_nested_int()

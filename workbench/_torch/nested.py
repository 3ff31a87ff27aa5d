"""The insides of nested tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal import nested_tensor
from torch.nested._internal.nested_tensor import NestedTensor


def jagged_parts(tensor: Any) -> tuple[Tensor, Tensor, Tensor | None, int]:
    """Values, offsets, lengths and the ragged dim."""
    return tensor._values, tensor._offsets, tensor._lengths, tensor._ragged_idx


def jagged_like(tensor: Any, values: Tensor) -> Tensor:
    """The offsets stay the same object, because ragged sizes are equal only if that is."""
    kept = {"_ragged_idx": tensor._ragged_idx, "_metadata_cache": dict(tensor._metadata_cache)}
    return NestedTensor(values, tensor._offsets, lengths=tensor._lengths, **kept)


def ragged_id(tensor: Tensor) -> int | None:
    """Equal for the offsets of jagged tensors that can be combined."""
    size = nested_tensor._tensor_symint_registry.get(tensor)
    return None if size is None else size.node.nested_int() + 1


def jagged_extent(tensor: Any) -> list[int | None]:
    """The shortest and longest component, where the tensor knows them."""
    return [tensor._maybe_min_seqlen, tensor._maybe_max_seqlen]


def jagged_from(
    values: Tensor, offsets: Tensor, lengths: Tensor | None, *, dim: int, extent: Sequence[Any]
) -> Tensor:
    known = zip(("min_seqlen", "max_seqlen"), extent, strict=True)
    cache = {k: nested_tensor._store_val_in_tensor(v) for k, v in known if v is not None}
    return NestedTensor(values, offsets, lengths=lengths, _ragged_idx=dim, _metadata_cache=cache)


def nested_parts(tensor: Any) -> list[Tensor]:
    sizes, strides = tensor._nested_tensor_size(), tensor._nested_tensor_strides()
    return [sizes, strides, tensor._nested_tensor_storage_offsets()]


def nested_from(buffer: Tensor, sizes: Tensor, strides: Tensor, offsets: Tensor) -> Tensor:
    return torch._nested_view_from_buffer(buffer, sizes, strides, offsets).detach()


def share_ragged_size(twin: Tensor, tensor: Tensor) -> None:
    """Let a stand-in for what may be offsets give jagged tensors the same ragged size."""
    if tensor.dim() == 1 and tensor.dtype in (torch.int32, torch.int64):
        nested_tensor._tensor_symint_registry[twin] = nested_tensor.get_tensor_symint(tensor)


def is_ragged_size(value: object) -> bool:
    return isinstance(value, torch.SymInt) and value.node.is_nested_int()

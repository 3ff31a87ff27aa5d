"""Storages, and copy-on-write."""

import contextlib
from collections.abc import Sequence

import torch
from torch.nested._internal.nested_tensor import NestedTensor


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return (tensor._values if isinstance(tensor, NestedTensor) else tensor).untyped_storage()


def storage_address(tensor: torch.Tensor) -> int:
    """Identify a storage. `data_ptr()` would end copy-on-write sharing."""
    return storage_of(tensor)._cdata


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a is b or torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two storages are copy-on-write twins that nobody has written to."""
    return torch._C._data_address(a) == torch._C._data_address(b)  # type: ignore[attr-defined]


def is_small(tensor: torch.Tensor) -> bool:
    return tensor.nbytes <= 2**14


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    # Torch corrupts a shared storage that `resize_` grows, as observers do with their empty ones.
    if is_small(tensor):
        return tensor.clone()
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # Memory from mmap, numpy or another allocator.
        return tensor.clone()


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether vmap or functionalization has wrapped a tensor, which then has no usable storage."""
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return wrapped or torch._is_functional_tensor(tensor)


def with_flags(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> torch.Tensor:
    tensor = tensor.conj() if is_conj else tensor
    return torch._neg_view(tensor) if is_neg else tensor


def version_kept(tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Hide writes that will be undone from a backward pass that the user has yet to run."""
    tracked = tuple(tensor for tensor in tensors if not tensor.is_inference())
    return torch.autograd._unsafe_preserve_version_counter(tracked)

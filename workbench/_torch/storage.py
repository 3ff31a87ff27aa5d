"""Storages, and copy-on-write."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.nested._internal.nested_tensor import NestedTensor

_POPULATE_WRITE = 23  # MADV_POPULATE_WRITE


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


def has_same_form(claimed: torch.Tensor, real: torch.Tensor) -> bool:
    """Whether a tensor has static sizes, and the shape, dtype and strides of a plain one."""
    if claimed.layout != torch.strided or claimed.is_nested or claimed._has_symbolic_sizes_strides:
        return False
    is_alike = claimed.shape == real.shape and claimed.dtype == real.dtype
    return is_alike and claimed.stride() == real.stride()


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


def clone_bytes(data: torch.Tensor) -> torch.Tensor:
    """`clone` of flat bytes. On Linux it maps all pages at once, in place of a fault for each."""
    copy = torch.empty_like(data)
    if sys.platform == "linux" and copy.is_cpu and not is_small(copy) and not is_fake(copy):
        start = copy.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        length = copy.data_ptr() + copy.nbytes - start
        # Only advice: a kernel that does not know it changes nothing.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _POPULATE_WRITE)
    return copy.copy_(data)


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

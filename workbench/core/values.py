"""What flows along an edge: a tensor, a number, or a container of them."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench import _torch


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is nothing more than a shape and strides over one storage."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def is_inexact(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def epsilon(dtype: torch.dtype) -> float:
    """Nothing is more precise to hold float64 against, so it is given twelve bits of slack."""
    return max(torch.finfo(dtype).eps, 2.0**-40)


def storage_id(tensor: Tensor) -> int:
    return _torch.storage_address(tensor) if is_plain(tensor) else id(tensor)


def leaves(value: Any) -> list[Any]:
    if isinstance(value, (tuple, list)):
        return [leaf for item in value for leaf in leaves(item)]
    return leaves(list(value.values())) if isinstance(value, dict) else [value]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, (tuple, list, dict)):
        return _torch.pytree.tree_map_only(Tensor, function, value)
    return value


def identity(value: Any) -> Hashable:
    """Equal for two values only if no operator can tell them apart.

    This rests on recorded storages never being written to, and on `1`, `1.0` and `True` differing.
    """
    if type(value) is int:
        return int, value
    if isinstance(value, Tensor):
        if not is_plain(value):
            return id(value)
        place = _torch.storage_address(value), value.storage_offset()
        return *place, value.shape, value.stride(), value.dtype, value.is_conj(), value.is_neg()
    if isinstance(value, (tuple, list)):
        return tuple(map(identity, value))
    if isinstance(value, (float, complex)):
        return repr(value)
    if value is None or isinstance(value, _HASHED_BY_VALUE):
        return type(value).__name__, value
    if isinstance(value, dict):
        return dict, *((key, identity(item)) for key, item in value.items())
    if isinstance(value, slice):
        return slice, identity((value.start, value.stop, value.step))
    return id(value)


_HASHED_BY_VALUE = (int, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclass(frozen=True, slots=True)
class Facts:
    """A tensor without its data. A ragged size is None, as are the strides of other layouts."""

    shape: tuple[int | None, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None
    device: torch.device

    @property
    def layout(self) -> tuple[int | None, ...] | None:
        """The strides that place elements. Those of size-1 dims and empty tensors place none."""
        if self.strides is None or 0 in self.shape:
            return None
        pairs = zip(self.shape, self.strides, strict=True)
        return tuple(None if size == 1 else stride for size, stride in pairs)


def facts_of(tensor: Tensor) -> Facts:
    if tensor.is_nested:
        shapes = [part.shape for part in tensor.unbind()]
        sizes = [dim[0] if len(set(dim)) == 1 else None for dim in zip(*shapes, strict=True)]
        return Facts((len(shapes), *sizes), tensor.dtype, None, tensor.device)
    strides = tensor.stride() if tensor.layout == torch.strided else None
    return Facts(tuple(tensor.shape), tensor.dtype, strides, tensor.device)


def aspect(value: Any, name: str) -> tuple[Any, ...]:
    """One field of `Facts` for each tensor in a value."""
    return tuple(
        getattr(facts_of(leaf), name)
        if isinstance(leaf, Tensor)
        else type(leaf).__name__
        if name == "dtype"
        else None
        for leaf in leaves(value)
    )


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def show_aspect(value: Any, name: str) -> str:
    shown = [dtype_name(item) for item in aspect(value, name) if item is not None]
    return ", ".join(shown) or "none"


def show_value(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{dtype_name(value.dtype)} {facts_of(value).shape}"
    if isinstance(value, (tuple, list)):
        return "[" + ", ".join(map(show_value, value)) + "]"
    return type(value).__name__ if isinstance(value, torch.nn.Module) else repr(value)

"""What flows along an edge: a tensor, a number, or a container of them."""

import functools
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench import _torch
from workbench._torch.batching import is_batched
from workbench.tensors.nested import Ragged, is_jagged, offsets_of, ragged_shape


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor is nothing more than a shape and strides over one storage."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or is_batched(tensor))
    )


def has_storage(tensor: Tensor) -> bool:
    """Whether one storage holds all its elements, as for a plain or a nested tensor."""
    return is_plain(tensor) or tensor.is_nested


@functools.cache
def is_packed(dtype: torch.dtype) -> bool:
    """Whether a dtype holds bits, or numbers below a byte, on which torch has no arithmetic."""
    return bool(re.match(r"torch\.(bits|float4|u?int[1-7]$)", str(dtype)))


def is_inexact(value: Any) -> bool:
    if not isinstance(value, Tensor) or is_packed(value.dtype):
        return False
    return value.is_floating_point() or value.is_complex()


def has_grad_fn(value: Any) -> bool:
    """Whether a gradient can flow back from a result. `requires_grad` may be set where none can."""
    return isinstance(value, Tensor) and value.grad_fn is not None


def epsilon(dtype: torch.dtype) -> float:
    """Nothing is more precise to hold float64 against, so it is given twelve bits of slack."""
    return max(torch.finfo(dtype).eps, 2.0**-40)


def elements_of(tensor: Tensor) -> Tensor:
    """Flat and in the order of memory, where that takes no copy. All views of them then agree."""
    if not is_plain(tensor):
        return tensor
    ordered = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return ordered.view(-1) if ordered.is_contiguous() else tensor


def storage_id(tensor: Tensor) -> int:
    return _torch.storage_address(tensor) if has_storage(tensor) else id(tensor)


def view_form(tensor: Tensor) -> tuple[Any, ...]:
    """All that decides how a plain tensor reads its storage."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return layout, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()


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
    """A tensor without its data. Only a dense one has strides, and only a nested one offsets."""

    shape: tuple[int | Ragged, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None
    device: torch.device
    kind: str = ""  # Its layout, unless it is dense.
    offsets: Ragged | None = None

    @property
    def dim_order(self) -> tuple[int, ...] | None:
        """The dims from the outermost in memory. Dims that place nothing follow a usual order."""
        if self.strides is None:
            return None
        dims = tuple(range(len(self.shape)))
        strides = self.strides
        placing = [dim for dim in dims if self.shape[dim] != 1 and strides[dim]]
        wanted = sorted(placing, key=lambda dim: -strides[dim])
        channels_last = (0, *dims[2:], 1) if len(dims) in (4, 5) else dims
        for order in (dims, channels_last):
            if [dim for dim in order if dim in placing] == wanted:
                return order
        moving = iter(wanted)
        return tuple(next(moving) if dim in placing else dim for dim in dims)

    @property
    def layout(self) -> tuple[int | None, ...] | str | None:
        """The strides that place elements. Those of size-1 dims and empty tensors place none."""
        if self.strides is None or 0 in self.shape:
            return self.kind or None
        pairs = zip(self.shape, self.strides, strict=True)
        return tuple(None if size == 1 else stride for size, stride in pairs)


def facts_of(tensor: Tensor) -> Facts:
    if tensor.is_nested:
        kind = "jagged" if is_jagged(tensor) else "strided nested"
        shape, offsets = ragged_shape(tensor), offsets_of(tensor)
        return Facts(shape, tensor.dtype, None, tensor.device, kind, offsets)
    if tensor.layout != torch.strided:
        kind = dtype_name(tensor.layout).lstrip("_")
        return Facts(tuple(tensor.shape), tensor.dtype, None, tensor.device, kind)
    return Facts(tuple(tensor.shape), tensor.dtype, tensor.stride(), tensor.device)


def aspect(value: Any, name: str) -> tuple[Any, ...]:
    """One field of `Facts` for each tensor in a value."""
    return tuple([_aspect_of_leaf(leaf, name) for leaf in leaves(value)])


def _aspect_of_leaf(leaf: Any, name: str) -> Any:
    if isinstance(leaf, Tensor):
        return getattr(facts_of(leaf), name)
    return type(leaf).__name__ if name == "dtype" else None


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def show_aspect(value: Any, name: str) -> str:
    kinds = aspect(value, "kind" if name == "strides" else name)
    items = (kind or item for kind, item in zip(kinds, aspect(value, name), strict=True))
    shown = [dtype_name(item) for item in items if item is not None]
    return ", ".join(shown) or "none"


def show_value(value: Any) -> str:
    if isinstance(value, Tensor):
        facts = facts_of(value)
        return f"{facts.kind} {dtype_name(value.dtype)} {facts.shape}".lstrip()
    if isinstance(value, (tuple, list)):
        return "[" + ", ".join(map(show_value, value)) + "]"
    return type(value).__name__ if isinstance(value, torch.nn.Module) else repr(value)

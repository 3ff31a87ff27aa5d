"""Tensor subclasses that hold their data in other tensors, as torchao's quantized weights do."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass


def inner_tensors(value: Any) -> dict[str, Tensor]:
    """By name. Empty for all else, and for nested and distributed tensors, which have own rules."""
    if type(value) is Tensor or not is_traceable_wrapper_subclass(value):
        return {}
    wrapper: Any = value
    if wrapper.is_nested or type(value).__module__.startswith("torch.distributed"):
        return {}
    held = {name: getattr(value, name) for name in value.__tensor_flatten__()[0]}
    return {name: inner for name, inner in held.items() if isinstance(inner, Tensor)}


def wrapper_form(wrapper: Any) -> tuple[Any, ...]:
    """All that a wrapper is, apart from its inner tensors."""
    return type(wrapper), *wrapper.__tensor_flatten__()


def map_inner(function: Callable[[Tensor], Tensor], wrapper: Any) -> Tensor:
    """The same wrapper around other inner tensors."""
    names, context = wrapper.__tensor_flatten__()
    inner = {name: getattr(wrapper, name) for name in names}
    inner |= {name: function(tensor) for name, tensor in inner_tensors(wrapper).items()}
    return type(wrapper).__tensor_unflatten__(inner, context, wrapper.shape, wrapper.stride())

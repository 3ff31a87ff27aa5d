"""Modules that a graph calls whole, and that their class and plain fields describe in full."""

from typing import Any, TypeGuard

from torch import nn

from workbench import _torch

_HOMES = (
    *("torch.nn.modules.", "torch.ao.quantization.observer", "torch.ao.quantization.fake_quantize"),
    *("torchao.quantization.pt2e.observer", "torchao.quantization.pt2e.fake_quantize"),
)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def is_library_class(kind: object) -> TypeGuard[type[nn.Module]]:
    """Whether it is one of torch's layers, or an observer or fake quantizer."""
    is_module = isinstance(kind, type) and issubclass(kind, nn.Module) and kind is not nn.Module
    return is_module and kind.__module__.startswith(_HOMES)


def is_library_layer(module: nn.Module) -> bool:
    return is_library_class(type(module)) and not _torch.forward_hooks(module)


def layer_fields(module: nn.Module) -> dict[str, Any]:
    """Its attributes other than parameters, buffers and submodules."""
    return {name: item for name, item in vars(module).items() if name not in _OF_EVERY_MODULE}


def is_observer(value: object) -> bool:
    """Whether it is a module that notes statistics for quantization, and returns its input."""
    bases = filter(is_library_class, type(value).__mro__)
    return any(base.__name__ == "ObserverBase" for base in bases)

"""Giving a module an attribute by its path."""

from typing import Any

from torch import Tensor, nn


def set_attribute(root: nn.Module, path: str, value: Any) -> None:
    """Modules on the way are made as needed, and a plain tensor becomes a buffer."""
    *owners, name = path.split(".")
    for owner in owners:
        if not isinstance(getattr(root, owner, None), nn.Module):
            root.add_module(owner, nn.Module())
        root = getattr(root, owner)
    if hasattr(root, name):
        delattr(root, name)
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        root.register_buffer(name, value)
    else:
        setattr(root, name, value)

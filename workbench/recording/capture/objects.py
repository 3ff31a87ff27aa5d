"""Tensors inside objects that are not pytrees, such as a key-value cache."""

import copy
import enum
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from workbench._torch import pytree


def tensors_inside(value: Any, path: str = "", seen: set[int] | None = None) -> dict[str, Tensor]:
    seen = set() if seen is None else seen
    if isinstance(value, Tensor):
        return {path.lstrip("."): value}
    opaque = isinstance(value, (type, enum.Enum, nn.Module)) or inspect.ismodule(value)
    if id(value) in seen or opaque or inspect.isroutine(value):
        return {}
    seen.add(id(value))
    if isinstance(value, (list, tuple)):
        parts = dict(enumerate(value))
    else:
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    found: dict[str, Tensor] = {}
    for name, part in parts.items():
        found |= tensors_inside(part, f"{path}.{name}", seen)
    return found


def open_objects(result: Any, opened: set[str]) -> Any:
    """Replace each such object in a result by a dict of its tensors, so that they get checked."""

    def open_one(leaf: Any) -> Any:
        inside = {} if isinstance(leaf, Tensor) else tensors_inside(leaf)
        if inside:
            opened.add(type(leaf).__name__)
        return inside or leaf

    flat, spec = pytree.tree_flatten(result)
    replaced = [open_one(leaf) for leaf in flat]
    untouched = all(a is b for a, b in zip(flat, replaced, strict=True))
    return result if untouched else pytree.tree_unflatten(replaced, spec)


def copy_arguments(arguments: Any, copy_tensor: Callable[[Tensor], Tensor]) -> Any:
    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return copy_tensor(leaf)
        inside = tensors_inside(leaf).values()
        return copy.deepcopy(leaf, {id(t): copy_tensor(t) for t in inside}) if inside else leaf

    return pytree.tree_map(copy_leaf, arguments)

"""Tensors inside objects that are no pytrees, such as a key-value cache."""

import contextlib
import copy
import enum
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator
from itertools import compress
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from workbench import _torch
from workbench._torch import pytree
from workbench.graph.modules import named_tensors

_CONTAINERS = (tuple, list, deque, dict)
_TORCH_HOLDERS = ("torch.optim", "torch.distributions", "torch.amp")


def is_object(value: Any) -> bool:
    """Whether a value keeps data in its attributes, and is not Python's or torch's machinery."""
    if isinstance(value, (Tensor, nn.Module, type, enum.Enum, str, int, float)):
        return False
    home = type(value).__module__ or ""
    if home.partition(".")[0] in sys.stdlib_module_names or home.partition(".")[0] == "torch":
        return isinstance(value, SimpleNamespace) or home.startswith(_TORCH_HOLDERS)
    return not inspect.ismodule(value) and (hasattr(value, "__dict__") or bool(_slots(value)))


def _slots(value: Any) -> list[str]:
    members = (item for kind in type(value).__mro__[:-1] for item in vars(kind).items())
    has_slots = hasattr(type(value), "__slots__")
    return [name for name, item in members if has_slots and inspect.ismemberdescriptor(item)]


def parts_of(value: Any) -> dict[Any, Any] | None:
    """A container's items or an object's attributes. None for anything else."""
    if isinstance(value, _CONTAINERS):
        return dict(value.items() if isinstance(value, dict) else enumerate(value))
    if not is_object(value):
        return None
    slots = {name: getattr(value, name) for name in _slots(value) if hasattr(value, name)}
    return getattr(value, "__dict__", {}) | slots


def set_parts(holder: Any, parts: dict[Any, Any]) -> None:
    """The inverse of `parts_of`, for all but a tuple."""
    if isinstance(holder, (list, deque)):
        holder.clear()
        holder.extend(parts.values())
    elif isinstance(holder, dict):
        holder.clear()
        for key, part in parts.items():
            holder[key] = part
    else:
        slots = _slots(holder)
        getattr(holder, "__dict__", {}).clear()
        for name in slots:
            with contextlib.suppress(AttributeError):
                object.__delattr__(holder, name)
        for name, part in parts.items():
            if name in slots:
                object.__setattr__(holder, name, part)
            else:
                vars(holder)[name] = part


def walk(value: Any) -> Iterator[tuple[str, Any]]:
    """Everything inside a value, with its path. What is held twice is entered once."""
    pending, seen = [("", value)], {}
    while pending:
        path, item = pending.pop()
        yield path.lstrip("."), item
        if id(item) in seen:
            continue
        parts = parts_of(item)
        if parts is None and not pytree.tree_is_leaf(item):
            parts = dict(enumerate(pytree.tree_leaves(item)))
        if parts:
            seen[id(item)] = item
            names = (key if isinstance(key, (str, int)) else i for i, key in enumerate(parts))
            inner = [(f"{path}.{n}", part) for n, part in zip(names, parts.values(), strict=True)]
            pending += reversed(inner)


def tensors_inside(value: Any) -> dict[str, Tensor]:
    """A DTensor counts as this rank's shard."""
    tensors = ((path, item) for path, item in walk(value) if isinstance(item, Tensor))
    return {path: _torch.local_tensor(tensor) for path, tensor in tensors}


def local_state(model: nn.Module) -> dict[str, Tensor]:
    return {path: _torch.local_tensor(tensor) for path, tensor in named_tensors(model).items()}


def has_dtensors(value: Any) -> bool:
    return any(_torch.is_dtensor(item) for _, item in walk(value))


def copy_arguments(value: Any, new_tensor: Callable[[Tensor], Tensor]) -> Any:
    """A copy with other tensors. What the value holds twice, the copy holds twice."""
    made: dict[int, Any] = {}

    def rebuild(item: Any) -> Any:
        if isinstance(item, Tensor):
            new = new_tensor(_torch.local_tensor(item))
            return _torch.dtensor_like(item, new) if _torch.is_dtensor(item) else new
        if id(item) in made:
            return made[id(item)]
        parts = parts_of(item)
        if parts is None or type(item).__module__.startswith("torch.fx"):
            return item if pytree.tree_is_leaf(item) else pytree.tree_map(rebuild, item)
        if isinstance(item, tuple):
            return getattr(type(item), "_make", type(item))([rebuild(part) for part in item])
        holder = made[id(item)] = copy.copy(item)
        if holder is not item:  # Or it is a singleton.
            set_parts(holder, {key: rebuild(part) for key, part in parts.items()})
        return holder

    return rebuild(value)


def opened(value: Any) -> Any:
    """A pytree in which each object is a dict of its tensors, by path, and a DTensor its shard."""

    def open_one(leaf: Any) -> Any:
        return tensors_inside(leaf) if is_object(leaf) else _torch.local_tensor(leaf)

    return pytree.tree_map(open_one, value)


def closed(tree: Any, like: Any) -> Any:
    """The inverse of `opened`: objects like those of `like`, around the tensors of `tree`."""
    leaves, spec = pytree.tree_flatten(like)
    wraps = [is_object(leaf) or _torch.is_dtensor(leaf) for leaf in leaves]
    if not any(wraps):
        return tree
    given = spec.flatten_up_to(tree)
    olds, news = (list(compress(each, wraps)) for each in (leaves, given))
    pairs = zip(pytree.tree_leaves(opened(olds)), pytree.tree_leaves(news), strict=True)
    tensors = {id(old): new for old, new in pairs}
    made = iter(copy_arguments(olds, lambda old: tensors[id(old)]))
    filled = [next(made) if wrapped else leaf for wrapped, leaf in zip(wraps, given, strict=True)]
    return pytree.tree_unflatten(filled, spec)

"""All that a call can read and write, found from its function and arguments."""

import argparse
import functools
import inspect
import os
import sys
from collections import OrderedDict, deque
from collections.abc import Callable
from types import CellType, CodeType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.graph.places import is_user_file

PLAIN_VALUES = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_OPEN_CLASSES = (
    nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.distributions.Distribution,
    SimpleNamespace,
    argparse.Namespace,
)
_CLOSED_PACKAGES = {*sys.stdlib_module_names, "torch", "workbench", "_pytest", "IPython", "tqdm"}
_MOST_OBJECTS = 300_000
_ABSENT = object()


class NotRepeatable(Exception):
    """The reason why a call cannot be made a second time. It completes "the call…"."""


class _Holder:
    """A container or a namespace, with what it held. `keys` limits it to some of its names."""

    def __init__(self, target: Any, keys: list[str] | None = None) -> None:
        self.target, self.keys = target, keys
        self.content = self.read()

    def read(self) -> list[tuple[Any, Any]]:
        target = self.target
        if isinstance(target, CellType):
            return [("", _cell_value(target))]
        if self.keys is not None:
            names = target if isinstance(target, dict) else vars(target)
            return [(key, names.get(key, _ABSENT)) for key in self.keys]
        if isinstance(target, dict):
            return list(_dict_type(target).items(target))
        return list(enumerate(target))

    def write(self, content: list[tuple[Any, Any]]) -> None:
        """What is right already is not touched: Dynamo's guards notice any write to a dict."""
        target, now = self.target, self.read()
        same_keys = len(now) == len(content) and all(
            a is b or isinstance(a, int) and isinstance(b, int) and a == b  # noqa: RUF021
            for (a, _), (b, _) in zip(now, content, strict=True)
        )
        changed = [new for new, old in zip(content, now, strict=False) if new[1] is not old[1]]
        if same_keys and not changed:
            return
        if isinstance(target, CellType) or self.keys is not None:
            for key, value in changed:
                _assign(target, key or "cell_contents", value)
        elif isinstance(target, dict):
            if not same_keys:
                _dict_type(target).clear(target)
            for key, value in changed if same_keys else content:
                _dict_type(target).__setitem__(target, key, value)
        else:
            target.clear()
            (target.update if isinstance(target, set) else target.extend)(v for _, v in content)


def _dict_type(target: dict[Any, Any]) -> Any:
    """Subclasses, such as transformers' outputs, refuse some edits."""
    return OrderedDict if isinstance(target, OrderedDict) else dict


def _cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _assign(target: Any, name: str, value: Any) -> None:
    if isinstance(target, dict):
        target.pop(name) if value is _ABSENT else target.__setitem__(name, value)
    else:
        delattr(target, name) if value is _ABSENT else setattr(target, name, value)


def is_own_file(path: str | None) -> bool:
    """Whether a file is the user's own. The globals of installed libraries are not followed."""
    return path is not None and is_user_file(path) and f"-packages{os.sep}" not in path


def _is_own_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    is_closed = kind.__module__.partition(".")[0] in _CLOSED_PACKAGES
    return not is_closed and is_own_file(getattr(module, "__file__", "<interactive>"))


def _names_in(code: CodeType) -> list[str]:
    inner = (n for const in code.co_consts if isinstance(const, CodeType) for n in _names_in(const))
    return list(dict.fromkeys([*code.co_names, *inner]))


class Reach:
    """The containers, tensors and plain values that some objects lead to, each under its path."""

    def __init__(self, roots: dict[str, Any], follows_code: bool = True) -> None:
        self.holders: list[_Holder] = []
        self.leaves: dict[str, Any] = {}
        self.forms: dict[str, str] = {}  # The type and length of each container.
        self.iterators: list[str] = []
        self._follows_code, self._seen = follows_code, dict[int, Any]()
        self._queue = deque(roots.items())
        while self._queue:
            self._visit(*self._queue.popleft())
            if len(self._seen) > _MOST_OBJECTS:
                raise NotRepeatable(f"can reach more than {_MOST_OBJECTS:,} objects")

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Tensor)}

    def _hold(self, target: Any, path: Callable[[Any], str], keys: list[str] | None = None) -> None:
        self.holders.append(holder := _Holder(target, keys))
        self._queue.extend((path(key), item) for key, item in holder.content if item is not _ABSENT)

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, (Tensor, np.ndarray, np.generic, *PLAIN_VALUES)):
            self.leaves.setdefault(path, value)
            if isinstance(value, Tensor) and value.is_leaf and value.grad is not None:
                self.leaves[f"{path}.grad"] = value.grad
            return
        if id(value) in self._seen and not isinstance(value, tuple):
            return
        self._seen[id(value)] = value
        if isinstance(value, (dict, list, tuple, set, deque)):
            self._visit_container(path, value)
        if isinstance(value, (type, ModuleType, functools.partial)) or inspect.isroutine(value):
            if self._follows_code:
                self._visit_code(path, value)
            return
        kind = type(value)
        is_open = kind.__module__.partition(".")[0] not in _CLOSED_PACKAGES
        if isinstance(value, _OPEN_CLASSES) or is_open:
            if isinstance(names := getattr(value, "__dict__", None), dict):
                self.forms.setdefault(path, kind.__name__)
                self._hold(names, lambda name: f"{path}.{name}")
            self._queue.append((kind.__name__, kind))
        elif hasattr(kind, "__next__") and not hasattr(kind, "write"):
            self.iterators.append(path)

    def _visit_container(self, path: str, value: Any) -> None:
        owner, _, name = path.rpartition(".")
        if name in ("_modules", "_parameters", "_buffers"):
            return self._hold(value, lambda key: f"{owner}.{key}")
        self.forms[path] = f"{type(value).__name__} of {len(value)}"
        if isinstance(value, tuple):
            return self._queue.extend((f"{path}[{i}]", item) for i, item in enumerate(value))
        if isinstance(value, set):
            return self.holders.append(_Holder(value))
        keys = value if isinstance(value, dict) else ()
        places = {id(k): i for i, k in enumerate(keys) if not isinstance(k, (str, int))}
        return self._hold(value, lambda key: f"{path}[{places.get(id(key), key)!r}]")

    def _visit_code(self, path: str, value: Any) -> None:
        if isinstance(value, functools.partial):
            self._queue.extend([(path, value.func), (path, value.args), (path, value.keywords)])
        elif inspect.ismethod(value):
            self._queue.extend([("self", value.__self__), (path, value.__func__)])
        elif isinstance(value, (staticmethod, classmethod)):
            self._queue.append((path, value.__func__))
        elif isinstance(value, type):
            for base in filter(_is_own_class, value.__mro__):
                names = [n for n in vars(base) if n == "__call__" or not n.startswith("__")]
                self._hold(base, lambda name, base=base: f"{base.__name__}.{name}", names)  # type: ignore[misc]
        elif inspect.isfunction(value):
            self._visit_function(value)

    def _visit_function(self, function: Any) -> None:
        code = function.__code__
        if hasattr(function, "__wrapped__"):
            self._queue.append((function.__name__, function.__wrapped__))
        if not is_user_file(code.co_filename):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._hold(cell, lambda _, name=name: name)  # type: ignore[misc]
        if is_own_file(code.co_filename):
            names = [name for name in _names_in(code) if not name.startswith("__")]
            self._hold(function.__globals__, str, names)
            self._hold(vars(function), lambda name: f"{function.__name__}.{name}")
            self._queue.append((f"{function.__name__}.__defaults__", function.__defaults__))
            for module in map(function.__globals__.get, names):
                if isinstance(module, ModuleType) and is_own_file(vars(module).get("__file__")):
                    self._hold(module, lambda name, m=module: f"{m.__name__}.{name}", names)  # type: ignore[misc]

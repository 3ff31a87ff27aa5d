"""The state that a call may read or write, found from its function and arguments. It only reads."""

import argparse
import contextlib
import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterable
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.graph.places import is_own_file, is_user_file

PLAIN_VALUES = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_LEAVES = (Tensor, np.ndarray, np.generic, *PLAIN_VALUES)
_OPEN_CLASSES = (
    nn.Module,
    torch.optim.Optimizer,
    torch.optim.lr_scheduler.LRScheduler,
    torch.distributions.Distribution,
    SimpleNamespace,
    argparse.Namespace,
)
# Their objects are machinery, with caches and counters that tracing may move.
_CLOSED_PACKAGES = {
    *sys.stdlib_module_names,
    "torch",
    "triton",
    "workbench",
    "_pytest",
    "IPython",
    "tqdm",
}
_MOST_OBJECTS = 300_000
Variable = tuple[Any, str, Any]  # A module or class, one of its names, and the value.


def _is_closed(kind: type) -> bool:
    return (kind.__module__ or "").partition(".")[0] in _CLOSED_PACKAGES


def _is_own_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    return not _is_closed(kind) and is_own_file(getattr(module, "__file__", "<interactive>"))


def _names_in(code: CodeType) -> list[str]:
    inner = (n for const in code.co_consts if isinstance(const, CodeType) for n in _names_in(const))
    return list(dict.fromkeys([*code.co_names, *inner]))


def _attributes(value: Any) -> dict[str, Any]:
    members = (item for kind in type(value).__mro__[:-1] for item in vars(kind).items())
    has_slots = hasattr(type(value), "__slots__")
    slots = [name for name, item in members if has_slots and inspect.ismemberdescriptor(item)]
    own = getattr(value, "__dict__", {})
    return {**own, **{name: getattr(value, name) for name in slots if hasattr(value, name)}}


class ReachableState:
    """The tensors and plain values that some objects lead to, by path, nearest first."""

    def __init__(self, roots: dict[str, Any], follows_code: bool = True) -> None:
        self.leaves: dict[str, Any] = {}
        self.forms: dict[str, str] = {}  # The type and length of each container.
        self.objects: dict[int, Any] = {}  # Those that hold the leaves.
        self._scopes: list[tuple[Any, list[str]]] = []
        self._follows_code, self._seen = follows_code, dict[int, Any]()
        self._queue, self._optimizers = deque(roots.items()), tuple[str, ...]()
        while self._queue and len(self._seen) < _MOST_OBJECTS:
            self._visit(*self._queue.popleft())

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Tensor)}

    @property
    def variables(self) -> list[Variable]:
        """The data that was reached in modules and classes, which pickling leaves behind."""
        return [
            (owner, name, value)
            for owner, names in self._scopes
            for name in names
            if id(value := vars(owner).get(name, owner)) in self.objects
            or isinstance(value, _LEAVES)
        ]

    def _follow(self, prefix: str, names: Any, only: Iterable[str] | None = None) -> None:
        kept = names if only is None else [name for name in only if name in names]
        self._queue.extend((f"{prefix}{name}", names[name]) for name in kept)

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, _LEAVES):
            # Dynamo sets an optimizer's own switches, such as `capturable`.
            if isinstance(value, Tensor) or not path.startswith(self._optimizers):
                self.leaves.setdefault(path, value)
            if isinstance(value, Tensor) and value.is_leaf and value.grad is not None:
                self.leaves[f"{path}.grad"] = value.grad
            return
        if id(value) in self._seen and not isinstance(value, tuple):
            return
        self._seen[id(value)], kind = value, type(value)
        if isinstance(value, (dict, list, tuple, set, deque)):
            self._visit_container(path, value)
        if isinstance(value, (type, ModuleType, functools.partial)) or inspect.isroutine(value):
            if self._follows_code:
                self._visit_code(path, value)
        elif isinstance(value, _OPEN_CLASSES) or not _is_closed(kind):
            if isinstance(value, torch.optim.Optimizer):
                self._optimizers += (f"{path}.",)
            self.objects[id(value)] = value
            self.forms.setdefault(path, kind.__name__)
            self._follow(f"{path}.", _attributes(value))
            self._queue.append((kind.__name__, kind))

    def _visit_container(self, path: str, value: Any) -> None:
        owner, _, name = path.rpartition(".")
        self.objects[id(value)] = value
        if name in ("_modules", "_parameters", "_buffers"):
            return self._follow(f"{owner}.", value)
        if not path.startswith(self._optimizers):
            self.forms[path] = f"{type(value).__name__} of {len(value)}"
        items = dict.items(value) if isinstance(value, dict) else enumerate(value)
        for index, (key, item) in enumerate(() if isinstance(value, set) else items):
            self._queue.append((f"{path}[{key if isinstance(key, (str, int)) else index!r}]", item))
        return None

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
                self._follow(f"{base.__name__}.", vars(base), names)
                self._scopes.append((base, names))
        elif inspect.isfunction(value):
            self._visit_function(value)

    def _visit_function(self, function: Any) -> None:
        code, name = function.__code__, function.__name__
        self._queue.append((name, vars(function).get("__wrapped__", ())))
        if not is_user_file(code.co_filename):
            return
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # It is empty.
                self._queue.append((variable, cell.cell_contents))
        if is_own_file(code.co_filename):  # The globals of installed libraries are not followed.
            names = [each for each in _names_in(code) if not each.startswith("__")]
            self._follow("", function.__globals__, names)
            home = function.__globals__.get("__name__")
            if home != "__main__" and home in sys.modules:  # Those of `__main__` are pickled.
                self._scopes.append((sys.modules[home], names))
            self._follow(f"{name}.", vars(function))
            self._queue.append((f"{name}.__defaults__", function.__defaults__))
            for module in map(function.__globals__.get, names):
                if isinstance(module, ModuleType) and is_own_file(vars(module).get("__file__")):
                    self._follow(f"{module.__name__}.", vars(module), names)
                    self._scopes.append((module, names))

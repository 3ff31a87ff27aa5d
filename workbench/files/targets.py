"""The functions that a saved graph may call. A name is looked up, and never imported."""

import builtins
import functools
import math
import operator
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench import _torch
from workbench.errors import NotTried

_DIALECTS, _DIALECT_MODULE = ("edge", "backend"), "executorch.exir.dialects._ops"
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
_OPERATORS = [
    *(f"__{i}{name}__" for name in _ARITHMETIC.split() for i in ("", "i")),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "not_", "index"),
    *("getitem", "setitem", "is_", "is_not"),
]
_TORCH_MODULES = {
    "torch": torch,
    "torch.nn.functional": torch.nn.functional,
    "torch._C._nn": torch._C._nn,
    **{f"torch.{name}": getattr(torch, name) for name in ("linalg", "fft", "special")},
}
# Tensor methods that are no ATen operators.
_METHODS = {
    *("bfloat16", "bool", "byte", "char", "cpu", "cuda", "double", "float", "half", "int", "long"),
    *("short", "type", "new_tensor", "ndimension", "nelement", "tolist", "__getitem__"),
    *("__setitem__", "dim_order"),
}
ATTRIBUTES = {
    *("T", "mT", "H", "mH", "real", "imag", "data", "shape", "ndim", "dtype", "device", "layout"),
    *("values", "indices"),
}
# Operators that reach outside the process, other than through an argument that names a file.
_OUTSIDE = re.compile(r"debugprims::|prim::|profiler::|aten::(save|from_file|_print)$")


def _stays_inside(overload: _torch.OpOverload) -> bool:
    schema = _torch.schema_of(overload)
    assert schema is not None
    texts = (argument.name for argument in schema.arguments if "str" in str(argument.type))
    return not _OUTSIDE.match(schema.name) and not any(re.search("file|path", t) for t in texts)


def _is_safe(target: Any) -> bool:
    if isinstance(target, _torch.HigherOrderOperator):
        return True
    if isinstance(target, type(torch.ops.aten.add)):
        return all(_stays_inside(getattr(target, name)) for name in target.overloads())
    return isinstance(target, _torch.OpOverload) and _stays_inside(target)


def _is_aten(name: str) -> bool:
    return not name.startswith("__") and _is_safe(getattr(torch.ops.aten, name, None))


def is_safe_method(name: str) -> bool:
    return name in _METHODS or name in _OPERATORS or (hasattr(Tensor, name) and _is_aten(name))


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    """Python's arithmetic, and the functions of torch that compute on tensors."""
    found = {f"operator.{getattr(operator, n).__name__}": getattr(operator, n) for n in _OPERATORS}
    found |= {f"math.{name}": item for name, item in vars(math).items() if callable(item)}
    plain = ("abs", "bool", "float", "int", "len", "max", "min", "round")
    found |= {name: getattr(builtins, name) for name in plain}
    by_module = torch.overrides.get_overridable_functions()
    known = {id(item) for key, items in by_module.items() if key is not Tensor for item in items}
    for prefix, module in _TORCH_MODULES.items():
        for name, item in list(vars(module).items()):
            is_builtin = isinstance(item, type(torch.ones))
            is_listed = id(item) in known and not is_builtin
            is_of_sizes = name.startswith(("sym_", "_sym_", "_check")) and callable(item)
            if is_listed or is_of_sizes or (is_builtin and _is_builtin_safe(prefix, name)):
                found[f"{prefix}.{name}"] = item
    return found | _torch.mode_switches()


def _is_builtin_safe(module: str, name: str) -> bool:
    return module != "torch" or name in ("tensor", "as_tensor") or _is_aten(name)


@functools.cache
def _function_names() -> dict[int, str]:
    return {id(function): name for name, function in reversed(_functions().items())}


def name_of(target: Any) -> str | None:
    """None for what a file cannot name."""
    if isinstance(target, Unavailable | DialectOperator):
        return target.saved_name
    if path := _torch.operator_path(target):
        return "ops:" + ".".join(path)
    if overload := _torch.operator_of(target):
        dialect = type(target).__module__.removeprefix("executorch.exir.dialects.").split(".")[0]
        path = _torch.operator_path(overload) or ()
        return f"{dialect if dialect in _DIALECTS else 'ops'}:{'.'.join(path)}"
    name = _function_names().get(id(target))
    return name and f"python:{name}"


def _walk(root: Any, path: list[str]) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, root)


@functools.cache
def _dialect_operator(dialect: str, overload: _torch.OpOverload) -> "DialectOperator":
    # `op_name` reads the dialect from the class's module.
    return type("DialectOperator", (DialectOperator,), {"__module__": dialect})(dialect, overload)


def look_up(name: str) -> Any:
    """None if this process lacks it, or if a file may not call it."""
    kind, _, rest = name.partition(":")
    if kind == "python":
        return _functions().get(rest)
    path = rest.split(".")
    if len(path) not in (2, 3) or not all(part.isidentifier() for part in path):
        return None
    found = _walk(torch.ops, path)
    if _torch.operator_path(found) != tuple(path) or not _is_safe(found):
        return None
    if kind not in _DIALECTS:
        return found
    if _DIALECT_MODULE not in sys.modules:
        return _dialect_operator(kind, found)
    return _walk(sys.modules[_DIALECT_MODULE].ops, [kind, *path])


def why_not(name: str) -> str:
    """Why `look_up` gave nothing, as the end of a sentence about the function."""
    kind, _, rest = name.partition(":")
    if kind == "python" or _OUTSIDE.match("::".join(rest.split(".")[:2])):
        return "is not among the functions that a file may call"
    return "is not registered in this process: import its module, and load the file again"


class DialectOperator:
    """An operator of ExecuTorch in a process without it. Like the real one, it calls torch's."""

    def __init__(self, dialect: str, overload: _torch.OpOverload) -> None:
        self._op, self.__name__ = overload, str(overload)
        self.saved_name = f"{dialect}:{'.'.join(_torch.operator_path(overload) or ())}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_op":
            raise AttributeError(name)
        return getattr(self._op, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._op(*args, **kwargs)


class Unavailable:
    """A function of a saved graph that cannot be called here. A node with it goes untried."""

    def __init__(self, shown: str, why: str, saved_name: str | None = None) -> None:
        self.why, self.saved_name = why, saved_name
        self.__name__ = re.sub(r"[^\w.]", "_", shown) or "function"

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise NotTried(self.why)

    def __str__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__name__)  # Among a node's arguments, FX writes this as code.

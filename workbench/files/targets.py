"""The functions that a saved graph may call. A name is looked up, and never imported."""

import builtins
import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench import _torch
from workbench.files.trust import Trust
from workbench.graph.dialects import NAMES, DialectNames, if_imported
from workbench.graph.unavailable import Unavailable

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
# Operators that reach outside the process. They do not run, whoever is trusted.
_OUTSIDE = re.compile(r"debugprims::|prim::|profiler::|aten::(save|from_file|_print)$")
_NOT_ALLOWED = "is not among the functions that a file may call"
_HOW = "name its module in `imports` of wb.load, or with --import"


def _stays_inside(overload: _torch.OpOverload) -> bool:
    """Whether an operator touches no file. Even trusted ones may, as torchvision's do."""
    schema = _torch.schema_of(overload)
    assert schema is not None
    texts = (argument.name for argument in schema.arguments if "str" in str(argument.type))
    return not _OUTSIDE.match(schema.name) and not any(re.search("file|path", t) for t in texts)


def _objection(target: Any, trust: Trust) -> str | None:
    """Why an operator, or a packet of overloads, may not run."""
    is_packet = isinstance(target, type(torch.ops.aten.add))
    for each in [getattr(target, name) for name in target.overloads()] if is_packet else [target]:
        is_plain = isinstance(each, _torch.OpOverload) and _stays_inside(each)
        if not (is_plain or isinstance(each, _torch.HigherOrderOperator)):
            return _NOT_ALLOWED
        if not trust.covers(each):
            return f"is not torch's, so a file may run it only if you {_HOW}"
    return None


@functools.cache
def _is_aten(name: str) -> bool:
    return not name.startswith("__") and not _objection(
        getattr(torch.ops.aten, name, None), Trust()
    )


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


def _dialect_with(field: str, name: str) -> DialectNames | None:
    return next((each for each in NAMES.values() if name in getattr(each, field)), None)


def name_of(target: Any) -> str | None:
    """The name under which a file holds a function, or None if it cannot."""
    if isinstance(target, Unavailable | DialectOperator | _Twin):
        return target.saved_name
    if path := _torch.operator_path(target):
        return "ops:" + ".".join(path)
    if overload := _torch.operator_of(target):
        home, path = type(target).__module__ + ".", _torch.operator_path(overload) or ()
        prefixes = (
            prefix
            for each in NAMES.values()
            for prefix in each.prefixes
            if home.startswith(f"{each.wrappers.rpartition('.')[0]}.{prefix}.")
        )
        return f"{next(prefixes, 'ops')}:{'.'.join(path)}"
    own = f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"
    name = own if _dialect_with("functions", own) else _function_names().get(id(target))
    return name and f"python:{name}"


def _walk(root: Any, path: list[str]) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path, root)


@functools.cache
def _dialect_operator(
    dialect: DialectNames, prefix: str, overload: _torch.OpOverload
) -> "DialectOperator":
    # `op_name` reads the dialect from the class's module.
    kind = type("DialectOperator", (DialectOperator,), {"__module__": prefix, "dialect": dialect})
    return kind(prefix, overload)


def look_up(name: str, trust: Trust, shown: str | None = None) -> Any:
    """The function, or an `Unavailable` if this process lacks it or a file may not call it."""
    kind, _, rest = name.partition(":")
    missing, path = functools.partial(Unavailable, shown or rest, saved_name=name), rest.split(".")
    if kind == "python" and (dialect := _dialect_with("functions", rest)):
        return if_imported(rest) or missing(
            f"is {dialect.title}'s: import {dialect.package}, and load the file again"
        )
    if kind == "python":
        return _functions().get(rest) or missing(_NOT_ALLOWED)
    if len(path) not in (2, 3) or not all(part.isidentifier() for part in path):
        return missing(_NOT_ALLOWED)
    found = _walk(torch.ops, path)
    if _torch.operator_path(found) != tuple(path):
        if _dialect_with("twins", path[0]):
            original = look_up(f"ops:aten.{'.'.join(path[1:])}", trust, shown or rest)
            return original if isinstance(original, Unavailable) else _Twin(name, original)
        return missing(f"is not registered in this process: {_HOW}")
    if why := _objection(found, trust):
        return missing(why)
    if (dialect := _dialect_with("prefixes", kind)) is None:
        return found
    if (wrappers := if_imported(f"{dialect.wrappers}.ops")) is None:
        return _dialect_operator(dialect, kind, found)
    found = _walk(wrappers, [kind, *path])
    return found or missing(f"is not registered with {dialect.title} in this process: {_HOW}")


class _Twin:
    """An ATen operator under the name that a dialect gave it, to keep it from being decomposed."""

    def __init__(self, saved_name: str, operator: Callable[..., Any]) -> None:
        self.saved_name, self.__name__ = saved_name, saved_name.partition(":")[2]
        self._operator = operator

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._operator(*args, **kwargs)


class DialectOperator:
    """An operator of a dialect in a process without it. Like the real one, it calls torch's."""

    dialect: DialectNames

    def __init__(self, prefix: str, overload: _torch.OpOverload) -> None:
        self._op, self.__name__ = overload, str(overload)
        self.saved_name = f"{prefix}:{'.'.join(_torch.operator_path(overload) or ())}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_op":
            raise AttributeError(name)
        return getattr(self._op, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._op(*args, **kwargs)

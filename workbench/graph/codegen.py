"""Putting off the generation of a graph's Python code until something needs it.

Stages are interpreted, and most passes end in a `recompile` whose result nothing reads. On
BERT-base that would be the largest cost after the kernels.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from workbench import _torch

_LITERALS = (
    Node, type(None), bool, int, float, str,
    torch.dtype, torch.device, torch.layout, torch.memory_format,
)  # fmt: skip


class _Deferred:
    """A descriptor that generates `forward` when it is read. Each GraphModule has its own class."""

    def __init__(self, module: GraphModule, source: GraphModule | None, recompile: Any) -> None:
        self.module, self.source, self.recompile = module, source, recompile

    def __get__(self, instance: object, owner: type) -> Any:
        generate(self.module)
        return (owner if instance is None else instance).forward  # type: ignore[attr-defined]


def _deferred(module: GraphModule) -> _Deferred | None:
    found = vars(type(module)).get("forward")
    return found if isinstance(found, _Deferred) else None


def generate(module: GraphModule) -> None:
    if deferred := _deferred(module):
        if deferred.source is None:
            deferred.recompile(module)
        else:
            generate(deferred.source)
            _torch.take_code(module, deferred.source)


def _after_generating(name: str) -> Any:
    def method(module: GraphModule, *args: Any) -> Any:
        generate(module)
        found = getattr(super(type(module), module), name)
        return found(*args) if callable(found) else found

    return property(method) if name == "code" else method


_READERS = {name: _after_generating(name) for name in ("code", "__str__", "__reduce__")}


def defer(
    module: GraphModule, source: GraphModule | None = None, recompile: Any = GraphModule.recompile
) -> None:
    """The code will be that of the module's own graph, or else that of `source`."""
    for name, member in {"forward": _Deferred(module, source, recompile), **_READERS}.items():
        setattr(type(module), name, member)


def copy_code(module: GraphModule, original: GraphModule) -> None:
    if deferred := _deferred(original):
        defer(module, deferred.source or original)
    else:
        _torch.take_code(module, original)


class _Code:
    """What a deferred `recompile` returns."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name not in _torch.PythonCode.__dataclass_fields__:
            raise AttributeError(name)
        return getattr(GraphModule.recompile(self._module), name)


def _recompile_later(module: GraphModule) -> _Code:
    defer(module)
    return _Code(module)


def defer_recompiles(module: GraphModule) -> None:
    if type(module).recompile is GraphModule.recompile:
        type(module).recompile = _recompile_later  # type: ignore[assignment,method-assign]


def is_code(value: object) -> bool:
    return isinstance(value, (_Code, _torch.PythonCode))


def surely_generates(module: GraphModule) -> bool:
    """Whether a graph holds nothing that FX might be unable to write as Python."""
    inputs = [node.target for node in module.graph.find_nodes(op="placeholder")]
    return (
        type(module).recompile is GraphModule.recompile
        and len(set(inputs)) == len(inputs)
        and all(map(_is_ordinary, module.graph.nodes))
    )


def _is_ordinary(node: Node) -> bool:
    if node.op == "call_function":
        known = node.target is operator.getitem or _torch.operator_of(node.target) is not None
    else:
        known = node.op in ("placeholder", "get_attr", "output") and isinstance(node.target, str)
    return known and _is_literal(node.args) and _is_literal(tuple(node.kwargs.values()))


def _is_literal(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(map(_is_literal, value))
    return type(value) in _LITERALS

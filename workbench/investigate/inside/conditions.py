"""The values that a test of a pass has just seen."""

import ast
import functools
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

from torch import Tensor
from torch.fx import Node

from workbench import _torch
from workbench.errors import raise_if_ours
from workbench.graph.program import CALLS, op_name
from workbench.tensors.values import show_value

# An operand is evaluated once more, so it may call only what is known to change nothing.
_PURE = frozenset(
    "len type list tuple set sorted abs min max getattr hasattr isinstance range "  # noqa: SIM905
    "dim size stride numel get is_contiguous dim_order storage_offset keys values "
    "output_node item element_size".split()
)
_PLAIN = (
    *(ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Slice, ast.Tuple, ast.List),
    *(ast.UnaryOp, ast.BinOp, ast.operator, ast.unaryop, ast.expr_context, ast.keyword),
)
_SCOPES = (ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)
_LONGEST = 100


def operands(condition: ast.expr, frame: FrameType) -> dict[str, Any]:
    """By their source, the values of the largest parts that are safe to evaluate again."""
    values = evaluated(list(_parts(condition, is_whole=True)), frame)
    return {ast.unparse(part): value for part, value in values.items()}


def evaluated(parts: Iterable[ast.expr], frame: FrameType) -> dict[ast.expr, Any]:
    """The values of those parts that are safe to evaluate again."""
    scope, found = {**frame.f_globals, **frame.f_locals}, {}
    for part in filter(_compiled, parts):
        try:
            found[part] = eval(_compiled(part) or "", scope)
        except Exception as error:  # The test never got this far, or the name is private.
            raise_if_ours(error)
    return found


@functools.lru_cache(4096)
def _compiled(part: ast.expr) -> CodeType | None:
    return compile(ast.Expression(part), "", "eval") if _is_pure(part) else None


def _parts(node: ast.AST, is_whole: bool = False) -> Iterator[ast.expr]:
    if not isinstance(node, ast.expr) or isinstance(node, (*_SCOPES, ast.Constant)):
        return
    if isinstance(node, ast.NamedExpr):
        yield ast.copy_location(ast.Name(node.target.id, ast.Load()), node)
        return
    if _is_pure(node) and not (is_whole and isinstance(node, ast.Call)):
        if any(isinstance(inner, ast.Name) for inner in ast.walk(node)):
            yield node
        return
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Call):
        children = [
            *([node.func.value] if isinstance(node.func, ast.Attribute) else ()),
            *node.args,
        ]
    for child in children:
        yield from _parts(child)


def _is_pure(node: ast.expr) -> bool:
    def is_pure_call(call: ast.AST) -> bool:
        function = getattr(call, "func", None)
        return getattr(function, "id", getattr(function, "attr", None)) in _PURE

    return all(isinstance(inner, _PLAIN) or is_pure_call(inner) for inner in ast.walk(node))


def show_operands(values: dict[str, Any]) -> dict[str, str]:
    """Less those that say no more than their source does, such as an operator or a class."""
    shown = {}
    for source, value in values.items():
        text = show(value)
        is_name = isinstance(value, (type, ModuleType)) or source == "self"
        is_literal = _torch.operator_path(_torch.operator_of(value) or value) is not None and (
            source.endswith(text.split(".", 1)[-1]) and "target" not in source
        )
        if not (is_name or is_literal or source == text):
            shown[source] = text if len(text) <= _LONGEST else text[: _LONGEST - 1] + "…"
    return shown


def show(value: Any) -> str:
    if isinstance(value, Node):
        return f"`{value.name}` ({op_name(value) if value.op in CALLS else value.op})"
    if isinstance(value, Tensor):
        return show_value(value)
    if operator := _torch.operator_of(value):
        return str(operator)
    if isinstance(value, dict) and all(item is None for item in value.values()):
        value = list(value)  # As a node's users are kept.
    if isinstance(value, dict):
        return "{" + ", ".join(f"{show(k)}: {show(v)}" for k, v in list(value.items())[:8]) + "}"
    if isinstance(value, (list, tuple, set, frozenset)):
        return "[" + ", ".join(map(show, list(value)[:12])) + "]"
    return str(value) if _torch.operator_path(value) else repr(value)

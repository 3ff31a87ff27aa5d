"""A few words for writing short passes, so that a puzzle is about its conditions."""

import operator
from collections.abc import Callable
from typing import Any, cast

from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.node import Argument
from typing_extensions import TypeAliasType

from workbench import _torch

# A node, number, list or dtype: only the operator's schema says which.
SchemaValue = TypeAliasType("SchemaValue", Any)


def calls(gm: GraphModule, *ops: Callable[..., object]) -> list[Node]:
    """The calls of some overloads, such as `aten.add.Tensor`, or of all of `aten.add`."""
    return [node for node in gm.graph.nodes if is_call(node, *ops)]


def is_call(value: object, *ops: Callable[..., object]) -> bool:
    """Whether a value, which may be any argument, is a call of one of these operators."""
    if not isinstance(value, Node):
        return False
    return value.target in ops or getattr(value.target, "overloadpacket", None) in ops


def val(node: Argument) -> Tensor:
    """A tensor without data that has the shape, dtype and strides of a node's result."""
    return cast(Node, node).meta["val"]


def alike(a: Node, b: Node) -> bool:
    """Whether two results have the same shape, dtype and strides."""
    x, y = val(a), val(b)
    return (x.shape, x.dtype, x.stride()) == (y.shape, y.dtype, y.stride())


def arguments(node: Node) -> dict[str, SchemaValue]:
    """All of a call's arguments by name, with the defaults of those that it leaves out."""
    declared = _torch.schema_of(node.target).arguments  # type: ignore[union-attr]
    defaults = {argument.name: _torch.default_of(argument) for argument in declared}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def escapes(node: Node) -> bool:
    """Whether the graph returns a node's result, or a view of it."""
    return any(user.op == "output" or (_is_view(user) and escapes(user)) for user in node.users)


def _is_view(node: Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return getattr(getattr(source, "target", None), "is_view", False)


def emit(before: Node, op: Callable[..., object], *args: Argument, **kwargs: Argument) -> Node:
    """A new call in front of a node, with its `meta["val"]`."""
    values: Any = map_arg((args, kwargs), val)
    result = op(*values[0], **values[1])
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    node.meta["val"] = result
    return node


def replace(old: Node, new: Node) -> None:
    """Hand a node's readers to another node, and erase it."""
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)

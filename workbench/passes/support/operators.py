"""Reading a call: its operator, its arguments by name, and the graphs that it runs."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node

aten = torch.ops.aten

RESHAPES = frozenset([aten.view.default, aten._unsafe_view.default, aten.reshape.default])

# Their bodies mean what they would mean alone. That of an autocast block, for one, does not.
_CONTROL_FLOW = frozenset(["cond", "while_loop", "map_impl", "scan", "wrap_with_set_grad_enabled"])


def operator_of(node: Node) -> OpOverload | None:
    """The operator that a node calls. ExecuTorch's edge operators wrap one."""
    if node.op != "call_function":
        return None
    for candidate in (node.target, getattr(node.target, "_op", None)):
        if isinstance(candidate, OpOverload):
            return candidate
    return None


def aten_name(node: Node) -> str:
    """`add` for any overload of aten.add, and nothing for a call of something else."""
    op = operator_of(node)
    return op.overloadpacket.__name__ if op and op.namespace == "aten" else ""


def is_metadata_check(node: Node) -> bool:
    """Whether a node is the assertion that export puts ahead of a cast."""
    return aten_name(node) == "_assert_tensor_metadata"


def has_tag(node: Node, tag: torch.Tag) -> bool:
    op = operator_of(node)
    return op is not None and tag in op.tags


@functools.cache
def _defaults(op: OpOverload) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def arguments(node: Node) -> dict[str, Any]:
    """Every argument of an operator by its name in the schema, with defaults filled in."""
    op = operator_of(node)
    defaults = _defaults(op) if op else {}
    return {**defaults, **dict(zip(defaults, node.args, strict=False)), **node.kwargs}


def first_input(node: Node) -> Node:
    return node.args[0] if node.args else next(iter(arguments(node).values()))  # type: ignore[return-value]


def nodes_in(argument: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.map_arg(argument, found.append)
    return found


def attribute(node: Node) -> Any:
    """What a `get_attr` or `call_module` node names."""
    return functools.reduce(getattr, str(node.target).split("."), node.graph.owning_module)


def bodies(node: Node) -> list[GraphModule]:
    """The graphs that a `cond`, loop or grad-mode block runs."""
    if not isinstance(node.target, HigherOrderOperator) or node.target.name() not in _CONTROL_FLOW:
        return []
    named = [attribute(source) for source in node.all_input_nodes if source.op == "get_attr"]
    return [module for module in named if isinstance(module, GraphModule)]


def graphs(gm: GraphModule) -> Iterator[Graph]:
    """A module's graph, after the bodies of its control flow."""
    for body in dict.fromkeys(body for node in gm.graph.nodes for body in bodies(node)):
        yield from graphs(body)
    yield gm.graph


def calls(graph: Graph, *targets: Any) -> list[Node]:
    """The calls of these operators, in execution order."""
    return sorted(n for op in targets for n in graph.find_nodes(op="call_function", target=op))

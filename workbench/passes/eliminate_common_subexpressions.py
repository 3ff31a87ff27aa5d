"""sin(x) + sin(x)  ->  y = sin(x); y + y"""

from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from workbench.passes.support.editing import finish
from workbench.passes.support.effects import Memory, is_pure, is_uninitialised
from workbench.passes.support.operators import arguments, bodies, graphs, operator_of

_MODE_SWITCHES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast")
_LITERALS = (
    *(bool, int, float, complex, str, type(None)),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def eliminate_common_subexpressions(gm: GraphModule) -> GraphModule:
    """Compute equal pure calls once, unless a write or the caller could tell them apart."""
    for graph in graphs(gm):
        memory = Memory(graph)
        latest: dict[Hashable, Node] = {}
        for node in list(graph.nodes):
            if getattr(node.target, "__name__", None) in _MODE_SWITCHES:
                latest.clear()
            if not _is_repeatable(node):
                continue
            key = _key_of(node)
            if key in latest and _can_share(latest[key], node, memory):
                node.replace_all_uses_with(latest[key])
                graph.erase_node(node)
            else:
                latest[key] = node
    return finish(gm)


def _is_repeatable(node: Node) -> bool:
    # Later metadata is written in terms of the symbol that a data-dependent size binds.
    if node.meta.get("unbacked_bindings") or bodies(node):
        return False
    return node.op == "get_attr" or (is_pure(node) and not is_uninitialised(node))


def _key_of(node: Node) -> Hashable:
    given = arguments(node) if operator_of(node) else {"": node.args, **node.kwargs}
    return node.op, node.target, tuple((name, _key(given[name])) for name in sorted(given))


def _key(argument: Any) -> Hashable:
    if isinstance(argument, (list, tuple)):
        return tuple(map(_key, argument))
    if isinstance(argument, _LITERALS):
        return repr(argument)  # 1, 1.0 and True are equal to Python, and so are 0.0 and -0.0.
    return id(argument)


def _can_share(first: Node, second: Node, memory: Memory) -> bool:
    if first.op == "get_attr":
        return True
    if memory.is_written(first, after=first) or memory.is_written(second, after=second):
        return False
    for source in second.all_input_nodes:
        if any(writer < second for writer in memory.writers(source, after=first)):
            return False
    return not (memory.is_returned(first) and memory.is_returned(second))

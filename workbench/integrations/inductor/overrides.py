"""Running the nodes that Inductor's lowering patterns leave, by way of those that they replace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from workbench.execution.placement import Placement
from workbench.graph.program import Program
from workbench.tensors.values import leaves


def as_it_runs(program: Program) -> GraphModule:
    """The module with its overrides in place, for a plain call. No tensor is moved."""
    anywhere = torch.device("cpu")
    return Placement(anywhere, anywhere).program(program).module


def replaced_nodes(match: Any) -> GraphModule | None:
    """What a match computes from its arguments. None if it reads a node that is not among them."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for index, argument in enumerate(_flat(match.args, match.kwargs)):
        placeholder = graph.placeholder(f"argument_{index}")
        if isinstance(argument, Node):
            copies.setdefault(argument, placeholder)
    for node in sorted(set(match.nodes) - copies.keys()):
        if node.op != "call_function" or not copies.keys() >= set(node.all_input_nodes):
            return None
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[match.nodes[-1]])
    return GraphModule(torch.nn.Module(), graph)


def _flat(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return leaves([list(args), [kwargs[key] for key in sorted(kwargs)]])


def stand_in(handler: Callable[..., Any], replaced: GraphModule) -> Callable[..., Any]:
    """Runs the replaced nodes on tensors, and is still the handler when Inductor lowers it."""

    def call(*args: Any, **kwargs: Any) -> Any:
        flat = _flat(args, kwargs)
        on_tensors = any(isinstance(value, Tensor) for value in flat)
        return replaced(*flat) if on_tensors else handler(*args, **kwargs)

    call.__name__ = call.__qualname__ = getattr(handler, "__name__", "lowering")
    vars(call).update(_inductor_lowering_function=True, replaced_nodes=replaced)
    return call


def returning_its_list(_: str, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run an in-place `_foreach_` operator and return its list, which Inductor's graphs read."""
    op(*args, **kwargs)
    return list(args[0])

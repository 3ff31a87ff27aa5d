"""How Inductor's own nodes run eagerly, and which of them cannot."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from workbench.graph.overrides import Override, add_rule
from workbench.tensors.values import leaves

_OWN_GENERATOR = ("prims.inductor_random", "prims.inductor_randint")


def _unpacked_linear(x: Tensor, _packed: Tensor, weight: Tensor, bias: Any, _rows: int) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


def _override_of(node: Node) -> Override | None:
    if is_lowering_function(node.target) and not is_stand_in(node.target):
        return Override("it works on Inductor's own representation, not on tensors")
    name = str(getattr(node.target, "overloadpacket", node.target))
    if name in _OWN_GENERATOR:
        return Override("it draws from Inductor's own generator, unless fallback_random is on")
    if name == "mkl._mkl_linear":  # Its kernel crashes on a copy of the packed weight.
        return Override("linear with the unpacked weight", _unpacked_linear)
    return None


add_rule(_override_of)


def is_lowering_function(target: Any) -> bool:
    return hasattr(target, "_inductor_lowering_function")


def is_stand_in(target: Any) -> bool:
    return hasattr(target, "replaced_nodes")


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

"""Dynamo's graphs that cannot be run a node at a time."""

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from workbench import _torch
from workbench.graph.program import Program
from workbench.graph.snapshot import snapshot
from workbench.integrations.inductor.overrides import as_it_runs
from workbench.tensors.values import leaves, map_tensors

# Between these calls, tensors are wrappers or carry autograd's state, and cannot be copied.
_TRANSFORMS = re.compile(r"_increment_nesting$|^_enter_dual_level$|^grad$")


def has_transforms(module: GraphModule) -> bool:
    """Whether a graph holds `vmap`, `grad`, `jvp` or the like."""
    calls = (node for node in module.graph.nodes if node.op == "call_function")
    return any(_TRANSFORMS.search(getattr(node.target, "__name__", "")) for node in calls)


def as_one_node(program: Program, grad: bool, needs_grad: Sequence[bool]) -> Program:
    """A graph whose only call runs all of another, with autograd as the real call had it."""
    module = as_it_runs(program)

    def traced_graph(_: GraphModule, *values: Any) -> Any:
        given = [
            value.detach().requires_grad_() if needs and isinstance(value, Tensor) else value
            for value, needs in zip(values, needs_grad, strict=True)
        ]
        with _torch.transforms_unwound(), torch.set_grad_enabled(grad):
            return map_tensors(Tensor.detach, module.forward(*given))

    graph = Graph()
    inputs = list(map(graph.placeholder, program.placeholders))
    # The body is there for findings and views to name its nodes. It is never run by itself.
    call = graph.call_function(traced_graph, (graph.create_node("get_attr", "body"), *inputs))
    results = []
    for index, old in enumerate(leaves(program.nodes[program.output or ""].args)):
        results.append(graph.call_function(operator.getitem, (call, index)))
        results[-1].meta = dict(old.meta) if isinstance(old, Node) else {}
    graph.output(tuple(results))
    return snapshot(GraphModule({"body": program.module}, graph), lambda tensor: tensor)

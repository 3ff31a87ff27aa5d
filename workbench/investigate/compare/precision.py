"""Holding a model against its copy in another precision, such as `model.half()`."""

import operator
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from workbench import _torch
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario
from workbench.graph import codegen
from workbench.graph.modules import copy_module
from workbench.graph.program import Program
from workbench.results.finding import Finding
from workbench.tensors.values import dtype_name

aten = torch.ops.aten

_MIN_SNR, _OF_WIDER_TYPES = {torch.float16: 40.0, torch.bfloat16: 20.0}, 80.0


def precision_bound(a: Program, b: Program) -> float | None:
    """The decibels to expect of two models whose weights differ in precision, and else None."""
    shared = sorted(a.tensors.keys() & b.tensors.keys())
    pairs = _other_floats(map(a.tensors.get, shared), map(b.tensors.get, shared)).values()
    return min((_MIN_SNR.get(d, _OF_WIDER_TYPES) for pair in pairs for d in pair), default=None)


def _other_floats(ours: Iterable[Any], theirs: Iterable[Any]) -> dict[int, tuple[Any, Any]]:
    """By position, the dtypes of the floating-point tensors that differ in theirs."""
    return {
        position: (a.dtype, b.dtype)
        for position, (a, b) in enumerate(zip(ours, theirs, strict=False))
        if isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype != b.dtype
        if a.is_floating_point() and b.is_floating_point()
    }


def recast(
    first: Program, second: Program, scenario: Scenario, takes: list[Any]
) -> tuple[Program, tuple[Finding, ...]]:
    """The second, taking and returning the dtypes of the first, and a warning if it did not.

    `takes` is the second's own example.
    """
    inputs = _other_floats(scenario.inputs.values, takes)
    module = copy_module(second.module, lambda tensor: tensor)
    graph, runner = module.graph, Runner(scenario)
    placeholders = graph.find_nodes(op="placeholder")
    for position, (_, own) in inputs.items():
        given = placeholders[position]
        with graph.inserting_after(placeholders[-1]):
            cast = graph.call_function(aten._to_copy.default, (given,), {"dtype": own})
        given.replace_all_uses_with(cast, partial(operator.is_not, cast))

    runs = runner.run(first), runner.run(Program(module))
    output, returned = graph.output_node(), [list(run.outputs.values()) for run in runs]
    flat, spec = _torch.pytree.tree_flatten(output.args[0])
    outputs = _other_floats(*([result.value for result in each] for each in returned))
    outputs = outputs if all(len(each) == len(flat) for each in returned) else {}
    casts: dict[Node, Node] = {}
    with graph.inserting_before(output):
        for position in inputs:  # The caller sees a write to an input.
            [cast] = (given := placeholders[position]).users
            if any(cast.name in step.wrote for step in runs[1].steps.values()):
                graph.call_function(aten.copy_.default, (given, cast))
        for position, (wanted, _) in outputs.items():
            if (node := flat[position]) not in casts:
                casts[node] = graph.call_function(aten._to_copy.default, (node,), {"dtype": wanted})
            flat[position] = casts[node]
    output.args = (_torch.pytree.tree_unflatten(flat, spec),)
    codegen.defer(module)
    program = Program(module)
    program.places.update(second.places)
    program.places.update({cast.name: second.place(node.name) for node, cast in casts.items()})
    lines = [
        f"{returned[1][position].label} has dtype {dtype_name(own)}; it was {dtype_name(wanted)}\n"
        "the weights differ in precision too, so it is cast and its numbers are compared"
        for position, (wanted, own) in outputs.items()
    ]
    return program, tuple(Finding("dtype", line, "warning") for line in lines[:1])

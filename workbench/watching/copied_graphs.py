"""Recognising a graph that was copied, saved or rebuilt where no hook saw it."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from workbench.graph.modules import named_tensors
from workbench.graph.program import CALLS, call_of
from workbench.recording.hooks.copies import has_own_data
from workbench.tensors.comparison import equal
from workbench.watching.export_history import ExportHistory


def calls_of(graph: Graph) -> Hashable:
    """A key that is equal for a graph and its copies. It leaves out names, which may change."""
    position = {node.name: index for index, node in enumerate(graph.nodes)}
    calls = ((node, call_of(node)) for node in graph.nodes if node.op != "placeholder")
    return tuple(
        (node.op, str(node.target), call.literals, tuple(map(position.get, call.inputs)))
        for node, call in calls
    )


def has_weights_of(subject: GraphModule | ExportedProgram, recorded: GraphModule) -> bool:
    """Whether it holds each weight of a recorded graph, with the same values."""
    own: dict[str, Any] = (
        {**subject.constants, **subject.state_dict}
        if isinstance(subject, ExportedProgram)
        else named_tensors(subject)
    )
    return all(
        isinstance(own.get(path), Tensor) and has_own_data(own[path]) and equal(own[path], tensor)
        for path, tensor in named_tensors(recorded).items()
    )


def takes(module: GraphModule, values: Sequence[Any], at_end: bool = False) -> bool:
    """Whether these inputs have the types and fixed sizes that a graph was traced for.

    With `at_end`, weights may come ahead of them.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    inputs = inputs[max(len(inputs) - len(values), 0) :] if at_end else inputs
    return len(inputs) == len(values) and all(
        _is_like(value, node.meta.get("val")) for node, value in zip(inputs, values, strict=True)
    )


def _is_like(value: Any, claimed: Any) -> bool:
    if not isinstance(claimed, Tensor):
        return True
    if not isinstance(value, Tensor) or value.dtype != claimed.dtype or value.ndim != claimed.ndim:
        return False
    sizes = () if value.is_nested else zip(claimed.shape, value.shape, strict=True)
    return all(size == real for size, real in sizes if isinstance(size, int))


def origin_of(module: GraphModule, histories: Sequence[ExportHistory]) -> ExportHistory | None:
    """The latest history with lines of the same model, and with real inputs that a graph takes."""
    lines = _source_lines(module)
    for history in reversed(histories):
        values, last = history.example.values, history.recorder.last.module
        if values is not None and takes(module, values) and lines & _source_lines(last):
            return history
    return None


def _source_lines(module: GraphModule) -> set[str]:
    calls = (node for node in module.graph.nodes if node.op in CALLS)
    return set(filter(None, (node.meta.get("stack_trace") for node in calls)))

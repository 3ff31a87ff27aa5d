"""Partitions: which graph one was cut from, and the values that its inputs had there."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from workbench.engine.pipeline import Pipeline
from workbench.graph.program import Program, call_of
from workbench.graph.run import Run
from workbench.recording.hooks.recorder import RecordedPass
from workbench.watching.export_history import ExportHistory


def cut_from_one_of(partition: ExportHistory, graphs: Sequence[ExportHistory]) -> None:
    """Set a partition's parent: the graph that shares most names and metadata with it."""

    def likeness(parent: ExportHistory) -> int:
        nodes = {node.name: node for node in parent.recorder.last.module.graph.nodes}
        return sum(
            1 + (str(nodes[node.name].meta.get("val")) == str(node.meta.get("val")))
            for node in partition.recorder.last.module.graph.nodes
            if node.name in nodes and nodes[node.name].target == node.target
        )

    parent = partition.parent = max(graphs, key=likeness)
    partition.cut_from, partition.invocation = parent.recorder.last, parent.invocation


def inputs_of_partition(partition: ExportHistory, parent: Pipeline) -> tuple[Any, ...] | None:
    """The values of a partition's inputs: what the first reader of each got in the parent."""
    assert partition.parent is not None
    frames = partition.parent.recorder.frames
    later = frames[frames.index(partition.cut_from) + 1 :]  # type: ignore[arg-type]
    is_later = [isinstance(each, RecordedPass) and each.frame in later for each in parent.sources]
    # Source `i` turns stage `i` into the next, so this is the stage that the cut was made in.
    stage = parent.judged[is_later.index(True) if any(is_later) else len(is_later)]
    if stage.run is None:
        return None
    inputs = partition.recorder.frames[0].module.graph.find_nodes(op="placeholder")
    for prefix, body in stage.program.walk():
        values = [_value(node, prefix, body, stage.run) for node in inputs]
        if all(values):
            return tuple(value for (value,) in values)
    return None


def _value(placeholder: Node, prefix: str, body: Program, run: Run) -> list[Any]:
    for user in placeholder.users:
        twin, step = body.nodes.get(user.name), run.find(prefix + user.name)
        if twin is not None and twin.target == user.target and step is not None:
            pairs = zip(call_of(user).inputs, body.calls[user.name].inputs, strict=False)
            source = next((old for new, old in pairs if new == placeholder.name), None)
            if source in step.inputs:
                return [step.inputs[source]]
    step = run.find(prefix + placeholder.name)
    return [step.value] if step is not None and step.has_value else []

"""The inputs of a delegate's partition, from the run of the graph that it was cut from."""

from typing import Any

from torch.fx import GraphModule, Node

from workbench.engine.pipeline import Pipeline
from workbench.graph.program import Program, call_of
from workbench.graph.run import Run
from workbench.recording.hooks.recorder import Frame, RecordedPass


def inputs_of_partition(
    partition: GraphModule, cut_from: Frame, parent: Pipeline
) -> tuple[Any, ...] | None:
    """Its calls keep their names, so each input is what its first reader got in the parent."""
    frames = [None, *(s.frame if isinstance(s, RecordedPass) else None for s in parent.sources)]
    names = [stage.name.partition("#")[0] for stage in parent.judged]
    start = frames.index(cut_from) if cut_from in frames else 0
    cut = names.index("to_backend", start) if "to_backend" in names[start:] else len(names)
    stage = parent.judged[cut - 1]
    if stage.run is None:
        return None
    for prefix, body in stage.program.walk():
        inputs = partition.graph.find_nodes(op="placeholder")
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

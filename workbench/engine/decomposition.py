"""The stage `decompose`, which goes around the operators that torch's own table breaks."""

from typing import Any

import torch

from workbench import _torch
from workbench.engine.pipeline import Pipeline
from workbench.errors import called_by_foreign_code, raise_if_ours
from workbench.execution.calls import bound_call
from workbench.graph.minimise import minimise
from workbench.recording.capture.export import quiet
from workbench.recording.passes.decompose import Decomposition
from workbench.results.finding import Finding
from workbench.tensors.storage import Copier
from workbench.tensors.values import aspect, map_tensors


def decomposed(traced: Pipeline, decomposition: Decomposition) -> Pipeline:
    """The pipeline with the stage added, keeping whole the operators that torch's table breaks.

    Wrong values stay an error, as do the faults of a user's table.
    """
    plain = traced.then(decomposition, decomposition.name)
    errors = _errors(plain)
    if decomposition.table is not None or not errors or not all(map(_is_avoidable, errors)):
        return plain
    sound: list[Pipeline] = []

    def is_enough(operators: tuple[Any, ...]) -> bool:
        source = decomposition.keeping(operators, errors[0])
        trial = traced.up_to(0).then(source, source.name)
        if not operators or any(map(_is_avoidable, _errors(trial))):
            return False
        sound[:] = [trial]
        return True

    table = torch.export.default_decompositions()
    bodies = (body for _, body in traced.steps[0].program.walk())
    targets = (node.target for body in bodies for node in body.nodes.values())
    known = [t for t in dict.fromkeys(targets) if isinstance(t, _torch.OpOverload) and t in table]
    for operators in filter(None, (_suspects(traced, table), tuple(known))):
        if is_enough(operators):
            minimise(operators, lambda kept: bool(kept) and is_enough(kept))
            return sound[0]
    return plain


def _errors(pipeline: Pipeline) -> list[Finding]:
    return [finding for finding in pipeline.stages[-1].own_findings if finding.severity == "error"]


def _is_avoidable(finding: Finding) -> bool:
    is_fatal = finding.raised is not None and finding.raised.is_fatal
    return finding.kind in ("pass_raised", "crash", "layout") and not is_fatal


class _Decomposing(_torch.TorchDispatchMode):
    """A mode that runs the decomposition of each operator that has one."""

    def __init__(self, table: Any) -> None:
        super().__init__()
        self._table = table

    @called_by_foreign_code
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._table:
            with self:
                result = self._table[func](*args, **kwargs or {})
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs or {})


def _suspects(traced: Pipeline, table: Any) -> tuple[Any, ...]:
    """The operators whose decomposition, on the real inputs, raises or gives other strides."""
    stage, found, tried = traced.judged[0], dict[Any, None](), set[Any]()
    for name, step in stage.run.steps.items() if stage.run else ():
        node, given = stage.program.nodes[name], list(step.inputs.values())
        form = node.target, aspect(given, "shape"), aspect(given, "layout")
        if not isinstance(node.target, _torch.OpOverload) or form in tried or not step.has_value:
            continue
        tried.add(form)
        if node.target not in table or node.target in found:
            continue
        call = bound_call(node, map_tensors(Copier(), step.inputs).__getitem__)
        try:
            with traced.scenario.entered(), quiet(), _Decomposing(table):
                value = call()
        except Exception as error:  # Torch's. A trial then tells whether it matters.
            raise_if_ours(error)
            value = None
        if aspect(value, "layout") != aspect(step.value, "layout"):
            found[node.target] = None
    return tuple(found)

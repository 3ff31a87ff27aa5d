"""`compare`: two programs that share no history, judged as if a pass had made one of the other."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.export import ExportedProgram

from workbench.api.annotations import Args, Device, Kwargs, Model
from workbench.api.entry import trace
from workbench.api.loading import load
from workbench.api.objects.lowering import Lowering
from workbench.api.objects.recording import Recording
from workbench.api.objects.stage import Stage
from workbench.api.objects.transfer import in_this_process
from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.execution.conditions import working_conditions
from workbench.execution.placement import resolve_device
from workbench.graph.inputs import Inputs, call_arguments, placeholder_values
from workbench.investigate.compare.lowerings import LoweredGraph, graphs_of, judged_to_the_end
from workbench.investigate.compare.programs import Subject, judged, obstacle
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.paths import as_path
from workbench.recording.capture.source import resolve_arguments, resolve_model
from workbench.results.reasons import Reason
from workbench.tensors.comparison import Tolerance
from workbench.tensors.values import map_tensors, tensors_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def compare(
    a: Model | Stage | Lowering | Recording,
    b: Model | Stage | Lowering | Recording,
    args: Args | None = None,
    *,
    kwargs: Kwargs | None = None,
    device: Device | None = None,
    tolerance: float | tuple[float, float] | None = None,
    imports: Sequence[str | ModuleType] = (),
) -> Lowering:
    """Run two programs on the same inputs, and name the first node at which they diverge.

    The result has a stage for each. Of two lowerings or recordings, these are the last graphs,
    or if those diverge, the graphs after the pass at which they begin to. If the weights
    differ in precision, as for `model.half()`, inputs and outputs are cast and `b` is lossy.

    Args:
        a: Whatever `debug` takes as a model, a Stage, a Lowering, a Recording or a .wb path.
        b: Likewise. It is held against `a`.
        args: A tuple of inputs or one tensor. By default those that `a`, or else `b`, carries,
            and every call that a lowering has saved.
        kwargs: Keyword inputs.
        device: As in `debug`.
        tolerance: As in `debug`.
        imports: As in `load`, for a .wb path.
    """
    bound, names = Tolerance.parse(tolerance), _names(a, b)
    sides = list(zip((_opened(a, imports), _opened(b, imports)), names, strict=True))
    gaps = [gap for side in sides for gap in _unfinished(*side)]
    is_default = args is None and kwargs is None

    def adjusted(
        first: Subject, second: Subject, is_traced: bool = False
    ) -> tuple[Subject, Subject]:
        scenario = first.scenario
        if not is_default:
            inputs = (
                scenario.inputs if is_traced else _inputs(first, _arguments([first], args, kwargs))
            )
            scenario = replace(scenario, calls=(inputs,), is_example=False)
            first, second = replace(first, calls=()), replace(second, calls=())
        if device is not None:
            target = resolve_device(device, scenario.home)
            scenario = replace(scenario, device=target, device_is_asked_for=True)
        return replace(first, scenario=scenario), second

    with working_conditions():
        if all(isinstance(each, Lowering | Recording) for each, _ in sides):
            ours, theirs = (_graphs(*side) for side in sides)
            pipeline = judged_to_the_end(ours, theirs, gaps, adjusted, bound)
        else:
            given = [_of_stage(each, name) or resolve_model(each) for each, name in sides]
            arguments = _arguments(given, args, kwargs)
            first, second = (
                _traced(each, name, (is_default and _carried(each)) or arguments, device)
                for each, name in zip(given, names, strict=True)
            )
            second = replace(second, unchecked=(*second.unchecked, *gaps))
            first, second = adjusted(first, second, not isinstance(given[0], Subject))
            if refusal := obstacle(first, second):
                raise WorkbenchError(*refusal)
            pipeline = judged(first, second, bound)
        return Lowering(CheckedPipeline(pipeline).completed(), [], None)


def _names(a: Any, b: Any) -> tuple[str, str]:
    """The names of the two stages: those of files, their paths if need be, or `a` and `b`."""
    if all(isinstance(each, str | os.PathLike) for each in (a, b)):
        for names in ((Path(a).name, Path(b).name), (os.fspath(a), os.fspath(b))):
            if names[0] != names[1] and "trace" not in names:
                return names
    return "a", "b"


def _opened(source: Any, imports: Sequence[str | ModuleType]) -> Any:
    if isinstance(source, str | os.PathLike):
        path = as_path(source)
        return load(path, imports=imports) if path.suffix.lower() == ".wb" else path
    if isinstance(source, Recording):
        return Recording(zip(source.titles, map(in_this_process, source), strict=False))
    if isinstance(source, Stage) and type(source) is not Stage:
        raise WorkbenchError(
            "the graph of an isolated stage is in another process",
            "save its lowering, and take the stage from wb.load(path)",
        )
    return in_this_process(source) if isinstance(source, Lowering) else source


def _lowerings(source: Any) -> list[tuple[str, Lowering]]:
    if isinstance(source, Recording):
        return list(zip(source.titles, source, strict=False))
    return [("", source)] if isinstance(source, Lowering) else []


def _unfinished(source: Any, name: str) -> list[Reason]:
    """The gaps for what a lowering left undone, which the comparison lacks too."""
    gaps = []
    for _, lowering in _lowerings(source):
        if lowering.pending:
            gaps.append(Reason("interrupted", f"`{lowering.pending[0]}` has not run in `{name}`"))
        gaps += lowering._checked.calls.unchecked if lowering._checked.calls else ()
    return gaps


def _graphs(source: Lowering | Recording, name: str) -> list[LoweredGraph]:
    if not source:
        raise WorkbenchError(f"`{name}` has recorded no graph", "watch code that compiles one")
    return [g for title, each in _lowerings(source) for g in graphs_of(each._checked, name, title)]


def _of_stage(source: Any, name: str) -> Subject | None:
    if isinstance(source, Stage):
        program, traced = source._judged.program, source._history[0].program
        notes = (f"this is stage `{source.name}` of its lowering",)
        return Subject(name, program, source._scenario, traced, notes=notes)
    if not isinstance(source, Lowering | Recording):
        return None
    if isinstance(source, Recording) and len(source) != 1:
        raise WorkbenchError(
            f"`{name}` is a recording of {len(source)} graphs",
            "give two recordings, or one graph of it, such as recording[0]",
        )
    [(_, lowering)], graphs = _lowerings(source), _graphs(source, name)
    [shown] = (graph for graph in graphs if graph.pipeline is lowering._checked.pipeline)
    text = f"its calls need {len(graphs)} graphs, and only one is compared; give two lowerings"
    gaps = (Reason("calls", text),) if len(graphs) > 1 else ()
    notes = (f"this is stage `{lowering[-1].name}` of its lowering",)
    return replace(shown.at(-1), notes=notes, unchecked=gaps)


def _arguments(given: Sequence[Any], args: Any, kwargs: Any) -> Arguments:
    if args is None and kwargs is None:
        for example in filter(None, map(_carried, given)):
            return example
        raise WorkbenchError(
            "neither program carries example inputs", "pass them, as in wb.compare(a, b, (x,))"
        )
    model = given[0].program.module if isinstance(given[0], Subject) else given[0]
    return resolve_arguments(model, args, kwargs)


def _carried(source: Any) -> Arguments | None:
    """A program's own example, on which it and a bare model beside it are traced."""
    if isinstance(source, ExportedProgram) and source.example_inputs is not None:
        return resolve_arguments(source, None, None)
    if not isinstance(source, Subject):
        return None

    def real(tensor: torch.Tensor) -> torch.Tensor:
        """A file without tensors has only their forms."""
        return torch.zeros_like(tensor, device=source.scenario.home) if tensor.is_meta else tensor

    return call_arguments(source.traced.module, map_tensors(real, source.scenario.inputs.values))


def _traced(source: Any, name: str, arguments: Arguments, device: Any) -> Subject:
    if isinstance(source, Subject):
        return source
    try:
        lowering = trace(source, arguments[0], kwargs=arguments[1], decompose=False, device=device)
    except WorkbenchError as error:
        if cast := _in_dtype_of(source, arguments):
            return _traced(source, name, cast, device)
        raise WorkbenchError(f"with `{name}`, {error.cause}", error.remedy) from error
    pipeline = lowering._checked.pipeline
    stage = pipeline.stages[0]
    doubts = [
        Reason("broken_input", f"its trace is not the model: {f.cause}")
        for f in stage.own_findings
        if f.severity == "error"
    ]
    unchecked = *stage.step.unchecked, *doubts
    notes, program = stage.step.notes, stage.program
    return Subject(name, program, pipeline.scenario, program, notes=notes, unchecked=unchecked)


def _in_dtype_of(model: Any, arguments: Arguments) -> Arguments | None:
    """The inputs in the precision of a model's weights. None if they have that already."""
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    dtype = next((each.dtype for each in weights if each.is_floating_point()), None)
    if dtype is None or all(
        t.dtype == dtype for t in tensors_in(arguments) if t.is_floating_point()
    ):
        return None
    args, kwargs = map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, arguments)
    return args, kwargs


def _inputs(subject: Subject, arguments: Arguments) -> Inputs:
    try:
        values = placeholder_values(subject.traced.module, *arguments)
    except (TypeError, ValueError, RuntimeError, LookupError) as error:
        raise_if_ours(error)
        raise WorkbenchError(
            f"`{subject.name}` does not take these inputs: {summarize(error)}",
            "give them as its model takes them",
        ) from error
    return replace(subject.scenario.inputs, values=tuple(values))

"""`compare`: two programs that share no history, judged as if a pass had made one of the other."""

import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from workbench.api.entry import trace
from workbench.api.loading import load
from workbench.api.lowering import Lowering
from workbench.api.recording import Recording
from workbench.api.stage import Stage
from workbench.api.transfer import in_this_process
from workbench.checks.malformed import malformed_findings
from workbench.checks.operators import unrunnable_nodes
from workbench.engine.pipeline import Pipeline
from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.execution.conditions import working_conditions
from workbench.execution.placement import resolve_device
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario
from workbench.graph.changes import Side
from workbench.graph.inputs import Inputs, call_arguments, placeholder_values
from workbench.graph.matching import match
from workbench.graph.pairing import evidence_between, same_up_to_names
from workbench.graph.program import Program
from workbench.investigate.deep_checks import CheckedPipeline
from workbench.paths import as_path
from workbench.recording.capture.source import resolve_arguments, resolve_model
from workbench.recording.finished import Finished
from workbench.recording.step import Eager, PassStep, Policy, TraceStep
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.tensors.comparison import Tolerance
from workbench.tensors.values import show_value

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_POLICY = Policy(
    is_repeatable=False, waived=frozenset({"metadata"})
)  # Its metadata is of its own inputs.


@dataclass(frozen=True)
class _Subject:
    """One of the two graphs, with the scenario that it came with."""

    name: str
    program: Program
    scenario: Scenario
    notes: tuple[str, ...] = ()
    unchecked: tuple[Reason, ...] = ()


def compare(
    a: Any,
    b: Any,
    args: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    device: Any = None,
    tolerance: float | tuple[float, float] | None = None,
    imports: Sequence[str | ModuleType] = (),
) -> Lowering:
    """Run two programs on the same inputs, and name the first node at which they diverge.

    The result has a stage for each. Of two lowerings or recordings, these are the graphs after
    the first pass that leaves them different.

    Args:
        a: Whatever `debug` takes as a model, a Stage, a Lowering, a Recording or a .wb path.
        b: Likewise. It is held against `a`.
        args: A tuple of inputs or one tensor. By default those that `a`, or else `b`, carries.
        kwargs: Keyword inputs.
        device: As in `debug`.
        tolerance: As in `debug`.
        imports: As in `load`, for a .wb path.
    """
    bound, names = Tolerance.parse(tolerance), _names(a, b)
    a, b = _opened(a, imports), _opened(b, imports)
    with working_conditions():
        if all(isinstance(each, Lowering | Recording) for each in (a, b)):
            first, second = _after_first_difference(a, b, names)
            arguments = _arguments([first], args, kwargs)
        else:
            given = [
                _of_stage(each, name) or resolve_model(each)
                for each, name in zip((a, b), names, strict=True)
            ]
            arguments = _arguments(given, args, kwargs)
            first, second = (
                _traced(each, name, arguments, device)
                for each, name in zip(given, names, strict=True)
            )
            _require_same_inputs(first, second)
        scenario = first.scenario
        if args is not None or kwargs is not None:
            scenario = replace(scenario, calls=(_inputs(first, arguments),), is_example=False)
        if device is not None:
            target = resolve_device(device, scenario.home)
            scenario = replace(scenario, device=target, device_is_asked_for=True)
        return _judged(first, second, Runner(scenario), bound)


def _names(a: Any, b: Any) -> tuple[str, str]:
    """Files go by their names, and by their paths where those are alike."""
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


def _of_stage(source: Any, name: str) -> _Subject | None:
    if isinstance(source, Recording):
        if len(source) != 1:
            raise WorkbenchError(
                f"`{name}` is a recording of {len(source)} graphs",
                "give two recordings, or one graph of it, such as recording[0]",
            )
        source = source[0]
    stage = source[-1] if isinstance(source, Lowering) else source
    if not isinstance(stage, Stage):
        return None
    notes = (f"this is stage `{stage.name}` of its lowering",)
    return _Subject(name, stage._judged.program, stage._scenario, notes=notes)


def _arguments(given: Sequence[Any], args: Any, kwargs: Any) -> Arguments:
    if args is None and kwargs is None:
        for each in given:
            if isinstance(each, _Subject):
                return call_arguments(each.program.module, each.scenario.inputs.values)
            if isinstance(each, ExportedProgram) and each.example_inputs is not None:
                return resolve_arguments(each, None, None)
        raise WorkbenchError(
            "neither program carries example inputs", "pass them, as in wb.compare(a, b, (x,))"
        )
    model = given[0].program.module if isinstance(given[0], _Subject) else given[0]
    return resolve_arguments(model, args, kwargs)


def _traced(source: Any, name: str, arguments: Arguments, device: Any) -> _Subject:
    if isinstance(source, _Subject):
        return source
    try:
        lowering = trace(source, arguments[0], kwargs=arguments[1], decompose=False, device=device)
    except WorkbenchError as error:
        raise WorkbenchError(f"with `{name}`, {error.cause}", error.remedy) from error
    pipeline = lowering._checked.pipeline
    stage = pipeline.stages[0]
    doubts = [
        Reason("broken_input", f"its trace is not the model: {f.cause}")
        for f in stage.own_findings
        if f.severity == "error"
    ]
    unchecked = *stage.step.unchecked, *doubts
    return _Subject(
        name, stage.program, pipeline.scenario, notes=stage.step.notes, unchecked=unchecked
    )


def _inputs(subject: _Subject, arguments: Arguments) -> Inputs:
    try:
        values = placeholder_values(subject.program.module, *arguments)
    except (TypeError, ValueError, RuntimeError, LookupError) as error:
        raise_if_ours(error)
        raise WorkbenchError(
            f"`{subject.name}` does not take these inputs: {summarize(error)}",
            "give them as its model takes them",
        ) from error
    return replace(subject.scenario.inputs, values=tuple(values))


def _require_same_inputs(first: _Subject, second: _Subject) -> None:
    """One that cannot take the other's inputs would crash, through no fault of its own."""
    given = first.scenario.inputs.values
    claims = [second.program.nodes[name].meta.get("val") for name in second.program.placeholders]
    if len(given) != len(claims) or not all(map(_fits, given, claims)):
        own = show_value(second.scenario.inputs.values)
        raise WorkbenchError(
            f"`{first.name}` takes {show_value(given)}, and `{second.name}` takes {own}",
            "trace both on inputs of the same shapes and dtypes, in the same order",
        )


def _fits(value: Any, claim: Any) -> bool:
    if not (isinstance(value, Tensor) and isinstance(claim, Tensor)) or value.is_nested:
        return True
    sizes = zip(value.shape, claim.shape, strict=False)
    same_sizes = all(not isinstance(claimed, int) or size == claimed for size, claimed in sizes)
    return same_sizes and (value.dim(), value.dtype) == (claim.dim(), claim.dtype)


def _judged(first: _Subject, second: _Subject, runner: Runner, bound: Tolerance | None) -> Lowering:
    start = TraceStep(first.name, first.program, policy=Policy(is_builtin=True))
    start = replace(start, notes=first.notes, unchecked=first.unchecked)
    pipeline = Pipeline.start(start, runner, Eager(), bound).asking_home()
    before, program = Side(first.program, pipeline.judged[0].run), second.program
    can_run = not malformed_findings(program, len(runner.inputs.values))
    can_run = can_run and not unrunnable_nodes(program, runner.device.type != "meta")
    after = Side(program, runner.run(program) if can_run else None)
    lineage = match(first.program, program, {"": evidence_between(before, after)})
    step = PassStep(
        second.name, program, lineage, _POLICY, notes=second.notes, unchecked=second.unchecked
    )
    del after
    source = Finished(second.name, policy=_POLICY, steps={first.program: step})
    pipeline = pipeline.with_step(step, source).confirmed()
    return Lowering(CheckedPipeline(_titled(pipeline, first.name)).completed(), [], None)


def _titled(pipeline: Pipeline, first: str) -> Pipeline:
    """No pass is to blame, so the headlines must not say so."""

    def titled(finding: Finding) -> Finding:
        if not finding.stage_index:
            return finding
        more = f", and {len(finding.sites) - 1} more like it" * (len(finding.sites) > 1)
        where = f" at `{finding.node}` ({finding.op_name or finding.op}){more}" * bool(finding.node)
        return replace(finding, title=f"`{finding.stage}` diverges from `{first}`{where}")

    judged = (
        stage.but(faults=tuple(replace(f, finding=titled(f.finding)) for f in stage.faults))
        for stage in pipeline.judged
    )
    home = pipeline.home and _titled(pipeline.home, first)
    return replace(pipeline, judged=tuple(judged), home=home)


def _after_first_difference(a: Any, b: Any, names: tuple[str, str]) -> tuple[_Subject, _Subject]:
    sides = [each if isinstance(each, Recording) else Recording([("", each)]) for each in (a, b)]
    for label, side in zip(names, sides, strict=True):
        if not side:
            raise WorkbenchError(f"`{label}` has recorded no graph", "watch code that compiles one")
    pairs = list(zip(*sides, strict=False))
    found = ((number, _first_difference(*pair)) for number, pair in enumerate(pairs))
    number, difference = next((item for item in found if item[1]), (len(pairs) - 1, None))
    name: str | None
    stages, name = difference or ((pairs[-1][0][-1], pairs[-1][1][-1]), None)
    where = f" of {sides[1].titles[number]}" * (max(map(len, sides)) > 1)
    if name is None:
        note = "the graphs are the same after every pass"
    elif stages[0].index or stages[1].index:
        note = f"the graphs{where} first differ after `{name}`"
    else:
        note, name = f"the graphs{where} differ from the start, before any pass", None
    counts = f"`{names[0]}` has {len(sides[0])} graphs, and `{names[1]}` has {len(sides[1])}"
    gaps = (Reason("not_runnable", counts),) * (len(sides[0]) != len(sides[1]))
    if not difference and any(stage._judged.is_compiled for stage in stages):
        gaps += (Reason("opaque", "the code that was generated from them is not compared"),)
    first, second = (
        _Subject(n, s._judged.program, s._scenario) for n, s in zip(names, stages, strict=True)
    )
    return first, replace(second, name=name or names[1], notes=(note,), unchecked=gaps)


def _first_difference(a: Lowering, b: Lowering) -> tuple[tuple[Stage, Stage], str] | None:
    """Passes are lined up by name. A stretch that differs in its names is judged at its end."""
    ours, theirs = a.stages, b.stages
    names = [[stage.name.partition("#")[0] for stage in side[1:]] for side in (ours, theirs)]
    points, matcher = (
        [(0, 0, theirs[0].name)],
        difflib.SequenceMatcher(None, names[0], names[1], False),
    )
    for tag, i, i_end, j, j_end in matcher.get_opcodes():
        if tag == "equal":
            points += [(i + n, j + n, theirs[j + n].name) for n in range(1, i_end - i + 1)]
        else:
            stretch = [*theirs[j + 1 : j_end + 1], *ours[i + 1 : i_end + 1]]
            busy = (stage for stage in stretch if stage._judged.changed)
            points.append((i_end, j_end, next(busy, stretch[0]).name))
    seen = set()
    for i, j, name in points:
        programs = ours[i]._judged.program, theirs[j]._judged.program
        if programs not in seen and not same_up_to_names(*programs):
            return (ours[i], theirs[j]), name
        seen.add(programs)
    return None

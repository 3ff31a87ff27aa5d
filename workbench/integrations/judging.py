"""From what a compiler was seen to do to judged lowerings."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from workbench.api.lowering import Lowering
from workbench.checks.explain.explanation import listed
from workbench.engine.backends.trial import rounding_note
from workbench.engine.faults import placed_in
from workbench.engine.pipeline import Pipeline
from workbench.engine.plan import Plan
from workbench.errors import Fatal, Raised
from workbench.execution.hazards import Site
from workbench.execution.placement import resolve_device
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario
from workbench.graph.inputs import Inputs
from workbench.graph.program import Program, op_name
from workbench.investigate.deep_checks import CheckedPipeline
from workbench.investigate.gradients.tracking import GradientChecks
from workbench.investigate.probes.admission import Admission
from workbench.investigate.probes.probe_set import ProbeSet
from workbench.recording.capture.capturer import Capturer
from workbench.recording.recorder import Frame, Recorded
from workbench.recording.step import Eager, Policy, Step, StepSource
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.results.stage import Fault
from workbench.tensors.comparison import Tolerance
from workbench.tensors.values import tensors_in
from workbench.views.progress import Progress

WATCHED = Policy(is_builtin=True, is_repeatable=False)
Remark = str | Reason  # A note, or a gap in the check.


@dataclass(frozen=True)
class WatchOptions:
    """The keywords of `debug` that apply to a watched compiler, parsed."""

    tolerance: Tolerance | None = None
    device: Any = None
    probe: Any = None
    gradients: bool = False
    budget: int | None = None
    reuse: bool = True
    progress: bool | None = None
    narrows: bool = True  # Whether a fault in compiled code is narrowed down to a node.

    def start(
        self, step: Step, values: Sequence[Any], eager: Eager | None = None, **modes: Any
    ) -> Pipeline:
        """The first graph, judged on its real inputs. `modes` are fields of its `Scenario`."""
        tensors = [*tensors_in(list(values)), *step.program.tensors.values()]
        home = next((t.device for t in tensors if t.device.type != "cpu"), torch.device("cpu"))
        device = home if self.device is None else resolve_device(self.device, home)
        inputs = Inputs(tuple(values), tuple(step.program.placeholders))
        modes.setdefault("autocast", ())
        modes["device_is_asked_for"] = self.device is not None
        runner = Runner(Scenario((inputs,), home, device, **modes), self.reuse)
        return Pipeline.start(step, runner, eager or Eager(), self.tolerance, self.budget)

    def extended(self, pipeline: Pipeline, sources: Sequence[StepSource]) -> Pipeline:
        plan = Plan.of(pipeline.sources, sources)
        names = plan.names()
        with Progress(self.progress, len(sources)) as progress:
            for entry in plan.pending:
                progress.begin(names[entry])
                pipeline = pipeline.then(entry.source, names[entry])
                progress.end()
        return pipeline.confirmed()

    def checked(self, pipeline: Pipeline, gradients: bool = False) -> CheckedPipeline:
        """With probes, for which the first graph stands for the model, and perhaps gradients."""
        pipeline = rewritten(pipeline, partial(_with_plain_operator, pipeline))
        pipeline = _with_rounding_named(pipeline)
        probes, first = None, pipeline.judged[0]
        if self.probe is not None and first.program.placeholders:
            values = pipeline.scenario.inputs.values
            admission = Admission(
                Capturer(first.program.module, first.program.module, (values, {})), pipeline
            )
            probes = ProbeSet.of(admission.choose(self.probe, None, lambda: None), True)
        return CheckedPipeline(
            pipeline, probes, GradientChecks() if gradients else None
        ).completed()

    def lowering(self, pipeline: Pipeline) -> Lowering:
        return Lowering(self.checked(pipeline, self.gradients), [], self.progress)


def _with_plain_operator(pipeline: Pipeline, finding: Finding) -> Finding:
    """Dynamo's graphs call Python functions, which print with their addresses."""
    if not (finding.node and finding.op and finding.op.startswith("<")):
        return finding
    program, name = pipeline.steps[finding.stage_index].program.find(finding.node)
    return replace(finding, op=op_name(program.nodes[name]))


def _with_rounding_named(pipeline: Pipeline) -> Pipeline:
    """Say why compiled code is far from the first graph, where no stage is at fault."""
    first, last = pipeline.judged[0], pipeline.judged[-1]
    is_lossy = any(stage.result.is_lossy for stage in pipeline.judged)
    if not (last.step.compiler and first.run and last.run) or last.faults or is_lossy:
        return pipeline
    placed = pipeline.judge.runner.placement.program(first.program)
    note = rounding_note(last.run.outputs, placed, first.run, pipeline.scenario)
    return with_remarks(pipeline, -1, note) if note else pipeline


def without_graph(options: WatchOptions) -> Pipeline:
    """A pipeline for a finding that has no graph to show."""
    graph = Graph()
    graph.output(())
    step = Step("trace", Program(GraphModule({}, graph)), policy=WATCHED)
    return options.start(step, ())


def lowering_of_death(site: Site, how: str) -> Lowering:
    """All that is left of a watched program is the name of what was running."""
    options = WatchOptions(progress=False)
    pipeline = without_graph(options)
    program = pipeline.steps[0].program
    frame = Frame(site.what, "", program.module)
    source = Recorded(site.what, policy=WATCHED, frame=frame, given=program, program=program)
    is_code = bool(site.node)
    who = {"node": f"`{site.node}`", "pass": "the pass"}.get(site.kind, "the compiler")
    who = "the compiled code" if site.kind == "whole" and is_code else who
    finding = Finding(
        "crash" if is_code else "pass_raised",
        f"{who} {how}",
        help="give the model to wb.debug_compile or wb.debug, with isolate=True, to find the node",
        title=f"the program dies in `{site.what}`",
        raised=Raised.of(Fatal(how)),
    )
    return options.lowering(with_findings(options.extended(pipeline, [source]), 1, [finding]))


def errors_of(pipeline: Pipeline) -> list[Finding]:
    """Those that change what the graph does."""
    findings = (fault.finding for fault in pipeline.judged[-1].faults)
    return [f for f in findings if f.severity == "error" and f.kind != "stale_meta"]


def rewritten(pipeline: Pipeline, rewrite: Callable[[Finding], Finding | None]) -> Pipeline:
    """With each finding replaced, or dropped where `rewrite` gives None."""

    def faults(old: Iterable[Fault]) -> tuple[Fault, ...]:
        return tuple(replace(f, finding=new) for f in old if (new := rewrite(f.finding)))

    return replace(pipeline, judged=tuple(s.but(faults=faults(s.faults)) for s in pipeline.judged))


def with_findings(pipeline: Pipeline, index: int, findings: Iterable[Finding]) -> Pipeline:
    """With faults of one stage that its graph alone does not show."""
    guilty = pipeline.judged[index]
    before = pipeline.judged[index - 1].program if index else None
    new = [Fault(placed_in(guilty, f, before), frozenset(f.sites)) for f in findings]
    stages = (
        stage.but(faults=(*stage.faults, *new)) if stage.index >= guilty.index else stage
        for stage in pipeline.judged
    )
    return replace(pipeline, judged=tuple(stages))


def with_remarks(pipeline: Pipeline, index: int, *remarks: Remark) -> Pipeline:
    """With notes on a stage, or gaps in its check."""
    stages = list(pipeline.judged)
    notes = (*stages[index].result.notes, *(each for each in remarks if isinstance(each, str)))
    stage = stages[index].but(notes=tuple(dict.fromkeys(notes)))
    stages[index] = stage.doubted(*(each for each in remarks if isinstance(each, Reason)))
    return replace(pipeline, judged=tuple(stages))


def with_line(finding: Finding, line: str) -> Finding:
    return replace(finding, cause=f"{finding.cause}\n{line}")


def blaming_spans(pipeline: Pipeline) -> Pipeline:
    """A difference that shows after graphs which could not be run belongs to all their passes."""

    def widened(finding: Finding) -> Finding:
        before = pipeline.judged[: finding.stage_index]
        start = max((stage.index for stage in before if stage.run is not None), default=0)
        span = [stage.name for stage in before[start + 1 :] if stage.changed]
        if not span or finding.kind in ("pass_raised", "malformed") or finding.title:
            return finding
        names = listed([*span, finding.stage])
        if len(span) > 2:
            names = f"the {len(span) + 1} stages from `{span[0]}` to `{finding.stage}`"
        what = f"`{finding.node}`" if finding.node else "the graph"
        return replace(finding, title=f"one of {names} breaks {what}")

    return rewritten(pipeline, widened)

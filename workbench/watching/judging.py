"""From the steps that a compiler was seen to take to judged lowerings."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from workbench.api.objects.lowering import Lowering
from workbench.api.options import Options
from workbench.engine.pipeline import Pipeline
from workbench.engine.plan import Plan
from workbench.engine.whole_call import WholeCall
from workbench.errors import Fatal, Raised
from workbench.execution.hazards import Site
from workbench.execution.interpreter import reporting_nodes
from workbench.execution.placement import resolve_device
from workbench.execution.runner import Runner
from workbench.graph.inputs import Inputs
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.investigate.repro.compiler_case import with_recompile
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.investigate.scenarios.probes.admission import Admission
from workbench.investigate.scenarios.probes.probe_set import ProbeSet
from workbench.recording.backend import Backend
from workbench.recording.capture.capturer import Capturer
from workbench.recording.hooks.recorder import Frame, RecordedPass
from workbench.recording.step import (
    Compiler,
    Eager,
    Invocation,
    PassError,
    Policy,
    Step,
    StepSource,
    TraceStep,
)
from workbench.recording.stops import Stop
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.tensors.values import tensors_in
from workbench.views.progress import Progress

WATCHED = Policy(is_builtin=True, is_repeatable=False)
Remark = str | Reason  # A note, or a gap in the check.


def started(
    options: Options, step: Step, values: Sequence[Any], eager: Eager | None = None, **modes: Any
) -> Pipeline:
    """The first graph, judged on its real inputs. `modes` are fields of its `Scenario`."""
    if isinstance(step, TraceStep) and step.invocation:
        step = replace(step, invocation=with_recompile(step.invocation))
    tensors = [*tensors_in(list(values)), *step.program.tensors.values()]
    home = next((t.device for t in tensors if t.device.type != "cpu"), torch.device("cpu"))
    device = home if options.device is None else resolve_device(options.device, home)
    inputs = Inputs(tuple(values), tuple(step.program.placeholders))
    scenario = options.scenario(inputs, home, device, **{"autocast": ()} | modes)
    runner = Runner(scenario, options.reuse)
    return Pipeline.start(step, runner, eager or Eager(), options.tolerance, options.memory_budget)


def extended(options: Options, pipeline: Pipeline, sources: Sequence[StepSource]) -> Pipeline:
    plan = Plan.of(pipeline.sources, sources)
    names = plan.names()
    with Progress(options.progress, len(sources)) as progress, reporting_nodes(progress.tick):
        for entry in plan.pending:
            progress.begin(names[entry])
            pipeline = pipeline.then(entry.source, names[entry])
            progress.end()
    return pipeline.confirmed()


def with_probes(options: Options, checked: CheckedPipeline) -> CheckedPipeline:
    """Add the user's checks and the probes. The first graph stands in for the model."""
    if options.checks:
        checked = checked.at(replace(checked.pipeline, checks=options.checks).confirmed())
    pipeline, program = checked.pipeline, checked.pipeline.steps[0].program
    if options.probe is not None and program.placeholders:
        capturer = Capturer(program.module, program.module, (pipeline.scenario.inputs.values, {}))
        admitted = Admission(capturer, pipeline).choose(options.probe, None, lambda: None)
        checked = replace(checked, probes=ProbeSet.of(admitted, True))
    return checked.completed()


def without_graph(options: Options) -> Pipeline:
    """A pipeline for a finding that has no graph to show."""
    graph = Graph()
    graph.output(())
    step = TraceStep("trace", Program(GraphModule({}, graph)), policy=WATCHED)
    return started(options, step, (), gradients=False)


def stopped(options: Options, stop: Stop, invocation: Invocation | None) -> CheckedPipeline:
    """A pipeline for tracing that raised, on a model that runs."""
    step = TraceStep("trace", stop.program(), policy=WATCHED, invocation=invocation)
    raised = stop.raised
    lines = [
        f"the model runs, but tracing it raises {raised}",
        "tracing left no graph, so this node only marks where it stopped",
    ]
    finding = Finding("pass_raised", "\n".join(lines), detail=raised.type_name, raised=raised)
    whole = WholeCall(finding=finding, node=next(iter(step.program.nodes)))
    pipeline = started(options, step, (), gradients=False)
    return CheckedPipeline(pipeline, whole_call=whole.result(pipeline.judged[0]))


def lowering_of_death(site: Site, how: str) -> Lowering:
    """A lowering for a watched program that died. Only the name of what was running is known."""
    options, raised = Options(progress=False), Raised.of(Fatal(how))
    pipeline = without_graph(options)
    program = pipeline.steps[0].program
    remedy = "give the model to wb.debug_compile or wb.debug, with isolate=True, to find the node"
    source: StepSource
    if site.kind == "pass":
        frame = Frame(site.what, "", program.module, error=PassError(raised, help=remedy))
        source = RecordedPass(
            site.what, policy=WATCHED, frame=frame, given=program, program=program
        )
    else:
        seen, error = (Run({}, {}, error=raised), None) if site.node else (None, raised)
        source = Backend.seen(site.what, program, Compiler(None, seen, error, help=remedy), WATCHED)
    return Lowering(CheckedPipeline(extended(options, pipeline, [source])).completed(), [], False)


def hint_of(value: Any) -> Any:
    """The number that a symbolic size or float had while tracing. Any other value is itself."""
    is_symbolic = isinstance(value, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return value.node.hint if is_symbolic else value


def errors_of(checked: Pipeline | CheckedPipeline) -> list[Finding]:
    """The errors that change what the graph does."""
    findings = (fault.finding for fault in checked.stages[-1].faults)
    return [f for f in findings if f.severity == "error" and f.is_of_behaviour]

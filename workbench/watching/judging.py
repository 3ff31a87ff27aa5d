"""From the steps that a compiler was seen to take to judged lowerings."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from workbench import _torch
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
from workbench.execution.scenario import autocast_set
from workbench.graph.inputs import Inputs
from workbench.graph.modules import copy_module, graph_modules
from workbench.graph.places import is_own_file
from workbench.graph.program import Program, op_name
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
from workbench.tensors.storage import Copier
from workbench.tensors.values import map_tensors, tensors_in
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
    """And with the user's checks. The first graph stands for the model in choosing probes."""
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
    """For tracing that raised, on a model that runs."""
    step, raised = (
        TraceStep("trace", stop.program(), policy=WATCHED, invocation=invocation),
        stop.raised,
    )
    lines = [
        f"the model runs, but tracing it raises {raised}",
        "tracing left no graph, so this node only marks where it stopped",
    ]
    finding = Finding("pass_raised", "\n".join(lines), detail=raised.type_name, raised=raised)
    whole = WholeCall(finding=finding, node=next(iter(step.program.nodes)))
    pipeline = started(options, step, (), gradients=False)
    return CheckedPipeline(pipeline, whole_call=whole.result(pipeline.judged[0]))


def lowering_of_death(site: Site, how: str) -> Lowering:
    """All that is left of a watched program is the name of what was running."""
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


def _targets(module: GraphModule) -> Iterator[Node]:
    return (
        node
        for _, each in graph_modules(module)
        for node in each.graph.nodes
        if node.op == "call_function"
    )


def has_collectives(module: GraphModule) -> bool:
    return any("c10d" in str(node.target) for node in _targets(module))


def users_code_in(module: GraphModule) -> list[str]:
    """The custom operators and plain functions of the user's own that a graph calls."""
    found = []
    for node in _targets(module):
        target = getattr(node.target, "default", node.target)
        schema, code = _torch.schema_of(target), getattr(target, "__code__", None)
        name = schema.name if schema else "aten"
        is_custom = name.partition("::")[0] not in ("aten", "prims")
        files = _torch.registering_files(name) if is_custom else [code and code.co_filename]
        if any(map(is_own_file, files)):
            found.append(op_name(node))
    return list(dict.fromkeys(found))


class _Draws(BaseException):
    """An operator is about to draw random numbers."""


class _NoDraws(_torch.TorchDispatchMode):
    """A mode that stops at the first random operator."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise _Draws
        return op(*args, **kwargs or {})


def draws_random_numbers(module: GraphModule, inputs: Sequence[Any]) -> bool:
    """Found without touching the generators, which another thread may be drawing from."""
    try:
        with torch.no_grad(), autocast_set(()), _torch.transforms_unwound(), _NoDraws():
            own = copy_module(module, Copier())
            Interpreter(own).run(*map_tensors(Copier(), tuple(inputs)), enable_io_processing=False)
    except (_Draws, Exception):  # A graph that cannot run under a mode may draw.
        return True
    return False


def errors_of(checked: Pipeline | CheckedPipeline) -> list[Finding]:
    """Those that change what the graph does."""
    findings = (fault.finding for fault in checked.stages[-1].faults)
    return [f for f in findings if f.severity == "error" and f.is_of_behaviour]

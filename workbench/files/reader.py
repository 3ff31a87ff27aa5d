"""From the records of a file to the engine's objects, field by field. No graph is run."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import Any, cast, get_args

import torch

from workbench import _torch
from workbench.engine.follower import Followed
from workbench.engine.judge import Judge
from workbench.engine.pipeline import Pipeline
from workbench.engine.plan import Entry, Plan
from workbench.engine.stage import JudgedStage
from workbench.errors import Raised, TracebackLine
from workbench.execution.cache import RunCache
from workbench.execution.conditions import working_conditions
from workbench.execution.placement import resolve_device
from workbench.execution.randomness import SEED, RandomState
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario, StatefulInputs
from workbench.files import codec, container, privacy, schema
from workbench.files.exported import read_exported
from workbench.files.graphs import GraphReader
from workbench.files.lazy_runs import LazyRuns, SavedRun
from workbench.files.parts import FileParts, LoweringParts
from workbench.files.restrictions import keep_from_running, restrictions
from workbench.files.tensors import TensorReader
from workbench.files.trust import Trust
from workbench.files.values import ValueReader, switches
from workbench.graph.inputs import Inputs
from workbench.graph.limits import require_few_passes
from workbench.graph.places import Place
from workbench.graph.program import Program
from workbench.graph.run import Result, Run, Slot
from workbench.investigate.cost import CostFigures
from workbench.investigate.scenarios.calls.call_run import CallRun
from workbench.investigate.scenarios.calls.call_sequence import CallSequence
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.investigate.scenarios.probes.admission import Admitted
from workbench.investigate.scenarios.probes.probe_run import ProbeRun, runner_for
from workbench.investigate.scenarios.probes.probe_set import ProbeSet
from workbench.lineage.edits import Edit, PassLine
from workbench.lineage.lineage import Lineage
from workbench.paths import as_path
from workbench.recording.finished import Finished, SavedCode
from workbench.recording.passes.apply import PassCaller
from workbench.recording.step import (
    CompiledStep,
    Compiler,
    Eager,
    FailedStep,
    Invocation,
    PassError,
    PassStep,
    Policy,
    Step,
    TraceStep,
)
from workbench.results.finding import Finding, Kind
from workbench.results.frames import Frames, GraphBreak, Listing, Recompile
from workbench.results.generated import Kernel
from workbench.results.loss import Loss, NodeLoss
from workbench.results.partitions import Assignment, Partitioning
from workbench.results.probe import Probe
from workbench.results.reasons import Reason, ReasonKind
from workbench.results.record import ASPECTS, Agreement, Compared
from workbench.results.stage import Fault, StageResult
from workbench.tensors.comparison import Tolerance

_NO_CODE = "(left out: the file was saved without weights, which generated code may hold)\n"
_NO_TENSORS = "the file was saved without tensors, so there are shapes and no values"


def read(
    path: object,
    trust: Trust,
    device: Any = None,
    budget: int | None = None,
    retold: Callable[[Finding], Finding] = lambda finding: finding,
) -> FileParts:
    """`retold` gives what is to stand in place of each saved finding."""
    with working_conditions(), container.reading(as_path(path)) as contents:
        return _Reader(contents, trust, device, budget, retold).parts()


class _Reader:
    """The objects of one file, made for this machine."""

    def __init__(
        self,
        contents: container.Contents,
        trust: Trust,
        device: Any,
        budget: int | None,
        retold: Callable[[Finding], Finding],
    ) -> None:
        filters = privacy.for_this_machine()
        self._file: schema.File = codec.decode(contents.data, schema.File, filters)
        self._device, self._budget = device, budget
        self._values = ValueReader(TensorReader(*contents), trust)
        self._modules = GraphReader(contents.data, self._values, filters["traceback"])
        self._places = [Place(p.stack_trace, p.module, p.phase, p.link) for p in self._file.places]
        self._graphs = list(map(self._graph, self._file.graphs))
        self._probes = list(map(self._probe, self._file.probes))
        self._findings = [retold(self._finding(each)) for each in self._file.findings]
        self._restrictions = functools.cache(restrictions)

    def parts(self) -> FileParts:
        file = self._file
        _require(file.kind != "lowering" or len(file.lowerings) == 1, "it is not one lowering")
        _require(file.kind != "ranks" or bool(file.lowerings), "it has no ranks")
        lowerings = list(map(self._lowering, file.lowerings))
        frames = Frames(
            tuple(codec.converted(each, GraphBreak) for each in file.breaks),
            tuple(codec.converted(each, Recompile) for each in file.recompiles),
            tuple(codec.converted(each, Listing) for each in file.listings),
        )
        lines = (each.source.rpartition(":")[2] for each in frames.listings)
        _require(all(map(str.isdecimal, lines)), "a function has no line")
        return FileParts(file.kind, lowerings, file.notes, _reasons(file.gaps), file.calls, frames)

    # Stages and passes

    def _lowering(self, saved: schema.Lowering) -> LoweringParts:
        require_few_passes(len(saved.passes))
        sources = list(map(_source, saved.passes))
        entries = [Entry(s, each.enabled) for s, each in zip(sources, saved.passes, strict=True)]
        done = {e: False for e, each in zip(entries, saved.passes, strict=True) if each.done}
        made = [cast(Finished, entry.source) for entry in done if entry.enabled]
        _require(len(made) + 1 == len(saved.traces[0].stages), "its passes and stages do not agree")
        shown, *others = traces = [self._trace(trace, made) for trace in saved.traces]
        calls = (
            self._calls(saved.calls, [each.pipeline for each in traces]) if saved.calls else None
        )
        checked = replace(shown, calls=calls, others=tuple(others))
        for stage in checked.stages:  # Merging the scenarios shows whether they fit together.
            _require_placed(stage)
        costs = [codec.converted(each, CostFigures) for each in saved.costs]
        cut = _partitioning(saved.partitioning, len(checked.stages)) if saved.partitioning else None
        return LoweringParts(checked, Plan([*entries], done), costs, saved.title, cut)

    def _trace(self, saved: schema.Trace, sources: Sequence[Finished]) -> CheckedPipeline:
        """Every trace of a lowering has been through the same passes."""
        steps = list(map(self._step, saved.stages))
        if saved.compiler and isinstance(steps[0], TraceStep):
            options = switches(self._named(saved.options))
            steps[0] = replace(steps[0], invocation=Invocation(saved.compiler, options))
        sources = sources[: len(steps) - 1]
        for (before, step), source in zip(pairwise(steps), sources, strict=True):
            source.steps[before.program] = step
        runner = Runner(self._scenario(saved.conditions, saved.example), saved.conditions.reuse)
        stages, checks = list[JudgedStage](), saved.example.checks
        for step, stage, check in zip(steps, saved.stages, checks, strict=True):
            lineage = step.lineage if stage.matched is None else _lineage(stage.matched)
            for each in (lineage, step.lineage):
                _require_known_nodes(each, step.program, steps[max(len(stages) - 1, 0)].program)
            judged = self._judged(len(stages), step, lineage, check)
            limits = *(() if stages else self._file_notes()), *self._restrictions(step.program)
            stages.append(judged.but(notes=tuple(dict.fromkeys([*check.notes, *limits]))))
        keep_from_running(stages)
        bounds, whole = saved.conditions.tolerance, saved.whole_call
        pipeline = self._pipeline(
            saved.example, stages, sources, runner, Tolerance(*bounds) if bounds else None
        )
        return CheckedPipeline(
            pipeline,
            self._probe_set(saved.probes, pipeline) if saved.probes else None,
            tuple(steps[: saved.covered]),
            whole_call=self._result(0, "", whole) if whole else None,
            unreached=_reasons(saved.unreached),
        )

    def _file_notes(self) -> list[str]:
        if not self._values.tensors.with_data:
            return [_NO_TENSORS]
        absent = sorted(self._values.tensors.absent_devices)[:1]
        return [f"the CPU computes the values here, in place of {name}" for name in absent]

    def _step(self, saved: schema.Stage) -> Step:
        kernels = tuple(
            Kernel(each.name, each.source or _NO_CODE, each.language, each.nodes)
            for each in saved.generated
        )
        kinds: dict[str, Any] = {
            "trace": TraceStep,
            "graph": functools.partial(
                PassStep,
                reported_change=saved.reported_change,
                warnings=tuple(self._findings[row] for row in saved.warnings),
            ),
            "no_graph": functools.partial(
                FailedStep, error=_pass_error(saved.failure) if saved.failure else None
            ),
            "compiled": functools.partial(CompiledStep, compiler=Compiler(None, generated=kernels)),
        }
        return kinds[saved.kind](
            name=saved.name,
            program=self._graphs[saved.graph],
            lineage=_lineage(saved.lineage),
            policy=_policy(saved.terms),
            changed=saved.changed,
            signature_error=_raised(saved.signature_error) if saved.signature_error else None,
            notes=saved.notes,
            unchecked=_reasons(saved.gaps),
            seconds=saved.seconds,
        )

    def _graph(self, saved: schema.Graph) -> Program:
        exported = (
            read_exported(saved.exported, self._modules, self._values) if saved.exported else None
        )
        program = Program(self._modules.read(saved.module), exported)
        for full_name, row in saved.places.items():
            body, name = program.find(full_name)
            body.places[name] = self._places[row]
        return program

    def _scenario(self, saved: schema.Conditions, example: schema.Scenario) -> Scenario:
        tensors, random = self._values.tensors, self._values.read(saved.random)
        home, device = tensors.device(saved.home), tensors.device(saved.device)
        is_asked_for = saved.device_is_asked_for
        if not tensors.with_data:
            device, random = torch.device("meta"), SEED
        elif self._device is not None:
            device, is_asked_for = resolve_device(self._device, home), True
        elif not is_asked_for:
            device = home
        return Scenario(
            calls=tuple(map(self._inputs, example.inputs)),
            home=home,
            device=device,
            grad=saved.grad,
            autocast=tuple(self._named(saved.autocast).items()),
            random_start=RandomState(*random) if isinstance(random, list) else random or SEED,
            device_is_asked_for=is_asked_for,
            gradients=saved.gradients,
            gradients_of=saved.gradients_of,
            precision=_torch.known_precision(self._values.read(saved.precision)),
            is_example=saved.is_example,
            rehearses=True,  # A file's graphs must not end this process's use of its GPU.
        )

    # Inputs, and what the stages gave on them

    def _judged(self, index: int, step: Step, lineage: Lineage, check: schema.Check) -> JudgedStage:
        result = self._result(index, step.name, check)
        return _require_placed(JudgedStage(step, result, lineage, confirmed=check.confirmed))

    def _result(self, index: int, name: str, check: schema.Check) -> StageResult:
        return StageResult(
            index=index,
            name=name,
            faults=self._faults(check.faults),
            stale=check.stale,
            notes=check.notes,
            unchecked=_reasons(check.gaps),
            ran=check.ran,
            changed=check.changed,
            compared=tuple(map(_compared, check.compared)),
            runs_backward=check.runs_backward,
            is_lossy=check.lossy,
            loss=_loss(check.noise) if check.noise else None,
            drift=check.drift,
            pass_seconds=check.pass_seconds,
            check_seconds=check.check_seconds,
        )

    def _pipeline(
        self,
        saved: schema.Scenario,
        stages: Sequence[JudgedStage],
        sources: Sequence[Any],
        runner: Runner,
        tolerance: Tolerance | None,
    ) -> Pipeline:
        """The stages, each with a run that is computed when its values are first read."""
        checks = saved.checks[: len(stages)]
        for stage, check in zip(stages, checks, strict=True):
            if check.start:
                runner.starts[stage.program] = cast(StatefulInputs, self._inputs(check.start))
            if check.received is not None:
                runner.scenario.received[stage.program] = self._values.read(check.received)
        eager = self._eager(saved.eager)
        baseline = eager.run if saved.baseline is None else self._results(saved.baseline)
        if baseline is None or checks[0].run is None:
            raise ValueError("its first stage has no results")
        judge = Judge(runner, eager, baseline, tolerance, RunCache(runner.device, self._budget))
        runs = list(map(self._run, saved.runs))
        waiting = [None if check.run is None else runs[check.run] for check in checks]
        judged = LazyRuns(stages, waiting, judge).stages
        return Pipeline(judge, PassCaller(runner.scenario), judged, tuple(sources))

    def _follower(
        self, saved: schema.Scenario, example: Pipeline, runner: Runner
    ) -> Pipeline | None:
        """The example's steps on a probe or a call, as far as that counted."""
        checks = takewhile(lambda check: check.refusal is None, saved.checks)
        stages = [
            self._judged(stage.index, stage.step, stage.lineage, check)
            for stage, check in zip(example.stages, checks, strict=False)
        ]
        if not stages:
            return None
        sources = example.sources[: len(stages) - 1]
        return self._pipeline(saved, stages, sources, runner, example.judge.tolerance)

    def _run(self, saved: schema.Run) -> SavedRun:
        compiled = None if saved.results is None else self._results(saved.results)
        return SavedRun(self._named(saved.forms), saved.crashes, compiled)

    def _eager(self, saved: schema.Eager) -> Eager:
        run = None if saved.results is None else self._results(saved.results, saved.structure)
        return Eager(run, saved.notes, _reasons(saved.gaps))

    def _results(self, saved: Iterable[schema.Result], structure: str | None = None) -> Run:
        read = self._values.read
        results = {
            Slot(*r.slot): Result(r.label, read(r.value), r.node, read(r.initial), r.written)
            for r in saved
        }
        return Run({}, results, structure=structure)

    def _inputs(self, saved: schema.Inputs) -> Inputs:
        values = tuple(map(self._values.read, saved.values))
        if saved.state is None:
            return Inputs(values, saved.names)
        return StatefulInputs(values, saved.names, self._named(saved.state))

    def _named(self, saved: Mapping[str, schema.Value]) -> dict[str, Any]:
        return {name: self._values.read(value) for name, value in saved.items()}

    def _probe(self, saved: schema.Probe) -> Probe:
        return Probe(
            description=saved.description,
            family=saved.family,
            args=tuple(map(self._values.read, saved.args)),
            kwargs=self._named(saved.kwargs),
            values=tuple(map(self._values.read, saved.values)),
            call=saved.call,
        )

    def _probe_set(self, saved: schema.Probes, example: Pipeline) -> ProbeSet:
        runs = tuple(
            self._probe_run(each, example, saved.default_decompositions) for each in saved.tried
        )
        admitted = Admitted(
            eager={run.probe: run.eager.run for run in runs if run.eager.run},
            refused={self._probes[row]: why for row, why in saved.refused},
            untried=saved.untried,
            unreached=list(saved.unreached),
        )
        return ProbeSet(admitted, runs)

    def _probe_run(self, saved: schema.Scenario, example: Pipeline, trusts_table: bool) -> ProbeRun:
        probe, eager = self._probes[cast(int, saved.probe)], self._eager(saved.eager)
        _require(eager.run is not None, "a probe has no results")
        judged = self._follower(saved, example, runner_for(probe, example.judge.runner))
        return ProbeRun(
            probe, eager, self._followed(saved, example), judged, trusts_table=trusts_table
        )

    def _followed(self, saved: schema.Scenario, example: Pipeline) -> tuple[Followed, ...]:
        return tuple(
            Followed(
                step=stage.step,
                result=self._result(stage.index, stage.name, check),
                remarks=check.remarks,
                refusal=check.refusal,
                carried={Slot(*slot): self._values.read(value) for slot, value in check.carried},
                added=self._named(check.added),
            )
            for stage, check in zip(example.stages, saved.checks, strict=False)
        )

    def _calls(self, saved: schema.Calls, traces: Sequence[Pipeline]) -> CallSequence:
        runs: list[CallRun] = []
        for call in saved.made:
            runs.append(self._call_run(call, traces[call.trace], runs))
        runs[-1:] = [replace(run, is_last=True) for run in runs[-1:]]
        given = None if saved.given is None else traces[saved.given].steps[0]
        return CallSequence(tuple(runs), given, _reasons(saved.gaps))

    def _call_run(self, saved: schema.Call, example: Pipeline, earlier: list[CallRun]) -> CallRun:
        scenario, trace = saved.scenario, example.steps[0]
        inputs = cast(StatefulInputs, self._inputs(scenario.inputs[0]))
        calls = (*(run.inputs for run in earlier if run.trace is trace), inputs)
        runner = example.judge.runner.but(calls=calls, is_example=False)
        return CallRun(  # What the trace gets wrong on this call is among the stages' faults.
            probe=self._probes[cast(int, scenario.probe)],
            eager=self._eager(scenario.eager),
            followed=self._followed(scenario, example),
            judged=self._follower(scenario, example, runner),
            trace=trace,
            inputs=inputs,
            sources={Slot(*slot): (number, Slot(*old)) for slot, number, old in saved.sources},
        )

    # Findings

    def _faults(self, saved: Iterable[schema.Fault]) -> tuple[Fault, ...]:
        return tuple(
            Fault(self._findings[f.finding], frozenset(f.nodes), f.repaired_at) for f in saved
        )

    def _finding(self, saved: schema.Finding) -> Finding:
        return Finding(
            kind=_kind(saved.kind),
            cause=saved.cause,
            severity=saved.severity,
            stage=saved.stage,
            stage_index=saved.stage_index,
            node=saved.node,
            op=saved.op,
            op_name=saved.op_name,
            sites=saved.sites,
            related=saved.related,
            removed=saved.removed,
            slots=frozenset(Slot(*slot) for slot in saved.slots),
            title=saved.title,
            detail=saved.detail,
            help=saved.help,
            module=saved.module,
            source=saved.source,
            source_code=saved.source_code,
            pass_source=saved.pass_source,
            pass_code=saved.pass_code,
            repaired_by=saved.repaired_by,
            by_rounding=saved.by_rounding,
            is_lasting=saved.lasting,
            raised=_raised(saved.error) if saved.error else None,
            probe=None if saved.probe is None else self._probes[saved.probe],
            call=saved.call,
            ranks=saved.ranks,
        )


def _kind(saved: str) -> Kind:
    _require(saved in get_args(Kind), f"there is no finding of kind {saved!r:.40}")
    return cast(Kind, saved)


def _compared(saved: schema.Compared) -> Compared:
    _require(saved[1] in ASPECTS and saved[3] in get_args(Agreement), "a record has an unknown row")
    return Compared(*cast(Any, saved))


def _reasons(saved: Iterable[schema.Gap]) -> tuple[Reason, ...]:
    """A kind that this release does not know is still a gap."""
    return tuple(Reason(cast(ReasonKind, kind), text) for kind, text in saved)


def _raised(saved: schema.Error) -> Raised:
    return Raised(
        type_name=saved.type,
        summary=saved.summary,
        outcome=saved.outcome,
        is_fatal=saved.fatal,
        was_tried=saved.tried,
        frames=tuple(TracebackLine(*frame) for frame in saved.frames),
    )


def _pass_error(saved: schema.Failure) -> PassError:
    return PassError(_raised(saved.error), node=saved.node, is_own=saved.own, hint=saved.hint)


def _loss(saved: schema.Noise) -> Loss:
    return Loss(saved.snr, saved.min_snr, tuple(NodeLoss(*node) for node in saved.nodes))


def _partitioning(saved: schema.Partitioning, stages: int) -> Partitioning:
    _require(0 <= saved.stage < stages, "a partitioning names a stage that is not there")
    nodes = tuple(codec.converted(each, Assignment) for each in saved.nodes)
    return codec.converted(saved, Partitioning, nodes=nodes)


def _policy(saved: schema.Terms) -> Policy:
    return Policy(
        is_builtin=saved.builtin,
        is_repeatable=saved.repeatable,
        min_snr=saved.min_snr,
        waived=frozenset(cast(Any, saved.waived)),
    )


def _source(saved: schema.Pass) -> Finished:
    code = SavedCode(saved.path, saved.line, saved.code, saved.patch, saved.patch_code)
    return Finished(saved.name, code, policy=replace(_policy(saved.terms), is_repeatable=False))


def _lineage(saved: schema.Lineage) -> Lineage:
    return Lineage(
        same=saved.same,
        counterparts=saved.counterparts,
        origins=saved.origins,
        bodies={path: (old, _lineage(body)) for path, (old, body) in saved.bodies.items()},
        guessed=saved.guessed,
        edits=tuple(
            Edit(e.kind, PassLine(e.path, e.line, e.code), e.new, e.old, e.bypassed)
            for e in saved.edits
        ),
    )


# Every name and position must mean something, since the views look them up much later.


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _require_known_nodes(lineage: Lineage, after: Program, before: Program) -> None:
    pairs = [*lineage.same.items(), *lineage.origins.items()]
    pairs += [(new, old) for new, olds in lineage.counterparts.items() for old in olds]
    known = all(new in after.nodes and old in before.nodes for new, old in pairs)
    _require(known, "a stage names a node that is not there")


def _require_placed(stage: JudgedStage) -> JudgedStage:
    placed = all(0 <= fault.finding.stage_index <= stage.index for fault in stage.faults)
    _require(placed, "a finding names a stage that is not there")
    return stage

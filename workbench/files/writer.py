"""From the engine's objects to the records of a file, field by field. `reader.py` goes back."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.engine.follower import Follower
from workbench.engine.pipeline import Pipeline
from workbench.engine.plan import Entry
from workbench.engine.stage import JudgedStage
from workbench.errors import Raised
from workbench.execution.conditions import working_conditions
from workbench.execution.randomness import RandomState
from workbench.execution.scenario import StatefulInputs
from workbench.files import codec, container, privacy, schema
from workbench.files.exported import write_exported
from workbench.files.graphs import GraphWriter
from workbench.files.parts import FileParts, LoweringParts
from workbench.files.tensors import TensorWriter
from workbench.files.values import ValueWriter, switches
from workbench.graph.inputs import Inputs
from workbench.graph.program import Program
from workbench.graph.run import Run, Slot
from workbench.investigate.repro.report import versions
from workbench.investigate.scenarios.calls.call_sequence import CallSequence
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.investigate.scenarios.probes.probe_set import ProbeSet
from workbench.lineage.lineage import Lineage
from workbench.recording.step import (
    Eager,
    FailedStep,
    PassError,
    PassStep,
    Policy,
    Step,
    invocation_of,
)
from workbench.results.finding import Finding
from workbench.results.loss import Loss
from workbench.results.partitions import Partitioning
from workbench.results.probe import Probe
from workbench.results.reasons import Reason
from workbench.results.stage import Fault, StageResult
from workbench.tensors.values import is_plain, leaves, map_tensors
from workbench.views.model.listing import code_of

_LIFTED_AGAIN = ("ATEN", "TRAINING")  # A program in these dialects is made anew from its module.


def write(parts: FileParts, target: Path, weights: bool) -> Path:
    with working_conditions():
        container.write(target, _Writer(bool(weights)).contents(parts))
    return target


class _Writer:
    """The tables of a file that is being written."""

    def __init__(self, weights: bool) -> None:
        self._values = ValueWriter(TensorWriter(weights))
        self._modules = GraphWriter(self._values)
        self._graphs: dict[Program, tuple[int, schema.Graph]] = {}
        self._probes: dict[int, tuple[int, schema.Probe, Probe]] = {}  # Equal ones may differ.
        self._places: dict[schema.Place, int] = {}
        self._findings: dict[schema.Finding, int] = {}
        self._empty = functools.cache(functools.partial(torch.empty_strided, device="meta"))

    def contents(self, parts: FileParts) -> container.Contents:
        devices = (lowering.checked.pipeline.scenario.device for lowering in parts.lowerings)
        lowerings = tuple(map(self._lowering, parts.lowerings))
        file = schema.File(
            kind=parts.kind,
            lowerings=lowerings,
            notes=parts.notes,
            gaps=_gaps(parts.unchecked),
            calls=parts.calls,
            breaks=tuple(codec.converted(b, schema.GraphBreak) for b in parts.frames.breaks),
            recompiles=tuple(codec.converted(r, schema.Recompile) for r in parts.frames.recompiles),
            listings=tuple(codec.converted(f, schema.Listing) for f in parts.frames.listings),
            environment=versions(next(devices, torch.device("cpu"))),
            graphs=tuple(graph for _, graph in self._graphs.values()),
            places=tuple(self._places),
            findings=tuple(self._findings),
            probes=tuple(probe for _, probe, _ in self._probes.values()),
        )
        values, modules = self._values, self._modules
        filters = privacy.for_sharing(None if values.with_data else values.withheld)
        data = codec.encode(file, schema.File, filters) | values.tensors.tables()
        data |= {"modules": modules.modules, "shared": modules.shared}
        return container.Contents(data, values.tensors.blobs)

    # Stages and passes

    def _lowering(self, parts: LoweringParts) -> schema.Lowering:
        checked, plan = parts.checked, parts.plan
        steps, faults = checked.pipeline.steps, checked.stages[-1].faults
        covered = _same_start(checked._covered, steps)
        # After an interrupt, the other graphs may have been through passes that have gone since.
        others = [each.at(each.pipeline.up_to(max(covered - 1, 0))) for each in checked.others]
        return schema.Lowering(
            title=parts.title,
            passes=tuple(_pass(entry, entry in plan.done) for entry in plan.entries),
            traces=tuple(map(self._trace, (checked, *others))),
            calls=self._calls(checked.calls, (checked, *others)) if checked.calls else None,
            costs=tuple(codec.converted(each, schema.Cost) for each in parts.costs),
            partitioning=_partitioning(parts.partitioning) if parts.partitioning else None,
            statuses=tuple(stage.result.status(faults) for stage in checked.stages),
            findings=tuple(self._finding(fault.finding) for fault in faults),
        )

    def _trace(self, checked: CheckedPipeline) -> schema.Trace:
        pipeline, steps = checked.pipeline, checked.pipeline.steps
        example = replace(
            self._scenario(pipeline, len(steps), pipeline.judge.eager),
            inputs=tuple(map(self._inputs, pipeline.scenario.calls)),
        )
        invocation = invocation_of(steps)
        options = switches(invocation.options) if invocation else {}
        return schema.Trace(
            stages=tuple(map(self._stage, pipeline.stages)),
            conditions=self._conditions(pipeline),
            example=example,
            probes=self._probe_set(checked.probes, steps) if checked.probes else None,
            covered=_same_start(checked._covered, steps),
            whole_call=self._result(checked.whole_call) if checked.whole_call else None,
            unreached=_gaps(checked.unreached),
            compiler=invocation.compiler if invocation else None,
            options={name: self._values.write(item) for name, item in options.items()},
        )

    def _stage(self, stage: JudgedStage) -> schema.Stage:
        step = stage.step
        kind: Any = "no_graph" if isinstance(step, FailedStep) else "graph"
        of_pass = step if isinstance(step, PassStep) else None
        return schema.Stage(
            name=step.name,
            kind="compiled" if stage.is_compiled else kind if stage.index else "trace",
            graph=self._graph(step.program),
            lineage=_lineage(step.lineage),
            matched=None if stage.lineage == step.lineage else _lineage(stage.lineage),
            terms=_terms(step.policy),
            changed=step.changed,
            reported_change=of_pass.reported_change if of_pass else None,
            failure=_failure(step.error) if isinstance(step, FailedStep) and step.error else None,
            signature_error=_error(step.signature_error) if step.signature_error else None,
            notes=step.notes,
            gaps=_gaps(step.unchecked),
            warnings=tuple(map(self._finding, of_pass.warnings if of_pass else ())),
            seconds=step.seconds,
            generated=tuple(
                schema.Kernel(
                    name=kernel.name,
                    source=kernel.source if self._values.with_data else "",
                    language=kernel.language,
                    nodes=kernel.nodes,
                )
                for kernel in step.generated
            ),
        )

    def _graph(self, program: Program) -> int:
        if program not in self._graphs:
            exported = program.exported
            graph = schema.Graph(
                module=self._modules.write_program(program),
                places={
                    prefix + name: self._place(body, name)
                    for prefix, body in program.walk()
                    for name in body.nodes
                },
                exported=write_exported(exported, self._modules, self._values)
                if exported and exported.dialect not in _LIFTED_AGAIN
                else None,
            )
            self._graphs[program] = len(self._graphs), graph
        return self._graphs[program][0]

    def _place(self, program: Program, name: str) -> int:
        place = program.place(name)
        record = schema.Place(
            stack_trace=place.stack_trace, module=place.module, phase=place.phase, link=place.link
        )
        return self._places.setdefault(record, len(self._places))

    def _conditions(self, pipeline: Pipeline) -> schema.Conditions:
        scenario, tolerance = pipeline.scenario, pipeline.judge.tolerance
        random: Any = scenario.random_start
        if isinstance(random, RandomState):
            random = [random.of_torch, random.of_python, random.of_numpy]
        return schema.Conditions(
            home=str(scenario.home),
            device=str(scenario.device),
            device_is_asked_for=scenario.device_is_asked_for,
            grad=scenario.grad,
            autocast={kind: self._values.write(dtype) for kind, dtype in scenario.autocast},
            random=self._values.write(random) if self._values.with_data else None,
            gradients=scenario.gradients,
            gradients_of=scenario.gradients_of,
            precision=self._values.write(scenario.precision),
            is_example=scenario.is_example,
            reuse=pipeline.judge.runner.reuse,
            tolerance=(tolerance.rtol, tolerance.atol) if tolerance else None,
        )

    # Inputs, and what the stages gave on them

    def _scenario(self, pipeline: Pipeline | None, count: int, eager: Eager) -> schema.Scenario:
        """Of the first `count` stages. A probe or call that has met none has no pipeline yet."""
        record = schema.Eager(
            results=self._results(eager.run) if eager.run else None,
            structure=eager.run.structure if eager.run else None,
            notes=eager.notes,
            gaps=_gaps(eager.unchecked),
        )
        if pipeline is None:
            return schema.Scenario(eager=record)
        runs: dict[int, tuple[int, schema.Run]] = {}  # Stages that change nothing share one.
        checks, baseline = [], pipeline.judge.baseline
        for stage in pipeline.stages[:count]:
            if stage.run is not None and id(stage.run) not in runs:
                runs[id(stage.run)] = len(runs), self._run(stage.run, stage.is_compiled)
            row = None if stage.run is None else runs[id(stage.run)][0]
            checks.append(self._check(stage, pipeline, row))
        return schema.Scenario(
            eager=record,
            baseline=None if baseline is eager.run else self._results(baseline),
            checks=tuple(checks),
            runs=tuple(run for _, run in runs.values()),
        )

    def _check(self, stage: JudgedStage, pipeline: Pipeline, run: int | None) -> schema.Check:
        start = pipeline.judge.runner.starts.get(stage.program)
        return replace(
            self._result(stage.result),
            confirmed=stage.confirmed,
            run=run,
            start=self._inputs(start) if start else None,
            received=self._values.data(pipeline.scenario.received.get(stage.program)),
        )

    def _result(self, result: StageResult) -> schema.Check:
        return schema.Check(
            faults=self._faults(result.faults),
            gaps=_gaps(result.unchecked),
            compared=tuple(
                (r.slot, r.aspect, r.against, r.result, r.scenario) for r in result.compared
            ),
            ran=result.ran,
            changed=result.changed,
            lossy=result.is_lossy,
            runs_backward=result.runs_backward,
            notes=result.notes,
            stale=dict(result.stale),
            noise=_noise(result.loss) if result.loss else None,
            drift=result.drift,
            pass_seconds=result.pass_seconds,
            check_seconds=result.check_seconds,
        )

    def _run(self, run: Run, is_compiled: bool) -> schema.Run:
        def form(tensor: Tensor) -> Tensor:
            return self._empty(tensor.shape, tensor.stride(), dtype=tensor.dtype)

        values = run.outline if run.is_evicted else {n: s.value for n, s in run.steps.items()}
        return schema.Run(
            forms={
                name: self._values.write(map_tensors(form, value))
                for name, value in values.items()
                if _has_form(value)
            },
            crashes=tuple(run.crashes),
            results=self._results(run) if is_compiled else None,
        )

    def _results(self, run: Run) -> tuple[schema.Result, ...]:
        return tuple(
            schema.Result(
                slot=_slot(slot),
                label=result.label,
                value=self._values.data(result.value),
                node=result.node,
                initial=self._values.data(result.initial),
                written=result.written,
            )
            for slot, result in run.results.items()
        )

    def _inputs(self, inputs: Inputs) -> schema.Inputs:
        return schema.Inputs(
            values=self._values.inputs(inputs.values),
            names=inputs.names,
            state=self._named(inputs.state) if isinstance(inputs, StatefulInputs) else None,
        )

    def _named(self, values: Mapping[str, Any]) -> dict[str, schema.Value]:
        return {name: self._values.data(value) for name, value in values.items()}

    def _probe(self, probe: Probe) -> int:
        if id(probe) not in self._probes:
            record = schema.Probe(
                description=probe.description,
                family=probe.family,
                args=self._values.inputs(probe.args),
                kwargs=self._named(probe.kwargs),
                values=self._values.inputs(probe.values),
                call=probe.call,
            )
            self._probes[id(probe)] = len(self._probes), record, probe
        return self._probes[id(probe)][0]

    def _probe_set(self, probes: ProbeSet, steps: Sequence[Step]) -> schema.Probes:
        admitted = probes.admitted
        return schema.Probes(
            tried=tuple(self._follower(run, steps) for run in probes.runs),
            refused=tuple((self._probe(probe), why) for probe, why in admitted.refused.items()),
            untried=admitted.untried,
            unreached=tuple(admitted.unreached),
            default_decompositions=all(run.trusts_table for run in probes.runs),
        )

    def _follower(self, run: Follower, steps: Sequence[Step]) -> schema.Scenario:
        followed = run.followed[: _same_start((each.step for each in run.followed), steps)]
        refused = [schema.Check(refusal=each.refusal) for each in followed if each.refusal]
        scenario = self._scenario(run.judged, len(followed) - len(refused), run.eager)
        counted = (
            replace(
                self._result(each.result),
                confirmed=check.confirmed,
                run=check.run,
                start=check.start,
                received=check.received,
                remarks=each.remarks,
                carried=tuple((_slot(s), self._values.data(v)) for s, v in each.carried.items()),
                added=self._named(each.added),
            )
            for check, each in zip(scenario.checks, followed, strict=False)
        )
        return replace(scenario, probe=self._probe(run.probe), checks=(*counted, *refused))

    def _calls(self, calls: CallSequence, traces: Sequence[CheckedPipeline]) -> schema.Calls:
        rows = {each.pipeline.steps[0]: row for row, each in enumerate(traces)}
        made = []
        for run in calls.runs:
            row = rows[run.trace]
            sources, scenario = run.sources.items(), self._follower(run, traces[row].pipeline.steps)
            made.append(
                schema.Call(
                    trace=row,
                    scenario=replace(scenario, inputs=(self._inputs(run.inputs),)),
                    sources=tuple((_slot(slot), call, _slot(old)) for slot, (call, old) in sources),
                )
            )
        given = None if calls.given is None else rows[calls.given]
        return schema.Calls(made=tuple(made), given=given, gaps=_gaps(calls.unchecked))

    # Findings

    def _faults(self, faults: Iterable[Fault]) -> tuple[schema.Fault, ...]:
        return tuple(
            schema.Fault(
                finding=self._finding(fault.finding),
                nodes=tuple(sorted(fault.nodes)),
                repaired_at=fault.repaired_at,
            )
            for fault in faults
        )

    def _finding(self, finding: Finding) -> int:
        record = schema.Finding(
            kind=finding.kind,
            cause=finding.cause,
            severity=finding.severity,
            stage=finding.stage,
            stage_index=finding.stage_index,
            node=finding.node,
            op=finding.op,
            op_name=finding.op_name,
            sites=tuple(finding.sites),
            related=tuple(finding.related),
            removed=tuple(finding.removed),
            slots=tuple(sorted(map(_slot, finding.slots), key=str)),
            title=finding.title,
            detail=finding.detail,
            help=finding.help,
            module=finding.module,
            source=finding.source,
            source_code=finding.source_code,
            pass_source=finding.pass_source,
            pass_code=finding.pass_code,
            repaired_by=finding.repaired_by,
            by_rounding=finding.by_rounding,
            lasting=finding.is_lasting,
            error=_error(finding.raised) if finding.raised else None,
            probe=self._probe(finding.probe) if finding.probe else None,
            call=finding.call,
            ranks=tuple(finding.ranks),
        )
        return self._findings.setdefault(record, len(self._findings))


def _same_start(known: Iterable[Step], steps: Sequence[Step]) -> int:
    """How many of the first steps are still the same. After an interrupt, some are not."""
    return [*(a is b for a, b in zip(known, steps, strict=False)), False].index(False)


def _has_form(value: Any) -> bool:
    """A number may be data, as that of `item` is."""
    return all(
        leaf is None or (isinstance(leaf, Tensor) and is_plain(leaf)) for leaf in leaves(value)
    )


def _slot(slot: Slot) -> schema.Slot:
    return slot.kind, slot.key


def _gaps(reasons: Iterable[Reason]) -> tuple[schema.Gap, ...]:
    return tuple((reason.kind, reason.text) for reason in reasons)


def _error(raised: Raised) -> schema.Error:
    return schema.Error(
        type=raised.type_name,
        summary=raised.summary,
        outcome=raised.outcome,
        fatal=raised.is_fatal,
        tried=raised.was_tried,
        frames=tuple((f.function, f.path, f.line, f.code) for f in raised.frames),
    )


def _failure(error: PassError) -> schema.Failure:
    raised = _error(error.raised)
    return schema.Failure(error=raised, node=error.node, own=error.is_own, hint=error.hint)


def _noise(loss: Loss) -> schema.Noise:
    nodes = tuple((n.node, n.own_snr, n.snr, n.output_snr) for n in loss.nodes)
    return schema.Noise(snr=loss.snr, min_snr=loss.min_snr, nodes=nodes)


def _partitioning(partitioning: Partitioning) -> schema.Partitioning:
    nodes = tuple(codec.converted(each, schema.Assignment) for each in partitioning.nodes)
    return codec.converted(partitioning, schema.Partitioning, nodes=nodes)


def _terms(policy: Policy) -> schema.Terms:
    return schema.Terms(
        builtin=policy.is_builtin,
        repeatable=policy.is_repeatable,
        min_snr=policy.min_snr,
        waived=tuple(sorted(policy.waived)),
    )


def _pass(entry: Entry, is_done: bool) -> schema.Pass:
    code = code_of(entry.source.code)
    return schema.Pass(
        name=entry.source.name,
        terms=_terms(entry.source.policy),
        enabled=entry.enabled,
        done=is_done,
        path=code.path,
        line=code.line,
        code=code.text,
        patch=code.patch,
        patch_code=code.patch_code,
    )


def _lineage(lineage: Lineage) -> schema.Lineage:
    return schema.Lineage(
        same=lineage.same,
        counterparts=lineage.counterparts,
        origins=lineage.origins,
        bodies={path: (old, _lineage(body)) for path, (old, body) in lineage.bodies.items()},
        guessed=lineage.guessed,
        edits=tuple(
            schema.Edit(
                kind=edit.kind,
                path=edit.line.path,
                line=edit.line.number,
                code=edit.line.code,
                new=edit.new,
                old=edit.old,
                bypassed=edit.bypassed,
            )
            for edit in lineage.edits
        ),
    )

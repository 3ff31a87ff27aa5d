"""The judge: from a step and the stages before it to an immutable result."""

import time
from dataclasses import dataclass, field, replace

import torch.distributed as dist

from workbench.checks import metadata, plain
from workbench.checks.baked import with_baked_value
from workbench.checks.behaviour import unchecked_results
from workbench.checks.compare.comparison import compare
from workbench.checks.compare.pair import Pair
from workbench.checks.crash import crashes_in
from workbench.checks.drift import drift_note, unexplained_drift
from workbench.checks.explain.operators import registration_findings, unrun_notes, unrunnable_nodes
from workbench.checks.malformed import malformed_findings
from workbench.checks.opaque import opaque_work
from workbench.checks.raised import raised_finding
from workbench.engine.compiled_check import CompiledCheck
from workbench.engine.context import (
    as_expected,
    in_context,
    settle_expected_error,
    with_own_nonfinite,
)
from workbench.engine.faults import FaultTracker, placed_in
from workbench.engine.gradients import GradientCheck
from workbench.engine.graph_check import GraphCheck
from workbench.engine.recompiling import through_the_compiler
from workbench.engine.stage import JudgedStage, Stages, Terms
from workbench.errors import Raised, listed, raise_if_ours
from workbench.execution.cache import RunCache
from workbench.execution.conditions import holds_weights, working_conditions
from workbench.execution.hazards import OutOfMemory, memory_reason
from workbench.execution.runner import Runner
from workbench.graph.collectives import communicates
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.lineage.lineage import Lineage
from workbench.recording.step import CompiledStep, Eager, FailedStep, PassError, PassStep, Step
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.results.record import all_waived, missing_aspects, open_rows
from workbench.results.stage import Fault, StageResult, gaps_of, verdict_of
from workbench.tensors.comparison import Tolerance
from workbench.tensors.snr import NoiseBound


@dataclass(frozen=True)
class Judge:
    """The judge of steps in one scenario. It runs graphs, and never calls a pass."""

    runner: Runner
    eager: Eager
    baseline: Run  # The results that drift is measured from.
    tolerance: Tolerance | None
    cache: RunCache
    # The latest backward run. One only, as each holds every gradient.
    backward: dict[Program, Run] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def start(
        cls,
        step: Step,
        runner: Runner,
        eager: Eager,
        tolerance: Tolerance | None,
        budget: int | None = None,
        run: Run | None = None,
    ) -> tuple["Judge", JudgedStage]:
        """A judge, and the first graph held against the eager model. `run` is that graph's."""
        holds_weights(step.program.module)
        run = run or runner.run(step.program)
        # Another device has generators of its own.
        drew = runner.placement.moves and any(s.drew_from is not None for s in run.steps.values())
        baseline = Run({}, run.results) if eager.run is None or drew else eager.run
        judge = cls(runner, eager, baseline, tolerance, RunCache(runner.device, budget))
        with working_conditions():
            stage = judge._first(JudgedStage.unjudged(step, 0).with_run(run), run)
        judge.cache.admit(run, step.program, runner)
        return judge, stage

    def _first(self, stage: JudgedStage, run: Run) -> JudgedStage:
        started, program, eager = time.perf_counter(), stage.program, self.eager
        tracker, notes = FaultTracker([], stage), (*stage.step.notes, *eager.notes)
        pair = Pair(program, run, program, run, Lineage.unchanged(program), self.runner)
        crashes = crashes_in(pair)
        tracker.settle_crashes(list(map(as_expected, crashes)) if eager.raises else crashes, ())
        stage = stage.with_gaps(*unchecked_results(run), *eager.unchecked, *opaque_work(program))
        record, stale = all_waived("nothing"), {}
        if self.runner.scenario.is_example:  # A probe is admitted only if the trace holds on it.
            if eager.run and not (run.crashes or eager.unchecked):
                terms = self.runner, self.tolerance, stage.step.policy.waived
                report = plain.against_eager(eager.run, program, run, *terms)
                report = with_baked_value(report, eager.run, program, run, self.runner)
                tracker.add(report.findings)
                stage, record = stage.with_gaps(*report.unchecked), report.compared
            stale = metadata.stale_nodes(program, run)
            at_fault = {name for fault in tracker.faults for name in fault.nodes}
            report = registration_findings(program, run, stale, program.nodes, at_fault)
            tracker.add(report.findings)
            stage = stage.with_gaps(*report.unchecked)
            stale = dict.fromkeys(report.wrong_fakes, "fake") | stale
            if stage.step.policy.is_repeatable and not metadata.describes_inputs(program, stale):
                notes += ("the graph has no metadata for these inputs, so metadata is not checked",)
        drift = plain.drift(self.baseline, run)
        stage = stage.but(compared=record, notes=notes, stale=stale, drift=drift)
        stage = self._concluded([], stage, tracker)
        if self.runner.scenario.is_example and not eager.is_part:  # A probe may well overflow.
            stage = with_own_nonfinite(stage, eager.run is not None and not eager.unchecked)
        return stage.but(check_seconds=time.perf_counter() - started)

    def stage(self, earlier: Stages, step: Step) -> JudgedStage:
        """Judge the step that follows these stages."""
        started, stage = time.perf_counter(), JudgedStage.unjudged(step, len(earlier))
        with working_conditions(), self.cache.in_use():
            try:
                tracker = FaultTracker(earlier, stage)
                stage = self._concluded(earlier, self._checked(earlier, stage, tracker), tracker)
            except (OutOfMemory, MemoryError, RuntimeError) as error:
                faults = tuple(FaultTracker(earlier, stage).faults)
                stage = stage.but(faults=faults).with_gaps(memory_reason(error))
            if stage.run is not None and not stage.is_compiled:
                self.cache.admit(stage.run, step.program, self.runner)
        seconds = time.perf_counter() - started - stage.result.pass_seconds + step.seconds
        return stage.but(check_seconds=seconds)

    def _checked(self, earlier: Stages, stage: JudgedStage, tracker: FaultTracker) -> JudgedStage:
        step = stage.step
        if isinstance(step, CompiledStep):
            return CompiledCheck(earlier, stage, step.compiler, tracker, self).judged()
        if isinstance(step, FailedStep):
            return _without_graph(earlier, stage, step.error, tracker, self)
        tracker.add(step.warnings if isinstance(step, PassStep) else ())
        if reasons := self._obstacles(earlier[-1], step, tracker):
            return stage.with_gaps(*reasons)
        return (
            GraphCheck(earlier, stage, tracker, self).judged().with_gaps(*opaque_work(step.program))
        )

    def _concluded(self, earlier: Stages, stage: JudgedStage, tracker: FaultTracker) -> JudgedStage:
        """With its gradients and its faults. What the record does not prove becomes a gap."""
        stage = stage.but(faults=tuple(tracker.faults))
        if self.runner.scenario.gradients and not stage.is_compiled:
            stage = GradientCheck(earlier, stage, tracker, self).judged()
        if self.eager.raises and earlier:
            settle_expected_error(earlier, stage, tracker)
        known = {fault.finding.id for before in earlier[-1:] for fault in before.faults}
        stages = [*earlier, stage]
        faults = (f if f.finding.id in known else in_context(f, stages) for f in tracker.faults)
        stage = stage.but(faults=tuple(faults)).with_gaps(*tracker.unchecked)
        return stage.with_gaps(*unproven(stage.result, self.runner.scenario.gradients))

    def _obstacles(
        self, previous: JudgedStage, step: Step, tracker: FaultTracker
    ) -> tuple[Reason, ...]:
        """Why a graph cannot be run, if it cannot. Its defects go to the tracker."""
        if step.program is previous.program and previous.run:
            return ()
        count = None if step.signature_error else len(self.runner.inputs.values)
        found = malformed_findings(step.program, count, previous.program, step.lineage)
        if not found and step.signature_error:
            cause = f"the graph and its signature do not agree: {step.signature_error}"
            remedy = "update graph_signature with the graph"
            found = [Finding("malformed", cause, help=remedy, detail="signature")]
        if found:
            known = tracker.open("malformed", "crash") if previous.run is None else []
            defects = {tracker.faults[i].finding.detail for i in known}
            tracker.add(finding for finding in found if finding.detail not in defects)
            return (Reason("not_runnable", "the graph cannot be run"),)
        if not previous.step.signature_error:  # Or the broken graph was set aside, not repaired.
            tracker.repair(tracker.open("malformed"))
        nodes = unrunnable_nodes(step.program, self.runner.device.type != "meta")
        reasons = unrun_notes(step.program, nodes)
        if not reasons or step.policy.is_repeatable:
            return reasons
        # A compiler's dialect lasts for many stages, and one reason serves them all.
        earlier = tuple(r for r in previous.result.unchecked if r.kind == "not_runnable")
        text = f"the graph is in a dialect that eager execution cannot run: {reasons[0]}"
        return earlier[:1] or (Reason("not_runnable", text),)

    def confirmed(self, stages: Stages) -> JudgedStage:
        """The last stage, after one plain call of its generated code."""
        stage = replace(stages[-1], confirmed=True)
        self.backward.clear()
        if stages[-1].confirmed or stage.run is None or stage.run.crashes or stage.is_compiled:
            return stage
        if communicates(stage.program) and not dist.is_initialized():
            return stage.with_gaps(Reason("ranks", "with no ranks, no plain run was made"))
        with working_conditions():
            try:
                run = self.runner.run_plainly(stage.program, known=stage.run)
            except OutOfMemory as error:
                return stage.with_gaps(memory_reason(error))
            except Exception as error:
                raise_if_ours(error)
                return self._with_code_at_fault([*stages[:-1], stage], Raised.of(error))
            for cause in self._disagreements(run, stage.program, stage.run)[:1]:
                text = f"a plain run does not repeat the checked one: {cause}"
                stage = stage.with_gaps(Reason("plain_run", text))
            with self.cache.in_use():
                return self._held_against_eager([*stages[:-1], stage])

    def _disagreements(self, called: Run, program: Program, checked: Run) -> list[str]:
        if self.runner.reuse:
            # Float64 would side with the plain call, and take a wrongly reused value for noise.
            return [s.describe() for s in compare(called, checked).errors if not s.is_slight]
        placed = self.runner.placement.program(program)
        report = plain.differences_from(called, placed, checked, self.runner.scenario, None)
        return [finding.cause for finding in report.findings if finding.severity == "error"]

    def _held_against_eager(self, stages: Stages) -> JudgedStage:
        """Drift needs no word where a finding or a gap in some stage may account for it."""
        first, last, results = stages[0], stages[-1], [stage.result for stage in stages]
        is_open = any(fault.is_open and fault.finding.slots for fault in last.faults)
        is_waived = any("strides" in stage.step.policy.waived for stage in stages)
        is_green = not (verdict_of(last.faults) or gaps_of(results))
        if is_open or is_waived or not (is_green and first.run and last.run):
            return last
        bound = NoiseBound.across(stage.step.policy.min_snr for stage in stages if stage.changed)
        if sum(not result.exact for result in results[1:]) > 1:
            sides = first.program, first.run, last.run
            try:
                reasons = unexplained_drift(*sides, self.runner, bound or self.tolerance)
            except OutOfMemory as error:
                reasons = [memory_reason(error)]
            if reasons:
                return last.with_gaps(*reasons)
        note = drift_note(last.result.drift, self.tolerance, bound is not None)
        return last.but(notes=(*last.result.notes, *note))

    def _with_code_at_fault(self, stages: Stages, raised: Raised) -> JudgedStage:
        """Blame the first of the stages at the end whose generated code raises."""
        last = guilty = stages[-1]
        if any(f.is_open and f.finding.kind in ("shape", "crash") for f in last.faults):
            return last
        for earlier in reversed(stages[:-1]):
            if earlier.run is None or earlier.run.crashes:
                break
            try:
                self.runner.run_plainly(earlier.program)
                break
            except Exception as error:
                raise_if_ours(error)
                guilty = earlier
        cause = f"every node runs, but calling the generated code raises {raised}"
        remedy = "look in stage.graph_module.code for an argument that FX cannot write as Python"
        finding = Finding("crash", cause, help=remedy, detail=raised.type_name, raised=raised)
        return last.but(faults=(*last.faults, Fault(placed_in(guilty, finding), frozenset())))


def unproven(result: StageResult, needs_gradients: bool = False) -> list[Reason]:
    """The gap of a stage that would be green, and whose record does not bear that out."""
    findings = [f.finding for f in result.faults if f.is_open or f.repaired_at == result.index]
    if not result.ran or result.unchecked:
        return []
    if missing := missing_aspects(result.compared):
        return [Reason("not_compared", f"{listed(missing)} went uncompared")]
    if any(
        f.severity == "error" or f.repaired_by or f.stage_index == result.index for f in findings
    ):
        return []
    for row in open_rows(result.compared):
        return [Reason("not_compared", f"nothing accounts for {row.slot} in its {row.aspect}")]
    if needs_gradients and not result.runs_backward:
        return [Reason("not_compared", "its gradients went uncompared")]
    return []


def _without_graph(
    earlier: Stages,
    stage: JudgedStage,
    error: PassError | None,
    tracker: FaultTracker,
    terms: Terms,
) -> JudgedStage:
    """The stage keeps the graph that it was given, and with it that graph's run."""
    previous = earlier[-1]
    stage = replace(stage, run=previous.run, confirmed=previous.confirmed)
    stage = stage.but(stale=previous.result.stale, drift=previous.result.drift)
    if error and (broken := first_broken(earlier)) and not error.is_own:
        text = f"the pass fails on the graph that `{earlier[broken].name}` broke: {error.raised}"
        return stage.with_gaps(Reason("broken_input", text))
    if error:
        finding, policy = (
            raised_finding(error, previous.program, stage.step.policy),
            stage.step.policy,
        )
        if policy.is_builtin and not policy.is_repeatable:
            finding = through_the_compiler(finding, earlier, terms) or finding
        tracker.add([finding])
    return stage


def first_broken(stages: Stages) -> int:
    """The position of the stage since which the graph crashes or is malformed, or else 0."""
    findings = (fault.finding for fault in stages[-1].faults if fault.is_open)
    return next((f.stage_index for f in findings if f.kind in ("crash", "malformed")), 0)

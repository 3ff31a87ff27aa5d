"""The record of a backend's stage."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from workbench.checks import plain
from workbench.checks.behaviour import unchecked_results
from workbench.checks.explain.explanation import listed
from workbench.checks.form import output_count_line
from workbench.checks.locate.pair import Report
from workbench.engine.backends import findings
from workbench.engine.backends.narrowing import Narrower
from workbench.engine.backends.trial import Outcome, beyond_rounding, compile_and_call, results_of
from workbench.engine.faults import FaultTracker
from workbench.execution.runner import Runner
from workbench.graph.lineage import Lineage
from workbench.graph.program import CALLS
from workbench.graph.run import NodeRun, Result, Run, Slot
from workbench.graph.subgraph import Cutter, whole
from workbench.recording.backend import Backend
from workbench.results.finding import Finding
from workbench.results.stage import StageRecord
from workbench.tensors.comparison import Tolerance, equal
from workbench.tensors.values import identity

_ONLY_RESULTS = "only the results are compared; the values inside compiled code cannot be seen"


class BackendRecord(StageRecord):
    """Holds the graph that was compiled. Of its calls, only those that give outputs have values."""


class BackendJudge:
    def __init__(
        self,
        records: Sequence[StageRecord],
        step: Backend,
        runner: Runner,
        eager: Run,
        tolerance: Tolerance | None,
    ) -> None:
        self._records, self._step = records, step
        self._runner, self._eager, self._tolerance = runner, eager, tolerance
        self._given = records[-1]
        self._base = next(record for record in reversed(records) if record.run is not None)
        assert self._base.run is not None
        self._reference = self._base.run

    def stage(self, name: str) -> BackendRecord:
        program, started = self._given.program, time.perf_counter()
        record = BackendRecord(len(self._records), name, program, Lineage.unchanged(program))
        record.confirmed = True
        tracker = FaultTracker(self._records, record)
        if obstacle := self._obstacle():
            record.unchecked = (obstacle,)
        else:
            outcome = self._step.known.get(program) or self._call()
            record.pass_seconds = time.perf_counter() - started
            report = self._judge(outcome, record)
            tracker.add(report.findings)
            record.unchecked = tuple(report.unchecked)
        record.faults = tuple(tracker.faults)
        record.check_seconds = time.perf_counter() - started - record.pass_seconds
        return record

    def _obstacle(self) -> str | None:
        for fault in self._given.faults:
            if fault.is_open and fault.finding.kind in ("crash", "malformed"):
                return f"the backend is not judged on the graph that `{fault.finding.stage}` broke"
        if self._runner.device.type == "meta":
            return "the tensors hold no data for the backend to run on"
        return None

    def _call(self) -> Outcome:
        program = self._given.program
        subgraph = whole(program, self._runner.placement.value(self._runner.inputs.values))
        outcome = compile_and_call(self._step.function, subgraph, self._runner)
        # The subgraph takes tensors only, so its inputs have other positions.
        state = {
            Slot("input", program.placeholders.index(subgraph.sources[int(slot.key)]))
            if slot.kind == "input"
            else slot: value
            for slot, value in outcome.state.items()
        }
        return replace(outcome, state=state)

    def _judge(self, outcome: Outcome, record: BackendRecord) -> Report:
        reference, can_narrow = self._reference, self._base is self._given
        if outcome.error is not None:
            search = self._search(outcome, False) if can_narrow else None
            return Report([search.where_it_raises(outcome) if search else findings.raised(outcome)])
        results = results_of(outcome, reference)
        if results is None:
            count = sum(result.node is not None for result in reference.outputs.values())
            remedy = "return one value for each of the graph's outputs, in their order"
            line = output_count_line(count, len(outcome.outputs))
            return Report([Finding("shape", line, help=remedy)])
        record.run, record.notes = self._run_of(results, can_narrow), (_ONLY_RESULTS,)
        record.drift = plain.drift(self._eager, record.run)
        record.exact = all(equal(r.value, reference.results[s].value) for s, r in results.items())
        program = self._runner.placement.program(self._base.program)
        report = Report()
        if symptoms := beyond_rounding(results, program, reference, self._tolerance):
            search = self._search(outcome, all(s.kind == "mutation" for s in symptoms))
            report = search.where_it_differs(symptoms)
            if not can_narrow:
                report.findings = [self._across_stages_not_run(f) for f in report.findings]
        report.unchecked += unchecked_results(reference)
        if hidden := [s for s, r in reference.results.items() if r.written and s not in results]:
            names = listed(str(slot.key) for slot in hidden)
            report.unchecked.append(f"the backend's own copy of {names} cannot be seen")
        return report

    def _search(self, outcome: Outcome, watches_state: bool) -> findings.Search:
        runner, tolerance = self._runner, self._tolerance
        cutter = Cutter(self._base.program, self._reference, flat=True)
        narrower = Narrower(
            self._step.function, cutter, runner, tolerance, outcome.failure, watches_state
        )
        return findings.Search(narrower, cutter, runner, tolerance)

    def _across_stages_not_run(self, finding: Finding) -> Finding:
        """The search was made in the last graph that ran, whose names may mean other nodes now."""
        skipped = [r.name for r in self._records[self._base.index + 1 : self._given.index + 1]]
        lines = [
            finding.cause,
            f"this is against `{self._base.name}`: {listed(skipped)} could not be run, "
            "and may be at fault instead",
        ]
        return Finding(finding.kind, "\n".join(lines), finding.severity, slots=finding.slots)

    def _run_of(self, results: Mapping[Slot, Result], same_graph: bool) -> Run:
        program, reference = self._given.program, self._reference
        steps = {name: NodeRun() for name in program.nodes}
        if not same_graph:
            return Run(steps, {slot: replace(r, node=None) for slot, r in results.items()})
        for name, node in program.nodes.items():
            if node.op not in (*CALLS, "output"):
                steps[name] = reference.steps[name]
        for slot, result in results.items():
            old = reference.results[slot]
            if old.node and identity(reference.steps[old.node].value) == identity(old.value):
                steps[old.node] = NodeRun(result.value, has_value=True)
        return Run(steps, dict(results))

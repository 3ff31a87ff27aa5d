"""Judging a backend's stage."""

import time
from collections.abc import Mapping
from dataclasses import replace

from workbench.checks import plain
from workbench.checks.behaviour import unchecked_results
from workbench.checks.explain.explanation import listed
from workbench.checks.form import output_count_line
from workbench.checks.locate.pair import Report
from workbench.engine.backends import findings
from workbench.engine.backends.narrowing import Narrower
from workbench.engine.backends.trial import compile_and_call, differences, results_of
from workbench.engine.faults import FaultTracker
from workbench.engine.stage import JudgedStage, Stages, last_that_ran
from workbench.execution.runner import Runner
from workbench.graph.program import CALLS
from workbench.graph.run import NodeRun, Result, Run, Slot
from workbench.graph.subgraph import Cutter, whole
from workbench.recording.step import CompiledCall, Compiler
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.tensors.comparison import Tolerance, equal
from workbench.tensors.values import identity

_ONLY_RESULTS = "only the results are compared; the values inside compiled code cannot be seen"


class BackendJudge:
    """The check of compiled code. Only the calls that give outputs have values."""

    def __init__(
        self,
        earlier: Stages,
        compiler: Compiler,
        runner: Runner,
        baseline: Run,
        tolerance: Tolerance | None,
    ) -> None:
        self._earlier, self._compiler = earlier, compiler
        self._runner, self._baseline, self._tolerance = runner, baseline, tolerance
        self._given = earlier[-1]
        self._base, self._reference = last_that_ran(earlier)

    def judged(self, stage: JudgedStage, tracker: FaultTracker) -> JudgedStage:
        if stage.program is not self._given.program:
            stage = self._go_back(stage)
        if obstacle := self._obstacle():
            return stage.doubted(obstacle)
        started = time.perf_counter()
        called = self._placed(self._compiler.seen) if self._compiler.seen else self._call()
        stage = stage.but(pass_seconds=time.perf_counter() - started)
        report, run = self._judge(called)
        tracker.add(report.findings)
        if run is not None:
            drift = plain.drift(self._baseline, run)
            stage = stage.with_run(run).but(
                notes=(*stage.result.notes, _ONLY_RESULTS), drift=drift, exact=report.exact
            )
        return stage.doubted(*report.unchecked)

    def _go_back(self, stage: JudgedStage) -> JudgedStage:
        self._given = next(each for each in self._earlier if each.program is stage.program)
        self._base, self._reference = last_that_ran(self._earlier[: self._given.index + 1])
        return stage.but(notes=(f"it is held against the graph of `{self._given.name}`",))

    def _placed(self, called: CompiledCall) -> CompiledCall:
        place = self._runner.placement.value
        return replace(called, outputs=place(called.outputs), state=place(dict(called.state)))

    def _obstacle(self) -> Reason | None:
        for fault in self._given.faults:
            if fault.is_open and fault.finding.kind in ("crash", "malformed"):
                text = f"the backend is not judged on the graph that `{fault.finding.stage}` broke"
                return Reason("broken_input", text)
        if self._runner.device.type == "meta":
            return Reason("no_data", "the tensors hold no data for the backend to run on")
        return None

    def _call(self) -> CompiledCall:
        program = self._given.program
        assert self._compiler.function is not None
        subgraph = whole(program, self._runner.placement.value(self._runner.inputs.values))
        called = compile_and_call(self._compiler.function, subgraph, self._runner)
        # The subgraph takes tensors only, so its inputs have other positions.
        state = {
            Slot("input", program.placeholders.index(subgraph.sources[int(slot.key)]))
            if slot.kind == "input"
            else slot: value
            for slot, value in called.state.items()
        }
        return replace(called, state=state)

    def _judge(self, called: CompiledCall) -> tuple[Report, Run | None]:
        reference, can_narrow = self._reference, self._base is self._given
        can_compile = self._compiler.function is not None
        if called.error is not None:
            search = self._search(called, False) if can_narrow and can_compile else None
            return Report(
                [search.where_it_raises(called) if search else findings.raised(called)]
            ), None
        results = results_of(called, reference)
        if results is None:
            count = sum(result.node is not None for result in reference.outputs.values())
            remedy = "return one value for each of the graph's outputs, in their order"
            line = output_count_line(count, len(called.outputs))
            return Report([Finding("shape", line, help=remedy)]), None
        report = Report()
        symptoms, gaps = differences(
            results, self._base.program, reference, self._runner, self._tolerance
        )
        if symptoms and not can_compile:
            report = Report([findings.differing(symptoms)])
        elif symptoms:
            search = self._search(called, all(s.kind == "mutation" for s in symptoms))
            report = search.where_it_differs(symptoms)
            if not can_narrow:
                report.findings = [self._across_stages_not_run(f) for f in report.findings]
        report.unchecked += [*gaps, *unchecked_results(reference)]
        if hidden := [s for s, r in reference.results.items() if r.written and s not in results]:
            names = listed(str(slot.key) for slot in hidden)
            text = f"the backend's own copy of {names} cannot be seen"
            report.unchecked.append(Reason("opaque", text))
        report.exact = all(equal(r.value, reference.results[s].value) for s, r in results.items())
        return report, self._run_of(results, can_narrow)

    def _search(self, called: CompiledCall, watches_state: bool) -> findings.FaultSearch:
        runner, tolerance = self._runner, self._tolerance
        assert self._compiler.function is not None
        cutter = Cutter(self._base.program, self._reference, flat=True)
        narrower = Narrower(
            self._compiler.function, cutter, runner, tolerance, called.failure, watches_state
        )
        return findings.FaultSearch(narrower, cutter, runner, tolerance)

    def _across_stages_not_run(self, finding: Finding) -> Finding:
        """The search was made in the last graph that ran, whose names may mean other nodes now."""
        skipped = [r.name for r in self._earlier[self._base.index + 1 : self._given.index + 1]]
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

"""Holding compiled code against the graph that it was made from."""

import time
from collections.abc import Hashable
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from workbench.checks import plain
from workbench.checks.behaviour import unchecked_results
from workbench.checks.compare.comparison import compare
from workbench.checks.compare.pair import Report
from workbench.checks.compare.symptoms import Symptom
from workbench.checks.explain.explanation import with_line
from workbench.engine.backends import crashes, findings
from workbench.engine.backends.narrowing import Narrower
from workbench.engine.backends.trial import (
    OF_STORAGE,
    CompiledCode,
    aligned,
    compare_with_graph,
    rounding_note,
    unseen_writes,
)
from workbench.engine.compiled_gradients import gradient_report
from workbench.engine.faults import FaultTracker
from workbench.engine.recompiling import through_the_compiler
from workbench.engine.stage import JudgedStage, Stages, Terms, last_that_ran
from workbench.errors import Raised, listed
from workbench.graph.dialects import is_stand_in
from workbench.graph.program import CALLS
from workbench.graph.run import NodeRun, Run, Slot
from workbench.graph.subgraph import Cutter, whole
from workbench.recording.step import Compiler, Step
from workbench.results.finding import Finding
from workbench.results.generated import kernel_by_node
from workbench.results.reasons import Reason
from workbench.results.record import Aspect, Compared
from workbench.tensors.snr import NoiseBound
from workbench.tensors.values import aspect, identity, leaves, tensors_in

_ONLY_RESULTS = "only the results are compared; the values inside compiled code cannot be seen"
_OF_A_PATTERN = "this node is the work of a lowering pattern, and differs once it is compiled"
_WAIVE = 'if the backend does not promise that, pass waive=["{}"] to wb.backend'


@dataclass
class _InUse:
    """Code that has been called, kept for the next call of a sequence."""

    code: CompiledCode
    form: Hashable
    calls: tuple[int, ...]  # The identities of the calls that it has had.


_IN_USE = WeakKeyDictionary[Step, _InUse]()


class CompiledCheck:
    """The check of compiled code. What it finds goes to the tracker."""

    def __init__(
        self,
        earlier: Stages,
        stage: JudgedStage,
        compiler: Compiler,
        tracker: FaultTracker,
        terms: Terms,
    ) -> None:
        self._earlier, self._stage, self._compiler = earlier, stage, compiler
        self._tracker, self._terms, self._runner = tracker, terms, terms.runner
        self._tolerance = NoiseBound.across([stage.step.policy.min_snr]) or terms.tolerance
        self._waived: frozenset[str] = stage.step.policy.waived
        last = earlier[-1]
        self._given = next(each for each in (last, *earlier) if each.program is stage.program)
        self._base, self._reference = last_that_ran(earlier[: self._given.index + 1])
        if self._given is not last:
            self._stage = stage.but(
                notes=(f"it is held against the graph of `{self._given.name}`",)
            )

    def judged(self) -> JudgedStage:
        if obstacle := self._obstacle():
            return self._stage.with_gaps(obstacle)
        started = time.perf_counter()
        called, compile_error = self._called()
        stage = self._stage.but(pass_seconds=time.perf_counter() - started)
        run = aligned(called, self._reference)
        if error := compile_error or called.error:
            report = Report([self._where_it_raises(error, compile_error is None)])
        else:
            report = self._report(run)
        self._add(report.findings)
        stage = stage.but(compared=report.compared).with_gaps(*report.unchecked)
        if error or run.output_count != self._reference.output_count:
            return stage
        notes = (*stage.result.notes, _ONLY_RESULTS, *self._rounding_note(run, stage))
        stage = stage.with_run(self._with_steps(run))
        stage = stage.but(notes=notes, drift=plain.drift(self._terms.baseline, run))
        is_right = not any(finding.severity == "error" for finding in report.findings)
        return self._with_gradients(stage, called) if is_right else stage

    def _obstacle(self) -> Reason | None:
        for fault in self._given.faults:
            is_broken = (
                fault.finding.kind in ("crash", "malformed") and not fault.finding.is_lasting
            )
            if fault.is_open and is_broken:
                text = f"the backend is not judged on the graph that `{fault.finding.stage}` broke"
                return Reason("broken_input", text)
        if not (self._compiler.function or self._compiler.was_watched):
            return Reason("opaque", "the backend is not at hand, so it was not run on this input")
        if self._runner.device.type == "meta":
            return Reason("no_data", "the tensors hold no data for the backend to run on")
        return None

    def _called(self) -> tuple[Run, Raised | None]:
        """The call, and what compiling raised."""
        compiler, runner, program = self._compiler, self._runner, self._given.program
        if compiler.was_watched:
            probed = compiler.probed.get(id(runner.inputs.values))
            if probed:
                self._waived |= OF_STORAGE
            seen, place = probed or compiler.seen or Run({}, {}), runner.placement.value
            values = place([result.value for result in seen.results.values()])
            pairs = zip(seen.results.items(), values, strict=True)
            placed = {slot: replace(result, value=value) for (slot, result), value in pairs}
            return replace(seen, results=placed, gradients=place(seen.gradients)), compiler.error
        start = runner.start_of(program)
        subgraph = whole(program, runner.placement.value(start.values), start.state)
        facts = tuple(aspect(start.values, name) for name in ("shape", "dtype", "strides"))
        constants = identity([v for v in leaves(start.values) if not tensors_in(v)])
        form, calls = (*facts, constants, runner.device), tuple(map(id, runner.scenario.calls))
        # Code that is compiled once and called often must be right on every call.
        kept = _IN_USE.get(self._stage.step)
        if not (kept and kept.form == form and kept.calls == calls[:-1]):
            assert compiler.function is not None
            kept = _InUse(CompiledCode.of(compiler.function, subgraph, runner), form, ())
        if not runner.scenario.is_example:
            _IN_USE[self._stage.step] = replace(kept, calls=calls)
        with runner.scenario.entered():
            called = kept.code.call(subgraph.values, runner.device)
        if kept.code.has_own_buffers:
            self._waived |= OF_STORAGE
        # The subgraph takes tensors only, so its inputs have other positions.
        results = {
            Slot("input", program.placeholders.index(subgraph.sources[int(slot.key)]))
            if slot.kind == "input"
            else slot: result
            for slot, result in called.results.items()
        }
        return replace(called, results=results), kept.code.error

    def _narrower(self, failure: Raised | None, watches_state: bool = False) -> Narrower:
        function = self._compiler.function
        assert function is not None
        cutter = Cutter(self._base.program, self._reference, flat=True)
        return Narrower(function, cutter, self._runner, self._tolerance, failure, watches_state)

    def _where_it_raises(self, error: Raised, has_compiled: bool) -> Finding:
        finding, program = crashes.raised(error, has_compiled), self._given.program
        found = finding
        if self._base is self._given and self._compiler.function:
            found = crashes.narrowed(finding, self._narrower(error), self._compiler.was_watched)
        if found.node is None and self._compiler.function and self._compiler.was_watched:
            stages = self._earlier[: self._given.index + 1]
            found = through_the_compiler(finding, stages, self._terms) or found
        if found.node is None:
            found = crashes.at_suspect(finding, program) or found
        return found if found.node else crashes.in_kernel(found, self._compiler.generated)

    def _report(self, run: Run) -> Report:
        reference, program = self._reference, self._base.program
        both, gaps = compare_with_graph(
            run, program, reference, self._runner, self._tolerance, self._waived | OF_STORAGE
        )
        record = both.record(self._base.name)
        for symptom in both.symptoms("structure"):
            remedy = "return one value for each of the graph's outputs, in their order"
            return Report([Finding("shape", symptom.line, help=remedy)], compared=record)
        report = self._located(both.symptoms("values", "writes"), run)
        report.unchecked += [*gaps, *unchecked_results(reference)]
        rows: list[Compared] = [row for row in record if row.aspect not in OF_STORAGE]
        if "writes" not in self._waived and (hidden := unseen_writes(run, reference)):
            text = f"the backend's own copy of {listed(str(s.key) for s in hidden)} cannot be seen"
            report.unchecked.append(Reason("opaque", text))
        found = plain.at_producers(
            both.symptoms("zero_signs"), self._given.program, self._nodes(run)
        )
        for name in ("strides", "aliasing"):
            found += self._of_storage(name, run, rows)
        errors = [finding for finding in found if finding.severity == "error"]
        if not any(finding.severity == "error" for finding in report.findings):
            report.findings = [*report.findings, *errors[:1]] or found
        return replace(report, compared=tuple(rows))

    def _of_storage(self, name: Aspect, run: Run, rows: list[Compared]) -> list[Finding]:
        """Compare strides or aliasing, against the last stage before any that waived them."""
        base, reference = self._base, self._reference
        waiving = [s for s in self._earlier[: base.index + 1] if name in s.step.policy.waived]
        if waiving:
            base, reference = last_that_ran(self._earlier[: max(waiving[0].index, 1)])
        both = compare(reference, run, waived=self._waived, aspects=[name])
        rows += both.record(base.name)
        found = plain.at_producers(both.errors, self._given.program, self._nodes(run))
        remedy = "" if self._compiler.was_watched else _WAIVE.format(name)
        return [replace(finding, help=remedy) for finding in found]

    def _nodes(self, run: Run) -> Run:
        """The run, or an empty one if its results name nodes of an earlier graph than the given."""
        return run if self._base is self._given else Run({}, {})

    def _located(self, symptoms: list[Symptom], run: Run) -> Report:
        if not symptoms:
            return Report()
        if self._compiler.function is None:
            named = self._nodes(run) if self._compiler.culprit else Run({}, {})
            first = plain.at_producers(symptoms, self._given.program, named)[0]
            return Report([replace(first, slots=frozenset(s.slot for s in symptoms))])
        narrower = self._narrower(None, all(symptom.kind == "mutation" for symptom in symptoms))
        search = findings.FaultSearch(narrower, self._runner, self._compiler.was_watched)
        report = search.where_it_differs(symptoms)
        if self._base is not self._given:
            report.findings = list(map(self._across_stages_not_run, report.findings))
        return report

    def _across_stages_not_run(self, finding: Finding) -> Finding:
        """The finding without its node, which belongs to the last graph that ran."""
        skipped = [r.name for r in self._earlier[self._base.index + 1 : self._given.index + 1]]
        lines = [
            finding.cause,
            f"this is against `{self._base.name}`: {listed(skipped)} could not be run, "
            "and may be at fault instead",
        ]
        return Finding(finding.kind, "\n".join(lines), finding.severity, slots=finding.slots)

    def _add(self, found: list[Finding]) -> None:
        compiler, nodes = self._compiler, self._stage.program.nodes
        for finding in found:
            is_error = finding.severity == "error"
            if is_error and finding.node in nodes and is_stand_in(nodes[finding.node].target):
                origin = next(s for s in self._earlier if finding.node in s.program.nodes)
                self._tracker.add([replace(with_line(finding, _OF_A_PATTERN), related=())], origin)
            elif is_error:
                kernel = kernel_by_node(compiler.generated).get(finding.node or "")
                code = kernel and f"its kernel `{kernel}` is in stage.generated and the Code tab"
                lines = [finding.cause, code, compiler.culprit, compiler.remark]
                cause = "\n".join(filter(None, lines))
                remedy = "; ".join(filter(None, [finding.help, compiler.help]))
                finding = replace(finding, cause=cause, help=remedy)
                guilty = next((s for s in self._earlier if s.name == compiler.culprit_stage), None)
                self._tracker.add([_at_output(finding, guilty) if guilty else finding], guilty)
            else:
                self._tracker.add([finding])

    def _with_gradients(self, stage: JudgedStage, called: Run) -> JudgedStage:
        """Compare gradients: a watched call's with the first graph's, or else on request."""
        compiler, is_asked = self._compiler, self._runner.scenario.gradients
        if "gradients" in self._waived:
            return stage.but(runs_backward=True)
        if any(gap.kind == "random" for gap in stage.result.unchecked):
            return stage
        if any(result.needs_grad is not None for result in called.results.values()):
            report = gradient_report(self._earlier[0], called, self._runner, self._tolerance)
            report.findings = [_at_output(each, self._given) for each in report.findings]
        elif is_asked and compiler.function and not compiler.was_watched:
            report = gradient_report(self._base, compiler.function, self._runner, self._tolerance)
        else:
            text = "the gradients of compiled code were not compared"
            return stage.with_gaps(Reason("gradients", text)) if is_asked else stage
        self._add(report.findings)
        return (
            stage.with_record(report.compared).but(runs_backward=True).with_gaps(*report.unchecked)
        )

    def _rounding_note(self, run: Run, own: JudgedStage) -> list[str]:
        """Why the code is far from the first graph, where no stage is at fault."""
        first, stages = self._earlier[0], (*self._earlier, own)
        # Only where every stage has been shown to differ by rounding at most.
        is_open = any(stage.result.is_lossy or stage.result.unchecked for stage in stages)
        if not self._compiler.was_watched or first.run is None or self._tracker.faults or is_open:
            return []
        placed = self._runner.placement.program(first.program)
        return list(filter(None, [rounding_note(run, placed, first.run, self._runner.scenario)]))

    def _with_steps(self, run: Run) -> Run:
        """The run with a step for each node. Only inputs, weights and results have values."""
        program, reference = self._given.program, self._reference
        steps = {name: NodeRun() for name in program.nodes}
        results = {s: r for s, r in run.results.items() if s.kind == "output" or r.written}
        if self._base is not self._given:
            return Run(steps, {slot: replace(r, node=None) for slot, r in results.items()})
        for name, node in program.nodes.items():
            if node.op not in (*CALLS, "output"):
                steps[name] = reference.steps[name]
        for slot, result in results.items():
            old = reference.results[slot]
            is_whole = old.node and identity(reference.steps[old.node].value) == identity(old.value)
            if old.node and is_whole and result is not old:
                steps[old.node] = NodeRun(result.value, has_value=True)
        return Run(steps, results)


def _at_output(finding: Finding, stage: JudgedStage) -> Finding:
    """The finding at the node that gives its result in another stage's graph."""
    results = stage.run.results if stage.run else {}
    name = next((results[slot].node for slot in sorted(finding.slots & results.keys())), None)
    op = name and str(stage.program.nodes[name].target)
    return replace(finding, node=name, op=op, sites=(name,) if name else ())

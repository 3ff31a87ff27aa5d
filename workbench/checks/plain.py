"""Holding a stage against an ordinary call: the eager model's, or its own generated code's."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from workbench.checks.compare.comparison import Comparison, compare
from workbench.checks.compare.pair import Report
from workbench.checks.compare.rounding import with_rounding_settled
from workbench.checks.compare.symptoms import Symptom, paired_results
from workbench.checks.explain.explanation import finding_at
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario
from workbench.graph.program import Program
from workbench.graph.run import Run, Slot
from workbench.results.finding import Finding, Kind
from workbench.results.record import EAGER
from workbench.tensors.comparison import Tolerance, relative_gap


def structure_finding(both: Comparison, symptom: Symptom, program: Program) -> Finding:
    """For an output with other containers, other keys or another number of values."""
    finding = replace(
        finding_at("shape", program, program.output, [symptom.line]), detail="structure"
    )
    if symptom.is_harmless:
        return replace(finding, severity="warning")
    slots = (slot for run in (both.old, both.new) for slot in (*run.outputs, *run.blocked))
    return replace(finding, slots=frozenset(slots))


def at_producers(symptoms: Iterable[Symptom], program: Program, run: Run) -> list[Finding]:
    """A finding of each kind at the node that gives the result, where no more can be said."""
    first: dict[Slot, Symptom] = {}
    for symptom in sorted(symptoms, key=lambda each: each.is_harmless):
        first.setdefault(symptom.slot, symptom)
    findings: dict[tuple[Kind, bool], Finding] = {}
    for slot, symptom in first.items():
        name = run.results[slot].node if slot in run.results else None
        key = symptom.kind, symptom.is_harmless
        finding = findings.get(key) or symptom.finding(finding_at(key[0], program, name, []))
        findings[key] = replace(finding, slots=finding.slots | symptom.slots)
    errors = [finding for finding in findings.values() if finding.severity == "error"]
    return errors or list(findings.values())


def differences_from(
    plain: Run,
    program: Program,
    run: Run,
    scenario: Scenario,
    tolerance: Tolerance | None,
    against: str = EAGER,
    waived: Collection[str] = (),
) -> Report:
    """A plain call has no nodes to compare, so a finding names the one that gives the result."""
    both = compare(plain, run, tolerance, waived)
    of_structure = both.symptoms("structure")
    if errors := [symptom for symptom in of_structure if not symptom.is_harmless]:
        return Report([structure_finding(both, errors[0], program)], compared=both.record(against))
    both, unchecked = with_rounding_settled(both, program, run, scenario)
    left = (symptom for symptom in both.symptoms() if symptom not in of_structure)
    both = both.settled((symptom, "close") for symptom in of_structure)
    return Report(at_producers(left, program, run), unchecked, both.record(against))


def drift(eager: Run, run: Run) -> float | None:
    """How far the outputs are from eager's, relative to their magnitude."""
    if run.crashes or eager.outputs.keys() != run.outputs.keys():
        return None
    pairs = (pair for slot, pair in paired_results(eager, run).items() if slot.kind == "output")
    gaps = [relative_gap(new.value, old.value) for new, old in pairs]
    return None if None in gaps else max(filter(None, gaps), default=0.0)


def against_eager(
    eager: Run,
    program: Program,
    run: Run,
    runner: Runner,
    tolerance: Tolerance | None,
    waived: Collection[str] = (),
) -> Report:
    """Eager ran on the model's own device. Another has other rounding and random numbers."""
    if runner.placement.moves:
        runner = runner.on(runner.placement.home)
        run = runner.run(program)
    remedy = "this comes from tracing, not from a pass; later stages are judged against this graph"
    placed = runner.placement.program(program)
    report = differences_from(eager, placed, run, runner.scenario, tolerance, waived=waived)
    report.findings = [
        replace(finding, cause=f"against the eager model, {finding.cause}", help=remedy)
        for finding in report.findings
    ]
    return report

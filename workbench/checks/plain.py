"""Holding a stage against an ordinary call: the eager model's, or its own generated code's."""

from dataclasses import replace

from workbench.checks.aliasing import sharing_changes
from workbench.checks.explain.explanation import finding_at
from workbench.checks.form import describe_form, layout_symptoms, structure_findings
from workbench.checks.locate.pair import Report
from workbench.checks.locate.symptoms import paired_results, symptoms_in
from workbench.checks.rounding import beyond_rounding
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.results.finding import Finding, Kind
from workbench.results.reasons import Reason
from workbench.tensors.comparison import Tolerance, relative_gap


def differences_from(
    plain: Run, program: Program, run: Run, scenario: Scenario, tolerance: Tolerance | None
) -> Report:
    """A plain call has no nodes to compare, so a finding names the one that gives the result."""
    of_structure = structure_findings(plain, run, program)
    if any(finding.severity == "error" for finding in of_structure):
        return Report(of_structure)
    results = paired_results(plain, run)
    symptoms, unchecked = symptoms_in(results, tolerance), list[Reason]()
    if tolerance is None:
        symptoms, unchecked = beyond_rounding(symptoms, program, run, scenario, is_old=False)
    found = {symptom.slot: (symptom.kind, symptom.describe()) for symptom in symptoms}
    for symptom in layout_symptoms(results):
        found.setdefault(symptom.slot, ("layout", describe_form(symptom)))
    for change in sharing_changes(plain, run):
        found.setdefault(change.slot, ("aliasing", change.line))
    findings: dict[Kind, Finding] = {}
    for slot, (kind, line) in found.items():
        name = run.results[slot].node if slot in run.results else None
        finding = findings.setdefault(kind, finding_at(kind, program, name, [line]))
        findings[kind] = replace(finding, slots=finding.slots | {slot})
    return Report(list(findings.values()), unchecked)


def drift(eager: Run, run: Run) -> float | None:
    """How far the outputs are from eager's, relative to their magnitude."""
    if run.crashes or eager.outputs.keys() != run.outputs.keys():
        return None
    pairs = (pair for slot, pair in paired_results(eager, run).items() if slot.kind == "output")
    gaps = [relative_gap(new.value, old.value) for new, old in pairs]
    return None if None in gaps else max(filter(None, gaps), default=0.0)


def against_eager(
    eager: Run, program: Program, run: Run, runner: Runner, tolerance: Tolerance | None
) -> Report:
    """Eager ran on the model's own device. Another has other rounding and random numbers."""
    if runner.placement.moves:
        runner = runner.on(runner.placement.home)
        run = runner.run(program)
    remedy = "this comes from tracing, not from a pass; later stages are judged against this graph"
    report = differences_from(
        eager, runner.placement.program(program), run, runner.scenario, tolerance
    )
    report.findings = [
        replace(finding, cause=f"against the eager model, {finding.cause}", help=remedy)
        for finding in report.findings
    ]
    return report

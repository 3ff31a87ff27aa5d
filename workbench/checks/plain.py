"""Holding a stage against an ordinary call: the eager model's, or its own generated code's."""

from dataclasses import replace

from workbench.checks.aliasing import sharing_changes
from workbench.checks.explain.explanation import finding_at
from workbench.checks.form import describe_form, layout_symptoms, output_count_line
from workbench.checks.locate.replay import all_rounding, judge_nodes
from workbench.checks.locate.symptoms import Symptom, paired_results, symptoms_in
from workbench.execution.float64 import Float64Region
from workbench.execution.placement import Placement
from workbench.execution.runner import Runner
from workbench.graph.program import Program
from workbench.graph.run import Run, Slot
from workbench.results.finding import Finding, Kind
from workbench.tensors.comparison import Tolerance, equal, relative_gap
from workbench.tensors.values import identity


def differences_from(
    plain: Run, program: Program, run: Run, tolerance: Tolerance | None
) -> list[Finding]:
    """A plain call has no nodes to compare, so a finding names the one that gives the result."""
    if len(plain.outputs) != len(run.outputs):
        line = output_count_line(len(plain.outputs), len(run.outputs))
        return [finding_at("shape", program, program.output, [line])]
    results = paired_results(plain, run)
    precise = Float64Region(program, run.steps, lambda _: False)
    found: dict[Slot, tuple[Kind, str]] = {}
    for symptom in symptoms_in(results, tolerance):
        if tolerance or not _is_rounding(symptom, run, precise):
            found[symptom.slot] = symptom.kind, symptom.describe()
    for symptom in layout_symptoms(results):
        found.setdefault(symptom.slot, ("layout", describe_form(symptom)))
    for change in sharing_changes(plain, run):
        found.setdefault(change.slot, ("aliasing", change.line))
    findings: dict[Kind, Finding] = {}
    for slot, (kind, line) in found.items():
        name = run.results[slot].node if slot in run.results else None
        finding = findings.setdefault(kind, finding_at(kind, program, name, [line]))
        findings[kind] = replace(finding, slots=finding.slots | {slot})
    return list(findings.values())


def _is_rounding(symptom: Symptom, run: Run, precise: Float64Region) -> bool:
    name, value = symptom.new.node, symptom.new.value
    if (
        symptom.difference != "values"
        or name is None
        or identity(run.steps[name].value) != identity(value)
    ):
        return False
    return all_rounding(judge_nodes(symptom.old.value, value, (precise, name), (precise, name)))


def drift(eager: Run, run: Run) -> float | None:
    """How far the outputs are from eager's, relative to their magnitude."""
    if run.crashes or eager.outputs.keys() != run.outputs.keys():
        return None
    gaps = [
        relative_gap(result.value, eager.outputs[slot].value)
        for slot, result in run.outputs.items()
    ]
    return None if None in gaps else max(filter(None, gaps), default=0.0)


def against_eager(
    eager: Run, program: Program, run: Run, runner: Runner, tolerance: Tolerance | None
) -> list[Finding]:
    """Eager ran on the model's own device. Another has other rounding and random numbers."""
    home = runner.placement.home
    if runner.placement.moves:
        run = replace(runner, placement=Placement(home, home)).run(program)
    remedy = "this comes from tracing, not from a pass; later stages are judged against this graph"
    return [
        replace(finding, cause=f"against the eager model, {finding.cause}", help=remedy)
        for finding in differences_from(eager, program, run, tolerance)
    ]


def same_results(a: Run, b: Run) -> bool:
    shared = a.results.keys() & b.results.keys()
    return all(equal(a.results[slot].value, b.results[slot].value) for slot in shared)

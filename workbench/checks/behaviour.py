"""From the differences between two graphs' runs to findings at the nodes that cause them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

from workbench import _torch
from workbench.checks import plain
from workbench.checks.aliasing import aliasing_finding
from workbench.checks.compare.comparison import Comparison, compare
from workbench.checks.compare.pair import Pair, Report
from workbench.checks.explain.edits import explain_edit
from workbench.checks.explain.explanation import with_line
from workbench.checks.form import form_findings, meta_layout_doubt, zero_sign_finding
from workbench.checks.hooks import report_with_hooks
from workbench.checks.lossy import loss_report
from workbench.checks.mutation import (
    carried_state_findings,
    faint_write_changes,
    is_write_change,
    write_finding,
)
from workbench.checks.values import value_findings
from workbench.errors import listed
from workbench.graph.run import Run, Slot
from workbench.lineage.changes import Changes
from workbench.results.finding import Finding, Kind
from workbench.results.reasons import Reason
from workbench.tensors.comparison import has_data
from workbench.tensors.snr import NoiseBound


def compare_behaviour(pair: Pair) -> Report:
    """Compare two runs in every aspect, and locate what differs. `crashes_in` does crashes."""
    moved = _moved_attributes(pair)
    both = compare(
        pair.before_run, pair.after_run, pair.tolerance, pair.waived, moved=moved, has_formulas=True
    )
    of_structure = [
        _explained(pair, plain.structure_finding(both, symptom, pair.after))
        for symptom in both.symptoms("structure")
    ]
    if pair.before_run.output_count != pair.after_run.output_count:
        return Report(of_structure, compared=both.record(pair.against))
    report = _locate_numbers(pair, both)
    both = both.settled(report.settled)
    findings = [*report.findings, *_locate_storage(pair, both, report)]
    crashed = pair.before_run.crashes or pair.after_run.crashes
    if not crashed:
        findings += carried_state_findings(pair, {*pair.before_run.results, *moved.values()})
    if not any(finding.severity == "error" for finding in findings):
        if not (findings or report.unchecked or crashed):
            left = [s for s in both.errors if s not in both.symptoms("structure")]
            findings += plain.at_producers(left, pair.after, pair.after_run)
        findings += [zero_sign_finding(pair, each) for each in both.symptoms("zero_signs")[:1]]
    findings = [*of_structure, *_one_per_cause(findings)]
    unchecked = [*report.unchecked, *_not_compared(pair)]
    return report_with_hooks(
        pair, Report(findings, unchecked, both.record(pair.against), report.loss)
    )


def _locate_numbers(pair: Pair, both: Comparison) -> Report:
    findings, numeric, symptoms = [], [], both.symptoms("values", "writes")
    for symptom in [*symptoms, *faint_write_changes(pair, both.results, symptoms)]:
        if is_write_change(symptom):
            # After a crash, a write may only be missing because its node did not run.
            if not (pair.after_run.crashes or pair.before_run.crashes):
                findings.append(write_finding(pair, symptom))
        elif symptom.kind in ("shape", "dtype") and (found := form_findings(pair, symptom)):
            findings += found
        else:
            numeric.append(symptom)
    if isinstance(pair.tolerance, NoiseBound):
        report = loss_report(pair, both.results, numeric, pair.tolerance.min_snr)
    else:
        report = value_findings(pair, numeric)
    return replace(report, findings=[*findings, *report.findings])


def _locate_storage(pair: Pair, both: Comparison, report: Report) -> list[Finding]:
    """The findings of strides and aliasing. A doubt goes to the report."""
    explained = {slot for f in report.findings if f.kind in ("shape", "dtype") for slot in f.slots}
    findings = []
    for symptom in both.symptoms("strides"):
        if symptom.slot in explained:
            continue
        if doubt := meta_layout_doubt(pair):
            report.unchecked.append(Reason("no_data", doubt))
        else:
            findings += form_findings(pair, symptom)
    return findings + [aliasing_finding(pair, symptom) for symptom in both.symptoms("aliasing")]


def _moved_attributes(pair: Pair) -> dict[Slot, Slot | None]:
    """The new slot of each. The state of a module that a pass put in, as an observer, has none."""
    olds = ((new, pair.lineage.same.get(new)) for new in pair.after.attributes)
    moved: dict[Slot, Slot | None] = {
        Slot("attribute", str(pair.before.nodes[old].target)): Slot(
            "attribute", str(pair.after.nodes[new].target)
        )
        for new, old in olds
        if old in pair.before.attributes
    }
    called = tuple(f"{n.target}." for n in pair.before.module.graph.find_nodes(op="call_module"))
    if called and pair.traced is not None:
        added = pair.before.tensors.keys() - pair.traced.tensors.keys()
        moved |= {Slot("attribute", path): None for path in added if path.startswith(called)}
    return moved


def _explained(pair: Pair, of_structure: Finding) -> Finding:
    specs = [_torch.call_specs(program.module.graph) for program in (pair.before, pair.after)]
    if specs[0] and not specs[1]:
        remedy = "the new Graph has no pytree codegen: give it the old one's with graph.set_codegen"
        return replace(of_structure, help=remedy)
    why = explain_edit(pair, pair.after.output or "")
    return replace(
        of_structure,
        cause="\n".join([of_structure.cause, *why.lines]),
        related=tuple(why.related),
        removed=tuple(why.removed),
        help="return the same values as before, in the same order and containers",
    )


def _one_per_cause(findings: Iterable[Finding]) -> list[Finding]:
    """Fold findings with a node or a removal in common into the one whose kind comes first."""
    kept: list[Finding] = []
    extended: set[int] = set()
    for finding in sorted(findings, key=lambda f: (f.severity, get_args(Kind).index(f.kind))):
        index = next((i for i, other in enumerate(kept) if _share_a_cause(finding, other)), None)
        if index is None:
            kept.append(finding)
            continue
        first = replace(kept[index], slots=kept[index].slots | finding.slots)
        if finding.kind != first.kind and index not in extended:
            first = with_line(first, f"also, {finding.cause.splitlines()[0]}")
            extended.add(index)
        kept[index] = first
    return kept


def _share_a_cause(a: Finding, b: Finding) -> bool:
    pairs = (a.sites, b.sites), (a.removed, b.removed), (a.sites, b.related), (a.related, b.sites)
    return any(set(names) & set(others) for names, others in pairs)


def _not_compared(pair: Pair) -> list[Reason]:
    reasons = unchecked_results(pair.after_run)
    for path in _edited_but_not_run(pair.changes, [pair.after_run]):
        text = f"the pass edited `{path}`, which these inputs do not run"
        reasons.append(Reason("branch_not_taken", text))
    return reasons


def unchecked_results(run: Run) -> list[Reason]:
    """Why a run's results cannot be compared, if they cannot."""
    values = [result.value for result in run.outputs.values()]
    errors = {name: run.steps[name].error for name in run.crashes}
    if untried := {name: e for name, e in errors.items() if e and not e.was_tried}:
        why = next(iter(untried.values())).outcome
        return [Reason("untried", f"{listed(untried)} went untried: such a call {why}")]
    if run.blocked:
        return [Reason("broken_input", "a crash kept some outputs from being computed")]
    if not has_data(values):
        return [Reason("no_data", "the tensors hold no data, so values were not compared")]
    if all(value is None for value in values) and not any(r.written for r in run.results.values()):
        text = "the graph returns nothing and writes nothing, so there was nothing to compare"
        return [Reason("no_result", text)]
    return []


def _edited_but_not_run(changes: Changes, runs: list[Run], prefix: str = "") -> list[str]:
    found = []
    for path, body in changes.bodies.items():
        if not body.has_edits:
            continue
        calls = [call for run in runs for call in run.body_runs(path)]
        if not calls:
            found.append(prefix + path)
        found += _edited_but_not_run(body, calls, f"{prefix}{path}.")
    return found

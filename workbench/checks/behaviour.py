"""All the ways in which a stage that runs can differ from an earlier one."""

from collections.abc import Iterable
from dataclasses import replace
from typing import get_args

from workbench import _torch
from workbench.checks.aliasing import aliasing_findings
from workbench.checks.explain.edits import explain_edit
from workbench.checks.explain.explanation import listed
from workbench.checks.form import (
    form_findings,
    layout_symptoms,
    meta_layout_doubt,
    output_count,
    structure_findings,
)
from workbench.checks.hooks import findings_with_hooks
from workbench.checks.locate.pair import Pair, Report
from workbench.checks.locate.symptoms import paired_results, symptoms_in
from workbench.checks.lossy import loss_report
from workbench.checks.mutation import (
    carried_state_findings,
    faint_write_changes,
    is_write_change,
    write_finding,
)
from workbench.checks.values import value_findings
from workbench.graph.changes import Changes
from workbench.graph.run import Run, Slot
from workbench.results.finding import Finding, Kind
from workbench.results.reasons import Reason
from workbench.tensors.comparison import equal, has_data
from workbench.tensors.snr import NoiseBound


def compare_behaviour(pair: Pair) -> Report:
    report = _compare_graphs(pair)
    return replace(report, findings=findings_with_hooks(pair, report.findings))


def _compare_graphs(pair: Pair) -> Report:
    before, after = pair.before_run, pair.after_run
    of_structure = [_explained(pair, f) for f in structure_findings(before, after, pair.after)]
    if output_count(before) != output_count(after):
        return Report(of_structure, exact=False)
    renamed = _renamed_attributes(pair)
    results = paired_results(before, after, renamed)
    results = {slot: both for slot, both in results.items() if not _is_scratch(pair, slot)}
    findings, numeric = [], []
    symptoms = symptoms_in(results, pair.tolerance, has_formulas=True)
    for symptom in [*symptoms, *faint_write_changes(pair, results, symptoms)]:
        if is_write_change(symptom):
            crashed = after.crashes or before.crashes  # A node that crashed has not written.
            findings += [] if crashed else [write_finding(pair, symptom)]
        elif symptom.kind in ("shape", "dtype") and (found := form_findings(pair, symptom)):
            findings += found
        else:
            numeric.append(symptom)
    if isinstance(pair.tolerance, NoiseBound):
        report = loss_report(pair, results, numeric, pair.tolerance.min_snr)
    else:
        report = value_findings(pair, numeric)
    findings += report.findings
    if not (before.crashes or after.crashes):  # A borrowed value has borrowed strides and storage.
        explained = {slot for f in findings if f.kind in ("shape", "dtype") for slot in f.slots}
        for symptom in layout_symptoms(results):
            if symptom.slot not in explained:
                if doubt := meta_layout_doubt(pair):
                    report.unchecked.append(Reason("no_data", doubt))
                else:
                    findings += form_findings(pair, symptom)
        findings += aliasing_findings(pair)
        known = {*before.results, *(Slot("attribute", path) for path in renamed.values())}
        findings += carried_state_findings(pair, known)
    exact = all(equal(new.value, old.value) for new, old in results.values())
    unchecked = [*report.unchecked, *_not_compared(pair)]
    return Report([*of_structure, *one_per_cause(findings)], unchecked, exact, report.loss)


def _is_scratch(pair: Pair, slot: Slot) -> bool:
    """Whether it is the state of a module that some pass put in, such as an observer."""
    if slot.kind != "attribute" or pair.traced is None or slot.key in pair.traced.tensors:
        return False
    called = pair.before.module.graph.find_nodes(op="call_module")
    return any(str(slot.key).startswith(f"{node.target}.") for node in called)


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


def _renamed_attributes(pair: Pair) -> dict[str, str]:
    olds = ((new, pair.lineage.same.get(new)) for new in pair.after.attributes)
    return {
        str(pair.before.nodes[old].target): str(pair.after.nodes[new].target)
        for new, old in olds
        if old in pair.before.attributes
    }


def one_per_cause(findings: Iterable[Finding]) -> list[Finding]:
    """Fold findings with a node or a removal in common into the one whose kind comes first."""
    kept: list[Finding] = []
    extended: set[int] = set()
    for finding in sorted(findings, key=lambda f: (f.severity, get_args(Kind).index(f.kind))):
        for index, other in enumerate(kept):
            shared = set(finding.sites) & set(other.sites) or set(finding.removed) & set(
                other.removed
            )
            same_rewrite = set(finding.sites) & set(other.related) or set(other.sites) & set(
                finding.related
            )
            if shared or same_rewrite:
                is_told = finding.kind == other.kind or index in extended
                also = "" if is_told else f"\nalso, {finding.cause.splitlines()[0]}"
                extended.update([index] if also else ())
                kept[index] = replace(
                    other, cause=other.cause + also, slots=other.slots | finding.slots
                )
                break
        else:
            kept.append(finding)
    return kept


def _not_compared(pair: Pair) -> list[Reason]:
    reasons = unchecked_results(pair.after_run)
    if idle := _edited_but_not_run(pair.changes, [pair.after_run]):
        text = f"the pass edited {listed(idle)}, which these inputs do not run"
        reasons.append(Reason("branch_not_taken", text))
    return reasons


def unchecked_results(run: Run) -> list[Reason]:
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
        found += _edited_but_not_run(body, calls, f"{prefix}{path}.") if calls else [prefix + path]
    return found

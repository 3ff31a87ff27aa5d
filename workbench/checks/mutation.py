"""Findings of writes to inputs and buffers that appear or vanish."""

from dataclasses import replace

from workbench.checks.explain.edits import explain_edit
from workbench.checks.explain.explanation import Explanation, finding_at
from workbench.checks.locate.pair import Pair
from workbench.checks.locate.symptoms import Symptom, describe_gap, paired_results, symptoms_in
from workbench.checks.operators import undeclared_write
from workbench.graph.changes import show_call
from workbench.graph.run import Result, Slot
from workbench.results.finding import Finding
from workbench.tensors.comparison import equal
from workbench.tensors.values import storage_id, tensors_in


def is_write_change(symptom: Symptom) -> bool:
    """Whether only one of the two runs wrote there. If both did, the numbers are at fault."""
    return symptom.slot.kind != "output" and symptom.new.written != symptom.old.written


def write_finding(pair: Pair, symptom: Symptom) -> Finding:
    finding = _new_write(pair, symptom) if symptom.new.written else _lost_write(pair, symptom)
    return replace(finding, slots=frozenset([symptom.slot]))


def _first_writer(pair: Pair, result: Result) -> str:
    initial = {storage_id(tensor) for tensor in tensors_in(result.initial)}
    for name, step in pair.after_run.steps.items():
        if any(storage_id(t) in initial for i in step.wrote for t in tensors_in(step.inputs[i])):
            return name
    return result.node or ""


def _new_write(pair: Pair, symptom: Symptom) -> Finding:
    name, label = _first_writer(pair, symptom.new), symptom.new.label
    written = pair.after_run.steps[name].wrote
    through = [i for i in written if pair.after.nodes[i].op not in ("placeholder", "get_attr")]
    way = f", through its alias `{through[0]}`" if through else ""
    lines = [symptom.describe(), f"`{name}` writes to {label}{way}; nothing did before"]
    why = explain_edit(pair, name)
    for source in through:
        why.extend(explain_edit(pair, source))
    why.related += through
    why.help = (
        why.help if why.removed else f"keep `{name}` out of place, or give it a copy to write to"
    )
    secret = undeclared_write(pair.after.nodes[name], pair.after_run.steps[name])
    why.help = secret.help or why.help
    return finding_at("mutation", pair.after, name, [*lines, *secret.lines], why)


def _lost_write(pair: Pair, symptom: Symptom) -> Finding:
    writer, old = symptom.old.node or "", symptom.old
    difference = describe_gap(symptom.new.value, old.value)
    lines = [f"{old.label} is no longer updated; after a call it {difference}"]
    lines += undeclared_write(pair.before.nodes[writer], pair.before_run.steps[writer]).lines
    for name, olds in pair.lineage.counterparts.items():
        if writer in olds and pair.changes.is_edited(name):
            return finding_at("mutation", pair.after, name, lines, explain_edit(pair, name))
    if writer in pair.lineage.survivors:
        name = pair.lineage.survivors[writer]
        why = Explanation([f"`{name}` still writes, but to other memory"])
        for source in pair.after_run.steps[name].wrote:
            why.extend(explain_edit(pair, source))
        return finding_at("mutation", pair.after, name, lines, why)
    why = Explanation(
        [f"the pass removed the write: {show_call(pair.before.nodes[writer])}"],
        removed=[writer],
        help=f"keep `{writer}`: it has no users, but it has an effect (see Node.is_impure)",
    )
    targets = (pair.lineage.survivors.get(source) for source in pair.before_run.steps[writer].wrote)
    return finding_at(
        "mutation", pair.after, next(filter(None, targets), pair.after.output), lines, why
    )


def carried_state_findings(pair: Pair, known: set[Slot]) -> list[Finding]:
    """A write to an attribute of the pass's own making is wrong if the next call notices it."""
    written = {
        slot: result
        for slot, result in pair.after_run.results.items()
        if slot.kind == "attribute" and slot not in known and result.written
        if not equal(result.value, result.initial)
    }
    if not written:
        return []
    state = {str(slot.key): result.value for slot, result in written.items()}
    second = pair.runner.run(pair.after, pair.after_run, state=state)
    results = {
        s: r for s, r in paired_results(pair.after_run, second).items() if s.kind == "output"
    }
    findings = []
    for symptom in symptoms_in(results, pair.tolerance)[:1]:
        slot, result = next(iter(written.items()))
        name = _first_writer(pair, result)
        lines = [
            f"`{name}` writes to {result.label}, which the pass added, and that write stays",
            f"on a second call, {symptom.describe()}",
        ]
        why = explain_edit(pair, name)
        why.help = f"clone {result.label} before it is written to"
        finding = finding_at("mutation", pair.after, name, lines, why)
        findings.append(replace(finding, slots=frozenset([slot])))
    return findings

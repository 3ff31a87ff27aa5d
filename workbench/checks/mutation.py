"""Findings of writes to inputs and buffers that appear or vanish."""

from collections.abc import Container, Mapping
from dataclasses import replace

from workbench.checks.compare.comparison import compare
from workbench.checks.compare.pair import Pair
from workbench.checks.compare.rounding import region_of
from workbench.checks.compare.symptoms import Symptom, describe_gap
from workbench.checks.explain.edits import explain_edit
from workbench.checks.explain.explanation import Explanation, finding_at
from workbench.checks.explain.operators import undeclared_write
from workbench.execution.region import Float64Reference
from workbench.graph.program import Program
from workbench.graph.run import Result, Run, Slot
from workbench.lineage.changes import show_call
from workbench.results.finding import Finding
from workbench.tensors.comparison import equal, has_data
from workbench.tensors.values import epsilon, is_inexact, storage_id, tensors_in


def is_write_change(symptom: Symptom) -> bool:
    """Whether only one of the two runs wrote there. If both did, the numbers are at fault."""
    return symptom.slot.kind != "output" and symptom.new.written != symptom.old.written


def faint_write_changes(
    pair: Pair, results: Mapping[Slot, tuple[Result, Result]], known: list[Symptom]
) -> list[Symptom]:
    """Writes that came or went, with an update too small to show. It would over many calls."""
    found, slots = [], {symptom.slot for symptom in known}
    for slot, (new, old) in results.items():
        symptom = Symptom("values", slot, new, old)
        if slot not in slots and is_write_change(symptom):
            side = (pair.after, pair.after_run) if new.written else (pair.before, pair.before_run)
            if _updates(pair, *side, new if new.written else old):
                found.append(symptom)
    return found


def _updates(pair: Pair, program: Program, run: Run, result: Result) -> bool:
    """Whether a write changes the state, or would but for rounding. `x.mul_(1)` does not."""
    if not equal(result.value, result.initial):
        return True
    region = region_of(pair.runner.placement.program(program), run, result)
    if region is None or not (is_inexact(result.value) and has_data(result.value)):
        return False
    exact = Float64Reference(region, None, epsilon(result.value.dtype), pair.runner.scenario).value
    return not equal(exact, result.initial)


def write_finding(pair: Pair, symptom: Symptom) -> Finding:
    finding = _new_write(pair, symptom) if symptom.new.written else _lost_write(pair, symptom)
    return replace(finding, slots=frozenset([symptom.slot]))


def _gap(symptom: Symptom) -> str:
    if equal(symptom.new.value, symptom.old.value):
        return "differs by less than its rounding, on these inputs"
    return describe_gap(symptom.new.value, symptom.old.value)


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
    lines = [f"after the call, {label} {_gap(symptom)}"]
    lines.append(f"`{name}` writes to {label}{way}; nothing did before")
    why = explain_edit(pair, name)
    for source in through:
        why.extend(explain_edit(pair, source))
    why.related += through
    if not (why.removed and why.help):
        why.help = f"keep `{name}` out of place, or give it a copy to write to"
    secret = undeclared_write(pair.after.nodes[name], pair.after_run.steps[name])
    why.help = secret.help or why.help
    return finding_at("mutation", pair.after, name, [*lines, *secret.lines], why)


def _lost_write(pair: Pair, symptom: Symptom) -> Finding:
    writer, old = symptom.old.node or "", symptom.old
    lines = [f"{old.label} is no longer updated; after a call it {_gap(symptom)}"]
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


def carried_state_findings(pair: Pair, known: Container[Slot | None]) -> list[Finding]:
    """The finding for a write to an attribute that the pass added, if the next call notices."""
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
    findings = []
    for symptom in compare(pair.after_run, second, pair.tolerance).symptoms("values")[:1]:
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

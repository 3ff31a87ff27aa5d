"""Findings of outputs that share storage with something, or stop doing so."""

from workbench.checks.compare.comparison import storages
from workbench.checks.compare.pair import Pair
from workbench.checks.compare.symptoms import Symptom
from workbench.checks.explain.edits import explain_edit
from workbench.checks.explain.explanation import Explanation, finding_at
from workbench.graph.program import CALLS
from workbench.graph.run import Run, Slot
from workbench.results.finding import Finding


def aliasing_finding(pair: Pair, symptom: Symptom) -> Finding:
    slots = [slot for slot in (symptom.slot, symptom.other) if slot and slot.kind == "output"]
    suspects = [name for slot in slots for name in _view_chain(pair, slot)]
    suspects.sort(key=pair.after.order.__getitem__)
    flipped = [name for name in suspects if _flipped(pair, name)]
    candidates = filter(None, [*flipped, *suspects, pair.after.output])
    edited = list(filter(pair.changes.is_edited, candidates))
    name = next(iter(edited or flipped or suspects), pair.after.output)
    why = explain_edit(pair, name) if name else Explanation()
    if symptom.gained:
        why.help = ", or ".join(filter(None, [why.help if why.removed else "", "clone the output"]))
    return symptom.finding(finding_at("aliasing", pair.after, name, [], why))


def _is_view(run: Run, name: str) -> bool:
    step = run.steps[name]
    return bool(step.wrote) or not storages(step.value).isdisjoint(
        storages(list(step.inputs.values()))
    )


def _flipped(pair: Pair, name: str) -> bool:
    """Whether a node gives a view where its counterpart gave a copy, or the reverse."""
    olds = pair.counterparts(name)
    return bool(olds) and _is_view(pair.after_run, name) != _is_view(pair.before_run, olds[0])


def _view_chain(pair: Pair, slot: Slot) -> list[str]:
    """The nodes through which an output gets its storage."""
    run, chain = pair.after_run, []
    name = run.results[slot].node
    while name and pair.after.nodes[name].op in CALLS:
        chain.append(name)
        step = run.steps[name]
        shared = [i for i, value in step.inputs.items() if storages(value) & storages(step.value)]
        name = next(iter([*step.wrote, *shared]), None)
    return chain

"""Findings of outputs that share storage with something, or stop doing so."""

from dataclasses import dataclass, replace

from workbench.checks.explain.edits import explain_edit
from workbench.checks.explain.explanation import Explanation, finding_at
from workbench.checks.locate.pair import Pair
from workbench.graph.program import CALLS
from workbench.graph.run import Run, Slot
from workbench.results.finding import Finding
from workbench.tensors.values import storage_id, tensors_in

# Passes rename and merge weights freely, so it matters only whether an output shares with any.
_ANY_ATTRIBUTE = Slot("attribute", "")


@dataclass(frozen=True)
class Sharing:
    """An output that starts or stops sharing storage with another result."""

    slot: Slot
    other: Slot
    line: str
    gained: bool


def _storages(value: object) -> set[int]:
    return {storage_id(tensor) for tensor in tensors_in(value) if tensor.numel()}


def _sharers(run: Run) -> dict[Slot, dict[Slot, str]]:
    """For each output, the labels of the inputs, attributes and earlier outputs on its storage."""
    holders: dict[int, dict[Slot, str]] = {}
    found: dict[Slot, dict[Slot, str]] = {}
    for slot, result in sorted(run.results.items(), key=lambda item: item[0].kind == "output"):
        storages = _storages(result.value)
        if slot.kind == "output":
            found[slot] = {
                s: label for key in storages for s, label in holders.get(key, {}).items()
            }
        for key in storages:
            holder = _ANY_ATTRIBUTE if slot.kind == "attribute" else slot
            holders.setdefault(key, {}).setdefault(holder, result.label)
    return found


def sharing_changes(before: Run, after: Run) -> list[Sharing]:
    old, found = _sharers(before), []
    for slot, now in _sharers(after).items():
        was, label = old.get(slot, now), after.results[slot].label
        for other in [key for key in now if key not in was][:1]:
            line = f"{label} shares storage with {now[other]}, and did not before"
            found.append(Sharing(slot, other, line, gained=True))
        for other in [key for key in was if key not in now][:1]:
            line = f"{label} no longer shares storage with {was[other]}"
            found.append(Sharing(slot, other, line, gained=False))
    return found


def aliasing_findings(pair: Pair) -> list[Finding]:
    findings = []
    for change in sharing_changes(pair.before_run, pair.after_run):
        slots = [change.slot, *([change.other] if change.other.kind == "output" else [])]
        suspects = [name for slot in slots for name in _view_chain(pair, slot)]
        suspects.sort(key=pair.after.order.__getitem__)
        flipped = [name for name in suspects if _flipped(pair, name)]
        edited = [
            name
            for name in [*flipped, *suspects, pair.after.output]
            if name and pair.changes.is_edited(name)
        ]
        name = next(iter(edited or flipped or suspects), pair.after.output)
        why = explain_edit(pair, name) if name else Explanation()
        if change.gained:
            why.help = ", or ".join(
                filter(None, [why.help if why.removed else "", "clone the output"])
            )
        finding = finding_at("aliasing", pair.after, name, [change.line], why)
        findings.append(replace(finding, slots=frozenset([change.slot])))
    return findings


def _is_view(run: Run, name: str) -> bool:
    step = run.steps[name]
    return bool(step.wrote) or not _storages(step.value).isdisjoint(
        _storages(list(step.inputs.values()))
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
        shared = [i for i, value in step.inputs.items() if _storages(value) & _storages(step.value)]
        name = next(iter([*step.wrote, *shared]), None)
    return chain

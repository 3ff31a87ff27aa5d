"""Findings of an output's shape, dtype or strides."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from workbench.checks.explain.edits import explain
from workbench.checks.explain.explanation import finding_at, inside_body
from workbench.checks.locate.blame import behind_unpacking
from workbench.checks.locate.pair import Pair
from workbench.checks.locate.symptoms import Symptom, paired_results, symptoms_in
from workbench.graph.program import Program
from workbench.graph.run import Result, Run, Slot
from workbench.results.finding import Finding, Severity
from workbench.tensors.values import aspect, is_plain, show_aspect

_DICT_CLASS = re.compile(r"\w+(?=\{)")
_FORMATS = {
    "contiguous": torch.contiguous_format,
    "channels_last": torch.channels_last,
    "channels_last_3d": torch.channels_last_3d,
}


def layout_symptoms(pairs: Mapping[Slot, tuple[Result, Result]]) -> list[Symptom]:
    return [
        Symptom("layout", slot, new, old)
        for slot, (new, old) in pairs.items()
        if slot.kind == "output"
        and aspect(new.value, "shape") == aspect(old.value, "shape")
        and any(aspect(new.value, a) != aspect(old.value, a) for a in ("layout", "device"))
    ]


def meta_layout_doubt(pair: Pair) -> str:
    """Some meta kernels give a contiguous result where the real ones keep channels_last."""
    if pair.runner.device.type != "meta":
        return ""
    for program, run in ((pair.after, pair.after_run), (pair.before, pair.before_run)):
        for name, step in run.steps.items():
            if not step.blocks or "memory_format" in program.nodes[name].kwargs:
                continue
            orders = aspect([*step.inputs.values()], "dim_order"), aspect(step.value, "dim_order")
            if (0, 2, 3, 1) in orders[0] and (0, 1, 2, 3) in orders[1]:
                return f"output strides differ, but a real `{name}` may keep channels_last"
    return ""


def _show(value: object, name: str) -> str:
    if name != "layout":
        return f"{name} {show_aspect(value, name)}"
    if any(aspect(value, "kind")):
        return f"layout {show_aspect(value, 'strides')}"
    text = f"strides {show_aspect(value, 'strides')}"
    if isinstance(value, Tensor) and is_plain(value):
        formats = (word for word, f in _FORMATS.items() if value.is_contiguous(memory_format=f))
        return f"{text} ({next(formats, 'not contiguous')})"
    return text


def _aspect_of(symptom: Symptom) -> str:
    moved = aspect(symptom.new.value, "device") != aspect(symptom.old.value, "device")
    return "device" if symptom.difference == "layout" and moved else symptom.difference


def describe_form(symptom: Symptom) -> str:
    name = _aspect_of(symptom)
    now, was = _show(symptom.new.value, name), _show(symptom.old.value, name)
    return f"{symptom.new.label} has {now}; it had {was}"


def form_findings(pair: Pair, symptom: Symptom) -> list[Finding]:
    """Empty if no edit explains it, as when a shape depends on values that have changed."""
    name, producer = _aspect_of(symptom), symptom.new.node
    roots = pair.roots([producer], lambda node: pair.differs(node, name)) if producer else []
    if not roots and producer:
        is_new = pair.differs(producer, name) is not False and pair.after.calls[producer].inputs
        roots = [producer if is_new else pair.after.output or producer]
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for root in dict.fromkeys(
        behind_unpacking(pair, root, has_wrong_numbers=False) for root in roots
    ):
        groups[explain(pair, root).pattern].append(root)
    findings = []
    for first, *others in groups.values():
        finding = _in_body(pair, first, symptom) or _at_node(pair, first, others, symptom)
        if finding is not None:
            cause = "\n".join(filter(None, [describe_form(symptom), finding.cause]))
            findings.append(replace(finding, cause=cause, slots=frozenset([symptom.slot])))
    return findings


def _at_node(pair: Pair, name: str, others: list[str], symptom: Symptom) -> Finding | None:
    why, old, lines = explain(pair, name), pair.old_value(name), []
    if not why.lines and symptom.difference == "shape":
        return None
    if name != symptom.new.node and old is not None:
        now, was = (_show(v, _aspect_of(symptom)) for v in (pair.after_run.steps[name].value, old))
        lines.append(f"it starts at `{name}`, which has {now}; it had {was}")
    return finding_at(symptom.kind, pair.after, name, lines, why, others)


def _in_body(pair: Pair, name: str, symptom: Symptom) -> Finding | None:
    for path, body in pair.body_pairs(name):
        if not body.changes.has_edits:
            continue
        results = paired_results(body.before_run, body.after_run)
        for inner in [*symptoms_in(results, None), *layout_symptoms(results)]:
            if inner.difference == symptom.difference and (found := form_findings(body, inner)):
                finding = replace(found[0], cause=f"inside `{path}`, {found[0].cause}")
                return inside_body(finding, path, pair.lineage.bodies[path][0])
    return None


def output_count(run: Run) -> int:
    return len(run.outputs) + len(run.blocked)


def structure_findings(before: Run, after: Run, program: Program) -> list[Finding]:
    """For an output with other containers, other keys or another number of values."""
    now, was = after.structure, before.structure
    severity: Severity = "error"
    if output_count(before) != output_count(after):
        line = output_count_line(output_count(before), output_count(after))
    elif now is None or was is None or now == was:
        return []
    else:
        shown = ["one bare value" if each == "_" else f"{each:.120}" for each in (now, was)]
        line = f"the graph returns {shown[0]}; it returned {shown[1]}"
        if _DICT_CLASS.sub("", now) == _DICT_CLASS.sub("", was):
            line, severity = f"{line}\nthe keys are the same, and the class is not", "warning"
    slots = frozenset([*before.outputs, *before.blocked, *after.outputs, *after.blocked])
    finding = finding_at("shape", program, program.output, [line])
    slots = slots if severity == "error" else frozenset()
    return [replace(finding, severity=severity, slots=slots, detail="structure")]


def output_count_line(before: int, after: int) -> str:
    return f"the graph returns {after} value{'s' * (after != 1)}; it returned {before}"

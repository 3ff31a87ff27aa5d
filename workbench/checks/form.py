"""Findings of an output's shape, dtype or strides, and of the sign of its zeros."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from workbench.checks.compare.comparison import compare, describe_form, form_aspect, show_form
from workbench.checks.compare.pair import Pair
from workbench.checks.compare.symptoms import Symptom
from workbench.checks.explain.edits import explain
from workbench.checks.explain.explanation import finding_at, inside_body
from workbench.checks.locate.blame import behind_unpacking
from workbench.results.finding import Finding
from workbench.tensors.comparison import zero_sign_mismatch
from workbench.tensors.values import aspect


def meta_layout_doubt(pair: Pair) -> str:
    """Why strides on the meta device may mislead: some kernels there drop channels_last."""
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


def form_findings(pair: Pair, symptom: Symptom) -> list[Finding]:
    """The findings for a shape, dtype or strides. None if no edit explains them.

    That is so where a shape depends on values that have changed.
    """
    name, producer = form_aspect(symptom), symptom.new.node
    roots = pair.roots([producer], lambda node: pair.differs(node, name)) if producer else []
    if not roots and producer:
        is_new = pair.differs(producer, name) is not False and pair.after.calls[producer].inputs
        roots = [producer if is_new else pair.after.output or producer]
    groups: dict[Hashable, list[str]] = defaultdict(list)
    roots = [behind_unpacking(pair, root, has_wrong_numbers=False) for root in roots]
    for root in dict.fromkeys(roots):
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
        now, was = (
            show_form(v, form_aspect(symptom)) for v in (pair.after_run.steps[name].value, old)
        )
        lines.append(f"it starts at `{name}`, which has {now}; it had {was}")
    return finding_at(symptom.kind, pair.after, name, lines, why, others)


def _in_body(pair: Pair, name: str, symptom: Symptom) -> Finding | None:
    for path, body in pair.body_pairs(name):
        if not body.changes.has_edits:
            continue
        for inner in compare(body.before_run, body.after_run).errors:
            if inner.difference == symptom.difference and (found := form_findings(body, inner)):
                finding = replace(found[0], cause=f"inside `{path}`, {found[0].cause}")
                return inside_body(finding, path, pair.lineage.bodies[path][0])
    return None


def zero_sign_finding(pair: Pair, symptom: Symptom) -> Finding:
    def differs(name: str) -> bool | None:
        old = pair.old_value(name)
        value = pair.after_run.steps[name].value
        return None if old is None else bool(zero_sign_mismatch(value, old))

    producer = symptom.new.node
    name = next(iter(pair.roots([producer], differs)), producer) if producer else None
    lines = ["no result here depends on it, as one of `1 / x` or `atan2` would"]
    why = explain(pair, name) if name else None
    return symptom.finding(finding_at(symptom.kind, pair.after, name, lines, why))

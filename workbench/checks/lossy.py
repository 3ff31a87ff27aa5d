"""Judging a pass that changes numbers on purpose, and ranking the nodes that bring the noise."""

import math
from collections.abc import Mapping
from dataclasses import replace

from workbench.checks.edits import explain
from workbench.checks.explanation import finding_at
from workbench.checks.pair import Pair, Report
from workbench.checks.replay import take_numbers
from workbench.checks.symptoms import Symptom
from workbench.compare.noise import snr
from workbench.compare.tensors import equal, gap
from workbench.core.loss import Loss, NodeLoss
from workbench.core.program import CALLS
from workbench.core.run import Result, Slot
from workbench.execution.runner import borrow

_NAMED = 3
_HELP = "calibrate on inputs like these, keep the worst nodes in full precision, or lower `min_snr`"


def loss_report(
    pair: Pair, results: Mapping[Slot, tuple[Result, Result]], symptoms: list[Symptom], bound: float
) -> Report:
    ratios = {slot: snr(new.value, old.value) for slot, (new, old) in results.items()}
    known = [ratio for slot, ratio in ratios.items() if ratio is not None and slot.kind == "output"]
    report = Report(loss=Loss(min(known, default=None), bound, _ranked(pair)))
    for slot, (new, old) in results.items():
        if ratios[slot] is None and (found := gap(new.value, old.value)) and found.count:
            report.unchecked.append(
                f"{new.label} differs in {found.count} of {found.total} elements, "
                "and holds no real numbers for a signal-to-noise ratio"
            )
    assert report.loss is not None
    if symptoms:
        first, worst = symptoms[0], report.loss.nodes[:_NAMED]
        lines = [first.describe()]
        if first.difference == "values":
            ratio = ratios[first.slot]
            lines = [f"{first.new.label} keeps {ratio:.1f} dB of signal over noise, not {bound:g}"]
        if worst:
            listing = ", ".join(f"`{each.node}` ({each.own_snr:.1f} dB)" for each in worst)
            lines.append(f"on the old inputs, the noisiest nodes are {listing}")
        name = worst[0].node if worst else first.new.node or pair.after.output
        why = explain(pair, name or "")
        why.help = _HELP
        finding = finding_at(first.kind, pair.after, name, lines, why)
        report.findings.append(replace(finding, slots=frozenset(s.slot for s in symptoms)))
    return report


def _ranked(pair: Pair) -> tuple[NodeLoss, ...]:
    """Run again with each node taking its counterpart's numbers, so that none inherits noise."""
    found = []
    with pair.runner.execution(pair.after, pair.before_run) as execution:
        for name, node in pair.after.nodes.items():
            step = execution.step(name)
            if not step.has_value:
                borrow(execution, name, pair.before_run, pair.lineage)
                continue
            olds = [pair.before_run.steps[old].value for old in pair.counterparts(name)]
            if node.op not in CALLS or any(equal(step.value, old) for old in olds):
                continue
            rated = [(ratio, old) for old in olds if (ratio := snr(step.value, old)) is not None]
            if rated:
                own, old = max(rated, key=lambda entry: entry[0])
                total = snr(pair.after_run.steps[name].value, old)
                found.append(NodeLoss(name, own, -math.inf if total is None else total))
                take_numbers(execution, name, old)
    return tuple(sorted(found, key=lambda each: each.own_snr))

"""Judging a pass that changes numbers on purpose, and ranking the nodes that bring the noise."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from workbench.checks.compare.pair import Pair, Report
from workbench.checks.compare.symptoms import Symptom
from workbench.checks.explain.edits import explain
from workbench.checks.explain.explanation import Explanation, finding_at
from workbench.checks.locate.replay import take_numbers
from workbench.checks.nonfinite import Origin, origin_behind, origin_of
from workbench.execution.execution import Execution
from workbench.graph.program import CALLS
from workbench.graph.run import Result, Slot
from workbench.results.finding import Finding
from workbench.results.loss import Loss, NodeLoss
from workbench.results.reasons import Reason
from workbench.tensors.comparison import equal, gap, same_shape
from workbench.tensors.snr import snr
from workbench.tensors.values import is_plain

_NAMED, _RANKED, _MOST_RUNS = 3, 8, 120
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_HELP = "keep the worst nodes in full precision, lower `min_snr`, or calibrate on inputs like these"
_OVERFLOW_HELP = "keep the nodes that overflow in float32, or use bfloat16, which has its range"


def loss_report(
    pair: Pair, results: Mapping[Slot, tuple[Result, Result]], symptoms: list[Symptom], bound: float
) -> Report:
    ratios = {slot: snr(new.value, old.value) for slot, (new, old) in results.items()}
    known = [ratio for slot, ratio in ratios.items() if ratio is not None and slot.kind == "output"]
    overflows = [each for each in symptoms if each.difference == "nonfinite"]
    origin = origin_of(pair.after, pair.after_run, [each.slot for each in overflows])
    ranked = _ranked(pair, symptoms[0].slot if symptoms and not origin else None)
    report = Report(loss=Loss(min(known, default=None), bound, ranked))
    for slot, (new, old) in results.items():
        if ratios[slot] is None and (found := gap(new.value, old.value)) and found.count:
            text = (
                f"{new.label} differs in {found.count} of {found.total} elements, "
                "and holds no real numbers for a signal-to-noise ratio"
            )
            report.unchecked.append(Reason("no_snr", text))
    if symptoms:
        finding = (
            _overflow_finding(pair, overflows[0], origin, ranked)
            if origin
            else _noise_finding(pair, symptoms[0], ratios[symptoms[0].slot], bound, ranked)
        )
        report.findings.append(replace(finding, slots=frozenset(s.slot for s in symptoms)))
    return report


def _overflow_finding(
    pair: Pair, symptom: Symptom, origin: Origin, ranked: Sequence[NodeLoss]
) -> Finding:
    noisiest = ", ".join(f"`{each.node}` ({_own_words(each)})" for each in ranked[:_NAMED])
    lines = [symptom.describe()]
    if ranked:
        lines.append(f"given the old inputs, the worst nodes are {noisiest}")
    return finding_at("nonfinite", pair.after, origin.node, lines, Explanation(help=_OVERFLOW_HELP))


def _noise_finding(
    pair: Pair, symptom: Symptom, ratio: float | None, bound: float, ranked: Sequence[NodeLoss]
) -> Finding:
    lines, worst = [symptom.describe()], [n for n in ranked[:_NAMED] if n.output_snr is not None]
    if symptom.difference == "values":
        lines = [f"{symptom.new.label} keeps {ratio:.1f} dB of signal over noise, not {bound:g}"]
    if worst:
        listing = ", ".join(f"`{each.node}` ({each.output_snr:.1f} dB)" for each in worst)
        lines.append(f"with only one node's noise, it is worst for {listing}")
        if (worst[0].output_snr or 0) >= bound:
            lines.append("no one node breaks the bound: the noise of many adds up")
    name = worst[0].node if worst else symptom.new.node or pair.after.output or ""
    if worst and (origin := origin_behind(pair.after, pair.after_run, name)):
        lines += [f"`{name}` is not finite, which a later node hides", *origin.lines]
        why = Explanation(help=_OVERFLOW_HELP)
    else:
        why = replace(explain(pair, name), help=_HELP)
    return finding_at(symptom.kind, pair.after, name or None, lines, why)


def _own_words(loss: NodeLoss) -> str:
    return f"{loss.own_snr:.1f} dB" if math.isfinite(loss.own_snr) else "not finite"


@dataclass(frozen=True)
class _Source:
    """The noise that one node brings in."""

    loss: NodeLoss
    old: str
    noise: Tensor | None


def _unmasked(new: Any, old: Any) -> tuple[Any, Any]:
    """Both values with zeros where both are masked, since each dtype has its own lowest number."""
    are_real = all(isinstance(t, Tensor) and is_plain(t) and t.dtype in _FLOATS for t in (new, old))
    if not are_real or new.dtype == old.dtype or new.shape != old.shape:
        return new, old
    masked = (new <= torch.finfo(new.dtype).min / 2) & (old <= torch.finfo(old.dtype).min / 2)
    return new.masked_fill(masked, 0), old.masked_fill(masked, 0)


def _sources(pair: Pair) -> list[_Source]:
    """Run again with each node taking its counterpart's numbers, so that none inherits noise."""
    found, measured = [], set[str]()

    def measure(execution: Execution, name: str) -> None:
        step = execution.steps[name]
        if not step.has_value or step.borrowed or pair.after.nodes[name].op not in CALLS:
            return
        olds = {old: pair.before_run.steps[old].value for old in pair.counterparts(name)}
        if any(equal(step.value, value) for value in olds.values()):
            return
        if not step.blocks and not measured.isdisjoint(step.inputs):  # A view adds no noise.
            measured.add(name)
            return
        ratios = {old: snr(*_unmasked(step.value, value)) for old, value in olds.items()}
        if rated := {old: ratio for old, ratio in ratios.items() if ratio is not None}:
            old = max(rated, key=rated.__getitem__)
            total = snr(*_unmasked(pair.after_run.steps[name].value, olds[old]))
            loss = NodeLoss(name, rated[old], -math.inf if total is None else total)
            is_dense = isinstance(step.value, Tensor) and is_plain(step.value)
            noise = torch.sub(*_unmasked(step.value, olds[old])) if is_dense else None
            found.append(_Source(loss, old, noise))
            take_numbers(execution, name, olds[old])
            measured.add(name)

    pair.runner.run(pair.after, pair.before_run, pair.lineage, measure)
    return found


def _by_effect(pair: Pair, sources: list[_Source], slot: Slot) -> list[NodeLoss]:
    """Rank by what a node's noise alone does to the old graph's result.

    A node can look clean and do all the harm, as when an outlier hides what its neighbours lose.
    Groups are tried together, and the most harmful one is split until enough nodes stand alone.
    """

    def tried(start: int, end: int) -> tuple[float, int, int]:
        noises = {s.old: s.noise for s in sources[start:end] if s.noise is not None}

        def add_noise(execution: Execution, name: str) -> None:
            step = execution.steps[name]
            if name in noises and step.has_value and same_shape(step.value, noises[name]):
                execution.overwrite(name, [(step.value, step.value + noises[name])])

        result = pair.runner.run(pair.before, pair.before_run, hook=add_noise).results.get(slot)
        ratio = snr(result.value, pair.before_run.results[slot].value) if result else None
        return math.inf if ratio is None else ratio, start, end

    groups, runs, alone = [tried(0, len(sources))] if sources else [], 0, list[NodeLoss]()
    while groups and len(alone) < _RANKED and (runs < _MOST_RUNS or not alone):
        ratio, start, end = heapq.heappop(groups)
        if end - start == 1:
            alone.append(replace(sources[start].loss, output_snr=ratio))
            continue
        middle, runs = (start + end) // 2, runs + 2
        heapq.heappush(groups, tried(start, middle))
        heapq.heappush(groups, tried(middle, end))
    return sorted(alone, key=lambda each: (each.output_snr, pair.after.order[each.node]))


def _ranked(pair: Pair, failing: Slot | None) -> tuple[NodeLoss, ...]:
    sources = _sources(pair)
    is_known = failing is not None and failing in pair.before_run.results
    first = _by_effect(pair, sources, failing) if failing and is_known else []
    named = {each.node for each in first}
    rest = (source.loss for source in sources if source.loss.node not in named)
    return (*first, *sorted(rest, key=lambda each: each.own_snr))

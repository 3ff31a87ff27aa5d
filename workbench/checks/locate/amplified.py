"""Outputs that move although every rewritten region, taken alone, looks like rounding."""

import bisect
import math
from dataclasses import replace

from workbench.checks.compare.pair import Pair
from workbench.checks.compare.rounding import judge_rounding, region_of
from workbench.checks.compare.symptoms import Symptom, describe_gap, difference_between
from workbench.checks.explain.edits import explain
from workbench.checks.explain.explanation import finding_at
from workbench.checks.locate.replay import Replay, take_numbers
from workbench.execution.execution import Execution
from workbench.results.finding import Finding
from workbench.tensors import rounding
from workbench.tensors.comparison import computable, gap, is_numeric, numbers_of, same_shape
from workbench.tensors.values import tensors_in

_GAIN = 30  # How much one node must magnify a difference to be named for it.
# A larger share of the elements cannot lie within float32 rounding of a step by luck.
_BEYOND_CHANCE = 1e-3


def amplified_finding(pair: Pair, replay: Replay, symptom: Symptom) -> Finding | None:
    if not replay.rounded:
        return None
    changes_formula: bool | None = False
    if symptom.difference == "values":
        changes_formula = _judge_whole_graphs(pair, replay, symptom)
    if changes_formula is None:
        return None
    source = _source(pair, replay, symptom)
    diluted = replay.roots(pair.after.calls[source].inputs)
    is_nonfinite = symptom.difference == "nonfinite"
    if changes_formula or (
        is_nonfinite and (diluted or _moves_small_elements(pair, replay, source))
    ):
        name = diluted[0] if diluted else source
        lines = [
            symptom.describe(),
            f"the difference at `{name}` is small there, and grows on the way",
        ]
        return finding_at(symptom.kind, pair.after, name, lines, explain(pair, name))
    return _rounding_finding(pair, replay, symptom, source)


def _judge_whole_graphs(pair: Pair, replay: Replay, symptom: Symptom) -> bool | None:
    """None for rounding, and otherwise whether the graphs also differ in float64."""
    new, old = symptom.new, symptom.old
    if not rounding.can_round(old.value):
        return False
    if not replay.diverged and rounding.is_near("loose", new.value, old.value):
        return None
    placed = pair.runner.placement.program
    new_region = region_of(placed(pair.after), pair.after_run, new)
    old_region = new_region and region_of(placed(pair.before), pair.before_run, old)
    judgement = judge_rounding(new.value, old.value, new_region, old_region, pair.runner.scenario)
    replay.unchecked += judgement.unchecked
    return None if judgement.is_rounding else judgement.changes_formula


def _source(pair: Pair, replay: Replay, symptom: Symptom) -> str:
    """The first rounded node at which putting the old numbers back removes the symptom."""
    old = symptom.old.value
    apart = rounding.distance(symptom.new.value, old) if is_numeric(old) else math.inf

    def is_cured_by(count: int) -> bool:
        restored = set(replay.rounded[: count + 1])

        def restore(execution: Execution, name: str) -> None:
            if name in restored and (step := execution.steps[name]).has_value:
                numbers = pair.before_run.steps[replay.matched[name]].value
                if same_shape(step.value, numbers):
                    take_numbers(execution, name, numbers)

        run = pair.runner.run(pair.after, pair.before_run, hook=restore)
        value = run.results.get(symptom.slot, symptom.new).value
        difference = difference_between(value, old)
        return difference is None or (
            difference == "values" and rounding.distance(value, old) < apart / 4
        )

    last = len(replay.rounded) - 1
    return replay.rounded[bisect.bisect_left(range(last), True, key=is_cured_by)]


def _moves_small_elements(pair: Pair, replay: Replay, name: str) -> bool:
    """Whether a node's tiny elements changed outright, as when a guard like `+ 1e-12` is lost."""
    olds = tensors_in(pair.before_run.steps[replay.matched[name]].value)
    for new, old in zip(tensors_in(replay.own_values[name]), olds, strict=False):
        x, y = computable(numbers_of(new)), computable(numbers_of(old))
        is_precise = old.is_floating_point() and old.dtype.itemsize > 2
        if is_precise and ((x - y).abs() > y.abs() / 2).any():
            return True
    return False


def _rounding_finding(pair: Pair, replay: Replay, symptom: Symptom, source: str) -> Finding:
    name = _amplifier(pair, replay, source) or symptom.new.node or source
    new, old = pair.after_run.steps[name].value, pair.old_value(name)
    lines = [
        symptom.describe(),
        f"`{source}` only rounds differently, and `{name}` magnifies that",
        f"`{name}` {describe_gap(new, old)}",
    ]
    why = explain(pair, source)
    why.related.append(source)
    why.help = f"keep the order of operations ahead of `{name}`, or allow for it with `tolerance`"
    finding = replace(finding_at(symptom.kind, pair.after, name, lines, why), by_rounding=True)
    rounded = [t for t in tensors_in(replay.own_values[source]) if rounding.can_round(t)]
    coarse = any(rounding.is_half_precision(rounding.epsilon_of(t)) for t in rounded)
    by_chance = coarse or _share_moved(new, old) < _BEYOND_CHANCE
    if by_chance and symptom.difference == "values":
        return replace(finding, severity="warning")
    return finding


def _share_moved(new: object, old: object) -> float:
    shares = [0.0]
    for a, b in zip(tensors_in(new), tensors_in(old), strict=False):
        if (found := gap(a, b)) and found.count:
            errors = (computable(numbers_of(a)) - computable(numbers_of(b))).abs()
            shares.append(float((errors >= found.largest / 100).double().mean()))
    return max(shares)


def _amplifier(pair: Pair, replay: Replay, source: str) -> str | None:
    distances: dict[str, float] = {}
    for name in list(pair.after.nodes)[pair.after.order[source] :]:
        inherited = [distances[i] for i in pair.after.calls[name].inputs if i in distances]
        if not (inherited or name == source):
            continue
        distances[name] = max(inherited, default=0.0)
        if name in replay.matched:
            olds = tensors_in(pair.before_run.steps[replay.matched[name]].value)
            pairs = zip(tensors_in(pair.after_run.steps[name].value), olds, strict=False)
            distances[name] = max((rounding.distance(a, b) for a, b in pairs), default=0.0)
            if inherited and distances[name] > _GAIN * max(inherited) > 0:
                return name
    return None

"""Running a stage again so that each rewritten region starts from the old region's inputs.

Whenever a node agrees with its counterpart to within rounding, it takes the counterpart's numbers.
Error that a region introduces then stands apart from error that it inherits, and a difference that
a later rewrite makes good, as in conv-bn folding, ends there.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from workbench.checks.locate.pair import Pair, roots_of
from workbench.checks.locate.symptoms import Symptom, difference_between
from workbench.execution.execution import Execution
from workbench.execution.float64 import Float64Region
from workbench.execution.runner import borrow
from workbench.graph.program import CALLS
from workbench.graph.run import Run
from workbench.tensors import rounding
from workbench.tensors.comparison import equal, is_numeric, nonfinite_mismatch, same_shape
from workbench.tensors.values import identity, is_inexact, leaves

_GROSS = 0.05  # A distance that float32 rounding explains only under heavy cancellation.


def judge_nodes(
    new_value: Any, old_value: Any, new: tuple[Float64Region, str], old: tuple[Float64Region, str]
) -> list[rounding.Judgement | None]:
    """A judgement for each leaf that differs, or None where rounding is out of the question."""
    (new_region, new_name), (old_region, old_name) = new, old
    judgements: list[rounding.Judgement | None] = []
    for index, (a, b) in enumerate(zip(leaves(new_value), leaves(old_value), strict=True)):
        if equal(a, b):
            continue
        if (
            not (rounding.can_round(a) and rounding.can_round(b))
            or nonfinite_mismatch(a, b) is not None
        ):
            judgements.append(None)
            continue

        def old_leaf(shake: int, index: int = index) -> Any:
            return leaves(old_region.value(old_name, shake))[index]

        def new_leaf(shake: int, index: int = index) -> Any:
            return leaves(new_region.value(new_name, shake))[index]

        exact, precise_new = old_leaf(0), new_leaf(0)
        if not (same_shape(exact, b) and same_shape(precise_new, a)):
            judgements.append(None)
            continue
        reference = rounding.Reference(exact, old_leaf, old_region.coarsest_epsilon(old_name))
        fair = not (new_region.is_approximate(new_name) or old_region.is_approximate(old_name))
        judgements.append(rounding.judge(a, b, reference, precise_new if fair else None, new_leaf))
    return judgements


def all_rounding(judgements: Iterable[rounding.Judgement | None]) -> bool:
    return all(judgement is not None and judgement.is_rounding for judgement in judgements)


def take_numbers(execution: Execution, name: str, old_value: Any) -> None:
    pairs = list(zip(leaves(execution.steps[name].value), leaves(old_value), strict=True))
    if all(isinstance(a, Tensor) for a, _ in pairs if a is not None):
        execution.overwrite(name, [(a, b) for a, b in pairs if a is not None and not equal(a, b)])
    else:
        execution.substitute(name, old_value)


def _comparable(new: Any, old: Any) -> bool:
    """Computing in a wider type is no difference yet. Any other change of type is."""

    def fits(a: Any, b: Any) -> bool:
        if is_inexact(a) and is_inexact(b) and a.is_complex() == b.is_complex():
            return bool(a.dtype == b.dtype or a.dtype.itemsize > b.dtype.itemsize)
        return bool(getattr(a, "dtype", None) == getattr(b, "dtype", None))

    return same_shape(new, old) and all(map(fits, leaves(new), leaves(old)))


class Replay:
    """`is_pinned` picks differing nodes that take the old value anyway, to expose other faults."""

    def __init__(self, pair: Pair, is_pinned: Callable[[str], bool]) -> None:
        self._pair, self._is_pinned = pair, is_pinned
        self.matched: dict[str, str] = {}
        self.diverged: dict[str, float] = {}  # With the distance from the counterpart.
        self.rounded: list[str] = []  # Matched, but not bit for bit.
        self.pinned: list[str] = []
        self.own_values: dict[str, Any] = {}  # Of nodes that took other numbers afterwards.
        self._matched_old: set[str] = set()
        self._tainted: set[str] = set()
        self._judged: set[tuple[str, str]] = set()
        placed = pair.runner.placement.program
        self._old = Float64Region(
            placed(pair.before), pair.before_run.steps, self._matched_old.__contains__
        )
        with pair.runner.execution(pair.after, pair.before_run) as execution:
            self._execution = execution
            self._new = Float64Region(execution.program, execution.steps, self.matched.__contains__)
            for name in pair.after.nodes:
                self._step(name)
                pair.runner.on_node()
            self.run: Run = execution.finish()

    def _step(self, name: str) -> None:
        pair, execution = self._pair, self._execution
        step = execution.step(name)
        if not step.has_value and name != pair.after.output:
            borrow(execution, name, pair.before_run, pair.lineage)
            step = execution.steps[name]
        is_call = pair.after.nodes[name].op in CALLS
        sources = [*pair.after.calls[name].inputs, *step.writers]
        inherited = not self._tainted.isdisjoint(sources)
        olds = pair.counterparts(name) if step.has_value else []
        if olds and not self._match(name, step.value, olds, sources, is_call):
            if is_call and not inherited and self._is_pinned(name):
                self._pin(name)
            elif is_call:
                self._tainted.add(name)
        elif not olds and inherited:
            self._tainted.add(name)

    def _match(
        self, name: str, value: Any, olds: list[str], sources: list[str], is_call: bool
    ) -> bool:
        old_values = {old: self._pair.before_run.steps[old].value for old in olds}
        candidates = {
            old: v for old, v in old_values.items() if v is value or _comparable(value, v)
        }
        if exact := next((old for old, v in candidates.items() if equal(value, v)), None):
            self._agree(name, exact)
            return True
        nearest = math.inf
        for old, old_value in candidates.items():
            apart, plain = _distance(value, old_value)
            nearest = min(nearest, apart)
            worth_judging = is_call and self._may_have_come_back(name, old, apart, sources)
            if is_call and (plain or (worth_judging and self._is_rounding(name, old))):
                self.own_values[name] = value
                take_numbers(self._execution, name, old_value)
                self.rounded.append(name)
                self._agree(name, old)
                return True
        self.diverged[name] = nearest
        return False

    def _may_have_come_back(self, name: str, old: str, apart: float, sources: list[str]) -> bool:
        """An untouched node that merely passes a difference on is not worth a float64 run."""
        if self._pair.changes.is_edited(name) or self._pair.lineage.same.get(name) != old:
            return True
        inherited = [self.diverged[source] for source in sources if source in self.diverged]
        return not inherited or apart < min(max(inherited) / 4, _GROSS)

    def _is_rounding(self, name: str, old: str) -> bool:
        self._judged.add((name, old))
        values = self._execution.steps[name].value, self._pair.before_run.steps[old].value
        return all_rounding(judge_nodes(*values, (self._new, name), (self._old, old)))

    def _agree(self, name: str, old: str) -> None:
        self.matched[name] = old
        self._matched_old.add(old)

    def _pin(self, name: str) -> None:
        pair, step = self._pair, self._execution.steps[name]
        old = next(o for o in pair.lineage.counterparts[name] if o in pair.counterparts(name))
        old_value = pair.before_run.steps[old].value
        self.own_values[name] = step.value
        if step.wrote and _comparable(step.value, old_value):
            take_numbers(self._execution, name, old_value)
        else:
            self._execution.substitute(name, old_value)
        self.pinned.append(name)
        del self.diverged[name]
        self._agree(name, old)

    def still_shows(self, symptom: Symptom) -> bool:
        new, old = self._result(symptom), symptom.old
        difference = difference_between(new.value, old.value)
        if difference != "values" or new.node is None or old.node is None:
            return difference is not None
        whole = identity(self.run.steps[new.node].value) == identity(new.value)
        whole &= identity(self._pair.before_run.steps[old.node].value) == identity(old.value)
        if not whole or (new.node, old.node) in self._judged or new.node in self.matched:
            return True
        return not self._is_rounding(new.node, old.node)

    def _result(self, symptom: Symptom) -> Any:
        slots = (
            slot for slot, result in self._pair.after_run.results.items() if result is symptom.new
        )
        return self.run.results.get(next(slots, symptom.slot), symptom.new)

    def roots(self, starts: Iterable[str], reader: str | None = None) -> list[str]:
        """Where the differences that reach these nodes begin."""
        pair = self._pair

        def differs(name: str) -> bool | None:
            if name in self.matched:
                return self._lets_down_a_reader(name, reader)
            return True if name in self.diverged else None

        return roots_of(pair.after, self.run, starts, differs)

    def _lets_down_a_reader(self, name: str, reader: str | None) -> bool:
        """Whether a node took on another's value while a differing user still needs its own."""
        pair = self._pair
        own = pair.lineage.same.get(name)
        if own is None or self.matched[name] == own or own not in pair.counterparts(name):
            return False
        users = [
            u.name
            for u in pair.after.nodes[name].users
            if u.name in self.diverged or u.name == reader
        ]
        olds = [old for user in users for old in pair.lineage.ancestors(user)]
        return any(own in pair.before.calls[old].inputs for old in olds)


def _distance(new: Any, old: Any) -> tuple[float, bool]:
    """The distance between two values, and whether that is plainly rounding."""
    pairs = [(a, b) for a, b in zip(leaves(new), leaves(old), strict=True) if not equal(a, b)]
    if not all(is_numeric(a) and is_numeric(b) for a, b in pairs):
        return math.inf, False
    distances = [(rounding.distance(a, b), b) for a, b in pairs]
    plain = all(rounding.plainly_rounding(apart, b) for apart, b in distances)
    return max((apart for apart, _ in distances), default=0.0), plain

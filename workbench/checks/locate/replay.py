"""Running a stage again so that each rewritten region starts from the old region's inputs.

Whenever a node agrees with its counterpart to within rounding, it takes the counterpart's numbers.
Error that a region introduces then stands apart from error that it inherits, and a difference that
a later rewrite makes good, as in conv-bn folding, ends there.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from workbench._torch.batching import is_batched
from workbench.checks.compare.pair import Pair, roots_of
from workbench.checks.compare.rounding import judge_rounding
from workbench.checks.compare.symptoms import Symptom, difference_between
from workbench.execution.execution import Execution
from workbench.execution.region import Region
from workbench.graph.program import CALLS
from workbench.graph.run import Run
from workbench.lineage.changes import is_close
from workbench.results.reasons import Reason
from workbench.tensors import rounding
from workbench.tensors.comparison import equal, is_numeric, same_shape
from workbench.tensors.values import identity, is_inexact, leaves, tensors_in

_FADED = 1024  # Epsilons. An inherited difference that is larger has not been made good.
_FAINT = 1e-3  # A rewrite that is made good later changes a value by more than this.
_SMALL_REGION = 32


def take_numbers(execution: Execution, name: str, old_value: Any) -> None:
    pairs = list(zip(leaves(execution.steps[name].value), leaves(old_value), strict=True))
    if any(map(is_batched, tensors_in(old_value))):
        return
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
    """One such run, with the nodes that agreed and those that diverged.

    `is_pinned` picks differing nodes that take the old value anyway, to expose other faults.
    """

    def __init__(self, pair: Pair, is_pinned: Callable[[str], bool]) -> None:
        self._pair, self._is_pinned = pair, is_pinned
        self.matched: dict[str, str] = {}
        self.diverged: dict[str, float] = {}  # With the distance from the counterpart.
        self.rounded: list[str] = []  # Matched, but not bit for bit.
        self.pinned: list[str] = []
        self.own_values: dict[str, Any] = {}  # Of nodes that took other numbers afterwards.
        self._matched_old: set[str] = set()
        self._tainted: set[str] = set()
        # Nodes under another formula that is as small as rounding. Any blur would hide it again.
        self._faint: set[str] = set()
        self._judged: set[tuple[str, str]] = set()
        self.unchecked: list[Reason] = []
        self._age: dict[str, int] = {}  # How many nodes ago a difference began.
        # The least distance on the way to a node at which float64 showed another formula.
        self._refused: dict[str, float] = {}
        self._formula: dict[str, str] = {}  # The node behind each that has another formula.
        self.blurred: list[str] = []  # Such nodes, whose difference rounded constants then hid.
        runs = pair.before_run, pair.after_run
        self.run: Run = pair.runner.run(pair.after, runs[0], pair.lineage, self._step, also=runs[1])

    def _step(self, execution: Execution, name: str) -> None:
        self._execution = execution
        pair, step = self._pair, execution.steps[name]
        is_call = pair.after.nodes[name].op in CALLS
        sources = [*pair.after.calls[name].inputs, *step.writers]
        inherited = not self._tainted.isdisjoint(sources)
        self._age[name] = max((self._age[s] + 1 for s in sources if s in self._tainted), default=0)
        if not self._faint.isdisjoint(sources):
            self._faint.add(name)
        if behind := [self._formula[source] for source in sources if source in self._formula]:
            self._formula[name] = behind[0]
        if refused := [self._refused[source] for source in sources if source in self._refused]:
            self._refused[name] = min(refused)
        olds = pair.counterparts(name) if step.has_value else []
        if olds and step.wrote and step.value is None:  # Its result is what it wrote.
            if not self._match_writes(name, olds[0]):
                self._tainted.add(name)
        elif olds and not self._match(name, step.value, olds, sources, is_call):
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
        if (apart := self._passed_on(name, value, sources)) is not None:
            self.diverged[name] = apart
            return False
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
            if worth_judging and name in self._faint:
                self._refused[name] = apart
        self.diverged[name] = nearest
        return False

    def _passed_on(self, name: str, value: Any, sources: list[str]) -> float | None:
        """The distance of an untouched view of all of a tensor that has diverged."""
        step, pair = self._execution.steps[name], self._pair
        if len(sources) != 1 or sources[0] not in self.diverged or step.blocks:
            return None
        given = step.inputs.get(sources[0])
        if not (isinstance(given, Tensor) and isinstance(value, Tensor)):
            return None
        is_whole = (given.numel(), given.dtype) == (value.numel(), value.dtype)
        is_own = pair.counterparts(name) == [pair.lineage.same.get(name)]
        is_finite = self.diverged[sources[0]] < math.inf  # Or their shapes may have differed.
        is_untouched = is_own and not pair.changes.is_edited(name)
        return self.diverged[sources[0]] if is_whole and is_finite and is_untouched else None

    def _match_writes(self, name: str, old: str) -> bool:
        new, was = self._execution.steps[name].written, self._pair.before_run.steps[old].written
        if _comparable(new, was) and is_close(new, was):
            self._agree(name, old)
        else:
            self.diverged[name] = math.inf
        return name in self.matched

    def _may_have_come_back(self, name: str, old: str, apart: float, sources: list[str]) -> bool:
        """A node that merely passes a difference on is not worth a float64 run.

        This only saves time: a difference that reaches a result is judged there in any case.
        """
        inherited = [self.diverged[source] for source in sources if source in self.diverged]
        is_edited = self._pair.changes.is_edited(name) or self._pair.lineage.same.get(name) != old
        if not inherited and self._age[name] <= _SMALL_REGION:
            return True
        values = leaves(self._pair.before_run.steps[old].value)
        eps = max(map(rounding.epsilon_of, filter(rounding.can_round, values)), default=0.0)
        if apart > min(_FADED * eps, 0.25):
            return False
        refused = math.inf if is_edited else self._refused.get(name, math.inf)
        has_faded = apart < min(max(inherited, default=math.inf), refused) / 4
        return has_faded or (is_edited and self._age[name] <= _SMALL_REGION)

    def _is_rounding(self, name: str, old: str) -> bool:
        pair, execution = self._pair, self._execution
        self._judged.add((name, old))
        before = pair.runner.placement.program(pair.before)
        values = execution.steps[name].value, pair.before_run.steps[old].value
        region = Region(execution.program, execution.steps, name, self.matched.__contains__)
        is_read = any(self.matched.get(source) == old for source, _ in region.given.values())
        was = Region(before, pair.before_run.steps, old, self._matched_old.__contains__, is_read)
        judgement = judge_rounding(*values, region, was, pair.runner.scenario)
        if not judgement.is_rounding and (wider := self._from_same_inputs(was, region)):
            again = judge_rounding(*values, region, wider, pair.runner.scenario)
            judgement = again if again.is_rounding and again.is_strict else judgement
        self.unchecked += judgement.unchecked
        if name in self._faint:
            return judgement.is_rounding and judgement.is_strict
        if judgement.changes_formula and judgement.is_strict:
            is_faint = is_close(*values) or _distance(*values)[0] < _FAINT
            self._faint.update([name] * is_faint)
            self._formula.setdefault(name, name)
        elif judgement.is_rounding and not judgement.is_strict and name in self._formula:
            self.blurred.append(self._formula[name])
        return judgement.is_rounding

    def _from_same_inputs(self, old: Region, new: Region) -> Region | None:
        """The old region with the steps that a fused operator computes again, if there are any.

        They stay in the graph if they have another reader, and may hold more than one rounding.
        """
        if old.given.keys() <= new.given.keys():
            return None
        shared = {self.matched[name] for name, _ in new.given.values() if name in self.matched}
        between = old.program.downstream(shared) - shared - {old.end}
        if not any(name in between for name, _ in old.given.values()):
            return None
        given = self._matched_old - between
        wider = Region(old.program, old.steps, old.end, given.__contains__)
        return wider if 0 < len(wider.nodes) - len(old.nodes) <= _SMALL_REGION else None

    def _agree(self, name: str, old: str) -> None:
        self.matched[name] = old
        self._matched_old.add(old)
        self._faint.discard(name)
        self._refused.pop(name, None)
        self._formula.pop(name, None)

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

    @property
    def used_float64(self) -> bool:
        return bool(self._judged)

    def still_shows(self, symptom: Symptom) -> bool:
        new, old = self._result(symptom), symptom.old
        difference = difference_between(new.value, old.value, has_formulas=True)
        if difference != "values" or new.node is None or old.node is None:
            return difference is not None
        whole = identity(self.run.steps[new.node].value) == identity(new.value)
        whole &= identity(self._pair.before_run.steps[old.node].value) == identity(old.value)
        if not whole or (new.node, old.node) in self._judged or new.node in self.matched:
            return True
        if new.node in self._faint and not is_close(new.value, old.value):
            return True  # Float64 would take long to say the same.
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
    sizes = [
        (apart, rounding.epsilon_of(b) if rounding.can_round(b) else 0) for apart, b in distances
    ]
    plain = all(
        eps and not rounding.is_half_precision(eps) and rounding.is_within("plain", apart, eps)
        for apart, eps in sizes
    )
    return max((apart for apart, _ in distances), default=0.0), plain

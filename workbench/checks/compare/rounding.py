"""The one judgement of whether two values differ by rounding alone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from workbench.checks.compare.comparison import Comparison
from workbench.checks.compare.symptoms import Symptom
from workbench.errors import listed
from workbench.execution.region import Float64Reference, Region
from workbench.execution.scenario import Scenario
from workbench.graph.program import Program, op_name
from workbench.graph.run import Result, Run
from workbench.results.reasons import Reason
from workbench.results.record import Agreement
from workbench.tensors import rounding
from workbench.tensors.comparison import equal, nonfinite_mismatch, same_shape
from workbench.tensors.values import identity, is_plain, leaves


@dataclass(frozen=True)
class Judgement:
    """Whether rounding explains a difference, and what limited the answer."""

    is_rounding: bool
    changes_formula: bool = False  # The two also differ in float64.
    unchecked: tuple[Reason, ...] = ()
    is_strict: bool = False  # No constant that a pass rounded blurs the two formulas.


def region_of(program: Program, run: Run, result: Result) -> Region | None:
    """All that leads to a result. None for state that is written in parts, by several nodes."""
    step = run.steps.get(result.node or "")
    if step is None or identity(step.value) != identity(result.value):
        return None
    return Region(program, run.steps, result.node or "")


def judge_rounding(
    new_value: Any,
    old_value: Any,
    new: Region | None,
    old: Region | None,
    scenario: Scenario,
    shared: Callable[[Region, float], Float64Reference] | None = None,
) -> Judgement:
    """Whether two values differ by rounding, judged by running their regions in float64.

    `new` is None where the new value comes from code that cannot be seen. `shared` then gives the
    old region's reference, from runs that serve several results.
    """
    pairs = enumerate(zip(leaves(new_value), leaves(old_value), strict=True))
    differing = {index: pair for index, pair in pairs if not equal(*pair)}
    for a, b in differing.values():
        can_round = rounding.can_round(a) and rounding.can_round(b) and same_shape(a, b)
        if not can_round or nonfinite_mismatch(a, b) is not None:
            return Judgement(False)
    if old is None or not differing:
        return Judgement(all(rounding.is_near("loose", *pair) for pair in differing.values()))
    is_plainly_rounding = functools.cache(
        lambda: all(rounding.is_near("plain", *p) for p in differing.values())
    )
    if new is None and is_plainly_rounding():
        return Judgement(True)

    eps = max(old.coarsest_epsilon, *(rounding.epsilon_of(b) for _, b in differing.values()))
    if scenario.product_epsilon and old.has_products:
        eps = max(eps, scenario.product_epsilon)
    of_old = shared(old, eps) if shared else Float64Reference(old, new, eps, scenario)
    of_new = new and Float64Reference(new, old, eps, scenario)
    both = [reference for reference in (of_old, of_new) if reference]
    unchecked = tuple(dict.fromkeys(_missing(r) for r in both if r.missing))
    if unchecked or any(r.unshared & r.region.stand_ins for r in both):
        of_new = None  # Real values stood in, and their rounding would look like another formula.
        if is_plainly_rounding():
            return Judgement(True, False, unchecked)
    is_strict = of_new is not None and not any(r.unshared for r in both)
    for index, (a, b) in differing.items():
        references = _leaf(of_old, index), _leaf(of_new, index) if of_new else None
        if not all(same_shape(each.value, b) for each in references if each):
            return Judgement(False, False, unchecked)
        if (cause := rounding.judge(a, b, references[0], references[1], eps)) != "rounding":
            return Judgement(False, cause == "formula", unchecked, is_strict)
    return Judgement(True, False, unchecked, is_strict)


def _leaf(reference: Float64Reference, index: int) -> rounding.Reference:
    return rounding.Reference(
        leaves(reference.value)[index],
        lambda source, shake: leaves(reference.shaken(source, shake))[index],
    )


def _missing(reference: Float64Reference) -> Reason:
    ops = dict.fromkeys(op_name(reference.region.program.nodes[name]) for name in reference.missing)
    text = f"{listed(ops)} cannot run in float64, so rounding was judged there without a reference"
    return Reason("no_float64", text)


def with_rounding_settled(
    both: Comparison, program: Program, run: Run, scenario: Scenario
) -> tuple[Comparison, list[Reason]]:
    """Sort out the differences between a graph's `run` and a call that cannot be seen into."""
    kinds = ("values", "nonfinite") if run is both.old else ("values",)
    symptoms = [s for s in both.symptoms("values", "writes") if s.difference in kinds]
    if both.tolerance or not symptoms:
        return both, []
    sides = [(s.old, s.new) if run is both.old else (s.new, s.old) for s in symptoms]
    regions = [region_of(program, run, seen) for seen, _ in sides]

    @functools.cache
    def together(eps: float) -> Float64Reference:
        """One run for many results, since a model's gradients share nearly all their nodes."""
        ends = [each.end for each in regions if each and each.coarsest_epsilon == eps]
        return Float64Reference(
            Region(program, run.steps, ends[0], other_ends=ends[1:]), None, eps, scenario
        )

    def shared(region: Region, eps: float) -> Float64Reference:
        if eps != region.coarsest_epsilon:
            return Float64Reference(region, None, eps, scenario)
        return together(eps).at(region.end)

    answers, unchecked = list[tuple[Symptom, Agreement]](), list[Reason]()
    for symptom, (seen, other), region in zip(symptoms, sides, regions, strict=True):
        old = seen.value
        if symptom.difference == "nonfinite" and region:
            old = _with_exact(old, other.value, shared(region, region.coarsest_epsilon).value)
        judgement = judge_rounding(other.value, old, None, region, scenario, shared)
        unchecked += judgement.unchecked
        if judgement.is_rounding:
            answers.append((symptom, "rounding" if region else "close"))
    return both.settled(answers), unchecked


def _with_exact(old: Any, new: Any, exact: Any) -> Any:
    """`old` with float64's elements where it and `new` disagree on being finite.

    Eager may overflow in a step that a kernel makes in float32, or round a zero divisor to 1e-8.
    """
    values = old, new, exact
    if not all(isinstance(v, Tensor) and is_plain(v) and v.is_floating_point() for v in values):
        return old
    mismatch = nonfinite_mismatch(old, new)
    if mismatch is None or exact.shape != old.shape:
        return old
    return exact.to(old).where(mismatch.to(old.device), old)


def is_rounding_in_every_element(value: Any, region: Region, scenario: Scenario) -> bool:
    """Whether each element, however small beside the others, is within its own noise.

    A later step may magnify a tiny element, as `log` does one that has lost its `+ 1e-8`.
    """
    old = region.steps[region.end].value
    if equal(value, old):
        return True
    if not (isinstance(value, Tensor) and rounding.can_round(old) and same_shape(value, old)):
        return False
    eps = max(region.coarsest_epsilon, rounding.epsilon_of(old))
    reference = Float64Reference(region, None, eps, scenario)
    if reference.missing or not same_shape(reference.value, old):
        return False
    return rounding.is_within_noise(value, old, _leaf(reference, 0), eps)

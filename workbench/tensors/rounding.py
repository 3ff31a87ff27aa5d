"""Telling rounding from wrong. docs/judging.md gives the reasons for these limits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.tensors.comparison import computable, nonfinite_mismatch, numbers_of
from workbench.tensors.values import epsilon, is_inexact

_SENTINEL = 1e4  # Attention masks hold such magnitudes, which say nothing of the other elements.
_SAMPLE = 8192
_FEW_ELEMENTS = 256  # Below this, one shake is too small a sample of the noise.
_HALF_PRECISION = 1e-4  # An epsilon above this leaves little room between rounding and wrong.


@dataclass(frozen=True)
class Limits:
    """`plain` is in epsilons. The others are multiples of the noise that rounding makes."""

    plain: float  # Needs no float64 run.
    meaning: float  # Between the float64 values of the old and new region.
    accuracy: float  # Between the new region's real value and the old one's float64 value.


def limits_for(eps: float) -> Limits:
    return Limits(0.25, 4, 24) if eps > _HALF_PRECISION else Limits(4, 24, 160)


def is_half_precision(eps: float) -> bool:
    return eps > _HALF_PRECISION


def can_round(value: Any) -> bool:
    return is_inexact(value) or isinstance(value, float)


def epsilon_of(value: Any) -> float:
    return epsilon(value.dtype if isinstance(value, Tensor) else torch.float32)


class Ruler:
    """Measures differences relative to each old element plus the typical magnitude among them."""

    def __init__(self, old: Any) -> None:
        numbers = numbers_of(old)
        magnitude = computable(numbers).abs().nan_to_num(0, 0, 0)
        sample = magnitude.flatten()[:: (magnitude.numel() // _SAMPLE) | 1].double()
        ordinary = sample[sample < _SENTINEL]
        sample = ordinary if ordinary.numel() * 20 > sample.numel() else sample
        typical = sample.square().mean().sqrt().item() if sample.numel() else 0.0
        tiny = torch.finfo(numbers.dtype if numbers.is_floating_point() else torch.float32).tiny
        self._scale = magnitude + max(typical, tiny)

    def between(self, a: Any, b: Any) -> Tensor:
        """Elements that are not finite in both are left to `nonfinite_mismatch`."""
        x, y = (computable(numbers_of(value)).to(self._scale.device) for value in (a, b))
        return ((x - y).abs_().nan_to_num_(0, 0, 0) / self._scale).nan_to_num_(0)


def rms(errors: Tensor) -> float:
    norm = torch.linalg.vector_norm(errors, dtype=torch.float64).item()
    return norm / math.sqrt(max(errors.numel(), 1))


def _peak(errors: Tensor) -> float:
    return errors.max().item() if errors.numel() else 0.0


def distance(new: Any, old: Any) -> float:
    """One number for how far `new` is from `old`, in which one bad element still shows."""
    if numbers_of(new).shape != numbers_of(old).shape or nonfinite_mismatch(new, old) is not None:
        return math.inf
    errors = Ruler(old).between(new, old)
    return max(rms(errors), _peak(errors) / 8)


def plainly_rounding(apart: float, old: Any) -> bool:
    return can_round(old) and apart <= limits_for(epsilon_of(old)).plain * epsilon_of(old)


@dataclass(frozen=True)
class Reference:
    """What float64 says of the old region."""

    value: Any
    shaken: Callable[[int], Any]
    coarsest_epsilon: float


@dataclass(frozen=True)
class Judgement:
    """Each figure is a multiple of the noise that rounding makes in the old region."""

    meaning: float | None
    accuracy: float
    limits: Limits

    @property
    def changes_meaning(self) -> bool:
        return self.meaning is not None and self.meaning > self.limits.meaning

    @property
    def is_rounding(self) -> bool:
        return not self.changes_meaning and self.accuracy <= self.limits.accuracy


def judge(
    new: Any,
    old: Any,
    reference: Reference,
    precise_new: Any = None,
    shaken_new: Callable[[int], Any] | None = None,
) -> Judgement:
    ruler, floor = Ruler(old), epsilon_of(old) / 4
    limits = limits_for(max(epsilon_of(old), reference.coarsest_epsilon))
    differs = ruler.between(new, old) > 0
    old_error = ruler.between(old, reference.value)
    noise = torch.zeros_like(old_error)
    for shake in range(1, 5 if noise.numel() < _FEW_ELEMENTS else 2):
        # A step, as in `floor`, shows on one side only. The smaller side is the smooth part.
        sides = [ruler.between(reference.shaken(s), reference.value) for s in (shake, -shake)]
        noise = torch.maximum(noise, torch.minimum(*sides))

    def excess(errors: Tensor) -> float:
        overall = rms(errors) / max(rms(noise), floor)
        return max(overall, _peak(errors) / max(_peak(noise), 3 * floor))

    def is_explained_by_new_steps() -> bool:
        """One operator hides its inner rounding, which the steps that replace it lay open."""
        if precise_new is None or shaken_new is None:
            return False
        sides = [ruler.between(shaken_new(s), precise_new) for s in (1, -1)]
        same_formula = excess(ruler.between(precise_new, reference.value)) <= limits.meaning
        return same_formula and rms(old_error) <= limits.meaning * rms(torch.minimum(*sides))

    error = ruler.between(new, reference.value) * differs
    if excess(old_error) > limits.accuracy and not is_explained_by_new_steps():
        # Float64 computes something else here, as when a default depends on the dtype. Counting
        # that as noise would excuse any fault.
        return Judgement(None, min(excess(error), excess(ruler.between(new, old))), limits)
    noise = torch.maximum(noise, old_error)
    if precise_new is None:
        return Judgement(None, excess(error), limits)
    meaning = excess(ruler.between(precise_new, reference.value) * differs)
    return Judgement(meaning, excess(error), limits)

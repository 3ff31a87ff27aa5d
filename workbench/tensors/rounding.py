"""Telling rounding from wrong. docs/judging.md gives the reasons for these limits."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from workbench.tensors.comparison import Tolerance, computable, nonfinite_mismatch, numbers_of
from workbench.tensors.values import epsilon, is_inexact

FLOAT32 = epsilon(torch.float32)
_SAMPLE = 8192
_GAP = 32  # Magnitudes this far apart, with none between, are different things in one tensor.
_LEAST_MASK = 9_000  # Masks fill with -1e4 or less.
_FEW_ELEMENTS = 16  # Too few for a typical magnitude.
_MANY_ELEMENTS = 256  # Enough for one shake to be a fair sample of the noise.
_PEAK = 4  # How far the worst element may stand out from the limit on the root mean square.
_FORMULA = 4  # Times the noise that rounded constants make.
_MOST_BIAS = 2  # In epsilons: a few constants, each rounded to the same side.
_GROSS = 0.01  # Of a gradient's size.
_MOST_FROM_INPUTS = 0.05  # Of the tensor's magnitude: the most that ill conditioning excuses.

# What a shake disturbs: constants that a pass may have rounded; every step; also the inputs.
Source = Literal["constants", "steps", "inputs"]


@dataclass(frozen=True)
class Limits:
    """How much rounding may move a value. All but `accuracy` are in epsilons."""

    plain: float  # Needs no float64 run.
    loose: float  # Where there is no one region to run again.
    gradient: float  # Backward sums far more terms than forward.
    accuracy: float  # Times the noise, between the new value and the old region's in float64.


def is_half_precision(eps: float) -> bool:
    return eps > 1e-4


def limits_for(eps: float) -> Limits:
    return Limits(0.25, 4, 8, 24) if is_half_precision(eps) else Limits(4, 64, 1e-4 / eps, 160)


def constant_rounding(eps: float) -> float:
    """How far a constant of this precision may have moved. Float32 leaves room for slack."""
    return eps if is_half_precision(eps) else 6 * eps


def can_round(value: Any) -> bool:
    return is_inexact(value) or isinstance(value, float)


def epsilon_of(value: Any) -> float:
    return epsilon(value.dtype if isinstance(value, Tensor) else torch.float32)


def rms(errors: Tensor) -> float:
    norm = torch.linalg.vector_norm(errors, dtype=torch.float64).item()
    return norm / math.sqrt(max(errors.numel(), 1))


def _sample(numbers: Tensor) -> Tensor:
    return numbers.flatten()[:: (numbers.numel() // _SAMPLE) | 1].double()


class Ruler:
    """The magnitudes that errors in one tensor are measured against.

    An element near zero is as uncertain as its neighbours, so their magnitude is added to its own.
    """

    def __init__(self, old: Any) -> None:
        numbers = numbers_of(old)
        self.magnitude = computable(numbers).abs().nan_to_num_(0, 0, 0)
        # Sums of a few of these must stay finite, or any error beside a mask would count as 0.
        self.magnitude.clamp_(max=torch.finfo(self.magnitude.dtype).max / 8)
        tiny = torch.finfo(numbers.dtype if numbers.is_floating_point() else torch.float32).tiny
        sample = _sorted_sample(self.magnitude)
        self.overall = max(rms(sample), tiny)
        if len(unmasked := _beside_a_mask(self.magnitude, sample)):
            sample = _sorted_sample(unmasked)
        self.typical = max(rms(sample[: _end_of_smallest(sample)]), tiny)

    @cached_property
    def local(self) -> Tensor:
        """For each element, what is typical of its smallest row, column or channel."""
        magnitude = self.magnitude
        local = magnitude.new_full((), self.typical)
        for dim, size in enumerate(magnitude.shape):
            others = [other for other in range(magnitude.dim()) if other != dim]
            if size > 1 and magnitude.numel() >= _FEW_ELEMENTS * size:
                means = magnitude.mean(others, keepdim=True) * 8
                if bool(((means > 0) & (means < self.typical)).any()):
                    local = torch.minimum(local, means.where(means > 0, self.typical))
        return local.clamp_min(self.typical / 1024)

    def between(self, a: Any, b: Any) -> Tensor:
        """Elements that are not finite in both are left to `nonfinite_mismatch`."""
        x, y = (computable(numbers_of(value)).to(self.magnitude.device) for value in (a, b))
        apart = (x - y).abs_()
        if not apart.sum().isfinite():  # The gap between two finite masks may overflow.
            apart = apart.nan_to_num_(0).where(x.isfinite() & y.isfinite(), 0)
        return apart.to(self.magnitude.dtype)


def _sorted_sample(numbers: Tensor) -> Tensor:
    return torch.from_numpy(np.sort(_sample(numbers).numpy(force=True)))  # Faster than torch's


def _beside_a_mask(magnitude: Tensor, ordered: Tensor) -> Tensor:
    """The magnitudes that a mask leaves, where most are one huge fill and the rest far smaller.

    They may be too few for a sample to hold one, as when a decoder allows a single token.
    """
    fill = ordered[len(ordered) // 2].item() if len(ordered) else 0.0
    if fill < _LEAST_MASK:
        return ordered[:0]
    left = magnitude[magnitude < fill * 0.99]
    return left if len(left) and left.max().item() * _GAP < fill else ordered[:0]


def _end_of_smallest(ordered: Tensor) -> int:
    """Where sorted magnitudes first jump, as from logits to a mask or from scores to boxes."""
    zeros = int((ordered == 0).sum())
    least = zeros + max(_FEW_ELEMENTS // 4, len(ordered) // 100)
    jumps = (ordered[least:] > ordered[least - 1 : -1] * _GAP).nonzero()
    return least + int(jumps[0]) if len(jumps) else len(ordered)


def _size(ratios: Tensor, peak: float) -> float:
    """One number for many ratios, in which a single large one still shows."""
    ratios = ratios.nan_to_num_(0)
    return max(rms(ratios), ratios.max().item() / peak) if ratios.numel() else 0.0


def distance(new: Any, old: Any) -> float:
    """How far `new` is from `old`, relative to each element and its neighbours."""
    if numbers_of(new).shape != numbers_of(old).shape or nonfinite_mismatch(new, old) is not None:
        return math.inf
    ruler = Ruler(old)
    return _size(ruler.between(new, old).div_(ruler.magnitude + ruler.local), 2 * _PEAK)


def is_within(limit: Literal["plain", "loose", "gradient"], apart: float, eps: float) -> bool:
    """The judgement of a distance alone, with no float64 run."""
    return apart <= getattr(limits_for(eps), limit) * eps


def is_near(limit: Literal["plain", "loose"], new: Any, old: Any) -> bool:
    both = can_round(new) and can_round(old)
    return both and is_within(limit, distance(new, old), epsilon_of(old))


@dataclass(frozen=True)
class GradientBound(Tolerance):
    """How close two gradients must be for no float64 run to be needed."""

    eps: float = FLOAT32  # That of the graph's coarsest step.
    largest: float = 0.0  # The size of the largest gradient of the call.

    @classmethod
    def of(cls, gradients: Collection[Tensor], eps: float | None = None) -> "GradientBound":
        sizes = (size_of(gradient.nan_to_num(0, 0, 0)) for gradient in gradients)
        eps = eps or max(map(epsilon_of, gradients), default=FLOAT32)
        return cls(0, 0, eps, max(sizes, default=0.0))

    def accepts(self, new: Any, old: Any) -> bool:
        """Where the old gradient is NaN or infinite, any new one is as good."""
        x, y = computable(numbers_of(new)), computable(numbers_of(old))
        if x.shape != y.shape:
            return False
        if not y.sum().isfinite():
            x, y = x.where(y.isfinite(), 0), y.nan_to_num(0, 0, 0)
        if nonfinite_mismatch(x, y) is not None:
            return False
        # A gradient that is zero on paper, as that of a bias ahead of softmax, is all rounding.
        is_negligible = size_of(x - y) <= self.largest * FLOAT32
        return is_negligible or is_within("gradient", distance(x, y), self.eps)

    def is_gross(self, new: Tensor, old: Tensor) -> bool:
        """Whether a gradient is not finite, or is off by more than float32 could make it."""
        if new.shape != old.shape or not new.isfinite().all():
            return True
        limit = _GROSS * max(size_of(old), _GROSS * self.largest)
        return not is_half_precision(self.eps) and size_of(new - old) > limit


def size_of(tensor: Tensor) -> float:
    return rms(computable(numbers_of(tensor)))


@dataclass(frozen=True)
class Reference:
    """What float64 says of one region."""

    value: Any
    shaken: Callable[[Source, int], Any]  # Shakes `n` and `-n` push in opposite directions.


def judge(
    new: Any, old: Any, of_old: Reference, of_new: Reference | None, eps: float
) -> Literal["rounding", "formula", "accuracy"]:
    """What sets two values apart. `eps` is that of the old region's coarsest step.

    Without `of_new`, as for compiled code, only accuracy can be judged.
    """
    ruler, own = Ruler(old), epsilon_of(old)
    limit, few = limits_for(max(own, eps)).accuracy, ruler.magnitude.numel() < _FEW_ELEMENTS
    differs, old_error = ruler.between(new, old) > 0, ruler.between(old, of_old.value)

    def moved(source: Source, *references: Reference) -> Callable[[int], Tensor]:
        def by(shake: int) -> Tensor:
            first, *rest = (ruler.between(r.shaken(source, shake), r.value) for r in references)
            return sum(rest, first)

        return by

    def bound(fraction: float, beside: float | Tensor) -> _Bound:
        """A fraction of each element's magnitude, with that of its neighbours added."""
        return _Bound(ruler.magnitude + beside, fraction)

    def same_formula() -> bool:
        assert of_new is not None
        errors = ruler.between(of_new.value, of_old.value).mul_(differs)
        least = bound(constant_rounding(min(own, FLOAT32)) / 4, ruler.local)
        return least.explains(errors, _FORMULA, moved("constants", of_old, of_new))

    # One operator may hide rounding that the steps which replace it lay open.
    is_reference = bound(own / 4, ruler.typical).explains(old_error, limit, moved("inputs", of_old))
    if of_new is not None and same_formula():
        noisy = bound(own / 4, ruler.typical)
        is_reference = is_reference or noisy.explains(old_error, _FORMULA, moved("inputs", of_new))
        allowed = bound(own / 4, ruler.typical)
    elif of_new is not None and is_reference:
        return "formula"
    else:  # Kernels compute in float32, so less than its rounding never counts.
        allowed = bound(own / 4, ruler.local + ruler.typical * min(FLOAT32 / own, 1) / 8)
        few = False

    if of_new is None and is_half_precision(own) and _is_scaled(new, old, of_old, own):
        return "formula"
    errors = ruler.between(new, of_old.value).mul_(differs)
    if is_reference:
        allowed.widen(old_error)
    else:  # Float64 computes something else here, and counting that as noise would excuse anything.
        errors = torch.minimum(errors, ruler.between(new, old))
    if allowed.explains(errors, limit, moved("steps", of_old)):
        return "rounding"
    # Both forms share their inputs exactly. A shake of those stands only for benign cancellation.
    most = (ruler.magnitude + ruler.overall) * (math.inf if few else _MOST_FROM_INPUTS / limit)
    by_inputs = moved("inputs", of_old)
    benign = allowed.explains(errors, limit, lambda shake: torch.minimum(by_inputs(shake), most))
    return "rounding" if benign else "accuracy"


def _is_scaled(new: Any, old: Any, reference: Reference, eps: float) -> bool:
    """Whether nearly all elements are too large, or too small. Rounding errs to both sides.

    The bound on each element is too loose for this in half precision, where it is a few percent.
    """
    exact = _sample(numbers_of(reference.value)).cpu()
    large = exact.isfinite() & (exact.abs() > exact.abs().nanmedian())
    if len(exact[large].unique()) < _MANY_ELEMENTS // 4:
        return False

    def bias(value: Any) -> float:
        ratios = (_sample(numbers_of(value)).cpu() / exact)[large] - 1
        return max(ratios.quantile(0.1).item(), -ratios.quantile(0.9).item(), 0)

    # A factor that all elements share, such as a norm, passes its rounding on to all of them.
    others = chain([old], (reference.shaken("steps", shake) for shake in (1, 2, 3)))
    excess = bias(new) - _MOST_BIAS * eps
    return excess > 0 and all(excess > _FORMULA * bias(other) for other in others)


def is_within_noise(new: Tensor, old: Tensor, reference: Reference, eps: float) -> bool:
    """The test of accuracy with no allowance for an element's neighbours."""
    ruler = Ruler(old)
    noise = torch.maximum(ruler.between(old, reference.value), ruler.magnitude * (eps / 4))
    for shake in range(1, 4):
        moved = ruler.between(reference.shaken("inputs", shake), reference.value)
        noise = torch.maximum(noise, moved)
    return bool((ruler.between(new, old) <= noise * limits_for(eps).accuracy).all())


class _Bound:
    """An error bound for each element, which grows with every sample of the noise."""

    def __init__(self, scale: Tensor, fraction: float) -> None:
        self._scale, self._bound = scale, scale * fraction

    def _widened(self, noise: Tensor) -> Tensor:
        """One sample may be small by chance, so no element gets less than the median one."""
        usual = _sample(noise / self._scale).nan_to_num(0).median().item() if noise.numel() else 0
        return torch.maximum(self._bound, noise).clamp_min_(self._scale * usual)

    def widen(self, noise: Tensor) -> None:
        self._bound = self._widened(noise)

    def explains(self, errors: Tensor, limit: float, noise: Callable[[int], Tensor]) -> bool:
        is_large = errors.numel() >= _MANY_ELEMENTS
        for shake in range(1, 4 if is_large else 6):
            if _size(errors / self._bound, _PEAK) <= limit:
                return True
            one_side = noise(shake)
            # Give up if more samples cannot close the gap. Those of few elements vary far more.
            margin = 8 if is_large else (10_000 if shake == 1 else 300)
            if rms((errors / self._widened(one_side)).nan_to_num_(0)) > limit * margin:
                return False
            # A step, as in `floor`, shows on one side only. The smaller side is the smooth part.
            self.widen(torch.minimum(one_side, noise(-shake)))
        return _size(errors / self._bound, _PEAK) <= limit

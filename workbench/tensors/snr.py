"""Signal-to-noise ratios, by which lossy passes are judged."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from workbench.tensors.comparison import (
    Tolerance,
    has_data,
    nonfinite_mismatch,
    numbers_of,
    same_shape,
)
from workbench.tensors.rounding import can_round
from workbench.tensors.values import leaves


def snr(new: Any, old: Any) -> float | None:
    """In decibels, of the worst tensor. None where there are no real numbers to compare."""
    if not (same_shape(new, old) and has_data(new) and has_data(old)):
        return None
    pairs = zip(leaves(new), leaves(old), strict=True)
    return min((_snr(a, b) for a, b in pairs if can_round(a) and can_round(b)), default=None)


def _snr(new: Any, old: Any) -> float:
    x, y = numbers_of(new).double(), numbers_of(old).double()
    if x.shape != y.shape or nonfinite_mismatch(new, old) is not None:
        return -math.inf
    y = y.to(x.device)
    noise, signal = (torch.linalg.vector_norm(t.nan_to_num(0, 0, 0)).item() for t in (x - y, y))
    if not (noise and signal):
        return -math.inf if noise else math.inf
    return 20 * math.log10(signal / noise)


@dataclass(frozen=True)
class NoiseBound(Tolerance):
    """A least signal-to-noise ratio.

    It accepts values that have no ratio, such as indices. The caller must report those as a gap.
    """

    min_snr: float = 0.0

    @classmethod
    def across(cls, bounds: Iterable[float | None]) -> "NoiseBound | None":
        """What several stages allow together. At worst, their noise adds up."""
        amplitudes = [10 ** (-bound / 20) for bound in bounds if bound is not None]
        return cls(0, 0, round(-20 * math.log10(sum(amplitudes)), 9)) if amplitudes else None

    def accepts(self, new: Any, old: Any) -> bool:
        ratio = snr(new, old)
        return ratio is None or ratio >= self.min_snr

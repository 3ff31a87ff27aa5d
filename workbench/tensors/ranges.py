"""How large a value gets, and how much of it is NaN or infinite."""

import math
from typing import Any, NamedTuple

import torch

from workbench.tensors.comparison import computable, has_data, numbers_of
from workbench.tensors.rounding import can_round
from workbench.tensors.values import leaves


class Range(NamedTuple):
    """The range of the floating-point numbers in a value."""

    max_abs: float = 0.0  # Of the finite ones.
    nans: int = 0
    positive_infinities: int = 0
    negative_infinities: int = 0
    total: int = 0

    @property
    def nonfinite(self) -> int:
        return self.nans + self.positive_infinities + self.negative_infinities


def range_of(value: Any, without_masks: bool = False) -> Range | None:
    """None for a value without floating-point numbers. A mask is -inf or the lowest number."""
    real = filter(can_round, leaves(value))
    parts = [_range(numbers_of(leaf), without_masks) for leaf in real if has_data(leaf)]
    if not parts:
        return None
    largest, *counts = zip(*parts, strict=True)
    return Range(max(largest), *map(sum, counts))


def _range(tensor: torch.Tensor, without_masks: bool) -> Range:
    if not tensor.numel():
        return Range()
    tensor = tensor if tensor.is_floating_point() and tensor.itemsize > 1 else computable(tensor)
    low, high = tensor.amin().item(), tensor.amax().item()
    if without_masks and low <= (mask := 0.99 * torch.finfo(tensor.dtype).min):
        return _range(tensor.masked_fill(tensor <= mask, 0), False)
    if math.isfinite(low) and math.isfinite(high):
        return Range(max(abs(low), abs(high)), total=tensor.numel())
    nans, above, below = (
        int(test(tensor).sum()) for test in (torch.isnan, torch.isposinf, torch.isneginf)
    )
    return Range(tensor.nan_to_num(0, 0, 0).abs().amax().item(), nans, above, below, tensor.numel())

"""Bounded summaries of a tensor's numbers, and of where it differs from another."""

import math
from typing import Any

import torch
from torch import Tensor

from workbench.tensors.comparison import computable, gap, has_data, numbers_of
from workbench.tensors.values import tensors_in
from workbench.views.model.facts import number

_BINS, _MOST_ROWS, _MOST_COLUMNS = 24, 12, 32


def statistics(tensor: Tensor) -> dict[str, Any] | None:
    """Torch's own figures of the finite elements, as text. Integers are exact."""
    if not has_data(tensor) or not tensor.numel():
        return None
    plain = numbers_of(tensor)
    numbers = computable(plain).flatten()
    found: dict[str, Any] = {"count": numbers.numel(), "nan": 0, "inf": 0}
    found["complex"] = tensor.is_complex()
    if not numbers.sum().isfinite():
        found.update(nan=int(numbers.isnan().sum()), inf=int(numbers.isinf().sum()))
        numbers = numbers[numbers.isfinite()]
    if not numbers.numel():
        return found
    exact = plain if plain.dtype == torch.int64 else numbers  # A double holds every narrower one.
    low, high = (bound.item() for bound in exact.aminmax())
    scale = max(abs(low), abs(high))  # A mask of -3e38 would overflow every sum.
    unit = float(scale) if scale > 1e15 else 1.0
    scaled = numbers / unit if unit > 1 else numbers
    is_spread = low < high
    return found | {
        "min": _figure(low, plain),
        "max": _figure(high, plain),
        "mean": f"{scaled.mean().item() * unit:.6g}",
        "std": f"{scaled.std().item() * unit:.6g}" if is_spread else "0",
        "histogram": _histogram(scaled, low / unit, high / unit) if is_spread else [],
    }


def _histogram(numbers: Tensor, low: float, high: float) -> list[int]:
    """As `histc` counts, in a third of its time."""
    bins = (numbers.cpu() - low).mul_(_BINS).div_(high - low).clamp_(0, _BINS - 1)
    return bins.nan_to_num_(0).byte().bincount(minlength=_BINS).tolist()


def _figure(value: float, tensor: Tensor, digits: int = 6) -> str:
    is_whole = not tensor.is_floating_point() or (abs(value) < 1e9 and value == int(value))
    return str(int(value)) if is_whole else f"{value:.{digits}g}"


def error_map(new: Any, old: Any) -> dict[str, Any] | None:
    """Where the tensor that differs most does so: its worst element, a grid, and each dim."""
    pairs = zip(tensors_in(new), tensors_in(old), strict=False)
    gaps = [(found, a, b) for a, b in pairs if (found := gap(a, b)) and found.count]
    if not gaps:
        return None
    worst, a, b = max(gaps, key=lambda entry: entry[0].relative)
    differences = worst.differences.cpu()
    columns = differences.shape[-1] if differences.dim() else 1
    return {
        "largest": number(worst.largest),
        "where": list(worst.where),
        "old": _figure(worst.old, computable(numbers_of(b)), 7),
        "new": _figure(worst.new, computable(numbers_of(a)), 7),
        "count": worst.count,
        "total": worst.total,
        "shape": list(differences.shape),
        "grid": _pooled(differences.reshape(-1, columns), worst.largest),
        "dims": [_extent(differences, dim) for dim in range(differences.dim())],
    }


def _pooled(plane: Tensor, largest: float) -> list[str]:
    """A digit for each cell, from 0 where nothing differs to 9 at the worst."""
    for most in (_MOST_ROWS, _MOST_COLUMNS):
        plane = _pooled_rows(plane, min(most, len(plane))).t()
    # Where a NaN or an infinity is the worst, all of those are drawn darkest and the rest faintly.
    shares = plane / largest if largest < math.inf else plane.isinf() * 1.0
    digits = (shares * 9).ceil().clamp(1, 9).masked_fill(plane == 0, 0)
    return ["".join(map(str, row)) for row in digits.long().tolist()]


def _pooled_rows(plane: Tensor, count: int) -> Tensor:
    """The maximum of each part of `plane.tensor_split(count)`, whose first parts are longer."""
    size, longer = divmod(len(plane), count)
    cut, width = longer * (size + 1), plane.shape[1]
    parts = plane[:cut].reshape(longer, size + 1, width), plane[cut:].reshape(-1, size, width)
    return torch.cat([part.amax(1) for part in parts])


def _extent(differences: Tensor, dim: int) -> list[int]:
    """The first and the last index along a dim at which anything differs, and at how many."""
    others = [other for other in range(differences.dim()) if other != dim]
    indices = (differences.amax(others) if others else differences).nonzero()
    return [int(indices[0]), int(indices[-1]), len(indices)]

"""Bounded summaries of a tensor's numbers, and of where it differs from another."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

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
        "histogram": scaled.cpu().histc(_BINS).long().tolist() if is_spread else [],
    }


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
    x, y = (computable(numbers_of(tensor)).cpu() for tensor in (a, b))
    agree = (x == y) | (x.isnan() & y.isnan())
    difference = (x - y).abs().nan_to_num(math.inf, math.inf).masked_fill(agree, 0)
    # Where a NaN or an infinity is the worst, all of those are drawn darkest and the rest faintly.
    shares = (
        difference / worst.largest if 0 < worst.largest < math.inf else difference.isinf() * 1.0
    )
    shares = shares.clamp(min=0.1).masked_fill(agree, 0).float()
    columns = shares.shape[-1] if shares.dim() else 1
    return {
        "largest": number(worst.largest),
        "where": list(worst.where),
        "old": _figure(worst.old, y, 7),
        "new": _figure(worst.new, x, 7),
        "count": worst.count,
        "total": worst.total,
        "shape": list(shares.shape),
        "grid": _pooled(shares.reshape(-1, columns), _MOST_ROWS, _MOST_COLUMNS),
        "dims": [_extent(~agree, dim) for dim in range(agree.dim())],
    }


def _pooled(plane: Tensor, rows: int, columns: int) -> list[str]:
    """A digit for each cell, from 0 where nothing differs to 9 at the worst."""
    size = min(rows, plane.shape[0]), min(columns, plane.shape[1])
    pooled = functional.adaptive_max_pool2d(plane[None], size)[0]
    return ["".join(map(str, row)) for row in torch.ceil(pooled * 9).clamp(0, 9).long().tolist()]


def _extent(differs: Tensor, dim: int) -> list[int]:
    """The first and the last index along a dim at which anything differs, and at how many."""
    indices = differs.movedim(dim, 0).reshape(differs.shape[dim], -1).any(1).nonzero()
    return [int(indices[0]), int(indices[-1]), len(indices)]

"""Other numbers for one tensor. Each variant completes the sentence "`x` ..."."""

from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from workbench.investigate.scenarios.probes.roles import MASKED_OUT, Role

Variant = tuple[str, Tensor]


def value_variants(
    value: Tensor, role: Role, thresholds: Sequence[float], limit: int | None
) -> Iterator[Variant]:
    """`thresholds` are the constants that the graph compares with. `limit` bounds an index."""
    if role == "real":
        variants = _reals(value.cpu(), thresholds)  # Not every device has float64.
    elif role == "mask":
        variants = _masks(value)
    else:
        variants = chain(_integers(value, role), _at_thresholds(value, role, thresholds, limit))
    if limit is not None and value.dtype in (torch.int32, torch.int64):
        variants = chain(variants, [_spread(value, limit)])
    for words, numbers in variants:
        yield words, torch.empty_like(value).copy_(numbers.to(value.dtype))


def _first_row(value: Tensor) -> Tensor:
    """True in the first row. A vector is one row, so there it is the first element."""
    length = value.shape[-1] if value.dim() > 1 else 1
    return (_positions(value) < length).view(value.shape)


def _positions(value: Tensor) -> Tensor:
    return torch.arange(value.numel(), device=value.device).view(value.shape)


def _holding(x: Tensor, constants: Sequence[float]) -> Variant:
    listing = ", ".join(f"{number:g}" for number in constants)
    cycled = x.new_tensor(constants)[_positions(x) // 2 % len(constants)]
    exact = torch.where(_positions(x) % 2 == 0, cycled, x)
    return f"holds the constants that the graph compares with ({listing})", exact


def _reals(value: Tensor, thresholds: Sequence[float]) -> Iterator[Variant]:
    x = value.double()
    if not x.any():
        x = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
        yield "is random in place of zero", x
    yield "is negative everywhere", -x.abs()
    yield "is 100 times as large", x * 100
    yield "is rounded to halves, which makes ties", (x * 2).round() / 2
    yield "is zero everywhere", x * 0
    yield "is positive everywhere", x.abs()
    yield "has a first row of zeros", x.masked_fill(_first_row(x), 0)
    yield "has the opposite sign", -x
    yield "is 10,000 times as small", x * 1e-4
    yield "is 1 everywhere", torch.ones_like(x)
    yield "is 10 times as large", x * 10
    if thresholds:
        yield _holding(x, thresholds)
    if value.dtype.itemsize > 2:
        yield "is 10,000 times as large", x * 1e4
        yield "is shifted by 1,000", x + 1000


def _masks(value: Tensor) -> Iterator[Variant]:
    on, off = torch.ones_like(value), torch.zeros_like(value)
    if value.is_floating_point() and value.min() <= MASKED_OUT:
        on, off = off, torch.full_like(value, value.min().item())
    yes, no = (f"{side.flatten()[0].item()}" for side in (on, off))
    row = "a first row" if value.dim() > 1 else "a first element"
    yield f"has {row} of nothing but {no}", torch.where(_first_row(value), off, value)
    yield f"is {yes} everywhere", on
    yield f"has {row} of nothing but {yes}", torch.where(_first_row(value), on, value)
    yield f"is {no} everywhere", off
    yield f"has {yes} and {no} swapped", torch.where(value == on, off, on)
    yield f"is {no} at every other place", torch.where(_positions(value) % 2 == 1, off, on)


def _integers(value: Tensor, role: Role) -> Iterator[Variant]:
    """An index keeps to the example's range and zero, since a bad one ends a CUDA process."""
    x, signed = value.long(), value.dtype.is_signed
    if signed and role != "index":
        yield "is negative" if x.min() >= 0 else "has the opposite sign", -1 - x
    yield "is zero everywhere", torch.zeros_like(x)
    yield "is in reverse order", x.flatten().flip(0).view(x.shape)
    yield "holds its largest value everywhere", x.max().expand(x.shape)
    if role == "integer":
        # Beyond 2**24, float32 no longer holds every integer.
        large = min(2**24 + 1, torch.iinfo(value.dtype).max // 2)
        yield f"is shifted by {large:,}", x + large
        if signed:
            yield "has every other sign changed", torch.where(_positions(x) % 2 == 0, -x, x)


def _at_thresholds(
    value: Tensor, role: Role, thresholds: Sequence[float], limit: int | None
) -> Iterator[Variant]:
    x, held = value.long(), torch.iinfo(value.dtype)
    least, most = held.min, held.max
    if role != "integer":
        least, most = 0, min(most, limit - 1 if limit else int(x.max()))
    if constants := [int(c) for c in thresholds if c.is_integer() and least <= c <= most]:
        yield _holding(x, constants)


def _spread(value: Tensor, limit: int) -> Variant:
    """From the last row down, so that a single index also leaves the usual example of zero."""
    rows = (limit - 1) - _positions(value) * (limit - 1) // max(value.numel() - 1, 1)
    return f"is spread over the {limit:,} rows that it may select", rows


def far_variants(value: Tensor) -> Iterator[Variant]:
    """Real values spread widely, for a condition that the usual variants do not flip."""
    for shift in (3, -3, 30, -30, 1000, -1000):
        yield f"is shifted by {shift:,}", value + shift
    for scale in (0.1, -10, -100):
        yield f"is multiplied by {scale}", value * scale

"""How far apart two values are."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number, Real
from typing import Any

import torch
from torch import Tensor

from workbench import _torch
from workbench._torch.batching import whole_batch
from workbench._torch.subclasses import inner_tensors, wrapper_form
from workbench.errors import WorkbenchError
from workbench.tensors.nested import components
from workbench.tensors.objects import contents_of
from workbench.tensors.values import (
    aspect,
    identity,
    is_inexact,
    is_packed,
    is_plain,
    leaves,
    view_form,
)


def numbers_of(value: Any) -> Tensor:
    """Any tensor or number as an ordinary real tensor, on a device that has float64."""
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    if parts := [numbers_of(part) for part in inner_tensors(value).values()]:
        # The wrapper itself may have hardly any operators.
        return parts[0] if len(parts) == 1 else torch.cat([p.flatten().double() for p in parts])
    tensor = whole_batch(value).detach()
    if tensor.is_nested:
        parts = [part.flatten() for part in components(tensor)]
        tensor = torch.cat(parts) if parts else torch.empty(0, dtype=tensor.dtype)
    elif tensor.is_quantized:
        tensor = tensor.dequantize()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if is_packed(tensor.dtype):
        tensor = tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    tensor = tensor.resolve_conj().resolve_neg()
    tensor = tensor if _torch.has_float64(tensor.device) else tensor.cpu()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def computable(tensor: Tensor) -> Tensor:
    """Wide enough to subtract without loss and to have every kernel."""
    if not tensor.is_floating_point():
        return tensor.double()
    return tensor if tensor.dtype.itemsize >= 4 else tensor.float()


def is_numeric(value: Any) -> bool:
    return isinstance(value, (Tensor, Number))


def has_data(value: Any) -> bool:
    return not any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in leaves(value))


def same_shape(a: Any, b: Any) -> bool:
    return aspect(a, "shape") == aspect(b, "shape")


def equal(a: Any, b: Any) -> bool:
    """Same shapes and numbers. NaN equals NaN, and tensors without data count as equal."""
    if identity(a) == identity(b):
        return True
    return same_shape(a, b) and all(map(_equal_leaves, leaves(a), leaves(b)))


def _equal_leaves(a: Any, b: Any) -> bool:
    if not (is_numeric(a) and is_numeric(b)):
        return _equal_objects(a, b)
    if not (has_data(a) and has_data(b)) or _are_twins(a, b):
        return True
    if (ours := inner_tensors(a)) and (theirs := inner_tensors(b)):
        return wrapper_form(a) == wrapper_form(b) and equal(ours, theirs)
    x, y = numbers_of(a), numbers_of(b)
    if x.shape != y.shape:
        return False
    y = y.to(x.device)
    if x.dtype != y.dtype or x.dtype.itemsize == 1:
        x, y = x.double(), y.double()
    if torch.equal(x, y):
        return True
    may_hold_nan = x.is_floating_point() and x.sum().isnan()
    return bool(may_hold_nan and ((x == y) | (x.isnan() & y.isnan())).all())


def _equal_objects(a: Any, b: Any) -> bool:
    if a is None or b is None:
        return a is b
    if isinstance(a, (str, torch.dtype, torch.device)):
        return bool(a == b)
    if isinstance(a, torch.nn.Module):
        return True
    return type(a) is type(b) and equal(contents_of(a), contents_of(b))


def _are_twins(a: Any, b: Any) -> bool:
    """Whether both are the same view of copy-on-write storages that nobody has written to."""
    if not all(isinstance(each, Tensor) and is_plain(each) for each in (a, b)):
        return False
    return view_form(a) == view_form(b) and _torch.same_memory(a, b)


def nonfinite_mismatch(a: Any, b: Any) -> Tensor | None:
    """Where one has a NaN or an infinity and the other does not have the same."""
    if not (is_numeric(a) and is_numeric(b) and has_data(a) and has_data(b)):
        return None
    x, y = computable(numbers_of(a)), computable(numbers_of(b))
    y = y.to(x.device)
    if x.shape != y.shape or (x.sum().isfinite() and y.sum().isfinite()):
        return None
    mismatch = ~(x.isfinite() & y.isfinite()) & ~((x == y) | (x.isnan() & y.isnan()))
    return mismatch if mismatch.any() else None


def zero_sign_mismatch(new: Any, old: Any) -> str:
    """Words for where one value has 0.0 and the other -0.0. Empty if there is no such place."""
    if identity(new) == identity(old) or not same_shape(new, old):
        return ""
    for a, b in zip(leaves(new), leaves(old), strict=True):
        is_real = all(is_inexact(each) or isinstance(each, float) for each in (a, b))
        if not (is_real and has_data([a, b])) or _are_twins(a, b):
            continue
        x, y = computable(numbers_of(a)), computable(numbers_of(b))
        if x.shape != y.shape or x.count_nonzero() == x.numel():
            continue
        y = y.to(x.device)
        if (flipped := (x == 0) & (y == 0) & (x.signbit() != y.signbit())).any():
            place = tuple(flipped.nonzero()[0].tolist())
            where = f" at {list(place)}" if place else ""
            example = f"{y[place].item()} became {x[place].item()}{where}"
            return f"in {int(flipped.sum())} of {x.numel()} elements: {example}"
    return ""


@dataclass(frozen=True)
class Gap:
    """The difference between two tensors of one shape."""

    largest: float
    relative: float  # The largest difference over the largest old magnitude.
    where: tuple[int, ...]
    old: float
    new: float
    count: int
    total: int
    differences: Tensor = field(repr=False, compare=False)  # Infinite where only one is NaN.


def gap(new: Any, old: Any) -> Gap | None:
    if not (is_numeric(new) and is_numeric(old) and has_data(new) and has_data(old)):
        return None
    x, y = computable(numbers_of(new)), computable(numbers_of(old))
    if x.shape != y.shape or not x.numel():
        return None
    y = y.to(x.device)
    differences, finite = (x - y).abs_(), y
    if not math.isfinite(differences.max().item()):
        agree, finite = (x == y) | (x.isnan() & y.isnan()), y.nan_to_num(0, 0, 0)
        differences.nan_to_num_(math.inf, math.inf).masked_fill_(agree, 0)
    where = _place_of_largest(differences)
    largest, scale = differences[where].item(), max(finite.max().item(), -finite.min().item())
    relative, count = largest / scale if scale else largest, int(differences.count_nonzero())
    old, new = y[where].item(), x[where].item()
    return Gap(largest, relative, where, old, new, count, x.numel(), differences)


def _place_of_largest(tensor: Tensor) -> tuple[int, ...]:
    """The first one. It goes dim by dim, since `amax` is vectorised and `argmax` is not."""
    place = []
    while tensor.dim():
        rows = tensor.amax(tuple(range(1, tensor.dim()))) if tensor.dim() > 1 else tensor
        place.append(int(rows.argmax()))
        tensor = tensor[place[-1]]
    return tuple(place)


def relative_gap(new: Any, old: Any) -> float | None:
    """The worst `Gap.relative` of two values, or None if they cannot be compared."""
    if not same_shape(new, old) or not has_data(new) or not has_data(old):
        return None
    if equal(new, old):
        return 0.0
    gaps = [gap(a, b) for a, b in zip(leaves(new), leaves(old), strict=True)]
    return max((found.relative for found in gaps if found), default=None)


@dataclass(frozen=True)
class Tolerance:
    """A user's own bound, as in `torch.allclose`."""

    rtol: float
    atol: float

    @classmethod
    def parse(cls, given: object) -> "Tolerance | None":
        if given is None:
            return None
        if isinstance(given, Mapping) and given and set(given) <= {"rtol", "atol"}:
            given = given.get("rtol", 0.0), given.get("atol", 0.0)
        bounds: Sequence[Any] = given if isinstance(given, (tuple, list)) else (given, given)
        valid = all(
            isinstance(b, Real) and not isinstance(b, bool) and float(b) >= 0 for b in bounds
        )
        if len(bounds) != 2 or not valid:
            raise WorkbenchError(
                f"{given!r} is not a tolerance",
                "pass a number that is not negative, or a pair (rtol, atol) of them",
            )
        return cls(float(bounds[0]), float(bounds[1]))

    def accepts(self, new: Any, old: Any) -> bool:
        if not (is_numeric(new) and is_numeric(old)):
            return equal(new, old)
        x, y = numbers_of(new).double(), numbers_of(old).double()
        close = x.shape == y.shape and x.allclose(y.to(x.device), self.rtol, self.atol, True)
        return bool(close)

"""What a call of `resize` asks for: its options, checked, and the length of each resized axis."""

import functools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "coordinate_transformation_mode": (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    ),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
}


def _refuse(problem: str) -> NoReturn:
    raise ValueError(f"resize: {problem}")


@dataclass(frozen=True)
class Axis:
    """One dim of a resize, before and after."""

    dim: int
    length: int
    resized: int
    given_scale: float | None  # None when it follows from the two lengths.
    start: float = 0.0
    end: float = 1.0

    @property
    def scale(self) -> float:
        return self.given_scale or self.resized / self.length


@dataclass(frozen=True)
class Options:
    """The arguments of `resize`, with the schema's defaults, which the dispatcher leaves out."""

    sizes: Sequence[int] | None = None
    scales: Sequence[float] | None = None
    roi: Sequence[float] | None = None
    _: KW_ONLY
    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: bool = False
    extrapolation_value: float = 0.0
    antialias: bool = False
    axes: Sequence[int] | None = None
    keep_aspect_ratio_policy: str = "stretch"
    aten_coordinates: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                _refuse(f"`{name}` is {getattr(self, name)!r}; use one of {', '.join(choices)}")
        if self.sizes is None and self.scales is None:
            _refuse("the output's size is unknown; give `sizes` or `scales`")
        if self.sizes is not None and self.scales is not None and not self.aten_coordinates:
            _refuse("`sizes` and `scales` are both given; give only one")
        if not all(0 < scale < math.inf for scale in self.scales or ()):
            _refuse(f"`scales` is {self.scales}; each must be finite and above 0")
        if any(statically_known_true(size < 0) for size in self.sizes or ()):
            _refuse(f"`sizes` is {self.sizes}; none may be negative")
        if self.antialias and self.mode == "nearest":
            _refuse('`antialias` needs a filter to widen; use mode "linear" or "cubic"')
        if self.crops and (self.roi is None or not all(map(math.isfinite, self.roi))):
            _refuse("tf_crop_and_resize needs `roi`; give each axis's start, then each one's end")

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    def axes_of(self, shape: Sequence[int]) -> list[Axis]:
        """Lengths may be symbolic."""
        dims = self._dims(len(shape))
        lengths = [shape[dim] for dim in dims]
        scales: Sequence[Any] = self.scales or [None] * len(dims)
        if self.sizes is None:
            resized = [_scaled(n, scale) for n, scale in zip(lengths, scales, strict=True)]
        elif self.keep_aspect_ratio_policy == "stretch" or self.scales:
            resized = list(self.sizes)
        else:
            scales = [self._common_scale(self.sizes, lengths)] * len(dims)
            resized = [torch.sym_int(scales[0] * length + 0.5) for length in lengths]
        for dim, length, size in zip(dims, lengths, resized, strict=True):
            if statically_known_true(length == 0) and statically_known_true(size > 0):
                _refuse(f"axis {dim} is empty, so nothing can fill {size} places; leave it out")
        roi = self.roi if self.roi and self.crops else [0.0] * len(dims) + [1.0] * len(dims)
        return list(map(Axis, dims, lengths, resized, scales, roi[: len(dims)], roi[len(dims) :]))

    def _dims(self, rank: int) -> list[int]:
        axes = range(rank) if self.axes is None else self.axes
        if not all(-rank <= axis < rank for axis in axes):
            _refuse(f"`axes` is {axes} and `x` has {rank} dims; use {-rank} to {rank - 1}")
        dims = [axis % rank for axis in axes]
        if len(set(dims)) < len(dims):
            _refuse(f"`axes` is {axes}, which repeats an axis; name each once")
        needed = {"sizes": len(dims), "scales": len(dims)}
        for name, count in (needed | {"roi": 2 * len(dims)} if self.crops else needed).items():
            if (given := getattr(self, name)) is not None and len(given) != count:
                _refuse(
                    f"`{name}` has {len(given)} entries, and {len(dims)} axes need {count}; "
                    "give that many, or name the resized ones in `axes`"
                )
        return dims

    def _common_scale(self, sizes: Sequence[int], lengths: Sequence[int]) -> float:
        if any(statically_known_true(length == 0) for length in lengths):
            _refuse("an empty axis has no aspect ratio to keep; leave it out of `axes`")
        fits_inside = self.keep_aspect_ratio_policy == "not_larger"
        pick: Any = torch.sym_min if fits_inside else torch.sym_max
        return functools.reduce(pick, (size / n for size, n in zip(sizes, lengths, strict=True)))


def _scaled(length: int, scale: float) -> int:
    """A whole scale keeps a symbolic length an integer expression, which torch can simplify."""
    return length * int(scale) if scale == int(scale) else torch.sym_int(length * scale)


ATTRIBUTES = tuple(option.name for option in fields(Options) if option.kw_only)

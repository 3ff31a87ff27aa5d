"""Which input elements each output element reads along one axis, and with what weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.ops.kernels.resize_coordinates import AtenKernel, onnx_coordinates
from workbench.ops.kernels.resize_options import Axis, Options


@dataclass(frozen=True)
class Taps:
    """The input elements that each output element along an axis reads, with their weights."""

    axis: Axis
    indices: Tensor  # (resized, taps)
    weights: Tensor | None  # Likewise. Nearest has one tap and no weights.
    outside: Tensor | None  # (resized,), true where a crop leaves the input.


def taps_for(
    shape: Sequence[int], like: Tensor, channels_last: bool, options: Options
) -> list[Taps]:
    """Taps of the axes that change. Those that shrink most come first, which saves work.

    They are worked out on the CPU, so that every device rounds them alike.
    """
    axes = options.axes_of(shape)
    kernel = None
    if options.aten_coordinates:
        channels = shape[1] if len(shape) > 1 else 1
        kernel = AtenKernel.chosen_for(like, channels, channels_last, axes, options)
        axes = [kernel.adjusted(axis) for axis in axes]
    taps = []
    for axis in sorted(axes, key=lambda axis: (axis.resized / axis.length, -axis.dim)):
        if (axis.resized, axis.scale, axis.start, axis.end) != (axis.length, 1, 0, 1):
            coordinates = (kernel.coordinates if kernel else onnx_coordinates)(axis, options)
            taps.append(_taps(axis, coordinates, options, like.device))
    return taps


def _taps(axis: Axis, coordinates: Tensor, options: Options, device: torch.device) -> Taps:
    outside = None
    if options.crops:
        outside = ((coordinates < 0) | (coordinates > axis.length - 1)).to(device)
    if options.mode == "nearest":
        indices, weights = _nearest(coordinates, options.nearest_mode)[:, None], None
    else:
        indices, weights = _filter(axis, coordinates, options)
        weights = weights.to(device)
    return Taps(axis, indices.clamp(0, axis.length - 1).long().to(device), weights, outside)


def _nearest(coordinates: Tensor, rule: str) -> Tensor:
    below = coordinates.floor()
    fraction = coordinates - below
    match rule:
        case "round_prefer_floor":
            return below + (fraction > 0.5)
        case "round_prefer_ceil":
            return below + (fraction >= 0.5)
        case "ceil":
            return coordinates.ceil()
    return below


def _filter(axis: Axis, coordinates: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    is_linear = options.mode == "linear"
    squeeze = min(axis.scale, 1.0) if options.antialias else 1.0
    reach = math.ceil((1 if is_linear else 2) / squeeze)
    indices = coordinates.floor()[:, None] + torch.arange(1 - reach, reach + 1, device="cpu")
    distance = (indices - coordinates[:, None]).abs() * squeeze
    weights = (1 - distance).clamp(min=0) if is_linear else _cubic(distance, options.cubic_coeff_a)
    if options.exclude_outside:
        weights = weights * ((indices >= 0) & (indices < axis.length))
    if options.exclude_outside or options.antialias:
        total = weights.sum(1, keepdim=True)
        weights = weights / total.where(total != 0, 1)
    if options.antialias:
        # The window is wider than the filter. A NaN out there must not reach the result.
        indices = indices.where(distance < (1 if is_linear else 2), coordinates.round()[:, None])
    return indices, weights


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys' cubic convolution kernel, factored so that its zeros at 1 and 2 are exact."""
    near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
    far = a * (distance - 1) * (distance - 2) ** 2
    return torch.where(distance <= 1, near, far * (distance < 2))

"""Where along an input axis each output element samples."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workbench.ops.kernels.resize_options import Axis, Options


def onnx_coordinates(axis: Axis, options: Options) -> Tensor:
    """The formulas of the ONNX specification, in float64 and in the order written there."""
    index = torch.arange(axis.resized, dtype=torch.float64, device="cpu")
    last, steps = axis.length - 1, axis.resized - 1
    match options.coordinate_transformation_mode:
        case "asymmetric":
            return index / axis.scale
        case "align_corners" | "pytorch_half_pixel" if not steps:
            return index
        case "align_corners":
            return index * last / steps
        case "tf_crop_and_resize":
            span = axis.end - axis.start
            inside = index * span * last / steps if steps else index + span * last / 2
            return inside + axis.start * last
        case "half_pixel_symmetric":
            shift = axis.length / 2 * (1 - axis.resized / (axis.scale * axis.length))
            return shift + (index + 0.5) / axis.scale - 0.5
    return (index + 0.5) / axis.scale - 0.5


@dataclass(frozen=True)
class AtenKernel:
    """How the ATen kernel that would get this input rounds and cuts corners.

    ATen rounds the step `length / resized` and multiplies by it, so at a tie it can land just short
    of a pixel. Its kernels also differ from one another, and the input decides which one runs.
    """

    dtype: torch.dtype  # Of the coordinates.
    rounds_once: bool  # The multiplication and the shift by half a pixel are fused.
    exact_ratios: tuple[int, ...]  # With `resized == ratio * length`, a given scale is ignored.

    @staticmethod
    def chosen_for(
        like: Tensor, channels: int, channels_last: bool, axes: list[Axis], options: Options
    ) -> "AtenKernel":
        """`like` has the input's dtype and device."""
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        nearest, floors = options.mode == "nearest", options.nearest_mode == "floor"
        if like.device.type != "cpu":
            copies = all(axis.resized == axis.length for axis in axes) and not options.antialias
            copies = (copies and not nearest) or (nearest and len(axes) == 2)
            ratios = (1,) if copies else ()
            return AtenKernel(torch.float32 if nearest else dtype, not nearest, ratios)
        if not nearest:
            copies = options.mode == "linear" or options.antialias
            return AtenKernel(dtype, True, (1,) if copies else ())
        is_small_image = len(axes) == 2 and sum(axis.resized for axis in axes) <= 128
        if is_small_image or (channels_last and channels > 3):
            return AtenKernel(torch.float32, False, (1, 2) if floors else ())
        return AtenKernel(dtype, True, ())

    def adjusted(self, axis: Axis) -> Axis:
        ignores_scale = any(axis.resized == ratio * axis.length for ratio in self.exact_ratios)
        return replace(axis, given_scale=None) if ignores_scale else axis

    def coordinates(self, axis: Axis, options: Options) -> Tensor:
        transformation = options.coordinate_transformation_mode
        step = 1 / axis.given_scale if axis.given_scale else axis.length / axis.resized
        if transformation == "align_corners" and axis.resized > 1:
            step, half = (axis.length - 1) / (axis.resized - 1), 0.0
        elif transformation == "asymmetric":
            half = 0.0
        elif transformation == "half_pixel" or (
            transformation == "pytorch_half_pixel" and axis.resized > 1
        ):
            half = 0.5
        else:
            return onnx_coordinates(axis, options)
        index = torch.arange(axis.resized, dtype=torch.float64, device="cpu")
        product = (index + half) * self._rounded(index.new_tensor(step))
        if self.rounds_once and not options.antialias:
            position = self._rounded(product - half)
        else:
            position = self._rounded(product) - half
        if options.mode == "nearest":  # Even in float64, the pixel is picked with `floorf`.
            return (position + half).float().double() - half
        return position

    def _rounded(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).double()

"""The kernels of `resize`. It is separable, so it works on one axis at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn import functional

from workbench.ops.kernels.library import LIBRARY
from workbench.ops.kernels.resize_options import Options
from workbench.ops.kernels.resize_taps import Taps, taps_for


def _is_channels_last(x: Tensor) -> bool:
    return suggest_memory_format(x) != torch.contiguous_format


def _empty(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """As with ATen's upsampling, a channels-last input gives a channels-last result."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    order = formats[len(shape)] if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=order)


def resize_fake(x: Tensor, *args: Any, **attributes: Any) -> Tensor:
    options, shape = Options(*args, **attributes), list(x.shape)
    if options.mode != "nearest" and (x.dtype == torch.bool or x.is_complex()):
        raise ValueError(f'resize: cannot blend {x.dtype}; cast `x`, or use mode "nearest"')
    for axis in options.axes_of(x.shape):
        shape[axis.dim] = axis.resized
    return _empty(x, shape, _is_channels_last(x))


def resize(x: Tensor, *args: Any, **attributes: Any) -> Tensor:
    result, options = resize_fake(x, *args, **attributes), Options(*args, **attributes)
    if not result.numel():
        return result
    all_taps = taps_for(x.shape, x, _is_channels_last(x), options)
    values = x if options.mode == "nearest" else x.to(_blending_dtype(x.dtype))
    for taps in all_taps:
        values = _gather(values, taps)
    result.copy_(_fitted(values, x.dtype))
    return _fill_outside(result, all_taps, options.extrapolation_value)


def _blending_dtype(dtype: torch.dtype) -> torch.dtype:
    is_narrow = dtype.is_floating_point and dtype.itemsize <= 4
    return torch.float32 if is_narrow else torch.promote_types(dtype, torch.float64)


def _fitted(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Integers are rounded and saturate."""
    if dtype.is_floating_point or dtype == torch.bool or not values.is_floating_point():
        return values
    limits = torch.iinfo(dtype)
    highest = limits.max - (limits.max >> 53)  # The largest that float64 does not round up.
    return values.round().clamp(float(limits.min), float(highest))


def _gather(values: Tensor, taps: Taps) -> Tensor:
    slices = values.movedim(taps.axis.dim, 0)
    table = slices.reshape(len(slices), -1).contiguous()
    if taps.weights is None:
        rows = table.index_select(0, taps.indices[:, 0])
    else:  # A weighted sum of rows, without a tensor that holds every tap.
        weights = taps.weights.to(values.dtype)
        rows = functional.embedding_bag(taps.indices, table, mode="sum", per_sample_weights=weights)
    return rows.view(-1, *slices.shape[1:]).movedim(0, taps.axis.dim)


def _scatter(grad: Tensor, taps: Taps) -> Tensor:
    """The transpose of `_gather`."""
    slices = grad.movedim(taps.axis.dim, 0)
    rows = slices.reshape(len(slices), 1, -1)
    if taps.weights is not None:
        rows = rows * taps.weights.to(grad.dtype)[:, :, None]
    table = rows.new_zeros(taps.axis.length, rows.shape[-1])
    table.index_add_(0, taps.indices.flatten(), rows.flatten(0, 1))
    return table.view(-1, *slices.shape[1:]).movedim(0, taps.axis.dim)


def _fill_outside(result: Tensor, all_taps: list[Taps], value: float) -> Tensor:
    for taps in all_taps:
        if taps.outside is not None:
            fill = _fitted(torch.tensor(value, dtype=torch.float64), result.dtype).to(result)
            result.movedim(taps.axis.dim, -1).masked_fill_(taps.outside, fill)
    return result


def resize_backward_fake(
    grad: Tensor, shape: Sequence[int], channels_last: bool, *args: Any, **attributes: Any
) -> Tensor:
    return _empty(grad, shape, channels_last)


def resize_backward(
    grad: Tensor, shape: Sequence[int], channels_last: bool, *args: Any, **attributes: Any
) -> Tensor:
    result = _empty(grad, shape, channels_last)
    if not grad.numel():
        return result.zero_()
    all_taps = taps_for(shape, grad, channels_last, Options(*args, **attributes))
    values = _fill_outside(grad.to(_blending_dtype(grad.dtype), copy=True), all_taps, 0.0)
    for taps in reversed(all_taps):
        values = _scatter(values, taps)
    return result.copy_(values)


def _save_call(ctx: Any, inputs: Any, keyword_only_inputs: Any, output: Tensor) -> None:
    """No tensor is saved, so the input may be overwritten before the backward pass."""
    first, *ctx.arguments = inputs
    ctx.shape, ctx.channels_last = first.shape, _is_channels_last(first)
    ctx.attributes = keyword_only_inputs


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    arguments = (ctx.shape, ctx.channels_last, *ctx.arguments)
    return torch.ops.workbench.resize_backward(grad, *arguments, **ctx.attributes), None, None, None


def _second_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    shape, channels_last, *arguments = ctx.arguments
    alike = _empty(grad, shape, channels_last).copy_(grad)  # The layout picks ATen's rounding.
    attributes = ctx.attributes | {"extrapolation_value": 0.0}
    return torch.ops.workbench.resize(alike, *arguments, **attributes), *[None] * 5


for _name, _kernel, _fake, _backward in (
    ("resize", resize, resize_fake, _gradient),
    ("resize_backward", resize_backward, resize_backward_fake, _second_gradient),
):
    LIBRARY.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"workbench::{_name}", _fake, lib=LIBRARY)
    torch.library.register_autograd(
        f"workbench::{_name}", _backward, setup_context=_save_call, lib=LIBRARY
    )

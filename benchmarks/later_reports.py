"""The third set of public reports: ten crashes and ten wrong results, across four compilers.

Each is written anew from its report's facts. The expected stages and operators are model-labelled,
from the report and from plain torch's traceback, before the workbench had run on any of them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._higher_order_ops.scan import scan

from benchmarks.public_reports import randn, report

later = partial(report, group="third")

_ONNX_TRANSLATION = "translation|onnxruntime"  # Alone, or as a part of the last stage.


def _channels_last(*shape: int) -> Callable[[], tuple[Tensor]]:
    return lambda: (torch.randn(shape).to(memory_format=torch.channels_last),)


def _complex(count: int, dtype: torch.dtype) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: tuple(torch.randn(4, dtype=dtype) for _ in range(count))


# Crashes


class _Bare(Tensor):
    """A subclass that overrides nothing."""


# The kernel call is Inductor's, and the dispatch mode that refuses it is AOTAutograd's.
@later(
    "pytorch#193932",
    "aot_autograd|inductor",
    "mm|matmul",
    lambda: (torch.randn(3, 3).as_subclass(_Bare),),
)
def matmul_of_a_subclass(x: Tensor) -> Tensor:
    return (x.sin() @ x).relu()


@later(
    "pytorch#197716", "aot_autograd", r"mod\b|float|mul", lambda: (torch.randn(4), 7), dynamic=True
)
def float_of_a_remainder(x: Tensor, step: int) -> Tensor:
    return x.sin() * float(step % 4)


@later("pytorch#197810", "inductor", r"mod\b|\beq\b|float|add", randn((4, 3)), dynamic=True)
def float_of_a_parity(x: Tensor) -> Tensor:
    return x.sin() + float(x.shape[0] % 2 == 0)


@later("pytorch#190275", "aot_autograd", "nan_to_num|isneginf", _complex(1, torch.complex128))
def nan_to_num_of_complex(x: Tensor) -> Tensor:
    return (x * 2).nan_to_num().abs()


def _steps_and_weight() -> tuple[Tensor, Tensor]:
    return torch.randn(3, 4), torch.randn(4, 4, requires_grad=True)


@later("pytorch#195977", "aot_autograd", "scan|tanh", _steps_and_weight, backward=True)
def scan_saves_its_carry(steps: Tensor, weight: Tensor) -> Any:
    def cell(state: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
        state = (state @ weight + step).tanh()
        return state, state.clone()

    return scan(cell, torch.zeros(4), steps)[1]


@later(
    "pytorch#189189", "aot_inductor", "sub", _complex(2, torch.complex64), compiler="aot_inductor"
)
def difference_of_complex(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).abs() + 1


_MEAN, _VARIANCE = torch.zeros(2), torch.ones(2)


@later(
    "pytorch#197096",
    "aot_autograd",
    "instance_norm|batch_norm",
    randn((2, 2, 4)),
    compiler="aot_inductor",
)
def statistics_in_a_closure(x: Tensor) -> Tensor:
    return F.instance_norm(x.sin(), _MEAN, _VARIANCE) + 1


_DEPTHWISE = torch.linspace(-1, 1, 36).view(4, 1, 3, 3).to(memory_format=torch.channels_last)


@later("executorch#22520", "runtime", "conv", _channels_last(1, 4, 5, 5), compiler="executorch")
def depthwise_channels_last(x: Tensor) -> Tensor:
    return F.conv2d(x.sin(), _DEPTHWISE, groups=4).relu()


_POINTWISE = torch.linspace(-1, 1, 4).view(4, 1, 1, 1)


@later("executorch#19153", "runtime", "conv", _channels_last(1, 1, 6, 5), compiler="xnnpack")
def one_channel_last(x: Tensor) -> Tensor:
    return F.conv2d(x, _POINTWISE).sigmoid()


@later("pytorch#102948", _ONNX_TRANSLATION, "prod", randn((2, 4)), compiler="onnx")
def cumulative_product(x: Tensor) -> Tensor:
    return x.sigmoid().cumprod(-1) + 1


# Wrong results


@later("pytorch#198064", "trace", "round|mul", randn((14,)), dynamic=True)
def size_rounded_to_tens(x: Tensor) -> Tensor:
    return x.sin() * round(x.shape[0], -1) + 1


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.tanh()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing is saved, but `torch.func` requires this method."""

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


@later("pytorch#193279", "trace", "tanh|grad", randn((4,)))
def custom_backward_under_grad(x: Tensor) -> Any:
    return torch.func.grad(lambda t: _StraightThrough.apply(t).sum())(x)


@later(
    "pytorch#198131",
    r"(joint|post_grad)\.remove_noop_ops",
    "copy|slice|alias",
    randn((3, 4), (3, 4)),
)
def copy_then_write(old: Tensor, new: Tensor) -> Tensor:
    old[0:, :] = new[0:, :]
    return new.mul_(2)


@later("pytorch#198094", r"post_grad\.reinplace", "scatter|copy", randn((4, 3), (3,)))
def scatter_then_clear(x: Tensor, row: Tensor) -> Tensor:
    result = torch.select_scatter(x, row, 0, 1)
    x.zero_()
    return result


@later(
    "pytorch#198057", "inductor", "remainder", lambda: (torch.randn(32), torch.full([32], math.inf))
)
def remainder_by_infinity(a: Tensor, b: Tensor) -> Tensor:
    return a.abs() % b + 1


@later("executorch#21828", "runtime", "flip", _channels_last(2, 3, 4, 4), compiler="executorch")
def flip_channels_last(x: Tensor) -> Tensor:
    return x.sin().flip(1).relu()


@later("executorch#21865", "runtime", "pad", _channels_last(2, 3, 4, 4), compiler="executorch")
def pad_channels_last(x: Tensor) -> Tensor:
    return F.pad(x.sin(), (1, 1)).relu()


@later("executorch#22851", "runtime", "gelu", lambda: (torch.full([4], -2.7),), compiler="xnnpack")
def tanh_gelu_runs_exact(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh") * 100


# These two reports say that the argument cannot be exported. Today's exporter ignores it silently.


@later("pytorch#105349", _ONNX_TRANSLATION, "avg_pool", randn((1, 2, 4, 4)), compiler="onnx")
def pool_drops_its_divisor(x: Tensor) -> Tensor:
    return F.avg_pool2d(x.sin(), 2, divisor_override=3) + 1


def _groups() -> tuple[Tensor, Tensor, Tensor]:
    return torch.randn(3), torch.tensor([0, 0, 1, 1]), torch.randn(4)


@later("pytorch#101535", _ONNX_TRANSLATION, "scatter_reduce", _groups, compiler="onnx")
def scatter_drops_its_mean(x: Tensor, groups: Tensor, values: Tensor) -> Tensor:
    return x.scatter_reduce(0, groups, values.sin(), "mean") * 2

"""Compiler bugs from public reports, each written anew from its report's facts.

The expected stages and operators are model-labelled, from the cause that each report gives.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Report:
    """A function that a compiler gets wrong, and where the fault lies."""

    issue: str
    function: Callable[..., Any]
    calls: Callable[[], list[tuple[Any, ...]]]
    stage: str  # A regular expression for the stage's name. Empty where it is rounding.
    operator: str  # Likewise for the node's operator. Empty where no node is at fault.
    backward: bool = False
    compiler: str = "torch.compile"  # A key of `compiler_bugs.COMPILERS`.
    options: dict[str, Any] | None = None  # For `torch.compile`.
    dynamic: bool | None = None  # Likewise.
    group: str = "second"  # The set that it is scored with.


REPORTS: dict[str, Report] = {}


def report(issue: str, stage: str, operator: str, args: Callable[[], Any], **more: Any) -> Any:
    def add(function: Callable[..., Any]) -> Callable[..., Any]:
        def calls() -> list[tuple[Any, ...]]:
            torch.manual_seed(0)
            return made if isinstance(made := args(), list) else [made]

        REPORTS[function.__name__] = Report(issue, function, calls, stage, operator, **more)
        return function

    return add


def known(*args: Any, **more: Any) -> Any:
    return report(*args, group="first", **more)


def randn(*shapes: tuple[int, ...]) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: tuple(map(torch.randn, shapes))


# The first set


@known(
    "pytorch#193757", "aot_autograd", "mean|binary", lambda: (torch.rand(5), torch.full([5], 3.0))
)
def bce_range_check(probabilities: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy(probabilities, target)


@known("pytorch#198033", "inductor", "foreach", randn((6, 8)))
def foreach_reads_itself(x: Tensor) -> Tensor:
    torch._foreach_add_([x], [x.flip(0)])
    return x


_NORMS = nn.Sequential(nn.BatchNorm1d(6), nn.ELU(), nn.GroupNorm(6, 6)).eval().requires_grad_(False)


@known("pytorch#181696", "", "", lambda: (torch.ones(4, 6, 12),))
def norm_of_a_constant(x: Tensor) -> Tensor:
    return _NORMS(x).clamp(min=1e-6).log()


@known("pytorch#198270", "inductor", "copy_|add|rev", randn((4, 8)))
def write_then_mirror(x: Tensor) -> Tensor:
    x.index_put_((torch.arange(4),), x * 2.0)
    return x.add_(x.flip(0))


def _weight_and_scale() -> tuple[Tensor, Tensor]:
    return torch.randn(8, 16, requires_grad=True), torch.randn(16)


@known("pytorch#197039", "partition", "add", _weight_and_scale, backward=True)
def recomputed_after_a_write(x: Tensor, scale: Tensor) -> Tensor:
    result = (x * (scale + 1)).sin()
    scale.mul_(0.5)
    return result


@known("pytorch#196468", "joint", "scaled_dot", randn(*[(2, 3, 5, 8)] * 3))
def softmax_over_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return ((q @ k.transpose(-2, -1)) / 4.0).softmax(1) @ v


@known("pytorch#196467", "trace", "Tensor", randn((3, 5)))
def size_as_data(x: Tensor) -> Tensor:
    return torch.Tensor(x.size()).fill_(1.0) * x.sum()


@known(
    "pytorch#197889", "cache", "", lambda: [(torch.randn(3, 6), s) for s in (0.2, 0.4, 0.8, 1.6)]
)
def cached_float(x: Tensor, s: float) -> Tensor:
    return F.layer_norm(x * s, (6,), eps=s / 2)


def _overlapping() -> tuple[Tensor, Tensor]:
    return (whole := torch.randn(5, 3)), whole[2:]


@known("pytorch#198095", "aot_autograd", "", _overlapping)
def view_of_merged_inputs(whole: Tensor, tail: Tensor) -> Tensor:
    whole.mul_(2)
    return tail[1]


def _channels_last() -> tuple[Tensor]:
    return (torch.randn(1, 8, 34, 34).contiguous(memory_format=torch.channels_last),)


@known("pytorch#196681", "inductor", "bmm", _channels_last)
def store_past_a_tile(x: Tensor) -> Tensor:
    y = x * torch.erf(x)
    left = F.pad(y, (0, 0, 0, 0, 0, 26), value=0.25)
    return left @ F.pad(y.permute(3, 2, 1, 0), (0, 0, 0, 26), value=0.25)


# The second set


@report("pytorch#197807", "inductor", "logcumsumexp", lambda: (torch.tensor(0, dtype=torch.uint8),))
def logcumsumexp_of_a_byte(x: Tensor) -> Tensor:
    return torch.logcumsumexp(x, dim=0)


@report("pytorch#194501", "aot_autograd", "mean|smooth", randn((3,), (3,)))
def negative_beta(a: Tensor, b: Tensor) -> Tensor:
    return F.smooth_l1_loss(a, b, beta=-1.0)


@report(
    "pytorch#196596",
    "aot_autograd",
    "mul|add",
    lambda: (torch.full([4], math.nan), *randn((1, 4), (4, 4))()),
)
def addmm_without_its_bias(bias: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.addmm(bias, a, b, beta=0)


@report(
    "pytorch#194347", "inductor", "minimum", lambda: (torch.tensor([-0.0]), torch.tensor([0.0]))
)
def minimum_of_signed_zeros(a: Tensor, b: Tensor) -> Tensor:
    return torch.minimum(a, b)


@report("pytorch#197893", "joint", "div|output", randn((4, 4)))
def division_by_one_aliases(logits: Tensor) -> Tensor:
    return logits / 1.0


@report(
    "pytorch#141865",
    "aot_autograd|inductor",
    "mm|mul|add",
    lambda: (torch.randn(1, 1).half(), *randn((1, 1), (1,))()),
)
def linear_of_two_dtypes(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight, bias)


@report("pytorch#145466", "", "", lambda: (torch.randn(32, 32).half(),))
def floor_of_a_half_cosine(x: Tensor) -> Tensor:
    return x.cos().floor()


@report("pytorch#150114", "", "", lambda: (torch.ones(2, 2),))
def condition_of_a_singular_matrix(x: Tensor) -> Tensor:
    return torch.linalg.cond(x.arctan())


@report("pytorch#189808", "inductor", "sqrt", lambda: (-torch.rand(32),))
def sign_of_a_nan(x: Tensor) -> Tensor:
    return x.sqrt()


@report("pytorch#174172", "trace|aot_autograd|inductor", "copysign", lambda: (torch.randn(6), -0.0))
def copysign_of_negative_zero(x: Tensor, sign: float) -> Tensor:
    return torch.ops.aten.copysign(x, other=sign)


def _step(weight: Tensor, gradient: Tensor, count: Tensor) -> None:
    size = 0.1 / (1 - 0.9 ** count.add_(1).item())
    weight.addcdiv_(gradient, gradient.abs() + 1, value=-size)


@report("pytorch#185382", "cache|inductor", "", lambda: (*randn((8,), (8,))(), torch.zeros(())))
def step_size_from_an_item(weight: Tensor, gradient: Tensor, count: Tensor) -> None:
    for _ in range(5):
        _step(weight, gradient, count)


def _bytes(*shapes: tuple[int, ...], dtype: torch.dtype) -> Callable[[], tuple[Tensor, ...]]:
    return lambda: tuple(torch.ones(shape, dtype=dtype) for shape in shapes)


@report(
    "pytorch#191308",
    "aot_autograd|inductor",
    "sum|mm",
    _bytes((1, 1, 2), (1, 2, 2), dtype=torch.int8),
)
def bmm_of_bytes_widens(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@report(
    "pytorch#198155", "aot_autograd", "div|softmax|convert", lambda: (torch.arange(6).view(2, 3),)
)
def softmax_of_integers(x: Tensor) -> Tensor:
    return x.softmax(-1)


@report("pytorch#189518", "post_grad", "cumsum|convert|expand|mul", randn((1,)))
def cumsum_drops_its_dtype(x: Tensor) -> Tensor:
    return torch.ones((2, 4, 4), dtype=torch.bool).cumsum(1, dtype=torch.bfloat16)


@report("pytorch#198081", "inductor", "any", _bytes((2, 2), dtype=torch.uint8))
def any_of_bytes(x: Tensor) -> Tensor:
    return x.any()


@report(
    "pytorch#197091", "inductor", "ldexp", lambda: (torch.randn(3, 4).half(), torch.randn(3, 4))
)
def ldexp_keeps_half(mantissa: Tensor, exponent: Tensor) -> Tensor:
    return torch.ldexp(mantissa, exponent)


@report("pytorch#185246", "aot_autograd", "bernoulli|lt|convert", lambda: (torch.full([4], 2.0),))
def bernoulli_above_one(probabilities: Tensor) -> Tensor:
    return torch.bernoulli(probabilities)


@report("pytorch#188224", "inductor", "cummin", lambda: (torch.ones(0),))
def cummin_of_nothing(x: Tensor) -> Tensor:
    return torch.cummin(x.clone(), -46)[0]


@report("pytorch#193265", "post_grad", "cumsum", randn((1,)))
def cumsum_of_a_scalar(x: Tensor) -> Tensor:
    return x + torch.full((), 5.0).cumsum(0)


@report("pytorch#194706", "inductor", "", lambda: (torch.rand(3, 3).half(),))
def jacobian_in_half(x: Tensor) -> Tensor:
    return torch.func.jacfwd(lambda t: ((t.prod() + t) @ (t.sum() + t) @ (t.sum() + t)).sum())(x)


@report(
    "pytorch#195442",
    "post_grad",
    "sub",
    randn(*[(16, 16)] * 10),
    options={"post_grad_fusion_options": {"batch_aten_sub": {}}},
)
def batched_sub_drops_alpha(*pairs: Tensor) -> list[Tensor]:
    return [torch.sub(pairs[i], pairs[i + 1], alpha=2) for i in range(0, len(pairs), 2)]

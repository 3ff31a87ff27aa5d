"""For each puzzle of the course, the graphs that break its likely wrong answers.

The fuzzer finds most of them too, but only by chance.
"""

import torch
from torch import Tensor

from workbench.puzzles.puzzle import Trap

_MATRIX, _CUBE, _HEADS = (3, 4), (3, 3, 3), (2, 3, 4)
_COUNTS = torch.arange(-2, 4, device="cpu")
_SLICE = torch.arange(24.0, device="cpu").view(3, 8)[:, :4]
_NANS = torch.full((3, 2), torch.nan, device="cpu")

TIMES_ONE = {
    "the product is returned": Trap(lambda x: x * 1, _MATRIX),
    "a view of it is returned": Trap(lambda x: (x * 1).t(), _MATRIX),
    "it casts": Trap(lambda x: (x * 1.0).neg(), _COUNTS),
    "it makes a slice dense": Trap(lambda x: (x * 1).view(-1).sin(), _SLICE),
}
SUB_TO_ADD = {
    "alpha": Trap(lambda x: torch.sub(x, 0.5, alpha=3), _MATRIX),
    "a tensor is subtracted": Trap(lambda x, y: x - y, _MATRIX, _MATRIX),
}
SQUARE = {
    "another exponent": Trap(lambda x: x**3, _MATRIX),
    "it casts": Trap(lambda x: x**2.0, _COUNTS),
}
DIV_TO_MUL = {
    "it rounds": Trap(lambda x: torch.div(x, 0.3, rounding_mode="floor"), _MATRIX),
    "zero": Trap(lambda x: x / 0, _MATRIX),
    "a tensor divides": Trap(lambda x, y: x / y, _MATRIX, _MATRIX),
}
TRANSPOSES = {
    "other dims of equal size": Trap(lambda x: x.transpose(0, 1).transpose(1, 2).sum(0), _CUBE),
    "rank 0": Trap(lambda x: x.transpose(0, -1).transpose(0, 0).sin(), ()),
}
CLONES = {
    "the clone is returned": Trap(lambda x: x.clone(), _MATRIX),
    "a view of it is returned": Trap(lambda x: x.clone().t(), _MATRIX),
    "it makes a slice dense": Trap(lambda x: x.clone().view(-1).sin(), _SLICE),
}
CLAMPS = {
    "the ranges do not meet": Trap(lambda x: x.clamp(0, 1).clamp(2, 3), _MATRIX),
    "a bound casts": Trap(lambda x: x.clamp(-5.0, 5.0).clamp(0, 1), _COUNTS),
}
CATS = {
    "another dim": Trap(lambda x, y: torch.cat([torch.cat([x, x], 0), y], 1), _MATRIX, (6, 2)),
    "the inner cat rounds": Trap(
        lambda counts, x, y: torch.cat([torch.cat([counts, x]), y]),
        *(_COUNTS + 70_000, _COUNTS.half(), _COUNTS.float()),
    ),
}
SILU = {
    "another's sigmoid": Trap(lambda x, y: x * y.sigmoid(), _MATRIX, _MATRIX),
    "integers": Trap(lambda x: x * x.sigmoid(), _COUNTS),
    "the sigmoid has another reader": Trap(lambda x: x * (gate := x.sigmoid()) + gate, _MATRIX),
}
ADDMM = {
    "alpha": Trap(lambda a, b, bias: torch.add(a.mm(b), bias, alpha=2), _MATRIX, (4, 2), (2,)),
    "a number is added": Trap(lambda a, b: a.mm(b) + 1, _MATRIX, (4, 2)),
    "a bias of integers": Trap(lambda a, b, bias: a.mm(b) + bias, _MATRIX, (4, 6), _COUNTS),
    "the product is broadcast": Trap(lambda a, b, bias: a.mm(b) + bias, (1, 4), (4, 2), (3, 2)),
    "zero times NaN": Trap(
        lambda a, b, bias: torch.add(a.mm(b), bias, alpha=0), _MATRIX, (4, 2), _NANS
    ),
}
SUBEXPRESSIONS = {
    "both are returned": Trap(lambda x: (x.sin(), x.sin()), _MATRIX),
    "1 and 1.0": Trap(lambda x: (x + 1) * (x + 1.0), _COUNTS),
    "random numbers": Trap(lambda x: torch.rand_like(x) - torch.rand_like(x), (8, 8)),
}


def _attention(
    shapes: list[tuple[int, ...]], dims: tuple[int, int] = (-2, -1), over: int = -1
) -> Trap:
    return Trap(lambda q, k, v: (q @ k.transpose(*dims) * 0.5).softmax(over) @ v, *shapes)


def _scaled_by_tensor(q: Tensor, k: Tensor, v: Tensor, scale: Tensor) -> Tensor:
    return (q @ k.transpose(-2, -1) * scale).softmax(-1) @ v


def _in_float64(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.transpose(-2, -1) * 0.5).softmax(-1, torch.float64) @ v.double()


ATTENTION = {
    "a softmax over the queries": _attention([_HEADS] * 3, over=-2),
    "a transpose of other dims": _attention([_CUBE] * 3, dims=(0, 1)),
    "the values are a vector": _attention([_MATRIX, _MATRIX, (3,)]),
    "a tensor scales": Trap(_scaled_by_tensor, *[_HEADS] * 3, (3,)),
    "the softmax casts": Trap(_in_float64, *[_HEADS] * 3),
}

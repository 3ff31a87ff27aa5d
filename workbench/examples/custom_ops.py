"""Custom operators: three ways to register one wrongly, and a wrong lowering of torchvision's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from workbench.examples.seeding import seeded
from workbench.operator_facts import OpOverload
from workbench.passes.lower_deform_conv2d import DeformConv2dBuilder, deform_conv2d_calls
from workbench.passes.support.editing import finish, insert, replace

aten = torch.ops.aten


class GatedBlock(nn.Module):
    """A linear layer whose result feeds a swish and a residual sum."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.project = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.project(x)
        return hidden * hidden.sigmoid() + hidden


def gated_block() -> tuple[GatedBlock, tuple[Tensor]]:
    """A small model that computes x * sigmoid(x), and its input."""
    with seeded():
        return GatedBlock().eval(), (torch.randn(2, 8),)


# Four operators for x * sigmoid(x). Only the first is registered rightly.

_LIBRARY = torch.library.Library("workbench_examples", "FRAGMENT")


def _swish(x: Tensor) -> Tensor:
    return x * x.sigmoid()


def _swish_over_input(x: Tensor) -> Tensor:
    return x.mul_(x.sigmoid()).clone()


def _fake(x: Tensor) -> Tensor:
    return torch.empty_like(x)


def _fake_in_half(x: Tensor) -> Tensor:
    return torch.empty_like(x, dtype=torch.float16)


def _save_input(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradient(ctx: Any, grad: Tensor) -> Tensor:
    (x,) = ctx.saved_tensors
    return grad * x.sigmoid() * (1 + x * (1 - x.sigmoid()))


def _register(
    name: str, kernel: Callable[..., Tensor], fake: Callable[..., Tensor], *backends: str
) -> None:
    _LIBRARY.define(f"{name}(Tensor x) -> Tensor")
    for backend in backends:
        _LIBRARY.impl(name, kernel, backend)
    qualified = f"workbench_examples::{name}"
    torch.library.register_fake(qualified, fake, lib=_LIBRARY)
    torch.library.register_autograd(qualified, _gradient, setup_context=_save_input, lib=_LIBRARY)


_register("swish", _swish, _fake, "CPU", "CUDA")
_register("swish_for_xpu", _swish, _fake, "XPU")  # Missing on CPU and CUDA alike.
_register("swish_wrong_fake", _swish, _fake_in_half, "CPU", "CUDA")
_register("swish_overwriting", _swish_over_input, _fake, "CPU", "CUDA")


def fuse_swish_into(gm: GraphModule, op: OpOverload) -> GraphModule:
    """x * sigmoid(x)  ->  op(x)"""
    for node in gm.graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        x, gate = node.args
        if isinstance(gate, Node) and gate.target is aten.sigmoid.default and gate.args[0] is x:
            replace(node, insert(node, op, x))
    return finish(gm)


def fuse_swish(gm: GraphModule) -> GraphModule:
    """x * sigmoid(x)  ->  a custom operator that is registered correctly."""
    return fuse_swish_into(gm, torch.ops.workbench_examples.swish.default)


def fuse_swish_without_kernel(gm: GraphModule) -> GraphModule:
    """Faulty: the operator has a kernel for another device only. Tracing never notices."""
    return fuse_swish_into(gm, torch.ops.workbench_examples.swish_for_xpu.default)


def fuse_swish_with_wrong_fake(gm: GraphModule) -> GraphModule:
    """Faulty: the fake kernel says float16, and the real one keeps the input's dtype."""
    return fuse_swish_into(gm, torch.ops.workbench_examples.swish_wrong_fake.default)


def fuse_swish_with_hidden_write(gm: GraphModule) -> GraphModule:
    """Faulty: the kernel uses its input as scratch space, and the schema does not say so."""
    return fuse_swish_into(gm, torch.ops.workbench_examples.swish_overwriting.default)


class DeformableBlock(nn.Module):
    """A modulated deformable convolution, with the layer that predicts its offsets and mask."""

    def __init__(self) -> None:
        super().__init__()
        try:
            from torchvision.ops import DeformConv2d
        except ImportError as error:
            raise ImportError("this model needs torchvision: pip install torchvision") from error
        self.offsets = nn.Conv2d(4, 2 * 9, 3, padding=1)
        self.mask = nn.Conv2d(4, 9, 3, padding=1)
        self.convolution = DeformConv2d(4, 6, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        return self.convolution(image, self.offsets(image), self.mask(image).sigmoid()).relu()


def deformable_block(trained: bool = True) -> tuple[DeformableBlock, tuple[Tensor]]:
    """Needs torchvision. Before training, such a block's offsets are all zero."""
    with seeded():
        model, image = DeformableBlock().eval(), torch.randn(1, 4, 7, 7)
    if not trained:
        for parameter in model.offsets.parameters():
            nn.init.zeros_(parameter)
    return model, (image,)


class _XFirst(DeformConv2dBuilder):
    """A faulty lowering of deformable convolution, which reads offsets as (x, y)."""

    ROW_OFFSET, COLUMN_OFFSET = 1, 0


def lower_deform_conv2d_swapping_offsets(gm: GraphModule) -> GraphModule:
    """Faulty: reads each pair of offsets as (x, y), like grid_sample. torchvision has (y, x)."""
    for node in deform_conv2d_calls(gm):
        replace(node, _XFirst(node).build())
    return finish(gm)

"""Two passes that take a clone for a no-op, and a model whose clone guards against a write.

The first is after pytorch/executorch#12645.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from workbench.examples.seeding import seeded

aten = torch.ops.aten


def _clones(gm: GraphModule) -> list[Any]:
    return gm.graph.find_nodes(op="call_function", target=aten.clone.default)


def remove_dim_order_clones(gm: GraphModule) -> None:
    """Faulty: a clone with a memory format keeps the values, but changes their order in memory."""
    for clone in _clones(gm):
        if "memory_format" in clone.kwargs:
            clone.replace_all_uses_with(clone.args[0])
            gm.graph.erase_node(clone)
    gm.recompile()


def remove_same_order_clones(gm: GraphModule) -> None:
    """Faulty: a clone that keeps the order may still keep a write away from its source."""
    for clone in _clones(gm):
        if clone.args[0].meta["val"].dim_order() == clone.meta["val"].dim_order():
            clone.replace_all_uses_with(clone.args[0])
            gm.graph.erase_node(clone)
    gm.recompile()


@torch.library.custom_op("workbench_examples::centre_", mutates_args=["images"])
def centre_(images: Tensor) -> None:
    """Subtract each channel's mean, in place."""
    images.sub_(images.mean((2, 3), keepdim=True))


class Shielded(nn.Module):
    """A model in which a clone shields a tensor from an in-place operator."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, images: Tensor) -> Tensor:
        features = self.conv(images).relu()
        centred = features.clone()
        centre_(centred)
        return features * centred


def shielded_program() -> tuple[ExportedProgram, tuple[Tensor]]:
    """A program and its inputs, the same on every call.

    It is exported already, so that `debug` does not decompose it. Decomposing wraps the custom
    operator in a call that makes a copy of its own, and that hides the bug.
    """
    with seeded():
        model, args = Shielded().eval(), (torch.randn(2, 3, 6, 6),)
    return torch.export.export(model, args), args

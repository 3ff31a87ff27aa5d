"""The copy_ that writes a buffer back has no users and is pruned, so the state never advances.

After: pytorch/TensorRT#4459
"""

import torch
from torch import nn
from torch.fx import GraphModule

from tests.rewrites import aten, calls, div_to_mul, done, square_to_mul


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
        self.register_buffer("energy", torch.ones(8))

    def forward(self, x):
        self.energy.mul_(0.9).add_((x**2).mean(0) / 10.0)
        h = self.fc(x * torch.rsqrt(self.energy))
        return self.head(torch.tanh(h))


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 8),)


def rsqrt_to_pow(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.rsqrt.default):
        n.target, n.args = aten.pow.Tensor_Scalar, (n.args[0], -0.5)
    return done(gm)


def prune_unused_nodes(gm: GraphModule) -> GraphModule:
    for n in reversed(gm.graph.nodes):
        if n.op == "call_function" and not n.users:
            gm.graph.erase_node(n)
    return done(gm)


PASSES = [square_to_mul, rsqrt_to_pow, prune_unused_nodes, div_to_mul]
EXPECT = {"guilty": "prune_unused_nodes", "kind": "mutation", "op": "energy", "needs": None}

"""mm(a, b.T) is fused to linear and the transpose erased while another node still uses it.

After: pytorch/pytorch#91327
"""

import torch
from torch import nn
from torch.fx import GraphModule

from tests.rewrites import aten, calls, div_to_mul, done, normalize_softmax_dim, square_to_mul


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = nn.Parameter(torch.randn(6, 8))

    def forward(self, x):
        keys = torch.tanh(self.keys).t()
        scores = (x / 2.0) @ keys
        return torch.softmax(scores - (keys**2).sum(0), -1)


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 8),)


def fuse_transposed_mm(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.mm.default):
        right = n.args[1]
        if right.target is aten.permute.default and right.args[1] == [1, 0]:
            n.target, n.args = aten.linear.default, (n.args[0], right.args[0])
            gm.graph.erase_node(right)
    return done(gm)


PASSES = [div_to_mul, square_to_mul, fuse_transposed_mm, normalize_softmax_dim]
EXPECT = {
    "guilty": "fuse_transposed_mm",
    "kind": "pass_raised",
    "op": "aten.mm.default",
    "needs": None,
}

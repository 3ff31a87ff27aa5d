"""addmm is split into mm + add and its beta is forgotten; the plain Linear layers split fine.

After: pytorch/pytorch#167313
"""

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn import functional as F

from tests.rewrites import aten, calls, done, emit, fuse_silu, permute_to_t


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
        self.mix = nn.Parameter(torch.randn(8, 8) / 3)

    def forward(self, x):
        h = F.silu(self.fc(x))
        h = torch.addmm(x, h, self.mix, beta=0.9)
        return self.head(torch.tanh(h))


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 8),)


def unfuse_addmm(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.addmm.default):
        product = emit(n, aten.mm.default, *n.args[1:])
        n.target, n.args, n.kwargs = aten.add.Tensor, (n.args[0], product), {}
    return done(gm)


PASSES = [permute_to_t, unfuse_addmm, fuse_silu]
EXPECT = {"guilty": "unfuse_addmm", "kind": "values", "op": "aten.add.Tensor", "needs": None}

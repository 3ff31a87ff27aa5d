"""No mistake: in bfloat16, splitting addmm and fusing silu move results by a few ulps.

Constructed.
"""

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn import functional as F

from tests.rewrites import aten, calls, div_to_mul, done, emit, fuse_silu


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(32, 32), nn.Linear(32, 8)

    def forward(self, x):
        h = F.silu(self.fc(x)) + x
        return self.head(h / 3.0)


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().bfloat16().eval(), (torch.randn(8, 32).bfloat16(),)


def unfuse_addmm(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.addmm.default):
        if not n.kwargs:
            n.target, n.args = aten.add.Tensor, (n.args[0], emit(n, aten.mm.default, *n.args[1:]))
    return done(gm)


PASSES = [fuse_silu, unfuse_addmm, div_to_mul]
EXPECT = {"guilty": None, "kind": None, "op": None, "needs": None}

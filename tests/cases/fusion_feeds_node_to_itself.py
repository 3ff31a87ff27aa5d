"""An add is absorbed into the mm that feeds it; for y + y the fused node becomes its own input.

After: pytorch/pytorch#98455
"""

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn import functional as F

from tests.rewrites import aten, calls, fuse_silu, sub_to_add


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(8, 8, bias=False), nn.Linear(8, 3)

    def forward(self, x):
        y = self.fc(F.silu(x))
        return self.head(torch.tanh(y + y)) - 0.5


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 8),)


def absorb_residual_add(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.add.Tensor):
        mm, other = n.args
        if mm.target is aten.mm.default and len(mm.users) == 1:
            mm.target, mm.args = aten.addmm.default, (other, *mm.args)
            n.replace_all_uses_with(mm)
            gm.graph.erase_node(n)
    gm.recompile()
    return gm


PASSES = [fuse_silu, absorb_residual_add, sub_to_add]
EXPECT = {"guilty": "absorb_residual_add", "kind": "malformed", "op": "aten.addmm", "needs": None}

"""x * 1.0 is replaced by x even when it is an output, so the caller gets its own tensor back.

After: pytorch/pytorch#197893
"""

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn import functional as F

from tests.rewrites import aten, calls, div_to_mul, done, fuse_silu, sub_to_add


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
        self.decay = 1.0

    def forward(self, x, state):
        h = F.silu(self.fc(x) + state)
        return self.head(h / 2.0) - 0.5, state * self.decay


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 8), torch.randn(4, 8))


def remove_identity_arithmetic(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.mul.Tensor):
        if n.args[1] == 1 and n.args[0].meta["val"].dtype == n.meta["val"].dtype:
            n.replace_all_uses_with(n.args[0])
    return done(gm)


PASSES = [fuse_silu, remove_identity_arithmetic, div_to_mul, sub_to_add]
EXPECT = {"guilty": "remove_identity_arithmetic", "kind": "aliasing", "op": "output", "needs": None}

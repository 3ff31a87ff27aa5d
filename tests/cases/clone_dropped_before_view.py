"""Every clone is taken for a no-op, also the one that made a transposed tensor viewable.

After: pytorch/TensorRT#2036
"""

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn import functional as F

from tests.rewrites import aten, calls, div_to_mul, done, fuse_silu, sub_to_add


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(8, 8), nn.Linear(40, 3)

    def forward(self, x):
        h = F.silu(self.fc(x)) / 2.0
        heads = h.view(2, 5, 2, 4).transpose(1, 2).contiguous()
        return torch.tanh(self.head(heads.view(2, 40)) - 0.5)


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 5, 8),)


def remove_clones(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.clone.default):
        n.replace_all_uses_with(n.args[0])
    return done(gm)


PASSES = [fuse_silu, div_to_mul, remove_clones, sub_to_add]
EXPECT = {"guilty": "remove_clones", "kind": "crash", "op": "aten.view", "needs": None}

"""A clone that converts to channels_last is removed, so the model returns an NCHW tensor.

After: pytorch/executorch#12645
"""

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn import functional as F

from tests.rewrites import aten, calls, div_to_mul, done, fuse_silu, square_to_mul


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        h = F.silu(self.conv(x / 2.0))
        image = torch.tanh(h.contiguous(memory_format=torch.channels_last))
        return image, ((image - 0.5) ** 2).mean()


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 3, 8, 8),)


def elide_copies(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.clone.default):
        if all(torch.Tag.pointwise in getattr(u.target, "tags", ()) for u in n.users):
            n.replace_all_uses_with(n.args[0])
    return done(gm)


PASSES = [div_to_mul, elide_copies, fuse_silu, square_to_mul]
EXPECT = {"guilty": "elide_copies", "kind": "layout", "op": "aten.tanh", "needs": None}

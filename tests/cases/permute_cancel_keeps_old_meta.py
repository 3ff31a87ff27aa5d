"""Two permutes around a relu cancel correctly, but the relu's meta keeps the permuted shape.

After: pytorch/executorch#1110
"""

import torch
from torch import nn
from torch.fx import GraphModule

from tests.rewrites import aten, calls, div_to_mul, done, square_to_mul


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        h = self.conv(x / 2.0).permute(0, 2, 3, 1)
        h = h.relu().permute(0, 3, 1, 2)
        return torch.softmax((h**2).mean((2, 3)), -1)


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 3, 8, 7),)


def cancel_permute_pairs(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.relu.default):
        enter, (leave, *others) = n.args[0], n.users
        if not others and enter.target is leave.target is aten.permute.default:
            if [enter.args[1][d] for d in leave.args[1]] == sorted(enter.args[1]):
                n.update_arg(0, enter.args[0])
                leave.replace_all_uses_with(n)
    return done(gm)


PASSES = [div_to_mul, cancel_permute_pairs, square_to_mul]
EXPECT = {"guilty": "cancel_permute_pairs", "kind": "stale_meta", "op": "aten.relu", "needs": None}

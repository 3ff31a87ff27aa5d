"""Convolutions are switched to channels_last while a later as_strided keeps its NCHW strides.

After: pytorch/pytorch#105111
"""

import torch
from torch import nn
from torch.fx import GraphModule

from tests.rewrites import aten, calls, done, emit, square_to_mul, sub_to_add


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4, 3)

    def forward(self, x):
        h = torch.tanh(self.conv((x - 0.5) / 2.0))
        every_other = h.as_strided((2, 4, 3, 3), (144, 36, 12, 2))
        return self.head((every_other**2).mean((2, 3)))


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 3, 8, 8),)


def optimize_conv_layout(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.convolution.default):
        n.update_arg(0, emit(n, aten.clone.default, n.args[0], memory_format=torch.channels_last))
    return done(gm)


PASSES = [sub_to_add, square_to_mul, optimize_conv_layout]
EXPECT = {
    "guilty": "optimize_conv_layout",
    "kind": "values",
    "op": "aten.as_strided",
    "needs": None,
}

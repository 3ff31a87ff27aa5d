"""elu becomes where(x > 0, x, expm1(x)). The forward pass discards the overflow; the backward pass
multiplies it by zero and gets NaN.

After: tinygrad/tinygrad#17852
"""

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn import functional as F

from tests.rewrites import aten, calls, div_to_mul, done, emit, permute_to_t


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        h = F.elu(self.fc(x) * 128.0)
        return self.head(torch.tanh(h / 64.0))


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 8),)


def decompose_elu(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.elu.default):
        src = n.args[0]
        positive, tail = emit(n, aten.gt.Scalar, src, 0), emit(n, aten.expm1.default, src)
        n.target, n.args = aten.where.self, (positive, src, tail)
    return done(gm)


PASSES = [decompose_elu, div_to_mul, permute_to_t]
EXPECT = {
    "guilty": "decompose_elu",
    "kind": "gradient",
    "op": "aten.expm1.default",
    "needs": "backward",
}

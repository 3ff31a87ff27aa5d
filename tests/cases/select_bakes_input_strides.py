"""select becomes as_strided with the traced strides and offset, so an input laid out differently
(transposed, or a slice of a larger tensor) is misread.

After: pytorch/pytorch#93562
"""

import torch
from torch import nn
from torch.fx import GraphModule

from tests.rewrites import aten, calls, div_to_mul, done, neg_to_mul, square_to_mul


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        weight = torch.sigmoid(-(x**2).mean(1))
        h = x[:, 2] * weight
        return torch.tanh(self.fc(h) / 2.0)


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(3, 5, 4),)


def lower_select(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.select.int):
        out = n.meta["val"]
        n.target = aten.as_strided.default
        n.args = (n.args[0], list(out.shape), list(out.stride()), out.storage_offset())
    return done(gm)


PASSES = [neg_to_mul, lower_select, square_to_mul, div_to_mul]
EXPECT = {
    "guilty": "lower_select",
    "kind": "values",
    "op": "aten.as_strided",
    "needs": "other_inputs",
}

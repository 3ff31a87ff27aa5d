"""The where() that zeroes fully masked attention rows is removed. The example mask has no such row;
a mask that has one gives NaN.

After: iree-org/iree#24175
"""

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn import functional as F

from tests.rewrites import aten, calls, div_to_mul, done, normalize_softmax_dim, sub_to_add


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 3)

    def forward(self, x, keep):
        q = torch.tanh(x) / 2.0
        h = F.scaled_dot_product_attention(q, q, x, attn_mask=keep)
        return self.head(h + x) - 0.5


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 1, 5, 8), torch.ones(5, 5, dtype=torch.bool).tril())


def simplify_attention(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.where.self):
        if n.args[2].target is aten._softmax.default:
            n.replace_all_uses_with(n.args[2])
    return done(gm)


PASSES = [div_to_mul, normalize_softmax_dim, simplify_attention, sub_to_add]
EXPECT = {
    "guilty": "simplify_attention",
    "kind": "nonfinite",
    "op": "aten.expand.default",
    "needs": "other_inputs",
}

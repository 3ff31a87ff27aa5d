"""index_put goes in place whenever its operand is not itself a placeholder; here the operand is a
view of one, so the caller's tensor is overwritten.

After: pytorch/pytorch#112801
"""

import torch
from torch import nn
from torch.fx import GraphModule

from tests.rewrites import aten, calls, div_to_mul, done, neg_to_mul, square_to_mul


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 3)
        self.register_buffer("slots", torch.tensor([1, 3]))

    def forward(self, x, cache):
        rows = torch.tanh(-x) / 2.0
        table = cache.squeeze(0).index_put((self.slots,), rows)
        return self.head(table**2)


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 8), torch.randn(1, 5, 8))


def reinplace_updates(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.index_put.default):
        if n.args[0].op == "call_function" and len(n.args[0].users) == 1:
            n.target = aten.index_put_.default
    return done(gm)


PASSES = [neg_to_mul, div_to_mul, square_to_mul, reinplace_updates]
EXPECT = {"guilty": "reinplace_updates", "kind": "mutation", "op": "aten.index_put_", "needs": None}

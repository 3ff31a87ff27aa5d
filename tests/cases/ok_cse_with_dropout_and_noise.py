"""No mistake: the model stays random in eval mode, and CSE leaves every draw alone.

Constructed.
"""

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn import functional as F

from tests.rewrites import div_to_mul, done, square_to_mul


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        h = self.fc(x)
        a, b = F.dropout(h.tanh(), 0.3, training=True), F.dropout(h.tanh(), 0.3, training=True)
        noise = torch.rand_like(h) - torch.rand_like(h)
        return self.head((a + b) ** 2 + noise / 3.0)


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 8),)


def deduplicate_nodes(gm: GraphModule) -> GraphModule:
    seen = {}
    for n in list(gm.graph.nodes):
        if n.op == "call_function" and not n.is_impure():
            first = seen.setdefault((n.target, repr(n.args), repr(n.kwargs)), n)
            if first is not n:
                n.replace_all_uses_with(first)
                gm.graph.erase_node(n)
    return done(gm)


PASSES = [square_to_mul, deduplicate_nodes, div_to_mul]
EXPECT = {"guilty": None, "kind": None, "op": None, "needs": None}

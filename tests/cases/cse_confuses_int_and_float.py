"""CSE keys on Python equality, where 1 == 1.0, so an integer add replaces a promoting float add.

After: pytorch/pytorch#192597
"""

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn import functional as F

from tests.rewrites import done, fuse_silu, normalize_softmax_dim


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x, counts):
        h = F.silu(self.fc(x)) * (counts + 1)
        offsets = (counts + 1.0).cumsum(-1)
        return torch.softmax(h, -1), offsets.flip(-1) * 2


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 8), torch.randint(0, 5, (4, 8)))


def share_subexpressions(gm: GraphModule) -> GraphModule:
    seen = {}
    for n in list(gm.graph.nodes):
        if n.op == "call_function" and not n.is_impure():
            first = seen.setdefault((n.target, n.args, n.kwargs), n)
            if first is not n:
                n.replace_all_uses_with(first)
                gm.graph.erase_node(n)
    return done(gm)


PASSES = [fuse_silu, share_subexpressions, normalize_softmax_dim]
EXPECT = {"guilty": "share_subexpressions", "kind": "dtype", "op": "aten.cumsum", "needs": None}

"""mean becomes sum / count with the count read from the example, though that dim is dynamic.

Constructed.
"""

import torch
from torch import nn
from torch.fx import GraphModule

from tests.rewrites import aten, calls, done, emit, normalize_softmax_dim, square_to_mul

DYNAMIC_SHAPES = ({1: torch.export.Dim("length", min=2, max=64)},)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        h = torch.tanh(self.fc(x)) ** 2
        return torch.softmax(self.head(h.mean(1) - 0.5), -1)


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 6, 8),)


def decompose_mean(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.mean.dim):
        size = n.args[0].meta["val"].shape[n.args[1][0]]
        count = size if isinstance(size, int) else size.node.hint
        n.target, n.args = aten.div.Tensor, (emit(n, aten.sum.dim_IntList, *n.args), count)
    return done(gm)


PASSES = [decompose_mean, square_to_mul, normalize_softmax_dim]
EXPECT = {"guilty": "decompose_mean", "kind": "values", "op": "aten.div", "needs": "other_inputs"}

"""Scalar adds are moved to the Scalar overload without their alpha; the only add that has one sits
in the cond branch that the example takes.

After: pytorch/pytorch#189547
"""

import torch
from torch import nn
from torch.fx import GraphModule

from tests.rewrites import aten, calls, div_to_mul, done, neg_to_mul, normalize_softmax_dim


class Model(nn.Module):
    def forward(self, x):
        h = torch.tanh(x / 2.0) + 0.25
        h = torch.cond(
            h.mean() > 0,
            lambda t: torch.add(t.sin(), 0.5, alpha=3).exp(),
            lambda t: t.cos() + 1.0,
            (h,),
        )
        return torch.softmax(-h, -1)


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 8) + 1,)


def use_scalar_overloads(gm: GraphModule) -> GraphModule:
    for sub in [m for m in gm.modules() if isinstance(m, GraphModule)]:
        for n in calls(sub, aten.add.Tensor):
            if isinstance(n.args[1], float):
                n.target, n.kwargs = aten.add.Scalar, {}
        done(sub)
    return gm


PASSES = [div_to_mul, neg_to_mul, use_scalar_overloads, normalize_softmax_dim]
EXPECT = {
    "guilty": "use_scalar_overloads",
    "kind": "values",
    "op": "aten.add.Scalar",
    "needs": None,
}

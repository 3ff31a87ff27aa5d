"""Sums are unrolled one dim at a time; an empty dim list means all dims but yields no sum at all.

After: apache/tvm#18583
"""

import torch
from torch import nn
from torch.fx import GraphModule

from tests.rewrites import aten, calls, div_to_mul, done, emit, sub_to_add


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        error = (torch.tanh(self.fc(x)) - 0.5) ** 2
        total = error.sum((1, 2)).sum()
        return torch.log1p(total.sqrt()) / 2.0


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 3, 8),)


def unroll_reductions(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.sum.dim_IntList):
        out, dims, *keepdim = n.args
        for dim in sorted((d % out.meta["val"].dim() for d in dims), reverse=True):
            out = emit(n, aten.sum.dim_IntList, out, [dim], *keepdim)
        n.replace_all_uses_with(out)
    return done(gm)


PASSES = [sub_to_add, unroll_reductions, div_to_mul]
EXPECT = {"guilty": "unroll_reductions", "kind": "shape", "op": "aten.sqrt", "needs": None}

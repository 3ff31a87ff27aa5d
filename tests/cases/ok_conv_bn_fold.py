"""No mistake: a correct conv-bn fold. Rounding moves and the conv node takes on the bn's value.

Constructed.
"""

import torch
from torch import nn
from torch.fx import GraphModule

from tests.rewrites import aten, calls, done, emit, neg_to_mul, normalize_softmax_dim


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)
        self.bn.running_mean.normal_()
        self.bn.running_var.uniform_(0.3, 3.0)

    def forward(self, x):
        h = self.bn(self.conv(torch.tanh(-x)))
        return h, torch.softmax(h.relu().mean((2, 3)), -1)


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(2, 3, 8, 8),)


def fold_batch_norm(gm: GraphModule) -> GraphModule:
    for bn in calls(gm, aten._native_batch_norm_legit_no_training.default):
        conv, gamma, beta, mean, var, _, eps = bn.args
        std = emit(conv, aten.sqrt.default, emit(conv, aten.add.Tensor, var, eps))
        scale = emit(conv, aten.div.Tensor, gamma, std)
        column = emit(conv, aten.view.default, scale, [-1, 1, 1, 1])
        centred = emit(conv, aten.sub.Tensor, conv.args[2], mean)
        conv.update_arg(1, emit(conv, aten.mul.Tensor, conv.args[1], column))
        conv.update_arg(2, emit(conv, aten.addcmul.default, beta, centred, scale))
        next(iter(bn.users)).replace_all_uses_with(conv)
    return done(gm)


PASSES = [neg_to_mul, fold_batch_norm, normalize_softmax_dim]
EXPECT = {"guilty": None, "kind": None, "op": None, "needs": None}

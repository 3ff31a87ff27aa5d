"""log_softmax becomes log(softmax(x)); sharp logits underflow to 0 and give -inf.

After: tenstorrent/pytorch2.0_ttnn#1341
"""

import torch
from torch import nn
from torch.fx import GraphModule
from torch.nn import functional as F

from tests.rewrites import aten, calls, done, emit, fuse_silu, neg_to_mul


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        logits = self.head(F.silu(self.fc(x))) / 0.002
        return -F.log_softmax(logits, -1).mean(-1)


def build() -> tuple[torch.nn.Module, tuple]:
    torch.manual_seed(0)
    return Model().eval(), (torch.randn(4, 8),)


def decompose_log_softmax(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten._log_softmax.default):
        n.target, n.args = aten.log.default, (emit(n, aten._softmax.default, *n.args),)
    return done(gm)


PASSES = [fuse_silu, decompose_log_softmax, neg_to_mul]
EXPECT = {"guilty": "decompose_log_softmax", "kind": "nonfinite", "op": "aten.log.", "needs": None}

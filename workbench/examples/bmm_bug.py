"""A pass that raises on the first input of a kind that its author never tried.

After pytorch/TensorRT#1708.
"""

from typing import Any

import torch
from torch.fx import GraphModule

aten = torch.ops.aten


def _behind_expand(node: Any) -> Any:
    """Walk up view(clone(expand(x))) to x. The clone is there only if the view needs it."""
    while node.target in (aten.view.default, aten.clone.default):
        node = node.args[0]
    return node.args[0] if node.target is aten.expand.default else None


def compose_bmm(gm: GraphModule) -> None:
    """Faulty: it has an operator for products of rank 3, and attention multiplies at rank 4."""
    for bmm in gm.graph.find_nodes(op="call_function", target=aten.bmm.default):
        left, right = map(_behind_expand, bmm.args)
        if left is None or right is None:
            continue
        ranks = left.meta["val"].dim(), right.meta["val"].dim()
        if ranks == (3, 3):
            product = aten.bmm.default
        elif ranks == (3, 2):
            product = aten.matmul.default
        [view] = bmm.users
        view.target, view.args = product, (left, right)
    gm.graph.eliminate_dead_code()
    gm.recompile()

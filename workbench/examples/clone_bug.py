"""A short pipeline with one faulty pass, and that pass done right."""

from typing import Any

import torch
from torch.fx import GraphModule

aten = torch.ops.aten


def _calls(gm: GraphModule, op: Any) -> list[Any]:
    return gm.graph.find_nodes(op="call_function", target=op)


def split_addmm(gm: GraphModule) -> None:
    """addmm(bias, x, w) -> mm(x, w) + bias. Correct, though it may round differently."""
    for node in _calls(gm, aten.addmm.default):
        if not node.kwargs:
            bias, *factors = node.args
            with gm.graph.inserting_before(node):
                product = gm.graph.call_function(aten.mm.default, tuple(factors))
            product.meta["val"] = node.meta["val"]
            node.target, node.args = aten.add.Tensor, (product, bias)


def remove_clones(gm: GraphModule) -> None:
    """Faulty: a clone keeps the values, but it may also be what makes a tensor contiguous."""
    for node in _calls(gm, aten.clone.default):
        node.replace_all_uses_with(node.args[0])
        gm.graph.erase_node(node)


def remove_contiguous_clones(gm: GraphModule) -> None:
    """Remove only clones that leave the strides as they are.

    Enough for a graph that writes to nothing and returns no clone.
    """
    for node in _calls(gm, aten.clone.default):
        if node.args[0].meta["val"].stride() == node.meta["val"].stride():
            node.replace_all_uses_with(node.args[0])
            gm.graph.erase_node(node)


def fold_views(gm: GraphModule) -> None:
    """view(view(x)) -> view(x). Correct, but it moves an earlier crash to an innocent node."""
    for node in _calls(gm, aten.view.default):
        if node.args[0].target is aten.view.default:
            node.update_arg(0, node.args[0].args[0])
    gm.graph.eliminate_dead_code()


PIPELINE = (split_addmm, remove_clones, fold_views)

"""view(x, shape), _unsafe_view(x, shape), _reshape_alias(x, shape, _)  ->  reshape(x, shape)"""

from torch.fx import GraphModule, Node

from workbench.passes.support.editing import finish, rewrite
from workbench.passes.support.meta import CannotInfer, infer, require_meta, tensor_of
from workbench.passes.support.operators import arguments, aten, calls, first_input, graphs
from workbench.passes.support.relayout import strides_are_certain
from workbench.passes.support.strides import can_view, same_strides

_VIEWS = aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default


def view_to_reshape(gm: GraphModule) -> GraphModule:
    """Where a view is possible, `reshape` gives the same one. Where it is not, `reshape` copies."""
    require_meta(gm)
    for graph in graphs(gm):
        for node in calls(graph, *_VIEWS):
            if tensor_of(node) is not None and _takes_natural_strides(node):
                rewrite(node, aten.reshape.default, first_input(node), arguments(node)["size"])
    return finish(gm)


def _takes_natural_strides(node: Node) -> bool:
    """Whether the strides are those of a view. `_reshape_alias` may be given any."""
    if node.target is not aten._reshape_alias.default:
        return True
    source = tensor_of(first_input(node))
    if source is None or not can_view(source, node.meta["val"].shape):
        return False
    if not strides_are_certain(first_input(node)):  # On other strides, it reads other elements.
        return False
    try:
        view = infer(aten.view.default, (first_input(node), arguments(node)["size"]), {})
    except CannotInfer:
        return False
    return same_strides(view, node.meta["val"])

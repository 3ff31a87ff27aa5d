"""clone(x, channels_last)  ->  x, where x is channels-last already"""

from torch.fx import GraphModule, Node

from workbench.passes.support.copies import bypass, separates_memory
from workbench.passes.support.editing import finish
from workbench.passes.support.effects import Memory
from workbench.passes.support.meta import require_meta, tensor_of
from workbench.passes.support.operators import arguments, first_input, graphs, operator_of
from workbench.passes.support.relayout import Relayout, sets_layout

# By name, so that ExecuTorch need not be installed.
_COPIES = frozenset(
    [
        "aten::clone",
        "aten::_to_copy",
        "dim_order_ops::_clone_dim_order",
        "dim_order_ops::_to_dim_order_copy",
    ]
)


def remove_noop_dim_order_clones(gm: GraphModule) -> GraphModule:
    """Remove the clones that leave every element where it is, unless a write or alias needs them.

    Inputs are taken to have the dim order of the example, which ExecuTorch's runtime enforces.
    """
    require_meta(gm)
    for graph in graphs(gm):
        memory = Memory(graph)
        for clone in [node for node in graph.nodes if _only_copies(node)]:
            if separates_memory(clone, memory):
                continue
            relayout = Relayout(memory, exact_outputs=graph is not gm.graph)
            source = first_input(clone).meta["val"]
            possible = relayout.follow({clone: source}, doubtful=sets_layout(clone))
            if possible and not relayout.moves_elements():
                bypass(clone, relayout)
    return finish(gm)


def _only_copies(node: Node) -> bool:
    op = operator_of(node)
    if op is None or op.name() not in _COPIES or arguments(node).get("pin_memory"):
        return False
    source, result = tensor_of(first_input(node)), tensor_of(node)
    if source is None or result is None:
        return False
    return (source.dtype, source.device) == (result.dtype, result.device)

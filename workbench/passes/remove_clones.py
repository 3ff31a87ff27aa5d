"""relu(clone(x))  ->  relu(x)"""

from torch.fx import GraphModule, Node

from workbench.passes.support.copies import bypass, separates_memory
from workbench.passes.support.editing import finish
from workbench.passes.support.effects import Memory
from workbench.passes.support.meta import require_meta, tensor_of
from workbench.passes.support.operators import aten, aten_name, first_input, graphs, operator_of
from workbench.passes.support.relayout import (
    STRICT_VIEWS,
    Relayout,
    sets_layout,
    strides_are_certain,
)


def remove_clones(gm: GraphModule) -> GraphModule:
    """Remove the clones that no view, stride, alias or write depends on.

    A clone that changes strides goes too, if every reader copes and the outputs keep theirs.
    """
    require_meta(gm)
    for graph in graphs(gm):
        memory = Memory(graph)
        for clone in [node for node in graph.nodes if operator_of(node) is aten.clone.default]:
            source = tensor_of(first_input(clone))
            if source is None or tensor_of(clone) is None or separates_memory(clone, memory):
                continue
            if _closes_gaps_for_a_view(clone, memory):
                continue
            explicit = sets_layout(clone)
            unknown = explicit and not strides_are_certain(first_input(clone))
            relayout = Relayout(memory, exact_outputs=graph is not gm.graph)
            if relayout.follow({clone: source}, doubtful=explicit, unknown=unknown):
                bypass(clone, relayout)
    return finish(gm)


def _closes_gaps_for_a_view(clone: Node, memory: Memory) -> bool:
    """Whether a view reads a clone of an input. Export does not guard the input's strides."""
    return memory.is_input(first_input(clone)) and any(
        aten_name(alias) in STRICT_VIEWS for alias in memory.aliases(clone)
    )

"""x * exp(self.w)  ->  x * self.folded_exp"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from workbench.passes.support.editing import (
    dropping_unread_attributes,
    erase_unused,
    finish,
    insert_attribute,
    replace,
    set_values,
)
from workbench.passes.support.effects import Memory, is_pure, is_uninitialised
from workbench.passes.support.meta import fake_beside, is_plain, is_static, require_meta, tensor_of
from workbench.passes.support.operators import attribute, is_metadata_check, operator_of
from workbench.passes.support.relayout import Relayout
from workbench.passes.support.strides import may_overlap


def fold_constants(gm: GraphModule, *, max_growth: int = 2**20) -> GraphModule:
    """Compute now what depends on no input, and keep the results as buffers.

    This freezes the weights that it reads. A result may be at most `max_growth` bytes larger than
    the largest attribute that it comes from. The bodies of control flow are left as they are.
    """
    if max_growth < 0:
        raise ValueError(f"max_growth is {max_growth}; give a number of bytes, 0 or more")
    require_meta(gm)
    memory = Memory(gm.graph)
    frozen = {node for node in gm.graph.find_nodes(op="get_attr") if _is_frozen(node, memory)}
    while True:
        sizes = _constants(gm.graph, frozen, memory)
        folded, still_read = _frontier(sizes, memory, max_growth)
        # A parameter that is half folded would go on training, with a wrong gradient.
        trained = {id(attribute(n)) for n in still_read if attribute(n).requires_grad}
        if not trained:
            break
        frozen = {node for node in frozen if id(attribute(node)) not in trained}

    values = _evaluate(sizes, folded)
    with dropping_unread_attributes(gm):
        for node in folded:
            if is_plain(values.get(node)) and values[node].dtype == node.meta["val"].dtype:
                _store(node, values[node].detach(), memory)
        for check in [node for node in values if is_metadata_check(node) and not node._erased]:
            sources = check.all_input_nodes
            gm.graph.erase_node(check)
            erase_unused(*sources)
        erase_unused(*(node for node in sizes if node.target is operator.getitem))
    return finish(gm)


def _store(node: Node, value: Tensor, memory: Memory) -> None:
    """A view is copied out if its readers allow, so that it can be saved without its base."""
    fake = node.meta["val"]
    if not value.is_contiguous() or value.nbytes != value.untyped_storage().nbytes():
        compact = value.clone(memory_format=torch.contiguous_format)
        relayout = Relayout(memory)
        if relayout.follow({node: fake_beside(compact, node)}):
            set_values(relayout.values, but=[node])
            value, fake = compact, relayout.values[node]
    replace(node, insert_attribute(node, f"folded_{node.name}", value, fake))


def _is_frozen(node: Node, memory: Memory) -> bool:
    return is_plain(attribute(node)) and not memory.is_written(node)


def _constants(graph: Graph, frozen: set[Node], memory: Memory) -> dict[Node, int]:
    """The nodes that depend on no input, each with the bytes of its largest attribute."""
    sizes: dict[Node, int] = {}
    for node in graph.nodes:
        if node in frozen:
            sizes[node] = attribute(node).nbytes
        elif all(source in sizes for source in node.all_input_nodes) and _can_run_now(node, memory):
            sizes[node] = max((sizes[source] for source in node.all_input_nodes), default=0)
    return sizes


def _can_run_now(node: Node, memory: Memory) -> bool:
    if not operator_of(node) and node.target is not operator.getitem:
        return False
    if is_metadata_check(node):
        return True
    if not is_pure(node) or is_uninitialised(node) or node.meta.get("unbacked_bindings"):
        return False
    return isinstance(node.meta.get("val"), (Tensor, list, tuple)) and not memory.is_written(node)


def _frontier(
    sizes: dict[Node, int], memory: Memory, max_growth: int
) -> tuple[list[Node], list[Node]]:
    """The nodes to store, and the attributes that the graph goes on reading."""
    folded, still_read = [], []
    staying: set[Node] = set()
    for node in reversed(sizes):
        if all(user in sizes and user not in staying for user in node.users):
            continue
        if node.op == "get_attr":
            still_read.append(node)
        elif _can_store(node, sizes[node] + max_growth, memory):
            folded.append(node)
        else:
            staying.add(node)
    return folded[::-1], still_read


def _can_store(node: Node, limit: int, memory: Memory) -> bool:
    value = tensor_of(node)
    if value is None or not is_static(value) or may_overlap(value):
        return False
    # A caller that writes to an output must not change what the next call returns.
    return value.numel() * value.element_size() <= limit and not memory.is_returned(node)


def _evaluate(constants: dict[Node, int], wanted: list[Node]) -> dict[Node, Any]:
    """A node that raises gets no value, and stays to raise when the graph runs."""
    values: dict[Node, Any] = {}
    needed = set(wanted)
    for node in reversed(constants):
        if node in needed:
            needed.update(node.all_input_nodes)
    needed.update(
        n for n in constants if is_metadata_check(n) and needed.issuperset(n.all_input_nodes)
    )
    for node in constants:
        if node not in needed or not all(source in values for source in node.all_input_nodes):
            continue
        if node.op == "get_attr":
            values[node] = attribute(node)
            continue
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        try:
            with torch.no_grad():
                values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        except (RuntimeError, IndexError, ValueError):
            continue
    return values

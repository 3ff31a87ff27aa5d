"""Edits that keep `meta` true and leave nothing behind."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from workbench.passes.support.effects import is_pure
from workbench.passes.support.meta import infer, set_value
from workbench.passes.support.operators import graphs

_ORIGIN = ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom", "tensor_meta")


def _adopt(node: Node, origin: Node, value: Any) -> Node:
    for key in _ORIGIN:
        if key in origin.meta:
            item = origin.meta[key]
            node.meta[key] = dict(item) if type(item) is dict else item
    set_value(node, value)
    return node


def insert(before: Node, op: OpOverload, *args: Any, **kwargs: Any) -> Node:
    """Add a call, with its metadata worked out and the source line of the node that it precedes."""
    return insert_known(before, infer(op, args, kwargs), op, *args, **kwargs)


def insert_known(before: Node, value: Any, op: OpOverload, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        name = getattr(op, "overloadpacket", op).__name__
        node = before.graph.create_node("call_function", op, args, kwargs, name)
    return _adopt(node, before, value)


def insert_attribute(before: Node, name: str, tensor: Tensor, value: Tensor) -> Node:
    """Store a tensor on the module, under a free name like `name`, and add a node that reads it."""
    module = before.graph.owning_module
    assert module is not None
    while hasattr(module, name):
        name += "_"
    if isinstance(tensor, nn.Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)
    with before.graph.inserting_before(before):
        return _adopt(before.graph.get_attr(name), before, value)


def set_values(values: Mapping[Node, Any], but: Iterable[Node] = ()) -> None:
    for node in values.keys() - set(but):
        set_value(node, values[node])


def replace(old: Node, new: Node) -> None:
    """Hand a node's readers to another, and erase it with whatever only it needed."""
    old.replace_all_uses_with(new)
    sources = old.all_input_nodes
    old.graph.erase_node(old)
    erase_unused(*sources)


def rewrite(old: Node, op: OpOverload, *args: Any, **kwargs: Any) -> Node:
    """Replace a node with a call whose result is known to have the same shape and strides."""
    new = insert_known(old, old.meta["val"], op, *args, **kwargs)
    replace(old, new)
    return new


def erase_unused(*nodes: Node) -> None:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if not node.users and not node._erased and (node.op == "get_attr" or is_pure(node)):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


@contextlib.contextmanager
def dropping_unread_attributes(gm: GraphModule) -> Iterator[None]:
    """Delete the attributes that the graph reads before the block and no longer does after it."""

    def targets(op: str) -> set[str]:
        return {str(node.target) for node in gm.graph.find_nodes(op=op, sort=False)}

    before = targets("get_attr")
    yield
    read = targets("get_attr") | {str(n.target) for n in gm.graph.nodes if n.op == "call_module"}
    for path in before - read:
        if not any(path.startswith(f"{other}.") for other in read):
            owner, _, name = path.rpartition(".")
            with contextlib.suppress(AttributeError):  # Two paths can lead to one attribute.
                delattr(gm.get_submodule(owner), name)


def finish(gm: GraphModule) -> GraphModule:
    for graph in graphs(gm):
        module = graph.owning_module
        assert isinstance(module, GraphModule)
        module.recompile()
    return gm

"""What a node does besides computing a value, and which nodes share memory.

Schemas are believed, except for the ATen operators known to do more than theirs say. A call with
no schema may do anything to its arguments.
"""

import functools
import operator
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node

from workbench import operator_facts
from workbench.passes.support.meta import is_number
from workbench.passes.support.operators import (
    arguments,
    attribute,
    bodies,
    has_tag,
    is_metadata_check,
    nodes_in,
    operator_of,
)

_ARITHMETIC = ("_operator", "math", "builtins")

_UNDECLARED_VIEWS = frozenset(
    ["_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift", "dequantize"]
)

# An operator that is written in terms of others may return its input, whatever its schema says,
# as dropout, type_as and einsum do. These never do.
_FRESH_COMPOSITES = frozenset(
    """
    linear matmul conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    batch_norm layer_norm group_norm instance_norm rms_norm softmax log_softmax
    scaled_dot_product_attention max_pool1d max_pool2d max_pool3d avg_pool1d adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_avg_pool3d upsample_nearest2d upsample_bilinear2d where pad
    sym_size sym_numel sym_stride item _assert_tensor_metadata
    """.split()  # noqa: SIM905
)

_INPUTS = "inputs"  # A caller may pass one tensor twice, so all inputs count as one storage.


def _is_arithmetic(node: Node) -> bool:
    """Python arithmetic on sizes."""
    return (
        node.op == "call_function"
        and (
            getattr(node.target, "__module__", None) in _ARITHMETIC
            or getattr(node.target, "__name__", "").startswith("sym_")
        )
        and all(map(is_number, (node, *node.all_input_nodes)))
    )


def _is_opaque(node: Node) -> bool:
    if node.op == "call_module":
        return node.target != "_guards_fn"  # Export's check of the input shapes.
    return node.op in ("call_function", "call_method") and not (
        operator_of(node) or node.target is operator.getitem or bodies(node) or _is_arithmetic(node)
    )


@functools.cache
def _annotated(op: OpOverload) -> tuple[str, ...]:
    """The arguments that the result may alias."""
    return tuple(a.name for a in op._schema.arguments if a.alias_info)


@functools.cache
def _may_return_any_input(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or name in _FRESH_COMPOSITES:
        return False
    if name in _UNDECLARED_VIEWS or name in ("set_", "conj_physical"):
        return True
    composite = torch._C._dispatch_has_kernel_for_dispatch_key(
        op.name(), "CompositeImplicitAutograd"
    )
    return composite and not _annotated(op) and torch.Tag.pointwise not in op.tags


def _tensor_inputs(node: Node) -> list[Node]:
    return [n for n in node.all_input_nodes if not is_number(n)]


def written_inputs(node: Node) -> list[Node]:
    if op := operator_of(node):
        names, undeclared = operator_facts.declared_writes(op), operator_facts.undeclared_writes(op)
        if undeclared and operator_facts.updates_statistics(op, arguments(node)):
            names += undeclared
        return nodes_in([arguments(node)[name] for name in names])
    if _is_opaque(node) or any(Memory(body.graph).writes_outside() for body in bodies(node)):
        return _tensor_inputs(node)
    return []


def aliased_inputs(node: Node) -> list[Node]:
    """The inputs whose memory the result may share."""
    if op := operator_of(node):
        if _may_return_any_input(op):
            return _tensor_inputs(node)
        return nodes_in([arguments(node)[name] for name in _annotated(op)])
    if node.target is operator.getitem or _is_opaque(node):
        return _tensor_inputs(node)
    if any(Memory(body.graph).returns_outside() for body in bodies(node)):
        return _tensor_inputs(node)
    # A loop that runs no step returns what it was given.
    return _tensor_inputs(node) if getattr(node.target, "__name__", "") == "while_loop" else []


def is_random(node: Node) -> bool:
    op = operator_of(node)
    return op is not None and operator_facts.draws(op, arguments(node))


def is_pure(node: Node) -> bool:
    """Whether a call only gives a result, and the same one whenever its arguments are the same.

    A custom operator is not, since no schema tells whether it draws random numbers or logs.
    """
    if op := operator_of(node):
        return (
            op.namespace in ("aten", "prims", "dim_order_ops")
            and bool(op._schema.returns)
            and not op.overloadpacket.__name__.startswith("_functional_")  # Assertions.
            and not is_random(node)
            and not written_inputs(node)
        )
    if inner := bodies(node):
        steps = [n for body in inner for n in body.graph.nodes if n.op.startswith("call_")]
        return all(is_pure(n) or is_metadata_check(n) for n in steps)
    return node.target is operator.getitem or _is_arithmetic(node)


def is_uninitialised(node: Node) -> bool:
    op = operator_of(node)
    return op is not None and operator_facts.may_be_uninitialised(op)


def storage_key(tensor: Tensor) -> Hashable:
    if tensor.layout != torch.strided:
        return "attribute", id(tensor)
    return "attribute", tensor.untyped_storage()._cdata


class Memory:
    """An alias analysis: which nodes may share storage, and who writes to it or gets to see it.

    The answers follow later edits of the graph, as long as those add no write.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._writers = [node for node in graph.nodes if _is_opaque(node) or written_inputs(node)]

    def storages(self, *nodes: Node) -> set[Hashable]:
        """A key for each storage that the nodes' results may lie in."""
        found: set[Hashable] = set()
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if node in found:
                continue
            found.add(node)
            if node.op == "placeholder" or _is_opaque(node):
                found.add(_INPUTS)
            elif node.op == "get_attr" and isinstance(value := attribute(node), Tensor):
                found.add(storage_key(value))
            pending += aliased_inputs(node)
        return found

    def _written_by(self, writer: Node) -> set[Hashable]:
        found = self.storages(*written_inputs(writer))
        if writer.op == "call_module":
            found.update(map(storage_key, attribute(writer).buffers()))
        return found

    def writers(self, node: Node, after: Node | None = None) -> Iterator[Node]:
        """The nodes that may write to a node's storage."""
        candidates = [w for w in self._writers if not w._erased and (after is None or w > after)]
        storages = self.storages(node) if candidates else set()
        return (writer for writer in candidates if storages & self._written_by(writer))

    def is_written(self, node: Node, after: Node | None = None) -> bool:
        return any(self.writers(node, after))

    def is_reshaped_in_place(self, node: Node) -> bool:
        """Whether an operator like `t_` may change the very tensor, which a view would escape."""
        return any(
            has_tag(writer, torch.Tag.inplace_view) or not operator_of(writer)
            for writer in self.writers(node)
        )

    def is_input(self, node: Node) -> bool:
        return _INPUTS in self.storages(node)

    def is_outside(self, node: Node) -> bool:
        """Whether the storage may be that of an input or attribute, and so outlive the call."""
        return _is_outside(self.storages(node))

    def outputs_sharing(self, node: Node) -> int:
        storages = self.storages(node)
        return sum(bool(storages & self.storages(output)) for output in self._outputs())

    def is_returned(self, node: Node) -> bool:
        """Whether the node, or a view of it, is an output."""
        return node in self.storages(*self._outputs())

    def aliases(self, node: Node) -> list[Node]:
        """The calls whose results may share the node's storage, in execution order."""
        found = {key for key in self.storages(node) if isinstance(key, Node)}
        pending = list(found)
        while pending:
            source = pending.pop()
            views = [u for u in source.users if u not in found and source in aliased_inputs(u)]
            found.update(views)
            pending += views
        return sorted(found)

    def writes_outside(self) -> bool:
        return any(_is_outside(self._written_by(writer)) for writer in self._writers)

    def returns_outside(self) -> bool:
        return _is_outside(self.storages(*self._outputs()))

    def _outputs(self) -> list[Node]:
        return nodes_in(self._graph.output_node().args)


def _is_outside(storages: set[Hashable]) -> bool:
    return not all(isinstance(key, Node) for key in storages)

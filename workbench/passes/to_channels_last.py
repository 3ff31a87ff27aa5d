"""conv(x)  ->  clone(conv(clone(x, channels_last)), contiguous_format)"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from workbench.passes.support.editing import erase_unused, finish, insert, insert_known
from workbench.passes.support.effects import Memory, aliased_inputs, is_pure
from workbench.passes.support.meta import (
    CannotInfer,
    equal,
    infer,
    require_meta,
    set_value,
    tensor_of,
)
from workbench.passes.support.operators import arguments, aten, aten_name, first_input, graphs
from workbench.passes.support.relayout import (
    CONVOLUTIONS,
    FORMAT_KEEPING,
    is_elementwise,
    sets_layout,
)
from workbench.passes.support.strides import (
    CHANNELS_LAST,
    is_ambiguous,
    is_channels_last,
    same_strides,
)


def to_channels_last(gm: GraphModule) -> GraphModule:
    """Run 2-D and 3-D convolutions in channels-last order, with an explicit clone at each change.

    Every convolution gets a clone in front. The new order then flows on through elementwise
    operators, batch norms and pools, and all other readers get a clone back in the old order.
    `remove_noop_dim_order_clones` drops the clones that turn out to change nothing.
    """
    require_meta(gm)
    for graph in graphs(gm):
        _Conversion(graph).run()
    return finish(gm)


class _Conversion:
    """The rewrite of one graph to channels_last."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.memory = graph, Memory(graph)
        # The clone that restores the old order, and the channels-last node behind it.
        self.converted: dict[Node, Node] = {}

    def run(self) -> None:
        for node in list(self.graph.nodes):
            try:
                if aten_name(node) in CONVOLUTIONS and is_pure(node):
                    self._convert_convolution(node)
                elif aten_name(node) == "clone" and sets_layout(node):
                    for source in self._restored_inputs(node):  # One change of order will do.
                        node.replace_input_with(source, self.converted[source])
                elif self._can_follow(node):
                    self._convert(node, {n: self.converted[n] for n in self._restored_inputs(node)})
            except CannotInfer:
                continue
        erase_unused(*self.converted)

    def _restored_inputs(self, node: Node) -> list[Node]:
        return [source for source in node.all_input_nodes if source in self.converted]

    def _convert_convolution(self, conv: Node) -> None:
        source = first_input(conv)
        image, weight = tensor_of(source), tensor_of(arguments(conv)["weight"])
        if image is None or weight is None or image.dim() != weight.dim():
            return
        wanted = CHANNELS_LAST.get(image.dim())
        if wanted is None or (
            sets_layout(source) and arguments(source).get("memory_format") == wanted
        ):
            return
        # Fake kernels make up such strides, and the real result may then be in the other order.
        if is_ambiguous(image) and equal(image.stride(1), 1) and source not in self.converted:
            return
        entry = insert(
            conv, aten.clone.default, self.converted.get(source, source), memory_format=wanted
        )
        try:
            self._convert(conv, {source: entry})
        finally:
            if not entry.users:
                self.graph.erase_node(entry)

    def _can_follow(self, node: Node) -> bool:
        restored = self._restored_inputs(node)
        if not restored or not is_pure(node) or aliased_inputs(node) or sets_layout(node):
            return False
        if aten_name(node) in FORMAT_KEEPING:
            return restored == [first_input(node)]
        # With a second image in the old order, the order of the result is up to the kernel.
        others = [n.meta.get("val") for n in node.all_input_nodes if n not in restored]
        return is_elementwise(node) and all(map(_has_no_order, others))

    def _convert(self, node: Node, inputs: dict[Node, Node]) -> None:
        """Give a node channels-last inputs, if its old strides can be restored afterwards."""
        value = infer(
            node.target, node.args, node.kwargs, {a: b.meta["val"] for a, b in inputs.items()}
        )
        results = _results(node, value)
        formats = {result: _format_that_restores(result, new) for result, new in results.items()}
        if not results or None in formats.values():
            return
        for old, new in inputs.items():
            node.replace_input_with(old, new)
        if node not in results:
            set_value(node, value)
        for result, memory_format in formats.items():
            self._restore(result, results[result], memory_format)

    def _restore(self, result: Node, value: Tensor, memory_format: Any) -> None:
        is_written = self.memory.is_written(result)
        args = result.meta["val"], aten.clone.default, result
        back = insert_known(result, *args, memory_format=memory_format)
        result.append(back)
        for user in [user for user in result.users if user is not back]:
            user.replace_input_with(result, back)
        set_value(result, value)
        if not is_written:  # The writes now go to the clone, so every reader must.
            self.converted[back] = result


def _has_no_order(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return value is not None
    return sum(not equal(size, 1) for size in value.shape) <= 1


def _results(node: Node, value: Any) -> dict[Node, Any]:
    """The nodes that hold a call's results, with their new values."""
    if not isinstance(value, (tuple, list)):
        return {node: value}
    if any(user.target is not operator.getitem for user in node.users):
        return {}
    return {user: value[user.args[1]] for user in node.users}  # type: ignore[index]


def _format_that_restores(result: Node, new: Tensor) -> torch.memory_format | None:
    old = tensor_of(result)
    if old is None or not is_channels_last(new):
        return None
    for memory_format in (torch.contiguous_format, CHANNELS_LAST[new.dim()]):
        restored = infer(aten.clone.default, (result,), {"memory_format": memory_format})
        if same_strides(restored, old):
            return memory_format
    return None

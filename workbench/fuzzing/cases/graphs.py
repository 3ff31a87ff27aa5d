"""A case as the FX graph that export would give, without the cost of exporting."""

import operator
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, GraphModule, Node

from workbench import _torch
from workbench.errors import raise_if_ours
from workbench.fuzzing.cases.case import Case, Invalid, OpCall, Ref, Values, operator_named
from workbench.recording.capture.export import export

Source = GraphModule | ExportedProgram


def as_source(case: Case) -> tuple[Source, tuple[Tensor, ...]]:
    """The graph, and its inputs. Only symbolic sizes need export."""
    values = case.run()
    given = {key: node.fresh() for key, node in case.inputs.items()}
    module = _Builder(case, values).module(given)
    args = tuple(given[key] for key, node in case.inputs.items() if node.role == "input")
    if not args:  # No compiler takes a model without inputs.
        raise Invalid
    if case.in_cond:
        args += (torch.tensor(True),)
    if case.dynamic is None:
        return module, args
    dims = [{d: Dim.AUTO for d, size in enumerate(x.shape) if size == case.dynamic} for x in args]
    try:
        return export(module, args, {}, tuple(dims)), args
    except Exception as error:
        raise_if_ours(error)
        raise Invalid from None


class _Builder:
    """The maker of one case's graph, with metadata taken from its real values."""

    def __init__(self, case: Case, values: Values) -> None:
        self._case, self._values, self._describer = case, values, _torch.Describer()
        self._outputs = case.outputs(values)

    def module(self, given: dict[int, Tensor]) -> GraphModule:
        case, root, graph, nodes = self._case, nn.Module(), Graph(), dict[Ref, Node]()
        inputs = [key for key, node in case.inputs.items() if node.role == "input"]
        for position, key in enumerate(inputs):
            nodes[Ref(key)] = graph.placeholder("xyz"[position] if position < 3 else f"x{position}")
        if case.in_cond:
            condition = self._described(graph.placeholder("condition"), torch.tensor(True))
        for position, key in enumerate(key for key in given if key not in inputs):
            name, tensor = f"{case.inputs[key].role}_{position}", given[key]
            if case.inputs[key].role == "parameter":
                root.register_parameter(name, nn.Parameter(tensor, tensor.is_floating_point()))
            else:
                root.register_buffer(name, tensor)
            nodes[Ref(key)] = graph.get_attr(name)
        for ref, node in nodes.items():
            self._described(node, self._values[ref])
        if not case.in_cond:
            return _finished(root, graph, self._calls(graph, nodes))
        for name in ("true_graph_0", "false_graph_0"):
            root.add_module(name, self._branch(nodes))
        branches = graph.get_attr("true_graph_0"), graph.get_attr("false_graph_0")
        operands = tuple(nodes.values())
        cond = graph.call_function(torch.ops.higher_order.cond, (condition, *branches, operands))
        results = [self._values[ref] for ref in self._outputs]
        self._described(cond, results)
        return _finished(root, graph, [self._pick(cond, *pair) for pair in enumerate(results)])

    def _branch(self, operands: dict[Ref, Node]) -> GraphModule:
        graph = Graph()
        nodes = {
            ref: self._described(graph.placeholder(node.name), self._values[ref])
            for ref, node in operands.items()
        }
        return _finished(nn.Module(), graph, self._calls(graph, nodes))

    def _calls(self, graph: Graph, given: dict[Ref, Node]) -> list[Node]:
        nodes, read = dict(given), {*self._case.reads, *self._outputs}
        for key, call in self._case.calls.items():
            node = self._call(graph, call, nodes)
            if Ref(key) in self._values:
                nodes[Ref(key)] = self._described(node, self._values[Ref(key)])
                continue
            parts = {ref.part or 0: v for ref, v in self._values.items() if ref.node == key}
            self._described(node, [parts.get(part) for part in range(max(parts) + 1)])
            if len(_torch.schema_of(node.target).returns) > 1:  # type: ignore[union-attr]
                node.meta["val"] = tuple(node.meta["val"])
            for part, value in parts.items():
                if Ref(key, part) in read:
                    nodes[Ref(key, part)] = self._pick(node, part, value)
        return [nodes[ref] for ref in self._outputs]

    def _call(self, graph: Graph, call: OpCall, nodes: dict[Ref, Node]) -> Node:
        sized = call.resized(lambda size: self._size(graph, size, nodes))
        args, kwargs = sized.bound(nodes.__getitem__)
        name = call.op.split(".")[1]
        return graph.create_node("call_function", operator_named(call.op), args, kwargs, name)

    def _size(self, graph: Graph, size: Any, nodes: dict[Ref, Node]) -> Any:
        """A multiple of the dynamic size is computed from an input, as a model computes it."""
        dynamic, inputs = self._case.dynamic, self._case.inputs
        given = [key for key, node in inputs.items() if node.role == "input"]
        key = next((key for key in given if dynamic in inputs[key].shape), None)
        if key is None or not dynamic or type(size) is not int or size < 1 or size % dynamic:
            return size
        dim = inputs[key].shape.index(dynamic)
        read = graph.call_function(torch.ops.aten.sym_size.int, (nodes[Ref(key)], dim))
        return (
            read if size == dynamic else graph.call_function(operator.mul, (read, size // dynamic))
        )

    def _pick(self, node: Node, part: int, value: Tensor) -> Node:
        return self._described(node.graph.call_function(operator.getitem, (node, part)), value)

    def _described(self, node: Node, value: Any) -> Node:
        node.meta.update(self._describer.meta(value))
        if node.op == "call_function":
            node.meta.update(stack_trace="", nn_module_stack={})
        return node


def _finished(root: nn.Module, graph: Graph, outputs: list[Node]) -> GraphModule:
    graph.output(tuple(outputs))
    try:
        return GraphModule(root.eval(), graph)
    except SyntaxError:  # FX writes no code for an overload that is a keyword, as `random.from`.
        raise Invalid from None

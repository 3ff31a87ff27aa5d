"""Small edits to a graph whose nodes are known by name. Each patch is itself an FX pass."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from workbench import _torch
from workbench.errors import PatchMisfit, deliberate, raise_if_ours
from workbench.graph.modules import attribute, graph_modules
from workbench.recording.capture.export import quiet
from workbench.tensors.values import map_tensors, tensors_in

aten = torch.ops.aten
Patch = Callable[[GraphModule], None]
AS_RESHAPE: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
    aten.view_as.default: aten.reshape_as.default,
    "view": "reshape",
    "view_as": "reshape_as",
}


def nodes_named(module: GraphModule, names: Iterable[str]) -> list[Node]:
    by_name = {node.name: node for node in module.graph.nodes}
    if missing := [name for name in names if name not in by_name]:
        raise deliberate(
            PatchMisfit(
                f"this fix was made for a graph with a node `{missing[0]}`, and this one has none: "
                "call fixes() on a lowering of this model"
            )
        )
    return [by_name[name] for name in names]


@dataclass(frozen=True)
class InBody:
    """A patch for a nested graph, such as a branch of a `cond`."""

    path: str
    patch: Patch

    def __call__(self, module: GraphModule) -> None:
        self.patch(attribute(module, self.path))


@dataclass(frozen=True)
class UseReshape:
    """A patch that turns views into reshapes."""

    sites: tuple[str, ...]

    def __call__(self, module: GraphModule) -> None:
        for node in nodes_named(module, self.sites):
            node.target = AS_RESHAPE.get(node.target, node.target)


@dataclass(frozen=True)
class CopyInputs:
    """A patch that gives each reader its own copy of a source. `edges` are (source, reader)."""

    edges: tuple[tuple[str, str], ...]
    memory_format: torch.memory_format

    def __call__(self, module: GraphModule) -> None:
        for edge in self.edges:
            source, reader = nodes_named(module, edge)
            reader.replace_input_with(source, _copy(source, reader, self.memory_format))


@dataclass(frozen=True)
class CopyOutputs:
    """A patch that returns copies of some outputs."""

    positions: tuple[int, ...]

    def __call__(self, module: GraphModule) -> None:
        output = module.graph.output_node()
        flat, spec = _torch.pytree.tree_flatten(output.args[0])
        for position in self.positions:
            flat[position] = _copy(flat[position], output, torch.preserve_format)
        output.args = (_torch.pytree.tree_unflatten(flat, spec),)


def _copy(source: Node, reader: Node, memory_format: torch.memory_format) -> Node:
    with reader.graph.inserting_before(reader):
        node = reader.graph.call_function(
            aten.clone.default, (source,), {"memory_format": memory_format}
        )
    _infer_metadata(node)
    return node


@quiet()  # Fake tensors log every call that fails.
def refresh_metadata(module: GraphModule) -> None:
    for _, graph_module in graph_modules(module):
        fakes = [t for n in graph_module.graph.nodes for t in tensors_in(n.meta.get("val"))]
        mode = next((t.fake_mode for t in fakes if isinstance(t, _torch.FakeTensor)), None)
        for node in graph_module.graph.nodes if mode else ():
            value = attribute(graph_module, node.target) if node.op == "get_attr" else None
            if mode and isinstance(value, torch.Tensor):
                node.meta["val"] = mode.from_tensor(value, static_shapes=True)
            elif node.op == "call_function":
                _infer_metadata(node)


def _infer_metadata(node: Node) -> None:
    """A node that fake tensors cannot run keeps what it has. The rerun judges that."""
    if any("val" not in source.meta for source in node.all_input_nodes):
        return
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
    modes = [t.fake_mode for t in tensors_in([args, kwargs]) if isinstance(t, _torch.FakeTensor)]
    if not modes:
        return
    target: Any = node.target
    try:
        with modes[0], torch.no_grad():
            value = map_tensors(torch.Tensor.detach, target(*args, **kwargs))
    except Exception as error:
        raise_if_ours(error)
        return
    if tensors_in(value):
        node.meta["val"] = value


@dataclass(frozen=True)
class Reorder:
    """A patch that puts the nodes in another order."""

    order: tuple[str, ...]

    def __call__(self, module: GraphModule) -> None:
        arrange(module.graph, nodes_named(module, self.order))


def arrange(graph: Graph, nodes: list[Node]) -> None:
    """Put nodes in this order, except that each comes after what it reads."""
    output, seen = graph.output_node(), set[Node]()
    first = [node for node in nodes if node.op == "placeholder"]
    pending = [(node, False) for node in reversed([*first, *nodes])]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            output.prepend(node)
        elif node not in seen and node is not output and node.graph is graph:
            seen.add(node)
            pending += [(node, True), *((n, False) for n in reversed(node.all_input_nodes))]

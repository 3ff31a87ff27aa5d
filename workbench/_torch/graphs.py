"""The insides of FX graphs."""

import copy
import inspect
import linecache
from collections.abc import Callable
from typing import Any

import torch
import torch.fx._pytree as fx_pytree
from torch.fx import Graph, GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.graph import _PyTreeCodeGen, _PyTreeInfo


def copy_graph(graph: Graph, copy_meta: Callable[[dict[str, Any], Any], dict[str, Any]]) -> Graph:
    """Copy exactly. `deepcopy` renames nodes, reorders users and raises on a malformed graph."""
    result = Graph(tracer_cls=graph._tracer_cls)
    copies: dict[Node, Node] = {}
    early: list[Node] = []  # Nodes that read one which is not defined yet.
    for node in graph.nodes:
        ready = all(source in copies for source in node._input_nodes)
        arguments: tuple[Any, Any] = (node.args, node.kwargs) if ready else ((), {})
        args, kwargs = torch.fx.map_arg(arguments, copies.__getitem__)
        new = copies[node] = Node(result, node.name, node.op, node.target, args, kwargs, node.type)
        result._insert(new)
        result._find_nodes_lookup_table.insert(new)
        result._graph_namespace.associate_name_with_obj(new.name, new)
        if not ready:
            early.append(node)
    result._len = len(copies)

    def copied(node: Node) -> Node:
        # A stand-in keeps the copy from becoming a user of an erased or foreign node.
        return copies.get(node) or Node(Graph(), node.name, node.op, node.target, (), {})

    for node in early:
        copies[node]._update_args_kwargs(*torch.fx.map_arg((node.args, node.kwargs), copied))
    for node, new in copies.items():
        new.meta.update(copy_meta(node.meta, copies))
        if len(node.users) > 1:
            new.users = {copies[user]: None for user in node.users if user in copies} | new.users
    names = result._graph_namespace
    names._used_names |= graph._graph_namespace._used_names | {node.name for node in copies}
    names._base_count = copy.copy(graph._graph_namespace._base_count)
    result._codegen = copy.copy(graph._codegen)
    return result


def adopt_graph(module: GraphModule, graph: Graph) -> None:
    """Install a graph without the cost of generating its code."""
    module._graph = graph
    graph.owning_module = module


def take_code(module: GraphModule, source: GraphModule) -> None:
    type(module).forward = type(source).forward
    generated = (GENERATED_ATTRIBUTES - {"_graph"}) | {"_in_spec", "_out_spec"}
    vars(module).update({name: vars(source)[name] for name in generated & vars(source).keys()})


def calls_only_its_graph(module: GraphModule) -> bool:
    """Whether `forward` is the code that FX writes for the present graph, and no more than that."""
    codegen, forward = module.graph._codegen, type(module).forward
    if type(codegen).__module__ != Graph.__module__ or code_transformer(module.graph):
        return False
    if module._compiled_call_impl or not inspect.isfunction(forward):
        return False
    lines = linecache.getlines(forward.__code__.co_filename, forward.__globals__)
    return "".join(lines).strip() == module.graph.python_code(root_module="self").src.strip()


def codegen_of(graph: Graph) -> Any:
    return graph._codegen


def code_transformer(graph: Graph) -> Any:
    """What `on_generate_code` has set to rewrite the generated lines, or None."""
    return graph._codegen._body_transformer


def is_erased(node: Node) -> bool:
    return node._erased


def call_specs(graph: Graph) -> tuple[Any, Any] | None:
    """The pytree structure of a graph's arguments and result, if its code flattens them."""
    if isinstance(graph._codegen, _PyTreeCodeGen):
        return graph._codegen.pytree_info.in_spec, graph._codegen.pytree_info.out_spec
    return None


def note_call_specs(module: GraphModule) -> None:
    """What `recompile` sets besides the code."""
    if specs := call_specs(module.graph):
        module._in_spec, module._out_spec = specs


def argument_names(graph: Graph) -> list[str] | None:
    flattens = isinstance(graph._codegen, _PyTreeCodeGen)
    return list(graph._codegen.pytree_info.orig_args) if flattens else None  # type: ignore[attr-defined]


def set_call_specs(graph: Graph, names: list[str], in_spec: Any, out_spec: Any) -> None:
    graph.set_codegen(_PyTreeCodeGen(_PyTreeInfo(names, in_spec, out_spec)))


def flatten_as(tree: Any, spec: Any) -> list[Any]:
    return fx_pytree.tree_flatten_spec(tree, spec)


# What `recompile` and `adopt_graph` set on a GraphModule.
GENERATED_ATTRIBUTES = frozenset(["_graph", "_code", "_lineno_map", "_prologue_start"])


def replace_hooks(module: GraphModule) -> list[Any]:
    return module._replace_hooks


def generate_lazy_code(module: GraphModule) -> None:
    """Until its first call, the `forward` of a graph from Dynamo takes `*args, **kwargs`."""
    _LazyGraphModule.force_recompile(module)

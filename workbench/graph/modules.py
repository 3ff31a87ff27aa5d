"""Copying and reading module trees without copying their weights."""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from workbench import _torch
from workbench.graph.codegen import copy_code
from workbench.graph.settings import MOST_NESTED, is_settings

M = TypeVar("M", bound=nn.Module)
_DICTS, _SEQUENCES = (dict, OrderedDict), (list, tuple)
_FLAT_META = ("nn_module_stack", "from_node")  # Nothing edits their entries.
_ATOMS = frozenset([bool, int, float, str, type(None)])


def copy_containers(value: Any, leaf: Callable[[Any], Any] = lambda item: item) -> Any:
    """Copy nested built-in containers, and pass everything else through `leaf`."""
    kind = type(value)
    if kind in _DICTS:
        copied = kind()
        for key, item in value.items():
            if type(item) not in _ATOMS:  # A module has a dozen empty tables of hooks.
                is_empty = type(item) in _DICTS and not item
                item = type(item)() if is_empty else copy_containers(item, leaf)
            copied[key if type(key) is str else _key(key, leaf)] = item
        return copied
    if kind in _SEQUENCES:
        return kind([copy_containers(item, leaf) for item in value])
    return {_key(item, leaf) for item in value} if kind is set else leaf(value)


def _key(key: Any, leaf: Callable[[Any], Any]) -> Any:
    return leaf(key) if isinstance(key, Node) else key


def _copy_meta(meta: dict[str, Any], copies: Mapping[Node, Node]) -> dict[str, Any]:
    """Nodes that a pass has noted become those of the copy."""

    def own(item: Any) -> Any:
        return copies.get(item, item) if isinstance(item, Node) else item

    result = dict(meta)
    for key, item in meta.items():
        if type(item) in (dict, list, OrderedDict, set, tuple, Node) and key != "val":
            result[key] = copy.copy(item) if key in _FLAT_META else copy_containers(item, own)
    return result


def copy_module(
    root: M, copy_tensor: Callable[[Tensor], Tensor], into: GraphModule | None = None
) -> M:
    """Copy a module tree and its graphs, passing each tensor through `copy_tensor`.

    `into` has the same graphs already. It keeps them, and takes copies of all else.
    """
    copies: dict[int, Any] = {}
    graphs: dict[Graph, Graph] = {}
    targets = dict(graph_modules(into)) if into is not None else {}
    sources = graph_modules(root) if targets else ()
    kept = {id(module): targets[path] for path, module in sources if path in targets}

    @functools.cache
    def by_name(graph: Graph) -> dict[str, Node]:
        return {node.name: node for node in graph.nodes}

    def copy_settings(item: Any, depth: int = 0) -> Any:
        """Its own fields, so that a pass cannot change the user's. Tensors in it stay shared."""
        if depth == MOST_NESTED or not is_settings(item):
            return item
        if id(item) not in copies:
            copies[id(item)] = copy.copy(item)
            fields = copy_containers(vars(item), functools.partial(copy_settings, depth=depth + 1))
            vars(copies[id(item)]).update(fields)
        return copies[id(item)]

    def copy_item(item: Any) -> Any:
        if isinstance(item, Tensor):
            return copy_tensor(item)
        if issubclass(type(item), torch.Generator):  # Its `isinstance` is slow.
            return item.clone_state()
        if isinstance(item, Node) and item.graph in graphs:
            return by_name(graphs[item.graph]).get(item.name, item)
        if not isinstance(item, nn.Module):
            return copy_settings(item)
        if id(item) in copies:
            return copies[id(item)]
        if isinstance(item, torch.jit.ScriptModule):
            return copies.setdefault(id(item), copy.deepcopy(item))
        if id(item) in kept:
            new: Any = kept[id(item)]
            copies[id(item)] = new
            graphs[item.graph] = new.graph  # type: ignore[index]
            state = {k: v for k, v in vars(item).items() if k not in ("meta", "_graph")}
            vars(new).update(copy_containers(state, copy_item))
            return new
        new = copies[id(item)] = type(item).__new__(type(item))
        if isinstance(item, GraphModule):
            graphs[item.graph] = _torch.copy_graph(item.graph, _copy_meta)
        vars(new).update(copy_containers(vars(item), copy_item))
        if isinstance(item, GraphModule) and isinstance(new, GraphModule):
            _torch.adopt_graph(new, graphs[item.graph])
            type(new).__name__ = type(item).__name__
            copy_code(new, item)
        return new

    return copy_item(root)


def named_tensors(root: nn.Module) -> dict[str, Tensor]:
    """Parameters, buffers and plain tensor attributes, under every path that leads to them."""
    found = {}
    for path, module in root.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for holder in (module._parameters, module._buffers, vars(module)):
            for name, item in holder.items():
                if isinstance(item, Tensor):
                    found[prefix + name] = item
    return found


def graph_modules(root: nn.Module) -> Iterator[tuple[str, GraphModule]]:
    for path, module in root.named_modules():
        if isinstance(module, GraphModule):
            yield path, module


def attribute(root: object, path: str) -> Any:
    for name in path.split("."):
        root = getattr(root, name)
    return root


def set_attribute(root: nn.Module, path: str, value: Any) -> None:
    """Modules on the way are made as needed, and a plain tensor becomes a buffer."""
    *owners, name = path.split(".")
    for owner in owners:
        if not isinstance(getattr(root, owner, None), nn.Module):
            root.add_module(owner, nn.Module())
        root = getattr(root, owner)
    if hasattr(root, name):
        delattr(root, name)
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        root.register_buffer(name, value)
    else:
        setattr(root, name, value)

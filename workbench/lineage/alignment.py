"""Lining up two programs that share no history: their inputs, their weights and their calls."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn
from torch.fx import GraphModule

from workbench import _torch
from workbench.graph import codegen
from workbench.graph.inputs import call_arguments
from workbench.graph.modules import copy_module, set_attribute
from workbench.graph.program import Program, op_name
from workbench.graph.run import Result, Slot
from workbench.lineage.changes import Side, is_close
from workbench.tensors.comparison import equal, has_data
from workbench.tensors.values import aspect, tensors_in


def input_order(a: Program, b: Program) -> list[int] | None:
    """For each input of `a`, the position of the same input of `b`. None if they take others.

    Keywords and the items of dicts pair by name, and all else by position.
    """
    if len(a.placeholders) != len(b.placeholders):
        return None
    paths = _input_paths(a), _input_paths(b)
    keys = (key for side in paths for path in side for key in path)
    if not any(isinstance(key, _torch.pytree.MappingKey) for key in keys):
        return list(range(len(a.placeholders)))
    # An argument that one takes by position and the other by keyword names its placeholder.
    candidates: list[tuple[list[Any], list[Any]]] = [paths, (a.placeholders, b.placeholders)]
    for ours, theirs in candidates:
        if set(ours) == set(theirs):
            return list(map(theirs.index, ours))
    # With the same keys in the same order, only the containers around them differ.
    named = [[[k for k in p if hasattr(k, "key")] for p in side] for side in paths]
    return list(range(len(a.placeholders))) if named[0] == named[1] or not all(paths) else None


def _input_paths(program: Program) -> list[tuple[Any, ...]]:
    """Where each placeholder lies in `(args, kwargs)`. Empty for a graph that takes a flat list."""
    if not _torch.call_specs(program.module.graph):
        return []
    call = call_arguments(program.module, tuple(range(len(program.placeholders))))
    return [path for path, _ in _torch.pytree.tree_flatten_with_path(call)[0]]


def aligned(b: Program, a: Program, order: Sequence[int], renamed: Mapping[str, str]) -> Program:
    """`b` taking its inputs in the order of `a`, with its `renamed` state at the paths of `a`."""
    if not renamed and list(order) == sorted(order):
        return b
    module = copy_module(b.module, lambda tensor: tensor)
    graph = module.graph
    for new, old in renamed.items():
        owner, _, name = new.rpartition(".")
        delattr(module.get_submodule(owner), name)
        set_attribute(module, old, b.tensors[new])
    for node in graph.find_nodes(op="get_attr"):
        node.target = renamed.get(str(node.target), node.target)
    if list(order) != sorted(order):
        inputs = graph.find_nodes(op="placeholder")
        for position in reversed(order):
            if (first := next(iter(graph.nodes))) is not inputs[position]:
                first.prepend(inputs[position])
        if own := _torch.call_specs(graph):
            flat = _torch.pytree.tree_structure(list(order))
            in_spec = (_torch.call_specs(a.module.graph) or [flat])[0]
            names = _torch.argument_names(a.module.graph) or a.placeholders
            _torch.set_call_specs(graph, names, in_spec, own[1])
    codegen.defer(module)
    program = Program(module)
    program.places.update(b.places)
    return program


def own_paths(program: Program, other: Program) -> list[str]:
    """The tensors that a graph reads and the other program lacks, by their first readers."""
    inputs = (name for call in program.calls.values() for name in call.inputs)
    read = (str(program.nodes[name].target) for name in inputs if name in program.attributes)
    return [p for p in dict.fromkeys(read) if p in program.tensors and p not in other.tensors]


def renamed_state(a: Side, b: Side, changing: Collection[str]) -> dict[str, str]:
    """For state that `b` has under another name, the path in `a`.

    State is what a run writes to, and the `changing` paths. Two buffers pair if they begin equal,
    and of several, those that a call leaves equal.
    """

    def ends(side: Side, other: Side) -> dict[str, Result | None]:
        results = side.run.results if side.run else {}
        return {
            p: results.get(Slot("attribute", p)) for p in own_paths(side.program, other.program)
        }

    def is_state(path: str, end: Result | None) -> bool:
        return path in changing or bool(end and end.written)

    olds, news = ends(a, b), ends(b, a)
    candidates = [
        (not (x and y and is_close(y.value, x.value)), new, old)
        for old, x in olds.items()
        for new, y in news.items()
        if is_state(old, x) or is_state(new, y)
        if _same_attribute(a.program.tensors[old], b.program.tensors[new])
    ]
    found: dict[str, str] = {}
    for _, new, old in sorted(candidates, key=lambda each: each[0]):
        if new not in found and old not in found.values():
            found[new] = old
    return found


def same_up_to_names(a: Program, b: Program) -> bool:
    """Whether two graphs make the same calls in the same order, on equal constants."""
    if len(a.nodes) != len(b.nodes):
        return False
    renamed = dict(zip(a.nodes, b.nodes, strict=True))
    for old, new in renamed.items():
        x, y, call = a.nodes[old], b.nodes[new], b.calls[new]
        inputs = tuple(map(renamed.get, a.calls[old].inputs))
        if (x.op, a.calls[old].literals, inputs) != (y.op, call.literals, call.inputs):
            return False
        if x.op in ("call_function", "call_method") and op_name(x) != op_name(y):
            return False
        if _override_text(a, old) != _override_text(b, new):
            return False
        if not _same_attribute(a.attributes.get(old), b.attributes.get(new)):
            return False
    return True


def _override_text(program: Program, name: str) -> str | None:
    return override.text if (override := program.overrides.get(name)) else None


def _same_attribute(a: object, b: object) -> bool:
    if isinstance(a, GraphModule) and isinstance(b, GraphModule):
        return same_up_to_names(Program(a), Program(b))
    if isinstance(a, nn.Module) and isinstance(b, nn.Module):
        states = ([*module.state_dict().values()] for module in (a, b))
        # Settings, such as an `eps`, are in no state dict, but a layer prints them.
        return type(a) is type(b) and repr(a) == repr(b) and _same_attribute(*states)
    if not tensors_in(a):
        return type(a) is type(b)
    alike = all(aspect(a, name) == aspect(b, name) for name in ("shape", "dtype"))
    return alike and (not (has_data(a) and has_data(b)) or equal(a, b))

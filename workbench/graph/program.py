"""A snapshot of a graph and its weights. No pass and no run ever writes to one."""

import functools
import operator
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from workbench import _torch
from workbench.graph.modules import attribute, named_tensors
from workbench.graph.overrides import Override, override_of
from workbench.graph.places import Place
from workbench.graph.settings import MOST_NESTED, is_settings
from workbench.tensors.values import identity

CALLS = ("call_function", "call_method", "call_module")
State = Mapping[str, Tensor]  # Attributes by path, in place of a program's own.


@dataclass(frozen=True, slots=True)
class SplitArguments:
    """A node's arguments, split so that they can be hashed and compared quickly."""

    literals: Hashable
    inputs: tuple[str, ...]
    override: Override | None = None


def _split(argument: Any, inputs: list[str], marks_lists: bool) -> Hashable:
    if isinstance(argument, Node):
        inputs.append(argument.name)
        return Node
    if isinstance(argument, (tuple, list)):
        items = tuple([_split(item, inputs, marks_lists) for item in argument])
        return (list, items) if marks_lists and isinstance(argument, list) else items
    if isinstance(argument, dict):
        keys = sorted(argument, key=str)
        return dict, *[(key, _split(argument[key], inputs, marks_lists)) for key in keys]
    if isinstance(argument, slice):
        return slice, _split((argument.start, argument.stop, argument.step), inputs, marks_lists)
    return identity(argument)


def _tells_lists_from_tuples(node: Node) -> bool:
    """True of Python code, where `x[[0, 1]]` is not `x[0, 1]`. Torch's operators take either."""
    if isinstance(node.target, (_torch.OpOverload, _torch.HigherOrderOperator)):
        return False
    return node.op in CALLS and _torch.operator_of(node.target) is None


def call_of(node: Node) -> SplitArguments:
    inputs: list[str] = []
    marks_lists = _tells_lists_from_tuples(node)
    args = _split(node.args, inputs, marks_lists)
    kwargs = _split(node.kwargs, inputs, marks_lists) if node.kwargs else ()
    return SplitArguments((args, kwargs), tuple(inputs), override_of(node))


class Program:
    """A graph with its weights as attributes. `exported` is the same graph with a signature."""

    def __init__(self, module: GraphModule, exported: ExportedProgram | None = None) -> None:
        self.module, self.exported = module, exported
        self.nodes: dict[str, Node] = {node.name: node for node in module.graph.nodes}
        self.calls = {name: call_of(node) for name, node in self.nodes.items()}
        self.codegen_error: Exception | None = None
        self.places: dict[str, Place] = {}

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return named_tensors(self.module)

    @cached_property
    def overrides(self) -> dict[str, Override]:
        return {name: call.override for name, call in self.calls.items() if call.override}

    @cached_property
    def wrappers(self) -> dict[Hashable, str]:
        """What a call of the module runs besides its graph, each with words for it."""
        module, base = self.module, type(self.module).__mro__[1]
        found = {
            "the forward pre-hook": module._forward_pre_hooks.values(),
            "the forward hook": module._forward_hooks.values(),
            "the replacement for forward": filter(None, [vars(module).get("forward")]),
            "the code transformer": filter(None, [_torch.code_transformer(module.graph)]),
            "the method": {base.__call__} - {GraphModule.__call__},
        }
        return {
            (word, id(each)): f"{word} `{getattr(each, '__name__', type(each).__name__)}`"
            for word, functions in found.items()
            for each in functions
        }

    @cached_property
    def order(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.nodes)}

    @cached_property
    def placeholders(self) -> list[str]:
        return [name for name, node in self.nodes.items() if node.op == "placeholder"]

    @cached_property
    def output(self) -> str | None:
        return next((name for name, node in self.nodes.items() if node.op == "output"), None)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """What each `get_attr` and `call_module` node refers to. Missing ones are left out."""
        found = {}
        for name, node in self.nodes.items():
            if node.op in ("get_attr", "call_module") and isinstance(node.target, str):
                try:
                    found[name] = attribute(self.module, node.target)
                except AttributeError:
                    continue
        return found

    @cached_property
    def bodies(self) -> dict[str, "Program"]:
        """Graphs that this one calls, such as the branches of a `cond`, by attribute path."""
        return {
            str(self.nodes[name].target): Program(value)
            for name, value in self.attributes.items()
            if isinstance(value, GraphModule)
        }

    def bodies_of(self, name: str) -> list[str]:
        """The bodies that a node may call."""
        node = self.nodes[name]
        if node.op not in CALLS or not self.bodies:
            return []
        holders = [node, *(n for n in node.all_input_nodes if n.op == "get_attr")]
        paths = [holder.target for holder in holders if holder.op != "call_method"]
        return [path for path in paths if isinstance(path, str) and path in self.bodies]

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Program"]]:
        """This program and all nested ones, each with the prefix of its nodes' full names."""
        yield prefix, self
        for path, body in self.bodies.items():
            yield from body.walk(f"{prefix}{path}.")

    def find(self, full_name: str) -> tuple["Program", str]:
        for prefix, program in self.walk():
            if full_name.startswith(prefix) and full_name[len(prefix) :] in program.nodes:
                return program, full_name[len(prefix) :]
        raise KeyError(full_name)

    def downstream(self, names: set[str]) -> set[str]:
        """These nodes, and all that depend on them."""
        found = set(names)
        for name, call in self.calls.items():
            if not found.isdisjoint(call.inputs):
                found.add(name)
        return found

    def place(self, name: str) -> Place:
        if name not in self.places:
            self.places[name] = Place.from_meta(self.nodes[name].meta)
        return self.places[name]

    def same_graph(self, other: "Program") -> bool:
        """Whether both have the same nodes under the same names."""
        return (
            list(self.nodes) == list(other.nodes)
            and len(self.module.graph.nodes) == len(other.module.graph.nodes)
            and self.calls == other.calls
            and all(
                a.op == b.op and a.target == b.target
                for a, b in zip(self.nodes.values(), other.nodes.values(), strict=True)
            )
        )

    def same_computation(self, other: "Program") -> bool:
        """Whether running both is sure to give the same results."""
        if self is other:
            return True
        if not self.same_graph(other) or self.attributes.keys() != other.attributes.keys():
            return False
        if _torch.call_specs(self.module.graph) != _torch.call_specs(other.module.graph):
            return False
        if self.wrappers.keys() != other.wrappers.keys():
            return False
        return all(self.same_attribute(name, other, name) for name in self.attributes)

    def same_attribute(self, name: str, other: "Program", other_name: str) -> bool:
        if name not in self.attributes or other_name not in other.attributes:
            return name not in self.attributes and other_name not in other.attributes
        mine, theirs = self.attributes[name], other.attributes[other_name]
        if isinstance(mine, GraphModule) and isinstance(theirs, GraphModule):
            body = self.bodies[str(self.nodes[name].target)]
            return body.same_computation(other.bodies[str(other.nodes[other_name].target)])
        return mine is theirs or state_of(mine) == state_of(theirs)


def state_of(value: Any, depth: int = 0) -> Hashable:
    """Like `identity`, but sees through the copying of modules, settings and generators.

    `depth` counts the settings objects that the value lies in.
    """
    if isinstance(value, nn.Parameter) and value.requires_grad:  # Freezing it loses a gradient.
        return nn.Parameter, identity(value)
    if isinstance(value, dict):
        return tuple((key, state_of(item, depth)) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return isinstance(value, list), *(state_of(item, depth) for item in value)
    if isinstance(value, set):
        return frozenset(value)
    if is_settings(value):
        return id(type(value)), depth < MOST_NESTED and state_of(vars(value), depth + 1)
    if hasattr(value, "_modules") and not depth:
        return id(type(value)), state_of(vars(value))
    if hasattr(value, "clone_state"):
        return tuple(value.get_state().tolist())
    return identity(value)


_overload_name = functools.lru_cache(4096)(str)


def op_name(node: Node) -> str:
    """A node's operator as people write it."""
    if node.op in ("placeholder", "output"):
        return node.op
    if node.target is operator.getitem:
        return "getitem"
    if isinstance(node.target, _torch.OpOverload):
        return _overload_name(node.target)
    if (wrapped := _torch.operator_of(node.target)) not in (None, node.target):
        package = [part for part in type(node.target).__module__.split(".") if part[0] != "_"]
        return f"{package[-1]}.{wrapped}"  # A dialect's operator, such as edge.aten.add.Tensor.
    if isinstance(node.target, str) or _torch.schema_of(node.target):
        return str(node.target)
    return getattr(node.target, "__name__", None) or str(node.target)


def named_arguments(node: Node, defaults: bool = False) -> dict[str, Any]:
    """A node's arguments under the names of its schema, or by position where it has none."""
    schema = _torch.schema_of(node.target)
    declared = schema.arguments if schema else []
    names = [argument.name for argument in declared if not argument.kwarg_only]
    args = node.args[0] if node.op == "output" and node.args else node.args
    args = args if isinstance(args, (tuple, list)) else (args,)
    word = "result" if node.op == "output" else "argument"
    given = {names[i] if i < len(names) else f"{word} {i}": arg for i, arg in enumerate(args)}
    given |= node.kwargs
    if defaults:
        for argument in declared:
            if argument.has_default_value():
                given.setdefault(argument.name, argument.default_value)
    return given

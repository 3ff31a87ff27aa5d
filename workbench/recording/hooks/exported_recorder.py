"""Following an exported program, whose weights are inputs, through other people's passes."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.graph import CodeGen

from workbench import _torch
from workbench.graph.modules import copy_module, named_tensors, set_attribute
from workbench.graph.program import CALLS
from workbench.recording.hooks.recorder import Frame, FrameRecorder, version_of
from workbench.tensors.values import leaves

_RETURNED = (OutputKind.USER_OUTPUT, OutputKind.LOSS_OUTPUT)
_WRITES = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
    OutputKind.PARAMETER_MUTATION,
)


@dataclass(frozen=True)
class Signature:
    """What a program's inputs and outputs stand for, by position, as ExecuTorch reads it."""

    inputs: tuple[tuple[str, Any] | None, ...]  # A weight's path and value. None for the user's.
    outputs: tuple[int | str, ...]  # The input that is written, or else `"user"` or `"other"`.
    names: tuple[str, ...]

    @classmethod
    def of(cls, program: ExportedProgram, others: Iterable[ExportedProgram] = ()) -> "Signature":
        """`others` may hold weights that a pass has added."""
        values: dict[str, Any] = {}
        for each in (*others, program):
            values |= {**each.constants, **each.state_dict}
        specs = program.graph_signature.input_specs
        inputs = tuple(
            None
            if spec.kind is InputKind.USER_INPUT
            else (spec.target or spec.arg.name, values.get(spec.target or ""))
            for spec in specs
        )
        places = {spec.target or spec.arg.name: index for index, spec in enumerate(specs)}

        def role(spec: Any) -> int | str:
            if spec.kind in _WRITES:
                return places.get(spec.target or "", "other")
            return "user" if spec.kind in _RETURNED else "other"

        outputs = tuple(map(role, program.graph_signature.output_specs))
        return cls(inputs, outputs, tuple(spec.arg.name for spec in specs))

    def fit(self, module: GraphModule) -> tuple[bool, int]:
        """Whether it can describe a graph, and how many names they share."""
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        returned = leaves([node.args for node in module.graph.find_nodes(op="output")])
        fits = len(names) == len(self.inputs) and len(returned) == len(self.outputs)
        return fits, sum(a == b for a, b in zip(names, self.names, strict=False))


def unlifted(
    module: GraphModule, signature: Signature | None, keep: Callable[..., Any]
) -> GraphModule:
    """A copy that holds its weights, takes the user's inputs and returns a flat tuple."""
    result = copy_module(module, keep)
    result.__class__ = type(GraphModule.__new__(GraphModule))
    _torch.drop_input_checks(result)
    graph = result.graph
    graph.set_codegen(CodeGen())
    outputs = graph.find_nodes(op="output")
    if not outputs:
        return result
    returned = leaves(outputs[0].args)
    if signature is None or not signature.fit(module)[0]:
        outputs[0].args = (tuple(returned),)
        return result
    inputs = graph.find_nodes(op="placeholder")
    roles = list(zip(returned, signature.outputs, strict=True))
    for value, role in roles:
        # ExecuTorch's last passes put the write into the graph themselves.
        if isinstance(role, int) and not _writes_to(value, inputs[role]):
            with graph.inserting_before(outputs[0]):
                graph.call_function(torch.ops.aten.copy_.default, (inputs[role], value))
    outputs[0].args = (tuple(value for value, role in roles if role == "user"),)
    held = {}
    for node, weight in zip(inputs, signature.inputs, strict=True):
        if weight is not None:
            path, value = weight
            value = torch.zeros(0) if value is None else value  # A token, which orders effects.
            held[node] = path, keep(value) if isinstance(value, Tensor) else value
    inputs_to_attributes(result, held)
    return result


def _writes_to(value: Any, target: Node) -> bool:
    schema = _torch.schema_of(getattr(value, "target", None))
    return value is target or bool(schema and schema.is_mutable and target in value.all_input_nodes)


def inputs_to_attributes(module: GraphModule, held: Mapping[Node, tuple[str, Any]]) -> None:
    """Replace each of these placeholders by an attribute with the given path and value."""
    graph = module.graph
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node, (path, value) in held.items():
        set_attribute(module, path, value)
        with graph.inserting_before(first_call):
            reader = graph.create_node("get_attr", path)
        node.replace_all_uses_with(reader)
        graph.erase_node(node)
        reader.name, reader.meta = node.name, node.meta


def _origin(node: Node) -> Hashable:
    """A key that a node shares with its retraced copies: they get the same `from_node` list."""
    sources = node.meta.get("from_node")
    return id(sources) if sources else None


class ExportedRecorder(FrameRecorder):
    """The frames of a graph that is exported or traced. Its hooks are on only while a pass runs."""

    def __init__(self, root: GraphModule, program: ExportedProgram | None) -> None:
        self.program, self.signature = program, Signature.of(program) if program else None
        self.prepare: Callable[[GraphModule, ExportedRecorder], None] = lambda *_: None
        self._origins: dict[Hashable, list[tuple[str, Any]]] = {}
        super().__init__(root, "exported")
        self.close()

    def adopt(self, module: GraphModule, programs: Iterable[ExportedProgram]) -> None:
        """Take the signature that fits a graph best. A pass may edit any program that it holds."""
        known = [*programs, *filter(None, [self.program])]
        options = [(Signature.of(each, known), each) for each in known]
        options += [(self.signature, self.program)] if self.signature and self.program else []
        if options:
            self.signature, self.program = max(options, key=lambda option: option[0].fit(module))

    def holds_weights(self) -> None:
        """Note that the graph now has the form of `ExportedProgram.module()`."""
        self.program = self.signature = None

    def contents(self) -> list[Any]:
        return [*super().contents(), self.weights()]

    def weights(self) -> Hashable:
        """A key that changes when a weight of the present graph is replaced or written to."""
        lifted = filter(None, self.signature.inputs) if self.signature else ()
        every = [*(value for _, value in lifted), *named_tensors(self.root).values()]
        return tuple(version_of(value) for value in every if isinstance(value, Tensor))

    @property
    def recorded_weights(self) -> Hashable:
        """`weights`, as they were in the last frame."""
        return self._contents[-1]

    def copy_root(self) -> GraphModule:
        self._origins = defaultdict(list)
        for node in self.root.graph.nodes:
            if node.op in CALLS:
                self._origins[_origin(node)].append((node.name, node.target))
        # Their addresses stand for them, so they must outlive a pass that replaces them.
        self._sources = [node.meta.get("from_node") for node in self.root.graph.nodes]
        module = unlifted(self.root, self.signature, self.keep)
        self.prepare(module, self)
        return module

    def sources_of(self, copy: GraphModule, level: str) -> dict[str, str]:
        targets = {name: target for olds in self._origins.values() for name, target in olds}
        found, taken = {}, set()
        for node in (each for each in copy.graph.nodes if each.op in CALLS):
            olds = self._origins.get(_origin(node), []) if _origin(node) else []
            alike = [name for name, target in olds if target == node.target and name not in taken]
            sources = [each.name for each in node.meta.get("from_node") or ()]
            if not olds and not sources and targets.get(node.name) == node.target:
                sources = [node.name]
            names = [*alike[:1], *(name for name, _ in olds[-1:]), *sources[-1:]]
            if name := next((name for name in names if name in targets), None):
                found[node.name] = name
                taken.add(name)
        return found

    def forked(self, count: int, root: GraphModule) -> "ExportedRecorder":
        """Another history, which shares the first frames and goes on from this graph."""
        fork = copy.copy(self)
        fork.frames, fork.root = self.frames[:count], root
        fork._origins = {}
        return fork

    def rebased(self, root: GraphModule, name: str) -> None:
        """Go on with a graph that should be the last frame's. If it is not, that is a stage."""
        before = self.frames[-1]
        self.open()
        if root.graph is self._graph and self._origins:
            self.root = root
            self.mark(name)
        else:
            self._copied(root, name, self.level)
        if self.frames[-1] is not before:
            self.frames[-1] = replace(self.frames[-1], level="between")

    @property
    def last(self) -> Frame:
        return self.frames[-1]

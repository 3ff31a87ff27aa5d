"""Giving all frames of a graph the same inputs and outputs, so that they can be compared.

AOTAutograd drops and adds inputs, returns mutations and saved values as outputs, and joins the
backward graph on. Inputs and outputs are matched by its descriptions of them in `meta["desc"]`.
"""

import contextlib
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.graph import CodeGen

from workbench import _torch
from workbench.graph.modules import attribute, copy_module, graph_modules, set_attribute
from workbench.graph.overrides import run_as
from workbench.graph.program import Program
from workbench.graph.snapshot import snapshot
from workbench.integrations.inductor import overrides
from workbench.integrations.inductor.draws import NAME_IN_BODY, Draws
from workbench.integrations.inductor.recorder import checkpoints
from workbench.recording.hooks.exported_recorder import inputs_to_attributes
from workbench.recording.hooks.recorder import Frame

aten = torch.ops.aten
_GIVES_LIST = "workbench_gives"


@dataclass(frozen=True)
class FrameInterface:
    """The inputs and outputs that all frames of a graph are given."""

    inputs: Sequence[Hashable]
    outputs: Sequence[Hashable]
    # Outputs that the caller gets as a view of a written input: its position, and the view.
    views: Mapping[int, tuple[int, Tensor]] = field(default_factory=dict)
    # Inputs that Dynamo's graph holds as attributes, as it does when weights are to be frozen.
    attributes: Mapping[Hashable, tuple[str, Tensor]] = field(default_factory=dict)


def input_descriptions(module: GraphModule) -> list[Any]:
    return list(_described_inputs(module.graph))


def _described_inputs(graph: Graph) -> dict[Any, Node]:
    return {n.meta.get("desc") or n.name: n for n in graph.find_nodes(op="placeholder")}


def output_descriptions(module: GraphModule) -> list[Any]:
    return list(module.graph.output_node().meta.get("desc") or ())


def without_checkpoints(module: GraphModule) -> None:
    """Put the nodes of checkpointed bodies in the graph. Dynamo's node for one is only for tracing.

    They are named as the recorder names them, so that each is held against what is traced from it.
    """
    found = checkpoints(module)
    for call, path, body in found:
        without_checkpoints(body)
        holder, *given = call.args
        copies = dict[Node, Any](zip(body.graph.find_nodes(op="placeholder"), given, strict=True))
        for node in body.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            target = node.target
            if node.op in ("get_attr", "call_module"):
                target = f"{path}_{target}"
                set_attribute(module, target, attribute(body, node.target))
            args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
            with module.graph.inserting_before(call):
                new = module.graph.create_node(node.op, target, args, kwargs, f"{path}_{node.name}")
            copies[node], new.meta = new, {NAME_IN_BODY: node.name} | node.meta
        results: Any = map_arg(body.graph.output_node().args[0], copies.__getitem__)
        for pick in list(call.users):
            pick.replace_all_uses_with(results[pick.args[1]])
            module.graph.erase_node(pick)
        module.graph.erase_node(call)
        module.graph.erase_node(holder)  # type: ignore[arg-type]
        delattr(module, path)
    for child in module.children():
        if isinstance(child, GraphModule):
            without_checkpoints(child)
    if found:
        module.recompile()


@dataclass(frozen=True)
class Adapter:
    """The converter from a frame to a program that runs eagerly, with a given interface."""

    _api: SimpleNamespace
    _stand_ins: Mapping[Any, Any]
    draws: Draws | None = None  # With these, its programs draw as Inductor's code does.
    swap: Callable[[Tensor], Tensor] = lambda tensor: tensor  # An attribute as one call found it.

    def plain_interface(self, module: GraphModule, outputs: int, views: Any) -> FrameInterface:
        """The interface of Dynamo's graph."""
        kinds, inputs = self._api.descriptors, len(module.graph.find_nodes(op="placeholder"))
        held = {
            kinds.ParamAOTInput: module.named_parameters,
            kinds.BufferAOTInput: module.named_buffers,
        }
        return FrameInterface(
            [kinds.PlainAOTInput(i) for i in range(inputs)],
            [kinds.PlainAOTOutput(i) for i in range(outputs)],
            views,
            {
                kind(path): (path, self.swap(tensor))
                for kind, named in held.items()
                for path, tensor in named(remove_duplicate=False)
            },
        )

    def fits(self, module: GraphModule, interface: FrameInterface) -> bool:
        """Whether a graph can take the interface. Subclasses and overlapping writes prevent it."""
        forward = [d for d in input_descriptions(module) if not self._is_extra(d)]
        outputs = output_descriptions(module)
        known = {*interface.inputs, *interface.attributes}
        return set(forward) <= known and set(interface.outputs) <= set(outputs)

    def _is_extra(self, description: Any) -> bool:
        kinds = self._api.descriptors
        tokens = (kinds.ForwardTokenAOTInput, kinds.BackwardTokenAOTInput)
        return isinstance(description, kinds.AOTInput) and (
            description.is_tangent() or isinstance(description, tokens)
        )

    def program(
        self,
        frame: Frame,
        interface: FrameInterface | None = None,
        autocast: Mapping[str, torch.dtype] | None = None,
    ) -> Program:
        module = copy_module(frame.module, self.swap)
        without_checkpoints(module)
        if self.draws:
            self.draws.give_to(module, frame)
        for _, each in graph_modules(module):
            # The compiler's own class generates no code until it is called.
            each.__class__ = type(GraphModule.__new__(GraphModule))
            self._make_runnable(each.graph, frame.level)
        if interface is not None and module.graph.find_nodes(op="output"):
            self._take_outputs(module.graph, interface)
            inputs, held = _described_inputs(module.graph), interface.attributes
            inputs_to_attributes(module, {n: held[d] for d, n in inputs.items() if d in held})
            self._take_inputs(module.graph, interface, frame.level == "joint")
        _under_autocast(module.graph, autocast or {})
        with run_as(_GIVES_LIST, overrides.returning_its_list):
            return snapshot(module, lambda tensor: tensor)

    def _make_runnable(self, graph: Graph, level: str) -> None:
        graph.set_codegen(CodeGen())
        for node in graph.nodes:
            if node.op == "call_function" and node.target in self._stand_ins:
                node.target = self._stand_ins[node.target]
            if level == "dynamo" and node.op == "placeholder" and "example_value" in node.meta:
                node.meta["val"] = node.meta["example_value"]  # So that metadata is checked.
            schema = _torch.schema_of(node.target)
            if schema and schema.is_mutable and not schema.returns and node.users:
                node.meta[_GIVES_LIST] = "the list that it writes to"
            # Saved values have the strides that Inductor chose, for which it takes any view.
            if level == "backward" and node.target is aten.view.default:
                node.target = aten.reshape.default
            if stack := node.meta.get("nn_module_stack"):
                node.meta["nn_module_stack"] = {
                    key: (_module_path(path), kind) for key, (path, kind) in stack.items()
                }
        # Passes may leave nodes out of order, since Inductor sorts them after each phase.
        with contextlib.suppress(AssertionError):  # A cycle, which the engine reports.
            self._api.sort(graph)

    def _take_outputs(self, graph: Graph, interface: FrameInterface) -> None:
        output = graph.output_node()
        returned: Any = output.args[0]
        described = output.meta.get("desc") or ()
        if not isinstance(returned, (tuple, list)) or len(returned) != len(described):
            return  # A pass has changed their number, which the engine reports.
        values = dict(zip(described, returned, strict=True))
        inputs = _described_inputs(graph)
        results = [values.get(description) for description in interface.outputs]
        with graph.inserting_before(output):
            for description, value in values.items():
                target = inputs.get(getattr(description, "mutated_input", ()))
                if target is not None and description not in interface.outputs:
                    graph.create_node(
                        "call_function",
                        aten.copy_.default,
                        (target, value),
                        name=f"write_{target.name}",
                    )
            for index, (position, view) in interface.views.items():
                if (base := inputs.get(interface.inputs[position])) is not None:
                    args = base, list(view.shape), list(view.stride()), view.storage_offset()
                    results[index] = graph.create_node(
                        "call_function", aten.as_strided.default, args, name=f"view_of_{base.name}"
                    )
        output.args = (tuple(results),)

    def _take_inputs(self, graph: Graph, interface: FrameInterface, is_joint: bool) -> None:
        given = _described_inputs(graph)
        extra = [n for d, n in given.items() if d not in interface.inputs and self._is_extra(d)]
        tangents = [node for node in extra if node.meta["desc"].is_tangent()]
        if is_joint and tangents:
            _drop_backward(graph, tangents)
        for node in extra:
            if node not in tangents:  # A token that orders side effects, and holds nothing.
                with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                    node.replace_all_uses_with(graph.call_function(aten.zeros.default, ([0],)))
            if not node.users:
                graph.erase_node(node)
        last = None
        for index, description in enumerate(interface.inputs):
            with graph.inserting_after(last) if last else graph.inserting_before():
                node = given.get(description) or graph.placeholder(f"unused_{index}")
            if last is not None:
                last.append(node)
            last = node


def _drop_backward(graph: Graph, tangents: list[Node]) -> None:
    backward = set(tangents)
    for node in graph.nodes:
        if node.op != "output" and not backward.isdisjoint(node.all_input_nodes):
            backward.add(node)
    for node in reversed(graph.nodes):
        is_unused = not node.users and node.op not in ("placeholder", "output")
        if is_unused and (node in backward or not node.is_impure()):
            graph.erase_node(node)


def _under_autocast(graph: Graph, autocast: Mapping[str, torch.dtype]) -> None:
    """Wrap Dynamo's graph in the caller's autocast. Later graphs spell the casts out."""
    modes: Any = torch.amp.autocast_mode
    for kind, dtype in autocast.items():
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            entered = graph.call_function(modes._enter_autocast, (kind, dtype, True, False))
        with graph.inserting_before(graph.output_node()):
            graph.call_function(modes._exit_autocast, (entered,))


def _module_path(source: str) -> str:
    """`L['self']._modules['layers'][0]` as `layers.0`."""
    path = re.sub(r"(?:\._modules)?\['?([^\]']+)'?\]", r".\1", str(source))
    path = re.sub(r"getattr\(|\)", "", re.sub(r", '([^']+)'", r".\1", path))
    return re.sub(r"^[LG]\.(?:(?:self|fn)(?:\.|$))?", "", path)

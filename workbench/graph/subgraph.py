"""Cutting parts out of a graph, as flat graphs that run on the values recorded at the cut."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from workbench._torch import pytree
from workbench.graph.inputs import Inputs
from workbench.graph.overrides import Override
from workbench.graph.program import CALLS, Program
from workbench.graph.run import Run
from workbench.tensors.values import is_plain, leaves, tensors_in


@dataclass(frozen=True)
class Subgraph:
    """A graph that takes tensors and returns a tuple. Weights stay attributes."""

    program: Program
    inputs: Inputs
    sources: tuple[str, ...]  # For each input, the node of the whole graph that it stands for.
    results: tuple[str, ...]  # Likewise for each output.


class _Builder:
    def __init__(self, program: Program) -> None:
        self.graph, self._program = Graph(), program
        self._given: dict[Node, tuple[str, Tensor]] = {}
        self._overrides: dict[str, Override | None] = {}

    def copy(self, node: Node, copies: Mapping[Node, Any]) -> Node:
        new = self.graph.node_copy(node, copies.__getitem__)
        self._overrides[new.name] = self._program.calls[node.name].override
        return new

    def take(self, node: Node, value: Any) -> Any:
        """Make an input of each tensor in a node's value. Anything else becomes a constant."""

        def placeholder(tensor: Tensor) -> Node:
            last = next(reversed(self._given), None)
            with self.graph.inserting_after(last) if last else self.graph.inserting_before():
                new = self.graph.placeholder(node.name)
            new.target = new.name
            if tensor is value and "val" in node.meta:
                new.meta["val"] = node.meta["val"]
            self._given[new] = node.name, tensor.detach()
            return new

        return pytree.tree_map_only(Tensor, placeholder, value)

    def finish(self, outputs: Sequence[Any], results: Sequence[str]) -> Subgraph:
        self.graph.output(tuple(outputs))
        module = GraphModule(self._program.module, self.graph)
        module.training = False  # A graph's calls do not read it, and exporters warn about it.
        values = tuple(value for _, value in self._given.values())
        sources = tuple(name for name, _ in self._given.values())
        program = Program(module)
        for name, override in self._overrides.items():  # The rules that gave them may be gone.
            program.calls[name] = replace(program.calls[name], override=override)
        program.bodies.update({path: self._program.bodies[path] for path in program.bodies})
        return Subgraph(program, Inputs(values, sources), sources, tuple(results))


def whole(program: Program, values: Sequence[Any]) -> Subgraph:
    """All of a graph. Outputs that are constants are left out."""
    builder, given = _Builder(program), dict(zip(program.placeholders, values, strict=True))
    copies: dict[Node, Any] = {}
    for name, node in program.nodes.items():
        if name in given:
            copies[node] = builder.take(node, given[name])
        elif name != program.output:
            copies[node] = builder.copy(node, copies)
    returned = [n for n in leaves(program.nodes[program.output or ""].args) if isinstance(n, Node)]
    return builder.finish([copies[node] for node in returned], [node.name for node in returned])


class Cutter:
    """Cuts subgraphs from a graph that ran. A *unit* is a call with its `getitem`s."""

    def __init__(self, program: Program, run: Run) -> None:
        self.program, self.run = program, run
        self.unit_of: dict[str, str] = {}
        for name, node in program.nodes.items():
            source = next(iter(program.calls[name].inputs), "")
            unpacks = node.target is operator.getitem and source in self.unit_of
            if unpacks and not isinstance(run.steps[source].value, Tensor):
                self.unit_of[name] = self.unit_of[source]
            elif node.op in CALLS:
                self.unit_of[name] = name
        ends = [program.output or "", *(name for name, step in run.steps.items() if step.wrote)]
        self._live = self.upstream(ends, program.nodes)
        self.units = [
            name
            for name, unit in self.unit_of.items()
            if name == unit and name in self._live and tensors_in(run.steps[name].value)
        ]

    def upstream(self, names: Collection[str], within: Collection[str]) -> set[str]:
        """These nodes, and those of `within` that they depend on."""
        found, allowed = set(names), set(within)
        for name in reversed(self.program.nodes):
            if name in found:
                sources = *self.program.calls[name].inputs, *self.run.steps[name].writers
                found.update(s for s in sources if self.unit_of.get(s, s) in allowed)
        return found

    def cut(self, *groups: Collection[str], values: Mapping[str, Any] | None = None) -> Subgraph:
        """Groups of units, side by side and unconnected. `values` replace recorded ones."""
        builder, outputs, results = _Builder(self.program), [], []
        for group in map(set, groups):
            members = [n for n, unit in self.unit_of.items() if unit in group and n in self._live]
            copies = self._copy(builder, members, values or {})
            for name in filter(lambda name: self._leaves(name, group), members):
                outputs.append(copies[self.program.nodes[name]])
                results.append(name)
        return builder.finish(outputs, results)

    def _copy(
        self, builder: _Builder, members: list[str], values: Mapping[str, Any]
    ) -> dict[Node, Any]:
        copies: dict[Node, Any] = {}
        for name in members:
            node = self.program.nodes[name]
            for source in node.all_input_nodes:
                if source in copies:
                    continue
                value = values.get(source.name, self.run.steps[name].inputs[source.name])
                if source.op == "get_attr":
                    copies[source] = builder.copy(source, copies)
                else:
                    is_input = source.op == "placeholder"
                    copies[source] = builder.take(source, value if is_input else _packed(value))
            copies[node] = builder.copy(node, copies)
        return copies

    def _leaves(self, name: str, group: set[str]) -> bool:
        """Whether a tensor is needed outside the group."""
        step = self.run.steps[name]
        readers = [user.name for user in self.program.nodes[name].users if user.name in self._live]
        outside = any(self.unit_of.get(reader) not in group for reader in readers)
        return isinstance(step.value, Tensor) and (outside or not readers)


def _packed(value: Any) -> Any:
    """Many runtimes misread a strided input. A fault that needs strides keeps its view node."""

    def pack(tensor: Tensor) -> Tensor:
        return tensor.clone(memory_format=torch.contiguous_format) if is_plain(tensor) else tensor

    return pytree.tree_map_only(Tensor, pack, value)

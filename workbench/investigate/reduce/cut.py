"""Some nodes of a graph as a graph of their own, fed with the values that a run recorded."""

import operator
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from workbench.graph.modules import copy_containers
from workbench.graph.program import CALLS, Program
from workbench.graph.run import Run
from workbench.investigate.attributes import set_attribute
from workbench.tensors.storage import Copier
from workbench.tensors.values import is_plain, map_tensors

_FEW = 8  # Up to this many operators, a region grows by one step at a time.


@dataclass(frozen=True)
class Cut:
    program: Program
    values: tuple[Any, ...]  # The inputs that it fails on.
    example: tuple[Any, ...]  # The inputs that its metadata describes.
    recorded: GraphModule | None = None  # The same part of the pass's result, to use in its place.


def copy_node(graph: Graph, node: Node, copies: dict[str, Node]) -> Node:
    """Add a node to a graph, under its own name, reading the copies of its inputs."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: copies[source.name])
    copies[node.name] = graph.create_node(node.op, node.target, args, kwargs, node.name)
    copies[node.name].meta.update(copy_containers(node.meta))
    return copies[node.name]


def as_module(graph: Graph, source: Program) -> GraphModule:
    """With those attributes of `source` that the graph reads."""
    root = nn.Module()
    for node in graph.nodes:
        if node.op in ("get_attr", "call_module"):
            set_attribute(root, node.target, source.attributes[node.name])
    return GraphModule(root, graph)


def is_part(node: Node) -> bool:
    """Whether a node only picks one result of another, and so goes wherever that one goes."""
    source = node.args[0] if node.target is operator.getitem else None
    return isinstance(source, Node) and source.op in CALLS and isinstance(node.args[1], int)


def operator_count(program: Program) -> int:
    nodes = (node for _, body in program.walk() for node in body.nodes.values())
    return sum(node.op in CALLS and not is_part(node) for node in nodes)


def _seen(run: Run, name: str, reader: str | None) -> Any:
    return run.steps[reader].inputs.get(name) if reader else run.steps[name].value


class Cutter:
    """With `keeps_inputs`, a cut also takes those inputs of the graph that it does not read."""

    def __init__(
        self, program: Program, run: Run, example: Run, home: torch.device, keeps_inputs: bool
    ) -> None:
        self.program, self._run, self._example, self._home = program, run, example, home
        self._kept_inputs = [program.nodes[name] for name in program.placeholders if keeps_inputs]
        self._to_home = Copier(lambda data: data.to(home))

    def units(self, names: Iterable[str]) -> list[str]:
        """The operators that these nodes are or belong to, in order."""
        found = set()
        for name in names:
            node: Any = self.program.nodes.get(name)
            while node is not None and is_part(node):
                node = node.args[0]
            if node is not None and node.op in CALLS and self._run.steps[node.name].has_value:
                found.add(node.name)
        return sorted(found, key=self.program.order.__getitem__)

    def regions(self, seeds: Iterable[str]) -> Iterator[list[str]]:
        """The seeds, then ever more of their surroundings, and last the whole graph."""
        nodes = self.program.nodes
        reached = {name for name in seeds if name in nodes and name != self.program.output}
        region, reach = self.units(reached), 1
        yield region
        while reached:
            known = len(reached)
            for _ in range(reach):
                beside = (n for r in reached for n in (*nodes[r].all_input_nodes, *nodes[r].users))
                reached |= {node.name for node in beside if node.op != "output"}
            if len(reached) == known:
                break
            if (wider := self.units(reached)) != region:
                region = wider
                yield region
            reach *= 2 if len(region) > _FEW else 1
        if (whole := self.units(nodes)) != region:
            yield whole

    def with_parts(self, units: Collection[str]) -> list[Node]:
        nodes = [self.program.nodes[name] for name in units]
        for node in nodes:
            nodes += filter(is_part, node.users)
        return sorted(nodes, key=lambda node: self.program.order[node.name])

    def cut(self, units: Collection[str]) -> Cut:
        nodes, graph, copies = self.with_parts(units), Graph(), dict[str, Node]()
        kept = set(nodes)
        outside: dict[Node, str] = {}  # With its first reader, which saw it as it was then.
        for node in nodes:
            for source in node.all_input_nodes:
                if source not in kept:
                    outside.setdefault(source, node.name)
        fed = sorted(
            {*self._kept_inputs, *(n for n in outside if n.op != "get_attr")}, key=self._position
        )
        for source in fed:
            copies[source.name] = graph.create_node("placeholder", source.name, name=source.name)
            copies[source.name].meta["val"] = source.meta.get("val")
        for node in [*(source for source in outside if source.op == "get_attr"), *nodes]:
            copy_node(graph, node, copies)
        graph.output(tuple(copies[node.name] for node in nodes if self._is_result(node, kept)))
        program = Program(as_module(graph, self.program))
        program.places = {name: self.program.place(name) for name in copies}
        values, example = (
            tuple(self._at_home(_seen(run, n.name, outside.get(n))) for n in fed)
            for run in (self._run, self._example)
        )
        return Cut(program, values, example)

    def _position(self, node: Node) -> int:
        return self.program.order[node.name]

    def _is_result(self, node: Node, kept: set[Node]) -> bool:
        if self._run.steps[node.name].value is None or not node.users:
            return False
        return any(user.op == "output" for user in node.users) or kept.isdisjoint(node.users)

    def _at_home(self, value: Any) -> Any:
        def move(tensor: Tensor) -> Tensor:
            if tensor.device == self._home:
                return tensor
            return self._to_home(tensor) if is_plain(tensor) else tensor.to(self._home)

        return map_tensors(move, value)

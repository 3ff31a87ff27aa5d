"""Cutting nodes out of a graph, as a graph that runs on the values recorded at the cut."""

import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from workbench.graph.inputs import Inputs
from workbench.graph.modules import copy_containers, set_attribute
from workbench.graph.program import CALLS, Program, State
from workbench.graph.run import Run, Slot
from workbench.tensors.values import identity, is_plain, leaves, map_tensors, tensors_in

# What a flat cut can keep, beyond what most backends want: dynamic sizes, dead nodes, and the
# strides of the values at the cut.
Kept = Literal["sizes", "dead", "strides"]
DYNAMIC_DIMS = "dynamic_dims"  # In the meta of an input of a cut that keeps sizes.
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


@dataclass(frozen=True)
class Subgraph:
    """Some nodes of a graph, with values to run them on. It returns a tuple, and holds weights."""

    program: Program
    values: tuple[Any, ...]
    example: tuple[Any, ...]  # The values that its metadata describes.
    sources: tuple[str, ...]  # For each input, the node of the whole graph that it stands for.
    results: tuple[str, ...]  # Likewise for each output.
    recorded: GraphModule | None = None  # What a pass made of these nodes in the whole graph.
    earlier: tuple[tuple[Any, ...], ...] = ()  # The values of the calls before this one.

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.values, self.sources)


class SubgraphBuilder:
    """A subgraph under construction. If `flat`, it takes tensors only, as backends require."""

    def __init__(self, program: Program, flat: bool = False, state: State | None = None) -> None:
        self._state = state or {}
        self.copies: dict[str, Any] = {}  # What stands for each node of `program`.
        self._program, self._flat, self._graph = program, flat, Graph()
        self._given: dict[Node, tuple[str, Any, Any]] = {}
        self._originals: dict[str, str] = {}

    def take(self, node: Node, value: Any, example: Any) -> Any:
        """Make a node an input. If `flat`, each tensor in it is one, and the rest is constant."""

        def placeholder(part: Any) -> Node:
            new = self._placeholder(node)
            if part is value and "val" in node.meta:
                new.meta["val"] = node.meta["val"]
            given = part.detach() if self._flat else part
            self._given[new] = node.name, given, given if self._flat else example
            return new

        taken = map_tensors(placeholder, value) if self._flat else placeholder(value)
        self.copies[node.name] = taken
        return taken

    def take_size(self, node: Node, value: int) -> None:
        """Read a symbolic size from a tensor input that has it, or else make it an input."""
        for name, taken in list(self.copies.items()):
            sizes = list(map(str, getattr(claim_of(self._program.nodes[name]), "shape", ())))
            if str(claim_of(node)) in sizes and isinstance(taken, Node):
                args = taken, sizes.index(str(claim_of(node)))
                self.copies[node.name] = self._graph.call_function(
                    torch.ops.aten.sym_size.int, args
                )
                return
        self.copies[node.name] = new = self._placeholder(node)
        new.meta[DYNAMIC_DIMS], self._given[new] = (), (node.name, value, value)

    def _placeholder(self, node: Node) -> Node:
        graph, last = self._graph, next(reversed(self._given), None)
        with graph.inserting_after(last) if last else graph.inserting_before():
            new = graph.create_node("placeholder", node.name, name=node.name)
        new.target = new.name
        return new

    def copy(self, node: Node) -> Node:
        """Add a node whose inputs have been taken or copied. It keeps its name, if that is free."""
        new = self._graph.node_copy(node, lambda source: self.copies[source.name])
        new.meta = copy_containers(node.meta)
        self.copies[node.name], self._originals[new.name] = new, node.name
        return new

    def finish(self, results: Sequence[str], outputs: Sequence[Any] | None = None) -> Subgraph:
        """Return the copies of `results`, unless other `outputs` stand for them."""
        whole, root = self._program, nn.Module()
        self._graph.output(tuple(outputs or (self.copies[name] for name in results)))
        for name in self._originals.values():
            if name in whole.attributes:
                path = str(whole.nodes[name].target)
                set_attribute(root, path, self._state.get(path, whole.attributes[name]))
        root.training = not self._flat  # A graph's calls do not read it, and exporters warn.
        program = Program(GraphModule(root, self._graph))
        for new, old in self._originals.items():  # The rules that gave overrides may be gone.
            program.calls[new] = replace(program.calls[new], override=whole.calls[old].override)
        program.bodies.update({path: whole.bodies[path] for path in program.bodies})
        sources, values, example = (tuple(g[i] for g in self._given.values()) for i in range(3))
        return Subgraph(program, values, example, sources, tuple(results))


def whole(program: Program, values: Sequence[Any], state: State | None = None) -> Subgraph:
    """All of a graph, flat. Outputs that are constants are left out."""
    builder = SubgraphBuilder(program, flat=True, state=state)
    given = dict(zip(program.placeholders, values, strict=True))
    for name, node in program.nodes.items():
        if name in given:
            builder.take(node, given[name], given[name])
        elif name != program.output:
            builder.copy(node)
    returned = leaves(program.nodes[program.output or ""].args)
    return builder.finish([node.name for node in returned if isinstance(node, Node)])


class Cutter:
    """A source of subgraphs of a graph that ran. A *unit* is a call with its `getitem`s.

    A cut for a pass keeps dead nodes and strides, and returns as little as it can, since any of
    these may decide whether a pattern matches. A `flat` cut is for a backend: it has no dead
    nodes, takes tensors only, and returns every tensor that the rest of the graph reads.
    A fault may need more of the graph, which `keeps` names.
    `example` is the run that the graph's metadata describes, where that is another one.
    """

    def __init__(
        self,
        program: Program,
        run: Run,
        example: Run | None = None,
        flat: bool = False,
        keeps: frozenset[Kept] = frozenset(),
    ) -> None:
        self.keeps = keeps
        self.program, self.run, self._example, self._flat = program, run, example or run, flat
        self.unit_of: dict[str, str] = {}
        for name, node in program.nodes.items():
            source = _picked_from(node)
            if source and not isinstance(run.steps[source].value, Tensor):
                self.unit_of[name] = self.unit_of[source]
            elif node.op in CALLS:
                self.unit_of[name] = name
        ends = [program.output or "", *(name for name, step in run.steps.items() if step.wrote)]
        self._live = self.upstream(ends, program.nodes) if flat else set(program.nodes)
        self._kept = set(program.nodes) if "dead" in keeps else self._live
        self.units = self.units_of(self._kept)

    def keeping(self, keeps: Iterable[Kept]) -> "Cutter":
        return Cutter(self.program, self.run, self._example, self._flat, frozenset(keeps))

    @property
    def has_dead_nodes(self) -> bool:
        return not self._live.issuperset(self.unit_of)

    @property
    def has_dynamic_sizes(self) -> bool:
        claims = leaves([claim_of(node) for node in self.program.nodes.values()])
        return any(isinstance(claim, _SYMBOLIC) or _dynamic_dims(claim) for claim in claims)

    @cached_property
    def state(self) -> State:
        """The attributes that earlier calls have changed, as this run found them."""
        own, results = self.program.tensors, self.run.results
        found = {p: results[slot].initial for p in own if (slot := Slot("attribute", p)) in results}
        return {
            path: tensor
            for path, tensor in found.items()
            if tensor is not None
            and not isinstance(own[path], nn.Parameter)
            and identity(tensor) != identity(own[path])
        }

    def units_of(self, names: Iterable[str]) -> list[str]:
        """The units that these nodes belong to, in order, less those with nothing to compare."""
        steps = {unit: self.run.steps[unit] for unit in map(self.unit_of.get, names) if unit}
        takes_any = not self._flat or "dead" in self.keeps
        found = (u for u, s in steps.items() if (s.has_value if takes_any else tensors_in(s.value)))
        return sorted(found, key=self.program.order.__getitem__)

    def upstream(self, names: Collection[str], within: Collection[str]) -> set[str]:
        """These nodes, and those of `within` that they depend on."""
        found, allowed = set(names), set(within)
        for name in reversed(self.program.nodes):
            if name in found:
                sources = *self.program.calls[name].inputs, *self.run.steps[name].writers
                found.update(s for s in sources if self.unit_of.get(s, s) in allowed)
        return found

    def cut(
        self,
        *groups: Collection[str],
        values: Mapping[str, Any] | None = None,
        inputs: Collection[str] = (),
        state: State | None = None,
    ) -> Subgraph:
        """Groups of units, side by side and unconnected.

        `values` replace recorded ones, and `inputs` are taken even if no unit reads them.
        """
        builder, outputs, results = SubgraphBuilder(self.program, self._flat, state), [], []
        for group in map(set, groups):
            if "sizes" in self.keeps:
                group |= self._sizes_behind(group)
            names = (n for n, unit in self.unit_of.items() if unit in group and n in self._kept)
            members = {name: self.program.nodes[name] for name in names}
            self._feed(builder, members, values or {}, inputs)
            for name, node in members.items():
                new = builder.copy(node)
                if self._is_result(node, members):
                    outputs.append(new)
                    results.append(name)
        subgraph = builder.finish(results, outputs)
        if not self._flat:  # Only then does each node keep its name.
            subgraph.program.places = {name: self.program.place(name) for name in builder.copies}
        return subgraph

    def _sizes_behind(self, group: Collection[str]) -> set[str]:
        """The calls that work out the symbolic numbers which these units read."""
        nodes = self.program.nodes
        sizes = {name for name in self.unit_of if isinstance(claim_of(nodes[name]), _SYMBOLIC)}
        found = set(group)
        for name in reversed(nodes):
            if name in found:
                found.update(sizes.intersection(self.program.calls[name].inputs))
        return found & sizes

    def _feed(
        self,
        builder: SubgraphBuilder,
        members: Mapping[str, Node],
        values: Mapping[str, Any],
        inputs: Collection[str],
    ) -> None:
        """Add what the members read from outside, as its first reader saw it."""
        readers: dict[str, str] = {}
        for name, node in members.items():
            for source in node.all_input_nodes:
                if source.name not in members:
                    readers.setdefault(source.name, name)
        sizes: dict[Node, int] = {}
        for name in sorted({*readers, *inputs}, key=self.program.order.__getitem__):
            node, reader = self.program.nodes[name], readers.get(name)
            if node.op == "get_attr":
                builder.copy(node)
                continue
            value, example = (
                run.steps[reader].inputs.get(name) if reader else run.steps[name].value
                for run in (self.run, self._example)
            )
            value = values.get(name, value)
            if "sizes" in self.keeps and isinstance(claim_of(node), torch.SymInt):
                sizes[node] = value
                continue
            packs = self._flat and node.op != "placeholder" and "strides" not in self.keeps
            taken = builder.take(node, map_tensors(_packed, value) if packs else value, example)
            for new, claim in zip(leaves(taken), leaves(claim_of(node)), strict=False):
                if packs and isinstance(new, Node) and _is_strided(new.meta.get("val"), value):
                    new.meta["val"] = claim.contiguous()  # A backend may go by the metadata.
                if "sizes" in self.keeps and isinstance(new, Node) and _dynamic_dims(claim):
                    new.meta[DYNAMIC_DIMS] = _dynamic_dims(claim)
        for node, size in sizes.items():
            builder.take_size(node, size)

    def _is_result(self, node: Node, members: Collection[str]) -> bool:
        value = self.run.steps[node.name].value
        readers = {user.name for user in node.users} & self._kept
        outside = readers.difference(members)
        if self._flat:
            is_live = node.name in self._live
            return isinstance(value, Tensor) and is_live and bool(outside or not readers)
        is_last = outside == readers or self.program.output in readers
        return value is not None and bool(readers) and is_last


def claim_of(node: Node) -> Any:
    """What the metadata says that a node gives. Dynamo has a key of its own."""
    return node.meta.get("val", node.meta.get("example_value"))


def _dynamic_dims(claim: Any) -> tuple[int, ...]:
    sizes = claim.shape if isinstance(claim, Tensor) and not claim.is_nested else ()
    return tuple(dim for dim, size in enumerate(sizes) if not isinstance(size, int))


def dynamic_shapes(module: GraphModule) -> tuple[object, ...] | None:
    """For `torch.export.export` of a subgraph that a `recompile` function is given.

    It is None, unless the fault has not shown with fixed sizes.
    """
    found = [node.meta.get(DYNAMIC_DIMS) for node in module.graph.find_nodes(op="placeholder")]
    auto = torch.export.Dim.AUTO
    shapes = tuple(auto if dims == () else dims and dict.fromkeys(dims, auto) for dims in found)
    return shapes if any(shapes) else None


def _picked_from(node: Node) -> str | None:
    """The call that a `getitem` reads."""
    source = node.args[0] if node.target is operator.getitem else None
    return source.name if isinstance(source, Node) and source.op in CALLS else None


def operator_count(program: Program) -> int:
    """Calls in a graph and its bodies, less those that only pick one result of another."""
    calls = (n for _, body in program.walk() for n in body.nodes.values() if n.op in CALLS)
    return sum(not (_picked_from(node) and isinstance(node.args[1], int)) for node in calls)


def _is_strided(claim: Any, value: Any) -> bool:
    are_tensors = isinstance(claim, Tensor) and isinstance(value, Tensor)
    return are_tensors and is_plain(value) and not value.is_contiguous()


def _packed(tensor: Tensor) -> Tensor:
    """Many runtimes misread a strided input. A fault that needs strides keeps its view node."""
    return tensor.clone(memory_format=torch.contiguous_format) if is_plain(tensor) else tensor


def read_results(node: Node) -> set[int] | None:
    """Which results of a node that returns a tuple are read. None if the tuple is used whole.

    Kernels, real and fake, are loose about the others, such as saved statistics.
    """
    picks: dict[Node, Any] = {u: u.args[1] for u in node.users if u.target is operator.getitem}
    is_unpacked = all(isinstance(picks.get(user), int) for user in node.users)
    return {index for user, index in picks.items() if user.users} if is_unpacked else None

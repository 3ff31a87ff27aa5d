"""One stage, or two laid over each other, as a flat graph that includes the nodes of bodies."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from torch import Tensor
from torch.fx import Node

from workbench.graph.places import Place
from workbench.graph.run import NodeRun
from workbench.graph.training import forward_nodes, phase_of
from workbench.lineage.changes import Change, Changes, Side
from workbench.lineage.lineage import Lineage
from workbench.tensors.comparison import relative_gap

DiffSide = Literal["after", "before", "both"]
GONE = "-"  # Starts the id of a removed node. Every other id is a full name in the later stage.


@dataclass(slots=True)
class Vertex:
    """A node of either stage, with its value and its change."""

    id: str
    name: str  # Its full name in the stage that `side` belongs to.
    local: str  # Its name within its own body.
    side: Side
    changes: Changes
    is_old: bool  # Whether `side` is the earlier stage.
    inputs: list[str]
    old_inputs: list[str] = field(default_factory=list)  # Edges that the later stage lacks.
    node: Node = field(init=False)
    prefix: str = field(init=False)  # The path of its body, with a closing dot.

    def __post_init__(self) -> None:
        self.node = self.side.program.nodes[self.local]
        self.prefix = self.name.removesuffix(self.local)

    @property
    def node_run(self) -> NodeRun | None:
        return self.side.run.steps.get(self.local) if self.side.run else None

    @property
    def value(self) -> Any:
        return self.side.own_value(self.local)

    @property
    def old_value(self) -> Any:
        """What the node that it stands for gave in the earlier stage."""
        same = self.changes.lineage.same.get(self.local)
        old = None if self.is_old else self.changes.counterpart(self.local) or same
        return self.changes.before.own_value(old) if old else None

    @property
    def has_true_counterpart(self) -> bool:
        """False for a step of a rewrite that differs from the node it replaced on purpose."""
        new, old = self.value, self.old_value
        return self.local in self.changes.errors or relative_gap(new, old) is None

    @property
    def change(self) -> Change | None:
        if not self.is_old:
            return self.changes.of(self.local)
        survivor = self.changes.lineage.survivors.get(self.local)
        return self.changes.of(survivor) if survivor else self.changes.removed[self.local]

    @property
    def place(self) -> Place:
        return self.side.program.place(self.local)

    @property
    def phase(self) -> str:
        return phase_of(self.side.program, self.local)

    @property
    def is_weight(self) -> bool:
        return isinstance(self.side.program.attributes.get(self.local), Tensor)


class FlatGraph:
    """The nodes of a stage and of its bodies under their full names, with their edges."""

    def __init__(self, changes: Changes, shown: DiffSide = "after") -> None:
        self.changes, self.shown = changes, shown
        self.vertices = {vertex.id: vertex for vertex in _vertices(changes, shown, "", "")}
        for vertex in self.vertices.values():  # A malformed graph may read nodes that it lacks.
            vertex.inputs = [name for name in vertex.inputs if name in self.vertices]
            vertex.old_inputs = [name for name in vertex.old_inputs if name in self.vertices]

    @cached_property
    def users(self) -> dict[str, list[str]]:
        users: dict[str, list[str]] = defaultdict(list)
        for vertex in self.vertices.values():
            for source in (*vertex.inputs, *vertex.old_inputs):
                users[source].append(vertex.id)
        return users

    @cached_property
    def inlined(self) -> set[str]:
        """Weights that are named in the boxes of their users, and have no box of their own."""
        return {
            name
            for name, vertex in self.vertices.items()
            if vertex.is_weight
            and not (self.users[name] and (change := vertex.change) and change.is_edit)
        }

    @cached_property
    def forward_nodes(self) -> dict[str, str]:
        return forward_nodes(self.changes.after.program)

    @cached_property
    def from_weights(self) -> set[str]:
        """Nodes that no input of the model reaches, so that their values tell of the weights."""
        reached = self._downstream(lambda v: v.node.op == "placeholder" and not v.prefix)
        return self.vertices.keys() - reached

    @cached_property
    def from_stand_ins(self) -> set[str]:
        """Nodes that borrowed the earlier stage's value after a crash, and all downstream."""
        return self._downstream(lambda vertex: bool(vertex.node_run and vertex.node_run.borrowed))

    def outermost(self, names: list[str]) -> list[str]:
        """Without those in the bodies of others, whose cost is part of their caller's."""
        depths = [self.vertices[name].prefix.count(".") for name in names]
        least = min(depths, default=0)
        return [name for name, depth in zip(names, depths, strict=True) if depth == least]

    def _downstream(self, is_start: Callable[[Vertex], bool]) -> set[str]:
        reached: set[str] = set()
        for name, vertex in self.vertices.items():
            if is_start(vertex) or not reached.isdisjoint(vertex.inputs):
                reached.add(name)
        return reached


def _vertices(changes: Changes, shown: DiffSide, prefix: str, old_prefix: str) -> Iterator[Vertex]:
    before, after, lineage = changes.before, changes.after, changes.lineage

    def id_of(old: str) -> str:
        survivor = lineage.survivors.get(old)
        return prefix + survivor if survivor else GONE + old_prefix + old

    def old_inputs(old: str) -> list[str]:
        return list(dict.fromkeys(map(id_of, before.program.calls[old].inputs)))

    def old_vertex(old: str) -> Vertex:
        return Vertex(id_of(old), old_prefix + old, old, before, changes, True, old_inputs(old))

    # A removed node is listed before the first survivor that followed it.
    removed_before: dict[str | None, list[str]] = defaultdict(list)
    follower = None
    for old in reversed(before.program.nodes) if shown == "both" else ():
        follower = lineage.survivors.get(old, follower)
        if old not in lineage.survivors:
            removed_before[follower].append(old)

    if shown == "before":
        yield from map(old_vertex, before.program.nodes)
    else:
        for name, call in after.program.calls.items():
            yield from map(old_vertex, reversed(removed_before.get(name, ())))
            inputs = [prefix + source for source in dict.fromkeys(call.inputs)]
            if name in after.program.attributes:
                path = str(after.program.nodes[name].target)
                if body := after.program.bodies.get(path):
                    inputs.append(f"{prefix}{path}.{body.output}")
            vertex = Vertex(prefix + name, prefix + name, name, after, changes, False, inputs)
            if shown == "both" and name in lineage.same:
                vertex.old_inputs = [i for i in old_inputs(lineage.same[name]) if i not in inputs]
            yield vertex
        yield from map(old_vertex, reversed(removed_before.get(None, ())))
    for path in after.program.bodies:
        side = after.body(path)
        inner = changes.bodies.get(path)
        if inner or shown != "before":
            old_path = lineage.bodies[path][0] if inner else path
            yield from _vertices(
                inner or Changes(side, side, Lineage()),
                shown if inner else "after",
                f"{prefix}{path}.",
                f"{old_prefix}{old_path}.",
            )

"""How the nodes of one graph descend from those of an earlier one."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Protocol

from workbench.graph.places import Place
from workbench.graph.program import Program
from workbench.lineage.edits import Edit

Names = dict[str, tuple[str, ...]]


@dataclass
class Lineage:
    """Which node became which. Each mapping goes from later names to earlier ones."""

    same: dict[str, str] = field(default_factory=dict)  # The same node, perhaps edited.
    counterparts: Names = field(default_factory=dict)  # Nodes whose value it stands for.
    origins: dict[str, str] = field(default_factory=dict)  # The node it was made for.
    bodies: dict[str, tuple[str, "Lineage"]] = field(default_factory=dict)
    guessed: tuple[str, ...] = ()  # Nodes of which a retrace left no evidence.
    edits: tuple[Edit, ...] = ()  # In the order in which one pass made them.

    @classmethod
    def unchanged(cls, program: Program) -> "Lineage":
        same = {name: name for name in program.nodes}
        bodies = {path: (path, cls.unchanged(body)) for path, body in program.bodies.items()}
        return cls(same, {name: (name,) for name in same}, same, bodies)

    @cached_property
    def survivors(self) -> dict[str, str]:
        """The later name of each earlier node that is still there."""
        return {old: new for new, old in self.same.items()}

    def ancestors(self, name: str) -> set[str]:
        origin = [self.origins[name]] if name in self.origins else []
        return {*self.counterparts.get(name, ()), *origin}

    def descendants(self, old_names: Collection[str]) -> frozenset[str]:
        """Follow full names forward."""
        found = {
            new
            for new in self.origins.keys() | self.counterparts.keys()
            if not self.ancestors(new).isdisjoint(old_names)
        }
        for path, (old_path, body) in self.bodies.items():
            inner = {name.removeprefix(f"{old_path}.") for name in old_names if "." in name}
            found.update(f"{path}.{name}" for name in body.descendants(inner))
        return frozenset(found)

    def then(self, later: "Lineage") -> "Lineage":
        """The lineage across this step and a later one."""
        counterparts = {
            new: _unique(old for mid in middle for old in self.counterparts.get(mid, ()))
            for new, middle in later.counterparts.items()
        }
        return Lineage(
            {new: self.same[mid] for new, mid in later.same.items() if mid in self.same},
            {new: olds for new, olds in counterparts.items() if olds},
            {new: self.origins[mid] for new, mid in later.origins.items() if mid in self.origins},
            {
                path: (self.bodies[mid][0], self.bodies[mid][1].then(body))
                for path, (mid, body) in later.bodies.items()
                if mid in self.bodies
            },
        )

    def reversed(self) -> "Lineage":
        counterparts: Names = defaultdict(tuple)
        for new, olds in self.counterparts.items():
            for old in olds:
                counterparts[old] += (new,)
        origins = {old: news[-1] for old, news in counterparts.items()} | self.survivors
        bodies = {old: (new, body.reversed()) for new, (old, body) in self.bodies.items()}
        return Lineage(dict(self.survivors), dict(counterparts), origins, bodies)


def _unique(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


@dataclass
class Evidence:
    """What watching a pass revealed about one graph. Earlier nodes are (graph path, name)."""

    kept: dict[str, tuple[str, str]] = field(default_factory=dict)  # The same object, or a copy.
    stamped: dict[str, tuple[str, str]] = field(default_factory=dict)  # Carries its metadata.
    replaced: dict[str, list[tuple[str, str]]] = field(default_factory=dict)  # Took its users.
    edits: tuple[Edit, ...] = ()
    is_retraced: bool = False  # The graph is a new one, and its `kept` nodes are copies.


def inherit_places(program: Program, before: Program, lineage: Lineage) -> None:
    """Give each node its origin's module and source line, which new and retraced nodes lack."""
    for name, origin in lineage.origins.items():
        if place := _inlined_place(program, name, before, origin) or before.place(origin):
            program.places[name] = place
    for name, call in program.calls.items():
        if not program.place(name) and name != program.output:
            nearby = filter(None, map(program.places.get, reversed(call.inputs)))
            program.places[name] = next(nearby, program.place(name))
    for path, (old_path, inner) in lineage.bodies.items():
        inherit_places(program.bodies[path], before.bodies[old_path], inner)


def _inlined_place(program: Program, name: str, before: Program, origin: str) -> Place | None:
    """The place of a node that was taken out of a body, such as a `no_grad` block."""
    paths = before.bodies_of(origin)
    assigned = Place.from_meta(program.nodes[name].meta).generated_name if paths else None
    bodies = (before.bodies[path] for path in paths)
    return next(
        (body.place(assigned) for body in bodies if assigned and assigned in body.nodes), None
    )


class Link(Protocol):
    """A graph in a sequence, with its lineage from the one before."""

    @property
    def program(self) -> Program: ...
    @property
    def lineage(self) -> Lineage: ...
    @property
    def changed(self) -> bool: ...


def lineage_between(links: Sequence[Link], start: int, end: int) -> Lineage:
    if start > end:
        return lineage_between(links, end, start).reversed()
    steps = [link.lineage for link in links[start + 1 : end + 1] if link.changed]
    return reduce(Lineage.then, steps) if steps else Lineage.unchanged(links[start].program)

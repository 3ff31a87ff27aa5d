"""A graph as a tree of groups: its modules, and ranges of nodes where a module is too large."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from workbench.graph.program import CALLS
from workbench.views.model.flat_graph import FlatGraph

MOST_BOXES = 300
_MOST_CHILDREN, _RANGES, _SHOWN_WHOLE, _MOST_LOOSE = 48, 20, 32, 4


@dataclass(eq=False)
class Group:
    """A module, or a range of nodes, that is drawn as one box until it is unfolded."""

    id: str
    label: str
    children: list["Group | str"] = field(default_factory=list)
    members: list[str] = field(default_factory=list)  # Every node below it.
    parent: "Group | None" = None


class GroupTree:
    """The groups of one graph, nested as its modules are."""

    def __init__(self, graph: FlatGraph) -> None:
        self.root = _by_module(graph)
        self.groups: dict[str, Group] = {}
        self.home: dict[str, Group] = {}
        if len(graph.vertices) - len(graph.inlined) > _SHOWN_WHOLE:
            _gather_loose_nodes(self.root, graph)
        self._settle(self.root)

    def _settle(self, group: Group) -> None:
        self.groups[group.id] = group
        group.children = _in_ranges(group, [_unwrapped(child) for child in group.children])
        for child in group.children:
            if isinstance(child, Group):
                child.parent = group
                self._settle(child)
                group.members += child.members
            else:
                self.home[child] = group
                group.members.append(child)

    def path_to(self, name: str) -> list[Group]:
        """The groups to open to see a node or a group's children, outermost first."""
        path, group = [], self.home.get(name) or self.groups.get(name)
        while group and group.parent:
            path.append(group)
            group = group.parent
        return path[::-1]

    def boxes(self, opened: Collection[str], group: Group | None = None) -> Iterator[Group | str]:
        for child in (group or self.root).children:
            if isinstance(child, Group) and child.id in opened:
                yield from self.boxes(opened, child)
            else:
                yield child

    def overview(self) -> list[str]:
        """Open a small graph whole, and of a large one each group that is most of it."""
        total = len(self.root.members)
        return [
            group.id
            for group in self.groups.values()
            if group.parent and (total <= _SHOWN_WHOLE or len(group.members) > total / 2)
        ]

    def within_budget(self, opened: Iterable[str], needed: Sequence[str]) -> list[str]:
        """Fold the groups that were opened first, until the rest can be laid out quickly."""
        kept = [name for name in opened if name in self.groups and name not in needed]
        while kept and sum(1 for _ in self.boxes({*kept, *needed})) > MOST_BOXES:
            holders = {self.groups[name].parent for name in (*kept, *needed)}
            kept.remove(next((name for name in kept if self.groups[name] not in holders), kept[0]))
        return [*kept, *needed]


def _by_module(graph: FlatGraph) -> Group:
    groups = {"": Group("/", "")}

    def group_at(path: str) -> Group:
        if path not in groups:
            outer, _, label = path.rpartition(".")
            groups[path] = Group(f"/{path}", label)
            group_at(outer).children.append(groups[path])
        return groups[path]

    for name, vertex in graph.vertices.items():
        if name not in graph.inlined:
            at_edge = vertex.node.op in ("placeholder", "output")
            path = vertex.prefix.rstrip(".") or ("" if at_edge else vertex.module)
            group_at(path).children.append(name)
    return groups[""]


def _gather_loose_nodes(root: Group, graph: FlatGraph) -> None:
    """Fold the top level's own stretches of nodes, as for a mask, which would bury its modules."""

    def is_loose(child: Group | str) -> bool:
        return isinstance(child, str) and graph.vertices[child].node.op in CALLS

    if any(isinstance(child, Group) for child in root.children):
        stretches = [(loose, list(part)) for loose, part in groupby(root.children, is_loose)]
        root.children, count = [], 0
        for loose, part in stretches:
            if loose and len(part) > _MOST_LOOSE:
                count += 1
                part = [Group(f"/({count})", f"{part[0]} … {part[-1]}", part)]
            root.children += part


def _unwrapped(child: Group | str) -> Group | str:
    """A group with one child would cost a click and show nothing."""
    while isinstance(child, Group) and len(child.children) == 1:
        inner = child.children[0]
        if isinstance(inner, Group):
            inner.label = f"{child.label}.{inner.label}"
        child = inner
    if isinstance(child, Group) and child.label.isdigit():
        child.label = ".".join(child.id[1:].split(".")[-2:])
    return child


def _in_ranges(group: Group, children: list[Group | str]) -> list[Group | str]:
    if len(children) <= _MOST_CHILDREN:
        return children
    size = max(_RANGES, math.ceil(len(children) / _RANGES))
    ranges: list[Group | str] = []
    for start in range(0, len(children), size):
        part = children[start : start + size]
        first, last = (end.label if isinstance(end, Group) else end for end in (part[0], part[-1]))
        whole = Group(f"{group.id}[{start}]", f"{first} … {last}", part)
        ranges.append(whole if len(part) > 1 else part[0])
    return ranges

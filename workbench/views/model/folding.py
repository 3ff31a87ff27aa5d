"""A graph as a tree of groups: its modules, and within a large one its functions and lines."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from workbench.errors import short_path
from workbench.graph.places import Frame, Place
from workbench.graph.program import CALLS
from workbench.views.model.flat_graph import FlatGraph, Vertex

MOST_BOXES = 300
_MOST_CHILDREN, _RANGES, _SHOWN_WHOLE, _MOST_LOOSE = 48, 20, 32, 3
_MOST_UNCUT = 16  # A module's own nodes. More are cut by source line.


@dataclass(eq=False)
class Group:
    """A module, or a stretch of code, that is drawn as one box until it is unfolded."""

    id: str
    label: str
    children: list["Group | str"] = field(default_factory=list)
    is_module: bool = False
    members: list[str] = field(default_factory=list)  # Every node below it.
    parent: "Group | None" = None


class _ModuleCall(NamedTuple):
    """One part of a module's path, and which call of that module a node was traced in."""

    name: str
    call: str | None = None  # None where the metadata does not say.


_Path = tuple[_ModuleCall, ...]


class _Member(NamedTuple):
    """All that decides a node's group."""

    name: str
    path: _Path
    inputs: tuple[str, ...]
    is_call: bool
    place: Place


class GroupTree:
    """The groups of one graph, nested as its modules are. Graphs with one `outline` share it."""

    def __init__(self, outline: Sequence[_Member]) -> None:
        self._members = {member.name: member for member in outline}
        self.groups: dict[str, Group] = {}
        self.home: dict[str, Group] = {}
        self.module_of: dict[str, str] = {}  # The path of each node's module, with its call.
        self.titles: dict[str, str] = {}  # Of a node that is all of a module, that module's name.
        self.root = Group("/", "", self._children("", list(self._members), 0))
        self._settle(self.root)

    def _children(
        self, outer: str, names: list[str], depth: int, within: str = ""
    ) -> list[Group | str]:
        """A group for each call of a submodule, and for lines whose nodes would bury them.

        `within` is the id of the line that the nodes lie in, inside the module `outer`.
        """
        total = len(self._members)
        places: dict[str, _ModuleCall | None] = {
            name: path[depth] if len(path := self._members[name].path) > depth else None
            for name in names
        }
        own = [name for name, place in places.items() if place is None]
        self.module_of.update(dict.fromkeys(own, outer))
        loose = [name for name in own if self._members[name].is_call]
        is_overview = len(own) < len(names) and total > _SHOWN_WHOLE and len(names) > total / 2
        labels: dict[str, str] = {}
        if total > _SHOWN_WHOLE and (is_overview or len(loose) > _MOST_UNCUT):
            for name, (line, label) in self._lines(loose).items():
                places[name], labels[line] = _ModuleCall(line), label

        children: list[Group | str] = []
        seen = Counter[str]()
        for part in _partition(self._members, places):
            members, module = part.members, part.module
            if module is None or (module in labels and len(members) <= _MOST_LOOSE):
                children += members
            elif module in labels:
                seen[""] += 1
                line = f"{within or '/' + outer}({seen['']})"
                inner = self._children(outer, members, depth, line)
                children.append(Group(line, labels[module], inner))
            else:
                number, seen[module] = seen[module], seen[module] + 1
                call = f"{module}@{number}" if number else module
                call = f"{outer}.{call}" if outer else call
                inner = self._children(call, members, depth + 1)
                children.append(Group(f"/{call}", module, inner, is_module=True))
        return children

    def _lines(self, names: list[str]) -> dict[str, tuple[str, str]]:
        """Each node's line in the outermost frame where they differ, as a key and a label.

        The label is the function that the line calls, or else the line's code.
        """
        stacks = {name: frames for name in names if (frames := self._frames(name))}
        for level in range(max(map(len, stacks.values()), default=0)):
            lines = {n: frames[level] for n, frames in stacks.items() if len(frames) > level}
            if len(set(lines.values())) < 2 and len(lines) == len(stacks):
                continue
            called = defaultdict(set)
            for name, line in lines.items():
                called[line].update([f.function for f in stacks[name][level + 1 :]][:1] or [""])
            return {
                name: (f".{line.path}:{line.line}", _label(line, called[line]))
                for name, line in lines.items()
            }
        return {}

    def _frames(self, name: str) -> list[Frame]:
        """Without those of decorators, which only hand their arguments on."""
        frames = self._members[name].place.frames
        return [frame for frame in frames if "*args, **kwargs)" not in frame.code]

    def _settle(self, group: Group) -> None:
        self.groups[group.id] = group
        children, labels = list(map(self._unwrapped, group.children)), Counter[str]()
        for child in children:
            if label := (child.label if isinstance(child, Group) else self.titles.get(child)):
                labels[label] += 1
                if labels[label] > 1:
                    label += f" #{labels[label]}"
                if isinstance(child, Group):
                    child.label = label
                else:
                    self.titles[child] = label
        group.children = self._in_ranges(group, children)
        for child in group.children:
            if isinstance(child, Group):
                child.parent = group
                self._settle(child)
                group.members += child.members
            else:
                self.home[child] = group
                group.members.append(child)

    def _unwrapped(self, child: Group | str) -> Group | str:
        """A group with one child would cost a click and show nothing."""
        while isinstance(child, Group):
            if child.is_module and child.label.isdigit():
                path = child.id[1:].split(".")[-2:]
                child.label = ".".join(part.partition("@")[0] for part in path)
            if len(child.children) != 1:
                break
            inner = child.children[0]
            if isinstance(inner, str):
                if child.is_module and self._members[inner].is_call:
                    self.titles[inner] = child.label
            elif inner.is_module:
                inner.label = f"{child.label}.{inner.label}"
            else:
                inner.label, inner.is_module = child.label, child.is_module
            child = inner
        return child

    def _in_ranges(self, group: Group, children: list[Group | str]) -> list[Group | str]:
        """Too many children go into ranges. Modules do only if they alone are too many to draw."""
        if len(children) <= _MOST_CHILDREN:
            return children

        def is_module(child: Group | str) -> bool:
            return child.is_module if isinstance(child, Group) else child in self.titles

        def label(child: Group | str) -> str:
            return child.label if isinstance(child, Group) else self.titles.get(child, child)

        size = max(_RANGES, math.ceil(len(children) / _RANGES))
        runs = [(named, list(run)) for named, run in groupby(children, is_module)]
        if sum(len(run) if named else 1 for named, run in runs) > MOST_BOXES // 2:
            runs = [(False, children)]
        ranges: list[Group | str] = []
        for named, run in runs:
            for part in (run[start : start + size] for start in range(0, len(run), size)):
                if named or len(part) <= _MOST_LOOSE:
                    ranges += part
                else:
                    title = f"{label(part[0])} … {label(part[-1])}"
                    ranges.append(Group(f"{group.id}[{len(ranges)}]", title, part))
        return ranges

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


def _own_path(vertex: Vertex) -> _Path:
    """The phases of a training step are the outermost groups."""
    stack = vertex.node.meta.get("nn_module_stack")
    entries = stack.items() if isinstance(stack, dict) else ()
    calls = tuple((str(v[0]), str(key)) for key, v in entries if isinstance(v, tuple))
    return _path_of(vertex.phase, vertex.place.module, calls)


@lru_cache(4096)
def _path_of(phase: str, module: str, stack: tuple[tuple[str, str], ...]) -> _Path:
    calls = {path: key.partition("@")[2] for path, key in stack}
    parts = module.split(".") if module else []
    modules = (
        _ModuleCall(part, calls.get(".".join(parts[: i + 1]))) for i, part in enumerate(parts)
    )
    return (_ModuleCall(phase), *modules) if phase else tuple(modules)


def outline(graph: FlatGraph) -> tuple[_Member, ...]:
    """Every node after its inputs. A body lies in the module of the node that calls it."""
    by_body: dict[str, list[Vertex]] = defaultdict(list)
    for name, vertex in graph.vertices.items():
        if name not in graph.inlined:
            by_body[vertex.prefix].append(vertex)

    def walk(prefix: str, outer: _Path) -> Iterator[_Member]:
        for vertex in by_body.pop(prefix, ()):
            is_port = vertex.node.op in ("placeholder", "output")
            bodies = [p for name in vertex.inputs if (p := graph.vertices[name].prefix) != prefix]
            users = graph.users[vertex.id] if bodies and vertex.node.op == "get_attr" else []
            placed = graph.vertices[users[0]] if users else vertex
            path = outer if prefix or is_port else _own_path(placed)
            for body in bodies:
                yield from walk(body, (*path, _ModuleCall(body[len(prefix) : -1])))
            is_call = vertex.node.op in CALLS
            yield _Member(vertex.id, path, tuple(vertex.inputs), is_call, vertex.place)

    members = list(walk("", ()))
    for prefix in list(by_body):  # Bodies that no node calls.
        members += walk(prefix, (_ModuleCall(prefix[:-1]),))
    return tuple(members)


@dataclass(eq=False)
class _Part:
    """Nodes that can be drawn as one box, and the parts that read them."""

    module: str | None
    call: str | None
    members: list[str] = field(default_factory=list)
    readers: set["_Part"] = field(default_factory=set)

    def reaches(self, others: set["_Part"]) -> bool:
        seen, pending = {self}, [self] if others else []
        while pending:
            fresh = pending.pop().readers - seen
            if fresh & others:
                return True
            seen |= fresh
            pending += fresh
        return False


def _partition(
    members: Mapping[str, _Member], places: Mapping[str, _ModuleCall | None]
) -> list[_Part]:
    """A node joins its module's latest part, unless it is of another call or closes a cycle."""
    parts: list[_Part] = []
    latest: dict[str, _Part] = {}
    part_of: dict[str, _Part] = {}
    for name, place in places.items():
        sources = {part_of[i] for i in members[name].inputs if i in part_of}
        module, call = place or (None, None)
        part = latest.get(module) if module else None
        if (
            part is None
            or (call != part.call and None not in (call, part.call))
            or part.reaches({s for s in sources if s is not part and part not in s.readers})
        ):
            parts.append(part := _Part(module, call))
            latest[module or ""] = part
        part.call = part.call if call is None else call
        part.members.append(name)
        part_of[name] = part
        for source in sources - {part}:
            source.readers.add(part)
    return parts


def _label(line: Frame, called: Collection[str]) -> str:
    [function, *others] = called
    if function.isidentifier() and function != "forward" and not others:
        return f"{function}()"
    return line.code.strip() or short_path(f"{line.path}:{line.line}")

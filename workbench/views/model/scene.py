"""A picture's worth of a graph: boxes, edges and frames, with their text and sizes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workbench import _torch
from workbench.graph.program import op_name
from workbench.investigate.cost import Flops
from workbench.lineage.changes import Change
from workbench.views.cost import flops_text
from workbench.views.model.facts import clip, is_noncontiguous, strides_text, type_text
from workbench.views.model.flat_graph import GONE, FlatGraph, Vertex
from workbench.views.model.folding import Group, GroupTree
from workbench.views.model.geometry import Item

# Widths of one character of the monospace text that drawing.js sets at 12 px and at 10 px.
_TITLE_CHARACTER, _SMALL_CHARACTER, _LINE = 7.3, 6.1, 13
_LONGEST_TEXT, _MOST_NEIGHBOURS, _MOST_AROUND, _HUB_USERS = 40, 6, 80, 6
_MOVES_DATA = re.compile("clone|copy|view|assert|sym_")
_SIGNS = {"added": "+", "removed": "−", "changed": "~"}
_FAULT_SIGNS = {"error": "✗", "warning": "!"}


def neighbourhood(graph: FlatGraph, seeds: Sequence[str], up: int, down: int) -> list[str]:
    """The seeds and what lies within so many steps before and after them, in graph order."""

    def is_drawn(name: str) -> bool:
        return name not in graph.inlined and not name.startswith(GONE)

    def inputs(name: str) -> list[str]:
        return [*graph.vertices[name].inputs, *graph.vertices[name].old_inputs]

    found = dict.fromkeys([name for name in seeds if name in graph.vertices][:_MOST_AROUND])
    levels = [list(found), list(found)]
    for distance in range(max(up, down)):
        for way, (steps, following) in enumerate(((up, inputs), (down, graph.users.__getitem__))):
            level = levels[way] if distance < steps else []
            reached = [
                n for m in level for n in [*filter(is_drawn, following(m))][:_MOST_NEIGHBOURS]
            ]
            fresh = [name for name in dict.fromkeys(reached) if name not in found]
            levels[way] = fresh[: _MOST_AROUND - len(found)]
            found.update(dict.fromkeys(levels[way]))
    return [name for name in graph.vertices if name in found]


@dataclass(frozen=True)
class SceneBuilder:
    """The maker of a graph's boxes and edges, around some nodes or folded by module."""

    graph: FlatGraph
    faults: Mapping[str, str]  # The severity at each site of a finding.
    marked: Collection[str] | None = None  # The only nodes whose change is to show, if not all.

    def local(self, names: Sequence[str], focus: str | None) -> Item:
        boxes, drawn = [], {*names, *self.graph.inlined}
        for vertex in map(self.graph.vertices.__getitem__, names):
            around = {"input": vertex.inputs, "user": self.graph.users[vertex.id]}
            hidden = {k: sum(n not in drawn and n[0] != GONE for n in v) for k, v in around.items()}
            more = [
                f"+{count} {noun}{'s' * (count > 1)}" for noun, count in hidden.items() if count
            ]
            boxes.append(self._node_box(vertex, ", ".join(more)))
        return self._scene(boxes, {name: name for name in names}, [], focus)

    def folded(
        self, tree: GroupTree, opened: Collection[str], extra: Sequence[str], flops: Flops
    ) -> Item:
        """`extra` has weights that are to have a box after all."""
        boxes = [self._node_box(self.graph.vertices[name]) for name in extra]
        box_of = {name: name for name in extra}
        frames: dict[str, Item] = {}
        for shown in tree.boxes(opened):
            if isinstance(shown, Group):
                box, holder = self._group_box(shown, flops), shown.parent
                box_of.update(dict.fromkeys(shown.members, shown.id))
            else:
                box = self._node_box(self.graph.vertices[shown], module=tree.titles.get(shown))
                holder = tree.home[shown]
                box_of[shown] = shown
            boxes.append(box | {"frame": _frame_id(holder)})
            while holder and holder.parent and holder.id not in frames:
                title = clip(holder.label, _LONGEST_TEXT)
                frames[holder.id] = {
                    "id": holder.id,
                    "title": title,
                    "frame": _frame_id(holder.parent),
                    "w": (len(title) + 2) * _TITLE_CHARACTER,
                }
                holder = holder.parent
        return self._scene(boxes, box_of, list(frames.values()), None)

    def _fault(self, vertex: Vertex) -> str | None:
        node_run = vertex.node_run
        if node_run and node_run.error:
            return "error"
        return None if vertex.is_old else self.faults.get(vertex.id)

    def _change(self, vertex: Vertex) -> str | None:
        is_marked = self.marked is None or vertex.id in self.marked
        return change.change if is_marked and (change := vertex.change) else None

    def _node_box(self, vertex: Vertex, more: str = "", module: str | None = None) -> Item:
        """A node that is all of a `module` goes by that name, unless the banner names the node."""
        fault, change, node = self._fault(vertex), self._change(vertex), vertex.node
        sign = _FAULT_SIGNS.get(fault or "") or _SIGNS.get(change or "")
        title = vertex.local if fault or not module else module
        lines = [f"{sign} {title}" if sign else title]
        if node.op != "output":
            lines.append("input" if node.op == "placeholder" else op_name(node))
        if vertex.phase in ("backward", "update"):
            lines.append(vertex.phase)
        weights = [
            self.graph.vertices[name] for name in vertex.inputs if name in self.graph.inlined
        ]
        if weights:
            short = (str(weight.node.target).rpartition(".")[2] for weight in weights)
            lines.append(f"with {', '.join(short)}")
        if change == "changed" and (edit := vertex.change):
            lines += _old_lines(edit) if vertex.is_old else _edit_lines(edit)
        kind = "port" if node.op in ("placeholder", "output") else "node"
        old_name = {"oldName": vertex.name} if vertex.is_old else {}
        if more:
            lines.append(more)
        return _box(vertex.id, kind, lines) | {"fault": fault, "change": change} | old_name

    def _group_box(self, group: Group, flops: Flops) -> Item:
        members = [self.graph.vertices[name] for name in group.members]
        faults, changes = Counter(map(self._fault, members)), Counter(map(self._change, members))
        fault = next((severity for severity in _FAULT_SIGNS if faults[severity]), None)
        counts = [f"{sign}{changes[change]}" for change, sign in _SIGNS.items() if changes[change]]
        counts += [f"{_FAULT_SIGNS[fault]}{faults[fault]}"] if fault else []
        lines = [f"▸ {group.label}", "  ".join([f"{len(members)} nodes", *counts])]
        counted = map(self.graph.vertices.__getitem__, self.graph.outermost(group.members))
        shows_old = self.graph.shown == "before"
        total = sum(flops.get(v.name) or 0 for v in counted if v.is_old == shows_old)
        lines[1] += f"  {flops_text(total)}" if total else ""
        if not group.is_module and (work := _main_operators(members)):
            lines.append(work)
        change = "changed" if changes.keys() - {None} else None
        extra = {"fault": fault, "change": change, "first": group.members[0]}
        return _box(group.id, "group", lines) | extra

    def _scene(
        self, boxes: list[Item], box_of: Mapping[str, str], frames: list[Item], focus: str | None
    ) -> Item:
        edges = self._edges(box_of, focus)
        if focus is None:
            _cut_hubs(boxes, edges)
        return {"boxes": boxes, "edges": edges, "frames": frames}

    def _edges(self, box_of: Mapping[str, str], focus: str | None) -> list[Item]:
        """One edge for each pair of boxes. A value is spelled out once, at the focus if it can."""
        carried: dict[tuple[str, str, bool], dict[str, None]] = defaultdict(dict)
        for name in sorted(box_of, key=lambda name: name != focus):
            vertex = self.graph.vertices[name]
            for source in (*vertex.inputs, *vertex.old_inputs):
                if source in box_of and (source == name or box_of[source] != box_of[name]):
                    gone = GONE in (source[0], name[0]) or source in vertex.old_inputs
                    carried[box_of[source], box_of[name], gone][source] = None
        edges, labelled = [], set()
        for (start, end, gone), sources in carried.items():
            if gone and (start, end, False) in carried:
                continue
            giver = self.graph.vertices[next(iter(sources))]
            was_read = gone and not giver.is_old
            value = giver.old_value if was_read else giver.value
            edge: Item = {
                "from": start,
                "to": end,
                "gone": gone,
                "noncontiguous": is_noncontiguous(value),
                "value": giver.name,
            }
            is_coarse = start != giver.id or end not in self.graph.vertices  # At a folded group.
            needs_label = not was_read and giver.id not in labelled
            if needs_label and (lines := _edge_lines(value, len(sources) - 1, is_coarse)):
                labelled.add(giver.id)
                width = max(map(len, lines)) * _SMALL_CHARACTER + 12
                edge.update(lines=lines, w=round(width), h=len(lines) * 12)
            edges.append(edge)
        return edges


def _main_operators(members: Sequence[Vertex]) -> str:
    """What a stretch of code computes, without the operators that only move data."""
    operators = (_torch.operator_of(vertex.node.target) for vertex in members)
    names = (str(op).split(".")[1] for op in operators if op and not getattr(op, "is_view", False))
    return ", ".join(dict.fromkeys(name for name in names if not _MOVES_DATA.search(name)))


def _frame_id(group: Group | None) -> str | None:
    return group.id if group and group.parent else None


def _box(name: str, kind: str, lines: list[str]) -> Item:
    lines = [clip(line, _LONGEST_TEXT) for line in lines]
    widths = [len(lines[0]) * _TITLE_CHARACTER, *(len(s) * _SMALL_CHARACTER for s in lines[1:])]
    size = {"w": round(max(widths)) + 24, "h": len(lines) * _LINE + 14}
    return {"id": name, "kind": kind, "lines": lines} | size


def _old_lines(change: Change) -> list[str]:
    """The arguments that the pass is about to change, as they were."""
    if any(field.kind == "op" for field in change.fields):
        return []
    return [f"{f.name}: {f.before}" for f in change.fields if f.kind == "argument"][:2]


def _edit_lines(change: Change) -> list[str]:
    """What the pass changed: the operator, or else the first arguments."""
    for field in change.fields:
        if field.kind == "op":
            return [f"was {field.before}"]
    return [f"{f.name}: {f.before} → {f.after}" for f in change.fields if f.kind == "argument"][:2]


def _edge_lines(value: Any, others: int, is_coarse: bool) -> list[str]:
    strides = "" if is_coarse and not is_noncontiguous(value) else strides_text(value)
    lines = [
        type_text(value) + (f" and {others} more" if others else ""),
        f"strides {strides}" if strides not in ("", "()") else "",
        "not contiguous" if is_noncontiguous(value) else "",
    ]
    return [clip(line, _LONGEST_TEXT) for line in lines if line]


def _cut_hubs(boxes: list[Item], edges: list[Item]) -> None:
    """Give a value that feeds many boxes, such as a mask, a stub at each user after the first.

    Its long edges would cross everything, and take most of the time of a layout.
    """
    frame_of = {box["id"]: box.get("frame") for box in boxes}
    groups = {box["id"] for box in boxes if box["kind"] == "group"}
    fanned: dict[str, list[Item]] = defaultdict(list)
    for edge in edges:
        fanned[edge["value"]].append(edge)
    for name, fan in fanned.items():
        most = _HUB_USERS // 2 if fan[0]["from"] in groups else _HUB_USERS
        for edge in fan[1:] if len(fan) > most else ():
            stub = _box(f"{name}>{edge['to']}", "stub", [name])
            boxes.append(stub | {"h": 20, "frame": frame_of[edge["to"]], "stands": edge["from"]})
            edge["from"] = stub["id"]

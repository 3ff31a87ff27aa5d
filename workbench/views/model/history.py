"""One node, followed through every stage."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

from workbench.graph.program import op_name
from workbench.views.model.flat_graph import FlatGraph, Vertex


class _Links(NamedTuple):
    """Full names from a stage back to the one before, and from that one forward."""

    back: dict[str, str]
    forward: dict[str, str]


class NodeHistory:
    """The names that a node has in every stage, and what each pass did to it."""

    def __init__(self, changed: Sequence[bool], graph_at: Callable[[int], FlatGraph]) -> None:
        """`graph_at` gives a stage's graph against the stage before."""
        self._changed, self._graph_at = changed, graph_at
        self._ops: list[dict[str, frozenset[str]]] = []
        self._events = cache(self._events_along)  # Most nodes have one trail in all stages.

    def of(self, stage: int, name: str) -> tuple[list[str | None], list[dict[str, Any]]]:
        """A node's trail of names, and what each pass did to it."""
        trail = self._trail(stage, name)
        return trail, self._events(tuple(trail))

    def _trail(self, stage: int, name: str) -> list[str | None]:
        """Its name in each stage: that of its origin before it was made, and of its heir after."""
        names: list[str | None] = [None] * len(self._changed)
        names[stage] = name
        for index in range(stage, 0, -1):
            later, links = names[index], self._links[index]
            names[index - 1] = links.back.get(later) if later and links else later
        for index in range(stage + 1, len(self._changed)):
            earlier, links = names[index - 1], self._links[index]
            names[index] = links.forward.get(earlier) if earlier and links else earlier
        return names

    def _events_along(self, trail: Sequence[str | None]) -> list[dict[str, Any]]:
        events = []
        for index, name in enumerate(trail):
            if index and not self._changed[index]:
                continue
            earlier = trail[index - 1] if index else None
            if name is None:
                change, words = "removed", "removed" if earlier else ""
            else:
                change, words = _event(self._graph_at(index).vertices[name], index, earlier)
            if words:
                events.append({"stage": index, "name": name, "change": change, "text": words})
        return events

    def earlier_ops(self, stage: int) -> dict[str, frozenset[str]]:
        """For each node of a stage, its operator and those of the nodes that it came from."""
        for index in range(len(self._ops), stage + 1):
            if index and not self._changed[index]:
                self._ops.append(self._ops[-1])
                continue
            links = self._links[index]
            earlier, back = (self._ops[-1], links.back) if links else ({}, {})
            self._ops.append(
                {
                    name: earlier.get(back.get(name, ""), frozenset()) | {op_name(vertex.node)}
                    for name, vertex in self._graph_at(index).vertices.items()
                }
            )
        return self._ops[stage]

    @cached_property
    def _links(self) -> list[_Links | None]:
        """For each stage. None for the first, and for those that changed nothing."""
        return [
            _links_into(self._graph_at(index)) if index and changed else None
            for index, changed in enumerate(self._changed)
        ]


def _links_into(graph: FlatGraph) -> _Links:
    back: dict[str, str] = {}
    ranked: list[tuple[int, str, str]] = []
    prefixes = {id(body): prefix for prefix, body in graph.changes.before.program.walk()}
    for name, vertex in graph.vertices.items():
        lineage, local = vertex.changes.lineage, vertex.local
        prefix = prefixes.get(id(vertex.changes.before.program))
        if prefix is None:  # It lies in a body that is new.
            continue
        links = [(2, lineage.same.get(local)), (0, lineage.origins.get(local))]
        links += [(1, old) for old in lineage.counterparts.get(local, ())]
        known = [(rank, prefix + old) for rank, old in links if old]
        if known:
            back[name] = known[0][1]
        # A node that merely took over a removed node's users is not that node.
        is_new = local not in lineage.same
        ranked += [(rank, old, name) for rank, old in known if rank == 2 or is_new]
    ranked.sort(key=lambda link: link[0])  # The surest link comes last, and wins.
    return _Links(back, {old: name for _, old, name in ranked})


def _event(vertex: Vertex, index: int, earlier: str | None) -> tuple[str, str]:
    change, node_run = vertex.change, vertex.node_run
    if index == 0:
        kind, words = "traced", f"traced as {op_name(vertex.node)}"
    elif change is None:
        kind, words = "renamed", f"renamed from `{earlier}`" if earlier != vertex.name else ""
    elif change.change == "added":
        kind, words = "added", f"made as {change.op}" + (f", for `{earlier}`" if earlier else "")
    else:
        kind = "changed"
        words = "; ".join(f"{f.name} {f.before} → {f.after}" for f in change.fields)
    if node_run and node_run.error:
        run, old = vertex.changes.before.run, vertex.changes.lineage.same.get(vertex.local)
        if index == 0 or not (run and old and run.steps[old].error):
            return "raises", f"{words}; now raises" if words else "now raises"
    return kind, words

"""A number for each node: its error, time, memory, FLOPs or range."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from workbench.graph.effects import is_blank
from workbench.investigate.cost import Cost
from workbench.tensors.comparison import has_data
from workbench.tensors.ranges import range_of
from workbench.tensors.values import identity, tensors_in
from workbench.views.model.facts import number
from workbench.views.model.flat_graph import FlatGraph, Vertex
from workbench.views.model.folding import GroupTree


def error_of(vertex: Vertex) -> float | None:
    """None where nothing was compared, which is not the same as no error."""
    new, old = vertex.value, vertex.old_value
    if new is None or old is None:
        return None
    if (new is old or identity(new) == identity(old)) and has_data(new):
        return 0.0
    return vertex.changes.errors.get(vertex.local)


def bytes_of(vertex: Vertex) -> float | None:
    """The storage that a node allocates, so none for a view or an in-place operator."""
    run = vertex.side.run
    if run is None or vertex.value is None:
        return None
    return sum(found.size for found in run.allocations[vertex.local] if found.node == vertex.local)


KINDS = ("error", "time", "memory", "flops", "kernel", "range", "partition")


def measure(
    graph: FlatGraph, tree: GroupTree, kind: str, cost: Cost, is_rough: bool
) -> dict[str, Any]:
    """By the id of each node and group that has one. A group has its worst error, or the sum."""
    found: Mapping[str, float | None]
    if kind == "time":
        found = cost.rough_node_seconds if is_rough else cost.node_seconds
    elif kind == "flops":
        found = cost.node_flops
    else:
        of_node = {"error": error_of, "memory": bytes_of}[kind]
        found = {name: of_node(vertex) for name, vertex in graph.vertices.items()}
    known = {name: value for name, value in found.items() if value is not None}
    for group in tree.groups.values():
        names = group.members if kind == "error" else graph.outermost(group.members)
        if values := [known[name] for name in names if name in known]:
            known[group.id] = max(values) if kind == "error" else sum(values)
    return {name: number(value) for name, value in known.items()}


def ranges(
    graph: FlatGraph, tree: GroupTree, known: WeakIdKeyDictionary, withheld: Collection[str]
) -> dict[str, Any]:
    """The largest magnitude of each node and group, which is infinite where there is a NaN too.

    `known` has it by tensor, as stages share most of theirs.
    """
    found: dict[str, float] = {}
    for name, vertex in graph.vertices.items():
        for tensor in () if name in withheld or is_blank(vertex.node) else tensors_in(vertex.value):
            if (extent := known.get(tensor)) is None:
                extent = known[tensor] = range_of(tensor, without_masks=True)
            if extent:
                found[name] = max(
                    found.get(name, 0), math.inf if extent.nonfinite else extent.max_abs
                )
    for group in tree.groups.values():
        if values := [found[name] for name in group.members if name in found]:
            found[group.id] = max(values)
    return {name: number(value) for name, value in found.items()}


def with_groups(names: Mapping[str, str], tree: GroupTree) -> dict[str, str]:
    """A name for each node, such as its kernel's. A group has one if its nodes agree on it."""
    found = dict(names)
    for group in tree.groups.values():
        own = {names[member] for member in group.members if member in names}
        if len(own) == 1:
            found[group.id] = own.pop()
    return found

"""A number for each node: its error, its time or its memory."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench.graph.program import CALLS
from workbench.tensors.comparison import has_data, relative_gap
from workbench.tensors.values import identity, is_plain, storage_id, tensors_in
from workbench.views.model.facts import number
from workbench.views.model.flat_graph import FlatGraph, Vertex
from workbench.views.model.folding import GroupTree


def error_of(vertex: Vertex) -> float | None:
    """None where nothing was compared, which is not the same as no error."""
    new, old = vertex.value, vertex.old_value
    if new is None or old is None:
        return None
    if identity(new) == identity(old) and has_data(new):
        return 0.0
    if _are_alike(new, old):  # The usual case, in a tenth of the time of the general one.
        gap, scale = (new - old).abs_().max().item(), old.abs().max().item()
        if math.isfinite(gap) and scale:
            return gap / scale
    return relative_gap(new, old)


def _are_alike(new: Any, old: Any) -> bool:
    return (
        all(isinstance(t, Tensor) and is_plain(t) and t.dtype == torch.float32 for t in (new, old))
        and (new.shape, new.device) == (old.shape, old.device)
        and new.numel() > 0
        and not new.is_meta
    )


def seconds_of(vertex: Vertex) -> float | None:
    node_run = vertex.node_run
    return (
        node_run.seconds
        if node_run and vertex.node.op in CALLS and vertex.value is not None
        else None
    )


def bytes_of(vertex: Vertex) -> float | None:
    """The storage that a node's result has and its inputs do not, so none for a view."""
    node_run = vertex.node_run
    if node_run is None or vertex.value is None:
        return None
    given = {storage_id(tensor) for tensor in tensors_in(list(node_run.inputs.values()))}
    made = {storage_id(t): t for t in tensors_in(vertex.value) if is_plain(t)}
    return sum(t.untyped_storage().nbytes() for key, t in made.items() if key not in given)


KINDS: dict[str, tuple[Callable[[Vertex], float | None], Callable[[list[float]], float]]] = {
    "error": (error_of, max),
    "time": (seconds_of, sum),
    "memory": (bytes_of, sum),
}


def measure(graph: FlatGraph, tree: GroupTree, kind: str) -> dict[str, Any]:
    """By the id of each node and group that has one."""
    of_node, of_group = KINDS[kind]
    found = {name: of_node(vertex) for name, vertex in graph.vertices.items()}
    known = {name: value for name, value in found.items() if value is not None}
    for group in tree.groups.values():
        if values := [known[name] for name in group.members if name in known]:
            known[group.id] = of_group(values)
    return {name: number(value) for name, value in known.items()}

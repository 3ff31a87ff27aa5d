"""`x[2:][:, 1:][:3]`  ->  `x[:, 1:][2:5]`      `x[:]`  ->  `x`"""

import sys
from typing import NamedTuple

from torch.fx import GraphModule, Node

from workbench.passes.support.editing import finish, insert, replace, rewrite
from workbench.passes.support.effects import Memory
from workbench.passes.support.meta import equal, require_meta, tensor_of
from workbench.passes.support.operators import arguments, aten, calls, first_input, graphs

_END = sys.maxsize  # How export spells an open end.


class _Cut(NamedTuple):
    """The arguments of one slice."""

    dim: int
    start: int
    end: int
    step: int


def merge_slices(gm: GraphModule) -> GraphModule:
    """Merge the slices of one dim in a chain of slices, and drop those that keep everything."""
    require_meta(gm)
    for graph in graphs(gm):
        memory = Memory(graph)
        for node in calls(graph, aten.slice.Tensor):
            if _is_known(node) and not memory.is_reshaped_in_place(node):
                if _keeps_everything(node):
                    replace(node, first_input(node))
                else:
                    _merge(node)
    return finish(gm)


def _is_known(node: Node) -> bool:
    return tensor_of(node) is not None and tensor_of(first_input(node)) is not None


def _keeps_everything(node: Node) -> bool:
    given = arguments(node)
    if given["start"] not in (None, 0) or given["step"] != 1:
        return False
    end, size = given["end"], first_input(node).meta["val"].shape[given["dim"]]
    if isinstance(end, Node):
        return equal(end.meta.get("val"), size)
    return end is None or end >= (size if isinstance(size, int) else _END)


def _cut(node: Node) -> _Cut | None:
    """A slice as bounds that count from the front, if it can be put that way."""
    given, whole = arguments(node), first_input(node).meta["val"]
    dim, start, end, step = given["dim"] % whole.dim(), given["start"], given["end"], given["step"]
    if any(isinstance(bound, Node) for bound in (start, end, step)):
        return None
    if isinstance(whole.shape[dim], int):
        start, end, _ = slice(start, end, step).indices(whole.shape[dim])
    start, end = start or 0, _END if end is None else end
    return _Cut(dim, start, end, step) if 0 <= start < end else None


def _merge(outer: Node) -> None:
    second = _cut(outer)
    if second is None:
        return
    between: list[Node] = []  # Slices of other dims, which commute with these two.
    inner = first_input(outer)
    while inner.target is aten.slice.Tensor and _is_known(inner):
        if arguments(inner)["dim"] % inner.meta["val"].dim() == second.dim:
            break
        if len(inner.users) > 1:
            return
        between.append(inner)
        inner = first_input(inner)
    else:
        return
    if (first := _cut(inner)) is None:
        return
    source = first_input(inner)
    for other in reversed(between):
        source = insert(outer, aten.slice.Tensor, source, *list(arguments(other).values())[1:])
    start = min(first.start + second.start * first.step, _END)
    end = min(first.start + second.end * first.step, first.end)
    step = first.step * second.step
    rewrite(outer, aten.slice.Tensor, source, first.dim, start, end, *([step] if step > 1 else []))

"""Matching nodes by their operator and their place in the graph, when a pass leaves no trace."""

import heapq
from collections.abc import Callable, Collection, Hashable, Mapping

from workbench.graph.program import CALLS, Program
from workbench.tensors.values import aspect

_REACH = 64  # Nodes to look through for the other side of one rewritten region.


def match_by_structure(
    before: Program,
    after: Program,
    same: Mapping[str, str],
    taken: Mapping[str, str],
    settled: Collection[str],
    pair: Callable[[str, str], None],
) -> None:
    """Pair equal calls that hang from the same matched nodes. `pair` updates `same` and `taken`."""
    free = {
        _kind(before, name)
        for name, node in before.nodes.items()
        if name not in taken and node.op in CALLS
    }
    if not free:
        return
    constant = constant_nodes(before)
    anchors: dict[str, frozenset[str]] = {}
    for name, node in after.nodes.items():
        if name not in same:
            inputs = after.calls[name].inputs
            reach = frozenset().union(*(anchors.get(source, ()) for source in inputs))
            anchors[name] = frozenset(sorted(reach, key=before.order.__getitem__)[-_REACH:])
            if node.op in CALLS and name not in settled and _kind(after, name) in free:
                found = [
                    old
                    for old in _below(before, anchors[name], taken, constant, bool(inputs))
                    if _kind(before, old) == _kind(after, name) and _fits(before, old, after, name)
                ]
                mapped = tuple(same.get(source) for source in inputs)
                found.sort(key=lambda old: before.calls[old].inputs != mapped)
                if found:
                    pair(name, found[0])
        if name in same:
            anchors[name] = frozenset([same[name]])


def _kind(program: Program, name: str) -> Hashable:
    node = program.nodes[name]
    return node.op, str(node.target), program.calls[name].literals


def _fits(before: Program, old: str, after: Program, new: str) -> bool:
    values = before.nodes[old].meta.get("val"), after.nodes[new].meta.get("val")
    if values[0] is None or values[1] is None:
        return True
    shapes = [[size for shape in aspect(v, "shape") for size in shape or ()] for v in values]
    static = all(isinstance(size, int) for shape in shapes for size in shape)
    return shapes[0] == shapes[1] if static else len(shapes[0]) == len(shapes[1])


def constant_nodes(program: Program) -> set[str]:
    """Nodes that depend on no input. A pass may have folded them away."""
    found: set[str] = set()
    for name, node in program.nodes.items():
        if node.op != "placeholder" and found.issuperset(program.calls[name].inputs):
            found.add(name)
    return found


def _below(
    program: Program,
    anchors: frozenset[str],
    taken: Mapping[str, str],
    constant: set[str],
    has_inputs: bool,
) -> list[str]:
    """Unmatched nodes, in order, that can be computed from the anchors alone."""
    if not (anchors and has_inputs):
        return [name for name in program.nodes if name in constant and name not in taken]
    order, known, found = program.order, set(anchors), list[str]()
    queue = sorted({(order[u.name], u.name) for a in anchors for u in program.nodes[a].users})
    while queue and len(found) < _REACH:
        _, name = heapq.heappop(queue)
        if name in taken or name in known:
            continue
        if all(source in known or source in constant for source in program.calls[name].inputs):
            known.add(name)
            found.append(name)
            for user in program.nodes[name].users:
                heapq.heappush(queue, (order[user.name], user.name))
    return found

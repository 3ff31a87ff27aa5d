"""Matching nodes by their operator and their place in the graph, when a pass leaves no trace."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable

from workbench._torch import OpOverload
from workbench.graph.program import CALLS, Program, op_name
from workbench.tensors.values import aspect

_REACH = 64  # Nodes to look through for the other side of one rewritten region.


def match_by_structure(
    before: Program,
    after: Program,
    known: dict[str, str],
    settled: Collection[str],
    pair: Callable[[str, str], None],
) -> None:
    """Pair calls of one operator that hang from the same `known` nodes, and add them to those.

    `settled` nodes stay as they are.
    """
    taken = set(known.values())
    free = {_operator(before, name) for name in before.nodes if name not in taken}
    if not any(_operator(after, name) in free for name in after.nodes if name not in known):
        return
    constant = constant_nodes(before)
    anchors: dict[str, frozenset[str]] = {}
    constant_calls: dict[Hashable, list[str]] = defaultdict(list)
    for name in sorted(constant, key=before.order.__getitem__):
        constant_calls[_operator(before, name)].append(name)

    def find(name: str) -> str | None:
        inputs, literals = after.calls[name].inputs, after.calls[name].literals
        mapped, operator = tuple(known.get(source) for source in inputs), _operator(after, name)
        if anchors[name] and inputs:
            olds = _below(before, anchors[name], taken, constant)
        else:
            olds = [old for old in constant_calls[operator] if old not in taken]
        ranked = [
            (before.calls[old].inputs != mapped, before.calls[old].literals != literals, at, old)
            for at, old in enumerate(olds)
            if _operator(before, old) == operator
        ]
        latest = max((before.order[a] for a in anchors[name] if a not in constant), default=-1)
        for is_rewired, is_edited, _, old in sorted(ranked):
            is_elsewhere = before.order[old] < latest
            is_doubtful = (is_edited or is_elsewhere) if is_rewired else (is_edited and not inputs)
            if not is_doubtful and fits(before, old, after, name):
                return old
        return None

    for name, node in after.nodes.items():
        if name not in known:
            reach = frozenset().union(*(anchors.get(i, ()) for i in after.calls[name].inputs))
            anchors[name] = frozenset(sorted(reach, key=before.order.__getitem__)[-_REACH:])
            is_open = node.op in CALLS and name not in settled and _operator(after, name) in free
            if is_open and (old := find(name)):
                pair(name, old)
                known[name] = old
                taken.add(old)
        if name in known:
            anchors[name] = frozenset([known[name]])


def leading_only_to(program: Program, ends: Collection[str]) -> set[str]:
    """These nodes, and those that are read by none but them."""
    found = set(ends)
    for name, node in reversed(program.nodes.items()):
        if node.users and found.issuperset(user.name for user in node.users):
            found.add(name)
    return found


def _operator(program: Program, name: str) -> Hashable:
    node = program.nodes[name]
    return node.op, op_name(node) if isinstance(node.target, OpOverload) else str(node.target)


def fits(before: Program, old: str, after: Program, new: str) -> bool:
    """Whether the metadata of two nodes allows that they have one shape."""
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
    program: Program, anchors: frozenset[str], taken: Collection[str], constant: set[str]
) -> list[str]:
    """Unmatched nodes, in order, that can be computed from the anchors alone."""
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

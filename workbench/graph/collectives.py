"""The nodes by which ranks communicate, and the results that are read before they arrive."""

import operator
import weakref
from typing import Any, NamedTuple

from torch.fx import Node

from workbench import _torch
from workbench.graph.effects import effects_of, inputs_named
from workbench.graph.program import Program

WAITS = ("wait_tensor", "_wrap_tensor_autograd")  # These exchange nothing themselves.
_COMMUNICATES = weakref.WeakKeyDictionary[Program, bool]()


def collective_name(target: Any) -> str | None:
    """Such as `all_reduce` or `wait_tensor`. None for an operator that is no collective."""
    path = _torch.operator_path(_torch.operator_of(target) or target) or ()
    return path[1] if len(path) > 1 and ("c10d" in path[0] or path[0] == "_dtensor") else None


def communicates(program: Program) -> bool:
    if program not in _COMMUNICATES:
        nodes = (node for _, body in program.walk() for node in body.nodes.values())
        _COMMUNICATES[program] = any(collective_name(node.target) for node in nodes)
    return _COMMUNICATES[program]


class EarlyRead(NamedTuple):
    """A read of a collective's result, with no wait in between. Both have their full names."""

    collective: str
    reader: str


def early_reads(program: Program) -> list[EarlyRead]:
    return [
        EarlyRead(prefix + collective, prefix + reader)
        for prefix, body in program.walk()
        for collective, reader in _early_readers(body).items()
    ]


def _early_readers(program: Program) -> dict[str, str]:
    """A view reads nothing, and a wait for any view of a result serves them all."""
    found: dict[str, str] = {}
    bases: dict[Node, Node] = {}
    in_flight: dict[Node, Node] = {}  # The collective, by the base of its result.
    for node in program.nodes.values():
        name, sources = collective_name(node.target), node.all_input_nodes
        if sources and (name in WAITS or _is_view(node)):
            bases[node] = bases.get(sources[0], sources[0])
            if name:  # The wrapper waits when it is read.
                in_flight.pop(bases[node], None)
            continue
        for source in sources:
            if collective := in_flight.pop(bases.get(source, source), None):
                found.setdefault(collective.name, node.name)
        if name and _is_functional(node):
            written = [program.nodes[n] for n in inputs_named(node, effects_of(node).writes)]
            bases[node] = bases.get(written[0], written[0]) if written else node
            in_flight[bases[node]] = node
    return found


def _is_view(node: Node) -> bool:
    is_view = getattr(_torch.operator_of(node.target), "is_view", False)
    return is_view or node.target is operator.getitem or "sym_size" in str(node.target)


def _is_functional(node: Node) -> bool:
    """The others block, or give a handle to wait for."""
    path = _torch.operator_path(_torch.operator_of(node.target) or node.target) or ("",)
    return "c10d_functional" in path[0]

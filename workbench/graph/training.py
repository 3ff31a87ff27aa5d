"""The phases of a training step, and the forward node behind a backward one."""

from typing import Literal

from torch.fx import Node

from workbench.graph.program import CALLS, Program

Phase = Literal["forward", "backward", "update"]


def set_phase(node: Node, phase: Phase, link: int | None) -> None:
    """A forward node and its backward nodes share a `link`."""
    node.meta["custom"] = {**node.meta.get("custom", {}), "training": (phase, link)}


def phase_of(program: Program, name: str) -> str:
    """A call's phase. It is empty for other nodes, and in a graph that does not train."""
    body, name = program.find(name)
    return body.place(name).phase if body.nodes[name].op in CALLS else ""


def forward_nodes(program: Program) -> dict[str, str]:
    """The forward node that each backward node differentiates, where that is known.

    If a pass has taken the forward node apart, it is the last of the parts.
    """
    places = {name: program.place(name) for name, n in program.nodes.items() if n.op in CALLS}
    linked = {name: place for name, place in places.items() if place.link is not None}
    forward = {place.link: name for name, place in linked.items() if place.phase == "forward"}
    return {
        name: forward[place.link]
        for name, place in linked.items()
        if place.phase == "backward" and place.link in forward
    }

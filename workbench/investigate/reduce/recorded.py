"""What a pass made of a subgraph, for a pass that does not do the same on that subgraph alone.

A pass may pick its nodes by position, or be built for one program.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch.fx import GraphModule

from workbench.graph.modules import copy_module
from workbench.graph.program import CALLS
from workbench.graph.subgraph import Subgraph, SubgraphBuilder
from workbench.lineage.changes import Changes
from workbench.recording.passes.conventions import Pass
from workbench.recording.step import StepSource
from workbench.tensors.storage import Copier
from workbench.tensors.values import identity

_ORIGIN = "cut_origin"


def with_recorded_result(subgraph: Subgraph, changes: Changes) -> Subgraph | None:
    """None if the pass's work on the subgraph reaches outside it."""
    after, lineage = changes.after.program, changes.lineage
    held, old = subgraph.program.tensors, changes.before.program.tensors
    kept = (
        p for p in held if p in after.tensors and identity(after.tensors[p]) == identity(old[p])
    )
    builder = SubgraphBuilder(after, state={path: held[path] for path in kept})
    inputs = zip(subgraph.program.placeholders, subgraph.values, subgraph.example, strict=True)
    given = {name: builder.take(subgraph.program.nodes[name], *values) for name, *values in inputs}
    copies = builder.copies = {}  # A name of the old graph may mean another node in the new one.
    inside = {name for name, node in subgraph.program.nodes.items() if node.op in CALLS}
    results = [
        _successor(old, changes)
        for old in subgraph.program.calls[subgraph.program.output or ""].inputs
    ]
    if None in results or _splits_a_rewrite(inside, subgraph.sources, changes):
        return None
    pending = [*results, *(n for n in after.nodes if lineage.origins.get(n) in inside)]
    members = set()
    while pending:
        name = str(pending.pop())
        if name in members or name in copies:
            continue
        own = lineage.same.get(name) or next(iter(lineage.counterparts.get(name, ())), None)
        if own in given:
            copies[name] = given[own]
        elif own is None or own in inside or after.nodes[name].op == "get_attr":
            members.add(name)
            pending += after.calls[name].inputs
        else:
            return None
    for name in sorted(members, key=after.order.__getitem__):
        builder.copy(after.nodes[name]).meta[_ORIGIN] = lineage.origins.get(name)
    if any(copies[name].name != name for name in members):
        return None
    return replace(
        subgraph, recorded=builder.finish([str(name) for name in results]).program.module
    )


def _splits_a_rewrite(inside: set[str], inputs: Sequence[str], changes: Changes) -> bool:
    """A node that absorbed others differs from its old self alone, even if the pass is right."""
    before, lineage = changes.before.program, changes.lineage
    gone = set(changes.removed).difference(*lineage.counterparts.values())
    # What the pass did away with is no input of its result, and may hold the very fault.
    if any(name in gone and before.nodes[name].op in CALLS for name in inputs):
        return True
    for new, olds in lineage.counterparts.items():
        if changes.is_edited(new) and not inside.isdisjoint(olds):
            absorbed = [old for old in olds if before.nodes[old].op in CALLS]
            users = (user.name for old in olds for user in before.nodes[old].users)
            absorbed += filter(gone.__contains__, users) if new in lineage.same else ()
            if not inside.issuperset(absorbed):
                return True
    return False


def _successor(old: str, changes: Changes) -> str | None:
    """The node that gives an old node's value to those who read it."""
    program = changes.after.program
    found = [new for new, olds in changes.lineage.counterparts.items() if old in olds]
    return max(found, key=lambda n: (bool(program.nodes[n].users), program.order[n]), default=None)


def replaying(step: StepSource, recorded: GraphModule) -> Pass:
    def replay(module: GraphModule) -> GraphModule:
        result = copy_module(recorded, Copier())
        stamps = {node.name: node.meta.get("custom") for node in module.graph.nodes}
        for node in result.graph.nodes:
            if stamp := stamps.get(node.meta.pop(_ORIGIN, None)):
                node.meta["custom"] = stamp  # By which lineage knows where it came from.
        return result

    return Pass(step.name, replay, "module", policy=replace(step.policy, is_repeatable=True))

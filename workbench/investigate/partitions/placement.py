"""Finding the stage whose graph a partitioner was given, which may have been a copy of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from workbench.engine.stage import JudgedStage, Stages
from workbench.graph.program import CALLS, Program, op_name
from workbench.investigate.cost import Flops
from workbench.results.partitions import Assignment, Partitioning


class Fit(NamedTuple):
    """How well a stage fits a partitioning. Greater is better."""

    overlap: float
    is_borne_out: bool  # The next graph has just the fallbacks left, which tells forks apart.
    stage: int


def _calls(program: Program) -> set[tuple[str, str]]:
    """Those of earlier parts are left out, as they are from a partitioning."""
    found = {(n, op_name(node)) for n, node in program.nodes.items() if node.op in CALLS}
    for node in program.module.graph.find_nodes(op="get_attr"):
        if body := program.bodies.get(str(node.target)):
            found |= {(f"{node.target}.{name}", op) for name, op in _calls(body)}
    return {(name, op) for name, op in found if op != "getitem"}


def overlap(partitioning: Partitioning, program: Program) -> float:
    """Of their calls, the share that both have, by name and operator."""
    own, theirs = {(each.node, each.op) for each in partitioning.nodes}, _calls(program)
    return len(own & theirs) / (len(own | theirs) or 1)


def _best_fit(partitioning: Partitioning, stages: Stages) -> Fit:
    taken = {each.op for each in partitioning.nodes if each.part}
    left = Counter(each.op for each in partitioning.fallbacks if each.op in taken)

    def fit(stage: JudgedStage) -> Fit:
        later = (each.program for each in stages[stage.index + 1 :] if each.changed)
        after = Counter(op for _, op in _calls(next(later, stage.program)) if op in taken)
        return Fit(overlap(partitioning, stage.program), after == left, stage.index)

    graphs = {stage.program: stage for stage in stages if not stage.is_compiled}
    return max(map(fit, graphs.values()))


def placed(
    partitionings: Sequence[Partitioning], every: Sequence[Stages]
) -> dict[int, Partitioning]:
    """By the position of a lowering, the last partitioning of one of its graphs."""
    found: dict[int, tuple[tuple[int, bool], Partitioning]] = {}
    for partitioning in partitionings if every else ():
        fits = [_best_fit(partitioning, stages) for stages in every]
        best = max(fit[:2] for fit in fits)
        alike = [at for at, fit in enumerate(fits) if fit[:2] == best and fit.overlap > 0.5]
        # Recompiles of a function give graphs that are alike, and are cut in the same order.
        free = [at for at in alike if at not in found or found[at][0][0] < fits[at].stage]
        for at in free[:1] or alike[-1:]:
            rank = fits[at].stage, fits[at].is_borne_out
            if at not in found or found[at][0] <= rank:
                found[at] = rank, replace(partitioning, stage=fits[at].stage)
    return {at: partitioning for at, (_, partitioning) in found.items()}


def with_costs(partitioning: Partitioning, stage: JudgedStage, flops: Flops) -> Partitioning:
    """A node that the stage lacks has none. Control flow has its cost in its bodies' nodes."""
    program, known = stage.program, _calls(stage.program)
    allocations = stage.run.allocations if stage.run else {}

    def costed(each: Assignment) -> Assignment:
        if (each.node, each.op) not in known and not (each.part and each.node in program.nodes):
            return each
        body, name = program.find(each.node)
        has_bodies = body.nodes[name].op != "call_module" and body.bodies_of(name)
        size = sum(a.size for a in allocations.get(each.node, ()) if a.node == each.node)
        place = body.place(name)
        each = replace(each, source=place.source or each.source, module=place.module or each.module)
        return replace(each, flops=0 if has_bodies else flops.get(each.node), size=size)

    return replace(partitioning, nodes=tuple(map(costed, partitioning.nodes)))

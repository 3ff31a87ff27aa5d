"""Cases from the user's own models: the surroundings of the operators that the passes name."""

from collections.abc import Collection, Iterator
from itertools import islice

from workbench.engine.stage import JudgedStage
from workbench.fuzzing.cases import sketches
from workbench.fuzzing.cases.case import Case, Invalid
from workbench.fuzzing.cases.mutations import resized
from workbench.graph.subgraph import Cutter
from workbench.investigate.reduce.reduction import regions_around

_MOST_PLACES, _MOST_CALLS, _REACH = 30, 24, 4


def cases_from(stage: JudgedStage, named: Collection[str]) -> Iterator[Case]:
    """Around the `named` operators, or else around all. Like places give their cases once."""
    if stage.run is None or stage.run.crashes:
        return
    cutter, nodes = Cutter(stage.program, stage.run), stage.program.nodes
    ops = {unit: sketches.name_of(nodes[unit].target) for unit in cutter.units}

    def look(unit: str) -> tuple[str, ...]:
        near = nodes[unit], *nodes[unit].all_input_nodes, *nodes[unit].users
        return tuple(ops.get(node.name) or node.op for node in near)

    distinct = {look(unit): unit for unit in reversed(ops)}.values()
    places = [unit for unit in distinct if ops[unit] in named] or list(distinct)
    regions = [cutter.units]
    regions += [
        r for unit in places[:_MOST_PLACES] for r in islice(regions_around(cutter, [unit]), _REACH)
    ]
    for region in dict.fromkeys(map(tuple, regions)):
        if 0 < len(region) <= _MOST_CALLS and all(map(ops.get, region)):
            yield from _smaller(sketches.of_subgraph(cutter.cut(region)))


def _smaller(case: Case | None) -> Iterator[Case]:
    """With small sizes if it still runs then, or else as it is."""
    if case is None:
        return
    large = sorted({size for node in case.inputs.values() for size in node.shape if size > 8})
    small = resized(case, lambda size: 9 + large.index(size) if size in large else size)
    for candidate in (small, case):
        try:
            candidate.run()
        except Invalid:
            continue
        yield candidate
        return

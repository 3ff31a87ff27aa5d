"""Cases from the user's own models: the surroundings of the operators that the passes name."""

from collections.abc import Collection, Iterable, Iterator
from itertools import islice, zip_longest

from workbench.engine.stage import JudgedStage, Stages
from workbench.fuzzing.cases import sketches
from workbench.fuzzing.cases.case import Case, Invalid, resized
from workbench.graph.subgraph import Cutter
from workbench.investigate.reduce.reduction import regions_around
from workbench.lineage.changes import Changes, Side

_MOST_PLACES, _MOST_CALLS, _REACH = 30, 40, 4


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
    yield from _cases_of(cutter, regions)


def cases_edited(stages: Stages, index: int) -> Iterator[Case]:
    """The regions that a stage's pass changed, alone and with their surroundings.

    The first graph comes too, since earlier passes may leave marks that a case cannot hold.
    """
    first, before, after = stages[0], stages[index - 1], stages[index]
    # Modules, such as observers, get their state from calls that came between the passes.
    has_modules = any(node.op == "call_module" for node in before.program.nodes.values())
    if first is not before and first.run and not (first.run.crashes or has_modules):
        yield from _cases_of(whole := Cutter(first.program, first.run), [whole.units])
    if before.run is None or before.run.crashes:
        return
    changes = Changes(Side(before.program), Side(after.program), after.lineage)
    edited = filter(changes.is_edited, after.program.nodes)
    touched = {*changes.removed, *filter(None, map(after.lineage.origins.get, edited))}
    cutter, nodes = Cutter(before.program, before.run), before.program.nodes
    units = cutter.units_of(touched & nodes.keys())
    places = {tuple(str(nodes[u].target) for u in place): place for place in _joined(cutter, units)}
    # The smallest region of every place comes before the larger ones of any.
    rings = zip_longest(*(islice(regions_around(cutter, p), 3) for p in places.values()))
    yield from _cases_of(cutter, [cutter.units, *(r for ring in rings for r in ring if r)])


def _joined(cutter: Cutter, units: list[str]) -> list[list[str]]:
    """Groups of units that read one another."""
    groups: list[list[str]] = []
    for unit in units:
        read = {cutter.unit_of.get(name) for name in cutter.program.calls[unit].inputs}
        joined = [each for group in groups if not read.isdisjoint(group) for each in group]
        groups = [*(group for group in groups if read.isdisjoint(group)), [*joined, unit]]
    return groups


def _cases_of(cutter: Cutter, regions: Iterable[list[str]]) -> Iterator[Case]:
    nodes = cutter.program.nodes
    for region in dict.fromkeys(map(tuple, regions)):
        if 0 < len(region) <= _MOST_CALLS and all(
            sketches.name_of(nodes[u].target) for u in region
        ):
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

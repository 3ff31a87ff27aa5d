"""Placing an exception by giving subgraphs of the first graph to all of the real compiler."""

from dataclasses import replace
from weakref import WeakKeyDictionary

from workbench.checks.explain.explanation import moved_to, with_line
from workbench.engine.backends.crashes import narrowed
from workbench.engine.backends.narrowing import Narrower
from workbench.engine.stage import Stages, Terms
from workbench.graph.subgraph import Cutter
from workbench.lineage.lineage import lineage_between
from workbench.recording.step import Step, invocation_of
from workbench.results.finding import Finding

# By the step that the compiler stopped after. Probes judge that again, and must name the same node.
_PLACED = WeakKeyDictionary[Step, Finding | None]()


def through_the_compiler(finding: Finding, stages: Stages, terms: Terms) -> Finding | None:
    """The finding with a node of the last of `stages` and a reason, if a subgraph raises alike."""
    if stages[-1].step not in _PLACED:
        _PLACED[stages[-1].step] = _placed(finding, stages, terms)
    return _PLACED[stages[-1].step]


def _placed(finding: Finding, stages: Stages, terms: Terms) -> Finding | None:
    first, last, invocation = stages[0], stages[-1], invocation_of([stages[0].step])
    if not (invocation and invocation.recompile and finding.raised and first.run):
        return None
    if first.run.crashes or finding.raised.is_fatal:
        return None
    lineage = lineage_between(stages, 0, last.index)
    suspects = sorted(lineage.ancestors(finding.node)) if finding.node in last.program.nodes else []
    cutter = Cutter(first.program, first.run, flat=True)
    narrower = Narrower(invocation.recompile, cutter, terms.runner, None, finding.raised, False)
    found = narrowed(replace(finding, node=None), narrower, True, suspects)
    cut = found.node
    if cut is None:
        return None
    found = with_line(found, f"those nodes are named as in `{first.name}`")
    if finding.node:
        return replace(finding, cause=found.cause, help=found.help)
    later = lineage.descendants(frozenset([cut])) & last.program.nodes.keys()
    if cut in first.program.nodes and first.program.bodies_of(cut) and len(later) != 1:
        return None  # Its body has become many nodes.
    if node := max(later, key=last.program.order.__getitem__, default=None):
        return moved_to(found, last.program, node)
    body, name = first.program.find(cut)
    place = body.place(name)  # A pass has removed it.
    return replace(
        found, node=None, sites=(), related=(), source=place.source, source_code=place.code
    )

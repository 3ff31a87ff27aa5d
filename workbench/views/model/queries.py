"""What the front end may ask about one snapshot.

Stages are given by position. `base`, the stage to compare with, is the one before unless named.
"""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from workbench.errors import WorkbenchError
from workbench.execution.conditions import working_conditions
from workbench.graph.program import op_name
from workbench.results.finding import Finding
from workbench.results.generated import kernel_by_node
from workbench.views import partitions
from workbench.views.diff import Diff, changes_between
from workbench.views.model import geometry, listing, measures
from workbench.views.model.flat_graph import GONE, DiffSide, FlatGraph
from workbench.views.model.folding import MOST_BOXES, GroupTree, outline
from workbench.views.model.history import NodeHistory
from workbench.views.model.inspector import Inspector
from workbench.views.model.scene import SceneBuilder, neighbourhood
from workbench.views.model.sites import at_site, words_of
from workbench.views.snapshot import LoweringSnapshot

Answer = dict[str, Any]
_KINDS = (
    *("scene", "table", "measure", "node", "site", "edits"),
    *("source", "operators", "generated", "kernel"),
)


class Queries:
    """The front end's queries about one snapshot, with their results cached."""

    def __init__(self, snapshot: LoweringSnapshot, shareable: bool = False) -> None:
        """Answers that are `shareable` tell nothing of the values of weights."""
        self.snapshot, self._shareable = snapshot, shareable
        self._inspector = Inspector(hides_weights=shareable)
        self._history = NodeHistory([stage.changed for stage in snapshot.stages], self.graph)
        self._diff = cache(self._make_diff)
        self._graph = cache(lambda diff, shown: FlatGraph(diff.changes, shown))
        tree_of = cache(GroupTree)
        self._tree = cache(lambda graph: tree_of(outline(graph)))
        self._measure = cache(measures.measure)
        self._ranges = WeakIdKeyDictionary()
        left = snapshot.partitioning.fallbacks if snapshot.partitioning else ()
        self._fallbacks = {(each.node, each.op): each.reason for each in left}
        self._at_site = cache(self._finding_at)

    def ask(self, kind: str, parameters: dict[str, Any]) -> Answer:
        if kind not in _KINDS:
            raise WorkbenchError(f"the view asked for `{kind}`", "reload the page")
        with working_conditions(), torch.no_grad():
            return getattr(self, kind)(**parameters)

    def _make_diff(self, stage: int, base: int | None) -> Diff:
        stages = self.snapshot.stages
        if base is None or base == stage - 1:
            return self.snapshot.rows[stage].diff
        return Diff(changes_between(stages, base, stage), stages[base].name, stages[stage].name)

    def graph(self, stage: int, base: int | None = None, shown: DiffSide = "after") -> FlatGraph:
        return self._graph(self._diff(stage, base), shown)

    def tree(self, stage: int) -> GroupTree:
        return self._tree(self.graph(stage))

    def table(self, stage: int) -> Answer:
        return listing.table(self.graph(stage), self._history.earlier_ops(stage))

    def site(self, stage: int, finding: int, name: str) -> Answer:
        """The banner's words for a finding at one of its sites."""
        return words_of(self._at_site(stage, finding, name))

    def _finding_at(self, stage: int, finding: int, name: str) -> Finding:
        withheld = self._shareable and name in self.graph(stage).from_weights
        return at_site(self.snapshot, self.snapshot.findings[finding], name, not withheld)

    def edits(self, stage: int, base: int | None = None) -> Answer:
        return listing.edits(self._diff(stage, base))

    def operators(self, stage: int, base: int | None = None) -> Answer:
        table = self._diff(stage, base).operators
        return {"rows": table.reset_index().to_numpy().tolist()}

    def source(self, stage: int) -> Answer:
        if not stage:
            return {"missing": "Tracing is not a pass."}
        return listing.pass_source(self.snapshot.rows[stage].function)

    def generated(self, stage: int) -> Answer:
        kernels = self.snapshot.stages[stage].step.generated
        return {"kernels": [{"name": each.name, "nodes": list(each.nodes)} for each in kernels]}

    def kernel(self, stage: int, name: str) -> Answer:
        kernel = next(k for k in self.snapshot.stages[stage].step.generated if k.name == name)
        return {"tokens": listing.tokens_of(kernel.source, kernel.language)}

    def measure(self, stage: int, kind: str, base: int | None = None) -> Answer:
        if kind == "kernel":
            kernels = kernel_by_node(self.snapshot.stages[stage].step.generated)
            return measures.with_groups(kernels, self.tree(stage))
        if kind == "partition":
            return self._partitions(stage)
        if kind == "range":
            withheld = self.graph(stage).from_weights if self._shareable else ()
            return measures.ranges(self.graph(stage), self.tree(stage), self._ranges, withheld)
        if kind == "error" and stage == (base or 0):  # There is no other stage to compare with.
            return {}
        graph, cost = self.graph(stage, base), self.snapshot.rows[stage].cost
        return self._measure(graph, self._tree(graph), kind, cost, self._shareable)

    def _partitions(self, stage: int) -> Answer:
        cut = self.snapshot.partitioning
        if cut is None or stage < cut.stage:
            return {}
        operators = {name: op_name(each.node) for name, each in self.graph(stage).vertices.items()}
        groups = {group.id: group.members for group in self.tree(stage).groups.values()}
        return partitions.overlay(cut, operators, groups)

    def node(self, stage: int, name: str, base: int | None = None) -> Answer:
        graph, (trail, events) = self.graph(stage, base), self._history.of(stage, name)
        described = self._inspector.describe(graph, name, compares=stage != (base or 0))
        cut = self.snapshot.partitioning.stage if self.snapshot.partitioning else 0
        return described | {
            "isCompiled": self.snapshot.stages[stage].is_compiled,
            "flops": self.snapshot.rows[stage].cost.node_flops.get(name),
            "group": self.tree(stage).module_of.get(name, ""),
            "fallback": self._fallbacks.get((name, described["op"])) if stage >= cut else None,
            "trail": trail,
            "history": events,
        }

    def scene(self, *args: Any, **parameters: Any) -> Answer:
        """An `unplaced_scene`, laid out."""
        return next(geometry.placed([self.unplaced_scene(*args, **parameters)]))

    def unplaced_scene(
        self,
        stage: int,
        base: int | None = None,
        side: DiffSide | None = None,
        *,
        around: str | None = None,
        reach: int = 2,
        edit: Sequence[str] | None = None,
        opened: Sequence[str] | None = None,
        reveal: str | None = None,
        inside: str | None = None,
    ) -> Answer:
        """What is `around` a node, the nodes of an `edit`, or the whole with groups `opened`.

        `reveal` also opens the way to a node, and `inside` the way into a group. Only a diff has
        a `side`.
        """
        if around is not None:
            return self._around(stage, around, reach)
        graph = self.graph(stage, base, side or "after")
        if edit is None:
            earlier = max(stage - 1, 0) if base is None else base
            builder = self._builder(stage, graph, None if side else self._marked(stage))
            costed = earlier if side == "before" else stage
            return self._folded(builder, costed, opened, reveal, inside)
        names = neighbourhood(self.graph(stage, base, "both"), edit, 1, 1)
        names = [name for name in names if name in graph.vertices]
        return self._builder(stage, graph, edit).local(names, edit[-1])

    def _marked(self, stage: int) -> Collection[str] | None:
        """The nodes whose changes show, or None for all. Those that tracing makes do not."""
        is_blamed = any(finding.stage_index == stage for finding in self.snapshot.findings)
        return () if self.snapshot.is_decomposition(stage) and not is_blamed else None

    def _builder(
        self, stage: int, graph: FlatGraph, marked: Collection[str] | None
    ) -> SceneBuilder:
        findings = [f for f in reversed(self.snapshot.findings) if f.stage_index == stage]
        faults = {site: f.severity for f in findings for site in (f.node, *f.sites) if site}
        return SceneBuilder(graph, faults, marked)

    def _around(self, stage: int, name: str, reach: int) -> Answer:
        """At a site of a finding, the picture also holds the nodes that its cause names."""
        graph, named = self.graph(stage), []
        for index, finding in enumerate(self.snapshot.findings):
            if finding.stage_index == stage and name in (finding.node, *finding.sites):
                graph, told = self.graph(stage, None, "both"), self._at_site(stage, index, name)
                named += [old for old in graph.vertices[name].old_inputs if old[0] == GONE]
                named += [*told.related, *(GONE + old for old in told.removed)]
        near = neighbourhood(graph, [name], reach, max(1, reach - 1))
        names = neighbourhood(graph, [*near, *named], 0, 0)
        return self._builder(stage, graph, self._marked(stage)).local(names, name)

    def _folded(
        self,
        builder: SceneBuilder,
        costed: int,
        opened: Sequence[str] | None,
        reveal: str | None,
        inside: str | None,
    ) -> Answer:
        """`costed` is the stage whose FLOPs the folded groups show."""
        graph = builder.graph
        tree, flops = self._tree(graph), self.snapshot.rows[costed].cost.node_flops
        weights = [reveal] if reveal and reveal in graph.inlined else []
        anchor = next(iter(graph.users[weights[0]]), None) if weights else reveal
        needed = [group.id for group in tree.path_to(inside or anchor or "")]
        wanted = tree.overview() if opened is None else [g for g in opened if g in tree.groups]
        kept = tree.within_budget(wanted, needed)
        scene = builder.folded(tree, set(kept), weights, flops)
        note = f"Other modules were folded to keep the picture under {MOST_BOXES} boxes."
        return scene | {"opened": kept, "note": None if set(wanted) <= set(kept) else note}

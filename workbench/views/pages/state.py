"""What a lowering's views show: the selection, and the input whose run is on screen."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench.lineage.lineage import lineage_between
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.stage import verdict_of
from workbench.views.pages import display
from workbench.views.snapshot import LoweringSnapshot, Selection

if TYPE_CHECKING:
    from workbench.views.pages.widget import Workbench


class ViewState:
    """The state that all views of one lowering share."""

    def __init__(self, lowering: Any) -> None:
        self._lowering: Any = weakref.ref(lowering)  # A cycle would hold on to its tensors.
        self._selection: Selection | None = None
        self._viewed: LoweringSnapshot | None = None  # In place of the example's run.
        self._follows_verdict = True  # Whether the verdict's input is still to be looked up.
        self._widget: Workbench | None = None
        self.followers: list[Callable[[], None]] = []

    @property
    def widget(self) -> "Workbench":
        if self._widget is None or self._widget.comm is None:
            self._widget = display.widget_of(self._lowering())
            self.followers.append(self._widget.follow_lowering)
        return self._widget

    @property
    def snapshot(self) -> LoweringSnapshot:
        """The run on screen. Until another is chosen, it is one that shows the verdict."""
        if self._follows_verdict:
            probe = self._lowering()._snapshot().opening_input
            self._viewed, self._follows_verdict = probe and self.snapshot_on(probe), False
        return self._at_hand

    @property
    def _at_hand(self) -> LoweringSnapshot:
        """As `snapshot`, without running every stage on the verdict's input to get it."""
        return self._viewed or self._lowering()._snapshot()

    def snapshot_on(self, probe: Probe) -> LoweringSnapshot:
        own, other = self._lowering()._snapshot(), self._lowering().on(probe)._snapshot()
        passes = [row for row in own.passes if (row.stage or 0) < len(other.stages)]
        # A finding without a node lies in another graph, and only that input's run has its nodes.
        whole = own if any(f.probe == probe and f.node for f in own.findings) else None
        return replace(other, passes=tuple(passes), inputs=own.inputs, probe=probe, whole=whole)

    @property
    def selection(self) -> Selection:
        snapshot, chosen = self._at_hand, self._selection
        return chosen if chosen and snapshot.holds(chosen) else snapshot.opening

    def select(self, selection: Selection) -> None:
        self._selection = selection
        self._notify()

    def show_run_on(self, probe: Probe | None) -> None:
        """With None, show the run on the example."""
        self._viewed = self.snapshot_on(probe) if probe else None
        self._follows_verdict = False
        if self.snapshot.verdict:
            self._selection = None
        self._notify()

    def after_edit(self, old_names: list[str], old_verdict: Finding | None) -> None:
        """Select a new verdict. Failing that stay, or go to the last stage if any came or went."""
        stages, self._viewed = self._lowering()._history, None
        self._follows_verdict = True
        names, verdict = [stage.name for stage in stages], verdict_of(stages[-1].faults)
        opening = (old_verdict.stage, old_verdict.node) if old_verdict else (old_names[-1], None)
        stage, node = self._selection or opening
        if verdict and not (old_verdict and old_verdict.id == verdict.id):
            self._selection = None
        elif len(names) == len(old_names) and stage in old_names:
            stage = stage if stage in names else names[old_names.index(stage)]
            self._selection = Selection(stage, node)
        else:
            node = node if stage in names else None
            if node:
                lineage = lineage_between(stages, names.index(stage), len(names) - 1)
                node = lineage.survivors.get(node) or min(lineage.descendants([node]), default=None)
            at_fault = (finding.node for finding in stages[-1].own_findings)
            self._selection = Selection(names[-1], node or next(at_fault, None))
        self._notify()

    def _notify(self) -> None:
        if self._selection and self._selection.node and not self._at_hand.holds(self._selection):
            self._selection = Selection(self._selection.stage, None)
        for follower in self.followers:
            follower()

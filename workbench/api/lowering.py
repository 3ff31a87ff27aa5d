"""The object that users hold."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch

from workbench.api.fix import Fix, Fixes, steps_of
from workbench.api.stage import Stage
from workbench.api.stepper import Stepper
from workbench.errors import WorkbenchError
from workbench.execution.conditions import working_conditions
from workbench.execution.placement import resolve_device
from workbench.investigate.deep_checks import DeepChecks
from workbench.investigate.devices import parting_finding
from workbench.investigate.fixes.finder import find_fixes
from workbench.investigate.reduce.reduction import reduce_finding
from workbench.investigate.repro.repro import Repro
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.views import data, display, html_file, notebook, text
from workbench.views.model.controller import Controller
from workbench.views.model.snapshot import PassRow, Selection, Snapshot
from workbench.views.progress import Progress

if TYPE_CHECKING:
    from workbench.views.widget import Workbench


class Lowering(Stepper):
    """A traced model and the passes applied to it so far. `trace` and `debug` make one."""

    _viewed: "tuple[Probe, Lowering] | None" = None  # Shown in place of the example's run.
    _selection: Selection | None = None
    _widget: "Workbench | None" = None

    # Investigating

    @property
    def probes(self) -> pd.DataFrame:
        """A row for each other input that `probe` tried, and what came of it."""
        return data.probe_table(self._deep.searched(self._pipeline).rows())

    def on(self, probe: Probe) -> "Lowering":
        """These stages as they run on another input: a `finding.probe`, or one of `probes`."""
        with self._lock, working_conditions():
            lane = self._deep.searched(self._pipeline).lane(probe)
            return Lowering(lane.whole(self._pipeline.graphs), DeepChecks(), self._progress, [])

    def fixes(self, finding: Finding | None = None) -> Fixes:
        """The fixes that a rerun proves, the smallest first. By default, for the verdict."""
        with self._lock, working_conditions(), Progress(self._progress, 0) as progress:
            chosen, pipeline = self._pipeline.choose(finding), self._pipeline
            progress.begin("trying fixes")
            outcome = find_fixes(pipeline, self._deep, chosen, progress.end)
            return Fixes(outcome, chosen, [entry.step.as_given for entry in self._plan.pending])

    def use(self, fix: Fix) -> "Lowering":
        """Make one of `fixes()` the pipeline, and redo the stages that this affects."""
        with self._editing():
            waiting = len(self._plan.waiting)
            self._plan.adopt(steps_of(fix, self._pipeline))
            self._run_again(len(self._plan.done) + len(self._plan.waiting) - waiting)
        return self

    def reduce(self, finding: Finding | None = None) -> Repro:
        """The smallest graph, passes and sizes that fail as the verdict does, or this finding."""
        with self._lock, torch.inference_mode(False):
            chosen = self._pipeline.choose(finding)
            if chosen is None:
                raise WorkbenchError("there is no finding to reduce", "try probe=True in `debug`")
            return Repro(reduce_finding(self._pipeline, self._deep, chosen), chosen)

    def compare_devices(
        self, first: Any = "cpu", second: Any = "cuda", stage: "str | int | Stage" = -1
    ) -> Finding | None:
        """The first node of a stage whose values or strides part between two devices, if any."""
        with self._lock, working_conditions():
            shown, evaluator = self[stage], self._evaluator
            home = evaluator.runner.placement.home
            devices = resolve_device(first, home), resolve_device(second, home)
            found = parting_finding(shown._record, evaluator.runner, devices, evaluator.tolerance)
            return found and shown._shown(found)

    def to_dict(self) -> dict[str, Any]:
        """The results as plain data for `json.dump`. docs/ci.md gives the format."""
        with self._lock:
            return data.to_dict(self._snapshot(), self._deep)

    # Showing

    def __repr__(self) -> str:
        return text.report(self._records, self.pending, self.disabled)

    def _repr_html_(self) -> str:
        diffs = [stage.diff for stage in self._stages]
        return notebook.lowering_html(self._records, diffs, self.pending, self.disabled)

    def _ipython_display_(self) -> None:
        with working_conditions():
            display.show(repr(self), self._repr_html_, lambda: self.widget)

    @property
    def widget(self) -> "Workbench":
        """The interactive view as an ipywidget, to place in a layout or to observe.

        Jupyter keeps a widget, and so this lowering and its tensors, until the widget's `close`.
        """
        if self._widget is None or self._widget.comm is None:
            self._widget = display.widget_of(self)
        return self._widget

    def _controller(self) -> Controller:
        return Controller(self)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write the workbench as one file that needs no kernel or network, and holds no weights."""
        with self._lock:
            return html_file.write(self._snapshot(), path)

    @property
    def selection(self) -> Selection:
        """The stage and node selected in the workbench. At first, those of the verdict."""
        snapshot = self._shown_snapshot()
        chosen = self._selection
        return chosen if chosen and snapshot.holds(chosen) else snapshot.opening

    def select(self, stage: "str | int | Stage", node: str | None = None) -> None:
        """Show a stage, and a node of it, in the workbench."""
        found = self[stage]
        if node is not None:
            found._require_node(node)
        self._selection = Selection(found.name, node)
        self._notify()

    def _view(self, probe: Probe | None) -> None:
        """Have the workbench show the run on another input, or with None that on the example."""
        self._viewed = (probe, self.on(probe)) if probe else None
        self._notify()

    def _shown_snapshot(self) -> Snapshot:
        if self._viewed is None:
            return self._snapshot()
        probe, other = self._viewed
        rows = [row for row in self._snapshot().passes if (row.stage or 0) < len(other)]
        return replace(other._snapshot(), passes=tuple(rows), probe=probe)

    def _snapshot(self) -> Snapshot:
        stages = {stage.name: stage.index for stage in self._stages}
        rows = [
            PassRow(name, entry.step.function, entry.enabled, stages.get(name))
            for name, entry in self._plan.named()
        ]
        diffs = tuple(stage.diff for stage in self._stages)
        return Snapshot(tuple(self._records), diffs, tuple(rows), str(self.device))

    def _notify(self) -> None:
        if self._selection and not self._snapshot().holds(self._selection):
            self._selection = None
        if self._widget is not None:
            self._widget.follow_lowering()

    def _after_edit(self) -> None:
        self._viewed = None
        self._notify()

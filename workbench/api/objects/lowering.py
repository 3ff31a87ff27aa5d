"""The object that users hold: its investigations, files and views."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Self

import pandas as pd
import torch

from workbench.api.objects.editing import EditableSequence
from workbench.api.objects.fix import Fix, Fixes, put_in_plan
from workbench.api.objects.stage import Stage
from workbench.errors import WorkbenchError
from workbench.execution.conditions import working_conditions
from workbench.execution.hazards import CALL_OBSERVERS
from workbench.execution.placement import resolve_device
from workbench.files import container, writer
from workbench.files.parts import FileParts, LoweringParts
from workbench.investigate.devices import diverging_finding
from workbench.investigate.fixes.finder import find_fixes, fix_obstacle
from workbench.investigate.reduce.reduction import reduce_finding
from workbench.investigate.repro.repro import Repro
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.tensors.comparison import equal
from workbench.views import data, notebook, text
from workbench.views.model.controller import Controller
from workbench.views.pages import display, html_file
from workbench.views.progress import Progress
from workbench.views.snapshot import Selection

if TYPE_CHECKING:
    from workbench.views.pages.widget import Workbench


class Lowering(EditableSequence):
    """A traced model and the passes applied to it so far. `trace` and `debug` make one."""

    @property
    def probes(self) -> pd.DataFrame:
        """A row for each other input that `probe` tried, and what came of it."""
        return data.probe_table(self._checked.tried_probes().rows())

    @property
    def calls(self) -> pd.DataFrame:
        """A row for each of the `calls`, and what came of it. `on` shows one."""
        return data.probe_table(self._checked.tried_calls().rows())

    def on(self, probe: Probe) -> "Lowering":
        """These stages on another input: a `finding.probe`, or one of `probes` or `calls`."""
        with self._lock, working_conditions():
            own = [*self._other_inputs(), *(finding.probe for finding in self.findings)]
            if probe in own and not any(_is_same_probe(probe, each) for each in filter(None, own)):
                raise WorkbenchError(
                    "that probe belongs to another lowering", "see lowering.probes"
                )
            return Lowering(self._checked.on(probe), [], self._progress, self._settings)

    def fixes(self, finding: Finding | None = None) -> Fixes:
        """The fixes that a rerun proves, the smallest first. By default, for the verdict."""
        with self._lock, working_conditions(), Progress(self._progress, 0) as progress:
            chosen = self._checked.choose(finding)
            progress.begin("trying fixes")
            found = find_fixes(self._checked, chosen, progress.end)
            return Fixes(found, chosen, [entry.source.as_given for entry in self._plan.pending])

    def _can_fix(self, finding: Finding) -> bool:
        """Whether `fixes` has anything to try."""
        return fix_obstacle(self._checked.pipeline, finding) is None

    def use(self, fix: Fix) -> "Lowering":
        """Make one of `fixes()` the pipeline, and redo the stages that this affects."""
        with self._redoing() as plan:
            put_in_plan(fix, self._checked.pipeline, plan)
        return self

    def reduce(self, finding: Finding | None = None) -> Repro:
        """The smallest graph, passes and sizes that fail as the verdict does, or this finding."""
        with self._lock, working_conditions():
            chosen = self._checked.choose(finding)
            if chosen is None:
                raise WorkbenchError("there is no finding to reduce", "try probe=True in `debug`")
            return Repro(reduce_finding(self._checked, chosen), chosen)

    def compare_devices(
        self,
        first: torch.device | str = "cpu",
        second: torch.device | str = "cuda",
        stage: "str | int | Stage" = -1,
    ) -> Finding | None:
        """The first node of a stage whose values or strides diverge on two devices, if any."""
        with self._lock, working_conditions():
            shown, judge = self[stage], self._checked.pipeline.judge
            home = judge.runner.scenario.home
            devices = resolve_device(first, home), resolve_device(second, home)
            found = diverging_finding(shown._judged, judge.runner, devices, judge.tolerance)
            return found and shown._shown(found)

    # Showing

    def to_dict(self) -> data.Json:
        """The results as plain data for `json.dump`. docs/ci.md gives the format."""
        with self._lock:
            return data.to_dict(self._snapshot(), self._checked)

    def to_html(self, path: str | os.PathLike[str]) -> Path:
        """Write the workbench as one file that needs no kernel or network, and holds no weights."""
        with self._lock:
            return html_file.write(self._snapshot(), self._view.snapshot_on, path)

    def save(self, path: str | os.PathLike[str], *, weights: bool = True) -> Path:
        """Write one file that `wb.load` opens without the model or the passes.

        With `weights=False` it holds no value of any weight, input or result.
        """
        with self._lock:
            target = container.require_writable(path)
            return writer.write(FileParts("lowering", [self._parts()]), target, weights)

    def _parts(self, title: str = "") -> LoweringParts:
        costs = [stage._cost.figures for stage in self._stages]
        return LoweringParts(self._checked, self._plan, costs, title, self._partitioning)

    @classmethod
    def _from_parts(cls, parts: LoweringParts) -> Self:
        lowering = cls(parts.checked, [], None)
        lowering._plan = parts.plan
        for stage, figures in zip(lowering, parts.costs, strict=False):
            stage._cost.figures = figures
        if cut := parts.partitioning:
            lowering._partitionings[lowering._history[cut.stage].step] = cut
        return lowering

    def __reduce__(self) -> NoReturn:
        raise WorkbenchError(
            "a lowering cannot be pickled or copied",
            'use lowering.save("bug.wb") and wb.load, or lowering.fork()',
        )

    def __repr__(self) -> str:
        return text.report(self._snapshot())

    def _repr_html_(self) -> str:
        return notebook.lowering_html(self._snapshot())

    def _ipython_display_(self) -> None:
        display.show_lowering(self)

    @property
    def widget(self) -> "Workbench":
        """The interactive view as an ipywidget, to place in a layout or to observe.

        Jupyter keeps a widget, and so this lowering and its tensors, until the widget's `close`.
        """
        return self._view.widget

    @property
    def selection(self) -> Selection:
        """The stage and node selected in the workbench. At first, those of the verdict."""
        return self._view.selection

    def select(self, stage: "str | int | Stage", node: str | None = None) -> None:
        """Show a stage, and a node of it, in the workbench."""
        found = self[stage]
        if node is not None:
            found._require_node(node)
        self._view.select(Selection(found.name, node))

    def _follow(self, follower: Callable[[], None]) -> None:
        """Call `follower` after every edit and every change of the selection."""
        self._view.followers.append(follower)

    def _controller(self) -> Controller:
        return Controller(self, _is_isolated())


def _is_isolated() -> bool:
    """Whether this is the child process of an isolated lowering."""
    return bool(CALL_OBSERVERS)


def _is_same_probe(given: Probe, own: Probe) -> bool:
    """Probes of two lowerings may be equal. Only an isolated lowering is sent a copy of its own."""
    if given is own or not _is_isolated():
        return given is own
    return given == own and equal(given.values, own.values)

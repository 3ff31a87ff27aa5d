"""The object that users hold."""

import contextlib
import gc
import operator
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

import pandas as pd
import torch

from workbench import _torch
from workbench.api.objects.fix import Fix, Fixes, put_in_plan
from workbench.api.objects.stage import Stage
from workbench.engine.plan import Entry, Plan
from workbench.engine.stage import JudgedStage
from workbench.errors import WorkbenchError, unknown_name
from workbench.execution.conditions import working_conditions
from workbench.execution.hazards import CALL_OBSERVERS
from workbench.execution.interpreter import reporting_nodes
from workbench.execution.placement import resolve_device
from workbench.files import container, writer
from workbench.files.parts import FileParts, LoweringParts
from workbench.graph.limits import require_few_passes
from workbench.investigate.cost import Cost, FlopCounter
from workbench.investigate.devices import diverging_finding
from workbench.investigate.fixes.finder import find_fixes, fix_obstacle
from workbench.investigate.fixes.patched import PatchedPass
from workbench.investigate.reduce.reduction import reduce_finding
from workbench.investigate.repro.repro import Repro
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.recording.finished import SavedCode
from workbench.recording.passes.conventions import Item, expand
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.reasons import Reason
from workbench.results.stage import Outcome, verdict_of
from workbench.tensors.comparison import equal
from workbench.views import data, notebook, tables, text
from workbench.views.diff import Diff, changes_between
from workbench.views.model.controller import Controller
from workbench.views.pages import display, html_file
from workbench.views.pages.state import ViewState
from workbench.views.progress import Progress
from workbench.views.snapshot import LoweringSnapshot, PassRow, Selection

if TYPE_CHECKING:
    from workbench.views.pages.widget import Workbench


class Lowering:
    """A traced model and the passes applied to it so far. `trace` and `debug` make one."""

    def __init__(
        self,
        checked: CheckedPipeline,
        pending: Sequence[Item],
        progress: bool | None,
        settings: Any = None,
    ) -> None:
        self._checked, self._plan = checked, Plan.of(checked.pipeline.sources, pending)
        self._progress, self._settings = progress, settings
        self._history: list[JudgedStage] = []
        self._stages: list[Stage] = []
        self._flop_counter = FlopCounter()
        # JupyterLab delivers a widget's messages on a thread of their own, even while a cell runs.
        self._lock, self._view = threading.RLock(), ViewState(self)
        self._publish()

    # Reading

    @property
    def stages(self) -> list[Stage]:
        return list(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    def __iter__(self) -> Iterator[Stage]:
        return iter(self.stages)

    def __contains__(self, stage: object) -> bool:
        return any(stage is each or stage == each.name for each in self._stages)

    def __getitem__(self, key: "str | int | Stage") -> Stage:
        by_name = {stage.name: stage for stage in self._stages}
        if isinstance(key, Stage) and key in self:
            return key
        if isinstance(key, str):
            if key not in by_name:
                raise unknown_name("stage", key, by_name, "lowering.summary")
            return by_name[key]
        try:
            return self._stages[operator.index(key)]  # type: ignore[arg-type]
        except (IndexError, TypeError):
            shown = f"`{key.name}` in this lowering" if isinstance(key, Stage) else f"{key!r:.60}"
            raise WorkbenchError(
                f"there is no stage {shown}",
                f"use a stage's name, or a position from 0 to {len(self) - 1}",
            ) from None

    @property
    def findings(self) -> list[Finding]:
        findings = (fault.finding for fault in self._history[-1].faults)
        return [self._shown(f) for f in sorted(findings, key=lambda f: f.stage_index)]

    @property
    def verdict(self) -> Finding | None:
        """The earliest error. None does not mean that all was checked: see `outcome`."""
        verdict = verdict_of(self._history[-1].faults)
        return verdict and self._shown(verdict)

    @property
    def outcome(self) -> Outcome:
        """`ok`, `error`, or `incomplete` if there is no error and something was not checked."""
        return self._snapshot().outcome

    @property
    def gaps(self) -> list[Reason]:
        """Every reason why the outcome cannot be `ok`. Each has a `kind` and a `text`."""
        return self._snapshot().gaps

    def _users_passes(self) -> list[tuple[str, bool]]:
        return self._snapshot().users_passes

    def _shown(self, finding: Finding) -> Finding:
        return self._stages[finding.stage_index]._shown(finding)

    @property
    def device(self) -> torch.device:
        return self._checked.pipeline.scenario.device

    @property
    def pending(self) -> list[str]:
        """Passes that were loaded or interrupted and have not run. `resume` runs them."""
        names = self._plan.names()
        return [names[entry] for entry in self._plan.pending]

    @property
    def pipeline(self) -> list[str]:
        """Every pass in order, whether it has run, waits or is switched off."""
        return list(self._plan.names().values())

    @property
    def disabled(self) -> list[str]:
        """Passes that are switched off."""
        return [name for entry, name in self._plan.names().items() if not entry.enabled]

    @property
    def summary(self) -> pd.DataFrame:
        """A row for each stage."""
        return tables.summary_table(self._snapshot())

    def diff(self, a: "str | int | Stage", b: "str | int | Stage") -> Diff:
        """What changes from one stage to another."""
        start, end = self[a], self[b]
        return Diff(changes_between(self._history, start.index, end.index), start.name, end.name)

    # Stepping

    def fork(self) -> "Lowering":
        """A lowering with these stages and passes, to edit while this one stays as it is.

        Nothing is run or copied: the two share their graphs, weights and activations.
        """
        with self._lock:
            checked = self._checked.at(self._checked.pipeline.up_to(len(self) - 1))
            fork = type(self)(checked, [], self._progress, self._settings)
            vars(fork).update(vars(self) | vars(fork), _plan=self._plan.copy())
            for own, forked in zip(self._stages, fork._stages, strict=True):
                forked._cost_before, forked._cost = own._cost_before, own._cost
            return fork

    def apply(self, pass_: Any) -> Stage:
        """Apply a pass, or each pass of a manager or list. Returns the last new stage."""
        items = self._at_least_one(pass_, "apply")
        with self._editing() as plan:
            following = next(iter(plan.waiting), None)
            added = plan.add(items, following)
            try:
                self._run(lambda entry: entry is not following)
            finally:
                if added == plan.waiting[:1]:  # Interrupted: the caller's to repeat.
                    plan.remove(added[0])
        return self._stages[-1]

    def load(self, passes: Any) -> Self:
        """Add passes to the end of the pipeline without running them. See `step` and `resume`."""
        items = self._at_least_one(passes, "load")
        with self._editing() as plan:
            plan.add(items)
        return self

    def step(self) -> Stage:
        """Run the next pending pass, and return its stage."""
        with self._editing() as plan:
            if not plan.pending:
                raise WorkbenchError("no pass is pending", "add some with lowering.load(passes)")
            first = plan.pending[0]
            self._run(lambda _: first not in plan.done)
        return self._stages[-1]

    def resume(self) -> Self:
        """Run the pending passes."""
        with self._editing(restores=False):
            self._run(lambda _: True)
        return self

    def undo(self, keep: bool = False) -> Self:
        """Drop the last stage. With `keep`, its pass becomes the next pending one."""
        with self._editing() as plan:
            if len(self) == 1:
                raise WorkbenchError("there is no pass to undo", "apply one first")
            entry = plan.find(self._stages[-1].name)
            if keep:
                plan.rewind(plan.entries.index(entry))
            else:
                plan.put(entry, [])
            self._run(lambda _: False)
        return self

    def replace(self, name: "str | int | Stage", pass_: Any) -> Self:
        """Put another pass in a stage's place, and redo the stages from there."""
        stage, items = self[name], expand(pass_, self._settings)
        with self._redoing() as plan:
            plan.put(plan.find(stage.name), items)
        return self

    def skip(self, name: "str | int | Stage") -> Self:
        """Take a pass out of the pipeline, and redo the stages after it."""
        return self.replace(name, [])

    def disable(self, name: str) -> Self:
        """Switch a pass off and redo the stages after it. It keeps its place, for `enable`."""
        return self._switch(name, False)

    def enable(self, name: str) -> Self:
        """Switch a pass on again, and redo the stages from there."""
        return self._switch(name, True)

    def move(self, name: str, position: int) -> Self:
        """Give a pass another position in `pipeline`, and redo the stages that this affects."""
        with self._editing() as plan:
            entry, entries, waiting = plan.find(name), plan.entries, len(plan.waiting)
            if type(position) is not int or not 0 <= position < len(entries):
                raise WorkbenchError(
                    f"the pipeline has no position {position!r:.60}",
                    f"use a position from 0 to {len(entries) - 1}",
                )
            if entries[position] is not entry:
                plan.move(entry, position)
                self._run(lambda _: len(plan.waiting) > waiting)
        return self

    def _switch(self, name: str, enabled: bool) -> Self:
        with self._redoing() as plan:
            if (entry := plan.find(name)).enabled != enabled:
                plan.switch(entry, enabled)
        return self

    def _at_least_one(self, passes: Any, verb: str) -> list[Item]:
        if items := expand(passes, self._settings):
            return items
        raise WorkbenchError(f"there is no pass to {verb}", "give at least one pass")

    def _run(self, goes_on: Callable[[Entry], bool]) -> None:
        """Drop the stages that the plan no longer has, and run waiting passes while `goes_on`."""
        plan, pipeline = self._plan, self._checked.pipeline
        if len(pipeline.stages) > plan.stage_count:
            pipeline = pipeline.up_to(plan.stage_count - 1)
            self._checked = self._checked.at(pipeline)
        pipeline.caller.drop_if_disturbed()
        with (
            working_conditions(),
            Progress(self._progress, len(plan.pending)) as progress,
            reporting_nodes(progress.tick),
        ):
            while (entry := next(iter(plan.waiting), None)) and goes_on(entry):
                if entry.enabled:
                    require_few_passes(len(pipeline.judged))
                    progress.begin(name := plan.names()[entry])
                    pipeline = pipeline.then(entry.source, name)
                    self._checked = self._checked.at(pipeline)
                    progress.end()
                plan.done[entry] = entry.enabled and pipeline.steps[-1].modified
            progress.begin("plain run")
            self._checked = self._checked.at(pipeline.confirmed())
            self._checked = self._checked.completed(progress.begin)

    @contextlib.contextmanager
    def _editing(self, restores: bool = True) -> Iterator[Plan]:
        """Misuse leaves the lowering as it was. Views hear of the outcome, whatever it is."""
        with self._lock:
            checked, plan = self._checked, self._plan.copy()
            try:
                yield self._plan
            except WorkbenchError:
                if restores:
                    self._checked, self._plan = checked, plan
                raise
            finally:
                del checked
                names = [stage.name for stage in self._history]
                verdict = verdict_of(self._history[-1].faults)
                self._publish()
                self._view.after_edit(names, verdict)

    @contextlib.contextmanager
    def _redoing(self) -> Iterator[Plan]:
        """After an edit of the plan, run again all but the passes that were pending before."""
        with self._editing() as plan:
            waiting = len(plan.waiting)
            yield plan
            self._run(lambda _: len(plan.waiting) > waiting)

    def _publish(self) -> None:
        """A stage whose step is still there stays the same object."""
        stages = self._checked.stages
        kept = (a.step is b.step for a, b in zip(self._history, stages, strict=False))
        same = [*kept, False].index(False)
        drops_some = same < len(self._history)
        self._history[:] = stages
        del self._stages[same:]
        for stage in stages[same:]:
            self._stages.append(self._public(stage))
        for shown, stage in zip(self._stages, stages, strict=True):
            shown._update(stage, self._checked.pipeline.scenario)
        if drops_some and _torch.is_accelerator(self.device):
            gc.collect()  # Graphs are cyclic, and a full GPU does not set off a collection.

    def _public(self, stage: JudgedStage) -> Stage:
        """The `Stage` that follows those published so far. An unchanged graph keeps its cost."""
        pipeline, previous = self._checked.pipeline, self._stages[-1] if self._stages else None
        cost = Cost(stage, pipeline.judge.runner, self._flop_counter)
        if previous is None:
            return Stage(stage, self._history, None, (cost, cost))
        is_same = not stage.changed and stage.run is not None and not stage.is_compiled
        costs = previous._cost, previous._cost if is_same else cost
        return Stage(stage, self._history, pipeline.sources[stage.index - 1], costs)

    # Investigating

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

    def revert(self, name: str | None = None) -> Self:
        """Take a fix's patch off a pass, or off every pass, and redo the stages from there."""
        with self._redoing() as plan:
            entries = plan.entries if name is None else [plan.find(name)]
            codes = [entry.source.code for entry in entries]
            entries = [e for e in entries if isinstance(e.source.function, PatchedPass)]
            if not entries and any(isinstance(code, SavedCode) and code.patch for code in codes):
                raise WorkbenchError(
                    "the pass was saved with its patch, and a file does not have its code",
                    "put the pass itself in its place, with lowering.replace(name, pass_)",
                )
            if not entries:
                raise WorkbenchError(
                    "no pass is patched" if name is None else f"`{name}` is not patched",
                    "`enable` takes back a fix that skips a pass, and `move` one that moves it",
                )
            for entry in reversed(entries):
                original = replace(entry.source, function=entry.source.function.source.function)
                position = plan.entries.index(entry)
                plan.put(entry, [original])
                if not entry.enabled:
                    plan.switch(plan.entries[position], False)
        return self

    def reduce(self, finding: Finding | None = None) -> Repro:
        """The smallest graph, passes and sizes that fail as the verdict does, or this finding."""
        with self._lock, working_conditions():
            chosen = self._checked.choose(finding)
            if chosen is None:
                raise WorkbenchError("there is no finding to reduce", "try probe=True in `debug`")
            return Repro(reduce_finding(self._checked, chosen), chosen)

    def compare_devices(
        self, first: Any = "cpu", second: Any = "cuda", stage: "str | int | Stage" = -1
    ) -> Finding | None:
        """The first node of a stage whose values or strides diverge on two devices, if any."""
        with self._lock, working_conditions():
            shown, judge = self[stage], self._checked.pipeline.judge
            home = judge.runner.scenario.home
            devices = resolve_device(first, home), resolve_device(second, home)
            found = diverging_finding(shown._judged, judge.runner, devices, judge.tolerance)
            return found and shown._shown(found)

    # Showing

    def to_dict(self) -> dict[str, Any]:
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
        return LoweringParts(self._checked, self._plan, costs, title)

    @classmethod
    def _from_parts(cls, parts: LoweringParts) -> Self:
        lowering = cls(parts.checked, [], None)
        lowering._plan = parts.plan
        for stage, figures in zip(lowering, parts.costs, strict=False):
            stage._cost.figures = figures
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

    def _snapshot(self) -> LoweringSnapshot:
        stages = {stage.name: stage.index for stage in self._stages}
        rows = [
            PassRow(name, entry.enabled, stages.get(name), entry.source.policy.is_repeatable)
            for entry, name in self._plan.names().items()
        ]
        stage_rows = tuple(stage._row() for stage in self._stages)
        return LoweringSnapshot(
            tuple(self._history),
            stage_rows,
            tuple(rows),
            str(self.device),
            self._checked.pipeline.judge.runner,
            self._other_inputs(),
        )

    def _other_inputs(self) -> tuple[Probe, ...]:
        """Those that `on` takes."""
        checked = self._checked
        if not checked.is_complete:
            return ()
        rows = (row for each in (checked.calls, checked.probes) if each for row in each.rows())
        return tuple(row.probe for row in rows if row.outcome != "refused")


def _is_isolated() -> bool:
    """Whether this is the child process of an isolated lowering."""
    return bool(CALL_OBSERVERS)


def _is_same_probe(given: Probe, own: Probe) -> bool:
    """Probes of two lowerings may be equal. Only an isolated lowering is sent a copy of its own."""
    if given is own or not _is_isolated():
        return given is own
    return given == own and equal(given.values, own.values)

"""The stages of a lowering, and every way to add, drop or redo them."""

import contextlib
import operator
import threading
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import pandas as pd
import torch

from workbench.api.stage import Stage
from workbench.engine.judge import Evaluator
from workbench.engine.pipeline import Pipeline
from workbench.engine.plan import Entry, Item, Plan, items_of
from workbench.errors import WorkbenchError, unknown_name
from workbench.execution.conditions import working_conditions
from workbench.graph.limits import require_few_passes
from workbench.investigate.deep_checks import DeepChecks
from workbench.recording.passes.conventions import Pass, Repeat, expand
from workbench.results.finding import Finding
from workbench.results.stage import verdict_of
from workbench.views import tables
from workbench.views.diff import Diff, changes_between
from workbench.views.progress import Progress


class Stepper:
    def __init__(
        self,
        start: Pipeline,
        deep: DeepChecks,
        progress: bool | None,
        pending: list[Pass | Repeat],
        settings: Any = None,
    ) -> None:
        self._settings = settings
        self._evaluator, self._deep, self._progress = start.evaluator, deep, progress
        self._records = list(start.records)
        self._stages = [Stage(record, self._records) for record in self._records]
        self._plan = Plan([Entry(step) for step in start.steps], items_of(pending))
        deep.expect(self._records[-1])
        # JupyterLab delivers a widget's messages on a thread of their own, even while a cell runs.
        self._lock = threading.RLock()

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
        findings = (fault.finding for fault in self._records[-1].faults)
        return [self._shown(f) for f in sorted(findings, key=lambda f: f.stage_index)]

    @property
    def verdict(self) -> Finding | None:
        """The earliest error. None does not mean that all was checked: see `summary`."""
        verdict = verdict_of(self._records[-1].faults)
        return verdict and self._shown(verdict)

    def _shown(self, finding: Finding) -> Finding:
        return self._stages[finding.stage_index]._shown(finding)

    @property
    def device(self) -> torch.device:
        return self._evaluator.runner.device

    @property
    def pending(self) -> list[str]:
        """Passes that were loaded or interrupted and have not run. `resume` runs them."""
        return [entry.step.name for entry in self._plan.pending]

    @property
    def pipeline(self) -> list[str]:
        """Every pass in order, whether it has run, waits or is switched off."""
        return [name for name, _ in self._plan.named()]

    @property
    def disabled(self) -> list[str]:
        """Passes that are switched off."""
        return [name for name, entry in self._plan.named() if not entry.enabled]

    @property
    def summary(self) -> pd.DataFrame:
        """A row for each stage."""
        return tables.summary_table(self._records, [stage.diff for stage in self._stages])

    def diff(self, a: "str | int | Stage", b: "str | int | Stage") -> Diff:
        """What changes from one stage to another."""
        start, end = self[a], self[b]
        return Diff(changes_between(self._records, start.index, end.index), start.name, end.name)

    @property
    def _pipeline(self) -> Pipeline:
        steps = tuple(entry.step for entry in self._plan.done if entry.enabled)
        return Pipeline(self._evaluator, tuple(self._records), steps)

    # Stepping

    def apply(self, pass_: Any) -> Stage:
        """Apply a pass, or each pass of a manager or list. Returns the last new stage."""
        items = _at_least_one(expand(pass_, self._settings), "apply")
        with self._editing():
            plan = self._plan
            waiting, plan.waiting = plan.waiting, list(items)
            try:
                self._run()
            finally:
                # An interrupted pass is the caller's to apply again.
                plan.waiting = [*(plan.waiting if len(items) > 1 else ()), *waiting]
        return self._stages[-1]

    def load(self, passes: Any) -> Self:
        """Add passes to the end of the pipeline without running them. See `step` and `resume`."""
        items = _at_least_one(expand(passes, self._settings), "load")
        with self._editing():
            self._plan.waiting += items
        return self

    def step(self) -> Stage:
        """Run the next pending pass, and return its stage."""
        with self._editing():
            if not self._plan.pending:
                raise WorkbenchError("no pass is pending", "add some with lowering.load(passes)")
            self._run(self._plan.entries.index(self._plan.pending[0]) + 1)
        return self._stages[-1]

    def resume(self) -> Self:
        """Run the pending passes."""
        with self._editing(restores=False):
            self._run()
        return self

    def undo(self, keep: bool = False) -> Self:
        """Drop the last stage. With `keep`, its pass becomes the next pending one."""
        with self._editing():
            if len(self) == 1:
                raise WorkbenchError("there is no pass to undo", "apply one first")
            self._take_out(self._stages[-1])
            if not keep:
                del self._plan.waiting[0]
            with working_conditions():
                self._evaluator.confirm(self._records)
                self._deep = self._deep.following(self._pipeline)
        return self

    def replace(self, name: "str | int | Stage", pass_: Any) -> Self:
        """Put another pass in a stage's place, and redo the stages from there."""
        return self._redo(self[name], items_of(expand(pass_, self._settings)))

    def skip(self, name: "str | int | Stage") -> Self:
        """Take a pass out of the pipeline, and redo the stages after it."""
        return self._redo(self[name], [])

    def disable(self, name: str) -> Self:
        """Switch a pass off and redo the stages after it. It keeps its place, for `enable`."""
        return self._switch(name, False)

    def enable(self, name: str) -> Self:
        """Switch a pass on again, and redo the stages from there."""
        return self._switch(name, True)

    def move(self, name: str, position: int) -> Self:
        """Give a pass another position in `pipeline`, and redo the stages that this affects."""
        with self._editing():
            entry, entries = self._plan.find(name), self._plan.entries
            if type(position) is not int or not 0 <= position < len(entries):
                raise WorkbenchError(
                    f"the pipeline has no position {position!r:.60}",
                    f"use a position from 0 to {len(entries) - 1}",
                )
            if entries[position] is not entry:
                reached = len(self._plan.done)
                self._plan.move(entry, position)
                self._run_again(reached)
        return self

    def _switch(self, name: str, enabled: bool) -> Self:
        with self._editing():
            entry, reached = self._plan.find(name), len(self._plan.done)
            if entry.enabled != enabled:
                self._plan.switch(entry, enabled)
                self._run_again(reached)
        return self

    def _redo(self, stage: Stage, instead: list[Item]) -> Self:
        with self._editing():
            self._take_out(stage)
            self._plan.waiting[:1] = instead
            self._run()
        return self

    def _take_out(self, stage: Stage) -> None:
        """Drop a stage and those after it. Its pass is then the first that waits."""
        self._plan.rewind(self._plan.done.index(self._plan.find(stage.name)))
        self._drop_stale_stages()

    def _run_again(self, reached: int) -> None:
        self._drop_stale_stages()
        self._run(reached)

    def _drop_stale_stages(self) -> None:
        count = self._plan.stage_count
        del self._records[count:], self._stages[count:]

    def _run(self, limit: int | None = None) -> None:
        """Work through the plan until `limit` entries are done, or all."""
        plan = self._plan
        with working_conditions(), Progress(self._progress, len(plan.pending)) as progress:
            runner = replace(self._evaluator.runner, on_node=progress.tick)
            evaluator = replace(self._evaluator, runner=runner)
            while plan.waiting:
                item = plan.waiting[0]
                if isinstance(item, Repeat):
                    plan.unroll(item, [record.modified for record in self._records])
                elif limit is not None and len(plan.done) >= limit:
                    break
                else:
                    self._advance(item, evaluator, progress)
            progress.begin("plain run")
            evaluator.confirm(self._records)
            self._deep = self._deep.following(self._pipeline, progress.begin)

    def _advance(self, entry: Entry, evaluator: Evaluator, progress: Progress) -> None:
        if entry.enabled:
            require_few_passes(len(self._records))
            name = self._plan.name_of(entry)
            progress.begin(name)
            record = evaluator.next_stage(self._records, entry.step, name)
            self._deep.expect(record)
            stage = Stage(record, self._records)
            self._records.append(record)
            self._stages.append(stage)
            progress.end()
        self._plan.done.append(entry)
        del self._plan.waiting[0]

    @contextlib.contextmanager
    def _editing(self, restores: bool = True) -> Iterator[None]:
        """Misuse leaves the lowering as it was. Views hear of the outcome, whatever it is."""
        with self._lock:
            saved = list(self._records), list(self._stages), self._plan.copy()
            try:
                yield
            except WorkbenchError:
                if restores:
                    self._records[:], self._stages, self._plan = saved
                raise
            finally:
                self._after_edit()

    def _after_edit(self) -> None:
        """For views to catch up."""


def _at_least_one(steps: list[Pass | Repeat], verb: str) -> list[Item]:
    if items := items_of(steps):
        return items
    raise WorkbenchError(f"there is no pass to {verb}", "give at least one pass")

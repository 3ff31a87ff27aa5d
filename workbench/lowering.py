"""The object that users hold."""

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from workbench.core.conditions import working_conditions
from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.finding import Finding
from workbench.core.record import StageRecord, verdict_of
from workbench.evaluate import Evaluator
from workbench.pipeline.conventions import Pass, Repeat, expand
from workbench.stage import Stage, changes_between
from workbench.views import notebook, tables, text
from workbench.views.diff import Diff
from workbench.views.progress import Progress


class Lowering:
    """A traced model and the passes applied to it so far. `trace` and `debug` make one."""

    def __init__(
        self,
        evaluator: Evaluator,
        first: StageRecord,
        progress: bool | None,
        pending: list[Pass | Repeat],
    ) -> None:
        self._evaluator, self._progress = evaluator, progress
        self._records = [first]
        self._stages = [Stage(first, self._records)]
        self._passes: list[Pass] = []  # One for each stage after the first.
        self._pending = pending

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
        return sorted(findings, key=lambda finding: finding.stage_index)

    @property
    def verdict(self) -> Finding | None:
        """The earliest error. None does not mean that all was checked: see `summary`."""
        return verdict_of(self._records[-1].faults)

    @property
    def device(self) -> torch.device:
        return self._evaluator.runner.device

    @property
    def pending(self) -> list[str]:
        """Passes that an interrupt kept from running. `resume` runs them."""
        return [item.name for item in self._pending if isinstance(item, Pass)]

    @property
    def summary(self) -> pd.DataFrame:
        """A row for each stage."""
        return tables.summary_table(self._records, [stage.diff for stage in self._stages])

    def diff(self, a: "str | int | Stage", b: "str | int | Stage") -> Diff:
        """What changes from one stage to another."""
        start, end = self[a], self[b]
        return Diff(changes_between(self._records, start.index, end.index), start.name, end.name)

    def __repr__(self) -> str:
        return text.report(self._records, self.pending)

    def _repr_html_(self) -> str:
        diffs = [stage.diff for stage in self._stages]
        return notebook.lowering_html(self._records, diffs, self.pending)

    # Stepping

    def apply(self, pass_: Any) -> Stage:
        """Apply a pass, or each pass of a manager or list. Returns the last new stage."""
        items = expand(pass_)
        if not items:
            raise WorkbenchError("there is no pass to apply", "give at least one pass")
        waiting, self._pending = self._pending, items
        with self._restored_on_misuse(waiting):
            try:
                self.resume()
            finally:
                # An interrupted pass is the caller's to apply again.
                self._pending = [*(self._pending if len(items) > 1 else ()), *waiting]
        return self._stages[-1]

    def undo(self) -> "Lowering":
        """Drop the last stage."""
        if len(self) == 1:
            raise WorkbenchError("there is no pass to undo", "apply one first")
        self._truncate(len(self) - 1)
        with working_conditions():
            self._evaluator.confirm(self._records)
        return self

    def replace(self, name: "str | int | Stage", pass_: Any) -> "Lowering":
        """Put another pass in a stage's place, and redo the stages from there."""
        return self._redo(self[name], expand(pass_))

    def skip(self, name: "str | int | Stage") -> "Lowering":
        """Take a pass out of the pipeline, and redo the stages after it."""
        return self._redo(self[name], [])

    def resume(self) -> "Lowering":
        """Run the pending passes."""
        with working_conditions(), Progress(self._progress, len(self.pending)) as progress:
            runner = replace(self._evaluator.runner, on_node=progress.tick)
            evaluator = replace(self._evaluator, runner=runner)
            while self._pending:
                item = self._pending[0]
                if isinstance(item, Repeat):
                    self._pending[:1] = self._another_round(item)
                    continue
                name = self._free_name(item.name)
                progress.begin(name)
                self._append(evaluator.next_stage(self._records, item, name), item)
                progress.end()
            progress.begin("plain run")
            evaluator.confirm(self._records)
        return self

    def _append(self, record: StageRecord, step: Pass) -> None:
        stage = Stage(record, self._records)
        self._records.append(record)
        self._stages.append(stage)
        self._passes.append(step)
        del self._pending[0]

    def _another_round(self, repeat: Repeat) -> list[Pass | Repeat]:
        if not repeat.rounds_left or not any(r.modified for r in self._records[-repeat.stages :]):
            return []
        return [*repeat.passes, replace(repeat, rounds_left=repeat.rounds_left - 1)]

    def _free_name(self, name: str) -> str:
        taken, candidate, count = {stage.name for stage in self._stages}, name, 1
        while candidate in taken:
            count += 1
            candidate = f"{name}#{count}"
        return candidate

    def _redo(self, stage: Stage, instead: list[Pass | Repeat]) -> "Lowering":
        if stage.index == 0:
            raise WorkbenchError("`trace` is not a pass", "call wb.trace again for another graph")
        with self._restored_on_misuse(self._pending):
            self._pending = [*instead, *self._passes[stage.index :], *self._pending]
            self._truncate(stage.index)
            return self.resume()

    def _truncate(self, count: int) -> None:
        del self._records[count:], self._stages[count:], self._passes[count - 1 :]

    @contextlib.contextmanager
    def _restored_on_misuse(self, pending: list[Pass | Repeat]) -> Iterator[None]:
        saved = list(self._records), list(self._stages), list(self._passes), list(pending)
        try:
            yield
        except WorkbenchError:
            self._records[:], self._stages, self._passes, self._pending = saved
            raise

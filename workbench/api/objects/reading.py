"""The part of a lowering that holds its stages and answers questions about them."""

import gc
import operator
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import torch

from workbench import _torch
from workbench.api.objects.stage import Stage
from workbench.engine.plan import Plan
from workbench.engine.stage import JudgedStage
from workbench.errors import WorkbenchError, unknown_name
from workbench.execution.conditions import working_conditions
from workbench.investigate.cost import Cost, FlopCounter
from workbench.investigate.partitions.placement import with_costs
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.recording.passes.conventions import Item
from workbench.recording.step import Step
from workbench.results.finding import Finding
from workbench.results.partitions import Partitioning
from workbench.results.probe import Probe
from workbench.results.reasons import Reason
from workbench.results.stage import Outcome, verdict_of
from workbench.views import tables
from workbench.views.diff import Diff, changes_between
from workbench.views.pages.state import ViewState
from workbench.views.partitions import fallbacks_table
from workbench.views.snapshot import LoweringSnapshot, PassRow


class StageSequence:
    """The stages of a `Lowering`, and what they show together."""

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
        self._partitionings: dict[Step, Partitioning] = {}  # Each holds while its step is there.
        self._unplaced: dict[Step, list[Partitioning]] = {}  # Of the passes of one edit.
        # JupyterLab delivers a widget's messages on a thread of their own, even while a cell runs.
        self._lock, self._view = threading.RLock(), ViewState(self)
        self._publish()

    @property
    def stages(self) -> list[Stage]:
        """A stage for the trace, and one for each pass that has run."""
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
        """Every error and warning, in the order of their stages."""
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
        """Where the stages run."""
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
        changes = changes_between(self._history, start.index, end.index)
        return Diff(changes, start.name, end.name, (start._cost, end._cost))

    def times(self) -> pd.DataFrame:
        """The `seconds` that each stage's nodes take, and their `change` from the stage before.

        Each stage is run up to three times. From then on the report and files have the times too.
        """
        with self._lock, working_conditions():
            for stage in self._stages:
                stage._cost.timed()
        seconds = {stage.name: stage._cost.seconds for stage in self._stages}
        column = pd.Series(seconds, dtype=float).rename_axis("stage")
        return pd.DataFrame({"seconds": column, "change": column.diff()})

    @property
    def fallbacks(self) -> pd.DataFrame:
        """A row for each operator that a partitioner left outside every part, the costliest first.

        It has the `op`, the `reason`, its `flops` and `bytes`, and its `source` and `module`. The
        table is empty too where no partitioner ran.
        """
        return fallbacks_table(self._partitioning)

    @property
    def _partitioning(self) -> Partitioning | None:
        steps = (stage.step for stage in reversed(self._history))
        return next(filter(None, map(self._partitionings.get, steps)), None)

    def _add_partitioning(self, partitioning: Partitioning, maker: Step | None = None) -> None:
        """`maker` is the step of the pass that partitioned, if it is known."""
        stage = self._stages[partitioning.stage]
        with working_conditions():
            costed = with_costs(partitioning, stage._judged, stage._cost.node_flops)
        self._partitionings[maker or stage._judged.step] = costed

    def _publish(self) -> None:
        """Bring the public stages up to date. One whose step is still there is the same object."""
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
            partitioning=self._partitioning,
        )

    def _other_inputs(self) -> tuple[Probe, ...]:
        """The probes and calls that `on` takes."""
        checked = self._checked
        if not checked.is_complete:
            return ()
        rows = (row for each in (checked.calls, checked.probes) if each for row in each.rows())
        return tuple(row.probe for row in rows if row.outcome != "refused")

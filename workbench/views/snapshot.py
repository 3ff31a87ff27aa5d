"""A lowering at one moment, as the views read it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.engine.stage import JudgedStage
from workbench.execution.runner import Runner
from workbench.investigate.cost import Cost
from workbench.recording.step import PassStep
from workbench.results.finding import Finding
from workbench.results.partitions import Partitioning
from workbench.results.probe import Probe
from workbench.results.reasons import Reason
from workbench.results.stage import Outcome, Status, gaps_of, outcome_of, verdict_of
from workbench.views.diff import Diff


class Selection(NamedTuple):
    """A stage, and perhaps one of its nodes."""

    stage: str
    node: str | None


@dataclass(frozen=True)
class PassRow:
    """One line of the pass list."""

    name: str
    enabled: bool
    stage: int | None  # None if it has not run.
    editable: bool  # False for work that was recorded, and cannot be done again.


@dataclass(frozen=True)
class StageRow:
    """What the views show of a stage besides its result. The slow parts are lazy."""

    diff: Diff
    cost: Cost
    function: Any  # The pass.
    patched: str | None
    notes: Callable[[], list[str]]


@dataclass(frozen=True)
class LoweringSnapshot:
    """The stages and passes of a lowering at one moment."""

    stages: tuple[JudgedStage, ...]
    rows: tuple[StageRow, ...]
    passes: tuple[PassRow, ...]
    device: str
    runner: Runner  # The one that ran the stages.
    inputs: tuple[Probe, ...] = ()  # Those besides the example that the stages can be shown on.
    probe: Probe | None = None  # The input that the stages ran on, if not the example.
    # Where that input shows a finding of the lowering, the lowering's own snapshot. The findings
    # and the outcome are then its own, so that they do not change as one goes through them.
    whole: "LoweringSnapshot | None" = None
    partitioning: Partitioning | None = None

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.verdict, self.gaps)

    @property
    def gaps(self) -> list[Reason]:
        waiting = [Reason("interrupted", f"`{name}` has not run") for name in self.pending[:1]]
        if self.whole:
            return self.whole.gaps
        return [*gaps_of(stage.result for stage in self.stages), *waiting]

    @property
    def users_passes(self) -> list[tuple[str, bool]]:
        """Each that gave a graph, with whether any of its rounds changed that."""
        own = (
            s for s in self.stages if isinstance(s.step, PassStep) and not s.step.policy.is_builtin
        )
        rounds = [(stage.name.partition("#")[0], stage.result.changed) for stage in own]
        return list({name: (name, True) in rounds for name, _ in rounds}.items())

    @property
    def pending(self) -> list[str]:
        return [row.name for row in self.passes if row.enabled and row.stage is None]

    @property
    def disabled(self) -> list[str]:
        return [row.name for row in self.passes if not row.enabled]

    @property
    def findings(self) -> list[Finding]:
        """The verdict, then the other errors, then the warnings."""
        if self.whole:  # A backend is not run on other inputs.
            return [f for f in self.whole.findings if f.stage_index < len(self.stages)]
        findings, verdict = (fault.finding for fault in self.stages[-1].faults), self.verdict
        return sorted(findings, key=lambda f: (f is not verdict, f.severity, f.stage_index))

    @property
    def verdict(self) -> Finding | None:
        return self.whole.verdict if self.whole else verdict_of(self.stages[-1].faults)

    @property
    def opening(self) -> Selection:
        """Where the workbench opens: on the answer, or else on the last stage."""
        if (verdict := self.verdict) and verdict.stage_index < len(self.stages):
            at_fault = Selection(verdict.stage, verdict.node)
            return at_fault if self.holds(at_fault) else Selection(verdict.stage, None)
        return Selection(self.stages[-1].name, None)

    def status(self, index: int) -> Status:
        if self.whole:
            return self.whole.status(index)
        return self.stages[index].result.status(self.stages[-1].faults)

    @property
    def opening_input(self) -> Probe | None:
        """The input that shows the verdict, where the example does not."""
        verdict = self.verdict
        return verdict.probe if verdict and verdict.probe in self.inputs else None

    def input_of(self, finding: Finding) -> int | None:
        """The position of the input that shows one of `findings`. None for the example."""
        return self.position_of(finding.probe if self.whole or not self.probe else self.probe)

    def position_of(self, probe: Probe | None) -> int | None:
        return self.inputs.index(probe) if probe in self.inputs else None

    def is_decomposition(self, index: int) -> bool:
        """Whether a stage is the one that `trace` adds by itself."""
        policy = self.stages[index].step.policy
        return index > 0 and policy.is_builtin and policy.is_repeatable

    def notes(self, index: int) -> list[str]:
        return [*self.stages[index].result.remarks, *self.rows[index].notes()]

    def costs(self, index: int) -> dict[str, float | None]:
        cost = self.rows[index].cost
        return {"flops": cost.flops, "peak_bytes": cost.peak_bytes, "seconds": cost.seconds}

    def counts(self, index: int) -> dict[str, int]:
        """A stage's nodes, with those of its bodies, and how many its pass touched."""
        stage, diff = self.stages[index], self.rows[index].diff
        has_diff = index > 0 and stage.changed  # Working out an empty diff takes as long as any.
        touched = {c: getattr(diff, c) if has_diff else () for c in ("added", "removed", "changed")}
        nodes = sum(len(program.nodes) for _, program in stage.program.walk())
        return {"nodes": nodes} | {change: len(names) for change, names in touched.items()}

    def sites(self, finding: Finding) -> list[str]:
        """Those that its stage has, its node first. One from another rank or call may have none."""
        names = dict.fromkeys(filter(None, (finding.node, *finding.sites)))
        return [name for name in names if self.holds(Selection(finding.stage, name))]

    def holds(self, selection: Selection) -> bool:
        stage = next((r for r in self.stages if r.name == selection.stage), None)
        if stage is None or selection.node is None:
            return stage is not None
        try:
            stage.program.find(selection.node)
        except KeyError:
            return False
        return True

    def same_as(self, other: "LoweringSnapshot") -> bool:
        def marks(snapshot: LoweringSnapshot) -> tuple[Any, ...]:
            rows = [(row.name, row.enabled) for row in snapshot.passes]
            return [(r.step, id(r.run), r.result) for r in snapshot.stages], rows, snapshot.probe

        return marks(self) == marks(other)

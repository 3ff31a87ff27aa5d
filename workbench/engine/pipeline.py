"""A judged pipeline, as every investigation reads it."""

from dataclasses import dataclass

from workbench.checks.locate.pair import Pair
from workbench.engine.judge import Evaluator
from workbench.errors import WorkbenchError
from workbench.graph.changes import Changes, Side
from workbench.recording.backend import Backend
from workbench.recording.passes.conventions import Pass
from workbench.results.finding import Finding
from workbench.results.stage import StageRecord, lineage_between, verdict_of

Named = tuple[str, Pass]  # A pass keeps the name of its stage, wherever it moves.


@dataclass(frozen=True)
class Pipeline:
    evaluator: Evaluator
    records: tuple[StageRecord, ...]
    steps: tuple[Pass, ...] = ()  # `steps[i]` made `records[i + 1]`.

    @property
    def findings(self) -> list[Finding]:
        return [fault.finding for fault in self.records[-1].faults]

    @property
    def named(self) -> list[Named]:
        return [(r.name, step) for r, step in zip(self.records[1:], self.steps, strict=True)]

    def choose(self, finding: Finding | None) -> Finding | None:
        """The given finding; by default the verdict, or failing that the first warning."""
        if finding is None:
            return verdict_of(self.records[-1].faults) or next(iter(self.findings), None)
        if not isinstance(finding, Finding) or finding not in self.findings:
            raise WorkbenchError(
                "that is not a finding of this lowering as it is now",
                "take one of lowering.findings",
            )
        return self.findings[self.findings.index(finding)]

    @property
    def graphs(self) -> "Pipeline":
        """Without a backend at its end, which gives no graph."""
        ends_compiled = self.steps and isinstance(self.steps[-1], Backend)
        return self.up_to(len(self.steps) - 1) if ends_compiled else self

    def is_builtin(self, index: int) -> bool:
        """Whether a stage is torch's work rather than that of one of the user's passes."""
        return index == 0 or self.steps[index - 1].is_builtin

    def up_to(self, index: int) -> "Pipeline":
        return Pipeline(self.evaluator, self.records[: index + 1], self.steps[:index])

    def then(self, step: Pass, name: str) -> "Pipeline":
        record = self.evaluator.next_stage(self.records, step, name)
        return Pipeline(self.evaluator, (*self.records, record), (*self.steps, step))

    def changes(self, index: int) -> Changes:
        """What the pass of one stage did."""
        before, after = self.records[index - 1], self.records[index]
        return Changes(
            Side(before.program, before.run), Side(after.program, after.run), after.lineage
        )

    def pair(self, start: int, end: int) -> Pair:
        before, after = self.records[start], self.records[end]
        assert before.run is not None and after.run is not None
        sides = before.program, before.run, after.program, after.run
        lineage = lineage_between(self.records, start, end)
        return Pair(*sides, lineage, self.evaluator.runner, self.evaluator.tolerance)

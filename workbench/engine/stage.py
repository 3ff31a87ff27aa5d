"""A step together with its judgement."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from workbench.graph.lineage import Lineage
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.recording.step import Step
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.results.stage import Fault, StageResult


@dataclass(frozen=True, eq=False)
class JudgedStage:
    """A step, what the judge says of it in one scenario, and the values behind that."""

    step: Step
    result: StageResult
    lineage: Lineage  # The step's, completed by equal values.
    run: Run | None = None
    confirmed: bool = False  # By a plain call of the whole graph.

    @classmethod
    def unjudged(cls, step: Step, index: int) -> "JudgedStage":
        result = StageResult(
            index,
            step.name,
            notes=step.notes,
            unchecked=step.unchecked,
            changed=step.changed,
            is_lossy=step.policy.min_snr is not None,
            pass_seconds=step.seconds,
        )
        return cls(step, result, step.lineage)

    @property
    def index(self) -> int:
        return self.result.index

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def program(self) -> Program:
        return self.step.program

    @property
    def changed(self) -> bool:
        return self.step.changed

    @property
    def faults(self) -> tuple[Fault, ...]:
        return self.result.faults

    @property
    def own_findings(self) -> list[Finding]:
        return [f.finding for f in self.faults if f.finding.stage_index == self.index]

    def but(self, **changes: Any) -> "JudgedStage":
        """The stage with some fields of its result changed."""
        return replace(self, result=replace(self.result, **changes))

    def with_run(self, run: Run) -> "JudgedStage":
        return replace(self.but(ran=self.step.gave_graph), run=run)

    def doubted(self, *reasons: Reason) -> "JudgedStage":
        return self.but(unchecked=tuple(dict.fromkeys([*self.result.unchecked, *reasons])))


Stages = Sequence[JudgedStage]


def last_that_ran(stages: Stages) -> tuple[JudgedStage, Run]:
    return next((stage, stage.run) for stage in reversed(stages) if stage.run is not None)

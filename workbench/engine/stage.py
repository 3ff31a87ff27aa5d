"""A step together with its judgement."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from workbench.checks.compare.pair import Pair
from workbench.execution.runner import Runner
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.lineage.lineage import Lineage, lineage_between
from workbench.recording.step import CompiledStep, Eager, FailedStep, Step
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.results.record import Record
from workbench.results.stage import Fault, StageResult
from workbench.tensors.comparison import Tolerance
from workbench.tensors.snr import NoiseBound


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
    def is_compiled(self) -> bool:
        return isinstance(self.step, CompiledStep)

    @property
    def faults(self) -> tuple[Fault, ...]:
        return self.result.faults

    @property
    def own_findings(self) -> list[Finding]:
        return [f.finding for f in self.faults if f.finding.stage_index == self.index]

    def but(self, **changes: Any) -> "JudgedStage":
        """The stage with some fields of its result changed."""
        return replace(self, result=replace(self.result, **changes))

    def with_record(self, record: Record) -> "JudgedStage":
        """With these rows in place of those that it has for their aspects."""
        aspects = {row.aspect for row in record}
        return self.but(
            compared=(*(r for r in self.result.compared if r.aspect not in aspects), *record)
        )

    def with_run(self, run: Run) -> "JudgedStage":
        return replace(self.but(ran=not isinstance(self.step, FailedStep)), run=run)

    def with_gaps(self, *reasons: Reason) -> "JudgedStage":
        return self.but(unchecked=tuple(dict.fromkeys([*self.result.unchecked, *reasons])))


Stages = Sequence[JudgedStage]


class Terms(Protocol):
    """What a check needs of its judge."""

    @property
    def runner(self) -> Runner: ...
    @property
    def eager(self) -> Eager: ...
    @property
    def baseline(self) -> Run: ...
    @property
    def tolerance(self) -> Tolerance | None: ...
    @property
    def backward(self) -> dict[Program, Run]: ...


def last_that_ran(stages: Stages) -> tuple[JudgedStage, Run]:
    return next((stage, stage.run) for stage in reversed(stages) if stage.run is not None)


def pair_of(
    stages: Stages, start: int, end: int, runner: Runner, tolerance: Tolerance | None
) -> Pair:
    """Two stages that ran, with all that the stages between them declare."""
    before, after, between = stages[start], stages[end], stages[start + 1 : end + 1]
    assert before.run is not None and after.run is not None
    bound = NoiseBound.across(stage.step.policy.min_snr for stage in between if stage.changed)
    waived = frozenset(waiver for stage in between for waiver in stage.step.policy.waived)
    sides = before.program, before.run, after.program, after.run
    lineage = lineage_between(stages, start, end)
    return Pair(*sides, lineage, runner, bound or tolerance, stages[0].program, before.name, waived)

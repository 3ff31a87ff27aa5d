"""What the judge says of one stage, and the outcome of many."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from workbench.results.finding import Finding
from workbench.results.loss import Loss
from workbench.results.reasons import Reason
from workbench.results.record import Record, is_exact, was_compared

Status = Literal[
    "failed", "repaired", "inherits", "not run", "unchecked", "unchanged", "exact", "close", "lossy"
]
Outcome = Literal["ok", "incomplete", "error"]


@dataclass(frozen=True)
class Fault:
    """A finding, followed through the stages after its own."""

    finding: Finding
    nodes: frozenset[str]  # What its sites have become in the latest stage.
    repaired_at: int | None = None

    @property
    def is_open(self) -> bool:
        return self.repaired_at is None

    def repaired(self, index: int, stage: str) -> "Fault":
        cause = f"{self.finding.cause}\n`{stage}` repairs this later"
        finding = replace(self.finding, severity="warning", repaired_by=stage, cause=cause)
        return Fault(finding, frozenset(), index)


@dataclass(frozen=True)
class StageResult:
    """The judgement of one stage. It is plain data: no graph, closure or live exception."""

    index: int
    name: str
    faults: tuple[Fault, ...] = ()  # Of this stage and all before it.
    compared: Record = ()
    stale: Mapping[str, str] = field(default_factory=dict)  # Node -> what its metadata gets wrong.
    notes: tuple[str, ...] = ()
    unchecked: tuple[Reason, ...] = ()
    coverage: tuple[str, ...] = ()  # How far probes and gradients went, up to this stage.
    ran: bool = False
    runs_backward: bool = False  # So that a later stage's gradients can be held against its own.
    changed: bool = True
    is_lossy: bool = False
    loss: Loss | None = None
    drift: float | None = None
    pass_seconds: float = 0.0
    check_seconds: float = 0.0

    @property
    def exact(self) -> bool:
        """Whether its results were compared, and equal the reference's bit for bit."""
        return is_exact(self.compared)

    @property
    def gaps(self) -> tuple[Reason, ...]:
        """Why the stage cannot be green. One that has no record always has a gap."""
        if self.unchecked or (self.ran and self.compared):
            return self.unchecked
        if self.ran:
            return (Reason("not_compared", f"nothing of `{self.name}` was compared"),)
        return (Reason("not_runnable", f"`{self.name}` did not run"),)

    @property
    def remarks(self) -> tuple[str, ...]:
        """The notes, and the text of each reason."""
        return *self.notes, *map(str, self.unchecked)

    def status(self, final_faults: Sequence[Fault]) -> Status:
        """The stage's standing, given the faults known at the end of the pipeline."""
        errors = [fault.finding for fault in self.faults if fault.finding.severity == "error"]
        own = [fault.finding for fault in final_faults if fault.finding.stage_index == self.index]
        if any(finding.severity == "error" for finding in own):
            return "failed"
        if any(finding.stage_index == self.index for finding in errors):
            return "repaired"
        if not self.ran:
            return "not run"
        if any(finding.kind not in ("pass_raised", "check") for finding in errors):
            return "inherits"
        if self.gaps:
            return "unchecked"
        if not (self.changed and was_compared(self.compared)):
            return "unchanged"
        return "exact" if self.exact else "lossy" if self.is_lossy else "close"


def outcome_of(has_error: object, gaps: Iterable[Reason]) -> Outcome:
    """The outcome of a lowering, a recording or a run of the fuzzer."""
    return "error" if has_error else "incomplete" if any(gaps) else "ok"


def gaps_of(results: Iterable[StageResult]) -> list[Reason]:
    return list(dict.fromkeys(gap for result in results for gap in result.gaps))


def verdict_of(faults: Sequence[Fault]) -> Finding | None:
    """The earliest error. A change of behaviour outranks any other."""
    errors = [fault.finding for fault in faults if fault.finding.severity == "error"]
    return min(errors, key=lambda f: (not f.is_of_behaviour, f.stage_index), default=None)

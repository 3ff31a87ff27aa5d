"""Everything known about one stage."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Literal

from workbench.graph.lineage import Lineage
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.results.finding import Finding
from workbench.results.loss import Loss

Status = Literal[
    "failed", "repaired", "inherits", "not run", "unchecked", "unchanged", "exact", "close", "lossy"
]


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


@dataclass
class StageRecord:
    index: int
    name: str
    program: Program
    lineage: Lineage = field(default_factory=Lineage)  # From the stage before.
    run: Run | None = None
    faults: tuple[Fault, ...] = ()  # Of this stage and all before it.
    stale: dict[str, str] = field(default_factory=dict)  # Node -> what its metadata gets wrong.
    notes: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()  # Why part of the stage could not be run or compared.
    coverage: tuple[str, ...] = ()  # How far probes and gradients went, up to this stage.
    changed: bool = True
    modified: bool = True  # As the pass reports it, for a manager that repeats its passes.
    exact: bool = True  # Its results equal the previous stage's bit for bit.
    applied: bool = True  # False if the pass gave no graph.
    usable: bool = True  # False if the next pass cannot be given this graph.
    confirmed: bool = False  # By a plain, whole run.
    min_snr: float | None = None  # If the pass is declared lossy.
    loss: Loss | None = None
    drift: float | None = None
    pass_seconds: float = 0.0
    check_seconds: float = 0.0


def lineage_between(records: Sequence[StageRecord], start: int, end: int) -> Lineage:
    if start > end:
        return lineage_between(records, end, start).reversed()
    steps = [record.lineage for record in records[start + 1 : end + 1] if record.changed]
    return reduce(Lineage.then, steps) if steps else Lineage.unchanged(records[start].program)


def status_of(record: StageRecord, faults: Sequence[Fault]) -> Status:
    """A stage's standing, given the faults known at the end of the pipeline."""
    errors = [fault for fault in record.faults if fault.finding.severity == "error"]
    own = [fault.finding for fault in faults if fault.finding.stage_index == record.index]
    if any(finding.severity == "error" for finding in own):
        return "failed"
    if any(fault.finding.stage_index == record.index for fault in errors):
        return "repaired"
    if record.run is None or not record.applied:
        return "not run"
    if any(fault.finding.kind != "pass_raised" for fault in errors):
        return "inherits"
    if record.unchecked:
        return "unchecked"
    if not record.changed:
        return "unchanged"
    return "exact" if record.exact else "close" if record.min_snr is None else "lossy"


def verdict_of(faults: Sequence[Fault]) -> Finding | None:
    """The earliest error. A change of behaviour outranks stale metadata."""
    errors = [fault.finding for fault in faults if fault.finding.severity == "error"]
    return min(errors, key=lambda f: (f.kind == "stale_meta", f.stage_index), default=None)

"""A lowering at one moment, as the views read it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.stage import StageRecord, verdict_of
from workbench.views import text
from workbench.views.diff import Diff


class Selection(NamedTuple):
    stage: str
    node: str | None


@dataclass(frozen=True)
class PassRow:
    name: str
    function: Any
    enabled: bool
    stage: int | None  # None if it has not run.


@dataclass(frozen=True)
class Snapshot:
    records: tuple[StageRecord, ...]
    diffs: tuple[Diff, ...]
    passes: tuple[PassRow, ...]
    device: str
    probe: Probe | None = None  # The input that the stages ran on, if not the example.

    def __post_init__(self) -> None:
        # A plain run of the last stage may amend its record, which `same_as` must notice.
        object.__setattr__(self, "_judged", [(r.faults, r.unchecked) for r in self.records])

    @property
    def pending(self) -> list[str]:
        return [row.name for row in self.passes if row.enabled and row.stage is None]

    @property
    def disabled(self) -> list[str]:
        return [row.name for row in self.passes if not row.enabled]

    @property
    def findings(self) -> list[Finding]:
        return text.ordered_findings(self.records)

    @property
    def verdict(self) -> Finding | None:
        return verdict_of(self.records[-1].faults)

    @property
    def opening(self) -> Selection:
        """Where the workbench opens: on the answer, or else on the last stage."""
        if verdict := self.verdict:
            return Selection(verdict.stage, verdict.node)
        return Selection(self.records[-1].name, None)

    def holds(self, selection: Selection) -> bool:
        record = next((r for r in self.records if r.name == selection.stage), None)
        if record is None or selection.node is None:
            return record is not None
        try:
            record.program.find(selection.node)
        except KeyError:
            return False
        return True

    def same_as(self, other: "Snapshot") -> bool:
        def marks(snapshot: Snapshot) -> tuple[Any, ...]:
            rows = [(row.name, id(row.function), row.enabled) for row in snapshot.passes]
            return [id(record) for record in snapshot.records], rows, vars(snapshot)["_judged"]

        return marks(self) == marks(other)

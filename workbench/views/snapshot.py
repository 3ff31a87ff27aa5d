"""A lowering at one moment, as the views read it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.engine.stage import JudgedStage
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.stage import Outcome, outcome_of, verdict_of
from workbench.views import text
from workbench.views.diff import Diff


class Selection(NamedTuple):
    """A stage, and perhaps one of its nodes."""

    stage: str
    node: str | None


@dataclass(frozen=True)
class PassRow:
    """One line of the pass list."""

    name: str
    function: Any
    enabled: bool
    stage: int | None  # None if it has not run.


@dataclass(frozen=True)
class Snapshot:
    """The stages and passes of a lowering at one moment."""

    records: tuple[JudgedStage, ...]
    diffs: tuple[Diff, ...]
    passes: tuple[PassRow, ...]
    device: str
    probe: Probe | None = None  # The input that the stages ran on, if not the example.

    @property
    def outcome(self) -> Outcome:
        return outcome_of([record.result for record in self.records], bool(self.pending))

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
            return [(r.step, id(r.run), r.result) for r in snapshot.records], rows

        return marks(self) == marks(other)

"""The checks beyond the example's forward run, and how their results join a stage's record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workbench.engine.pipeline import Pipeline
from workbench.errors import WorkbenchError
from workbench.investigate.gradients.tracking import GradientSearch
from workbench.investigate.probes.probe_run import NOT_ENTERED
from workbench.investigate.probes.probe_set import ProbeSearch
from workbench.results.finding import Finding
from workbench.results.stage import StageRecord

_WAITING = "probes and gradients were cut short; lowering.resume() goes on"
_COMPILED = "probes and gradients stop at the last graph, and do not run compiled code"
_NO_PROBE = "no other input could be tried"


@dataclass(frozen=True)
class DeepChecks:
    """What it knows of a stage depends on the stages before alone, so it outlasts an `undo`."""

    probes: ProbeSearch | None = None
    gradients: GradientSearch | None = None

    def expect(self, record: StageRecord) -> None:
        """Keep a new stage from counting as checked until `following` has seen it."""
        record.coverage = ()
        if self.probes or self.gradients:
            record.unchecked += (_WAITING,)

    def following(
        self, pipeline: Pipeline, begin: Callable[[str], None] = lambda _: None
    ) -> "DeepChecks":
        """Check the stages that are new, and enter the results in their records."""
        if not (self.probes or self.gradients):
            return self
        graphs = pipeline.graphs
        deep = DeepChecks(
            self.probes and self.probes.following(graphs, begin),
            self.gradients and self.gradients.following(graphs, begin),
        )
        for record in graphs.records:
            deep._enter(graphs, record)
        for record in pipeline.records[len(graphs.records) :]:
            _enter_compiled(record, graphs.records[-1])
        return deep

    def _enter(self, pipeline: Pipeline, record: StageRecord) -> None:
        index, probes, gradients = record.index, self.probes, self.gradients
        faults = [fault for fault in record.faults if not fault.finding.is_hidden]
        unchecked = [reason for reason in record.unchecked if reason != _WAITING]
        coverage = []
        if probes:
            faults += probes.faults(index, faults)
            coverage.append(probes.account(index))
            unchecked += [] if probes.ran(index) else [_NO_PROBE]
            idle = [reason for reason in unchecked if reason.endswith(NOT_ENTERED)]
            if idle and probes.entered(pipeline, index):
                unchecked.remove(idle[0])
        if gradients:
            faults += gradients.outcomes[index].faults
            unchecked += gradients.outcomes[index].unchecked
            coverage.append(gradients.account(index))
        record.faults, record.coverage = tuple(faults), tuple(coverage)
        record.unchecked = tuple(dict.fromkeys(unchecked))

    def still_shows(self, finding: Finding, pipeline: Pipeline) -> bool:
        """Whether its pass fails on its probe in another pipeline. No record is written to."""
        if finding.probe is None or self.probes is None:
            return False
        lane = self.probes.lane(finding.probe).following(pipeline.graphs, self.probes.trusts_table)
        found = (fault.finding for fault in lane.outcomes[-1].faults)
        return any(
            (f.stage, f.kind, f.severity) == (finding.stage, finding.kind, "error") for f in found
        )

    def showing(self, finding: Finding, pipeline: Pipeline) -> Pipeline:
        """The stages up to a finding's own, as they run on the input that shows it."""
        pipeline = pipeline.up_to(finding.stage_index)
        if finding.probe is None or self.probes is None:
            return pipeline
        return self.probes.lane(finding.probe).whole(pipeline)

    def searched(self, pipeline: Pipeline) -> ProbeSearch:
        if self.probes is None:
            raise WorkbenchError(
                "no other input was tried", "pass probe=True to `debug` or `trace`"
            )
        if not self.is_through(pipeline.records):
            raise WorkbenchError("the probes were cut short", "call lowering.resume()")
        return self.probes

    def is_through(self, records: Sequence[StageRecord]) -> bool:
        return not any(_WAITING in record.unchecked for record in records)


def _enter_compiled(record: StageRecord, given: StageRecord) -> None:
    own = [fault for fault in record.faults if not fault.finding.is_hidden]
    record.faults = (*own, *(fault for fault in given.faults if fault.finding.is_hidden))
    unchecked = [reason for reason in record.unchecked if reason not in (_WAITING, _COMPILED)]
    record.unchecked, record.coverage = (*unchecked, _COMPILED), given.coverage

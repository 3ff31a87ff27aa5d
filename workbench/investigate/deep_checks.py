"""A pipeline together with the checks that go beyond the example's forward run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from workbench.engine.pipeline import Pipeline
from workbench.engine.stage import JudgedStage
from workbench.errors import WorkbenchError
from workbench.investigate.gradients.tracking import GradientChecks
from workbench.investigate.probes.probe_set import ProbeSet
from workbench.recording.step import Step
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.results.stage import verdict_of

_WAITING = Reason("interrupted", "probes and gradients were cut short; lowering.resume() goes on")
_COMPILED = Reason(
    "opaque", "probes and gradients stop at the last graph, and do not run compiled code"
)
_NO_PROBE = Reason("probes", "no other input could be tried")


@dataclass(frozen=True, eq=False)
class CheckedPipeline:
    """A pipeline with its probes and gradients.

    What these say of a stage depends on the stages before it alone, so it outlasts an `undo`.
    """

    pipeline: Pipeline
    probes: ProbeSet | None = None
    gradients: GradientChecks | None = None
    _covered: tuple[Step, ...] = ()  # The steps that they have been through.

    def at(self, pipeline: Pipeline) -> "CheckedPipeline":
        """For another pipeline of this trace. New stages are unchecked until `completed`."""
        return replace(self, pipeline=pipeline)

    def completed(self, begin: Callable[[str], None] = lambda _: None) -> "CheckedPipeline":
        graphs = self.pipeline.graphs
        return CheckedPipeline(
            self.pipeline,
            self.probes and self.probes.following(graphs, begin),
            self.gradients and self.gradients.following(graphs, begin),
            tuple(self.pipeline.steps),
        )

    @property
    def is_complete(self) -> bool:
        return self._covered == tuple(self.pipeline.steps)

    @cached_property
    def stages(self) -> tuple[JudgedStage, ...]:
        """The pipeline's, with what probes and gradients have to add."""
        if not (self.probes or self.gradients):
            return self.pipeline.stages
        found: list[JudgedStage] = []
        for stage in self.pipeline.stages:
            if self._covered[stage.index : stage.index + 1] != (stage.step,):
                found.append(stage.doubted(_WAITING))
            elif stage.step.compiler:
                hidden = (fault for fault in found[-1].faults if fault.finding.is_hidden)
                stage = stage.but(
                    faults=(*stage.faults, *hidden), coverage=found[-1].result.coverage
                )
                found.append(stage.doubted(_COMPILED))
            else:
                found.append(self._extended(stage))
        return tuple(found)

    def _extended(self, stage: JudgedStage) -> JudgedStage:
        index, probes, gradients = stage.index, self.probes, self.gradients
        faults, unchecked, coverage = list(stage.faults), list(stage.result.unchecked), []
        if probes:
            faults += probes.faults(index, faults)
            coverage.append(probes.account(index))
            unchecked += probes.gaps(index) if probes.ran(index) else [_NO_PROBE]
            idle = [reason for reason in unchecked if reason.kind == "branch_not_taken"]
            if idle and probes.entered(self.pipeline, index):
                unchecked.remove(idle[0])
        if gradients:
            faults += gradients.results[index].faults
            unchecked += gradients.results[index].unchecked
            coverage.append(gradients.account(index))
        return stage.but(faults=tuple(faults), coverage=tuple(coverage), unchecked=()).doubted(
            *unchecked
        )

    @property
    def findings(self) -> list[Finding]:
        return [fault.finding for fault in self.stages[-1].faults]

    def choose(self, finding: Finding | None) -> Finding | None:
        """The given finding; by default the verdict, or failing that the first warning."""
        if finding is None:
            return verdict_of(self.stages[-1].faults) or next(iter(self.findings), None)
        if not isinstance(finding, Finding) or finding not in self.findings:
            raise WorkbenchError(
                "that is not a finding of this lowering as it is now",
                "take one of lowering.findings",
            )
        return self.findings[self.findings.index(finding)]

    def still_shows(self, finding: Finding) -> bool:
        """Whether a finding's pass fails on its probe. One probe is quicker than all."""
        if finding.probe is None or self.probes is None:
            return False
        run = self.probes.run_of(finding.probe).following(
            self.pipeline.graphs, self.probes.trusts_table
        )
        found = (fault.finding for fault in run.results[-1].faults)
        return any(
            (f.stage, f.kind, f.severity) == (finding.stage, finding.kind, "error") for f in found
        )

    def showing(self, finding: Finding) -> Pipeline:
        """The stages up to a finding's own, on the input and the device that show it."""
        pipeline = self.pipeline.up_to(finding.stage_index)
        if finding.probe is not None and self.probes is not None:
            pipeline = self.probes.run_of(finding.probe).whole(pipeline)
        if finding.kind == "gradient" and self.gradients and self.gradients.shows_at_home(finding):
            return pipeline.at_home()
        return pipeline.where_it_shows(finding)

    def tried_probes(self) -> ProbeSet:
        if self.probes is None:
            raise WorkbenchError(
                "no other input was tried", "pass probe=True to `debug` or `trace`"
            )
        if not self.is_complete:
            raise WorkbenchError("the probes were cut short", "call lowering.resume()")
        return self.probes

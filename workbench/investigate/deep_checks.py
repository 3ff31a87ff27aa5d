"""A pipeline together with the checks that go beyond the example's forward run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from workbench.engine.pipeline import Named, Pipeline
from workbench.engine.stage import JudgedStage
from workbench.errors import WorkbenchError
from workbench.execution.ranks.peers import has_fake_group
from workbench.graph.collectives import communicates
from workbench.investigate.gradients.tracking import GradientChecks
from workbench.investigate.probes.probe_run import ProbeRun
from workbench.investigate.probes.probe_set import ProbeSet
from workbench.investigate.sequences.call_run import CallRun
from workbench.investigate.sequences.call_sequence import CallSequence, first_seen
from workbench.recording.decompose import Decomposition
from workbench.recording.step import Step
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.reasons import Reason
from workbench.results.stage import verdict_of

_WAITING = Reason("interrupted", "some checks were cut short; lowering.resume() goes on")
_COMPILED = Reason(
    "opaque", "probes and gradients stop at the last graph, and do not run compiled code"
)
_NO_PROBE = Reason("probes", "no other input could be tried")


@dataclass(frozen=True, eq=False)
class CheckedPipeline:
    """A pipeline with its probes, gradients and sequence of calls.

    What these say of a stage depends on the stages before it alone, so it outlasts an `undo`.
    """

    pipeline: Pipeline
    probes: ProbeSet | None = None
    gradients: GradientChecks | None = None
    _covered: tuple[Step, ...] = ()  # The steps that they have been through.
    calls: CallSequence | None = None
    others: tuple["CheckedPipeline", ...] = ()  # The graphs of the calls that this one cannot take.

    def at(self, pipeline: Pipeline) -> "CheckedPipeline":
        """For another pipeline of this trace. New stages are unchecked until `completed`."""
        return replace(self, pipeline=pipeline)

    def completed(self, begin: Callable[[str], None] = lambda _: None) -> "CheckedPipeline":
        """With every check brought up to date. Of several graphs, it shows the verdict's."""
        graphs = self.pipeline.graphs
        done = CheckedPipeline(
            self.pipeline,
            self.probes and self.probes.following(graphs, begin),
            self.gradients and self.gradients.following(graphs, begin),
            tuple(self.pipeline.steps),
        )
        if self.calls is None:
            return done
        others = (o.at(_with_passes_of(self.pipeline, o.pipeline, begin)) for o in self.others)
        every = {each._trace: each for each in (done, *(o.completed(begin) for o in others))}
        calls = self.calls.following({trace: c.pipeline for trace, c in every.items()}, begin)
        seen = first_seen(calls.witnesses({t: c.stages[-1].result for t, c in every.items()}))
        verdict = verdict_of([fault for fault, _ in seen])
        shown = every.pop(next((by.trace for f, by in seen if f.finding is verdict), done._trace))
        return replace(shown, calls=calls, others=tuple(every.values()))

    @property
    def _trace(self) -> Step:
        return self.pipeline.steps[0]

    @property
    def is_complete(self) -> bool:
        return self._covered == tuple(self.pipeline.steps)

    @cached_property
    def stages(self) -> tuple[JudgedStage, ...]:
        """The pipeline's, with what probes, gradients and calls have to add."""
        if self.calls is None:
            return self._own_stages
        found = []
        for stage in self._own_stages:
            if self._covered[stage.index : stage.index + 1] == (stage.step,):
                examples = {o._trace: o.stages[stage.index].result for o in self.others}
                result = self.calls.merged({self._trace: stage.result} | examples, self._trace)
                found.append(replace(stage, result=result))
            else:
                found.append(stage.doubted(_WAITING))
        return tuple(found)

    @property
    def _own_stages(self) -> tuple[JudgedStage, ...]:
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
        of_gradients = gradients.results[index].faults if gradients else ()
        if probes:
            hidden = probes.faults(index, faults)
            known = {fault.finding.stage_index for fault in of_gradients}
            faults += [
                f
                for f in hidden
                if f.finding.kind != "gradient" or f.finding.stage_index not in known
            ]
            coverage.append(probes.account(index))
            unchecked += probes.gaps(index) if probes.ran(index) else [_NO_PROBE]
            idle = [reason for reason in unchecked if reason.kind == "branch_not_taken"]
            if idle and probes.entered(self.pipeline, index):
                unchecked.remove(idle[0])
        if gradients:
            faults += of_gradients
            unchecked += gradients.results[index].unchecked
            coverage.append(gradients.account(index, on_probes=probes is not None))
        return stage.but(faults=tuple(faults), coverage=tuple(coverage), unchecked=()).doubted(
            *unchecked
        )

    @property
    def findings(self) -> list[Finding]:
        return [fault.finding for fault in self.stages[-1].faults]

    def choose(self, finding: Finding | None) -> Finding | None:
        """The given finding; by default the verdict, or failing that the first warning."""
        if finding is None:
            finding = verdict_of(self.stages[-1].faults) or next(iter(self.findings), None)
        elif not isinstance(finding, Finding) or finding not in self.findings:
            raise WorkbenchError(
                "that is not a finding of this lowering as it is now",
                "take one of lowering.findings",
            )
        if finding is None:
            return None
        if any(communicates(step.program) for step in self.pipeline.steps) and not has_fake_group():
            raise WorkbenchError(
                "fixes and reduction try graphs on one rank, where collectives cannot run",
                "debug the part of the model between two collectives by itself",
            )
        call = self.calls.run_of(finding.probe) if self.calls and finding.probe else None
        if call and call.call.trace is not self._trace:
            raise WorkbenchError(
                f"that finding lies in the graph of {call.call.probe.description}",
                "ask lowering.on(finding.probe), which has that graph",
            )
        return self.findings[self.findings.index(finding)]

    def still_shows(self, finding: Finding) -> bool:
        """Whether a finding's pass fails on its probe. One probe is quicker than all."""
        if finding.probe is None or finding.probe.family == "call" or self.probes is None:
            return False
        run = self.probes.run_of(finding.probe).following(
            self.pipeline.graphs, self.probes.trusts_table
        )
        found = (fault.finding for fault in run.faults(-1))
        return any(
            (f.stage, f.kind, f.severity) == (finding.stage, finding.kind, "error") for f in found
        )

    def showing(self, finding: Finding) -> Pipeline:
        """The stages up to a finding's own, on the input and the device that show it."""
        pipeline = self.pipeline.up_to(finding.stage_index)
        if finding.probe is not None:
            pipeline = self._run_of(finding.probe).whole(pipeline)
        if finding.kind == "gradient" and self.gradients and self.gradients.shows_at_home(finding):
            return pipeline.at_home()
        return pipeline.where_it_shows(finding)

    def on(self, probe: Probe) -> "CheckedPipeline":
        """The stages as they run on a probe, or on one call of the sequence."""
        run, every = self._run_of(probe), (self, *self.others)
        if isinstance(run, CallRun):
            graph = next(each for each in every if each._trace is run.call.trace)
            return CheckedPipeline(run.whole(graph.pipeline.graphs))
        gradients = run.gradients and GradientChecks()
        return CheckedPipeline(run.whole(self.pipeline.graphs), gradients=gradients).completed()

    def _run_of(self, probe: Probe) -> ProbeRun | CallRun:
        if getattr(probe, "family", None) != "call":
            return self.tried_probes().run_of(probe)
        if run := self.tried_calls().run_of(probe):
            return run
        raise WorkbenchError("that call belongs to another lowering", "see lowering.calls")

    def tried_calls(self) -> CallSequence:
        if self.calls is None:
            raise WorkbenchError("no sequence of calls was given", "pass calls=[...] to `debug`")
        if not self.is_complete:
            raise WorkbenchError("the calls were cut short", "call lowering.resume()")
        return self.calls

    def tried_probes(self) -> ProbeSet:
        if self.probes is None:
            raise WorkbenchError(
                "no other input was tried", "pass probe=True to `debug` or `trace`"
            )
        if not self.is_complete:
            raise WorkbenchError("the probes were cut short", "call lowering.resume()")
        return self.probes


def _with_passes_of(shown: Pipeline, other: Pipeline, begin: Callable[[str], None]) -> Pipeline:
    """Another traced graph of the same model, put through the same passes."""

    def is_same(a: Named, b: Named) -> bool:
        both_decompose = isinstance(a[1], Decomposition) and isinstance(b[1], Decomposition)
        return a[0] == b[0] and (a[1] is b[1] or both_decompose)

    shared = [*map(is_same, shown.named, other.named), False].index(False)
    pipeline = other.up_to(shared) if shared < len(other.named) else other
    for name, source in shown.named[shared:]:
        begin(f"{name}, on another graph")
        pipeline = pipeline.then(source, name)
    return pipeline.confirmed()

"""A pipeline together with the checks that go beyond the example's forward run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from workbench.engine.merge import grouped
from workbench.engine.pipeline import Named, Pipeline
from workbench.engine.stage import JudgedStage
from workbench.engine.whole_call import with_whole_call
from workbench.errors import WorkbenchError
from workbench.execution.peers import has_fake_group
from workbench.graph.collectives import communicates
from workbench.investigate.scenarios.calls.call_run import CallRun
from workbench.investigate.scenarios.calls.call_sequence import CallSequence
from workbench.investigate.scenarios.probes.probe_run import ProbeRun
from workbench.investigate.scenarios.probes.probe_set import ProbeSet
from workbench.recording.passes.decompose import Decomposition
from workbench.recording.step import Step
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.reasons import Reason
from workbench.results.record import was_compared
from workbench.results.stage import StageResult, verdict_of

_WAITING = Reason("interrupted", "some checks were cut short; lowering.resume() goes on")


@dataclass(frozen=True, eq=False)
class CheckedPipeline:
    """A pipeline with its probes and sequence of calls.

    What these say of a stage depends on the stages before it alone, so it outlasts an `undo`.
    """

    pipeline: Pipeline
    probes: ProbeSet | None = None
    _covered: tuple[Step, ...] = ()  # The steps that they have been through.
    calls: CallSequence | None = None
    others: tuple["CheckedPipeline", ...] = ()  # The graphs of the calls that this one cannot take.
    whole_call: StageResult | None = None  # That of a compiled function which ran this graph.
    unreached: tuple[Reason, ...] = ()  # Why a watched compiler's work was not all checked.

    def at(self, pipeline: Pipeline) -> "CheckedPipeline":
        """For another pipeline of this trace. New stages are unchecked until `completed`."""
        return replace(self, pipeline=pipeline)

    def completed(self, begin: Callable[[str], None] = lambda _: None) -> "CheckedPipeline":
        """With every check brought up to date. Of several graphs, it shows the verdict's."""
        probes = self.probes and self.probes.following(self.pipeline, begin)
        steps = tuple(self.pipeline.steps)
        done = replace(self, probes=probes, _covered=steps, calls=None, others=())
        if self.calls is None:
            return done
        others = (o.at(_with_passes_of(self.pipeline, o.pipeline, begin)) for o in self.others)
        every = {each._trace: each for each in (done, *(o.completed(begin) for o in others))}
        calls = self.calls.following({trace: c.pipeline for trace, c in every.items()}, begin)
        groups = grouped(calls.seen({t: c.stages[-1].result for t, c in every.items()}))
        verdict = verdict_of([group[0].fault for group in groups])
        graph_of: dict[int, Any] = {id(g[0].fault.finding): g[0].seen.graph for g in groups}
        shown = every.pop(graph_of.get(id(verdict), done._trace))
        return replace(shown, calls=calls, others=tuple(every.values()))

    @property
    def _trace(self) -> Step:
        return self.pipeline.steps[0]

    @property
    def is_complete(self) -> bool:
        return self._covered == tuple(self.pipeline.steps)

    @cached_property
    def stages(self) -> tuple[JudgedStage, ...]:
        """The pipeline's, with what probes and calls have to add."""
        if self.calls is None:
            return self._own_stages
        found = []
        for stage in self._own_stages:
            if self._covered[stage.index : stage.index + 1] == (stage.step,):
                examples = {o._trace: o.stages[stage.index].result for o in self.others}
                result = self.calls.merged({self._trace: stage.result} | examples, self._trace)
                found.append(replace(stage, result=result))
            else:
                found.append(stage.with_gaps(_WAITING))
        return tuple(found)

    @property
    def _own_stages(self) -> tuple[JudgedStage, ...]:
        stages = self.pipeline.stages
        if self.whole_call:
            stages = with_whole_call(stages, self.whole_call)
        stages = (*stages[:-1], stages[-1].with_gaps(*self.unreached)) if self.unreached else stages
        return tuple(map(self._extended, stages))

    def _extended(self, stage: JudgedStage) -> JudgedStage:
        if self.pipeline.scenario.gradients:
            stage = stage.but(coverage=(self._account_of_gradients(stage.index),))
        if self.probes is None:
            return stage
        if self._covered[stage.index : stage.index + 1] != (stage.step,):
            return stage.with_gaps(_WAITING)
        return replace(stage, result=self.probes.merged(stage.result, stage.step))

    def _account_of_gradients(self, index: int) -> str:
        stages = self.pipeline.stages[1 : index + 1]
        done = sum(was_compared(stage.result.compared, "gradients") for stage in stages)
        others = [word for word, given in (("probes", self.probes), ("calls", self.calls)) if given]
        where = (
            f"on the example and the {' and '.join(others)}" if others else "on the example only"
        )
        return f"gradients were compared for {done} of {index} pass{'es' * (index != 1)}, {where}"

    @property
    def findings(self) -> list[Finding]:
        return [fault.finding for fault in self.stages[-1].faults]

    def choose(self, finding: Finding | None) -> Finding | None:
        """The given finding; by default the verdict, or failing that the first warning."""
        if finding is None:
            warnings = (each for each in self.findings if not each.is_models_own)
            finding = verdict_of(self.stages[-1].faults) or next(warnings, None)
        elif not isinstance(finding, Finding) or finding not in self.findings:
            raise WorkbenchError(
                "that is not a finding of this lowering as it is now",
                "take one of lowering.findings",
            )
        if finding is None:
            return None
        if finding.is_models_own:
            raise WorkbenchError(
                "the model itself has that NaN or infinity, so there is no pass to fix or reduce",
                "lower its float32 form with wb.passes.to_dtype, whose fixes() say what to keep",
            )
        if any(communicates(step.program) for step in self.pipeline.steps) and not has_fake_group():
            raise WorkbenchError(
                "fixes and reduction try graphs on one rank, where collectives cannot run",
                "debug the part of the model between two collectives by itself",
            )
        call = self.calls.run_of(finding.probe) if self.calls and finding.probe else None
        if call and call.trace is not self._trace:
            raise WorkbenchError(
                f"that finding lies in the graph of {call.probe.description}",
                "ask lowering.on(finding.probe), which has that graph",
            )
        return self.findings[self.findings.index(finding)]

    def still_shows(self, finding: Finding) -> bool:
        """Whether a finding's pass fails on its probe. One probe is quicker than all."""
        if finding.probe is None or finding.probe.family == "call" or self.probes is None:
            return False
        last = self.probes.run_of(finding.probe).following(self.pipeline.graphs).followed[-1]
        found = (fault.finding for fault in last.result.faults if not last.refusal)
        return any(
            (f.stage, f.kind, f.severity) == (finding.stage, finding.kind, "error") for f in found
        )

    def showing(self, finding: Finding) -> Pipeline:
        """The stages up to a finding's own, on the input and the device that show it."""
        pipeline = self.pipeline.up_to(finding.stage_index)
        if finding.probe is not None:
            pipeline = self._run_of(finding.probe).whole(pipeline)
        return pipeline.where_it_shows(finding)

    def on(self, probe: Probe) -> "CheckedPipeline":
        """The stages as they run on a probe, or on one call of the sequence."""
        run, every = self._run_of(probe), (self, *self.others)
        if isinstance(run, CallRun):
            graph = next(each for each in every if each._trace is run.trace)
            return CheckedPipeline(run.whole(graph.pipeline))
        return CheckedPipeline(run.whole(run.reach(self.pipeline))).completed()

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

"""Reading what the stages gave on each input: the example, the probes and the calls."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, cast

from workbench.engine.follower import Followed
from workbench.engine.judge import Judge
from workbench.engine.pipeline import Pipeline
from workbench.engine.stage import JudgedStage
from workbench.execution.cache import RunCache
from workbench.execution.runner import Runner
from workbench.execution.scenario import StatefulInputs
from workbench.files import codec, records, schema
from workbench.files.lazy_runs import LazyRuns, SavedRun
from workbench.files.values import ValueReader
from workbench.graph.inputs import Inputs
from workbench.graph.run import Result, Run, Slot
from workbench.investigate.scenarios.calls.call_run import CallRun
from workbench.investigate.scenarios.calls.call_sequence import CallSequence
from workbench.investigate.scenarios.probes.admission import Admitted
from workbench.investigate.scenarios.probes.probe_run import ProbeRun, runner_for
from workbench.investigate.scenarios.probes.probe_set import ProbeSet
from workbench.lineage.lineage import Lineage
from workbench.recording.passes.apply import PassCaller
from workbench.recording.step import (
    Eager,
    Step,
)
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.stage import Fault, StageResult
from workbench.tensors.comparison import Tolerance


class ScenarioReader:
    """The probes and findings of one file, and the results that refer to them."""

    def __init__(
        self,
        file: schema.File,
        values: ValueReader,
        budget: int | None,
        retold: Callable[[Finding], Finding],
    ) -> None:
        self._values, self._budget = values, budget
        self._probes = list(map(self._probe, file.probes))
        self.findings = [retold(records.read_finding(each, self._probes)) for each in file.findings]

    def judged(self, index: int, step: Step, lineage: Lineage, check: schema.Check) -> JudgedStage:
        result = self.result(index, step.name, check)
        return require_placed(JudgedStage(step, result, lineage, confirmed=check.confirmed))

    def result(self, index: int, name: str, check: schema.Check) -> StageResult:
        return StageResult(
            index=index,
            name=name,
            faults=self._faults(check.faults),
            stale=check.stale,
            notes=check.notes,
            unchecked=records.read_gaps(check.gaps),
            ran=check.ran,
            changed=check.changed,
            compared=tuple(map(records.read_compared, check.compared)),
            runs_backward=check.runs_backward,
            is_lossy=check.lossy,
            loss=records.read_noise(check.noise) if check.noise else None,
            drift=check.drift,
            pass_seconds=check.pass_seconds,
            check_seconds=check.check_seconds,
        )

    def pipeline(
        self,
        saved: schema.Scenario,
        stages: Sequence[JudgedStage],
        sources: Sequence[Any],
        runner: Runner,
        tolerance: Tolerance | None,
    ) -> Pipeline:
        """The stages, each with a run that is computed when its values are first read."""
        checks = saved.checks[: len(stages)]
        for stage, check in zip(stages, checks, strict=True):
            if check.start:
                runner.starts[stage.program] = cast(StatefulInputs, self.inputs(check.start))
            if check.received is not None:
                runner.scenario.received[stage.program] = self._values.read(check.received)
        eager = self._eager(saved.eager)
        baseline = eager.run if saved.baseline is None else self._results(saved.baseline)
        if baseline is None or checks[0].run is None:
            raise ValueError("its first stage has no results")
        judge = Judge(runner, eager, baseline, tolerance, RunCache(runner.device, self._budget))
        runs = list(map(self._run, saved.runs))
        waiting = [None if check.run is None else runs[check.run] for check in checks]
        judged = LazyRuns(stages, waiting, judge).stages
        return Pipeline(judge, PassCaller(runner.scenario), judged, tuple(sources))

    def _follower(
        self, saved: schema.Scenario, example: Pipeline, runner: Runner
    ) -> Pipeline | None:
        """The example's steps on a probe or a call, as far as that counted."""
        checks = takewhile(lambda check: check.refusal is None, saved.checks)
        stages = [
            self.judged(stage.index, stage.step, stage.lineage, check)
            for stage, check in zip(example.stages, checks, strict=False)
        ]
        if not stages:
            return None
        sources = example.sources[: len(stages) - 1]
        return self.pipeline(saved, stages, sources, runner, example.judge.tolerance)

    def _run(self, saved: schema.Run) -> SavedRun:
        compiled = None if saved.results is None else self._results(saved.results)
        return SavedRun(self._values.read_named(saved.forms), saved.crashes, compiled)

    def _eager(self, saved: schema.Eager) -> Eager:
        run = None if saved.results is None else self._results(saved.results, saved.structure)
        return Eager(run, saved.notes, records.read_gaps(saved.gaps))

    def _results(self, saved: Iterable[schema.Result], structure: str | None = None) -> Run:
        read = self._values.read
        results = {
            Slot(*r.slot): Result(r.label, read(r.value), r.node, read(r.initial), r.written)
            for r in saved
        }
        return Run({}, results, structure=structure)

    def inputs(self, saved: schema.Inputs) -> Inputs:
        values = tuple(map(self._values.read, saved.values))
        if saved.state is None:
            return Inputs(values, saved.names)
        return StatefulInputs(values, saved.names, self._values.read_named(saved.state))

    def _probe(self, saved: schema.Probe) -> Probe:
        return codec.converted(
            saved,
            Probe,
            args=tuple(map(self._values.read, saved.args)),
            kwargs=self._values.read_named(saved.kwargs),
            values=tuple(map(self._values.read, saved.values)),
        )

    def probe_set(self, saved: schema.Probes, example: Pipeline) -> ProbeSet:
        runs = tuple(
            self._probe_run(each, example, saved.default_decompositions) for each in saved.tried
        )
        admitted = Admitted(
            eager={run.probe: run.eager.run for run in runs if run.eager.run},
            refused={self._probes[row]: why for row, why in saved.refused},
            untried=saved.untried,
            unreached=list(saved.unreached),
        )
        return ProbeSet(admitted, runs)

    def _probe_run(self, saved: schema.Scenario, example: Pipeline, trusts_table: bool) -> ProbeRun:
        probe, eager = self._probes[cast(int, saved.probe)], self._eager(saved.eager)
        records.require(eager.run is not None, "a probe has no results")
        judged = self._follower(saved, example, runner_for(probe, example.judge.runner))
        return ProbeRun(
            probe, eager, self._followed(saved, example), judged, trusts_table=trusts_table
        )

    def _followed(self, saved: schema.Scenario, example: Pipeline) -> tuple[Followed, ...]:
        return tuple(
            Followed(
                step=stage.step,
                result=self.result(stage.index, stage.name, check),
                remarks=check.remarks,
                refusal=check.refusal,
                carried={Slot(*slot): self._values.read(value) for slot, value in check.carried},
                added=self._values.read_named(check.added),
            )
            for stage, check in zip(example.stages, saved.checks, strict=False)
        )

    def calls(self, saved: schema.Calls, traces: Sequence[Pipeline]) -> CallSequence:
        runs: list[CallRun] = []
        for call in saved.made:
            runs.append(self._call_run(call, traces[call.trace], runs))
        runs[-1:] = [replace(run, is_last=True) for run in runs[-1:]]
        given = None if saved.given is None else traces[saved.given].steps[0]
        return CallSequence(tuple(runs), given, records.read_gaps(saved.gaps))

    def _call_run(self, saved: schema.Call, example: Pipeline, earlier: list[CallRun]) -> CallRun:
        scenario, trace = saved.scenario, example.steps[0]
        inputs = cast(StatefulInputs, self.inputs(scenario.inputs[0]))
        calls = (*(run.inputs for run in earlier if run.trace is trace), inputs)
        runner = example.judge.runner.but(calls=calls, is_example=False)
        return CallRun(  # What the trace gets wrong on this call is among the stages' faults.
            probe=self._probes[cast(int, scenario.probe)],
            eager=self._eager(scenario.eager),
            followed=self._followed(scenario, example),
            judged=self._follower(scenario, example, runner),
            trace=trace,
            inputs=inputs,
            sources={Slot(*slot): (number, Slot(*old)) for slot, number, old in saved.sources},
        )

    def _faults(self, saved: Iterable[schema.Fault]) -> tuple[Fault, ...]:
        return tuple(
            Fault(self.findings[f.finding], frozenset(f.nodes), f.repaired_at) for f in saved
        )


def require_placed(stage: JudgedStage) -> JudgedStage:
    placed = all(0 <= fault.finding.stage_index <= stage.index for fault in stage.faults)
    records.require(placed, "a finding names a stage that is not there")
    return stage

"""Writing what the stages gave on each input: the example, the probes and the calls."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from workbench.engine.follower import Follower
from workbench.engine.pipeline import Pipeline
from workbench.engine.stage import JudgedStage
from workbench.execution.scenario import StatefulInputs
from workbench.files import codec, records, schema
from workbench.files.values import ValueWriter
from workbench.graph.inputs import Inputs
from workbench.graph.run import Run
from workbench.investigate.scenarios.calls.call_sequence import CallSequence
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.investigate.scenarios.probes.probe_set import ProbeSet
from workbench.recording.step import (
    Eager,
    Step,
    same_start,
)
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.stage import Fault, StageResult
from workbench.tensors.values import is_plain, leaves, map_tensors


class ScenarioWriter:
    """The tables of probes and findings of a file, and the results that refer to them."""

    def __init__(self, values: ValueWriter) -> None:
        self._values = values
        self._probes: dict[int, tuple[int, schema.Probe, Probe]] = {}  # Equal ones may differ.
        self._findings: dict[schema.Finding, int] = {}
        self._empty = functools.cache(functools.partial(torch.empty_strided, device="meta"))

    @property
    def probes(self) -> tuple[schema.Probe, ...]:
        return tuple(record for _, record, _ in self._probes.values())

    @property
    def findings(self) -> tuple[schema.Finding, ...]:
        return tuple(self._findings)

    def scenario(self, pipeline: Pipeline | None, count: int, eager: Eager) -> schema.Scenario:
        """The first `count` stages on one input. `pipeline` is None if it has met no stage."""
        record = schema.Eager(
            results=self._results(eager.run) if eager.run else None,
            structure=eager.run.structure if eager.run else None,
            notes=eager.notes,
            gaps=records.write_gaps(eager.unchecked),
        )
        if pipeline is None:
            return schema.Scenario(eager=record)
        runs: dict[int, tuple[int, schema.Run]] = {}  # Stages that change nothing share one.
        checks, baseline = [], pipeline.judge.baseline
        for stage in pipeline.stages[:count]:
            if stage.run is not None and id(stage.run) not in runs:
                runs[id(stage.run)] = len(runs), self._run(stage.run, stage.is_compiled)
            row = None if stage.run is None else runs[id(stage.run)][0]
            checks.append(self._check(stage, pipeline, row))
        return schema.Scenario(
            eager=record,
            baseline=None if baseline is eager.run else self._results(baseline),
            checks=tuple(checks),
            runs=tuple(run for _, run in runs.values()),
        )

    def _check(self, stage: JudgedStage, pipeline: Pipeline, run: int | None) -> schema.Check:
        start = pipeline.judge.runner.starts.get(stage.program)
        return replace(
            self.result(stage.result),
            confirmed=stage.confirmed,
            run=run,
            start=self.inputs(start) if start else None,
            received=self._values.data(pipeline.scenario.received.get(stage.program)),
        )

    def result(self, result: StageResult) -> schema.Check:
        return schema.Check(
            faults=self._faults(result.faults),
            gaps=records.write_gaps(result.unchecked),
            compared=tuple(
                (r.slot, r.aspect, r.against, r.result, r.scenario) for r in result.compared
            ),
            ran=result.ran,
            changed=result.changed,
            lossy=result.is_lossy,
            runs_backward=result.runs_backward,
            notes=result.notes,
            stale=dict(result.stale),
            noise=records.write_noise(result.loss) if result.loss else None,
            drift=result.drift,
            pass_seconds=result.pass_seconds,
            check_seconds=result.check_seconds,
        )

    def _run(self, run: Run, is_compiled: bool) -> schema.Run:
        def form(tensor: Tensor) -> Tensor:
            return self._empty(tensor.shape, tensor.stride(), dtype=tensor.dtype)

        values = run.outline if run.is_evicted else {n: s.value for n, s in run.steps.items()}
        return schema.Run(
            forms={
                name: self._values.write(map_tensors(form, value))
                for name, value in values.items()
                if _has_form(value)
            },
            crashes=tuple(run.crashes),
            results=self._results(run) if is_compiled else None,
        )

    def _results(self, run: Run) -> tuple[schema.Result, ...]:
        return tuple(
            schema.Result(
                slot=records.write_slot(slot),
                label=result.label,
                value=self._values.data(result.value),
                node=result.node,
                initial=self._values.data(result.initial),
                written=result.written,
            )
            for slot, result in run.results.items()
        )

    def inputs(self, inputs: Inputs) -> schema.Inputs:
        return schema.Inputs(
            values=self._values.inputs(inputs.values),
            names=inputs.names,
            state=self._named(inputs.state) if isinstance(inputs, StatefulInputs) else None,
        )

    def _named(self, values: Mapping[str, Any]) -> dict[str, schema.Value]:
        return {name: self._values.data(value) for name, value in values.items()}

    def _probe(self, probe: Probe) -> int:
        if id(probe) not in self._probes:
            record = codec.converted(
                probe,
                schema.Probe,
                args=self._values.inputs(probe.args),
                kwargs=self._named(probe.kwargs),
                values=self._values.inputs(probe.values),
            )
            self._probes[id(probe)] = len(self._probes), record, probe
        return self._probes[id(probe)][0]

    def probe_set(self, probes: ProbeSet, steps: Sequence[Step]) -> schema.Probes:
        admitted = probes.admitted
        return schema.Probes(
            tried=tuple(self._follower(run, steps) for run in probes.runs),
            refused=tuple((self._probe(probe), why) for probe, why in admitted.refused.items()),
            untried=admitted.untried,
            unreached=tuple(admitted.unreached),
            default_decompositions=all(run.trusts_table for run in probes.runs),
        )

    def _follower(self, run: Follower, steps: Sequence[Step]) -> schema.Scenario:
        followed = run.followed[: same_start((each.step for each in run.followed), steps)]
        refused = [schema.Check(refusal=each.refusal) for each in followed if each.refusal]
        scenario = self.scenario(run.judged, len(followed) - len(refused), run.eager)
        counted = (
            replace(
                self.result(each.result),
                confirmed=check.confirmed,
                run=check.run,
                start=check.start,
                received=check.received,
                remarks=each.remarks,
                carried=tuple(
                    (records.write_slot(s), self._values.data(v)) for s, v in each.carried.items()
                ),
                added=self._named(each.added),
            )
            for check, each in zip(scenario.checks, followed, strict=False)
        )
        return replace(scenario, probe=self._probe(run.probe), checks=(*counted, *refused))

    def calls(self, calls: CallSequence, traces: Sequence[CheckedPipeline]) -> schema.Calls:
        rows = {each.pipeline.steps[0]: row for row, each in enumerate(traces)}
        made = []
        for run in calls.runs:
            row = rows[run.trace]
            sources, scenario = run.sources.items(), self._follower(run, traces[row].pipeline.steps)
            made.append(
                schema.Call(
                    trace=row,
                    scenario=replace(scenario, inputs=(self.inputs(run.inputs),)),
                    sources=tuple(
                        (records.write_slot(slot), call, records.write_slot(old))
                        for slot, (call, old) in sources
                    ),
                )
            )
        given = None if calls.given is None else rows[calls.given]
        return schema.Calls(made=tuple(made), given=given, gaps=records.write_gaps(calls.unchecked))

    def _faults(self, faults: Iterable[Fault]) -> tuple[schema.Fault, ...]:
        return tuple(
            schema.Fault(
                finding=self.finding(fault.finding),
                nodes=tuple(sorted(fault.nodes)),
                repaired_at=fault.repaired_at,
            )
            for fault in faults
        )

    def finding(self, finding: Finding) -> int:
        probe = self._probe(finding.probe) if finding.probe else None
        return self._findings.setdefault(records.write_finding(finding, probe), len(self._findings))


def _has_form(value: Any) -> bool:
    """Whether a value is only plain tensors. A number may be data, as that of `item` is."""
    return all(
        leaf is None or (isinstance(leaf, Tensor) and is_plain(leaf)) for leaf in leaves(value)
    )

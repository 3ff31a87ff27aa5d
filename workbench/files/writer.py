"""From the engine's objects to the records of a file. `reader.py` goes back."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from workbench.engine.pipeline import Pipeline
from workbench.engine.plan import Entry
from workbench.engine.stage import JudgedStage
from workbench.execution.conditions import working_conditions
from workbench.execution.randomness import RandomState
from workbench.files import codec, container, privacy, records, schema
from workbench.files.exported import write_exported
from workbench.files.graphs import GraphWriter
from workbench.files.parts import FileParts, LoweringParts
from workbench.files.scenario_writer import ScenarioWriter
from workbench.files.tensors import TensorWriter
from workbench.files.values import ValueWriter, switches
from workbench.graph.program import Program
from workbench.investigate.repro.report import versions
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.recording.step import (
    FailedStep,
    PassStep,
    invocation_of,
    same_start,
)
from workbench.views.model.listing import code_of

_LIFTED_AGAIN = ("ATEN", "TRAINING")  # A program in these dialects is made anew from its module.


def write(parts: FileParts, target: Path, weights: bool) -> Path:
    with working_conditions():
        container.write(target, _Writer(bool(weights)).contents(parts))
    return target


class _Writer:
    """The tables of a file that is being written."""

    def __init__(self, weights: bool) -> None:
        self._values = ValueWriter(TensorWriter(weights))
        self._modules = GraphWriter(self._values)
        self._graphs: dict[Program, tuple[int, schema.Graph]] = {}
        self._places: dict[schema.Place, int] = {}
        self._scenarios = ScenarioWriter(self._values)

    def contents(self, parts: FileParts) -> container.Contents:
        devices = (lowering.checked.pipeline.scenario.device for lowering in parts.lowerings)
        lowerings = tuple(map(self._lowering, parts.lowerings))
        file = schema.File(
            kind=parts.kind,
            lowerings=lowerings,
            notes=parts.notes,
            gaps=records.write_gaps(parts.unchecked),
            calls=parts.calls,
            breaks=tuple(codec.converted(b, schema.GraphBreak) for b in parts.frames.breaks),
            recompiles=tuple(codec.converted(r, schema.Recompile) for r in parts.frames.recompiles),
            listings=tuple(codec.converted(f, schema.Listing) for f in parts.frames.listings),
            environment=versions(next(devices, torch.device("cpu"))),
            graphs=tuple(graph for _, graph in self._graphs.values()),
            places=tuple(self._places),
            findings=self._scenarios.findings,
            probes=self._scenarios.probes,
        )
        values, modules = self._values, self._modules
        filters = privacy.for_sharing(None if values.with_data else values.withheld)
        data = codec.encode(file, schema.File, filters) | values.tensors.tables()
        data |= {"modules": modules.modules, "shared": modules.shared}
        return container.Contents(data, values.tensors.blobs)

    def _lowering(self, parts: LoweringParts) -> schema.Lowering:
        checked, plan = parts.checked, parts.plan
        steps, faults = checked.pipeline.steps, checked.stages[-1].faults
        covered = same_start(checked._covered, steps)
        # After an interrupt, the other graphs may have been through passes that have gone since.
        others = [each.at(each.pipeline.up_to(max(covered - 1, 0))) for each in checked.others]
        return schema.Lowering(
            title=parts.title,
            passes=tuple(_pass(entry, entry in plan.done) for entry in plan.entries),
            traces=tuple(map(self._trace, (checked, *others))),
            calls=self._scenarios.calls(checked.calls, (checked, *others))
            if checked.calls
            else None,
            costs=tuple(codec.converted(each, schema.Cost) for each in parts.costs),
            partitioning=records.write_partitioning(parts.partitioning)
            if parts.partitioning
            else None,
            statuses=tuple(stage.result.status(faults) for stage in checked.stages),
            findings=tuple(self._scenarios.finding(fault.finding) for fault in faults),
        )

    def _trace(self, checked: CheckedPipeline) -> schema.Trace:
        pipeline, steps = checked.pipeline, checked.pipeline.steps
        example = replace(
            self._scenarios.scenario(pipeline, len(steps), pipeline.judge.eager),
            inputs=tuple(map(self._scenarios.inputs, pipeline.scenario.calls)),
        )
        invocation = invocation_of(steps)
        options = switches(invocation.options) if invocation else {}
        return schema.Trace(
            stages=tuple(map(self._stage, pipeline.stages)),
            conditions=self._conditions(pipeline),
            example=example,
            probes=self._scenarios.probe_set(checked.probes, steps) if checked.probes else None,
            covered=same_start(checked._covered, steps),
            whole_call=self._scenarios.result(checked.whole_call) if checked.whole_call else None,
            unreached=records.write_gaps(checked.unreached),
            compiler=invocation.compiler if invocation else None,
            options={name: self._values.write(item) for name, item in options.items()},
        )

    def _stage(self, stage: JudgedStage) -> schema.Stage:
        step = stage.step
        kind: Any = "no_graph" if isinstance(step, FailedStep) else "graph"
        of_pass = step if isinstance(step, PassStep) else None
        return schema.Stage(
            name=step.name,
            kind="compiled" if stage.is_compiled else kind if stage.index else "trace",
            graph=self._graph(step.program),
            lineage=records.write_lineage(step.lineage),
            matched=None if stage.lineage == step.lineage else records.write_lineage(stage.lineage),
            terms=records.write_terms(step.policy),
            changed=step.changed,
            reported_change=of_pass.reported_change if of_pass else None,
            failure=records.write_failure(step.error)
            if isinstance(step, FailedStep) and step.error
            else None,
            signature_error=records.write_error(step.signature_error)
            if step.signature_error
            else None,
            notes=step.notes,
            gaps=records.write_gaps(step.unchecked),
            warnings=tuple(map(self._scenarios.finding, of_pass.warnings if of_pass else ())),
            seconds=step.seconds,
            generated=tuple(
                schema.Kernel(
                    name=kernel.name,
                    source=kernel.source if self._values.with_data else "",
                    language=kernel.language,
                    nodes=kernel.nodes,
                )
                for kernel in step.generated
            ),
        )

    def _graph(self, program: Program) -> int:
        if program not in self._graphs:
            exported = program.exported
            graph = schema.Graph(
                module=self._modules.write_program(program),
                places={
                    prefix + name: self._place(body, name)
                    for prefix, body in program.walk()
                    for name in body.nodes
                },
                exported=write_exported(exported, self._modules, self._values)
                if exported and exported.dialect not in _LIFTED_AGAIN
                else None,
            )
            self._graphs[program] = len(self._graphs), graph
        return self._graphs[program][0]

    def _place(self, program: Program, name: str) -> int:
        record = codec.converted(program.place(name), schema.Place)
        return self._places.setdefault(record, len(self._places))

    def _conditions(self, pipeline: Pipeline) -> schema.Conditions:
        scenario, tolerance = pipeline.scenario, pipeline.judge.tolerance
        random: Any = scenario.random_start
        if isinstance(random, RandomState):
            random = [random.of_torch, random.of_python, random.of_numpy]
        return schema.Conditions(
            home=str(scenario.home),
            device=str(scenario.device),
            device_is_asked_for=scenario.device_is_asked_for,
            grad=scenario.grad,
            autocast={kind: self._values.write(dtype) for kind, dtype in scenario.autocast},
            random=self._values.write(random) if self._values.with_data else None,
            gradients=scenario.gradients,
            gradients_of=scenario.gradients_of,
            precision=self._values.write(scenario.precision),
            is_example=scenario.is_example,
            reuse=pipeline.judge.runner.reuse,
            tolerance=(tolerance.rtol, tolerance.atol) if tolerance else None,
        )


def _pass(entry: Entry, is_done: bool) -> schema.Pass:
    code = code_of(entry.source.code)
    return schema.Pass(
        name=entry.source.name,
        terms=records.write_terms(entry.source.policy),
        enabled=entry.enabled,
        done=is_done,
        path=code.path,
        line=code.line,
        code=code.text,
        patch=code.patch,
        patch_code=code.patch_code,
    )

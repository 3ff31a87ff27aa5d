"""From the records of a file to the engine's objects. No graph is run."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import torch

from workbench import _torch
from workbench.engine.plan import Entry, Plan
from workbench.engine.stage import JudgedStage
from workbench.execution.conditions import working_conditions
from workbench.execution.placement import resolve_device
from workbench.execution.randomness import SEED, RandomState
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario
from workbench.files import codec, container, privacy, records, schema
from workbench.files.exported import read_exported
from workbench.files.graphs import GraphReader
from workbench.files.parts import FileParts, LoweringParts
from workbench.files.restrictions import keep_from_running, restrictions
from workbench.files.scenario_reader import ScenarioReader, require_placed
from workbench.files.tensors import TensorReader
from workbench.files.trust import Trust
from workbench.files.values import ValueReader, switches
from workbench.graph.limits import require_few_passes
from workbench.graph.places import Place
from workbench.graph.program import Program
from workbench.investigate.cost import CostFigures
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.lineage.lineage import Lineage
from workbench.paths import as_path
from workbench.recording.finished import Finished, SavedCode
from workbench.recording.step import (
    CompiledStep,
    Compiler,
    FailedStep,
    Invocation,
    PassStep,
    Step,
    TraceStep,
)
from workbench.results.finding import Finding
from workbench.results.frames import Frames, GraphBreak, Listing, Recompile
from workbench.results.generated import Kernel
from workbench.tensors.comparison import Tolerance

_NO_CODE = "(left out: the file was saved without weights, which generated code may hold)\n"
_NO_TENSORS = "the file was saved without tensors, so there are shapes and no values"


def read(
    path: object,
    trust: Trust,
    device: Any = None,
    budget: int | None = None,
    retold: Callable[[Finding], Finding] = lambda finding: finding,
) -> FileParts:
    """Open a file. `retold` gives what is to stand in place of each saved finding."""
    with working_conditions(), container.reading(as_path(path)) as contents:
        return _Reader(contents, trust, device, budget, retold).parts()


class _Reader:
    """The objects of one file, made for this machine."""

    def __init__(
        self,
        contents: container.Contents,
        trust: Trust,
        device: Any,
        budget: int | None,
        retold: Callable[[Finding], Finding],
    ) -> None:
        filters = privacy.for_this_machine()
        self._file: schema.File = codec.decode(contents.data, schema.File, filters)
        self._device = device
        self._values = ValueReader(TensorReader(*contents), trust)
        self._modules = GraphReader(contents.data, self._values, filters["traceback"])
        self._places = [codec.converted(each, Place) for each in self._file.places]
        self._graphs = list(map(self._graph, self._file.graphs))
        self._scenarios = ScenarioReader(self._file, self._values, budget, retold)
        self._restrictions = functools.cache(restrictions)

    def parts(self) -> FileParts:
        file = self._file
        records.require(
            file.kind != "lowering" or len(file.lowerings) == 1, "it is not one lowering"
        )
        records.require(file.kind != "ranks" or bool(file.lowerings), "it has no ranks")
        lowerings = list(map(self._lowering, file.lowerings))
        frames = Frames(
            tuple(codec.converted(each, GraphBreak) for each in file.breaks),
            tuple(codec.converted(each, Recompile) for each in file.recompiles),
            tuple(codec.converted(each, Listing) for each in file.listings),
        )
        lines = (each.source.rpartition(":")[2] for each in frames.listings)
        records.require(all(map(str.isdecimal, lines)), "a function has no line")
        return FileParts(
            file.kind, lowerings, file.notes, records.read_gaps(file.gaps), file.calls, frames
        )

    def _lowering(self, saved: schema.Lowering) -> LoweringParts:
        require_few_passes(len(saved.passes))
        sources = list(map(_source, saved.passes))
        entries = [Entry(s, each.enabled) for s, each in zip(sources, saved.passes, strict=True)]
        done = {e: False for e, each in zip(entries, saved.passes, strict=True) if each.done}
        made = [cast(Finished, entry.source) for entry in done if entry.enabled]
        records.require(
            len(made) + 1 == len(saved.traces[0].stages), "its passes and stages do not agree"
        )
        shown, *others = traces = [self._trace(trace, made) for trace in saved.traces]
        pipelines = [each.pipeline for each in traces]
        calls = self._scenarios.calls(saved.calls, pipelines) if saved.calls else None
        checked = replace(shown, calls=calls, others=tuple(others))
        for stage in checked.stages:  # Merging the scenarios shows whether they fit together.
            require_placed(stage)
        costs = [codec.converted(each, CostFigures) for each in saved.costs]
        cut = (
            records.read_partitioning(saved.partitioning, len(checked.stages))
            if saved.partitioning
            else None
        )
        return LoweringParts(checked, Plan([*entries], done), costs, saved.title, cut)

    def _trace(self, saved: schema.Trace, sources: Sequence[Finished]) -> CheckedPipeline:
        """One trace. `sources` are the passes, which all traces of a lowering share."""
        steps = list(map(self._step, saved.stages))
        if saved.compiler and isinstance(steps[0], TraceStep):
            options = switches(self._values.read_named(saved.options))
            steps[0] = replace(steps[0], invocation=Invocation(saved.compiler, options))
        sources = sources[: len(steps) - 1]
        for (before, step), source in zip(pairwise(steps), sources, strict=True):
            source.steps[before.program] = step
        runner = Runner(self._scenario(saved.conditions, saved.example), saved.conditions.reuse)
        stages, checks = list[JudgedStage](), saved.example.checks
        for step, stage, check in zip(steps, saved.stages, checks, strict=True):
            lineage = step.lineage if stage.matched is None else records.read_lineage(stage.matched)
            for each in (lineage, step.lineage):
                _require_known_nodes(each, step.program, steps[max(len(stages) - 1, 0)].program)
            judged = self._scenarios.judged(len(stages), step, lineage, check)
            limits = *(() if stages else self._file_notes()), *self._restrictions(step.program)
            stages.append(judged.but(notes=tuple(dict.fromkeys([*check.notes, *limits]))))
        keep_from_running(stages)
        bounds, whole = saved.conditions.tolerance, saved.whole_call
        pipeline = self._scenarios.pipeline(
            saved.example, stages, sources, runner, Tolerance(*bounds) if bounds else None
        )
        return CheckedPipeline(
            pipeline,
            self._scenarios.probe_set(saved.probes, pipeline) if saved.probes else None,
            tuple(steps[: saved.covered]),
            whole_call=self._scenarios.result(0, "", whole) if whole else None,
            unreached=records.read_gaps(saved.unreached),
        )

    def _file_notes(self) -> list[str]:
        if not self._values.tensors.with_data:
            return [_NO_TENSORS]
        absent = sorted(self._values.tensors.absent_devices)[:1]
        return [f"the CPU computes the values here, in place of {name}" for name in absent]

    def _step(self, saved: schema.Stage) -> Step:
        kernels = tuple(
            Kernel(each.name, each.source or _NO_CODE, each.language, each.nodes)
            for each in saved.generated
        )
        kinds: dict[str, Any] = {
            "trace": TraceStep,
            "graph": functools.partial(
                PassStep,
                reported_change=saved.reported_change,
                warnings=tuple(self._scenarios.findings[row] for row in saved.warnings),
            ),
            "no_graph": functools.partial(
                FailedStep, error=records.read_failure(saved.failure) if saved.failure else None
            ),
            "compiled": functools.partial(CompiledStep, compiler=Compiler(None, generated=kernels)),
        }
        return kinds[saved.kind](
            name=saved.name,
            program=self._graphs[saved.graph],
            lineage=records.read_lineage(saved.lineage),
            policy=records.read_terms(saved.terms),
            changed=saved.changed,
            signature_error=records.read_error(saved.signature_error)
            if saved.signature_error
            else None,
            notes=saved.notes,
            unchecked=records.read_gaps(saved.gaps),
            seconds=saved.seconds,
        )

    def _graph(self, saved: schema.Graph) -> Program:
        exported = (
            read_exported(saved.exported, self._modules, self._values) if saved.exported else None
        )
        program = Program(self._modules.read(saved.module), exported)
        for full_name, row in saved.places.items():
            body, name = program.find(full_name)
            body.places[name] = self._places[row]
        return program

    def _scenario(self, saved: schema.Conditions, example: schema.Scenario) -> Scenario:
        tensors, random = self._values.tensors, self._values.read(saved.random)
        home, device = tensors.device(saved.home), tensors.device(saved.device)
        is_asked_for = saved.device_is_asked_for
        if not tensors.with_data:
            device, random = torch.device("meta"), SEED
        elif self._device is not None:
            device, is_asked_for = resolve_device(self._device, home), True
        elif not is_asked_for:
            device = home
        return Scenario(
            calls=tuple(map(self._scenarios.inputs, example.inputs)),
            home=home,
            device=device,
            grad=saved.grad,
            autocast=tuple(self._values.read_named(saved.autocast).items()),
            random_start=RandomState(*random) if isinstance(random, list) else random or SEED,
            device_is_asked_for=is_asked_for,
            gradients=saved.gradients,
            gradients_of=saved.gradients_of,
            precision=_torch.known_precision(self._values.read(saved.precision)),
            is_example=saved.is_example,
            rehearses=True,  # A file's graphs must not end this process's use of its GPU.
        )


def _source(saved: schema.Pass) -> Finished:
    code = SavedCode(saved.path, saved.line, saved.code, saved.patch, saved.patch_code)
    return Finished(
        saved.name, code, policy=replace(records.read_terms(saved.terms), is_repeatable=False)
    )


def _require_known_nodes(lineage: Lineage, after: Program, before: Program) -> None:
    pairs = [*lineage.same.items(), *lineage.origins.items()]
    pairs += [(new, old) for new, olds in lineage.counterparts.items() for old in olds]
    known = all(new in after.nodes and old in before.nodes for new, old in pairs)
    records.require(known, "a stage names a node that is not there")

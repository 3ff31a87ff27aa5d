"""`load`: from a file to a lowering or a recording. Nothing runs until a value is asked for."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch

from workbench.api.lowering import Lowering
from workbench.api.recording import Recording
from workbench.checks.explain.explanation import listed
from workbench.engine.pipeline import Pipeline
from workbench.engine.plan import Entry, Plan
from workbench.engine.stage import JudgedStage
from workbench.execution.cache import RunCache, parse_budget
from workbench.execution.conditions import working_conditions
from workbench.execution.placement import resolve_device
from workbench.execution.randomness import SEED
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario
from workbench.files import container
from workbench.files.graphs import UnavailableModule
from workbench.files.layout import (
    LIVE,
    SavedFile,
    SavedLowering,
    SavedPipeline,
    SavedSource,
    harmless,
)
from workbench.files.lazy_runs import LazyRuns
from workbench.files.records import Conversion, Reader
from workbench.files.targets import DialectOperator, Unavailable
from workbench.graph.limits import require_few_passes
from workbench.graph.overrides import Override
from workbench.graph.program import op_name
from workbench.recording.finished import Finished, SavedCode
from workbench.recording.passes.apply import PassCaller
from workbench.recording.step import Invocation, StepSource

_NO_TENSORS = "the file was saved without tensors, so there are shapes and no values"
_AS_ATEN = (
    "ExecuTorch is not imported, so its operators run as torch's; to apply its passes, import "
    "executorch.exir and load the file again"
)
_FATAL = "killed the process that it ran in, and is not run again"


def load(
    path: str | os.PathLike[str], *, device: Any = None, memory_budget: int | str | None = None
) -> Any:
    """Open a file that `save` wrote, as the `Lowering` or `Recording` that it was.

    The findings are the saved ones. Values are computed again when they are read.

    Args:
        path: The `.wb` file. No code in it is run, and no module is imported for it.
        device: Where stages run. By default as when they were saved, or else on the CPU.
        memory_budget: As in `debug`.
    """
    budget = parse_budget(memory_budget)
    with working_conditions(), container.reading(container.as_path(path)) as contents:
        maker = _PipelineMaker(device, budget, contents.data["weights"])
        conversions = {
            Pipeline: Conversion(SavedPipeline, maker.pipeline),
            StepSource: Conversion(SavedSource, _source),
            Invocation: Conversion(Invocation, harmless),
        }
        reader = Reader(contents, LIVE, conversions)
        maker.absent_devices = reader.tensors.absent_devices
        saved: SavedFile = reader.read(contents.data["root"], SavedFile)
        lowerings = list(map(_lowering, saved.lowerings))
        if saved.titles is None:
            [lowering] = lowerings
            return lowering
        return Recording(zip(saved.titles, lowerings, strict=True), saved.notes, saved.unchecked)


def in_this_process(lowering: Lowering) -> Lowering:
    """An isolated lowering has its graphs in its child, and a file brings them here."""
    if issubclass(type(lowering), Lowering):  # A proxy only claims to be one.
        return lowering
    with tempfile.TemporaryDirectory() as folder:
        return load(lowering.save(os.path.join(folder, "isolated.wb")))


def _lowering(saved: SavedLowering) -> Lowering:
    require_few_passes(len(saved.plan))
    entries = [Entry(each.source, each.enabled) for each in saved.plan]
    done = {entry: False for entry, each in zip(entries, saved.plan, strict=True) if each.is_done}
    if tuple(entry.source for entry in done if entry.enabled) != saved.checked.pipeline.sources:
        raise ValueError("its passes and its stages do not agree")
    lowering = Lowering(saved.checked, [], None)
    lowering._plan = Plan([*entries], done)
    for stage, figures in zip(lowering, saved.costs, strict=False):
        stage._cost.figures = figures
    return lowering


def _source(saved: SavedSource) -> Finished:
    policy = replace(saved.policy, is_repeatable=False)
    return Finished(saved.name, SavedCode(saved.listing), policy=policy)


@dataclass
class _PipelineMaker:
    """The maker of a file's pipelines, for this machine."""

    device: Any
    budget: int | None
    has_tensors: bool
    absent_devices: set[str] = field(default_factory=set)

    def pipeline(self, saved: SavedPipeline) -> Pipeline:
        _require_consistent(saved)
        scenario, notes = self._scenario(saved.scenario), self._notes()
        runner = Runner(scenario, saved.reuse)
        runner.starts.update(saved.starts)
        judge = replace(saved.judge, runner=runner, cache=RunCache(scenario.device, self.budget))
        stages = [
            stage.but(notes=tuple(dict.fromkeys([*stage.result.notes, *_limits(stage, notes)])))
            for stage in saved.stages
        ]
        _keep_from_running(stages)
        for (before, stage), source in zip(pairwise(stages), saved.sources, strict=True):
            assert isinstance(source, Finished)
            source.steps[before.program] = stage.step
        judged = LazyRuns(stages, saved.runs, judge).stages
        return Pipeline(judge, PassCaller(scenario), judged, saved.sources)

    def _notes(self) -> list[str]:
        absent = sorted(self.absent_devices)[:1]
        moved = [f"the CPU computes the values here, in place of {name}" for name in absent]
        return moved if self.has_tensors else [_NO_TENSORS]

    def _scenario(self, saved: Scenario) -> Scenario:
        # Whatever a file's graphs do, they must not end this process's use of its GPU.
        saved = replace(saved, rehearses=True)
        if not self.has_tensors:
            return replace(saved, device=torch.device("meta"), random_start=SEED)
        if self.device is not None:
            device = resolve_device(self.device, saved.home)
            return replace(saved, device=device, device_is_asked_for=True)
        return saved if saved.device_is_asked_for else replace(saved, device=saved.home)


def _require_consistent(saved: SavedPipeline) -> None:
    """Every name and position must mean something, since the views look them up much later."""
    stages = saved.stages
    if not (saved.runs[0] and saved.scenario.calls):
        raise ValueError("it has no inputs")
    for index, stage in enumerate(stages):
        before, lineage = stages[max(index - 1, 0)].program, stage.lineage
        pairs = [*lineage.same.items(), *lineage.origins.items()]
        pairs += [(new, old) for new, olds in lineage.counterparts.items() for old in olds]
        known = all(new in stage.program.nodes and old in before.nodes for new, old in pairs)
        placed = all(0 <= fault.finding.stage_index <= index for fault in stage.faults)
        if not (known and placed and stage.index == index):
            raise ValueError(f"stage {index} names a node or a stage that is not there")


def _limits(stage: JudgedStage, of_file: Sequence[str]) -> Iterator[str]:
    """Notes on what this process cannot compute of a stage."""
    yield from of_file if not stage.index else ()
    missing, as_aten = defaultdict[str, dict[str, None]](dict), False
    for _, body in stage.program.walk():
        for name, node in body.nodes.items():
            module = body.attributes.get(name)
            target = module.function if isinstance(module, UnavailableModule) else node.target
            as_aten |= isinstance(target, DialectOperator)
            if isinstance(target, Unavailable):
                missing[target.why][str(target)] = None
    for why, names in missing.items():
        each = "each of " * (len(names) > 1)
        yield f"some values cannot be computed here: {each}{listed(names)} {why}"
    yield from [_AS_ATEN] * as_aten


def _keep_from_running(stages: Sequence[JudgedStage]) -> None:
    """A node that killed an isolated lowering's child would kill this process."""
    for stage in stages:
        fatal = (f for f in stage.faults if f.finding.raised and f.finding.raised.is_fatal)
        for full_name in (n for f in fatal if f.finding.kind == "crash" for n in f.nodes):
            body, name = stage.program.find(full_name)
            shown = op_name(body.nodes[name])
            body.overrides[name] = Override(_FATAL, Unavailable(shown, _FATAL))

"""`load`: from a file to a lowering or a recording. Nothing runs until a value is asked for."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from workbench.api.files.layout import LIVE, SavedFile, SavedLowering
from workbench.api.files.lazy_runs import LazyRuns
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
from workbench.graph.limits import require_few_passes
from workbench.graph.overrides import Override
from workbench.graph.program import op_name
from workbench.recording.archive import container
from workbench.recording.archive.graphs import UnavailableModule
from workbench.recording.archive.records import Reader
from workbench.recording.archive.targets import DialectOperator, Unavailable
from workbench.recording.finished import Finished, finished
from workbench.recording.passes.apply import PassCaller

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
        reader = Reader(contents, LIVE)
        saved: SavedFile = reader.read(contents.data["root"], SavedFile)
        absent, has_tensors = sorted(reader.tensors.absent_devices), contents.data["weights"]
        notes = [f"the CPU computes the values here, in place of {name}" for name in absent[:1]]
        lowerings = [
            _lowering(
                each,
                _scenario(each.scenario, device, has_tensors),
                budget,
                notes if has_tensors else [_NO_TENSORS],
            )
            for each in saved.lowerings
        ]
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


def _scenario(saved: Scenario, device: Any, has_tensors: bool) -> Scenario:
    # Whatever a file's graphs do, they must not end this process's use of its GPU.
    saved = replace(saved, rehearses=True)
    if not has_tensors:
        return replace(saved, device=torch.device("meta"), random_start=SEED)
    if device is not None:
        return replace(saved, device=resolve_device(device, saved.home), device_is_asked_for=True)
    return saved if saved.device_is_asked_for else replace(saved, device=saved.home)


def _lowering(
    saved: SavedLowering, scenario: Scenario, budget: int | None, notes: Sequence[str]
) -> Lowering:
    _require_consistent(saved)
    runner, cache = Runner(scenario, saved.reuse), RunCache(scenario.device, budget)
    judge = replace(saved.judge, runner=runner, cache=cache)
    stages = [
        stage.but(notes=tuple(dict.fromkeys([*stage.result.notes, *_limits(stage, notes)])))
        for stage in saved.stages
    ]
    _keep_from_running(stages)
    entries, done, made = [], dict[Entry, bool](), pairwise(stages)
    for each in saved.passes:
        source = Finished(each.name, each.code)
        if each.enabled and each.is_done:
            before, stage = next(made)
            source = finished(each.name, before.program, stage.step, each.code)
        entries.append(Entry(source, each.enabled))
        done |= {entries[-1]: False} if each.is_done else {}
    sources = tuple(entry.source for entry in done if entry.enabled)
    judged = LazyRuns(stages, saved.runs, judge).stages
    pipeline = Pipeline(judge, PassCaller(scenario), judged, sources)
    lowering = Lowering(saved.checks.at(pipeline), [], None)
    lowering._plan = Plan([*entries], done)
    return lowering


def _require_consistent(saved: SavedLowering) -> None:
    """Every name and position must mean something, since the views look them up much later."""
    stages = saved.stages
    require_few_passes(len(saved.passes))
    is_whole = sum(each.enabled and each.is_done for each in saved.passes) == len(stages) - 1
    if not (is_whole and saved.runs[0] and saved.scenario.calls):
        raise ValueError("its passes, stages and inputs do not agree")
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

"""From live lowerings to a file."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from workbench.engine.pipeline import Pipeline
from workbench.engine.stage import JudgedStage
from workbench.execution.conditions import working_conditions
from workbench.files import container
from workbench.files.layout import (
    LIVE,
    SavedEntry,
    SavedFile,
    SavedLowering,
    SavedPipeline,
    SavedRun,
    SavedSource,
    harmless,
)
from workbench.files.records import Conversion, Writer
from workbench.graph.run import Run
from workbench.investigate.repro.report import versions
from workbench.recording.step import Invocation, StepSource
from workbench.tensors.values import is_plain, leaves, map_tensors
from workbench.views.model.listing import pass_source

if TYPE_CHECKING:
    from workbench.api.lowering import Lowering


def write(saved: SavedFile, path: object, weights: bool) -> Path:
    target, first = container.require_writable(path), next(iter(saved.lowerings), None)
    device = first.checked.pipeline.scenario.device if first else torch.device("cpu")
    conversions = {
        Pipeline: Conversion(SavedPipeline, functools.partial(_saved_pipeline, _Outliner())),
        StepSource: Conversion(SavedSource, _saved_source),
        Invocation: Conversion(Invocation, harmless),
    }
    with working_conditions():
        whole = replace(saved, environment=versions(device))
        container.write(target, Writer(bool(weights), LIVE, conversions).contents(whole, SavedFile))
    return target


def write_lowering(lowering: "Lowering", path: object, weights: bool) -> Path:
    container.require_writable(path)
    return write(SavedFile((saved_lowering(lowering),)), path, weights)


def saved_lowering(lowering: "Lowering") -> SavedLowering:
    plan, costs = lowering._plan, tuple(stage._cost.figures for stage in lowering)
    entries = (SavedEntry(e.source, e.enabled, e in plan.done) for e in plan.entries)
    return SavedLowering(lowering._checked, tuple(entries), costs)


def _saved_source(source: StepSource) -> SavedSource:
    return SavedSource(source.name, pass_source(source.code), source.policy)


def _saved_pipeline(outliner: "_Outliner", pipeline: Pipeline) -> SavedPipeline:
    runs: dict[int, SavedRun] = {}  # Stages that change nothing share one.
    for stage in pipeline.stages:
        if stage.run is not None and id(stage.run) not in runs:
            runs[id(stage.run)] = outliner.saved(stage, stage.run)
    runner, programs = pipeline.judge.runner, [step.program for step in pipeline.steps]
    return SavedPipeline(
        pipeline.scenario,
        pipeline.judge,
        tuple(replace(stage, run=None) for stage in pipeline.stages),
        tuple(runs.get(id(stage.run)) for stage in pipeline.stages),
        pipeline.sources,
        runner.reuse,
        {program: runner.starts[program] for program in programs if program in runner.starts},
    )


class _Outliner:
    """A maker of saved runs, in which tensors of one form are one object."""

    def __init__(self) -> None:
        self._empty = functools.cache(functools.partial(torch.empty_strided, device="meta"))

    def saved(self, stage: JudgedStage, run: Run) -> SavedRun:
        values = run.outline if run.is_evicted else {n: s.value for n, s in run.steps.items()}
        outline = {n: map_tensors(self._form, v) for n, v in values.items() if _has_outline(v)}
        compiled = Run({}, run.results) if stage.step.compiler else None
        return SavedRun(outline, tuple(run.crashes), compiled)

    def _form(self, tensor: Tensor) -> Tensor:
        return self._empty(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _has_outline(value: Any) -> bool:
    """A number may be data, as that of `item` is."""
    return all(
        leaf is None or (isinstance(leaf, Tensor) and is_plain(leaf)) for leaf in leaves(value)
    )

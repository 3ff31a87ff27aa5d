"""From live lowerings to a file."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.api.files.layout import LIVE, SavedFile, SavedLowering, SavedPass, SavedRun
from workbench.engine.plan import Plan
from workbench.engine.stage import JudgedStage
from workbench.execution.conditions import working_conditions
from workbench.graph.run import Run
from workbench.investigate.deep_checks import CheckedPipeline
from workbench.investigate.repro.report import versions
from workbench.recording.archive import container
from workbench.recording.archive.records import Writer
from workbench.recording.finished import SavedCode
from workbench.tensors.values import is_plain, leaves, map_tensors
from workbench.views.model.listing import pass_source


def write_lowering(checked: CheckedPipeline, plan: Plan, path: object, weights: bool) -> Path:
    return write(SavedFile((saved_lowering(checked, plan),)), path, weights)


def write(saved: SavedFile, path: object, weights: bool) -> Path:
    target = container.require_writable(path)
    device = saved.lowerings[0].scenario.device if saved.lowerings else torch.device("cpu")
    with working_conditions():
        whole = replace(saved, environment=versions(device))
        container.write(target, Writer(bool(weights), LIVE).contents(whole, SavedFile))
    return target


def saved_lowering(checked: CheckedPipeline, plan: Plan) -> SavedLowering:
    pipeline, outliner = checked.pipeline, _Outliner()
    runs: dict[int, SavedRun] = {}  # Stages that change nothing share one.
    for stage in pipeline.stages:
        if stage.run is not None and id(stage.run) not in runs:
            runs[id(stage.run)] = outliner.saved(stage, stage.run)
    passes = (
        SavedPass(
            e.source.name, SavedCode(pass_source(e.source.function)), e.enabled, e in plan.done
        )
        for e in plan.entries
    )
    return SavedLowering(
        pipeline.scenario,
        pipeline.judge,
        tuple(replace(stage, run=None) for stage in pipeline.stages),
        tuple(runs.get(id(stage.run)) for stage in pipeline.stages),
        tuple(passes),
        checked,
        pipeline.judge.runner.reuse,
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

"""One call of a sequence, followed through the stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from workbench.engine.context import with_own_nonfinite
from workbench.engine.follower import Followed, Follower
from workbench.engine.judge import unproven
from workbench.engine.pipeline import Pipeline
from workbench.engine.stage import JudgedStage
from workbench.execution.placement import Placement
from workbench.execution.runner import Runner
from workbench.execution.scenario import StatefulInputs
from workbench.graph.program import Program
from workbench.graph.run import Slot
from workbench.recording.step import Step
from workbench.results.stage import StageResult
from workbench.tensors import rounding
from workbench.tensors.comparison import equal
from workbench.tensors.values import identity, is_plain


@dataclass(frozen=True, eq=False, kw_only=True)
class CallRun(Follower):
    """One call as the eager model got it, and what the recorded steps give on it."""

    trace: Step  # Of the graph that takes it.
    inputs: StatefulInputs
    of_trace: StageResult | None = None  # That graph, held against the eager model on this call.
    # The earlier call, and the result of it, that an input or attribute is.
    sources: Mapping[Slot, tuple[int, Slot]] = field(default_factory=dict)
    is_last: bool = False

    def _alike(self, earlier: Sequence[Any]) -> list["CallRun"]:
        return [run for run in earlier if run.trace is self.trace]

    def _runner(self, example: Pipeline, earlier: Sequence[Follower]) -> Runner:
        calls = (*(run.inputs for run in self._alike(earlier)), self.inputs)
        return example.judge.runner.but(calls=calls, is_example=False)

    def _prepare(self, runner: Runner, step: Step, index: int, earlier: Sequence[Any]) -> None:
        alike, paths = self._alike(earlier), traced_paths(step.program, self.trace.program)
        added = alike[-1].followed[index].added if alike else {}
        runner.starts.setdefault(step.program, self._start(index, step, paths, added, earlier))

    def _start(
        self,
        index: int,
        step: Step,
        paths: Mapping[str, str],
        added: Mapping[str, Tensor],
        earlier: Sequence["CallRun"],
    ) -> StatefulInputs:
        """The call's inputs and attributes, with what this stage made of them in earlier calls."""
        inputs = self.inputs
        values, state = list(inputs.values), dict(inputs.state)
        for slot, (position, source) in self.sources.items():
            if (own := earlier[position].followed[index].carried.get(source)) is None:
                continue
            if slot.kind == "input":
                values[int(slot.key)] = own
            else:
                state[str(slot.key)] = own
        tensors, traced = step.program.tensors, self.trace.program.tensors
        own_state = {
            path: _laid_out(state[old], tensors[path], traced[old])
            for path, old in paths.items()
            if old in state
        }
        return replace(inputs, values=tuple(values), state={**own_state, **added})

    def _followed(self, pipeline: Pipeline, _: Pipeline, before: Followed | None) -> Followed:
        stage = pipeline.stages[-1]
        result, paths = stage.result, traced_paths(stage.program, self.trace.program)
        first = before.result if before else with_own_nonfinite(stage).result
        own = (fault for fault in first.faults if fault.finding.is_models_own)
        result = replace(result, faults=(*own, *result.faults))
        if self.of_trace:
            result = replace(result, faults=(*self.of_trace.faults, *result.faults))
        if self.of_trace and before is None:
            result = replace(result, compared=self.of_trace.compared)
            result = replace(result, unchecked=(*result.unchecked, *unproven(result)))
        carried, added = _state_after(stage, paths, pipeline)
        # Rounding must not pile up from call to call: the judge would take it for a fault.
        only_rounds = pipeline.judge.tolerance is None and not result.is_lossy
        if before is None:
            carried = carried if _open_faults(result) else {}
        elif not stage.changed or stage.run is None:
            carried, added = dict(before.carried), dict(before.added)
        elif only_rounds and _open_faults(result) == _open_faults(before.result):
            carried = dict(before.carried)
            alike = (p for p in added if p in before.added and _is_close(added[p], before.added[p]))
            added |= {path: before.added[path] for path in list(alike)}
        if not self.is_last:
            result = _without_forecasts(result, added)
        return Followed(stage.step, result, carried=carried, added=added)


def _without_forecasts(result: StageResult, added: Mapping[str, Tensor]) -> StageResult:
    """Less the faults that the judge predicts of a pass's own state. The next call tests it."""
    slots = {Slot("attribute", path) for path in added}
    faults = (f for f in result.faults if not (f.finding.slots and f.finding.slots <= slots))
    return replace(result, faults=tuple(faults))


def _open_faults(result: StageResult) -> set[str]:
    faults = (fault for fault in result.faults if fault.is_open)
    return {fault.finding.id for fault in faults if fault.finding.severity == "error"}


def _is_close(new: Tensor, old: Tensor) -> bool:
    """No check compares a pass's own state, so only a difference as small as rounding may go."""
    if (new.shape, new.dtype) != (old.shape, old.dtype) or not new.is_floating_point():
        return False
    return new.stride() == old.stride() and rounding.is_near("plain", new, old)


def _state_after(
    stage: JudgedStage, paths: Mapping[str, str], pipeline: Pipeline
) -> tuple[dict[Slot, Any], dict[str, Tensor]]:
    """A stage's results under the traced graph's slots, and what it wrote to its own attributes."""
    scenario, carried, added = pipeline.scenario, {}, {}
    has_values = stage.run is not None and scenario.device.type != "meta"
    for slot, result in stage.run.results.items() if stage.run and has_values else ():
        if slot.kind != "output" and not result.written:
            continue
        if slot.kind != "attribute":
            carried[slot] = result.value
        elif slot.key in paths:
            carried[Slot("attribute", paths[str(slot.key)])] = result.value
        else:
            added[str(slot.key)] = result.value
    return Placement(scenario.device, scenario.home).value((carried, added))


def traced_paths(program: Program, traced: Program) -> dict[str, str]:
    """The traced graph's path for each attribute that the passes have at most renamed."""
    by_identity = {identity(tensor): path for path, tensor in traced.tensors.items()}
    found = {}
    for path, tensor in program.tensors.items():
        if path in traced.tensors and equal(tensor, traced.tensors[path]):
            found[path] = path
        elif identity(tensor) in by_identity:
            found[path] = by_identity[identity(tensor)]
    return found


def _laid_out(numbers: Tensor, own: Tensor, traced: Tensor) -> Tensor:
    """An attribute's numbers with the strides that a pass may have given it."""
    if not is_plain(own) or own.stride() == traced.stride() or numbers.shape != own.shape:
        return numbers
    return torch.empty_like(own).copy_(numbers)

"""One call of a sequence, followed through the stages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from workbench.engine.faults import placed_in
from workbench.engine.pipeline import Pipeline
from workbench.engine.stage import JudgedStage
from workbench.execution.placement import Placement
from workbench.execution.scenario import StatefulInputs
from workbench.graph.program import Program
from workbench.graph.run import Slot
from workbench.recording.step import Eager, Step
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.stage import Fault, StageResult
from workbench.tensors import rounding
from workbench.tensors.comparison import equal
from workbench.tensors.values import identity, is_plain


@dataclass(frozen=True, eq=False)
class RecordedCall:
    """One call as the eager model got it."""

    probe: Probe
    trace: Step  # Of the graph that takes it.
    inputs: StatefulInputs
    eager: Eager = field(default_factory=Eager)
    findings: tuple[Finding, ...] = ()  # Of the traced graph, against the eager model.
    # The earlier call, and the result of it, that an input or attribute is.
    sources: Mapping[Slot, tuple[int, Slot]] = field(default_factory=dict)


@dataclass(frozen=True)
class JudgedCall:
    """What a call showed of one stage, and the state that the stage takes to later calls."""

    step: Step
    result: StageResult
    carried: Mapping[Slot, Any]  # Where the stage has left the eager model's course.
    added: Mapping[str, Tensor]  # Attributes that passes made.


@dataclass(frozen=True)
class CallRun:
    """One call, and what the recorded steps give on it. The passes are not called again."""

    call: RecordedCall
    results: tuple[JudgedCall, ...] = ()
    _judged: Pipeline | None = None  # Without its values, as there are many calls.

    def whole(self, example: Pipeline) -> Pipeline:
        """The pipeline as it runs on this call."""
        assert self._judged is not None
        return self._judged.following(example)

    def following(
        self, example: Pipeline, earlier: Sequence["CallRun"], is_last: bool
    ) -> "CallRun":
        """Bring the results up to date. `earlier` has the calls before, which are so already."""
        pairs = zip(self.results, example.steps, strict=False)
        results, judged = [result for result, step in pairs if result.step is step], self._judged
        alike = [run for run in earlier if run.call.trace is self.call.trace]
        calls = (*(run.call.inputs for run in alike), self.call.inputs)
        runner = (judged or example).judge.runner
        runner = runner if judged else runner.but(calls=calls, is_example=False)
        for index, step in list(enumerate(example.steps))[len(results) :]:
            paths = _traced_paths(step.program, self.call.trace.program)
            added = alike[-1].results[index].added if alike else {}
            runner.starts.setdefault(step.program, self._start(index, step, paths, added, earlier))
            if judged is None:
                started = example.restarted(runner, self.call.eager)
                judged = started.asking_home(always=example.home is not None)
            judged = judged.following(example.up_to(index))
            made = self._result(judged, paths, results[-1] if results else None)
            results.append(made if is_last else _without_forecasts(made))
        if judged:
            judged.free_values()
        return replace(self, results=tuple(results), _judged=judged)

    def _start(
        self,
        index: int,
        step: Step,
        paths: Mapping[str, str],
        added: Mapping[str, Tensor],
        earlier: Sequence["CallRun"],
    ) -> StatefulInputs:
        """The call's inputs and attributes, with what this stage made of them in earlier calls."""
        inputs = self.call.inputs
        values, state = list(inputs.values), dict(inputs.state)
        for slot, (position, source) in self.call.sources.items():
            if (own := earlier[position].results[index].carried.get(source)) is None:
                continue
            if slot.kind == "input":
                values[int(slot.key)] = own
            else:
                state[str(slot.key)] = own
        tensors, traced = step.program.tensors, self.call.trace.program.tensors
        own_state = {
            path: _laid_out(state[old], tensors[path], traced[old])
            for path, old in paths.items()
            if old in state
        }
        return replace(inputs, values=tuple(values), state={**own_state, **added})

    def _result(
        self, pipeline: Pipeline, paths: Mapping[str, str], before: JudgedCall | None
    ) -> JudgedCall:
        stages = pipeline.stages
        stage = stages[-1]
        of_trace = (Fault(placed_in(stages[0], f), frozenset()) for f in self.call.findings)
        result = replace(stage.result, faults=(*of_trace, *stage.faults))
        carried, added = _state_after(stage, paths, pipeline)
        # Rounding must not pile up from call to call: the judge would take it for a fault.
        only_rounds = pipeline.judge.tolerance is None and not result.is_lossy
        if before is None:
            carried = carried if result.faults else {}
        elif not stage.changed or stage.run is None:
            carried, added = dict(before.carried), dict(before.added)
        elif only_rounds and _open_faults(result) == _open_faults(before.result):
            carried = dict(before.carried)
            alike = (p for p in added if p in before.added and _is_close(added[p], before.added[p]))
            added |= {path: before.added[path] for path in list(alike)}
        return JudgedCall(stage.step, result, carried, added)


def _without_forecasts(made: JudgedCall) -> JudgedCall:
    """The judge tries a pass's own state on a repeat of the call. Here the next call shows it."""
    added = {Slot("attribute", path) for path in made.added}
    faults = (f for f in made.result.faults if not (f.finding.slots and f.finding.slots <= added))
    return replace(made, result=replace(made.result, faults=tuple(faults)))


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


def _traced_paths(program: Program, traced: Program) -> dict[str, str]:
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
    """A pass may have given an attribute other strides."""
    if not is_plain(own) or own.stride() == traced.stride() or numbers.shape != own.shape:
        return numbers
    return torch.empty_like(own).copy_(numbers)

"""From the frames and calls of one compile to judged lowerings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from workbench.api.lowering import Lowering
from workbench.checks.explain.explanation import listed
from workbench.engine.pipeline import Pipeline
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario
from workbench.graph.dialects import is_stand_in
from workbench.graph.inputs import Inputs
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.integrations.inductor.interface import (
    Adapter,
    Interface,
    input_descriptions,
    output_descriptions,
)
from workbench.integrations.inductor.session import Autocast, Compile
from workbench.investigate.deep_checks import CheckedPipeline
from workbench.recording.backend import Backend
from workbench.recording.recorder import Frame, Recorded
from workbench.recording.step import CompiledCall, Eager, Policy, Step, StepSource
from workbench.results.reasons import Reason
from workbench.tensors.comparison import Tolerance
from workbench.tensors.values import is_plain, storage_id, tensors_in

_WATCHED = Policy(is_builtin=True, is_repeatable=False)  # Inductor refreshes its own metadata.
_NO_BACKWARD = "only the forward graph is checked; pass gradients=True for the backward one"
_OTHER_INPUTS = Reason(
    "not_convertible",
    "AOTAutograd gives the graph other inputs or outputs, so its tracing is not checked, and the "
    "next lowering goes on from its result",
)


@dataclass(frozen=True)
class LoweringBuilder:
    """The maker of lowerings from what one compile left."""

    adapter: Adapter
    kernels: Callable[..., Any]
    tolerance: Tolerance | None
    reuse: bool
    progress: bool | None

    def lowerings(self, record: Compile) -> Iterator[tuple[str, Lowering]]:
        """Each with a word for the part of the compile that it covers."""
        frames, call = record.forward.frames, record.calls["dynamo"]
        early = [frame for frame in frames if frame.level == "dynamo"]
        late = frames[len(early) :]
        outcome = _outcome(record, "dynamo")
        no_backward = any(f.level == "joint" for f in late) and "backward" not in record.calls
        start = self._start(
            early[0], call.inputs, None, call.autocast, (_NO_BACKWARD,) * no_backward
        )
        first = start.stages[0]
        assert first.run is not None
        count = len(first.run.outputs) + len(first.run.blocked)
        interface = self.adapter.plain_interface(early[-1].module, count, _views(first.run))
        starts = {frame.level: frame.module for frame in reversed(late)}.values()
        if all(self.adapter.fits(module, interface) for module in starts):
            yield "", self._finish(start, frames, interface, call.autocast, outcome)
        else:
            start = replace(start, judged=(first.doubted(_OTHER_INPUTS),))
            if "forward" in record.calls:
                yield "before AOTAutograd", self._finish(start, early, None, call.autocast, None)
                yield "after AOTAutograd", self._inner(record, late)
            else:  # Nothing compiled was called, so the later graph's inputs are unknown.
                raised = [replace(f, module=early[-1].module) for f in late if f.error]
                yield "", self._finish(start, [*early, *raised], None, call.autocast, outcome)
        if record.backward and "backward" in record.calls:
            yield "joint", self._joint(record, [f for f in late if f.level == "joint"])
            frames, call = record.backward.frames, record.calls["backward"]
            start = self._start(frames[0], call.inputs, None)
            yield (
                "backward",
                self._finish(start, frames, None, None, _outcome(record, "backward")),
            )

    def _inner(self, record: Compile, frames: list[Frame]) -> Lowering:
        last, call = frames[-1].module, record.calls["forward"]
        known = set(output_descriptions(frames[0].module))
        described = output_descriptions(last)
        kept = [
            index
            for index, description in enumerate(described)
            if description and description in known
        ]
        interface = Interface(input_descriptions(last), [described[index] for index in kept])
        fitting = (
            i for i, frame in enumerate(frames) if self.adapter.fits(frame.module, interface)
        )
        frames, outcome = frames[next(fitting, -1) :], call.outcome  # Freezing takes inputs away.
        if outcome.error is None:
            outcome = replace(outcome, outputs=tuple(outcome.outputs[index] for index in kept))
        start = self._start(frames[0], call.inputs, interface)
        return self._finish(start, frames, interface, None, outcome)

    def _joint(self, record: Compile, frames: list[Frame]) -> Lowering:
        """The joint passes again, this time judged by the gradients."""
        assert record.backward is not None
        values: dict[Any, Any] = {}
        for key, recorder in (("backward", record.backward), ("forward", record.forward)):
            described = input_descriptions(recorder.frames[-1].module)
            values |= zip(described, record.calls[key].inputs, strict=True)
        inputs = [d for d in input_descriptions(frames[0].module) if d in values]
        outputs = [
            d for d in output_descriptions(frames[0].module) if d is not None and d.is_grad()
        ]
        interface = Interface(inputs, outputs)
        start = self._start(frames[0], [values[d] for d in inputs], interface)
        return self._finish(start, frames, interface, None, None)

    def _start(
        self,
        frame: Frame,
        values: Sequence[Any],
        interface: Interface | None,
        autocast: Autocast | None = None,
        notes: tuple[str, ...] = (),
    ) -> Pipeline:
        program = self.adapter.program(frame, interface, autocast)
        devices = [tensor.device for tensor in tensors_in(list(values))]
        device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        inputs = Inputs(tuple(values), tuple(program.placeholders))
        runner = Runner(Scenario((inputs,), device, device, autocast=()), self.reuse)
        step = Step("trace", program, policy=_WATCHED, notes=notes)
        return Pipeline.start(step, runner, Eager(), self.tolerance)

    def _finish(
        self,
        start: Pipeline,
        frames: Sequence[Frame],
        interface: Interface | None,
        autocast: Autocast | None,
        outcome: CompiledCall | None,
    ) -> Lowering:
        program = start.stages[0].program
        steps: list[StepSource] = []
        for before, frame in pairwise(frames):
            given = program
            if frame.module is not before.module and frame.level == "dynamo":
                program = self.adapter.program(frame, None, autocast)
            elif frame.module is not before.module:
                program = self.adapter.program(frame, interface)
            steps.append(_step(frame, given, program))
        if outcome is not None and frames[-1].error is None:
            steps.append(Backend("inductor", self.kernels, {program: outcome}))
        return Lowering(CheckedPipeline(start), steps, self.progress).resume()


def _outcome(record: Compile, key: str) -> CompiledCall:
    error = record.errors.get(key)
    return CompiledCall(error=error, compiled=False) if error else record.calls[key].outcome


def _step(frame: Frame, given: Program, program: Program) -> Recorded:
    lowered = [
        name
        for name, node in program.nodes.items()
        if is_stand_in(node.target) and name not in given.nodes
    ]
    reason = (
        f"{listed(lowered)} can run only as generated code, which the last stage checks; until "
        "then, the replaced nodes run"
    )
    # Code generation gives each output the strides that it was traced with.
    policy = _WATCHED if frame.level == "dynamo" else replace(_WATCHED, excused=("layout",))
    unchecked = (Reason("opaque", reason),) * bool(lowered)
    return Recorded(
        frame.name, policy=policy, frame=frame, given=given, program=program, unchecked=unchecked
    )


def _views(run: Run) -> dict[int, tuple[int, Tensor]]:
    """AOTAutograd rebuilds an output that aliases a written input, after the graph has run."""
    written = {
        storage_id(result.value): int(slot.key)
        for slot, result in run.results.items()
        if slot.kind == "input" and result.written and isinstance(result.value, Tensor)
    }
    return {
        int(slot.key): (written[storage_id(result.value)], result.value)
        for slot, result in run.outputs.items()
        if isinstance(result.value, Tensor)
        and is_plain(result.value)
        and storage_id(result.value) in written
    }

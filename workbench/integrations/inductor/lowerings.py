"""From the frames of one compile and the values of one call to judged pipelines."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from workbench import _torch
from workbench.checks.explain.explanation import finding_at, listed
from workbench.engine.backends.trial import differences, results_of
from workbench.engine.pipeline import Pipeline
from workbench.graph.dialects import is_stand_in
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.graph.snapshot import snapshot
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.backward import Autograd, fresh, joined
from workbench.integrations.inductor.graphs import Exchange, GraphCall
from workbench.integrations.inductor.interface import (
    Adapter,
    FrameInterface,
    input_descriptions,
    output_descriptions,
)
from workbench.integrations.inductor.kernels import kernels_only
from workbench.integrations.inductor.recorder import InductorRecorder
from workbench.integrations.inductor.whole import as_one_node, has_transforms
from workbench.integrations.judging import (
    WATCHED,
    WatchOptions,
    blaming_spans,
    errors_of,
    rewritten,
    with_findings,
    with_line,
    with_remarks,
    without_graph,
)
from workbench.recording.backend import Backend
from workbench.recording.recorder import Frame, Recorded
from workbench.recording.step import CompiledCall, Invocation, Step, StepSource
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.tensors.values import is_plain, storage_id

_NO_BACKWARD = "no backward pass ran, so only the forward graph is checked"
_SETTING = "; lowering.fixes() looks for a setting that avoids it"
_HIDDEN = Reason("opaque", "Inductor's passes did not run here, so they were not seen")
_NOT_JOINED = Reason("not_convertible", "the backward graph could not be joined to the forward one")
_DISTRIBUTED = Reason(
    "ranks", "Dynamo's graph takes DTensors, so checking begins after AOTAutograd"
)
_IN_WRAPPERS = (
    "the graph that AOTAutograd traced, its passes and its generated code are right, so the fault "
    "is in how AOTAutograd packs this graph's inputs and unpacks its results"
)


@dataclass
class JudgedGraph:
    """The pipelines of one graph, each under a word for the part of the compile that it covers."""

    call: GraphCall | None
    parts: dict[str, Pipeline] = field(default_factory=dict)
    # What the compiled code gave, beside what Dynamo's graph gives eagerly, where both are judged.
    pairs: list[tuple[Any, Any]] = field(default_factory=list)

    @property
    def first(self) -> str:
        return next(iter(self.parts))

    @property
    def errors(self) -> list[Finding]:
        return [finding for part in self.parts.values() for finding in errors_of(part)]


@dataclass(frozen=True)
class GraphJudge:
    """The maker of pipelines for one call of one graph."""

    api: SimpleNamespace
    adapter: Adapter
    options: WatchOptions
    call: GraphCall
    invocation: Invocation | None = None

    def judged(self) -> JudgedGraph:
        call, found = self.call, JudgedGraph(self.call)
        frames = call.graph.forward.frames
        early = [frame for frame in frames if frame.level == "dynamo"]
        late = frames[len(early) :]
        if any(map(_torch.is_dtensor, call.whole.inputs)):  # Its operators wait for other ranks.
            start = without_graph(self.options)
            found.parts["before AOTAutograd"] = with_remarks(start, 0, _DISTRIBUTED)
            if call.forward is not None:
                found.parts["after AOTAutograd"] = self._inner(late)
            return found
        start = self.start()
        run = start.judged[0].run
        assert run is not None
        count = len(run.outputs) + len(run.blocked)
        interface = self.adapter.plain_interface(early[-1].module, count, _views(run))
        starts = {frame.level: frame.module for frame in reversed(late)}.values()
        called = self._called(call.whole, "forward")
        if all(self.adapter.fits(module, interface) for module in starts):
            whole = self._finish(start, frames, interface, self._last(called))
            found.parts[""] = self._blaming_wrappers(whole, late)
        elif call.forward is not None:
            inner = self._inner(late)
            last = None if errors_of(inner) else self._wrappers(called)
            found.parts["before AOTAutograd"] = _in_wrappers(
                self._finish(start, early, None, last), "aot_autograd"
            )
            found.parts["after AOTAutograd"] = inner
        else:  # Nothing that Inductor made was called, so the later graph's inputs are unknown.
            raised = [replace(f, module=early[-1].module) for f in late if f.error]
            found.parts[""] = self._finish(start, [*early, *raised], None, self._last(called))
        if called and (results := results_of(called, run)):
            found.pairs += [(new.value, run.results[slot].value) for slot, new in results.items()]
        if call.graph.backward and call.backward and call.forward:
            self._add_backward(found, [frame for frame in late if frame.level == "joint"])
        elif any(frame.level == "joint" for frame in late):
            found.parts[found.first] = with_remarks(found.parts[found.first], 0, _NO_BACKWARD)
        if not call.graph.is_seen:
            found.parts[found.first] = with_remarks(found.parts[found.first], -1, _HIDDEN)
        return found

    def start(self) -> Pipeline:
        """Dynamo's graph alone."""
        return self._start(self._of_dynamo(self.call.graph.forward.frames[0]), self.call.whole)

    def _of_dynamo(self, frame: Frame) -> Program:
        program = self.adapter.program(frame, None, dict(self.call.autocast))
        is_whole = has_transforms(self.call.graph.forward.frames[0].module)
        return as_one_node(program, self.call.grad, self.call.needs_grad) if is_whole else program

    def _start(self, program: Program, exchange: Exchange) -> Pipeline:
        step = Step("trace", program, policy=WATCHED, invocation=self.invocation)
        return self.options.start(step, exchange.inputs, random_start=exchange.random_state)

    def _called(self, exchange: Exchange, direction: str) -> CompiledCall | None:
        error = self.call.graph.errors.get(direction)
        return CompiledCall(error=error, compiled=False) if error else exchange.called

    def _last(self, called: CompiledCall | None) -> "_Last | None":
        graph = self.call.graph
        if called is None:
            return None
        if graph.config is not None and (graph.forward.phases or not graph.is_seen):
            return _Last("inductor", kernels_only(self.api, graph.config), called)
        return _Last(internals.backend_name(graph.backend), graph.backend, called)

    def _wrappers(self, called: CompiledCall | None) -> "_Last | None":
        return None if called is None else _Last("aot_autograd", None, called)

    def _finish(
        self,
        start: Pipeline,
        frames: Sequence[Frame],
        interface: FrameInterface | None,
        last: "_Last | None",
        program: Program | None = None,
    ) -> Pipeline:
        """`program` is that of the first frame, if that is a stage of its own."""
        sources: list[StepSource] = []
        if program is not None:
            sources.append(_step(replace(frames[0], evidence={}), start.steps[0].program, program))
        program = program or start.steps[0].program
        for before, frame in pairwise(frames):
            given = program
            if frame.module is not before.module and frame.level == "dynamo":
                program = self._of_dynamo(frame)
            elif frame.module is not before.module:
                program = self.adapter.program(frame, interface)
            sources.append(_step(frame, given, program))
        if last is not None and frames[-1].error is None:
            function = last.function if self.options.narrows else None
            sources.append(Backend(last.name, function, {program: last.called}))
        pipeline = self.options.extended(start, sources)
        graph = self.call.graph
        recorder = graph.backward if frames[-1].level == "backward" else graph.forward
        return blaming_spans(_explained(pipeline, recorder or graph.forward))

    def _blaming_wrappers(self, whole: Pipeline, late: list[Frame]) -> Pipeline:
        """The last stage holds the work of AOTAutograd's wrappers too."""
        last = whole.judged[-1]
        own = [f for f in errors_of(whole) if f.stage_index == last.index and f.node is None]
        if not (own and last.step.compiler and self.call.forward) or errors_of(self._inner(late)):
            return whole
        return _in_wrappers(whole, last.name)

    def _inner(self, frames: list[Frame]) -> Pipeline:
        """From AOTAutograd's graph on, with the values that the generated code got and gave."""
        last, exchange = frames[-1].module, self.call.forward
        assert exchange is not None
        known, described = set(output_descriptions(frames[0].module)), output_descriptions(last)
        kept = [index for index, each in enumerate(described) if each and each in known]
        interface = FrameInterface(input_descriptions(last), [described[index] for index in kept])
        fitting = (i for i, f in enumerate(frames) if self.adapter.fits(f.module, interface))
        frames, called = frames[next(fitting, -1) :], exchange.called  # Freezing takes inputs away.
        if called and called.error is None:
            called = replace(called, outputs=tuple(called.outputs[index] for index in kept))
        start = self._start(self.adapter.program(frames[0], interface), exchange)
        # AOTAutograd makes the aliases among the results anew.
        pipeline = self._finish(start, frames, interface, self._last(called))
        return rewritten(pipeline, lambda finding: None if finding.kind == "aliasing" else finding)

    def _add_backward(self, found: JudgedGraph, joint: list[Frame]) -> None:
        recorder, exchange = self.call.graph.backward, self.call.backward
        assert recorder is not None and exchange is not None
        if joint:
            found.parts["joint"] = self._joint(found, joint, recorder)
        start = self._start(self.adapter.program(recorder.frames[0]), exchange)
        last = self._last(self._called(exchange, "backward"))
        found.parts["backward"] = self._finish(start, recorder.frames, None, last)

    def _joint(self, found: JudgedGraph, frames: list[Frame], backward: Any) -> Pipeline:
        """The joint passes again, and the partitioner, this time judged by the gradients."""
        call, forward = self.call, self.call.graph.forward
        assert call.forward is not None and call.backward is not None
        values: dict[Any, Any] = {}
        for exchange, recorder in ((call.backward, backward), (call.forward, forward)):
            described = input_descriptions(recorder.frames[-1].module)
            values |= zip(described, exchange.inputs, strict=True)
        inputs = [d for d in input_descriptions(frames[0].module) if d in values]
        outputs = [d for d in output_descriptions(frames[0].module) if d and d.is_grad()]
        interface, given = FrameInterface(inputs, outputs), [values[d] for d in inputs]
        exchange = replace(call.forward, inputs=tuple(given))
        program = self.adapter.program(frames[0], interface)
        start, first = self._start(program, exchange), None
        dynamo = found.parts[found.first].steps[0].program
        autograd = Autograd(dynamo, fresh(call.whole.inputs), call.needs_grad, inputs, outputs)
        eager = self._eager_gradients(autograd, start)
        if eager is not None:
            sent = call.backward.called.outputs if call.backward.called else ()
            real = dict(zip(output_descriptions(backward.frames[-1].module), sent, strict=False))
            found.pairs += [(real.get(d), value) for d, value in zip(outputs, eager, strict=True)]
            if self._differs(eager, start):  # Only then is eager autograd's own graph worth having.
                traced = snapshot(autograd.traced(given), lambda tensor: tensor)
                start, first = self._start(traced, exchange), program
        names = [_owner(each, dynamo) for each in outputs]
        halves = next(f for f in forward.frames if f.level == "forward"), backward.frames[0]
        both = joined(halves[0].module, halves[1].module)
        frames = [*frames, *([replace(halves[0], module=both, level="whole")] if both else [])]
        pipeline = _of_gradients(self._finish(start, frames, interface, None, first), names)
        return with_remarks(pipeline, -1, *[_NOT_JOINED] * (both is None))

    def _eager_gradients(self, autograd: Autograd, start: Pipeline) -> tuple[Any, ...] | None:
        """Without them, AOTAutograd's gradients are judged by those of the whole call."""
        if not autograd.fits or has_transforms(self.call.graph.forward.frames[0].module):
            return None
        scenario = start.scenario
        with scenario.entered():
            try:
                return autograd(*fresh(scenario.inputs.values))
            except RuntimeError:  # The graph writes to an input that needs a gradient.
                return None

    def _differs(self, eager: Any, start: Pipeline) -> bool:
        stage = start.judged[0]
        assert stage.run is not None
        results = None if stage.run.crashes else results_of(CompiledCall(eager), stage.run)
        runner, tolerance = start.judge.runner, self.options.tolerance
        return not results or bool(
            differences(results, stage.program, stage.run, runner, tolerance)[0]
        )


@dataclass(frozen=True)
class _Last:
    """The compiler that ends a pipeline, and what its real call gave."""

    name: str
    function: Any
    called: CompiledCall


def _in_wrappers(pipeline: Pipeline, name: str) -> Pipeline:
    """Lay the errors of one stage on AOTAutograd, at the nodes that give the wrong results."""
    own = [finding for finding in errors_of(pipeline) if finding.stage == name]
    stage = next((stage for stage in pipeline.judged if stage.name == "aot_autograd"), None)
    if stage is None:
        return pipeline
    results, moved = stage.run.results if stage.run else {}, []
    for finding in own:
        node = next((results[slot].node for slot in sorted(finding.slots) if slot in results), None)
        lines = [finding.cause.splitlines()[0], _IN_WRAPPERS]
        located = finding_at(finding.kind, stage.program, node, lines)
        moved.append(replace(located, slots=finding.slots, raised=finding.raised))
    return with_findings(rewritten(pipeline, lambda f: None if f in own else f), stage.index, moved)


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
    policy = WATCHED if frame.level == "dynamo" else replace(WATCHED, excused=("layout",))
    if frame.level == "whole":  # The engine gives each gradient storage of its own.
        policy = replace(policy, excused=("layout", "aliasing"))
    policy = replace(policy, is_builtin="custom" not in frame.name or frame.level == "dynamo")
    unchecked = (Reason("opaque", reason),) * bool(lowered)
    return Recorded(
        frame.name, policy=policy, frame=frame, given=given, program=program, unchecked=unchecked
    )


def _explained(pipeline: Pipeline, recorder: InductorRecorder) -> Pipeline:
    """With the patterns that matched at a finding's nodes, and where to turn for a remedy."""
    frames = {
        stage.index: recorder.frames.index(source.frame)
        for stage, source in zip(pipeline.judged[1:], pipeline.sources, strict=True)
        if isinstance(source, Recorded) and source.frame in recorder.frames
    }
    blamed_patterns: list[tuple[int, Finding]] = []

    def explained(finding: Finding) -> Finding | None:
        stage, nodes = pipeline.judged[finding.stage_index], {*finding.sites, *finding.related}
        if finding.kind == "stale_meta" and finding.detail == "missing":
            return None  # Inductor fills that in.
        is_code = stage.name == "inductor" and finding.severity == "error"
        if is_code and finding.node and is_stand_in(stage.program.nodes[finding.node].target):
            origin = next(s for s in pipeline.judged if finding.node in s.program.nodes)
            line = "this node is the work of a lowering pattern, and differs once it is compiled"
            blamed_patterns.append((origin.index, replace(with_line(finding, line), related=())))
            return None
        matches = [m for m in recorder.matches if m[0] == frames.get(stage.index)]
        names = dict.fromkeys(name for _, name, made in matches if not nodes.isdisjoint(made))
        if names := names or dict.fromkeys(name for _, name, _ in matches):
            return with_line(finding, f"the pattern that matched is {' or '.join(names)}")
        return replace(finding, help=(finding.help + _SETTING).lstrip("; ")) if is_code else finding

    pipeline = rewritten(pipeline, explained)
    for index, finding in dict.fromkeys(blamed_patterns):
        pipeline = with_findings(pipeline, index, [finding])
    return pipeline


def _owner(gradient: Any, dynamo: Program) -> str:
    index = getattr(gradient.grad_of, "idx", None)
    return str(gradient.grad_of.expr()) if index is None else dynamo.placeholders[index]


def _of_gradients(pipeline: Pipeline, names: Sequence[str]) -> Pipeline:
    """The outputs of a joint graph are the gradients of these inputs."""

    def relabelled(finding: Finding) -> Finding:
        cause = re.sub(
            r"output\[(\d+)\]", lambda m: f"the gradient of `{names[int(m[1])]}`", finding.cause
        )
        is_autograd = finding.stage in ("aot_autograd", "partition")
        is_wrong = is_autograd and finding.kind in ("values", "nonfinite")
        return replace(finding, cause=cause, kind="gradient" if is_wrong else finding.kind)

    return rewritten(pipeline, relabelled)


def lost_error(pipeline: Pipeline) -> Pipeline:
    """For a graph that raises as Dynamo gave it, and raises nothing once it is compiled."""
    for fault in pipeline.judged[-1].faults:
        crash = fault.finding
        if crash.kind != "crash" or crash.stage_index or crash.raised is None:
            continue
        stage = pipeline.judged[fault.repaired_at or -1]
        sites = pipeline.judged[stage.index - 1].faults
        olds = next(f.nodes for f in sites if f.finding.id == crash.id)
        nodes = stage.lineage.descendants(olds) & stage.program.nodes.keys()
        node = max(nodes, key=stage.program.order.__getitem__, default=None)
        lines = [
            f"eager raises {crash.raised}",
            f"that is at `{crash.node}`",
            "from this stage on nothing is raised, and the compiled function returns a result",
        ]
        lost = finding_at("crash", stage.program, node, lines)
        title = f"pass {stage.index} `{stage.name}` loses the error of `{crash.node}`"
        remedy = "check this input yourself: the compiled code does not"
        lost = replace(lost, title=title, help=remedy, detail=f"lost {crash.raised.type_name}")
        pipeline = rewritten(pipeline, lambda f, crash=crash: None if f.id == crash.id else f)  # type: ignore[misc]
        return with_findings(pipeline, stage.index, [lost])
    return pipeline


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

"""The steps of one compile, with the values of one call, as pipelines for the judge."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from workbench.api.options import Options
from workbench.engine.backends.trial import OF_STORAGE, aligned, compare_with_graph
from workbench.engine.pipeline import Pipeline
from workbench.errors import listed
from workbench.graph.dialects import is_stand_in
from workbench.graph.program import Program
from workbench.graph.run import Run, Slot, opaque_run
from workbench.graph.snapshot import snapshot
from workbench.integrations.inductor.backward import Autograd, fresh, joined
from workbench.integrations.inductor.compiled import backend_name
from workbench.integrations.inductor.draws import Draws, uses_own_generator
from workbench.integrations.inductor.graph_records import Exchange, GraphCall
from workbench.integrations.inductor.interface import (
    Adapter,
    FrameInterface,
    input_descriptions,
    output_descriptions,
)
from workbench.integrations.inductor.kernels import kernels_only
from workbench.integrations.inductor.recorder import InductorRecorder
from workbench.integrations.inductor.whole import as_one_node, has_transforms
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.recording.backend import Backend
from workbench.recording.hooks.recorder import Frame, RecordedPass
from workbench.recording.step import Compiler, Eager, Invocation, StepSource, TraceStep
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.tensors.comparison import equal
from workbench.tensors.values import is_inexact, is_plain, storage_id
from workbench.watching.judging import (
    WATCHED,
    errors_of,
    extended,
    started,
    without_graph,
)
from workbench.watching.side_effects import draws_random_numbers

_NO_BACKWARD = "no backward pass ran, so only the forward graph is checked"
_SETTING = "lowering.fixes() looks for a setting that avoids it"
_HIDDEN = Reason("opaque", "Inductor's passes did not run here, so they were not seen")
_NOT_JOINED = Reason("not_convertible", "the backward graph could not be joined to the forward one")
_DISTRIBUTED = Reason(
    "ranks", "Dynamo's graph takes DTensors, so checking begins after AOTAutograd"
)
_IN_WRAPPERS = (
    "the graph that AOTAutograd traced, its passes and its generated code are right, so the fault "
    "is in how AOTAutograd packs this graph's inputs and unpacks its results"
)
# Layout and aliasing are waived inside AOTAutograd, which sets both anew on the way out.
_OF_GRADIENTS = OF_STORAGE | {"zero_signs"}

_Last = tuple[str, Compiler]  # The stage that ends a pipeline.


@dataclass(eq=False)
class GraphParts:
    """The pipelines of one graph, each under a word for the part of the compile that it covers."""

    call: GraphCall | None
    parts: dict[str, CheckedPipeline] = field(default_factory=dict)

    @property
    def first(self) -> CheckedPipeline:
        return next(iter(self.parts.values()))

    @property
    def errors(self) -> list[Finding]:
        return [finding for part in self.parts.values() for finding in errors_of(part)]

    def add(self, part: str, pipeline: Pipeline, *gaps: Reason) -> None:
        self.parts[part] = CheckedPipeline(pipeline, unreached=gaps)


@dataclass(frozen=True)
class GraphSteps:
    """The maker of pipelines for one call of one graph."""

    api: SimpleNamespace
    adapter: Adapter
    options: Options
    call: GraphCall
    invocation: Invocation | None = None
    narrows: bool = True  # Whether a fault in compiled code is narrowed down to a node.
    eager_raises: bool = False
    seeds_from: Sequence[Frame] = ()  # Those of a private compile, if the real one was not seen.

    @cached_property
    def _adapter(self) -> Adapter:
        """An adapter that gives graphs this call's attributes and its code's random numbers."""
        graph = self.call.graph
        frames = self.seeds_from or graph.forward.frames
        draws = Draws(frames) if uses_own_generator(frames) else None
        return replace(self.adapter, draws=draws, swap=graph.swap(self.call.whole.held))

    @cached_property
    def _has_transforms(self) -> bool:
        return has_transforms(self.call.graph.forward.frames[0].module)

    def parts(self) -> GraphParts:
        call, found = self.call, GraphParts(self.call)
        frames = call.graph.forward.frames
        early = [frame for frame in frames if frame.level == "dynamo"]
        late = frames[len(early) :]
        if call.takes_dtensors:  # Its operators wait for other ranks.
            found.add("before AOTAutograd", without_graph(self.options), _DISTRIBUTED)
            if call.forward is not None:
                found.add("after AOTAutograd", self._inner(late))
            return found
        joint = [frame for frame in late if frame.level == "joint"]
        has_backward = bool(call.graph.backward and call.backward and call.forward)
        start = self.start((_NO_BACKWARD,) if joint and not call.has_gradients else ())
        self._add_forward(found, start, early, late)
        if has_backward:
            self._add_backward(found, joint)
        return found

    @property
    def words(self) -> str:
        return f"this is {self.invocation.words}\n" if self.invocation else ""

    def brief(self, name: str = "", culprit: str = "", remedy: str = "") -> Pipeline:
        """The compiled code against Dynamo's graph, with no stage between them."""
        start, graph = self.start(), self.call.graph
        compiler = Compiler(
            None, self._whole_call(trusts_parts=False), culprit=culprit, help=remedy
        )
        name = name or backend_name(graph.backend)
        return extended(
            self.options, start, [Backend.seen(name, start.steps[0].program, compiler, WATCHED)]
        )

    def start(self, notes: tuple[str, ...] = ()) -> Pipeline:
        """A pipeline with only Dynamo's graph."""
        program, whole = self._of_dynamo(self.call.graph.forward.frames[0]), self.call.whole
        returns = whole.called is not None and whole.called.error is None
        return self._start(program, whole, Eager(notes=notes, raises=self.eager_raises and returns))

    def _add_forward(
        self, found: GraphParts, start: Pipeline, early: list[Frame], late: list[Frame]
    ) -> None:
        call, run = self.call, start.judged[0].run
        assert run is not None
        gaps = [] if call.graph.is_seen else [_HIDDEN]
        interface = self._adapter.plain_interface(early[-1].module, run.output_count, _views(run))
        starts = {frame.level: frame.module for frame in reversed(late)}.values()
        last = self._last(self._whole_call(), "forward")
        if all(self._adapter.fits(module, interface) for module in starts):
            whole = self._finish(start, [*early, *late], interface, last)
            if last and self._is_in_wrappers(whole, late):
                seen, generated = last[1].seen, last[1].generated
                code = Compiler(None, seen, None, _IN_WRAPPERS, "aot_autograd", generated=generated)
                source = Backend.seen(last[0], whole.steps[-1].program, code, WATCHED)
                whole = extended(self.options, whole.graphs, [source])
            return found.add("", whole, *gaps)
        if call.forward is None:  # Nothing of Inductor's was called, so its inputs are unknown.
            raised = [replace(f, module=early[-1].module) for f in late if f.error]
            return found.add("", self._finish(start, [*early, *raised], None, last), *gaps)
        inner = self._inner(late)
        wrappers = None
        if last and not errors_of(inner):
            wrappers = "aot_autograd", Compiler(None, last[1].seen, culprit=_IN_WRAPPERS)
        found.add("before AOTAutograd", self._finish(start, early, None, wrappers), *gaps)
        return found.add("after AOTAutograd", inner)

    def _is_in_wrappers(self, whole: Pipeline, late: list[Frame]) -> bool:
        """Whether the last stage's error lies in AOTAutograd's wrappers, and not in the code."""
        last = whole.judged[-1]
        own = [f for f in errors_of(whole) if f.stage_index == last.index and f.kind != "layout"]
        is_open = any(f.node is None or f.kind in ("aliasing", "gradient") for f in own)
        if not (is_open and last.is_compiled and self.call.forward):
            return False
        return not errors_of(replace(self, narrows=False)._inner(late))

    def _whole_call(self, trusts_parts: bool = True) -> Run | None:
        """The call's results, with the gradients that no lowering of the backward pass covers."""
        call, called = self.call, self.call.whole.called
        if called is None or called.error or self._has_transforms:
            return called
        real = call.with_gradients(called)
        if trusts_parts and self._passes_gradients_on(real):
            real = replace(real, gradients={}, cotangents={})
        is_cut = any(is_inexact(r.value) and not r.needs_grad for r in real.outputs.values())
        return real if real.cotangents or (is_cut and any(call.needs_grad)) else called

    def _passes_gradients_on(self, real: Run) -> bool:
        """Whether the caller got the gradients that the backward graph gave, and all of them."""
        backward, tap = self.call.backward, self.call.tap
        if not (backward and backward.called and backward.called.outputs):
            return False
        made = [result.value for result in backward.called.outputs.values()]
        if tap and tap.has_all and sum(each is not None for each in made) > len(tap.leaving):
            return False
        gradients = (each for each in real.gradients.values() if each.any())
        return all(any(equal(gradient, each) for each in made) for gradient in gradients)

    def _of_dynamo(self, frame: Frame) -> Program:
        program = self._adapter.program(frame, None, dict(self.call.autocast))
        call = self.call
        return as_one_node(program, call.grad, call.needs_grad) if self._has_transforms else program

    def _start(
        self, program: Program, exchange: Exchange, eager: Eager | None = None, **modes: Any
    ) -> Pipeline:
        step = TraceStep("trace", program, policy=WATCHED, invocation=self.invocation)
        call = self.call
        if call.graph.draws is None and (call.whole.drew or call.whole.called is None):
            assert call.graph.module is not None
            call.graph.draws = draws_random_numbers(call.graph.module, call.whole.inputs)
        random_start = exchange.random_state if call.graph.draws else None
        modes |= {"random_start": random_start, "precision": call.precision, "gradients": False}
        return started(self.options, step, exchange.inputs, eager, **modes)

    def _last(self, called: Run | None, direction: str) -> _Last | None:
        graph = self.call.graph
        error = graph.errors.get(direction)
        if called is None and error is None:
            return None
        name, function, remedy = backend_name(graph.backend), graph.backend, ""
        if graph.config is not None and (graph.forward.phases or not graph.is_seen):
            name, function, remedy = "inductor", kernels_only(self.api, graph.config), _SETTING
        seen = None if error else called
        recorder = graph.backward if direction == "backward" else graph.forward
        generated = tuple(recorder.generated if recorder else ())
        function = function if self.narrows else None
        return name, Compiler(function, seen, error, help=remedy, generated=generated)

    def _finish(
        self,
        start: Pipeline,
        frames: Sequence[Frame],
        interface: FrameInterface | None,
        last: _Last | None,
        waived: frozenset[Any] = frozenset(),
        program: Program | None = None,
    ) -> Pipeline:
        """Add a stage for each later frame. With `program`, the first frame makes one too."""
        graph, sources = self.call.graph, list[StepSource]()
        recorder = (frames[-1].level == "backward" and graph.backward) or graph.forward
        if program is not None:
            first = replace(frames[0], evidence={})
            sources.append(_step(first, start.steps[0].program, program, recorder, waived))
        program = program or start.steps[0].program
        for before, frame in pairwise(frames):
            given = program
            if frame.module is not before.module and frame.level == "dynamo":
                program = self._of_dynamo(frame)
            elif frame.module is not before.module:
                program = self._adapter.program(frame, interface)
            sources.append(_step(frame, given, program, recorder, waived))
        if last is not None and frames[-1].error is None:
            sources.append(Backend.seen(last[0], program, last[1], replace(WATCHED, waived=waived)))
        return extended(self.options, start, sources)

    def _inner(self, frames: list[Frame]) -> Pipeline:
        """The stages after AOTAutograd, on the values that the generated code got and gave."""
        last, exchange = frames[-1].module, self.call.forward
        assert exchange is not None
        known, described = set(output_descriptions(frames[0].module)), output_descriptions(last)
        kept = [index for index, each in enumerate(described) if each and each in known]
        interface = FrameInterface(input_descriptions(last), [described[index] for index in kept])
        fitting = (i for i, f in enumerate(frames) if self._adapter.fits(f.module, interface))
        frames, called = frames[next(fitting, -1) :], exchange.called  # Freezing takes inputs away.
        if called and called.error is None:
            state = {slot: r.value for slot, r in called.results.items() if slot.kind != "output"}
            called = opaque_run([called.results[Slot("output", i)].value for i in kept], state)
        start = self._start(self._adapter.program(frames[0], interface), exchange)
        return self._finish(start, frames, interface, self._last(called, "forward"), OF_STORAGE)

    def _add_backward(self, found: GraphParts, joint: list[Frame]) -> None:
        recorder, exchange = self.call.graph.backward, self.call.backward
        assert recorder is not None and exchange is not None
        if joint:
            self._add_joint(found, joint, recorder)
        start = self._start(self._adapter.program(recorder.frames[0]), exchange)
        last = self._last(exchange.called, "backward")
        found.add("backward", self._finish(start, recorder.frames, None, last, _OF_GRADIENTS))

    def _add_joint(self, found: GraphParts, frames: list[Frame], backward: Any) -> None:
        """Add the joint passes again, and the partitioner, this time judged by the gradients."""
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
        program, dynamo = self._adapter.program(frames[0], interface), found.first.pipeline.steps[0]
        names = tuple(_owner(each, dynamo.program) for each in outputs)
        start, first = self._start(program, exchange, gradients_of=names), None
        autograd = Autograd(
            dynamo.program, fresh(call.whole.inputs), call.needs_grad, inputs, outputs
        )
        # Eager's gradients tell nothing if its forward pass drew other numbers, or was wrong.
        before = [stage.result for stage in found.first.pipeline.stages]
        is_apart = found.errors or any(g.kind == "random" for r in before for g in r.unchecked)
        eager = None if is_apart else self._eager_gradients(autograd, start)
        # Only where they differ is eager autograd's own graph worth having.
        if eager is not None and self._differs(eager, start):
            traced = snapshot(autograd.traced(given), lambda tensor: tensor)
            start, first = self._start(traced, exchange, gradients_of=names), program
        halves = next(f for f in forward.frames if f.level == "forward"), backward.frames[0]
        both = joined(halves[0].module, halves[1].module)
        if both:
            frames = [*frames, replace(halves[0], module=both, level="whole")]
        pipeline = self._finish(start, frames, interface, None, _OF_GRADIENTS, first)
        gaps = [_NOT_JOINED] if both is None else []
        found.add("joint", pipeline, *gaps)

    def _eager_gradients(self, autograd: Autograd, start: Pipeline) -> tuple[Any, ...] | None:
        """Eager autograd's gradients for the joint graph's inputs, or None if it cannot run."""
        if not autograd.fits or self._has_transforms:
            return None
        scenario = start.scenario
        with scenario.entered():
            try:
                return autograd(*fresh(scenario.inputs.values))
            except RuntimeError:  # The graph writes to an input that needs a gradient.
                return None

    def _differs(self, eager: Any, start: Pipeline) -> bool:
        """Whether the joint graph's gradients may differ from eager's by more than rounding."""
        stage = start.judged[0]
        assert stage.run is not None
        if stage.run.crashes:
            return True
        terms = start.judge.runner, self.options.tolerance, _OF_GRADIENTS
        both, _ = compare_with_graph(
            aligned(opaque_run(eager), stage.run), stage.program, stage.run, *terms
        )
        # A joint graph that works in a coarser type would be excused by its own noise.
        is_coarse = bool(self.call.autocast) and any(
            r.result == "rounding" for r in both.record("")
        )
        return bool(both.errors) or is_coarse


def _step(
    frame: Frame,
    given: Program,
    program: Program,
    recorder: InductorRecorder,
    waived: frozenset[Any],
) -> RecordedPass:
    lowered = [
        n for n, node in program.nodes.items() if is_stand_in(node.target) and n not in given.nodes
    ]
    reason = (
        f"{listed(lowered)} can run only as generated code, which the last stage checks; until "
        "then, the replaced nodes run"
    )
    # Inductor fills metadata in, and code generation gives each output its traced strides.
    waived |= {"missing_metadata"} if frame.level == "dynamo" else {"missing_metadata", "strides"}
    policy = replace(
        WATCHED,
        is_builtin="custom" not in frame.name or frame.level == "dynamo",
        waived=waived,
        derives_gradients=waived >= _OF_GRADIENTS and frame.name in ("aot_autograd", "partition"),
    )
    position = recorder.frames.index(frame) if frame in recorder.frames else None
    patterns = tuple(
        (name, frozenset(made)) for at, name, made in recorder.matches if at == position
    )
    return RecordedPass(
        frame.name,
        policy=policy,
        frame=frame,
        given=given,
        program=program,
        unchecked=(Reason("opaque", reason),) if lowered else (),
        patterns=patterns,
    )


def _owner(gradient: Any, dynamo: Program) -> str:
    index = getattr(gradient.grad_of, "idx", None)
    return str(gradient.grad_of.expr()) if index is None else dynamo.placeholders[index]


def _views(run: Run) -> dict[int, tuple[int, Tensor]]:
    """The outputs that alias a written input. AOTAutograd rebuilds them after the graph has run."""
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

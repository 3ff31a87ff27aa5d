"""From a model and its calls to judged graphs, ready for the user's passes."""

import contextlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from torch import nn
from torch.export import ExportedProgram

from workbench.api.options import Options
from workbench.engine.decomposition import decomposed
from workbench.engine.pipeline import Pipeline
from workbench.engine.ranks import together
from workbench.errors import WorkbenchError
from workbench.execution.lockstep import works_together
from workbench.execution.placement import resolve_device
from workbench.execution.runner import Runner
from workbench.investigate.scenarios.calls.assignment import Assignment, TracedGraph
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.investigate.scenarios.probes.admission import Admission
from workbench.investigate.scenarios.probes.probe_set import ProbeSet
from workbench.recording.capture.capturer import Capturer
from workbench.recording.capture.dynamic_shapes import NotDynamic, resolve_shapes, varying_shapes
from workbench.recording.capture.interface import Arguments
from workbench.recording.capture.joint import label_joint
from workbench.recording.capture.saved_state import SavedState
from workbench.recording.capture.sequence import Calls, CallStart, record_calls
from workbench.recording.capture.source import is_taken_as_it_is, module_of
from workbench.recording.passes.decompose import Decomposition
from workbench.recording.step import Step
from workbench.views.progress import Progress


@dataclass
class Tracing:
    """The options of one call of `debug`, and the graphs that it has traced."""

    source: nn.Module | ExportedProgram
    dynamic_shapes: Any
    strict: bool
    decomposes: bool
    table: Mapping[Any, Any] | None
    options: Options
    bar: Progress
    _checked: dict[Step, CheckedPipeline] = field(default_factory=dict)
    _decompositions: dict[Step, Decomposition] = field(default_factory=dict)

    def start(self, arguments: Arguments | None, calls: Calls | None) -> CheckedPipeline:
        """The stage `trace`."""
        self.bar.begin("trace")
        self._model = module_of(self.source)
        if calls is None:
            assert arguments is not None
            shapes = resolve_shapes(self.dynamic_shapes, self._model, arguments)
            pipeline = self._trace(Capturer(self.source, self._model, arguments), shapes)
            return self._checked[pipeline.steps[0]]
        return self._sequence(arguments, calls)

    def decomposition(self, traced: CheckedPipeline) -> Decomposition:
        """The pass that follows the stage `trace`, for every graph."""
        own = self._decompositions[traced.pipeline.steps[0]]
        others = {trace: each for trace, each in self._decompositions.items() if each is not own}
        return replace(own, of_other_graphs=others)

    def decompose(self, traced: CheckedPipeline) -> CheckedPipeline:
        """With the stage `decompose` in every graph."""
        self.bar.begin("decompose")
        others = []
        for other in traced.others:
            trace = other.pipeline.steps[0]
            others.append(other.at(decomposed(other.pipeline, self._decompositions[trace])))
            self._decompositions[trace] = cast(Decomposition, others[-1].pipeline.sources[0])
        pipeline = decomposed(traced.pipeline, self.decomposition(traced))
        return replace(traced, pipeline=pipeline, others=tuple(others))

    def _sequence(self, arguments: Arguments | None, calls: Calls) -> CheckedPipeline:
        """Without `args`, the graph that takes the most calls is the one to show."""
        model, given = self._model, None
        first = arguments or (None if callable(calls) else (calls[0].args, calls[0].kwargs))
        if first is not None:
            self.dynamic_shapes = resolve_shapes(self.dynamic_shapes, model, first)
        state = SavedState(model)
        starts = record_calls(model, calls, state)
        if first is None:
            self.dynamic_shapes = resolve_shapes(self.dynamic_shapes, model, starts[0].arguments)
        with state.everything_restored():
            if arguments is not None:
                example = CallStart.of(model, arguments, state)
                given = self._trace_calls([example, *(s for s in starts if s.form == example.form)])
            assignment = Assignment(self._trace_calls, given)
            sequence = assignment.sequence(starts, self.bar.begin)
        counts = Counter(run.trace for run in sequence.runs)
        shown = self._checked.pop(sequence.given or counts.most_common(1)[0][0])
        return replace(shown, calls=sequence, others=tuple(self._checked.values()))

    def _trace_calls(self, starts: Sequence[CallStart]) -> TracedGraph:
        start = starts[0]

        def traced(shapes: Any) -> TracedGraph:
            capturer = Capturer(self.source, self._model, start.arguments, start.state)
            return TracedGraph(capturer, self._trace(capturer, shapes), start)

        with start.entered():
            if self.dynamic_shapes is not None and not self._checked:
                return traced(self.dynamic_shapes)
            shapes = varying_shapes(self._model, [each.arguments for each in starts])
            if shapes is not None and not is_taken_as_it_is(self.source, not self.decomposes):
                with contextlib.suppress(NotDynamic):  # Each size then gets a graph.
                    return traced(shapes)
            return traced(None)

    def _trace(self, capturer: Capturer, shapes: Any) -> Pipeline:
        options = self.options
        home, target = capturer.device, resolve_device(options.device, capturer.device)
        step, inputs = capturer.capture(shapes, not self.decomposes, self.strict)
        self.bar.end()
        program = step.program
        if works_together(program) and target != home:
            if options.device is not None:
                raise WorkbenchError(
                    f"the model's collectives run on {home}, and cannot move to {target}",
                    "leave `device` out",
                )
            target = home
        runner = Runner(options.scenario(inputs, home, target), options.reuse)
        run = together(runner, program, partial(runner.run, program))
        label_joint(program, run, runner)
        reference = partial(capturer.reference, program, run)
        eager = together(runner, program, reference, partial(capturer.run_eager, program))
        if options.gradients and capturer.is_traced and eager.run and not works_together(program):
            step = replace(step, unchecked=(*step.unchecked, *capturer.lost_derivatives()))
        pipeline = Pipeline.start(
            step, runner, eager, options.tolerance, options.memory_budget, run
        )
        pipeline, probes = replace(pipeline, checks=options.checks).asking_home(), None
        # The user's own probes are for the first graph.
        if options.probe is not None and (isinstance(options.probe, int) or not self._checked):
            self.bar.begin("choosing probes")
            admitted = Admission(capturer, pipeline).choose(options.probe, shapes, self.bar.tick)
            probes = ProbeSet.of(admitted, self.table is None)
        self._checked[step] = CheckedPipeline(pipeline, probes)
        self._decompositions[step] = Decomposition.of(self.table, inputs, capturer.recorded)
        return pipeline

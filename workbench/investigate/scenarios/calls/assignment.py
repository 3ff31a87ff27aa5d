"""Giving each call a graph. One that no graph takes, such as a prefill, gets its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from workbench.checks import plain
from workbench.checks.baked import with_baked_value
from workbench.engine.faults import placed_in
from workbench.engine.pipeline import Pipeline
from workbench.engine.ranks import from_all_ranks, together
from workbench.errors import WorkbenchError
from workbench.execution.scenario import StatefulInputs
from workbench.graph.run import Run, Slot, same_results
from workbench.investigate.scenarios.calls.call_run import CallRun
from workbench.investigate.scenarios.calls.call_sequence import CallSequence, describe_call
from workbench.recording.capture.capturer import Capturer
from workbench.recording.capture.objects import copy_arguments
from workbench.recording.capture.sequence import CallStart
from workbench.results.probe import Probe
from workbench.results.reasons import Reason
from workbench.results.stage import Fault, StageResult
from workbench.tensors.comparison import equal
from workbench.tensors.storage import Copier

MOST_GRAPHS = 16


@dataclass(frozen=True, eq=False)
class TracedGraph:
    """A graph, and the call that it was traced with."""

    capturer: Capturer
    pipeline: Pipeline
    start: CallStart


class Assignment:
    """The graphs that a sequence needs, and each call's record. It moves the model's state about.

    `trace` makes a graph of the first of some calls, with the sizes that vary among them left open.
    """

    def __init__(
        self, trace: Callable[[Sequence[CallStart]], TracedGraph], given: TracedGraph | None
    ) -> None:
        self._trace, self._given = trace, given
        self.graphs = [given] if given else []
        self._calls: list[CallRun] = []
        self._left: list[dict[Slot, Any]] = []  # What each call returned or wrote.

    def sequence(self, starts: Sequence[CallStart], begin: Callable[[str], None]) -> CallSequence:
        unchecked = []
        for position, start in enumerate(starts):
            begin(words := describe_call(position, len(starts)))
            if any(self._take(graph, start, words) for graph in reversed(self.graphs)):
                continue
            if self.graphs and not self.graphs[0].capturer.is_traced:
                raise WorkbenchError(
                    f"the given graph does not take the inputs of {words}",
                    "export it with `dynamic_shapes` that cover every call, or pass the module",
                )
            if len(self.graphs) == MOST_GRAPHS:
                text = (
                    f"{words} and those after it did not run: they need over {MOST_GRAPHS} graphs"
                )
                unchecked.append(Reason("calls", text))
                break
            self.graphs.append(self._trace([s for s in starts[position:] if s.form == start.form]))
            self._take(self.graphs[-1], start, words)
        given = self._given.pipeline.steps[0] if self._given else None
        last = (replace(run, is_last=True) for run in self._calls[-1:])
        return CallSequence((*self._calls[:-1], *last), given, tuple(unchecked))

    def _take(self, graph: TracedGraph, start: CallStart, words: str) -> bool:
        capturer, judge, trace = graph.capturer, graph.pipeline.judge, graph.pipeline.steps[0]
        program, is_own = trace.program, start is graph.start
        may_fit = start.form == graph.start.form or not capturer.is_traced
        fits = is_own or (may_fit and capturer.accepts(program, start.arguments))
        if not all(from_all_ranks(program, fits)):
            return False
        given = capturer.inputs(program, start.arguments)
        with start.entered():
            inputs = StatefulInputs(given.values, given.names, capturer.changed_tensors(program))
            runner = judge.runner.but(calls=(inputs,), is_example=False)
            runner = runner.on(runner.scenario.home) if runner.scenario.is_away else runner
            run = together(runner, program, partial(runner.run, program))
        reference = partial(capturer.reference, program, run, start)
        eager = together(runner, program, reference, partial(capturer.run_call, program, start))
        of_trace, first = None, graph.pipeline.judged[0]
        if eager.run and not (run.crashes or eager.unchecked):
            report = plain.against_eager(eager.run, program, run, runner, judge.tolerance)
            if not capturer.recorded:
                report = with_baked_value(report, eager.run, program, run, runner)
            faults = tuple(Fault(placed_in(first, f), frozenset()) for f in report.findings)
            of_trace = StageResult(0, first.name, faults, report.compared)
        # A recording holds for one run, and has the Python branches and numbers of that.
        is_same = eager.run is None or eager.unchecked or same_results(eager.run, run)
        fits = is_own or not capturer.recorded or bool(is_same and not run.crashes)
        if not all(from_all_ranks(program, fits)):
            return False
        args, kwargs = copy_arguments(start.arguments, Copier())
        probe = Probe(words, "call", args, kwargs, inputs.values, call=len(self._calls))
        own: dict[str, Any] = {"trace": trace, "inputs": inputs, "of_trace": of_trace}
        self._calls.append(CallRun(probe, eager, sources=self._sources(run), **own))
        results = (eager.run or run).results
        left = (slot for slot, r in run.results.items() if r.written or slot.kind == "output")
        self._left.append({slot: results[slot].value for slot in left if slot in results})
        return True

    def _sources(self, run: Run) -> dict[Slot, tuple[int, Slot]]:
        """Where each input and attribute comes from. By value, since a caller may clone it."""
        found = {}
        for slot, result in run.results.items():
            if slot.kind == "output" or not isinstance(result.initial, Tensor):
                continue
            candidates = (
                (position, other)
                for position, left in reversed(list(enumerate(self._left)))
                for other in _possible_sources(slot, left)
                if _is_same(left[other], result.initial)
            )
            if source := next(candidates, None):
                found[slot] = source
        return found


def _possible_sources(slot: Slot, left: dict[Slot, Any]) -> list[Slot]:
    """The slot itself, and for an input all that an earlier call handed to the caller."""
    own = [slot] if slot in left else []
    return own + [other for other in left if slot.kind == "input" and other.kind != "attribute"]


def _is_same(value: Any, tensor: Tensor) -> bool:
    return isinstance(value, Tensor) and value.dtype == tensor.dtype and equal(value, tensor)

"""Comparing two lowerings to their ends, and finding the pass at which their behaviour diverges."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile
from typing import NamedTuple

from workbench.engine.pipeline import Pipeline
from workbench.errors import WorkbenchError
from workbench.execution.scenario import StatefulInputs
from workbench.graph.program import Program
from workbench.investigate.compare.programs import SavedCall, Subject, judged, obstacle, worst
from workbench.investigate.scenarios.calls.call_run import traced_paths
from workbench.investigate.scenarios.checked import CheckedPipeline
from workbench.lineage.alignment import same_up_to_names
from workbench.recording.step import CompiledStep, FailedStep, Step
from workbench.results.reasons import Reason
from workbench.results.stage import verdict_of
from workbench.tensors.comparison import Tolerance

_COMPILED = Reason("opaque", "the code that was generated from the last graphs is not compared")

Adjust = Callable[[Subject, Subject], tuple[Subject, Subject]]  # To the user's inputs and device.


@dataclass(frozen=True)
class LoweredGraph:
    """One traced graph of a lowering, with its stages and the calls that it took."""

    name: str
    pipeline: Pipeline
    calls: tuple[SavedCall, ...] = ()
    title: str = ""  # Which of several it is.

    def at(self, index: int) -> Subject:
        traced, program = self.pipeline.steps[0].program, self.pipeline.steps[index].program
        paths = traced_paths(program, traced) if self.calls else {}
        calls = []
        for probe, inputs in self.calls:
            state = {path: inputs.state[old] for path, old in paths.items() if old in inputs.state}
            calls.append((probe, replace(inputs, state=state)))
        return Subject(self.name, program, self.pipeline.scenario, traced, tuple(calls))


def graphs_of(checked: CheckedPipeline, name: str, title: str = "") -> list[LoweredGraph]:
    """A lowering's traced graphs. Calls may need several, which come in the order of first use."""
    if checked.calls is None:
        return [LoweredGraph(name, checked.pipeline, title=title)]
    pipelines = {each.pipeline.steps[0]: each.pipeline for each in (checked, *checked.others)}
    calls: dict[Pipeline, list[SavedCall]] = {}
    if checked.calls.given:
        example = pipelines[checked.calls.given].scenario.inputs
        calls[pipelines[checked.calls.given]] = [
            (None, StatefulInputs(example.values, example.names, {}))
        ]
    for call in checked.calls.runs:
        calls.setdefault(pipelines[call.trace], []).append((call.probe, call.inputs))
    return [
        LoweredGraph(name, pipeline, tuple(own), title or f"graph {number}")
        for number, (pipeline, own) in enumerate(calls.items(), 1)
    ]


def judged_to_the_end(
    a: Sequence[LoweredGraph],
    b: Sequence[LoweredGraph],
    gaps: Sequence[Reason],
    adjust: Adjust,
    bound: Tolerance | None,
) -> Pipeline:
    """Graphs are paired in order, and the pair that tells the most is the result."""
    gaps, pairs, refusals = list(gaps), [], []
    if len(a) != len(b):
        text = f"`{a[0].name}` has {len(a)} graphs, and `{b[0].name}` has {len(b)}"
        gaps.append(Reason("not_runnable", text))
    for ours, theirs in zip(a, b, strict=False):
        where = f" of {theirs.title}" if max(len(a), len(b)) > 1 else ""
        if refusal := obstacle(*adjust(ours.at(-1), theirs.at(-1))):
            refusals.append(refusal)
            gaps.append(Reason("not_runnable", f"the graphs{where} did not run: {refusal[0]}"))
        else:
            pairs.append(_GraphPair(ours, theirs, where, adjust, bound))
            gaps += [*_missing_work(ours), *_missing_work(theirs)]
    if not pairs:
        raise WorkbenchError(*refusals[0])
    pairs.sort(key=lambda pair: not pair.differences)
    return worst(pair.judged(tuple(dict.fromkeys(gaps))) for pair in pairs)


def _missing_work(graph: LoweredGraph) -> Iterator[Reason]:
    for step in graph.pipeline.steps:
        if isinstance(step, CompiledStep):
            yield _COMPILED
        elif isinstance(step, FailedStep):
            yield Reason("broken_input", f"`{step.name}` gave no graph in `{graph.name}`")


class _Point(NamedTuple):
    """A stage of each lowering, after the same passes."""

    ours: int
    theirs: int
    name: str  # Of the last of those passes. Empty before the first.


@dataclass(frozen=True)
class _GraphPair:
    """A graph of each side."""

    ours: LoweredGraph
    theirs: LoweredGraph
    where: str
    adjust: Adjust
    bound: Tolerance | None

    def judged(self, gaps: tuple[Reason, ...]) -> Pipeline:
        """The last graphs. If they diverge, the earliest since which all have diverged."""
        note = f"the graphs{self.where} are the same after every pass"
        if self.differences:
            point = self.differences[0]
            when = f"first differ after `{point.name}`" if point.name else "differ before any pass"
            note = f"the graphs{self.where} {when}"

        def at(point: _Point) -> Pipeline | None:
            first, second = self.adjust(self.ours.at(point.ours), self.theirs.at(point.theirs))
            second = replace(second, notes=(note,), unchecked=gaps, after=point.name)
            return judged(first, second, self.bound) if first.can_run() else None

        found = at(_Point(-1, -1, ""))
        assert found is not None
        for point in reversed(self.differences) if verdict_of(found.stages[-1].faults) else ():
            earlier = at(point)
            if earlier and verdict_of(earlier.stages[-1].faults):
                found = earlier
            elif earlier and earlier.stages[-1].result.ran:
                break
        return found

    @cached_property
    def differences(self) -> list[_Point]:
        """The points at which a graph changed, from the first that leaves the two different."""
        a, b = self.ours.pipeline.steps, self.theirs.pipeline.steps
        changes: dict[tuple[Program, Program], _Point] = {}
        for point in _points(a, b):
            changes.setdefault((a[point.ours].program, b[point.theirs].program), point)
        return [changes[both] for both in dropwhile(lambda both: same_up_to_names(*both), changes)]


def _points(a: Sequence[Step], b: Sequence[Step]) -> Iterator[_Point]:
    """Passes are lined up by name. A stretch that differs in its names has a point at its end."""
    yield _Point(0, 0, "")
    names = [[step.name.partition("#")[0] for step in side[1:]] for side in (a, b)]
    matcher = difflib.SequenceMatcher(None, names[0], names[1], autojunk=False)
    for tag, i, i_end, j, j_end in matcher.get_opcodes():
        if tag == "equal":
            yield from (_Point(i + n, j + n, b[j + n].name) for n in range(1, i_end - i + 1))
        else:
            stretch = [*b[j + 1 : j_end + 1], *a[i + 1 : i_end + 1]]
            yield _Point(i_end, j_end, next((s for s in stretch if s.changed), stretch[0]).name)

"""Judging one program against another on each saved call, as if a pass had made it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.checks.explain.operators import unrunnable_nodes
from workbench.checks.malformed import malformed_findings
from workbench.engine.context import with_own_nonfinite
from workbench.engine.pipeline import Pipeline
from workbench.execution.randomness import SEED
from workbench.execution.runner import Runner
from workbench.execution.scenario import Scenario, StatefulInputs
from workbench.graph.program import Program
from workbench.investigate.compare.precision import precision_bound, recast
from workbench.lineage.alignment import aligned, input_order, own_paths, renamed_state
from workbench.lineage.changes import Side
from workbench.lineage.matching import match
from workbench.lineage.pairing import evidence_between
from workbench.recording.finished import Finished
from workbench.recording.step import Eager, PassStep, Policy, TraceStep
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.reasons import Reason
from workbench.tensors.comparison import Tolerance, equal, has_data
from workbench.tensors.values import show_value

# The second graph's metadata is of its own inputs.
_POLICY = Policy(is_repeatable=False, waived=frozenset({"metadata"}))

# One call of a sequence, which the example is not. Its state is under its own program's paths.
SavedCall = tuple[Probe | None, StatefulInputs]


@dataclass(frozen=True)
class Subject:
    """One of the two graphs, with the inputs that it came with."""

    name: str
    program: Program
    scenario: Scenario
    traced: Program  # The graph before any pass, whose metadata says what inputs it takes.
    calls: tuple[SavedCall, ...] = ()
    notes: tuple[str, ...] = ()
    unchecked: tuple[Reason, ...] = ()
    after: str = ""  # The pass that made this graph, if its stage is to have that name.

    @property
    def has_data(self) -> bool:
        return has_data([self.program.tensors, self.scenario.inputs.values])

    def takes(self, values: Sequence[Any], casts: bool = False) -> bool:
        """With `casts`, any floating-point dtype will do for another."""
        claims = [self.traced.nodes[name].meta.get("val") for name in self.traced.placeholders]
        return len(values) == len(claims) and all(map(partial(_fits, casts), values, claims))

    def can_run(self) -> bool:
        return not malformed_findings(self.program, len(self.scenario.inputs.values))


def _fits(casts: bool, value: Any, claim: Any) -> bool:
    if type(claim) in (bool, int, float, str):  # Tracing has put it into the graph.
        return not isinstance(value, Tensor) and bool(value == claim)
    if not (isinstance(value, Tensor) and isinstance(claim, Tensor)) or value.is_nested:
        return True
    sizes = zip(value.shape, claim.shape, strict=False)
    same_sizes = all(not isinstance(claimed, int) or size == claimed for size, claimed in sizes)
    is_cast = casts and value.is_floating_point() and claim.is_floating_point()
    return same_sizes and value.dim() == claim.dim() and (is_cast or value.dtype == claim.dtype)


def obstacle(first: Subject, second: Subject) -> tuple[str, str] | None:
    """Why the second cannot be held against the first, and the remedy."""
    if not first.can_run():
        return f"the graph of `{first.name}` is malformed", "compare an earlier stage of it"
    order, given = input_order(first.traced, second.traced), first.scenario.inputs.values
    casts = precision_bound(first.traced, second.traced) is not None
    if order is not None and second.takes(_placed(given, order), casts):
        return None
    ours, theirs = (
        ", ".join(f"{n}: {show_value(v)}" for n, v in zip(each.names, each.values, strict=True))
        for each in (first.scenario.inputs, second.scenario.inputs)
    )
    return (
        f"`{first.name}` takes ({ours}), and `{second.name}` takes ({theirs})",
        "trace both on inputs of the same shapes, dtypes and keywords",
    )


def _placed(values: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """The first program's inputs in the order of the second."""
    return [values[order.index(position)] for position in range(len(order))]


def worst(pipelines: Iterable[Pipeline]) -> Pipeline:
    """The first with an error, or else with a gap, or else with a warning."""
    chosen, rank = None, -1
    for pipeline in pipelines:
        outcome = pipeline.outcome
        if outcome == "error":
            return pipeline
        own = 2 if outcome == "incomplete" else int(bool(pipeline.stages[-1].faults))
        if own > rank:
            chosen, rank = pipeline, own
    assert chosen is not None
    return chosen


def judged(first: Subject, second: Subject, bound: Tolerance | None) -> Pipeline:
    """A stage for each, on the call that tells the most. There must be no `obstacle`."""
    return worst(_Comparison(first, second, bound).pipelines())


class _Comparison:
    """Two subjects that have been lined up."""

    def __init__(self, first: Subject, second: Subject, bound: Tolerance | None) -> None:
        self._first, self._second, self._bound = first, second, bound
        self._scenario = first.scenario
        if not (first.has_data and second.has_data):
            self._scenario = replace(first.scenario, device=torch.device("meta"), random_start=SEED)
        has_values = self._scenario.device.type != "meta"
        self._runs = second.can_run() and not unrunnable_nodes(second.program, has_values)
        self._order = input_order(first.traced, second.traced) or []
        moves = self._order if second.can_run() else []
        self._renamed: dict[str, str] = {}
        if self._runs and own_paths(second.program, first.program):
            programs = first.program, aligned(second.program, first.program, moves, {})
            a, b = (Side(program, Runner(self._scenario).run(program)) for program in programs)
            changing = {path for _, call in (*first.calls, *second.calls) for path in call.state}
            self._renamed = renamed_state(a, b, changing)
        self._program = aligned(second.program, first.program, moves, self._renamed)
        self._policy, self._warnings = _POLICY, tuple[Finding, ...]()
        self._casts = (min_snr := precision_bound(first.traced, second.traced)) is not None
        if self._casts and self._runs:
            takes = [second.scenario.inputs.values[position] for position in self._order]
            sides = first.program, self._program
            self._program, self._warnings = recast(*sides, self._scenario, takes)
            self._policy = replace(_POLICY, min_snr=None if bound else min_snr)

    def pipelines(self) -> Iterator[Pipeline]:
        first, second = self._first, self._second
        names = (f"its `{new}` is taken for `{old}`" for new, old in self._renamed.items())
        second = replace(second, notes=(*second.notes, *names))
        ours, theirs = first.calls, list(map(self._as_the_first_takes_it, second.calls))
        is_same = len(ours) == len(theirs) and all(
            equal(a.values, b.values) for (_, a), (_, b) in zip(ours, theirs, strict=True)
        )
        sequences = [ours] if is_same else [ours, theirs]
        fitting = [list(filter(self._both_take, calls)) for calls in sequences]
        saved, ran = (sum(map(len, each)) for each in (sequences, fitting))
        if ran < saved:
            text = f"{saved - ran} of {saved} saved calls did not run: only one program takes them"
            second = replace(second, unchecked=(*second.unchecked, Reason("calls", text)))
        elif saved > 1:
            second = replace(second, notes=(*second.notes, f"there are {saved} saved calls to run"))
        if not fitting[0]:
            yield self._judged(second, Runner(self._scenario), None)
        for calls in fitting:
            yield from self._in_turn(second, calls)

    def _as_the_first_takes_it(self, call: SavedCall) -> SavedCall:
        probe, inputs = call
        values = tuple(inputs.values[position] for position in self._order)
        state = {self._renamed.get(path, path): value for path, value in inputs.state.items()}
        return probe, StatefulInputs(values, self._scenario.inputs.names, state)

    def _both_take(self, call: SavedCall) -> bool:
        values = call[1].values
        theirs = _placed(values, self._order)
        return self._first.takes(values) and self._second.takes(theirs, self._casts)

    def _in_turn(self, second: Subject, calls: Sequence[SavedCall]) -> Iterator[Pipeline]:
        """Each call begins in its saved state. Each program carries on whatever other it keeps."""
        programs = self._first.program, self._program
        carried: tuple[dict[str, Tensor], ...] = {}, {}
        for count, (probe, inputs) in enumerate(calls, 1):
            so_far = tuple(each for _, each in calls[:count])
            runner = Runner(self._scenario).but(calls=so_far, is_example=False)
            for program, own in zip(programs, carried, strict=True):
                state = own | _as_held(inputs.state, program)
                runner.starts[program] = replace(inputs, state=state)
            yield (pipeline := self._judged(second, runner, probe))
            for stage, own in zip(pipeline.judged, carried, strict=True):
                for slot, result in stage.run.results.items() if stage.run else ():
                    if slot.kind == "attribute" and result.written:
                        own[str(slot.key)] = result.value

    def _judged(self, second: Subject, runner: Runner, call: Probe | None) -> Pipeline:
        first, program, name = self._first, self._program, second.after or second.name
        start = TraceStep(first.name, first.program, policy=Policy(is_builtin=True))
        start = replace(start, notes=first.notes, unchecked=first.unchecked)
        pipeline = Pipeline.start(start, runner, Eager(), self._bound)
        pipeline = replace(pipeline, judged=(with_own_nonfinite(pipeline.judged[0]),)).asking_home()
        before = Side(first.program, pipeline.judged[0].run)
        after = Side(program, runner.run(program) if self._runs else None)
        evidence = evidence_between(before, after, match(first.program, program, {}).same)
        del after
        lineage = match(first.program, program, {"": evidence})
        step = PassStep(name, program, lineage, self._policy, warnings=self._warnings)
        step = replace(step, notes=second.notes, unchecked=second.unchecked)
        source = Finished(name, policy=self._policy, steps={first.program: step})
        title = f"`{second.name}` diverges from `{first.name}`"
        title += f" after `{second.after}`," if second.after else ""
        return _titled(pipeline.with_step(step, source).confirmed(), title, call)


def _as_held(state: Mapping[str, Tensor], program: Program) -> dict[str, Tensor]:
    """The part of a state that a program has, with the strides that its passes chose."""
    held = {path: program.tensors[path] for path in state.keys() & program.tensors.keys()}
    return {
        path: state[path] if own.stride() == state[path].stride() else _filled(own, state[path])
        for path, own in held.items()
        if (own.shape, own.dtype) == (state[path].shape, state[path].dtype)
    }


def _filled(like: Tensor, numbers: Tensor) -> Tensor:
    return torch.empty_like(like, device=numbers.device).copy_(numbers)


def _titled(pipeline: Pipeline, title: str, call: Probe | None) -> Pipeline:
    """With headlines that say where the programs diverge, since no pass is to blame."""

    def titled(finding: Finding) -> Finding:
        if call is not None:
            cause = f"this first shows on {call.description}\n{finding.cause}"
            finding = replace(finding, cause=cause, call=call.call)
        if not finding.stage_index:
            return finding
        if finding.severity == "warning" and finding.kind == "dtype":
            return replace(finding, title=f"`{finding.stage}` returns another dtype")
        if not finding.node:
            return replace(finding, title=title.rstrip(","))
        more = f", and {len(finding.sites) - 1} more like it" if len(finding.sites) > 1 else ""
        op = finding.op_name or finding.op
        return replace(finding, title=f"{title} at `{finding.node}` ({op}){more}")

    stages = (
        stage.but(faults=tuple(replace(f, finding=titled(f.finding)) for f in stage.faults))
        for stage in pipeline.judged
    )
    home = pipeline.home and _titled(pipeline.home, title, call)
    return replace(pipeline, judged=tuple(stages), home=home)

"""Judging recorded stages again on another input. The passes are not called again."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from weakref import WeakKeyDictionary

from torch import Tensor

from workbench.checks import plain
from workbench.engine.comparison import Judge
from workbench.engine.faults import FaultTracker
from workbench.engine.judge import Evaluator
from workbench.execution.execution import Execution
from workbench.execution.runner import Runner
from workbench.graph.modules import copy_module
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.results.probe import Probe
from workbench.results.stage import StageRecord

State = Mapping[str, Tensor]


@dataclass(frozen=True)
class SecondCall(Runner):
    """Runs each program from the state that its own first call leaves."""

    states: WeakKeyDictionary[Program, State] = field(default_factory=WeakKeyDictionary)

    @classmethod
    def of(cls, runner: Runner) -> "SecondCall":
        return cls(**{item.name: getattr(runner, item.name) for item in fields(Runner)})

    def _state_of(self, program: Program) -> State:
        if program not in self.states:
            with super().execution(program) as execution:
                for name in program.nodes:
                    execution.step(name)
                results = execution.finish().results.items()
            written = {s.key: r.value for s, r in results if s.kind == "attribute" and r.written}
            self.states[program] = {str(path): value for path, value in written.items()}
        return self.states[program]

    @contextlib.contextmanager
    def execution(
        self, program: Program, previous: Run | None = None, state: State | None = None
    ) -> Iterator[Execution]:
        state = {**self._state_of(program), **(state or {})}
        with super().execution(program, previous, state) as execution:
            yield execution

    def run_plainly(self, program: Program) -> Run:
        state = {id(program.tensors[path]): t for path, t in self._state_of(program).items()}
        module = copy_module(program.module, lambda tensor: state.get(id(tensor), tensor))
        return super().run_plainly(Program(module))


def runner_for(probe: Probe, runner: Runner) -> Runner:
    runner = replace(runner, inputs=replace(runner.inputs, values=probe.values))
    return SecondCall.of(runner) if probe.calls > 1 else runner


def rejudged(source: StageRecord, earlier: Sequence[StageRecord], on: Evaluator) -> StageRecord:
    """`earlier` are the stages before `source`, as judged with the same evaluator."""
    record = replace(source, run=None, faults=(), stale={}, coverage=(), confirmed=True)
    if source.run is None:
        record.faults = tuple(FaultTracker(earlier, record).faults)
        return record
    record.unchecked = ()
    if not earlier:
        record.run = on.runner.run(record.program)
        record.drift = plain.drift(on.eager, record.run)
        return record
    tracker = FaultTracker(earlier, record)
    judge = Judge([*earlier, record], tracker, on.runner, on.eager, on.tolerance)
    judge.run_and_compare(trusts_metadata=True)  # Metadata describes the example alone.
    record.faults = tuple(tracker.faults)
    return record


def bodies_run(run: Run | None, prefix: str = "") -> set[str]:
    """The full paths of the branches and loop bodies that a run entered."""
    found = set()
    for step in run.steps.values() if run else ():
        for path, runs in step.bodies.items():
            for inner in runs:
                found |= {prefix + path, *bodies_run(inner, f"{prefix}{path}.")}
    return found

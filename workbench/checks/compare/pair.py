"""Two stages that both ran, and the way back from a symptom to where it starts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from workbench.checks.compare.symptoms import Symptom
from workbench.execution.calls import body_scenario
from workbench.execution.runner import Runner
from workbench.graph.program import CALLS, Program
from workbench.graph.run import Run
from workbench.lineage.changes import Changes, Side
from workbench.lineage.lineage import Lineage
from workbench.results.finding import Finding
from workbench.results.loss import Loss
from workbench.results.reasons import Reason
from workbench.results.record import Agreement, Record
from workbench.tensors.comparison import Tolerance
from workbench.tensors.values import aspect, leaves


@dataclass
class Report:
    """What one check found, and what it could not compare."""

    findings: list[Finding] = field(default_factory=list)
    unchecked: list[Reason] = field(default_factory=list)
    compared: Record = ()
    loss: Loss | None = None
    settled: list[tuple[Symptom, Agreement]] = field(default_factory=list)  # Shown to be no fault.
    wrong_fakes: list[str] = field(default_factory=list)  # Nodes whose fake kernel is wrong.


@dataclass
class Pair:
    """Two graphs that both ran in one scenario, and the lineage between them."""

    before: Program
    before_run: Run
    after: Program
    after_run: Run
    lineage: Lineage
    runner: Runner
    tolerance: Tolerance | None = None
    traced: Program | None = None  # The first stage, which has the state that callers know of.
    against: str = ""  # The name of the earlier stage.
    waived: frozenset[str] = frozenset()  # Aspects that are not compared.

    @cached_property
    def changes(self) -> Changes:
        sides = Side(self.before, self.before_run), Side(self.after, self.after_run)
        return Changes(*sides, self.lineage)

    def counterparts(self, name: str) -> list[str]:
        """The old nodes with a value to hold this one against, its own former self first."""
        own, value = self.lineage.same.get(name), self.after_run.steps[name].value
        olds = sorted(self.lineage.counterparts.get(name, ()), key=lambda old: old != own)
        steps = self.before_run.steps
        return [
            old
            for old in olds
            if old in steps
            and steps[old].has_value
            and _is_tuple(steps[old].value) == _is_tuple(value)
        ]

    def old_value(self, name: str) -> Any:
        olds = self.counterparts(name)
        return self.before_run.steps[olds[0]].value if olds else None

    def differs(self, name: str, *aspects: str) -> bool | None:
        """Whether a node is unlike all its counterparts in these aspects. None if it has none."""
        step, olds = self.after_run.steps[name], self.counterparts(name)
        if not olds or not step.has_value:
            return None
        values = [self.before_run.steps[old].value for old in olds]
        return all(any(aspect(step.value, a) != aspect(v, a) for a in aspects) for v in values)

    def roots(self, starts: Iterable[str], differs: Callable[[str], bool | None]) -> list[str]:
        return roots_of(self.after, self.after_run, starts, differs)

    def body_pairs(self, name: str, new_run: Run | None = None) -> list[tuple[str, "Pair"]]:
        """Each call that a node made to a body, beside the call that its counterpart made."""
        placed = self.runner.placement.program
        old_step = self.before_run.steps.get(self.lineage.same.get(name, ""))
        found = []
        for path, runs in (new_run or self.after_run).steps[name].bodies.items():
            if old_step is None or path not in self.lineage.bodies:
                continue
            old_path, lineage = self.lineage.bodies[path]
            before, after = placed(self.before).bodies[old_path], placed(self.after).bodies[path]
            for run, old_run in zip(runs, old_step.bodies.get(old_path, ()), strict=False):
                assert run.body_call is not None
                scenario = body_scenario(run.body_call, self.runner.scenario)
                runner = Runner(scenario, self.runner.reuse)
                found.append((path, Pair(before, old_run, after, run, lineage, runner)))
        return found


def _is_tuple(value: Any) -> bool:
    return len(leaves(value)) != 1 or isinstance(value, (tuple, list))


def roots_of(
    program: Program, run: Run, starts: Iterable[str], differs: Callable[[str], bool | None]
) -> list[str]:
    """Where a difference that reaches `starts` begins, in execution order.

    The search stops at nodes that agree, so a difference that was made good is never a root. It
    sees through nodes without a counterpart, and past attributes, which compute nothing.
    """
    reached: dict[str, bool | None] = {}
    pending = list(starts)
    while pending:
        name = pending.pop()
        if name not in reached:
            reached[name] = differs(name)
            if reached[name] is not False:
                pending += [*program.calls[name].inputs, *run.steps[name].writers]
    roots, tainted = [], set[str]()
    for name in sorted(reached, key=program.order.__getitem__):
        if reached[name] is False or program.nodes[name].op not in CALLS:
            continue
        inherited = not tainted.isdisjoint([*program.calls[name].inputs, *run.steps[name].writers])
        if reached[name] or inherited:
            tainted.add(name)
        if reached[name] and not inherited:
            roots.append(name)
    return roots

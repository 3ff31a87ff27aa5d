"""The fuzzer's work that runs torch and the passes: making a case, and judging the passes on it."""

import contextlib
import io
import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch.export import ExportedProgram

from workbench import _torch
from workbench.api.entry import debug
from workbench.api.isolation.child import STAY_BEHIND
from workbench.api.objects.lowering import Lowering
from workbench.engine.backends.trial import stderr_kept
from workbench.errors import Fatal, WorkbenchError
from workbench.execution.conditions import working_conditions
from workbench.execution.hazards import Site, guarded
from workbench.execution.randomness import seeded
from workbench.execution.scenario import Scenario
from workbench.fuzzing.cases import sketches
from workbench.fuzzing.cases.case import Case, Invalid
from workbench.fuzzing.cases.causes import FindingKey
from workbench.fuzzing.cases.clues import Clues
from workbench.fuzzing.cases.coverage import Coverage
from workbench.fuzzing.cases.graphs import Source, as_source
from workbench.fuzzing.cases.mending import Mender
from workbench.fuzzing.cases.near_misses import NearMiss
from workbench.fuzzing.cases.search import PRUNED, Trial, Way
from workbench.fuzzing.cases.traits import Trait, without
from workbench.graph.inputs import Inputs
from workbench.graph.program import CALLS, Program
from workbench.graph.snapshot import snapshot
from workbench.graph.subgraph import Subgraph
from workbench.lineage.changes import Changes, Side
from workbench.recording.capture.export import quiet
from workbench.recording.passes.apply import PassCaller
from workbench.recording.passes.conventions import Item, Manager, Pass
from workbench.recording.step import CompiledStep, FailedStep, Step, StepSource, TraceStep
from workbench.recording.unlift import unlifted

_CPU = torch.device("cpu")
PROBES = 8


class _Refused(Exception):
    """A case that does not get as far as the passes under test, with the reason."""


def flattened(items: Sequence[Item]) -> list[StepSource]:
    """One round of every manager."""
    nested = (flattened(item.items) if isinstance(item, Manager) else [item] for item in items)
    return [source for sources in nested for source in sources]


@dataclass
class PassTester:
    """The tester of some passes. The judge is asked only where one fires or raises."""

    items: Sequence[Item]
    prepare: Sequence[StepSource]
    options: dict[str, Any] = field(default_factory=dict)  # Of `debug`.
    finite: bool = False  # Whether to skip cases with an infinity or NaN.

    @cached_property
    def _coverage(self) -> Coverage:
        return Coverage([source.code for source in flattened(self.items)])

    def first_clues(self) -> Clues:
        return self._coverage.finder.take() or Clues()

    def generate(self, seed: int, clues: Clues, way: Way, *given: Any) -> Case | None:
        """A new case, from the method of `Mender` that `way` names."""
        maker = Mender(random.Random(seed), clues, self._coverage.finder.blocks)
        return _trying(partial(getattr(maker, way), *given))

    def simplify(self, case: Case, traits: Sequence[Trait]) -> Case | None:
        def simpler() -> Case:
            result = without(case, traits)
            result.run()
            return result

        return _trying(simpler)

    def test(self, case: Case, probes: bool) -> Trial:
        with silently():
            try:
                steps, source, args = self._prepared(case)
                trial = self._screened(steps, args)
                if trial.has_fired or any(
                    isinstance(step, CompiledStep) or getattr(step, "error", None) for step in steps
                ):
                    trial = self._judged(trial, self._lowering(source, args, False))
                    if probes and not trial.symptoms:
                        trial = self._judged(trial, self._lowering(source, args, True))
                if (trial.has_fired or trial.misses) and self.prepare:
                    trial = trial._replace(prepared=_trying(partial(_case_of, steps[0], args)))
                return trial
            except _Refused as refused:
                return Trial(refusal=str(refused))

    def lowering(self, case: Case, probes: bool, **options: Any) -> Lowering | None:
        """The passes on a case, as `debug` shows them."""
        with silently(), contextlib.suppress(_Refused):
            return self._lowering(*self._prepared(case)[1:], probes, **options)
        return None

    def _lowering(self, source: Source, args: Any, probes: bool, **options: Any) -> Lowering:
        probe = probes and self.options.get("probe", PROBES)
        options = self.options | {"probe": probe, "decompose": False, "progress": False} | options
        try:
            return debug(source, args, self.items, **options)
        except WorkbenchError as error:
            raise _Refused(error.cause) from error

    def _prepared(self, case: Case) -> tuple[list[Step], Source, Any]:
        made = _trying(partial(as_source, case))
        if made is None:
            raise _Refused("torch refuses the graph")
        if self.finite and not _trying(partial(_is_finite, case)):
            raise _Refused("the graph holds an infinity or NaN")
        source, args = made
        if isinstance(source, ExportedProgram):
            program = snapshot(unlifted(source), lambda x: x, source)
        else:
            program = Program(source)
        steps: list[Step] = [TraceStep("trace", program)]
        caller = _caller(steps[0].program, args)
        for each in self.prepare:
            with _torch.operators_listed_once():
                step = each.record(each.name, steps, partial(caller.call, each.name, steps))
            if isinstance(step, FailedStep) or step.signature_error:
                error = step.error if isinstance(step, FailedStep) else None
                why = error.raised.outcome if error else "gives no graph"
                raise _Refused(f"`{each.name}` {why}")
            steps.append(step)
            source = step.program.exported or step.program.module
        return [TraceStep("trace", steps[-1].program)], source, args

    def _screened(self, steps: list[Step], args: Any) -> Trial:
        """Call each pass once, and see what it reaches and edits. `steps` grows."""
        coverage, caller = self._coverage, _caller(steps[0].program, args)
        edits, reached, lines, branches = [], [], [], set()
        met, misses = set[Hashable](), list[NearMiss]()
        for source in flattened(self.items):
            coverage.reset()
            watched = _Watched.of(source, coverage) if isinstance(source, Pass) else source
            steps.append(
                watched.record(source.name, steps, partial(caller.call, source.name, steps))
            )
            edits.append(edits_between(steps[-2], steps[-1]))
            reached.append(frozenset(coverage.lines))
            lines.append(frozenset(coverage.new_lines))
            branches |= coverage.branches
            met |= coverage.comparisons.met
            if not any(edits[:-1]):  # After an edit, its places are no longer the case's.
                misses += coverage.comparisons.missed.values()
        return Trial(
            edits=tuple(edits),
            branches=frozenset(branches),
            reached=tuple(reached),
            lines=tuple(lines),
            clues=coverage.finder.take(),
            met=frozenset(met),
            misses=tuple(misses),
        )

    def _judged(self, trial: Trial, lowering: Lowering) -> Trial:
        first, *stages = lowering._history
        if own := [f for f in first.own_findings if f.severity == "error" and f.kind != "check"]:
            raise _Refused(f"the prepared graph fails by itself: {own[0].kind}")
        errors = [f for f in lowering.findings if f.severity == "error" and f.stage_index]
        reasons = (reason for stage in stages for reason in stage.result.unchecked)
        # Both branches of a generated `cond` are the same, and most graphs refuse some probe.
        gaps = (r.text for r in reasons if r.kind not in ("branch_not_taken", "probes"))
        symptoms = tuple(
            {key._replace(text=""): key for key in map(FindingKey.of, errors)}.values()
        )
        return trial._replace(symptoms=symptoms, unchecked="" if symptoms else next(gaps, ""))


STAY_BEHIND.append(PassTester)


@dataclass(frozen=True)
class _Watched(Pass):
    """A pass whose branches are followed while it runs."""

    coverage: Any = None
    inner: Any = None

    @classmethod
    def of(cls, pass_: Pass, coverage: Coverage) -> "_Watched":
        return cls(pass_.name, pass_.function, pass_.form, coverage, pass_, policy=pass_.policy)

    @property
    def needs_program(self) -> bool:
        return self.inner.needs_program

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.coverage.tracing():
            return self.inner(*args, **kwargs)


def _caller(program: Program, args: tuple[Any, ...]) -> PassCaller:
    return PassCaller(Scenario((Inputs(args, tuple(program.placeholders)),), _CPU, _CPU))


def _is_finite(case: Case) -> bool:
    return all(tensor.isfinite().all() for tensor in case.run().values())


def _case_of(step: Step, args: tuple[Any, ...]) -> Case:
    """What `prepare` made, so that mutations reach the operators that it decomposed into."""
    case = sketches.of_subgraph(Subgraph(step.program, args, args, (), ()))
    if case is None:
        raise Invalid
    case.run()
    return case


def edits_between(before: Step, after: Step) -> tuple[str, ...]:
    """The kinds of change between two graphs."""
    if isinstance(after, CompiledStep):
        return ("compiled",)
    if not after.changed:
        return ()
    found, live = set[str](), False
    waiting = [Changes(Side(before.program), Side(after.program), after.lineage)]
    while waiting:
        changes = waiting.pop()
        waiting += changes.bodies.values()
        edited = [c for c in map(changes.of, changes.after.program.nodes) if c and c.is_edit]
        gone = changes.removed.values()
        found |= {f"{c.change} {c.op}" for c in (*edited, *gone) if "." in c.op}
        nodes = changes.before.program.nodes
        is_pure = all(not nodes[change.node].is_impure() for change in gone)
        if _is_reordered(changes):
            found.add("reordered")
        live |= bool(edited) or not is_pure or "reordered" in found
    forms = [
        (_torch.call_specs(s.program.module.graph), s.program.wrappers) for s in (before, after)
    ]
    if live or (
        forms[0] != forms[1] and bool(before.program.exported) == bool(after.program.exported)
    ):
        return tuple(sorted(found)) or ("edited",)
    return PRUNED if found else ()


def _is_reordered(changes: Changes) -> bool:
    """Whether calls have changed places, which matters around a write or a random number."""
    same, order = changes.lineage.same, changes.before.program.order
    nodes = changes.after.program.nodes.items()
    places = [order[same[name]] for name, node in nodes if name in same and node.op in CALLS]
    return places != sorted(places)


def _trying(work: Any) -> Any:
    """The result of work on a case. None if the case is invalid, or kills a kernel."""
    try:
        with stderr_kept(), quiet(), torch.no_grad(), seeded([_CPU]):
            return guarded(Site("node", "a generated call"), (), work)
    except (Invalid, Fatal):
        return None


@contextlib.contextmanager
def silently() -> Iterator[None]:
    """The engine's working conditions, with all output dropped."""
    with working_conditions(), without_output():
        yield


@contextlib.contextmanager
def without_output() -> Iterator[None]:
    """Drop all output, since a pass that prints would do so thousands of times."""
    with stderr_kept(), quiet(), contextlib.redirect_stdout(io.StringIO()):
        yield

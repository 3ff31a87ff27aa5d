"""Fuzzing a pass that a watch saw fire: in its own dialect, and confirmed by its own compiler."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram

from workbench.api.isolation import proxy
from workbench.api.objects.lowering import Lowering
from workbench.api.objects.recording import Recording
from workbench.api.options import Options
from workbench.api.registry import integrations
from workbench.errors import Fatal, WorkbenchError, raise_if_ours
from workbench.execution.hazards import Site, guarded
from workbench.fuzzing.campaign import Campaign
from workbench.fuzzing.cases.case import Case, Invalid
from workbench.fuzzing.cases.clues import package_of
from workbench.fuzzing.cases.graphs import as_source
from workbench.fuzzing.cases.seeds import cases_edited
from workbench.fuzzing.corpus import Corpus
from workbench.fuzzing.replay import ReplayedPass, pass_called
from workbench.fuzzing.result import FuzzResult
from workbench.fuzzing.tester import PassTester, edits_between, without_output
from workbench.graph.program import Program
from workbench.investigate.repro.compiler_case import COMPILERS
from workbench.recording.hooks.pass_calls import PassCall, innermost_pass
from workbench.recording.passes.conventions import Pass, expand
from workbench.recording.passes.decompose import may_decompose
from workbench.recording.step import Invocation, PassStep, Policy, StepSource, invocation_of
from workbench.tensors.comparison import Tolerance
from workbench.watching.watch import Watch

T = TypeVar("T")
_TIMEOUT, _TIMEOUT_OF_A_COMPILER = 10.0, 300.0
_SEEDS_TRIED = 12
_DECOMPOSE = "run_decompositions"


class NotingWatch(Watch):
    """A watch that also notes how each pass is called."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        # By the id of the pass, which is kept alive here.
        self._noted: dict[int, tuple[Any, ReplayedPass]] = {}

    def _call_pass(self, call: PassCall) -> Any:
        function = pass_called(call)
        if call.is_manager or id(function) in self._noted or not self._is_on():
            return super()._call_pass(call)
        replayed = ReplayedPass.of(call)
        result = super()._call_pass(call)
        history = self.exports.histories.history_at(call.subject)
        is_lifted = history is not None and history.recorder.program is not None
        self._noted[id(function)] = function, replace(replayed, is_lifted=is_lifted)
        return result

    def _replayed(self, source: StepSource) -> Pass | None:
        """A stage's pass, ready to call. Inductor's are not noted, and need only a graph."""
        if noted := self._noted.get(id(innermost_pass(source.code))):
            return noted[1]
        with contextlib.suppress(WorkbenchError):  # It is no pass, or needs more than a graph.
            match expand(source.code):
                case [Pass() as only]:
                    return only
        return None

    def fired_passes(self, recording: Recording) -> Iterator["FiredPass"]:
        """One for each stage in which a pass edited a graph."""
        invocations = [invocation_of(each._checked.pipeline.steps) for each in recording]
        fullest = {each.compiler: each for each in sorted(filter(None, invocations), key=_fullness)}
        for lowering, own in zip(recording, invocations, strict=True):
            # That of a delegate's partition does not name the partitioner.
            compiler = own and Invocation(own.compiler, fullest[own.compiler].options)
            yield from self._fired_in(lowering, compiler)

    def _fired_in(self, lowering: Lowering, compiler: Invocation | None) -> Iterator["FiredPass"]:
        stages, earlier = lowering._history, dict[str, _Earlier]()
        calls = zip(lowering._checked.pipeline.sources, stages, stages[1:], strict=False)
        for source, before, stage in calls:
            name, policy = pass_of(stage.name), stage.step.policy
            pass_ = self._replayed(source) if isinstance(stage.step, PassStep) else None
            to_dialect = _way_into_dialect(before.program)
            if isinstance(pass_, ReplayedPass) and name == _DECOMPOSE:
                table = [*pass_.args[1:], *pass_.kwargs.values(), None][0]
                earlier[name] = _Earlier(_decomposing(table), None, True)
            elif pass_ is not None:
                terms = Policy(min_snr=policy.min_snr, waived=policy.waived)
                pass_ = replace(pass_, name=name, policy=terms)
                if edits_between(before.step, stage.step):
                    leading = [earlier[each] for each in takewhile(name.__ne__, earlier)]
                    seeds = cases_edited(stages, stage.index)
                    yield FiredPass(
                        pass_, to_dialect, leading, compiler, self._options.tolerance, seeds
                    )
                if isinstance(pass_, ReplayedPass):
                    matters = stage.changed or not policy.is_builtin
                    earlier.setdefault(name, _Earlier(pass_, to_dialect, matters))
            elif stage.changed and policy.is_builtin and compiler and not to_dialect:
                # A compiler's own tracing cannot be called alone. It leaves a functional graph.
                earlier.setdefault(_DECOMPOSE, _Earlier(_decomposing({}), None, True))


@dataclass(frozen=True)
class _Earlier:
    """A pass that ran before another, which may therefore rely on its work."""

    pass_: Pass
    to_dialect: Any
    matters: bool  # It changed the graph, or is the user's own.


@dataclass
class FiredPass:
    """A pass, with all that one lowering tells of how to fuzz it."""

    pass_: Pass
    to_dialect: Any  # The pass that leads from ATen to its dialect, if it has another.
    earlier: Sequence[_Earlier]
    compiler: Invocation | None
    tolerance: Tolerance | None
    seeds: Iterator[Case] = field(repr=False)  # It holds the lowering until it is spent.
    tester: PassTester | None = None  # After `fuzz`, the one with which it fired.

    @property
    def settings(self) -> str:
        return self.pass_.settings if isinstance(self.pass_, ReplayedPass) else ""

    @property
    def context(self) -> tuple[int, int]:
        """How much of its pipeline is known. Of two lowerings, the larger is the better guide."""
        return _fullness(self.compiler) if self.compiler else -1, len(self.earlier)

    def testers(self) -> Iterator[tuple[PassTester, bool]]:
        """Ways to make its input, the cheapest first, each with whether that input is legal.

        Input is legal if it went through the passes that came before in the tests. Where
        there is a compiler to confirm a counterexample, they may be skipped.
        """
        first = expand(self.to_dialect) if self.to_dialect else []
        alike = [each for each in self.earlier if each.to_dialect is self.to_dialect]
        mattering = [each.pass_ for each in alike if each.matters]
        ways: list[tuple[list[Any], bool]] = [([each.pass_ for each in self.earlier], True)]
        if self.compiler:
            ways = [([*first, *mattering], True), (first, False), *ways]
        elif first:
            ways.insert(0, ([*first, *(each.pass_ for each in alike)], True))
        options = {"device": "cpu", "tolerance": self.tolerance and astuple(self.tolerance)}
        tried: list[list[int]] = []
        for prepare, is_legal in ways:
            if (key := list(map(id, prepare))) not in tried:
                tried.append(key)
                yield PassTester([self.pass_], prepare, options), is_legal

    def fuzz(self, corpus: Corpus, seconds: float) -> "Hunt | str":
        """The search that was made, or else why the pass fires on none of the corpus here."""
        cases = sorted(corpus.read("cases")[0], key=lambda case: len(case.calls))
        cases = [*cases[:: len(cases) // _SEEDS_TRIED + 1], *corpus.read("failures")[0]]
        reasons = []
        for tester, is_legal in self.testers():
            firing = _in_child(partial(_first_firing, tester, cases)) or "the process dies"
            if isinstance(firing, Case):
                self.tester = tester
                campaign = Campaign(tester, seconds, None, 0, True, _TIMEOUT, False, corpus=corpus)
                result = campaign.run([firing], tester.first_clues())
                return Hunt(self, campaign, result, firing, is_legal)
            reasons.append(firing)
        return reasons[0]

    def stages_through_compiler(self, case: Case) -> Mapping[str, bool]:
        """The passes that the real entry point runs on a case, and whether each goes wrong."""
        if self.compiler is None or self.compiler.compiler not in COMPILERS:
            return {}
        return _in_child(partial(_compiled, self.compiler, case)) or {}


@dataclass
class Hunt:
    """The search for one pass's counterexamples, and what its compiler says to them."""

    fired: FiredPass
    campaign: Campaign
    result: FuzzResult
    _seed: Case
    _is_legal: bool

    @cached_property
    def has_entry_point(self) -> bool:
        """Whether the compiler's own pipeline has the pass, as opposed to a test's alone."""
        return self.fired.pass_.name in self.fired.stages_through_compiler(self._seed)

    def confirmation(self, case: Case) -> str | None:
        """How a counterexample is known to be legal input. None if it is not."""
        fired, name = self.fired, self.fired.pass_.name
        stages = fired.stages_through_compiler(case)
        if fired.compiler and stages.get(name):
            return f"confirmed through {COMPILERS[fired.compiler.compiler].title}"
        if name in stages or self.has_entry_point:
            return None
        return "called as the tests call it" if self._is_legal else None


def pass_of(stage: str) -> str:
    """The name of a stage, less the number of its round."""
    return stage.partition("#")[0]


def _fullness(invocation: Invocation) -> int:
    return len(invocation.options)


def _way_into_dialect(program: Program) -> Any:
    known = integrations()
    packages = (package_of(node.target) for node in program.nodes.values())
    return next((known[each].to_dialect for each in packages if each in known), None)


def _decomposing(table: Any) -> Pass:
    table = torch.export.default_decompositions() if table is None else table

    def decompose(program: ExportedProgram) -> ExportedProgram:
        return program.run_decompositions(table) if may_decompose(program, table) else program

    return Pass(_DECOMPOSE, decompose, "program")


def _first_firing(tester: PassTester, cases: Sequence[Case]) -> Case | str:
    """The first case that the pass changes, or else why there is none."""
    reasons = Counter[str]()
    for case in cases:
        if (trial := tester.test(case, False)).has_fired:
            return case
        raised = (f"it raises {each.detail}" for each in trial.symptoms if each.detail)
        reasons[trial.refusal or next(raised, "it leaves them as they are")] += 1
    return reasons.most_common()[0][0] if cases else "they have calls that are no ATen operators"


def _compiled(invocation: Invocation, case: Case) -> dict[str, bool]:
    compiler, watch = COMPILERS[invocation.compiler], Watch(Options(progress=False))
    options = compiler.options(dict(invocation.options), False)[-1]
    try:
        source, args = as_source(case)
    except Invalid:
        return {}
    model = compiler.subject(source.module() if isinstance(source, ExportedProgram) else source)
    with without_output():
        with watch.hooked(), torch.no_grad():
            try:
                compiler.compile_model(model, args, {}, **options)(*args)
            except Exception as error:  # If a pass has raised it, the recording says so.
                raise_if_ours(error)
        recording = watch.judged()
    wrong = {pass_of(each.stage) for each in recording.findings if each.severity == "error"}
    names = (pass_of(stage.name) for lowering in recording for stage in lowering)
    return {name: name in wrong for name in names}


def _in_child(work: Callable[[], T]) -> T | None:
    """The result of `work` in a child process. None if it dies, as on an odd graph it may."""

    def surviving() -> T | None:
        with contextlib.suppress(Fatal):
            return guarded(Site("whole", "a compiler"), (), work)
        return None

    return proxy.in_child(surviving, False, _TIMEOUT_OF_A_COMPILER, False)

"""Judging on several ranks: each judges its own graph, and all end with the same findings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from workbench.engine.judge import Judge
from workbench.engine.rank_reports import RankReport, report_of, with_reports
from workbench.engine.stage import JudgedStage, Stages
from workbench.errors import raise_if_ours
from workbench.execution.lockstep import (
    JointRun,
    Lockstep,
    run_whole,
    works_together,
)
from workbench.execution.peers import Peers
from workbench.execution.runner import Runner
from workbench.graph.collectives import communicates
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.recording.step import CompiledStep, Eager, PassStep, Step
from workbench.results.reasons import Reason
from workbench.tensors.comparison import Tolerance

T = TypeVar("T")

_OUT_OF_STEP = Reason("ranks", "the ranks have other passes, so their collectives were not run")
_NO_RANK = Reason("ranks", "a rank was lost, so collectives were not run")


def together(
    runner: Runner,
    program: Program,
    work: Callable[[], T],
    eager: Callable[[], object] = lambda: None,
) -> T:
    """Do work that runs one graph and the eager model, however often each rank needs to."""
    if not (ranks := works_together(program)):
        return work()
    lockstep = _lockstep(ranks, runner, {0: program}, eager)
    with lockstep.entered():
        try:
            return work()
        finally:
            lockstep.finish(None)


def from_all_ranks(program: Program, value: T) -> list[T]:
    """Every rank's value, where several work on a graph, and else this one alone."""
    ranks = works_together(program)
    return (ranks and ranks.exchange(value)) or [value]


def _lockstep(
    ranks: Peers,
    runner: Runner,
    programs: Mapping[int, Program],
    eager: Callable[[], object] = lambda: None,
) -> Lockstep:
    def serve(job: JointRun) -> bool:
        program = lockstep.programs.get(job.stage)
        if program is None or job.kind == "compiled":
            return False
        if job.kind == "run":
            return not runner.run(program).crashes
        try:
            eager() if job.kind == "eager" else runner.run_plainly(program)
        except Exception as error:  # The user's code. Its own judgement reports that.
            raise_if_ours(error)
            return False
        return True

    lockstep = Lockstep(ranks, programs, serve)
    return lockstep


@dataclass
class _Memory:
    """What a judge keeps to itself. Its checks must follow this rank's own faults alone."""

    reports: WeakKeyDictionary[Step, RankReport] = field(default_factory=WeakKeyDictionary)
    is_out_of_step: bool = False


@dataclass(frozen=True)
class RankJudge(Judge):
    """The judge in a process that is one rank of several. With no collective, it works alone."""

    _memory: _Memory = field(default_factory=_Memory, init=False)

    @classmethod
    def start(
        cls,
        step: Step,
        runner: Runner,
        eager: Eager,
        tolerance: Tolerance | None,
        budget: int | None = None,
        run: Run | None = None,
    ) -> tuple[Judge, JudgedStage]:
        start = partial(super().start, step, runner, eager, tolerance, budget, run)
        judge, stage = together(runner, step.program, start)
        assert isinstance(judge, RankJudge)
        ranks = works_together(step.program)
        return judge, judge._agreed(ranks, [], stage) if ranks else stage

    def stage(self, earlier: Stages, step: Step) -> JudgedStage:
        if not (ranks := works_together(*(stage.program for stage in earlier), step.program)):
            return super().stage(earlier, step)
        own, given = self._own(earlier), step
        headers = self._begin(
            ranks, (len(earlier), isinstance(step, CompiledStep)), step.changed, step.modified
        )
        if headers is None:
            return self._alone(ranks, own, super().stage(own, step))
        # A graph that is as it was gives other results if another rank's has changed.
        has_any_changed = any(changed for changed, _ in headers)
        if isinstance(step, PassStep) and has_any_changed and not step.changed:
            program = Program(step.program.module, step.program.exported)
            program.places = step.program.places
            step = replace(step, program=program, changed=True)
        modified = any(modified for _, modified in headers)
        if isinstance(step, PassStep) and modified != step.modified:
            step = replace(step, reported_change=modified)
        judged = _in_lockstep(step) if isinstance(step, CompiledStep) else step
        stage = self._in_step(ranks, own, judged, partial(super().stage, own, judged))
        return self._agreed(ranks, own, replace(stage, step=step), given.changed)

    def confirmed(self, stages: Stages) -> JudgedStage:
        if not (ranks := works_together(*(stage.program for stage in stages))):
            return super().confirmed(stages)
        own, last = self._own(stages), stages[-1]
        runs = bool(last.run and not last.run.crashes)
        headers = self._begin(ranks, (len(stages), "plain"), last.confirmed, runs)
        if headers is None or all(done for done, _ in headers) or not all(r for _, r in headers):
            is_lost = ranks.lost and not self._memory.reports[last.step].lost
            if is_lost or self._memory.is_out_of_step:
                last = self._alone(ranks, own[:-1], own[-1])
            return replace(last, confirmed=True)
        stage = self._in_step(ranks, own[:-1], last.step, partial(super().confirmed, own))
        return self._agreed(ranks, own[:-1], stage)

    def _own(self, stages: Stages) -> list[JudgedStage]:
        """The stages with this rank's own faults, in place of the merged ones."""
        reports = [self._memory.reports.get(stage.step) for stage in stages]
        pairs = zip(stages, reports, strict=True)
        return [stage.but(faults=report.faults) if report else stage for stage, report in pairs]

    def _begin(self, ranks: Peers, place: Any, *facts: bool) -> list[tuple[bool, ...]] | None:
        """Every rank's facts. None if they are not all at the same place in their pipelines."""
        headers = None if self._memory.is_out_of_step else ranks.exchange((place, facts))
        if headers and any(not isinstance(h, tuple) or h[0] != place for h in headers):
            self._memory.is_out_of_step = True
        return None if self._memory.is_out_of_step or not headers else [h[1] for h in headers]

    def _in_step(
        self, ranks: Peers, earlier: Stages, step: Step, work: Callable[[], JudgedStage]
    ) -> JudgedStage:
        programs = {stage.index: stage.program for stage in earlier if stage.run is not None}
        lockstep = _lockstep(ranks, self.runner, programs | {len(earlier): step.program})
        with lockstep.entered():
            stage = work()
            if stage.run is None:
                del lockstep.programs[stage.index]
            lockstep.finish(None)
        return stage

    def _alone(self, ranks: Peers, earlier: Stages, stage: JudgedStage) -> JudgedStage:
        stage = stage.with_gaps(_NO_RANK if ranks.lost else _OUT_OF_STEP)
        report = self._report(ranks, earlier, stage, True)
        return with_reports(stage, {ranks.rank: report})

    def _agreed(
        self, ranks: Peers, earlier: Stages, stage: JudgedStage, is_edited: bool = True
    ) -> JudgedStage:
        """The stage with the findings of every rank."""
        reports = ranks.exchange(self._report(ranks, earlier, stage, is_edited))
        if reports is None:
            return self._alone(ranks, earlier, stage)
        return with_reports(stage, dict(enumerate(reports)))

    def _report(
        self, ranks: Peers, earlier: Stages, stage: JudgedStage, is_edited: bool
    ) -> RankReport:
        reports = self._memory.reports
        before = reports.get(earlier[-1].step) if earlier else None
        known = reports.get(stage.step, before)
        reports[stage.step] = report_of(ranks, earlier, stage, is_edited, before, known)
        return reports[stage.step]


def _in_lockstep(step: CompiledStep) -> Step:
    """The step with a compiler whose code waits for the other ranks when it is called."""
    if (function := step.compiler.function) is None:
        return step

    def compile_function(module: Any, inputs: Any) -> Any:
        needs_peers, compiled = communicates(Program(module)), function(module, inputs)
        if not (needs_peers and callable(compiled)):
            return compiled
        return lambda *args: run_whole("compiled", step.program, partial(compiled, *args))

    return replace(step, compiler=replace(step.compiler, function=compile_function))

"""Judging on several ranks: each judges its own graph, and all end with the same findings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from workbench.checks.collectives import missing_wait, with_removed_collectives
from workbench.engine.faults import placed_in
from workbench.engine.judge import Judge
from workbench.engine.merge import Group, Seen, Sighting, merge
from workbench.engine.stage import JudgedStage, Stages
from workbench.errors import raise_if_ours
from workbench.execution.lockstep import (
    CollectiveMismatch,
    JointRun,
    Lockstep,
    run_whole,
    works_together,
)
from workbench.execution.peers import Peers, show_ranks
from workbench.execution.runner import Runner
from workbench.graph.collectives import collective_name, communicates, early_reads
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.lineage.changes import Changes, Side
from workbench.recording.step import CompiledStep, Eager, PassStep, Step
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.results.stage import Fault, StageResult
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


class _Report(NamedTuple):
    """What one rank found up to a stage."""

    faults: tuple[Fault, ...]
    waits: tuple[Fault, ...]  # Missing ones, which no run shows.
    echoes: frozenset[str]  # The ids of findings that may only follow from another rank's fault.
    idle: frozenset[int]  # The stages whose pass left this rank's graph alone.
    lost: tuple[Fault, ...]
    result: StageResult


@dataclass
class _Memory:
    """What a judge keeps to itself. Its checks must follow this rank's own faults alone."""

    reports: WeakKeyDictionary[Step, _Report] = field(default_factory=WeakKeyDictionary)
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
        if (
            isinstance(step, PassStep)
            and not step.changed
            and any(changed for changed, _ in headers)
        ):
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
            stage = (
                self._alone(ranks, own[:-1], own[-1])
                if is_lost or self._memory.is_out_of_step
                else last
            )
            return replace(stage, confirmed=True)
        stage = self._in_step(ranks, own[:-1], last.step, partial(super().confirmed, own))
        return self._agreed(ranks, own[:-1], stage)

    def _own(self, stages: Stages) -> list[JudgedStage]:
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
        return _with_reports(stage, {ranks.rank: report})

    def _agreed(
        self, ranks: Peers, earlier: Stages, stage: JudgedStage, is_edited: bool = True
    ) -> JudgedStage:
        reports = ranks.exchange(self._report(ranks, earlier, stage, is_edited))
        if reports is None:
            return self._alone(ranks, earlier, stage)
        return _with_reports(stage, dict(enumerate(reports)))

    def _report(
        self, ranks: Peers, earlier: Stages, stage: JudgedStage, is_edited: bool
    ) -> _Report:
        reports = self._memory.reports
        before = reports.get(earlier[-1].step) if earlier else None
        known = reports.get(stage.step, before)
        echoes = {f.id for f in stage.own_findings if not is_edited or _is_echo(f, earlier, stage)}
        lost = known.lost if known else ()
        if ranks.lost and not lost:
            lost = (Fault(placed_in(stage, _lost_finding(ranks, stage)), frozenset()),)
        reports[stage.step] = _Report(
            tuple(_explained(fault, earlier, stage) for fault in stage.faults),
            _missing_waits(before.waits if before else (), stage),
            frozenset(echoes) | (known.echoes if known else frozenset()),
            (known.idle if known else frozenset()) | frozenset([] if is_edited else [stage.index]),
            lost,
            replace(stage.result, faults=(), stale={}),
        )
        return reports[stage.step]


def _in_lockstep(step: CompiledStep) -> Step:
    """With a compiler whose code meets the other ranks' when it is called."""
    if (function := step.compiler.function) is None:
        return step

    def compile_function(module: Any, inputs: Any) -> Any:
        needs_peers, compiled = communicates(Program(module)), function(module, inputs)
        if not (needs_peers and callable(compiled)):
            return compiled
        return lambda *args: run_whole("compiled", step.program, partial(compiled, *args))

    return replace(step, compiler=replace(step.compiler, function=compile_function))


def _lost_finding(ranks: Peers, stage: JudgedStage) -> Finding:
    who = show_ranks(ranks.silent) if ranks.silent else "a rank"
    return Finding(
        "crash",
        ranks.lost,
        title=f"{who} is lost in `{stage.name}`",
        help="look at that rank's own output, or use wb.debug_ranks, which finds the line",
        detail="lost rank",
        ranks=ranks.silent,
    )


def _missing_waits(known: Sequence[Fault], stage: JudgedStage) -> tuple[Fault, ...]:
    if stage.run is None:
        return tuple(known)
    reads, faults = early_reads(stage.program), []
    for fault in known:
        nodes = stage.lineage.descendants(fault.nodes) & {read.collective for read in reads}
        is_repaired = fault.is_open and not nodes
        faults.append(
            fault.repaired(stage.index, stage.name) if is_repaired else replace(fault, nodes=nodes)
        )
    if new := [read for read in reads if not any(read.collective in f.nodes for f in faults)]:
        finding = placed_in(stage, missing_wait(stage.program, new))
        faults.append(Fault(finding, frozenset(finding.sites)))
    return tuple(faults)


def _explained(fault: Fault, earlier: Stages, stage: JudgedStage) -> Fault:
    if not earlier or fault.finding.stage_index != stage.index:
        return fault
    finding = with_removed_collectives(fault.finding, earlier[-1].program, stage.lineage)
    return replace(fault, finding=finding)


def _is_echo(finding: Finding, earlier: Stages, stage: JudgedStage) -> bool:
    """Whether a finding is at a collective that the pass left alone, where others' data arrives."""
    if not earlier or finding.node not in stage.program.nodes:
        return finding.node is None and finding.kind != "pass_raised"
    changes = Changes(Side(earlier[-1].program), Side(stage.program), stage.lineage)
    is_collective = collective_name(stage.program.nodes[finding.node].target) is not None
    return is_collective and not changes.is_edited(finding.node)


def _with_reports(stage: JudgedStage, reports: Mapping[int, _Report]) -> JudgedStage:
    def seen(rank: int, report: _Report) -> Seen:
        result = replace(report.result, faults=(*report.waits, *report.faults))
        return Seen(result, f"rank {rank}", rank, rank, lambda f: f.id in report.echoes)

    def tell_gap(reason: Reason, having: list[Seen]) -> Reason:
        where = f"on {show_ranks([each.source for each in having])}, "
        return reason._replace(text=where * (len(having) < len(reports)) + reason.text)

    # Where every finding may be an echo, a rank whose graph was edited is the likelier source.
    ordered = sorted(reports.items(), key=lambda item: len(item[1].idle))
    result = merge(stage.result, [seen(*item) for item in ordered], _told, tell_gap)
    faults = sorted(result.faults, key=lambda fault: fault.finding.stage_index)
    lost = next(iter(reports.values())).lost
    return replace(stage, result=replace(result, faults=(*faults, *lost)))


def _told(group: Group) -> Fault:
    """An error leads its group, so a fault is repaired only once it is on every rank."""
    fault, first = group[0]

    def is_source(sighting: Sighting) -> bool:
        finding = sighting.fault.finding
        if first.may_follow(fault.finding):
            return finding.id == fault.finding.id
        return not sighting.seen.may_follow(finding)

    ranks = sorted({sighting.seen.source for sighting in group})
    sources = sorted({sighting.seen.source for sighting in group if is_source(sighting)})
    starts = f"starts on {show_ranks(sources)}, and " * (ranks != sources)
    lines = [fault.finding.cause, f"this {starts}shows on {show_ranks(ranks)}"]
    deadlocks = (f.finding.raised for f, _ in group if f.finding.detail == _MISMATCH)
    if fault.finding.detail != _MISMATCH and (raised := next(deadlocks, None)):
        lines.append(raised.summary.partition(": ")[2])
    finding = replace(fault.finding, cause="\n".join(lines), ranks=tuple(ranks))
    return replace(fault, finding=finding)


_MISMATCH = CollectiveMismatch.__name__

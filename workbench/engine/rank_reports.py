"""What each rank reports of a stage, and the findings that all of them make of those reports."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from workbench.checks.collectives import missing_wait, with_removed_collectives
from workbench.engine.faults import placed_in
from workbench.engine.merge import Group, Seen, Sighting, merge
from workbench.engine.stage import JudgedStage, Stages
from workbench.execution.lockstep import (
    CollectiveMismatch,
)
from workbench.execution.peers import Peers, show_ranks
from workbench.graph.collectives import collective_name, early_reads
from workbench.lineage.changes import Changes, Side
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.results.stage import Fault, StageResult

_MISMATCH = CollectiveMismatch.__name__


class RankReport(NamedTuple):
    """What one rank found up to a stage."""

    faults: tuple[Fault, ...]
    waits: tuple[Fault, ...]  # Missing ones, which no run shows.
    echoes: frozenset[str]  # The ids of findings that may only follow from another rank's fault.
    idle: frozenset[int]  # The stages whose pass left this rank's graph alone.
    lost: tuple[Fault, ...]
    result: StageResult


def report_of(
    ranks: Peers,
    earlier: Stages,
    stage: JudgedStage,
    is_edited: bool,
    before: RankReport | None,
    known: RankReport | None,
) -> RankReport:
    """This rank's report. `before` is that of the stage before, and `known` the latest one."""
    echoes = {f.id for f in stage.own_findings if not is_edited or _is_echo(f, earlier, stage)}
    idle = set() if is_edited else {stage.index}
    lost = known.lost if known else ()
    if known:
        echoes, idle = echoes | known.echoes, idle | known.idle
    if ranks.lost and not lost:
        lost = (Fault(placed_in(stage, _lost_finding(ranks, stage)), frozenset()),)
    return RankReport(
        tuple(_explained(fault, earlier, stage) for fault in stage.faults),
        _missing_waits(before.waits if before else (), stage),
        frozenset(echoes),
        frozenset(idle),
        lost,
        replace(stage.result, faults=(), stale={}),
    )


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


def with_reports(stage: JudgedStage, reports: Mapping[int, RankReport]) -> JudgedStage:
    """The stage with the reports of these ranks merged, so that each fault shows once."""

    def seen(rank: int, report: RankReport) -> Seen:
        result = replace(report.result, faults=(*report.waits, *report.faults))
        return Seen(result, f"rank {rank}", rank, rank, lambda f: f.id in report.echoes)

    def tell_gap(reason: Reason, having: list[Seen]) -> Reason:
        if len(having) == len(reports):
            return reason
        return reason._replace(text=f"on {show_ranks([s.source for s in having])}, {reason.text}")

    # Where every finding may be an echo, a rank whose graph was edited is the likelier source.
    ordered = sorted(reports.items(), key=lambda item: len(item[1].idle))
    result = merge(stage.result, [seen(*item) for item in ordered], _told, tell_gap)
    faults = sorted(result.faults, key=lambda fault: fault.finding.stage_index)
    lost = next(iter(reports.values())).lost
    return replace(stage, result=replace(result, faults=(*faults, *lost)))


def _told(group: Group) -> Fault:
    """A group's fault, with its ranks. An error leads, so a repair counts once all have it."""
    fault, first = group[0]

    def is_source(sighting: Sighting) -> bool:
        finding = sighting.fault.finding
        if first.may_follow(fault.finding):
            return finding.id == fault.finding.id
        return not sighting.seen.may_follow(finding)

    ranks = sorted({sighting.seen.source for sighting in group})
    sources = sorted({sighting.seen.source for sighting in group if is_source(sighting)})
    starts = f"starts on {show_ranks(sources)}, and " if ranks != sources else ""
    lines = [fault.finding.cause, f"this {starts}shows on {show_ranks(ranks)}"]
    deadlocks = (f.finding.raised for f, _ in group if f.finding.detail == _MISMATCH)
    if fault.finding.detail != _MISMATCH and (raised := next(deadlocks, None)):
        lines.append(raised.summary.partition(": ")[2])
    finding = replace(fault.finding, cause="\n".join(lines), ranks=tuple(ranks))
    return replace(fault, finding=finding)

"""Running a new stage, comparing it with the right earlier ones, and blaming the right one."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.checks import metadata, plain
from workbench.checks.behaviour import compare_behaviour, unchecked_results
from workbench.checks.crash import crashes_in
from workbench.checks.explain.explanation import listed
from workbench.checks.locate.pair import Pair
from workbench.checks.operators import registration_findings, unrun_notes, unrunnable_nodes
from workbench.engine.faults import BEHAVIOUR, FaultTracker
from workbench.execution.runner import Runner
from workbench.graph.changes import Changes, Side
from workbench.graph.matching import match_by_values
from workbench.graph.run import Run
from workbench.results.finding import Finding
from workbench.results.stage import StageRecord, lineage_between
from workbench.tensors.comparison import Tolerance
from workbench.tensors.snr import NoiseBound


class Judge:
    """Fills in the last of `records`, and enters what it finds in `tracker`."""

    def __init__(
        self,
        records: Sequence[StageRecord],
        tracker: FaultTracker,
        runner: Runner,
        eager: Run,
        tolerance: Tolerance | None,
    ) -> None:
        self._records, self._record, self._tracker = records, records[-1], tracker
        self._runner, self._eager, self._tolerance = runner, eager, tolerance
        self._last = self._last_run_before(self._record.index)

    def _last_run_before(self, index: int) -> StageRecord:
        return next(record for record in reversed(self._records[:index]) if record.run is not None)

    def _pair(self, before: StageRecord) -> Pair:
        after = self._record
        assert before.run is not None and after.run is not None
        lineage = lineage_between(self._records, before.index, after.index)
        sides = before.program, before.run, after.program, after.run
        between = self._records[before.index + 1 :]
        bound = NoiseBound.across(record.min_snr for record in between if record.changed)
        return Pair(
            *sides, lineage, self._runner, bound or self._tolerance, self._records[0].program
        )

    def run_and_compare(self, trusts_metadata: bool) -> None:
        record, last = self._record, self._last
        assert last.run is not None
        if reasons := unrunnable_nodes(record.program, self._runner.device.type != "meta"):
            record.unchecked = unrun_notes(record.program, reasons)
            return
        adjacent = last.index == record.index - 1
        if adjacent and not record.changed and self._runner.reuse:
            record.run, record.drift = last.run, last.drift
            record.unchecked = tuple(unchecked_results(last.run))
            if metadata.same_claims(record.program, last.program):
                record.stale = last.stale
            else:
                self._check_metadata(self._pair(last), trusts_metadata)
            return
        lineage = lineage_between(self._records, last.index, record.index)
        record.run = self._runner.run(record.program, last.run, lineage)
        record.drift = plain.drift(self._eager, record.run)
        if adjacent:
            record.lineage = match_by_values(record.lineage, last.run, record.run)
        pair = self._pair(last)
        blocked = {name for name, s in last.run.steps.items() if s.borrowed or not s.has_value}
        crashes = [replace(c, finding=self._with_doubt(c.finding, last)) for c in crashes_in(pair)]
        self._tracker.settle_crashes(crashes, blocked - {last.program.output})
        self._check_behaviour(pair)
        self._check_metadata(pair, trusts_metadata)

    def _check_behaviour(self, pair: Pair) -> None:
        record, tracker, report = self._record, self._tracker, compare_behaviour(pair)
        record.exact, record.unchecked = report.exact, tuple(report.unchecked)
        record.loss = report.loss
        crashes = [fault.finding for fault in tracker.faults if fault.finding.kind == "crash"]
        own = [finding for finding in crashes if finding.stage_index == record.index]
        at_crashes = {name for finding in own for name in (*finding.sites, *finding.related)}
        found = [
            f
            for f in self._without_trace_repairs(report.findings)
            if at_crashes.isdisjoint(f.sites)
        ]

        # While faults are open, a difference from the last stage may be their repair. And what a
        # crash hid, such as strides and aliasing, has not been compared since that crash began.
        faults = {i: tracker.faults[i].finding for i in tracker.open(*BEHAVIOUR)}
        known = [i for i, finding in faults.items() if finding.stage_index and finding.slots]
        recovers = pair.before_run.crashes and not pair.after_run.crashes
        starts = [tracker.faults[i].finding.stage_index for i in known] if found or recovers else []
        if recovers:
            starts += [
                f.stage_index
                for f in crashes
                if f.repaired_by and f.stage_index and self._was_open(f)
            ]
        base = self._last_run_before(min(starts)) if starts else self._last
        if starts:
            lasting = compare_behaviour(self._pair(base)).findings
            found = tracker.settle_behaviour(found, lasting, known)
        for finding in found:
            self._blame(finding, base)

    def _was_open(self, crash: Finding) -> bool:
        """Whether a crash belongs to the unbroken spell of crashing stages that has just ended."""
        spell = self._records[crash.stage_index : -1]
        return all(record.run is None or record.run.crashes for record in spell)

    def _blame(self, finding: Finding, base: StageRecord) -> None:
        """Across stages that could not be compared, blame the one that edited the node."""
        records = self._records
        for record in records[base.index + 1 : -1]:
            back = lineage_between(records, record.index, self._record.index).same
            sides = Side(records[record.index - 1].program), Side(record.program)
            changes = Changes(*sides, record.lineage)
            names = [back.get(name) for name in (finding.node or "", *finding.related)]
            if names[0] and any(name and changes.is_edited(name) for name in names):
                sites = tuple(back[site] for site in finding.sites if site in back)
                earlier = replace(finding, node=names[0], sites=sites, related=(), removed=())
                earlier = replace(earlier, op=str(record.program.nodes[names[0]].target))
                self._tracker.add([earlier], record, nodes_now=finding.sites)
                return
        is_adjacent = base.index == self._record.index - 1
        finding = finding if is_adjacent else replace(finding, removed=())
        self._tracker.add([self._with_doubt(finding, base)])

    def _with_doubt(self, finding: Finding, base: StageRecord) -> Finding:
        between = self._records[base.index + 1 : -1]
        unrun = [record.name for record in between if record.changed and record.run is None]
        if not unrun:
            return finding
        doubt = f"{listed(unrun)} could not be run, and may be at fault instead"
        return replace(finding, cause=f"{finding.cause}\n{doubt}")

    def _without_trace_repairs(self, found: list[Finding]) -> list[Finding]:
        """A pass that brings back what tracing lost differs from the stage before, and is right."""
        record, tracker = self._record, self._tracker
        faults = {i: tracker.faults[i].finding for i in tracker.open(*BEHAVIOUR)}
        of_trace = {i: finding.slots for i, finding in faults.items() if not finding.stage_index}
        if not (of_trace and found and record.run and not record.run.crashes):
            return found
        still = plain.against_eager(
            self._eager, record.program, record.run, self._runner, self._tolerance
        )
        wrong = {slot for finding in still for slot in finding.slots}
        tracker.repair(i for i, slots in of_trace.items() if slots and wrong.isdisjoint(slots))
        return [finding for finding in found if wrong & finding.slots or not finding.slots]

    def _check_metadata(self, pair: Pair, trusted: bool) -> None:
        record, first, tracker = self._record, self._records[0], self._tracker
        record.stale = metadata.stale_nodes(record.program, pair.after_run)
        known = {name for f in tracker.faults for name in (*f.nodes, *f.finding.related)}
        suspects = [n for n in record.program.nodes if n in known or _has_new_operator(pair, n)]
        tracker.add(
            registration_findings(record.program, pair.after_run, record.stale, suspects, known)
        )
        tracker.settle_metadata(record.stale)
        if trusted or not metadata.describes_inputs(first.program, first.stale):
            return
        own = [f for f in tracker.faults if f.finding.stage_index == record.index]
        at_fault = {name for fault in own for name in (*fault.nodes, *fault.finding.related)}
        if not at_fault.isdisjoint(record.program.attributes):  # Such as weights cast all at once.
            at_fault.update(filter(pair.changes.is_edited, record.program.attributes))
        excused = at_fault | record.program.downstream({n.partition(".")[0] for n in at_fault})
        tracker.add(metadata.stale_findings(pair, record.stale, self._last.stale, excused))


def _has_new_operator(pair: Pair, name: str) -> bool:
    old = pair.lineage.same.get(name)
    return old is None or pair.before.nodes[old].target != pair.after.nodes[name].target

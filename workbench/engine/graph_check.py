"""Running a new stage, comparing it with the right earlier ones, and blaming the right one."""

from dataclasses import replace

from workbench.checks import metadata, plain
from workbench.checks.behaviour import compare_behaviour, unchecked_results
from workbench.checks.compare.comparison import compare
from workbench.checks.compare.pair import Pair
from workbench.checks.crash import crashes_in
from workbench.checks.explain.operators import registration_findings
from workbench.engine.faults import BEHAVIOUR, FaultTracker
from workbench.engine.stage import JudgedStage, Stages, Terms, last_that_ran, pair_of
from workbench.errors import listed
from workbench.lineage.changes import Changes, Side
from workbench.lineage.lineage import inherit_places, lineage_between
from workbench.lineage.matching import match_by_values
from workbench.results.finding import Finding


class GraphCheck:
    """The check of one graph that can be run. What it finds goes to the tracker."""

    def __init__(
        self, earlier: Stages, stage: JudgedStage, tracker: FaultTracker, terms: Terms
    ) -> None:
        self._earlier, self._stage, self._tracker, self._terms = earlier, stage, tracker, terms
        self._runner, self._tolerance = terms.runner, terms.tolerance
        self._last, self._last_run = last_that_ran(earlier)

    @property
    def _stages(self) -> Stages:
        return [*self._earlier, self._stage]

    def _pair(self, before: JudgedStage) -> Pair:
        return pair_of(self._stages, before.index, self._stage.index, self._runner, self._tolerance)

    def judged(self) -> JudgedStage:
        stage, last, last_run = self._stage, self._last, self._last_run
        adjacent = last.index == stage.index - 1
        if adjacent and not stage.changed and self._runner.reuse:
            stage = stage.with_run(last_run).but(drift=last.result.drift, stale=last.result.stale)
            record = compare(last_run, last_run, waived=stage.step.policy.waived).record(last.name)
            self._stage = stage.with_record(record).with_gaps(*unchecked_results(last_run))
            if not metadata.same_claims(stage.program, last.program):
                self._check_metadata(self._pair(last))
            return self._stage

        lineage = lineage_between(self._stages, last.index, stage.index)
        run = self._runner.run(stage.program, last_run, lineage)
        if adjacent:
            sides = Side(last.program, last_run), Side(stage.program, run)
            stage = replace(stage, lineage=match_by_values(stage.lineage, *sides))
            if lineage.guessed:
                inherit_places(stage.program, last.program, stage.lineage)
        self._stage = stage.with_run(run).but(drift=plain.drift(self._terms.baseline, run))
        pair = self._pair(last)
        blocked = {name for name, s in last_run.steps.items() if s.borrowed or not s.has_value}
        crashes = [replace(c, finding=self._with_doubt(c.finding, last)) for c in crashes_in(pair)]
        self._tracker.settle_crashes(crashes, blocked - {last.program.output})
        self._check_behaviour(pair)
        self._check_metadata(pair)
        return self._stage

    def _check_behaviour(self, pair: Pair) -> None:
        stage, tracker, report = self._stage, self._tracker, compare_behaviour(pair)
        self._stage = stage.but(compared=report.compared, loss=report.loss).with_gaps(
            *report.unchecked
        )
        crashes = [fault.finding for fault in tracker.faults if fault.finding.kind == "crash"]
        own = [finding for finding in crashes if finding.stage_index == stage.index]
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
        base = last_that_ran(self._earlier[: min(starts)])[0] if starts else self._last
        if starts:
            lasting = compare_behaviour(self._pair(base)).findings
            found = tracker.settle_behaviour(found, lasting, known)
        for finding in found:
            self._blame(finding, base)

    def _was_open(self, crash: Finding) -> bool:
        """Whether a crash belongs to the unbroken spell of crashing stages that has just ended."""
        spell = self._stages[crash.stage_index : -1]
        return all(stage.run is None or stage.run.crashes for stage in spell)

    def _blame(self, finding: Finding, base: JudgedStage) -> None:
        """Across stages that could not be compared, blame the one that edited the node."""
        stages = self._stages
        for stage in stages[base.index + 1 : -1]:
            back = lineage_between(stages, stage.index, self._stage.index).same
            sides = Side(stages[stage.index - 1].program), Side(stage.program)
            changes = Changes(*sides, stage.lineage)
            names = [back.get(name) for name in (finding.node or "", *finding.related)]
            if names[0] and any(name and changes.is_edited(name) for name in names):
                sites = tuple(back[site] for site in finding.sites if site in back)
                earlier = replace(finding, node=names[0], sites=sites, related=(), removed=())
                earlier = replace(earlier, op=str(stage.program.nodes[names[0]].target))
                self._tracker.add([earlier], stage, nodes_now=finding.sites)
                return
        is_adjacent = base.index == self._stage.index - 1
        finding = finding if is_adjacent else replace(finding, removed=())
        self._tracker.add([self._with_doubt(finding, base)])

    def _with_doubt(self, finding: Finding, base: JudgedStage) -> Finding:
        between = self._stages[base.index + 1 : -1]
        unrun = [stage.name for stage in between if stage.changed and stage.run is None]
        if not unrun:
            return finding
        doubt = f"{listed(unrun)} could not be run, and may be at fault instead"
        return replace(finding, cause=f"{finding.cause}\n{doubt}")

    def _without_trace_repairs(self, found: list[Finding]) -> list[Finding]:
        """A pass that brings back what tracing lost differs from the stage before, and is right."""
        stage, tracker = self._stage, self._tracker
        faults = {i: tracker.faults[i].finding for i in tracker.open(*BEHAVIOUR)}
        of_trace = {i: f.slots for i, f in faults.items() if f.slots and not f.stage_index}
        eager = self._terms.eager.run
        if not (eager and of_trace and found and stage.run and not stage.run.crashes):
            return found
        still = plain.against_eager(
            eager, stage.program, stage.run, self._runner, self._tolerance
        ).findings
        wrong = {slot for finding in still for slot in finding.slots}
        tracker.repair(i for i, slots in of_trace.items() if wrong.isdisjoint(slots))
        return [finding for finding in found if wrong & finding.slots or not finding.slots]

    def _check_metadata(self, pair: Pair) -> None:
        stage, first, tracker = self._stage, self._stages[0], self._tracker
        stale = metadata.stale_nodes(stage.program, pair.after_run)
        known = {name for f in tracker.faults for name in (*f.nodes, *f.finding.related)}
        suspects = [n for n in stage.program.nodes if n in known or _has_new_operator(pair, n)]
        report = registration_findings(stage.program, pair.after_run, stale, suspects, known)
        stale = dict.fromkeys(report.wrong_fakes, "fake") | stale
        self._stage = stage.but(stale=stale).with_gaps(*report.unchecked)
        is_waived = "metadata" in pair.waived
        tracker.add(f for f in report.findings if not (is_waived and f.kind == "stale_meta"))
        tracker.settle_metadata(stale)
        trusted = is_waived or stage.step.policy.is_builtin or not self._runner.scenario.is_example
        if trusted or not metadata.describes_inputs(first.program, first.result.stale):
            return
        own = [f for f in tracker.faults if f.finding.stage_index == stage.index]
        at_fault = {name for fault in own for name in (*fault.nodes, *fault.finding.related)}
        if not at_fault.isdisjoint(stage.program.attributes):  # Such as weights cast all at once.
            at_fault.update(filter(pair.changes.is_edited, stage.program.attributes))
        excused = at_fault | stage.program.downstream({n.partition(".")[0] for n in at_fault})
        if "missing_metadata" in pair.waived:
            stale = {name: problem for name, problem in stale.items() if problem != "missing"}
        tracker.add(metadata.stale_findings(pair, stale, self._last.result.stale, excused))


def _has_new_operator(pair: Pair, name: str) -> bool:
    old = pair.lineage.same.get(name)
    return old is None or pair.before.nodes[old].target != pair.after.nodes[name].target

"""From a program, a pass and a runner to a judged stage."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from workbench.capture.capture import Capture
from workbench.checks import metadata, plain
from workbench.checks.behaviour import compare_behaviour, unchecked_results
from workbench.checks.crash import crashes_in
from workbench.checks.ledger import BEHAVIOUR, Ledger
from workbench.checks.malformed import malformed_findings
from workbench.checks.pair import Pair
from workbench.checks.raised import raised_finding
from workbench.compare.changes import Changes, Side
from workbench.compare.matching import match, match_by_values
from workbench.compare.tensors import Tolerance, equal
from workbench.core.errors import summarize
from workbench.core.finding import Finding
from workbench.core.lineage import Lineage
from workbench.core.program import Program
from workbench.core.record import StageRecord, lineage_between
from workbench.core.run import Run
from workbench.execution.placement import Placement
from workbench.execution.runner import Runner
from workbench.pipeline.apply import Application, apply_pass
from workbench.pipeline.conventions import Pass

Records = Sequence[StageRecord]


@dataclass(frozen=True)
class Evaluator:
    capture: Capture
    runner: Runner
    tolerance: Tolerance | None

    def trace_stage(self, run_eager_again: Callable[[], Run]) -> StageRecord:
        started, program = time.perf_counter(), self.capture.program
        record = StageRecord(0, "trace", program, notes=self.capture.notes)
        ledger = Ledger([], record)
        run = record.run = self.runner.run(program)
        pair = Pair(program, run, program, run, Lineage.unchanged(program), self.runner)
        ledger.settle_crashes(crashes_in(pair), ())
        record.unchecked = tuple(unchecked_results(run))
        if not run.crashes:
            found = self._against_eager(program, run)
            if any(f.kind in ("values", "mutation") for f in found) and not self._repeats(
                run_eager_again()
            ):
                found = []
                record.unchecked += (
                    "the model gives different results on every call, even when seeded",
                )
            ledger.add(found)
        record.stale = metadata.stale_nodes(program, run)
        if not metadata.describes_inputs(program, record.stale):
            record.notes += (
                "the graph has no metadata for these inputs, so metadata is not checked",
            )
        record.drift = plain.drift(self.capture.eager, run)
        record.exact = record.drift == 0
        record.faults, record.check_seconds = tuple(ledger.faults), time.perf_counter() - started
        return record

    def _against_eager(self, program: Program, run: Run) -> list[Finding]:
        """Eager ran on the model's own device. Another has other rounding and random numbers."""
        home = self.runner.placement.home
        if self.runner.placement.moves:
            run = replace(self.runner, placement=Placement(home, home)).run(program)
        found = plain.differences_from(self.capture.eager, program, run, self.tolerance)
        remedy = (
            "this comes from tracing, not from a pass; later stages are judged against this graph"
        )
        return [replace(f, cause=f"against the eager model, {f.cause}", help=remedy) for f in found]

    def _repeats(self, again: Run) -> bool:
        results = self.capture.eager.results
        return all(
            equal(again.results[slot].value, result.value)
            for slot, result in results.items()
            if slot in again.results
        )

    def next_stage(self, records: Records, step: Pass, name: str) -> StageRecord:
        parent = next(record for record in reversed(records) if record.usable)
        application = apply_pass(step, parent.program, self.runner.inputs)
        started = time.perf_counter()
        if application.program is None:
            record = self._without_graph(records, parent, step, name, application)
        else:
            record = self._with_graph(records, parent, step, name, application)
        record.modified = record.changed if application.modified is None else application.modified
        record.pass_seconds, record.check_seconds = (
            application.seconds,
            time.perf_counter() - started,
        )
        return record

    def _without_graph(
        self, records: Records, parent: StageRecord, step: Pass, name: str, application: Application
    ) -> StageRecord:
        """The stage keeps the graph that it was given, and the pipeline goes on from that."""
        assert application.error is not None
        previous = records[-1]
        record = replace(previous, index=len(records), name=name, notes=(), unchecked=())
        record.lineage, record.changed, record.applied = (
            Lineage.unchanged(previous.program),
            False,
            False,
        )
        ledger, problem = Ledger(records, record), summarize(application.error)
        broken = [ledger.faults[i].finding for i in ledger.open("crash", "malformed")]
        healthy = (
            records[min(f.stage_index for f in broken) - 1]
            if broken and broken[0].stage_index
            else None
        )
        if not application.called:
            record.unchecked = (f"the graph cannot be made into an ExportedProgram: {problem}",)
        elif healthy and apply_pass(step, healthy.program, self.runner.inputs).program:
            record.unchecked = (
                f"the pass fails on the graph that `{broken[0].stage}` broke: {problem}",
            )
        else:
            ledger.add([raised_finding(application.error, previous.program, step.is_builtin)])
        record.faults = tuple(ledger.faults)
        return record

    def _with_graph(
        self, records: Records, parent: StageRecord, step: Pass, name: str, application: Application
    ) -> StageRecord:
        program, previous = application.program, records[-1]
        assert program is not None
        record = StageRecord(len(records), name, program, usable=application.usable)
        record.changed = not program.same_computation(previous.program)
        if record.changed:
            lineage = match(parent.program, program, application.evidence)
            if parent is not previous:
                lineage = lineage_between(records, previous.index, parent.index).then(lineage)
            record.lineage = lineage
        else:
            record.lineage = Lineage.unchanged(program)
        if program is not previous.program:
            inherit_places(program, previous.program, record.lineage)
        ledger = Ledger(records, record)
        if self._is_runnable(record, previous, ledger, application):
            self._run_and_judge([*records, record], ledger, step.is_builtin)
        record.faults = tuple(ledger.faults)
        return record

    def _is_runnable(
        self, record: StageRecord, previous: StageRecord, ledger: Ledger, application: Application
    ) -> bool:
        if record.program is previous.program and previous.run:
            return True
        count = len(self.runner.inputs.values) if record.usable else None
        found = malformed_findings(record.program, count, previous.program, record.lineage)
        if not found and application.error is not None:
            cause = (
                f"the program's graph and signature do not agree: {summarize(application.error)}"
            )
            found = [
                Finding("malformed", cause, help="update graph_signature along with the graph")
            ]
        known = ledger.open("malformed", "crash") if previous.run is None else []
        if not found:
            ledger.repair(ledger.open("malformed") if previous.usable else ())
            return True
        remedies = {ledger.faults[i].finding.help for i in known}
        ledger.add(finding for finding in found if finding.help not in remedies)
        record.unchecked = ("the graph cannot be run",)
        return False

    def _pair(self, records: Records, start: int) -> Pair:
        before, after = records[start], records[-1]
        assert before.run is not None and after.run is not None
        lineage = lineage_between(records, start, after.index)
        return Pair(
            before.program,
            before.run,
            after.program,
            after.run,
            lineage,
            self.runner,
            self.tolerance,
        )

    def _run_and_judge(self, records: Records, ledger: Ledger, is_builtin: bool) -> None:
        record = records[-1]
        last = next(r for r in reversed(records[:-1]) if r.run is not None)
        assert last.run is not None
        adjacent = last is records[-2]
        if adjacent and not record.changed and self.runner.reuse:
            record.run, record.drift, record.confirmed = last.run, last.drift, last.confirmed
            record.unchecked = tuple(unchecked_results(last.run))
            pair = self._pair(records, last.index)
        else:
            lineage = lineage_between(records, last.index, record.index)
            record.run = self.runner.run(record.program, last.run, lineage)
            if adjacent:
                record.lineage = match_by_values(record.lineage, last.run, record.run)
            pair = self._pair(records, last.index)
            did_not_run = [
                name for name, s in last.run.steps.items() if s.borrowed or not s.has_value
            ]
            ledger.settle_crashes(crashes_in(pair), set(did_not_run) - {last.program.output})
            self._judge_behaviour(records, pair, ledger, last)
            record.drift = plain.drift(self.capture.eager, record.run)
        self._judge_metadata(records, pair, ledger, last, is_builtin)

    def _judge_behaviour(
        self, records: Records, pair: Pair, ledger: Ledger, last: StageRecord
    ) -> None:
        record, report = records[-1], compare_behaviour(pair)
        record.exact, record.unchecked = report.exact, tuple(report.unchecked)
        found = self._without_trace_repairs(report.findings, record, ledger)
        crashes = [f.finding for f in ledger.faults if f.finding.kind == "crash"]
        at_crashes = {
            n for f in crashes if f.stage_index == record.index for n in (*f.sites, *f.related)
        }
        found = [finding for finding in found if at_crashes.isdisjoint(finding.sites)]
        known = [i for i in ledger.open(*BEHAVIOUR) if ledger.faults[i].finding.stage_index]
        starts = [ledger.faults[i].finding.stage_index for i in known] if found else []
        if pair.before_run.crashes and not pair.after_run.crashes:
            # What a crash hid, such as strides and aliasing, has not been compared since it began.
            starts += [
                f.stage_index for f in crashes if f.repaired_by == record.name and f.stage_index
            ]
            starts += [ledger.faults[i].finding.stage_index for i in known]
        if not starts:
            for finding in found:
                self._blame(finding, records, last.index, ledger)
            return
        base = next(r for r in reversed(records[: min(starts)]) if r.run is not None)
        lasting = compare_behaviour(self._pair(records, base.index)).findings
        for finding in ledger.settle_behaviour(found, lasting, known):
            self._blame(finding, records, base.index, ledger)

    def _blame(self, finding: Finding, records: Records, since: int, ledger: Ledger) -> None:
        """Across stages that could not be compared, blame the one that edited the node."""
        for record in records[since + 1 : -1]:
            back = lineage_between(records, record.index, len(records) - 1).same
            changes = Changes(
                Side(records[record.index - 1].program), Side(record.program), record.lineage
            )
            names = [back.get(name) for name in (finding.node or "", *finding.related)]
            if names[0] and any(name and changes.is_edited(name) for name in names):
                sites = tuple(back[site] for site in finding.sites if site in back)
                ledger.add(
                    [replace(finding, node=names[0], sites=sites, related=(), removed=())], record
                )
                return
        ledger.add([finding if since == len(records) - 2 else replace(finding, removed=())])

    def _without_trace_repairs(
        self, found: list[Finding], record: StageRecord, ledger: Ledger
    ) -> list[Finding]:
        """A pass that brings back what tracing lost differs from the stage before, and is right."""
        of_trace = [i for i in ledger.open(*BEHAVIOUR) if not ledger.faults[i].finding.stage_index]
        if not (of_trace and found and record.run and not record.run.crashes):
            return found
        wrong = {slot for f in self._against_eager(record.program, record.run) for slot in f.slots}
        ledger.repair(
            i
            for i in of_trace
            if ledger.faults[i].finding.slots and wrong.isdisjoint(ledger.faults[i].finding.slots)
        )
        return [finding for finding in found if wrong & finding.slots or not finding.slots]

    def _judge_metadata(
        self, records: Records, pair: Pair, ledger: Ledger, last: StageRecord, is_builtin: bool
    ) -> None:
        record = records[-1]
        if record.run is last.run and metadata.same_claims(record.program, last.program):
            record.stale = last.stale
            return
        record.stale = metadata.stale_nodes(record.program, pair.after_run)
        ledger.settle_metadata(record.stale)
        if is_builtin or not metadata.describes_inputs(records[0].program, records[0].stale):
            return
        faults = [f for f in ledger.faults if f.is_open and f.finding.kind != "stale_meta"]
        starts = {
            n
            for f in faults
            if f.finding.stage_index == record.index
            for n in (*f.nodes, *f.finding.related)
        }
        ledger.add(
            metadata.stale_findings(
                pair, record.stale, last.stale, downstream(record.program, starts)
            )
        )

    def confirm(self, records: Records) -> None:
        """Call the last stage's generated code once, with nothing reused or stood in for."""
        record = records[-1]
        if record.confirmed or record.run is None or record.run.crashes:
            return
        try:
            run = self.runner.run_plainly(record.program)
        except Exception as error:
            self._blame_generated_code(records, error)
        else:
            placed = self.runner.placement.program(record.program)
            for finding in plain.differences_from(run, placed, record.run, None)[:1]:
                record.unchecked += (
                    f"a plain run does not repeat the checked one: {finding.cause}",
                )
        record.confirmed = True

    def _blame_generated_code(self, records: Records, error: Exception) -> None:
        record = guilty = records[-1]
        if any(
            fault.is_open and fault.finding.kind in ("shape", "crash") for fault in record.faults
        ):
            return
        for earlier in reversed(records[:-1]):
            try:
                self.runner.run_plainly(earlier.program)
                break
            except Exception:
                guilty = earlier
        cause = f"every node runs, but calling the generated code raises {summarize(error)}"
        ledger = Ledger(records, replace(record, changed=False))
        ledger.add(
            [Finding("crash", cause, help="read stage.graph_module.code for what FX cannot write")],
            guilty,
        )
        record.faults = tuple(ledger.faults)


def inherit_places(program: Program, before: Program, lineage: Lineage) -> None:
    """Hand-made nodes have no module or source line, and retraced ones have those of the graph."""
    for name, origin in lineage.origins.items():
        if place := before.place(origin):
            program.places[name] = place
    for name, call in program.calls.items():
        if not program.place(name) and name != program.output:
            program.places[name] = next(
                filter(None, map(program.places.get, call.inputs[::-1])), program.place(name)
            )
    for path, (old_path, inner) in lineage.bodies.items():
        inherit_places(program.bodies[path], before.bodies[old_path], inner)


def downstream(program: Program, starts: set[str]) -> set[str]:
    found = {name.partition(".")[0] for name in starts} | starts
    for name, call in program.calls.items():
        if starts and not found.isdisjoint(call.inputs):
            found.add(name)
    return found

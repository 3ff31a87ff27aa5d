"""From a program, a pass and a runner to a judged stage."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from workbench.checks import metadata, plain
from workbench.checks.behaviour import unchecked_results
from workbench.checks.crash import crashes_in
from workbench.checks.locate.pair import Pair
from workbench.checks.malformed import malformed_findings
from workbench.checks.operators import registration_findings
from workbench.checks.raised import raised_finding
from workbench.engine.backends.stage import BackendJudge, BackendRecord
from workbench.engine.comparison import Judge
from workbench.engine.faults import FaultTracker
from workbench.errors import WorkbenchError, summarize
from workbench.execution.cache import RunCache
from workbench.execution.hazards import OUT_OF_MEMORY_HELP, Fatal, OutOfMemory, is_out_of_memory
from workbench.execution.runner import Runner
from workbench.graph.lineage import Lineage, inherit_places
from workbench.graph.matching import match
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.recording.backend import Backend
from workbench.recording.capture.capturer import Capturer
from workbench.recording.passes.apply import Application, Spare, apply_pass
from workbench.recording.passes.conventions import Pass
from workbench.recording.step import RecordedPass
from workbench.results.finding import Finding
from workbench.results.stage import StageRecord, lineage_between
from workbench.tensors.comparison import Tolerance
from workbench.tensors.snr import NoiseBound

Records = Sequence[StageRecord]


def trace_stage(
    program: Program,
    capturer: Capturer,
    runner: Runner,
    tolerance: Tolerance | None,
    budget: int | None = None,
) -> tuple["Evaluator", StageRecord]:
    """Judge the traced graph against the eager model."""
    started = time.perf_counter()
    run = runner.run(program)
    # An exported program has no eager model but its own graph. One that kills its process at a
    # node would kill it again, and tell less.
    is_fatal = any(isinstance(run.steps[name].error, Fatal) for name in run.crashes)
    is_own_reference = is_fatal or (capturer.is_exported and not run.crashes)
    eager, notes = Run({}, run.results), capturer.notes
    try:
        eager = eager if is_own_reference else capturer.run_eager(program)
    except WorkbenchError:
        if capturer.device.type != "meta":
            raise
        is_own_reference = True
        notes += ("the eager model cannot run without data, so the graph is not held against it",)
    record = StageRecord(0, "trace", program, run=run, notes=notes)
    record.unchecked = tuple(unchecked_results(run))
    tracker = FaultTracker([], record)
    pair = Pair(program, run, program, run, Lineage.unchanged(program), runner)
    tracker.settle_crashes(crashes_in(pair), ())
    if not (is_own_reference or run.crashes):
        found = plain.against_eager(eager, program, run, runner, tolerance)
        if found and not plain.same_results(eager, capturer.run_eager(program)):
            record.unchecked += ("the model gives other results on every call, even when seeded",)
        else:
            tracker.add(found)
    record.stale = metadata.stale_nodes(program, run)
    at_fault = {name for fault in tracker.faults for name in fault.nodes}
    tracker.add(registration_findings(program, run, record.stale, program.nodes, at_fault))
    if not metadata.describes_inputs(program, record.stale):
        record.notes += ("the graph has no metadata for these inputs, so metadata is not checked",)
    record.drift = plain.drift(eager, run)
    record.exact = record.drift == 0
    record.faults, record.check_seconds = tuple(tracker.faults), time.perf_counter() - started
    cache = RunCache(runner.device, budget)
    cache.admit(run, program, runner)
    return Evaluator(eager, runner, tolerance, cache), record


def given_stage(
    program: Program, runner: Runner, tolerance: Tolerance | None
) -> tuple["Evaluator", StageRecord]:
    """Start from a graph that has no eager model, and so stands for one."""
    run = runner.run(program)
    record = StageRecord(0, "trace", program, run=run, drift=plain.drift(run, run))
    record.unchecked = tuple(unchecked_results(run))
    tracker = FaultTracker([], record)
    pair = Pair(program, run, program, run, Lineage.unchanged(program), runner)
    tracker.settle_crashes(crashes_in(pair), ())
    record.faults, record.stale = tuple(tracker.faults), metadata.stale_nodes(program, run)
    return Evaluator(run, runner, tolerance, RunCache(runner.device)), record


@dataclass(frozen=True)
class Evaluator:
    eager: Run
    runner: Runner
    tolerance: Tolerance | None
    cache: RunCache
    # `replace` makes a new one, so it lasts for one run of a pipeline, with no user code between.
    _spare: Spare = field(default_factory=Spare, init=False, compare=False, repr=False)

    def next_stage(self, records: Records, step: Pass, name: str) -> StageRecord:
        with self.cache.in_use():
            try:
                record = self._judged(records, step, name)
            except (OutOfMemory, MemoryError, RuntimeError) as error:
                record = _idle_after(records[-1], name)
                record.unchecked = (_out_of_memory(error),)
            if record.run is not None and not isinstance(record, BackendRecord):
                self.cache.admit(record.run, record.program, replace(self.runner, on_node=_idle))
        return record

    def _judged(self, records: Records, step: Pass, name: str) -> StageRecord:
        if isinstance(records[-1], BackendRecord):
            raise WorkbenchError(
                f"`{name}` comes after the backend `{records[-1].name}`, which gives no graph",
                "put one backend last; lowering.undo() takes it off, and replace() swaps it",
            )
        if isinstance(step, Backend):
            self.confirm(records)
            bound = NoiseBound.across([step.min_snr]) or self.tolerance
            judged = BackendJudge(records, step, self.runner, self.eager, bound).stage(name)
            judged.min_snr = step.min_snr
            return judged
        parent = next(record for record in reversed(records) if record.usable)
        if isinstance(step, RecordedPass):
            application = step.applied_to(parent.program)
        else:
            application = apply_pass(step, parent.program, self.runner.inputs, self._spare)
        started = time.perf_counter()
        if application.program is None:
            record = self._without_graph(records, step, name, application)
        else:
            record = _follow(records, parent, name, application)
            record.min_snr, tracker = step.min_snr, FaultTracker(records, record)
            if self._is_runnable(record, records[-1], tracker, application):
                judge = Judge([*records, record], tracker, self.runner, self.eager, self.tolerance)
                try:
                    judge.run_and_compare(trusts_metadata=step.is_builtin)
                except (OutOfMemory, MemoryError, RuntimeError) as error:
                    record.unchecked = (_out_of_memory(error),)
                    record.run, tracker = None, FaultTracker(records, record)
            record.faults = tuple(tracker.faults)
        if isinstance(step, RecordedPass):
            record.unchecked += step.unchecked
            record.faults = tuple(f for f in record.faults if f.finding.kind not in step.excused)
        record.modified = record.changed if application.modified is None else application.modified
        record.pass_seconds = application.seconds
        record.check_seconds = time.perf_counter() - started
        return record

    def _without_graph(
        self, records: Records, step: Pass, name: str, application: Application
    ) -> StageRecord:
        """The stage keeps the graph that it was given, and the pipeline goes on from that."""
        assert application.error is not None
        previous = records[-1]
        record = _idle_after(previous, name)
        tracker, problem = FaultTracker(records, record), summarize(application.error)
        broken = [tracker.faults[i].finding for i in tracker.open("crash", "malformed")]
        healthy = records[broken[0].stage_index - 1] if broken and broken[0].stage_index else None
        if not application.called:
            record.unchecked = (f"the graph cannot be made into an ExportedProgram: {problem}",)
        elif healthy and (
            isinstance(step, RecordedPass)
            or apply_pass(step, healthy.program, self.runner.inputs).program
        ):
            reason = f"the pass fails on the graph that `{broken[0].stage}` broke: {problem}"
            record.unchecked = (reason,)
        elif isinstance(step, RecordedPass):
            finding = raised_finding(application.error, previous.program, False)
            what_happened = finding.cause.rpartition("\n")[0]  # Without what later passes get.
            cause = f"{what_happened}\nthe compiler stopped here"
            tracker.add([replace(finding, cause=cause, help="fix the pass, and compile again")])
        else:
            tracker.add([raised_finding(application.error, previous.program, step.is_builtin)])
        record.faults = tuple(tracker.faults)
        return record

    def _is_runnable(
        self,
        record: StageRecord,
        previous: StageRecord,
        tracker: FaultTracker,
        application: Application,
    ) -> bool:
        if record.program is previous.program and previous.run:
            return True
        count = len(self.runner.inputs.values) if record.usable else None
        found = malformed_findings(record.program, count, previous.program, record.lineage)
        if not found and application.error is not None:
            cause = f"the graph and its signature do not agree: {summarize(application.error)}"
            found = [Finding("malformed", cause, help="update graph_signature with the graph")]
        if not found:
            if previous.usable:  # Otherwise the broken graph was set aside, not repaired.
                tracker.repair(tracker.open("malformed"))
            return True
        known = tracker.open("malformed", "crash") if previous.run is None else []
        remedies = {tracker.faults[i].finding.help for i in known}  # One for each sort of defect.
        tracker.add(finding for finding in found if finding.help not in remedies)
        record.unchecked = ("the graph cannot be run",)
        return False

    def confirm(self, records: Records) -> None:
        """Call the last stage's generated code once, with nothing reused or stood in for."""
        record = records[-1]
        if record.confirmed or record.run is None or record.run.crashes:
            return
        try:
            run = self.runner.run_plainly(record.program)
        except OutOfMemory as error:
            record.unchecked += (_out_of_memory(error),)
        except Exception as error:
            self._blame_generated_code(records, error)
        else:
            placed = self.runner.placement.program(record.program)
            for finding in plain.differences_from(run, placed, record.run, None)[:1]:
                reason = f"a plain run does not repeat the checked one: {finding.cause}"
                record.unchecked += (reason,)
        record.confirmed = True

    def _blame_generated_code(self, records: Records, error: Exception) -> None:
        record = guilty = records[-1]
        if any(f.is_open and f.finding.kind in ("shape", "crash") for f in record.faults):
            return
        for earlier in reversed(records[:-1]):
            if earlier.run is None or earlier.run.crashes:
                break
            try:
                self.runner.run_plainly(earlier.program)
                break
            except Exception:
                guilty = earlier
        cause = f"every node runs, but calling the generated code raises {summarize(error)}"
        remedy = "look in stage.graph_module.code for an argument that FX cannot write as Python"
        tracker = FaultTracker(records, replace(record, changed=False))
        tracker.add([Finding("crash", cause, help=remedy)], guilty)
        record.faults = tuple(tracker.faults)


def _idle() -> None:
    pass


def _idle_after(previous: StageRecord, name: str) -> StageRecord:
    """The stage of a pass that gave no graph."""
    record = replace(previous, index=previous.index + 1, name=name, notes=(), unchecked=())
    record.lineage = Lineage.unchanged(previous.program)
    record.changed = record.applied = False
    record.min_snr = record.loss = None
    return record


def _out_of_memory(error: BaseException) -> str:
    """Raises any other error again."""
    if not is_out_of_memory(error):
        raise error
    where = str(error) if isinstance(error, OutOfMemory) else "memory ran out"
    return f"{where}; no pass is blamed for being out of memory: {OUT_OF_MEMORY_HELP}"


def _follow(
    records: Records, parent: StageRecord, name: str, application: Application
) -> StageRecord:
    """A record of the pass's graph, with its lineage. `parent` is the stage that it was given."""
    program, previous = application.program, records[-1]
    assert program is not None
    record = StageRecord(len(records), name, program, usable=application.usable)
    record.changed = not program.same_computation(previous.program)
    if record.changed:
        record.lineage = match(parent.program, program, application.evidence)
        if parent is not previous:
            back = lineage_between(records, previous.index, parent.index)
            record.lineage = back.then(record.lineage)
    else:
        record.lineage = Lineage.unchanged(program)
    if program is not parent.program:
        inherit_places(program, previous.program, record.lineage)
    return record

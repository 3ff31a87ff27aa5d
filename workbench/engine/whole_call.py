"""Judging a whole call of a compiled function, of which a pipeline holds one graph."""

from dataclasses import replace

from workbench.checks.comparison import Comparison, compare
from workbench.checks.explain.explanation import finding_at
from workbench.engine.context import in_context
from workbench.engine.faults import placed_in
from workbench.engine.judge import unproven
from workbench.engine.merge import Seen, merge
from workbench.engine.stage import JudgedStage, Stages
from workbench.graph.run import Run
from workbench.recording.step import WholeCall
from workbench.results.record import EAGER
from workbench.results.stage import Fault, StageResult
from workbench.tensors.comparison import Tolerance

_GRAVEST_FIRST = ("crash", "shape", "dtype")


def compare_calls(eager: Run, run: Run, tolerance: Tolerance | None) -> Comparison:
    """Python state that only one call leaves behind, such as a lazy cache, is not compared."""
    own = (slot for slot in eager.results if slot.kind != "output" and slot not in run.results)
    return compare(eager, run, tolerance, ["zero_signs"], moved=dict.fromkeys(own))


def with_whole_call(stages: Stages, result: StageResult) -> tuple[JudgedStage, ...]:
    """The stages, with what holding the call against eager adds from its stage on."""

    def merged(stage: JudgedStage) -> JudgedStage:
        added = result if stage.index == result.index else StageResult(0, "", result.faults)
        seen = [Seen(stage.result), Seen(added, graph="the whole call")]
        return replace(stage, result=merge(stage.result, seen))

    return (*stages[: result.index], *map(merged, stages[result.index :]))


def judge_whole_call(call: WholeCall, stages: Stages, tolerance: Tolerance | None) -> StageResult:
    stage = next((stage for stage in stages if stage.name == call.stage), stages[-1])
    both = compare_calls(call.eager, call.run, tolerance)
    both = both.settled(
        (s, "rounding") for s in both.errors if s.slot in call.rounded and s.in_numbers
    )
    record = tuple(row._replace(scenario=call.words) for row in both.record(EAGER))
    result = StageResult(stage.index, stage.name, compared=record, ran=True)
    if call.is_explained:
        return result
    if call.gap:
        return replace(result, unchecked=(call.gap,))
    if not both.errors:
        return replace(result, unchecked=tuple(unproven(result)))
    first = min(both.errors, key=lambda s: (*_GRAVEST_FIRST, s.kind).index(s.kind))
    lines = [f"against the eager function, {first.describe()}", f"this is {call.words}"]
    finding = replace(
        finding_at(first.kind, stage.program, call.node, filter(None, [*lines, call.culprit])),
        help=call.help,
        title="" if call.node else f"`{stage.name}` changes what the call does",
        detail=call.detail or str(first.slot.key),
    )
    fault = Fault(placed_in(stage, finding), frozenset(finding.sites))
    return replace(result, faults=(in_context(fault, stages),))

"""Judging a whole call of a compiled function, with all the Python around its graphs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from workbench.checks.compare.comparison import Comparison, compare
from workbench.checks.explain.explanation import moved_to
from workbench.engine.context import in_context
from workbench.engine.faults import placed_in
from workbench.engine.judge import unproven
from workbench.engine.merge import Seen, merge
from workbench.engine.stage import JudgedStage, Stages
from workbench.graph.run import Run
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.results.record import EAGER, Record
from workbench.results.stage import Fault, StageResult
from workbench.tensors.comparison import Tolerance

_GRAVEST_FIRST = ("crash", "shape", "dtype")


def compare_calls(
    eager: Run,
    run: Run,
    tolerance: Tolerance | None,
    initial: Callable[[list[Any]], Sequence[Any]],
) -> Comparison:
    """Compare an eager call with a compiled one, leaving out state that only eager has.

    Such state may be a lazy cache. `initial` gives the values at some paths before the calls, which
    their runs do not hold.
    """
    shared = eager.results.keys() & run.results.keys()
    if slots := [s for s in shared if eager.results[s].written != run.results[s].written]:
        before = dict(zip(slots, initial([slot.key for slot in slots]), strict=True))
        eager, run = (
            replace(
                each,
                results=each.results
                | {s: replace(each.results[s], initial=v) for s, v in before.items()},
            )
            for each in (eager, run)
        )
    own = (slot for slot in eager.results if slot.kind != "output" and slot not in shared)
    both = compare(eager, run, tolerance, ["zero_signs"], moved=dict.fromkeys(own))
    return both.settled((symptom, "close") for symptom in both.errors if symptom.is_slight)


@dataclass(frozen=True)
class WholeCall:
    """What holding a call against eager showed, as plain data."""

    compared: Record = ()
    finding: Finding | None = None  # Not yet placed in a graph.
    node: str | None = None
    gap: Reason | None = None  # Why the comparison proves nothing.

    @classmethod
    def of(
        cls,
        both: Comparison,
        words: str,
        node: str | None = None,
        culprit: str = "",
        help: str = "",
        detail: str = "",
        gap: Reason | None = None,
    ) -> "WholeCall":
        """From a comparison of the call that `words` name. With a `gap`, it has no finding."""
        record = tuple(row._replace(scenario=words) for row in both.record(EAGER))
        if gap or not both.errors:
            return cls(record, gap=gap)
        first = min(both.errors, key=lambda s: (*_GRAVEST_FIRST, s.kind).index(s.kind))
        lines = [f"against the eager function, {first.describe()}", f"this is {words}", culprit]
        cause, detail = "\n".join(filter(None, lines)), detail or str(first.slot.key)
        raised = None if both.old.error else both.new.error
        return cls(
            record, Finding(first.kind, cause, help=help, detail=detail, raised=raised), node
        )

    def result(self, first: JudgedStage) -> StageResult:
        """What this adds to the first stage of one of the call's graphs."""
        result = StageResult(0, first.name, compared=self.compared, ran=True)
        if self.finding is None:
            return replace(result, unchecked=(self.gap,) if self.gap else tuple(unproven(result)))
        named = (f"{p}{self.node}" for p, body in first.program.walk() if self.node in body.nodes)
        node = next(named, None) if self.node else None
        title = "" if node else f"`{first.name}` changes what the call does"
        finding = replace(moved_to(self.finding, first.program, node), title=title)
        fault = Fault(placed_in(first, finding), frozenset(finding.sites))
        return replace(result, faults=(in_context(fault, [first]),))


def with_whole_call(stages: Stages, result: StageResult) -> tuple[JudgedStage, ...]:
    """The stages, with a `WholeCall.result` merged in."""

    def merged(stage: JudgedStage) -> JudgedStage:
        added = StageResult(0, "", result.faults) if stage.index else result
        seen = [Seen(stage.result), Seen(added, graph="the whole call")]
        return replace(stage, result=merge(stage.result, seen))

    return tuple(map(merged, stages))

"""All calls together: each fault once, with the first call that shows it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from workbench.engine.pipeline import Pipeline
from workbench.investigate.probes.probe_set import ProbeRow
from workbench.investigate.sequences.call_run import CallRun
from workbench.recording.step import Step
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.reasons import Reason
from workbench.results.stage import Fault, StageResult

_COMPILED = Reason("calls", "compiled code was run on one call of each graph, and not on the rest")


class Witness(NamedTuple):
    """One judgement of a stage: on a call, or on the example that a graph was traced with."""

    result: StageResult
    trace: Step
    call: Probe | None  # None for the user's own `args`.
    is_example: bool


def describe_call(position: int, count: int) -> str:
    return f"call {position + 1} of {count}"


@dataclass(frozen=True)
class CallSequence:
    """The calls in order, each followed through the stages of the graph that takes it."""

    runs: tuple[CallRun, ...]
    given: Step | None = None  # The graph that was traced with `args`, and not with a call.
    unchecked: tuple[Reason, ...] = ()

    def following(
        self, graphs: Mapping[Step, Pipeline], begin: Callable[[str], None]
    ) -> "CallSequence":
        runs: list[CallRun] = []
        for run in self.runs:
            begin(run.call.probe.description)
            runs.append(run.following(graphs[run.call.trace].graphs, runs, run is self.runs[-1]))
        return replace(self, runs=tuple(runs))

    def run_of(self, probe: Probe) -> CallRun | None:
        return next((run for run in self.runs if run.call.probe.values is probe.values), None)

    def witnesses(self, examples: Mapping[Step, StageResult]) -> list[Witness]:
        """`examples` has one stage's result in each graph. The earliest witness comes first."""
        waiting, found = dict(examples), []
        if self.given is not None:
            found.append(Witness(waiting.pop(self.given), self.given, None, True))
        for run in self.runs:
            trace, probe = run.call.trace, run.call.probe
            if trace in waiting:
                found.append(Witness(waiting.pop(trace), trace, probe, True))
            results, example = run.results, examples[trace]
            if example.index < len(results):
                found.append(Witness(results[example.index].result, trace, probe, False))
            else:
                result = replace(example, faults=results[-1].result.faults, unchecked=(_COMPILED,))
                found.append(Witness(result, trace, probe, False))
        return found

    def merged(self, examples: Mapping[Step, StageResult], shown: Step) -> StageResult:
        """The result of the graph that is shown, with what all the others have to add."""
        witnesses, own = self.witnesses(examples), examples[shown]
        results = [witness.result for witness in witnesses]
        faults = (_told(fault, by, witnesses, shown) for fault, by in first_seen(witnesses))
        unchecked = [
            reason
            for witness in witnesses
            for reason in witness.result.unchecked
            if reason.kind != "branch_not_taken"
            or all(reason in w.result.unchecked for w in witnesses if w.trace is witness.trace)
        ]
        graphs = f", on {len(examples)} graphs" * (len(examples) > 1)
        count = f"{len(self.runs)} call{'s' * (len(self.runs) != 1)}"
        own_losses = [w.result.loss for w in witnesses if w.trace is shown and w.result.loss]
        return replace(
            own,
            faults=tuple(faults),
            unchecked=tuple(dict.fromkeys([*unchecked, *self.unchecked])),
            coverage=(*own.coverage, f"{count} ran{graphs}; see lowering.calls"),
            exact=all(result.exact for result in results),
            changed=any(result.changed for result in results),
            loss=min(own_losses, key=lambda loss: loss.snr or math.inf, default=None),
        )

    def rows(self) -> list[ProbeRow]:
        rows, numbers = [], dict[Step, int]()
        for run in self.runs:
            number = numbers.setdefault(run.call.trace, len(numbers) + 1)
            errors = [f.finding for f in run.results[-1].result.faults if f.is_open]
            gaps = [f"in `{r.step.name}`, {gap}" for r in run.results for gap in r.result.unchecked]
            details = [f"{finding.kind} after `{finding.stage}`" for finding in errors] or gaps
            outcome = "differs" if errors else "remark" if gaps else "agrees"
            rows.append(ProbeRow(run.call.probe, outcome, "; ".join([f"graph {number}", *details])))
        return rows


def _group(finding: Finding) -> tuple[int, bool]:
    return finding.stage_index, finding.kind == "stale_meta"


def first_seen(witnesses: Sequence[Witness]) -> list[tuple[Fault, Witness]]:
    """Each pass's faults, from the first witness that has an error of it, or else a warning.

    What later calls show of that pass may only follow from the wrong state that it carries.
    """
    seen = [(fault, witness) for witness in witnesses for fault in witness.result.faults]
    chosen: dict[tuple[int, bool], Witness] = {}
    for fault, witness in sorted(seen, key=lambda pair: pair[0].finding.severity):
        chosen.setdefault(_group(fault.finding), witness)
    return [pair for pair in seen if chosen[_group(pair[0].finding)] is pair[1]]


def _told(fault: Fault, witness: Witness, witnesses: Sequence[Witness], shown: Step) -> Fault:
    """The fault with its call. The nodes of another graph are left to that call's own stages."""
    finding, call = fault.finding, witness.call
    if call is None or (witness.is_example and finding.is_hidden):
        alike = (
            other.call
            for other in witnesses
            for each in other.result.faults
            if not other.is_example and each.finding.severity == finding.severity
            if _group(each.finding) == _group(finding)
        )
        call = None if finding.is_hidden else next(alike, None)
    if call is not None:
        cause = f"this first shows on {call.description}\n{finding.cause}"
        probe = finding.probe if witness.is_example else call
        finding = replace(finding, cause=cause, call=call.call, probe=probe)
    if witness.trace is shown:
        return replace(fault, finding=finding)
    where = f"the graph of {witness.call.description}" if witness.call else "the graph of `args`"
    title, probe = f"{finding.headline}, in {where}", finding.probe or witness.call
    finding = replace(finding, title=title, probe=probe, node=None, sites=())
    return replace(fault, finding=replace(finding, related=(), removed=()), nodes=frozenset())

"""All calls together: each fault once, with the first call that shows it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from workbench.engine.follower import ProbeRow
from workbench.engine.merge import Group, Seen, merge
from workbench.engine.pipeline import Pipeline
from workbench.investigate.scenarios.calls.call_run import CallRun
from workbench.recording.step import Step
from workbench.results.probe import Probe
from workbench.results.reasons import Reason
from workbench.results.stage import Fault, StageResult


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
            begin(run.probe.description)
            runs.append(run.following(graphs[run.trace], runs))
        return replace(self, runs=tuple(runs))

    def run_of(self, probe: Probe) -> CallRun | None:
        return next((run for run in self.runs if run.probe.values is probe.values), None)

    def seen(self, examples: Mapping[Step, StageResult]) -> list[Seen]:
        """One stage on every call, in order. `examples` has its result in each traced graph.

        What a later call shows of a pass may only follow from the wrong state that it carries.
        """
        waiting, found = dict(examples), []
        of = partial(Seen, may_follow=lambda _: True)
        if self.given is not None:
            found.append(of(waiting.pop(self.given), "", (None, True), self.given))
        for run in self.runs:
            if run.trace in waiting:
                found.append(of(waiting.pop(run.trace), "", (run.probe, True), run.trace))
            result = run.followed[examples[run.trace].index].result
            found.append(of(result, run.probe.description, (run.probe, False), run.trace))
        return found

    def merged(self, examples: Mapping[Step, StageResult], shown: Step) -> StageResult:
        """The result of the graph that is shown, with what all the others have to add."""
        seen = self.seen(examples)
        result = merge(examples[shown], seen, partial(_told, shown))
        graphs = f", on {len(examples)} graphs" if len(examples) > 1 else ""
        count = f"{len(self.runs)} call{'s' * (len(self.runs) != 1)}"
        losses = [each.result.loss for each in seen if each.graph is shown and each.result.loss]
        return replace(
            result,
            unchecked=(*result.unchecked, *self.unchecked),
            coverage=(*result.coverage, f"{count} ran{graphs}; see lowering.calls"),
            changed=any(each.result.changed for each in seen),
            loss=min(losses, key=lambda x: math.inf if x.snr is None else x.snr, default=None),
        )

    def rows(self) -> list[ProbeRow]:
        traces = list(dict.fromkeys(run.trace for run in self.runs))
        return [run.row(prefix=[f"graph {traces.index(run.trace) + 1}"]) for run in self.runs]


def _told(shown: Step, group: Group) -> Fault:
    """The fault with its call. The nodes of another graph are left to that call's own stages."""
    fault, seen = group[0]
    finding, (own_call, is_example) = fault.finding, seen.source
    call = own_call
    if is_example and finding.probe is not None:
        call = None
    elif call is None:
        alike = (
            each.seen.source for each in group if each.fault.finding.severity == finding.severity
        )
        call = next((call for call, is_example in alike if not is_example), None)
    if call is not None:
        cause = f"this first shows on {call.description}\n{finding.cause}"
        probe = finding.probe if is_example else call
        finding = replace(finding, cause=cause, call=call.call, probe=probe)
    if seen.graph is shown:
        return replace(fault, finding=finding)
    where = f"the graph of {own_call.description}" if own_call else "the graph of `args`"
    title, probe = f"{finding.headline}, in {where}", finding.probe or own_call
    finding = replace(finding, title=title, probe=probe, node=None, sites=())
    return replace(fault, finding=replace(finding, related=(), removed=()), nodes=frozenset())

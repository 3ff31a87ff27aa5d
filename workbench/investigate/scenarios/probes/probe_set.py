"""All probes together: one finding for each hidden fault, and an account of what ran."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from workbench.engine.follower import ProbeRow
from workbench.engine.merge import Group, Seen, merge
from workbench.engine.pipeline import Pipeline
from workbench.errors import WorkbenchError, listed
from workbench.investigate.scenarios.probes.admission import Admitted
from workbench.investigate.scenarios.probes.probe_run import ProbeRun
from workbench.recording.step import Eager, Step
from workbench.results.finding import Finding
from workbench.results.probe import Probe
from workbench.results.reasons import Reason
from workbench.results.stage import Fault, StageResult

_NO_PROBE = Reason("probes", "no other input could be tried")
_COMPILED = Reason("opaque", "no probe could be run on the compiled code")
_OWN_COMPILED = Reason("opaque", "one of your probes could not be run on the compiled code")


@dataclass(frozen=True)
class ProbeSet:
    """The probes that were admitted, each followed through the stages."""

    admitted: Admitted
    runs: tuple[ProbeRun, ...]

    @classmethod
    def of(cls, admitted: Admitted, trusts_table: bool) -> "ProbeSet":
        eager = admitted.eager.items()
        return cls(
            admitted, tuple(ProbeRun(p, Eager(r), trusts_table=trusts_table) for p, r in eager)
        )

    def following(self, pipeline: Pipeline, begin: Callable[[str], None]) -> "ProbeSet":
        """Compiled code gets no more probes once it is wrong, since each would be narrowed."""
        runs, last = [], pipeline.stages[-1]
        is_wrong = _is_wrong(last.result, last.index)  # Without code, that changes nothing.
        for number, run in enumerate(self.runs, 1):
            begin(f"probe {number} of {len(self.runs)}")
            runs.append(run.following(pipeline.graphs if is_wrong else run.reach(pipeline)))
            is_wrong |= _is_wrong(runs[-1].followed[-1].result, last.index)
        return replace(self, runs=tuple(runs))

    def run_of(self, probe: Probe) -> ProbeRun:
        for run in self.runs:
            if run.probe == probe:
                return run
        reason = self.admitted.refused.get(probe, "it belongs to another lowering")
        raise WorkbenchError(f"that probe did not run: {reason}", "see lowering.probes")

    def merged(self, example: StageResult, step: Step) -> StageResult:
        """A stage's result with what the probes add to it."""
        index, own = example.index, [fault.finding for fault in example.faults]

        def may_follow(finding: Finding) -> bool:
            alike = (f for f in own if f.stage_index == finding.stage_index)
            forward = finding.kind != "gradient"
            return any(
                f.kind != "stale_meta" and not (forward and f.kind == "gradient") for f in alike
            )

        seen, left_out = [], []
        for run in self.runs:
            followed = run.followed[: index + 1][-1]
            if not followed.refusal:
                result = followed.result
                if not run.has_run(step):
                    result = StageResult(0, "", result.faults)
                    left_out.append(run.probe)
                seen.append(Seen(result, run.probe.description, run.probe, may_follow=may_follow))
        gap = None if seen else _NO_PROBE
        if left_out and not any(_is_wrong(r, index) for r in (example, *(s.result for s in seen))):
            if len(left_out) == len(seen):
                gap = _COMPILED
            elif any(probe.family == "given" for probe in left_out):
                gap = _OWN_COMPILED
        if gap:
            example = replace(example, unchecked=(*example.unchecked, gap))
        result = merge(example, [Seen(example), *seen], _told, _told_gap)
        account = self._account(index, len(seen), len(left_out))
        return replace(result, coverage=(account, *result.coverage))

    def rows(self, index: int = -1) -> list[ProbeRow]:
        refused = (ProbeRow(p, "refused", reason) for p, reason in self.admitted.refused.items())
        return [*(run.row(index) for run in self.runs), *refused]

    def _account(self, index: int, ran: int, left_out: int) -> str:
        outcomes, unreached = [row.outcome for row in self.rows(index)], self.admitted.unreached
        counts = {
            "without the compiled code": left_out,
            "refused": outcomes.count("refused"),
            "with a remark": outcomes.count("remark"),
            "beyond the budget": self.admitted.untried,
        }
        parts = [f"{ran} other input{'s' * (ran != 1)} ran"]
        parts += [f"{count} {words}" for words, count in counts.items() if count]
        parts += [f"none enters {listed(unreached)}"] if unreached else []
        return f"{', '.join(parts)}; see lowering.probes"


def _is_wrong(result: StageResult, index: int) -> bool:
    """Whether a result has an error of the stage at `index`."""
    findings = (fault.finding for fault in result.faults)
    return any(f.stage_index == index and f.severity == "error" for f in findings)


def _told(group: Group) -> Fault:
    fault, probe = group[0].fault, group[0].seen.source
    if probe is None:
        return fault
    count = len({sighting.seen.source for sighting in group} - {None})
    others = f" (and on {count - 1} more input{'s' * (count > 2)})" if count > 1 else ""
    cause = f"the example hides this; it shows when {probe.description}{others}"
    finding = replace(fault.finding, probe=probe, cause=f"{cause}\n{fault.finding.cause}")
    return replace(fault, finding=finding)


def _told_gap(reason: Reason, having: list[Seen]) -> Reason:
    return reason._replace(text=f"on a probe, {reason}") if having[0].source else reason

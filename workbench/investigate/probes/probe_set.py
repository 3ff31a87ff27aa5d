"""All probes together: one finding for each hidden fault, and an account of what ran."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from workbench.checks.explain.explanation import listed
from workbench.engine.pipeline import Pipeline
from workbench.errors import WorkbenchError
from workbench.graph.changes import Changes
from workbench.investigate.gradients.tracking import GradientChecks
from workbench.investigate.probes.admission import Admitted
from workbench.investigate.probes.probe_run import ProbeRun, bodies_run
from workbench.results.finding import Finding, Kind
from workbench.results.probe import Probe
from workbench.results.reasons import Reason
from workbench.results.stage import Fault


class ProbeRow(NamedTuple):
    """One line of `lowering.probes`."""

    probe: Probe
    outcome: str  # "agrees", "differs", "remark" or "refused".
    detail: str


@dataclass(frozen=True)
class ProbeSet:
    """The probes that were admitted, each followed through the stages."""

    admitted: Admitted
    runs: tuple[ProbeRun, ...]
    trusts_table: bool  # Whether the decompositions are torch's own.

    @classmethod
    def of(cls, admitted: Admitted, trusts_table: bool, gradients: bool = False) -> "ProbeSet":
        runs = (
            ProbeRun(probe, eager, GradientChecks() if gradients and probe.calls == 1 else None)
            for probe, eager in admitted.eager.items()
        )
        return cls(admitted, tuple(runs), trusts_table)

    def following(self, pipeline: Pipeline, begin: Callable[[str], None]) -> "ProbeSet":
        runs = []
        for number, run in enumerate(self.runs, 1):
            begin(f"probe {number} of {len(self.runs)}")
            runs.append(run.following(pipeline, self.trusts_table))
        return replace(self, runs=tuple(runs))

    def run_of(self, probe: Probe) -> ProbeRun:
        for run in self.runs:
            if run.probe == probe:
                return run
        reason = self.admitted.refused.get(probe, "it belongs to another lowering")
        raise WorkbenchError(f"that probe did not run: {reason}", "see lowering.probes")

    def _counted(self, index: int) -> list[ProbeRun]:
        return [run for run in self.runs if not run.results[index].refusal]

    def faults(self, index: int, on_example: Sequence[Fault]) -> list[Fault]:
        """The hidden faults up to a stage. A pass that fails on the example needs no probe."""
        seen = [f.finding for f in on_example if f.finding.kind != "stale_meta"]
        failed = {finding.stage_index for finding in seen if finding.severity == "error"}
        repaired = {finding.stage_index for finding in seen if finding.repaired_by}
        found = [
            (fault, run.probe)
            for run in self._counted(index)
            for fault in run.faults(index)
            if fault.finding.stage_index not in failed
            and (fault.is_open or fault.finding.stage_index not in repaired)
        ]
        found.sort(key=lambda item: (item[0].finding.severity, _rank(item[0].finding)))
        groups: list[list[tuple[Fault, Probe]]] = []
        for item in found:
            alike = (g for g in groups if _same_cause(g[0][0].finding, item[0].finding))
            if group := next(alike, None):
                group.append(item)
            else:
                groups.append([item])
        return [_with_probe(*group[0], len({probe for _, probe in group})) for group in groups]

    def gaps(self, index: int) -> list[Reason]:
        """What kept a probe from being judged at all. Lesser gaps are remarks in its row."""
        reasons = (
            reason for run in self._counted(index) for reason in run.results[index].unchecked
        )
        return [Reason("memory", f"on a probe, {r}") for r in reasons if r.kind == "memory"]

    def entered(self, pipeline: Pipeline, index: int) -> bool:
        """Whether some input ran each body that a stage edits."""
        entered = bodies_run(pipeline.stages[index].run)
        entered = entered.union(*(run.results[index].bodies for run in self._counted(index)))
        return entered.issuperset(_edited_bodies(pipeline.changes(index)))

    def rows(self, index: int = -1) -> list[ProbeRow]:
        rows = []
        for run in self.runs:
            outcomes = run.results[: index + 1 or None]
            remarks = [
                f"in `{o.step.name}`, {text}"
                for o in outcomes
                for text in (*o.unchecked, *o.remarks)
            ]
            errors = [fault.finding for fault in run.faults(len(outcomes) - 1) if fault.is_open]
            if refusal := outcomes[-1].refusal:
                rows.append(ProbeRow(run.probe, "refused", refusal))
            elif errors:
                shown = "; ".join(f"{f.kind} after `{f.stage}`" for f in errors)
                rows.append(ProbeRow(run.probe, "differs", shown))
            else:
                rows.append(
                    ProbeRow(run.probe, "remark" if remarks else "agrees", "; ".join(remarks))
                )
        return rows + [
            ProbeRow(p, "refused", reason) for p, reason in self.admitted.refused.items()
        ]

    def ran(self, index: int) -> int:
        return len(self._counted(index))

    def account(self, index: int) -> str:
        outcomes = [row.outcome for row in self.rows(index)]
        ran, unreached = self.ran(index), self.admitted.unreached
        counts = {
            "refused": outcomes.count("refused"),
            "with a remark": outcomes.count("remark"),
            "beyond the budget": self.admitted.untried,
        }
        parts = [f"{ran} other input{'s' * (ran != 1)} ran"]
        parts += [f"{count} {words}" for words, count in counts.items() if count]
        parts += [f"none enters {listed(unreached)}"] if unreached else []
        return f"{', '.join(parts)}; see lowering.probes"


def _rank(finding: Finding) -> int:
    return get_args(Kind).index(finding.kind)


def _same_cause(a: Finding, b: Finding) -> bool:
    touched = not {*a.sites, *a.related}.isdisjoint({*b.sites, *b.related})
    shared = touched or a.op == b.op or not set(a.removed).isdisjoint(b.removed)
    return a.stage_index == b.stage_index and shared


def _with_probe(fault: Fault, probe: Probe, count: int) -> Fault:
    others = f" (and on {count - 1} more input{'s' * (count > 2)})" if count > 1 else ""
    cause = f"the example hides this; it shows when {probe.description}{others}"
    finding = replace(fault.finding, probe=probe, cause=f"{cause}\n{fault.finding.cause}")
    return replace(fault, finding=finding)


def _edited_bodies(changes: Changes, prefix: str = "") -> Iterator[str]:
    for path, body in changes.bodies.items():
        if body.has_edits:
            yield prefix + path
            yield from _edited_bodies(body, f"{prefix}{path}.")

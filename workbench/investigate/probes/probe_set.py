"""All probes together: one finding for each hidden fault, and an account of what ran."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from workbench.checks.explain.explanation import listed
from workbench.engine.pipeline import Pipeline
from workbench.errors import WorkbenchError
from workbench.graph.changes import Changes
from workbench.investigate.probes.admission import Admitted
from workbench.investigate.probes.probe_run import ProbeRun
from workbench.investigate.probes.rerun import bodies_run
from workbench.results.finding import Finding, Kind
from workbench.results.probe import Probe
from workbench.results.stage import Fault


class Row(NamedTuple):
    probe: Probe
    outcome: str  # "agrees", "differs", "remark" or "refused".
    detail: str


@dataclass(frozen=True)
class ProbeSearch:
    admitted: Admitted
    lanes: tuple[ProbeRun, ...]
    trusts_table: bool  # Whether the decompositions are torch's own.

    @classmethod
    def of(cls, admitted: Admitted, trusts_table: bool) -> "ProbeSearch":
        return cls(
            admitted, tuple(ProbeRun(*item) for item in admitted.eager.items()), trusts_table
        )

    def following(self, pipeline: Pipeline, begin: Callable[[str], None]) -> "ProbeSearch":
        lanes = []
        for number, lane in enumerate(self.lanes, 1):
            begin(f"probe {number} of {len(self.lanes)}")
            lanes.append(lane.following(pipeline, self.trusts_table))
        return replace(self, lanes=tuple(lanes))

    def lane(self, probe: Probe) -> ProbeRun:
        for lane in self.lanes:
            if lane.probe == probe:
                return lane
        reason = self.admitted.refused.get(probe, "it belongs to another lowering")
        raise WorkbenchError(f"that probe did not run: {reason}", "see lowering.probes")

    def _counted(self, index: int) -> list[ProbeRun]:
        return [lane for lane in self.lanes if not lane.outcomes[index].refusal]

    def faults(self, index: int, on_example: Sequence[Fault]) -> list[Fault]:
        """The hidden faults up to a stage. A pass that fails on the example needs no probe."""
        seen = [f.finding for f in on_example if f.finding.kind != "stale_meta"]
        failed = {finding.stage_index for finding in seen if finding.severity == "error"}
        repaired = {finding.stage_index for finding in seen if finding.repaired_by}
        found = [
            (fault, lane.probe)
            for lane in self._counted(index)
            for fault in lane.outcomes[index].faults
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

    def entered(self, pipeline: Pipeline, index: int) -> bool:
        """Whether some input ran each body that a stage edits."""
        entered = bodies_run(pipeline.records[index].run)
        entered = entered.union(*(lane.outcomes[index].bodies for lane in self._counted(index)))
        return entered.issuperset(_edited_bodies(pipeline.changes(index)))

    def rows(self, index: int = -1) -> list[Row]:
        rows = []
        for lane in self.lanes:
            outcomes = lane.outcomes[: index + 1 or None]
            remarks = [f"in `{o.source.name}`, {text}" for o in outcomes for text in o.remarks]
            errors = [fault.finding for fault in outcomes[-1].faults if fault.is_open]
            if refusal := outcomes[-1].refusal:
                rows.append(Row(lane.probe, "refused", refusal))
            elif errors:
                shown = "; ".join(f"{f.kind} after `{f.stage}`" for f in errors)
                rows.append(Row(lane.probe, "differs", shown))
            else:
                rows.append(Row(lane.probe, "remark" if remarks else "agrees", "; ".join(remarks)))
        return rows + [Row(p, "refused", reason) for p, reason in self.admitted.refused.items()]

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

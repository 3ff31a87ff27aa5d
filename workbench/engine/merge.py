"""The one merge of a stage's results in several scenarios: probes, calls, devices and ranks."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, get_args

from workbench.results.finding import Finding, Kind
from workbench.results.reasons import Reason
from workbench.results.stage import Fault, StageResult


@dataclass(frozen=True, eq=False)
class Seen:
    """The judgement of a stage in one scenario."""

    result: StageResult
    name: str = ""  # The scenario, as the record calls it.
    source: Any = None  # The probe, call or rank.
    graph: Hashable = None  # Scenarios of one graph make up for each other's untaken branches.
    # Whether a finding may only follow from what its stage does wrong in another scenario.
    may_follow: Callable[[Finding], bool] = lambda _: False


class Sighting(NamedTuple):
    """A fault in one scenario."""

    fault: Fault
    seen: Seen


Group = list[Sighting]  # Of one fault. The first is the one to report.


def merge(
    own: StageResult,
    scenarios: Sequence[Seen],
    tell: Callable[[Group], Fault] = lambda group: group[0].fault,
    tell_gap: Callable[[Reason, list[Seen]], Reason] = lambda reason, _: reason,
) -> StageResult:
    """`own` with every scenario's record and gaps, and with each fault once."""
    gaps: dict[Reason, list[Seen]] = {}
    for seen in scenarios:
        for reason in seen.result.unchecked:
            gaps.setdefault(reason, []).append(seen)

    def is_made_up_for(reason: Reason, having: list[Seen]) -> bool:
        graphs = {seen.graph for seen in scenarios if seen not in having and seen.result.ran}
        return reason.kind == "branch_not_taken" and all(seen.graph in graphs for seen in having)

    rows = (
        row._replace(scenario=", ".join(filter(None, [seen.name, row.scenario])))
        for seen in scenarios
        for row in seen.result.compared
    )
    return replace(
        own,
        faults=tuple(map(tell, grouped(scenarios))),
        compared=tuple(rows),
        unchecked=tuple(tell_gap(*gap) for gap in gaps.items() if not is_made_up_for(*gap)),
    )


def grouped(scenarios: Sequence[Seen]) -> list[Group]:
    """The sightings of each fault. An error leads, and else the earliest scenario."""
    sightings = [Sighting(fault, seen) for seen in scenarios for fault in seen.result.faults]
    position = {id(sighting): index for index, sighting in enumerate(sightings)}
    groups: list[Group] = []
    for sighting in sorted(sightings, key=_precedence):
        if group := next((each for each in groups if _belongs(sighting, each)), None):
            group.append(sighting)
        else:
            groups.append([sighting])
    return sorted(groups, key=lambda group: position[id(group[0])])


def _precedence(sighting: Sighting) -> tuple[Any, ...]:
    finding = sighting.fault.finding
    follows = sighting.seen.may_follow(finding)
    return finding.severity, follows, 0 if follows else get_args(Kind).index(finding.kind)


def _belongs(sighting: Sighting, group: Group) -> bool:
    new, (fault, seen) = sighting.fault.finding, group[0]
    old = fault.finding
    if new.stage_index != old.stage_index or new.is_of_behaviour != old.is_of_behaviour:
        return False
    if "check" in (new.kind, old.kind):
        return (new.kind, new.detail) == (old.kind, old.detail)
    if sighting.seen.may_follow(new):
        return seen is not sighting.seen or not seen.may_follow(old)
    if seen is sighting.seen or (new.kind == "gradient") != (old.kind == "gradient"):
        return False
    touched = not {*new.sites, *new.related}.isdisjoint({*old.sites, *old.related})
    return touched or new.op == old.op or not set(new.removed).isdisjoint(old.removed)

"""Findings of wrong numbers, in outputs or in the state that a call leaves behind."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from workbench.checks.compare.comparison import compare
from workbench.checks.compare.pair import Pair, Report
from workbench.checks.compare.symptoms import (
    Symptom,
    describe_gap,
    difference_between,
    most_telling,
)
from workbench.checks.explain.edits import explain
from workbench.checks.explain.explanation import Explanation, finding_at, inside_body, with_line
from workbench.checks.locate import chance
from workbench.checks.locate.amplified import amplified_finding
from workbench.checks.locate.blame import (
    behind_unpacking,
    has_moved_to,
    overlooked_edit,
    past_relayout,
)
from workbench.checks.locate.replay import Replay
from workbench.graph.program import CALLS
from workbench.results.finding import Finding
from workbench.results.reasons import ROUNDING_FLIPS, Reason
from workbench.results.record import Agreement
from workbench.tensors.comparison import equal
from workbench.tensors.values import show_aspect

_MOST_REPLAYS, _MOST_BLURRED = 32, 3


@dataclass
class _Fault:
    """A finding, and the sites that have turned up for it so far."""

    finding: Finding
    sites: list[str] = field(default_factory=list)
    is_echo: bool = False  # It shows only while an earlier fault's node is held to its old value.


def value_findings(pair: Pair, symptoms: list[Symptom]) -> Report:
    return _FaultSearch(pair, symptoms).report() if symptoms else Report()


def describe_node(name: str, new: object, old: object) -> list[str]:
    """How a node's result differs from its counterpart's."""
    difference = None if old is None else difference_between(new, old) or "values"
    if difference in ("shape", "dtype"):
        was, now = show_aspect(old, difference), show_aspect(new, difference)
        return [f"it starts at `{name}`, which has {difference} {now}; it was {was}"]
    return [f"it starts at `{name}`, which {describe_gap(new, old)}"] if difference else []


class _FaultSearch:
    """A search that finds a fault, holds its node to the old value, and looks for the next."""

    def __init__(self, pair: Pair, symptoms: list[Symptom]) -> None:
        self._pair, self._symptoms = pair, symptoms
        self._faults: dict[Hashable, _Fault] = {}
        self._pinned: set[str] = set()
        self._blamed: dict[str, str] = {}  # For a node that differs first, the edited one.
        self._unchecked: list[Reason] = []
        self._gaps: list[Reason] = []  # Limits of a judgement that was made all the same.
        self._redrawn = False

    def report(self) -> Report:
        pair, remaining = self._pair, self._symptoms
        for _ in range(_MOST_REPLAYS):
            replay = None  # Frees the last one's values first.
            replay = Replay(pair, self._is_pinned)
            remaining = [symptom for symptom in remaining if replay.still_shows(symptom)]
            self._gaps += replay.unchecked
            if not remaining or not self._take_first_fault(replay, remaining):
                break
        else:
            text = f"the search for more sites stopped after {_MOST_REPLAYS}"
            self._unchecked.append(Reason("search_limit", text))
        findings = [self._with_sites(fault) for fault in self._faults.values() if not fault.is_echo]
        if replay and not findings and not self._unchecked:
            findings = self._faint_findings(replay)
            if any(finding.severity == "warning" for finding in findings):
                self._unchecked.append(ROUNDING_FLIPS)
            elif not findings:
                self._unchecked += self._not_made_good(replay)
        gaps = [*self._gaps, *(replay.unchecked if replay else ())]
        report = Report(findings, [*self._unchecked, *dict.fromkeys(gaps)])
        if replay and not (findings or self._unchecked):
            # Each region is within a few epsilons of its old form, or float64 has excused it.
            answer: Agreement = "rounding" if replay.used_float64 else "close"
            report.settled = [(each, answer) for each in self._symptoms if each not in remaining]
        return report

    def _not_made_good(self, replay: Replay) -> list[Reason]:
        """A gap for a changed formula that rounded constants hide and no later node undoes.

        If later nodes did undo it, giving it its old value would break them.
        """
        for name in list(dict.fromkeys(replay.blurred))[:_MOST_BLURRED]:
            trial = Replay(self._pair, name.__eq__)
            if trial.pinned and not any(map(trial.still_shows, self._symptoms)):
                text = (
                    f"`{name}` computes another formula, which nothing makes up for, and the "
                    "rounding of new constants hides whether it matters; check it in float32"
                )
                return [Reason("blurred", text)]
        return []

    def _is_pinned(self, name: str) -> bool:
        follows_redraw = self._redrawn and self._pair.after_run.steps[name].drew_from is not None
        return name in self._pinned or (follows_redraw and not self._pair.changes.is_edited(name))

    def _pattern(self, name: str) -> Hashable:
        return explain(self._pair, name).pattern or str(self._pair.after.nodes[name].target)

    def _take_first_fault(self, replay: Replay, symptoms: list[Symptom]) -> bool:
        """Record the earliest fault and pin its node. Returns whether a replay could find more."""
        pair = self._pair
        starts = {symptom.slot: self._roots(replay, symptom) for symptom in symptoms}
        name = min((roots[0] for roots in starts.values()), key=pair.after.order.__getitem__)
        if name in self._pinned:
            return False
        self._pinned.add(name)
        root, producers = name, [s.new.node for s in symptoms if s.new.node]
        name = past_relayout(pair, replay, root, producers)
        if self._is_chance(name):
            return True
        pattern = self._pattern(name)
        if pattern in self._faults:
            self._faults[pattern].sites.append(name)
            return True
        caused = [symptom for symptom in symptoms if root in starts[symptom.slot]]
        fault = self._faults[pattern] = _Fault(self._finding(replay, name, caused), [name])
        self._join_if_moved(fault)
        if name not in replay.diverged or name != root:
            return False
        # Try all sites at once. Where the pass also makes such an edit correctly and makes up for
        # it later, pinning that site breaks the result, and the sites are found one by one.
        trial = Replay(pair, lambda n: self._is_pinned(n) or self._pattern(n) == pattern)
        if any(trial.still_shows(symptom) for symptom in symptoms):
            return True
        fault.sites = [site for site in trial.pinned if self._pattern(site) == pattern]
        return False

    def _join_if_moved(self, fault: _Fault) -> None:
        """Report a call that moved up as one fault, not as an insertion and a removal."""
        for first in self._faults.values():
            new, slots = first.finding.node or "", first.finding.slots | fault.finding.slots
            moved = [old for old in fault.finding.removed if has_moved_to(self._pair, old, new)]
            if moved and first is not fault:
                line = f"it stands in for `{moved[0]}`, which came later"
                first.finding = replace(with_line(first.finding, line), slots=slots)
                fault.is_echo = True
                return

    def _is_chance(self, name: str) -> bool:
        if chance.draws_another_way(self._pair, name):
            self._redrawn = True
            text = "draws its random numbers another way, so only their distribution was compared"
            self._unchecked.append(Reason("random", f"`{name}` {text}"))
        elif chance.varies_by_itself(self._pair, name):
            text = "gives a different result on every run, so it could not be compared"
            self._unchecked.append(Reason("varies", f"`{name}` {text}"))
        else:
            return False
        return True

    def _roots(self, replay: Replay, symptom: Symptom) -> list[str]:
        pair, producer = self._pair, symptom.new.node
        output = pair.after.output or ""
        if producer is None:
            return [output]
        late = [
            w
            for w in replay.run.steps[output].writers
            if pair.after.order[w] > pair.after.order[producer]
        ]
        if roots := replay.roots([producer, *late], reader=output):
            return roots
        if symptom.slot.kind != "output":
            return [producer]
        rewired = (
            symptom.old.node not in pair.lineage.ancestors(producer) and producer in replay.matched
        )
        is_call = pair.after.nodes[producer].op in CALLS
        return [producer if is_call and not rewired and not late else output]

    def _finding(self, replay: Replay, name: str, symptoms: list[Symptom]) -> Finding:
        pair = self._pair
        first = most_telling(symptoms)
        finding = self._in_body(replay, name)
        if finding is None:
            local = describe_node(name, replay.run.steps[name].value, pair.old_value(name))
            lines = [] if name == first.new.node or name == pair.after.output else local
            blamed = chance.seeds_drawn_again(pair, name) or behind_unpacking(pair, name)
            if not explain(pair, blamed).lines and (
                edit := overlooked_edit(pair, replay.run, name)
            ):
                what = "in a zero's sign, its strides or its offset"
                lines = [*local, f"`{edit}` has the old numbers, and differs {what}"]
                blamed = edit
            why = explain(pair, blamed)
            if blamed != name:
                why.related.append(name)
            finding = finding_at(first.kind, pair.after, blamed, lines, why)
            self._blamed[name] = blamed
        cause = "\n".join(filter(None, [first.describe(), finding.cause]))
        slots = frozenset(symptom.slot for symptom in symptoms)
        return replace(finding, kind=first.kind, cause=cause, slots=slots)

    def _in_body(self, replay: Replay, name: str) -> Finding | None:
        for path, body in self._pair.body_pairs(name, replay.run):
            both = compare(body.before_run, body.after_run, has_formulas=True)
            for finding in value_findings(body, both.symptoms("values", "writes")).findings:
                # An untouched body can differ only because it was given other operands.
                if body.changes.has_edits:
                    cause = f"inside `{path}`, which `{name}` calls, {finding.cause}"
                    finding = replace(finding, cause=cause)
                    return inside_body(finding, path, self._pair.lineage.bodies[path][0])
        return None

    def _with_sites(self, fault: _Fault) -> Finding:
        if fault.finding.node not in self._pair.after.nodes:
            return fault.finding
        blamed = [self._blamed.get(s) or behind_unpacking(self._pair, s) for s in fault.sites]
        sites = tuple(dict.fromkeys([*fault.finding.sites, *blamed]))
        showing = [name for name in fault.sites if name not in sites]
        related = tuple(dict.fromkeys([*fault.finding.related, *showing]))
        return replace(fault.finding, sites=sites, related=related)

    def _faint_findings(self, replay: Replay) -> list[Finding]:
        """The findings where results differ although no single region is beyond rounding."""
        pair, found = self._pair, []
        for symptom in self._symptoms:
            finding = amplified_finding(pair, replay, symptom)
            insists = pair.tolerance is not None or symptom.difference != "values"
            if insists and (finding is None or finding.severity == "warning"):
                finding = self._beyond_tolerance(replay, symptom)
            if finding is not None:
                found.append(replace(finding, slots=frozenset([symptom.slot])))
                if finding.severity == "error":
                    return found[-1:]
        return found[:1]

    def _beyond_tolerance(self, replay: Replay, symptom: Symptom) -> Finding:
        pair = self._pair

        def differs(name: str) -> bool | None:
            if name not in replay.matched:
                return None
            old = pair.before_run.steps[replay.matched[name]].value
            return not equal(pair.after_run.steps[name].value, old)

        roots = pair.roots([symptom.new.node] if symptom.new.node else [], differs)
        name = roots[0] if roots else symptom.new.node
        why = explain(pair, name) if name else Explanation()
        if pair.tolerance is not None:
            why.lines.append("this is the size of rounding, and beyond the given `tolerance`")
        return finding_at(symptom.kind, pair.after, name, [symptom.describe()], why)

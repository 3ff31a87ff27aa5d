"""From a backend's failure on the whole graph to findings at nodes."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.checks.compare.comparison import compare
from workbench.checks.compare.pair import Report
from workbench.checks.compare.symptoms import Symptom
from workbench.checks.explain.explanation import Explanation, finding_at
from workbench.engine.backends.narrowing import MOST_SECONDS, MOST_UNITS, Group, Narrower
from workbench.errors import Raised, listed
from workbench.execution.execution import Execution
from workbench.execution.runner import Runner
from workbench.graph.dialects import computes_draws
from workbench.graph.places import is_user_file
from workbench.graph.subgraph import Cutter
from workbench.lineage.changes import show_call
from workbench.results.finding import Finding, Kind
from workbench.results.reasons import ROUNDING_FLIPS, Reason
from workbench.tensors.comparison import Tolerance
from workbench.tensors.values import show_value

_MOST_SEARCHES = 4
_NOT_LOCATED = "no node is named, because"
_FAILS_ALWAYS = f"{_NOT_LOCATED} the backend also fails on a graph of one `relu` or one `add`"
_OUT_OF_TIME = f"{_NOT_LOCATED} the search for it was given up after {MOST_SECONDS:g} s"
_USE_THE_GRAPH = "check the function itself: it must compile whichever graph it is given"


def raised(error: Raised, has_compiled: bool) -> Finding:
    """A finding for the whole graph."""
    what = "the compiled graph" if has_compiled else "while compiling, the backend"
    own = [frame for frame in error.frames if is_user_file(frame.path)]
    how = error.outcome if error.is_fatal else f"raised {error}"
    cause = "\n".join([f"{what} {how}", *map(str, own[:1])])
    kind: Kind = "crash" if has_compiled else "pass_raised"
    return Finding(kind, cause, detail=error.type_name, raised=error)


def differing(symptoms: Sequence[Symptom]) -> Finding:
    """A finding for the whole graph."""
    first = min(symptoms, key=lambda s: (s.kind == "mutation", s.kind == "values"))
    return Finding(first.kind, first.describe(), slots=frozenset(s.slot for s in symptoms))


def _with_line(finding: Finding, line: str, remedy: str = "") -> Finding:
    return replace(finding, cause=f"{finding.cause}\n{line}", help=remedy)


class FaultSearch:
    """The search for the nodes that a backend gets wrong.

    It finds a fault, gives its nodes' eager values as inputs instead, and looks for the next.
    """

    def __init__(
        self, narrower: Narrower, cutter: Cutter, runner: Runner, tolerance: Tolerance | None
    ) -> None:
        self._narrower, self._cutter = narrower, cutter
        self._runner, self._tolerance = runner, tolerance

    def where_it_raises(self, finding: Finding) -> Finding:
        units = tuple(self._cutter.units)
        if not self._narrower.handles_any_graph():
            return _with_line(finding, _FAILS_ALWAYS, _USE_THE_GRAPH)
        if not (units and self._narrower.fails(units)):
            none = f"{_NOT_LOCATED} no subgraph raises like this"
            return _with_line(finding, _OUT_OF_TIME if self._narrower.is_out_of_time else none)
        group = self._narrower.smallest(units)
        if len(group) > MOST_UNITS:
            return _with_line(finding, _too_large(group))
        return self._at(finding, group, "still raises", self._narrower.sites_like(group, units))

    def where_it_differs(self, symptoms: Sequence[Symptom]) -> Report:
        program, run = self._cutter.program, self._cutter.run
        draws = [
            unit
            for unit in self._cutter.units
            if run.steps[unit].drew_from is not None or computes_draws(program.nodes[unit].target)
        ]
        random = program.downstream(set(draws))
        certain = [s for s in symptoms if s.difference != "values" or s.old.node not in random]
        report = Report()
        if len(certain) < len(symptoms):
            reason = f"the backend draws other random numbers, so {listed(draws)} went unchecked"
            report.unchecked.append(Reason("random", reason))
        if self._narrower.handles_any_graph():
            units = tuple(unit for unit in self._cutter.units if unit not in draws)
            line, remedy = self._search(units, symptoms, report), ""
        else:
            line, remedy = _FAILS_ALWAYS, _USE_THE_GRAPH
        line = _OUT_OF_TIME if self._narrower.is_out_of_time else line
        explained = {slot for finding in report.findings for slot in finding.slots}
        left = [symptom for symptom in certain if symptom.slot not in explained]
        if left and not any(finding.severity == "error" for finding in report.findings):
            line = line or f"{_NOT_LOCATED} no subgraph differs when it is compiled by itself"
            report.findings.append(_with_line(differing(left), line, remedy))
        elif line and not report.findings:
            report.unchecked.append(
                Reason("random", f"the rest could not be compared either: {line}")
            )
        return report

    def _search(self, units: Group, symptoms: Sequence[Symptom], report: Report) -> str:
        """Returns what stopped the search early, if anything did."""
        narrower = self._narrower
        for _ in range(_MOST_SEARCHES):
            if not units:
                return ""
            if not narrower.fails(units):
                compared = narrower.trial(units).symptoms is not None
                return "" if compared else f"{_NOT_LOCATED} the backend fails on a subgraph"
            group = narrower.smallest(units)
            if len(group) > MOST_UNITS and not narrower.magnifies_rounding(group):
                report.findings.append(_with_line(differing(symptoms), _too_large(group)))
                return ""
            sites = narrower.sites_like(group, units)
            if caused := self._caused_by(group, symptoms):
                report.findings.append(self._wrong_result(group, sites, caused, report))
            held = {group[-1], *(sites if caused else ())}
            units = tuple(unit for unit in units if unit not in held)
        return f"{_NOT_LOCATED} the search stopped after {_MOST_SEARCHES} subgraphs"

    def _caused_by(self, group: Group, symptoms: Sequence[Symptom]) -> list[Symptom]:
        """The symptoms that a subgraph's wrong values bring about in an eager run."""
        trial, program, run = self._narrower.trial(group), self._cutter.program, self._cutter.run
        local = trial.symptoms or ()
        wrong = {trial.node_of(symptom): symptom.new.value for symptom in local}
        reached = program.downstream({group[-1]})
        possible = [s for s in symptoms if s.slot.kind != "output" or s.old.node in reached]
        if None in wrong or any(s.difference in ("shape", "dtype") for s in local):
            return possible

        def go_wrong(execution: Execution, name: str) -> None:
            if name in wrong and execution.steps[name].has_value:
                execution.overwrite(name, [(execution.steps[name].value, wrong[name])])

        again = self._runner.run(program, run, hook=go_wrong)
        # One site of many may move the outputs by little, so any movement counts.
        moved = {s.slot for s in compare(run, again, Tolerance(0, 0)).symptoms("values", "writes")}
        return [s for s in symptoms if s.slot in moved or s.slot not in again.results]

    def _wrong_result(
        self, group: Group, sites: list[str], caused: list[Symptom], report: Report
    ) -> Finding:
        trial, name = self._narrower.trial(group), group[-1]
        local = (trial.symptoms or ())[0]
        if node := trial.node_of(local):
            local = replace(local, new=replace(local.new, label=f"`{node}`"))
        finding = self._at(differing(caused), group, "still differs", sites)
        finding = _with_line(finding, f"there, {local.describe()}", finding.help)
        if not self._narrower.magnifies_rounding(group):
            return finding
        report.unchecked.append(ROUNDING_FLIPS)
        line = f"the backend only rounds {listed(group[:-1])} differently; `{name}` magnifies that"
        remedy = f"keep the inputs of `{name}` away from its steps, or compute them more precisely"
        return replace(_with_line(finding, line, remedy), severity="warning")

    def _at(self, finding: Finding, group: Group, verb: str, sites: list[str]) -> Finding:
        program, subgraph = self._cutter.program, self._narrower.trial(group).subgraph
        lines = [finding.cause, f"the smallest subgraph that {verb} when compiled by itself is"]
        lines += [f"  … {len(group) - MOST_UNITS} more"] * (len(group) > MOST_UNITS)
        lines += [f"  {show_call(program.nodes[unit])}" for unit in group[-MOST_UNITS:]]
        given = zip(subgraph.sources, subgraph.inputs.values, strict=True)
        if shown := [f"`{name}`: {show_value(value)}" for name, value in given]:
            lines.append(f"it is given {', '.join(shown[:4])}")
        what = "this operator" if len(group) == 1 else "these operators together"
        remedy = f"check how the backend handles {what}, or lower `{group[-1]}` to other operators"
        why = Explanation(related=list(group[:-1]), help=remedy)
        located = finding_at(finding.kind, program, group[-1], lines, why, sites)
        return replace(located, slots=finding.slots, detail=finding.detail, raised=finding.raised)


def _too_large(group: Group) -> str:
    span = f"{len(group)} nodes, from `{group[0]}` to `{group[-1]}`"
    return f"{_NOT_LOCATED} the smallest subgraph that shows this has {span}"

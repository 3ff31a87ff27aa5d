"""From a backend's wrong results on the whole graph to findings at nodes."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.checks.compare.comparison import compare
from workbench.checks.compare.pair import Report
from workbench.checks.compare.symptoms import Symptom, most_telling
from workbench.checks.explain.explanation import with_line
from workbench.engine.backends.location import (
    FAILS_ALWAYS,
    NOT_LOCATED,
    OUT_OF_TIME,
    USE_THE_GRAPH,
    located,
    too_large,
)
from workbench.engine.backends.narrowing import Group, Narrower
from workbench.errors import listed
from workbench.execution.execution import Execution
from workbench.execution.runner import Runner
from workbench.graph.dialects import computes_draws
from workbench.results.finding import Finding
from workbench.results.reasons import ROUNDING_FLIPS, Reason
from workbench.tensors.comparison import Tolerance

_MOST_SEARCHES = 4


def _differing(symptoms: Sequence[Symptom]) -> Finding:
    """A finding for the whole graph."""
    first = most_telling(symptoms)
    return Finding(first.kind, first.describe(), slots=frozenset(s.slot for s in symptoms))


class FaultSearch:
    """The search for the nodes that a backend gets wrong.

    It finds a fault, gives its nodes' eager values as inputs instead, and looks for the next.
    """

    def __init__(self, narrower: Narrower, runner: Runner, has_real_sizes: bool) -> None:
        """`has_real_sizes` says that the real compile had the graph's dynamic sizes."""
        self._narrower, self._cutter, self._runner = narrower, narrower.cutter, runner
        self._tries_sizes = has_real_sizes and self._cutter.has_dynamic_sizes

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
            line, remedy = FAILS_ALWAYS, USE_THE_GRAPH
        line = OUT_OF_TIME if self._narrower.is_out_of_time else line
        explained = {slot for finding in report.findings for slot in finding.slots}
        left = [symptom for symptom in certain if symptom.slot not in explained]
        if left and not any(finding.severity == "error" for finding in report.findings):
            line = line or f"{NOT_LOCATED} no subgraph differs when it is compiled by itself"
            report.findings.append(with_line(_differing(left), line, remedy))
        elif line and not report.findings:
            report.unchecked.append(
                Reason("random", f"the rest could not be compared either: {line}")
            )
        return report

    def _search(self, units: Group, symptoms: Sequence[Symptom], report: Report) -> str:
        """Report each faulty subgraph. Returns what stopped the search, if anything did."""
        if units and self._tries_sizes and not self._narrower.fails(units):
            dynamic = self._narrower.keeping("sizes")
            self._narrower = dynamic if dynamic.fails(units) else self._narrower
        narrower = self._narrower
        for _ in range(_MOST_SEARCHES):
            if not units:
                return ""
            if not narrower.fails(units):
                compared = narrower.trial(units).symptoms is not None
                return "" if compared else f"{NOT_LOCATED} the backend fails on a subgraph"
            group = narrower.smallest(units)
            if not narrower.is_conclusive(group) and not narrower.magnifies_rounding(group):
                report.findings.append(with_line(_differing(symptoms), too_large(group)))
                return ""
            sites = narrower.sites_like(group, units)
            if caused := self._caused_by(group, symptoms):
                report.findings.append(self._wrong_result(group, sites, caused, report))
            held = {group[-1], *(sites if caused else ())}
            units = tuple(unit for unit in units if unit not in held)
        return f"{NOT_LOCATED} the search stopped after {_MOST_SEARCHES} subgraphs"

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
        if not self._narrower.magnifies_rounding(group):
            return located(_differing(caused), self._narrower, group, sites)
        finding = located(_differing(caused), self._narrower, group, sites, explains=False)
        report.unchecked.append(ROUNDING_FLIPS)
        name = group[-1]
        line = f"the backend only rounds {listed(group[:-1])} differently; `{name}` magnifies that"
        remedy = f"keep the inputs of `{name}` away from its steps, or compute them more precisely"
        return replace(with_line(finding, line, remedy), severity="warning")

"""Findings of what a call of the module does around its graph, as through hooks."""

from dataclasses import replace

from workbench.checks.compare.pair import Pair, Report
from workbench.checks.explain.explanation import finding_at
from workbench.checks.plain import differences_from
from workbench.errors import Raised, raise_if_ours
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.results.reasons import Reason

_REMEDY = "keep the module's hooks and class, or put what they do into the graph"


def report_with_hooks(pair: Pair, of_graphs: Report) -> Report:
    """The report of two graphs, corrected by whole calls if the pass changed the module's hooks.

    A hook can break the result, and it can also make up for an edit of the graph.
    """
    before, after = pair.before.wrappers, pair.after.wrappers
    if before.keys() == after.keys() or pair.before_run.crashes or pair.after_run.crashes:
        return of_graphs
    added = [f"added {after[key]}" for key in after if key not in before]
    dropped = [f"dropped {before[key]}" for key in before if key not in after]
    line = f"the pass {' and '.join(added + dropped)}"
    old, new = _whole_call(pair, pair.before), _whole_call(pair, pair.after)
    if isinstance(old, Raised):
        if not added and isinstance(new, Run):
            return of_graphs
        gap = Reason("broken_input", f"{line}; a call raised before that, so none was compared")
        return replace(of_graphs, unchecked=[*of_graphs.unchecked, gap])
    if isinstance(new, Raised):
        crash = finding_at("crash", pair.after, pair.after.output, [f"a call {new.outcome}", line])
        crash = replace(crash, help=_REMEDY, detail=new.type_name, raised=new)
        return replace(of_graphs, findings=[crash])

    terms = pair.runner.scenario, pair.tolerance, pair.against, pair.waived
    whole = differences_from(old, pair.after, new, *terms)
    if whole.findings and of_graphs.findings and _has_error(whole) == _has_error(of_graphs):
        return of_graphs  # It names a node.
    findings = [
        replace(
            finding_at(f.kind, pair.after, pair.after.output, [f.cause, line]),
            help=_REMEDY,
            severity=f.severity,
            slots=f.slots,
        )
        for f in whole.findings[:1]
    ]
    unchecked = [*of_graphs.unchecked, *whole.unchecked]
    return replace(of_graphs, findings=findings, unchecked=unchecked, compared=whole.compared)


def _whole_call(pair: Pair, program: Program) -> Run | Raised:
    try:
        return pair.runner.run_plainly(program, hooks=True)
    except Exception as error:  # A hook's own.
        raise_if_ours(error)
        return Raised.of(error)


def _has_error(report: Report) -> bool:
    return any(finding.severity == "error" for finding in report.findings)

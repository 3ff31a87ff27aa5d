"""Findings of what a call of the module does around its graph, as through hooks."""

from dataclasses import replace

from workbench.checks.compare.pair import Pair, Report
from workbench.checks.explain.explanation import finding_at
from workbench.checks.plain import differences_from
from workbench.errors import Raised, raise_if_ours

_REMEDY = "keep the module's hooks and class, or put what they do into the graph"


def report_with_hooks(pair: Pair, of_graphs: Report) -> Report:
    """Whole calls decide where a pass changed the hooks, which may also make an edit good."""
    before, after = pair.before.wrappers, pair.after.wrappers
    if before.keys() == after.keys() or pair.before_run.crashes or pair.after_run.crashes:
        return of_graphs
    edits = [f"added {after[key]}" for key in after if key not in before]
    edits += [f"dropped {before[key]}" for key in before if key not in after]
    line = f"the pass {' and '.join(edits)}"
    runs = []
    for program in (pair.before, pair.after):
        try:
            runs.append(pair.runner.run_plainly(program, hooks=True))
        except Exception as error:  # The hook's own.
            raise_if_ours(error)
            if program is pair.before:
                return of_graphs
            raised = Raised.of(error)
            crash = finding_at("crash", program, program.output, [f"a call {raised.outcome}", line])
            crash = replace(crash, help=_REMEDY, detail=raised.type_name, raised=raised)
            return replace(of_graphs, findings=[crash])
    terms = pair.runner.scenario, pair.tolerance, pair.against, pair.waived
    whole = differences_from(runs[0], pair.after, runs[1], *terms)
    if of_graphs.findings and whole.findings:
        return of_graphs
    findings = [
        replace(
            finding_at(f.kind, pair.after, pair.after.output, [f.cause, line]),
            help=_REMEDY,
            severity=f.severity,
            slots=f.slots,
        )
        for f in whole.findings[:1]
    ]
    return replace(of_graphs, findings=findings, compared=whole.compared)

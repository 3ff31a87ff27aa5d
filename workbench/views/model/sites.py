"""A finding as it shows at one of its sites, in the run that is on screen."""

from dataclasses import replace
from typing import Any

from workbench.checks.crash import crashes_in
from workbench.checks.explain.edits import explain
from workbench.checks.values import describe_node
from workbench.engine.stage import pair_of
from workbench.graph.program import op_name
from workbench.lineage.changes import show_call
from workbench.results.finding import Finding
from workbench.tensors.comparison import equal, has_data
from workbench.views.snapshot import LoweringSnapshot

_OF_NUMBERS = ("values", "nonfinite", "shape", "dtype")


def at_site(
    snapshot: LoweringSnapshot, finding: Finding, site: str | None, with_values: bool = True
) -> Finding:
    """A finding's own words are those of its first site, on the first rank that shows it."""
    if site is None or (site == finding.node and not _may_quote_another_rank(finding)):
        return finding
    program, local = snapshot.stages[finding.stage_index].program.find(site)
    node = program.nodes[local]
    told = _explained(snapshot, finding, site, with_values)
    lines = told.cause.splitlines() or [f"it is the same fault, at {show_call(node)}"]
    if finding.ranks:
        lines += finding.cause.splitlines()[-1:]  # It says which ranks.
    named = (f"`{name}`" for name in (finding.node, *finding.related, *finding.removed))
    help_holds = site == finding.node or not any(name in finding.help for name in named)
    return replace(
        told,
        cause="\n".join(lines),
        node=site,
        op=str(node.target),
        op_name=op_name(node),
        help=finding.help if help_holds and finding.help else told.help,
    )


def words_of(finding: Finding) -> dict[str, Any]:
    """What the banner says."""
    return {"headline": finding.headline, "cause": finding.cause.splitlines(), "help": finding.help}


def _may_quote_another_rank(finding: Finding) -> bool:
    return bool(finding.ranks) and finding.kind in _OF_NUMBERS


def _explained(
    snapshot: LoweringSnapshot, finding: Finding, site: str, with_values: bool
) -> Finding:
    """The checks' explanation of one node. Its cause is empty where they have none."""
    stages, index = snapshot.stages, finding.stage_index
    stage, blank = stages[index], replace(finding, cause="", help="", related=(), removed=())
    start = next((s.index for s in reversed(stages[:index]) if s.run is not None), None)
    if start is None or stage.run is None or stage.is_compiled:
        return blank
    pair = pair_of(stages, start, index, snapshot.runner, None)
    why: Any = next((c.finding for c in crashes_in(pair) if c.finding.node == site), None)
    if why is not None:
        lines = why.cause.splitlines()
    elif site in stage.program.nodes:
        why, new = explain(pair, site), pair.changes.after.value(site)
        old = pair.changes.before.value(pair.changes.counterpart(site) or "")
        lines = []
        has_values = with_values and all(v is not None and has_data(v) for v in (new, old))
        if finding.kind in _OF_NUMBERS and has_values:
            if equal(new, old):
                lines.append(f"in this run, `{site}` has its old values")
            else:
                lines += describe_node(site, new, old)
        lines += why.lines
    else:
        return blank
    related, removed = tuple(why.related), tuple(why.removed)
    return replace(blank, cause="\n".join(lines), help=why.help, related=related, removed=removed)

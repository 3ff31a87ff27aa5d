"""Findings of collectives whose results are read before they have arrived."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.checks.explain.explanation import Explanation, finding_at
from workbench.graph.collectives import EarlyRead, collective_name
from workbench.graph.program import Program
from workbench.lineage.changes import show_call
from workbench.lineage.lineage import Lineage
from workbench.results.finding import Finding


def with_removed_collectives(finding: Finding, before: Program, lineage: Lineage) -> Finding:
    """The finding with the collective that went with a bypassed wait, if one did."""
    waits = (before.nodes[old] for old in finding.removed if old in before.nodes)
    waited = (
        n for w in waits if collective_name(w.target) == "wait_tensor" for n in w.all_input_nodes
    )
    for node in waited:
        if collective_name(node.target) and node.name not in (*lineage.survivors, *finding.removed):
            return replace(
                finding,
                cause=f"{finding.cause}\nthe pass removed {show_call(node)}",
                help=f"keep `{node.name}` and its wait",
                removed=(*finding.removed, node.name),
            )
    return finding


def missing_wait(program: Program, reads: Sequence[EarlyRead]) -> Finding:
    """The finding for results that are read with no wait.

    It comes from the graph alone. A run would be a race, which can also abort the process.
    """
    collective, reader = reads[0]
    does = "returns" if reader.rpartition(".")[2] == program.find(reader)[0].output else "reads"
    line = f"`{reader}` {does} the result of `{collective}` with no wait_tensor before it"
    lines = [line, "the collective may still be running then, and writing to that tensor"]
    why = Explanation(help=f"pass `{collective}` through _c10d_functional.wait_tensor first")
    finding = finding_at("malformed", program, collective, lines, why)
    sites = tuple(read.collective for read in reads)
    return replace(finding, sites=sites, related=(reader,), detail="missing wait")

"""The finding at a smallest failing subgraph, and the words for when there is none."""

from dataclasses import replace

from workbench.checks.explain.explanation import Explanation, finding_at, inside_body
from workbench.engine.backends.narrowing import MOST_UNITS, Group, Narrower
from workbench.engine.backends.traits import needs_of
from workbench.lineage.changes import show_call
from workbench.results.finding import Finding
from workbench.tensors.values import show_value

NOT_LOCATED = "no node is named, because"
FAILS_ALWAYS = f"{NOT_LOCATED} the backend also fails on a graph of one `relu` or one `add`"
OUT_OF_TIME = f"{NOT_LOCATED} the search for it ran out of time"
USE_THE_GRAPH = "check the function itself: it must compile whichever graph it is given"
_MOST_INPUTS = 4


def too_large(group: Group) -> str:
    span = f"{len(group)} nodes, from `{group[0]}` to `{group[-1]}`"
    return f"{NOT_LOCATED} the smallest subgraph found to show this has {span}"


def located(
    finding: Finding, narrower: Narrower, group: Group, sites: list[str], explains: bool = True
) -> Finding:
    """A finding for the whole graph, moved to the last node of a group. `explains` adds why."""
    last = group[-1]
    narrower, group, prefix = narrower.refined(group) if explains else (narrower, group, "")
    program, trial = narrower.cutter.program, narrower.trial(group)
    verb = "raises" if narrower.failure else "differs"
    lines = [finding.cause, f"the smallest subgraph that still {verb} when compiled by itself is"]
    if len(group) > MOST_UNITS:
        lines.append(f"  … {len(group) - MOST_UNITS} more")
    lines += [f"  {show_call(program.nodes[unit])}" for unit in group[-MOST_UNITS:]]
    given = zip(trial.subgraph.sources, trial.subgraph.values, strict=True)
    if shown := [f"`{name}`: {show_value(value)}" for name, value in given]:
        lines.append(f"it is given {', '.join(shown[:_MOST_INPUTS])}")
    for symptom in trial.symptoms[:1] if trial.symptoms else ():
        label = f"`{node}`" if (node := trial.node_of(symptom)) else symptom.new.label
        lines.append(f"there, {replace(symptom, new=replace(symptom.new, label=label)).describe()}")
    needs = needs_of(narrower, group) if explains else []
    if needs:
        lines.append(f"this happens {', and '.join(need.words for need in needs)}")
    native = dict.fromkeys(f"  {line}" for line in trial.stderr.splitlines() if line.strip())
    if native:
        lines += ["it writes to stderr", *native]
    remedy = ", or ".join(need.remedy for need in needs if need.remedy) or finding.help
    step = narrower.cutter.run.steps[group[-1]]
    # A view of memory that the group has written only shows what that write did.
    writers = [unit for unit in group if unit in step.writers and not step.blocks]
    name = writers[-1] if writers and not narrower.failure else group[-1]
    why = Explanation(related=[unit for unit in group if unit != name], help=remedy)
    others = sites if prefix + name == last else []  # They are like the group before refining.
    found = finding_at(finding.kind, program, name, lines, why, others)
    found = inside_body(found, prefix[:-1], prefix[:-1]) if prefix else found
    return replace(found, slots=finding.slots, detail=finding.detail, raised=finding.raised)

"""Findings of graphs that cannot be run at all."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from workbench.checks.explain.explanation import Explanation, finding_at, inside_body
from workbench.errors import summarize
from workbench.graph.program import Program
from workbench.lineage.changes import show_call
from workbench.lineage.lineage import Lineage
from workbench.results.finding import Finding


@dataclass(frozen=True)
class _Defect:
    """One reason why a graph is no program."""

    sort: str
    node: str | None
    text: str
    help: str


def malformed_findings(
    program: Program,
    input_count: int | None,
    before: Program | None = None,
    lineage: Lineage | None = None,
) -> list[Finding]:
    groups: dict[str, list[_Defect]] = defaultdict(list)
    for defect in _defects(program):
        groups[defect.sort].append(defect)
    findings = []
    for first, *others in groups.values():
        why = Explanation(_history(program, first.node, before, lineage), help=first.help)
        sites = [defect.node for defect in others if defect.node]
        finding = finding_at("malformed", program, first.node, [first.text], why, sites)
        findings.append(replace(finding, detail=first.sort))
    for path, body in program.bodies.items():
        findings += [inside_body(found, path, path) for found in malformed_findings(body, None)]
    if not findings and input_count not in (None, len(program.placeholders)):
        findings.append(_signature_finding(program, input_count or 0))
    if not findings and program.codegen_error:
        text = f"no Python code can be generated for the graph: {summarize(program.codegen_error)}"
        findings.append(
            Finding(
                "malformed",
                text,
                help="use only nodes and constants as arguments",
                detail="no_code",
            )
        )
    return findings


def _signature_finding(program: Program, input_count: int) -> Finding:
    count = len(program.placeholders)
    text = f"the graph takes {count} inputs, and its callers pass {input_count}"
    name = program.placeholders[input_count] if len(program.placeholders) > input_count else None
    finding = finding_at("crash", program, name, [text])
    remedy = "keep every placeholder, even an unused one, and add none"
    return replace(finding, help=remedy, detail="TypeError")


def _history(
    program: Program, name: str | None, before: Program | None, lineage: Lineage | None
) -> list[str]:
    if name is None or before is None or lineage is None:
        return []
    now = show_call(program.nodes[name])
    if name not in lineage.same:
        return ["the pass inserted", f"  + {now}"]
    was = show_call(before.nodes[lineage.same[name]])
    return [] if was == now else ["the pass rewrote", f"  - {was}", f"  + {now}"]


def _defects(program: Program) -> Iterator[_Defect]:
    graph = program.module.graph
    nodes, seen, names = set(graph.nodes), set[Node](), set[str]()
    returned = False
    for node in graph.nodes:
        name = node.name
        for source in node.all_input_nodes:
            if source not in nodes:
                text = (
                    f"`{name}` reads `{source.name}`, which was erased or belongs to another graph"
                )
                yield _Defect(
                    "foreign_input", name, text, "give the node inputs that are in this graph"
                )
            elif source not in seen:
                yield _order_defect(node, source)
        if name in names:
            yield _Defect(
                "same_name",
                name,
                f"two nodes are named `{name}`",
                "let the graph choose node names",
            )
        if node.op in ("get_attr", "call_module") and name not in program.attributes:
            text = f"`{name}` refers to `{node.target}`, which the module does not have"
            yield _Defect(
                "missing_attribute",
                name,
                text,
                "register the attribute on the module, or erase its readers",
            )
        if node.op == "call_function" and not callable(node.target):
            text = f"the target of `{name}` is {node.target!r:.60}, which cannot be called"
            yield _Defect("bad_target", name, text, "use an operator or a function as the target")
        if returned and node.op == "output":
            yield _Defect(
                "two_outputs", name, "the graph has two output nodes", "erase the old output node"
            )
        elif returned and not node.users and node.is_impure():
            text = f"`{name}` comes after the output, so it never runs"
            yield _Defect(
                "after_output", name, text, "insert it with graph.inserting_before(output)"
            )
        returned |= node.op == "output"
        seen.add(node)
        names.add(name)
    if not returned:
        yield _Defect(
            "no_output",
            None,
            "the graph has no output node",
            "end the graph with graph.output(...)",
        )


def _order_defect(node: Node, source: Node) -> _Defect:
    if cycle := _cycle(node, source):
        path = " ← ".join(f"`{name}`" for name in cycle)
        text = (
            f"`{node.name}` is its own input"
            if source is node
            else f"the graph has a cycle: {path}"
        )
        remedy = (
            "leave the new node out when redirecting users, and check for operands that coincide"
        )
        return _Defect("cycle", node.name, text, remedy)
    text = f"`{node.name}` reads `{source.name}`, which is defined after it"
    return _Defect(
        "order", node.name, text, "insert each node after all its inputs and before all its users"
    )


def _cycle(node: Node, source: Node) -> list[str]:
    """The chain of inputs that leads from a node back to itself through `source`, if any."""
    read_by, pending = {source: node}, [source]
    while pending and node not in read_by:
        current = pending.pop()
        for earlier in current.all_input_nodes:
            if earlier not in read_by:
                read_by[earlier] = current
                pending.append(earlier)
    if node not in read_by:
        return []
    chain = [node, read_by[node]]
    while chain[-1] is not node:
        chain.append(read_by[chain[-1]])
    return [link.name for link in reversed(chain)]

"""Work that a graph hands to something which does not really run here."""

from workbench.errors import listed
from workbench.execution.peers import has_fake_group
from workbench.graph.dialects import is_delegate
from workbench.graph.effects import is_collective
from workbench.graph.program import Program
from workbench.results.reasons import Reason


def opaque_work(program: Program) -> list[Reason]:
    bodies = list(program.walk())
    reasons = []
    if names := [p + n for p, body in bodies for n, v in body.attributes.items() if is_delegate(v)]:
        text = "holds a delegate, whose payload was not run: its source graph stood in"
        reasons.append(Reason("opaque", f"{listed(names, 2)} {text}; wb.backend runs a runtime"))
    if has_fake_group():
        nodes = ((p + n, node) for p, body in bodies for n, node in body.nodes.items())
        if names := [name for name, node in nodes if is_collective(node)]:
            text = "ran under a fake process group, which exchanges nothing"
            reasons.append(Reason("opaque", f"{listed(names, 2)} {text}"))
    return reasons

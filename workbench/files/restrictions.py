"""What this process cannot or must not compute of a file's graphs."""

from collections import defaultdict
from collections.abc import Sequence

from workbench.engine.stage import JudgedStage
from workbench.errors import listed
from workbench.files.targets import DialectOperator
from workbench.graph.overrides import Override
from workbench.graph.program import Program, op_name
from workbench.graph.unavailable import Unavailable, UnavailableModule

_AS_ATEN = (
    "{0.title} is not imported, so its operators run as torch's; to apply its passes, import "
    "{0.package} and load the file again"
)
_FATAL = "killed the process that it ran in, and is not run again"


def restrictions(program: Program) -> list[str]:
    """A note on each sort of node that does not run as it did when it was saved."""
    missing, as_aten = defaultdict[str, dict[str, None]](dict), dict[str, None]()
    for _, body in program.walk():
        for name, node in body.nodes.items():
            module = body.attributes.get(name)
            target = module.function if isinstance(module, UnavailableModule) else node.target
            if isinstance(target, DialectOperator):
                as_aten[_AS_ATEN.format(target.dialect)] = None
            if isinstance(target, Unavailable):
                missing[target.why][str(target)] = None
    notes = []
    for why, names in missing.items():
        each = "each of " if len(names) > 1 else ""
        notes.append(f"some values cannot be computed here: {each}{listed(names)} {why}")
    return [*notes, *as_aten]


def keep_from_running(stages: Sequence[JudgedStage]) -> None:
    """Stop each node that killed an isolated lowering's child from running in this process."""
    for stage in stages:
        fatal = (f for f in stage.faults if f.finding.raised and f.finding.raised.is_fatal)
        for full_name in (n for f in fatal if f.finding.kind == "crash" for n in f.nodes):
            body, name = stage.program.find(full_name)
            shown = op_name(body.nodes[name])
            body.overrides[name] = Override(_FATAL, Unavailable(shown, _FATAL))

"""From a finding to the line of the pass that made the faulty edit."""

from collections import deque
from collections.abc import Iterator

from workbench.graph.program import Program
from workbench.lineage.changes import Change, Changes, Side
from workbench.lineage.edits import PassLine
from workbench.lineage.lineage import Lineage
from workbench.recording.edits.pass_lines import is_pass_file
from workbench.results.finding import Finding


def guilty_line(
    finding: Finding, before: Program, after: Program, lineage: Lineage
) -> PassLine | None:
    """None where the edit was not seen, as for a write to a weight."""
    if finding.kind == "pass_raised":
        frames = reversed(finding.raised.frames if finding.raised else ())
        own = (PassLine(f.path, f.line, f.code) for f in frames if is_pass_file(f.path))
        return next(own, None)
    for changes, change in _suspects(finding, Changes(Side(before), Side(after), lineage)):
        made = changes.made_at(change)
        if made or change.change != "removed":
            return made[1] if made else _bypassing(changes, change)
    return None


def _suspects(
    finding: Finding, changes: Changes, prefix: str = "", old_prefix: str = ""
) -> Iterator[tuple[Changes, Change]]:
    """The node's own edit, those that the cause names, and then the nearest ones above it."""
    for path, body in changes.bodies.items():
        if (finding.node or "").startswith(f"{prefix}{path}."):
            old = changes.lineage.bodies[path][0]
            yield from _suspects(finding, body, f"{prefix}{path}.", f"{old_prefix}{old}.")
    nodes = changes.after.program.nodes
    named = [name.removeprefix(prefix) for name in (finding.node or "", *finding.related)]
    named = [name for name in named if name in nodes]
    olds = (name.removeprefix(old_prefix) for name in finding.removed)
    gone = [changes.removed[name] for name in olds if name in changes.removed]
    # A cause that begins with a removed node and with its input, now read in its place.
    stand_ins = changes.lineage.counterparts.get(named[1], ()) if named[1:] else ()
    if len(gone) == 1 and not changes.above(gone[0].node).isdisjoint(stand_ins):
        yield changes, gone[0]
    edited = [change for change in map(changes.of, named) if change and change.is_edit]
    for change in (*edited[:1], *gone, *edited[1:]):
        yield changes, change
    waiting, seen = deque(named), set(named)
    while waiting:
        for name in changes.after.program.calls[waiting.popleft()].inputs:
            if name in nodes and name not in seen:
                seen.add(name)
                waiting.append(name)
                if (above := changes.of(name)) and above.is_edit:
                    yield changes, above


def _bypassing(changes: Changes, change: Change) -> PassLine | None:
    """The line that removed an input of a node which the pass did not touch itself."""
    old = changes.before.program.calls.get(change.origin or "")
    gone = (changes.removed.get(name) for name in (old.inputs if old else ()))
    made = next(filter(None, map(changes.made_at, filter(None, gone))), None)
    return made[1] if made else None

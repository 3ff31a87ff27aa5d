"""The words of a cause, and the finding that they go into."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace

from workbench.graph.program import Program
from workbench.results.finding import Finding, Kind


@dataclass
class Explanation:
    """The lines of a cause, the nodes that they name, and the remedy that follows."""

    lines: list[str] = field(default_factory=list)
    pattern: tuple[Hashable, ...] = ()  # Equal at all sites of one fault.
    related: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    help: str = ""

    def extend(self, other: "Explanation") -> "Explanation":
        self.lines += [line for line in other.lines if line not in self.lines]
        self.pattern += other.pattern
        self.related += other.related
        self.removed += other.removed
        self.help = self.help or other.help
        return self


def finding_at(
    kind: Kind,
    program: Program,
    name: str | None,
    lines: Iterable[str],
    why: Explanation | None = None,
    sites: Iterable[str] = (),
) -> Finding:
    """A finding at the node with this full name. Its cause is `lines`, and then those of `why`."""
    why = why or Explanation()
    finding = Finding(
        kind,
        "\n".join([*lines, *why.lines]),
        help=why.help,
        related=tuple(dict.fromkeys(why.related)),
        removed=tuple(dict.fromkeys(why.removed)),
    )
    if name is None:
        return finding
    every = tuple(dict.fromkeys([name, *sites]))
    body, own = program.find(name)
    return replace(finding, node=name, op=str(body.nodes[own].target), sites=every)


def with_line(finding: Finding, line: str, remedy: str = "") -> Finding:
    """The finding with one more line of cause, and with another remedy if one is given."""
    return replace(finding, cause=f"{finding.cause}\n{line}", help=remedy or finding.help)


def moved_to(finding: Finding, program: Program, name: str | None) -> Finding:
    """A finding's cause, remedy and exception, at a node of this graph."""
    at = finding_at(finding.kind, program, name, [finding.cause])
    return replace(at, help=finding.help, detail=finding.detail, raised=finding.raised)


def inside_body(finding: Finding, path: str, old_path: str) -> Finding:
    """A finding of a body, under the full names of its nodes."""

    def named(names: tuple[str, ...], prefix: str) -> tuple[str, ...]:
        return tuple(f"{prefix}.{name}" for name in names)

    return replace(
        finding,
        node=finding.node and f"{path}.{finding.node}",
        sites=named(finding.sites, path),
        related=named(finding.related, path),
        removed=named(finding.removed, old_path),
    )

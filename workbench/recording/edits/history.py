"""What is logged of a pass's work. None of it keeps a node or a graph alive."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from torch.fx import Node

from workbench.lineage.edits import EditKind
from workbench.recording.edits.pass_lines import Stack


@dataclass(eq=False)
class History:
    """Where one node came from during a pass."""

    source: "History | None" = None  # The node of an earlier graph that was being retraced.
    target: Any = None  # This node's operator when it was retraced itself.
    replaced: list["History"] = field(default_factory=list)  # Nodes whose users it took.
    is_erased: bool = False

    def chain(self) -> Iterator["History"]:
        """This node, and the one that it was made for in each earlier graph."""
        yield self
        if self.source:
            yield from self.source.chain()


class LoggedEdit(NamedTuple):
    """One edit, with the lines of the pass that were running."""

    kind: EditKind
    node: History
    bypassed: tuple[History, ...]
    stack: Stack


@dataclass(eq=False)
class Log:
    """The edits to one graph."""

    is_watched: bool = False  # The graph that the pass was given, or a retrace of that.
    edits: list[LoggedEdit] = field(default_factory=list)
    histories: WeakKeyDictionary[Node, History] = field(default_factory=WeakKeyDictionary)
    named: WeakValueDictionary[str, Node] = field(default_factory=WeakValueDictionary)
    earlier: dict["Log", None] = field(default_factory=dict)  # Of the graphs that it retraces.
    failure: Exception | None = None  # An error of the workbench's own while it was logging.

    def history(self, node: Node) -> History:
        return self.histories.setdefault(node, History())

    def with_earlier(self, found: dict["Log", None]) -> dict["Log", None]:
        """Add this log to `found`, after those of the graphs that it was retraced from."""
        if self not in found:
            found[self] = None
            for log in self.earlier:
                log.with_earlier(found)
            found[self] = found.pop(self)
        return found

"""From the edit log to evidence about the graph that a pass returned."""

import linecache
import operator
from collections import defaultdict
from collections.abc import Iterator, Mapping

from torch.fx import Graph, Node

from workbench.graph.program import CALLS
from workbench.lineage.edits import Edit
from workbench.lineage.lineage import Evidence
from workbench.recording.edits.history import History, Log
from workbench.recording.edits.pass_lines import telling_line

Origin = tuple[str, str]  # The path of a graph that the pass was given, and a node's name in it.


class LogReader:
    """The reader of a result's log, and through it of every graph that was retraced on the way."""

    def __init__(self, result: Graph, log: Log, origins: Mapping[History, Origin]) -> None:
        self._log, self._origins = log, origins
        self._became: dict[History, list[Node]] = defaultdict(list)
        if log.edits:
            for node in result.nodes:
                for history in log.history(node).chain():
                    self._became[history].append(node)

    def add_retraced(self, evidence: Evidence) -> None:
        """Give retraced nodes the evidence that an edit in place would have left."""
        evidence.is_retraced = bool(self._log.earlier) and not evidence.kept
        if not self._log.earlier:
            return
        for history, nodes in self._became.items():
            calls = _needed([node for node in nodes if node.op in CALLS], history)
            if not calls:
                continue
            first, *rest = calls
            is_copy = first.target == history.target and all(map(_unpacks, rest))
            if origin := self._origins.get(history):
                if is_copy:
                    evidence.kept[first.name] = origin
                for node in calls:
                    evidence.stamped.setdefault(node.name, origin)
            if replaced := list(self._replaced(history, set())):
                evidence.replaced.setdefault((first if is_copy else calls[-1]).name, replaced)

    def _origin(self, history: History) -> Origin | None:
        return next(filter(None, map(self._origins.get, history.chain())), None)

    def _replaced(self, history: History, seen: set[History]) -> Iterator[Origin]:
        """The given nodes whose users a node took, directly or from another that had."""
        for old in history.replaced:
            if old not in seen:
                seen.add(old)
                if origin := self._origin(old):
                    yield origin
                for each in old.chain():
                    yield from self._replaced(each, seen)

    def _old_name(self, history: History) -> str | None:
        origin = self._origin(history) or next(self._replaced(history, set()), None)
        return origin[1] if origin else None

    def edits(self, given: Log, pass_name: str) -> tuple[Edit, ...]:
        """The edits to the given graph, to each retrace of it and to the result, in that order."""
        logs = self._log.with_earlier(given.with_earlier({}))
        logged = [each for log in logs for each in log.edits]
        for path in {code.co_filename for each in logged for code, _ in each.stack}:
            linecache.checkcache(path)  # The file may have been edited and loaded again.
        found = []
        for kind, history, bypassed, stack in logged:
            names: list[str | None] = [node.name for node in self._became.get(history, [])]
            # What was done to a node that the pass then erased explains nothing in the result.
            old = None if history.is_erased and kind != "erase" else self._old_name(history)
            line, gone = telling_line(stack, pass_name), list(map(self._old_name, bypassed))
            for new in names or [None]:
                found += [Edit(kind, line, new, old, each) for each in gone or [None]]
        return tuple(found)


def _unpacks(node: Node) -> bool:
    return node.target is operator.getitem


def _needed(calls: list[Node], source: History) -> list[Node]:
    """Without the unread nodes that a retrace adds, such as `detach` and spare `getitem`s."""
    unread: set[Node] = set()
    for node in reversed(calls):
        if unread.issuperset(node.users) and node.target != source.target:
            unread.add(node)
    return [node for node in calls if node not in unread] or calls

"""How far the patterns of `replace_pattern` and of Inductor got at a node, and where they fail.

It reads the local variables of torch's two matchers as they return.
"""

import inspect
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch.fx import Node
from torch.fx.passes.utils.matcher_utils import InternalMatch

from workbench.graph.program import CALLS, op_name
from workbench.investigate.inside.conditions import show
from workbench.lineage.changes import show_argument, show_call
from workbench.lineage.edits import PassLine
from workbench.recording.edits.pass_lines import line_at, pass_stack

_MATCHERS = {
    "matcher_utils.py": ("_match_nodes", "_match_literals", "_is_contained", "match"),
    "pattern_matcher.py": ("_match",),
}


def is_matcher(frame: FrameType) -> bool:
    code = frame.f_code
    return code.co_name in _MATCHERS.get(code.co_filename.rpartition("/")[2], ())


def nodes_of_match(value: Any) -> list[Node]:
    """The nodes of a match, as a filter or an extra check is given one."""
    if isinstance(value, InternalMatch):
        return list(value.nodes_map.values())
    return list(value.nodes) if type(value).__name__ == "Match" and hasattr(value, "ctx") else []


@dataclass
class Attempt:
    """One try of a pattern at one node."""

    line: PassLine
    pattern: str
    matched: list[Node] = field(default_factory=list)  # Whose operators fit the pattern.
    failed_at: Node | None = None
    failure: str = ""
    is_whole: bool = False  # All of it matched, and the matcher then turned it down.

    def cause(self) -> str:
        names = ", ".join(f"`{node.name}`" for node in self.matched)
        nearest = f"the nearest match of {self.pattern} has {names}, and fails"
        return f"{nearest if names else f'{self.pattern} does not match'}: {self.failure}"


class Attempts:
    """The failed tries of all patterns, gathered from the matchers' frames."""

    def __init__(self) -> None:
        self.failed: list[Attempt] = []
        self.matched: list[Attempt] = []  # A later test may still turn these down.
        self.patterns: list[tuple[PassLine, list[Node]]] = []  # Those of `replace_pattern`.
        self._open: list[FrameType] = []

    def entered(self, frame: FrameType) -> Any:
        frame.f_trace_lines, values = False, frame.f_locals
        if frame.f_code.co_name == "match":
            calls = [node for node in values["self"].pattern.nodes if node.op in CALLS]
            self.patterns.append((_home(frame)[0], calls))
            return None
        if not self._open:
            self._attempt = Attempt(*_home(frame))
        self._open.append(frame)
        pattern, node = values.get("pn", values["self"]), values.get("gn", values.get("node"))
        if isinstance(node, Node) and node not in self._attempt.matched:
            targets = [pattern.target] if isinstance(pattern, Node) else getattr(pattern, "fns", ())
            if node.op in CALLS and node.target in targets:
                self._attempt.matched.append(node)
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, result: Any) -> Any:
        if event == "return":
            self._open.pop()
            attempt = self._attempt
            if result:
                attempt.failure = ""  # What failed inside was allowed to.
            elif result is not None and not attempt.failure:
                attempt.failed_at, attempt.failure = self._failure(frame, result)
            if not self._open and (attempt.failure or attempt.matched):
                (self.failed if attempt.failure else self.matched).append(attempt)
        return self._on_event

    def _failure(self, frame: FrameType, result: Any) -> tuple[Node | None, str]:
        values, name = frame.f_locals, frame.f_code.co_name
        if name == "_match":
            return _inductor_failure(values, result)
        if name == "_is_contained":
            inside = [gn for pn, gn in values["nodes_map"].items() if pn.op in CALLS]
            self._attempt.matched, self._attempt.is_whole = inside, True
            return values["gn"], f"`{values['gn'].name}` is also read by {show(values['user'])}"
        pattern, node = values["pn"], values["gn"]
        if name == "_match_literals":
            reader = self._open[-1].f_locals["gn"]
            return reader, f"`{reader.name}` has {_show(node)} where it has {_show(pattern)}"
        if pattern in values["match"].nodes_map and "saved_match" not in values:
            return node, f"it needs {_show(values['match'].nodes_map[pattern])} for {show(node)}"
        if pattern.op == "placeholder" or node.target == pattern.target:
            if "saved_match" not in values:
                return node, f"{show(node)} would stand for two nodes of the pattern"
            return node, f"`{show_call(node)}` has other arguments than `{show_call(pattern)}`"
        return node, f"{show(node)} is not {op_name(pattern)}"

    def nearest(self, node: Node) -> Attempt | None:
        near = (a for a in self.failed if node in a.matched or node is a.failed_at)
        best = max(near, key=lambda a: (node in a.matched, len(a.matched)), default=None)
        return best if best and node in best.matched else self._untried(node) or best

    def _untried(self, node: Node) -> Attempt | None:
        """Matching starts from a pattern's last operator, and so never gets to this node."""
        for line, calls in self.patterns:
            for own in (call for call in calls if call.target == node.target):
                if wanted := next((user for user in own.users if user.op in CALLS), None):
                    readers = ", ".join(map(show, node.users)) or "nothing"
                    text = f"it goes on to {op_name(wanted)}, and the graph to {readers}"
                    if all(user.target != wanted.target for user in node.users):
                        return Attempt(line, "the pattern", [node], node, text)
                    text = f"no {op_name(calls[-1])}, in which it ends, leads back to them"
                    return Attempt(line, "the pattern", [node], node, text)
        for line, calls in self.patterns[:1]:
            names = ", ".join(dict.fromkeys(map(op_name, calls)))
            return Attempt(line, "the pattern", [], node, f"it has {names}, not {op_name(node)}")
        return None


def _show(argument: Any) -> str:
    return show(argument) if isinstance(argument, Node) else show_argument(argument)


def _home(frame: FrameType) -> tuple[PassLine, str]:
    """Where a pattern is written, or else applied, and words for it."""
    caller = frame.f_back
    while (
        caller and "entry" not in caller.f_locals and "pattern_matcher" in caller.f_code.co_filename
    ):
        caller = caller.f_back
    entry = caller.f_locals.get("entry") if caller else None
    check = getattr(entry, "extra_check", None)
    inside = inspect.getclosurevars(check).nonlocals if inspect.isfunction(check) else {}
    written = getattr(entry, "handler", None) or inside.get("search_fn")
    if code := getattr(inspect.unwrap(written) if written else None, "__code__", None):
        return line_at(code, code.co_firstlineno), f"`{code.co_name}`"
    return line_at(*(pass_stack(frame) or [(frame.f_code, frame.f_lineno)])[0]), "the pattern"


def _inductor_failure(values: dict[str, Any], failed: Any) -> tuple[Node | None, str]:
    pattern, node, reason = values["self"], values["node"], failed.format_string
    if reason.startswith("function_mismatch"):
        if isinstance(node, Node) and node.target in pattern.fns:
            text = f"`{show_call(node)}` has other arguments than {pattern!r:.120}"
        else:
            text = f"{_show(node)} is not {pattern.fns[0]!s}"
    elif reason.startswith("multiple_users"):
        readers = ", ".join(map(show, node.users))
        text = f"`{node.name}` is read by {readers}, and it allows {pattern.users}"
    elif reason.startswith("constant_args"):
        text = f"`{node.name}` has {_show(values['child_node'])} where it has {values['pattern']!r}"
    else:
        text = f"at {_show(node)}, {failed}"[:200]
    return node if isinstance(node, Node) else None, text

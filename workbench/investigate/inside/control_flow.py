"""What each test in a pass's source decides: which code it skips, and which flags it sets."""

import ast
import dis
import enum
import linecache
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from workbench.recording.tracebacks import syntax_tree

RESULT = "return"  # Stands for a function's result among the names of variables.
Test = ast.expr | ast.pattern

_EXITS = ast.Return, ast.Continue, ast.Break, ast.Raise
_LOOPS = ast.For, ast.While
_COMPREHENSIONS = ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp
_FX_FIELDS = {"target", "args", "kwargs", "op"}
_FX_EDITS = {
    *("replace_all_uses_with", "replace_input_with", "update_arg", "update_kwarg", "insert_arg"),
    *("erase_node", "create_node", "call_function", "call_operator", "node_copy"),
}
_REPORTS = {"print", "debug", "info", "warning", "warn", "error", "exception", "log", "write"}
_COLLECTS = {"append", "add", "extend", "insert", "update", "setdefault"}


class Work(enum.IntEnum):
    """The most that some statements may do."""

    NOTHING = 0  # They print or count.
    NOTES = 1  # They set variables or fill containers, which may lead to an edit.
    CALLS = 2  # They call a function whose source is elsewhere.
    EDITS = 3


class Effect(NamedTuple):
    """What comes of one outcome of a test."""

    skips: Work = Work.NOTHING
    exit: ast.stmt | None = None  # The `continue`, `break` or `return` that it leads to.
    explains: frozenset[tuple[str, bool]] = frozenset()  # Variables, each with its truth.


class SourceFile:
    """The syntax tree of one file or notebook cell."""

    def __init__(self, path: str) -> None:
        self._tree = syntax_tree("".join(linecache.getlines(path)))
        nodes = list(ast.walk(self._tree))
        self.is_readable = len(nodes) > 1
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self._functions = {n.name: n for n in nodes if isinstance(n, ast.FunctionDef)}
        self._found: dict[dis.Positions | None, ast.AST] = {}
        self._effects: dict[tuple[Test, bool], Effect] = {}
        # A `break` or `return` that shares a line with its `if` is seen through that test.
        self.exits = {
            node.lineno: node
            for node in nodes
            if isinstance(node, (ast.Break, ast.Return))
            and not linecache.getline(path, node.lineno)[: node.col_offset].strip()
        }

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The node and those that hold it, as far as its function."""
        yield node
        while not isinstance(node, ast.FunctionDef) and node in self._parents:
            node = self._parents[node]
            yield node

    def node_at(self, span: dis.Positions | None) -> ast.AST:
        """The innermost node that holds an instruction's piece of source."""
        if span not in self._found:
            is_known = span is not None and None not in span
            self._found[span] = (is_known and _innermost(self._tree, span)) or self._tree  # type: ignore[arg-type]
        return self._found[span]

    def test_at(self, span: dis.Positions | None) -> Test | None:
        """The pattern, or the operand of `and`, `or`, `not` or a statement, around some source."""
        for node in self.around(self.node_at(span)):
            parent = self._parents.get(node)
            if isinstance(node, ast.pattern) and isinstance(parent, ast.match_case):
                return node
            holders = ast.stmt, ast.match_case, ast.comprehension, ast.IfExp, ast.Lambda
            is_held = _is_logic(parent) or isinstance(parent, (*holders, *_COMPREHENSIONS))
            if isinstance(node, ast.expr) and is_held and not isinstance(parent, ast.Match):
                return node
        return None

    def inlined_call(self, span: dis.Positions | None) -> ast.Call | None:
        """Python 3.14 turns `all(...)` and `any(...)` into a loop, which it places at the name."""
        parent = self._parents.get(node := self.node_at(span))
        return parent if isinstance(parent, ast.Call) and parent.func is node else None

    def statement_of(self, node: ast.AST) -> ast.stmt | None:
        return next((each for each in self.around(node) if isinstance(each, ast.stmt)), None)

    def effect(self, test: Test, outcome: bool) -> Effect:
        if (test, outcome) not in self._effects:
            self._effects[test, outcome] = self._effect(test, outcome)
        return self._effects[test, outcome]

    def _effect(self, test: ast.AST, outcome: bool) -> Effect:
        parent = self._parents[test]
        if isinstance(parent, ast.BoolOp):
            if isinstance(parent.op, ast.And) == outcome and test is not parent.values[-1]:
                return Effect()  # The next operand decides.
            return self._effect(parent, outcome)
        if _is_logic(parent):
            return self._effect(parent, not outcome)
        if isinstance(parent, (ast.If, ast.While)):
            arms = parent.body, parent.orelse
            return self._choice(parent, arms[not outcome], arms[outcome])
        if isinstance(parent, ast.match_case):
            return self._case(parent, test, outcome)
        if isinstance(parent, ast.comprehension):
            return Effect(Work.NOTHING if outcome else Work.NOTES)
        if isinstance(parent, ast.IfExp) and test is not parent.test:
            return self._effect(parent, outcome)
        if isinstance(parent, ast.IfExp):
            other = parent.orelse if outcome else parent.body
            name = _assigned(self._parents[parent])
            truths = {True, False} - {_truth(other)} if name else ()
            is_edit = max(self._work([other]), self._own_work(self._parents[parent])) == Work.EDITS
            skips = Work.EDITS if is_edit else Work.NOTHING
            return Effect(skips, None, frozenset((name, t) for t in truths))
        if isinstance(parent, ast.Expr) and not outcome:  # As in `is_safe(node) and fuse(node)`.
            return Effect(self._work([parent]))
        name = _assigned(parent)
        return Effect(explains=frozenset([(name, outcome)] if name else ()))

    def _case(self, case: ast.match_case, test: ast.AST, outcome: bool) -> Effect:
        if outcome and case.guard and test is case.pattern:
            return Effect()
        match = self._parents[case]
        assert isinstance(match, ast.Match)
        later = [s for each in match.cases[match.cases.index(case) + 1 :] for s in each.body]
        if outcome:
            return self._choice(match, case.body, later)
        last = match.cases[-1]
        is_default = isinstance(last.pattern, ast.MatchAs) and not last.pattern.pattern
        return self._choice(match, last.body if is_default else [], case.body)

    def _choice(
        self, statement: ast.stmt, taken: Sequence[ast.stmt], skipped: Sequence[ast.stmt]
    ) -> Effect:
        exit_ = taken[-1] if taken and isinstance(taken[-1], _EXITS) else None
        if not (skipped and isinstance(skipped[-1], _EXITS)):
            skipped = [*skipped, *(self._cut_off(statement, exit_) if exit_ else ())]
        # A variable is false because it was set so, or because what might make it true is skipped.
        explains = {
            (name, truth)
            for name, value in _assignments(ast.walk(ast.Module(list(skipped), [])))
            for truth in {True, False} - {value}
        }
        explains |= {(name, value) for name, value in _assignments(taken) if value is not None}
        return Effect(self._work(skipped), exit_, frozenset(explains))

    def caught(self, statement: ast.stmt) -> Effect | None:
        """What an exception from this statement skips, if its function has a `try` around it."""
        skipped = [statement]
        for node in self.around(statement):
            parent = self._parents.get(node)
            skipped += self._following(node)
            if isinstance(parent, ast.Try) and node in parent.body and parent.handlers:
                return self._choice(parent, parent.handlers[0].body, [*skipped, *parent.orelse])
            suppresses = isinstance(parent, ast.With) and any(
                _called(item.context_expr) == "suppress" for item in parent.items
            )
            if suppresses:
                return self._choice(statement, [], skipped)
        return None

    def loop_variables_left(self, statement: ast.stmt) -> list[str]:
        """Those of the loops that end with a `break`, a `return`, or another's exception."""
        names = []
        for node in self.around(statement):
            if isinstance(node, ast.For):
                names += [n.id for n in ast.walk(node.target) if isinstance(n, ast.Name)]
            if isinstance(node, _LOOPS) and isinstance(statement, ast.Break):
                break
            is_handler = isinstance(node, ast.Try) and node.handlers
            if is_handler and not isinstance(statement, (ast.Break, ast.Return)):
                break
        return names

    def assigned_near(self, test: ast.AST, kind: type[ast.AST] = ast.AST) -> set[str]:
        """The variables that are set in the outermost loop around a test, or in its function."""
        holders = list(self.around(test))
        loops = [node for node in holders if isinstance(node, (*_LOOPS, *_COMPREHENSIONS))]
        return {
            name.id
            for node in ast.walk((loops or holders)[-1])
            if isinstance(node, kind)
            for name in ast.iter_child_nodes(node)
            if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)
        }

    def _following(self, node: ast.AST) -> list[ast.stmt]:
        for field in ("body", "orelse", "finalbody"):
            block = getattr(self._parents.get(node), field, None)
            if isinstance(block, list) and node in block and not isinstance(node, ast.FunctionDef):
                return block[block.index(node) + 1 :]
        return []

    def _cut_off(self, statement: ast.stmt, exit_: ast.stmt) -> Iterator[ast.stmt]:
        """What would have run after a statement, but for an exit inside it."""
        for node in self.around(statement):
            if isinstance(node, _LOOPS) and node is not statement:
                yield from () if isinstance(exit_, ast.Continue) else node.orelse
                if isinstance(exit_, (ast.Continue, ast.Break)):
                    return
            yield from self._following(node)

    def _work(self, code: Iterable[ast.AST], open_: tuple[str, ...] = ()) -> Work:
        """A helper counts for what it does, if this file has it."""
        most = Work.NOTHING
        for node in (inner for each in code for inner in ast.walk(each)):
            if (name := _called(node)) in self._functions and name not in open_:
                inside = self._work(self._functions[name].body, (*open_, name))
                most = max(most, inside)
            most = max(most, self._own_work(node))
        return most

    def _own_work(self, node: ast.AST) -> Work:
        if _called(node) in _FX_EDITS:
            return Work.EDITS
        if isinstance(node, (ast.Assign, ast.AnnAssign)):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            parts = [part for target in targets for part in getattr(target, "elts", [target])]
            is_edit = any(getattr(part, "attr", None) in _FX_FIELDS for part in parts)
            return Work.EDITS if is_edit else Work.NOTES
        if isinstance(node, (ast.Expr, ast.Return)) and (name := _called(node.value)):
            if name in _REPORTS or name in self._functions:
                return Work.NOTHING
            return Work.NOTES if name in _COLLECTS else Work.CALLS
        is_count = isinstance(getattr(node, "value", None), ast.Constant)
        is_note = isinstance(node, ast.Yield) or (isinstance(node, ast.AugAssign) and not is_count)
        return Work.NOTES if is_note else Work.NOTHING


def _innermost(node: ast.AST, span: dis.Positions) -> ast.AST | None:
    """Some nodes, such as a `case`, have no place of their own."""
    has_place = isinstance(node, (ast.expr, ast.stmt, ast.pattern))
    if isinstance(node, (ast.expr, ast.stmt, ast.pattern)):
        is_decorated = bool(getattr(node, "decorator_list", None))
        starts = is_decorated or (node.lineno, node.col_offset) <= (span.lineno, span.col_offset)
        ends = (span.end_lineno, span.end_col_offset) <= (node.end_lineno, node.end_col_offset)
        if not (starts and ends):
            return None
    inner = (_innermost(child, span) for child in ast.iter_child_nodes(node))
    return next(filter(None, inner), node if has_place else None)


def _is_logic(node: ast.AST | None) -> bool:
    return isinstance(node, ast.BoolOp) or isinstance(getattr(node, "op", None), ast.Not)


def _called(node: ast.AST | None) -> str:
    """The last name of the function, if this is a call."""
    function = getattr(node, "func", None)
    return getattr(function, "id", getattr(function, "attr", ""))


def _assigned(node: ast.AST) -> str:
    """The one variable that a statement sets, if any."""
    if isinstance(node, (ast.Return, ast.Lambda, ast.GeneratorExp)):
        return RESULT
    if isinstance(node, ast.Assign):
        return getattr(node.targets[0], "id", "")
    return getattr(node.target, "id", "") if isinstance(node, ast.AnnAssign) else ""


def _truth(value: ast.AST | None) -> bool | None:
    """None where only running would tell."""
    if value is None or isinstance(value, ast.Constant):
        return bool(value and value.value)
    return None


def _assignments(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, bool | None]]:
    for node in nodes:
        if isinstance(node, (ast.Assign, ast.AnnAssign, ast.Return)) and (name := _assigned(node)):
            yield name, _truth(node.value)

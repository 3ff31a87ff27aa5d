"""The tests that a running pass makes of one node, and which of them turned it down."""

import ast
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from workbench.errors import summarize
from workbench.investigate.inside.branches import BranchTracer, Instruction, Span, instructions_of
from workbench.investigate.inside.conditions import operands, show_operands
from workbench.investigate.inside.control_flow import RESULT, Effect, SourceFile, Test, Work
from workbench.investigate.inside.near_matches import Attempts, is_matcher, nodes_of_match
from workbench.lineage.edits import PassLine
from workbench.recording.edits.pass_lines import line_at, pass_frames, pass_stack
from workbench.recording.tracebacks import loop_variables

_POSITIVE = ast.Eq, ast.Is, ast.In
_PLAIN = bool, type(None), int, str, list, tuple, dict, set  # Their truth runs no user code.


@dataclass(frozen=True, eq=False)
class Decision:
    """One outcome of a condition or a `case`, or an exception that the pass caught."""

    anchor: Node | None  # The node that the pass's loop was at.
    code: CodeType
    caller: ast.AST | None  # The call that this function was answering.
    line: PassLine
    test: ast.AST
    outcome: bool
    effect: Effect
    text: str
    values: dict[str, str] = field(default_factory=dict)
    sees_node: bool = False
    of_operator: bool = False  # It asks which operator the anchor is.
    is_setting: bool = False  # It comes out alike for every node, as `if verbose:` does.
    is_reason: bool = True  # False for a value that was only passed on, such as an empty list.
    source: tuple[ast.expr, bool] | None = None  # The variable or call tested, and its truth.

    @property
    def accepts_operator(self) -> bool:
        signs = getattr(self.test, "ops", [ast.Eq()])
        is_of_kind = any(source.endswith(".op") for source in self.values)
        return (
            self.of_operator and not is_of_kind and isinstance(signs[0], _POSITIVE) == self.outcome
        )

    @property
    def rank(self) -> tuple[bool, Work]:
        """How surely it kept the pass from an edit."""
        is_guard = self.effect.exit is not None or self.effect.skips == Work.EDITS
        return is_guard or not self.is_setting, self.effect.skips


class Stop(NamedTuple):
    """The early end of a loop over nodes."""

    cause: str
    line: PassLine


class DecisionTracer(BranchTracer):
    """The collector of the decisions that concern one node."""

    def __init__(self, homes: Sequence[str], node: Node) -> None:
        super().__init__(homes)
        self._identity = node.name, node.op, str(node.target)
        self._file = functools.cache(SourceFile)
        self.decisions: list[Decision] = []
        self.searches: list[tuple[PassLine, Any]] = []  # Calls of `find_nodes`, with the target.
        self.attempts = Attempts()
        self.stop: Stop | None = None  # The first, if it came before the node's turn.
        self.switch: Decision | None = None  # The first test outside any loop that skipped work.
        self.has_unread_tests = False  # The node met a test whose source is not at hand.
        self._has_had_turn = False

    def is_node(self, value: Any) -> bool:
        return (
            isinstance(value, Node) and (value.name, value.op, str(value.target)) == self._identity
        )

    def entered_other(self, frame: FrameType) -> Any:
        if frame.f_code is Graph.find_nodes.__code__ and frame.f_locals["target"] is not None:
            stack = pass_stack(frame)
            self.searches += [(line_at(*each), frame.f_locals["target"]) for each in stack[-1:]]
        return self.attempts.entered(frame) if is_matcher(frame) else None

    def reached(self, frame: FrameType) -> None:
        if statement := self._file(frame.f_code.co_filename).exits.get(frame.f_lineno):
            self._leaves(frame, statement)

    def branched(self, frame: FrameType, jump: Instruction, tested: Span, has_jumped: bool) -> None:
        file = self._file(frame.f_code.co_filename)
        self.has_unread_tests |= not file.is_readable and self._is_near(frame, None)
        test = file.test_at(tested)
        if test is None or isinstance(test, ast.pattern):
            tested, test = jump.span, file.test_at(jump.span)
        outcome = has_jumped == ("TRUE" in jump.opname or "IF_NONE" in jump.opname)
        if "NONE" in jump.opname:  # So far, `outcome` is whether the value is None.
            is_sought = isinstance(file.node_at(tested), ast.MatchSingleton)
            outcome = outcome == (is_sought or isinstance(getattr(test, "ops", [0])[0], ast.Is))
        if test is not None and not file.inlined_call(jump.span):
            self._note(frame, test, outcome)

    def stored(self, frame: FrameType, name: str, tested: Span) -> None:
        self._note_value(frame, name, tested, frame.f_locals.get(name))

    def returned(self, frame: FrameType, tested: Span, value: Any) -> None:
        self._note_value(frame, RESULT, tested, value)

    def raised(self, frame: FrameType, at: Instruction, error: BaseException) -> None:
        file = self._file(frame.f_code.co_filename)
        place = file.node_at(at.span)
        statement = file.statement_of(place)
        is_end = isinstance(error, (StopIteration, GeneratorExit)) and "CALL" not in at.opname
        if statement is None or is_end:
            return
        source = ast.unparse(place).partition("\n")[0]
        text = f"`{source}` raised {summarize(error, 160)}"
        self._leaves(frame, statement, text)
        anchor = _anchor(frame, statement.lineno)
        if (effect := file.caught(statement)) and self._is_near(frame, anchor):
            line = line_at(frame.f_code, statement.lineno)
            where = anchor, frame.f_code, self._caller(frame), line
            self.decisions.append(Decision(*where, place, False, effect, text))

    def _note_value(self, frame: FrameType, name: str, tested: Span, value: Any) -> None:
        """The last operand of `ok = a and b` is not tested where it stands."""
        file = self._file(frame.f_code.co_filename)
        test, truth = file.test_at(tested), type(value) not in _PLAIN or bool(value)
        is_computed = isinstance(test, ast.expr) and not isinstance(test, ast.Constant)
        if test and is_computed and file.effect(test, truth).explains == {(name, truth)}:
            self._note(frame, test, truth, is_reason=isinstance(value, bool))

    def _note(self, frame: FrameType, test: Test, outcome: bool, is_reason: bool = True) -> None:
        file, anchor = self._file(frame.f_code.co_filename), _anchor(frame, test.lineno)
        effect = file.effect(test, outcome)
        self._has_had_turn |= self.is_node(anchor)
        is_switch = anchor is None and effect.skips >= Work.CALLS and not self.switch
        is_near = self._is_near(frame, anchor)
        if is_near or is_switch:
            decision = replace(self._decision(frame, anchor, test, outcome), is_reason=is_reason)
            if is_near:
                self.decisions.append(decision)
            if is_switch and decision.is_setting:
                self.switch = decision
        if isinstance(effect.exit, (ast.Break, ast.Return)):
            self._leaves(frame, effect.exit, _text(test, outcome, file))

    def _decision(
        self, frame: FrameType, anchor: Node | None, test: Test, outcome: bool
    ) -> Decision:
        file, variables = self._file(frame.f_code.co_filename), frame.f_locals
        subject = _subject(test, file)
        values = self._operands(subject, frame)
        names = {node.id for node in ast.walk(subject) if isinstance(node, ast.Name)}
        matched = [node for value in variables.values() for node in nodes_of_match(value)]
        seen = [*matched, *values.values(), *map(variables.get, names)]
        effect, source = file.effect(test, outcome), _source(test, outcome)
        if matched and (RESULT, False) in effect.explains:  # A matcher acts on its filter's answer.
            effect = effect._replace(skips=max(effect.skips, Work.CALLS))
        if source and getattr(source[0], "id", None) in file.assigned_near(test, ast.AugAssign):
            source = None  # Nothing tells which part of `ok &= a` made it false.
        return Decision(
            *(anchor, frame.f_code, self._caller(frame), line_at(frame.f_code, test.lineno)),
            *(test, outcome, effect, _text(test, outcome, file)),
            values=show_operands(values),
            sees_node=any(map(self.is_node, seen)),
            of_operator=any(_is_operator_of(anchor, *each, frame) for each in values.items()),
            is_setting=names.isdisjoint(file.assigned_near(test))
            and not any(isinstance(value, Node) for value in seen),
            source=source,
        )

    def _operands(self, condition: ast.expr, frame: FrameType) -> dict[str, Any]:
        return operands(condition, frame)

    def _is_near(self, frame: FrameType, anchor: Node | None) -> bool:
        near = [anchor, *anchor.all_input_nodes, *anchor.users] if anchor else []
        variables = list(frame.f_locals.values())
        matched = [node for value in variables for node in nodes_of_match(value)]
        return any(map(self.is_node, (*near, *matched, *variables)))

    def _caller(self, frame: FrameType) -> ast.AST | None:
        for outer in pass_frames(frame)[1:]:
            code = outer.f_code
            if self.follows(code.co_filename):
                file, span = self._file(code.co_filename), _instruction_at(code, outer.f_lasti).span
                return file.inlined_call(span) or file.node_at(span)
        return None

    def _leaves(self, frame: FrameType, statement: ast.stmt, why: str = "") -> None:
        names = self._file(frame.f_code.co_filename).loop_variables_left(statement)
        if self.stop or self._has_had_turn or not names:
            return
        anchor = _anchor(frame, statement.lineno)
        is_left = any(frame.f_locals.get(name) is anchor for name in names)
        if anchor and is_left and not self.is_node(anchor):
            cause = f"the pass left its loop at `{anchor.name}`, before it came to this node"
            cause += f"\nthere, {why}" if why else ""
            self.stop = Stop(cause, line_at(frame.f_code, statement.lineno))


def _instruction_at(code: CodeType, offset: int) -> Instruction:
    """A frame that is making a call may stand in the caches behind its instruction."""
    instructions = instructions_of(code, code.co_filename)
    return next(instructions[at] for at in range(offset, -1, -2) if at in instructions)


def _subject(test: Test, file: SourceFile) -> ast.expr:
    match = file.statement_of(test)
    return match.subject if isinstance(test, ast.pattern) else test  # type: ignore[union-attr]


def _text(test: Test, outcome: bool, file: SourceFile) -> str:
    if isinstance(test, ast.pattern):
        verb = "matches" if outcome else "does not match"
        return f"`{ast.unparse(_subject(test, file))}` {verb} `{ast.unparse(test)}`"
    return f"`{ast.unparse(test)}` is {str(outcome).lower()}"


def _source(test: ast.AST, outcome: bool) -> tuple[ast.expr, bool] | None:
    if isinstance(test, ast.NamedExpr):
        return _source(test.value, outcome)
    if isinstance(test, ast.Compare) and ast.unparse(test.comparators[0]) == "None":
        is_none = outcome == isinstance(test.ops[0], _POSITIVE)
        return _source(test.left, False) if is_none else None
    if isinstance(test, ast.Call) and getattr(test.func, "id", "") == ("all" if outcome else "any"):
        return None  # Every item had a part in that.
    return (test, outcome) if isinstance(test, (ast.Name, ast.Call)) else None


def _is_operator_of(node: Node | None, source: str, value: Any, frame: FrameType) -> bool:
    if node is None:
        return False
    owner, _, attribute = source.rpartition(".")
    if attribute in ("op", "target") and owner:
        return frame.f_locals.get(owner) is node
    return value is node.target and source in frame.f_locals  # As `call_operator` is given it.


def _anchor(frame: FrameType, line: int) -> Node | None:
    """The node that the outermost loop over nodes is at. An `Interpreter` has such a loop."""
    anchor = None
    for outer in pass_frames(frame):
        names = loop_variables(outer.f_code.co_filename, line if outer is frame else outer.f_lineno)
        anchor = next((n for n in map(outer.f_locals.get, names) if isinstance(n, Node)), anchor)
    return anchor


def decisive(visit: Sequence[Decision]) -> Decision | None:
    """Of one round of a loop, the last test among those that skipped the most."""
    skipping = [test for test in visit if test.effect.skips]
    if any(test.accepts_operator for test in visit):  # Then other operators' cases do not count.
        own = [
            t for t in skipping if not (r := reason_for(t, visit)).of_operator or r.accepts_operator
        ]
        skipping = own or skipping

    def progress(test: Decision) -> int:
        """Of the cases of a `match`, the one that fitted furthest is meant."""
        is_pattern = isinstance(test.test, ast.pattern)
        return sum(other.test is test.test for other in visit) if is_pattern else len(visit)

    return max(reversed(skipping), key=lambda test: (test.rank, progress(test)), default=None)


def reason_for(test: Decision, visit: Sequence[Decision]) -> Decision:
    """The test behind a flag or a helper's answer, followed as far back as it goes."""
    reason = test
    while test.source:
        (source, truth), earlier = test.source, reversed(visit[: visit.index(test)])
        if isinstance(source, ast.Name):
            setters = (t for t in earlier if t.code is test.code)
            found = next((t for t in setters if (source.id, truth) in t.effect.explains), None)
        else:
            answers = (t for t in earlier if t.caller is source)
            found = next((t for t in answers if (RESULT, truth) in t.effect.explains), None)
        if found is None:
            break
        test, reason = found, found if found.is_reason else reason
    return reason

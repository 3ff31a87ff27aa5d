"""Why a pass left a node alone: it is called again, and each of its tests is noted."""

import ast
import contextlib
import io
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from torch.fx import Graph, Node

from workbench.errors import WorkbenchError, short_path
from workbench.execution.scenario import Scenario
from workbench.graph.program import CALLS, op_name
from workbench.investigate.inside.branches import BranchTracer, Jump
from workbench.investigate.inside.conditions import condition_at, operands, show, show_operands
from workbench.investigate.inside.near_matches import Attempts, is_matcher, nodes_of_match
from workbench.lineage.changes import Changes
from workbench.lineage.edits import PassLine
from workbench.recording.edits.pass_lines import files_of, line_at, pass_stack
from workbench.recording.passes.apply import PassCaller
from workbench.recording.passes.binding import holds_program
from workbench.recording.passes.conventions import Pass, expand
from workbench.recording.step import FailedStep, Step, StepSource
from workbench.recording.tracebacks import loop_variables

_POSITIVE = (ast.Eq, ast.Is, ast.In)


@dataclass(frozen=True)
class WhyNot:
    """The reason why a pass left a node alone."""

    stage: str
    node: str
    cause: str
    source: str | None = None  # `path:line` of the test that turned the node down.
    source_code: str = ""
    values: dict[str, str] = field(default_factory=dict)  # What the test saw, by expression.

    def __str__(self) -> str:
        lines = [f"`{self.stage}` and `{self.node}`:", *self.cause.splitlines()]
        lines += [f"at {short_path(self.source)}"] if self.source else []
        return "\n  ".join(lines + [f"  {self.source_code}"] * bool(self.source_code))

    __repr__ = __str__


@dataclass(frozen=True)
class _Test:
    """One decided condition of the pass."""

    anchor: Node | None  # The node that the pass's loop was at.
    depth: int
    line: PassLine
    condition: ast.expr | None
    outcome: bool
    values: dict[str, str]
    sees_node: bool
    of_operator: bool  # Whether it asks which operator the anchor is.

    @property
    def accepts_operator(self) -> bool:
        signs = getattr(self.condition, "ops", [ast.Eq()])
        is_of_kind = any(source.endswith(".op") for source in self.values)
        return (
            self.of_operator and not is_of_kind and isinstance(signs[0], _POSITIVE) == self.outcome
        )


class _Tracer(BranchTracer):
    """The collector of the tests that concern one node."""

    def __init__(self, homes: Sequence[str], node: Node) -> None:
        super().__init__(homes)
        self._identity = node.name, node.op, str(node.target)
        self.tests: list[_Test] = []
        self.searches: list[tuple[PassLine, Any]] = []  # Calls of `find_nodes`, with the target.
        self.attempts = Attempts()

    def is_node(self, value: Any) -> bool:
        name, op, target = self._identity
        return isinstance(value, Node) and (value.name, value.op) == (name, op) and (
            str(value.target) == target
        )  # fmt: skip

    def entered_other(self, frame: FrameType) -> Any:
        if frame.f_code is Graph.find_nodes.__code__ and frame.f_locals["target"] is not None:
            stack = pass_stack(frame)
            self.searches += [(line_at(*each), frame.f_locals["target"]) for each in stack[-1:]]
        return self.attempts.entered(frame) if is_matcher(frame) else None

    def branched(self, frame: FrameType, jump: Jump, offset: int, has_jumped: bool) -> None:
        jumps_if_true = "TRUE" in jump.opname or "IF_NONE" in jump.opname
        self._note(frame, jump, has_jumped == jumps_if_true)

    def returned(self, frame: FrameType, jump: Jump, value: Any) -> None:
        if isinstance(value, bool):
            self._note(frame, jump, value)

    def _note(self, frame: FrameType, jump: Jump, outcome: bool) -> None:
        if jump.tested is None or jump.tested.lineno is None:
            return
        anchor, depth = _anchor(frame, jump.tested.lineno)
        near = [anchor, *anchor.all_input_nodes, *anchor.users] if anchor else []
        matched = [node for value in frame.f_locals.values() for node in nodes_of_match(value)]
        if not any(map(self.is_node, (*near, *matched, *frame.f_locals.values()))):
            return
        condition = condition_at(frame.f_code.co_filename, jump.tested)
        if "NONE" in jump.opname and isinstance(condition, ast.Compare):
            outcome = outcome == isinstance(condition.ops[0], ast.Is)
        values = operands(condition, frame) if condition else {}
        names = {n.id for n in ast.walk(condition or ast.Pass()) if isinstance(n, ast.Name)}
        seen = (*matched, *values.values(), *map(frame.f_locals.get, names))
        of_operator = anchor is not None and any(
            _is_operator_of(anchor, source, value, frame) for source, value in values.items()
        )
        line = line_at(frame.f_code, condition.lineno if condition else jump.tested.lineno)
        shown, sees_node = show_operands(values), any(map(self.is_node, seen))
        self.tests.append(
            _Test(anchor, depth, line, condition, outcome, shown, sees_node, of_operator)
        )


def _is_operator_of(node: Node, source: str, value: Any, frame: FrameType) -> bool:
    owner, _, attribute = source.rpartition(".")
    if attribute in ("op", "target") and owner:
        return frame.f_locals.get(owner) is node
    return value is node.target and source in frame.f_locals  # As `call_operator` is given it.


def _anchor(frame: FrameType, line: int) -> tuple[Node | None, int]:
    """The node that the outermost loop over nodes is at, and the depth of calls."""
    anchor, depth, outer = None, 0, frame
    while outer.f_code is not Pass.__call__.__code__ and outer.f_back:
        code = outer.f_code
        names = loop_variables(code.co_filename, line if outer is frame else outer.f_lineno)
        nodes = (n for n in map(outer.f_locals.get, names) if isinstance(n, Node))
        anchor, depth, outer = next(nodes, anchor), depth + 1, outer.f_back
    return anchor, depth


def why_not(
    name: str, changes: Changes, steps: Sequence[Step], source: StepSource, scenario: Scenario
) -> WhyNot:
    """`steps` end with the one that `source` made, and `name` is a node of its graph."""
    stage, (body, local) = steps[-1].name, _body_of(changes, name)
    if (change := body.of(local)) and change.is_edit:
        made = body.made_at(change)
        verb = "made" if change.change == "added" else "changed"
        return _answer(
            stage, name, f"the pass did not leave it alone: it {verb} it", made and made[1]
        )
    node = body.before.program.nodes[body.lineage.same[local]]
    tracer = _Tracer(files_of(source.code), node)
    pass_ = _callable(source)
    with contextlib.redirect_stdout(io.StringIO()), tracer.tracing():
        again = PassCaller(scenario).call(stage, steps[:-1], pass_)
    if (type(again), again.changed) != (type(steps[-1]), steps[-1].changed):
        error = again.error if isinstance(again, FailedStep) else None
        raise WorkbenchError(
            f"`{stage}` does something else when it is called again"
            + (f": it {error.raised.outcome}" if error else ""),
            "a pass that keeps state, or needs its compiler around it, cannot be asked",
        )
    return _explained(stage, name, node, tracer)


def _callable(source: StepSource) -> Pass:
    if isinstance(source, Pass) and not source.policy.is_builtin:
        return source
    # A watched pass that holds a program would edit the user's own.
    if callable(source.code) and not source.policy.is_repeatable and not holds_program(source.code):
        [pass_] = expand(source.code)
        if isinstance(pass_, Pass):
            return replace(pass_, name=source.name)
    raise WorkbenchError(
        f"`{source.name}` is not a pass that can be called again here",
        "apply the pass to the stage before with wb.debug, and ask that lowering",
    )


def _body_of(changes: Changes, name: str) -> tuple[Changes, str]:
    for path, body in changes.bodies.items():
        if name.startswith(f"{path}."):
            return _body_of(body, name.removeprefix(f"{path}."))
    return changes, name


def _explained(stage: str, name: str, node: Node, tracer: _Tracer) -> WhyNot:
    """The most telling first: a test of more than its operator, a pattern, a neighbour's test."""
    visits = [list(tests) for _, tests in itertools.groupby(tracer.tests, lambda test: test.anchor)]
    decided = [(test, len(visit)) for visit in visits if (test := _decisive(visit))]
    decided.sort(key=lambda pair: -pair[1])
    own = [test for test, _ in decided if tracer.is_node(test.anchor)]
    others = [test for test, _ in decided if test.sees_node and not tracer.is_node(test.anchor)]
    attempts = tracer.attempts
    seen = (n for a in (*attempts.matched, *attempts.failed) for n in (*a.matched, a.failed_at))
    live = next(filter(tracer.is_node, seen), None) or node
    leaks = any(live in a.matched and a.is_whole for a in attempts.failed)
    has_matched = not leaks and any(live in attempt.matched for attempt in attempts.matched)
    nearest = attempts.nearest(live)
    if nearest and not has_matched:
        return _answer(stage, name, nearest.cause(), nearest.line)
    for test in (*(t for t in own if not t.of_operator), *others, *own):
        return _from_test(stage, name, test)
    if has_matched:
        line = next(a.line for a in attempts.matched if live in a.matched)
        cause = "the pattern matches; an overlap, a write in between or a second look rules it out"
        return _answer(stage, name, cause, line)
    what = op_name(node) if node.op in CALLS else f"a {node.op}"
    if tracer.searches and all(target != node.target for _, target in tracer.searches):
        wanted = ", ".join(dict.fromkeys(show(target) for _, target in tracer.searches))
        cause = f"the pass asks the graph for {wanted}, and this node is {what}"
        return _answer(stage, name, cause, tracer.searches[0][0])
    return WhyNot(stage, name, f"the pass made no test of this node, which is {what}")


def _decisive(visit: list[_Test]) -> _Test | None:
    """The last test, unless that only tries other operators. Of a helper's answer, its reason."""
    is_accepted = any(test.accepts_operator for test in visit)
    while is_accepted and visit and visit[-1].of_operator and not visit[-1].accepts_operator:
        visit = visit[:-1]
    position = len(visit) - 1
    while position > 0 and visit[position - 1].depth > visit[position].depth:
        condition = visit[position].condition
        if not isinstance(condition, (ast.Call, ast.Name)) and "None" not in _text(condition):
            break
        position -= 1
    return visit[position] if visit else None


def _text(condition: ast.expr | None) -> str:
    return ast.unparse(condition) if condition else "the test"


def _from_test(stage: str, name: str, test: _Test) -> WhyNot:
    at = f"at `{test.anchor.name}`, " if test.anchor and test.anchor.name != name else ""
    lines = [f"{at}`{_text(test.condition)}` is {str(test.outcome).lower()}"]
    lines += [f"{source} is {value}" for source, value in test.values.items()]
    return replace(_answer(stage, name, "\n".join(lines), test.line), values=test.values)


def _answer(stage: str, name: str, cause: str, line: PassLine | None) -> WhyNot:
    return WhyNot(stage, name, cause, *((line.source, line.code) if line else (None, "")))

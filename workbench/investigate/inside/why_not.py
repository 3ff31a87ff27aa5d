"""Why a pass left a node alone: it is called again, and each of its tests is noted."""

import contextlib
import io
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch.fx import Node

from workbench.errors import WorkbenchError, short_path
from workbench.execution.scenario import Scenario
from workbench.graph.program import CALLS, op_name
from workbench.investigate.inside.conditions import show
from workbench.investigate.inside.decisions import Decision, DecisionTracer, decisive, reason_for
from workbench.lineage.changes import Changes
from workbench.lineage.edits import PassLine
from workbench.recording.edits.pass_lines import files_of
from workbench.recording.passes.apply import PassCaller
from workbench.recording.passes.binding import holds_program
from workbench.recording.passes.conventions import Pass, expand
from workbench.recording.step import FailedStep, Step, StepSource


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
        lines += [f"  {self.source_code}"] if self.source_code else []
        return "\n  ".join(lines)

    __repr__ = __str__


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
    tracer = DecisionTracer(files_of(source.code), node)
    pass_ = _callable(source)
    with contextlib.redirect_stdout(io.StringIO()), tracer.tracing():
        again = PassCaller(scenario).call(stage, steps[:-1], pass_)
    if _failure_of(again) != _failure_of(steps[-1]) or not again.program.same_computation(
        steps[-1].program
    ):
        error = again.error if isinstance(again, FailedStep) else None
        raise WorkbenchError(
            f"`{stage}` does something else when it is called again"
            + (f": it {error.raised.outcome}" if error else ""),
            "a pass that keeps state, or needs its compiler around it, cannot be asked",
        )
    return _explained(stage, name, node, tracer)


def _failure_of(step: Step) -> tuple[bool, str | None]:
    """Whether a pass gave no graph, and the node at which it raised."""
    error = step.error if isinstance(step, FailedStep) else None
    return isinstance(step, FailedStep), error.node if error else None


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


def _explained(stage: str, name: str, node: Node, tracer: DecisionTracer) -> WhyNot:
    """The most telling first: a test of more than its operator, a pattern, a neighbour's test."""
    visits = [list(each) for _, each in itertools.groupby(tracer.decisions, lambda d: d.anchor)]
    decided = [(test, reason_for(test, v), len(v)) for v in visits if (test := decisive(v))]
    decided.sort(key=lambda found: (found[0].rank, found[2]), reverse=True)
    own = [reason for test, reason, _ in decided if tracer.is_node(test.anchor)]
    others = [
        reason
        for test, reason, _ in decided
        if (test.sees_node or reason.sees_node) and not tracer.is_node(test.anchor)
    ]
    is_sought = not tracer.searches or any(target == node.target for _, target in tracer.searches)
    stop = tracer.stop if is_sought and not own else None
    attempts = tracer.attempts
    seen = (n for a in (*attempts.matched, *attempts.failed) for n in (*a.matched, a.failed_at))
    live = next(filter(tracer.is_node, seen), None) or node
    leaks = any(live in a.matched and a.is_whole for a in attempts.failed)
    has_matched = not leaks and any(live in attempt.matched for attempt in attempts.matched)
    nearest = attempts.nearest(live)
    if nearest and not has_matched:
        return _answer(stage, name, nearest.cause(), nearest.line)
    if stop and not has_matched:
        return _answer(stage, name, stop.cause, stop.line)
    if tests := [*(t for t in own if not t.of_operator), *others, *own]:
        return _from_test(stage, name, tests[0])
    if has_matched:
        line = next(a.line for a in attempts.matched if live in a.matched)
        cause = "the pattern matches; an overlap, a write in between or a second look rules it out"
        return _answer(stage, name, cause, line)
    what = op_name(node) if node.op in CALLS else f"a {node.op}"
    if not is_sought:
        wanted = ", ".join(dict.fromkeys(show(target) for _, target in tracer.searches))
        cause = f"the pass asks the graph for {wanted}, and this node is {what}"
        return _answer(stage, name, cause, tracer.searches[0][0])
    if tracer.has_unread_tests:
        raise WorkbenchError(
            f"the source of `{stage}` cannot be read", "define the pass in a file or a notebook"
        )
    if any(tracer.is_node(test.anchor) and test.of_operator for test in tracer.decisions):
        return WhyNot(stage, name, "no test turned this node down, and the pass left it as it was")
    if tracer.switch:
        return _from_test(stage, name, tracer.switch)
    return WhyNot(stage, name, f"the pass made no test of this node, which is {what}")


def _from_test(stage: str, name: str, test: Decision) -> WhyNot:
    is_elsewhere = test.anchor and test.anchor.name != name.rpartition(".")[2]
    lines = [f"at `{test.anchor.name}`, {test.text}" if test.anchor and is_elsewhere else test.text]
    lines += [f"{source} is {value}" for source, value in test.values.items()]
    return replace(_answer(stage, name, "\n".join(lines), test.line), values=test.values)


def _answer(stage: str, name: str, cause: str, line: PassLine | None) -> WhyNot:
    return WhyNot(stage, name, cause, *((line.source, line.code) if line else (None, "")))

"""The test by which a partitioner's predicate turns a node down, read from its one real call."""

import ast
from itertools import takewhile
from types import FrameType
from typing import Any

from torch.fx import Node

from workbench.errors import short_path
from workbench.investigate.inside.control_flow import RESULT
from workbench.investigate.inside.decisions import Decision, DecisionTracer, reason_for
from workbench.recording.lookup import is_plain_value, looked_up


class RejectionTracer(DecisionTracer):
    """The tracer of one call. It may run in a watch, so it only looks values up."""

    def __init__(self, home: str, node: Node, files: Any) -> None:
        """`files` gives a path's `SourceFile`, from a cache that all calls share."""
        super().__init__([home], node)
        self._file = files

    def _operands(self, condition: ast.expr, frame: FrameType) -> dict[str, Any]:
        sides = (
            [condition.left, *condition.comparators] if isinstance(condition, ast.Compare) else []
        )
        scope = {**frame.f_globals, **frame.f_locals}
        named = (side for side in sides if not isinstance(side, ast.Constant))
        found = {ast.unparse(side): looked_up(side, scope) for side in named}
        return {source: value for source, value in found.items() if is_plain_value(value)}

    def _is_near(self, frame: FrameType, anchor: Node | None) -> bool:
        return True

    def reason(self) -> str | None:
        """Why the predicate gave false. None if no test of readable code says."""
        answers = (t for t in reversed(self.decisions) if (RESULT, False) in t.effect.explains)
        if (answer := next(answers, next(reversed(self.decisions), None))) is None:
            return None
        test = reason_for(answer, self.decisions)
        statement_of = self._file(test.code.co_filename).statement_of

        def shares_blame(other: Decision) -> bool:
            """As the first half of an `or` that is false does."""
            is_alike = other.code is test.code and other.outcome == test.outcome
            return is_alike and statement_of(other.test) is statement_of(test.test)

        earlier = reversed(self.decisions[: self.decisions.index(test)])
        tests = {each.text: each for each in (*reversed([*takewhile(shares_blame, earlier)]), test)}
        seen = (f"{name} is {value}" for t in tests.values() for name, value in t.values.items())
        return f"{', and '.join([*tests, *seen])}, at {short_path(test.line.source)}"

"""Dynamo's words for a guard that failed, with the value that it had and the one that it has."""

import ast
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from workbench.recording.lookup import UNKNOWN, is_plain_value, looked_up

_OF_A_TENSOR = re.compile(r"[Ee]xpected (?:type of '.*' to be )?(.+?),? (?:actual|but found) (.+)")
_OF_A_FLAG = re.compile(r"expected requires_grad=(\d)")
_TYPE = re.compile(r", type=<class '(.*)'>$")


class FailedGuard(NamedTuple):
    """One failure. A value that Dynamo's record does not tell is None."""

    compile_id: str  # Of the graph that has the guard.
    guard: str
    old: str | None = None
    new: str | None = None


def failed_guard(reason: str, scope: Mapping[str, Any]) -> FailedGuard:
    """Parse Dynamo's text, running no user code. `scope` has the locals, and the globals as `G`."""
    compile_id, _, text = reason.partition("\n")[0].partition(": ")
    guard = re.split(r"\s+# ", text)[0].strip()
    if found := _OF_A_TENSOR.search(guard):
        return FailedGuard(compile_id, guard, found[1], found[2])
    if found := _OF_A_FLAG.search(guard):
        return FailedGuard(compile_id, guard, str(found[1] == "1"), str(found[1] != "1"))
    if guard.split() == ["GLOBAL_STATE", "changed:", "grad_mode"]:
        now = torch.is_grad_enabled()
        return FailedGuard(compile_id, guard, str(not now), str(now))
    try:
        test = ast.parse(_TYPE.sub("", guard), mode="eval").body
    except SyntaxError:
        return FailedGuard(compile_id, guard)
    if isinstance(test, ast.Call) and test.args and (kind := _TYPE.search(guard)):
        return FailedGuard(
            compile_id, guard, f"a {kind[1]}", _shown(looked_up(test.args[0], scope))
        )
    if not isinstance(test, ast.Compare):
        return FailedGuard(compile_id, guard)
    sides = [test.left, *test.comparators]
    subject = next((side for side in sides if not isinstance(side, ast.Constant)), test.left)
    is_pinned = subject is test.left and isinstance(test.ops[0], ast.Eq | ast.Is)
    old = ast.unparse(sides[1]) if is_pinned else None
    return FailedGuard(compile_id, guard, old, _shown(looked_up(subject, scope)))


def _shown(value: Any) -> str | None:
    if value is UNKNOWN:
        return None
    return f"{value!r:.80}" if is_plain_value(value) else f"a {type(value).__name__}"

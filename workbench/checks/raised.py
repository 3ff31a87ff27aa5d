"""Findings of passes that throw."""

import ast
import linecache
import os
import traceback
from types import FrameType

from torch.fx import Node

from workbench.checks.explain.explanation import Explanation, finding_at
from workbench.errors import summarize
from workbench.execution.hazards import Fatal
from workbench.graph.changes import show_call
from workbench.graph.places import is_user_file
from workbench.graph.program import Program
from workbench.results.finding import Finding

_REMEDY = "fix the pass, and try it with lowering.replace(...)"
_TORCH_REMEDY = (
    "this is torch's run_decompositions, not one of your passes: give `decompose` a table without "
    "the operator at fault, or decompose=False"
)


def raised_finding(error: BaseException, program: Program, is_builtin: bool) -> Finding:
    """`program` is the graph that the pass was given."""
    if isinstance(error, Fatal):
        lines = [f"the pass {error}", "later passes get the graph from before this one"]
        return finding_at("pass_raised", program, None, lines, Explanation(help=_REMEDY))
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [(frame, line) for frame, line in frames if is_user_file(frame.f_code.co_filename)]
    lines = [f"the pass raised {summarize(error)}"]
    own = [
        (frame, line) for frame, line in own if linecache.getline(frame.f_code.co_filename, line)
    ] or ([] if is_builtin else own)
    shown = [own[0], own[-1]] if len(own) > 1 else own or frames[-1:]
    for frame, line in shown:
        path = frame.f_code.co_filename
        code = linecache.getline(path, line).strip()[:160]
        lines.append(
            f"in {frame.f_code.co_name}, {os.path.basename(path)}:{line}" + f": {code}" * bool(code)
        )
    candidates = (
        node for frame, line in [*own[::-1], *frames[::-1]] for node in _nodes_in(frame, line)
    )
    name = next((node.name for node in candidates if node.name in program.nodes), None)
    if name is not None:
        lines.append(f"it was working on {show_call(program.nodes[name])}")
    lines.append("later passes get the graph from before this one")
    why = Explanation(help=_TORCH_REMEDY if is_builtin else _REMEDY)
    return finding_at("pass_raised", program, name, lines, why)


def _nodes_in(frame: FrameType, line: int) -> list[Node]:
    """A frame's local nodes: first those that the enclosing loops are at, then its arguments."""
    code, values = frame.f_code, frame.f_locals
    # Other locals in torch's own frames are mostly left over from earlier work.
    own = is_user_file(code.co_filename)
    others = (*code.co_varnames, *code.co_cellvars) if own else code.co_varnames[: code.co_argcount]
    names = [*(_loop_variables(code.co_filename, line) if own else ()), *others]
    return [values[name] for name in names if isinstance(values.get(name), Node)]


def _loop_variables(path: str, line: int) -> list[str]:
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return []
    loops = [
        n
        for n in ast.walk(tree)
        if isinstance(n, ast.For) and n.lineno <= line <= (n.end_lineno or 0)
    ]
    return [n.id for loop in loops for n in ast.walk(loop.target) if isinstance(n, ast.Name)]

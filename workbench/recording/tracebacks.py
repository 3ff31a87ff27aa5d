"""Reading from a pass's traceback which node it was working on."""

import ast
import functools
import linecache
import traceback
from types import FrameType

from torch.fx import Node

from workbench.errors import Raised
from workbench.graph.places import is_user_file
from workbench.graph.program import Program
from workbench.recording.step import PassError


def pass_error(error: BaseException, given: Program, hint: str = "") -> PassError:
    name = next((node.name for node in nodes_in_traceback(error) if node.name in given.nodes), None)
    return PassError(Raised.of(error), name, hint=hint)


def nodes_in_traceback(error: BaseException, any_local: bool = False) -> list[Node]:
    """The likeliest first. With `any_local`, a library's frames are read as the user's are."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    frames.sort(key=lambda item: not (any_local or is_user_file(item[0].f_code.co_filename)))
    return [node for frame, line in frames for node in _nodes_in(frame, line, any_local)]


def _nodes_in(frame: FrameType, line: int, any_local: bool) -> list[Node]:
    """A frame's local nodes: first those that the enclosing loops are at, then its arguments."""
    code, values = frame.f_code, frame.f_locals
    # Other locals in torch's own frames are mostly left over from earlier work.
    own = any_local or is_user_file(code.co_filename)
    others = (*code.co_varnames, *code.co_cellvars) if own else code.co_varnames[: code.co_argcount]
    names = [*(loop_variables(code.co_filename, line) if own else ()), *others]
    return [values[name] for name in names if isinstance(values.get(name), Node)]


@functools.lru_cache(32)
def syntax_tree(source: str) -> ast.AST:
    """Empty for what is not Python, as a notebook's cell with magics is."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def loop_variables(path: str, line: int) -> list[str]:
    """Those of the loops and comprehensions around a line, the outermost first."""
    loops = _loops("".join(linecache.getlines(path)))
    return [name for lines, name in loops if line in lines]


@functools.lru_cache(32)
def _loops(source: str) -> list[tuple[range, str]]:
    found = []
    for node in ast.walk(syntax_tree(source)):
        for loop in [node] if isinstance(node, ast.For) else getattr(node, "generators", ()):
            lines = range(node.lineno, node.end_lineno + 1)  # type: ignore[attr-defined]
            found += [(lines, n.id) for n in ast.walk(loop.target) if isinstance(n, ast.Name)]
    return found
